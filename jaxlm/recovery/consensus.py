"""Keeping the processes of a run in agreement: on when to stop, save and snapshot, and on the bits of the state."""

import collections
import functools
import itertools
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlm.checkpoint.snapshot import Checksums, device_checksums, replica_grid
from jaxlm.parallel.distributed import all_gather_object, own_rank
from jaxlm.recovery.spikes import Rollback

# A vote is a collective, which costs a few milliseconds. So short steps share one.
_SECONDS_BETWEEN_VOTES = 1.0
_MOST_STEPS_BETWEEN_VOTES = 8


@dataclass(frozen=True)
class Vote:
    """What one process asks for, or what all have agreed on: the maximum of each field."""

    interrupt: bool = False
    pause: bool = False
    save: bool = False
    snapshot_interval: int = 0  # in steps

    def __or__(self, other: "Vote") -> "Vote":
        return Vote(*map(max, astuple(self), astuple(other)))

    @property
    def stop(self) -> bool:
        return self.interrupt or self.pause


class Consensus:
    """Every process makes the same calls, and gets the same answers."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._standing = Vote()  # the part of the last vote that holds until the next
        self._interval, self._steps_since = 1, 0
        self._polled_at = collections.deque[float](maxlen=_MOST_STEPS_BETWEEN_VOTES + 1)

    def poll(self, vote: Vote, is_skipped: bool = False) -> Callable[[], Vote]:
        """Call it at each step. It queues a vote if one is due; calling the result waits only for that vote."""
        if jax.process_count() == 1:
            return lambda: vote
        self._polled_at.append(time.monotonic())
        if is_skipped:  # its time says nothing of how long a step takes
            self._polled_at.clear()
        self._steps_since += 1
        if self._steps_since < self._interval:
            return lambda: self._standing
        self._steps_since, votes = 0, self._queue(vote, self._own_interval())

        def tally() -> Vote:
            agreed, self._interval = _tally(votes)
            self._standing = Vote(snapshot_interval=agreed.snapshot_interval)
            return agreed

        return tally

    def agree(self, vote: Vote) -> Vote:
        """Votes now, during work between two steps. That may take long, so the next step votes too."""
        self._interval = 1
        return _tally(self._queue(vote))[0] if jax.process_count() > 1 else vote

    def _own_interval(self) -> int:
        """Timed over several steps. The host runs ahead of an accelerator, so one step can seem to take no time."""
        if len(self._polled_at) <= _MOST_STEPS_BETWEEN_VOTES:
            return 1
        step_seconds = (self._polled_at[-1] - self._polled_at[0]) / _MOST_STEPS_BETWEEN_VOTES
        return min(int(_SECONDS_BETWEEN_VOTES / step_seconds), _MOST_STEPS_BETWEEN_VOTES)

    def _queue(self, vote: Vote, interval: int = 1) -> jax.Array:
        row = np.array([*astuple(vote), interval], np.uint32)
        return _all_gather(self._mesh, dict.fromkeys(self._mesh.local_devices, row))


def _tally(votes: jax.Array) -> tuple[Vote, int]:
    """What is agreed, and the steps until the next vote."""
    table = np.asarray(votes)
    *flags, snapshot_interval, _ = table.max(0).tolist()
    interrupt, pause, save = map(bool, flags)
    return Vote(interrupt, pause, save, snapshot_interval), int(table[:, -1].min())


class ReplicaChecker:
    """Finds silent data corruption: the replicas along the mesh's first axis must hold the same bits."""

    def __init__(self, mesh: Mesh, is_enabled: bool) -> None:
        self._mesh, self._grid = mesh, replica_grid(mesh)
        self._is_enabled = is_enabled and len(self._grid) > 1
        self._frozen_compared_at = 0

    def rewind(self, step: int) -> None:
        self._frozen_compared_at = step

    def compare_all(self, trees: Any, frozen: Any, step: int) -> Rollback | None:
        if not self._is_enabled:
            return None
        mismatch = self.compare(device_checksums(trees), step)
        if frozen and not mismatch:  # a bad bit there taints every replica's state alike, from the moment that it flips
            mismatch = self.compare(device_checksums(frozen), self._frozen_compared_at + 1)
            self._frozen_compared_at = self._frozen_compared_at if mismatch else step
        return mismatch

    def compare(self, checksums: Checksums, first: int) -> Rollback | None:
        """If any replica differs, a rollback of the steps from `first` on, in every process."""
        if not self._is_enabled:
            return None
        table = np.asarray(_all_gather(self._mesh, checksums.by_device)).reshape(*self._grid.shape, -1)
        for column, array in np.argwhere((table != table[0]).any(0)):
            values, devices = table[:, column, array].tolist(), self._grid[:, column]
            usual, count = collections.Counter(values).most_common(1)[0]
            has_majority = 2 * count > len(values)
            odd = devices[np.array(values) != usual] if has_majority else devices
            host, local = socket.gethostname(), self._mesh.local_devices
            own = [f"{host} (process {own_rank()}, device {device.id})" for device in odd if device in local]
            places = itertools.chain.from_iterable(all_gather_object(own))
            others = "from the other replicas " if has_majority else ""
            return Rollback(f"{checksums.names[array]} differs {others}on {' and '.join(places)}", first)
        return None


def _all_gather(mesh: Mesh, rows: Mapping[Any, np.ndarray]) -> Any:
    """[devices, n], in the mesh's order, from a row for each of this process's devices. It does not wait."""
    if jax.process_count() == 1:
        return np.stack([rows[device] for device in mesh.devices.flat])
    shards = [jax.device_put(row[None], device) for device, row in rows.items()]
    by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return _replicate(mesh)(jax.make_array_from_single_device_arrays((mesh.size, shards[0].size), by_device, shards))


@functools.cache
def _replicate(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))
