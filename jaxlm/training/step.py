"""One training step: take the gradient, clip it, and update unless it is not finite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlm.checkpoint.format import hash_with_index
from jaxlm.data.batch import Batch, padding_row
from jaxlm.model.weights import Params
from jaxlm.parallel.sharding import jit_on, sharding
from jaxlm.training import diagnostics, loss_scale
from jaxlm.training.gradients import loss_and_gradients
from jaxlm.training.optimizer import is_elementwise, optimizer
from jaxlm.training.program import Program
from jaxlm.training.refusals import check_step
from jaxlm.training.state import State, abstract_frozen, abstract_state, shardings_of


def lower_step(program: Program) -> jax.stages.Lowered:
    """`train_step`, ready to compile. It allocates nothing, so it works for devices that are not here."""
    check_step(program)
    mesh, state = program.mesh, abstract_state(program)
    shape = (program.config.train.batch_size, program.config.data.seq_len)
    by_row = sharding(mesh, shape, ("batch", None))
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype, sharding=by_row), padding_row(1))
    lr = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding(mesh))
    seed = jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=sharding(mesh))
    diagnose = jax.ShapeDtypeStruct((), bool, sharding=sharding(mesh))
    outputs = (shardings_of(state), sharding(mesh))
    step = jit_on(mesh, functools.partial(train_step, program), donate_argnums=0, out_shardings=outputs)
    return step.lower(state, abstract_frozen(program), batch, lr, seed, diagnose)


def train_step(
    program: Program, state: State, frozen: Params, batch: Batch, lr: jax.Array, seed: jax.Array, diagnose: jax.Array
) -> tuple[State, dict[str, jax.Array]]:
    """The next state, which does not depend on `diagnose`, and measures for `diagnostics.readable`."""
    scale = state.counters.get("loss_scale", 1.0)
    loss, grads, measures = loss_and_gradients(program, state.params, frozen, batch, seed, scale, diagnose)
    norm = optax.tree.norm(_in_float32(grads))
    stored = (state.params, state.optimizer)

    def update(grads: Params, stored: Any) -> tuple[Any, Any]:
        # In float32 even where the state is stored in bfloat16, so that each value is rounded once.
        clipped, (params, moments) = _in_float32((grads, stored))
        if limit := program.config.optim.clip_norm:
            clipped = optax.tree.scale(limit / jnp.maximum(norm, limit), clipped)
        return optimizer(program, lr).update(clipped, moments, params)

    def update_again() -> Params:  # behind a barrier, or the compiler would merge the two
        return update(*jax.lax.optimization_barrier((grads, stored)))[0]

    updates, moments = update(grads, stored)
    # An elementwise update is never held in memory. Rather than have every step store it, a diagnosis repeats it.
    diagnosed = update_again if is_elementwise(program.config.optim) else lambda: updates
    sums = diagnostics.sums(program, diagnose, grads, state.params, diagnosed)
    # The old state is read before it is overwritten, or the compiler would keep a copy of it.
    sums, finite = jax.lax.optimization_barrier((sums, jnp.isfinite(norm)))

    updated = cast_like((optax.apply_updates(_in_float32(state.params), updates), moments), stored, seed)
    params, moments = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, stored)
    counters = {"skipped_steps": state.counters["skipped_steps"] + ~finite}
    measures |= {"loss": loss, "grad_norm": norm, "sums": sums, **counters}
    if program.scales_loss:
        scaling, overflowed = loss_scale.adjusted(state.counters, loss, finite)
        counters |= scaling
        measures |= {"loss_scale": scaling["loss_scale"], "overflowed": overflowed}
    return State(params, moments, counters), measures


def cast_like(tree: Any, stored: Any, seed: jax.Array) -> Any:
    """In the dtypes of `stored`, with stochastic rounding to bfloat16.

    Rounding to the nearest would lose every change under about 1/512 of a value, such as a decay by 0.999.
    The noise is a hash, which fuses into the update for a few integer operations and is the same on any mesh.
    """

    def cast(x: jax.Array, like: jax.Array, number: int) -> jax.Array:
        if (x.dtype, like.dtype) == (jnp.float32, jnp.bfloat16):
            noise = hash_with_index(jnp.full(x.shape, seed[0] ^ hash_with_index(seed[1] + number))) >> 16
            # A bfloat16 is the upper half of a float32. The lower half carries into it as often as it is large.
            bits = (jax.lax.bitcast_convert_type(x, jnp.uint32) + noise) & jnp.uint32(0xFFFF0000)
            x = jnp.where(jnp.isnan(x), x, jax.lax.bitcast_convert_type(bits, jnp.float32))
        return x.astype(like.dtype)

    leaves, structure = jax.tree.flatten(stored)
    return jax.tree.map(cast, tree, stored, jax.tree.unflatten(structure, range(len(leaves))))


def _in_float32(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)
