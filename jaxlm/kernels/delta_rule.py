"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024): linear attention whose state is a matrix for each head.

For each token, in order:
    state = exp(log_decay) * state
    state = state + outer(k, beta * (v - k @ state))
    out   = q @ state
with
    q, k             [batch, seq, key_heads, key_dim]; a key's norm is at most 1
    v, out           [batch, seq, heads, value_dim]; consecutive heads share a key head
    log_decay, beta  [batch, seq, heads], float32
    state            [batch, heads, key_dim, value_dim], float32
A `log_decay` of -inf resets the state, which is how a document starts.
"""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlm.kernels.attention import RESULTS, pad_rows
from jaxlm.parallel.sharding import mesh_axes, parts, spec

_CHUNK = 64  # tokens that one step of the state covers
_BLOCK = 2048  # tokens whose chunks are prepared together, and recomputed together in the backward pass
_MIN_LOG_DECAY = -1e4  # its exp is exactly 0, and unlike -inf it can be multiplied by a mask

_dot = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
_exact_dot = functools.partial(jnp.matmul, precision="highest")


def gated_delta_rule(
    q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The outputs and the final state. Each device computes its own rows and heads, with no communication.

    The recurrence needs whole rows, so under `mesh.context` the devices first trade their tokens for heads.
    """
    rows, heads = spec("batch")[0], mesh_axes("heads")
    if q.shape[2] % (parts("heads") * parts("seq")) == 0:  # or else each of them computes the same heads
        heads += mesh_axes("seq")
    by_head, states = jax.P(rows, None, heads), jax.P(rows, heads)
    rule = recurrent if q.shape[1] == 1 else chunked
    sharded = jax.shard_map(rule, in_specs=(*[by_head] * 5, states), out_specs=(by_head, states), check_vma=False)
    return sharded(q, k, v, log_decay, beta, state)


def recurrent(
    q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One token at a time, in float32. It decodes, and it is the reference for `chunked`."""

    def step(state: jax.Array, token: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, k, v, log_decay, beta = token
        state = jnp.exp(log_decay)[..., None, None] * state
        update = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state += k[..., None] * update[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    state, out = jax.lax.scan(step, state, [x.astype(jnp.float32).swapaxes(0, 1) for x in (q, k, v, log_decay, beta)])
    return out.swapaxes(0, 1).astype(v.dtype), state


def chunked(
    q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The same result from matmuls, in the dtype of `v`. The backward pass keeps the inputs and one state a block."""
    batch, length = v.shape[:2]
    blocks, chunk = -(-length // _BLOCK), min(length, _CHUNK)

    def split(x: jax.Array) -> jax.Array:
        """[blocks, chunks, batch, heads, chunk, ...]. The padding has no decay and no update, so it keeps the state."""
        x = pad_rows(x, blocks * chunk).reshape(batch, blocks, -1, chunk, *x.shape[2:])
        return jnp.moveaxis(x, (0, 3), (2, 4))

    def step(state: jax.Array, block: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jax.checkpoint(_block, prevent_cse=blocks == 1)(checkpoint_name(state, RESULTS), *block)

    state, out = jax.lax.scan(step, state, [split(x) for x in (q, k, v, jnp.maximum(log_decay, _MIN_LOG_DECAY), beta)])
    out = jnp.moveaxis(out, (2, 4), (0, 3)).reshape(batch, -1, *v.shape[2:])
    return checkpoint_name(out[:, :length], RESULTS), state


def _block(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The state after some chunks, and their outputs. Arrays are [chunks, batch, heads, chunk, ...]."""
    dtype, causal = v.dtype, jnp.tri(v.shape[3], dtype=jnp.float32)
    q, k, qk, kk = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k, _dot(q, k.mT), _dot(k, k.mT)))

    # decay[i, j] is what is left at token i of token j's update. Each exponent is summed on its own: as a difference
    # of two running sums, it would lose its digits after a strong decay or a reset.
    decay = causal * jnp.exp(_exact_dot(causal * log_decay[..., None, :], jnp.tril(causal, -1)))
    from_start, to_end = decay[..., 0] * jnp.exp(log_decay[..., :1]), decay[..., -1, :]

    # A token's update depends on the earlier ones in its chunk. Solving that triangular system leaves
    # updates = values - keys @ state, where only the state at the chunk's start is unknown.
    solve = _unit_lower_inverse(jnp.tril(beta[..., None] * decay * kk, -1)) * beta[..., None, :]
    values = _dot(solve.astype(dtype), v)
    keys = (solve * from_start[..., None, :]).astype(dtype) @ k

    def step(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        values, keys, decayed_k, kept = chunk
        start = state.astype(dtype)
        updates = (values - _dot(keys, start)).astype(dtype)
        return kept[..., None, None] * state + _dot(decayed_k.mT, updates), (start, updates)

    decayed_k = (to_end[..., None] * k).astype(dtype)
    state, by_chunk = jax.lax.scan(step, state, (values, keys, decayed_k, from_start[..., -1]))
    starts, updates = by_chunk
    out = from_start[..., None] * _dot(q, starts) + _dot((decay * qk).astype(dtype), updates)
    return state, out.astype(dtype)


@jax.custom_jvp
def _unit_lower_inverse(lower: jax.Array) -> jax.Array:
    """The inverse of `I + lower`, for strictly lower triangular matrices, by doubling the inverted diagonal blocks.

    `solve_triangular` loops over the rows on a TPU, and the powers in a Neumann series explode when keys repeat.
    """
    index = jnp.arange(lower.shape[-1])
    differing_bits = index[:, None] ^ index
    inverse = jnp.eye(len(index), dtype=lower.dtype) - jnp.where(differing_bits == 1, lower, 0)
    for level in range(1, (len(index) - 1).bit_length()):
        corners = jnp.where(differing_bits >> level == 1, lower, 0)  # what joins two blocks of 2**level rows
        inverse -= _exact_dot(_exact_dot(inverse, corners), inverse)
    return inverse


@_unit_lower_inverse.defjvp
def _unit_lower_inverse_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -_exact_dot(_exact_dot(inverse, tangents[0]), inverse)
