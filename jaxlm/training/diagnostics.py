"""What a step can tell about itself: summed on the device, at log steps only, and made readable on the host."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.model.weights import Params, declared
from jaxlm.monitor.records import Row
from jaxlm.parallel.sharding import sharding, spec
from jaxlm.training import noise_scale
from jaxlm.training.on_demand import only_if
from jaxlm.training.program import Program

_SCALARS = ("loss", "grad_norm", "skipped_steps", "loss_scale")
_NORMS = ("grad_norm", "param_norm", "update_norm")
_NOT_MEASURED = -1.0


def sums(
    program: Program, diagnose: jax.Array, grads: Params, params: Params, updates: Callable[[], Params]
) -> jax.Array:
    """[1 + layers, 4]: the three squared norms, and the share of the whole gradient that is 0, if `diagnose`.

    The first row is the whole model's. The layers' follow only with `log.per_layer`.
    """
    layers = program.config.model.layers if program.config.log.per_layer else 0
    weights, size = declared(program.model), float(sum(x.size for x in grads.values()))
    specs = {name: sharding(program.mesh, weights[name].shape, weights[name].axes).spec for name in grads}

    # By hand, so that the devices exchange only the table.
    @functools.partial(jax.shard_map, in_specs=(specs,) * 3, out_specs=spec(), check_vma=False)
    def on_each_device(grads: Params, params: Params, updates: Params) -> jax.Array:
        whole, by_layer = jnp.zeros((1, 4)), jnp.zeros((layers, 4))
        for name, update in updates.items():
            grad, param = grads[name].astype(jnp.float32), params[name].astype(jnp.float32)
            copies = program.mesh.size * update.size / math.prod(weights[name].shape)
            own = _sums_along_first_axis([grad**2, param**2, update**2, (grad == 0).astype(jnp.float32)]) / copies
            whole += own.sum(0)
            if layers and weights[name].axes[0] == "layers":
                by_layer += own
        return jax.lax.psum(jnp.concatenate([whole, by_layer]), program.mesh.axis_names) / jnp.array([1, 1, 1, size])

    return only_if(diagnose, lambda: on_each_device(grads, params, updates()), (1 + layers, 4), _NOT_MEASURED)


def readable(measures: Mapping[str, np.ndarray], previous: Row) -> Row:
    """One step's measures as columns of metrics. `previous` is the row before, which may lack any column."""
    row = {name: measures[name].item() for name in _SCALARS if name in measures}
    (_, param_square, update_square, zeros), *layers = measures["sums"].tolist()
    if zeros != _NOT_MEASURED:
        row |= {"param_norm": param_square**0.5, "update_norm": update_square**0.5, "grad_zeros": zeros}
        for number, layer in enumerate(layers):
            row |= {f"{name}/layer_{number}": square**0.5 for name, square in zip(_NORMS, layer, strict=False)}
    if "noise" in measures:
        row |= noise_scale.columns(measures["noise"], row["grad_norm"], previous)
    return row


def _sums_along_first_axis(terms: Sequence[jax.Array]) -> jax.Array:
    """[first axis, terms]. One reduction takes all the terms, so it is one pass that stores none of them.

    It covers only the last axis, because a CPU adds in order, which would lose accuracy over a whole array.
    """
    zeros = (np.float32(0),) * len(terms)
    partial = jax.lax.reduce(tuple(terms), zeros, lambda a, b: tuple(map(jnp.add, a, b)), [terms[0].ndim - 1])
    stacked = jnp.stack(jnp.atleast_1d(*partial), axis=-1)
    return stacked.sum(tuple(range(1, stacked.ndim - 1)))
