"""The config of a run: one frozen dataclass for each section, and `checked`, which validates the whole."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from jaxlm.config.fields import (
    MOST_STEPS,
    MOST_TOKENS_IN_A_STEP,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    conformed,
)
from jaxlm.config.imports import is_import_path
from jaxlm.config.model import ModelConfig
from jaxlm.errors import InputError, did_you_mean, refuse
from jaxlm.storage import full_path, read_bytes

Documents = Literal["isolated", "joined", "joined_no_eod_loss"]
Format = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet"]

READER_VERSION = 2
TEXT_FIELDS = ("text", "content")
MESSAGE_FIELDS = ("messages", "interactions", "conversations")
CHAT_FIELDS = (
    *MESSAGE_FIELDS,
    *("prompt", "completion", "instruction", "input", "output", "history", "system", "tools", "only_last"),
)
SWITCH_FIELDS = ("weight", "loss_weight", "loss_mask", "train", "training")  # if false, a row or a turn does not train
ROW_SWITCHES = (*SWITCH_FIELDS, "label", "kto_tag")  # of a conversation
MASK_FIELDS = ("labels", "completion_mask", "assistant_masks")
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
NEWER_CHAT_FIELDS = (  # read from version 2 on
    *(*SWITCH_FIELDS, *MASK_FIELDS, *MEDIA_FIELDS),
    *("label", "kto_tag", "chosen", "rejected", "functions", "documents", "chat_template_kwargs"),
)
_FIELDS_OF_A_MESSAGE = (
    *("role", "content", "tool_calls", "tool_call_id", "function_call", "name", "loss", "masked"),
    *REASONING_FIELDS,
)
IGNORE = "ignore"  # in `data.rename`, the name that leaves a field out


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """The text and the conversations, and how they become rows of tokens."""

    train: str | tuple[str, ...] = "builtin"
    """Sources to train on. Each is a file, a folder or a glob, local or on gs:// or hf://, of text, JSONL, JSON,
    CSV, Parquet, Arrow, or Megatron, llm.c or nanoGPT token files; `tfds:NAME`; or `builtin`, which is Python's
    standard library. Of a data set with splits, the training split; `#SPLIT` or `#CONFIG/SPLIT` names another."""
    weights: tuple[Positive, ...] = ()
    """Each training source's share of the tokens, in proportion. With none, sources count by their size."""
    valid: str | tuple[str, ...] = ()
    """Sources to validate on: of a data set with splits, the validation split, or else the test split. With none,
    `data.holdout` is taken from the training data."""
    holdout: Fraction = 0.01
    """With no `data.valid`: the share of tokens or conversations, at the end of each source, kept for validation."""
    format: Format = "auto"
    """The format of files whose extension does not say it, and of .txt files. With `auto`, the first are refused."""
    text_field: str | tuple[str, ...] = TEXT_FIELDS
    """The field or column that holds the text. Of several, the first that a row has."""
    rename: tuple[str, ...] = ()
    """Other names for the fields of conversations, each as THEIRS=OURS: `question=prompt answer=completion`.
    `label=ignore` leaves a field out."""
    chat_template: str | None = None
    """How conversations are written out: `chatml`, `plain`, a .jinja file, or another model's folder or Hub id.
    By default, the model's own template."""
    keep_reasoning: bool = False
    """Whether reasoning that the chat template drops is written into its turn, between `<think>` tags."""
    too_long: Literal["truncate", "drop"] = "truncate"
    """What becomes of a conversation that does not fit in a row. Either way it is counted."""
    bad_rows: Literal["stop", "skip"] = "stop"
    """Whether a row that cannot be read stops preparation, or is skipped and counted."""
    tokenizer: str | None = None
    """`bytes`, a SentencePiece model, a tokenizer.json, or a model's folder or Hub id. By default, that of
    `init_from`; with neither, one is trained on `data.train`."""
    seq_len: Count = 256
    """Tokens in a row."""
    documents: Documents = "isolated"
    """Whether attention, positions and targets stop at a document's end (`isolated`), or run on
    (`joined`), or run on with no loss where the input is the end-of-document token. Conversations are always
    isolated."""
    cache_dir: str | None = None
    """Where tokenized data is kept: a folder or gs://. By default, `jaxlm` in $XDG_CACHE_HOME or ~/.cache."""
    reader_version: Count | None = None
    """The version of the rules by which files become tokens. By default, the newest for a new run. A resumed run
    keeps its own, so that an upgrade does not change its batches."""

    @property
    def version(self) -> int:
        return self.reader_version or READER_VERSION

    def problems(self) -> Iterator[str]:
        if self.version > READER_VERSION:
            yield f"data.reader_version is {self.version}, but this jaxlm knows only up to {READER_VERSION}"
        names = listed(self.train)
        if not (names and all(names)):
            yield "data.train names no source"
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            yield f"data.train names {twice[0]} twice; give it more weight with data.weights"
        if self.weights and len(self.weights) != len(names):
            yield f"data.weights has {len(self.weights)} values for the {len(names)} sources in data.train"
        if (self.cache_dir or "").startswith("hf://"):
            yield "data.cache_dir cannot be on the Hub; use a folder or gs://"
        if not self.text_field:
            yield "data.text_field names no field"
        yield from rename_problems("data.rename", self.rename)


