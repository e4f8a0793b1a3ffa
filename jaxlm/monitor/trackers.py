"""Copies a run's metrics to the trackers in `log.to`: TensorBoard and CSV here, W&B and MLflow in `services.py`.

`metrics.jsonl` is the source of truth. Each tracker follows it from a background thread, and gets every numeric column.
"""

import abc
import collections
import contextlib
import csv
import importlib.util
import io
import itertools
import json
import logging
import os
import pkgutil
import re
import struct
import tempfile
import textwrap
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from jaxlm.config import Config
from jaxlm.config.loading import config_to_json
from jaxlm.monitor.records import Records, Row, find_step, is_number, lines_around, read_lines, write_at
from jaxlm.storage import FolderLost, full_path, is_remote, names_in, read_bytes, remove, require_held, writing

log = logging.getLogger(__name__)

_TRACKERS = {
    "tensorboard": "jaxlm.monitor.trackers:TensorBoard",
    "csv": "jaxlm.monitor.trackers:Csv",
    "wandb": "jaxlm.monitor.services:WandB",
    "mlflow": "jaxlm.monitor.services:MLflow",
}
_EXTRAS = ("wandb", "mlflow")

_SEND_SECONDS = 5.0  # between sends, and before the first, so that a tracker's imports do not slow a run's start
_MAX_RETRY_SECONDS = 300.0
_CLOSE_SECONDS = 30
_MAX_QUEUED = 4096  # rows, and samples. Older rows are read from `metrics.jsonl` once the tracker accepts them
_BATCH_ROWS = 1000
_CREDENTIALS = re.compile(r"(?<=://)\S*@")
_HOW_TO_CATCH_UP = "run the same command again to send the missing rows"

_EVENT_FILE = "events.out.tfevents.{}.jaxlm"
_EVENT_FILE_BYTES = 2**22  # bounds what a rewind reads


class Trackers:
    """All the trackers of a run. Every process makes one. No method raises, and only `close` blocks."""

    def __init__(self, config: Config, folder: str | os.PathLike[str], rank: int) -> None:
        self._senders = []
        for name in dict.fromkeys(config.log.to or ()):
            if rank and not (name == "wandb" and config.log.every_host):
                continue
            if name in _EXTRAS and not importlib.util.find_spec(name):
                log.warning(f"{name} is not installed, so nothing is logged to it; install jaxlm's extra [{name}]")
            else:
                self._senders.append(_Sender(name, config, full_path(folder), rank))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: Any) -> None:
        self.close(_CLOSE_SECONDS, succeeded=kind is None)

    def rewind(self, step: int, kept: Sequence[Row]) -> None:
        """Call before the first row, and after each rollback, with the last rows that `metrics.jsonl` then holds."""
        for sender in self._senders:
            sender.rewind(step if kept else -1, kept)

    def add(self, row: Row) -> None:
        for sender in self._senders:
            sender.add(Point.of(row))

    def add_text(self, name: str, step: int, text: str) -> None:
        for sender in self._senders:
            sender.add_text(Text(name, step, text))

    def close(self, seconds: float, succeeded: bool = False) -> None:
        """Sends what is queued, for at most `seconds`. The next start sends the rest. Only the first call counts."""
        deadline, senders, self._senders = time.monotonic() + seconds, self._senders, []
        for sender in senders:
            sender.stop(succeeded)
        for sender in filter(threading.Thread.is_alive, senders):
            sender.join(max(deadline - time.monotonic(), 0))
            if sender.is_alive():
                log.warning(f"{sender.name} did not answer in time; {_HOW_TO_CATCH_UP}")


class Point(NamedTuple):
    """A row of metrics with its wall-clock time."""

    time: float
    row: Row

    @classmethod
    def of(cls, row: Row) -> "Point":
        # A column can be named after a data source's path, which need not be UTF-8.
        return cls(time.time(), {name.encode(errors="backslashreplace").decode(): x for name, x in row.items()})

    @property
    def step(self) -> int:
        return self.row["step"]

    @property
    def numbers(self) -> dict[str, float]:
        return {name: x for name, x in self.row.items() if is_number(x)}


