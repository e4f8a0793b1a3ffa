"""A decoder-only transformer: the one forward pass that training, scoring and generation share.

The blocks are in `layers.py`. Activations are [batch, seq, width] unless a shape is given.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlm.config import ModelConfig
from jaxlm.config.sections import Remat
from jaxlm.kernels.attention import AttentionSpec, Kernel, KVCache, attend
from jaxlm.kernels.attention_xla import xla_attention
from jaxlm.model.custom_block import custom_block
from jaxlm.model.experts import Experts
from jaxlm.model.layers import REMAT_POLICIES, Aux, Block, Norm, embed, input_std, rotation
from jaxlm.model.weights import stacked, unstacked, weight


@dataclass(frozen=True)
class Execution:
    """How the forward pass is computed. Apart from rounding, none of it changes the result."""

    dtype: Any
    kernel: Kernel = xla_attention
    packed: bool = False  # whether a row can hold documents that must not see each other
    remat: Remat = "none"
    scan_layers: bool = True


def block_groups(config: ModelConfig) -> dict[str, tuple[Block, range]]:
    """The stack, as groups of consecutive like blocks: by name, each group's block and the numbers of its layers."""
    block, dense = custom_block(config) if config.block else Block(config), config.dense_layers or 0
    if config.experts:
        block.mlp = Experts(config)
    leading = {"dense_blocks": (Block(config), range(dense))} if dense else {}
    return leading | {"blocks": (block, range(dense, config.layers))}


class Transformer(nnx.Module):
    """Holds only the declarations of its weights, until `bind` gives it arrays."""

    def __init__(self, config: ModelConfig) -> None:
        table, groups = (("vocab", config.vocab_size), ("width", config.width)), block_groups(config)
        self.config = config
        self.embedding = weight(*table, role="embedding", std=input_std(config))
        self.groups = tuple((name, layers) for name, (_, layers) in groups.items())
        for name, (block, layers) in groups.items():
            setattr(self, name, stacked(block, len(layers)))
        self.norm = Norm(config, config.width)
        self.head = None if config.tie_embeddings else weight(*table, role="embedding", std=input_std(config))

    def __call__(
        self, tokens: jax.Array, segments: Any, positions: jax.Array, how: Execution, cache: list[KVCache] | None = None
    ) -> tuple[jax.Array, Aux]:
        """The last hidden states, and each entry of the blocks' `Aux`, stacked over the layers that return it.

        `tokens`, `segments` and `positions` are [batch, seq]. The caller applies `output_head`.
        With a `cache`, the tokens also attend to those in it, and each layer's entry is replaced with its update.
        """
        rotate, pattern = rotation(self.config, positions), self.config.windows
        specs = [AttentionSpec(window=pattern[number % len(pattern)]) for number in range(self.config.layers)]
        caches: list[Any] = cache or [None] * self.config.layers
        uncached = functools.partial(attend, how.kernel, segments=segments if how.packed else None)

        def layer(x: jax.Array, block: Block, cache: KVCache | None, spec: AttentionSpec) -> Any:
            def attention(q: jax.Array, k: jax.Array, v: jax.Array, *, sinks: Any = None, **options: Any) -> Any:
                return (cache.attend if cache else uncached)(q, k, v, spec=spec._replace(**options), sinks=sinks)

            y, aux = block(x, rotate, attention)
            return y.astype(x.dtype), aux, cache

        if cache:  # so that it is traced once, and not once for each layer
            layer = jax.jit(layer, static_argnums=3)
        elif how.remat != "none":
            # Outside a scan, the compiler would merge the recomputation with the forward pass, unless x has a barrier.
            barriers = not how.scan_layers and (True, False, False)
            layer = jax.checkpoint(layer, policy=REMAT_POLICIES[how.remat], prevent_cse=barriers, static_argnums=3)

        def unrolled(layers: range, x: jax.Array, blocks: list[Block]) -> tuple[jax.Array, Aux]:
            auxes = []
            for number, block in zip(layers, blocks, strict=True):
                x, aux, caches[number] = layer(x, block, caches[number], specs[number])
                auxes.append(aux)
            return x, jax.tree.map(lambda *each: jnp.stack(each), *auxes)

        def scanned(layers: range, x: jax.Array, group: Block) -> tuple[jax.Array, Aux]:
            """A kernel's window is compiled in, so one iteration is one repeat of the attention pattern."""
            period = _period([specs[number] for number in layers])
            # Sliced out here: the scan would save a copy of any weight that it reshapes, for the backward pass.
            blocks = [jax.tree.map(operator.itemgetter(slice(first, None, period)), group) for first in range(period)]
            x, aux = jax.lax.scan(functools.partial(unrolled, layers[:period]), x, blocks)
            return x, jax.tree.map(lambda each: jax.lax.collapse(each, 0, 2), aux)

        x = embed(self.embedding[...], tokens, how.dtype)
        aux: Aux = {}
        for name, layers in self.groups:
            if how.scan_layers and not cache:
                x, new = scanned(layers, x, getattr(self, name))
            else:
                x, new = unrolled(layers, x, unstacked(getattr(self, name)))
            aux |= {key: jnp.concatenate([aux[key], each]) if key in aux else each for key, each in new.items()}
        return self.norm(x), aux

    @property
    def head_name(self) -> str:
        """The name of the weight that is the output head."""
        return "embedding" if self.config.tie_embeddings else "head"

    @property
    def output_head(self) -> jax.Array:
        """[vocab, width]"""
        return getattr(self, self.head_name)[...]


def _period(specs: list[AttentionSpec]) -> int:
    """The length of the shortest pattern that repeats to give `specs`."""
    return next(size for size in range(1, len(specs) + 1) if specs[:size] * (len(specs) // size) == specs)
