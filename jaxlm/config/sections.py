"""The config of a run: a frozen dataclass for each section, `Config` to hold them, and `checked` to validate it.

The string under a field is its help, in `--help` and in docs/config.md. The larger sections have their own files.
"""

import contextlib
import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from jaxlm.config.columns import TEXT_FIELDS, rename_problems
from jaxlm.config.fields import (
    MOST_STEPS,
    MOST_TOKENS_IN_A_STEP,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    conform_fields,
)
from jaxlm.config.model import ModelConfig
from jaxlm.config.objective import ObjectiveConfig
from jaxlm.config.optim import OptimConfig
from jaxlm.errors import InputError, refuse
from jaxlm.storage import full_path, read_bytes

Documents = Literal["isolated", "joined", "joined_no_eod_loss"]
Format = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet"]
Quantize = Literal["none", "nf4", "int8"]
Remat = Literal["none", "matmuls", "qkv", "attention", "full"]
Target = Literal["q", "k", "v", "o", "gate", "up", "down"]

BUDGETS = ("train.steps", "train.tokens", "train.epochs")
READER_VERSION = 2
RESUME_MODES = ("auto", "never", "must", "start_over")  # any other value of `resume` is a path

# The names in PEFT's `target_modules`, for Llama, GPT-NeoX, Phi-3, GPT-2 and Qwen3.5.
_PEFT_TARGETS = {
    **{f"{name}_proj": (name,) for name in get_args(Target)},
    "query_key_value": ("q", "k", "v"),
    "qkv_proj": ("q", "k", "v"),
    "gate_up_proj": ("gate", "up"),
    "dense": ("o",),
    "dense_h_to_4h": ("up",),
    "dense_4h_to_h": ("down",),
    "c_attn": ("q", "k", "v"),
    "c_fc": ("up",),
    "c_proj": ("o", "down"),
    "attn.c_proj": ("o",),
    "mlp.c_proj": ("down",),
    "in_proj_qkv": ("q", "k", "v"),
    "out_proj": ("o",),
}


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """Training and validation data, the tokenizer and the sequence length."""

    train: str | tuple[str, ...] = "builtin"
    """Training data: files, folders or globs, local or on gs:// or hf://. The formats are text, JSONL, JSON, CSV,
    Parquet, Arrow, and the token files of Megatron, llm.c and nanoGPT. `tfds:NAME` is a TensorFlow data set, and
    `builtin` is Python's standard library. A data set with splits gives its training split; add `#SPLIT` or
    `#CONFIG/SPLIT` for another."""
    weights: tuple[NonNegative, ...] = ()
    """Data mixture weights: each training source's relative share of the tokens. By default, its size."""
    stages: tuple[tuple[Count, tuple[NonNegative, ...]], ...] = ()
    """Changes of the data mixture during training (a curriculum, or annealing data), as pairs of a first step and
    weights: `'[[41, [0.5, 0.5]]]'`. Each source goes on from where it was."""
    valid: str | tuple[str, ...] = ()
    """Validation data. A data set with splits gives its validation split, or else its test split. By default,
    `data.holdout` is split off the training data."""
    holdout: Fraction = 0.01
    """Validation split, used without `data.valid`: this fraction of the tokens or conversations, from the end of each
    source."""
    format: Format = "auto"
    """File format of .txt files and of files with an unknown extension. `auto` refuses an unknown extension."""
    text_field: str | tuple[str, ...] = TEXT_FIELDS
    """The field or column that holds the text. With several names, each row uses the first that it has."""
    rename: tuple[str, ...] = ()
    """Maps the columns of chat data to the names that jaxlm reads, as THEIRS=OURS: `question=prompt
    answer=completion`. `label=ignore` leaves a column out."""
    chat_template: str | None = None
    """The chat template: `chatml`, `plain`, a .jinja file, or another model's folder or Hub id. By default, the
    model's own."""
    keep_reasoning: bool = False
    """Keep reasoning that the chat template would drop, by writing it into its turn between `<think>` tags."""
    too_long: Literal["truncate", "drop"] = "truncate"
    """What to do with a conversation that is longer than `data.seq_len`. jaxlm counts them either way."""
    bad_rows: Literal["stop", "skip"] = "stop"
    """What to do with a row that cannot be read: stop with an error, or skip and count it."""
    tokenizer: str | None = None
    """`bytes`, a SentencePiece model, a tokenizer.json, or a model's folder or Hub id. By default, the tokenizer of
    `init_from`. Without either, jaxlm trains a tokenizer on `data.train`."""
    add_tokens: tuple[str, ...] = ()
    """Special tokens to add to the tokenizer, such as a chat template's `<|im_start|>` and `<|im_end|>`. Their rows in
    the embeddings and the head start from the mean of the old rows. Under LoRA, those weights then train too."""
    seq_len: Count = 256
    """Sequence length: the tokens in each row of a batch."""
    documents: Documents = "isolated"
    """Document masking in packed rows. With `isolated`, attention, positions and targets stop at the end of each
    document. With `joined`, they cross it. `joined_no_eod_loss` also gives no loss where the input is the
    end-of-document token. Conversations are always isolated."""
    cache_dir: str | None = None
    """The cache for tokenized data: a folder or gs://. By default, `jaxlm` in $XDG_CACHE_HOME or ~/.cache."""
    reader_version: Count | None = None
    """Version of the rules that turn files into tokens. By default, a new run uses the newest. A resumed run keeps
    its own, so that upgrading jaxlm does not change its batches."""

    @property
    def version(self) -> int:
        return self.reader_version or READER_VERSION

    def problems(self) -> Iterator[str]:
        if self.version > READER_VERSION:
            yield f"data.reader_version is {self.version}, but this jaxlm reads up to {READER_VERSION}; upgrade jaxlm"
        names = listed(self.train)
        if not (names and all(names)):
            yield "data.train is empty; give a file, a folder or a glob"
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            yield f"data.train names {twice[0]} twice; give it more weight with data.weights"
        mixtures = [("data.weights", self.weights)] if self.weights else []
        for label, weights in mixtures + [(f"data.stages at step {step:,}", each) for step, each in self.stages]:
            if len(weights) != len(names):
                yield f"{label} has {len(weights)} values for the {len(names)} sources in data.train"
            elif not any(weights):
                yield f"{label} must give some source a weight above 0"
        if (steps := [1, *(step for step, _ in self.stages)]) != sorted(set(steps)):
            yield "the steps in data.stages must rise, from 2 or later; data.weights is the mixture from step 1"
        if (self.cache_dir or "").startswith("hf://"):
            yield "data.cache_dir cannot be on the Hub; use a folder or gs://"
        if not self.text_field:
            yield "data.text_field is empty; give the name of the field that holds the text"
        yield from rename_problems("data.rename", self.rename)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Section):
    """Training length, batch size, precision and memory. Give the length as one of steps, tokens and epochs."""

    steps: Count | None = None
    """Training length in optimizer steps."""
    tokens: Count | None = None
    """Training length in tokens, rounded up to whole steps."""
    epochs: Positive | None = None
    """Training length in passes over the training data, rounded up to whole steps."""
    stop_at: Count | None = None
    """Save a checkpoint and stop after this step. The learning rate schedule still spans the full training length."""
    max_time: Positive | None = None
    """Time limit: save a checkpoint and stop this many seconds after the command started."""
    batch_size: Count = 8
    """Global batch size: the sequences in one optimizer step, over all devices."""
    micro_batch_size: Count | None = None
    """The most sequences in one forward pass on one device. Gradient accumulation makes up the rest of
    `train.batch_size`. By default, the fastest size that fits in memory."""
    precision: Literal["auto", "float32", "bf16-mixed", "bf16-true", "fp16-mixed"] = "auto"
    """Mixed precision. `bf16-mixed` computes in bfloat16, and keeps weights and optimizer state in float32.
    `bf16-true` keeps those in bfloat16 too, with stochastic rounding. `fp16-mixed` computes in float16 with dynamic
    loss scaling, for GPUs without bfloat16. `auto` is `bf16-mixed` on devices with bfloat16 matmuls, `fp16-mixed` on a
    T4 or V100, and `float32` elsewhere."""
    remat: Literal["auto", Remat] = "auto"
    """Gradient checkpointing (activation checkpointing): the backward pass recomputes activations to save memory.
    `none` recomputes nothing. `matmuls` keeps the outputs of matmuls and attention, `qkv` those of attention and its
    four projections, and `attention` only that of attention. `full` recomputes everything. `auto` is the fastest that
    fits in memory."""
    offload: tuple[Literal["optimizer", "activations"], ...] | None = None
    """CPU offloading: what to keep in host memory. `optimizer` is the optimizer's state, and `activations` is what
    `train.remat` saves for the backward pass. It costs time, and does not change the result."""
    quantize: Literal["none", "fp8", "int8"] = "none"
    """Quantized training: the blocks' projections multiply in FP8 or int8, forward and backward. It is refused on an
    accelerator that would be no faster. For a quantized base model (QLoRA), see `lora.quantize`."""
    scan_layers: bool | None = None
    """Compile one layer and loop over it, which compiles faster than unrolling the layers. By default, a GPU unrolls
    them if that fits without gradient checkpointing, and a CPU unrolls a small number."""
    attention: Literal["auto", "pallas", "cudnn", "xla"] = "auto"
    """The attention kernel; `pallas` and `cudnn` are flash attention. `auto` takes the fastest one that passes a
    correctness check at start-up."""
    deterministic: bool = False
    """Make results reproducible bit for bit on a GPU, and across core counts on a CPU. It costs some speed."""

    def problems(self) -> Iterator[str]:
        given = [name for name in BUDGETS if getattr(self, name.removeprefix("train.")) is not None]
        if len(given) != 1:
            yield f"give exactly one of {', '.join(BUDGETS)}; found {' and '.join(given) or 'none'}"
        if self.offloads("activations") and self.remat == "none":
            yield "train.offload=activations moves what train.remat saves, so train.remat cannot be none"

    def offloads(self, part: str) -> bool:
        return part in (self.offload or ())


