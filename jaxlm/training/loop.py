"""The training loop. `take_steps` is its heart."""

import contextlib
import logging
import statistics
import time

import jax
import numpy as np

from jaxlm.errors import Diverged
from jaxlm.monitor.profiler import Profiler
from jaxlm.monitor.records import Row
from jaxlm.monitor.timers import Timers
from jaxlm.parallel.cpu import keep_freed_memory
from jaxlm.parallel.distributed import barrier
from jaxlm.parallel.sharding import local_rows, shard_rows
from jaxlm.recovery.ballot import Wish, cast
from jaxlm.recovery.channel import supervisor_info
from jaxlm.recovery.guard import Setback
from jaxlm.recovery.watchdog import Watchdog
from jaxlm.training.announcements import announce_end
from jaxlm.training.autofit import peak_bytes
from jaxlm.training.chat_tokens import warn_of_unlearned_chat_tokens
from jaxlm.training.logbook import Logbook
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.referee import Referee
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

    def train(self) -> Row:
        """Returns the last row of metrics."""
        with self.logbook, self.profiler, contextlib.ExitStack() as stack:
            self.now.resume()
            # Only now, or it would keep the load's buffers.
            stack.enter_context(keep_freed_memory(peak_bytes(self.run.train_step)))
            self.watchdog.phase, self.watchdog.step, self.watchdog.rescue = "training", self.now.step, self.now.rescue
            if self.now.step == 0:
                run = self.run
                warn_of_unlearned_chat_tokens(run.program, run.corpus, run.validation.scorer, self.now.weights)
            try:
                while setback := self.take_steps():
                    self.now.roll_back(setback)
            except Diverged as error:
                self.now.give_up(error)
                self.part()
                raise
            self.conclude()
        self.part()
        # A program that called us must also hear of a signal that came too late for a vote.
        if Wish.INTERRUPT in self.agreed or (self.watchdog.is_told_to_stop and not supervisor_info()):
            raise self.watchdog.interruption(f"stopped, and saved at step {self.now.step:,}; run it again to resume")
        return (self.logbook.latest_rows() or [{"step": self.now.step, "tokens": self.now.tokens}])[-1]

    def take_steps(self) -> Setback | None:
        """From wherever the run is, until it ends, is told to stop, or has to go back."""
        run, now, timers, program, config = self.run, self.now, self.timers, self.run.program, self.config
        steps, referee = range(now.step + 1, self.last_step + 1), Referee(run, now, self.watchdog)
        batches = run.corpus.batches(steps, local_rows(program.mesh, config.train.batch_size))
        self.agreed = Wish.NONE
        try:
            self.save_and_validate()  # at step 0, or where a fault cut that short
            for step in steps:
                if self.agreed & _STOP:
                    break
                self.profiler.before(step, now.state)
                with timers("data"):
                    batch = shard_rows(program.mesh, next(batches), config.train.batch_size)
                with timers("protection"):
                    skips = referee.skips(step)
                    ballot = cast(program.mesh, self.wishes(step))

                lr = learning_rate(config.optim, step, run.steps)
                diagnoses, measures = step == 1 or step % config.log.every == 0, None
                with timers("step"):
                    if not skips:
                        inputs = (batch, np.float32(lr), step_seed(program, step), np.bool_(diagnoses))
                        now.state, measures = run.train_step(now.state, now.frozen, *inputs)
                        referee.add(step, measures)
                        self.logbook.throughput.count(program.tokens_per_step)
                    now.step, now.tokens = step, now.tokens + program.tokens_per_step

                    self.agreed = ballot()
                    logs = diagnoses or self.save_is_due() or run.validation.is_due(step, run.steps)
                    compares = self.save_is_due() or step % _STEPS_BETWEEN_COMPARISONS == 0
                    snapshots = Wish.NO_SNAPSHOT not in self.agreed
                    # Otherwise the host stays a step behind, so that the devices always have the next one queued.
                    referee.judge_up_to(step if logs or compares or snapshots else step - 1)

                if logs:
                    self.logbook.open(step, now.tokens, lr, jax.device_get(measures), now.skipped_steps)
                with timers("protection"):
                    if compares:
                        now.compare_replicas()
                    if snapshots:
                        now.take_snapshot()
                self.save_and_validate()
        except Setback as setback:
            return setback.with_traceback(None)  # whose frames would keep the bad state's arrays alive
        return None

    def wishes(self, step: int) -> Wish:
        """This process's, for when `step` is done. Clocks and signals differ, so none acts on its own alone."""
        max_time, every_seconds = self.config.train.max_time, self.config.checkpoint.every_seconds
        step_seconds = statistics.fmean(self.timers.stays["step"] or [0.0])
        return Wish(
            Wish.INTERRUPT * self.watchdog.is_told_to_stop
            + Wish.PAUSE * (max_time is not None and time.time() - self.now.launched_at > max_time)
            + Wish.SAVE * (every_seconds is not None and time.monotonic() - self.now.saved_at > every_seconds)
            + Wish.NO_SNAPSHOT * (not self.now.snapshots.is_due(step, step_seconds))
        )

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

    def conclude(self) -> None:
        run, now = self.run, self.now
        with self.timers("checkpoint"):
            run.folder.states.finish_saving(now.is_suspect)
        if now.is_suspect:
            since = now.guard.abnormal_since
            log.warning(f"the steps from {since:,} on have looked abnormal; older checkpoints are kept")
        outcome = "interrupted" if Wish.INTERRUPT in self.agreed else "finished" if now.step >= run.steps else "paused"
        announce_end(run, outcome, now.step, now.tokens, self.logbook.throughput, self.timers)

    def part(self) -> None:
        """After this, no process needs another, and none has anything left to write."""
        barrier("end")
        self.watchdog.phase = "end"
