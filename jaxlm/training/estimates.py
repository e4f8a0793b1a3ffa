"""Estimates of a training step's memory and time, calculated from the config and the vendors' specifications.

Nothing here compiles or measures. `autofit` and `jaxlm plan` rank settings by these estimates, then compile the best.
"""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxlm.config import Config, ModelConfig
from jaxlm.inference.generation import cache_shapes
from jaxlm.kernels.logprobs import MAX_CHUNK_LOGITS, MIN_CHUNKS
from jaxlm.model.flops import FlopsPerToken
from jaxlm.model.weights import abstract_params, declared, is_stacked
from jaxlm.parallel.devices import is_offloaded, memory_limit, peak_flops
from jaxlm.parallel.sharding import abstract_mesh, build_mesh, count_slices, parts
from jaxlm.training.state import Program, abstract_frozen, abstract_state

# Assumptions. None of them has been compared with an accelerator.
MATMUL_EFFICIENCY = 0.6  # share of the chip's peak FLOP/s
LINK_EFFICIENCY = 0.8  # share of the interconnect's bandwidth
_REMAT_OVERHEAD = 0.03  # of recomputing the elementwise operations between the matmuls


@dataclass(frozen=True)
class Chip:
    """An accelerator's specifications. It stands in for a JAX device. Rates are bandwidths, in bytes a second."""

    device_kind: str
    platform: str
    memory: int
    memory_rate: float
    link_rate: float  # one way, along one axis of a TPU's grid, or through NVLink or PCIe
    network_rate: float  # its share of the links between slices or nodes
    compute_capability: str | None = None

    @property
    def host_rate(self) -> float:
        """One way over PCIe: 5.0 from Hopper on, 4.0 on other GPUs, and about half of that for a TPU chip."""
        return 16e9 if self.platform == "tpu" else 64e9 if self.compute_capability in ("9.0", "10.0") else 32e9


CHIPS = {
    "v5e": Chip("TPU v5 lite", "tpu", int(15.75 * 2**30), 820e9, 45e9, 3.1e9),
    "v5p": Chip("TPU v5", "tpu", int(95.74 * 2**30), 2765e9, 90e9, 6.2e9),
    "v6e": Chip("TPU v6 lite", "tpu", int(31.24 * 2**30), 1640e9, 90e9, 12.5e9),
    # A GPU's memory is what CUDA reports. These have NVLink, and a network card each, as in a DGX.
    "a100": Chip("NVIDIA A100-SXM4-80GB", "gpu", 85_100_068_864, 2039e9, 300e9, 25e9, "8.0"),
    "a100_40gb": Chip("NVIDIA A100-SXM4-40GB", "gpu", 42_298_834_944, 1555e9, 300e9, 25e9, "8.0"),
    "h100": Chip("NVIDIA H100 80GB HBM3", "gpu", 84_942_979_072, 3352e9, 450e9, 50e9, "9.0"),
    "h200": Chip("NVIDIA H200", "gpu", 150_109_880_320, 4800e9, 450e9, 50e9, "9.0"),
    "b200": Chip("NVIDIA B200", "gpu", 191_514_411_008, 7672e9, 900e9, 50e9, "10.0"),
    # These have only PCIe 4.0, which a GeForce crosses twice, by way of the host. A node is taken to have 100 Gbit/s.
    "l4": Chip("NVIDIA L4", "gpu", 23_659_151_360, 300e9, 32e9, 1.6e9, "8.9"),
    "rtx4090": Chip("NVIDIA GeForce RTX 4090", "gpu", 25_250_627_584, 1008e9, 16e9, 1.6e9, "8.9"),
}

