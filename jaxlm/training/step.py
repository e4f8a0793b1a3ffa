"""One training step: accumulate the gradient over micro-batches and devices, clip it, and update the weights."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from jaxlm.data.rows import Batch
from jaxlm.model.lora import seed_dropout
from jaxlm.model.weights import Params, Weights, bind
from jaxlm.parallel.sharding import constrain, jit_on, sharding
from jaxlm.training import balancing, diagnostics
from jaxlm.training.balancing import Balance
from jaxlm.training.batches import abstract_batch
from jaxlm.training.objectives import BoundModel, Metrics
from jaxlm.training.precision import constrain_weights, to_float32, update_loss_scale, working_copy
from jaxlm.training.reference import bound_reference
from jaxlm.training.state import Program, State, abstract_frozen, abstract_state, random_key, shardings_of
from jaxlm.training.step_checks import check_step
from jaxlm.training.update import apply_gradients


def lower_step(program: Program) -> jax.stages.Lowered:
    """`train_step`, ready to compile. It allocates nothing, so it also works for devices that are not present."""
    check_step(program)
    mesh, state, batch = program.mesh, abstract_state(program), abstract_batch(program)
    lr = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding(mesh))
    seed = jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=sharding(mesh))
    diagnose = jax.ShapeDtypeStruct((), bool, sharding=sharding(mesh))
    outputs = (shardings_of(state), sharding(mesh))
    step = jit_on(mesh, functools.partial(train_step, program), donate_argnums=0, out_shardings=outputs)
    return step.lower(state, abstract_frozen(program), batch, lr, seed, diagnose)


def train_step(
    program: Program, state: State, frozen: Params, batch: Batch, lr: jax.Array, seed: jax.Array, diagnose: jax.Array
) -> tuple[State, dict[str, Any]]:
    """The next state, and the measures for `diagnostics.to_metrics`. `diagnose` never changes the state.

    A step whose gradient is not finite leaves the weights and the optimizer's moments as they were.
    """
    inputs = (batch, seed, state.counters.get("loss_scale", 1.0), diagnose, Balance.of(state.counters, batch))
    loss, grads, metrics, noise = loss_and_gradients(program, state.params, frozen, *inputs)
    grad_norm = optax.tree.norm(to_float32(grads))
    params, moments, stats = apply_gradients(program, state, grads, grad_norm, lr, seed, diagnose)
    finite = jnp.isfinite(grad_norm)
    counters = {"skipped_steps": state.counters["skipped_steps"] + ~finite}
    measures = {"loss": loss, "grad_norm": grad_norm, "metrics": metrics, "noise": noise, "stats": stats, **counters}
    if program.scales_loss:
        scale_counters, overflowed = update_loss_scale(state.counters, loss, finite)
        counters |= scale_counters
        measures |= {"loss_scale": counters["loss_scale"], "overflowed": overflowed}
    if program.config.model.experts:
        expert_counters, measures["metrics"] = balancing.update_counters(state.counters, metrics, finite)
        counters |= expert_counters
    diagnostics.check_metric_names(metrics, also_taken=stats)
    return State(params, moments, counters), measures


class IndexedRows(NamedTuple):
    """Some rows of the global batch: a replica's share, or one micro-batch."""

    batch: Batch
    indices: jax.Array  # [batch]: each row's index in the global batch, which seeds its dropout
    shares: jax.Array  # [batch, seq]: each token's share of the global batch's total weight


def loss_and_gradients(
    program: Program,
    params: Params,
    frozen: Params,
    batch: Batch,
    seed: jax.Array | None,
    scale: Any,
    diagnose: Any,
    balance: Balance | None = None,
) -> tuple[jax.Array, Params, Metrics, jax.Array | None]:
    """The global batch's loss, gradients and metrics, and each micro-batch's terms for the gradient noise scale.

    The backward pass works on values `scale` times as large, which keeps float16 gradients from underflowing.
    Without a `seed` there is no dropout.
    """
    normalizer, batch = jnp.maximum(program.objective.normalizer(batch), 1e-9), program.objective._with_totals(batch)
    rows = IndexedRows(batch, jnp.arange(len(batch.tokens)), batch.weights / jnp.maximum(batch.weights.sum(), 1e-9))
    common = (params, frozen, normalizer, seed, scale, diagnose, balance)
    if program.mesh.shape["data"] == 1:
        return _accumulate(program, rows, *common)

    # Data-parallel replicas all-reduce once a step. The compiler would do it for every micro-batch, in 16 bits.
    split, whole = PartitionSpec("data"), PartitionSpec()
    specs: dict[str, Any] = {"in_specs": (split, whole), "out_specs": (whole, whole, whole, split)}

    @functools.partial(jax.shard_map, axis_names={"data"}, check_vma=False, **specs)
    def on_each_replica(rows: IndexedRows, common: Any) -> Any:
        *sums, noise = _accumulate(program, rows, *common)
        return *jax.lax.psum(sums, "data"), noise

    return on_each_replica(rows, common)


