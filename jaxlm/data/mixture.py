"""The order of the training rows: each source is shuffled, and the sources are mixed anew in each stage of a run.

The order is computed from the step, so any step costs the same to find. A library could change its shuffle, and with
it the batches of a resumed run, so the shuffle is defined here.
"""

import bisect
import functools
import hashlib
import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from jaxlm.config import Config

_FEISTEL_ROUNDS = 6
_UINT64 = 2**64 - 1
_BLOCK = 2**16  # indices that a `_JointEpoch` shuffles at once


class Part(NamedTuple):
    """A source in a mixture. Its content identifies it, so that it may move."""

    source: str
    rows: int
    tokens: int
    weight: float | None = None  # its share of the tokens; None is by its size


class Stage(NamedTuple):
    """What the steps from `step` on read. Checkpoints hold these fields, and those of `Part`, by name."""

    step: int
    batch_size: int
    samples: int  # how many consecutive rows of a batch are the same: GRPO's completions of one prompt
    seq_len: int
    parts: tuple[Part, ...]  # none has a weight of 0

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"parts": [part._asdict() for part in self.parts]}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(**{**saved, "parts": tuple(Part(**part) for part in saved["parts"])})


def declared_stages(config: Config, sources: Sequence[Part]) -> list[Stage]:
    """The stages of a run that has had `config` from step 1."""
    data, stages = config.data, []
    samples = config.objective.resolved(data.seq_len).samples or 1
    for step, weights in [(1, data.weights or [None] * len(sources)), *data.stages]:
        parts = [part._replace(weight=weight) for part, weight in zip(sources, weights, strict=True) if weight != 0]
        if len(parts) == 1 < len(sources):  # as if data.train had no other source
            parts = [parts[0]._replace(weight=None)]
        stages.append(Stage(step, config.train.batch_size, samples, data.seq_len, tuple(parts)))
    return stages


def continued(past: Sequence[Stage], step: int, declared: Sequence[Stage]) -> list[Stage]:
    """The stages of a run that followed `past` up to `step`, and follows `declared` from there."""
    stages = [stage for stage in past if stage.step <= step]
    if not stages:
        return list(declared)
    following = [stage for stage in declared if stage.step <= step + 1][-1]
    if following._replace(step=stages[-1].step) != stages[-1]:
        stages.append(following._replace(step=step + 1))
    return stages + [stage for stage in declared if stage.step > step + 1]


