"""Token files of Megatron-LM, GPT-NeoX, llm.c and nanoGPT. They are read in place, and refused if they are unclear."""

import dataclasses
import itertools
import logging
import re
import struct
from collections.abc import Sequence

import numpy as np

from jaxlm.data import store
from jaxlm.data.files import File, LocalCopy, fetch_all, file_at
from jaxlm.data.store import DTYPES, HEADER, I32, I64, Delimiter, Layout, TokenFile, TokenStore, read_array
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError
from jaxlm.storage import is_remote, read_bytes

log = logging.getLogger(__name__)

# llm.c starts a file with 256 int32. The first three are the magic, the version and the number of tokens.
_LLMC_HEADER, _LLMC_HEADER_SIZE = struct.Struct("<3i"), 1024
_LLMC_FORMATS = {20240520: (1, store.UINT16), 20240801: (7, store.INT32)}  # GPT-2, Llama 3: version and dtype
_NOT_TOKENS = {
    b"PK\3\4": "a zip archive, such as PyTorch's weights",
    b"\x80\2\x8a\n": "PyTorch's weights",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF model",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b\x08": "gzip data",
    b"\x28\xb5\x2f\xfd": "Zstandard data",
    b"LITPKDS": "a LitGPT chunk",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    store.MAGIC: "a Megatron index",
    struct.pack("<i", 20240326): "an llm.c model",
    struct.pack("<i", 20240803): "an llm.c model",
    struct.pack("<i", 20240327): "an llm.c debug state",
    struct.pack("<i", 20240328): "an llm.c tokenizer",
    struct.pack("<i", 20240522): "an llm.c multiple-choice test",
}
_MEGATRON_NAME = re.compile(r"_(document|sentence)\.bin$")
_NANOGPT_NAME = re.compile(r"(train|val|test)\.bin$")
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")  # rare in text, and common in the small ids of frequent tokens
_PROBED_BYTES = 2**16  # at each end of a file with no index
_TAIL_TOKENS = 2**15  # at the end of a file, searched for the delimiter
_CHECKED_SEQUENCES = 2**13  # at each end of an index, whenever it is opened
_HIGH_HALVES = 8  # the values that the high half of a 32-bit id can have, in a vocabulary of up to half a million


@dataclasses.dataclass(frozen=True)
class TokenSource:
    """Token files that another program wrote."""

    name: str
    files: Sequence[File]  # pairs of a `.bin` and its `.idx`, or only `.bin` files
    version: int  # `data.reader_version`
    opened: Sequence[TokenFile]  # one for each `.bin`

    def open(self, vocab_size: int, tokenizer: Tokenizer | None = None) -> TokenStore:
        """Documents end at the tokenizer's EOS. Without a tokenizer, and in version 1, the indexes decide."""
        copy = LocalCopy()
        files = [dataclasses.replace(file, read_index=copy.read_bytes) for file in self.opened]
        if self.version == 1 or not tokenizer:
            return TokenStore(files, vocab_size)
        delimiter = self._delimiter(tokenizer)

        def delimited(file: TokenFile) -> TokenFile | None:
            """The file without its index, if it has delimiters. Megatron and GPT-NeoX also find documents by them."""
            bare = dataclasses.replace(file, idx_path=None)
            tail = bare.read(max(file.layout.tokens - _TAIL_TOKENS, 0), file.layout.tokens).ids
            return bare if delimiter.id in tail or not len(tail) else None

        found = fetch_all(delimited, files, is_remote(self.name))
        if lacking := next((file for file, bare in zip(files, found, strict=True) if not bare), None):
            cause = (
                "it was written by another tokenizer, or without --append-eod, so its index separates the documents"
                if lacking.idx_path
                else "it is one long document, or data.tokenizer is not the one that wrote it"
            )
            log.warning(f"{lacking.bin_path} has no document separator (id {delimiter.id:,}) near its end: {cause}")
        return TokenStore([bare or file for file, bare in zip(files, found, strict=True)], vocab_size, delimiter)

    def check_indexes(self) -> None:
        """Checks the whole of each index. `find_token_source` checks only the two ends."""
        if self.opened[0].idx_path:
            for index, file in zip(self.files[1::2], self.opened, strict=True):
                for first in range(0, file.layout.sequences, 2**20):
                    _check_sequences(index, file.layout, first, 2**20)

    def _delimiter(self, tokenizer: Tokenizer) -> Delimiter:
        first = self.opened[0]
        if first.idx_path:
            return Delimiter(tokenizer.eos_id)
        if first.layout.dtype_code == store.INT32:  # llm.c's files for Llama 3 have its BOS
            return Delimiter(int([*tokenizer.encode([""])[0], tokenizer.eos_id][0]), comes_first=True)
        if tokenizer.vocab_size > 2**16:
            raise InputError(
                f"{first.bin_path} has no .idx and would be read as 16-bit ids, but the tokenizer has "
                f"{tokenizer.vocab_size:,} tokens; set data.tokenizer to the one that wrote it"
            )
        if not (first.header_size or _NANOGPT_NAME.search(first.bin_path)):
            log.warning(f"{first.bin_path} has no .idx and no header, so it is read as nanoGPT's 16-bit ids")
        return Delimiter(tokenizer.eos_id, comes_first=first.header_size > 0)


