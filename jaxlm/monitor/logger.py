"""All that a run reports: rows of metrics and events, to its files, its trackers and the console."""

import collections
import contextlib
import logging
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
from jax.sharding import Mesh

from jaxlm.checkpoint.manager import Restored
from jaxlm.config import Config
from jaxlm.errors import Diverged, gibibytes
from jaxlm.model.flops import FlopsPerToken
from jaxlm.monitor.console import Progress, duration
from jaxlm.monitor.records import Records, Row, strict
from jaxlm.monitor.timers import PHASES, Timers, goodput
from jaxlm.monitor.trackers import Trackers
from jaxlm.parallel.devices import memory_in_use, peak_flops, peak_memory
from jaxlm.parallel.distributed import all_gather_object, is_leader, own_rank
from jaxlm.storage import full_path

log = logging.getLogger(__name__)

Callback = Callable[[Row], object]

DEAD_EXPERT_STEPS = 50  # in a row, without a token
_VALIDATED = ("val_loss", "val_reward")  # a row that has been validated has one of these
_ROWS_SAVED = 32  # with each state, since the leader may die before the newest are stored
_STARVED_SHARE, _STARVED_SECONDS = 0.1, 30
_TRAINING_PHASES = ("step", "data", "protection", "other")  # all but validating, saving and compiling


class MetricsLogger:
    """A row is begun when its step is done, so that it is saved with the state, and ended after validation.

    `steps` is the budget, `epoch` gives that of a step, and `first_step` where the progress bar starts.
    """

    def __init__(
        self,
        config: Config,
        timers: Timers,
        throughput: "Throughput",
        steps: int,
        epoch: Callable[[int], float],
        first_step: int = 0,
    ) -> None:
        folder, tokens_per_step = full_path(config.out_dir), config.train.batch_size * config.data.seq_len
        self._config, self._timers, self._throughput = config, timers, throughput
        self._steps, self._epoch, self._tokens_per_step = steps, epoch, tokens_per_step
        self._first_step = first_step
        self._records = Records(folder, writes=is_leader())
        self._trackers = Trackers(config, folder, own_rank())
        self._progress = Progress(first_step, steps, tokens_per_step, is_leader())
        self._rows: collections.deque[Row] = collections.deque(maxlen=_ROWS_SAVED)
        self.has_open_row = False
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

    @property
    def rows(self) -> list[Row]:
        """The latest few."""
        return list(self._rows)

    @property
    def latest_values(self) -> Row:
        """Of every column that those rows have."""
        return {name: value for row in self._rows for name, value in row.items() if value is not None}

    def count_step(self) -> None:
        self._throughput.count(self._tokens_per_step)

    def begin_row(self, step: int, tokens: int, lr: float, columns: Row | None, skipped_steps: int) -> None:
        """`columns` are the step's own, or None if it was skipped on purpose."""
        device = jax.local_devices()[0]
        row = {
            "step": step,
            "tokens": tokens,
            "epoch": self._epoch(step),
            "lr": lr,
            **(columns or {"loss": None, "grad_norm": None, "skipped": 1}),
            "skipped_steps": skipped_steps,
            **self._throughput.lap(),
            "memory_bytes": memory_in_use(device),
            "peak_memory_bytes": peak_memory(device),
            **self._times(),
        }
        self._rows.append(strict(row))
        self.has_open_row = True
        if columns:
            self._progress.show(row)
        if (dead := row.get("dead_experts")) and self._config.model.experts and not self._config.lora.rank:
            cause = f"no token in {DEAD_EXPERT_STEPS} steps; raise optim.balance_loss or lower optim.lr"
            self._warn_once("experts", f"{dead} dead {'expert has' if dead == 1 else 'experts have'} had {cause}")
        self._warn_of_waste()

    def end_row(self, validation: Row, is_complete: bool) -> Row | None:
        """Writes the open row, if there is one, and returns it if it `is_complete`."""
        if not self.has_open_row:
            return None
        row = self._rows[-1] = strict(self._rows[-1] | validation | self._times())
        self.has_open_row = False
        self._records.add_metrics(row)
        if is_complete:  # otherwise the next start completes it, and a service takes a step only once
            self._trackers.add(row)
        self._progress.show({"step": row["step"], **validation})
        return row if is_complete else None

    def rewind(self, restored: Restored, validates: bool) -> None:
        """Forgets the rows after a state, and puts back any that are missing. Reopens one that lacks its validation."""
        step, saved = restored.step, restored.metadata.get("rows", []) if restored.is_own else []
        stored = self._records.latest_metrics(step) if step and is_leader() else []
        by_step = {row["step"]: row for row in [*saved, *stored]}
        latest = all_gather_object([by_step[at] for at in sorted(by_step)[-_ROWS_SAVED:]] if is_leader() else None)[0]
        self._rows = collections.deque(latest, _ROWS_SAVED)
        if validates and not step:
            self._rows.append({"step": 0, "tokens": 0})
        last = self._rows[-1] if self._rows else {}
        self.has_open_row = validates and last.get("step") == step and not any(name in last for name in _VALIDATED)
        kept = [row for row in latest if not (self.has_open_row and row["step"] == step)]
        self._records.rewind(step - self.has_open_row if step else -1, kept)
        self._trackers.rewind(step - self.has_open_row, kept)
        self._throughput.start_lap()
        self._baseline = None

    def log_event(self, event: str, **details: Any) -> None:
        self._records.add_event(event, **details)

    def log_start(self, restored: Restored, attention: str | None) -> None:
        self.log_event("resumed" if restored.step else "started", step=restored.step, attention=attention)
        if restored.path:
            log.info(f"Resuming from {restored.path}")

    def log_stage(self, step: int, stages: Mapping[int, Sequence[float]]) -> None:
        """As with a change on resuming, the event has the last step before it."""
        before = [self._config.data.weights, *(weights for first, weights in stages.items() if first < step)][-1]
        self.log_event("stage", step=step - 1, changes={"data.weights": [before, stages[step]]})
        log.info(f"From step {step:,}, the data's weights are {' '.join(f'{weight:g}' for weight in stages[step])}")

    def log_sample(self, step: int, text: str, is_shown: bool = True) -> None:
        self.log_event("sample", step=step, text=text)
        self._trackers.add_text("sample", step, text)
        if is_shown:
            log.info(f"step {step}/{self._steps}  sample:\n{textwrap.indent(text, '  | ', lambda line: True)}")

    def log_damage(self, causes: Mapping[str, str]) -> None:
        for path, cause in causes.items():
            log.warning(f"{cause}; it is set aside")
            self.log_event("damaged", path=path, cause=cause)

    def log_skipped(self, first: int, last: int) -> None:
        self.log_event("skipped", first=first, last=last)
        log.warning(f"skipped the batches of steps {first} to {last}; see each with `jaxlm inspect --step {first}`")

    def log_rollback(self, cause: str, reached: int, restored: Restored, skipped: list[int] | None) -> None:
        log.warning(f"{cause}; going back to step {restored.step:,}")
        self.log_recovery("rolled_back", cause, reached, restored, {}, from_step=reached, skipped=skipped)

    def log_recovery(
        self, event: str, cause: str, reached: int, restored: Restored, seconds: dict[str, float], **more: Any
    ) -> None:
        """`seconds` are those of the phases before the state was loaded."""
        seconds, lost = seconds | {"restore": time.time() - restored.began_at}, max(reached - restored.step, 0)
        where = {"source": restored.source, "step": restored.step}
        self.log_event(event, cause=cause, **where, steps_lost=lost, seconds=seconds, **more)

    def log_end(self, step: int, tokens: int, is_interrupted: bool, abnormal_since: int, stops_early: bool) -> None:
        """The times are the whole run's, over all its starts."""
        cause = {}
        if stops_early := stops_early and step < self._steps:
            cause = {"cause": f"stopped early: no improvement in {self._config.eval.patience:,} validations"}
            log.info(f"{cause['cause'].capitalize()}. To continue, raise eval.patience")
        if abnormal_since:
            log.warning(f"the steps from {abnormal_since:,} on have looked abnormal; older checkpoints are kept")
        outcome = "interrupted" if is_interrupted else "finished" if step >= self._steps or stops_early else "paused"
        memory, times, speed = peak_memory(jax.local_devices()[0]), self._timers.seconds(), self._throughput
        seconds = sum(times.values())
        self.log_event(outcome, step=step, **cause, seconds=seconds, peak_bytes=memory, goodput=goodput(times))
        rate = f", {speed.tokens / speed.seconds:,.0f} tokens/s" if speed.tokens else ""
        log.info(
            f"{outcome.capitalize()} at step {step:,} of {self._steps:,}: {tokens:,} tokens. "
            f"This took {duration(seconds)}{rate}, peak memory {gibibytes(memory)}"
        )
        shares = (f"{phase} {times[phase] / seconds:.0%}" for phase in PHASES[1:] if times[phase] >= seconds / 100)
        log.info(f"Goodput {goodput(times):.0%}; the rest went to {', '.join(shares) or 'nothing that took 1%'}")
        if outcome == "paused":
            is_at_stop = step >= (self._config.train.stop_at or self._steps)
            log.info(f"To continue, run it again{' without train.stop_at, or with a later one' if is_at_stop else ''}")
        elif self._first_step == step == self._steps:
            log.info("No step was left to train. To train on, give a longer budget and --allow_changes")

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


