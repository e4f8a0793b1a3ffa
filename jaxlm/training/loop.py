"""The training loop: step, check the loss, log, save and validate; and roll back when a check fails."""

import collections
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlm.checkpoint.manager import Restored
from jaxlm.checkpoint.snapshot import device_checksums
from jaxlm.config import Config
from jaxlm.config.sections import checked
from jaxlm.errors import Diverged
from jaxlm.model.weights import Params
from jaxlm.monitor.logger import Callback, Callbacks
from jaxlm.monitor.records import Row
from jaxlm.monitor.timers import Profiler, Timers
from jaxlm.parallel.cpu import keep_freed_memory
from jaxlm.parallel.distributed import barrier, is_leader
from jaxlm.parallel.sharding import local_rows
from jaxlm.recovery.consensus import Consensus, ReplicaChecker, Vote
from jaxlm.recovery.spikes import Rollback, SpikeDetector
from jaxlm.recovery.watchdog import Watchdog
from jaxlm.training.autofit import peak_bytes
from jaxlm.training.batches import device_batch
from jaxlm.training.diagnostics import to_metrics
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.rewards import RewardError
from jaxlm.training.run_changes import record_start
from jaxlm.training.run_folder import changes_since, write_config
from jaxlm.training.setup import Run, prepare_run, training_process
from jaxlm.training.state import State, abstract_state, initial_state, step_seed

_STEPS_BETWEEN_REPLICA_CHECKS = 100


@dataclass
class TrainState:
    arrays: State
    step: int
    tokens: int  # a Python integer, which does not wrap


def fit(config: Config, callbacks: Sequence[Callback] = ()) -> Row:
    """Trains or resumes a run, and returns its last row of metrics. Every process of a cluster calls it."""
    config = checked(config)
    with training_process(config) as (timers, watchdog):
        run = prepare_run(config, on_data_ready=watchdog.start)
        return Trainer(run, timers, watchdog, callbacks).train()


