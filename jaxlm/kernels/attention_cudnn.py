"""cuDNN's fused attention, as a `Kernel`: for whole rows, and for the chunks of context parallelism.

Through JAX, cuDNN's causal mask always starts at the first key. So a chunk's queries take two calls: a causal one for
the chunk's own keys, and one without a mask for the keys before it. Their log-sum-exps weigh the two results.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlm import _compat
from jaxlm.kernels.attention import MASKED, RESULTS, AttentionSpec, chunk_of, refuse_soft_cap_and_sinks, same_document


def cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, spec: AttentionSpec, sinks: Any = None, start: Any = None
) -> jax.Array:
    """It skips the blocks that the diagonal and the window rule out, and none for a mask.

    Packed documents go to it as a dense mask, so one kernel serves any number of them. cuDNN also takes offsets, but
    XLA then sizes its workspace as if each document that a row may hold filled the row, which takes far more memory.
    """
    refuse_soft_cap_and_sinks("cuDNN", spec, sinks)
    if start is not None:
        return (_windowed_chunk if spec.window else _chunk)(q, k, v, segments, spec, start)
    mask = None if segments is None else same_document(segments)
    reach = (spec.window - 1, 0) if spec.window else None
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, scale=spec.scale, is_causal=True, local_window_size=reach, implementation="cudnn"
    )


def _windowed_chunk(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, spec: AttentionSpec, start: Any) -> Any:
    """Attends within a stretch of the row that holds the chunk and its window. The other queries there are zeros."""
    size = q.shape[1]
    length = min(2 * math.ceil((size + spec.window) / 2), k.shape[1])  # with a mask, cuDNN needs an even one
    first = jnp.maximum(start + size - length, 0)
    padded = jax.lax.dynamic_update_slice_in_dim(
        jnp.zeros((len(q), length, *q.shape[2:]), q.dtype), q, start - first, 1
    )
    k, v, segments = chunk_of((k, v, segments), first, length)
    return chunk_of(cudnn_attention(padded, k, v, segments, spec), start - first, size)


def _chunk(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, spec: AttentionSpec, start: Any) -> jax.Array:
    """Only the chunk's first document reaches back before it, and each of its queries sees all of that part."""
    rows, size = q.shape[:2]
    own, mask = chunk_of((k, v), start, size), None
    queries, keys = jnp.full(rows, size), jnp.full(rows, start)
    if segments is not None:
        if size % 2:  # JAX checks this only where it takes the gradient itself
            raise NotImplementedError(f"cuDNN masks only chunks of an even length, not {size}")
        own_segments = chunk_of(segments, start, size)
        mask, document = same_document(own_segments), own_segments[:, :1]
        queries = (own_segments == document).cumprod(1).sum(1)
        is_other = (segments != document) & (jnp.arange(k.shape[1]) < start)
        begins = jnp.where(is_other, jnp.arange(k.shape[1]) + 1, 0).max(1)
        keys, (k, v) = start - begins, (jax.vmap(functools.partial(jnp.roll, axis=0))(x, -begins) for x in (k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if spec.scale is None else spec.scale
    return _merged(q, own, (k, v), mask, (jnp.where(keys > 0, queries, 0), keys), scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _merged(q: jax.Array, own: Any, earlier: Any, mask: Any, lengths: Any, scale: float) -> jax.Array:
    """Each query sees its `own` keys causally. A row's first `lengths[0]` also see `lengths[1]` of the `earlier`."""
    return _merged_forward(q, own, earlier, mask, lengths, scale)[0]


def _merged_forward(q: jax.Array, own: Any, earlier: Any, mask: Any, lengths: Any, scale: float) -> Any:
    near, near_lse = _compat.cudnn_forward(q, own, mask, (), scale)
    far, far_lse = _compat.cudnn_forward(q, earlier, None, _at_least_one(lengths), scale)
    far, far_lse = _first(lengths[0], far), _first(lengths[0], far_lse.mT, MASKED).mT
    lse = jnp.logaddexp(near_lse, far_lse)
    out = sum(x * jnp.exp(each - lse).mT[..., None] for x, each in ((near, near_lse), (far, far_lse)))
    out, lse = (checkpoint_name(x, RESULTS) for x in (jnp.asarray(out, q.dtype), lse))
    return out, (q, own, earlier, mask, lengths, lse, out)


def _merged_backward(scale: float, saved: Any, d_out: jax.Array) -> Any:
    """Given the merged output and log-sum-exp, each call's gradients are its share of the whole softmax's."""
    q, own, earlier, mask, lengths, *results = saved
    d_q, *d_own = _compat.cudnn_backward(q, own, mask, (), scale, *results, d_out)
    d_far, *d_earlier = _compat.cudnn_backward(q, earlier, None, _at_least_one(lengths), scale, *results, d_out)
    return d_q + _first(lengths[0], d_far), tuple(d_own), tuple(_first(lengths[1], x) for x in d_earlier), None, None


_merged.defvjp(_merged_forward, _merged_backward)


def _at_least_one(lengths: Any) -> tuple[jax.Array, ...]:
    """Not every cuDNN takes an empty row. `_first` drops what the extra token gives."""
    return tuple(jnp.maximum(x, 1).astype(jnp.int32) for x in lengths)


def _first(counts: jax.Array, x: jax.Array, fill: float = 0) -> jax.Array:
    """Each row's first tokens of [batch, seq, ...]. Beyond its lengths, cuDNN may leave anything in its results."""
    is_kept = jnp.arange(x.shape[1]) < counts[:, None]
    return jnp.where(is_kept.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x, fill)
