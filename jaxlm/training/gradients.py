"""A batch's loss and gradients: summed over each replica's micro-batches, and then once over the replicas."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from jaxlm.data.batch import Batch
from jaxlm.kernels.cross_entropy import weighted_loss
from jaxlm.model.fusion import fused_model, fused_params
from jaxlm.model.lora import seed_dropout
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, bind, declared
from jaxlm.parallel.sharding import constrain, sharding
from jaxlm.training import noise_scale
from jaxlm.training.program import Program
from jaxlm.training.state import random_key

Weights = dict[str, Any]
"""`Params` as a step works on them: perhaps fused, and for unrolled layers with each stack as a tuple of its layers."""
Rows = tuple[Batch, jax.Array]
"""Some rows, and their numbers in the whole batch."""


def loss_and_gradients(
    program: Program, params: Params, frozen: Params, batch: Batch, seed: jax.Array, scale: Any, diagnose: Any
) -> tuple[jax.Array, Params, dict[str, jax.Array]]:
    """Of the weighted mean over the whole batch, however it is split; and the measures of the noise scale.

    The backward pass works on values `scale` times as large.
    """
    batch = batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(), 1e-9))
    arguments = (params, frozen, (batch, jnp.arange(len(batch.tokens))), seed, scale, diagnose)
    if program.mesh.shape["data"] == 1:
        return _on_a_replica(program, *arguments)

    # By hand, or the compiler would sum every micro-batch's gradients over the slow links, in 16 bits.
    each, same = PartitionSpec("data"), PartitionSpec()
    specs = {"in_specs": (same, same, each, same, same, same), "out_specs": (same, same, each)}

    @functools.partial(jax.shard_map, axis_names={"data"}, check_vma=False, **specs)
    def on_each_replica(*arguments: Any) -> Any:
        loss, grads, measures = _on_a_replica(program, *arguments)
        return *jax.lax.psum((loss, grads), "data"), measures

    return on_each_replica(*arguments)


def _on_a_replica(
    program: Program, params: Params, frozen: Params, rows: Rows, seed: jax.Array, scale: Any, diagnose: Any
) -> tuple[jax.Array, Params, dict[str, jax.Array]]:
    how = program.execution
    model = fused_model(program.config.model) if program.fuses_matmuls else program.model
    exact, to_params = jax.vjp(functools.partial(_arranged, program, model), _as(jnp.float32, params))
    # Cast once a step, and before the devices gather each other's shards.
    weights = {
        name: _as(how.dtype if name.endswith(".kernel") else program.weight_dtype, exact[name]) for name in exact
    }

    def loss(weights: Weights, frozen: Params, batch: Batch, numbers: jax.Array) -> jax.Array:
        bound = bind(model, frozen | weights)
        seed_dropout(bound, random_key(seed), numbers)
        hidden, _ = bound(batch.tokens, batch.segments, batch.positions, how)
        # The scale goes into the weights: on the result it would come after the head's gradients were rounded.
        scaled = scale * batch.weights
        return weighted_loss(hidden, bound.output_head, batch.targets, scaled, program.config.optim.z_loss)

    def differentiate(weights: Weights, frozen: Params, rows: Rows) -> tuple[jax.Array, Weights]:
        if program.sums_in_matmuls:  # the compiler cancels this cast against the matmuls' own, but not in the gradients
            weights = _as(jnp.float32, weights)
        value, grads = jax.value_and_grad(loss)(weights, frozen, *rows)
        return value, _as(jnp.float32, _sharded(program, model, grads))

    def finished(value: jax.Array, grads: Weights) -> tuple[jax.Array, Params]:
        results = value, _sharded(program, program.model, *to_params(grads))
        return jax.tree.map(lambda x: x / scale, results) if program.scales_loss else results

    if program.micro_batches == 1:
        return *finished(*differentiate(weights, frozen, rows)), {}

    def accumulate(carry: Any, rows: Rows) -> tuple[Any, dict[str, jax.Array]]:
        weights, frozen, sums = carry
        results, measures = differentiate(weights, frozen, rows), {}
        if program.config.log.noise_scale:
            measures["noise"] = noise_scale.terms(diagnose, finished(*results)[1], rows[0].weights)
        if program.pipelines_layers:
            # If XLA could gather the next micro-batch's weights early, it would hold the activations of two.
            weights, frozen = jax.lax.optimization_barrier((weights, frozen))
        return (weights, frozen, optax.tree.add(sums, results)), measures

    zeros = (jnp.zeros(()), _sharded(program, model, optax.tree.zeros_like(exact)))
    (*_, sums), measures = jax.lax.scan(accumulate, (weights, frozen, zeros), _split(program, rows))
    return *finished(*sums), measures


def _split(program: Program, rows: Rows) -> Rows:
    """Into micro-batches, along a new first axis. Each takes rows at a stride, so that no row changes device."""
    batch, numbers = jax.tree.map(
        lambda x: constrain(x.reshape(-1, program.micro_batches, *x.shape[1:]).swapaxes(0, 1), None, "batch"), rows
    )
    if program.pipelines_layers:  # the embedding gathers them, and that too would be done a micro-batch early
        batch = batch._replace(tokens=constrain(batch.tokens))
    return batch, numbers


def _arranged(program: Program, model: Transformer, params: Params) -> Weights:
    weights: Weights = fused_params(model, params) if program.fuses_matmuls else dict(params)
    if not program.execution.scan_layers:  # so that a layer's gradient is summed where its matmul leaves it
        weights |= {name: tuple(jnp.unstack(x)) for name, x in weights.items() if name.startswith("blocks.")}
    return _sharded(program, model, weights)


def _sharded(program: Program, model: Transformer, weights: Weights) -> Weights:
    """Pinned to the layouts that `model` declares."""

    def pin(param: Any, x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, sharding(program.mesh, x.shape, param.axes[-x.ndim :]).spec)

    params = declared(model)
    return {name: jax.tree.map(functools.partial(pin, params[name]), x) for name, x in weights.items()}


def _as(dtype: Any, tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype), tree)
