"""The thread between the training loop and one tracker, which absorbs its imports, delays and failures."""

import logging
import queue
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from jaxlm.monitor.records import Row
from jaxlm.monitor.trackers.tracker import Point, Text, Tracker

log = logging.getLogger(__name__)

_PERIOD = 5.0  # seconds between deliveries, and before the first: a start has the interpreter to itself
_LONGEST_PAUSE = 300.0
_CREDENTIALS = re.compile(r"(?<=://)\S*@")


class _Rewind(NamedTuple):
    step: int
    kept: list[Row]


class Feed:
    def __init__(self, name: str, open_tracker: Callable[[], Tracker]) -> None:
        self._name, self._open = name, open_tracker
        self._inbox: queue.SimpleQueue[Point | Text | _Rewind] = queue.SimpleQueue()
        self._stopping, self._succeeded, self._abandoned = threading.Event(), False, False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        # Only that thread touches the rest.
        self._tracker: Tracker | None = None
        self._rewind_to: int | None = None
        self._points: list[Point] = []
        self._texts: list[Text] = []

    def put(self, item: Point | Text) -> None:
        self._inbox.put(item)

    def rewind(self, step: int, kept: list[Row]) -> None:
        self._inbox.put(_Rewind(step, kept))
        if self._thread.ident is None:  # not sooner, so that a run that is refused leaves no trace
            self._thread.start()

    def stop(self, succeeded: bool) -> None:
        if not self._stopping.is_set():
            self._succeeded = succeeded
            self._stopping.set()

    def join(self, seconds: float) -> None:
        if self._thread.is_alive() and not self._abandoned:
            self._thread.join(seconds)
            self._abandoned = self._thread.is_alive()
            if self._abandoned:
                log.warning(f"{self._name} did not answer in time; the same command, run again, sends what it lacks")

    def _run(self) -> None:
        pause, failing, last = _PERIOD, False, False
        while not last:
            last = self._stopping.wait(pause)
            try:
                self._deliver(last)
            except Exception as error:  # each client has kinds of its own
                if last or not failing:
                    cause = _CREDENTIALS.sub("", " ".join(str(error).split()) or type(error).__name__)[:300]
                    outlook = "the same command, run again, sends what it lacks" if last else "training goes on"
                    log.warning(f"cannot log to {self._name} ({outlook}): {cause}")
                pause, failing = min(2 * pause, _LONGEST_PAUSE), True
            else:
                if failing:
                    log.info(f"{self._name} has caught up")
                pause, failing = _PERIOD, False

    def _deliver(self, last: bool) -> None:
        tracker = self._tracker = self._tracker or self._open()
        self._empty_inbox()
        if self._rewind_to is not None:
            tracker.rewind(self._rewind_to)
            self._rewind_to = None
        if points := [point for point in self._points if point.step > tracker.last_step]:
            tracker.add(points)
        self._points = []
        try:
            while self._texts:
                tracker.add_text(self._texts[0])
                del self._texts[0]
        finally:
            if last:
                tracker.close(self._succeeded)

    def _empty_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            match self._inbox.get():
                case Point() as point:
                    self._points.append(point)
                case Text() as text:
                    self._texts.append(text)
                case _Rewind(step, kept):
                    self._rewind_to = step if self._rewind_to is None else min(step, self._rewind_to)
                    now = time.time()
                    self._points = [Point(now, row) for row in kept]
                    self._texts = [text for text in self._texts if text.step <= step]
