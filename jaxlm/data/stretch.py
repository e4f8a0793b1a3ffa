"""A run of tokens, and its hash.

The hash is the polynomial sum(x[i] * BASE**i) modulo 2**64. The hashes of neighbours combine, so one
pass checks each block of a file and fingerprints a source however it was divided among files and machines.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

BLOCK = 512  # tokens under one checksum
_BASE = 0x9E3779B97F4A7C15  # odd, so any change to a single token changes the sum
_WORD = 2**64


class Stretch(NamedTuple):
    ids: np.ndarray  # int32
    closes: np.ndarray  # bool: whether the token is the last of its document

    def between(self, start: int, stop: int | None = None) -> "Stretch":
        return Stretch(self.ids[start:stop], self.closes[start:stop])


def joined(stretches: Sequence[Stretch]) -> Stretch:
    return stretches[0] if len(stretches) == 1 else Stretch(*map(np.concatenate, zip(*stretches, strict=True)))


def block_sums(stretch: Stretch) -> np.ndarray:
    """The hash of each `BLOCK` tokens."""
    values = np.zeros(-(-len(stretch.ids) // BLOCK) * BLOCK, np.uint64)
    values[: len(stretch.ids)] = stretch.ids * 2
    values[stretch.closes.nonzero()] += 1
    return values.reshape(-1, BLOCK).dot(_BLOCK_POWERS)


def sum_of_blocks(sums: np.ndarray) -> int:
    """The hash of a whole stretch, from its `block_sums`."""
    return int(sums @ _powers(pow(_BASE, BLOCK, _WORD), len(sums)))


def sum_of_neighbours(lengths_and_sums: Iterable[tuple[int, int]]) -> int:
    total, place = 0, 0
    for length, value in lengths_and_sums:
        total, place = total + value * pow(_BASE, place, _WORD), place + length
    return total % _WORD


def _powers(base: int, count: int) -> np.ndarray:
    factors = np.full(count, base, np.uint64)
    factors[:1] = 1
    return factors.cumprod()


_BLOCK_POWERS = _powers(_BASE, BLOCK)
