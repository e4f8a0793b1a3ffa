"""Matmul fusion: the same model with fewer and larger matmuls, used inside a training step on a GPU.

The projections that read one norm become one matmul: q, k and v; and gate and up. An RMSNorm's scale moves into that
matmul's kernel, so its gradient comes from the kernel's, once a step, and not from a sum over every token.
The state and its checkpoints keep the plain layout; differentiating `fused_params` takes gradients back to it.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jaxlm.config import ModelConfig
from jaxlm.model.layers import MLP, Attention, Block, Linear
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, stacked
from jaxlm.parallel.sharding import parts


class FusedLinear(Linear):
    """Several projections of one input. Each device's columns hold its share of all of them, side by side."""

    def __init__(self, projections: Sequence[Linear]) -> None:
        first = projections[0]
        self.sizes = tuple(projection.kernel.shape[-1] for projection in projections)
        inputs = (first.kernel.axes[1], first.kernel.shape[1])
        super().__init__(inputs, (first.output_axis, sum(self.sizes)), std=0.0, bias=first.bias is not None)

    def join(self, weights: Sequence[jax.Array]) -> jax.Array:
        return jax.lax.collapse(jnp.concatenate([self._by_device(x) for x in weights], axis=-1), -2)

    def project(self, x: jax.Array) -> list[jax.Array]:
        shares = [size // parts(self.output_axis) for size in self.sizes]
        return [jax.lax.collapse(y, -2) for y in jax.lax.split(self._by_device(self(x)), shares, axis=x.ndim)]

    def _by_device(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], parts(self.output_axis), -1)


def fused_model(config: ModelConfig) -> Transformer:
    model = Transformer(config)
    for _, block, layers, module, names in _fusions(model):
        owner = getattr(block, module)
        owner.fused = stacked(FusedLinear([getattr(owner, name) for name in names]), layers)
        for name in names:
            setattr(owner, name, None)
        if _folds_norms(config):
            getattr(block, f"{module}_norm").scale = None
    return model


def fused_params(model: Transformer, params: Params) -> Params:
    """The weights of a `fused_model`, from those of the plain one."""
    params = dict(params)
    for group, block, _, module, names in _fusions(model):
        path, fused = f"{group}.{module}", getattr(block, module).fused
        for kind in ("kernel",) if fused.bias is None else ("kernel", "bias"):
            params[f"{path}.fused.{kind}"] = fused.join([params.pop(f"{path}.{name}.{kind}") for name in names])
        if _folds_norms(model.config):
            gain = getattr(block, f"{module}_norm").gain(params.pop(f"{path}_norm.scale"))
            kernel = params[f"{path}.fused.kernel"]
            params[f"{path}.fused.kernel"] = (kernel * gain[..., None]).astype(kernel.dtype)
    return params


def _folds_norms(config: ModelConfig) -> bool:
    return config.norm != "layer" and config.norm_position != "after"


def _fusions(model: Transformer) -> Iterator[tuple[str, Block, int, str, tuple[str, ...]]]:
    """For each fused matmul: its group's name, block and number of layers, then its module and its projections."""
    for group, layers in model.groups:
        block = getattr(model, group)
        if type(block) is Block:  # a subclass may use the norms and the projections in another way
            if isinstance(block.attention, Attention):
                gate = ("output_gate",) if model.config.attention_gate else ()
                yield group, block, len(layers), "attention", ("q", "k", "v", *gate)
            if isinstance(block.mlp, MLP):  # a copy of all the experts would cost more than it saves
                yield group, block, len(layers), "mlp", ("gate", "up") if model.config.has_gated_mlp else ("up",)
