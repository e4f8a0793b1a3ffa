"""Snapshots: copies of a process's own shards in host memory, which it writes out if the run dies.

Each process writes alone, so it needs none of the others to be alive. A snapshot loads onto any mesh.

STEP/COLUMN-PROCESS/arrays.bin     one device's shards, end to end
STEP/COLUMN-PROCESS/manifest.json  written last: the format, the metadata, and each shard's place and checksum
survivors/PROCESS                  empty: that process outlived the fault, and has shards to write
"""

import collections
import functools
import itertools
import logging
import math
import re
import socket
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxlm.checkpoint.format import DamagedCheckpoint, array_name, checksum_vector, named, sealed, unsealed
from jaxlm.errors import InputError, gibibytes
from jaxlm.parallel.devices import free_memory_by_limit, is_offloaded
from jaxlm.parallel.distributed import all_gather_object, all_reduce_max
from jaxlm.storage import files_under, is_remote, names_in, read_bytes, remove, write_bytes, writing

log = logging.getLogger(__name__)

Box = list[list[int]]  # [start, stop] along each axis
T = TypeVar("T")

FORMAT = 1
_ARRAYS, _MANIFEST = "arrays.bin", "manifest.json"
_BAD_MANIFEST = f"{_MANIFEST} does not match its checksum"
_IN_MEMORY = "in memory"  # in place of a path
_SHARE = 0.01  # of the time. Waiting for the slowest process and the votes add most of another 1%
_LONE_SHARE = 0.002  # a lone process has no survivors, and uses snapshots only to roll back
_NEVER = 2**31  # an interval
_BYTES_A_SECOND = 1e9  # assumed until one has been timed
_MOST_HELD = 3
_MOST_COPIES_WRITTEN = 3  # of a column; more replicas than that would only slow the storage down
_USABLE_SHARE = 0.8  # of the free memory
_POLL_SECONDS = 0.25
_BYTES_AT_ONCE = 2**32


class DamagedSnapshot(DamagedCheckpoint):
    kind = "snapshot"


