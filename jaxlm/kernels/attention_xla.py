"""Attention in plain XLA, a block of scores at a time, so that memory grows linearly with the length.

Only the blocks that the causal, window and document masks leave are computed. Every product is a
three-dimensional batched one, with the query heads of a group folded into the rows:
the form that XLA runs fastest on a CPU.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlm.kernels.attention import RESULTS, visible

BLOCK = 256
_MASKED = -1e30  # finite, so that a block with nothing visible gives no NaN


def xla_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int, block: int = BLOCK
) -> jax.Array:
    batch, length, heads, size = q.shape
    kv_heads = k.shape[2]
    count = math.ceil(length / block)
    block = math.ceil(length / count)

    def padded(x: jax.Array) -> jax.Array:  # the causal mask hides padding at the end from every real query
        return jnp.pad(x, [(0, 0), (0, count * block - length)] + [(0, 0)] * (x.ndim - 2))

    def to_blocks(x: jax.Array) -> jax.Array:  # [blocks, batch * kv_heads, group * block, head_dim]
        x = padded(x).reshape(batch, count, block, kv_heads, -1, size)
        return x.transpose(1, 0, 3, 4, 2, 5).reshape(count, batch * kv_heads, -1, size)

    if segments is not None:
        segments = jnp.repeat(padded(segments), kv_heads, axis=0).reshape(-1, count, block).swapaxes(0, 1)
    out = _blocked(to_blocks(q), to_blocks(k), to_blocks(v), segments, window)
    out = out.reshape(count, batch, kv_heads, -1, block, size).transpose(1, 0, 4, 2, 3, 5)
    return out.reshape(batch, -1, heads, size)[:, :length]


def _product(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(pattern, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _scores(q: jax.Array, k: jax.Array, segments: jax.Array | None, window: int, i: Any, j: Any) -> jax.Array:
    """[batch * kv_heads, group * block, block]: query block i against key block j, masked."""
    _, streams, block, size = k.shape
    mask = visible(i * block + jnp.arange(block), j * block + jnp.arange(block), window)
    if segments is not None:
        mask = (mask & (segments[i][:, :, None] == segments[j][:, None, :]))[:, None]
    scores = _product("bqd,bkd->bqk", q[i], k[j]) / math.sqrt(size)
    return jnp.where(mask, scores.reshape(streams, -1, block, block), _MASKED).reshape(scores.shape)


def _over_blocks(visit: Any, carry: Any, k: jax.Array, segments: jax.Array | None, window: int) -> Any:
    """Folds `visit(carry, i, j)` over the pairs of blocks in which some query sees some key."""
    count, _, block, _ = k.shape
    if count == 1:
        return visit(carry, 0, 0)
    reach = math.ceil((window - 1) / block) if window else count
    pairs = jnp.array([(i, j) for i in range(count) for j in range(max(0, i - reach), i + 1)])
    needed: Any = len(pairs)
    if segments is not None:  # a document is one run of tokens, so two blocks share one only at their facing ends
        i, j = pairs.T
        shared = (i == j) | (segments[i, :, 0] == segments[j, :, -1]).any(-1)
        pairs, needed = pairs[jnp.nonzero(shared, size=len(pairs))], shared.sum()
    return jax.lax.fori_loop(0, needed, lambda n, carry: visit(carry, *pairs[n]), carry)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _blocked(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int) -> jax.Array:
    return _forward(q, k, v, segments, window)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int) -> Any:
    def visit(carry: Any, i: Any, j: Any) -> Any:
        out, top, total = carry
        scores = _scores(q, k, segments, window, i, j)
        new_top = jnp.maximum(top[i], scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top[i] - new_top)
        return (
            out.at[i].set(out[i] * fade + _product("bqk,bkd->bqd", weights, v[j])),
            top.at[i].set(new_top),
            total.at[i].set(total[i] * fade + weights.sum(-1, keepdims=True)),
        )

    per_row = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = (jnp.zeros(q.shape, jnp.float32), per_row + _MASKED, per_row)
    out, top, total = _over_blocks(visit, start, k, segments, window)
    out, log_total = (checkpoint_name(x, RESULTS) for x in ((out / total).astype(q.dtype), top + jnp.log(total)))
    return out, (q, k, v, segments, out, log_total)


def _backward(window: int, saved: Any, d_out: jax.Array) -> Any:
    q, k, v, segments, out, log_total = saved
    expected = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def visit(carry: Any, i: Any, j: Any) -> Any:
        d_q, d_k, d_v = carry
        weights = jnp.exp(_scores(q, k, segments, window, i, j) - log_total[i])
        d_weights = _product("bqd,bkd->bqk", d_out[i], v[j])
        d_scores = weights * (d_weights - expected[i]) / math.sqrt(q.shape[-1])
        return (
            d_q.at[i].set(d_q[i] + _product("bqk,bkd->bqd", d_scores, k[j])),
            d_k.at[j].set(d_k[j] + _product("bqk,bqd->bkd", d_scores, q[i])),
            d_v.at[j].set(d_v[j] + _product("bqk,bqd->bkd", weights, d_out[i])),
        )

    gradients = _over_blocks(visit, tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v)), k, segments, window)
    return *(gradient.astype(q.dtype) for gradient in gradients), None


_blocked.defvjp(_forward, _backward)
