"""Rotary position embeddings, in the layout of `transformers`: dimension i pairs with i + head_dim / 2."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config import ModelConfig


class Rotation(NamedTuple):
    """[batch, seq, 1, head_dim / 2] each. Always float32: bfloat16 cannot tell late positions apart."""

    cos: jax.Array
    sin: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates [batch, seq, heads, head_dim]."""
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1).astype(x.dtype)


def rotation(config: ModelConfig, positions: jax.Array) -> Rotation:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies.astype(np.float32)
    # The barrier stops the compiler from fusing the sines into every layer and head that reads them.
    return Rotation(*jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles))))
