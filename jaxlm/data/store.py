"""The token store: tokenized data on a disk or in a bucket, read by range and verified by checksums.

Files are in Megatron's format. `.bin` holds the tokens end to end. `.idx` has a header, the i32 sizes and i64 byte
offsets of the sequences, and the i64 number of each document's first sequence. Files that jaxlm writes also get a
`.sum`, with a u64 checksum for each block of tokens.

That layout takes three reads for a row, which a bucket would throttle. So in a bucket, `.blocks` replaces `.bin` and
`.sum`. Each of its blocks holds the ids, an end-of-document bit for each id, and the checksum.

Checksums are the polynomial hash sum(x[i] * BASE**i) modulo 2**64. Hashes of adjacent spans combine, so a source has
the same fingerprint however it was divided among files and machines.
"""

import bisect
import functools
import itertools
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlm.data.files import fetch_all
from jaxlm.errors import DamageError, InputError
from jaxlm.storage import is_remote, read_bytes, write_bytes, writing

# Magic, version, dtype code, number of sequences, length of the document index.
HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
INT32, UINT16 = 4, 8  # their dtype codes
I32, I64, _U64 = np.dtype("<i4"), np.dtype("<i8"), np.dtype("<u8")
BLOCKS = ".blocks"
BLOCK = 512  # tokens under one checksum
_WINDOW = 1024  # index entries in one read
_HASH_BASE = 0x9E3779B97F4A7C15  # odd, so any change to a single token changes the hash
_HASHED_SAMPLES, _HASHED_TOKENS = 32, 2**15
_COUNTED_SAMPLES, _COUNTED_TOKENS = 256, 2**18

ReadBytes = Callable[[str, int, int], bytes]


class TokenSpan(NamedTuple):
    """Consecutive tokens."""

    ids: np.ndarray  # int32
    is_end: np.ndarray  # bool: whether the token is the last of its document

    def slice(self, start: int, stop: int | None = None) -> "TokenSpan":
        return TokenSpan(self.ids[start:stop], self.is_end[start:stop])


def concatenate_spans(spans: Sequence[TokenSpan]) -> TokenSpan:
    return spans[0] if len(spans) == 1 else TokenSpan(*map(np.concatenate, zip(*spans, strict=True)))


class Delimiter(NamedTuple):
    """The token that separates documents in another program's files."""

    id: int
    comes_first: bool = False  # llm.c starts each document with it; the others end each document with it