# The topology of a TPU slice, by the number in its name. That number counts a v5p chip twice.
_2D_GRIDS = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_3D_GRIDS = {
    **{8: (2, 2, 1), 16: (2, 2, 2), 32: (2, 2, 4), 64: (2, 4, 4), 128: (4, 4, 4), 256: (4, 4, 8), 512: (4, 8, 8)},
    **{1024: (8, 8, 8), 2048: (8, 8, 16), 4096: (8, 16, 16), 8192: (16, 16, 16)},
}
TPU_GRIDS: dict[str, dict[int, Any]] = {"v5e": _2D_GRIDS, "v6e": _2D_GRIDS, "v5p": _3D_GRIDS}


@dataclass(frozen=True)
class Target:
    """The devices that an estimate is for."""

    name: str
    chip: Chip
    count: int  # of devices
    limit: int  # bytes that a run may use on each
    slices: int = 1  # TPU slices or GPU nodes
    grid: tuple[int, ...] = ()  # of a TPU slice
    present: Sequence[Any] = ()  # the JAX devices, if this machine has them

    @property
    def device(self) -> Any:
        return self.present[0] if self.present else self.chip

    @property
    def rings(self) -> tuple[bool, ...]:
        """Whether each axis of the grid has a wraparound link."""
        if len(self.grid) == 3:
            return (min(self.grid) >= 4,) * 3
        return tuple(size == 16 for size in self.grid)

    def devices(self) -> Sequence[Any]:
        """The devices to compile for."""
        return self.present


def local_target() -> Target:
    """The devices that JAX sees. One that is not in `CHIPS` borrows another's rates, which only rank settings."""
    devices = jax.devices()
    kind, platform, limit = devices[0].device_kind, devices[0].platform, memory_limit(jax.local_devices())
    family = next((name for name, chip in CHIPS.items() if chip.device_kind == kind), "")
    is_on_pcie = platform == "gpu" and not re.search("SXM|GH200", kind)
    chip = CHIPS.get(family) or replace(
        CHIPS["rtx4090" if is_on_pcie else "h100"], device_kind=kind, platform=platform, memory=limit
    )
    if platform == "cpu":  # a CPU has far more memory bandwidth for each FLOP
        chip = replace(chip, memory_rate=20 * chip.memory_rate)
    slices = count_slices(devices)
    grid = next((grid for grid in TPU_GRIDS.get(family, {}).values() if math.prod(grid) * slices == len(devices)), ())
    return Target("local devices", chip, len(devices), limit, slices, grid, devices)


class Sizes(NamedTuple):
    """The model's sizes, from its declared weights. No micro-batch size or remat policy changes them."""

    weight_bytes: int  # on one device, as are the next four
    optimizer_bytes: int
    offloaded_bytes: int  # the optimizer state that its host holds instead
    trained: int  # parameters
    trained_in_layers: int
    in_a_layer: int  # parameters, over all devices. Where layers differ, this and the rest are means
    in_experts: int  # those of them that are routed experts
    used_in_a_layer: float  # those that one token uses, which with experts are fewer
    mlp_outputs: float  # features a token that a layer's matmuls outside attention produce, except for the last matmul
    mlp_inputs: float  # hidden features a token that those matmuls read
    flops: FlopsPerToken


