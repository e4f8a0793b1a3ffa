"""Dividing items among as few rows as will hold them whole.

It works on the number of items of each size, and repeats a good row as often as those allow, so its time grows
with the row's length and hardly with the number of items.
"""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_SIZES_TRIED = 128  # for one row; more take longer and fill it no better


class Packing(NamedTuple):
    """Row r holds `items[bounds[r] : bounds[r + 1]]`."""

    items: np.ndarray
    bounds: np.ndarray


def pack(sizes: np.ndarray, capacity: int) -> Packing:
    """Each size is from 1 to `capacity`. The result depends on nothing else."""
    by_size, counts = np.argsort(sizes, kind="stable"), np.bincount(sizes)
    left = {size: count for size, count in enumerate(counts.tolist()) if count}
    ends, available = counts.cumsum().tolist(), sorted(left)
    items, widths = [by_size[:0]], [0]
    while available:
        row = _fullest_row(available, left, capacity)
        repeats = min(left[size] // uses for size, uses in row.items())
        columns = []
        for size, uses in row.items():
            first = ends[size] - left[size]
            columns.append(by_size[first : first + repeats * uses].reshape(uses, repeats))
            left[size] -= repeats * uses
            if not left[size]:
                del available[bisect.bisect_left(available, size)]
        items.append(np.concatenate(columns).T.ravel())
        widths += [row.total()] * repeats
    return Packing(np.concatenate(items), np.cumsum(widths))


def _fullest_row(available: Sequence[int], left: Mapping[int, int], capacity: int) -> Counter[int]:
    """The largest item, and those that best fill the rest: a subset sum, with a bit for each sum within reach."""
    largest = available[-1]
    room = capacity - largest
    fitting = bisect.bisect_right(available, room)
    reachable, within_room, steps = 1, (2 << room) - 1, []
    for index in range(fitting - 1, -1, -(fitting // _SIZES_TRIED + 1)):
        size = available[index]
        for _ in range(min(left[size] - (size == largest), room // size)):
            steps.append((size, reachable))
            reachable |= reachable << size & within_room
        if reachable >> room:
            break
    row, total = Counter([largest]), reachable.bit_length() - 1
    for size, before in reversed(steps):
        if not before >> total & 1:
            row[size] += 1
            total -= size
    return row
