"""Rotary position embeddings (RoPE), and the methods that scale them to longer contexts."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config import ModelConfig

Rotate = Callable[[jax.Array], jax.Array]
"""Applies a layer's RoPE, if it has one, to [batch, seq, heads, head_dim]."""
Rope = Literal["usual", "local", "none"]
"""Which RoPE a layer has. `local` is that of `model.rope_local_theta`."""


def rope_of_layer(config: ModelConfig, number: int, window: int) -> Rope:
    if config.learned_positions or (config.no_rope_interval and (number + 1) % config.no_rope_interval == 0):
        return "none"
    return "local" if window and config.rope_local_theta else "usual"


def rotations(config: ModelConfig, positions: jax.Array) -> dict[Rope, Rotate]:
    """Each RoPE that the model has, computed once for all its layers."""
    by_kind: dict[Rope, Any] = {"none": lambda x: x}
    by_kind["usual"] = by_kind["none"] if config.learned_positions else rotation(config, positions)
    if config.rope_local_theta:
        local = dataclasses.replace(config, rope_theta=config.rope_local_theta, rope_scaling="none")
        by_kind["local"] = rotation(local, positions)
    return by_kind


class Rotation(NamedTuple):
    """RoPE, laid out as in `transformers`: dimension i pairs with i + rope_dim / 2."""

    cos: jax.Array  # [batch, seq, 1, rope_dim], always float32: bfloat16 cannot tell late positions apart
    sin: jax.Array  # negated in the first half

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates the first `rope_dim` of each head in [batch, seq, heads, head_dim]."""
        size = self.cos.shape[-1]
        turning = x[..., :size].astype(jnp.float32)
        turned = (turning * self.cos + jnp.roll(turning, size // 2, -1) * self.sin).astype(x.dtype)
        return turned if size == x.shape[-1] else jnp.concatenate([turned, x[..., size:]], -1)


def rotation(config: ModelConfig, positions: jax.Array) -> Rotation:
    angles = positions[:, :, None, None].astype(jnp.float32) * rope_frequencies(config).astype(np.float32)
    gain = rope_gain(config)
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    # The barrier stops the compiler from fusing the sines into every layer and head that reads them.
    return Rotation(*jax.lax.optimization_barrier((jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1))))


def rope_gain(config: ModelConfig) -> float:
    """What a scaling method multiplies queries and keys by: Hugging Face's `attention_factor`."""
    if config.rope_scaling not in ("yarn", "longrope"):
        return 1
    stretch = math.log(max(config.rope_factor, 1))
    if config.rope_scaling == "yarn":
        return 1 + 0.1 * stretch
    return math.sqrt(1 + stretch / math.log(max(config.rope_original_length, 2)))


def rope_frequencies(config: ModelConfig) -> np.ndarray:
    pairs = np.arange(config.rope_dim // 2)
    plain = config.rope_theta ** -(pairs / len(pairs))
    if config.rope_scaling == "none":
        return plain
    if config.rope_scaling == "linear":
        return plain / config.rope_factor
    if config.rope_scaling == "longrope":
        return plain / config.rope_short_factors

    # Both other methods slow the frequencies that turn rarely in the original context, and keep the fast ones.
    turns = plain * config.rope_original_length / math.tau
    slow, fast = config.rope_slow_turns, config.rope_fast_turns
    if config.rope_scaling == "llama3":
        slowed = np.interp(turns, [slow, fast], [1, 0])
    else:  # YaRN's ramp is linear in the pair's index
        first, last = (len(pairs) * math.log(turns[0] / limit, config.rope_theta) for limit in (fast, slow))
        if config.rope_truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, config.rope_dim - 1)
        slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    return plain * (1 - slowed + slowed / config.rope_factor)
