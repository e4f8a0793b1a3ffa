"""Prefix caching: one sequence's KV cache, kept between prompts, so that the tokens they start with run only once."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlm.data.chat.examples import shared_length
from jaxlm.inference.generation import MAX_CHUNK, Cache, Generator, power_of_two
from jaxlm.model.weights import Weights

# Padding would enter a Gated DeltaNet's state, so tokens run in chunks of exactly these sizes, each compiled once.
_CHUNKS = (64, 8, 1)
_MIN_SLOTS = 1024


class _State(NamedTuple):
    ids: tuple[int, ...]
    cache: Cache  # after `ids`


class PrefixCache:
    """Runs a sequence, starting from as much of the one before as the two share.

    A layer with full attention can go back to any earlier token. A sliding window overwrites its oldest keys, and a
    Gated DeltaNet has only its latest state. Those layers go back to a snapshot, or else to the start.
    """

    def __init__(self, generator: Generator, weights: Weights) -> None:
        self._generator, self._weights, model = generator, weights, generator.model
        self._is_recurrent = any(kind.group == "delta_blocks" for kind in model.kinds)
        self._slots = max(min(power_of_two(model.config.context_length), _MIN_SLOTS), MAX_CHUNK)
        # The layers whose cache stops growing, however long the sequence gets.
        shapes = (generator.cache_shapes(slots) for slots in (2**30, 2**31))
        self._forgetful = [n for n, (some, more) in enumerate(zip(*shapes, strict=True)) if some == more]
        self._state: _State | None = None
        self._snapshot: _State | None = None  # of those layers alone

    def prefill(self, ids: Sequence[int], settled: int) -> jax.Array:
        """The logits after `ids`. The next prompt is expected to start with the first `settled` of them."""
        settled = min(settled, len(ids) - 1) if self._forgetful else len(ids) - 1
        state = self._rewound(ids[:settled])
        self._state, self._snapshot = state, None
        if self._forgetful:
            if len(state.ids) < settled:
                self.extend(ids[len(state.ids) : settled])
            state = self._state
            self._snapshot = _State(state.ids, jax.tree.map(jnp.copy, [state.cache[n] for n in self._forgetful]))
        return self.extend(ids[len(state.ids) :])

    def extend(self, new: Sequence[int]) -> jax.Array:
        """Appends one or more tokens, and returns the logits after them."""
        assert self._state
        # A step consumes its cache, so after a KeyboardInterrupt in here the next prefill must start afresh.
        (ids, cache), self._state = self._state, None
        slot, ids = len(ids), (*ids, *new)
        if len(ids) > self._slots:
            self._slots = power_of_two(len(ids))
            cache = self._grown(cache)
        while slot < len(ids):
            room = MAX_CHUNK - slot % MAX_CHUNK  # a chunk must not run past the end of a window's ring buffer
            size = next(size for size in _CHUNKS if size <= min(len(ids) - slot, room))
            logits, cache = self._generator.run(self._weights, cache, ids[slot : slot + size], slot)
            slot += size
        self._state = _State(ids, cache)
        return logits

    def _rewound(self, ids: Sequence[int]) -> _State:
        """The state after the longest prefix of `ids` that can be had without running a token."""
        if state := self._state:
            shared = shared_length(state.ids, ids)
            has_wrapped = any(len(state.ids) > keys.shape[2] for keys, _ in state.cache)
            if shared == len(state.ids) or not (self._is_recurrent or has_wrapped):
                return _State(state.ids[:shared], state.cache)  # later slots are masked until they are written again
            if self._snapshot and len(self._snapshot.ids) <= shared:
                saved = dict(zip(self._forgetful, self._snapshot.cache, strict=True))
                cache = [saved.get(n, layer) for n, layer in enumerate(state.cache)]
                return _State(self._snapshot.ids, self._grown(cache))
        self._state = None  # frees its memory first
        return _State((), self._generator.empty_cache(self._slots))

    def _grown(self, cache: Cache) -> Cache:
        """`cache` with the current number of slots. A ring buffer that grows has not wrapped round yet."""

        def grown(old: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            padding = [(0, wanted - size) for size, wanted in zip(old.shape, like.shape, strict=True)]
            return old if old.shape == like.shape else jax.device_put(jnp.pad(old, padding), old.sharding)

        return jax.tree.map(grown, cache, self._generator.cache_shapes(self._slots))
