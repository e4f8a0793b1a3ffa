"""Keeping a second run out of a folder. A lock never outlives its holder for long, however that dies."""

import contextlib
import fcntl
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxlm.errors import InputError
from jaxlm.storage import is_remote, read_bytes, remote, write_bytes

log = logging.getLogger(__name__)

_NAME = "run.lock"
_RENEWAL_SECONDS = 10.0
_RENEWALS_MISSED = 4  # before a lease counts as a dead run's


def locked(folder: str) -> contextlib.AbstractContextManager[None]:
    """Holds a folder, by its full path. One that did not exist, and is still empty afterwards, is removed."""
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    return _lease(folder, holder) if is_remote(folder) else _file_lock(Path(folder), holder)


def _in_use(folder: object, holder: bytes) -> InputError:
    name = holder.decode(errors="replace").partition("\n")[0]
    return InputError(f"{folder} is in use by {name or 'another run'}; stop that run, or choose another out_dir")


@contextlib.contextmanager
def _file_lock(folder: Path, holder: str) -> Iterator[None]:
    if folder.is_file():
        raise InputError(f"out_dir {folder} is a file")
    path, created = folder / _NAME, [place for place in (folder, *folder.parents) if not os.path.exists(place)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
        raise InputError(f"cannot write to out_dir {folder}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise BlockingIOError  # its holder has just removed it, and a third run may hold a new one
        except (BlockingIOError, FileNotFoundError):
            file.seek(0)
            raise _in_use(folder, file.read()) from None
        except OSError as error:  # such as Lustre mounted without `flock`
            log.warning(f"{folder} cannot be locked ({error.strerror}): nothing keeps a second run out of it")
        try:
            file.truncate(0)
            file.write(holder.encode())
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
                for place in created:
                    place.rmdir()


@contextlib.contextmanager
def _lease(folder: str, holder: str) -> Iterator[None]:
    """A bucket has no locks. The holder keeps rewriting a file, so no two clocks need agree."""
    path, mine = f"{folder}/{_NAME}", f"{holder}\n{uuid.uuid4()}\n".encode()

    def read() -> bytes:
        try:
            return read_bytes(path)
        except FileNotFoundError:
            return b""

    def renew() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # an outage is for the run's own writes to report
                if (found := read()) and not found.startswith(mine):
                    print(f"error: {_in_use(folder, found)}", file=sys.stderr, flush=True)
                    os._exit(InputError.exit_code)  # it took over while we were frozen: write nothing more
                write_bytes(path, mine + str(time.time()).encode())

    if found := read():
        log.info(f"{folder} is locked; waiting to see whether that run is alive")
        for _ in range(10 * _RENEWALS_MISSED):
            time.sleep(_RENEWAL_SECONDS / 10)
            if (now := read()) != found:
                if now:
                    raise _in_use(folder, now)
                break
    try:
        with remote(path) as filesystem, contextlib.suppress(FileExistsError):
            filesystem.pipe_file(path, mine, mode="overwrite" if read() == found != b"" else "create")
    except FileNotFoundError:
        raise InputError(f"cannot write to out_dir {folder}: no such bucket") from None
    if (found := read()) != mine:
        raise _in_use(folder, found)
    released, renewer = threading.Event(), threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(Exception), remote(path) as filesystem:  # one that is left expires
            filesystem.rm_file(path)
