"""The attention kernels in Pallas: splash on TPUs, and jaxlm's own on Hopper GPUs.

Each is a `Kernel`, as `attention.py` defines it. Pallas is imported on first use.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxlm._compat import jax_is_at_least
from jaxlm.errors import InputError
from jaxlm.kernels.attention import RESULTS, AttentionSpec, chunk_of, pad_to_blocks, refuse_soft_cap_and_sinks
from jaxlm.kernels.hopper.schedule import TILE, spans

_TPU_LANES = 128
_USUAL_SPLASH_BLOCK = 512


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    spec: AttentionSpec,
    sinks: Any = None,
    start: Any = None,
    interpret: Any = False,
) -> jax.Array:
    """Splash attention, JAX's Pallas kernel for TPUs."""
    from jax.experimental.pallas import tpu
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, size = q.shape
    generation = tpu.get_tpu_info().generation if tpu.is_tpu_device() else 0
    block = splash_block_size(generation, length, size, spec.window)
    starts = np.arange(0, k.shape[1], length, dtype=np.int32)  # of the row's chunks
    q, k, v, segments = pad_to_blocks(block, q, k, v, segments)
    shape = (len(starts) * q.shape[1], k.shape[1])
    mask = splash.LocalMask(shape, (spec.window - 1, 0), 0) if spec.window else splash.CausalMask(shape)
    mask.q_sequence = (starts[:, None] + np.arange(q.shape[1], dtype=np.int32)).ravel()
    blocks: dict[str, Any] = dict.fromkeys(
        ["block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"], block
    )
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**blocks),
        head_shards=1,
        q_seq_shards=len(starts),
        attn_logits_soft_cap=spec.soft_cap or None,
        residual_checkpoint_name=RESULTS,
        interpret=interpret,
    )

    def own_part(table: jax.Array) -> jax.Array:  # of a table of blocks [heads, queries, keys], or of `q_sequence`
        axis = table.ndim // 2
        size = table.shape[axis] // len(starts)
        return jax.lax.dynamic_slice_in_dim(table, start // length * size, size, axis)

    if start is not None:
        kernel = jax.tree.map(own_part, kernel)
    q = spec.scaled(q.astype(jnp.float32), size).astype(q.dtype)  # splash leaves the scale to its caller
    ids = None if segments is None else splash.SegmentIds(chunk_of(segments, start, q.shape[1]), segments)
    out = jax.vmap(functools.partial(kernel, sinks=sinks))(*(x.swapaxes(1, 2) for x in (q, k, v)), ids)
    return out.swapaxes(1, 2)[:, :length]


def splash_block_size(generation: int, length: int, head_dim: int, window: int) -> int:
    """The side of a block of scores.

    From v6e on, a usual block takes little longer to multiply than to start, and a kernel has twice the memory. So
    blocks double there, unless that would overflow it, or leave too much of them outside the causal or window mask.
    """
    is_large = generation >= 6 and head_dim <= 128 and (window or length) >= 8 * _USUAL_SPLASH_BLOCK
    count = math.ceil(length / (2 * _USUAL_SPLASH_BLOCK if is_large else _USUAL_SPLASH_BLOCK))
    return _TPU_LANES * math.ceil(length / count / _TPU_LANES)


def hopper_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, spec: AttentionSpec, sinks: Any = None, start: Any = None
) -> jax.Array:
    """jaxlm's own Pallas kernels, which are in `hopper/`."""
    _, length, _, size = q.shape
    refuse_soft_cap_and_sinks("Hopper", spec, sinks)
    check_hopper_support(size, q.dtype)
    if spec.scale is not None:  # the kernels divide by sqrt(head_dim) themselves
        q = (q.astype(jnp.float32) * (spec.scale * math.sqrt(size))).astype(q.dtype)
    return _hopper(*pad_to_blocks(TILE, q, k, v, segments), start, spec.window)[:, :length]


def check_hopper_support(head_dim: int, dtype: Any, device: Any = None) -> None:
    if device is not None and str(getattr(device, "compute_capability", "")) != "9.0":
        lack = f"a Hopper GPU, such as an H100 or H200, not {device.device_kind}"
    elif not jax_is_at_least(0, 11, 2):
        lack = f"jax 0.11.2 or newer, not {jax.__version__}"
    elif dtype != jnp.bfloat16:
        lack = f"a bf16 train.precision, not {jnp.dtype(dtype).name}"
    elif head_dim not in (64, 128):
        lack = f"a head size of 64 or 128, not {head_dim}"
    else:
        return
    raise InputError(f"on a GPU, train.attention=pallas needs {lack}; use train.attention=auto")


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _hopper(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, start: Any, window: int) -> jax.Array:
    return _hopper_forward(q, k, v, segments, start, window)[0]


def _hopper_forward(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, start: Any, window: int) -> Any:
    from jaxlm.kernels.hopper.forward import forward

    of_queries, _ = spans(k.shape[:2], segments, window, start, q.shape[1])
    out, lse = (checkpoint_name(x, RESULTS) for x in forward(q, k, v, of_queries))
    return out, (q, k, v, segments, start, out, lse)


def _hopper_backward(window: int, saved: Any, d_out: jax.Array) -> Any:
    from jaxlm.kernels.hopper.backward import key_gradients, query_gradient

    q, k, v, segments, start, out, lse = saved
    of_queries, of_keys = spans(k.shape[:2], segments, window, start, q.shape[1])
    expected = (d_out.astype(jnp.float32) * out).sum(-1).swapaxes(1, 2)
    operands = (q, k, v, d_out, lse, expected)
    return query_gradient(*operands, of_queries), *key_gradients(*operands, of_keys), None, None


_hopper.defvjp(_hopper_forward, _hopper_backward)
