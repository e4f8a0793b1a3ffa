"""The adapter to Orbax: saves and loads trees of arrays under any path, and tells damage from a failed read.

This is the only module that uses Orbax. `_compat.py` has the parts that need its private APIs.
"""

import contextlib
import functools
import gc
import hashlib
import inspect
import logging
import os
import re
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxlm import _compat, storage
from jaxlm.config.sections import default_cache_dir
from jaxlm.parallel.distributed import shared_context
from jaxlm.storage import exists, is_remote, names_in

_INDEX = "manifest.ocdbt"  # of a whole tree, merged from each process's own index
_SHARDS = "ocdbt.process_"
# Orbax rewrites `gs:/` anywhere in a path. TensorStore wants UTF-8, splits at a backslash, and reserves `.__lock`.
_UNSAFE_PATH = re.compile(r"gs:/|^//|[\\\ud800-\udfff]|\.__lock/")
# TensorStore's errors are all `ValueError`s, which start with a status. These are about the bytes that it did read.
_BAD_CONTENT = ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND", "INVALID_ARGUMENT", "FAILED_PRECONDITION")
_ORBAX_TASK = re.compile(r"/orbax/|exception=ValueError\(.[A-Z_]+: ")  # as asyncio describes one, or TensorStore's
_DRAIN_SECONDS = 0.05
_task_ended = threading.Event()  # one that Orbax had abandoned


def save(path: str, contents: Mapping[str, Any]) -> Callable[[], None]:
    """Returns once the arrays are copied off the devices. Call the result once, to wait until they are written."""
    from orbax.checkpoint import v1 as ocp

    folder, name = os.path.split(path)
    if not is_remote(folder) and _UNSAFE_PATH.search(f"{folder}/"):
        folder = _link_to(folder)
    with contextlib.ExitStack() as stack:
        with stack.enter_context(_operation(path)):
            pending = [ocp.save_checkpointables_async(f"{folder}/{name}", dict(contents))]
        operation = stack.pop_all()  # it goes on in Orbax's threads

    def wait() -> None:
        with operation:
            pending.pop().result()  # no reference may remain, or a failed save's tasks could not be collected

    return wait


@_compat.root_logger_restored()
def load(path: str, wanted: dict[str, Any]) -> dict[str, Any]:
    """Reads this process's shards. It waits for no other process, since that one may have failed."""
    from orbax.checkpoint import v1 as ocp

    with _reading(path, wanted) as readable:
        return ocp.load_checkpointables(readable, wanted)


@_compat.root_logger_restored()
def confirm(path: str, names: Mapping[str, Iterable[str]]) -> None:
    """Raises unless the named arrays of each tree open, and each file of shards is as long as its index says.

    It reads only the indexes and one byte of each such file.
    """
    from orbax.checkpoint import v1 as ocp

    lengths: dict[str, int] = {}
    with _reading(path, names) as readable:
        for tree in filter(names.get, names):
            if missing := set(names[tree]) - set(ocp.metadata(readable, tree).metadata):
                raise ValueError(f"{tree} lacks {min(missing)}")
            for file, end in _compat.ocdbt_value_ends(f"{readable}/{tree}"):
                lengths[f"{tree}/{file}"] = max(lengths.get(f"{tree}/{file}", 0), end)

    def check_length(file: str) -> None:
        if not storage.read_bytes(f"{path}/{file}", lengths[file] - 1, lengths[file]):
            raise ValueError(f"{file} is truncated")

    storage.in_parallel(check_length, lengths)


# --- Errors ---


def blames_content(error: BaseException) -> bool:
    """Whether an error says that what was read is wrong or missing, and not that the read failed."""
    error = _root_cause(error)
    if status := re.match(r"([A-Z_]+): ", str(error)):
        return status[1] in _BAD_CONTENT and not re.search(r"os_error_code='(?!2')", str(error))
    return isinstance(error, FileNotFoundError | ValueError | LookupError | TypeError | AssertionError)


def reason(error: BaseException) -> str:
    """The cause of an error in one line, without TensorStore's specs and source locations."""
    error = _root_cause(error)
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    text = " ".join(re.split(r" \[[\w ]+='", str(error))[0].split())
    return (text if len(text) < 400 else f"{text[:150]} ... {text[-200:]}") or type(error).__name__


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