def find_token_source(name: str, files: Sequence[File], version: int) -> TokenSource:
    """If any file has an index, all must have one, and they are Megatron's. Otherwise they are llm.c's or nanoGPT's."""
    known = {(file.path[:-4], file.path[-4:].lower()): file for file in files}
    names = list(itertools.product(dict.fromkeys(stem for stem, _ in known), [".bin", ".idx"]))

    def find(parts: tuple[str, str]) -> File | None:
        stem, extension = parts
        return known.get(parts) or file_at(stem + extension) or file_at(stem + extension.upper())

    found = fetch_all(find, names, is_remote(name))
    present = list(filter(None, found))
    for file in present:
        file.require_readable()
    if any(found[1::2]) or version == 1:
        if None in found:
            missing = "".join(names[found.index(None)])
            raise InputError(f"{missing} is missing: Megatron's token files come as a .bin with its .idx")
        pairs = zip(present[::2], present[1::2], strict=True)
        opened = fetch_all(lambda pair: _open_megatron(*pair, checks_ends=version > 1), pairs, is_remote(name))
        return TokenSource(name, present, version, opened)
    opened = fetch_all(_open_unindexed, present, is_remote(name))
    kinds = {(file.header_size, file.layout.dtype_code): file.bin_path for file in opened}
    if len(kinds) > 1:
        raise InputError(f"{' and '.join(kinds.values())} are token files of different formats; use a glob to choose")
    return TokenSource(name, present, version, opened)