@dataclass(frozen=True)
class Candidate(Program):
    """One choice of settings on a target. Its mesh may be abstract: an estimate needs no data, weights or devices."""

    target: Target = field(kw_only=True)

    @classmethod
    def of(cls, program: Program, target: Target) -> Self:
        return cls(**{each.name: getattr(program, each.name) for each in fields(Program)}, target=target)

    @property
    def device(self) -> Any:
        return self.target.device

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that `jaxlm plan --search` chooses."""
        return {f"mesh.{axis}": size for axis, size in self.mesh.shape.items()} | self.step_settings

    @property
    def step_settings(self) -> dict[str, Any]:
        """The settings that a run chooses for itself. Only a GPU gains enough from unrolling to spend memory on it."""
        how = self.execution
        layers = {"train.scan_layers": how.scan_layers} if self.device.platform == "gpu" else {}
        return {"train.micro_batch_size": self.micro_batch_size, "train.remat": how.remat, **layers}

    @property
    def tokens_at_once(self) -> int:
        """Tokens in a micro-batch, on one device."""
        return self.micro_batch_size * self.config.data.seq_len // parts("seq", self.mesh)

    @property
    def itemsize(self) -> int:
        """Bytes in one element of an activation."""
        return jnp.dtype(self.execution.dtype).itemsize

    @functools.cached_property
    def sizes(self) -> Sizes:
        state = abstract_state(self)
        shards = {name: math.prod(like.sharding.shard_shape(like.shape)) for name, like in state.params.items()}
        stacked = {name: param for name, param in declared(self.model).items() if is_stacked(param)}
        layers = self.config.model.layers
        # Each weight outside attention, with the number of its matrices that a token goes through in a layer.
        mlp = [
            (param, param.shape[0] / layers * (param.share * param.shape[1] if param.role == "expert" else 1))
            for param in stacked.values()
            if param.role in ("expert", "router") or (param.role == "matrix" and "heads" not in param.axes)
        ]
        offloaded = shard_bytes([like for like in jax.tree.leaves(state.optimizer) if is_offloaded(like)])
        return Sizes(
            weight_bytes=shard_bytes((state.params, abstract_frozen(self))),
            optimizer_bytes=shard_bytes((state.optimizer, state.counters)) - offloaded,
            offloaded_bytes=offloaded,
            trained=sum(shards.values()),
            trained_in_layers=sum(size for name, size in shards.items() if name in stacked),
            in_a_layer=sum(math.prod(param.shape) for param in stacked.values()) // layers,
            in_experts=sum(math.prod(param.shape) for param in stacked.values() if param.role == "expert") // layers,
            used_in_a_layer=sum(param.share * math.prod(param.shape) for param in stacked.values()) / layers,
            mlp_outputs=max(sum(count * param.shape[-1] for param, count in mlp) - self.config.model.width, 0),
            mlp_inputs=sum(count * param.shape[-2] for param, count in mlp if param.axes[-2] != "width"),
            flops=self.flops,
        )

    @property
    def gathered_in_a_layer(self) -> float:
        """The parameters of a layer that a device holds while it computes with them."""
        elsewhere = self.sizes.in_experts * (1 - 1 / parts("experts", self.mesh))
        return (self.sizes.in_a_layer - elsewhere) / self.mesh.shape["tensor"]

    def with_step(self, micro_batch_size: int, remat: Any, scan_layers: bool | None) -> Self:
        """A copy with other step settings. It shares what they do not change and is slow to compute."""
        train = replace(self.config.train, micro_batch_size=micro_batch_size, remat=remat, scan_layers=scan_layers)
        other = replace(self, config=replace(self.config, train=train))
        vars(other).update(sizes=self.sizes, kernels=self.kernels, group_size=self.group_size, reference=self.reference)
        return other

    def with_config(self, config: Config) -> Self:
        """A copy with another config, and its mesh."""
        if config.mesh == self.config.mesh:
            return replace(self, config=config)
        target = self.target
        mesh = (
            build_mesh(config.mesh, target.present)
            if target.present
            else abstract_mesh(config.mesh, target.count, target.slices)
        )
        return replace(self, config=config, mesh=mesh)

    def on_devices(self) -> Program:
        """The program to compile. This needs the target's compiler."""
        mesh = build_mesh(self.config.mesh, self.target.devices())
        return Program(self.config, mesh, has_conversations=self.has_conversations, other=self.other)


def shard_bytes(tree: Any) -> int:
    """One device's share of a tree of sharded arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


class StepMemory(NamedTuple):
    """Bytes on one device."""

    weights: int
    optimizer: int
    activations: int  # with all else that lasts only for a step: gradients, gathered weights and scratch

    @property
    def state(self) -> int:
        return self.weights + self.optimizer

    @property
    def peak(self) -> int:
        return sum(self)

    def with_peak(self, peak: int) -> "StepMemory":
        """With the compiler's peak in place of the estimate."""
        return self._replace(activations=peak - self.state)


