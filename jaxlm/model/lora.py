"""Low-rank adapters: a projection's output gains `scale * x @ lora_a @ lora_b`."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlm.config import LoraConfig, ModelConfig
from jaxlm.kernels.matmul import matmul
from jaxlm.model.transformer import Linear, Transformer
from jaxlm.model.weights import declared, weight
from jaxlm.parallel.sharding import constrain

A, B = "lora_a", "lora_b"


class LoraLinear(Linear):
    """Takes the place of a `Linear` in the stacked blocks, and keeps the names of its weights."""

    def __init__(self, base: Linear, rank: int, scale: float, dropout: float) -> None:
        self.kernel, self.bias, self.output_axis = base.kernel, base.bias, base.output_axis
        layers, inputs, outputs = zip(base.kernel.axes, base.kernel.shape, strict=True)
        self.lora_a = weight(layers, inputs, (None, rank), role="adapter", std=1 / math.sqrt(3 * inputs[1]))  # as PEFT
        self.lora_b = weight(layers, (None, rank), outputs, role="adapter")
        self.scale, self.dropout = scale, dropout
        self.keys: Any = nnx.data(None)  # [layers, batch] in training: see `seed_dropout`

    def __call__(self, x: jax.Array) -> jax.Array:
        seen = x
        if self.keys is not None:
            kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.dropout, x.shape[1:]))(self.keys)
            seen = jnp.where(kept, x / (1 - self.dropout), 0)
        narrow = constrain(self.scale * matmul(seen, self.lora_a[...].astype(x.dtype)), "batch", None, None)
        return super().__call__(x) + matmul(narrow, self.lora_b[...].astype(x.dtype))


def with_adapters(config: ModelConfig, ranks: Mapping[str, int], scale: float, dropout: float = 0.0) -> Transformer:
    """A model with an adapter on each projection that `ranks` names, such as `q` or `down`."""
    model = Transformer(config)
    for name, rank in ranks.items():
        owner = model.blocks.attention if hasattr(model.blocks.attention, name) else model.blocks.mlp
        setattr(owner, name, LoraLinear(getattr(owner, name), rank, scale, dropout))
    return model


def model_to_train(config: ModelConfig, lora: LoraConfig) -> Transformer:
    if not lora.rank:
        return Transformer(config)
    return with_adapters(config, dict.fromkeys(lora.resolved(config).targets, lora.rank), lora.scale, lora.dropout)


def is_adapter(name: str) -> bool:
    return name.endswith((A, B))


def trained_names(model: Transformer, lora: LoraConfig) -> list[str]:
    """The weights that train. The rest are frozen."""
    head = "embedding" if model.config.tie_embeddings else "head"
    marks = {"norms": "norm.", "embeddings": "embedding", "head": head}
    chosen = [marks[part] for part in lora.also_train]
    return [name for name in declared(model) if not lora.rank or is_adapter(name) or any(m in name for m in chosen)]


def seed_dropout(model: Transformer, key: jax.Array, rows: jax.Array) -> None:
    """Switches dropout on in a bound model. A row's masks follow from its number in the global batch."""
    fold_each = jax.vmap(jax.random.fold_in, (None, 0))
    for path, linear in nnx.iter_modules(model):
        if isinstance(linear, LoraLinear) and linear.dropout:
            own = jax.random.fold_in(key, zlib.crc32(str(path[-1]).encode()))
            linear.keys = jax.vmap(fold_each, (0, None))(fold_each(own, jnp.arange(model.config.layers)), rows)


def adapted_kernels(adapter: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name of each kernel that `adapter` changes, and its two matrices."""
    for name in sorted(adapter):
        if name.endswith(A):
            module = name.removesuffix(A)
            yield f"{module}kernel", adapter[name], adapter[module + B]


def merge(kernel: jax.Array, a: jax.Array, b: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`kernel + a @ b`, summed in float32; then the squared norms of what rounding takes from `a @ b`, and of it."""

    def rounded(x: jax.Array) -> jax.Array:  # the compiler is free to skip a cast there and back
        return jax.lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)

    def layer(weights: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        before, change = weights[0].astype(jnp.float32), jnp.matmul(*weights[1:], precision="highest")
        after = rounded(before + change)
        return after.astype(dtype), jnp.sum((after - rounded(before) - change) ** 2), jnp.sum(change**2)

    after, errors, changes = jax.lax.map(layer, (kernel, a, b))
    return after, errors.sum(), changes.sum()