@dataclass(frozen=True, kw_only=True)
class MeshConfig(Section):
    """Parallelism: the device mesh. The product of the sizes is the number of devices."""

    data: Count | None = None
    """Data parallelism: the number of replicas of the model. By default, one for each TPU slice or GPU node. If
    `mesh.fsdp` is set, it takes the remaining devices."""
    fsdp: Count | None = None
    """FSDP (fully sharded data parallelism, ZeRO-3): the devices that shard one replica's weights, optimizer state and
    batch. By default, all remaining devices."""
    expert: Count = 1
    """Expert parallelism: the devices that divide a layer's experts among them, and exchange tokens instead of those
    weights. They shard the batch and the other weights as `mesh.fsdp` does."""
    context: Count = 1
    """Context parallelism (sequence parallelism): the devices that split each sequence, for long contexts. They shard
    the weights as `mesh.fsdp` does."""
    tensor: Count = 1
    """Tensor parallelism: the devices that split each matmul."""


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Section):
    """LoRA fine-tuning: low-rank adapters train while the weights of `init_from` stay frozen."""

    rank: Natural = 0
    """LoRA rank. 0 turns LoRA off, so that every weight trains."""
    alpha: Positive | None = None
    """LoRA alpha: each adapter's output is scaled by alpha / rank. By default, twice the rank."""
    dropout: Fraction = 0.0
    """Dropout probability on each adapter's input."""
    targets: tuple[Target, ...] = ()
    """The projections that get an adapter. By default, all of them. The names in PEFT's `target_modules` work too,
    such as `q_proj`, `query_key_value` and `all-linear`. Routed experts and their router get none, and stay frozen."""
    also_train: tuple[Literal["norms", "embeddings", "head"], ...] = ()
    """Weights to train in full beside the adapters, like PEFT's `modules_to_save`. With tied embeddings, `embeddings`
    and `head` are the same weight."""
    quantize: Quantize = "none"
    """QLoRA: stores the frozen projections and experts in 4-bit NF4 with double quantization, as bitsandbytes does, or
    in int8. With `none`, a base model that is already stored in NF4 stays so."""

    def __post_init__(self) -> None:
        """Translates PEFT's names. Targets of the wrong type are left for `checked` to report."""
        given: Any = [self.targets] if isinstance(self.targets, str) else self.targets
        if isinstance(given, list | tuple | set) and all(isinstance(word, str) for word in given):
            paths = [".".join(name.strip().split(".")[-2:]) for word in given for name in word.split(",")]
            names = [path if path in _PEFT_TARGETS else path.rpartition(".")[2] for path in paths]
            ours = tuple(target for name in names for target in _PEFT_TARGETS.get(name, (name,)))
            object.__setattr__(self, "targets", () if names == ["all-linear"] else ours)

    def problems(self) -> Iterator[str]:
        given = [f"lora.{name}" for name, value in vars(self).items() if value and value != "none"]
        if given and not self.rank:
            yield f"without lora.rank, every weight would train and {', '.join(given)} would do nothing"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0

    def resolved(self, model: ModelConfig) -> Self:
        """A copy with the default targets and alpha filled in."""
        present = [name for name in get_args(Target) if name != "gate" or model.has_gated_mlp]
        if model.experts and not (model.dense_layers or model.shared_expert_width):
            present = present[:4]
            if not set(self.targets) <= set(present):
                reason = "experts take no adapters, and this model has no other MLP"
                raise InputError(f"lora.targets: {reason}; choose from {', '.join(present)}")
        if not set(self.targets) <= set(present):
            raise InputError(f"lora.targets: this model's MLP has no gate; choose from {', '.join(present)}")
        targets = tuple(name for name in present if name in (self.targets or present))
        return replace(self, targets=targets, alpha=self.alpha or self.scale * self.rank)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Section):
    """Validation during training."""

    every: Natural = 500
    """Steps between validations. 0 turns periodic validation off."""
    batches: Natural = 20
    """Batches in each validation, of `train.batch_size` sequences each. 0 uses the whole validation set."""
    at_start: bool = True
    """Validate before step 1."""
    at_end: bool = True
    """Validate after the last step."""
    prompt: str | None = None
    """A prompt from which to generate a sample at each validation after step 0."""
    patience: Natural = 0
    """Early stopping: finish after this many validations in a row without a new lowest `val_loss`, or in GRPO a new
    highest `val_reward`. 0 turns it off."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Section):
    """Saving checkpoints. A run also saves one when it finishes or stops early."""

    every: Natural = 1000
    """Steps between checkpoints. 0 turns saving by step count off."""
    every_seconds: Positive | None = None
    """Also save when this many seconds have passed since the last checkpoint."""
    keep: Natural = 3
    """Number of recent checkpoints to keep; older ones are deleted. 0 keeps all. The checkpoint of a finished budget,
    and the one before a `wsd` decay, are always kept."""
    keep_best: Natural = 0
    """Also save and keep this many checkpoints with the lowest `val_loss`, or in GRPO the highest `val_reward`.
    `RUN/best` then names the best one."""
    keep_every: Natural = 0
    """Also save and keep a checkpoint at every multiple of this many steps. 0 turns that off."""


@dataclass(frozen=True, kw_only=True)
class LogConfig(Section):
    """Logging, experiment trackers and the profiler."""

    every: Count = 10
    """Steps between logged rows of metrics. Each one makes the host wait for the device."""
    per_layer: bool = False
    """Also log each layer's gradient, parameter and update norms."""
    noise_scale: bool = False
    """Log the gradient noise scale, in tokens. It needs gradient accumulation over two or more micro-batches."""
    to: tuple[Literal["tensorboard", "csv", "wandb", "mlflow"], ...] | None = ("tensorboard",)
    """Where to log metrics, in addition to `metrics.jsonl`. `wandb` is Weights & Biases (W&B)."""
    project: str = "jaxlm"
    """The W&B project, or the MLflow experiment."""
    name: str | None = None
    """The run's name in W&B and MLflow. By default, the name of its folder."""
    group: str | None = None
    """The W&B group, or the MLflow tag `group`."""
    entity: str | None = None
    """The W&B user or team. By default, that of the API key."""
    host: str | None = None
    """The W&B server or the MLflow tracking URI, without credentials. By default, the client's own setting."""
    every_host: bool = False
    """Create a W&B run for each process, all in one group, to see the system metrics of every host."""
    profile: tuple[Count, ...] | None = None
    """The first and last step to trace with the JAX profiler. The trace goes to `tensorboard/` in the run folder."""

    def problems(self) -> Iterator[str]:
        trackers = set(self.to or ())
        # The config is stored with every checkpoint, and sent to the trackers. The message must not repeat the URL.
        if self.host and not self.host.startswith("sqlite:") and ("@" in self.host or "?" in self.host):
            yield (
                "log.host is saved with the run, so it must not contain a user, password or query; "
                "give such a URL in MLFLOW_TRACKING_URI or WANDB_BASE_URL"
            )
        if self.host and trackers >= {"wandb", "mlflow"}:
            yield "log.host cannot serve both wandb and mlflow; set WANDB_BASE_URL and MLFLOW_TRACKING_URI instead"
        if self.every_host and "wandb" not in trackers:
            yield "log.every_host needs wandb in log.to"
        if self.profile and (len(self.profile) > 2 or self.profile[0] > self.profile[-1]):
            yield f"log.profile must be a first and a last step, such as 10 15, not {' '.join(map(str, self.profile))}"


