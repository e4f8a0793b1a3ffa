"""The config of a run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from jaxlm.config.data import DataConfig
from jaxlm.config.fields import Count, Natural, Positive, Section
from jaxlm.config.imports import is_import_path
from jaxlm.config.limits import MOST_STEPS, MOST_TOKENS_IN_A_STEP, began_with
from jaxlm.config.log import LogConfig
from jaxlm.config.lora import LoraConfig
from jaxlm.config.model import ModelConfig
from jaxlm.config.optim import OptimConfig
from jaxlm.config.recovery import RecoveryConfig

Remat = Literal["none", "matmuls", "qkv", "attention", "full"]

BUDGETS = ("train.steps", "train.tokens", "train.epochs")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Section):
    """How long to train, and how a step is computed. Give one budget: steps, tokens or epochs."""

    steps: Count | None = None
    """Budget in optimizer steps."""
    tokens: Count | None = None
    """Budget in tokens, rounded up to whole steps."""
    epochs: Positive | None = None
    """Budget in passes over the training data, rounded up to whole steps."""
    stop_at: Count | None = None
    """Save and pause after this step. The schedule still spans the whole budget."""
    max_time: Positive | None = None
    """Save and pause this many seconds after the command started."""
    batch_size: Count = 8
    """Rows in a step, over all devices."""
    micro_batch_size: Count | None = None
    """The most rows that a device works on at once; gradients accumulate. By default, the fastest number that fits."""
    precision: Literal["auto", "float32", "bf16-mixed", "bf16-true", "fp16-mixed"] = "auto"
    """`bf16-mixed` computes in bfloat16 and keeps float32 weights and moments; `bf16-true` keeps those in
    bfloat16 too, with stochastic rounding; `fp16-mixed` computes in float16 with a dynamic loss scale, for GPUs
    without bfloat16. `auto` is `bf16-mixed` on devices that multiply in bfloat16, `fp16-mixed` on a T4 or V100, and
    `float32` elsewhere."""
    remat: Literal["auto", Remat] = "auto"
    """What the backward pass recomputes to save memory: nothing; all but the matmuls and attention; all but attention
    and its four projections; all but attention; or all. `auto` is the fastest that fits."""
    scan_layers: bool | None = None
    """Compile one layer and loop over it. By default, layers are unrolled on a GPU if that fits with no remat, and
    on a CPU if they are few."""
    attention: Literal["auto", "pallas", "cudnn", "xla"] = "auto"
    """The attention kernel. `auto` takes the device's fastest that passes a check at start-up."""
    deterministic: bool = False
    """Give the same bits every time on a GPU, and on any number of cores on a CPU, at some cost in speed."""

    def problems(self) -> Iterator[str]:
        given = [name for name in BUDGETS if getattr(self, name.removeprefix("train.")) is not None]
        if len(given) != 1:
            yield f"give exactly one of {', '.join(BUDGETS)}; found {' and '.join(given) or 'none'}"


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig(Section):
    """The loss that training minimises."""

    name: str = "lm"
    """`lm`, next-token cross-entropy; or the import path of a subclass of `jaxlm.extend.Objective`."""

    def problems(self) -> Iterator[str]:
        if self.name != "lm" and not is_import_path(self.name):
            yield f"objective.name must be lm or an import path such as my_loss.FocalLoss, not {self.name!r}"


@dataclass(frozen=True, kw_only=True)
class MeshConfig(Section):
    """How devices share the work. The three sizes multiply to the number of devices."""

    data: Count | None = None
    """Replicas of the model. By default one per TPU slice or GPU node, or what a set `mesh.fsdp` leaves."""
    fsdp: Count | None = None
    """Devices that shard a replica's state and its rows. By default, all that are left."""
    tensor: Count = 1
    """Devices that split each matrix product."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Section):
    """Validation during training."""

    every: Natural = 500
    """Steps between validations. 0 is never."""
    batches: Natural = 20
    """Batches of `train.batch_size` rows to score. 0 is the whole set."""
    at_start: bool = True
    """Validate before step 1."""
    at_end: bool = True
    """Validate after the budget's last step."""
    prompt: str | None = None
    """Text for the model to continue at each validation after step 0."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Section):
    """Saving. A run also saves when it ends or pauses."""

    every: Natural = 1000
    """Steps between checkpoints. 0 is never."""
    every_seconds: Positive | None = None
    """Also save when this long has passed since the last checkpoint."""
    keep: Natural = 3
    """How many of the newest checkpoints to keep. 0 is all."""


@dataclass(frozen=True, kw_only=True)
class Config(Section):
    """Everything that defines a run."""

    out_dir: str = "runs/default"
    """The run folder: config, metrics and checkpoints."""
    seed: Natural = 0
    """Seeds the initial weights and the order of the data."""
    init_from: str | None = None
    """Start from these weights, with their architecture and tokenizer: a run, a checkpoint, a Hugging Face folder
    or a Hub id, with an optional @revision. The run's own checkpoint wins."""
    resume: str = "auto"
    """`auto` continues the run in `out_dir` if there is one; `never` and `must` refuse the other case;
    the path of a checkpoint, or of a run, continues from there. With no `--config`, that run's own is used."""
    allow_changes: bool = False
    """Resume although settings or data that alter the run have changed."""
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)

    def problems(self) -> Iterator[str]:
        if not self.out_dir or self.out_dir.startswith("hf://"):
            yield f"out_dir must be a folder or on gs://, not {self.out_dir!r}"
        if (tokens := self.train.batch_size * self.data.seq_len) > MOST_TOKENS_IN_A_STEP:
            yield f"train.batch_size x data.seq_len must be at most {MOST_TOKENS_IN_A_STEP:,} tokens, not {tokens:,}"
        budget = self.train.tokens or 0
        if budget > MOST_STEPS * tokens and not began_with(self.out_dir, "train.tokens", budget):
            yield f"train.tokens must be at most {MOST_STEPS:,} steps of {tokens:,} tokens, not {budget:,}"
        if self.data.weights and self.train.epochs:
            yield "with data.weights each source has its own epochs; give train.steps or train.tokens, not train.epochs"
        if self.lora.rank and not self.init_from:
            yield "LoRA needs a model to adapt: give init_from, or train every weight with --lora.rank 0"
        if self.init_from and self.model.preset:
            yield "init_from supplies the architecture; drop model.preset"
