"""Where a run's time goes: every second in exactly one named phase, and a JAX profiler trace on request."""

import collections
import contextlib
import logging
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import jax

from jaxlm.config import LogConfig
from jaxlm.errors import StorageError
from jaxlm.parallel.distributed import own_rank
from jaxlm.storage import FolderLost, write_bytes

log = logging.getLogger(__name__)

# Checkpoints hold the totals by these names.
PHASES = ("step", "data", "eval", "checkpoint", "compile", "protection", "other", "lost")
_DURATIONS_KEPT = 20
_LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_COMPILED = "/jax/core/compile/backend_compile_duration"


class Timers:
    """`with timers("data"):` times a phase. While the timers are entered, compiling is a phase wherever it happens."""

    def __init__(self, launched_at: float | None = None) -> None:
        self.launched_at = launched_at or time.time()  # when the command began, or its supervisor
        self.phase = "other"
        self.progress = 0  # grows with every sign of progress
        self.durations: dict[str, list[float]] = {phase: [] for phase in PHASES}  # the latest few
        self.compiles: collections.Counter[str] = collections.Counter()  # by the phase that they interrupted
        self._seconds, self._since = dict.fromkeys(PHASES, 0.0), time.perf_counter()
        self._thread = threading.current_thread()

    def __enter__(self) -> Self:
        jax.monitoring.register_event_duration_secs_listener(self._on_jax_event)
        return self

    def __exit__(self, *exception: Any) -> None:
        jax.monitoring.unregister_event_duration_listener(self._on_jax_event)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        outer, began = self._switch(phase), self._since
        try:
            yield
        finally:
            self._switch(outer)
            self.durations[phase] = [*self.durations[phase], self._since - began][-_DURATIONS_KEPT:]

    def seconds(self) -> dict[str, float]:
        """The total of each phase, up to now."""
        self._switch(self.phase)
        return dict(self._seconds)

    def mean(self, phase: str) -> float:
        """Of the latest few durations, or 0."""
        return statistics.fmean(self.durations[phase] or [0.0])

    def mark_progress(self) -> None:
        self.progress += 1

    def restore(self, metadata: Mapping[str, Any], lost_work: bool) -> None:
        """Goes on from a checkpoint's totals. With `lost_work`, all the time since it was saved counts as `lost`."""
        if lost_work:
            lost = time.time() - max(metadata.get("time", 0), self.launched_at)
            self._seconds, self._since = dict.fromkeys(PHASES, 0.0) | {"lost": lost}, time.perf_counter()
        for phase, seconds in metadata.get("seconds", {}).items():
            self._seconds[phase] += seconds

    def _switch(self, phase: str) -> str:
        before, now = self.phase, time.perf_counter()
        self._seconds[before] += now - self._since
        self.phase, self._since, self.progress = phase, now, self.progress + 1
        return before

    def _on_jax_event(self, event: str, duration_secs: float, **_: Any) -> None:
        if event in (_LOWERED, _COMPILED) and threading.current_thread() is self._thread:
            self._seconds[self.phase] -= duration_secs
            self._seconds["compile"] += duration_secs
            self.compiles[self.phase] += event == _COMPILED


def goodput(seconds: Mapping[str, float]) -> float:
    """The share of all the time that went into steps that were kept."""
    return seconds["step"] / sum(seconds.values())


class Profiler:
    """Each process traces each step of the range once. A trace holds steps in a row, so a rollback ends one."""

    def __init__(self, config: LogConfig, folder: str) -> None:
        self._wanted = range(config.profile[0], config.profile[-1] + 1) if config.profile else range(0)
        self._folder = f"{folder}/tensorboard/plugins/profile"
        self._traced: list[int] = []  # the steps of the open trace
        self._step_mark = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._traced:
            self._save()

    def before(self, step: int, state: Any) -> None:
        """Call before `step` is dispatched. It waits for `state` only where a trace starts or ends."""
        if self._traced and not (step in self._wanted and step == self._traced[-1] + 1):
            jax.block_until_ready(state)
            self._save()
        if step not in self._wanted:
            return
        if not self._traced:
            jax.block_until_ready(state)
            self._scratch = tempfile.TemporaryDirectory()
            try:
                jax.profiler.start_trace(self._scratch.name)
            except RuntimeError as error:  # such as a trace that the user's own code has open
                log.warning(f"cannot profile: {error}")
                self._scratch.cleanup()
                self._wanted = range(0)
                return
        self._traced.append(step)
        self._wanted = range(step + 1, self._wanted.stop)
        self._step_mark.close()
        self._step_mark.enter_context(jax.profiler.StepTraceAnnotation("train", step_num=step))

    def _save(self) -> None:
        target, self._traced = f"{self._folder}/steps_{self._traced[0]}-{self._traced[-1]}", []
        self._step_mark.close()
        try:
            with self._scratch as scratch:
                jax.profiler.stop_trace()
                # JAX names a file after its host alone, and a host may run several processes.
                for file in Path(scratch).glob("plugins/profile/*/*"):
                    write_bytes(f"{target}/rank{own_rank()}-{file.name}", file.read_bytes())
        except (OSError, RuntimeError, StorageError, FolderLost) as error:
            log.warning(f"cannot save the profile: {error}")
        else:
            log.info(f"The profile is in {target}")