@dataclass(frozen=True, kw_only=True)
class RecoveryConfig(Section):
    """Fault tolerance: failed workers, loss spikes, silent data corruption and hangs."""

    snapshot_every: Natural | None = None
    """Steps between snapshots, which are copies of the training state in host memory. 0 turns them off. By default,
    they take 1% of the time in a cluster, and 0.2% in a single process, which uses them only to roll back."""
    rollback: bool = True
    """After a sustained loss spike or several steps with NaN or infinite values, roll back and skip those batches.
    Stop if the loss rises slowly and stays high."""
    spike: Positive = 0.5
    """Loss spike threshold: the smallest rise over the recent losses, in nats, that can count as a spike. A slow rise
    of four times this stops the run."""
    max_rollbacks: Natural = 5
    """Exit with code 3 when more rollbacks than this are needed within 1,000 steps."""
    compare_replicas: bool = True
    """Detect silent data corruption by checking that the `mesh.data` replicas are identical. The check runs at each
    snapshot and checkpoint, and every 100 steps."""
    stall_seconds: Positive = 120.0
    """Hang timeout for a step, in seconds. If ten times the slowest recent step is longer, that is the timeout."""


@dataclass(frozen=True, kw_only=True)
class Config(Section):
    """Everything that defines a run."""

    out_dir: str = "runs/default"
    """The run folder, local or on gs://. It gets the config, metrics and checkpoints."""
    seed: Natural = 0
    """Random seed for the initial weights and the data order."""
    init_from: str | None = None
    """A pretrained model to fine-tune: a run, a checkpoint, a Hugging Face folder, or a Hub id with an optional
    @revision. It supplies the weights, architecture and tokenizer. Once the run has a checkpoint, it resumes from that
    instead."""
    resume: str = "auto"
    """`auto` resumes the run in `out_dir` if there is one. `never` makes an existing run an error, and `must` a missing
    one. `start_over` moves an existing run to `previous/` in its folder, and trains from step 1. The path of a
    checkpoint or a run resumes from there; without `--config`, it uses that run's saved config."""
    allow_changes: bool = False
    """Resume even though the data, or settings that affect the result, have changed."""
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
        if self.train.epochs and (self.data.weights or self.data.stages):
            name = "data.weights" if self.data.weights else "data.stages"
            yield f"with {name} each source has its own epochs; give train.steps or train.tokens, not train.epochs"
        if not self.eval.every and (self.eval.patience or self.checkpoint.keep_best):
            name = "eval.patience" if self.eval.patience else "checkpoint.keep_best"
            yield f"{name} compares validations, so eval.every cannot be 0"
        if self.lora.rank and not self.init_from:
            yield "LoRA needs a model to adapt: give init_from, or train every weight with --lora.rank 0"
        if self.init_from and self.model.preset:
            yield "init_from supplies the architecture; drop model.preset"
        yield from self._objective_problems()

    def _objective_problems(self) -> Iterator[str]:
        objective, seq_len, batch_size = self.objective, self.data.seq_len, self.train.batch_size
        name, samples = objective.name, objective.resolved(seq_len).samples
        if self.optim.z_loss and name != "lm" and not objective.is_imported:
            yield f"optim.z_loss works only with objective.name=lm, not with {name}; set it to 0"
        if self.log.noise_scale and name in ("dpo", "grpo"):
            yield f"log.noise_scale needs a loss whose tokens are independent, and {name}'s are not"
        if name == "grpo" and self.mesh.context > 1:
            yield "grpo samples with a KV cache, which mesh.context cannot split; use mesh.tensor, which can"
        if samples and batch_size % samples:
            yield f"train.batch_size ({batch_size}) counts completions, so objective.samples ({samples}) must divide it"
        if (objective.max_tokens or 0) >= seq_len:
            yield f"objective.max_tokens must be below data.seq_len ({seq_len:,}), which holds the prompt too"


