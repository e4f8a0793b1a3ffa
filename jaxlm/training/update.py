"""The optimizer's step: clip the gradient, update the weights and the moments in place, and measure that."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlm.model.weights import Params
from jaxlm.training import diagnostics
from jaxlm.training.offload import weight_by_weight
from jaxlm.training.optimizers import is_elementwise
from jaxlm.training.precision import cast_like, to_float32
from jaxlm.training.state import Program, State


def apply_gradients(
    program: Program, state: State, grads: Params, grad_norm: jax.Array, lr: Any, seed: jax.Array, diagnose: jax.Array
) -> tuple[Params, Any, dict[str, jax.Array]]:
    """The new weights and moments, which are the old ones unless `grad_norm` is finite, and the diagnostics."""
    old, finite = (state.params, state.optimizer), jnp.isfinite(grad_norm)

    def clip_and_update(grads: Params, old: Any) -> tuple[Params, Any]:
        # In float32 even where the state is stored in bfloat16, so that each value is rounded once.
        grads, (params, moments) = to_float32((grads, old))
        if limit := program.config.optim.clip_norm:
            grads = optax.tree.scale(limit / jnp.maximum(grad_norm, limit), grads)
        return program.optimizer(lr).update(grads, moments, params)

    def applied(updates: Params, moments: Any, old: Any, finite: jax.Array) -> tuple[Params, Any]:
        new = cast_like((optax.apply_updates(to_float32(old[0]), updates), moments), old, seed)
        return jax.tree.map(functools.partial(jnp.where, finite), new, old)

    @jax.jit  # so that it is traced once, and not once for each weight
    def update_all(grads: Params, old: Any) -> Any:
        updates, moments = clip_and_update(grads, old)
        return updates, *applied(updates, moments, old, finite)

    if program.config.train.offloads("optimizer"):
        return _apply_with_offloaded_moments(program, state, grads, update_all, grad_norm, diagnose)

    updates, moments = clip_and_update(grads, old)

    def get_updates() -> Params:
        # An elementwise update is never held in memory. The diagnostics recompute it, so that other steps need not
        # store it. The barrier keeps the compiler from merging the two computations.
        if is_elementwise(program.config.optim):
            return clip_and_update(*jax.lax.optimization_barrier((grads, old)))[0]
        return updates

    stats = diagnostics.measure_if(diagnose, program, grads, state.params, get_updates)
    # Read the old state before it is overwritten, or the compiler would keep a copy of it.
    stats, finite = jax.lax.optimization_barrier((stats, finite))
    return *applied(updates, moments, old, finite), stats


def _apply_with_offloaded_moments(
    program: Program, state: State, grads: Params, update_all: Callable[..., Any], after: Any, diagnose: jax.Array
) -> tuple[Params, Any, dict[str, jax.Array]]:
    """`update_all(grads, (params, moments))` gives the updates, the new weights and the new moments."""
    params, updates, tables = {}, {}, []

    def update_one(name: str, moments: Any) -> Any:
        all_updates, all_params, new_moments = update_all(grads, (state.params, moments))
        params[name], updates[name] = all_params[name], all_updates[name]
        # Measured now, so that no update need outlast its weight's turn.
        tables.append(diagnostics.norm_table(program, grads, state.params, {name: updates[name]}))
        return new_moments, (params[name], tables[-1])

    names = sorted(grads, key=lambda name: grads[name].size)  # the largest take the room of the others' gradients
    moments = weight_by_weight(update_one, state.optimizer, names, after)
    stats = diagnostics.measure_if(diagnose, program, grads, state.params, lambda: updates)
    return params, moments, stats | {"norm_table": jnp.stack(tables).sum(0)}
