"""How processes agree at every step, without making the devices wait."""

import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Wish(enum.IntFlag):
    """One process's wish is enough."""

    NONE = 0
    INTERRUPT = enum.auto()
    PAUSE = enum.auto()
    SAVE = enum.auto()
    NO_SNAPSHOT = enum.auto()


def cast(mesh: Mesh, wishes: Wish) -> Callable[[], Wish]:
    """Queues a vote on the devices. Calling the result waits only for what was queued before it, and counts."""
    if jax.process_count() == 1:
        return lambda: wishes
    votes = _gatherer(mesh)(_paper(mesh, wishes))
    return lambda: Wish(int(np.bitwise_or.reduce(np.asarray(votes), axis=None)))


def gather(mesh: Mesh, rows: Mapping[Any, np.ndarray]) -> np.ndarray:
    """[devices, n], in the mesh's order, from a row for each of this process's devices."""
    if jax.process_count() == 1:
        return np.stack([rows[device] for device in mesh.devices.flat])
    return np.asarray(_gatherer(mesh)(_spread(mesh, rows)))


@functools.cache
def _paper(mesh: Mesh, wishes: Wish) -> jax.Array:
    return _spread(mesh, dict.fromkeys(mesh.local_devices, np.array([wishes], np.uint32)))


def _spread(mesh: Mesh, rows: Mapping[Any, np.ndarray]) -> jax.Array:
    shards = [jax.device_put(row[None], device) for device, row in rows.items()]
    by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.make_array_from_single_device_arrays((mesh.size, shards[0].size), by_device, shards)


@functools.cache
def _gatherer(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))
