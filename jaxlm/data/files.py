"""Finding the files that a path, a folder or a glob names, and streaming them from wherever they are."""

import contextlib
import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from jaxlm.storage import DRAFT, is_remote, read_bytes, remote

Item = TypeVar("Item")
Result = TypeVar("Result")
OnRead = Callable[[int], None]

_REQUESTS_AT_ONCE = 32


class File(NamedTuple):
    path: str  # absolute, or a URL
    size: int
    version: str  # changes when the content does

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def open(self, on_read: OnRead | None = None) -> io.BufferedReader:
        """A stream that tells `on_read` the size of each block that it fetches."""
        return io.BufferedReader(_Ranges(self, on_read), 2**23 if is_remote(self.path) else 2**18)


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, so a failure hours into a file costs one retry."""

    def __init__(self, file: File, on_read: OnRead | None) -> None:
        self._file, self._on_read, self._place = file, on_read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._file.size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        stop = min(self._place + len(buffer), self._file.size)
        block = read_bytes(self._file.path, self._place, stop) if self._place < stop else b""
        buffer[: len(block)] = block
        self._place += len(block)
        if self._on_read:
            self._on_read(len(block))
        return len(block)


def file_at(path: str) -> File | None:
    if not is_remote(path):
        return _local_file(path) if os.path.isfile(path) else None
    # Not fsspec's `isfile`, to which an outage or a lack of permission means no.
    with contextlib.suppress(FileNotFoundError), remote(path) as filesystem:
        if (info := filesystem.info(path))["type"] == "file":
            return _remote_file(path, info)
    return None


def files_in(folder: str) -> list[File]:
    """Every file at any depth, in natural order. A folder that does not exist has none."""
    if not is_remote(folder):
        return natural_order(map(_local_file, _walk(folder)))
    found = {}
    with contextlib.suppress(FileNotFoundError), remote(folder) as filesystem:
        found = filesystem.find(folder, detail=True)
    # A name that ends in a slash stands for an empty folder.
    return natural_order(_remote_file(folder, info) for name, info in found.items() if not name.endswith("/"))


def matches(pattern: str) -> list[File | str]:
    """The files that a glob matches, and the paths of the folders."""
    if not is_remote(pattern):
        paths = glob.glob(pattern, recursive=True)
        return [path.rstrip("/") if os.path.isdir(path) else _local_file(path) for path in paths]
    with remote(pattern) as filesystem:
        found = filesystem.glob(pattern, detail=True).values()
    return [_remote_file(pattern, info) if info["type"] == "file" else _url(pattern, info) for info in found]


def natural_order(files: Iterable[File]) -> list[File]:
    """Each file once, with `2` before `10`."""

    def key(file: File) -> tuple[list[Any], str]:
        runs = re.split(r"([0-9]+)", file.path)
        return [int(run) if place % 2 else run for place, run in enumerate(runs)], file.path

    return sorted(set(files), key=key)


def fetch_all(fetch: Callable[[Item], Result], items: Iterable[Item], from_afar: bool) -> list[Result]:
    """`fetch` of each item. Threads hide a bucket's latency, but would only slow a local disk down."""
    if not from_afar:
        return list(map(fetch, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(fetch, items))


def _walk(folder: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error  # by default, a folder that cannot be read is passed over in silence

    if os.path.isdir(folder):
        for parent, _, names in os.walk(folder, onerror=fail, followlinks=True):
            yield from (os.path.join(parent, name) for name in names if not name.endswith(DRAFT))


def _local_file(path: str) -> File:
    status = os.stat(path)
    return File(path, status.st_size, str(status.st_mtime_ns))


def _remote_file(near: str, info: dict[str, Any]) -> File:
    return File(_url(near, info), int(info["size"]), str(info.get("generation") or info.get("blob_id")))


def _url(near: str, info: dict[str, Any]) -> str:
    return f"{near.partition('://')[0]}://{info['name']}"
