"""One interface to causal attention, whichever kernel computes it.

A kernel takes one device's share of
    q         [batch, seq, heads, head_dim]
    k, v      [batch, seq, kv_heads, head_dim]
    segments  [batch, seq], one value for each document's run of tokens, or None when a row is one stream
    window    how many tokens a query sees, itself included; 0 is no limit
and returns an array like q. It applies the 1/sqrt(head_dim) scale itself.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlm.parallel.sharding import spec

Kernel = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None, int], jax.Array]

RESULTS = "attention"
"""The `checkpoint_name` of a kernel's output and log-sum-exp. With both kept, its forward pass need not run again."""


def attend(
    kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int
) -> jax.Array:
    """Runs `kernel` on each device's rows and heads; the compiler cannot partition a custom kernel."""
    by_head = spec("batch", None, "heads")
    window = window if window < q.shape[1] else 0

    @functools.partial(
        jax.shard_map, in_specs=(by_head, by_head, by_head, spec("batch")), out_specs=by_head, check_vma=False
    )
    def on_each_device(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None) -> jax.Array:
        return kernel(q, k, v, segments, window)

    return on_each_device(q, k, v, segments)


def visible(queries: jax.Array, keys: jax.Array, window: int) -> jax.Array:
    """[queries, keys]: the causal and window mask between two lists of places in a row."""
    behind = queries[:, None] - keys[None, :]
    return (behind >= 0) & (behind < window) if window else behind >= 0


def dense_mask(length: int, segments: jax.Array | None, window: int) -> jax.Array:
    """[batch or 1, 1, seq, seq]: every pair that may attend."""
    mask = visible(jnp.arange(length), jnp.arange(length), window)[None, None]
    return mask if segments is None else mask & (segments[:, None, :, None] == segments[:, None, None, :])


def reference(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int) -> jax.Array:
    """Attention as it is defined, in float32, with the whole score matrix."""
    group = q.shape[2] // k.shape[2]
    k, v = (jnp.repeat(x.astype(jnp.float32), group, axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q.astype(jnp.float32), k, precision="highest") / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(scores, where=dense_mask(q.shape[1], segments, window))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest").astype(q.dtype)
