"""Which tensor of `transformers` holds which jaxlm weight, and in what layout: a family's rules, applied to a model."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxlm.config import ModelConfig
from jaxlm.formats.family import Family, Layout, TensorRule
from jaxlm.model.quantization import Quantized
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Role, declared, is_stacked


class TensorGroup(NamedTuple):
    """One tensor of every layer, or one tensor outside the layers, and the jaxlm weights that it holds."""

    tensors: list[str]
    places: list[tuple[int, ...]]  # each tensor's index in the weights: its layer in the group, and perhaps its expert
    weights: list[str]  # several, if the family fuses them
    inputs: tuple[int, ...]  # the shape of a weight at one place, without its last axis
    outputs: list[int]  # the last axis of each weight
    pieces: int  # fused weights are cut into this many pieces, which alternate
    layout: Layout
    role: Role

    @property
    def shape(self) -> tuple[int, ...]:
        """Of each tensor."""
        return self._stored(np.broadcast_to(0, (*self.inputs, sum(self.outputs)))).shape

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        """One place of each weight, from that place's tensor."""
        if self.layout != "plain":
            tensor = tensor[:, 0].T if self.layout == "conv" else tensor.swapaxes(-1, -2)
        rest, starts = tensor.shape[:-1], np.cumsum(self.outputs[:-1], dtype=int) // self.pieces
        return [part.reshape(*rest, -1) for part in np.split(tensor.reshape(*rest, self.pieces, -1), starts, -1)]

    def split_quantized(self, kernel: Quantized) -> list[Quantized]:
        """`split` of a tensor that was quantized whole, as bitsandbytes does."""
        arrays, structure = jax.tree.flatten(kernel)
        parts = map(self._replace(layout="plain").split, arrays)
        return [jax.tree.unflatten(structure, each) for each in zip(*parts, strict=True)]

    def join(self, weights: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `split`. The result is contiguous."""
        rest, parts = weights[0].shape[:-1], weights
        if len(weights) > 1:
            parts = [np.concatenate([part.reshape(*rest, self.pieces, -1) for part in parts], -1).reshape(*rest, -1)]
        return np.ascontiguousarray(self._stored(parts[0]))

    def _stored(self, array: np.ndarray) -> np.ndarray:
        if self.layout == "plain":
            return array
        return array.T[:, None] if self.layout == "conv" else array.swapaxes(-1, -2)


def tensor_groups(family: Family, config: ModelConfig) -> Iterator[TensorGroup]:
    """Applies the family's tensor rules to every weight that the model declares."""
    model = Transformer(config)
    params, layers = declared(model), dict(model.groups)
    # Keep this order. It decides which file each tensor is exported to, and so the fingerprint of the export.
    for name in sorted(params, key=lambda name: (".q." not in name, name)):
        param, (tensor, weights, rule) = params[name], _rule_for(family, name)
        if name != weights[0]:
            continue  # it is fused into the group of that first weight
        numbers = [layers[name.split(".")[0]]] if is_stacked(param) else []
        if tensor.count("{}") == 2:
            numbers.append(range(config.experts))
        is_kernel = param.role in ("matrix", "router", "expert")
        yield TensorGroup(
            tensors=[tensor.format(*each) for each in itertools.product(*numbers)],
            places=list(np.ndindex(*map(len, numbers))),
            weights=weights,
            inputs=param.shape[len(numbers) : -1],
            outputs=[params[weight].shape[-1] for weight in weights],
            pieces=getattr(config, rule.interleaved_by) if rule.interleaved_by else 1,
            layout=rule.layout or ("transposed" if is_kernel else "plain"),
            role=param.role,
        )


def _rule_for(family: Family, weight: str) -> tuple[str, list[str], TensorRule]:
    """The name of the tensor that holds a weight, all the weights in that tensor, and the rule that says so."""
    rules = {held: rule for rule in family.tensors for held in rule.holds}
    group, dot, inner = weight.partition(".")
    for name in (weight, f"blocks.{inner}"):
        module = name.rpartition(".")[0] or name
        if dot and name in rules:
            rule, tensor, suffix = rules[name], rules[name].module, ""
        elif module in rules:
            rule, suffix = rules[module], name.removeprefix(module)
            tensor = f"{rule.module}.{'bias' if suffix == '.bias' else 'weight'}"
        else:
            continue
        return tensor, [".".join([group, *held.split(".")[1:]]) + suffix for held in rule.holds], rule
    raise KeyError(f"{family.model_type} has no tensor for {weight}")
