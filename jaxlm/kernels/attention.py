"""Causal attention: one spec of what to compute, and one interface to the kernels that compute it.

A kernel takes one device's share of
    q         [batch, seq, heads, head_dim]
    k, v      [batch, seq, kv_heads, head_dim]
    segments  [batch, seq], one value for each document's run of tokens, or None when a row is one stream
and an `AttentionSpec`, and returns an array like q. A model that has attention sinks also gives it
    sinks     [heads], a logit for each query head that joins the softmax's denominator, and has no value
Under context parallelism, q is one of the row's equal chunks, while the rest are whole, and a kernel also gets
    start     the place of the chunk's first token in the row, a traced integer
Generation goes through `KVCache.attend` in place of a kernel.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlm.kernels.ops import soft_capped
from jaxlm.parallel import sharding

RESULTS = "attention"
"""The `checkpoint_name` of a kernel's output and log-sum-exp. With both saved, remat need not run it again."""
MASKED = -1e30
"""The score of a masked pair. It is finite, so that a query that sees nothing gives no NaN."""
CACHE_AXES = ("batch", "heads", None, None)


class AttentionSpec(NamedTuple):
    """A layer's attention options, which are compiled in.

    The reference, the XLA kernel and the KV cache all take their scores from `logits` and their mask from `visible`.
    """

    window: int = 0  # how many tokens a query sees, itself included; 0 is no limit
    scale: float | None = None  # multiplies the scores; by default 1 / sqrt(head_dim)
    soft_cap: float | None = None  # the scaled scores become cap * tanh(scores / cap), as in Gemma 2

    def scaled(self, scores: jax.Array, head_dim: int) -> jax.Array:
        return scores / math.sqrt(head_dim) if self.scale is None else scores * self.scale

    def logits(self, scores: jax.Array, head_dim: int) -> jax.Array:
        """What the softmax takes: the scores, scaled and then capped."""
        return soft_capped(self.scaled(scores, head_dim), self.soft_cap)

    def visible(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """[queries, keys]: the causal and window mask between two lists of places in a row."""
        behind = queries[:, None] - keys[None, :]
        return (behind >= 0) & (behind < self.window) if self.window else behind >= 0


Kernel = Callable[..., jax.Array]
"""`kernel(q, k, v, segments, spec)`, and perhaps `sinks` and `start`. It honours or refuses every option."""


def attend(
    kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, spec: AttentionSpec, sinks: Any = None
) -> jax.Array:
    """Runs `kernel` on each device's rows and heads, because the compiler cannot partition a custom kernel."""
    rows, by_head = sharding.spec("batch"), sharding.spec("batch", "seq", "heads")
    if spec.window >= q.shape[1]:
        spec = spec._replace(window=0)
    in_specs = (by_head, by_head, by_head, rows, sharding.spec("heads"))

    @functools.partial(jax.shard_map, in_specs=in_specs, out_specs=by_head, check_vma=False)
    def on_each_device(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, sinks: Any) -> jax.Array:
        if sharding.parts("seq") > 1:
            k, v = jax.lax.all_gather((k, v), sharding.mesh_axes("seq"), axis=1, tiled=True)
            return _load_balanced(lambda chunk, start: kernel(chunk, k, v, segments, spec, sinks, start), q)
        return kernel(q, k, v, segments, spec) if sinks is None else kernel(q, k, v, segments, spec, sinks)

    return on_each_device(q, k, v, segments, sinks)


def _load_balanced(attend_from: Callable[[jax.Array, jax.Array], jax.Array], q: jax.Array) -> jax.Array:
    """Context parallelism: attention for this device's part of each row, with the same work on every device.

    Later queries see more keys. So the devices at opposite ends of a row trade the second halves of their queries,
    and then trade the results back. Tokens stay in order everywhere else, so no block or objective need know of this.
    """
    axes, count, size = sharding.mesh_axes("seq"), sharding.parts("seq"), q.shape[1] // 2
    trade = functools.partial(jax.lax.ppermute, axis_name=axes, perm=[(at, count - 1 - at) for at in range(count)])
    first, second = jnp.split(q, 2, axis=1)
    start = 2 * size * jax.lax.axis_index(axes)
    theirs = attend_from(trade(second), (2 * count - 1) * size - start)
    return jnp.concatenate([attend_from(first, start), trade(theirs)], axis=1)


def reference(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, spec: AttentionSpec, sinks: Any = None, start: Any = 0
) -> jax.Array:
    """The kernel that the others are checked against: float32, with the whole score matrix."""
    _, length, heads, size = q.shape
    mask = spec.visible(start + jnp.arange(length), jnp.arange(k.shape[1]))[None, None]
    if segments is not None:
        mask &= jax.lax.dynamic_slice_in_dim(same_document(segments), start, length, axis=2)
    k, v = (jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], axis=2) for x in (k, v))
    scores = spec.logits(jnp.einsum("bqhd,bkhd->bhqk", q.astype(jnp.float32), k, precision="highest"), size)
    weights = _softmax(jnp.where(mask, scores, MASKED), None if sinks is None else sinks[:, None, None])
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest").astype(q.dtype)


