"""The storage layer: reading and writing files at local paths and at gs:// and hf:// URLs.

Paths are plain strings. A path is never treated as a glob, and an I/O error is never mistaken for a missing file.
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any, TypeVar

from jaxlm.errors import InputError, JaxlmError, StorageError

T = TypeVar("T")

DRAFT = ".draft"
LOCK_FILE = "run.lock"
RETRY_PAUSES = (0.5, 2.0, 8.0)  # seconds. In a bucket, each try includes about 35 s of gcsfs's own retries
_TRANSIENT = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH}
_EPATH_ROOTS = ("/gs/", "/s3/", "/az/", "/hf/")  # Orbax would take these for URLs, unless they start with two slashes
_THREADS = 16
_LOCK_READ_SECONDS = 5


# --- Paths and clients ---


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def full_path(path: str | os.PathLike[str], is_data: bool = False) -> str:
    """A URL, or an absolute path. Every path from a user goes through here before it is used.

    Orbax reads `gs://bucket//run` as `gs://bucket/run`, so this does too. Only a data file's name may hold `//`.
    """
    if not is_remote(path):
        local = os.path.abspath(os.path.expanduser(path))
        return f"/{local}" if f"{local}/".startswith(_EPATH_ROOTS) else local
    if not os.fspath(path).startswith(("gs://", "hf://")):
        raise InputError(f"cannot open {path}: use a local path, gs:// or hf://")
    url = os.fspath(path).rstrip("/")
    return f"gs://{PurePosixPath(url.removeprefix('gs://'))}" if url.startswith("gs://") and not is_data else url


@contextlib.contextmanager
def remote(path: str) -> Iterator[Any]:
    """The fsspec file system of a URL. An error that outlasts its retries becomes a `StorageError`."""
    try:
        yield _filesystem(path.partition("://")[0])
    except (FileNotFoundError, JaxlmError):
        raise
    except Exception as error:  # each client has kinds of its own
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise StorageError(f"cannot access {path}: {cause}") from None


def accessing(path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[Any]:
    """Like `remote` for a URL. For a local path it yields None and converts no error."""
    return remote(os.fspath(path)) if is_remote(path) else contextlib.nullcontext()


def _filesystem(protocol: str) -> Any:
    if protocol != "gs":
        import fsspec

        return fsspec.filesystem(protocol)
    from gcsfs.core import GCSFileSystem  # fsspec's default class is experimental, and may write in place over gRPC

    # Other hosts write to the same bucket, so a cached listing would be stale. fsspec reuses the instance.
    return GCSFileSystem(use_listings_cache=False)


def _retried(path: str, read: Callable[[], T]) -> T:
    for pause in RETRY_PAUSES:
        try:
            return read()
        except Exception as error:
            if not _is_transient(path, error):
                raise
        time.sleep(pause)
    return read()


def _is_transient(path: str, error: Exception) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if path.startswith("gs://"):
        from gcsfs.retry import is_retriable

        return is_retriable(error)
    return isinstance(error, OSError) and error.errno in _TRANSIENT


# --- Reading ---


def read_bytes(path: str, start: int = 0, stop: int | None = None) -> bytes:
    """A range of a file, or as much of it as there is. Keeps nothing open and nothing in memory."""
    if is_remote(path):
        with remote(path) as filesystem:
            return _retried(path, lambda: filesystem.cat_file(path, start=start or None, end=stop, cache_type="none"))
    return _retried(path, lambda: _read_local(path, start, stop))


def _read_local(path: str, start: int, stop: int | None) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)  # in a third of the time that `open` takes
    try:
        return os.pread(descriptor, (os.fstat(descriptor).st_size if stop is None else stop) - start, start)
    finally:
        os.close(descriptor)


def run_of(checkpoint: str) -> str:
    """The run folder that a checkpoint's path lies in."""
    return re.sub(r"/(checkpoints(/set-aside)?(/[\d-]+)?|best)$", "", checkpoint)


def exists(path: str) -> bool:
    return _is_folder(path) is not None