class Text(NamedTuple):
    name: str
    step: int
    text: str


class RunDeleted(Exception):
    """The user has deleted the run that a tracker was logging to."""


class Tracker(abc.ABC):
    """One thread creates it and calls it. A call may be slow. A failed call is retried, and must add no duplicates."""

    last_step = -1  # of the rows that it holds. It is given only later ones

    @abc.abstractmethod
    def __init__(self, config: Config, folder: str, rank: int) -> None: ...

    @abc.abstractmethod
    def add(self, points: list[Point]) -> None: ...

    def add_text(self, text: Text) -> None:
        """Stores the text, if this tracker has a place for text."""
        return

    def rewind(self, step: int) -> None:
        """Removes at least every row after `step`, if this tracker can remove rows."""
        return

    def close(self, succeeded: bool) -> None:
        return


class _Sender(threading.Thread):
    """Feeds one tracker. It keeps the tracker's imports, delays and failures from the training loop."""

    def __init__(self, name: str, config: Config, folder: str, rank: int) -> None:
        super().__init__(name=name, daemon=True)
        self._records = Records(folder, writes=False)
        self._open = lambda: pkgutil.resolve_name(_TRACKERS[name])(config, folder, rank)
        self._tracker: Tracker | None = None  # only this thread touches it
        self._stopping, self._succeeded = threading.Event(), False
        self._lock = threading.Lock()  # guards the next three
        self._rewinds: list[int] = []
        self._points: collections.deque[Point] = collections.deque(maxlen=_MAX_QUEUED)
        self._texts: collections.deque[Text] = collections.deque(maxlen=_MAX_QUEUED)

    def rewind(self, step: int, kept: Sequence[Row]) -> None:
        with self._lock:
            self._rewinds.append(step)
            self._points = collections.deque(map(Point.of, kept), _MAX_QUEUED)
            self._texts = collections.deque((text for text in self._texts if text.step <= step), _MAX_QUEUED)
        if self.ident is None:  # not sooner, so that a refused run writes nothing
            self.start()

    def add(self, point: Point) -> None:
        with self._lock:
            self._points.append(point)

    def add_text(self, text: Text) -> None:
        with self._lock:
            self._texts.append(text)

    def stop(self, succeeded: bool) -> None:
        """Tells the thread to send what is queued, close its tracker and end. Does not wait."""
        self._succeeded = succeeded
        self._stopping.set()

    def run(self) -> None:
        pause, failing, last = _SEND_SECONDS, False, False
        while not last:
            last = self._stopping.wait(pause)
            try:
                try:
                    self._send(last)
                except RunDeleted:
                    log.warning(f"this run was deleted in {self.name}, so jaxlm is creating a new one there")
                    self._tracker = None
                    self._send(last)
            except FolderLost:  # the run reports this itself
                return
            except Exception as error:  # each client has its own exception types
                if last or not failing:
                    cause = _CREDENTIALS.sub("", " ".join(str(error).split()) or type(error).__name__)[:300]
                    outlook = _HOW_TO_CATCH_UP if last else "training goes on"
                    log.warning(f"cannot log to {self.name} ({outlook}): {cause}")
                pause, failing = min(2 * pause, _MAX_RETRY_SECONDS), True
            else:
                if failing:
                    log.info(f"{self.name} has caught up")
                pause, failing = _SEND_SECONDS, False

    def _send(self, last: bool) -> None:
        tracker = self._tracker = self._tracker or self._open()
        with self._lock:
            rewinds, points, texts = list(self._rewinds), list(self._points), list(self._texts)
        if rewinds:
            tracker.rewind(min(rewinds))
            with self._lock:
                del self._rewinds[: len(rewinds)]
        missing = self._points_after(tracker.last_step, points)
        while batch := list(itertools.islice(missing, _BATCH_ROWS)):
            tracker.add(batch)
        with self._lock:  # the newest stays, to show that none is missing before the next
            while len(self._points) > 1 and self._points[1].step <= tracker.last_step and not self._rewinds:
                self._points.popleft()
        try:
            for text in texts:
                tracker.add_text(text)
                with self._lock:
                    if text in self._texts:
                        self._texts.remove(text)
        finally:
            if last:
                tracker.close(self._succeeded)

    def _points_after(self, step: int, newest: list[Point]) -> Iterator[Point]:
        """Reads `metrics.jsonl` for any gap between `step` and the queued points."""
        if newest and newest[0].step > step + 1:
            stored = itertools.takewhile(lambda row: row["step"] != newest[0].step, self._records.metrics(step))
            yield from (Point.of(row) for row in stored if row["step"] < newest[0].step)
        yield from (point for point in newest if point.step > step)