def _open_megatron(tokens: File, index: File, checks_ends: bool) -> TokenFile:
    header = read_bytes(index.path, 0, HEADER.size) if index.size >= HEADER.size else bytes(HEADER.size)
    magic, version, code, sequences, entries = HEADER.unpack(header)
    if magic != store.MAGIC or version != 1:
        raise InputError(f"{index.path} is not a Megatron index of version 1 (--dataset-impl mmap)")
    if code not in DTYPES:
        what = "floats" if code in (6, 7) else "of no known type"
        raise InputError(f"{index.path} has the dtype code {code}: its values are {what}, not token ids")
    offsets_at, documents_at = HEADER.size + 4 * sequences, HEADER.size + 12 * sequences
    if index.size < documents_at + 8 * entries:
        raise InputError(f"{index.path} is truncated: it is too short for its {sequences:,} sequences; copy it again")

    def last(dtype: np.dtype, at: int, count: int) -> int:
        return int(read_array(index.path, dtype, at, count - 1, count)[0]) if count else 0

    itemsize = DTYPES[code].itemsize
    size = last(I64, offsets_at, sequences) + last(I32, HEADER.size, sequences) * itemsize
    _check_size(tokens, size, "index", "both files")
    # GPT-NeoX leaves the document index stale when it merges files. Then each sequence is a document.
    grouped = 1 < entries <= sequences and last(I64, documents_at, entries) == sequences
    layout = Layout(code, size // itemsize, sequences, entries - 1 if grouped else sequences, grouped)
    if checks_ends and sequences:
        for first in {0, max(sequences - _CHECKED_SEQUENCES, 0)}:
            _check_sequences(index, layout, first, _CHECKED_SEQUENCES)
    return TokenFile(tokens.path, index.path, layout)


def _check_sequences(index: File, layout: Layout, first: int, count: int) -> None:
    """Raises unless these sequences are text and lie end to end, because rows are cut straight from the `.bin`."""
    sequences, itemsize = layout.sequences, DTYPES[layout.dtype_code].itemsize
    last = min(first + count, sequences)
    sizes = read_array(index.path, I32, HEADER.size, first, last).astype(I64)
    offsets = read_array(index.path, I64, HEADER.size + 4 * sequences, first, min(last + 1, sequences))
    expected = np.append(0, sizes.cumsum() * itemsize) + (offsets[0] if first else 0)
    is_wrong = (offsets != expected[: len(offsets)]) | (offsets % itemsize != 0)
    is_wrong[: len(sizes)] |= sizes < 0
    if is_wrong.any():
        raise InputError(
            f"{index.path} is damaged, or selects or reorders the tokens of its .bin: sequence "
            f"{first + is_wrong.argmax():,} does not follow the one before it; copy it or preprocess the data again"
        )
    modes_at = HEADER.size + 12 * sequences + 8 * HEADER.unpack(read_bytes(index.path, 0, HEADER.size))[-1]
    if index.size not in (modes_at, modes_at + sequences):
        raise InputError(f"{index.path} has {index.size - modes_at:,} bytes after its end; copy it again")
    if index.size > modes_at and (modes := read_array(index.path, np.dtype("i1"), modes_at, first, last)).any():
        other = modes.nonzero()[0][0]
        raise InputError(
            f"{index.path} is multimodal: sequence {first + other:,} has the mode {modes[other]}, and text has 0; "
            "preprocess the text alone"
        )


def _open_unindexed(tokens: File) -> TokenFile:
    """Opens a file as llm.c's if it has that header, or else as nanoGPT's, which is only 16-bit ids."""
    head = read_bytes(tokens.path, 0, _PROBED_BYTES) if tokens.size else b""
    magic, version, count = _LLMC_HEADER.unpack_from(head.ljust(_LLMC_HEADER.size, b"\0"))
    if magic not in _LLMC_FORMATS:
        if cause := _why_not_nanogpt(tokens, head):
            raise InputError(
                f"{tokens.path[:-4]}.idx is missing, and {tokens.name} is not a token file of nanoGPT or llm.c, "
                f"which need no index: {cause}"
            )
        return TokenFile(tokens.path, None, Layout(store.UINT16, tokens.size // 2, 0, 0))
    known, code = _LLMC_FORMATS[magic]
    if version != known or count < 0:
        raise InputError(
            f"{tokens.path} has an llm.c header of version {version}, for {count:,} tokens; "
            f"it is damaged, or not of version {known}"
        )
    _check_size(tokens, _LLMC_HEADER_SIZE + count * DTYPES[code].itemsize, "header", "it")
    return TokenFile(tokens.path, None, Layout(code, count, 0, 0), header_size=_LLMC_HEADER_SIZE)


def _why_not_nanogpt(tokens: File, head: bytes) -> str | None:
    """nanoGPT's format has no magic number, so this looks for evidence that the file is something else."""
    if what := next((what for magic, what in _NOT_TOKENS.items() if head.startswith(magic)), None):
        return f"it is {what}"
    if _MEGATRON_NAME.search(tokens.name):
        return "it has the name of a Megatron file; put its .idx beside it"
    if not tokens.size or tokens.size % 2:
        return f"its {tokens.size:,} bytes are not a sequence of 16-bit ids"
    if not _CONTROL_BYTE.search(head) and head.decode(errors="replace").count("\N{REPLACEMENT CHARACTER}") <= 1:
        return "it holds text; give it the extension of its format"
    tail = read_bytes(tokens.path, max(tokens.size - _PROBED_BYTES, 0), tokens.size)
    if not tail[-_LLMC_HEADER_SIZE:].strip(b"\0"):
        return "it ends in zeros, as it does when nanoGPT's prepare.py is interrupted"
    low, high = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2).max(axis=0, initial=0)
    if tokens.size % 4 == 0 and high < _HIGH_HALVES <= low:
        return "its ids have more than 16 bits; if Megatron wrote it, put its index beside it"
    return None


def _check_size(tokens: File, size: int, told_by: str, copied: str) -> None:
    if tokens.size != size:
        raise InputError(
            f"{tokens.path} is {'shorter' if tokens.size < size else 'longer'} than its {told_by} says: "
            f"{tokens.size:,} bytes, not {size:,}; copy {copied} again"
        )
