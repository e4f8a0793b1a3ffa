"""The training loop."""

import logging
import time

import jax
import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.errors import Diverged
from jaxlm.inference.scoring import total
from jaxlm.monitor.profiler import Profiler
from jaxlm.monitor.records import Row
from jaxlm.monitor.timers import Timers
from jaxlm.parallel.processes import barrier
from jaxlm.parallel.sharding import local_rows, shard_rows
from jaxlm.recovery.ballot import Wish, cast
from jaxlm.recovery.guard import Setback
from jaxlm.recovery.watchdog import Watchdog
from jaxlm.training.announcements import announce_end
from jaxlm.training.chat_tokens import warn_of_unlearned_chat_tokens
from jaxlm.training.logbook import Logbook
from jaxlm.training.optimizer import learning_rate
from jaxlm.training.run import Run
from jaxlm.training.state import step_seed
from jaxlm.training.timeline import Timeline

log = logging.getLogger(__name__)

_STOP = Wish.INTERRUPT | Wish.PAUSE
_STEPS_BETWEEN_COMPARISONS = 100


class Loop:
    def __init__(self, run: Run, timers: Timers, watchdog: Watchdog) -> None:
        self.run, self.timers, self.watchdog, self.config = run, timers, watchdog, run.program.config
        self.logbook = Logbook(run, timers)
        self.profiler = Profiler(self.config.log, run.folder.path)
        self.now = Timeline(run, timers, self.logbook)
        self.last_step = min(run.steps, self.config.train.stop_at or run.steps)
        self.agreed = Wish.NONE  # what the processes last decided together
        self.unjudged: list[tuple[int, dict[str, jax.Array]]] = []  # measures that the guard has yet to see
        self.step_seconds = 0.0

    def train(self) -> Row:
        """Returns the last row of metrics."""
        run, now, watchdog = self.run, self.now, self.watchdog
        with self.logbook, self.profiler:
            now.resume()
            watchdog.phase, watchdog.step, watchdog.rescue = "training", now.step, now.rescue
            if now.step == 0:
                warn_of_unlearned_chat_tokens(run.program, run.corpus, run.validation.scorer, now.weights)
            try:
                while setback := self.take_steps():
                    self.unjudged.clear()
                    now.roll_back(setback)
            except Diverged as error:
                now.give_up(error)
                self.end()
                raise
            with self.timers("checkpoint"):
                run.folder.states.finish_saving(now.is_suspect)
            interrupted = Wish.INTERRUPT in self.agreed
            outcome = "interrupted" if interrupted else "finished" if now.step >= run.steps else "paused"
            announce_end(run, outcome, now.step, now.tokens, self.logbook.throughput, self.timers)
        self.end()
        if interrupted:
            raise watchdog.interruption(f"interrupted, and saved at step {now.step:,}; the same command continues it")
        return (self.logbook.latest_rows() or [{"step": now.step, "tokens": now.tokens}])[-1]

    def take_steps(self) -> Setback | None:
        """From wherever the run is, until it ends, is told to stop, or has to go back."""
        run, now, timers, program = self.run, self.now, self.timers, self.run.program
        steps, rows = range(now.step + 1, self.last_step + 1), self.config.train.batch_size
        batches, self.agreed = run.corpus.batches(steps, local_rows(program.mesh, rows)), Wish.NONE
        try:
            self.save_and_validate()  # whatever a fault cut short
            for step in steps:
                if self.agreed & _STOP:
                    break
                self.profiler.before(step, now.state)
                with timers("data"):
                    batch = shard_rows(program.mesh, next(batches), rows)
                with timers("protection"):
                    skips = self.skips(step)
                    ballot = cast(program.mesh, self.wishes(step))

                lr = learning_rate(self.config.optim, step, run.steps)
                logs, measures, began = step == 1 or step % self.config.log.every == 0, None, time.perf_counter()
                with timers("step"):
                    if not skips:
                        inputs = (batch, np.float32(lr), step_seed(program, step), np.bool_(logs))
                        now.state, measures = run.train_step(now.state, now.frozen, *inputs)
                        self.unjudged.append((step, measures))
                        self.logbook.throughput.count(program.tokens_per_step)
                    now.step, now.tokens = step, now.tokens + program.tokens_per_step
                    # The host stays one step behind, so that the devices always have the next one queued.
                    self.agreed = ballot()
                    snapshots = Wish.NO_SNAPSHOT not in self.agreed
                    logs = logs or self.save_is_due() or run.validation.is_due(step, run.steps)
                    compares = step % _STEPS_BETWEEN_COMPARISONS == 0
                    self.judge(step if logs or snapshots or compares else step - 1)
                self.step_seconds += (time.perf_counter() - began - self.step_seconds) / 4

                if logs:
                    self.logbook.open(step, now.tokens, lr, jax.device_get(measures), now.skipped_steps)
                with timers("protection"):
                    if snapshots:
                        now.take_snapshot()
                    elif compares or self.save_is_due():
                        now.compare_replicas()
                self.save_and_validate()
        except Setback as setback:
            return setback.with_traceback(None)  # whose frames would keep the bad state's arrays alive
        return None

    def wishes(self, step: int) -> Wish:
        """This process's, for when `step` is done. Clocks and signals differ, so none acts on its own alone."""
        max_time, every_seconds = self.config.train.max_time, self.config.checkpoint.every_seconds
        return Wish(
            Wish.INTERRUPT * self.watchdog.is_told_to_stop
            + Wish.PAUSE * (max_time is not None and time.time() - self.now.launched_at > max_time)
            + Wish.SAVE * (every_seconds is not None and time.monotonic() - self.now.saved_at > every_seconds)
            + Wish.NO_SNAPSHOT * (not self.now.snapshots.is_due(step, self.step_seconds))
        )

    def judge(self, last: int) -> None:
        """Shows the guard every step up to `last`, waiting for the devices if need be. It may raise a `Setback`."""
        while self.unjudged and self.unjudged[0][0] <= last:
            step, measures = self.unjudged.pop(0)
            loss, norm, overflowed = jax.device_get(
                [measures.get(name) for name in ("loss", "grad_norm", "overflowed")]
            )
            self.watchdog.step, self.watchdog.has_stepped = step, True
            self.now.guard.observe(step, float(loss), bool(np.isfinite(norm)), bool(overflowed))

    def skips(self, step: int) -> bool:
        guard = self.now.guard
        if not guard.skipped or step > guard.skipped[-1][1] + 1:
            return False
        self.judge(step - 1)

        def score() -> float:
            rows = list(map(Batch._make, zip(*self.run.corpus.batch(step), strict=True)))
            return total(self.run.validation.scorer(self.now.weights, rows, range(len(rows)))).loss

        was_probing, skips = guard.is_probing, guard.skips(step, score)
        if was_probing and not guard.is_probing:
            first, last = guard.skipped[-1]
            self.run.folder.records.add_event("skipped", first=first, last=last)
            log.warning(f"skipped the batches of steps {first} to {last}; see each with `jaxlm inspect --step {first}`")
        return skips

    def save_is_due(self) -> bool:
        step, saved, every = self.now.step, self.now.saved_step, self.config.checkpoint.every
        is_wanted = step == self.last_step or bool(self.agreed & (_STOP | Wish.SAVE))
        return step > saved and (is_wanted or (every > 0 and step // every > saved // every))

    def save_and_validate(self) -> None:
        """In that order, so that no step is lost if a long validation is cut short."""
        run, now, scores = self.run, self.now, {}
        try:
            with self.timers("checkpoint"):
                run.folder.states.checkpoints.check()
                if self.save_is_due():
                    now.save()
            if self.logbook.is_open and run.validation.is_due(now.step, run.steps):
                with self.timers("eval"):
                    scores = run.validation(now.weights, self.is_interrupted)
        finally:
            if self.logbook.is_open:
                self.logbook.close(scores)
        if scores and now.step and run.sampler:
            with self.timers("eval"):
                self.logbook.add_sample(now.step, run.sampler(now.weights))
        if self.save_is_due():  # told to stop while it validated
            with self.timers("checkpoint"):
                now.compare_replicas()
                now.save()

    def is_interrupted(self) -> bool:
        """For long work between steps to ask now and then. The next start does that work again."""
        self.timers.moves += 1
        self.agreed |= cast(self.run.program.mesh, Wish(Wish.INTERRUPT * self.watchdog.is_told_to_stop))()
        return Wish.INTERRUPT in self.agreed

    def end(self) -> None:
        """After this, no process needs another, and none has anything left to write."""
        barrier("end")
        self.watchdog.phase = "end"
