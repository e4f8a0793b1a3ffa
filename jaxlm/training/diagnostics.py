"""The metrics of a step: measured on the devices at log steps, and turned into a row of metrics on the host.

To log a new metric, add one entry to the result of `measure`.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlm.errors import refuse
from jaxlm.model.weights import Params, declared, is_stacked
from jaxlm.monitor.records import Row
from jaxlm.parallel.sharding import sharding, spec
from jaxlm.training.state import Program

_EVERY_STEP = ("loss", "grad_norm", "skipped_steps", "loss_scale")
_NORMS = ("grad_norm", "param_norm", "update_norm")
_NOISE_AVERAGES = ("grad_signal", "grad_variance")
_NOISE_DECAY = 0.95  # both moving averages start at 0, and that bias cancels in their ratio
_BUILT_IN_COLUMNS = {
    *(*_EVERY_STEP, *_NORMS, *_NOISE_AVERAGES, "grad_zeros", "noise_scale"),
    *("step", "tokens", "epoch", "lr", "skipped", "time", "val_loss", "val_perplexity", "val_bits_per_byte"),
    *("tokens_per_s", "mfu", "mfu_palm", "memory_bytes", "peak_memory_bytes"),
}


def measure(program: Program, grads: Params, params: Params, updates: Params) -> dict[str, jax.Array]:
    """The diagnostics of one step, from its gradients before clipping, its weights before the update, and the update.

    Each scalar in the result becomes a column of `metrics.jsonl` and of every tracker. Use plain `jax.numpy` on the
    whole arrays, as in `"grad_max": optax.tree.max(jax.tree.map(jnp.abs, grads))`.
    """
    return {
        "norm_table": norm_table(program, grads, params, updates),  # `to_metrics` expands this one into columns
    }


def measure_if(
    diagnose: jax.Array, program: Program, grads: Params, params: Params, get_updates: Callable[[], Params]
) -> dict[str, jax.Array]:
    """`measure`, at the steps where `diagnose` is true."""
    return _only_if(diagnose, lambda: measure(program, grads, params, get_updates())) | {"diagnosed": diagnose}


def to_metrics(measures: Mapping[str, Any], previous: Row) -> Row:
    """One step's measures as a row of metrics. `previous` is the row before, which may lack any column."""
    row = {name: measures[name].item() for name in _EVERY_STEP if name in measures}
    row |= {name: value.item() for name, value in measures["metrics"].items()}
    stats = dict(measures["stats"])
    if stats.pop("diagnosed"):
        row |= _norm_columns(stats.pop("norm_table"))
        row |= {name: value.item() for name, value in stats.items()}
    if measures["noise"] is not None:
        row |= _noise_columns(measures["noise"], row["grad_norm"], previous)
    return row


def check_metric_names(names: Iterable[Any], also_taken: Collection[str] = ()) -> None:
    """Refuses a metric of an objective or a block that would overwrite another column, or that a tracker rejects."""

    def problems(name: Any) -> Iterable[str]:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*(/[\w-]+)*", name, re.ASCII)):
            yield f"the metric name {name!r} must be a string of letters, digits, _ and -, with / between its parts"
        elif name in also_taken or name.split("/")[0] in _BUILT_IN_COLUMNS:
            yield f"the metric name {name!r} clashes with another column of metrics.jsonl; choose another name"

    refuse(problem for name in names for problem in problems(name))


def _only_if(wanted: jax.Array, compute: Callable[[], Any]) -> Any:
    """The arrays that `compute` returns, in float32, if `wanted`. Otherwise arrays of NaN.

    On a GPU a branch makes the host wait for the device, and a second variant of the step would double the compile
    time. So a GPU computes them at every step, which costs it one pass over the state.
    """

    def values() -> Any:
        return jax.tree.map(jnp.float32, compute())

    def nans() -> Any:
        return optax.tree.full_like(jax.eval_shape(values), math.nan)

    return jax.lax.platform_dependent(
        cuda=lambda: jax.tree.map(lambda x: jnp.where(wanted, x, math.nan), values()),
        default=lambda: jax.lax.cond(wanted, values, nans),
    )


