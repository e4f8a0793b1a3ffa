"""Scoring passages of any length, each alone, packed into rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm.data.batch import Batch, padding_row


class Passage(NamedTuple):
    ids: np.ndarray
    given: int = 1  # how many of them are only read; the rest are scored


class Place(NamedTuple):
    """Where a part of a passage lies."""

    passage: int
    row: int
    columns: slice


def pack(passages: Sequence[Passage], seq_len: int) -> tuple[list[Batch], list[Place]]:
    """Rows in which each scored token is a target once. A passage is cut only if it is longer than a row."""
    rows: list[Batch] = []
    places, free = [], np.zeros(0, int)
    parts = [(number, part) for number, passage in enumerate(passages) for part in _parts(passage, seq_len)]
    for segment, (number, (ids, given)) in enumerate(sorted(parts, key=lambda part: -len(part[1].ids)), 1):
        size = len(ids) - 1
        if not (free >= size).any():
            rows.append(padding_row(seq_len))
            free = np.append(free, seq_len)
        index = int((free >= size).argmax())
        row, columns = rows[index], slice(seq_len - free[index], seq_len - free[index] + size)
        row.tokens[columns], row.targets[columns], row.segments[columns] = ids[:-1], ids[1:], segment
        row.positions[columns], row.weights[columns] = np.arange(size), np.arange(1, size + 1) >= given
        free[index] -= size
        places.append(Place(number, index, columns))
    return rows, places


def _parts(passage: Passage, seq_len: int) -> Iterator[Passage]:
    """A part's last target is the next part's first input. A long prompt loses its start before its answer is cut."""
    first = min(max(len(passage.ids) - 1 - seq_len, 0), passage.given - 1)
    for start in range(first, len(passage.ids) - 1, seq_len):
        yield Passage(passage.ids[start : start + seq_len + 1], passage.given - start)
