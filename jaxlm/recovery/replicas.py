"""Checking that replicas hold the same bits. The mesh's first axis runs across them."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlm.checkpoint.format import checksum_vector
from jaxlm.parallel.distributed import ranks_by_process_index
from jaxlm.recovery.ballot import gather
from jaxlm.recovery.guard import Setback


def replica_grid(mesh: Mesh) -> np.ndarray:
    """Devices as [replica, column]. Those in one column hold the same shards."""
    return mesh.devices.reshape(len(mesh.devices), -1)


def shards_by_device(arrays: Mapping[str, jax.Array]) -> dict[Any, dict[str, Any]]:
    """This process's shards of each array."""
    held: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
    for name, array in arrays.items():
        for shard in array.addressable_shards:
            held[shard.device][name] = shard
    return held


def device_checksums(arrays: Mapping[str, jax.Array]) -> dict[Any, np.ndarray]:
    """For each local device, a checksum of its shard of each array. No device speaks to another."""
    held = shards_by_device(arrays)
    queued = [checksum_vector([shard.data for shard in shards.values()]) for shards in held.values()]
    return dict(zip(held, jax.device_get(queued), strict=True))


def compare_replicas(
    mesh: Mesh, names: Sequence[str], sums: Mapping[Any, np.ndarray], hosts: Sequence[str], first: int
) -> None:
    """If any differ, raises in every process that the steps from `first` on are tainted. `hosts` are by process."""
    grid = replica_grid(mesh)
    if len(grid) == 1:
        return
    table = gather(mesh, sums).reshape(*grid.shape, -1)
    for column, array in np.argwhere((table != table[0]).any(0)):
        values = table[:, column, array].tolist()
        usual, count = collections.Counter(values).most_common(1)[0]
        has_majority = 2 * count > len(values)
        odd = grid[:, column][np.array(values) != usual] if has_majority else grid[:, column]
        ranks = ranks_by_process_index()
        places = (f"{hosts[d.process_index]} (process {ranks[d.process_index]}, device {d.id})" for d in odd)
        others = "from the other replicas " if has_majority else ""
        raise Setback(f"{names[array]} differs {others}on {' and '.join(places)}", first)
