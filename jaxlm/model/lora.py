"""LoRA, low-rank adapters: a projection's output gains `scale * x @ lora_a @ lora_b`."""

import collections
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlm.config import LoraConfig, ModelConfig
from jaxlm.config.sections import Target
from jaxlm.errors import InputError, refuse
from jaxlm.kernels.ops import matmul
from jaxlm.model.layers import Linear
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import declared, weight
from jaxlm.parallel.sharding import constrain

A, B = "lora_a", "lora_b"


class Lora(nnx.Module):
    """The adapter of a `Linear` in a group of stacked blocks. `label` sets its dropout masks apart from others'."""

    def __init__(self, base: Linear, rank: int, scale: float, dropout: float, label: str) -> None:
        stored = next(iter(declared(base).values()))  # a quantized kernel has several, each with a layer axis
        layers, inputs, outputs = ("layers", stored.shape[0]), base.inputs, base.outputs
        std = 1 / math.sqrt(3 * inputs[1])  # that of PEFT's initialisation
        self.lora_a = weight(layers, inputs, (None, rank), role="adapter", std=std)
        self.lora_b = weight(layers, (None, rank), outputs, role="adapter")
        self.scale, self.dropout, self.label, self.layers = scale, dropout, label, layers[1]
        self.keys: Any = nnx.data(None)  # [layers, batch] in training: see `seed_dropout`

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.keys is not None:
            kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.dropout, x.shape[1:]))(self.keys)
            x = jnp.where(kept, x / (1 - self.dropout), 0)
        narrow = constrain(self.scale * matmul(x, self.lora_a[...].astype(x.dtype)), "batch", "seq", None)
        return matmul(narrow, self.lora_b[...].astype(x.dtype))


def model_to_train(config: ModelConfig, lora: LoraConfig) -> Transformer:
    if not lora.rank:
        return Transformer(config)
    return with_adapters(config, dict.fromkeys(lora.resolved(config).targets, lora.rank), lora.scale, lora.dropout)


def with_adapters(config: ModelConfig, ranks: Mapping[str, int], scale: float, dropout: float = 0.0) -> Transformer:
    """A model with an adapter on every `Linear` whose name is in `ranks`: `q`, or in full, `blocks.attention.q`."""
    model = Transformer(config)
    linears = collections.defaultdict(list)
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Linear):
            linears[path[-1]].append(module)
            linears[".".join(map(str, path))].append(module)
    if missing := [name for name in ranks if name not in linears]:
        usable = ", ".join(name for name in get_args(Target) if name in linears)
        fix = f"set lora.targets to some of {usable}" if usable else "name its projections so, or train without LoRA"
        raise InputError(f"lora.targets: {config.block} has no jaxlm.extend.Linear named {', '.join(missing)}; {fix}")
    for name, rank in ranks.items():
        for number, linear in enumerate(linears[name]):
            linear.adapter = Lora(linear, rank, scale, dropout, label=f"{name}{number or ''}")
    return model


def trained_names(model: Transformer, lora: LoraConfig) -> list[str]:
    """The names of the weights that train. The rest are frozen."""
    weights = declared(model)
    roles = ("adapter", "norm") if "norms" in lora.also_train else ("adapter",)
    tables = [{"embeddings": "embedding", "head": model.head_name}.get(part) for part in lora.also_train]
    trained = [name for name, param in weights.items() if not lora.rank or param.role in roles or name in tables]
    refuse(
        f"{name} is stored as {weights[name].dtype}, which cannot be trained; "
        "declare it as float32 or bfloat16, or keep it frozen under a LoRA adapter"
        for name in trained
        if weights[name].dtype not in (jnp.float32, jnp.bfloat16)
    )
    return trained


def seed_dropout(model: Transformer, key: jax.Array, rows: jax.Array) -> None:
    """Switches dropout on in a bound model. A row's masks depend only on `key` and its number in the global batch."""
    fold_each = jax.vmap(jax.random.fold_in, (None, 0))
    for _, adapter in nnx.iter_modules(model):
        if isinstance(adapter, Lora) and adapter.dropout:
            own = jax.random.fold_in(key, zlib.crc32(adapter.label.encode()))
            adapter.keys = jax.vmap(fold_each, (0, None))(fold_each(own, jnp.arange(adapter.layers)), rows)


def is_adapter(name: str) -> bool:
    """Whether a stored weight is a LoRA matrix, for where there is no model to ask."""
    return name.endswith((A, B))


def adapted_kernels(adapter: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name of each kernel that `adapter` changes, and its two matrices."""
    for name in sorted(adapter):
        if name.endswith(A):
            module = name.removesuffix(A)
            yield f"{module}kernel", adapter[name], adapter[module + B]


def merge(kernel: jax.Array, a: jax.Array, b: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Merges an adapter into its kernel, in float32, and rounds the result to `dtype`.

    Returns `kernel + a @ b`, the squared norm of what that rounding loses of `a @ b`, and the squared norm of `a @ b`.
    """

    def rounded(x: jax.Array) -> jax.Array:  # the compiler is free to skip a cast there and back
        return jax.lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)

    def layer(weights: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        before, change = weights[0].astype(jnp.float32), jnp.matmul(*weights[1:], precision="highest")
        after = rounded(before + change)
        return after.astype(dtype), jnp.sum((after - rounded(before) - change) ** 2), jnp.sum(change**2)

    after, errors, changes = jax.lax.map(layer, (kernel, a, b))
    return after, errors.sum(), changes.sum()