class Csv(Tracker):
    """`metrics.csv`, which follows `metrics.jsonl` exactly. A new column makes it rewrite the file."""

    def __init__(self, config: Config, folder: str, rank: int) -> None:
        self._path = f"{folder}/metrics.csv"

    def rewind(self, step: int) -> None:
        """Keeps the rows up to `step`, or up to the first that is damaged. If none is left, it starts again."""
        path, self.last_step = self._path, -1
        self._columns = self._read_columns()
        size, lines = lines_around(path, find_step(path, step, self._step_of))
        if not size:
            size = len(header := _csv_lines([self._columns]))
            lines = b"".join(lines)[size:].splitlines(keepends=True) if b"".join(lines).startswith(header) else []
        for line in lines:
            if (at := self._step_of(line)) is None or not self.last_step < at <= step:
                break
            size, self.last_step = size + len(line), at
        if self.last_step < 0:
            self._columns, self._file = ["step"], _AppendOnlyFile(self._path, b"step\n")
        else:
            self._file = _AppendOnlyFile(self._path, b"", size)

    def add(self, points: list[Point]) -> None:
        columns = list(dict.fromkeys([*self._columns, *(name for point in points for name in point.row)]))
        if columns != self._columns:
            self._add_columns(columns)
        rows = (point.numbers for point in points)
        self._file.append(_csv_lines([row.get(name, "") for name in columns] for row in rows))
        self.last_step = points[-1].step

    def _read_columns(self) -> list[str]:
        text = (line.decode(errors="replace") for line in read_lines(self._path))
        try:
            return next(csv.reader(text), [])
        except csv.Error:
            return []

    def _step_of(self, line: bytes) -> int | None:
        found = re.fullmatch(rb"(\d{1,30})(,[-+.,\w]*)?\n", line)
        return int(found[1]) if found and line.count(b",") == len(self._columns) - 1 else None

    def _add_columns(self, columns: list[str]) -> None:
        path, padding = self._path, b"," * (len(columns) - len(self._columns)) + b"\n"
        self._file.append(b"")  # removes what a failed append has left
        rows = itertools.islice(read_lines(path), _csv_lines([self._columns]).count(b"\n"), None)
        with writing(path) as file:
            file.write(_csv_lines([columns]))
            file.writelines(row[:-1] + padding for row in rows)
            size = file.tell()
        self._columns, self._file.size = columns, size


def _csv_lines(rows: Iterable[Iterable[object]]) -> bytes:
    """Each line ends with a newline alone. `csv` quotes a carriage return only if its own line ending has one."""

    def line(row: Iterable[object]) -> str:
        csv.writer(text := io.StringIO()).writerow(row)
        return text.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, rows)).encode()