def norm_table(program: Program, grads: Params, params: Params, updates: Params) -> jax.Array:
    """[1 + layers, 4]: the three squared norms of `_NORMS`, and the share of the whole gradient that is 0.

    The first row is the whole model's. Each layer has a row only with `log.per_layer`.
    It covers the weights that `updates` has, so the tables of several such parts add up to the whole one.
    """
    per_layer = program.config.log.per_layer
    weights, size = declared(program.model), float(sum(x.size for x in grads.values()))
    specs = {name: sharding(program.mesh, weights[name].shape, weights[name].axes).spec for name in updates}

    # Each device sums its own shards, so that one all-reduce of the table is all that they exchange.
    @functools.partial(jax.shard_map, in_specs=(specs,) * 3, out_specs=spec(), check_vma=False)
    def on_each_device(grads: Params, params: Params, updates: Params) -> jax.Array:
        whole = jnp.zeros((1, 4))
        by_group = {group: jnp.zeros((len(layers) if per_layer else 0, 4)) for group, layers in program.model.groups}
        for name, update in updates.items():
            grad, param = grads[name].astype(jnp.float32), params[name].astype(jnp.float32)
            copies = program.mesh.size * update.size / math.prod(weights[name].shape)
            sums = _sums_along_first_axis([grad**2, param**2, update**2, (grad == 0).astype(jnp.float32)]) / copies
            whole += sums.sum(0)
            if per_layer and is_stacked(weights[name]):
                by_group[name.split(".")[0]] += sums
        table = jnp.concatenate([whole, *by_group.values()])
        numbers = [number for _, layers in program.model.groups for number in layers]
        if per_layer and numbers != sorted(numbers):  # a hybrid's groups alternate
            table = table[np.argsort([-1, *numbers])]
        return jax.lax.psum(table, program.mesh.axis_names) / jnp.array([1, 1, 1, size])

    return on_each_device(*({name: tree[name] for name in updates} for tree in (grads, params, updates)))


def _sums_along_first_axis(terms: Sequence[jax.Array]) -> jax.Array:
    """[first axis, terms]. One reduction takes all the terms, so it is one pass that stores none of them.

    It covers only the last axis, because a CPU adds in order, which would lose accuracy over a whole array.
    """
    zeros = (np.float32(0),) * len(terms)
    partial = jax.lax.reduce(tuple(terms), zeros, lambda a, b: tuple(map(jnp.add, a, b)), [terms[0].ndim - 1])
    stacked = jnp.stack(jnp.atleast_1d(*partial), axis=-1)
    return stacked.sum(tuple(range(1, stacked.ndim - 1)))


def _norm_columns(table: np.ndarray) -> Row:
    (_, param_square, update_square, zeros), *layers = table.tolist()
    row = {"param_norm": param_square**0.5, "update_norm": update_square**0.5, "grad_zeros": zeros}
    for index, layer in enumerate(layers):
        row |= {f"{name}/layer_{index}": square**0.5 for name, square in zip(_NORMS, layer, strict=False)}
    return row


# The gradient noise scale is the batch size, in tokens, at which a gradient's noise is as large as its signal.
# Let a token's gradient have mean G and total variance S. A sum of such gradients with weights w has the expected
# squared norm sum(w)² |G|² + sum(w²) S. The micro-batches give one such equation and the whole batch another.


def noise_terms(diagnose: jax.Array, grads: Params, weights: jax.Array) -> jax.Array:
    """[3]: one micro-batch's squared gradient norm, or NaN unless `diagnose`; its sum(w)²; and its sum(w²)."""
    square = _only_if(diagnose, lambda: optax.tree.norm(optax.tree.cast(grads, jnp.float32), squared=True))
    return jnp.stack([square, weights.sum() ** 2, (weights**2).sum()])


def estimate_noise(terms: np.ndarray, grad_norm: float) -> tuple[float, float] | None:
    """Unbiased estimates of |G|² and S from a step's [micro-batches, 3] `noise_terms`, if they give any."""
    squares, overlap, spread = terms.sum(0, dtype=np.float64).tolist()
    if not (math.isfinite(squares + grad_norm) and 0 < overlap < 0.999):  # at 1, one micro-batch has all the weight
        return None
    signal = (grad_norm**2 - squares) / (1 - overlap)
    return signal, (grad_norm**2 - signal) / spread


def _noise_columns(terms: np.ndarray, grad_norm: float, previous: Row) -> Row:
    """The moving averages of |G|² and S, continued from the row before, and their ratio unless one is negative."""
    signal, variance = (previous.get(name) or 0.0 for name in _NOISE_AVERAGES)
    if estimate := estimate_noise(terms, grad_norm):
        signal = _NOISE_DECAY * signal + (1 - _NOISE_DECAY) * estimate[0]
        variance = _NOISE_DECAY * variance + (1 - _NOISE_DECAY) * estimate[1]
    ratio = variance / signal if signal > 0 and variance >= 0 else None
    return {"noise_scale": ratio, **dict(zip(_NOISE_AVERAGES, (signal, variance), strict=True))}