class Trainer:
    """Owns the state. The objects that it calls return values, and change neither the state nor each other."""

    state: TrainState  # set by `restore`
    history: list[Row]  # its changes and branches, set after that

    def __init__(self, run: Run, timers: Timers, watchdog: Watchdog, callbacks: Sequence[Callback] = ()) -> None:
        self.run, self.timers, self.watchdog = run, timers, watchdog
        self.config, self.checkpoints = run.program.config, run.checkpoints
        self.callbacks = Callbacks(callbacks)
        self.logger = run.metrics_logger(timers)
        recovery = replace(self.config.recovery, spike=self.config.recovery.spike * run.program.objective._loss_unit)
        self.stages = dict(self.config.data.stages)  # the weights, by their first step
        self.spikes = SpikeDetector(recovery, self.config.model.vocab_size, run.steps, self.stages)
        self.consensus = Consensus(run.program.mesh)
        self.replicas = ReplicaChecker(run.program.mesh, self.config.recovery.compare_replicas)
        self.profiler = Profiler(self.config.log, run.folder)
        self.last_step = min(run.steps, self.config.train.stop_at or run.steps)
        self.frozen: Params = {}  # LoRA's base weights, and a reference model or a teacher
        self.vote = Vote()  # what the processes last agreed on
        self.unchecked = collections.deque[tuple[int, Any]]()  # steps that the devices may still be on, with measures

    def train(self) -> Row:
        with self.logger, self.profiler, self.checkpoints:
            self.resume()
            self.watchdog.start_training(self.state.step, self.checkpoints.write_snapshots)
            if self.state.step == 0:
                self.run.validation.warn_of_unlearned_chat_tokens(self.weights)
            try:
                with keep_freed_memory(peak_bytes(self.run.train_step)):
                    while rollback := self.take_steps():
                        self.roll_back(rollback)
            except Diverged as error:  # the next start must begin from the last good state
                self.checkpoints.discard_after(int(min(self.spikes.last_good_step + 1, self.state.step)))
                self.logger.log_event("diverged", step=self.state.step, cause=str(error))
                self.leave_cluster()
                raise
            except RewardError:  # every process has it, between two steps
                self.vote |= Vote(save=not (self.check_losses(up_to=self.state.step) or self.compare_replicas()))
                self.save_if_due()
                self.checkpoints.finish_saving(keeps_snapshots=bool(self.spikes.abnormal_since))
                self.leave_cluster()
                raise
            with self.timers("checkpoint"):
                self.checkpoints.finish_saving(keeps_snapshots=bool(self.spikes.abnormal_since))
            ending = self.vote.interrupt, self.spikes.abnormal_since, self.stops_early()
            self.logger.log_end(self.state.step, self.state.tokens, *ending)
            self.checkpoints.retention.log_best()
        self.leave_cluster()
        self.callbacks.raise_if_failed()
        self.watchdog.raise_if_interrupted(self.vote.interrupt, self.state.step)
        return (self.logger.rows or [{"step": self.state.step, "tokens": self.state.tokens}])[-1]

    def take_steps(self) -> Rollback | None:
        """Trains until the run ends, is told to stop, or has to roll back."""
        run, state, timers, config, mesh = self.run, self.state, self.timers, self.config, self.run.program.mesh
        steps = range(state.step + 1, self.last_step + 1)
        batches = run.dataset.batches(steps, local_rows(mesh, config.train.batch_size))
        self.vote = Vote()
        self.unchecked.clear()
        if rollback := self.save_and_validate():  # at step 0, or where a fault cut that short
            return rollback

        for step in steps:
            if self.vote.stop or self.stops_early():
                break
            self.profiler.before(step, state.arrays)
            if step in self.stages:
                self.logger.log_stage(step, self.stages)
            with timers("data"):
                batch = None if run.rollouts else device_batch(run.program, next(batches))
            with timers("protection"):  # the time that fault tolerance costs
                if self.spikes.may_skip(step) and (rollback := self.check_losses(up_to=step - 1)):
                    return rollback
                skips = self.skips(step)
                get_vote = self.consensus.poll(self.own_vote(), skips)  # before the step, so the devices do not wait

            lr, measures, sampled = learning_rate(config.optim, step, run.steps), None, None
            diagnose = step == 1 or step % config.log.every == 0
            with timers("step"):
                if not skips:
                    if run.rollouts:  # GRPO samples its batch from the model
                        batch, sampled = run.rollouts.batch(self.weights, step)
                    inputs = (batch, np.float32(lr), step_seed(run.program, step), np.bool_(diagnose))
                    state.arrays, measures = run.train_step(state.arrays, self.frozen, *inputs)
                    self.unchecked.append((step, measures))
                    self.logger.count_step()
                state.step, state.tokens = step, state.tokens + run.program.tokens_per_step

                self.vote = get_vote()
                will_log = diagnose or self.save_is_due() or run.validation.is_due(step)
                will_compare = self.save_is_due() or step % _STEPS_BETWEEN_REPLICA_CHECKS == 0
                will_snapshot = self.checkpoints.snapshots.is_due(step, self.vote.snapshot_interval)
                # Those need this step's result. Otherwise the host stays a step behind, and the devices stay busy.
                waits = will_log or will_compare or will_snapshot
                if rollback := self.check_losses(up_to=step if waits else step - 1):
                    return rollback

            if will_log:
                self.log_step(lr, measures, sampled)
            with timers("protection"):
                if will_compare and (rollback := self.compare_replicas()):
                    return rollback
                if will_snapshot and (rollback := self.snapshot()):
                    return rollback
            if rollback := self.save_and_validate():
                return rollback
        return None

    def log_step(self, lr: float, measures: dict[str, Any] | None, sampled: tuple[Row, str] | None) -> None:
        state = self.state
        skipped = int(state.arrays.counters["skipped_steps"]) + self.spikes.skipped_up_to(state.step)
        columns = to_metrics(jax.device_get(measures), self.logger.latest_values) if measures else None
        if columns and sampled:
            columns |= sampled[0]
            self.logger.log_sample(
                state.step, sampled[1], is_shown=state.step == 1 or self.run.validation.is_due(state.step)
            )
        self.logger.begin_row(state.step, state.tokens, lr, columns, skipped)

    def check_losses(self, up_to: int) -> Rollback | None:
        """Shows the spike detector each step's loss, and so waits for the devices to finish those steps."""
        while self.unchecked and self.unchecked[0][0] <= up_to:
            step, measures = self.unchecked.popleft()
            loss, norm, overflowed = jax.device_get([measures.get(key) for key in ("loss", "grad_norm", "overflowed")])
            self.watchdog.step_done(step)
            if rollback := self.spikes.observe(step, float(loss), bool(np.isfinite(norm)), bool(overflowed)):
                return rollback
        return None

    def skips(self, step: int) -> bool:
        """Whether to skip this step's batch: a rollback ruled it out, or it follows those and is just as bad."""
        was_probing, validation = self.spikes.is_probing, self.run.validation
        skips = self.spikes.skips(step, lambda: validation.batch_loss(self.state.arrays.params, self.frozen, step))
        if was_probing and (not self.spikes.is_probing or step == self.run.steps):
            self.logger.log_skipped(*self.spikes.skipped[-1])
        return skips

    def own_vote(self) -> Vote:
        """Clocks and signals differ between processes, so none acts on its own until all have agreed."""
        max_time = self.config.train.max_time
        is_out_of_time = max_time is not None and time.time() - self.timers.launched_at > max_time
        return Vote(
            interrupt=self.watchdog.is_told_to_stop,
            pause=is_out_of_time or self.callbacks.want_to_stop,
            save=self.checkpoints.is_overdue,
            snapshot_interval=self.checkpoints.snapshots.interval(self.timers.mean("step")),
        )

    def stops_early(self) -> bool:
        """Every change and every stage gets the whole of `eval.patience`."""
        changes = [event["step"] for event in self.history] + [at - 1 for at in self.stages if at <= self.state.step]
        return 0 < self.config.eval.patience <= self.checkpoints.retention.since_best(after=max(changes, default=0))

    def save_is_due(self) -> bool:
        ends = self.state.step == self.last_step or self.vote.stop or self.stops_early()
        return self.checkpoints.is_due(self.state.step, is_wanted=ends or self.vote.save)

    def save_and_validate(self) -> Rollback | None:
        """Saves first, so that no step is lost if a long validation is cut short. Then the callbacks get the row."""
        validation, step, scores = self.run.validation, self.state.step, {}
        validates = self.logger.has_open_row and validation.is_due(step)
        try:
            self.save_if_due()
            if validates:
                with self.timers("eval"):
                    scores = validation(self.weights, self.is_interrupted, step)
        finally:
            row = self.logger.end_row(scores, is_complete=bool(scores) or not validates)
        if scores and row:
            with self.timers("checkpoint"):
                self.checkpoints.note_validation(row, self.spikes.in_doubt_from(step))
        if scores and step and (prompt := self.config.eval.prompt) is not None:
            with self.timers("eval"):
                if (text := validation.sample(self.weights, prompt)) is not None:
                    self.logger.log_sample(step, text)
        if row and self.callbacks.any_process_has_one:
            with self.timers("eval"):
                self.callbacks(row)
                self.vote |= self.consensus.agree(Vote(pause=self.callbacks.want_to_stop))
        if self.save_is_due():  # among the best, or told to stop since the save above
            with self.timers("protection"):
                if rollback := self.compare_replicas():
                    return rollback
            self.save_if_due()
        return None

    def save_if_due(self) -> None:
        with self.timers("checkpoint"):
            self.checkpoints.raise_if_failed()
            if self.save_is_due():
                trees, tokenizer = self.state.arrays._asdict(), self.run.dataset.tokenizer.files
                self.checkpoints.save(trees, self.metadata(), tokenizer, self.spikes.in_doubt_from(self.state.step))

    def is_interrupted(self) -> bool:
        """Validation asks this between batches. The next start validates again."""
        self.timers.mark_progress()
        self.vote |= self.consensus.agree(Vote(interrupt=self.watchdog.is_told_to_stop))
        return self.vote.interrupt

    def compare_replicas(self) -> Rollback | None:
        return self.replicas.compare_all(self.state.arrays._asdict(), self.frozen, self.state.step)

    def snapshot(self) -> Rollback | None:
        """Copies the state to host memory, if the replicas agree on it."""
        began, trees = time.perf_counter(), self.state.arrays._asdict()
        checksums = device_checksums(trees)
        if not (mismatch := self.replicas.compare(checksums, self.state.step)):
            self.checkpoints.snapshots.take(trees, checksums, self.metadata(), self.spikes.last_good_step, began)
        return mismatch

    def roll_back(self, rollback: Rollback) -> None:
        """Goes back to before the harm, and skips the batches to blame. Raises `Diverged` after too many tries."""
        rollback = self.compare_replicas() or rollback  # a bad bit can look like a bad batch
        reached = self.state.step
        self.spikes.count(rollback, reached)
        if rollback.is_corruption:
            self.frozen = {}  # the bad bit may be there
        del self.state  # so that the devices never hold two
        restored = self.restore(before=rollback.first, lost_work=True)
        skipped = self.spikes.skip(rollback, restored.step)
        self.logger.log_rollback(rollback.cause, reached, restored, skipped)
        self.history = record_start(self.run, restored, self.logger)

    def resume(self) -> None:
        fault = self.watchdog.supervisor and self.watchdog.supervisor.fault  # if this start is a restart
        compiling = self.timers.seconds()["compile"]
        restored = self.restore(lost_work=bool(fault))
        self.logger.log_start(restored, self.run.program.kernel)
        if fault:
            seconds = {"start": restored.began_at - fault.restarted_at - compiling, "compile": compiling}
            self.logger.log_recovery("recovered", fault.cause, fault.step, restored, fault.seconds | seconds)
        self.history = record_start(self.run, restored, self.logger)

    def restore(self, lost_work: bool, before: int | None = None) -> Restored:
        """Loads the newest intact state, or the newest `before` a step. The folder changes only once that is loaded."""
        run = self.run
        trees, restored = self.checkpoints.restore(abstract_state(run.program)._asdict(), before)
        if trees:
            arrays = State(**trees)
            self.frozen = self.frozen or run.load_base(only_frozen=True)[0]
        else:
            self.frozen = {}
            self.frozen, trainable = run.load_base()
            arrays = initial_state(run.program, trainable)
        self.state = TrainState(arrays, restored.step, restored.tokens)

        if is_leader():
            write_config(self.config, run.metadata["data"])
        self.logger.log_damage(self.checkpoints.rewind(restored))
        self.spikes.load_state_dict(restored.metadata.get("guard", {}), keeps_skipped=before is not None)
        if restored.metadata and changes_since(restored.metadata, self.config, run.metadata["data"]):
            self.spikes.forget_losses()  # another kind of loss is normal now
        run.dataset.resume(restored.metadata)
        self.replicas.rewind(restored.step)
        self.timers.restore(restored.metadata, lost_work)
        self.logger.rewind(restored, run.validation.is_due(restored.step))
        self.checkpoints.restore_retention(restored, (self.logger.rows or [{}])[-1])
        return restored

    def metadata(self) -> dict[str, Any]:
        """All that is saved beside the arrays. The keys are part of the format; `guard` is the spike detector's."""
        position = {"step": self.state.step, "tokens": self.state.tokens}
        progress = {"position": position, "guard": self.spikes.state_dict(), "rows": self.logger.rows}
        progress |= {"stages": [stage.to_json() for stage in self.run.dataset.order.stages], "history": self.history}
        progress |= {"retention": self.checkpoints.retention.state_dict()}
        return self.run.metadata | progress | {"seconds": self.timers.seconds(), "time": time.time()}

    @property
    def weights(self) -> Params:
        return self.frozen | self.state.arrays.params

    def leave_cluster(self) -> None:
        """After this, no process needs another, and none has anything left to write."""
        barrier("end")
        self.watchdog.stop()
