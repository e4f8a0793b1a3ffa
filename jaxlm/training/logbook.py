"""Rows of metrics: making them, sending them everywhere that they go, and taking them back."""

import collections
import contextlib
import logging
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax

from jaxlm.errors import Diverged
from jaxlm.model.flops import flops_per_token
from jaxlm.monitor.console import Progress
from jaxlm.monitor.records import Row, strict
from jaxlm.monitor.throughput import Throughput
from jaxlm.monitor.timers import Timers
from jaxlm.monitor.trackers import Trackers
from jaxlm.parallel.devices import memory_in_use, peak_memory
from jaxlm.parallel.distributed import all_gather_object, is_leader, own_rank
from jaxlm.training.diagnostics import to_metrics
from jaxlm.training.run import Run
from jaxlm.training.saved_states import step_of

log = logging.getLogger(__name__)

_ROWS_SAVED = 32  # with each state, since the leader may die before the newest are stored
_STARVED_SHARE, _STARVED_SECONDS = 0.1, 30


class Logbook:
    """A row is opened when its step is done, so that it is saved with the state, and closed after validation."""

    def __init__(self, run: Run, timers: Timers) -> None:
        program, newest = run.program, run.folder.states.newest
        self._run, self._timers, self._records = run, timers, run.folder.records
        flops = flops_per_token(program.model, program.config.data.seq_len, program.trained)
        self.throughput = Throughput(flops, program.mesh, timers)
        self._progress = Progress(step_of(newest) if newest else 0, run.steps, program.tokens_per_step, is_leader())
        self._trackers = Trackers(program.config, run.folder.path, own_rank())
        self._rows: collections.deque[Row] = collections.deque(maxlen=_ROWS_SAVED)
        self.is_open = False
        self._warned: set[str] = set()
        self._baseline: tuple[dict[str, float], int] | None = None  # the timers and compiles, once all is warm

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._trackers)
            stack.enter_context(self._progress)
            self._outputs = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error and not isinstance(error, Diverged):  # a restart should not wait for a tracker, which catches up
            self._records.flush(seconds=1)
            self._trackers.close(seconds=1)
        self._outputs.__exit__(kind, error, trace)

    def latest_rows(self) -> list[Row]:
        return list(self._rows)

    def rewind(self, step: int, saved_rows: Sequence[Row]) -> None:
        """Forgets the rows after `step`, and restores any that are missing. Reopens one that lacks its validation."""
        stored = self._records.latest_metrics(step) if step and is_leader() else []
        by_step = {row["step"]: row for row in [*saved_rows, *stored]}
        latest = all_gather_object([by_step[at] for at in sorted(by_step)[-_ROWS_SAVED:]] if is_leader() else None)[0]
        self._rows = collections.deque(latest, _ROWS_SAVED)
        is_due = self._run.validation.is_due(step, self._run.steps)
        if is_due and not step:
            self._rows.append({"step": 0, "tokens": 0})
        last = self._rows[-1] if self._rows else {}
        self.is_open = is_due and last.get("step") == step and "val_loss" not in last
        kept = [row for row in latest if not (self.is_open and row["step"] == step)]
        self._records.rewind(step - self.is_open if step else -1, kept)
        self._trackers.rewind(step - self.is_open, kept)
        self.throughput.start_lap()
        self._baseline = None

    def open(self, step: int, tokens: int, lr: float, measures: Mapping[str, Any] | None, skipped_steps: int) -> None:
        """`measures` are None for a step that was skipped on purpose."""
        run, device = self._run, jax.local_devices()[0]
        previous = {name: value for row in self._rows for name, value in row.items() if value is not None}
        measured = to_metrics(measures, previous) if measures else {"loss": None, "grad_norm": None, "skipped": 1}
        row = {
            "step": step,
            "tokens": tokens,
            "epoch": step * run.program.config.train.batch_size / run.corpus.rows_per_epoch,
            "lr": lr,
            **measured,
            "skipped_steps": skipped_steps,
            **self.throughput.lap(),
            "memory_bytes": memory_in_use(device),
            "peak_memory_bytes": peak_memory(device),
            **self._times(),
        }
        self._rows.append(strict(row))
        self.is_open = True
        if measures:
            self._progress.show(row)
        self._warn_of_waste()

    def close(self, validation: Row) -> None:
        row = self._rows[-1] = strict(self._rows[-1] | validation | self._times())
        self.is_open = False
        self._records.add_metrics(row)
        if validation or not self._run.validation.is_due(row["step"], self._run.steps):
            self._trackers.add(row)  # otherwise the next start completes it, and a service takes a step only once
        self._progress.show({"step": row["step"], **validation})

    def add_sample(self, step: int, text: str) -> None:
        self._records.add_event("sample", step=step, text=text)
        self._trackers.add_text("sample", step, text)
        log.info(f"step {step}/{self._run.steps}  sample:\n{textwrap.indent(text, '  | ', lambda line: True)}")

    def _times(self) -> Row:
        return {f"time/{phase}": round(seconds, 4) for phase, seconds in self._timers.seconds().items()}

    def _warn_of_waste(self) -> None:
        seconds, compiles = self._timers.seconds(), self._timers.compiles["step"] + self._timers.compiles["data"]
        before, compiled_before = self._baseline = self._baseline or (seconds, compiles)
        waited, stepped = (seconds[phase] - before[phase] for phase in ("data", "step"))
        if compiles > compiled_before:
            self._warn_once("compile", "a step compiled again; set JAX_EXPLAIN_CACHE_MISSES=1 to see why")
        if waited + stepped > _STARVED_SECONDS and (share := waited / (waited + stepped)) > _STARVED_SHARE:
            advice = "put data.cache_dir on a local disk, or give each process more cores"
            self._warn_once("data", f"data is the bottleneck: the run waits for it {share:.0%} of the time; {advice}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)
