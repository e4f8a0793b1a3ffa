"""The arrays that a step changes. They are created sharded: no device or host ever holds them all."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.model.weights import Params, abstract_params, initial_params
from jaxlm.parallel.sharding import jit_on, sharding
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

    def placed(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """A moment lives with the weight whose name it carries; counters are everywhere."""
        weight = params.get(getattr(path[-1], "key", ""))
        where = weight.sharding if weight is not None else sharding(program.mesh)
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


def _starting_from(program: Program, params: Params) -> State:
    moments = optimizer(program.config.optim, program.model, lr=0.0).init(params)
    return State(params, moments, {"skipped_steps": jnp.zeros((), jnp.int32)})
