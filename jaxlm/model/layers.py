"""A transformer block and its parts. Activations are [batch, seq, width] unless a shape is given."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxlm.config import ModelConfig
from jaxlm.kernels.ops import matmul, normalize, swiglu
from jaxlm.kernels.quantized_matmul import QUANTIZED_MATMULS
from jaxlm.model.quantization import Quantized, dequantizing
from jaxlm.model.remat import MATMULS, PROJECTIONS
from jaxlm.model.rope import Rotate
from jaxlm.model.weights import Axis, ModuleT, as_stored, weight
from jaxlm.parallel.sharding import constrain, mesh_axes, parts, spec, token_axes


def _clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """gpt-oss's, in float32."""
    clamped = jnp.minimum(gate.astype(jnp.float32), 7)
    return (clamped * jax.nn.sigmoid(1.702 * clamped) * (jnp.clip(up.astype(jnp.float32), -7, 7) + 1)).astype(up.dtype)


ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    "swiglu": swiglu,
    "geglu": lambda gate, up: jax.nn.gelu(gate, approximate=True) * up,
    "clamped_swiglu": _clamped_swiglu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
"""The function for each `model.activation`. One whose name ends in `glu` is gated: it takes `(gate, up)`."""

Attend = Callable[..., jax.Array]
"""Causal attention: `attend(q, k, v)` takes q [batch, seq, heads, head_dim] and k, v [batch, seq, kv_heads, head_dim],
and returns an array like q. It applies the masks and the KV cache. Keywords: `sinks`, and `AttentionSpec` fields."""

Aux = dict[str, jax.Array]
"""A block's extra results, [batch, seq] each. `loss` is added to each token's training loss. The rest are metrics."""


class Block(nnx.Module):
    """One layer: attention and an MLP, each with a residual connection, and a norm before it, after it, or both."""

    def __init__(self, config: ModelConfig) -> None:
        def norm(position: str) -> Any:
            return Norm(config, config.width) if config.norm_position in (position, "both") else None

        # `block_groups` may put `GatedDeltaNet` and `Experts` in the place of these two.
        self.attention: Any = Attention(config)
        self.mlp: Any = MLP(config)
        self.attention_norm, self.attention_post_norm = norm("before"), norm("after")
        self.mlp_norm, self.mlp_post_norm = norm("before"), norm("after")
        self.parallel, self.residual_scale = config.parallel_residual, config.residual_scale

    def __call__(self, x: jax.Array, rotate: Rotate, attend: Attend) -> tuple[jax.Array, Aux]:
        y = self.attention(_normed(self.attention_norm, x), rotate, attend)
        attended = x + scaled(_normed(self.attention_post_norm, y), self.residual_scale)
        y, aux = self._feed_forward(_normed(self.mlp_norm, x if self.parallel else attended))
        return attended + scaled(_normed(self.mlp_post_norm, y), self.residual_scale), aux

    def _feed_forward(self, x: jax.Array) -> tuple[jax.Array, Aux]:
        y = self.mlp(x)
        return y if isinstance(y, tuple) else (y, {})  # experts also return their routing


class Attention(nnx.Module):
    """Grouped-query self-attention with rotary position embeddings."""

    def __init__(self, config: ModelConfig) -> None:
        width = ("width", config.width)
        queries = ("heads", config.heads * config.head_dim)
        keys = ("heads", config.kv_heads * config.head_dim)
        std, bias = input_std(config), config.attention_bias != "none"
        self.q = Linear(width, queries, std, bias)
        self.k = Linear(width, keys, std, bias)
        self.v = Linear(width, keys, std, bias)
        self.o = Linear(queries, width, output_std(config), config.attention_bias == "all")
        self.output_gate = Linear(width, queries, std, bias) if config.attention_gate else None
        self.norms_all_heads = config.qk_norm == "all_heads"
        self.q_norm = Norm(config, queries[1] if self.norms_all_heads else config.head_dim) if config.qk_norm else None
        self.k_norm = Norm(config, keys[1] if self.norms_all_heads else config.head_dim) if config.qk_norm else None
        self.sinks = weight(("heads", config.heads), role="bias") if config.attention_sinks else None
        self.head_dim, self.options = config.head_dim, tuple(score_options(config).items())
        self.fused: Any = nnx.data(None)  # replaces q, k, v and the gate: see `fusion.py`

    def __call__(self, x: jax.Array, rotate: Rotate, attend: Attend) -> jax.Array:
        projections = (self.q, self.k, self.v, self.output_gate)
        outputs = self.fused.project(x) if self.fused else [project(x) for project in projections if project]
        q, k, v, *gate = (checkpoint_name(y, PROJECTIONS).reshape(*x.shape[:2], -1, self.head_dim) for y in outputs)
        q, k = self._qk_normed(self.q_norm, q), self._qk_normed(self.k_norm, k)
        options = dict(self.options) | ({} if self.sinks is None else {"sinks": self.sinks[...]})
        y = attend(rotate(q), rotate(k), v, **options)
        if gate:
            y *= jax.nn.sigmoid(gate[0])
        return checkpoint_name(self.o(y.reshape(*x.shape[:2], -1)), PROJECTIONS)

    def _qk_normed(self, norm: "Norm | None", x: jax.Array) -> jax.Array:
        return _normed(norm, jax.lax.collapse(x, 2)).reshape(x.shape) if self.norms_all_heads else _normed(norm, x)


def score_options(config: ModelConfig) -> dict[str, Any]:
    """The fields of `AttentionSpec` that the config sets for every layer."""
    options = {"scale": config.attention_scale, "soft_cap": config.attention_soft_cap}
    return {name: value for name, value in options.items() if value}


