"""Running a stack of layers, one after another or in a scan.

Like blocks are stored as a group, with their weights stacked. Groups may follow each other, as dense layers and layers
with experts do, or alternate, as in a hybrid model.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlm.config import ModelConfig
from jaxlm.model.layers import Aux, Block
from jaxlm.model.rope import Rope, rope_of_layer
from jaxlm.model.weights import unstacked


class LayerKind(NamedTuple):
    """All that is compiled into a layer. Layers of one kind differ only in their weights."""

    group: str
    window: int
    rope: Rope


Layer = Callable[[int, jax.Array, Block], tuple[jax.Array, Aux]]
"""Runs a block on `x`, as the layer with the given number."""


def layer_kinds(config: ModelConfig, groups: Sequence[tuple[str, Sequence[int]]]) -> tuple[LayerKind, ...]:
    """The kind of each layer, from each group's name and the numbers of its layers."""
    names = sorted((number, name) for name, layers in groups for number in layers)
    return tuple(
        LayerKind(name, window, rope_of_layer(config, number, window))
        for (number, name), window in zip(names, itertools.cycle(config.windows))
    )


def run_stack(
    layer: Layer, kinds: Sequence[LayerKind], groups: Mapping[str, Block], x: jax.Array, scan: bool, in_place: bool
) -> tuple[jax.Array, Aux]:
    """The last layer's output, and each entry of `Aux`, stacked over the layers that return it.

    Where layers differ, a scan copies out the weights of each place in their pattern. `in_place` spares the matrices.
    """
    names = [kind.group for kind in kinds]

    def unrolled(layers: range, x: jax.Array, blocks: list[Block]) -> tuple[jax.Array, Aux]:
        auxes = []
        for number, block in zip(layers, blocks, strict=True):
            x, aux = layer(number, x, block)
            auxes.append(aux)
        return x, jax.tree.map(lambda *each: jnp.stack(each), *auxes)

    def scanned(layers: range, period: int, x: jax.Array) -> tuple[jax.Array, Aux]:
        """One iteration runs `period` layers, which are one repeat of their kinds."""
        blocks, indices = [], []
        for number in layers[:period]:
            name = names[number]
            first, end = names[:number].count(name), names[: layers.stop].count(name)
            stride = names[layers.start : layers.start + period].count(name)
            # Sliced out here: the scan would save a copy of any weight that it reshapes, for the backward pass.
            blocks.append(jax.tree.map(operator.itemgetter(slice(first, end, stride)), groups[name]))
            is_copy = len(layers) // period < names.count(name)
            indices.append(jnp.arange(first, end, stride) if in_place and is_copy else None)

        def repeat(x: jax.Array, inputs: Any) -> tuple[jax.Array, Aux]:
            own: list[Any] = [
                block if index is None else jax.tree_util.Partial(_run_in_place, block, groups[names[number]], index)
                for number, block, index in zip(layers[:period], *inputs, strict=True)
            ]
            return unrolled(layers[:period], x, own)

        x, aux = jax.lax.scan(repeat, x, (blocks, indices))
        return x, jax.tree.map(lambda each: jax.lax.collapse(each, 0, 2), aux)

    aux: Aux = {}
    for stage in _stages(names):
        for layers, period in _repeats(kinds, stage) if scan else [(stage, 0)]:
            if scan:
                x, new = scanned(layers, period, x)
            else:
                blocks = {name: iter(unstacked(groups[name])) for name in dict.fromkeys(names[n] for n in layers)}
                x, new = unrolled(layers, x, [next(blocks[names[number]]) for number in layers])
            aux |= {key: jnp.concatenate([aux[key], each]) if key in aux else each for key, each in new.items()}
    return x, aux


def _run_in_place(block: Block, group: Block, index: jax.Array, *inputs: Any) -> tuple[jax.Array, Aux]:
    """Runs `block` with the matrices of its group's layer `index`, which leaves the copies of its own unused.

    They are read within the layer, so that remat reads them again and does not save them.
    """
    read = functools.partial(jax.lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False)

    def choose(own: Any, stack: Any) -> Any:
        return jax.tree.map(read, stack) if getattr(own, "role", None) in ("matrix", "expert") else own

    return jax.tree.map(choose, block, group, is_leaf=lambda node: isinstance(node, nnx.Param))(*inputs)


def _stages(names: Sequence[str]) -> Iterator[range]:
    """The layers, cut wherever no group has layers on both sides."""
    cuts = [cut for cut in range(len(names) + 1) if not set(names[:cut]) & set(names[cut:])]
    return itertools.starmap(range, itertools.pairwise(cuts))


def _repeats(kinds: Sequence[LayerKind], layers: range) -> list[tuple[range, int]]:
    """The layers that repeat the shortest pattern in full, with its length, and then any that are left over."""
    own = kinds[layers.start : layers.stop]
    periods = [size for size in range(1, len(own) // 2 + 1) if own[size:] == own[:-size]]
    period = min(periods, default=len(own))
    left = len(own) % period
    return [(layers[:-left], period), *_repeats(kinds, layers[-left:])] if left else [(layers, period)]
