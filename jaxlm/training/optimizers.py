"""The learning rate schedules and the optimizers: AdamW, SGD, Muon, and any optax optimizer by its import path."""

import inspect
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec

from jaxlm.config import OptimConfig
from jaxlm.config.user_code import import_object
from jaxlm.errors import InputError, did_you_mean, refuse
from jaxlm.model.weights import Params, is_matrix, is_stacked
from jaxlm.parallel.sharding import sharding

# Jordan et al.'s quintic. It is steep at 0, and brings every singular value within about 0.3 of 1.
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
_MUON_ROLES = ("matrix", "adapter", "expert")
_MUON_UPDATE_RMS = 0.2  # as a typical AdamW update's, so that one learning rate and one weight decay suit both


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The learning rate of `step`, counted from 1, in a run of `steps`. The optimizer's state has no part in it."""
    warmup, decay_start = config.warmup(steps), config.decay_start(steps)
    if step <= warmup:
        return config.lr * step / warmup
    if step <= decay_start or config.schedule == "constant":
        return config.lr
    min_lr = config.lr / 10 if config.min_lr is None else config.min_lr
    progress = (step - decay_start) / (steps - decay_start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    return min_lr + (config.lr - min_lr) * remaining


def build_optimizer(
    config: OptimConfig, lr: Any, weights: Mapping[str, Any], mesh: Mesh, compute_dtype: Any
) -> optax.GradientTransformation:
    """The optimizer of the declared `weights`, for a step with the learning rate `lr`."""
    direction = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    if config.muon_head:
        direction = with_orthogonal_head(direction)
    if config.name == "sgd":
        direction = optax.trace(config.beta1)
    elif config.name == "muon":
        labels = {name: "muon" if weight.role in _MUON_ROLES else "adam" for name, weight in weights.items()}
        specs = {name: sharding(mesh, weight.shape, weight.axes).spec for name, weight in weights.items()}
        direction = optax.partition({"muon": muon(config.beta1, specs, compute_dtype), "adam": direction}, labels)
    elif config.is_imported:
        direction = imported_optimizer(config, {name for name, weight in weights.items() if is_stacked(weight)})

    def rate(name: str) -> Any:
        multiplier = config.lr_multipliers["head_lr" if name == "head" else "embedding_lr"]
        return lr * multiplier if weights[name].role == "embedding" else lr

    def scale_by_learning_rate(directions: Params, _: Any) -> Params:
        return {name: -rate(name) * x for name, x in directions.items()}

    decay = optax.add_decayed_weights(config.weight_decay, {name: is_matrix(x) for name, x in weights.items()})
    # A checkpoint names the moments by their position in this chain, so add new transformations only at its end.
    return optax.chain(direction, decay, optax.stateless(scale_by_learning_rate))


def is_elementwise(config: OptimConfig) -> bool:
    """Whether each number's update depends only on its own gradient, value and moments."""
    return config.name in ("adamw", "sgd")


def muon(momentum: float, specs: Mapping[str, PartitionSpec], dtype: Any) -> optax.GradientTransformation:
    """Muon's direction for [..., inputs, outputs] weights: the Nesterov momentum, orthogonalized in `dtype`."""

    def direction(path: Any, x: jax.Array) -> jax.Array:
        norm = jnp.linalg.norm(x, axis=(-2, -1), keepdims=True)
        orthogonal = _orthogonalize_sharded((x / jnp.maximum(norm, 1e-15)).astype(dtype), specs[path[-1].key])
        return _MUON_UPDATE_RMS * math.sqrt(max(x.shape[-2:])) * orthogonal.astype(jnp.float32)

    def directions(momenta: Params, _: Any) -> Params:
        return jax.tree.map_with_path(direction, momenta)

    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(directions))


