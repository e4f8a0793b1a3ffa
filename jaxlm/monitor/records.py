"""A run's `metrics.jsonl` and `events.jsonl`, and the reads and writes of append-only files that they are built on.

Neither a damaged line nor a failed write stops a run. No call needs memory in proportion to a file's size.
"""

import contextlib
import itertools
import json
import logging
import math
import os
import statistics
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxlm.errors import StorageError
from jaxlm.storage import (
    DRAFT,
    FolderLost,
    full_path,
    is_remote,
    read_bytes,
    remote,
    require_held,
    write_bytes,
    writing,
)

log = logging.getLogger(__name__)

Row = dict[str, Any]

_UPLOAD_SECONDS = 1  # a bucket accepts about one write a second to the same name
_FLUSH_SECONDS = 30
_MAX_PENDING_BYTES = 2**25  # of lines that are not stored yet
_BLOCK_BYTES = 2**18
_MAX_LINE_BYTES = 2**22
_MARGIN_BYTES = 2**19  # read around a step: about a thousand rows


class Records:
    """Reads and writes a run's metrics and events. With `writes=False`, the methods that write do nothing."""

    def __init__(self, run_folder: str | os.PathLike[str], writes: bool = True) -> None:
        self._writes, folder = writes, full_path(run_folder)
        self._metrics = _JsonlFile(f"{folder}/metrics.jsonl", by_step=True)
        self._events = _JsonlFile(f"{folder}/events.jsonl", by_step=False)

    def metrics(self, after: int = -1) -> Iterator[Row]:
        """The stored rows after that step, without any that are damaged."""
        path = self._metrics.path
        start = find_step(path, after, _step_of) if after >= 0 else 0
        return (row for row in map(_parse_row, read_lines(path, start)) if row and row["step"] > after)

    def latest_metrics(self, step: int) -> list[Row]:
        """The last thousand or so rows up to `step`, or none if they cannot be read."""
        path = self._metrics.path
        self.flush()
        try:
            _, lines = lines_around(path, find_step(path, step, _step_of))
        except (OSError, StorageError) as error:
            log.warning(f"cannot read {path} (training goes on): {error}")
            return []
        rows = (row for row in map(_parse_row, lines) if row and row["step"] <= step)
        return sorted(rows, key=lambda row: row["step"])

    def add_metrics(self, row: Row) -> None:
        if self._writes:
            self._metrics.edit([_Edit(row["step"], _encode(row))])

    def rewind(self, step: int, rows: Sequence[Row]) -> None:
        """Removes the metrics after `step`. `rows` are the last ones up to it; any that the file lacks are restored."""
        if self._writes:
            self._metrics.edit([_Edit(step, b""), *(_Edit(row["step"], _encode(row)) for row in rows)])

    def add_event(self, event: str, **details: Any) -> None:
        self.add_events(event, [details])

    def add_events(self, event: str, occurrences: Iterable[Row]) -> None:
        """Also flushes, because events are rare and the process may be about to exit."""
        if self._writes:
            self._events.edit([_Edit(0, _encode({"time": time.time(), "event": event, **x})) for x in occurrences])
            self.flush()

    def flush(self, seconds: float = _FLUSH_SECONDS) -> None:
        """Returns when everything is stored, a write has failed, or the time is up."""
        deadline, files = time.monotonic() + seconds, (self._metrics, self._events)
        for file in files:
            file.edit([])
        for file in files:
            file.wait(deadline - time.monotonic())


