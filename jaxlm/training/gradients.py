"""A batch's loss and gradients, summed over its micro-batches."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlm.data.batch import Batch
from jaxlm.kernels.cross_entropy import weighted_loss
from jaxlm.model.lora import seed_dropout
from jaxlm.model.weights import Params, bind
from jaxlm.parallel.sharding import constrain
from jaxlm.training import noise_scale
from jaxlm.training.program import Program
from jaxlm.training.state import abstract_state, random_key, shardings_of


def loss_and_gradients(
    program: Program, params: Params, frozen: Params, batch: Batch, seed: jax.Array, scale: Any, diagnose: Any
) -> tuple[jax.Array, Params, dict[str, jax.Array]]:
    """Of the weighted mean over the whole batch, however it is split; and the measures of the noise scale.

    The backward pass works on values `scale` times as large.
    """
    how, layout = program.execution, shardings_of(abstract_state(program).params)
    batch = batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(), 1e-9))
    # Cast once a step, and before the devices gather each other's shards.
    params = {name: x.astype(how.dtype) if name.endswith(".kernel") else x for name, x in params.items()}

    def loss(params: Params, rows: Batch, numbers: jax.Array) -> jax.Array:
        model = bind(program.model, frozen | params)
        seed_dropout(model, random_key(seed), numbers)
        hidden = model(rows.tokens, rows.segments, rows.positions, how)
        # The scale goes into the weights: on the result it would come after the head's gradients were rounded.
        return weighted_loss(hidden, model.output_head, rows.targets, scale * rows.weights, program.config.optim.z_loss)

    def differentiate(numbered_rows: tuple[Batch, jax.Array]) -> tuple[jax.Array, Params]:
        value, grads = jax.value_and_grad(loss)(params, *numbered_rows)
        results = value, jax.lax.with_sharding_constraint(grads, layout)
        return jax.tree.map(lambda x: x.astype(jnp.float32) / scale, results) if program.scales_loss else results

    whole = (batch, jnp.arange(len(batch.tokens)))
    if program.micro_batches == 1:
        return *differentiate(whole), {}

    def split(x: jax.Array) -> jax.Array:  # each takes rows at a stride, so that no row changes device
        return constrain(x.reshape(-1, program.micro_batches, *x.shape[1:]).swapaxes(0, 1), None, "batch")

    def accumulate(sums: Any, part: tuple[Batch, jax.Array]) -> tuple[Any, dict[str, jax.Array]]:
        value, grads = differentiate(part)
        noise = {"noise": noise_scale.terms(diagnose, grads, part[0].weights)} if program.config.log.noise_scale else {}
        return optax.tree.add(sums, (value, grads)), noise

    zeros = (jnp.zeros(()), jax.lax.with_sharding_constraint(optax.tree.zeros_like(params, jnp.float32), layout))
    (value, grads), measures = jax.lax.scan(accumulate, zeros, jax.tree.map(split, whole))
    return value, grads, measures
