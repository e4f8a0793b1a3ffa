"""Splash attention, JAX's Pallas kernel for TPUs."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.kernels.attention import RESULTS

_LANES = 128
_USUAL_BLOCK = 512


def splash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int, interpret: Any = False
) -> jax.Array:
    from jax.experimental.pallas import tpu
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, size = q.shape
    block = block_size(tpu.get_tpu_info().generation if tpu.is_tpu_device() else 0, length, size, window)
    padded = block * math.ceil(length / block)
    shape = (padded, padded)
    mask = splash.LocalMask(shape, (window - 1, 0), 0) if window else splash.CausalMask(shape)
    blocks: dict[str, Any] = dict.fromkeys(
        ["block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"], block
    )
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**blocks),
        head_shards=1,
        q_seq_shards=1,
        residual_checkpoint_name=RESULTS,
        interpret=interpret,
    )

    def pad(x: jax.Array) -> jax.Array:  # the causal mask hides padding at the end from every real query
        return jnp.pad(x, [(0, 0), (0, padded - length)] + [(0, 0)] * (x.ndim - 2))

    q = (q.astype(jnp.float32) / math.sqrt(size)).astype(q.dtype)  # splash leaves the scale to its caller
    ids = None if segments is None else splash.SegmentIds(pad(segments), pad(segments))
    out = jax.vmap(kernel)(*(pad(x).swapaxes(1, 2) for x in (q, k, v)), ids)
    return out.swapaxes(1, 2)[:, :length]


def block_size(generation: int, length: int, head_dim: int, window: int) -> int:
    """The side of a block of scores.

    From v6e on, a usual block takes little longer to multiply than to start, and a kernel has twice the memory. So
    blocks double there, unless that would overflow it, or leave too much of them outside the causal or window mask.
    """
    is_large = generation >= 6 and head_dim <= 128 and (window or length) >= 8 * _USUAL_BLOCK
    count = math.ceil(length / (2 * _USUAL_BLOCK if is_large else _USUAL_BLOCK))
    return _LANES * math.ceil(length / count / _LANES)
