"""A copy of a state's shards in host memory, which can be put back on any mesh."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jaxlm.checkpoint.format import DamagedCheckpoint, array_name, checksum_vector, named
from jaxlm.parallel.distributed import all_reduce_max
from jaxlm.recovery.replicas import replica_grid, shards_by_device

Box = list[list[int]]  # [start, stop] along each axis
T = TypeVar("T")


class Shard(NamedTuple):
    box: Box
    checksum: int


@dataclass(frozen=True)
class Part:
    """One device's shard of every array. Both calls give them in one order, or raise `DamagedCheckpoint`."""

    path: str  # where it is kept
    column: int  # see `replica_grid`
    describe: Callable[[], dict[str, Shard]]
    read: Callable[[], dict[str, np.ndarray]]

    def verified(self) -> dict[str, np.ndarray]:
        arrays = self.read()
        found = checksum_vector(jax.device_put(list(arrays.values()), jax.local_devices()[0])).tolist()
        for (name, shard), checksum in zip(self.describe().items(), found, strict=True):
            if checksum != shard.checksum:
                raise DamagedCheckpoint(self.path, f"{name} does not match its checksum", kind="snapshot")
        return arrays


@dataclass(frozen=True)
class Snapshot:
    """Loads as a `Checkpoint` does. It may hold several copies of a column, and then needs only one to be sound."""

    path: str
    metadata: dict[str, Any]
    parts: Sequence[Part]
    damage: dict[str, str] = field(default_factory=dict)  # what this process has found, by path

    @classmethod
    def take(cls, mesh: Mesh, trees: Any, checksums: Mapping[Any, np.ndarray], metadata: dict[str, Any]) -> "Snapshot":
        """One part for each column that this process holds. `checksums` are the trees' `device_checksums`."""
        arrays = named(trees)
        held = shards_by_device(arrays)
        devices = {column: device for (_, column), device in np.ndenumerate(replica_grid(mesh)) if device in held}
        parts = []
        for device in devices.values():
            for shard in held[device].values():
                shard.data.copy_to_host_async()
        for column, device in devices.items():
            # On a CPU, NumPy would share the buffer that the next step overwrites.
            copy = np.array if device.platform == "cpu" else np.asarray
            copies = {name: copy(shard.data) for name, shard in held[device].items()}
            boxes = [_box(shard.index, arrays[name].shape) for name, shard in held[device].items()]
            shards = dict(zip(copies, map(Shard, boxes, checksums[device].tolist()), strict=True))
            parts.append(Part("in memory", column, shards.copy, copies.copy))
        return cls("in memory", metadata, parts)

    def load(self, **abstract: Any) -> dict[str, Any]:
        """The named trees, verified. Each process reads only the parts that it needs, and all fail together."""
        opened: dict[int, dict[str, np.ndarray]] = {}
        loaded, has_failed = {}, False
        try:
            # Largest first, so that a small array which every part holds comes from one that is open already.
            for name, like in sorted(named(abstract).items(), key=lambda item: -item[1].size):
                assemble = functools.partial(self._assemble, name, like, opened)
                loaded[name] = jax.make_array_from_callback(like.shape, like.sharding, assemble)
        except DamagedCheckpoint as error:
            self.damage[error.path], has_failed = str(error), True
        if all_reduce_max(has_failed):
            raise DamagedCheckpoint(self.path, "some shard has no sound copy", kind="snapshot")
        return dict(jax.tree.map_with_path(lambda path, _: loaded[array_name(path)], abstract))

    def _assemble(self, name: str, like: Any, opened: dict[int, dict[str, np.ndarray]], index: Any) -> np.ndarray:
        wanted = _box(index, like.shape)
        shard, used = np.empty([stop - start for start, stop in wanted], like.dtype), []
        missing = shard.size
        # On the mesh that it was taken on, a process's own columns hold all that it needs, so it looks at no other.
        own = _own_columns(like.sharding.mesh)
        for column in sorted({part.column for part in self.parts}, key=lambda at: (at not in opened, at not in own)):
            if not missing:
                break
            shards = self._from_a_sound_copy(column, lambda part: part.describe())
            if name not in shards or (box := shards[name].box) in used:
                continue
            common = [[max(a[0], b[0]), min(a[1], b[1])] for a, b in zip(box, wanted, strict=True)]
            if size := math.prod(max(stop - start, 0) for start, stop in common):
                if column not in opened:
                    opened[column] = self._from_a_sound_copy(column, Part.verified)
                shard[_within(wanted, common)] = opened[column][name][_within(box, common)]
                used.append(box)
                missing -= size
        if missing:
            raise DamagedCheckpoint(self.path, f"it does not hold all of {name}", kind="snapshot")
        return shard

    def _from_a_sound_copy(self, column: int, get: Callable[[Part], T]) -> T:
        *others, last = (part for part in self.parts if part.column == column)
        for part in others:
            try:
                return get(part)
            except DamagedCheckpoint as error:
                self.damage[error.path] = str(error)
        return get(last)


def _own_columns(mesh: Mesh) -> set[int]:
    local = set(mesh.local_devices)
    return {column for (_, column), device in np.ndenumerate(replica_grid(mesh)) if device in local}


def _box(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return [list(cut.indices(size)[:2]) for cut, size in zip(index, shape, strict=True)]


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(slice(start - base, stop - base) for (base, _), (start, stop) in zip(outer, inner, strict=True))