def _accumulate(
    program: Program,
    rows: IndexedRows,
    params: Params,
    frozen: Params,
    normalizer: jax.Array,
    seed: jax.Array | None,
    scale: Any,
    diagnose: Any,
    balance: Balance | None,
) -> tuple[jax.Array, Params, Metrics, jax.Array | None]:
    """Gradient accumulation: `loss_and_gradients` of one replica's rows, summed over its micro-batches."""
    model, weights, to_param_grads = working_copy(program, params)

    def scaled_loss(weights: Weights, frozen: Params, rows: IndexedRows) -> tuple[jax.Array, Metrics]:
        transformer = bind(model, frozen | weights)
        if seed is not None:
            seed_dropout(transformer, random_key(seed), rows.indices)
        forward = functools.partial(transformer, how=program.execution)
        bound = BoundModel(forward, transformer.output_head, rows.batch, model.config.logit_soft_cap)
        bound.reference = bound_reference(program, frozen, rows.batch)
        loss, sums = program.objective._normalized_loss(bound, rows.batch, normalizer / scale)
        metrics = {name: jnp.float32(total) / normalizer for name, total in sums.items()}
        if program.config.model.experts:  # takes the routing out of `aux`, and adds to the gradient only
            router_loss, routing = balancing.router_loss(program.config, bound.aux, rows.batch, balance)
            loss, metrics = loss + scale * router_loss, metrics | routing
        # The blocks' auxiliary outputs are [layers, batch, seq]. Layers add up their loss, and average the rest.
        aux = {name: (to_float32(x) * rows.shares).sum((1, 2)) for name, x in bound.aux.items()}
        if "loss" in aux:
            metrics["aux_loss"] = aux.pop("loss").sum()
            loss += scale * metrics["aux_loss"]
        diagnostics.check_metric_names(aux, also_taken=metrics)
        return loss, metrics | {name: by_layer.mean() for name, by_layer in aux.items()}

    def differentiate(weights: Weights, frozen: Params, rows: IndexedRows) -> tuple[tuple[jax.Array, Weights], Metrics]:
        if program.accumulates_in_matmuls:  # the matmuls cancel this cast for their inputs, but not for the gradients
            weights = to_float32(weights)
        (loss, metrics), grads = jax.value_and_grad(scaled_loss, has_aux=True)(weights, frozen, rows)
        return (loss, to_float32(constrain_weights(program, model, grads))), metrics

    def unscale(loss: jax.Array, grads: Weights) -> tuple[jax.Array, Params]:
        results = loss, to_param_grads(grads)
        return jax.tree.map(lambda x: x / scale, results) if program.scales_loss else results

    if program.micro_batches == 1:
        results, metrics = differentiate(weights, frozen, rows)
        return *unscale(*results), metrics, None

    def add_micro_batch(carry: Any, rows: IndexedRows) -> tuple[Any, Any]:
        weights, frozen, sums = carry
        results, metrics = differentiate(weights, frozen, rows)
        noise = None
        if program.config.log.noise_scale:
            noise = diagnostics.noise_terms(diagnose, unscale(*results)[1], rows.shares)
        if program.prefetches_weights:
            # If XLA could gather the next micro-batch's weights early, it would hold the activations of two.
            weights, frozen = jax.lax.optimization_barrier((weights, frozen))
        return (weights, frozen, optax.tree.add(sums, results)), (metrics, noise)

    zeros = (jnp.zeros(()), constrain_weights(program, model, optax.tree.zeros_like(weights, jnp.float32)))
    (*_, sums), (metrics, noise) = jax.lax.scan(add_micro_batch, (weights, frozen, zeros), _split(program, rows))
    return *unscale(*sums), jax.tree.map(lambda x: x.sum(0), metrics), noise


def _split(program: Program, rows: IndexedRows) -> IndexedRows:
    """Splits rows into micro-batches, on a new first axis. Each takes groups at a stride, so no row changes device."""
    count, group = program.micro_batches, [program.group_size] if program.group_size > 1 else []

    def split(x: jax.Array) -> jax.Array:
        micro_batches = x.reshape(-1, count, *group, *x.shape[1:]).swapaxes(0, 1).reshape(count, -1, *x.shape[1:])
        return constrain(micro_batches, None, *("batch", "seq")[: x.ndim])

    rows = jax.tree.map(split, rows)
    if program.prefetches_weights:  # the embedding all-gathers the tokens, which XLA would also do a micro-batch early
        rows = rows._replace(batch=rows.batch._replace(tokens=constrain(rows.batch.tokens)))
    return rows