def estimate_memory(candidate: Candidate) -> StepMemory:
    """Weights and optimizer state are exact. The rest is counted at its peak, the start of the backward pass."""
    model, mesh, how = candidate.config.model, candidate.mesh, candidate.execution
    sizes, itemsize = candidate.sizes, candidate.itemsize
    casts = itemsize * sizes.trained_in_layers if jnp.dtype(candidate.weight_dtype).itemsize > itemsize else 0
    alternates = len(set(candidate.model.kinds)) > 1 + bool(model.dense_layers)
    if alternates and how.scan_layers and not how.matrices_in_place:  # the scan copies even those that it need not cast
        casts = itemsize * model.layers * sizes.in_a_layer // (parts("width", mesh) * mesh.shape["tensor"])
    gradients = itemsize * sizes.trained_in_layers + 4 * (sizes.trained - sizes.trained_in_layers)
    accumulators = 4 * sizes.trained if candidate.micro_batches > 1 else 0

    layer_weights = itemsize * candidate.gathered_in_a_layer
    saved = (2 if how.offloads_activations else model.layers) * _saved_activations(candidate, how.remat)
    if parts("width", mesh) > 1 and not how.scan_layers:  # unrolled layers keep the weights they gather
        saved += model.layers * layer_weights
    # One layer's recomputed activations and its gathered weights, each with their gradients.
    layer_scratch = (1 if how.remat == "none" else 2) * _saved_activations(candidate, "matmuls") + 2 * layer_weights
    # The whole row's keys and values, with their gradients for each half of the queries. Remat gathers them again.
    layer_scratch += 4 * _gathered_keys(candidate)
    saved += model.layers * _gathered_keys(candidate) if how.remat == "none" else 0
    if model.experts:  # every layer's router logits, their softmax and their gradient
        saved += 3 * 4 * model.layers * candidate.tokens_at_once * model.experts
    if model.experts and candidate.backends[0] == "tiles":  # a matrix for each tile, and its float32 gradient
        shards = parts("experts", mesh) * parts("mlp", mesh)
        layer_scratch += (itemsize + 4) * sizes.in_experts / shards
    scratch = max(layer_scratch, _loss_scratch(candidate))
    activations = round(casts + gradients + accumulators + saved + scratch)
    return StepMemory(sizes.weight_bytes, sizes.optimizer_bytes, activations)


def _saved_activations(candidate: Candidate, remat: str) -> float:
    """Bytes that one layer's forward pass saves for its backward pass, under a remat policy."""
    model, tensor, itemsize = candidate.config.model, candidate.mesh.shape["tensor"], candidate.itemsize
    output, projections, between = (features / tensor for features in _attention_features(model))
    attention = itemsize * (model.width + output) + 4 * model.heads / tensor
    qkv = attention + itemsize * (projections + model.width)
    # Along `mesh.expert`, a device has room for all its peers' tokens, since they may all choose its experts.
    peers = parts("experts", candidate.mesh)
    matmuls = qkv + itemsize * peers * candidate.sizes.mlp_outputs / tensor
    # Also the activation function's output, and each norm's before and after its scale, unless that is fused away.
    norms = 0 if candidate.fuses_matmuls or model.norm_position == "after" else 2 * model.width
    norms += 0 if model.norm_position == "before" else 2 * model.width
    none = matmuls + itemsize * (peers * candidate.sizes.mlp_inputs / tensor + norms + between)
    per_token = {"full": itemsize * model.width, "attention": attention, "qkv": qkv, "matmuls": matmuls, "none": none}
    return candidate.tokens_at_once * per_token[remat]


