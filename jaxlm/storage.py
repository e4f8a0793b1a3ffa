"""Local paths, gs:// and hf:// alike. The clients of the remote ones retry passing errors themselves."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO, Any

from jaxlm.errors import InputError, JaxlmError, StorageError

DRAFT = ".draft"


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def full_path(path: str | os.PathLike[str]) -> str:
    """A URL, or an absolute path. Any name from a user goes through here before it is used."""
    if not is_remote(path):
        return os.path.abspath(os.path.expanduser(path))
    if not os.fspath(path).startswith(("gs://", "hf://")):
        raise InputError(f"cannot open {path}: use a local path, gs:// or hf://")
    import fsspec

    # Other hosts write to the same bucket, so a remembered listing would be wrong. This reaches Orbax too.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return os.fspath(path).rstrip("/")


@contextlib.contextmanager
def remote(path: str) -> Iterator[Any]:
    """The fsspec file system of a URL. An error that outlasts its retries becomes a `StorageError`."""
    import fsspec

    try:
        yield fsspec.filesystem(path.partition("://")[0])
    except (FileNotFoundError, JaxlmError):
        raise
    except Exception as error:  # each client has kinds of its own
        raise StorageError(f"cannot access {path}: {' '.join(str(error).split())[:300]}") from None


def accessing(path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[Any]:
    """Around other libraries' calls on a path: as `remote`, if it is a URL."""
    return remote(os.fspath(path)) if is_remote(path) else contextlib.nullcontext()


def read_bytes(path: str, start: int = 0, stop: int | None = None) -> bytes:
    """A range of a file, or as much of it as there is. Keeps nothing open and nothing in memory."""
    if is_remote(path):
        with remote(path) as filesystem:
            return filesystem.cat_file(path, start=start or None, end=stop, cache_type="none")
    descriptor = os.open(path, os.O_RDONLY)  # in a third of the time that `open` takes, three times for each row
    try:
        return os.pread(descriptor, (os.fstat(descriptor).st_size if stop is None else stop) - start, start)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all, whatever is killed and whoever else writes it."""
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
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except FileNotFoundError:
        if os.path.exists(draft) or not os.path.exists(path):  # otherwise a quicker writer has cleared the draft
            raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def write_bytes(path: str, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)