@contextlib.contextmanager
def _operation(path: str) -> Iterator[Any]:
    """Around one save or load. Yields Orbax's context for it, and makes a failure raise one error and print nothing."""
    from orbax.checkpoint import v1 as ocp

    if path.startswith("gs://"):
        _compat.make_epath_use_gcsfs()  # Orbax makes some paths without its `path_class`
    context = ocp.Context()
    failed_reads: list[Exception] = []
    context.file.path_class = _compat.storage_path_class(failed_reads)
    with _silenced():
        try:
            yield context
        except Exception as error:
            _drain([error, *failed_reads])
            if failed_reads:  # Orbax swallows some of these, then fails as if the file were missing or empty
                raise failed_reads[0] from None
            raise


@contextlib.contextmanager
@shared_context
def _silenced() -> Iterator[None]:
    """Hides the tracebacks that Orbax prints besides the error that it raises, while any thread is inside it.

    Each of Orbax's threads logs that error. Orbax also abandons its other tasks, and Python reports each of those.
    """
    outer_hook, loggers = sys.unraisablehook, [logging.getLogger(name) for name in ("absl", "asyncio")]
    sys.unraisablehook = functools.partial(_report_unless_orbax, outer_hook)
    for logger in loggers:
        logger.addFilter(_keeps_record)
    warnings.filterwarnings("ignore", "coroutine '.*' was never awaited")  # some tasks go before the error is raised
    added = warnings.filters[0]
    yield
    # `catch_warnings` would also undo the filters that other threads add during a background save.
    warnings.filters[:] = [each for each in warnings.filters if each is not added]  # type: ignore[index]
    for logger in loggers:
        logger.removeFilter(_keeps_record)
    sys.unraisablehook = outer_hook


def _keeps_record(record: logging.LogRecord) -> bool:
    is_orbax_task = record.name == "asyncio" and _ORBAX_TASK.search(record.getMessage())
    return record.levelno < logging.ERROR or not (is_orbax_task or "/orbax/" in record.pathname)


def _report_unless_orbax(report: Callable[[Any], object], unraisable: Any) -> None:
    is_orbax = inspect.iscoroutine(unraisable.object) and "/orbax/" in unraisable.object.cr_code.co_filename
    if is_orbax or str(unraisable.exc_value) == "Event loop is closed":  # a TensorStore read that ended too late
        _task_ended.set()
    else:
        report(unraisable)


def _drain(errors: list[BaseException]) -> None:
    """Collects the tasks that these errors left behind, until no more of them end."""
    for error in errors:  # the frames of their tracebacks keep the tasks alive
        traceback.clear_frames(error.__traceback__)
        errors += [cause for cause in (error.__cause__, error.__context__) if cause and cause not in errors]
    _task_ended.set()
    while _task_ended.is_set():
        _task_ended.clear()
        time.sleep(_DRAIN_SECONDS)
        gc.collect()


# --- Paths ---


def _link_to(folder: str) -> str:
    """A symbolic link to a folder, with a name that is safe for Orbax and the same on every host."""
    link = default_cache_dir() / "links" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
    for place in (Path(folder), link.parent):
        place.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(folder)
    return str(link)


@contextlib.contextmanager
def _reading(path: str, trees: Iterable[str]) -> Iterator[str]:
    """Sets Orbax up to read in this process alone. Yields the path at which it can read the trees.

    Some older checkpoints have no merged index, because Orbax took their name for a glob. On a disk the index is merged
    in a temporary folder of links, so that the checkpoint stays unchanged. A bucket has no links, and gains the index.
    """
    with _operation(path) as context, contextlib.ExitStack() as stack:
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.primary_host = jax.process_index()
        context.pytree.loading.partial_load = True  # a caller may take the arrays a few at a time
        stack.enter_context(context)
        folders = {tree: f"{path}/{tree}" for tree in trees}
        unmerged = [tree for tree, at in folders.items() if exists(f"{at}/{_SHARDS}0") and not exists(f"{at}/{_INDEX}")]
        if not is_remote(path) and (unmerged or _UNSAFE_PATH.search(f"{path}/")):
            path = _link_contents(path, stack.enter_context(tempfile.TemporaryDirectory()), unmerged)
        for tree in unmerged:
            _compat.merge_ocdbt_indexes(context.file.path_class(path, tree))
        yield path


def _link_contents(path: str, links: str, unmerged: list[str]) -> str:
    """Fills the folder `links` with links into a checkpoint. Unmerged trees get real folders, to hold a new index."""
    for name in names_in(path):
        if name in unmerged:
            os.mkdir(f"{links}/{name}")
            for inner in set(names_in(f"{path}/{name}")) - {"d"}:  # where the index's nodes go
                os.symlink(f"{path}/{name}/{inner}", f"{links}/{name}/{inner}")
        else:
            os.symlink(f"{path}/{name}", f"{links}/{name}")
    return links
