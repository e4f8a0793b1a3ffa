"""One training step: accumulate the gradient, clip it, and update unless it is not finite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlm.data.batch import Batch, padding_row
from jaxlm.kernels.cross_entropy import weighted_loss
from jaxlm.model.lora import seed_dropout
from jaxlm.model.weights import Params, bind
from jaxlm.parallel.sharding import constrain, jit_on, sharding
from jaxlm.training import diagnostics
from jaxlm.training.optimizer import optimizer
from jaxlm.training.program import Program
from jaxlm.training.state import State, abstract_frozen, abstract_state, random_key, shardings_of


def lower_step(program: Program) -> jax.stages.Lowered:
    """`train_step`, ready to compile. It allocates nothing, so it works for devices that are not here."""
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
    loss, grads = loss_and_gradients(program, state.params, frozen, batch, seed)
    norm = optax.tree.norm(_in_float32(grads))
    stored = (state.params, state.optimizer)

    def update() -> tuple[Params, Any]:
        # In float32 even where the state is stored in bfloat16, so that each value is rounded once.
        clipped, (params, moments) = _in_float32((grads, stored))
        if limit := program.config.optim.clip_norm:
            clipped = optax.tree.scale(limit / jnp.maximum(norm, limit), clipped)
        return optimizer(program.config.optim, program.model, lr).update(clipped, moments, params)

    sums = diagnostics.sums(program, diagnose, grads, state.params, lambda: update()[0])
    sums, finite = jax.lax.optimization_barrier((sums, jnp.isfinite(norm)))
    updates, moments = update()
    updated = (optax.apply_updates(_in_float32(state.params), updates), moments)
    params, moments = jax.tree.map(lambda new, old: jnp.where(finite, new.astype(old.dtype), old), updated, stored)
    counters = {"skipped_steps": state.counters["skipped_steps"] + ~finite}
    return State(params, moments, counters), {"loss": loss, "grad_norm": norm, "sums": sums, **counters}


def loss_and_gradients(
    program: Program, params: Params, frozen: Params, batch: Batch, seed: jax.Array
) -> tuple[jax.Array, Params]:
    """Of the weighted mean over the whole batch, however it is split into micro-batches."""
    how, layout = program.execution, shardings_of(abstract_state(program).params)
    batch = batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(), 1e-9))
    # Cast once a step, and before the devices gather each other's shards.
    params = {name: x.astype(how.dtype) if name.endswith(".kernel") else x for name, x in params.items()}

    def loss(params: Params, rows: Batch, numbers: jax.Array) -> jax.Array:
        model = bind(program.model, frozen | params)
        seed_dropout(model, random_key(seed), numbers)
        hidden = model(rows.tokens, rows.segments, rows.positions, how)
        return weighted_loss(hidden, model.output_head, rows.targets, rows.weights)

    def differentiate(numbered_rows: tuple[Batch, jax.Array]) -> tuple[jax.Array, Params]:
        value, grads = jax.value_and_grad(loss)(params, *numbered_rows)
        return value, jax.lax.with_sharding_constraint(grads, layout)

    whole, count = (batch, jnp.arange(len(batch.tokens))), len(batch.tokens) // program.rows_at_once
    if count == 1:
        return differentiate(whole)

    def split(x: jax.Array) -> jax.Array:  # every count-th row, so that no row changes device
        return constrain(x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), None, "batch")

    def accumulate(sums: Any, part: Any) -> tuple[Any, None]:
        return optax.tree.add(sums, differentiate(part)), None

    zeros = (jnp.zeros(()), jax.lax.with_sharding_constraint(optax.tree.zeros_like(params, jnp.float32), layout))
    return jax.lax.scan(accumulate, zeros, jax.tree.map(split, whole))[0]


def _in_float32(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)
