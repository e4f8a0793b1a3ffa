"""The arrays that a step changes. They are created sharded: no device or host ever holds them all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.model.weights import Params, abstract_params, declared, initial_params
from jaxlm.parallel.sharding import jit_on, sharding
from jaxlm.training import loss_scale
from jaxlm.training.optimizer import optimizer
from jaxlm.training.program import Program


class State(NamedTuple):
    """Each field is one of a checkpoint's trees."""

    params: Params  # those that train. Frozen weights have no gradient, no moments and no place in a checkpoint
    optimizer: Any
    counters: dict[str, jax.Array]


def abstract_state(program: Program) -> State:
    """Each array's shape, dtype and sharding."""
    every = abstract_params(program.model, program.mesh, program.weight_dtype)
    params = {name: every[name] for name in program.trained}
    weights = declared(program.model)

    def placed(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        named = next((weights[part.key] for part in path if getattr(part, "key", None) in weights), None)
        where = sharding(program.mesh, leaf.shape, _axes(leaf.shape, named))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

    return jax.tree.map_with_path(placed, jax.eval_shape(lambda params: _starting_from(program, params), params))


def abstract_frozen(program: Program) -> dict[str, jax.ShapeDtypeStruct]:
    """The weights that do not train, held only in the dtype that they are used in."""
    every = abstract_params(program.model, program.mesh, program.execution.dtype)
    return {name: like for name, like in every.items() if name not in program.trained}


def initial_state(program: Program, given: Params | None = None) -> State:
    """The state of step 0. It takes over the `given` weights' buffers, and draws the rest from the seed."""

    def create(seed: jax.Array, given: Params) -> State:
        params = initial_params(program.model, random_key(seed)) | given
        return _starting_from(program, {name: params[name].astype(program.weight_dtype) for name in program.trained})

    seed = step_seed(program, 0)
    layout = shardings_of(abstract_state(program))
    return jit_on(program.mesh, create, out_shardings=layout, donate_argnums=1)(seed, given or {})


def step_seed(program: Program, step: int) -> np.ndarray:
    """What all of a step's random numbers follow from. Step 0 draws the initial weights."""
    return np.random.SeedSequence(program.config.seed, spawn_key=[step] if step else []).generate_state(2)


def random_key(seed: jax.Array) -> jax.Array:
    """Named, so that JAX's settings cannot change a run. Philox compiles faster, but jax 0.11 cannot shard it."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def _axes(shape: tuple[int, ...], weight: Any) -> Sequence[str | None]:
    """The logical axes of an array in the state, which may carry the name of a declared `weight`."""
    if weight is not None and shape == weight.shape:
        return weight.axes
    if weight is not None and weight.axes[0] == "layers" and shape == weight.shape[1:]:
        return weight.axes[1:]
    # Such as a factored moment or a preconditioner, whose longest axis is shared out.
    return ["width" if axis == np.argmax(shape) else None for axis in range(len(shape))]


def _starting_from(program: Program, params: Params) -> State:
    moments = optimizer(program, lr=0.0).init(params)
    scaling = loss_scale.initial() if program.scales_loss else {}
    return State(params, moments, {"skipped_steps": jnp.zeros((), jnp.int32), **scaling})
