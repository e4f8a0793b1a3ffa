"""Trees of arrays through Orbax: under any path, with damage told from other errors, and with no noise."""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
from etils.epath import gpath

from jaxlm import storage
from jaxlm.config.sections import default_cache_dir
from jaxlm.storage import exists, is_remote, names_in

T = TypeVar("T")

_INDEX = "manifest.ocdbt"  # of a whole tree, merged from each process's own
_SHARDS = "ocdbt.process_"
# Orbax rewrites `gs:/` anywhere in a path. TensorStore wants UTF-8, splits at a backslash, and reserves `.__lock`.
_MISREAD = re.compile(r"gs:/|^//|[\\\ud800-\udfff]|\.__lock/")
# TensorStore's errors are all `ValueError`s, which start with a status. These are about the bytes that it did read.
_BAD_CONTENT = ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND", "INVALID_ARGUMENT", "FAILED_PRECONDITION")

# Orbax swallows some of these, and then fails as if the file were missing or empty.
_failed_reads: list[Exception] = []


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_news)
    earlier = len(_failed_reads)
    try:
        yield
    except Exception:
        # Orbax abandons the rest of its work, and Python complains of that when it collects the garbage.
        warnings.filterwarnings("ignore", "coroutine '.*' was never awaited")
        if getattr(sys.unraisablehook, "func", None) is not _report_unless_orbax:
            sys.unraisablehook = functools.partial(_report_unless_orbax, sys.unraisablehook)
        if _failed_reads[earlier:]:
            raise _failed_reads[earlier] from None
        raise


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads and tasks logs the error that it then raises, some long afterwards."""
    is_orbax = "/orbax/" in record.pathname or (record.name == "asyncio" and "/orbax/" in record.getMessage())
    return not (is_orbax and record.levelno >= logging.ERROR)


def _report_unless_orbax(report: Callable[[Any], object], unraisable: Any) -> None:
    if not (inspect.iscoroutine(unraisable.object) and "/orbax/" in unraisable.object.cr_code.co_filename):
        report(unraisable)


@_quietly()
def save(path: str, contents: Mapping[str, Any]) -> Callable[[], None]:
    """Returns once the arrays are off the devices. The result waits until they are written."""
    from orbax.checkpoint import v1 as ocp

    folder, name = os.path.split(path)
    if not is_remote(folder) and _MISREAD.search(f"{folder}/"):
        folder = _link_to(folder)
    with _context():
        return _quietly()(ocp.save_checkpointables_async(f"{folder}/{name}", dict(contents)).result)


@_quietly()
def load(path: str, wanted: dict[str, Any]) -> dict[str, Any]:
    """This process's shards. It waits for no other, which may have failed."""
    from orbax.checkpoint import v1 as ocp

    with _context(alone=True), _merged(path, wanted) as merged:
        return ocp.load_checkpointables(merged, wanted)


@_quietly()
def confirm(path: str, names: Mapping[str, Iterable[str]]) -> None:
    """Raises unless the arrays, by tree, open, and each file that holds their shards is as long as its index says.

    It reads the indexes and one byte of each such file.
    """
    import tensorstore as ts
    from orbax.checkpoint import v1 as ocp
    from orbax.checkpoint._src.serialization.tensorstore_utils import build_kvstore_tspec, get_ts_context

    ends: dict[str, int] = {}
    with _context(alone=True), _merged(path, names) as merged:
        for tree in filter(names.get, names):
            if missing := set(names[tree]) - set(ocp.metadata(merged, tree).metadata):
                raise ValueError(f"{tree} lacks {min(missing)}")
            spec = build_kvstore_tspec(f"{merged}/{tree}")
            store: Any = ts.KvStore.open(spec, context=get_ts_context()).result().base
            nodes = [ts.ocdbt.dump(store).result()["versions"][-1]["root"]]
            while nodes:
                entry = nodes.pop()
                if "location" in entry:
                    nodes += ts.ocdbt.dump(store, entry["location"]).result()["entries"]
                elif "indirect_value" in entry:
                    _, base, name, offset, length = entry["indirect_value"].split(":")
                    file = f"{tree}/{base}{name}"
                    ends[file] = max(ends.get(file, 0), int(offset) + int(length))

    def check_length(file: str) -> None:
        if not storage.read_bytes(f"{path}/{file}", ends[file] - 1, ends[file]):
            raise ValueError(f"{file} is cut short")

    storage.in_parallel(check_length, ends)