class SnapshotBuffer:
    """The snapshots that a process holds, and when to take the next. All make the same calls, `write` apart.

    `every` is `recovery.snapshot_every`. `state_bytes` and `step_bytes` are what one device holds of the state, and
    during a step. `host_bytes` is what `train.offload` keeps for it on the host.
    """

    def __init__(
        self, every: int | None, mesh: Mesh, state_bytes: int, step_bytes: int = 0, host_bytes: int = 0
    ) -> None:
        me, grid = jax.process_index(), replica_grid(mesh)
        self._holders = [list(dict.fromkeys(device.process_index for device in column)) for column in grid.T]
        size = state_bytes * sum(me in holders for holders in self._holders)
        self.held: dict[int, Snapshot] = {}  # by step. Replaced and never changed, since `write` may read it any time
        self._mesh, self._every, self._costs, self._latest = mesh, every, [size / _BYTES_A_SECOND], 0
        if len(grid) > 1 and jax.process_count() > 1 and min(map(len, self._holders)) == 1:
            log.warning("some shards have all their replicas in one process; if it dies, the run needs a checkpoint")
        # The run has yet to take its own share: the copy that a checkpoint is written from, and a CPU's arrays.
        to_come = size // len(grid) + step_bytes * sum(device.platform == "cpu" for device in mesh.local_devices)
        to_come += 2 * host_bytes * len(mesh.local_devices)  # at most, since a save copies the offloaded moments
        if host_bytes and (shortage := _memory_shortage(to_come)):
            log.warning(f"train.offload may get the run killed: {shortage}")
        if every != 0 and (shortage := _memory_shortage(_MOST_HELD * size + to_come)):
            if every is None:
                log.warning(f"snapshots are off: with them {shortage}")
                self._every = 0
            else:
                log.warning(f"recovery.snapshot_every may get the run killed: with snapshots {shortage}")

    def interval(self, step_seconds: float) -> int:
        """The fewest steps between snapshots that keep this process's cost within its share of the time."""
        allowance = step_seconds * (_SHARE if jax.process_count() > 1 else _LONE_SHARE)
        return min(math.ceil(statistics.median_low(self._costs) / allowance), _NEVER) if allowance else _NEVER

    def is_due(self, step: int, interval: int) -> bool:
        """`interval` is the longest that any process asks for. A number in the config takes its place."""
        if self._every is not None:
            return self._every > 0 and step % self._every == 0
        return step - self._latest >= interval

    def take(
        self, trees: Any, checksums: "Checksums", metadata: dict[str, Any], last_good_step: float, began: float
    ) -> None:
        """It keeps the one before, since survivors can be a step apart, and one from before any suspect steps.

        `began` is the `perf_counter` at which the caller started on the checksums, which count towards the cost.
        """
        step = metadata["position"]["step"]
        kept = {max(self.held, default=0), max((old for old in self.held if old <= last_good_step), default=0)}
        self.held = {old: snapshot for old, snapshot in self.held.items() if old in kept}
        self.held = self.held | {step: Snapshot.take(self._mesh, trees, checksums, metadata)}
        self._latest, self._costs = step, [*self._costs[-4:], time.perf_counter() - began]

    def rewind(self, step: int) -> None:
        self.held, self._latest = {old: snapshot for old, snapshot in self.held.items() if old <= step}, step

    def write(self, folder: "SnapshotFolder", patience: float | None = None) -> bool:
        """From any thread, with no device and no collective.

        With `patience`, it returns False and writes no snapshot, unless within that many seconds every column has a
        writer that has also survived.
        """
        me, writers = jax.process_index(), [set(holders[:_MOST_COPIES_WRITTEN]) for holders in self._holders]
        held = reversed(self.held.items())
        mine = [(step, part, one.metadata) for step, one in held for part in one.parts if me in writers[part.column]]
        if mine and (elsewhere := [processes for processes in writers if processes != {me}]):
            folder.add_survivor(me)
            if patience is not None and not _each_has_a_survivor(elsewhere, folder, patience):
                return False
        for step, part, metadata in mine:
            folder.write(step, part, len(writers), metadata)
        return True


def _each_has_a_survivor(groups: Sequence[set[int]], folder: "SnapshotFolder", patience: float) -> bool:
    deadline = time.monotonic() + patience
    while any(map(folder.survivors().isdisjoint, groups)):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _memory_shortage(need: int) -> str | None:
    """In words, if any host or cgroup lacks room for what the processes in it need together. All must call it."""
    needed, free = collections.Counter[tuple[str, str]](), {}
    for host, their_need, limits in all_gather_object([socket.gethostname(), need, free_memory_by_limit()]):
        for limit, left in limits.items():
            needed[host, limit] += their_need
            free[host, limit] = left
    for (name, limit), total in needed.items():
        if total > _USABLE_SHARE * (left := free[name, limit]):
            place = "the host" if limit == "host" else "its cgroup"
            return f"the run would need up to {gibibytes(total)} on {name}, where {place} has {gibibytes(left)} free"
    return None


def replica_grid(mesh: Mesh) -> np.ndarray:
    """Devices as [replica, column]. Those in one column hold the same shards."""
    return mesh.devices.reshape(len(mesh.devices), -1)


class Checksums(NamedTuple):
    names: list[str]  # of the arrays
    by_device: dict[Any, np.ndarray]  # for each local device, the checksum of its shard of each


def device_checksums(trees: Any) -> Checksums:
    """No device speaks to another."""
    held = _shards_by_device(arrays := named(trees))
    queued = [checksum_vector([shard.data for shard in shards.values()]) for shards in held.values()]
    return Checksums(list(arrays), dict(zip(held, jax.device_get(queued), strict=True)))


def _shards_by_device(arrays: Mapping[str, jax.Array]) -> dict[Any, dict[str, Any]]:
    held: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
    for name, array in arrays.items():
        for shard in array.addressable_shards:
            held[shard.device][name] = shard
    return held


