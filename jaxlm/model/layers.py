"""A transformer block and its parts. Activations are [batch, seq, width] unless a shape is given."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxlm._compat import is_cudnn_forward
from jaxlm.config import ModelConfig
from jaxlm.kernels.attention import RESULTS
from jaxlm.kernels.ops import matmul, normalize, swiglu
from jaxlm.model.weights import Axis, weight
from jaxlm.parallel.sharding import constrain, parts, spec

ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    "swiglu": swiglu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
"""The function for each `model.activation`. One whose name ends in `glu` is gated: it takes `(gate, up)`."""

Attend = Callable[..., jax.Array]
"""Causal attention: `attend(q, k, v)` takes q [batch, seq, heads, head_dim] and k, v [batch, seq, kv_heads, head_dim],
and returns an array like q. It applies the masks and the KV cache. Keywords: `sinks`, and `AttentionSpec` fields."""

Aux = dict[str, jax.Array]
"""A block's extra results, [batch, seq] each. `loss` is added to each token's training loss. The rest are metrics."""

_PROJECTIONS = "qkv"  # the `checkpoint_name` of the outputs of attention's four projections
GROUPED = "grouped"  # and of the outputs of the experts' grouped matmuls
ROUTING = "routing"  # and of the router's choices, which a recomputation must not change
_policies = jax.checkpoint_policies
_ATTENTION = _policies.save_from_both_policies(_policies.save_only_these_names(RESULTS, ROUTING), is_cudnn_forward)
_MATMULS = _policies.save_from_both_policies(
    _policies.dots_with_no_batch_dims_saveable, _policies.save_only_these_names(GROUPED)
)
REMAT_POLICIES = {
    "matmuls": _policies.save_from_both_policies(_MATMULS, _ATTENTION),
    "qkv": _policies.save_from_both_policies(_policies.save_only_these_names(_PROJECTIONS), _ATTENTION),
    "attention": _ATTENTION,
    "full": _policies.save_only_these_names(ROUTING),
}
"""What a block saves for the backward pass under each `train.remat`. It recomputes the rest."""


class Block(nnx.Module):
    """One layer: attention and an MLP, each after a norm and with a residual connection."""

    def __init__(self, config: ModelConfig) -> None:
        self.attention_norm = Norm(config, config.width)
        self.attention = Attention(config)
        self.mlp_norm = Norm(config, config.width)
        self.mlp: Any = MLP(config)  # `block_groups` may put `Experts` in its place
        self.parallel = config.parallel_residual

    def __call__(self, x: jax.Array, rotate: "Rotation", attend: Attend) -> tuple[jax.Array, Aux]:
        attended = x + self.attention(self.attention_norm(x), rotate, attend)
        y, aux = self._feed_forward(self.mlp_norm(x if self.parallel else attended))
        return attended + y, aux

    def _feed_forward(self, x: jax.Array) -> tuple[jax.Array, Aux]:
        y = self.mlp(x)
        return y if isinstance(y, tuple) else (y, {})  # experts also return their routing


class Attention(nnx.Module):
    """Grouped-query self-attention with rotary position embeddings."""

    def __init__(self, config: ModelConfig) -> None:
        width = ("width", config.width)
        queries = ("heads", config.heads * config.head_dim)
        keys = ("heads", config.kv_heads * config.head_dim)
        self.q = Linear(width, queries, input_std(config), config.attention_bias != "none")
        self.k = Linear(width, keys, input_std(config), config.attention_bias != "none")
        self.v = Linear(width, keys, input_std(config), config.attention_bias != "none")
        self.o = Linear(queries, width, output_std(config), config.attention_bias == "all")
        self.q_norm = Norm(config, config.head_dim) if config.qk_norm else None
        self.k_norm = Norm(config, config.head_dim) if config.qk_norm else None
        self.head_dim = config.head_dim
        self.fused: Any = nnx.data(None)  # replaces q, k and v: see `fusion.py`

    def __call__(self, x: jax.Array, rotate: "Rotation", attend: Attend) -> jax.Array:
        qkv = self.fused.project(x) if self.fused else [self.q(x), self.k(x), self.v(x)]
        q, k, v = (checkpoint_name(y, _PROJECTIONS).reshape(*x.shape[:2], -1, self.head_dim) for y in qkv)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return checkpoint_name(self.o(attend(rotate(q), rotate(k), v).reshape(*x.shape[:2], -1)), _PROJECTIONS)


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
        return self.down(self.activation(*hidden))


class Linear(nnx.Module):
    """A projection, made of parts that can each be replaced: a stored kernel, a matmul and an optional adapter.

    `inputs` and `outputs` are each a logical axis and a size. The kernel starts as normal noise of size `std`.
    A quantized kernel is a module of several weights, whose `kernel[...]` gives what `matmul` takes.
    """

    def __init__(self, inputs: Axis, outputs: Axis, std: float, bias: bool = False) -> None:
        self.kernel = weight(inputs, outputs, role="matrix", std=std)
        self.bias = weight(outputs, role="bias") if bias else None
        self.matmul = matmul
        self.adapter: Any = nnx.data(None)  # its output is added to the projection's: see `lora.py`
        self.inputs, self.outputs = inputs, outputs
        self.output_axis = None if outputs[0] == "width" else outputs[0]

    def __call__(self, x: jax.Array) -> jax.Array:
        change = None if self.adapter is None else self.adapter(x)
        y = constrain(self.matmul(x, self.kernel[...]), "batch", "seq", self.output_axis)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        return y if change is None else y + change


class Norm(nnx.Module):
    """RMSNorm over the last axis or, with `model.norm=layer`, LayerNorm with a bias."""

    def __init__(self, config: ModelConfig, size: int) -> None:
        self.scale = weight((None, size), role="norm", mean=1.0)
        self.bias = weight((None, size), role="norm") if config.norm == "layer" else None
        self.eps = config.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        return normalize(x, scale, bias, self.eps)


class Rotation(NamedTuple):
    """Rotary position embeddings (RoPE), laid out as in `transformers`: dimension i pairs with i + rope_dim / 2."""

    cos: jax.Array  # [batch, seq, 1, rope_dim], always float32: bfloat16 cannot tell late positions apart
    sin: jax.Array  # negated in the first half

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates the first `rope_dim` of each head in [batch, seq, heads, head_dim]."""
        size = self.cos.shape[-1]
        turning = x[..., :size].astype(jnp.float32)
        turned = (turning * self.cos + jnp.roll(turning, size // 2, -1) * self.sin).astype(x.dtype)
        return turned if size == x.shape[-1] else jnp.concatenate([turned, x[..., size:]], -1)


def rotation(config: ModelConfig, positions: jax.Array) -> Rotation:
    angles = positions[:, :, None, None].astype(jnp.float32) * _rope_frequencies(config).astype(np.float32)
    gain = 1 + 0.1 * math.log(max(config.rope_factor, 1)) if config.rope_scaling == "yarn" else 1
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    # The barrier stops the compiler from fusing the sines into every layer and head that reads them.
    return Rotation(*jax.lax.optimization_barrier((jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1))))


def _rope_frequencies(config: ModelConfig) -> np.ndarray:
    pairs = np.arange(config.rope_dim // 2)
    plain = config.rope_theta ** -(pairs / len(pairs))
    if config.rope_scaling == "none":
        return plain
    if config.rope_scaling == "linear":
        return plain / config.rope_factor

    # Both other methods slow the frequencies that turn rarely in the original context, and keep the fast ones.
    turns = plain * config.rope_original_length / math.tau
    slow, fast = config.rope_slow_turns, config.rope_fast_turns
    if config.rope_scaling == "llama3":
        slowed = np.interp(turns, [slow, fast], [1, 0])
    else:  # YaRN's ramp is linear in the pair's index, between whole indices
        first, last = (len(pairs) * math.log(turns[0] / limit, config.rope_theta) for limit in (fast, slow))
        first, last = max(math.floor(first), 0), min(math.ceil(last), config.rope_dim - 1)
        slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    return plain * (1 - slowed + slowed / config.rope_factor)


def embed(table: jax.Array, tokens: jax.Array, dtype: Any) -> jax.Array:
    """The rows of the embedding table [vocab, width] for `tokens` [batch, seq]."""

    def look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
        return table[tokens].astype(dtype)

    # Each device looks up all the tokens in its own columns. Left to partition this, XLA aborts within a
    # `shard_map`, and elsewhere gathers the tokens twice.
    if parts("width") > 1 or jax.sharding.get_abstract_mesh().manual_axes:
        columns, rows = spec(None, "width"), spec(None, None, "width")
        look_up = jax.shard_map(look_up, in_specs=(columns, spec()), out_specs=rows, check_vma=False)
    return constrain(look_up(table, tokens), "batch", "seq", None)


def input_std(config: ModelConfig) -> float:
    """The initial size of embeddings and of projections that read the residual stream: GPT-NeoX's `small_init`."""
    return math.sqrt(2 / (5 * config.width))


def output_std(config: ModelConfig) -> float:
    """The initial size of projections into the residual stream: LitGPT's, which is half of GPT-NeoX's `wang_init`."""
    return 1 / (math.sqrt(config.width) * config.layers)