class TokenStore:
    """A source's token files, end to end, as one array."""

    def __init__(self, files: Sequence["TokenFile"], vocab_size: int, delimiter: Delimiter | None = None) -> None:
        self._files = [file for file in files if file.layout.tokens]
        self._starts = [0, *itertools.accumulate(file.layout.tokens for file in self._files)]
        self._vocab_size, self.delimiter = vocab_size, delimiter
        self.is_remote = any(is_remote(file.bin_path) for file in self._files)

    def __len__(self) -> int:
        return self._starts[-1]

    @functools.cached_property
    def documents(self) -> int:
        if self.delimiter:
            return self.count(lambda span: span.is_end, 0, len(self))
        return sum(file.layout.documents for file in self._files)

    @property
    def is_estimated(self) -> bool:
        """Whether documents are counted in a sample, since finding every delimiter would take too long."""
        return self.delimiter is not None and len(self) > _COUNTED_SAMPLES * _COUNTED_TOKENS

    def read(self, start: int, stop: int) -> TokenSpan:
        if not self.delimiter:
            return self._read(start, stop)
        ids, is_end = self._read(start, min(stop + 1, len(self)))
        if self.delimiter.comes_first:
            is_end[:-1] |= ids[1:] == self.delimiter.id
        else:
            is_end |= ids == self.delimiter.id
        is_end[-1] = True  # the store's last token, or the one after `stop`
        return TokenSpan(ids, is_end).slice(0, stop - start)

    def count(self, select: Callable[[TokenSpan], np.ndarray], start: int, stop: int) -> int:
        """Counts the tokens of a range for which `select` is true. For a large range it is an estimate."""
        samples = _samples(start, stop, _COUNTED_SAMPLES, _COUNTED_TOKENS)
        counts = fetch_all(lambda sample: int(select(self.read(*sample)).sum()), samples, self.is_remote)
        return sum(counts) * (stop - start) // max(sum(last - first for first, last in samples), 1)

    def _read(self, start: int, stop: int) -> TokenSpan:
        spans = []
        for number in range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            file, offset = self._files[number], self._starts[number]
            span = file.read(max(start - offset, 0), min(stop - offset, file.layout.tokens))
            # JAX would silently clamp an id that is out of range. The unsigned view also catches negative ids.
            if (largest := span.ids.view(np.uint32).max()) >= self._vocab_size:
                raise InputError(
                    f"{file.bin_path} has the id {largest.view(np.int32):,}, but the tokenizer has only "
                    f"{self._vocab_size:,} tokens; set data.tokenizer to the one that wrote it"
                )
            spans.append(span)
        return concatenate_spans(spans)

    def documents_ended(self, token: int) -> int:
        """How many documents end before `token`, according to the indexes."""
        number = bisect.bisect_right(self._starts, token, hi=len(self._files)) - 1
        earlier = sum(file.layout.documents for file in self._files[:number])
        return earlier + self._files[number].documents_ended(token - self._starts[number])

    def document_bounds(self) -> np.ndarray:
        """The offset of each document's first token, and then the end of the last document."""
        ends = fetch_all(TokenFile.document_ends, self._files, self.is_remote)
        return np.concatenate([[0], *map(np.add, ends, self._starts)])

    def spans(self, start: int = 0, stop: int | None = None) -> Iterator[TokenSpan]:
        """Yields a range of the tokens in order, a million at a time."""
        stop = len(self) if stop is None else stop
        return (self.read(first, min(first + 2**20, stop)) for first in range(start, stop, 2**20))

    def ids_by_document(self) -> Iterator[np.ndarray]:
        unfinished: list[np.ndarray] = []
        for span in self.spans():
            *finished, rest = np.split(span.ids, np.flatnonzero(span.is_end) + 1)
            for ids in finished:
                yield np.concatenate([*unfinished, ids])
                unfinished = []
            unfinished.append(rest)

    def sampled_hash(self) -> int:
        """The hash of up to a million tokens from all over the store, which may hold a trillion."""
        samples = _samples(0, len(self), _HASHED_SAMPLES, _HASHED_TOKENS)
        return _hash_of_blocks(
            _block_sums(concatenate_spans(fetch_all(lambda sample: self.read(*sample), samples, self.is_remote)))
        )


class Layout(NamedTuple):
    """Cache manifests store these fields."""

    dtype_code: int
    tokens: int
    sequences: int
    documents: int  # that end in this file: one fewer than the sequences if the last continues in the next file
    grouped: bool = False  # whether a document can have several sequences


