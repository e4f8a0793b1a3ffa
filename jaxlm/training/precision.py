"""Mixed precision: the working copy of the weights, stochastic rounding to bfloat16, and the float16 loss scale."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlm.checkpoint.format import hash_with_index
from jaxlm.model.fusion import fused_model, fused_params
from jaxlm.model.layers import with_quantized_matmuls
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, Weights, declared, dtype_of, is_stacked
from jaxlm.parallel.sharding import sharding
from jaxlm.training.state import Program

_MIN_LOSS_SCALE, _MAX_LOSS_SCALE = 1.0, 2.0**32  # every scale is a power of two, which rounds nothing
_STEPS_TO_DOUBLE_SCALE = 1000


def working_copy(program: Program, params: Params) -> tuple[Transformer, Weights, Callable[[Weights], Params]]:
    """The model to run, its weights, and a function that turns their float32 gradients into those of `params`.

    The matrices are cast to the compute dtype here, once a step, before the devices all-gather each other's shards.
    """
    model = program.with_backend(fused_model(program.config.model)) if program.fuses_matmuls else program.model
    model = with_quantized_matmuls(model, program.config.train.quantize)
    declarations = declared(model)

    def arrange(params: Params) -> Weights:
        weights: Weights = fused_params(model, params) if program.fuses_matmuls else dict(params)
        if not program.execution.scan_layers:  # so that a layer's gradient accumulates where its matmul leaves it
            weights |= {name: tuple(jnp.unstack(x)) for name, x in weights.items() if is_stacked(declarations[name])}
        return constrain_weights(program, model, weights)

    def dtype(name: str) -> Any:
        is_cast = declarations[name].role in ("matrix", "expert")
        return dtype_of(declarations[name], program.execution.dtype if is_cast else program.weight_dtype)

    weights, transpose = jax.vjp(arrange, to_float32(params))
    weights = {name: optax.tree.cast(x, dtype(name)) for name, x in weights.items()}
    return model, weights, lambda grads: constrain_weights(program, program.model, *transpose(grads))


def constrain_weights(program: Program, model: Transformer, weights: Weights) -> Weights:
    """Pins weights, or their gradients, to the shardings that `model` declares."""

    def pin(declaration: Any, x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, sharding(program.mesh, x.shape, declaration.axes[-x.ndim :]).spec)

    declarations = declared(model)
    return {name: jax.tree.map(functools.partial(pin, declarations[name]), x) for name, x in weights.items()}


def to_float32(tree: Any) -> Any:
    """Casts the floating-point arrays, and leaves counters as they are."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def cast_like(tree: Any, stored: Any, seed: jax.Array) -> Any:
    """Casts `tree` to the dtypes of `stored`, with stochastic rounding to bfloat16.

    Rounding to the nearest would lose every change under about 1/512 of a value, such as a decay by 0.999.
    The noise is a hash, which fuses into the update for a few integer operations and is the same on any mesh.
    """

    def cast(x: jax.Array, like: jax.Array, index: int) -> jax.Array:
        if (x.dtype, like.dtype) == (jnp.float32, jnp.bfloat16):
            noise = hash_with_index(jnp.full(x.shape, seed[0] ^ hash_with_index(seed[1] + index))) >> 16
            # A bfloat16 is the upper half of a float32. The larger the lower half, the more often the noise carries.
            bits = (jax.lax.bitcast_convert_type(x, jnp.uint32) + noise) & jnp.uint32(0xFFFF0000)
            x = jnp.where(jnp.isnan(x), x, jax.lax.bitcast_convert_type(bits, jnp.float32))
        return x.astype(like.dtype)

    leaves, structure = jax.tree.flatten(stored)
    return jax.tree.map(cast, tree, stored, jax.tree.unflatten(structure, range(len(leaves))))


def update_loss_scale(
    counters: Mapping[str, jax.Array], loss: jax.Array, finite: jax.Array
) -> tuple[dict[str, jax.Array], jax.Array]:
    """The loss scale's counters after a step whose gradient was `finite` or not, and whether the step overflowed.

    The scale stays as high as it can, so that small float16 gradients do not round to 0.
    """
    scale, steps = counters["loss_scale"], counters["steps_at_scale"] + finite
    overflowed = ~finite & jnp.isfinite(loss) & (scale > _MIN_LOSS_SCALE)  # no scale can fix the forward pass
    doubles = steps >= _STEPS_TO_DOUBLE_SCALE
    scale = jnp.minimum(scale * jnp.where(overflowed, 0.5, jnp.where(doubles, 2.0, 1.0)), _MAX_LOSS_SCALE)
    return {"loss_scale": scale, "steps_at_scale": jnp.where(overflowed | doubles, 0, steps)}, overflowed