def checked(config: Config, problems: Sequence[str] = ()) -> Config:
    """Validates `config`, and returns it with each value in its declared type.

    Raises one `InputError` that lists everything wrong with it, after the `problems` that the caller found.
    """
    is_saved_value = _saved_value_test(config.out_dir)
    config, found = conform_fields(config, is_exempt=is_saved_value)
    found = [*problems, *found]
    for name, section in vars(config).items():
        if name == "model" and config.init_from:
            continue  # the base model supplies the other fields, so `ModelConfig.over` checks the result
        # A bad value was replaced by its default, so the section's own checks could mislead.
        if isinstance(section, Section) and not any(problem.startswith(f"{name}.") for problem in found):
            found += section.problems()
    refuse(found)

    found = list(config.problems())
    tokens, step_tokens = config.train.tokens or 0, config.train.batch_size * config.data.seq_len
    if tokens > MOST_STEPS * step_tokens and not is_saved_value("train.tokens", tokens):
        found.append(f"train.tokens must be at most {MOST_STEPS:,} steps of {step_tokens:,} tokens, not {tokens:,}")
    refuse(found)
    return config


def _saved_value_test(out_dir: str) -> Callable[[str, Any], bool]:
    """Tells whether the run in `out_dir` already has a value, so that a run from before the limits still resumes.

    It reads config.json at most once, and only when it is asked about a value.
    """

    @functools.cache
    def saved_config() -> Any:
        with contextlib.suppress(InputError, OSError, ValueError, RecursionError, TypeError):
            return json.loads(read_bytes(f"{full_path(os.fspath(out_dir))}/config.json"))

    def is_saved_value(name: str, value: Any) -> bool:
        saved = saved_config()
        for key in name.split("."):
            saved = saved.get(key) if isinstance(saved, dict) else None
        return json.dumps(saved) == json.dumps(value)

    return is_saved_value


def listed(names: str | Sequence[str]) -> tuple[str, ...]:
    """The value of a setting that takes one name or several, as a tuple."""
    return (names,) if isinstance(names, str) else tuple(names)


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxlm").expanduser()