class Shard(NamedTuple):
    """The fields are the keys of a shard's entry in a manifest."""

    name: str  # of its array
    dtype: str
    box: Box
    checksum: int


class Part(NamedTuple):
    """One device's shard of every array, by name."""

    column: int  # see `replica_grid`
    shards: dict[str, Shard]
    arrays: dict[str, np.ndarray]
    path: str = _IN_MEMORY


@dataclass
class StoredPart:
    """A `Part` whose files are read when they are first needed. Its `shards` and `arrays` raise if they are damaged."""

    column: int
    path: str
    damage: dict[str, str]  # where a damaged manifest is recorded

    @functools.cached_property
    def manifest(self) -> dict[str, Any] | None:
        try:
            manifest = unsealed(read_bytes(f"{self.path}/{_MANIFEST}"))
        except FileNotFoundError:  # set aside since it was listed
            return None
        if manifest is None:
            self.damage[self.path] = str(DamagedSnapshot(self.path, _BAD_MANIFEST))
        elif manifest["format"] > FORMAT:
            raise InputError(f"{self.path} has format {manifest['format']}, from a newer jaxlm; upgrade to open it")
        return manifest

    @functools.cached_property
    def shards(self) -> dict[str, Shard]:
        if not self.manifest:
            raise DamagedSnapshot(self.path, _BAD_MANIFEST)
        return {entry["name"]: Shard(**entry) for entry in self.manifest["shards"]}

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        shards, file, arrays, offset = self.shards, f"{self.path}/{_ARRAYS}", {}, 0
        try:
            content: Any = read_bytes(file) if is_remote(file) else np.memmap(file, mode="r")
            for name, shard in shards.items():
                shape = [stop - start for start, stop in shard.box]
                arrays[name] = np.frombuffer(content, jnp.dtype(shard.dtype), math.prod(shape), offset).reshape(shape)
                offset += arrays[name].nbytes
        except (FileNotFoundError, ValueError):
            raise DamagedSnapshot(self.path, f"{_ARRAYS} is missing or truncated") from None
        return arrays


