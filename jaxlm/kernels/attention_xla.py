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

from jaxlm.kernels.attention import MASKED, RESULTS, AttentionSpec, pad_rows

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


def xla_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, spec: AttentionSpec, sinks: Any = None, block: int = BLOCK
) -> jax.Array:
    batch, length, heads, size = q.shape
    kv_heads = k.shape[2]
    count = math.ceil(length / block)
    block = math.ceil(length / count)

    def to_streams(x: jax.Array) -> jax.Array:  # [streams, tokens * group, head_dim]
        x = pad_rows(x, count * block).reshape(batch, count * block, kv_heads, -1, size)
        return x.swapaxes(1, 2).reshape(batch * kv_heads, -1, size)

    if segments is not None:
        segments = jnp.repeat(pad_rows(segments, count * block), kv_heads, axis=0)
    if sinks is not None:  # one for each of a stream's rows
        sinks = jnp.tile(sinks.astype(jnp.float32).reshape(kv_heads, -1, 1), (batch, count * block, 1))
    out = _tiled(to_streams(q), to_streams(k), to_streams(v), segments, sinks, spec, block)
    out = out.reshape(batch, kv_heads, count * block, -1, size).swapaxes(1, 2)
    return out.reshape(batch, -1, heads, size)[:, :length]


def _matmul(pattern: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    return jnp.einsum(pattern, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _over_tiles(
    visit: Any, carry: Any, q: jax.Array, k: jax.Array, segments: jax.Array | None, spec: AttentionSpec, block: int
) -> Any:
    """Folds `visit(carry, rows, keys, scores)` over tiles that cover every key that a query sees."""
    length, size = k.shape[1:]
    count, group, window = length // block, q.shape[1] // length, spec.window
    # Behind a barrier, since a CPU does not vectorize a mask that divides its index by `group`.
    by_row = (jnp.arange(length).repeat(group), None if segments is None else segments.repeat(group, axis=1))
    places, owners = jax.lax.optimization_barrier(by_row)

    def tile(carry: Any, queries: _Span, keys: _Span) -> Any:
        rows = _Span(queries.start * group, queries.size * group)
        mask = spec.visible(rows.of(places, 0), keys.start + jnp.arange(keys.size))
        if segments is not None:
            mask = mask & (rows.of(owners)[:, :, None] == keys.of(segments)[:, None, :])
        scores = spec.logits(_matmul("bqd,bkd->bqk", rows.of(q), keys.of(k), k.dtype), size)
        return visit(carry, rows, keys, jnp.where(mask, scores, MASKED))

    if count <= _MAX_UNROLLED_BLOCKS:  # a few queries at a time, with all their keys: larger matmuls, and less masked
        step = block if block <= BLOCK // 2 else math.ceil(block / 2)
        for start in range(0, length, step):
            first, end = max(start - window + 1, 0) if window else 0, min(start + step, length)
            carry = tile(carry, _Span(start, end - start), _Span(first, end - first))
        return carry

    reach = math.ceil((window - 1) / block) if window else count
    pairs = np.stack(np.tril_indices(count), axis=1)
    starts = block * jnp.asarray(pairs[pairs[:, 0] - pairs[:, 1] <= reach])
    needed: Any = len(starts)
    if segments is not None:  # a document is one run of tokens, so two blocks share one only at their facing ends
        i, j = starts.T
        shared = (i == j) | (segments[:, i] == segments[:, j + block - 1]).any(0)
        starts, needed = starts[jnp.nonzero(shared, size=len(starts))], shared.sum()
    return jax.lax.fori_loop(0, needed, lambda n, carry: tile(carry, *(_Span(at, block) for at in starts[n])), carry)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _tiled(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, sinks: Any, spec: AttentionSpec, block: int
) -> jax.Array:
    return _forward(q, k, v, segments, sinks, spec, block)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, sinks: Any, spec: AttentionSpec, block: int
) -> Any:
    def visit(carry: Any, rows: _Span, keys: _Span, scores: jax.Array) -> Any:
        out, row_max, total = map(rows.of, carry)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        out = out * rescale + _matmul("bqk,bkd->bqd", weights, keys.of(v), v.dtype)
        return tuple(map(rows.set, carry, (out, new_max, total * rescale + weights.sum(-1, keepdims=True))))

    per_row = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = (jnp.zeros(q.shape, jnp.float32), per_row + MASKED, per_row)
    if sinks is not None:  # a sink is a first key, whose value is 0
        start = (start[0], sinks, per_row + 1)
    out, row_max, total = _over_tiles(visit, start, q, k, segments, spec, block)
    out, lse = (checkpoint_name(x, RESULTS) for x in ((out / total).astype(q.dtype), row_max + jnp.log(total)))
    return out, (q, k, v, segments, sinks, out, lse)


def _backward(spec: AttentionSpec, block: int, saved: Any, d_out: jax.Array) -> Any:
    q, k, v, segments, sinks, out, lse = saved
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
    d_q, d_k_t, d_v_t = _over_tiles(visit, zeros, q, k, segments, spec, block)
    d_sinks = None if sinks is None else -jnp.exp(sinks - lse) * delta
    return *(gradient.astype(q.dtype) for gradient in (d_q, d_k_t.mT, d_v_t.mT)), None, d_sinks


_tiled.defvjp(_forward, _backward)