def renaming(pairs: Sequence[str]) -> dict[str, str]:
    """`data.rename`, from their names to ours."""
    return dict(pair.rpartition("=")[::2] for pair in pairs)


def rename_problems(setting: str, pairs: Sequence[str]) -> Iterator[str]:
    known = (*CHAT_FIELDS, *NEWER_CHAT_FIELDS, *_FIELDS_OF_A_MESSAGE, IGNORE)
    for theirs, ours in renaming(pairs).items():
        if not theirs:
            yield f"{setting} takes pairs such as question=prompt, not {ours!r}"
        elif ours not in known:
            yield f"{setting} gives {theirs} the name {ours!r}; after the = comes one of {', '.join(known)}"
    if len(renaming(pairs)) < len(pairs) and all("=" in pair for pair in pairs):
        yield f"{setting} names a field twice"


def listed(names: str | Sequence[str]) -> tuple[str, ...]:
    """A setting that takes one name or several."""
    return (names,) if isinstance(names, str) else tuple(names)


# The built-in optimizers, and which of Adam's settings each has a use for.
_ADAM = ("beta1", "beta2", "eps")
_BUILT_IN = {"adamw": _ADAM, "muon": _ADAM, "sgd": ("beta1",)}


@dataclass(frozen=True, kw_only=True)
class OptimConfig(Section):
    """The optimizer and its learning rate."""

    name: str = "adamw"
    """`adamw`; `muon`, for the layers' matrices, with AdamW for the rest; `sgd`; or the import path of a function
    that makes an optax optimizer, such as `optax.lion`."""
    args: dict[str, Any] = field(default_factory=dict, hash=False)
    """Keyword arguments of an optimizer that is given by its import path. As a flag: `b1=0.9 nesterov=true`."""
    lr: Positive = 1e-3
    """Peak learning rate."""
    embedding_lr: Positive | None = None
    """Peak rate of the embeddings and the output head, which keep that ratio to `optim.lr`. By default the same."""
    min_lr: NonNegative | None = None
    """Learning rate at the last step. By default, a tenth of the peak."""
    warmup_steps: Natural = 100
    """Steps over which the rate rises linearly to its peak."""
    schedule: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    """How the rate falls after warm-up. `wsd` (warmup-stable-decay) holds the peak, then falls linearly."""
    decay_share: Share = 0.2
    """The share of the budget, at its end, over which `wsd` falls."""
    beta1: Fraction = 0.9
    """Decay of the first moment, and the momentum of Muon and SGD."""
    beta2: Fraction = 0.95
    """Decay of the second moment."""
    eps: Positive = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. Norms and biases get none."""
    clip_norm: NonNegative = 1.0
    """Gradients are scaled down to this global norm. 0 is off."""
    z_loss: NonNegative = 0.0
    """Also minimise this times the squared log of the softmax's denominator, so that logits do not drift."""

    @property
    def is_imported(self) -> bool:
        return self.name not in _BUILT_IN

    def problems(self) -> Iterator[str]:
        if (self.min_lr or 0) > self.lr:
            yield f"optim.min_lr ({self.min_lr}) must not exceed optim.lr ({self.lr})"
        if self.schedule == "constant" and self.min_lr not in (None, self.lr):
            yield "a constant rate never falls to optim.min_lr; give --optim.min_lr none"
        if self.schedule != "wsd" and self.decay_share != OptimConfig.decay_share:
            yield f"optim.decay_share is for the wsd schedule, not for {self.schedule}"
        if self.is_imported and not re.fullmatch(r"\w+([.:]\w+)+", self.name):
            kinds = f"{', '.join(_BUILT_IN)} or an import path such as optax.lion"
            yield f"optim.name must be {kinds}, not {self.name!r}{did_you_mean(self.name.lower(), _BUILT_IN)}"
            return
        if self.args and not self.is_imported:
            yield f"optim.args is for an optimizer that is given by its import path, not for {self.name}"
        for name in _ADAM:
            if name not in _BUILT_IN.get(self.name, ()) and getattr(self, name) != getattr(OptimConfig, name):
                hint = "; give its own arguments in optim.args" if self.is_imported else ""
                yield f"optim.{name} does not apply to {self.name}{hint}"
        if "learning_rate" in self.args:
            yield "give the rate as optim.lr, not as learning_rate in optim.args"
        if self.args.get("weight_decay") and self.weight_decay:
            yield f"optim.weight_decay ({self.weight_decay}) would add to weight_decay in optim.args; set one to 0"