class TensorBoard(Tracker):
    """Event files that follow `metrics.jsonl` exactly. tensorboardX encodes the events and their records.

    Its `SummaryWriter` is not enough: `purge_step` leaves old rows in the files, it cannot say which rows a killed run
    stored, it hides write errors in its own thread, and in a bucket it uploads the whole file at every flush.
    """

    def __init__(self, config: Config, folder: str, rank: int) -> None:
        self._folder = f"{folder}/tensorboard"
        self._config = json.dumps(config_to_json(config), indent=2)
        self._newest = 0  # the number in the newest file's name

    def rewind(self, step: int) -> None:
        self.last_step = -1
        for name in reversed(names_in(self._folder)):
            if ours := re.fullmatch(_EVENT_FILE.format(r"(\d+)"), name):
                self._newest = max(self._newest, int(ours[1]))
                self.last_step = _truncate_events(f"{self._folder}/{name}", step)
                if self.last_step >= 0:
                    break
        # This makes a running TensorBoard drop the removed rows that it has already read, as `purge_step` does.
        purge = _event(step=step + 1, session_log={"status": "START"})
        self._start_file([purge, _text_event(Text("config", max(step, 0), self._config))])

    def add(self, points: list[Point]) -> None:
        events = [_scalar_event(point) for point in points]
        if self._file.size > _EVENT_FILE_BYTES:
            self._start_file(events)
        else:
            self._file.append(_encode_events(events))
        self.last_step = points[-1].step

    def add_text(self, text: Text) -> None:
        self._file.append(_encode_events([_text_event(text)]))

    def _start_file(self, events: list[Any]) -> None:
        self._newest = max(self._newest + 1, time.time_ns())  # files are read in order of name, whatever clocks say
        content = _encode_events([_event(file_version="brain.Event:2"), *events])
        self._file = _AppendOnlyFile(f"{self._folder}/{_EVENT_FILE.format(self._newest)}", content)


def _event(wall_time: float | None = None, **fields: Any) -> Any:
    from tensorboardX.proto.event_pb2 import Event

    return Event(wall_time=wall_time or time.time(), **fields)


def _scalar_event(point: Point) -> Any:
    values = [{"tag": name, "simple_value": x} for name, x in point.numbers.items() if name != "step"]
    return _event(point.time, step=point.step, summary={"value": values})


def _text_event(text: Text) -> Any:
    from tensorboardX import summary

    # TensorBoard renders text as Markdown, which leaves only an indented block as it is.
    block = textwrap.indent(text.text, "    ", lambda line: True)
    return _event(step=text.step, summary=summary.text(text.name, block))


def _encode_events(events: Iterable[Any]) -> bytes:
    from tensorboardX import RecordWriter

    with tempfile.NamedTemporaryFile() as scratch:  # the writer takes only a path
        with contextlib.closing(RecordWriter(scratch.name)) as writer:
            for event in events:
                writer.write(event.SerializeToString())
        return scratch.read()


def _truncate_events(path: str, step: int) -> int:
    """Removes an event file's events after `step`. Returns the last step that has scalars left, or -1."""
    from tensorboardX.proto.event_pb2 import Event

    content, kept, has_values, last_step = read_bytes(path), bytearray(), False, -1
    for record, data in _intact_records(content):
        event = Event.FromString(data)
        if event.step <= step:
            kept += record
            has_values |= bool(values := event.summary.value)
            if values and values[0].HasField("simple_value"):
                last_step = max(last_step, event.step)
    if not has_values:
        remove(path)
    elif kept != content:
        write_at(path, 0, bytes(kept))
    return last_step


def _intact_records(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each TFRecord with its data, up to the first that is unfinished or damaged. tensorboardX has no reader."""
    import google_crc32c  # tensorboardX's own checksum is pure Python, and would take a second for a full file

    def masked_crc32c(data: bytes) -> int:
        crc = google_crc32c.value(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32

    start = 0
    while start + 12 <= len(content):
        length, length_crc = struct.unpack_from("<QI", content, start)
        record = content[start : start + 16 + length]
        data, data_crc = record[12:-4], int.from_bytes(record[-4:], "little")
        if len(data) != length or length_crc != masked_crc32c(record[:8]) or data_crc != masked_crc32c(data):
            return
        yield record, data
        start += len(record)


class _AppendOnlyFile:
    """Opens `path`, keeps its first `size` bytes and appends `content`. A failed append can be retried."""

    def __init__(self, path: str, content: bytes, size: int = 0) -> None:
        self._path, self.size = path, size
        if not is_remote(path):
            require_held(path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
        self.append(content)

    def append(self, content: bytes) -> None:
        write_at(self._path, self.size, content)
        self.size += len(content)
