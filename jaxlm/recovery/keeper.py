"""The snapshots that a process keeps: when to take one, which to hold on to, and writing them out."""

import collections
import logging
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jaxlm.checkpoint.format import named
from jaxlm.config import RecoveryConfig
from jaxlm.errors import gibibytes
from jaxlm.parallel.devices import free_memory_by_limit
from jaxlm.parallel.distributed import all_gather_object
from jaxlm.recovery.replicas import compare_replicas, device_checksums, replica_grid
from jaxlm.recovery.snapshot import Snapshot
from jaxlm.recovery.snapshot_folder import SnapshotFolder

log = logging.getLogger(__name__)

_SHARE = 0.02  # of the time, which leaves 1% for the guard and the ballot
_LONE_SHARE = 0.002
_BYTES_A_SECOND = 1e9  # assumed until one has been timed
_MOST_HELD = 3
_MOST_COPIES_WRITTEN = 3  # of a column; more replicas than that would only slow the storage down
_USABLE_SHARE = 0.8  # of the free memory
_POLL_SECONDS = 0.25


class SnapshotKeeper:
    """Every process makes the same calls, `rescue` apart.

    `state_bytes` and `step_bytes` are what one device holds of the state, and during a step. `hosts` are by process.
    """

    def __init__(
        self, config: RecoveryConfig, mesh: Mesh, state_bytes: int, hosts: Sequence[str], step_bytes: int = 0
    ) -> None:
        self._config, self._mesh, self._hosts = config, mesh, hosts
        me, grid = jax.process_index(), replica_grid(mesh)
        self._holders = [list(dict.fromkeys(device.process_index for device in column)) for column in grid.T]
        size = state_bytes * sum(me in holders for holders in self._holders)
        self.held: dict[int, Snapshot] = {}  # by step. Replaced and never changed, since `rescue` may read it any time
        self._every, self._costs, self._latest = config.snapshot_every, [size / _BYTES_A_SECOND], 0
        if len(grid) > 1 and jax.process_count() > 1 and min(map(len, self._holders)) == 1:
            log.warning("some shards have all their replicas in one process, whose death would mean a checkpoint")
        # The run has yet to take its own share: the copy that a checkpoint is written from, and a CPU's arrays.
        to_come = size // len(grid) + step_bytes * sum(device.platform == "cpu" for device in mesh.local_devices)
        if self._every != 0 and (shortage := _shortage(hosts[me], _MOST_HELD * size + to_come)):
            if self._every is None:
                log.warning(f"snapshots are off: with them {shortage}")
                self._every = 0
            else:
                log.warning(f"recovery.snapshot_every may get the run killed: with snapshots {shortage}")

    def is_due(self, step: int, step_seconds: float) -> bool:
        """In this process's opinion."""
        if self._every is not None:
            return self._every > 0 and step % self._every == 0
        share = _SHARE if jax.process_count() > 1 else _LONE_SHARE
        return (step - self._latest) * step_seconds * share >= statistics.median_low(self._costs)

    def compare(self, trees: Any, first: int) -> None:
        """Raises a `Setback` for the steps from `first` on, if replicas differ."""
        if self._config.compare_replicas and len(self._mesh.devices) > 1:
            arrays = named(trees)
            compare_replicas(self._mesh, list(arrays), device_checksums(arrays), self._hosts, first)

    def take(self, step: int, trees: Any, metadata: dict[str, Any], last_good_step: float) -> None:
        """Compares the replicas first, so that whatever is held is known to be sound.

        It also keeps the one before, since survivors can be a step apart, and one from before any suspect steps.
        """
        began, arrays = time.perf_counter(), named(trees)
        checksums = device_checksums(arrays)
        if self._config.compare_replicas:
            compare_replicas(self._mesh, list(arrays), checksums, self._hosts, step)
        kept = {max(self.held, default=0), max((old for old in self.held if old <= last_good_step), default=0)}
        self.held = {old: snapshot for old, snapshot in self.held.items() if old in kept}
        self.held = self.held | {step: Snapshot.take(self._mesh, trees, checksums, metadata)}
        self._latest, self._costs = step, [*self._costs[-4:], time.perf_counter() - began]

    def rewind(self, step: int) -> None:
        self.held, self._latest = {old: snapshot for old, snapshot in self.held.items() if old <= step}, step

    def rescue(self, folder: SnapshotFolder, patience: float | None = None) -> bool:
        """From any thread, with no device and no collective.

        With `patience`, it returns False and writes no snapshot, unless within that many seconds every column has a
        writer that is also being rescued.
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


def _each_has_a_survivor(groups: Sequence[set[int]], folder: SnapshotFolder, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while any(map(folder.survivors().isdisjoint, groups)):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _shortage(host: str, need: int) -> str | None:
    """In words, if any host or cgroup lacks room for what the processes in it need together. All must call it."""
    needed, free = collections.Counter[tuple[str, str]](), {}
    for their_host, their_need, limits in all_gather_object([host, need, free_memory_by_limit()]):
        for limit, left in limits.items():
            needed[their_host, limit] += their_need
            free[their_host, limit] = left
    for (name, limit), total in needed.items():
        if total > _USABLE_SHARE * (left := free[name, limit]):
            place = "the host" if limit == "host" else "its cgroup"
            return f"the run would need up to {gibibytes(total)} on {name}, where {place} has {gibibytes(left)} free"
    return None
