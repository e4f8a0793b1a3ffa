"""The rows of a `Batch`. A source's tokens form a fixed table of rows, and any row can be read by its index.

Text is laid end to end and cut into rows. Conversations are packed into rows whole.
"""

import bisect
import collections
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxlm.config.sections import Documents
from jaxlm.data.store import TokenSpan, TokenStore
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import DamageError

_DECODING_CONTEXT = 4  # tokens: a UTF-8 character has at most four bytes
_SIZES_TRIED = 128  # for one packed row; trying more takes longer and fills it no better


class Batch(NamedTuple):
    """Five [batch, seq_len] arrays, or [seq_len] for one row. Padding is zero in all of them."""

    tokens: Any  # int32: the inputs
    targets: Any  # int32: the token that follows each input
    segments: Any  # int32: from 1; a token attends only to its own segment
    positions: Any  # int32: from 0 in each segment
    weights: Any  # float32: the weight of each target in the loss


@functools.cache
def batch_type(*extras: str) -> Any:
    """A `Batch` with more fields. It is cached, since a compiled step takes only the class that it was traced with."""
    return collections.namedtuple("Batch", [*Batch._fields, *extras])


def padding_row(seq_len: int) -> Batch:
    tokens, targets, segments, positions = np.zeros((4, seq_len), np.int32)
    return Batch(tokens, targets, segments, positions, np.zeros(seq_len, np.float32))


def stack_rows(rows: Sequence[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*rows, strict=True)))