def _gathered_keys(candidate: Candidate) -> float:
    """Bytes of the keys and values that a layer gathers along `mesh.context`."""
    model, context = candidate.config.model, parts("seq", candidate.mesh)
    features = 2 * model.kv_heads * model.head_dim / candidate.mesh.shape["tensor"]
    return candidate.itemsize * candidate.tokens_at_once * context * features if context > 1 else 0


def host_bytes(program: Program) -> int:
    """What `train.offload` keeps in host memory, for each device."""
    if not program.config.train.offload:
        return 0
    candidate = program if isinstance(program, Candidate) else Candidate.of(program, local_target())
    return candidate.sizes.offloaded_bytes + round(_offloaded_activations(candidate))


def _offloaded_activations(candidate: Candidate) -> float:
    how = candidate.execution
    return candidate.config.model.layers * _saved_activations(candidate, how.remat) if how.offloads_activations else 0


def _attention_features(model: ModelConfig) -> tuple[float, ...]:
    """Features a token in attention's output, in its projections, and in what lies between, as means over layers."""
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    gate = queries if model.attention_gate else 0
    softmax = (queries, queries + 2 * keys + gate, 2 * gate + (queries + keys if model.qk_norm else 0))
    if model.attention_interval == 1:
        return softmax
    values = model.delta_value_heads * model.delta_value_dim
    qkv = 2 * model.delta_key_heads * model.delta_key_dim + values
    delta_net = (values, qkv + values, qkv + 2 * values)
    share = model.layers // model.attention_interval / model.layers
    return tuple(share * full + (1 - share) * linear for full, linear in zip(softmax, delta_net, strict=True))


def _loss_scratch(candidate: Candidate) -> float:
    """Bytes of the gathered output head and of one chunk of logits, each with its float32 gradient."""
    model, mesh = candidate.config.model, candidate.mesh.shape
    vocab = model.vocab_size / mesh["tensor"]
    logits = min(candidate.tokens_at_once * vocab / MIN_CHUNKS, MAX_CHUNK_LOGITS)
    head = vocab * model.width
    if candidate.model.head_name not in candidate.trained:  # it has no gradient, and is copied only to gather it
        head *= candidate.itemsize / (candidate.itemsize + 8) if parts("width", candidate.mesh) > 1 else 0
    # A copy of the gradient, laid out for its collective.
    exchanged = 4 * head if parts("width", candidate.mesh) > 1 else 0
    teacher = 0.0
    if candidate.config.objective.teacher and candidate.other:  # its head, its logits and its last hidden states
        teacher = candidate.itemsize * candidate.other.config.width * (vocab + candidate.tokens_at_once) + 4 * logits
    return (candidate.itemsize + 4) * (head + logits) + exchanged + teacher


class SamplingMemory(NamedTuple):
    """The bytes on one device that GRPO's sampling needs beside the state. The step's activations are free by then."""

    weights: int  # a copy of the layers, in the form that decodes fastest
    cache: int
    scratch: int  # with the prompts' own cache, from which that is copied


