"""Which row of which source stands at each place of a run. Any place is found by arithmetic."""

import bisect
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Protocol

from jaxlm.data.batch import Batch
from jaxlm.data.shuffle import shuffled


class Table(Protocol):
    """A source's fixed rows."""

    @property
    def tokens(self) -> int:
        """In all the rows, without padding."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Batch: ...


class Mixture:
    """`weights` are shares of tokens. With none, an epoch is one shuffle of the rows of all the tables."""

    def __init__(self, tables: Sequence[Table], weights: Sequence[float], seed: int) -> None:
        self._tables, self._is_weighted, self._seed = tables, bool(weights), seed
        sizes = [len(table) for table in tables]
        if weights:
            # A table of emptier rows needs more of them. Integers, so that every host rounds alike at any step.
            rates = [
                Fraction(weight) * len(table) / table.tokens for weight, table in zip(weights, tables, strict=True)
            ]
            scale = 2**64 / sum(rates)
            sizes = [max(round(rate * scale), 1) for rate in rates]
        self._bounds = [0, *itertools.accumulate(sizes)]

    @property
    def row_shares(self) -> list[float]:
        return [(high - low) / self._bounds[-1] for low, high in itertools.pairwise(self._bounds)]

    def __getitem__(self, place: int) -> Batch:
        table, row = self.locate(place)
        return self._tables[table][row]

    def locate(self, place: int) -> tuple[int, int]:
        """The numbers of a table and of a row in it."""
        if not self._is_weighted:
            epoch, place = divmod(place, self._bounds[-1])
            place = shuffled(place, self._bounds[-1], self._seed, epoch)
            table = bisect.bisect_right(self._bounds, place) - 1
            return table, place - self._bounds[table]
        table, place = self._deal(place)
        epoch, place = divmod(place, len(self._tables[table]))
        return table, shuffled(place, len(self._tables[table]), self._seed, epoch, table)

    def _deal(self, place: int) -> tuple[int, int]:
        """The table whose turn it is, and how many turns it has had.

        Halves the tables until one is left. Of any first n places, the first half gets its share of n, rounded,
        so a table is never off its own share by more than half a row for each halving.
        """
        low, high = 0, len(self._tables)
        while high - low > 1:
            middle = (low + high) // 2
            part, whole = self._bounds[middle] - self._bounds[low], self._bounds[high] - self._bounds[low]
            before, after = ((n * part + whole // 2) // whole for n in (place, place + 1))
            low, high, place = (low, middle, before) if after > before else (middle, high, place - before)
        return low, place
