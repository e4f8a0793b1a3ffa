"""Data files with their sizes and versions: listing them, streaming them, and caching remote ones on the local disk.

A cache key depends on each file's size and version, which are looked up here. Bytes are read with `jaxlm.storage`.
"""

import contextlib
import glob
import io
import os
import re
import shutil
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from jaxlm.errors import InputError
from jaxlm.storage import DRAFT, is_folder, is_remote, read_bytes, remote

Item = TypeVar("Item")
Result = TypeVar("Result")
OnRead = Callable[[int], None]

_CONCURRENT_REQUESTS = 32
_ENCODED_LIMIT = 2**26  # bytes
_PAGE = 2**22  # bytes


class File(NamedTuple):
    path: str  # absolute, or a URL
    size: int
    version: str  # changes when the content does

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def require_readable(self) -> None:
        """Raises for the kinds of file that can be listed but not read."""

    def open(self, on_read: OnRead | None = None) -> io.BufferedReader:
        """Opens a stream, which calls `on_read` with the size of each block that it fetches."""
        return _BufferedReader(_RangeReader(self, on_read), 2**23 if is_remote(self.path) else 2**18)


def file_at(path: str) -> File | None:
    """The file at `path`, or None. Pipes and dangling links count as files."""
    if not is_remote(path):
        return _local_file(path) if os.path.lexists(path) and not os.path.isdir(path) else None
    # fsspec's `isfile` would return False for an outage or a permission error.
    with contextlib.suppress(FileNotFoundError), remote(path) as filesystem:
        if (info := filesystem.info(path))["type"] == "file":
            return _remote_file(path, info)
    return None


def files_in(folder: str) -> list[File]:
    """Every file at any depth, in natural order. A hidden local folder is listed as one entry, and is not entered."""
    if not is_remote(folder):
        return natural_order(_walk(folder)) if os.path.isdir(folder) else []
    with contextlib.suppress(FileNotFoundError), remote(folder) as filesystem:
        found = filesystem.find(folder, detail=True)  # a name that ends in a slash stands for an empty folder
        return natural_order(_remote_file(folder, info) for name, info in found.items() if not name.endswith("/"))
    return []


def split_glob(path: str) -> tuple[str, str]:
    """Splits a path into a folder and the pattern within it, if any. An existing folder is never read as a pattern."""
    parts = path.split("/")
    for count, part in enumerate(parts):
        if glob.escape(part) != part and not is_folder("/".join(parts[: count + 1])):
            return "/".join(parts[:count]), "/".join(parts[count:])
    return path, ""


def glob_matches(folder: str, pattern: str) -> list[File | str]:
    """The files that a glob matches, and the paths of the folders."""
    pattern = f"{glob.escape(folder)}/{pattern}"
    if not is_remote(folder):
        paths = glob.glob(pattern, recursive=True)
        return [path.rstrip("/") if os.path.isdir(path) else _local_file(path) for path in paths]
    with contextlib.suppress(FileNotFoundError), remote(pattern) as filesystem:
        found = filesystem.glob(pattern, detail=True).values()
        return [_remote_file(pattern, info) if info["type"] == "file" else _url(pattern, info) for info in found]
    return []


def natural_order(files: Iterable[File]) -> list[File]:
    """Sorts `2` before `10`, and drops duplicates."""

    def key(file: File) -> tuple[list[Any], str]:
        runs = re.split(r"([0-9]+)", file.path)
        return [int(run) if index % 2 else run for index, run in enumerate(runs)], file.path

    return sorted(set(files), key=key)


def fetch_all(fetch: Callable[[Item], Result], items: Iterable[Item], is_remote: bool) -> list[Result]:
    """Calls `fetch` on each item. Threads hide a bucket's latency, but would slow a local disk down."""
    if not is_remote:
        return list(map(fetch, items))
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(fetch, items))


