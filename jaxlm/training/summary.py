"""What a run prints before its first step: its sizes and settings, and warnings of those that look like mistakes."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax

from jaxlm.config import Config
from jaxlm.data.dataset import Dataset
from jaxlm.data.listing import BUILTIN
from jaxlm.data.mixture import Stage
from jaxlm.errors import gibibytes
from jaxlm.formats.export import warn_unless_exportable
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import count_parameters
from jaxlm.training.autofit import peak_bytes
from jaxlm.training.estimates import host_bytes
from jaxlm.training.state import abstract_state

if TYPE_CHECKING:
    from jaxlm.training.setup import Run

log = logging.getLogger(__name__)


def print_summary(run: "Run") -> None:
    program, config, dataset = run.program, run.program.config, run.dataset
    epochs, tokens = dataset.epoch(run.steps), dataset.order.total(lambda stage: stage.tokens_per_step, run.steps)
    hosts = f", in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    size = f"{count_parameters(Transformer(config.model)):,} parameters"
    if config.lora.rank:
        size += f", and {sum(like.size for like in abstract_state(program).params.values()):,} to train with LoRA"
    vocabulary = f"{dataset.tokenizer.vocab_size:,} in the vocabulary"
    lines = {
        "devices": program.device_summary + hosts,
        "model": ", ".join([size, program.precision, *_quantization(config)]),
        "attention": f"{program.kernel}, checked against the reference",
        "data": f"{dataset.tokens:,} tokens, {vocabulary}",
        "budget": f"{run.steps:,} steps, {tokens:,} tokens, {epochs:,.2f} epochs",
        "step": f"{config.train.batch_size} x {config.data.seq_len:,} tokens, {program.micro_batch_size} at once "
        f"on a device, in {gibibytes(peak_bytes(run.train_step))}",
        "folder": run.folder,
    }
    if (objective := config.objective).name == "grpo":
        prompts = config.train.batch_size // dataset.samples
        lines["data"] = f"{dataset.rows_per_epoch // dataset.samples:,} prompts, {vocabulary}"
        lines["sampling"] = (
            f"{prompts} prompts a step, {program.sampled_at_once} at once, with {dataset.samples} completions each "
            f"of up to {objective.max_tokens:,} tokens"
        )
    if objective.has_reference:
        own = "the base model, without the adapters" if config.lora.rank else "the weights at step 0"
        role, stored = "teacher" if objective.teacher else "reference", program.other and program.other.quantize
        lines[role] = run.reference.name if run.reference else own
        if stored and (stored, config.lora.quantize) != ("none", "none"):
            lines[role] += ", not quantized" if stored == "none" else f", in {stored}"
    for label, text in lines.items():
        log.info(f"{label:<10} {text}")
    if parts := config.train.offload:
        size = gibibytes(host_bytes(program))
        log.info(f"{'offload':<10} {' and '.join(parts)}: about {size} of host memory for each device")
    if config.model.experts:
        active = f"{count_parameters(Transformer(config.model), active=True):,} parameters active for a token"
        log.info(f"{'experts':<10} {active}; grouped matmul: {program.backend}, checked against the reference")
    if config.data.weights or len(dataset.order.stages) > 1:
        shares = dataset.shares(run.steps)
        for name, passes in dataset.epochs(run.steps).items():
            log.info(f"{'source':<10} {name}: {shares[name]:.2%} of the tokens, {passes:,.2f} epochs")
    for stage in dataset.order.stages if len(dataset.order.stages) > 1 else ():
        log.info(f"{'stage':<10} from step {stage.step:,}: {_describe(stage, dataset)}")
    if late := [step for step, _ in config.data.stages if step > run.steps]:
        log.warning(f"the budget ends at step {run.steps:,}, before the stage at step {late[0]:,} of data.stages")
    warn_unless_exportable(config.model)
    if (kind := config.train.quantize) != "none" and program.device.platform == "cpu":
        log.warning(f"a CPU only emulates train.quantize={kind}: it shows the effect on the loss, and is slower")
    if kind != "none" and config.model.experts:
        log.warning(f"train.quantize={kind} leaves the routed experts in {program.precision}, and so gains little here")
    if run.steps < config.optim.warmup(run.steps):
        log.warning(f"the budget ends within optim.warmup_steps ({config.optim.warmup_steps:,}), below the peak rate")
    if config.log.profile and config.log.profile[0] > run.steps:
        log.warning(f"log.profile begins after the budget's last step ({run.steps:,}), so nothing will be traced")
    named = [name for name in ("name", "group", "entity", "host") if getattr(config.log, name)]
    if named and not {"wandb", "mlflow"} & set(config.log.to or ()):
        log.warning(f"log.{named[0]} is for wandb or mlflow, and log.to has neither")
    if config.data.train in (BUILTIN, (BUILTIN,)):
        log.info("This is demo data, Python's standard library. Train on your own with --data.train FILE")


def _describe(stage: Stage, dataset: Dataset) -> str:
    sizes = [(dataset.names.get(part.source, "earlier data"), part.weight or part.tokens) for part in stage.parts]
    shares = (f"{name} {size / sum(size for _, size in sizes):.1%}" for name, size in sizes)
    return f"{stage.batch_size:,} x {stage.seq_len:,} tokens of {', '.join(shares)}"


def _quantization(config: Config) -> Iterator[str]:
    if config.lora.quantize != "none":
        yield f"the base in {config.lora.quantize}"
    if config.train.quantize != "none":
        yield f"matmuls in {config.train.quantize}"
