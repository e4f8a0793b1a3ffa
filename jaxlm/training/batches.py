"""A step's batch as its objective sees it: the dataset's rows and the objective's extra arrays, on the devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config.user_code import reporting_errors
from jaxlm.data.rows import Batch, batch_type
from jaxlm.errors import InputError
from jaxlm.parallel.sharding import batch_sharding, shard_rows
from jaxlm.training.objectives import Objective
from jaxlm.training.state import Program


def device_batch(program: Program, rows: Batch) -> Batch:
    """The global batch, from this process's `local_rows` of it."""
    return shard_rows(program.mesh, with_extra_arrays(program.objective, rows), program.config.train.batch_size)


def abstract_batch(program: Program) -> Batch:
    """The shape, dtype and sharding of each array of a `device_batch`."""

    def abstract(x: np.ndarray) -> jax.ShapeDtypeStruct:
        shape = (program.config.train.batch_size, *x.shape[1:])
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=batch_sharding(program.mesh, shape))

    sample = sample_rows(program.group_size, program.config.data.seq_len, program.config.model.vocab_size)
    return jax.tree.map(abstract, with_extra_arrays(program.objective, sample))


def sample_rows(count: int, seq_len: int, vocab_size: int) -> Batch:
    """Rows of random tokens, to try an objective on."""
    positions = np.tile(np.arange(seq_len, dtype=np.int32), (count, 1))
    tokens, targets = np.random.default_rng(0).integers(vocab_size, size=(2, *positions.shape), dtype=np.int32)
    return Batch(tokens, targets, np.ones_like(tokens), positions, np.ones(tokens.shape, np.float32))


def with_extra_arrays(objective: Objective, rows: Batch) -> Batch:
    """The objective sees one group at a time, so its arrays cannot depend on which rows a host holds."""
    if type(objective).extra_arrays is Objective.extra_arrays:
        return rows
    size, name = objective.group_size, f"objective.name: {objective.config.objective.name}.extra_arrays"
    with reporting_errors(f"{name} failed", type(objective).__module__):
        # Copies, so that a mask which is edited in place does not change the batch's own weights.
        groups = [Batch(*(x[row : row + size].copy() for x in rows)) for row in range(0, len(rows.tokens), size)]
        # The step is compiled for the arrays of the sample, so every group must give the same kinds.
        sample = sample_rows(size, rows.tokens.shape[1], objective.config.model.vocab_size)
        expected, *extras = (_checked(objective.extra_arrays(group), group, name) for group in [sample, *groups])
        for arrays in extras:
            if _kinds(arrays) != _kinds(expected):
                raise InputError(f"{name} must always return the same arrays: {_kinds(expected)}, not {_kinds(arrays)}")
        joined = {key: np.concatenate([arrays[key] for arrays in extras]) for key in expected}
        return batch_type(*sorted(joined))(*rows, **joined)


def _checked(extras: Any, group: Batch, name: str) -> dict[str, np.ndarray]:
    """`extras` in the dtypes that they have on a device, where nothing has 64 bits."""
    if not isinstance(extras, dict):
        raise InputError(f"{name} must return a dict of arrays, not {type(extras).__name__}")
    shapes, arrays = (group.tokens.shape[:1], group.tokens.shape), {}
    for key, value in extras.items():
        if key in Batch._fields:
            raise InputError(f"{name} returns {key!r}, which every batch has; choose another name")
        array = np.asarray(value)
        if array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.number):
            raise InputError(f"{name} must return {key!r} as numbers or booleans, not {array.dtype.name}")
        if array.shape not in shapes:
            raise InputError(f"{name} must return {key!r} with the shape {shapes[0]} or {shapes[1]}, not {array.shape}")
        arrays[key] = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.dtype.kind in "iu" and (arrays[key] != array).any():
            raise InputError(f"{name} returns {key!r} with integers that do not fit in 32 bits")
    return arrays


def _kinds(arrays: dict[str, np.ndarray]) -> str:
    return ", ".join(f"{key} {array.dtype}{list(array.shape)}" for key, array in sorted(arrays.items()))
