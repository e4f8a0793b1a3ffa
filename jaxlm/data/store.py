"""Tokens on disk, in Megatron's format: `.bin` holds them end to end, and `.idx` says where documents start."""

import bisect
import hashlib
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

# Magic, version, dtype code, number of sequences, length of the document index.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class TokenStore:
    def __init__(self, prefix: Path) -> None:
        index = np.memmap(f"{prefix}.idx", np.uint8, "r")
        _, _, code, self.documents, _ = _HEADER.unpack(index[: _HEADER.size].tobytes())
        self._offsets = np.frombuffer(index, "<i8", self.documents, _HEADER.size + 4 * self.documents)
        self._tokens = np.memmap(f"{prefix}.bin", _DTYPES[code], "r")

    def __len__(self) -> int:
        return len(self._tokens)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens from `start` to `stop`, and for each whether it is the first of a document."""
        size = self._tokens.itemsize
        first, last = (bisect.bisect_left(self._offsets, place * size) for place in (start, stop))
        opens = np.zeros(stop - start, bool)
        opens[self._offsets[first:last] // size - start] = True
        return self._tokens[start:stop].astype(np.int32), opens


def write_store(prefix: Path, documents: Iterable[np.ndarray], vocab_size: int) -> str:
    """Writes both files, and returns a fingerprint of the tokens and their division into documents."""
    code = 8 if vocab_size <= 2**16 else 4
    dtype, digest, lengths = np.dtype(_DTYPES[code]), hashlib.sha256(), []
    with open(f"{prefix}.bin", "wb") as file:
        for document in documents:
            content = document.astype(dtype).tobytes()
            file.write(content)
            digest.update(content)
            lengths.append(len(document))
    sizes = np.array(lengths, "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * dtype.itemsize
    with open(f"{prefix}.idx", "wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(sizes), len(sizes) + 1))
        file.write(sizes.tobytes() + offsets.tobytes() + np.arange(len(sizes) + 1, dtype="<i8").tobytes())
    digest.update(sizes.tobytes())
    return digest.hexdigest()[:32]