class Callbacks:
    """The user's functions of a row. One that raises stops the run too, and its error waits until the run has saved."""

    def __init__(self, functions: Sequence[Callback]) -> None:
        self._functions, self._errors = functions, list[BaseException]()
        self.any_process_has_one = any(all_gather_object(bool(functions)))
        self.want_to_stop = False  # it stays true, since a rollback may come before the save

    def __call__(self, row: Row) -> None:
        try:
            for function in self._functions:
                self.want_to_stop |= bool(function(dict(row)))
        except (Exception, SystemExit) as error:
            self._errors.append(error)
            self.want_to_stop = True

    def raise_if_failed(self) -> None:
        if self._errors:
            raise self._errors[0]


class Throughput:
    """Tokens per second and MFU, over the steps between two rows."""

    def __init__(self, flops: FlopsPerToken, mesh: Mesh, timers: Timers) -> None:
        peak = peak_flops(mesh.devices.flat[0])
        self._flops, self._peak, self._timers = flops, peak and peak * mesh.size, timers
        self.tokens, self.seconds = 0, 0.0  # over all laps
        self.start_lap()

    def start_lap(self) -> None:
        self._lap_tokens, self._lap_start = 0, self._clock()

    def count(self, tokens: int) -> None:
        self._lap_tokens += tokens

    def lap(self) -> Row:
        """Call once the device has finished every counted step. Starts the next lap."""
        tokens, seconds = self._lap_tokens, self._clock() - self._lap_start
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds
        self.start_lap()
        rate = tokens / seconds
        return {
            "tokens_per_s": rate,
            "mfu": self._peak and rate * self._flops.masked / self._peak,
            "mfu_palm": self._peak and rate * self._flops.palm / self._peak,
        }

    def _clock(self) -> float:
        seconds = self._timers.seconds()
        return sum(seconds[phase] for phase in _TRAINING_PHASES)