def _verified_arrays(part: Part | StoredPart) -> dict[str, np.ndarray]:
    """A few at a time, since with offloaded ones they would not all fit on a device."""
    arrays, found = part.arrays, []
    ends = itertools.accumulate(array.nbytes for array in arrays.values())
    for _, batch in itertools.groupby(zip(ends, arrays.values(), strict=True), lambda pair: pair[0] // _BYTES_AT_ONCE):
        found += checksum_vector(jax.device_put([array for _, array in batch], jax.local_devices()[0])).tolist()
    for shard, checksum in zip(part.shards.values(), found, strict=True):
        if checksum != shard.checksum:
            raise DamagedSnapshot(part.path, f"{shard.name} does not match its checksum")
    return arrays


@dataclass(frozen=True)
class Snapshot:
    """Loads as a `Checkpoint` does. It may hold several copies of a column, and then needs only one to be intact."""

    path: str
    metadata: dict[str, Any]
    parts: Sequence[Part | StoredPart]
    damage: dict[str, str] = field(default_factory=dict)  # what this process has found, by path

    @classmethod
    def take(cls, mesh: Mesh, trees: Any, checksums: Checksums, metadata: dict[str, Any]) -> "Snapshot":
        """One part for each column that this process holds."""
        arrays = named(trees)
        held = _shards_by_device(arrays)
        devices, parts = _own_columns(mesh), []
        for device in devices.values():
            for shard in held[device].values():
                shard.data.copy_to_host_async()
        for column, device in devices.items():
            copies, shards = {}, {}
            for (name, shard), checksum in zip(held[device].items(), checksums.by_device[device].tolist(), strict=True):
                # In host memory, NumPy would share the buffer that the next step overwrites.
                is_on_host = device.platform == "cpu" or is_offloaded(arrays[name])
                copies[name] = np.array(shard.data) if is_on_host else np.asarray(shard.data)
                shards[name] = Shard(name, copies[name].dtype.name, _box(shard.index, arrays[name].shape), checksum)
            parts.append(Part(column, shards, copies))
        return cls(_IN_MEMORY, metadata, parts)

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
            raise DamagedSnapshot(self.path, "some shard has no intact copy")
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
            shards = self._from_any_copy(column, lambda part: part.shards)
            if name not in shards or (box := shards[name].box) in used:
                continue
            common = [[max(a[0], b[0]), min(a[1], b[1])] for a, b in zip(box, wanted, strict=True)]
            if size := math.prod(max(stop - start, 0) for start, stop in common):
                if column not in opened:
                    opened[column] = self._from_any_copy(column, _verified_arrays)
                shard[_within(wanted, common)] = opened[column][name][_within(box, common)]
                used.append(box)
                missing -= size
        if missing:
            raise DamagedSnapshot(self.path, f"it does not hold all of {name}")
        return shard

    def _from_any_copy(self, column: int, get: Callable[[Part | StoredPart], T]) -> T:
        *others, last = (part for part in self.parts if part.column == column)
        for part in others:
            try:
                return get(part)
            except DamagedCheckpoint as error:
                self.damage[error.path] = str(error)
        return get(last)


def _own_columns(mesh: Mesh) -> dict[int, Any]:
    """A local device for each column that this process holds."""
    local = set(mesh.local_devices)
    return {column: device for (_, column), device in np.ndenumerate(replica_grid(mesh)) if device in local}


def _box(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return [list(cut.indices(size)[:2]) for cut, size in zip(index, shape, strict=True)]


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(slice(start - base, stop - base) for (base, _), (start, stop) in zip(outer, inner, strict=True))


class SnapshotFolder:
    def __init__(self, folder: str) -> None:
        self.folder, self._survivors = folder, f"{folder}/survivors"

    def steps(self) -> list[int]:
        """Oldest first, whether whole or not."""
        return _numbers_in(self.folder)

    def write(self, step: int, part: Part | StoredPart, columns: int, metadata: dict[str, Any]) -> None:
        place = f"{self.folder}/{step}/{part.column}-{jax.process_index()}"
        with writing(f"{place}/{_ARRAYS}") as file:
            for array in part.arrays.values():
                file.write(array.reshape(-1).view(np.uint8).data)
        shards = [shard._asdict() for shard in part.shards.values()]
        manifest = {"format": FORMAT, "facts": metadata, "column": part.column, "columns": columns, "shards": shards}
        write_bytes(f"{place}/{_MANIFEST}", sealed(manifest))

    def open(self, step: int, damage: dict[str, str]) -> Snapshot | None:
        """The snapshot of `step`, if its parts cover the state. Adds to `damage` what it cannot read.

        It reads one manifest, and each other when it is needed: there is one for each device, and every host is here.
        """
        folder = f"{self.folder}/{step}"
        # A part without a manifest is one whose writer died first.
        found = (re.search(rf"/((\d+)-\d+)/{_MANIFEST}$", file) for file in files_under(folder))
        parts = [StoredPart(int(name[2]), f"{folder}/{name[1]}", damage) for name in found if name]
        first = next((part.manifest for part in parts if part.manifest), None)
        if first is None or len({part.column for part in parts}) < first["columns"]:
            return None
        return Snapshot(folder, first["facts"], parts, damage)

    def remove(self, step: int) -> None:
        remove(f"{self.folder}/{step}")

    def add_survivor(self, process: int) -> None:
        write_bytes(f"{self._survivors}/{process}", b"")

    def survivors(self) -> set[int]:
        return set(_numbers_in(self._survivors))

    def forget_survivors(self) -> None:
        remove(self._survivors)


def _numbers_in(folder: str) -> list[int]:
    return sorted(int(name) for name in names_in(folder) if name.isdecimal())
