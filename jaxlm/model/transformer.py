"""A decoder-only transformer. Activations are [batch, seq, width] unless a shape is given."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlm.config import ModelConfig
from jaxlm.config.sections import Remat
from jaxlm.kernels.attention import Kernel, attend
from jaxlm.kernels.matmul import matmul
from jaxlm.model.rope import Rotation, rotation
from jaxlm.model.weights import Axis, stacked, weight
from jaxlm.parallel.sharding import constrain

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""From q [batch, seq, heads, head_dim] and k, v [batch, seq, kv_heads, head_dim] to an array like q."""


@dataclass(frozen=True)
class Execution:
    """How the forward pass is computed. Beyond rounding, none of it changes the result."""

    dtype: Any
    kernel: Kernel
    packed: bool  # whether a row can hold documents that must not see each other
    remat: Remat = "none"
    scan_layers: bool = True


class Linear(nnx.Module):
    def __init__(self, inputs: Axis, outputs: Axis, std: float) -> None:
        self.kernel = weight(inputs, outputs, std=std)
        self.output_axis = None if outputs[0] == "width" else outputs[0]

    def __call__(self, x: jax.Array) -> jax.Array:
        return constrain(matmul(x, self.kernel[...].astype(x.dtype)), "batch", None, self.output_axis)


class Norm(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.scale = weight((None, config.width), mean=1.0)
        self.eps = config.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.eps)
        return (y * self.scale[...]).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        width = ("width", config.width)
        queries = ("heads", config.heads * config.head_dim)
        keys = ("heads", config.kv_heads * config.head_dim)
        self.q = Linear(width, queries, _input_std(config))
        self.k = Linear(width, keys, _input_std(config))
        self.v = Linear(width, keys, _input_std(config))
        self.o = Linear(queries, width, _output_std(config))
        self.head_dim = config.head_dim

    def __call__(self, x: jax.Array, rotate: Rotation, attend: Attend) -> jax.Array:
        q, k, v = (project(x).reshape(*x.shape[:2], -1, self.head_dim) for project in (self.q, self.k, self.v))
        return self.o(attend(rotate(q), rotate(k), v).reshape(*x.shape[:2], -1))


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        width, hidden = ("width", config.width), ("mlp", config.mlp_width)
        self.gate = Linear(width, hidden, _input_std(config))
        self.up = Linear(width, hidden, _input_std(config))
        self.down = Linear(hidden, width, _output_std(config))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.attention_norm = Norm(config)
        self.attention = Attention(config)
        self.mlp_norm = Norm(config)
        self.mlp = MLP(config)

    def __call__(self, x: jax.Array, rotate: Rotation, attend: Attend) -> jax.Array:
        x += self.attention(self.attention_norm(x), rotate, attend)
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        table = (("vocab", config.vocab_size), ("width", config.width))
        self.config = config
        self.embedding = weight(*table, std=_input_std(config))
        self.blocks = stacked(Block(config), config.layers)
        self.norm = Norm(config)
        self.head = None if config.tie_embeddings else weight(*table, std=_input_std(config))

    def __call__(self, tokens: jax.Array, segments: jax.Array, positions: jax.Array, how: Execution) -> jax.Array:
        """The last hidden states, from three [batch, seq] arrays. The loss applies `output_head` itself."""
        rotate = rotation(self.config, positions)
        attention = functools.partial(
            attend, how.kernel, segments=segments if how.packed else None, window=self.config.window
        )

        def layer(x: jax.Array, block: Block) -> jax.Array:
            return block(x, rotate, attention)

        if how.remat != "none":
            layer = jax.checkpoint(layer, policy=_KEPT[how.remat], prevent_cse=not how.scan_layers)

        x = self.embed(tokens, how.dtype)
        if how.scan_layers:
            x, _ = jax.lax.scan(lambda x, block: (layer(x, block), None), x, self.blocks)
        else:
            x = functools.reduce(layer, unstack(self.blocks), x)
        return self.norm(x)

    def embed(self, tokens: jax.Array, dtype: Any) -> jax.Array:
        return constrain(self.embedding[...][tokens].astype(dtype), "batch", None, None)

    @property
    def output_head(self) -> jax.Array:
        """[vocab, width]"""
        return (self.embedding if self.head is None else self.head)[...]


def unstack(blocks: Block) -> list[Block]:
    leaves, structure = jax.tree.flatten(blocks)
    return [jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]


# What each remat policy keeps for the backward pass.
_KEPT = {
    "matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


# GPT-NeoX's initialisation: projections into the residual stream start smaller in a deeper model.
def _input_std(config: ModelConfig) -> float:
    return math.sqrt(2 / (5 * config.width))


def _output_std(config: ModelConfig) -> float:
    return 1 / (math.sqrt(config.width) * config.layers)