@dataclass(frozen=True)
class TextRows:
    """A row's last target is the next row's first input, and the last row is padded, so no token is lost."""

    store: TokenStore
    start: int
    stop: int
    seq_len: int
    documents: Documents

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @property
    def targets(self) -> int:
        """The number of tokens with a loss. A document's first token has none, unless documents are `joined`."""
        if self.store.delimiter:
            return self.store.count(self._has_loss, self.start, self.stop - 1)
        ends = self.store.documents_ended(self.stop - 1) - self.store.documents_ended(self.start)
        return self.tokens - 1 - (0 if self.documents == "joined" else ends)

    def split(self, share: float) -> tuple["TextRows", "TextRows | None"]:
        """Returns the training rows, and the last `share` of the tokens for validation if that is at least two."""
        if (held_out := round(self.tokens * share)) <= 1:
            return self, None
        return replace(self, stop=self.stop - held_out), replace(self, start=self.stop - held_out)

    def text_bytes(self, index: int, tokenizer: Tokenizer) -> int:
        """The UTF-8 bytes that a row adds to the text of the rows before it, for bits per byte."""
        start = self.start + index * self.seq_len
        # A token's text can depend on those before it, and a row can start within a character.
        first = max(start - _DECODING_CONTEXT, self.start)
        span = self.store.read(first, min(start + self.seq_len + 1, self.stop))
        counted = span.slice(0, start + 1 - first if index else 0)
        return _text_bytes(span, tokenizer) - _text_bytes(counted, tokenizer)

    def __len__(self) -> int:
        return -(-max(self.tokens - 1, 0) // self.seq_len)

    def __getitem__(self, index: int) -> Batch:
        if not 0 <= index < len(self):
            raise IndexError(index)
        start = self.start + int(index) * self.seq_len
        ids, is_end = span = self.store.read(start, min(start + self.seq_len + 1, self.stop))
        filled = len(ids) - 1
        restarts = (is_end[:-2].nonzero()[0] + 1).tolist() if self.documents == "isolated" else []
        bounds = np.array([0, *restarts, filled], np.int32)
        lengths = bounds[1:] - bounds[:-1]

        row = padding_row(self.seq_len)
        row.tokens[:filled], row.targets[:filled] = ids[:-1], ids[1:]
        row.segments[:filled] = np.arange(1, len(bounds), dtype=np.int32).repeat(lengths)
        row.positions[:filled] = np.arange(filled, dtype=np.int32) - bounds[:-1].repeat(lengths)
        row.weights[:filled] = self._has_loss(span)[:-1]
        return row

    def _has_loss(self, inputs: TokenSpan) -> np.ndarray:
        """Whether each token is trained to predict the next."""
        delimiter = self.store.delimiter
        if self.documents == "joined_no_eod_loss" and delimiter:
            return inputs.ids != delimiter.id  # as with Megatron's --eod-mask-loss
        # A delimiter that starts a document is also the target that teaches the one before it to stop.
        if self.documents == "joined" or (delimiter and delimiter.comes_first):
            return np.ones_like(inputs.is_end)
        return ~inputs.is_end


@dataclass(frozen=True, eq=False)
class ChatRows:
    """Whole conversations, packed into rows. Each is its own segment, so they do not attend to each other."""

    store: TokenStore  # as `ChatEncoder` wrote it
    bounds: np.ndarray  # offsets in the store: where each conversation starts, and where the last ends
    seq_len: int
    together: int = 1  # this many consecutive conversations always follow each other in one row: 2 for a pair

    @property
    def tokens(self) -> int:
        """The number of input tokens. A conversation's last token is only a target."""
        return int(self.bounds[-1] - self.bounds[0]) - (len(self.bounds) - 1)

    @property
    def targets(self) -> int:
        return sum(int((ids & 1).sum()) for ids, _ in self.store.spans(int(self.bounds[0]), int(self.bounds[-1])))

    def split(self, share: float) -> tuple["ChatRows", "ChatRows | None"]:
        count = len(self.bounds) - 1
        if (kept := self.together * kept_for_training(count // self.together, share)) == count:
            return self, None
        return replace(self, bounds=self.bounds[: kept + 1]), replace(self, bounds=self.bounds[kept:])

    def text_bytes(self, index: int, tokenizer: Tokenizer) -> int:
        """The UTF-8 bytes of the tokens with a loss in a row, for bits per byte."""
        row = self[index]
        answers = (row.targets[(row.segments == segment) & (row.weights > 0)] for segment in np.unique(row.segments))
        return sum(len(tokenizer.decode(ids.tolist()).encode()) for ids in answers)

    def __len__(self) -> int:
        return len(self._packing.bounds) - 1

    def __getitem__(self, index: int) -> Batch:
        if not 0 <= index < len(self):
            raise IndexError(index)
        row, filled, (items, bounds) = padding_row(self.seq_len), 0, self._packing
        numbers = self.together * items[bounds[index] : bounds[index + 1], None] + np.arange(self.together)
        for segment, number in enumerate(numbers.flat, 1):
            stored, _ = self.store.read(*self.bounds[number : number + 2].tolist())
            ids, trains = np.divmod(stored, 2)
            columns = slice(filled, filled := filled + len(ids) - 1)
            row.tokens[columns], row.targets[columns], row.weights[columns] = ids[:-1], ids[1:], trains[1:]
            row.segments[columns], row.positions[columns] = segment, np.arange(len(ids) - 1)
        return row

    @functools.cached_property
    def _packing(self) -> "Packing":
        sizes = np.diff(self.bounds[:: self.together]) - self.together
        if not 1 <= sizes.min() <= sizes.max() <= self.seq_len:
            raise DamageError("the index of cached conversations is damaged; delete the cache to rebuild it")
        return pack(sizes, self.seq_len)


def kept_for_training(count: int, share: float) -> int:
    """How many of `count` examples are left after the last `share` is held out: at least one, but never all."""
    return max(count - max(round(count * share), 1), 1) if share else count


class Packing(NamedTuple):
    """Row r holds `items[bounds[r] : bounds[r + 1]]`."""

    items: np.ndarray
    bounds: np.ndarray


def pack(sizes: np.ndarray, capacity: int) -> Packing:
    """Deterministic bin packing of items into few rows. Each size is from 1 to `capacity`.

    It works on the count of items of each size, and repeats a good row as often as the counts allow. So its time
    grows with `capacity`, and hardly with the number of items.
    """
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
    """The largest item, and the items that best fill the rest. Subset sum, with a bit for each reachable sum."""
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


def _text_bytes(span: TokenSpan, tokenizer: Tokenizer) -> int:
    text = "".join(tokenizer.decode(ids.tolist()) for ids in np.split(span.ids, np.flatnonzero(span.is_end) + 1))
    return len(text.replace("\N{REPLACEMENT CHARACTER}", "?").encode())  # each stands for a byte of a cut character
