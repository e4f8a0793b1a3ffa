"""The training loop."""

import logging
import textwrap
import time

import jax
import numpy as np

from jaxlm.config import Config
from jaxlm.config.checks import checked
from jaxlm.errors import OutOfMemoryError
from jaxlm.model.flops import flops_per_token
from jaxlm.monitor.console import Progress, messages_shown
from jaxlm.monitor.records import Row
from jaxlm.monitor.throughput import Throughput
from jaxlm.parallel.cpu import reuse_scratch_memory, run_on_the_calling_thread
from jaxlm.parallel.devices import is_out_of_memory
from jaxlm.parallel.processes import is_leader, join_cluster, largest
from jaxlm.parallel.sharding import local_rows, shard_rows
from jaxlm.training.announcements import announce_end, announce_start
from jaxlm.training.chat_tokens import warn_of_unlearned_chat_tokens
from jaxlm.training.diagnostics import readable
from jaxlm.training.memory import peak_bytes
from jaxlm.training.optimizer import learning_rate
from jaxlm.training.run import Run, prepare_run
from jaxlm.training.state import step_seed

log = logging.getLogger(__name__)


def fit(config: Config) -> Row:
    started = time.monotonic()
    config = checked(config)
    run_on_the_calling_thread()
    join_cluster()
    with messages_shown(is_leader()):
        run = prepare_run(config)
        announce_start(run)
        reuse_scratch_memory(peak_bytes(run.train_step))
        try:
            return train(run, started)
        except jax.errors.JaxRuntimeError as error:
            if is_out_of_memory(error):
                raise OutOfMemoryError(f"lower train.micro_batch_size or raise train.remat: {error}") from None
            raise
        finally:
            run.folder.checkpoints.wait()


def train(run: Run, started: float) -> Row:
    program, config, records = run.program, run.program.config, run.folder.records
    state, frozen, position = run.restore(run.folder.resume_from)
    records.add_event("resumed" if position.step else "started", step=position.step, attention=program.kernel)
    if run.folder.resume_from:
        log.info(f"Resuming from {run.folder.resume_from.path}")
    else:
        warn_of_unlearned_chat_tokens(program, run.corpus, run.validation.scorer, frozen | state.params)

    steps = range(position.step + 1, min(run.steps, config.train.stop_at or run.steps) + 1)
    batches = run.corpus.batches(steps, local_rows(program.mesh, config.train.batch_size))
    throughput = Throughput(flops_per_token(program.model, config.data.seq_len, program.trained), program.mesh)
    row: Row = {"step": position.step, "tokens": position.tokens}

    with Progress(position.step, run.steps, program.tokens_per_step, is_leader()) as progress:
        if position.step == 0 and run.validation.is_due(0, run.steps):
            row |= run.validation(frozen | state.params)
            records.add_metrics(row)
            progress.show(row)

        throughput.start_lap()
        for step, rows in zip(steps, batches, strict=True):
            lr = learning_rate(config.optim, step, run.steps)
            throughput.count(program.tokens_per_step)
            batch = shard_rows(program.mesh, rows, config.train.batch_size)
            logs = step == 1 or step % config.log.every == 0
            seed = step_seed(program, step)
            state, measures = run.train_step(state, frozen, batch, np.float32(lr), seed, np.bool_(logs))
            position.step, position.tokens = step, position.tokens + program.tokens_per_step
            run.folder.checkpoints.check()

            stops = step == steps[-1] or _out_of_time(config, started, can_confer=logs)
            saves = stops or (config.checkpoint.every > 0 and step % config.checkpoint.every == 0)
            validates = run.validation.is_due(step, run.steps)
            if not (logs or saves or validates):
                continue  # without waiting for the device

            measured = readable(jax.device_get(measures), row)
            row = {"step": step, "tokens": position.tokens, "lr": lr, **measured, **throughput.lap()}
            try:
                if saves:  # first, so that no step is lost if a long validation is interrupted
                    run.save(state, position)
                if validates:
                    row |= run.validation(frozen | state.params)
            finally:
                records.add_metrics(row)
            progress.show(row)
            if validates and run.sampler:
                text = run.sampler(frozen | state.params)
                records.add_event("sample", step=step, text=text)
                log.info(f"step {step}/{run.steps}  sample:\n{textwrap.indent(text, '  | ', lambda line: True)}")
            if stops:
                break
            throughput.start_lap()

    run.folder.checkpoints.wait()
    announce_end(run, position, throughput, time.monotonic() - started)
    return row if steps else (records.metrics() or [row])[-1]


def _out_of_time(config: Config, started: float, can_confer: bool) -> bool:
    """Several processes must agree on the step, so they look at their clocks only when they meet anyway."""
    if config.train.max_time is None or not (can_confer or jax.process_count() == 1):
        return False
    return bool(largest(time.monotonic() - started > config.train.max_time))