class MLP(nnx.Module):
    """The feed-forward network, which has a gate if `model.activation` takes one."""

    def __init__(self, config: ModelConfig) -> None:
        width, hidden = ("width", config.width), ("mlp", config.mlp_width)
        self.gate = Linear(width, hidden, input_std(config), config.mlp_bias) if config.has_gated_mlp else None
        self.up = Linear(width, hidden, input_std(config), config.mlp_bias)
        self.down = Linear(hidden, width, output_std(config), config.mlp_bias)
        self.activation = ACTIVATIONS[config.activation]
        self.fused: Any = nnx.data(None)  # replaces gate and up

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.fused.project(x) if self.fused else [project(x) for project in (self.gate, self.up) if project]
        return self.down(activate(self.activation, hidden))


class Linear(nnx.Module):
    """A projection, made of parts that can each be replaced: a stored kernel, a matmul and an optional adapter.

    `inputs` and `outputs` are each a logical axis and a size. The kernel starts as normal noise of size `std`.
    A custom block may replace the kernel with a module, whose `kernel[...]` gives what `matmul` takes.
    """

    def __init__(self, inputs: Axis, outputs: Axis, std: float, bias: bool = False) -> None:
        self.kernel = weight(inputs, outputs, role="matrix", std=std)
        self.bias = weight(outputs, role="bias") if bias else None
        self.matmul: Callable[..., jax.Array] = matmul
        self.adapter: Any = nnx.data(None)  # its output is added to the projection's: see `lora.py`
        self.inputs, self.outputs = inputs, outputs
        self.output_axis = None if outputs[0] == "width" else outputs[0]

    def __call__(self, x: jax.Array) -> jax.Array:
        change = None if self.adapter is None else self.adapter(x)
        if isinstance(kernel := as_stored(self.kernel), Quantized):
            gathered = (None if self.inputs[0] == "width" else self.inputs[0], self.output_axis)
            y = dequantizing(self.matmul, gathered, x, kernel)
        else:
            y = self.matmul(x, kernel)
        y = constrain(y, "batch", "seq", self.output_axis)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        return checkpoint_name(y if change is None else y + change, MATMULS)  # or remat would save both terms


def with_quantized_matmuls(model: ModuleT, kind: str) -> ModuleT:
    """`model` for `train.quantize`: a copy whose projections multiply in that type, unless they have their own way."""
    if kind == "none":
        return model
    for _, module in nnx.iter_modules(model := nnx.clone(model)):
        if isinstance(module, Linear) and module.matmul is matmul:
            module.matmul = QUANTIZED_MATMULS[kind]
    return model


class Norm(nnx.Module):
    """RMSNorm over the last axis or, with `model.norm=layer`, LayerNorm with a bias."""

    def __init__(self, config: ModelConfig, size: int) -> None:
        self.is_zero_centered = config.norm == "zero_centered_rms"
        self.scale = weight((None, size), role="norm", mean=0.0 if self.is_zero_centered else 1.0)
        self.bias = weight((None, size), role="norm") if config.norm == "layer" else None
        self.eps = config.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        return normalize(x, None if scale is None else self.gain(scale), bias, self.eps)

    def gain(self, scale: jax.Array) -> jax.Array:
        """What the norm multiplies by, from its weight. In bfloat16, adding 1 would round most of a small one away."""
        return 1 + scale.astype(jnp.float32) if self.is_zero_centered else scale


def _normed(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


def activate(function: Callable[..., jax.Array], hidden: Sequence[jax.Array]) -> jax.Array:
    """The backward pass keeps only `hidden`, and not several intermediates as large. `swiglu` sees to that itself."""
    return (function if function is swiglu else jax.checkpoint(function, prevent_cse=False))(*hidden)


def scaled(x: jax.Array, scale: float) -> jax.Array:
    return x if scale == 1 else x * scale


def embed(table: jax.Array, tokens: jax.Array, dtype: Any) -> jax.Array:
    """The rows of the embedding table [vocab, width] for `tokens` [batch, seq]."""

    context = mesh_axes(token_axes(tokens)[1])

    def look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
        rows = table[tokens].astype(dtype)
        # XLA can trade columns for the batch by itself, but not for the sequence as well.
        return jax.lax.all_to_all(rows, context, split_axis=1, concat_axis=2, tiled=True) if context else rows

    # Each device looks up all the tokens in its own columns. Left to partition this, XLA aborts within a
    # `shard_map`, and elsewhere gathers the tokens twice.
    if parts("width") > 1 or jax.sharding.get_abstract_mesh().manual_axes:
        left = tuple(name for name in mesh_axes("width") if name not in context)
        columns, rows = spec(None, "width"), jax.P(None, context or None, left)
        look_up = jax.shard_map(look_up, in_specs=(columns, spec()), out_specs=rows, check_vma=False)
    return constrain(look_up(table, tokens), "batch", "seq", None)


def embedding_std(config: ModelConfig) -> float:
    """The initial size of the embeddings and the head: GPT-NeoX's `small_init`."""
    return math.sqrt(2 / (5 * config.width))


def input_std(config: ModelConfig) -> float:
    """The initial size of projections that read the residual stream."""
    return config.init_scale * embedding_std(config)


def output_std(config: ModelConfig) -> float:
    """The initial size of projections into the residual stream: LitGPT's, which is half of GPT-NeoX's `wang_init`."""
    return 1 / (math.sqrt(config.width) * config.layers)
