"""Gated DeltaNet, the linear attention that takes the place of `Attention` in three of Qwen3.5's four layers.

A block calls `delta_net(normed, positions, cache)`. It needs no segments, slots or RoPE: position 0 starts a document,
and the padding before a prompt has negative positions. To generate, start from zeros of `cache_shapes`, and keep the
`DeltaCache`'s two arrays between calls, as for a `KVCache`. `mesh.tensor` must divide `key_heads`.

The weights, and the tensors of `linear_attn` in `transformers`:
    q.kernel, k.kernel, v.kernel    in_proj_qkv.weight, transposed: its rows are all of q, then of k, then of v
    q_conv, k_conv, v_conv          conv1d.weight[:, 0], transposed, and split in the same way
    z.kernel, a.kernel, b.kernel    in_proj_z.weight, in_proj_a.weight and in_proj_b.weight, transposed
    o.kernel                        out_proj.weight, transposed
    a_log, dt_bias                  A_log, dt_bias
    norm_scale                      norm.weight, a plain gain, where Qwen3.5's other norms store the gain less 1
q, k and v are apart so that each is sharded by head. LoRA adapts them and `o`, by their names.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxlm.config import ModelConfig
from jaxlm.kernels.delta_rule import gated_delta_rule
from jaxlm.kernels.ops import normalize, swiglu
from jaxlm.model.layers import Linear, input_std, output_std
from jaxlm.model.remat import PROJECTIONS
from jaxlm.model.weights import weight

_L2_EPS = 1e-6  # fixed in `transformers`, whatever the norms' epsilon


@jax.tree_util.register_dataclass
@dataclass
class DeltaCache:
    """All that one layer keeps of the tokens so far. Both arrays are sharded by `CACHE_AXES`."""

    tail: jax.Array  # [batch, key_heads, conv_size - 1, a key head's q, k and v]: the convolution's last inputs
    state: jax.Array  # [batch, value_heads, key_dim, value_dim], float32


class GatedDeltaNet(nnx.Module):
    """Projections, a short causal convolution, the gated delta rule, and an RMSNorm gated by `z`."""

    def __init__(
        self, config: ModelConfig, key_heads: int, value_heads: int, key_dim: int, value_dim: int, conv_size: int
    ) -> None:
        width, heads = ("width", config.width), ("heads", value_heads)
        keys, values = ("heads", key_heads * key_dim), ("heads", value_heads * value_dim)
        self.q, self.k, self.v, self.z, self.a, self.b = (
            Linear(width, outputs, input_std(config)) for outputs in (keys, keys, values, values, heads, heads)
        )
        self.o = Linear(values, width, output_std(config))
        # A filter for each channel is no matmul's weight. As a bias it gets AdamW, and stays frozen under LoRA.
        self.q_conv, self.k_conv, self.v_conv = (
            weight((None, conv_size), channels, role="bias", std=1 / math.sqrt(3 * conv_size))
            for channels in (keys, keys, values)
        )
        # About Mamba-2's ranges: rates of 1 to 16, and steps of 0.001 to 0.1. Heads start with short and long memories.
        self.a_log = weight(heads, role="bias", mean=2.0, std=0.7, dtype=jnp.float32)
        self.dt_bias = weight(heads, role="bias", mean=-4.6, std=1.3, dtype=jnp.float32)
        self.norm_scale = weight((None, value_dim), role="norm", mean=1.0)
        self.key_heads, self.value_heads, self.key_dim, self.value_dim = key_heads, value_heads, key_dim, value_dim
        self.conv_size, self.eps = conv_size, config.norm_eps

    def __call__(self, x: jax.Array, positions: jax.Array, cache: DeltaCache | None = None) -> jax.Array:
        """`x` is [batch, seq, width], and `positions` [batch, seq]. A `cache` is continued, and updated in place."""
        cache = cache or DeltaCache(*(jnp.zeros_like(like) for like in self.cache_shapes(len(x), x.dtype)))
        qkv = checkpoint_name(self._by_key_head(self.q(x), self.k(x), self.v(x)), PROJECTIONS)
        qkv = jnp.concatenate([cache.tail.swapaxes(1, 2), qkv], axis=1)
        cache.tail = qkv[:, x.shape[1] :].swapaxes(1, 2)
        filters = self._by_key_head(self.q_conv[...], self.k_conv[...], self.v_conv[...])
        # Recomputed in the backward pass, which would otherwise keep several float32 copies.
        q, k, v = jax.checkpoint(self._convolve)(qkv, filters, positions)

        log_decay = -jnp.exp(self.a_log[...]) * jax.nn.softplus(self.a(x).astype(jnp.float32) + self.dt_bias[...])
        log_decay = jnp.where(positions[..., None] > 0, log_decay, -jnp.inf)
        beta = jax.nn.sigmoid(self.b(x).astype(jnp.float32))
        out, cache.state = gated_delta_rule(q, k, v, log_decay, beta, cache.state)
        out = normalize(out, self.norm_scale[...], None, self.eps).reshape(*x.shape[:2], -1)
        return checkpoint_name(self.o(swiglu(self.z(x), out)), PROJECTIONS)

    def cache_shapes(self, rows: int, dtype: Any) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """Of a `DeltaCache`'s tail and state, for activations of `dtype`."""
        channels = 2 * self.key_dim + self.value_heads // self.key_heads * self.value_dim
        tail = jax.ShapeDtypeStruct((rows, self.key_heads, self.conv_size - 1, channels), dtype)
        return tail, jax.ShapeDtypeStruct((rows, self.value_heads, self.key_dim, self.value_dim), jnp.float32)

    def flops_per_token(self) -> int:
        """Of one layer's forward and backward passes, outside its `Linear`s.

        It counts the convolution and the recurrence's three products with the state, and not the extra work of chunks.
        """
        channels = 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
        return 6 * (self.conv_size * channels + 3 * self.value_heads * self.key_dim * self.value_dim)

    def _by_key_head(self, *qkv: jax.Array) -> jax.Array:
        """[..., key_heads, a key head's q, k and v]. Joined within each head, they stay on their devices."""
        return jnp.concatenate([x.reshape(*x.shape[:-1], self.key_heads, -1) for x in qkv], axis=-1)

    def _convolve(self, qkv: jax.Array, filters: jax.Array, positions: jax.Array) -> list[jax.Array]:
        """The delta rule's q, k and v, from projections that start with the tail. No filter reads before position 0."""
        batch, length = positions.shape
        mixed = sum(
            jnp.where(positions[..., None, None] >= self.conv_size - 1 - tap, qkv[:, tap : tap + length], 0) * each
            for tap, each in enumerate(filters.astype(jnp.float32))
        )
        q, k, v = jnp.split(jax.nn.silu(mixed), [self.key_dim, 2 * self.key_dim], axis=-1)
        q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + _L2_EPS) for x in (q, k))
        v = v.reshape(batch, length, self.value_heads, self.value_dim)
        return [x.astype(qkv.dtype) for x in (q / math.sqrt(self.key_dim), k, v)]
