"""`metrics.jsonl` and `events.jsonl`: one JSON object to a line, appended as the run goes."""

import json
import math
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath

from jaxlm.storage import full_path, is_remote, read_bytes, write_bytes

Row = dict[str, Any]

_UPLOAD_SECONDS = 1  # a bucket takes about one write a second to the same name


class Records:
    """Every process may call it; only one that `writes` does. It needs no JAX, so a supervisor can use it too."""

    def __init__(self, run_folder: epath.Path, writes: bool = True) -> None:
        self._writes = writes
        kind = _BucketLines if is_remote(run_folder) else _Lines
        self._metrics, self._events = (kind(f"{full_path(run_folder)}/{name}.jsonl") for name in ("metrics", "events"))

    def metrics(self) -> list[Row]:
        self._metrics.flush()
        # A kill can leave the last line unfinished.
        return [json.loads(line) for line in self._metrics.read().split(b"\n")[:-1]]

    def add_metrics(self, row: Row) -> None:
        if self._writes:
            self._metrics.append(_line(row))

    def add_event(self, event: str, **details: Any) -> None:
        self.add_events(event, [details])

    def add_events(self, event: str, occurrences: Iterable[Row]) -> None:
        """Events are rare, and may be a process's last words: it returns once all that came before is stored."""
        if self._writes:
            self._events.append(b"".join(_line({"time": time.time(), "event": event, **each}) for each in occurrences))
            self._metrics.flush()
            self._events.flush()

    def replace_metrics(self, rows: Iterable[Row]) -> None:
        if self._writes:
            self._metrics.flush()
            write_bytes(self._metrics.path, b"".join(map(_line, rows)))


class _Lines:
    def __init__(self, path: str) -> None:
        self.path = path

    def read(self) -> bytes:
        try:
            return read_bytes(self.path)
        except FileNotFoundError:
            return b""

    def append(self, line: bytes) -> None:
        with open(self.path, "ab") as file:
            file.write(line)

    def flush(self) -> None:
        """Waits until every line is stored."""


class _BucketLines(_Lines):
    """An object cannot grow, so it is written anew, in the background, with all the lines that have come since."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._waiting: list[bytes] = []
        self._uploader, self._uploaded_at = ThreadPoolExecutor(1), -math.inf
        self._uploads: list[Future[None]] = []

    def append(self, line: bytes) -> None:
        while self._uploads and self._uploads[0].done():
            self._uploads.pop(0).result()
        self._waiting.append(line)
        self._uploads.append(self._uploader.submit(self._upload))

    def flush(self) -> None:
        while self._uploads:
            self._uploads.pop(0).result()

    def _upload(self) -> None:
        if self._waiting:
            time.sleep(max(self._uploaded_at + _UPLOAD_SECONDS - time.monotonic(), 0))
            lines = self._waiting[:]
            write_bytes(self.path, self.read() + b"".join(lines))
            del self._waiting[: len(lines)]
            self._uploaded_at = time.monotonic()


def strict(row: Row) -> Row:
    """As it is stored: JSON has no NaN or infinity."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}


def _line(row: Row) -> bytes:
    return json.dumps(strict(row)).encode() + b"\n"
