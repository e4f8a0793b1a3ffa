"""What a run says about itself when it starts and when it ends."""

import logging

import jax

from jaxlm.data.listing import BUILTIN
from jaxlm.errors import gibibytes
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import count_parameters
from jaxlm.monitor.console import duration
from jaxlm.monitor.throughput import Throughput
from jaxlm.monitor.timers import PHASES, Timers, goodput
from jaxlm.parallel.devices import peak_memory
from jaxlm.training.autofit import peak_bytes
from jaxlm.training.run import Run
from jaxlm.training.state import abstract_state

log = logging.getLogger(__name__)


def announce_start(run: Run) -> None:
    program, config, corpus = run.program, run.program.config, run.corpus
    epochs = run.steps * config.train.batch_size / corpus.rows_per_epoch
    hosts = f", in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    size = f"{count_parameters(Transformer(config.model)):,} parameters"
    if config.lora.rank:
        size += f", and {sum(like.size for like in abstract_state(program).params.values()):,} to train with LoRA"
    lines = {
        "devices": program.device_summary + hosts,
        "model": f"{size}, {program.precision}",
        "attention": f"{program.kernel}, checked against the reference",
        "data": f"{corpus.tokens:,} tokens, {corpus.tokenizer.vocab_size:,} in the vocabulary",
        "budget": f"{run.steps:,} steps, {run.steps * program.tokens_per_step:,} tokens, {epochs:,.2f} epochs",
        "step": f"{config.train.batch_size} x {config.data.seq_len:,} tokens, {program.micro_batch_size} at once "
        f"on a device, in {gibibytes(peak_bytes(run.train_step))}",
        "folder": run.folder.path,
    }
    for label, text in lines.items():
        log.info(f"{label:<10} {text}")
    if config.data.weights:
        shares = corpus.shares
        for name, passes in corpus.epochs(run.steps).items():
            log.info(f"{'source':<10} {name}: {shares[name]:.2%} of the tokens, {passes:,.2f} epochs")
    if run.steps < config.optim.warmup_steps:
        log.warning(f"the budget ends within optim.warmup_steps ({config.optim.warmup_steps:,}), below the peak rate")
    if config.log.profile and config.log.profile[0] > run.steps:
        log.warning(f"log.profile begins after the budget's last step ({run.steps:,}), so nothing will be traced")
    named = [name for name in ("name", "group", "entity", "host") if getattr(config.log, name)]
    if named and not {"wandb", "mlflow"} & set(config.log.to or ()):
        log.warning(f"log.{named[0]} is for wandb or mlflow, and log.to has neither")
    if config.data.train in (BUILTIN, (BUILTIN,)):
        log.info("This is demo data, Python's standard library. Train on your own with --data.train FILE")


def announce_end(run: Run, outcome: str, step: int, tokens: int, throughput: Throughput, timers: Timers) -> None:
    """`outcome` is "finished", "paused" or "interrupted". The times are the whole run's, over all its starts."""
    memory, times = peak_memory(jax.local_devices()[0]), timers.seconds()
    seconds = sum(times.values())
    run.folder.records.add_event(outcome, step=step, seconds=seconds, peak_bytes=memory, goodput=goodput(times))
    rate = f", {throughput.tokens / throughput.seconds:,.0f} tokens/s" if throughput.tokens else ""
    log.info(
        f"{outcome.capitalize()} at step {step:,} of {run.steps:,}: {tokens:,} tokens. "
        f"This took {duration(seconds)}{rate}, peak memory {gibibytes(memory)}"
    )
    shares = (f"{phase} {times[phase] / seconds:.0%}" for phase in PHASES[1:] if times[phase] >= seconds / 100)
    log.info(f"Goodput {goodput(times):.0%}; the rest went to {', '.join(shares) or 'nothing that took 1%'}")
    if outcome == "paused":
        log.info("To continue, run it again; a train.stop_at that was reached must be raised or dropped")