def sampling_memory(candidate: Candidate) -> SamplingMemory:
    model, mesh, dtype, shape = candidate.model, candidate.mesh, candidate.execution.dtype, candidate.sampling_shape
    params = abstract_params(model, mesh, dtype, candidate.config.lora.quantize)
    config, shards = model.config, parts("batch", mesh)
    weights = shard_bytes([params[name] for name, param in declared(model).items() if is_stacked(param)])
    a_row = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache_shapes(model, 1, shape.slots, dtype)))
    cache, prefilled = (rows * a_row // (shards * parts("heads", mesh)) for rows in (shape.rows, shape.prompts))
    scores = 8 * shape.prompts * shape.chunk * config.heads * shape.slots // mesh.size  # before `cache` exists
    logits = 16 * shape.rows * config.vocab_size  # which every device has whole
    is_head_copied = parts("width", mesh) > 1 or not candidate.config.lora.rank  # gathered, or cast
    head = is_head_copied * candidate.itemsize * config.vocab_size * config.width
    return SamplingMemory(weights, cache, prefilled + max(scores - cache, 0) + logits + head)


def sampling_seconds(candidate: Candidate) -> float:
    """If a completion runs to `objective.max_tokens`. Each token reads the weights and the KV cache."""
    config, target, memory = candidate.config, candidate.target, sampling_memory(candidate)
    rounds = math.ceil(config.train.batch_size / (candidate.sampled_at_once * candidate.sampling_shape.samples))
    fsdp = parts("width", candidate.mesh)
    gathering = _collective_seconds(target, memory.weights * fsdp, fsdp, stride=candidate.mesh.shape["tensor"])
    reading = (memory.weights * fsdp + memory.cache) / target.chip.memory_rate
    return rounds * (config.objective.max_tokens or 0) * max(reading, gathering)


class StepTime(NamedTuple):
    """Seconds in a step. The names are keys in the output of `jaxlm plan --json`."""

    products: float  # matmuls
    memory: float
    fsdp: float  # this and the next four: the collectives along that mesh axis
    tensor: float
    data: float
    expert: float
    context: float
    offload: float  # copies to and from the host

    @property
    def step(self) -> float:
        """FSDP's collectives overlap with the matmuls. Nothing else overlaps."""
        return sum(self) - min(self.products, self.fsdp)


def estimate_time(candidate: Candidate) -> StepTime:
    model, target, remat = candidate.config.model, candidate.target, candidate.execution.remat
    sizes, itemsize, micro_batches = candidate.sizes, candidate.itemsize, candidate.micro_batches
    data, fsdp, tensor = (candidate.mesh.shape[axis] for axis in ("data", "fsdp", "tensor"))
    expert, context = parts("experts", candidate.mesh), parts("seq", candidate.mesh)
    peak = peak_flops(target.chip) or peak_flops(CHIPS["h100"])
    assert peak
    flops = _flops_with_remat(candidate) + _padding_flops(candidate) - _quantized_flops(candidate) / 2

    # A micro-batch reads the weights twice and writes their gradients once, whole but for the split along `tensor`.
    weights = itemsize * (model.layers * candidate.gathered_in_a_layer + model.vocab_size * model.width / tensor)
    weight_traffic = micro_batches * (2 * weights + itemsize * sizes.trained * fsdp * context)
    accumulation = (8 + itemsize) * sizes.trained * micro_batches if micro_batches > 1 else 0
    update = 2 * (4 * sizes.trained + sizes.optimizer_bytes + sizes.offloaded_bytes)
    # Activations are written and read back, whether they are saved or recomputed.
    activations = 2 * micro_batches * model.layers * _saved_activations(candidate, "none")
    if candidate.config.train.quantize != "none":  # each operand is read for its scale, then cast and transposed
        activations *= 2
    if candidate.config.lora.quantize != "none":  # each matmul's kernel is first written out
        activations += micro_batches * weights * (2 if remat in ("none", "matmuls") else 3)
    if candidate.execution.scan_layers:  # a scan zeroes its stacked arrays, and copies into and out of them
        activations += 5 * micro_batches * model.layers * _saved_activations(candidate, remat) + 2 * weight_traffic
    # A layer all-reduces its activations along `tensor` twice in each pass, and once more if it recomputes its matmuls.
    all_reduces = micro_batches * model.layers * (4 if remat in ("none", "matmuls", "qkv") else 5)
    tensor_traffic = 2 * all_reduces * candidate.tokens_at_once * model.width * itemsize
    # As often, it all-gathers or reduce-scatters them along `expert`. The other weights are gathered along it too.
    others = model.layers * (sizes.in_a_layer - sizes.in_experts) + model.vocab_size * model.width
    expert_traffic = expert * tensor_traffic / 2 + 3 * micro_batches * itemsize * others / tensor
    # Keys and values are gathered in each pass, and their gradients scattered. Half the queries go there and back.
    queries = candidate.tokens_at_once * model.heads * model.head_dim * itemsize / tensor
    context_traffic = (
        micro_batches * model.layers * (2 if remat == "none" else 3) * (_gathered_keys(candidate) + queries)
    )
    offloaded = sizes.offloaded_bytes + micro_batches * _offloaded_activations(candidate)
    return StepTime(
        products=flops * candidate.tokens_per_step / target.count / (MATMUL_EFFICIENCY * peak),
        memory=(weight_traffic + accumulation + update + activations) / target.chip.memory_rate,
        fsdp=_collective_seconds(target, weight_traffic, fsdp * context, stride=expert * tensor),
        tensor=_collective_seconds(target, tensor_traffic, tensor, stride=1),
        data=_collective_seconds(target, 2 * 4 * sizes.trained, data, stride=fsdp * expert * context * tensor),
        expert=_collective_seconds(target, expert_traffic, expert, stride=context * tensor),
        context=_collective_seconds(target, context_traffic, context, stride=tensor),
        offload=2 * offloaded / (LINK_EFFICIENCY * target.chip.host_rate),
    )


def _quantized_flops(candidate: Candidate) -> float:
    """FLOPs a token that `train.quantize` runs at twice the rate: those of the projections, recomputation apart."""
    if candidate.config.train.quantize == "none":
        return 0
    sizes, matmuls = candidate.sizes, 2 if candidate.config.lora.rank else 3
    return 2 * matmuls * candidate.config.model.layers * (sizes.in_a_layer - sizes.in_experts)


def _padding_flops(candidate: Candidate) -> float:
    """FLOPs a token that the grouped matmul spends on rows that hold nothing."""
    model, peers = candidate.config.model, parts("experts", candidate.mesh)
    if not model.experts:
        return 0
    # Each expert wastes about a tile. Two back ends also multiply the rows that are kept for other devices' experts.
    rows = {"hopper": peers, "tiles": 1.5 * peers}.get(candidate.backends[0], 1) - 1
    rows += 128 * model.experts / (peers * candidate.tokens_at_once * model.experts_per_token)
    return 6 * rows * model.layers * candidate.sizes.in_experts * model.experts_per_token / model.experts


def _flops_with_remat(candidate: Candidate) -> float:
    """FLOPs a token, recomputation included."""
    model, sizes, seq_len = candidate.config.model, candidate.sizes, candidate.config.data.seq_len
    remat = candidate.execution.remat
    if remat == "none":
        return sizes.flops.masked
    # The backward pass does not need the output of a layer's last matmul.
    matmuls = 2 * model.layers * (sizes.used_in_a_layer - sizes.mlp_inputs * model.width)
    keys = sum(min(window or seq_len, seq_len / 2) for window in model.windows) / len(model.windows)
    attention = 4 * (model.layers // model.attention_interval) * model.heads * model.head_dim * keys
    mlp = 2 * model.layers * model.width * sizes.mlp_outputs
    recomputed = {"matmuls": 0, "qkv": mlp, "attention": matmuls, "full": matmuls + attention}[remat]
    return sizes.flops.masked * (1 + _REMAT_OVERHEAD) + recomputed


def _collective_seconds(target: Target, size: float, devices: int, stride: int) -> float:
    """To all-gather or reduce-scatter `size` bytes among `devices` that lie `stride` apart. An all-reduce does both."""
    near = max(1, min(devices, target.count // target.slices // stride))  # those in one slice or node
    # A TPU sends along as many axes of its grid as the group fills, and both ways around those that are rings.
    links, left = 0, near
    for length, is_ring in sorted(zip(target.grid, target.rings, strict=True), reverse=True):
        if left > 1 and length > 1:
            links += 2 if is_ring and left >= length else 1
            left = math.ceil(left / length)
    within = size * (1 - 1 / near) / (target.chip.link_rate * max(links, 1))
    across = size * (1 / near - 1 / devices) / target.chip.network_rate
    return (within + across) / LINK_EFFICIENCY
