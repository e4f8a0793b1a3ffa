"""`Program`, which is everything fixed before training starts, and `State`, the arrays that a step changes.

The state is created sharded, so no device or host ever holds all of it.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxlm.config import Config, LoraConfig, ModelConfig, ObjectiveConfig
from jaxlm.config.sections import Quantize
from jaxlm.inference.generation import BatchShape, group_shape
from jaxlm.kernels import grouped_matmul
from jaxlm.kernels.selection import KERNELS, Workload, candidates, choose_kernel
from jaxlm.model.custom_block import attention_options
from jaxlm.model.experts import expert_workload, with_backend
from jaxlm.model.flops import FlopsPerToken, flops_per_token
from jaxlm.model.lora import model_to_train, trained_names
from jaxlm.model.transformer import Execution, Transformer
from jaxlm.model.weights import Params, abstract_params, declared, initial_params, is_stacked
from jaxlm.parallel.devices import default_precision
from jaxlm.parallel.sharding import jit_on, parts, row_shards, sharding
from jaxlm.training.balancing import initial_counters
from jaxlm.training.objectives import Objective, objective_class
from jaxlm.training.offload import on_host
from jaxlm.training.optimizers import build_optimizer

REFERENCE = "reference/"
"""Among the frozen weights, this starts the names of those that only the reference model or the teacher has."""

_COMPUTE_DTYPES = {
    "float32": jnp.float32,
    "bf16-mixed": jnp.bfloat16,
    "bf16-true": jnp.bfloat16,
    "fp16-mixed": jnp.float16,
}
_INITIAL_LOSS_SCALE = 2.0**16
# Unrolled layers run faster, since nothing is copied into or out of a loop's stacks, but each adds to the compile time.
_MAX_UNROLLED_LAYERS = {"cpu": 6, "gpu": 48}


class OtherModel(NamedTuple):
    """The model that `objective.reference` or `objective.teacher` names, its own kernels, and how it is stored."""

    config: ModelConfig
    kernel: str | None = None
    backend: str | None = None
    quantize: Quantize = "none"


@dataclass(frozen=True)
class Program:
    """A config on a mesh. It is enough to compile a step, with no data and no arrays."""

    config: Config  # with its model and its objective resolved
    mesh: Mesh  # its devices need not exist, if the step is only compiled
    kernel: str | None = None  # the attention kernel that passed its check; by default the first candidate
    has_conversations: bool = False  # conversations never attend to each other, whatever `data.documents` says
    backend: str | None = None  # the experts' grouped matmul that passed its check; by default the first candidate
    other: OtherModel | None = None
    prompts_at_once: int | None = None  # how many of a GRPO step's prompts are sampled from together; by default all

    @functools.cached_property
    def model(self) -> Transformer:
        return self.with_backend(model_to_train(self.config.model, self.config.lora))

    @functools.cached_property
    def reference(self) -> Self | None:
        """The objective's frozen model, if it has one, as a program of its own."""
        if not self.config.objective.has_reference:
            return None
        model, kernel, backend, _ = self.other or OtherModel(self.config.model, self.kernel, self.backend)
        config = replace(self.config, model=model, lora=LoraConfig(), objective=ObjectiveConfig())
        return replace(self, config=config, kernel=kernel, backend=backend, other=None)

    @property
    def flops(self) -> FlopsPerToken:
        """Of a step, with the reference's forward pass: a third of its full step. Sampling is left out."""
        seq_len, reference = self.config.data.seq_len, self.reference
        scored = (self.config.objective.max_tokens or seq_len) / seq_len
        theirs = np.divide(flops_per_token(reference.model, seq_len, scored=scored), 3) if reference else 0
        return FlopsPerToken(*np.add(flops_per_token(self.model, seq_len, self.trained, scored), theirs).tolist())

    @property
    def sampled_at_once(self) -> int:
        return self.prompts_at_once or self.config.train.batch_size // (self.config.objective.samples or 1)

    @property
    def sampling_shape(self) -> BatchShape:
        """What GRPO's sampling is compiled for."""
        samples, max_tokens = self.config.objective.samples or 1, self.config.objective.max_tokens or 1
        longest = self.config.data.seq_len + 1 - max_tokens
        return group_shape(self.sampled_at_once, samples, longest, max_tokens, row_shards(self.mesh))

    def with_checked_kernels(self, saved: Mapping[str, Any]) -> Self:
        """With the kernels that pass their checks here. Those in the resumed checkpoint's metadata are tried first."""

        def checked(program: Program, kernel: str | None, backend: str | None) -> dict[str, Any]:
            device = jax.local_devices()[0]
            kernel = choose_kernel(program.kernels, program.attention_workload, device, kernel)
            if not program.config.model.experts:
                return {"kernel": kernel, "backend": None}
            backend = grouped_matmul.choose_backend(program.backends, program.expert_workload, device, backend)
            return {"kernel": kernel, "backend": backend}

        own, other = checked(self, saved.get("attention"), saved.get("grouped_matmul")), self.other
        if other and self.reference:  # another architecture may need other kernels
            other = other._replace(**checked(self.reference, *saved.get("reference_kernels", [None, None])))
        return replace(self, other=other, **own)

    def with_backend(self, model: Transformer) -> Transformer:
        return with_backend(model, self.backend or self.backends[0]) if self.config.model.experts else model

    @property
    def backends(self) -> tuple[str, ...]:
        """The experts' grouped matmuls to try, in order."""
        return grouped_matmul.candidates(self.expert_workload, self.device)

    @property
    def expert_workload(self) -> grouped_matmul.Workload:
        return expert_workload(self.config.model, self.mesh, _COMPUTE_DTYPES[self.precision])

    @functools.cached_property
    def trained(self) -> list[str]:
        """The names of the trainable weights."""
        return trained_names(self.model, self.config.lora)

    @functools.cached_property
    def objective(self) -> Objective:
        return objective_class(self.config.objective.name)(self.config)

    @functools.cached_property
    def group_size(self) -> int:
        """How many consecutive rows stay together. An objective is not built before the vocabulary is known."""
        return self.objective.group_size if self.config.model.vocab_size else 1

    def optimizer(self, lr: Any) -> optax.GradientTransformation:
        """The optimizer for a step with the learning rate `lr`."""
        weights = {name: weight for name, weight in declared(self.model).items() if name in self.trained}
        return build_optimizer(self.config.optim, lr, weights, self.mesh, self.execution.dtype)

    @property
    def device(self) -> Any:
        return self.mesh.devices.flat[0]

    @property
    def device_summary(self) -> str:
        mesh = " ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        return f"{self.mesh.size} x {self.device.device_kind}, mesh {mesh}"

    @property
    def precision(self) -> str:
        return precision_on(self.config, self.device)

    @property
    def weight_dtype(self) -> Any:
        """The dtype of the trainable weights and their moments. A LoRA adapter is too small to be worth rounding."""
        return jnp.bfloat16 if self.precision == "bf16-true" and not self.config.lora.rank else jnp.float32

    @property
    def scales_loss(self) -> bool:
        return self.precision == "fp16-mixed"

    @property
    def execution(self) -> Execution:
        train, platform = self.config.train, self.device.platform
        unrolled_is_faster = self.config.model.layers <= _MAX_UNROLLED_LAYERS.get(platform, 0)
        return Execution(
            dtype=_COMPUTE_DTYPES[self.precision],
            kernel=KERNELS[self.kernel or self.kernels[0]],
            packed=self.has_conversations or self.config.data.documents == "isolated",
            remat="none" if train.remat == "auto" else train.remat,  # until `autofit` has chosen
            scan_layers=not unrolled_is_faster if train.scan_layers is None else train.scan_layers,
            matrices_in_place=bool(self.config.lora.rank) and train.remat not in ("auto", "none"),
            offloads_activations=train.offloads("activations"),
        )

    @functools.cached_property
    def kernels(self) -> tuple[str, ...]:
        """The attention kernels to try, in order."""
        return candidates(self.config.train.attention, self.device.platform, attention_options(self.config.model))

    @property
    def attention_workload(self) -> Workload:
        """The shapes and options that the attention kernel must support."""
        model, how = self.config.model, self.execution
        shape = (self.config.data.seq_len, model.heads // model.kv_heads, model.head_dim)
        kv_heads, deterministic = model.kv_heads // self.mesh.shape["tensor"], self.config.train.deterministic
        options, context = attention_options(model), parts("seq", self.mesh)
        return Workload(*shape, how.dtype, model.windows, how.packed, deterministic, kv_heads, options, context)

    @property
    def fuses_matmuls(self) -> bool:
        """See `model/fusion.py`. It copies the weights, which only pays on a GPU, and would double a frozen base.

        Quantized, a fused kernel would round unlike the reference's, and that noise would pass for a log-ratio.
        """
        is_ruled_out = self.config.lora.rank or self.config.model.block or self.reference_matmuls != "none"
        return self.device.platform == "gpu" and not is_ruled_out

    @property
    def reference_matmuls(self) -> str:
        """A reference's `train.quantize` is the model's, so that the two start out equal. A teacher stays exact."""
        objective = self.config.objective
        return self.config.train.quantize if objective.has_reference and not objective.teacher else "none"

    @property
    def accumulates_in_matmuls(self) -> bool:
        """Whether each matmul adds its weight's gradient straight to the float32 sum. Scanning or FSDP prevents it."""
        return not self.execution.scan_layers and parts("width", self.mesh) == 1

    @property
    def prefetches_weights(self) -> bool:
        """Whether the compiler is asked to all-gather a scanned layer's weights while the layer before it runs."""
        return self.device.platform == "gpu" and self.execution.scan_layers and parts("width", self.mesh) > 1

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.batch_size * self.config.data.seq_len

    @property
    def micro_batch_size(self) -> int:
        """The rows of a micro-batch on one device."""
        return self.largest_micro_batch(self.config.train.micro_batch_size)

    @property
    def global_micro_batch_size(self) -> int:
        """The rows of a micro-batch on all devices together."""
        return self.micro_batch_size * row_shards(self.mesh)

    @property
    def micro_batches(self) -> int:
        """The number of gradient accumulation steps."""
        return self.config.train.batch_size // self.global_micro_batch_size

    def largest_micro_batch(self, limit: int | None) -> int:
        """The most rows, up to `limit`, that are whole groups and divide one device's share of the batch evenly."""
        share, group = self.config.train.batch_size // row_shards(self.mesh), self.group_size
        return max(
            (rows for rows in range(group, min(limit or share, share) + 1, group) if share % rows == 0), default=group
        )


def precision_on(config: Config, device: Any, before: str | None = None) -> str:
    """Resolves `train.precision=auto`. A run saved in float32 (`before`) has no loss scale, so it avoids float16."""
    if config.train.precision != "auto":
        return config.train.precision
    default = default_precision(device)
    return "float32" if (before, default) == ("float32", "fp16-mixed") else default


class State(NamedTuple):
    """The arrays that a step changes. Each field is one tree of a checkpoint."""

    params: Params  # the trainable weights. Frozen ones have no gradient, no moments and no place in a checkpoint
    optimizer: Any
    counters: dict[str, jax.Array]


def initial_state(program: Program, given: Params | None = None) -> State:
    """The state of step 0. It takes over the `given` weights' buffers, and draws the other weights from the seed."""

    def create(seed: jax.Array, given: Params) -> State:
        params = initial_params(program.model, random_key(seed)) | given
        return _new_state(program, {name: params[name].astype(like.dtype) for name, like in abstract.params.items()})

    seed, abstract = step_seed(program, 0), abstract_state(program)
    return jit_on(program.mesh, create, out_shardings=shardings_of(abstract), donate_argnums=1)(seed, given or {})


def abstract_state(program: Program) -> State:
    """Each array's shape, dtype and sharding."""
    all_params = abstract_params(program.model, program.mesh, program.weight_dtype)
    params = {name: all_params[name] for name in program.trained}
    weights = declared(program.model)

    def with_sharding(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        weight = next((weights[part.key] for part in path if getattr(part, "key", None) in weights), None)
        layout = sharding(program.mesh, leaf.shape, _logical_axes(leaf.shape, weight))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout)

    state = jax.tree.map_with_path(with_sharding, jax.eval_shape(lambda params: _new_state(program, params), params))
    if program.config.train.offloads("optimizer"):
        state = state._replace(optimizer=on_host(state.optimizer))
    whole = sharding(program.mesh)
    return state._replace(counters={name: like.update(sharding=whole) for name, like in state.counters.items()})


def abstract_frozen(program: Program) -> dict[str, Any]:
    """The frozen weights, which are held only in the compute dtype, in one that they declare, or quantized."""
    all_params = abstract_params(program.model, program.mesh, program.execution.dtype, program.config.lora.quantize)
    frozen = {name: like for name, like in all_params.items() if name not in program.trained}
    return frozen | {REFERENCE + name: like for name, like in abstract_reference(program).items()}


def abstract_reference(program: Program) -> dict[str, Any]:
    """The reference's weights, except those that it shares with the model because LoRA has frozen them."""
    if not program.reference:
        return {}
    quantize = program.other.quantize if program.other else "none"
    all_params = abstract_params(program.reference.model, program.mesh, program.execution.dtype, quantize)
    return {name: like for name, like in all_params.items() if program.other or name in program.trained}


def step_seed(program: Program, step: int) -> np.ndarray:
    """The seed of all of a step's random numbers. Step 0 draws the initial weights."""
    return np.random.SeedSequence(program.config.seed, spawn_key=[step] if step else []).generate_state(2)


def random_key(seed: jax.Array) -> jax.Array:
    """Always Threefry, so that JAX's settings cannot change a run. jax 0.11 cannot shard Philox."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def _new_state(program: Program, params: Params) -> State:
    counters = {"skipped_steps": jnp.zeros((), jnp.int32)} | initial_counters(program.config.model)
    if program.scales_loss:
        counters |= {"loss_scale": jnp.float32(_INITIAL_LOSS_SCALE), "steps_at_scale": jnp.zeros((), jnp.int32)}
    return State(params, program.optimizer(lr=0.0).init(params), counters)


def _logical_axes(shape: tuple[int, ...], weight: Any) -> Sequence[str | None]:
    """An array that is shaped like its declared `weight`, or like one layer of it, is sharded the same way."""
    if weight is not None and shape == weight.shape:
        return weight.axes
    if weight is not None and is_stacked(weight) and shape == weight.shape[1:]:
        return weight.axes[1:]
    # Any other, such as a factored moment or a preconditioner, is split along its longest axis.
    return ["width" if axis == np.argmax(shape) else None for axis in range(len(shape))]
