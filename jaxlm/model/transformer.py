"""A decoder-only transformer: the one forward pass that training, scoring and generation share.

The blocks are in `layers.py`, and the loop over them in `stack.py`.
Activations are [batch, seq, width] unless a shape is given.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from jaxlm.config import ModelConfig
from jaxlm.config.sections import Remat
from jaxlm.kernels.attention import AttentionSpec, Kernel, attend
from jaxlm.kernels.attention_xla import xla_attention
from jaxlm.model.custom_block import custom_block
from jaxlm.model.delta_net import GatedDeltaNet
from jaxlm.model.experts import Experts
from jaxlm.model.layers import Aux, Block, Norm, embed, embedding_std, scaled
from jaxlm.model.remat import rematerialized
from jaxlm.model.rope import rotations
from jaxlm.model.stack import LayerKind, layer_kinds, run_stack
from jaxlm.model.weights import stacked, weight


@dataclass(frozen=True)
class Execution:
    """How the forward pass is computed. Apart from rounding, none of it changes the result."""

    dtype: Any
    kernel: Kernel = xla_attention
    packed: bool = False  # whether a row can hold documents that must not see each other
    remat: Remat = "none"
    scan_layers: bool = True
    matrices_in_place: bool = False  # see `run_stack`. It is slow if they have gradients
    offloads_activations: bool = False


def block_groups(config: ModelConfig) -> dict[str, tuple[Block, Sequence[int]]]:
    """The stack, as groups of like blocks: by name, each group's block and the numbers of its layers."""
    dense, interval = config.dense_layers or 0, config.attention_interval
    numbers: dict[str, Sequence[int]] = {
        "dense_blocks": range(dense),
        "delta_blocks": tuple(number for number in range(config.layers) if (number + 1) % interval),
        "blocks": range(dense + interval - 1, config.layers, interval),
    }

    def block(name: str) -> Block:
        block = custom_block(config) if config.block else Block(config)
        if name == "delta_blocks":
            sizes = (config.delta_key_heads, config.delta_value_heads, config.delta_key_dim, config.delta_value_dim)
            block.attention = GatedDeltaNet(config, *sizes, config.delta_conv_size)
        if config.experts and name != "dense_blocks":
            block.mlp = Experts(config)
        return block

    return {name: (block(name), layers) for name, layers in numbers.items() if layers}


class Transformer(nnx.Module):
    """Holds only the declarations of its weights, until `bind` gives it arrays."""

    def __init__(self, config: ModelConfig) -> None:
        table = functools.partial(weight, role="embedding", std=embedding_std(config))
        vocab, width, groups = ("vocab", config.vocab_size), ("width", config.width), block_groups(config)
        self.config = config
        self.embedding = table(vocab, width)
        self.position_embedding = table((None, config.learned_positions), width) if config.learned_positions else None
        self.groups = tuple((name, layers) for name, (_, layers) in groups.items())
        self.kinds = layer_kinds(config, self.groups)
        for name, (block, layers) in groups.items():
            setattr(self, name, stacked(block, len(layers)))
        self.norm = Norm(config, config.width)
        self.head = None if config.tie_embeddings else table(vocab, width)

    def __call__(
        self, tokens: jax.Array, segments: Any, positions: jax.Array, how: Execution, cache: list[Any] | None = None
    ) -> tuple[jax.Array, Aux]:
        """The last hidden states, and each entry of the blocks' `Aux`, stacked over the layers that return it.

        `tokens`, `segments` and `positions` are [batch, seq]. The caller applies `output_head`, and any soft cap.
        A `cache` has a `KVCache` or a `DeltaCache` for each layer, and each is replaced with its update.
        """
        config, rotate = self.config, rotations(self.config, positions)
        caches: list[Any] = cache or [None] * config.layers
        uncached = functools.partial(attend, how.kernel, segments=segments if how.packed else None)

        def layer(x: jax.Array, block: Any, cache: Any, kind: LayerKind) -> Any:
            def attention(q: jax.Array, k: jax.Array, v: jax.Array, *, sinks: Any = None, **options: Any) -> Any:
                spec = AttentionSpec(kind.window)._replace(**options)
                return (cache.attend if cache else uncached)(q, k, v, spec=spec, sinks=sinks)

            # A block passes these two on to its attention. Gated DeltaNet needs neither RoPE nor a kernel.
            inputs = (positions, cache) if kind.group == "delta_blocks" else (rotate[kind.rope], attention)
            y, aux = block(x, *inputs)
            return y.astype(x.dtype), aux, cache

        if cache:  # so that it is traced once, and not once for each layer
            layer = jax.jit(layer, static_argnums=3)
        elif how.remat != "none":
            layer = rematerialized(layer, how.remat, how.scan_layers, how.offloads_activations)

        def numbered(number: int, x: jax.Array, block: Block) -> tuple[jax.Array, Aux]:
            x, aux, caches[number] = layer(x, block, caches[number], self.kinds[number])
            return x, aux

        x = scaled(embed(self.embedding[...], tokens, how.dtype), config.embedding_multiplier)
        if self.position_embedding is not None:
            x += embed(self.position_embedding[...], positions, how.dtype)
        groups = {name: getattr(self, name) for name, _ in self.groups}
        x, aux = run_stack(numbered, self.kinds, groups, x, how.scan_layers and not cache, how.matrices_in_place)
        return scaled(self.norm(x), config.logit_scale), aux

    @property
    def head_name(self) -> str:
        """The name of the weight that is the output head."""
        return "embedding" if self.config.tie_embeddings else "head"

    @property
    def output_head(self) -> jax.Array:
        """[vocab, width]"""
        return getattr(self, self.head_name)[...]
