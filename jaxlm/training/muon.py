"""Muon: each matrix moves along its Nesterov momentum, with every singular value brought close to 1.

The Newton-Schulz iteration needs whole matrices. So the devices that shard a stack of layers trade their shards
for whole layers, work on those alone, and trade back: nothing is computed twice, and no device holds the stack.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from jaxlm.model.weights import Params, abstract_params
from jaxlm.training.program import Program

_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # Jordan et al.'s: steep at 0, and within about 0.3 of 1
_RMS = 0.2  # of a typical AdamW update, so that one rate and one weight decay suit both


def muon(program: Program) -> optax.GradientTransformation:
    """From the gradients of [layers, inputs, outputs] weights to the directions of their updates."""
    weights = abstract_params(program.model, program.mesh, jnp.float32)

    def direction(path: Any, momentum: jax.Array) -> jax.Array:
        size = jnp.linalg.norm(momentum, axis=(1, 2), keepdims=True)
        unit = (momentum / jnp.maximum(size, 1e-15)).astype(program.execution.dtype)
        orthogonal = _on_whole_layers(unit, weights[path[-1].key].sharding)
        return _RMS * math.sqrt(max(momentum.shape[1:])) * orthogonal.astype(jnp.float32)

    def directions(momenta: Params, _: Any) -> Params:
        return jax.tree.map_with_path(direction, momenta)

    return optax.chain(optax.trace(program.config.optim.beta1, nesterov=True), optax.stateless(directions))


def _on_whole_layers(stack: jax.Array, layout: NamedSharding) -> jax.Array:
    splits = [(axis, names) for axis, names in enumerate(layout.spec) if names]

    def on_each_device(x: jax.Array) -> jax.Array:
        devices = math.prod(jax.lax.axis_size(names) for _, names in splits)
        x = jnp.pad(x, [(0, -len(x) % devices), (0, 0), (0, 0)])
        for axis, names in splits:
            x = jax.lax.all_to_all(x, names, split_axis=0, concat_axis=axis, tiled=True)
        x = _orthogonalized(x)
        for axis, names in reversed(splits):
            x = jax.lax.all_to_all(x, names, split_axis=axis, concat_axis=0, tiled=True)
        return x[: len(stack)]

    return jax.shard_map(on_each_device, in_specs=layout.spec, out_specs=layout.spec, check_vma=False)(stack)


def _orthogonalized(x: jax.Array) -> jax.Array:
    """Of [layers, rows, columns], whose singular values are at most 1."""
    if x.shape[1] > x.shape[2]:  # so that the Gram matrix is the smaller one
        return _orthogonalized(x.mT).mT
    a, b, c = _QUINTIC

    def iterate(_: Any, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * (gram @ gram)) @ x

    return jax.lax.fori_loop(0, _ITERATIONS, iterate, x)
