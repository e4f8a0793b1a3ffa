"""Where a run's time goes. Every second belongs to exactly one named phase."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax

PHASES = ("step", "data", "eval", "checkpoint", "compile", "protection", "other", "lost")
_STAYS_KEPT = 20
_LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_COMPILED = "/jax/core/compile/backend_compile_duration"


class Timers:
    """`with timers("data"):` times a phase. While the timers are entered, compiling is a phase wherever it happens."""

    def __init__(self) -> None:
        self.phase = "other"
        self.moves = 0  # grows with every sign of progress
        self.stays: dict[str, list[float]] = {phase: [] for phase in PHASES}  # the lengths of the latest few
        self.compiles: collections.Counter[str] = collections.Counter()  # by the phase that they interrupted
        self._seconds, self._since = dict.fromkeys(PHASES, 0.0), time.perf_counter()
        self._thread = threading.current_thread()

    def __enter__(self) -> Self:
        jax.monitoring.register_event_duration_secs_listener(self._hear)
        return self

    def __exit__(self, *exception: Any) -> None:
        jax.monitoring.unregister_event_duration_listener(self._hear)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        outer, began = self._switch(phase), self._since
        try:
            yield
        finally:
            self._switch(outer)
            self.stays[phase] = [*self.stays[phase], self._since - began][-_STAYS_KEPT:]

    def seconds(self) -> dict[str, float]:
        """The total of each phase, up to now."""
        self._switch(self.phase)
        return dict(self._seconds)

    def add(self, seconds: Mapping[str, float]) -> None:
        """Carries on from the totals of an earlier command."""
        for phase, more in seconds.items():
            self._seconds[phase] += more

    def go_back(self, seconds: Mapping[str, float], lost: float) -> None:
        """Returns to earlier totals. All that has happened since then is `lost`."""
        self._seconds, self._since = dict.fromkeys(PHASES, 0.0) | {"lost": lost}, time.perf_counter()
        self.add(seconds)

    def _switch(self, phase: str) -> str:
        before, now = self.phase, time.perf_counter()
        self._seconds[before] += now - self._since
        self.phase, self._since, self.moves = phase, now, self.moves + 1
        return before

    def _hear(self, event: str, duration_secs: float, **_: Any) -> None:
        if event in (_LOWERED, _COMPILED) and threading.current_thread() is self._thread:
            self._seconds[self.phase] -= duration_secs
            self._seconds["compile"] += duration_secs
            self.compiles[self.phase] += event == _COMPILED


def goodput(seconds: Mapping[str, float]) -> float:
    """The share of all the time that went into steps that were kept."""
    return seconds["step"] / sum(seconds.values())