def blames_content(error: BaseException) -> bool:
    """Whether an error says that what was read is wrong or missing, and not that the read failed."""
    error = _root(error)
    if status := re.match(r"([A-Z_]+): ", str(error)):
        return status[1] in _BAD_CONTENT and not re.search(r"os_error_code='(?!2')", str(error))
    return isinstance(error, FileNotFoundError | ValueError | LookupError | TypeError | AssertionError)


def reason(error: BaseException) -> str:
    """In one line, without TensorStore's specs and source locations."""
    error = _root(error)
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    text = " ".join(re.split(r" \[[\w ]+='", str(error))[0].split())
    return (text if len(text) < 400 else f"{text[:150]} ... {text[-200:]}") or type(error).__name__


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error


class _LiteralPath(gpath.PosixGPath):
    """Goes through `storage`. To epath, `lr[3e-4]` is a pattern, and a file that it cannot reach does not exist."""

    def exists(self) -> bool:
        return self._read(exists)

    def is_dir(self) -> bool:
        return self._read(storage.is_folder)

    def read_text(self, encoding: str | None = None) -> str:
        return self._read(storage.read_bytes).decode()

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in self._read(names_in))

    def glob(self, pattern: str) -> Iterator[Self]:
        folder, last = os.path.split(pattern)
        return (path for path in (self / folder).iterdir() if path.match(last))

    def _read(self, read: Callable[[str], T]) -> T:
        try:
            return read(str(self))
        except Exception as error:
            _failed_reads.extend([] if isinstance(error, FileNotFoundError) else [error])
            raise

    def write_bytes(self, data: Any) -> int:
        if not is_remote(self):
            return super().write_bytes(data)
        # In one request. After a failed upload from an open file of gcsfs, Python 3.12.1 can crash.
        storage.write_bytes(str(self), data)
        return len(data)

    def write_text(self, data: str, *options: Any, **named: Any) -> int:
        self.write_bytes(data.encode())
        return len(data)

    def unlink(self, missing_ok: bool = False) -> None:
        storage.remove(str(self))

    rmtree = unlink

    def rename(self, target: Any) -> Self:
        storage.require_held(target)  # on a disk, this is what finishes a save
        return super().rename(target)


def _context(alone: bool = False) -> Any:
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    context.file.path_class = _LiteralPath
    if alone:
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.primary_host = jax.process_index()
        context.pytree.loading.partial_load = True  # a caller may take the arrays a few at a time
    return context


def _link_to(folder: str) -> str:
    """Another name for a folder, which is the same on every host."""
    link = default_cache_dir() / "links" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
    for place in (Path(folder), link.parent):
        place.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(folder)
    return str(link)


@contextlib.contextmanager
def _merged(path: str, trees: Iterable[str]) -> Iterator[str]:
    """A path at which Orbax can read the trees. Under a name that it took for a pattern, it once merged no index.

    On a disk they are merged among links in a temporary folder. A bucket has no links, and gains the missing index.
    """
    from orbax.checkpoint._src.asyncio_utils import run_sync
    from orbax.checkpoint._src.serialization.ocdbt_utils import merge_ocdbt_per_process_files
    from orbax.checkpoint._src.serialization.tensorstore_utils import get_ts_context

    unmerged = [tree for tree in trees if exists(f"{path}/{tree}/{_SHARDS}0") and not exists(f"{path}/{tree}/{_INDEX}")]
    with contextlib.ExitStack() as stack:
        if not is_remote(path) and (unmerged or _MISREAD.search(f"{path}/")):
            links = stack.enter_context(tempfile.TemporaryDirectory())
            for name in names_in(path):
                if name in unmerged:
                    os.mkdir(f"{links}/{name}")
                    for inner in set(names_in(f"{path}/{name}")) - {"d"}:  # where the index's nodes go
                        os.symlink(f"{path}/{name}/{inner}", f"{links}/{name}/{inner}")
                else:
                    os.symlink(f"{path}/{name}", f"{links}/{name}")
            path = links
        for tree in unmerged:
            run_sync(merge_ocdbt_per_process_files(_LiteralPath(path, tree), get_ts_context(), use_zarr3=True))
        yield path
