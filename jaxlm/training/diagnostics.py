"""What a step can tell about itself: summed on the device, at log steps only, and made readable on the host."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.model.weights import Params, declared
from jaxlm.monitor.records import Row
from jaxlm.training.program import Program

_NORMS = ("grad_norm", "param_norm", "update_norm")


def sums(program: Program, diagnose: jax.Array, grads: Params, params: Params, updates: Callable[[], Params]) -> Any:
    """[1 + layers, 5]: three squared norms, the gradient's zeros and its size. All 0 unless `diagnose`.

    The first row is the whole model's. The layers' follow only with `log.per_layer`.
    """
    layers = program.config.model.layers if program.config.log.per_layer else 0

    def measure() -> jax.Array:
        table, weights = jnp.zeros((1 + layers, 5)), declared(program.model)
        for name, update in updates().items():
            by_layer = layers and weights[name].axes[0] == "layers"
            axes = tuple(range(bool(by_layer), update.ndim))
            squares = [jnp.square(x.astype(jnp.float32)) for x in (grads[name], params[name], update)]
            terms = [*squares, grads[name] == 0, jnp.ones(update.shape)]
            own = jnp.stack([term.sum(axes, jnp.float32) for term in terms], axis=-1)
            table = table + jnp.vstack([own.sum(0), own]) if by_layer else table.at[0].add(own)
        return table

    return jax.lax.cond(diagnose, measure, lambda: jnp.zeros((1 + layers, 5)))


def readable(measures: Mapping[str, np.ndarray], previous: Row) -> Row:
    """One step's measures as columns of metrics. `previous` is the row before, which may lack any column."""
    row = {name: value.item() for name, value in measures.items() if value.ndim == 0}
    (*whole, zeros, size), *layers = measures["sums"].tolist()
    if size:
        row = _norms(whole, "") | row | {"grad_zeros": zeros / size}
        for number, layer in enumerate(layers):
            row |= _norms(layer[: len(_NORMS)], f"/layer_{number}")
    return row


def _norms(squares: list[float], suffix: str) -> Row:
    return {name + suffix: square**0.5 for name, square in zip(_NORMS, squares, strict=True)}