@dataclass(frozen=True, slots=True)
class TokenFile:
    """One file of tokens. It reads by range and caches nothing, so its memory use is the same at any size."""

    bin_path: str
    idx_path: str | None  # without one, no token is marked as the end of a document
    layout: Layout
    sum_path: str | None = None
    header_size: int = 0  # bytes before the first token
    read_tokens: ReadBytes = read_bytes
    read_index: ReadBytes = read_bytes  # also reads the checksums

    def read(self, start: int, stop: int) -> TokenSpan:
        first, last = start // BLOCK, -(-stop // BLOCK)
        if self.bin_path.endswith(BLOCKS):
            blocks, sums = self._read_blocks(first, last)
        elif self.sum_path:
            blocks = self._read(first * BLOCK, min(last * BLOCK, self.layout.tokens))
            sums = read_array(self.sum_path, _U64, 0, first, last, self.read_index)
        else:
            return self._read(start, stop)
        if (_block_sums(blocks) != sums).any():
            raise DamageError(f"{self.bin_path} is damaged near token {start:,}; delete its folder to rebuild it")
        return blocks.slice(start - first * BLOCK, stop - first * BLOCK)

    def documents_ended(self, token: int) -> int:
        """How many documents end before `token`."""
        first, ends = self._ends_near(token)
        return first + int(ends.searchsorted(token, "right"))

    def document_ends(self) -> np.ndarray:
        """The offset just past each document."""
        return self._ends(0, self.layout.documents)

    def _read_blocks(self, first: int, last: int) -> tuple[TokenSpan, np.ndarray]:
        """Returns the tokens and the checksums of these blocks."""
        blocks = read_array(self.bin_path, _block_dtype(self.layout.dtype_code), 0, first, last, self.read_tokens)
        span = TokenSpan(blocks["ids"].astype(np.int32).ravel(), np.unpackbits(blocks["is_end"]).view(bool))
        return span, blocks["sum"] - _salts(self.bin_path, first, last)

    def _read(self, start: int, stop: int) -> TokenSpan:
        ids = read_array(self.bin_path, DTYPES[self.layout.dtype_code], self.header_size, start, stop, self.read_tokens)
        if ids.dtype == I64:
            ids = ids.clip(-(2**31), 2**31 - 1)  # or one that is far too large could wrap into the vocabulary
        is_end = self._is_end(start, stop) if self.idx_path else np.zeros(stop - start, bool)
        return TokenSpan(ids.astype(np.int32), is_end)

    def _is_end(self, start: int, stop: int) -> np.ndarray:
        first, ends = self._ends_near(start)
        while first + len(ends) < self.layout.documents and ends[-1] < stop:
            ends = np.concatenate([ends, self._ends(first + len(ends))])
        is_end = np.zeros(stop - start, bool)
        for end in ends[slice(*ends.searchsorted((start, stop), "right"))].tolist():
            if not start < end <= stop:
                raise DamageError(f"{self.idx_path} is damaged: its offsets are out of order near token {start:,}")
            is_end[end - start - 1] = True
        return is_end

    def _ends_near(self, token: int) -> tuple[int, np.ndarray]:
        """Finds the window of `_ends` around `token`. Returns its first document's number, and the window.

        Interpolation search takes one or two reads where bisection takes twenty. Every third try bisects, to bound
        the worst case.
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
        """The offset just past each document of a window."""
        layout = self.layout
        last = min(first + (window or _WINDOW), layout.documents)
        if not layout.grouped:
            return self._starts(first + 1, last + 1)
        following = self._entries(HEADER.size + 12 * layout.sequences, first + 1, last + 1)
        if (np.diff(following.clip(-1), prepend=0, append=layout.sequences) < 0).any():
            raise DamageError(f"{self.idx_path} is damaged: its documents are out of order near number {first:,}")
        return self._starts(int(following[0]), int(following[-1]) + 1)[following - following[0]]

    def _starts(self, first: int, last: int) -> np.ndarray:
        """The first token of each of these sequences. The one after the last starts at the end."""
        layout = self.layout
        offsets = self._entries(HEADER.size + 4 * layout.sequences, first, min(last, layout.sequences))
        starts = offsets // DTYPES[layout.dtype_code].itemsize
        return np.append(starts, layout.tokens) if last > layout.sequences else starts

    def _entries(self, at: int, first: int, last: int) -> np.ndarray:
        assert self.idx_path
        return read_array(self.idx_path, I64, at, first, last, self.read_index)


def write_token_file(
    prefix: str, spans: Iterable[TokenSpan], vocab_size: int, as_blocks: bool = False
) -> tuple[Layout, int]:
    """Writes the tokens, their index and their checksums. Returns the layout and the hash of the tokens."""
    code, path = UINT16 if vocab_size <= 2**16 else INT32, prefix + (BLOCKS if as_blocks else ".bin")
    tokens, ends, sums = 0, [], []
    with writing(path) as file:
        for span in _in_whole_blocks(spans):
            ends.append(np.flatnonzero(span.is_end) + (tokens + 1))
            sums.append(_block_sums(span))
            if as_blocks:
                salts = _salts(path, tokens // BLOCK, tokens // BLOCK + len(sums[-1]))
                file.write(_to_blocks(span, sums[-1] + salts, code).tobytes())
            else:
                file.write(span.ids.astype(DTYPES[code]).data)
            tokens += len(span.ids)
    all_ends, all_sums = np.concatenate(ends), np.concatenate(sums)
    bounds = np.concatenate([[0], all_ends[all_ends < tokens], [tokens]])
    sequences = len(bounds) - 1
    with writing(f"{prefix}.idx") as file:
        file.write(HEADER.pack(MAGIC, 1, code, sequences, sequences + 1))
        file.write(np.diff(bounds).astype(I32).data)
        file.write((bounds[:-1] * DTYPES[code].itemsize).astype(I64).data)
        file.write(np.arange(sequences + 1, dtype=I64).data)
    if not as_blocks:
        write_bytes(f"{prefix}.sum", all_sums.astype(_U64).tobytes())
    return Layout(code, tokens, sequences, len(all_ends)), _hash_of_blocks(all_sums)


def read_array(path: str, dtype: np.dtype, at: int, first: int, last: int, read: ReadBytes = read_bytes) -> np.ndarray:
    """Elements `first` to `last` of the array that starts at byte `at`."""
    content = read(path, at + first * dtype.itemsize, at + last * dtype.itemsize) if first < last else b""
    if len(content) < (last - first) * dtype.itemsize:
        raise DamageError(f"{path} is truncated; if it is in the cache, delete its folder to rebuild it")
    return np.frombuffer(content, dtype)


def combine_hashes(lengths_and_hashes: Iterable[tuple[int, int]]) -> int:
    """The hash of adjacent spans, from the length and the hash of each."""
    total, offset = 0, 0
    for length, value in lengths_and_hashes:
        total, offset = total + value * pow(_HASH_BASE, offset, 2**64), offset + length
    return total % 2**64


def _block_sums(span: TokenSpan) -> np.ndarray:
    """The hash of each `BLOCK` tokens."""
    values = np.zeros(-(-len(span.ids) // BLOCK) * BLOCK, np.uint64)
    values[: len(span.ids)] = span.ids * 2
    values[span.is_end.nonzero()] += 1
    return values.reshape(-1, BLOCK).dot(_BLOCK_POWERS)


def _hash_of_blocks(sums: np.ndarray) -> int:
    """The hash of a whole span, from its `_block_sums`."""
    return int(sums @ _powers(pow(_HASH_BASE, BLOCK, 2**64), len(sums)))


def _powers(base: int, count: int) -> np.ndarray:
    factors = np.full(count, base, np.uint64)
    factors[:1] = 1
    return factors.cumprod()


_BLOCK_POWERS = _powers(_HASH_BASE, BLOCK)


def _in_whole_blocks(spans: Iterable[TokenSpan]) -> Iterator[TokenSpan]:
    """Regroups the tokens so that only the last span can end within a block."""
    rest = TokenSpan(np.zeros(0, np.int32), np.zeros(0, bool))
    for span in spans:
        rest = concatenate_spans([rest, span])
        whole = len(rest.ids) // BLOCK * BLOCK
        yield rest.slice(0, whole)
        rest = rest.slice(whole)
    yield rest


def _block_dtype(code: int) -> np.dtype:
    return np.dtype([("ids", DTYPES[code], (BLOCK,)), ("is_end", "u1", (BLOCK // 8,)), ("sum", _U64)])


def _to_blocks(span: TokenSpan, sums: np.ndarray, code: int) -> np.ndarray:
    ids, is_end = (np.pad(array, (0, -len(array) % BLOCK)).reshape(-1, BLOCK) for array in span)
    blocks = np.empty(len(sums), _block_dtype(code))
    blocks["ids"], blocks["is_end"], blocks["sum"] = ids, np.packbits(is_end, axis=1), sums
    return blocks


def _salts(path: str, first: int, last: int) -> np.ndarray:
    """These are added to the checksums, so that a block of zeros, or a block from another position or file, fails."""
    return np.arange(first, last, dtype=_U64) + zlib.crc32(path.rpartition("/")[2].encode())


def _samples(start: int, stop: int, count: int, length: int) -> list[tuple[int, int]]:
    """Evenly spaced ranges of at most `length` tokens. They cover all of `start` to `stop` if it is short enough."""
    step = max(-(-(stop - start) // count), 1)
    return [(first, min(first + min(length, step), stop)) for first in range(start, stop, step)]
