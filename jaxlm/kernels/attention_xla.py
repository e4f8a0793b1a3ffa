"""Flash attention in plain XLA: an online softmax over tiles of scores, so memory grows linearly with the length.

Only the tiles that the masks leave are computed. Every matmul is a three-dimensional batched one, with a token's
grouped query heads as neighbouring rows: the form that XLA runs fastest on a CPU. A stream is one key head of one row.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxlm.kernels.attention import MASKED, RESULTS, AttentionSpec, chunk_of, pad_to_blocks

BLOCK = 256
_MAX_UNROLLED_BLOCKS = 4


class _Span(NamedTuple):
    """A tile's queries or keys. `start` may be traced."""

    start: Any
    size: int

    def of(self, x: jax.Array, axis: int = 1) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, self.start, self.size, axis, allow_negative_indices=False)

    def set(self, x: jax.Array, part: jax.Array, axis: int = 1) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(x, part, self.start, axis, allow_negative_indices=False)

    def add(self, x: jax.Array, part: jax.Array, axis: int = 1) -> jax.Array:
        return self.set(x, self.of(x, axis) + part, axis)


class _Tiling(NamedTuple):
    spec: AttentionSpec
    block: int  # tokens along a tile's side
    group: int  # query heads to a key head


def xla_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: Any,
    spec: AttentionSpec,
    sinks: Any = None,
    start: Any = None,
    block: int = BLOCK,
) -> jax.Array:
    batch, length, heads, size = q.shape
    kv_heads = k.shape[2]
    block = math.ceil(length / math.ceil(length / block))
    q, k, v, segments = pad_to_blocks(block, q, k, v, segments)

    def to_streams(x: jax.Array) -> jax.Array:  # [streams, tokens * group, head_dim]
        return x.reshape(*x.shape[:2], kv_heads, -1, size).swapaxes(1, 2).reshape(batch * kv_heads, -1, size)

    if segments is not None:
        segments = jnp.repeat(segments, kv_heads, axis=0)
    if sinks is not None:  # one for each of a stream's rows
        sinks = jnp.tile(sinks.astype(jnp.float32).reshape(kv_heads, -1, 1), (batch, q.shape[1], 1))
    out = _tiled(*map(to_streams, (q, k, v)), segments, sinks, start, _Tiling(spec, block, heads // kv_heads))
    out = out.reshape(batch, kv_heads, q.shape[1], -1, size).swapaxes(1, 2)
    return out.reshape(batch, -1, heads, size)[:, :length]


def _matmul(pattern: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    return jnp.einsum(pattern, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _over_tiles(visit: Any, carry: Any, q: jax.Array, k: jax.Array, segments: Any, start: Any, tiling: _Tiling) -> Any:
    """Folds `visit(carry, rows, keys, scores)` over tiles that cover every key that a query sees."""
    spec, block, group = tiling
    length, size, window, offset = q.shape[1] // group, q.shape[2], spec.window, 0 if start is None else start
    own = chunk_of(segments, start, length)
    # Behind a barrier, since a CPU does not vectorize a mask that divides its index by `group`.
    by_row = (offset + jnp.arange(length).repeat(group), None if segments is None else own.repeat(group, axis=1))
    places, owners = jax.lax.optimization_barrier(by_row)

    def tile(carry: Any, queries: _Span, keys: _Span) -> Any:
        rows = _Span(queries.start * group, queries.size * group)
        mask = spec.visible(rows.of(places, 0), keys.start + jnp.arange(keys.size))
        if segments is not None:
            mask = mask & (rows.of(owners)[:, :, None] == keys.of(segments)[:, None, :])
        scores = spec.logits(_matmul("bqd,bkd->bqk", rows.of(q), keys.of(k), k.dtype), size)
        return visit(carry, rows, keys, jnp.where(mask, scores, MASKED))

    # A few queries at a time, with all their keys: larger matmuls, and less masked.
    if start is None and length <= _MAX_UNROLLED_BLOCKS * block:
        step = block if block <= BLOCK // 2 else math.ceil(block / 2)
        for at in range(0, length, step):
            first, end = max(at - window + 1, 0) if window else 0, min(at + step, length)
            carry = tile(carry, _Span(at, end - at), _Span(first, end - first))
        return carry

    # The first query and the first key of each tile, and how far its last key lies behind its first query.
    i, j = block * np.indices((length // block, k.shape[1] // block)).reshape(2, -1)
    gap = offset + i - (j + block - 1)
    is_needed = (gap > 1 - 2 * block) & (gap < (window or k.shape[1]))
    if start is None:
        i, j, gap, is_needed = (x[is_needed] for x in (i, j, gap, is_needed))
    if segments is not None:  # a document is one run of tokens, so two blocks share one only at their facing ends
        is_needed = is_needed & ((gap <= 0) | (own[:, i] == segments[:, j + block - 1]).any(0))
    starts = jnp.asarray(np.stack([i, j], axis=1))
    count: Any = len(starts)
    if isinstance(is_needed, jax.Array):
        starts, count = starts[jnp.nonzero(is_needed, size=count)], is_needed.sum()
    return jax.lax.fori_loop(0, count, lambda n, carry: tile(carry, *(_Span(at, block) for at in starts[n])), carry)


@functools.partial(jax.custom_vjp, nondiff_argnums=(6,))
def _tiled(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, sinks: Any, start: Any, tiling: _Tiling) -> Any:
    return _forward(q, k, v, segments, sinks, start, tiling)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, sinks: Any, start: Any, tiling: _Tiling) -> Any:
    def visit(carry: Any, rows: _Span, keys: _Span, scores: jax.Array) -> Any:
        out, row_max, total = map(rows.of, carry)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        out = out * rescale + _matmul("bqk,bkd->bqd", weights, keys.of(v), v.dtype)
        return tuple(map(rows.set, carry, (out, new_max, total * rescale + weights.sum(-1, keepdims=True))))

    per_row = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    empty = (jnp.zeros(q.shape, jnp.float32), per_row + MASKED, per_row)
    if sinks is not None:  # a sink is a first key, whose value is 0
        empty = (empty[0], sinks, per_row + 1)
    out, row_max, total = _over_tiles(visit, empty, q, k, segments, start, tiling)
    out, lse = (checkpoint_name(x, RESULTS) for x in ((out / total).astype(q.dtype), row_max + jnp.log(total)))
    return out, (q, k, v, segments, sinks, start, out, lse)


def _backward(tiling: _Tiling, saved: Any, d_out: jax.Array) -> Any:
    spec, (q, k, v, segments, sinks, start, out, lse) = tiling.spec, saved
    delta = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    # The keys' gradients are fastest from transposed queries, which XLA would fold back into the matmul. It would
    # also keep the forward pass's scores in place of computing them again.
    q, q_t, d_out_t, delta = jax.lax.optimization_barrier((q, q.mT, d_out.mT, delta))

    def visit(carry: Any, rows: _Span, keys: _Span, scores: jax.Array) -> Any:
        d_q, d_k_t, d_v_t = carry
        weights = jnp.exp(scores - rows.of(lse))
        d_weights = _matmul("bqd,bkd->bqk", rows.of(d_out), keys.of(v), v.dtype)
        d_scores = spec.scaled(weights * (d_weights - rows.of(delta)), q.shape[-1])
        if spec.soft_cap:  # the slope of tanh, or 0 where the score is masked
            d_scores *= jnp.maximum(1 - jnp.square(scores / spec.soft_cap), 0)
        return (
            rows.add(d_q, _matmul("bqk,bkd->bqd", d_scores, keys.of(k), k.dtype)),
            keys.add(d_k_t, _matmul("bdq,bqk->bdk", rows.of(q_t, 2), d_scores, k.dtype), 2),
            keys.add(d_v_t, _matmul("bdq,bqk->bdk", rows.of(d_out_t, 2), weights, v.dtype), 2),
        )

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k.mT, v.mT))
    d_q, d_k_t, d_v_t = _over_tiles(visit, zeros, q, k, segments, start, tiling)
    d_sinks = None if sinks is None else -jnp.exp(sinks - lse) * delta
    return *(gradient.astype(q.dtype) for gradient in (d_q, d_k_t.mT, d_v_t.mT)), None, d_sinks, None


_tiled.defvjp(_forward, _backward)