def strict(row: Row) -> Row:
    """The row as strict JSON stores it, with None for NaN and infinity."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}


def is_number(x: object) -> bool:
    """Whether a value in a row is a number that a finite float can hold."""
    return isinstance(x, int | float) and abs(x) <= sys.float_info.max


def parse_line(line: bytes) -> Row | None:
    """Returns None unless the line is a JSON object in UTF-8."""
    try:
        found = json.loads(line.decode().removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _parse_row(line: bytes) -> Row | None:
    row = parse_line(line)
    return row if row and type(row.get("step")) is int else None


def _step_of(line: bytes) -> int | None:
    return row["step"] if (row := _parse_row(line)) else None


def _encode(row: Row) -> bytes:
    return json.dumps(strict(row)).encode() + b"\n"


class _Edit(NamedTuple):
    step: int
    line: bytes  # to add. An empty one removes the rows after `step`


class _JsonlFile:
    """A file of JSON objects, in the order in which they were added. With `by_step`, one for each step, in order.

    It keeps edits pending until they are stored: at once on a disk, and by a background thread in a bucket.
    """

    def __init__(self, path: str, by_step: bool) -> None:
        self.path, self._by_step = path, by_step
        self._lock = threading.Lock()  # guards the next two
        self._pending: list[_Edit] = []
        self._pending_bytes = 0
        self._is_failing = False
        self._is_checked = False  # whether the file is known to end with our last write
        self._stored_at = -math.inf
        self._idle = threading.Event()
        self._idle.set()

    def edit(self, edits: Sequence[_Edit]) -> None:
        """Also retries the edits that have failed."""
        with self._lock:
            accepted = [edit for edit in edits if self._pending_bytes < _MAX_PENDING_BYTES or not edit.line]
            self._pending += accepted
            self._pending_bytes += sum(len(edit.line) for edit in accepted)
            if not (self._pending and self._idle.is_set()):
                return
            self._idle.clear()
        if is_remote(self.path):
            threading.Thread(target=self._store_pending, daemon=True).start()
        else:
            self._store_pending()

    def wait(self, seconds: float) -> None:
        self._idle.wait(seconds)

    def _store_pending(self) -> None:
        while True:
            if is_remote(self.path):
                time.sleep(max(self._stored_at + _UPLOAD_SECONDS - time.monotonic(), 0))
            edits = self._pending[:]
            is_stored = self._store(edits)
            with self._lock:
                self._stored_at = time.monotonic()
                if is_stored:
                    del self._pending[: len(edits)]
                    self._pending_bytes -= sum(len(edit.line) for edit in edits)
                if not (is_stored and self._pending):
                    return self._idle.set()

    def _store(self, edits: list[_Edit]) -> bool:
        try:
            if self._is_checked and all(edit.line for edit in edits):
                write_at(self.path, None, b"".join(edit.line for edit in edits))
            else:
                self._rewrite_tail(edits)
        except FolderLost:  # the run reports this itself
            return False
        except (OSError, StorageError) as error:
            if not self._is_failing:
                log.warning(f"cannot write {self.path} (training goes on): {error}")
            self._is_failing, self._is_checked = True, False  # any part of the write may have been stored
            return False
        if self._is_failing:
            log.info(f"{self.path} can be written again")
        self._is_failing, self._is_checked = False, True
        return True

    def _rewrite_tail(self, edits: list[_Edit]) -> None:
        """Reads the end of the file, drops damaged lines, applies the edits, and writes from the first difference."""
        end = file_size(self.path)
        near = find_step(self.path, min(edit.step for edit in edits), _step_of) if self._by_step else end
        start, lines = lines_around(self.path, near)
        parse = _parse_row if self._by_step else parse_line
        valid = [line.removesuffix(b"\n") + b"\n" for line in lines if parse(line) is not None]
        if (damaged := sum(bool(line.strip()) for line in lines) - len(valid)) and not self._is_failing:
            log.warning(f"{self.path} has {damaged:,} damaged {'line' if damaged == 1 else 'lines'}, now removed")
        wanted = _apply_by_step(valid, edits) if self._by_step else _append_missing(valid, edits)
        same = list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(lines, wanted, strict=False)))
        offset = start + sum(len(line) for line, _ in same)
        write_at(self.path, None if offset == end else offset, b"".join(wanted[len(same) :]))


def _append_missing(lines: list[bytes], edits: list[_Edit]) -> list[bytes]:
    """After a failed write, the lines may already hold some of the edits."""
    stored = set(lines)
    return [*lines, *(line for _, line in edits if line not in stored)]


def _apply_by_step(lines: list[bytes], edits: list[_Edit]) -> list[bytes]:
    by_step = {step: line for line in lines if (step := _step_of(line)) is not None}
    for step, line in edits:
        if line:
            by_step.setdefault(step, line)
        else:
            by_step = {at: kept for at, kept in by_step.items() if at <= step}
    return [by_step[step] for step in sorted(by_step)]


# Append-only files, on a disk or in a bucket. The CSV and TensorBoard trackers use these too.


def file_size(path: str) -> int:
    """A file that does not exist is empty."""
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            return os.path.getsize(path)
        with remote(path) as bucket:
            return bucket.info(path)["size"]
    return 0


def read_lines(path: str, start: int = 0) -> Iterator[bytes]:
    """The lines that begin after byte `start`, or all of them if it is 0. The last may be unfinished."""
    rest, is_partial = b"", start > 0
    for block in _blocks(path, start, file_size(path), _BLOCK_BYTES):
        *whole, rest = (rest[:_MAX_LINE_BYTES] + block).split(b"\n")
        yield from (line + b"\n" for line in whole[is_partial:])
        is_partial &= not whole
    if rest and not is_partial:
        yield rest


def find_step(path: str, step: int, step_of: Callable[[bytes], int | None]) -> int:
    """Bisects for an offset shortly before the last line up to `step`. `step_of` gives None for a damaged line."""
    low, high = 0, file_size(path)
    while high - low > _MARGIN_BYTES:
        middle = (low + high) // 2
        # Three lines, since damage can change a number.
        steps = list(itertools.islice((at for at in map(step_of, read_lines(path, middle)) if at is not None), 3))
        low, high = (middle, high) if steps and statistics.median_low(steps) <= step else (low, middle)
    return low


def lines_around(path: str, offset: int) -> tuple[int, list[bytes]]:
    """The whole lines around a byte offset, and the offset of the first of them."""
    end = file_size(path)
    start, stop = max(min(offset, end) - _MARGIN_BYTES, 0), min(offset + 2 * _MARGIN_BYTES, end)
    content = read_bytes(path, start, stop) if stop else b""
    first = content.find(b"\n") + 1 if start else 0
    last = content.rfind(b"\n") + 1 if stop < end else len(content)
    return start + first, content[first:last].splitlines(keepends=True)


def write_at(path: str, offset: int | None, content: bytes) -> None:
    """Replaces everything from `offset` on, so a failed call can be retried. With no offset, it appends."""
    require_held(path)
    if is_remote(path):
        return _write_object_at(path, offset, content)
    with open(path, "ab") as file:  # in place, so that `tail -f` keeps working
        if offset is not None and offset < file.tell():
            file.truncate(offset)
        file.write(content)
    return None


def _write_object_at(path: str, offset: int | None, content: bytes) -> None:
    """Objects are immutable. Appending composes the object with a new one, and truncating copies it."""
    with remote(path) as bucket:
        try:
            found = bucket.info(path)
        except FileNotFoundError:
            return write_bytes(path, content)
        if offset is not None and offset < found["size"]:
            with writing(path) as copy:
                copy.writelines(_blocks(path, 0, offset, 32 * _BLOCK_BYTES))
                copy.write(content)
        elif content:
            suffix, (name, key, _) = f".{uuid.uuid4().hex}{DRAFT}", bucket.split_path(path)
            bucket.pipe_file(path + suffix, content)
            try:
                # Not `merge`, which has no precondition: a request that was sent twice would append twice.
                parts = {"sourceObjects": [{"name": key}, {"name": key + suffix}], "destination": {"name": key}}
                bucket.call("POST", "b/{}/o/{}/compose", name, key, json=parts, ifGenerationMatch=found["generation"])
            finally:
                bucket.rm_file(path + suffix)
    return None


def _blocks(path: str, start: int, stop: int, length: int) -> Iterator[bytes]:
    return (read_bytes(path, offset, min(offset + length, stop)) for offset in range(start, stop, length))