def _orthogonalize_sharded(stack: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Newton-Schulz needs whole matrices, so the devices trade their shards for whole ones, and then trade back.

    Nothing is computed twice, and no device holds the whole stack.
    """
    splits = [(axis, names) for axis, names in enumerate(tuple(spec)[-2:], 1) if names]

    def on_each_device(shard: jax.Array) -> jax.Array:
        x = matrices = jax.lax.collapse(shard, 0, -2)  # of every layer and every expert
        devices = math.prod(jax.lax.axis_size(names) for _, names in splits)
        x = jnp.pad(x, [(0, -len(x) % devices), (0, 0), (0, 0)])
        for axis, names in splits:
            x = jax.lax.all_to_all(x, names, split_axis=0, concat_axis=axis, tiled=True)
        x = _newton_schulz(x)
        for axis, names in reversed(splits):
            x = jax.lax.all_to_all(x, names, split_axis=axis, concat_axis=0, tiled=True)
        return x[: len(matrices)].reshape(shard.shape)

    return jax.shard_map(on_each_device, in_specs=spec, out_specs=spec, check_vma=False)(stack)


def _newton_schulz(x: jax.Array) -> jax.Array:
    """Orthogonalizes [layers, rows, columns] matrices whose singular values are at most 1."""
    if x.shape[1] > x.shape[2]:  # so that the Gram matrix is the smaller one
        return _newton_schulz(x.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS

    def iterate(_: Any, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * (gram @ gram)) @ x

    return jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, iterate, x)


def with_orthogonal_head(adam: optax.GradientTransformation) -> optax.GradientTransformation:
    """`adam`, except that the head's direction is its momentum, orthogonalized. The state stays Adam's own."""

    def update(grads: Params, state: Any, params: Any = None) -> tuple[Params, Any]:
        directions, state = adam.update(grads, state, params)
        # Each token's row is first divided by the size of its gradients, or only the commonest tokens would count.
        rows = state.mu["head"] * jax.lax.rsqrt(state.nu["head"].mean(-1, keepdims=True) + 1e-30)
        return directions | {"head": _MUON_UPDATE_RMS * math.sqrt(max(rows.shape)) * _orthogonalize_tall(rows)}, state

    return optax.GradientTransformation(adam.init, update)


def _orthogonalize_tall(x: jax.Array) -> jax.Array:
    """`_newton_schulz` of one matrix of any norm, iterating on its Gram matrix alone.

    The tall matrix is multiplied twice, not twice in each iteration, and its rows can stay sharded.
    The Gram matrix squares the condition number, so this needs all of float32.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    identity = jnp.eye(x.shape[1])

    def iterate(_: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        gram, product = carry
        factor = a * identity + b * gram + c * (gram @ gram)
        return factor @ gram @ factor, product @ factor

    with jax.default_matmul_precision("highest"):
        gram = x.T @ x
        squared_norm = jnp.maximum(jnp.trace(gram), 1e-30)
        _, product = jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, iterate, (gram / squared_norm, identity))
        return x @ (product * jax.lax.rsqrt(squared_norm))


def imported_optimizer(config: OptimConfig, stacked: Collection[str]) -> optax.GradientTransformation:
    """The direction of the optimizer that `optim.name` imports: its update at the peak learning rate, over that rate.

    It sees each layer of the `stacked` weights as a separate array, since it may take norms or depend on shapes.
    """
    inner = _import_optimizer(config)

    def unstack(tree: Params) -> dict[str, Any]:
        return {name: jnp.unstack(x) if name in stacked else x for name, x in tree.items()}

    def init(params: Params) -> Any:
        # Scalars stay in float32 beside bfloat16 weights, or an injected decay of 0.999 would be stored as 1.
        states = (inner.init(unstack(tree)) for tree in (params, optax.tree.cast(params, jnp.float32)))
        return jax.tree.map(lambda stored, exact: stored if jnp.ndim(stored) else exact, *states)

    def update(grads: Params, state: Any, params: Params) -> tuple[Params, Any]:
        updates, state = inner.update(unstack(grads), state, unstack(params))
        return {name: (jnp.stack(x) if name in stacked else x) / -config.lr for name, x in updates.items()}, state

    return optax.GradientTransformation(init, update)


def _import_optimizer(config: OptimConfig) -> Any:
    factory = import_object("optim.name", config.name)
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        if "learning_rate" not in parameters:
            raise InputError(f"optim.name: {config.name} must take a learning_rate and return an optax optimizer")
        refuse(
            f"optim.args: {config.name} has no argument {name!r}{did_you_mean(name, parameters)}"
            for name in config.args
            if name not in parameters
        )
    # `optim.weight_decay` is applied to every optimizer, so the optimizer's own default must not add to it.
    no_decay = {"weight_decay": 0.0} if "weight_decay" in parameters else {}
    return factory(learning_rate=config.lr, **no_decay | config.args)