def _softmax(logits: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """Over the last axis. A sink takes its share of the total, so the weights add up to less than 1."""
    weights = jax.nn.softmax(logits)
    return weights if sinks is None else weights * jax.nn.sigmoid(jax.nn.logsumexp(logits, -1, keepdims=True) - sinks)


@jax.tree_util.register_dataclass
@dataclass
class KVCache:
    """One layer's keys and values so far. Prompts are padded on the left, so every row writes to the same slots.

    It is a ring buffer: slot `n` is at `n % capacity`. So a layer with a window needs room only for that and for the
    new tokens, which must not run past the end of the buffer.
    """

    keys: jax.Array  # [batch, kv_heads, capacity, head_dim]
    values: jax.Array
    slots: jax.Array  # [seq]: the consecutive slots that the new tokens go to
    starts: jax.Array  # [batch]: each row's first slot that is not padding

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, spec: AttentionSpec, sinks: Any = None) -> jax.Array:
        """Adds `k` and `v` to the cache, and then attends to everything in it."""
        self.keys, self.values = self._written(self.keys, k), self._written(self.values, v)
        batch, kv_heads, capacity, size = self.keys.shape
        held = self.slots[-1] - (self.slots[-1] - jnp.arange(capacity)) % capacity  # negative if nothing is there yet
        mask = spec.visible(self.slots, held) & (held >= self.starts[:, None, None])
        grouped = q.reshape(batch, len(self.slots), kv_heads, -1, size)
        scores = jnp.einsum("bqhgd,bhkd->bhqgk", grouped, self.keys, preferred_element_type=jnp.float32)
        logits = jnp.where(mask[:, None, :, None], spec.logits(scores, size), MASKED)
        weights = _softmax(logits, None if sinks is None else sinks.reshape(kv_heads, 1, -1, 1))
        return jnp.einsum("bhqgk,bhkd->bqhgd", weights.astype(self.values.dtype), self.values).reshape(q.shape)

    def _written(self, old: jax.Array, new: jax.Array) -> jax.Array:
        place = self.slots[0] % old.shape[2]
        updated = jax.lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2).astype(old.dtype), place, axis=2)
        return sharding.constrain(updated, *CACHE_AXES)


def refuse_soft_cap_and_sinks(kernel: str, spec: AttentionSpec, sinks: Any) -> None:
    if spec.soft_cap or sinks is not None:
        raise NotImplementedError(f"{kernel} attention has neither a soft cap nor sinks")


def same_document(segments: jax.Array) -> jax.Array:
    """[batch, 1, seq, seq]: whether two tokens are of one document."""
    return segments[:, None, :, None] == segments[:, None, None, :]


def pad_rows(x: jax.Array, multiple: int) -> jax.Array:
    """Pads [batch, seq, ...] to a `multiple` of tokens. The causal mask hides that padding from every real query."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2))


def pad_to_blocks(block: int, q: jax.Array, *whole_rows: Any) -> Any:
    """Pads each array to whole blocks. The `whole_rows` also cover the padding of a `q` that is their last chunk."""
    length = block * math.ceil((whole_rows[0].shape[1] + -q.shape[1] % block) / block)
    return pad_rows(q, block), *jax.tree.map(lambda x: pad_rows(x, length), whole_rows)


def chunk_of(x: Any, start: Any, size: int) -> Any:
    """The tokens from `start` on of [batch, seq, ...] arrays. Without a `start`, the queries are the whole row."""
    return x if start is None else jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, axis=1), x)
