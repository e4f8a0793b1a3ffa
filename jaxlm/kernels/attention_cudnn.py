"""cuDNN's fused attention, for NVIDIA GPUs. All that jaxlm takes from JAX's private cuDNN module is here."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.kernels.attention import dense_mask

MOST_DOCUMENTS = 16  # in a ragged row. cuDNN keeps a whole row's log-sum-exp for each, used or not.


def cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int) -> jax.Array:
    # JAX's public call takes documents only as a dense mask.
    mask = None if segments is None else dense_mask(q.shape[1], segments, window)
    reach = (window - 1, 0) if window and mask is None else None
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, local_window_size=reach, implementation="cudnn"
    )


def takes_ragged_rows(device: Any) -> bool:
    # jax 0.10.2 finds a document's keys by the queries' stride, which is wrong when heads are grouped.
    return float(getattr(device, "compute_capability", 0)) >= 9 and jax.__version_info__ >= (0, 11, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def ragged_attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, window: int) -> jax.Array:
    """Packed documents by their offsets, with no mask. A batch with a row of too many falls back to the dense mask."""
    return _forward(q, k, v, segments, window)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, window: int) -> Any:
    # JAX's own rule for `cond` would keep the mask for the backward pass, whichever branch ran.
    out, backward = jax.vjp(lambda q, k, v: _by_offsets(q, k, v, segments, window), q, k, v)
    out = jax.lax.cond(_is_crowded(segments), lambda: cudnn_attention(q, k, v, segments, window), lambda: out)
    return out, (q, k, v, segments, backward)


def _backward(window: int, saved: Any, d_out: jax.Array) -> Any:
    q, k, v, segments, backward = saved

    def masked_backward(d_out: jax.Array) -> Any:
        return jax.vjp(lambda q, k, v: cudnn_attention(q, k, v, segments, window), q, k, v)[1](d_out)

    return *jax.lax.cond(_is_crowded(segments), masked_backward, lambda d_out: backward(d_out), d_out), None


ragged_attention.defvjp(_forward, _backward)


def _by_offsets(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, window: int) -> jax.Array:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    starts = jax.vmap(functools.partial(jnp.flatnonzero, size=MOST_DOCUMENTS, fill_value=-1))(_opens(segments))
    offsets = jnp.pad(starts, [(0, 0), (0, 1)], constant_values=-1)  # -1 marks an unused place
    ends = jnp.where(offsets[:, 1:] < 0, q.shape[1], offsets[:, 1:])
    lengths = jnp.where(starts < 0, -1, ends - starts)
    return dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=q.shape[3] ** -0.5,
        mask_type=MaskType.PADDING_CAUSAL,
        sliding_window_length=window or None,
    )


def _opens(segments: jax.Array) -> jax.Array:
    """Whether each token is its document's first in the row."""
    return jnp.pad(segments[:, 1:] != segments[:, :-1], [(0, 0), (1, 0)], constant_values=True)


def _is_crowded(segments: jax.Array) -> jax.Array:
    return _opens(segments).sum(1).max() > MOST_DOCUMENTS


def is_cudnn_forward(primitive: Any, *_: Any, **__: Any) -> bool:
    """A remat policy. JAX gives cuDNN's log-sum-exp no `checkpoint_name`, so this goes by its private primitive."""
    return primitive.name == "dot_product_attention_fwd_wrapper"