class LocalCopy:
    """Caches pages of remote files on the local disk, for reads that are too small and too many to request one by one.

    The pages go into one temporary file, which takes at most half of the free space. Reads are spread evenly over the
    data, so nothing is evicted: a page that does not fit is read from the bucket each time.
    """

    def __init__(self) -> None:
        self._pages: dict[tuple[str, int], tuple[int, int]] = {}  # the offset and size of each in the file
        self._fetching: dict[tuple[str, int], threading.Lock] = {}
        self._descriptor: int | None = None
        self._size, self._appending = 0, threading.Lock()

    def read_bytes(self, path: str, start: int, stop: int) -> bytes:
        """Works like `storage.read_bytes`."""
        if not is_remote(path):
            return read_bytes(path, start, stop)
        pages = range(start - start % _PAGE, stop, _PAGE)
        return b"".join(self._read(path, page, max(start - page, 0), min(stop - page, _PAGE)) for page in pages)

    def _read(self, path: str, page: int, start: int, stop: int) -> bytes:
        with self._fetching.setdefault((path, page), threading.Lock()):
            if (path, page) not in self._pages and self._has_room():
                self._pages[path, page] = self._append(read_bytes(path, page, page + _PAGE))
        if (path, page) not in self._pages:
            return read_bytes(path, page + start, page + stop)
        assert self._descriptor is not None
        offset, size = self._pages[path, page]
        return os.pread(self._descriptor, max(min(stop, size) - start, 0), offset + start)

    def _has_room(self) -> bool:
        return self._size + 64 * _PAGE < shutil.disk_usage(tempfile.gettempdir()).free  # other pages are on their way

    def _append(self, content: bytes) -> tuple[int, int]:
        with self._appending:
            if self._descriptor is None:
                with tempfile.TemporaryFile() as file:  # it has no name, so a kill leaves nothing behind
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            offset, self._size = self._size, self._size + len(content)
        return offset, os.pwrite(self._descriptor, content, offset)


class _SpecialFile(File):
    """A pipe, a device or a dangling link."""

    def require_readable(self) -> None:
        if not os.path.exists(self.path):
            raise InputError(f"{self.path} is a link to {os.path.realpath(self.path)}, which does not exist")
        raise InputError(f"{self.path} is a pipe or a device, but data is read more than once; save it to a file first")


class _EncodedObject(File):
    """An object stored with `Content-Encoding: gzip`. It arrives decompressed, and cannot be read by range."""

    def require_readable(self) -> None:
        if self.size > _ENCODED_LIMIT or self.name.lower().endswith((".gz", ".bin", ".idx")):
            raise InputError(
                f"{self.path} is stored with Content-Encoding: gzip, so it cannot be read by range; "
                "upload it again without that (no -Z or -z), as a .gz file if it is to be compressed"
            )

    def open(self, on_read: OnRead | None = None) -> io.BufferedReader:
        content = read_bytes(self.path)
        if on_read:
            on_read(self.size)
        return io.BufferedReader(io.BytesIO(content), 2**23)


class _BufferedReader(io.BufferedReader):
    def read1(self, size: int = -1) -> bytes:
        """Fills the buffer. The standard `read1` bypasses it, so a text stream would make a request for every 8 KB."""
        return self.read(size) if size >= 0 else super().read1(size)


class _RangeReader(io.RawIOBase):
    """Makes each read a separate request, so that a failure hours into a file costs only one retry."""

    def __init__(self, file: File, on_read: OnRead | None) -> None:
        self._file, self._on_read, self._position = file, on_read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (stop := min(self._position + len(buffer), self._file.size)) <= self._position:
            return 0
        block = read_bytes(self._file.path, self._position, stop)
        if file_at(self._file.path) != self._file:
            raise InputError(f"{self._file.path} changed while it was read; try again once nothing is writing to it")
        buffer[: len(block)] = block
        self._position += len(block)
        if self._on_read:
            self._on_read(len(block))
        return len(block)


def _walk(folder: str) -> Iterator[File]:
    for entry in list(os.scandir(folder)):
        if not entry.name.startswith(".") and entry.is_dir():
            yield from _walk(entry.path)
        elif not entry.name.endswith(DRAFT):
            yield _local_file(entry.path)


def _local_file(path: str) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        if not (isinstance(error, FileNotFoundError) or os.path.basename(path).startswith(".")):
            raise
        status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        return _SpecialFile(path, 0, str(status.st_mtime_ns))
    return File(path, status.st_size, str(status.st_mtime_ns))


def _remote_file(near: str, info: dict[str, Any]) -> File:
    kind = _EncodedObject if info.get("contentEncoding") == "gzip" else File
    return kind(_url(near, info), int(info["size"]), str(info.get("generation") or info.get("blob_id")))


def _url(near: str, info: dict[str, Any]) -> str:
    return f"{near.partition('://')[0]}://{info['name']}"
