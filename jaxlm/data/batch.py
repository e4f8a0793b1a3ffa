"""The batch: the five arrays that training, scoring and every objective take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Five [batch, seq_len] arrays, or [seq_len] for one row. Padding is zero in all of them."""

    tokens: Any  # int32: the inputs
    targets: Any  # int32: the token that follows each input
    segments: Any  # int32: from 1; a token attends only to its own segment
    positions: Any  # int32: from 0 in each segment
    weights: Any  # float32: the weight of each target in the loss


def padding_row(seq_len: int) -> Batch:
    tokens, targets, segments, positions = np.zeros((4, seq_len), np.int32)
    return Batch(tokens, targets, segments, positions, np.zeros(seq_len, np.float32))


def stack_rows(rows: Sequence[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*rows, strict=True)))
