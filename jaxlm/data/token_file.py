"""Tokens in Megatron's format: `.bin` holds them end to end, and `.idx` says where sequences start.

After its header, an index has the i32 sizes and the i64 byte offsets of the sequences, and then the
i64 number of each document's first sequence. Files written here also get a `.sum`: a u64 for each block.
"""

import itertools
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlm.data.files import File
from jaxlm.data.stretch import BLOCK, Stretch, block_sums, joined, sum_of_blocks
from jaxlm.errors import InputError, StorageError
from jaxlm.storage import read_bytes, write_bytes, writing

# Magic, version, dtype code, number of sequences, length of the document index.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_I64, _U64 = np.dtype("<i8"), np.dtype("<u8")
_WINDOW = 1024  # entries of the index in one read


class Layout(NamedTuple):
    dtype_code: int
    tokens: int
    sequences: int
    # That end in this file. One fewer than the sequences if the last runs on into the next file.
    documents: int
    grouped: bool = False  # whether a document can have several sequences


@dataclass(frozen=True, slots=True)
class TokenFile:
    """Reads by range and keeps nothing, so its memory is the same at any size, on a disk or in a bucket."""

    bin_path: str
    idx_path: str
    layout: Layout
    sum_path: str | None = None

    def read(self, start: int, stop: int) -> Stretch:
        if self.sum_path is None:
            return self._read(start, stop)
        first, last = start // BLOCK, -(-stop // BLOCK)
        blocks = self._read(first * BLOCK, min(last * BLOCK, self.layout.tokens))
        if (block_sums(blocks) != _array(self.sum_path, _U64, 0, first, last)).any():
            raise StorageError(f"{self.bin_path} is damaged near token {start:,}; delete its folder to make it again")
        return blocks.between(start - first * BLOCK, stop - first * BLOCK)

    def documents_ended(self, token: int) -> int:
        """How many documents end before `token`."""
        first, ends = self._ends_near(token)
        return first + int(ends.searchsorted(token, "right"))

    def document_ends(self) -> np.ndarray:
        """The token after each document."""
        return self._ends(0, self.layout.documents)

    def _read(self, start: int, stop: int) -> Stretch:
        first, ends = self._ends_near(start)
        while first + len(ends) < self.layout.documents and ends[-1] < stop:
            ends = np.concatenate([ends, self._ends(first + len(ends))])
        closes = np.zeros(stop - start, bool)
        for end in ends[slice(*ends.searchsorted((start, stop), "right"))].tolist():
            if not start < end <= stop:
                raise StorageError(f"{self.idx_path} is damaged: its offsets are out of order near token {start:,}")
            closes[end - start - 1] = True
        return Stretch(_array(self.bin_path, _DTYPES[self.layout.dtype_code], 0, start, stop).astype(np.int32), closes)

    def _ends_near(self, token: int) -> tuple[int, np.ndarray]:
        """A window of `_ends`, and its place, with every end before it at most `token` and every one after it more.

        Interpolating takes one or two reads where halving takes twenty. Halving now and then bounds the worst case.
        """
        low, high, low_token, high_token = 0, self.layout.documents, 0, self.layout.tokens
        for attempt in itertools.count(1):
            share = (token - low_token) / max(high_token - low_token, 1) if attempt % 3 else 0.5
            first = max(min(low + int(share * (high - low)) - _WINDOW // 2, high - _WINDOW), low)
            ends = self._ends(first)
            if first > low and ends[0] > token:
                high, high_token = first, int(ends[0])
            elif first + _WINDOW < high and ends[-1] <= token:
                low, low_token = first + _WINDOW, int(ends[-1])
            else:
                break
        return first, ends

    def _ends(self, first: int, window: int | None = None) -> np.ndarray:
        """The token after each of a window of documents, which is where the next one starts."""
        layout = self.layout
        last = min(first + (window or _WINDOW), layout.documents)
        if not layout.grouped:
            return self._starts(first + 1, last + 1)
        following = _array(self.idx_path, _I64, _HEADER.size + 12 * layout.sequences, first + 1, last + 1)
        return self._starts(int(following[0]), int(following[-1]) + 1)[following - following[0]]

    def _starts(self, first: int, last: int) -> np.ndarray:
        """The first token of each of these sequences. The one after the last starts at the end."""
        layout = self.layout
        offsets = _array(self.idx_path, _I64, _HEADER.size + 4 * layout.sequences, first, min(last, layout.sequences))
        starts = offsets // _DTYPES[layout.dtype_code].itemsize
        return np.append(starts, layout.tokens) if last > layout.sequences else starts


def open_token_file(tokens: File, index: File) -> TokenFile:
    """A pair that another program wrote."""
    header = read_bytes(index.path, 0, _HEADER.size) if index.size >= _HEADER.size else bytes(_HEADER.size)
    magic, version, code, sequences, entries = _HEADER.unpack(header)
    if magic != _MAGIC or version != 1 or code not in _DTYPES:
        raise InputError(f"{index.path} is not a Megatron index of integer tokens (--dataset-impl mmap)")
    offsets_at, documents_at = _HEADER.size + 4 * sequences, _HEADER.size + 12 * sequences
    if index.size < documents_at + 8 * entries:
        raise InputError(f"{index.path} is cut off: it is too short for its {sequences:,} sequences; copy it again")

    def last(dtype: np.dtype, at: int, count: int) -> int:
        return int(_array(index.path, dtype, at, count - 1, count)[0]) if count else 0

    itemsize = _DTYPES[code].itemsize
    size = last(_I64, offsets_at, sequences) + last(np.dtype("<i4"), _HEADER.size, sequences) * itemsize
    if tokens.size != size:
        raise InputError(
            f"{tokens.path} is {'shorter' if tokens.size < size else 'longer'} than its index says: "
            f"{tokens.size:,} bytes, not {size:,}; copy both files again"
        )
    # GPT-NeoX leaves the document index stale when it merges files. Then each sequence is a document.
    grouped = 1 < entries <= sequences and last(_I64, documents_at, entries) == sequences
    layout = Layout(code, size // itemsize, sequences, entries - 1 if grouped else sequences, grouped)
    return TokenFile(tokens.path, index.path, layout)


def write_token_file(prefix: str, stretches: Iterable[Stretch], vocab_size: int) -> tuple[Layout, int]:
    """Writes all three files, and returns their layout and the hash of the tokens."""
    code = 8 if vocab_size <= 2**16 else 4
    tokens, ends, sums = 0, [np.zeros(0, _I64)], []
    unsummed = Stretch(np.zeros(0, np.int32), np.zeros(0, bool))
    with writing(f"{prefix}.bin") as file:
        for stretch in stretches:
            file.write(stretch.ids.astype(_DTYPES[code]).data)
            ends.append(np.flatnonzero(stretch.closes) + (tokens + 1))
            tokens += len(stretch.ids)
            unsummed = joined([unsummed, stretch])
            whole = len(unsummed.ids) // BLOCK * BLOCK
            sums.append(block_sums(unsummed.between(0, whole)))
            unsummed = unsummed.between(whole)
    all_ends, all_sums = np.concatenate(ends), np.concatenate([*sums, block_sums(unsummed)])
    bounds = np.concatenate([[0], all_ends[all_ends < tokens], [tokens]])
    sequences = len(bounds) - 1
    with writing(f"{prefix}.idx") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, sequences, sequences + 1))
        file.write(np.diff(bounds).astype("<i4").data)
        file.write((bounds[:-1] * _DTYPES[code].itemsize).astype(_I64).data)
        file.write(np.arange(sequences + 1, dtype=_I64).data)
    write_bytes(f"{prefix}.sum", all_sums.astype(_U64).tobytes())
    return Layout(code, tokens, sequences, len(all_ends)), sum_of_blocks(all_sums)


def _array(path: str, dtype: np.dtype, at: int, first: int, last: int) -> np.ndarray:
    """Elements `first` to `last` of the array that starts at byte `at`."""
    content = read_bytes(path, at + first * dtype.itemsize, at + last * dtype.itemsize) if first < last else b""
    if len(content) < (last - first) * dtype.itemsize:
        raise StorageError(f"{path} has been cut off; if it is in the cache, delete its folder to make it again")
    return np.frombuffer(content, dtype)
