"""A decoder-only transformer. Activations are [batch, seq, width] unless a shape is given."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxlm._compat import is_cudnn_forward
from jaxlm.config import ModelConfig
from jaxlm.config.sections import Remat
from jaxlm.kernels.attention import RESULTS, Kernel, attend
from jaxlm.kernels.elementwise import normalize, swiglu
from jaxlm.kernels.matmul import matmul
from jaxlm.model.rope import Rotation, rotation
from jaxlm.model.weights import Axis, stacked, weight
from jaxlm.parallel.sharding import constrain, parts, spec

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""From q [batch, seq, heads, head_dim] and k, v [batch, seq, kv_heads, head_dim] to an array like q."""
Aux = dict[str, jax.Array]
"""A block's extra results. `loss`, [batch, seq], is added to each token's training loss. The rest are metrics."""

_PROJECTIONS = "qkv"  # the `checkpoint_name` of the outputs of attention's four projections


@dataclass(frozen=True)
class Execution:
    """How the forward pass is computed. Beyond rounding, none of it changes the result."""

    dtype: Any
    kernel: Kernel
    packed: bool  # whether a row can hold documents that must not see each other
    remat: Remat = "none"
    scan_layers: bool = True


class Linear(nnx.Module):
    def __init__(self, inputs: Axis, outputs: Axis, std: float, bias: bool) -> None:
        self.kernel = weight(inputs, outputs, role="matrix", std=std)
        self.bias = weight(outputs, role="bias") if bias else None
        self.output_axis = None if outputs[0] == "width" else outputs[0]

    def __call__(self, x: jax.Array) -> jax.Array:
        y = constrain(matmul(x, self.kernel[...]), "batch", None, self.output_axis)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class Norm(nnx.Module):
    """RMSNorm, or LayerNorm, which also removes the mean and adds a bias."""

    def __init__(self, config: ModelConfig, size: int) -> None:
        self.scale = weight((None, size), role="norm", mean=1.0)
        self.bias = weight((None, size), role="norm") if config.norm == "layer" else None
        self.eps = config.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        return normalize(x, scale, bias, self.eps)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        width = ("width", config.width)
        queries = ("heads", config.heads * config.head_dim)
        keys = ("heads", config.kv_heads * config.head_dim)
        self.q = Linear(width, queries, _input_std(config), config.attention_bias != "none")
        self.k = Linear(width, keys, _input_std(config), config.attention_bias != "none")
        self.v = Linear(width, keys, _input_std(config), config.attention_bias != "none")
        self.o = Linear(queries, width, _output_std(config), config.attention_bias == "all")
        self.q_norm = Norm(config, config.head_dim) if config.qk_norm else None
        self.k_norm = Norm(config, config.head_dim) if config.qk_norm else None
        self.head_dim = config.head_dim
        self.fused: Any = nnx.data(None)  # takes the place of q, k and v: see `fusion.py`

    def __call__(self, x: jax.Array, rotate: Rotation, attend: Attend) -> jax.Array:
        qkv = self.fused.project(x) if self.fused else [self.q(x), self.k(x), self.v(x)]
        q, k, v = (checkpoint_name(y, _PROJECTIONS).reshape(*x.shape[:2], -1, self.head_dim) for y in qkv)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return checkpoint_name(self.o(attend(rotate(q), rotate(k), v).reshape(*x.shape[:2], -1)), _PROJECTIONS)


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        width, hidden = ("width", config.width), ("mlp", config.mlp_width)
        gated = config.activation == "swiglu"
        self.gate = Linear(width, hidden, _input_std(config), config.mlp_bias) if gated else None
        self.up = Linear(width, hidden, _input_std(config), config.mlp_bias)
        self.down = Linear(hidden, width, _output_std(config), config.mlp_bias)
        self.activation = config.activation
        self.fused: Any = nnx.data(None)  # takes the place of gate and up

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.fused.project(x) if self.fused else [project(x) for project in (self.gate, self.up) if project]
        if self.activation == "swiglu":
            return self.down(swiglu(*hidden))
        return self.down(jax.nn.gelu(hidden[0], approximate=self.activation == "gelu_tanh"))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.attention_norm = Norm(config, config.width)
        self.attention = Attention(config)
        self.mlp_norm = Norm(config, config.width)
        self.mlp = MLP(config)
        self.parallel = config.parallel_residual

    def __call__(self, x: jax.Array, rotate: Rotation, attend: Attend) -> tuple[jax.Array, Aux]:
        attended = x + self.attention(self.attention_norm(x), rotate, attend)
        return attended + self.mlp(self.mlp_norm(x if self.parallel else attended)), {}


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        table = (("vocab", config.vocab_size), ("width", config.width))
        self.config = config
        self.embedding = weight(*table, role="embedding", std=_input_std(config))
        self.blocks = stacked(Block(config), config.layers)
        self.norm = Norm(config, config.width)
        self.head = None if config.tie_embeddings else weight(*table, role="embedding", std=_input_std(config))

    def __call__(
        self, tokens: jax.Array, segments: jax.Array, positions: jax.Array, how: Execution
    ) -> tuple[jax.Array, Aux]:
        """The last hidden states, and each entry of the blocks' `Aux` stacked over layers: [layers, ...]."""
        rotate, windows = rotation(self.config, positions), self.config.windows
        attention = functools.partial(attend, how.kernel, segments=segments if how.packed else None)

        def layer(x: jax.Array, block: Block, window: int) -> tuple[jax.Array, Aux]:
            return block(x, rotate, functools.partial(attention, window=window))

        if how.remat != "none":
            # Outside a loop, the compiler would merge the recomputation with the forward pass, unless x is hidden.
            hides = not how.scan_layers and (True, False)
            layer = jax.checkpoint(layer, policy=_KEPT[how.remat], prevent_cse=hides, static_argnums=2)

        def layers(x: jax.Array, blocks: list[Block]) -> tuple[jax.Array, Aux]:
            auxes = []
            for block, window in zip(blocks, itertools.cycle(windows)):
                x, aux = layer(x, block, window)
                auxes.append(aux)
            return x, jax.tree.map(lambda *each: jnp.stack(each), *auxes)

        x = self.embed(tokens, how.dtype)
        if how.scan_layers:  # over the attention pattern's repeats, since a kernel's window is compiled in
            # Split out here: the loop would save a copy of any weight that it reshapes, for the backward pass.
            places = [operator.itemgetter(slice(first, None, len(windows))) for first in range(len(windows))]
            repeats = [jax.tree.map(place, self.blocks) for place in places]
            x, aux = jax.lax.scan(layers, x, repeats)
            aux = jax.tree.map(lambda each: jax.lax.collapse(each, 0, 2), aux)
        else:
            x, aux = layers(x, unstack(self.blocks))
        return self.norm(x), aux

    def embed(self, tokens: jax.Array, dtype: Any) -> jax.Array:
        def look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
            return table[tokens].astype(dtype)

        # Each device looks up all the tokens in its own columns. Left to partition this, XLA aborts within a
        # `shard_map`, and elsewhere gathers the tokens twice.
        if parts("width") > 1 or jax.sharding.get_abstract_mesh().manual_axes:
            table, rows = spec(None, "width"), spec(None, None, "width")
            look_up = jax.shard_map(look_up, in_specs=(table, spec()), out_specs=rows, check_vma=False)
        return constrain(look_up(self.embedding[...], tokens), "batch", None, None)

    @property
    def output_head(self) -> jax.Array:
        """[vocab, width]"""
        return (self.embedding if self.head is None else self.head)[...]