class RowOrder:
    """Which row of which source each step reads.

    Steps count off indices in one endless sequence. A `_Mixture` gives each index to a source, which reads its own
    rows in a new shuffle for each epoch. The exception is a run that starts without weights: until its mixture
    changes, an epoch is one shuffle of the rows of all sources.
    """

    def __init__(self, stages: Sequence[Stage], seed: int) -> None:
        self.stages, self._seed = stages, seed
        # A source's number seeds its shuffles, so it must not depend on the sources that come or go later.
        sources = dict.fromkeys(part.source for stage in stages for part in stage.parts)
        self._numbers = {source: number for number, source in enumerate(sources)}
        self._mixtures: list[_Mixture] = []
        self._first_indices = [self.total(_indices_per_step, stage.step - 1) for stage in stages]
        self._is_joint = stages[0].parts[0].weight is None
        self._cut: _JointEpoch | None = None  # the joint epoch that a change of mixture interrupts
        for stage, first in zip(stages, self._first_indices, strict=True):
            parts = sorted(stage.parts, key=lambda part: self._numbers[part.source])
            mixture = _Mixture(parts, first)
            if not self._mixtures:
                self._mixtures.append(mixture)
            elif mixture.shares != self._mixtures[-1].shares:
                mixture.read_before = self._read_before(first)
                self._mixtures.append(mixture)

    def stage_at(self, step: int) -> Stage:
        return self.stages[self._stage_number(step)]

    def locate(self, step: int, row: int) -> tuple[str, int]:
        """The source that a row of a step's batch comes from, and which of its rows it is."""
        stage = self.stages[number := self._stage_number(step)]
        index = self._first_indices[number] + ((step - stage.step) * stage.batch_size + row) // stage.samples
        mixture = self._mixtures[bisect.bisect_right(self._mixtures, index, key=lambda each: each.first) - 1]
        if self._is_joint and mixture is self._mixtures[0]:
            epoch, index = divmod(index, mixture.bounds[-1])
            index = shuffled(index, mixture.bounds[-1], self._seed, epoch)
            at = bisect.bisect_right(mixture.bounds, index) - 1
            return mixture.parts[at].source, index - mixture.bounds[at]
        part, position = mixture.interleave(index)
        epoch, position = divmod(mixture.read_before[part.source] + position, part.rows)
        number = self._numbers[part.source]
        if self._cut and self._cut.epoch == epoch and number < len(self._mixtures[0].parts):
            return part.source, self._cut.row(number, position)
        return part.source, shuffled(position, part.rows, self._seed, epoch, number)

    def rows_read(self, steps: int) -> dict[str, float]:
        """By source, in the first `steps` steps, as their shares give it."""
        end, read = self.total(_indices_per_step, steps), dict.fromkeys(self._numbers, 0.0)
        for mixture, stop in zip(self._mixtures, [*(each.first for each in self._mixtures[1:]), end], strict=True):
            for source, share in mixture.shares.items():
                read[source] += float(max(min(stop, end) - mixture.first, 0) * share)
        return read

    def total(self, per_step: Callable[[Stage], int], steps: int) -> int:
        """The sum of `per_step` over the first `steps` steps."""
        return sum(per_step(stage) * max(min(last, steps) - stage.step + 1, 0) for stage, last in self._spans(steps))

    def steps_for(self, per_step: Callable[[Stage], int], amount: float) -> int:
        """The fewest steps whose `total` reaches `amount`."""
        stage = [each for each in self.stages if each.step == 1 or self.total(per_step, each.step - 1) < amount][-1]
        left = Fraction(amount) - self.total(per_step, stage.step - 1)
        return stage.step - 1 + math.ceil(left / per_step(stage))

    def _spans(self, steps: int) -> Iterator[tuple[Stage, int]]:
        return zip(self.stages, [*(stage.step - 1 for stage in self.stages[1:]), steps], strict=True)

    def _stage_number(self, step: int) -> int:
        return bisect.bisect_right(self.stages, step, key=lambda stage: stage.step) - 1

    def _read_before(self, index: int) -> Counter[str]:
        """How many rows each source has supplied, where the latest mixture ends at `index`."""
        mixture = self._mixtures[-1]
        if not (self._is_joint and mixture.first == 0):
            return mixture.read_before + mixture.supplied(index)
        epoch, index = divmod(index, mixture.bounds[-1])
        self._cut = _JointEpoch(mixture.bounds, self._seed, epoch) if index else None
        seen = self._cut.supplied(index) if self._cut else [0] * len(mixture.parts)
        return Counter({part.source: epoch * part.rows + seen[at] for at, part in enumerate(mixture.parts)})


def _indices_per_step(stage: Stage) -> int:
    return stage.batch_size // stage.samples