def is_folder(path: str) -> bool:
    return bool(_is_folder(path))


def _is_folder(path: str) -> bool | None:
    """None if nothing is there."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), accessing(path) as filesystem:
        if filesystem:
            return _retried(path, lambda: filesystem.info(path))["type"] == "directory"
        return stat.S_ISDIR(_retried(path, lambda: os.stat(path)).st_mode)
    return None


def names_in(folder: str) -> list[str]:
    """The sorted names of a folder's entries. A folder that does not exist has none."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), accessing(folder) as filesystem:
        paths = _retried(folder, lambda: filesystem.ls(folder, detail=False) if filesystem else os.listdir(folder))
        return sorted(os.path.basename(path) for path in paths if path != folder.partition("://")[2])
    return []


def files_under(path: str) -> list[str]:
    """The sorted full paths of the files at any depth. In a bucket this takes one listing."""
    if is_remote(path):
        with remote(path) as filesystem:
            return sorted(map(filesystem.unstrip_protocol, _retried(path, lambda: filesystem.find(path))))
    inner = [f"{path}/{name}" for name in names_in(path)]
    return [file for each in inner for file in (files_under(each) if is_folder(each) else [each])]


def in_parallel(action: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Maps `action` over `items` in threads, to hide the latency of many small requests."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(action, items))


# --- Writing ---


@contextlib.contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    """Writes a file atomically: it appears whole or not at all, even after a kill or with another writer."""
    require_held(path)
    if is_remote(path):
        with tempfile.NamedTemporaryFile() as upload:
            yield upload
            upload.flush()
            with remote(path) as filesystem:
                filesystem.put_file(upload.name, path)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{uuid.uuid4().hex}{DRAFT}"
    try:
        with naming(path), open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except FileNotFoundError:
        if os.path.exists(draft) or not os.path.exists(path):  # otherwise a faster writer has removed the draft
            raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Adds the path to a full-disk error, which a write to an open file raises without one."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = path
        raise


def write_bytes(path: str, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def remove(path: str) -> None:
    """Deletes a file or a folder, if it exists. fsspec's `rm` would treat the path as a glob."""
    require_held(path)

    def remove_object(name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(name)

    with contextlib.suppress(FileNotFoundError), accessing(path) as filesystem:
        if filesystem:
            in_parallel(remove_object, files_under(path))
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


# --- Writing only while the run holds its folder's lock ---


class FolderLost(InputError):
    def __init__(self, folder: str) -> None:
        super().__init__(
            f"{folder} or its {LOCK_FILE} was removed, moved or taken by another run, so this run has stopped "
            "writing to it; if it was moved, resume with --out_dir set to its new location"
        )


@dataclass(eq=False)
class _Claim:
    folder: str
    token: str
    is_lost: bool = False

    def check(self) -> None:
        """An outage does not prove that the lock is lost. The write that follows will report it."""
        path = f"{self.folder}/{LOCK_FILE}"
        try:
            with accessing(path) as bucket:
                found = bucket.cat_file(path, timeout=_LOCK_READ_SECONDS) if bucket else _read_local(path, 0, None)
            self.is_lost |= self.token.encode() not in found
        except (OSError, StorageError) as error:
            self.is_lost |= isinstance(error, FileNotFoundError | NotADirectoryError)


_claims: list[_Claim] = []


@contextlib.contextmanager
def guarding(folder: str, token: str) -> Iterator[None]:
    """Within it, this process writes under `folder` only while the lock file there has `token`."""
    _claims.append(claim := _Claim(folder, token))
    try:
        yield
    finally:
        _claims.remove(claim)


def require_held(path: str | os.PathLike[str], rereads: bool = True) -> None:
    """Raises if `path` is in a guarded folder whose lock is lost. With `rereads` false, it does no I/O."""
    for claim in list(_claims):
        if f"{os.fspath(path)}/".startswith(f"{claim.folder}/"):
            if rereads and not claim.is_lost:
                claim.check()
            if claim.is_lost:
                raise FolderLost(claim.folder)