def unstack(blocks: Block) -> list[Block]:
    """Each weight is stacked, or is a tuple of its layers already."""
    leaves, structure = jax.tree.flatten(blocks, is_leaf=lambda node: isinstance(node, tuple))
    layers = (leaf if isinstance(leaf, tuple) else jnp.unstack(leaf) for leaf in leaves)
    return [jax.tree.unflatten(structure, layer) for layer in zip(*layers, strict=True)]


# What each remat policy keeps for the backward pass.
_policies = jax.checkpoint_policies
_ATTENTION = _policies.save_from_both_policies(_policies.save_only_these_names(RESULTS), is_cudnn_forward)
_KEPT = {
    "matmuls": _policies.save_from_both_policies(_policies.dots_with_no_batch_dims_saveable, _ATTENTION),
    "qkv": _policies.save_from_both_policies(_policies.save_only_these_names(_PROJECTIONS), _ATTENTION),
    "attention": _ATTENTION,
    "full": _policies.nothing_saveable,
}


# GPT-NeoX's initialisation: projections into the residual stream start smaller in a deeper model.
def _input_std(config: ModelConfig) -> float:
    return math.sqrt(2 / (5 * config.width))


def _output_std(config: ModelConfig) -> float:
    return 1 / (math.sqrt(config.width) * config.layers)
