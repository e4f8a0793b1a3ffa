"""Snapshots in a cluster: whether its hosts have room for them, and whether its survivors write them out."""

import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxlm.checkpoint import snapshot as snapshot_module
from jaxlm.checkpoint.snapshot import Part, Shard, Snapshot, SnapshotBuffer, SnapshotFolder
from jaxlm.errors import Interrupted
from jaxlm.monitor.timers import Timers
from jaxlm.recovery import watchdog as watchdog_module
from jaxlm.recovery.channel import RESCUE, SupervisorInfo
from jaxlm.recovery.watchdog import Watchdog
from tests.threaded_cluster import on_each_process

GIB = 2**30


def buffer_in(grid, size=1, platform="tpu", step_bytes=0, snapshot_every=None):
    """`grid` has the process of each device, as [replica, column]."""
    devices = np.array([[SimpleNamespace(process_index=index, platform=platform) for index in row] for row in grid])
    local = [device for device in devices.flat if device.process_index == jax.process_index()]
    return SnapshotBuffer(snapshot_every, SimpleNamespace(devices=devices, local_devices=local), size, step_bytes)


def with_room(monkeypatch, limits, hosts="aa", **options):
    """Whether two workers take snapshots, each of 1 GiB. `limits` are the GiB that each has free, by name."""
    in_bytes = [{name: free * GIB for name, free in each.items()} for each in limits]
    monkeypatch.setattr(snapshot_module, "free_memory_by_limit", lambda: in_bytes[jax.process_index()])
    monkeypatch.setattr("socket.gethostname", lambda: hosts[jax.process_index()])
    buffers = on_each_process(monkeypatch, 2, lambda _: buffer_in([[0, 1]], GIB, **options), [snapshot_module])
    (verdict,) = {buffer.is_due(10**9, 1) for buffer in buffers}
    return verdict


@pytest.mark.parametrize(
    ("limits", "options", "has_room"),
    [
        pytest.param([{"host": 99, "job": 11}] * 2, {}, True, id="one job with room"),
        pytest.param([{"host": 99, "job": 9}] * 2, {}, False, id="one job with no room for a checkpoint too"),
        pytest.param([{"host": 99, "job": 6}] * 2, {"hosts": "ab"}, True, id="a host each"),
        pytest.param([{"host": 99, "task 0": 6}, {"host": 99, "task 1": 6}], {}, True, id="a cgroup each"),
        pytest.param([{"host": 99, "task 0": 6}, {"host": 99, "task 1": 4}], {}, False, id="one of them too small"),
        pytest.param([{"host": 9, "task 0": 6}, {"host": 9, "task 1": 6}], {}, False, id="on too small a host"),
        pytest.param([{"host": 11}] * 2, {"step_bytes": GIB}, True, id="a step on an accelerator"),
        pytest.param([{"host": 11}] * 2, {"step_bytes": GIB, "platform": "cpu"}, False, id="a step in host memory"),
    ],
)
def test_each_limit_must_have_room_for_all_the_workers_under_it(monkeypatch, caplog, limits, options, has_room):
    assert with_room(monkeypatch, limits, **options) == has_room
    assert ("snapshots are off" in caplog.text) != has_room


def test_an_interval_that_was_asked_for_is_kept_with_a_warning(monkeypatch, caplog):
    assert with_room(monkeypatch, [{"host": 99, "job": 6}] * 2, snapshot_every=1)
    assert "may get the run killed" in caplog.text
    assert "on a, where its cgroup has 6" in caplog.text


@pytest.fixture
def folder(tmp_path):
    return SnapshotFolder(str(tmp_path))


@pytest.fixture
def fault(monkeypatch, folder):
    """Call it with a grid and what each live process then does. Gives the parts that were written."""
    monkeypatch.setenv(*SupervisorInfo(0).as_environment().popitem())
    monkeypatch.setattr(snapshot_module, "_POLL_SECONDS", 0.01)

    def happen(grid, actions, patience=0.1):
        monkeypatch.setattr(watchdog_module, "_SURVIVOR_SECONDS", patience)

        def worker(me):
            buffer, watchdog = buffer_in(grid, snapshot_every=0), Watchdog(Timers(), 120)
            shards, arrays = {"w": Shard("w", "float64", [[0, 1]], 0)}, {"w": np.zeros(1)}
            parts = [Part(column, shards, arrays) for _, column in np.argwhere(np.equal(grid, me)).tolist()]
            buffer.held = {5: Snapshot("", {}, parts)}
            watchdog.rescue = lambda patience: buffer.write(folder, patience)
            return me in actions and actions[me](watchdog)

        on_each_process(monkeypatch, np.max(grid) + 1, worker, [snapshot_module])
        return sorted(path.name for path in Path(folder.folder).glob("5/*"))

    return happen


def hear_of_a_fault(watchdog):
    watchdog._heard.add(RESCUE)
    return watchdog._cause_to_leave(has_supervisor=True, has_stalled=False)


def is_told(watchdog):
    watchdog._try_rescue(Interrupted(hear_of_a_fault(watchdog)))


def stalls(watchdog):
    watchdog._try_rescue(Interrupted("stalled"))


@pytest.mark.parametrize(("grid", "alive"), [([[0, 1, 2]], [0, 2]), ([[0, 1], [2, 3]], [0, 2])])
def test_survivors_that_lack_a_column_write_nothing(fault, capsys, grid, alive):
    assert fault(grid, dict.fromkeys(alive, is_told)) == []
    assert "the survivors hold only part" in capsys.readouterr().err


def test_survivors_that_hold_every_column_write(fault, folder):
    assert fault([[0, 1], [2, 3]], dict.fromkeys([0, 1, 2], is_told), patience=60) == ["0-0", "0-2", "1-1"]
    assert folder.open(5, {})
    folder.forget_survivors()
    assert [path.name for path in Path(folder.folder).iterdir()] == ["5"]


@pytest.mark.parametrize(
    "error", [ValueError("its own"), jax.errors.JaxRuntimeError("its own"), Interrupted("stalled")]
)
def test_with_one_replica_all_write_if_the_first_to_fail_is_alive(fault, error):
    has_left = threading.Event()  # only then does the supervisor tell the other
    actions = {
        0: lambda watchdog: (watchdog._try_rescue(error), has_left.set()),
        1: lambda watchdog: (has_left.wait(60), is_told(watchdog)),
    }
    assert fault([[0, 1]], actions) == ["0-0", "1-1"]


def test_with_one_replica_all_write_if_a_collective_hangs(fault):
    assert fault([[0, 1]], {0: stalls, 1: stalls}, patience=60) == ["0-0", "1-1"]


def test_a_worker_that_stalls_waits_to_hear_whether_another_is_frozen(fault):
    def stalls_and_is_then_told(watchdog):
        rescue = watchdog.rescue
        watchdog.rescue = lambda patience: (rescue(patience), hear_of_a_fault(watchdog))[0]
        stalls(watchdog)

    assert fault([[0, 1]], {0: stalls_and_is_then_told}) == []