Target = Literal["q", "k", "v", "o", "gate", "up", "down"]

# What PEFT's `target_modules` calls them, in Llama's family and in GPT-NeoX's.
_PEFT_TARGETS = {
    **{f"{name}_proj": (name,) for name in get_args(Target)},
    "query_key_value": ("q", "k", "v"),
    "dense": ("o",),
    "dense_h_to_4h": ("up",),
    "dense_4h_to_h": ("down",),
}


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Section):
    """Low-rank adapters, which train while the weights of `init_from` stay frozen."""

    rank: Natural = 0
    """Rank of each adapter. 0 is off: every weight trains."""
    alpha: Positive | None = None
    """An adapter's output is scaled by alpha / rank. By default, twice the rank."""
    dropout: Fraction = 0.0
    """Share of an adapter's inputs that are dropped in training."""
    targets: tuple[Target, ...] = ()
    """The projections that get an adapter. By default, all that the model has. PEFT's names work too, such as
    `q_proj`, `query_key_value` and `all-linear`."""
    also_train: tuple[Literal["norms", "embeddings", "head"], ...] = ()
    """Weights that train in full beside the adapters. In a tied model, `embeddings` and `head` are the same."""

    def __post_init__(self) -> None:
        given: Any = [self.targets] if isinstance(self.targets, str) else self.targets
        if isinstance(given, list | tuple | set) and all(isinstance(word, str) for word in given):
            names = [name.strip().rpartition(".")[2] for word in given for name in word.split(",")]
            ours = tuple(target for name in names for target in _PEFT_TARGETS.get(name, (name,)))
            object.__setattr__(self, "targets", () if names == ["all-linear"] else ours)

    def problems(self) -> Iterator[str]:
        if not self.rank and (given := [f"lora.{name}" for name, value in vars(self).items() if value]):
            yield f"without lora.rank, every weight would train and {', '.join(given)} would do nothing"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0

    def resolved(self, model: ModelConfig) -> Self:
        """A copy with no default left to work out."""
        present = [name for name in get_args(Target) if name != "gate" or model.activation == "swiglu"]
        if not set(self.targets) <= set(present):
            raise InputError(f"lora.targets: this model's MLP has no gate; choose from {', '.join(present)}")
        targets = tuple(name for name in present if name in (self.targets or present))
        return replace(self, targets=targets, alpha=self.alpha or self.scale * self.rank)