class _Mixture:
    """Gives the indices from `first` on to the sources, in turns that follow their shares."""

    def __init__(self, parts: Sequence[Part], first: int) -> None:
        self.parts, self.first, self.read_before = parts, first, Counter[str]()
        sizes = [part.rows for part in parts]
        if parts[0].weight is not None:
            # A source with more padding needs more rows. Sizes are integers, so every host rounds alike at any step.
            rates = [Fraction(part.weight or 0) * part.rows / part.tokens for part in parts]
            scale = 2**64 / sum(rates)
            sizes = [max(round(rate * scale), 1) for rate in rates]
        self.bounds = [0, *itertools.accumulate(sizes)]
        self.shares = {part.source: Fraction(size, self.bounds[-1]) for part, size in zip(parts, sizes, strict=True)}

    def interleave(self, index: int) -> tuple[Part, int]:
        """The source that supplies `index`, and how many rows it has supplied to this mixture before.

        It bisects the list of sources. Of the first n indices, the first half gets its share of n, rounded. So a source
        is off its exact share by at most half a row for each bisection.
        """
        low, high, index = 0, len(self.parts), index - self.first
        while high - low > 1:
            middle = (low + high) // 2
            before, after = (self._first_half(n, low, high) for n in (index, index + 1))
            low, high, index = (low, middle, before) if after > before else (middle, high, index - before)
        return self.parts[low], index

    def supplied(self, index: int) -> Counter[str]:
        """How many rows each source supplies before `index`."""

        def split(count: int, low: int, high: int) -> dict[str, int]:
            if high - low == 1:
                return {self.parts[low].source: count}
            middle, first = (low + high) // 2, self._first_half(count, low, high)
            return split(first, low, middle) | split(count - first, middle, high)

        return Counter(split(index - self.first, 0, len(self.parts)))

    def _first_half(self, count: int, low: int, high: int) -> int:
        part, whole = self.bounds[(low + high) // 2] - self.bounds[low], self.bounds[high] - self.bounds[low]
        return (count * part + whole // 2) // whole


class _JointEpoch:
    """One shuffle of the rows of all sources, as each source sees it, so that each can finish that epoch alone.

    No formula tells how many of its first indices fall in a source. So they are counted, as far as the run has read.
    """

    def __init__(self, bounds: Sequence[int], seed: int, epoch: int) -> None:
        self.epoch, self._bounds, self._seed = epoch, tuple(bounds), (seed, epoch)
        self._counts = [np.zeros(len(bounds) - 1, np.int64)]  # of each source, before each block
        self._lock = threading.Lock()  # rows are fetched in threads
        self._block = functools.lru_cache(maxsize=2 * len(bounds))(self._shuffled_block)

    def supplied(self, index: int) -> list[int]:
        """How many rows each source supplies before `index`."""
        if len(self._bounds) == 2:
            return [index]
        block, rest = divmod(index, _BLOCK)
        self._count_until(lambda: len(self._counts) > block)
        return (self._counts[block] + self._by_source(self._block(block)[:rest])).tolist()

    def row(self, source: int, position: int) -> int:
        """The row that a source supplies after `position` others."""
        if len(self._bounds) == 2:
            return shuffled(position, self._bounds[-1], *self._seed)
        self._count_until(lambda: self._counts[-1][source] > position)
        block = bisect.bisect_right(self._counts, position, key=lambda counts: counts[source]) - 1
        rows, (low, high) = self._block(block), self._bounds[source : source + 2]
        return int(rows[(low <= rows) & (rows < high)][position - self._counts[block][source]]) - low

    def _count_until(self, is_enough: Callable[[], bool]) -> None:
        with self._lock:
            while not is_enough():
                self._counts.append(self._counts[-1] + self._by_source(self._block(len(self._counts) - 1)))

    def _by_source(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(self._bounds[1:], rows, "right"), minlength=len(self._bounds) - 1)

    def _shuffled_block(self, block: int) -> np.ndarray:
        """`shuffled` for many indices at once."""
        size = self._bounds[-1]
        rows = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, size), dtype=np.uint64)
        pending = np.arange(len(rows))
        while pending.size:
            rows[pending] = _feistel(rows[pending], size, self._seed)
            pending = pending[rows[pending] >= size]
        return rows.astype(np.int64)


def shuffled(index: int, size: int, *seed: int) -> int:
    """Element `index` of a permutation of `range(size)`. Each `seed` gives an unrelated one."""
    while (index := _feistel(index, size, seed)) >= size:
        pass
    return index


def _feistel(index: Any, size: int, seed: tuple[int, ...]) -> Any:
    """Permutes a power of four that is at least `size`. Repeated until the value is in range, it permutes `size`."""
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    mask = (1 << half) - 1
    left, right = index >> half, index & mask
    for key in _round_keys(seed):
        x = right + key  # through SplitMix64's finalizer
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
        x = (x ^ x >> 27) * 0x94D049BB133111EB & _UINT64
        left, right = right, left ^ (x ^ x >> 31) & mask
    return left << half | right


@functools.lru_cache(maxsize=1024)
def _round_keys(seed: tuple[int, ...]) -> list[int]:
    stream = hashlib.shake_128(" ".join(map(str, seed)).encode()).digest(8 * _FEISTEL_ROUNDS)
    return [int.from_bytes(stream[start : start + 8]) for start in range(0, len(stream), 8)]
