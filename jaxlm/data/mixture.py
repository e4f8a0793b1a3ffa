"""The order of the training data: which row of which source comes at each index of a run.

The shuffle and the mixture are computed from the index, not stored, so any step costs the same to find. They are
defined here because a library could change its order, and with it the batches of a resumed run.
"""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Sequence
from fractions import Fraction

from jaxlm.data.batch import Batch
from jaxlm.data.rows import Rows

_FEISTEL_ROUNDS = 6
_UINT64 = 2**64 - 1


class Mixture:
    """`weights` are the tables' shares of the tokens. Without weights, an epoch is one shuffle of all their rows."""

    def __init__(self, tables: Sequence[Rows], weights: Sequence[float], seed: int) -> None:
        self._tables, self._is_weighted, self._seed = tables, bool(weights), seed
        sizes = [len(table) for table in tables]
        if weights:
            # A table with more padding needs more rows. Sizes are integers, so every host rounds alike at any step.
            rates = [
                Fraction(weight) * len(table) / table.tokens for weight, table in zip(weights, tables, strict=True)
            ]
            scale = 2**64 / sum(rates)
            sizes = [max(round(rate * scale), 1) for rate in rates]
        self._bounds = [0, *itertools.accumulate(sizes)]

    @property
    def row_shares(self) -> list[float]:
        return [(high - low) / self._bounds[-1] for low, high in itertools.pairwise(self._bounds)]

    def __getitem__(self, index: int) -> Batch:
        table, row = self.locate(index)
        return self._tables[table][row]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns the number of the table, and of the row in it."""
        if not self._is_weighted:
            epoch, index = divmod(index, self._bounds[-1])
            index = shuffled(index, self._bounds[-1], self._seed, epoch)
            table = bisect.bisect_right(self._bounds, index) - 1
            return table, index - self._bounds[table]
        table, index = self._interleave(index)
        epoch, index = divmod(index, len(self._tables[table]))
        return table, shuffled(index, len(self._tables[table]), self._seed, epoch, table)

    def _interleave(self, index: int) -> tuple[int, int]:
        """Returns the table that supplies `index`, and how many rows it has supplied before.

        It bisects the list of tables. Of the first n indices, the first half gets its share of n, rounded. So a table
        is off its exact share by at most half a row for each bisection.
        """
        low, high = 0, len(self._tables)
        while high - low > 1:
            middle = (low + high) // 2
            part, whole = self._bounds[middle] - self._bounds[low], self._bounds[high] - self._bounds[low]
            before, after = ((n * part + whole // 2) // whole for n in (index, index + 1))
            low, high, index = (low, middle, before) if after > before else (middle, high, index - before)
        return low, index


def shuffled(index: int, size: int, *seed: int) -> int:
    """Element `index` of a permutation of `range(size)`. Each `seed` gives an unrelated one."""
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    mask, keys = (1 << half) - 1, _round_keys(seed)
    # A Feistel network permutes a power of four; repeating it until the value is in range permutes `size`.
    while True:
        left, right = index >> half, index & mask
        for key in keys:
            x = right + key  # through SplitMix64's finalizer
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
            x = (x ^ x >> 27) * 0x94D049BB133111EB & _UINT64
            left, right = right, left ^ (x ^ x >> 31) & mask
        index = left << half | right
        if index < size:
            return index


@functools.lru_cache(maxsize=1024)
def _round_keys(seed: tuple[int, ...]) -> list[int]:
    stream = hashlib.shake_128(" ".join(map(str, seed)).encode()).digest(8 * _FEISTEL_ROUNDS)
    return [int.from_bytes(stream[start : start + 8]) for start in range(0, len(stream), 8)]