@dataclass(frozen=True, kw_only=True)
class LogConfig(Section):
    """Metrics, trackers and the profiler."""

    every: Count = 10
    """Steps between rows of metrics. The host waits for the device at each."""
    per_layer: bool = False
    """Also log each layer's gradient, parameter and update norms."""
    noise_scale: bool = False
    """Log the gradient noise scale, in tokens. It needs a step of two or more micro-batches."""
    to: tuple[Literal["tensorboard", "csv", "wandb", "mlflow"], ...] | None = ("tensorboard",)
    """Trackers that get the metrics, beside `metrics.jsonl`."""
    project: str = "jaxlm"
    """The W&B project, or the MLflow experiment."""
    name: str | None = None
    """The run's name in W&B and MLflow. By default, its folder's."""
    group: str | None = None
    """The W&B group, or the MLflow tag `group`."""
    entity: str | None = None
    """The W&B user or team. By default, the key's own."""
    host: str | None = None
    """The W&B server or the MLflow tracking URI, without credentials. By default, the client's own setting."""
    every_host: bool = False
    """Give each process a W&B run of its own, all in one group, to see every host's system metrics."""
    profile: tuple[Count, ...] | None = None
    """The first and last step of a JAX profiler trace, which goes to `tensorboard/` in the run folder."""

    def problems(self) -> Iterator[str]:
        to = set(self.to or ())
        # The config is stored with every checkpoint, and sent to the trackers. The message must not repeat the URL.
        if self.host and not self.host.startswith("sqlite:") and ("@" in self.host or "?" in self.host):
            yield (
                "log.host is saved with the run, so it must hold no user, password or query; "
                "give such a URL in MLFLOW_TRACKING_URI or WANDB_BASE_URL"
            )
        if self.host and to >= {"wandb", "mlflow"}:
            yield "log.host cannot serve both wandb and mlflow; set WANDB_BASE_URL and MLFLOW_TRACKING_URI instead"
        if self.every_host and "wandb" not in to:
            yield "log.every_host needs wandb in log.to"
        if self.profile and (len(self.profile) > 2 or self.profile[0] > self.profile[-1]):
            yield f"log.profile must be a first and a last step, such as 10 15, not {' '.join(map(str, self.profile))}"


@dataclass(frozen=True, kw_only=True)
class RecoveryConfig(Section):
    """Surviving dead workers, bad batches and bad bytes."""

    snapshot_every: Natural | None = None
    """Steps between copies of the state in host memory. 0 is never. By default, as often as costs under 3% of the
    time, or a tenth of that in a lone process, which no survivor can repair."""
    rollback: bool = True
    """Answer a sustained loss spike, or a run of non-finite steps, by going back and skipping those batches.
    Stop if the loss rises slowly and stays up."""
    spike: Positive = 0.5
    """The least rise over the recent losses, in nats, that can count as a spike. A slow rise of four times this
    stops the run."""
    max_rollbacks: Natural = 5
    """Exit with code 3 when more rollbacks than this are needed within 1,000 steps."""
    compare_replicas: bool = True
    """Check that the replicas along `mesh.data` hold the same bits: at each snapshot and save, and every 100 steps."""
    stall_seconds: Positive = 120.0
    """A step has stalled after this long, or after ten times the slowest of late if that is longer."""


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


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxlm").expanduser()


def checked(config: Config, problems: Sequence[str] = ()) -> Config:
    """`config` with each value in its declared type. Raises its problems, with those found earlier."""
    config, found = conformed(config, is_exempt=lambda name, value: began_with(config.out_dir, name, value))
    found = [*problems, *found]
    for prefix, section in [*((f"{name}.", value) for name, value in vars(config).items()), ("", config)]:
        if section is config.model and config.init_from:
            continue  # only a part of the model's settings: `ModelConfig.over` checks the whole
        # A bad value gave way to its default, about which the section's own rules would only mislead.
        if isinstance(section, Section) and not any(problem.startswith(prefix) for problem in found):
            found += section.problems()
    refuse(found)
    return config


def began_with(out_dir: str, name: str, value: Any) -> bool:
    """Whether the run in that folder has this value already. One from before the limits must still resume."""
    with contextlib.suppress(InputError, OSError, ValueError, RecursionError, LookupError, TypeError):
        saved = json.loads(read_bytes(f"{full_path(out_dir)}/config.json"))
        for key in name.split("."):
            saved = saved[key]
        return json.dumps(saved) == json.dumps(value)
    return False
