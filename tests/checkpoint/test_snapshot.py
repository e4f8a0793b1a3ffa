import os
import shutil
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlm.checkpoint import snapshot as snapshot_module
from jaxlm.checkpoint.format import DamagedCheckpoint
from jaxlm.checkpoint.snapshot import SnapshotBuffer, SnapshotFolder, device_checksums
from jaxlm.recovery import consensus
from jaxlm.recovery.consensus import ReplicaChecker
from tests.data.servers import serving_bucket
from tests.support import ROOT, assert_trees_equal

VALUES = np.random.default_rng(0).standard_normal((8, 12), np.float32)
TREE = {"by_row": VALUES, "nested": {"by_column": VALUES.astype(jnp.bfloat16), "count": np.int32(7)}}
SPECS = {"by_row": PartitionSpec("x"), "nested": {"by_column": PartitionSpec(None, "x"), "count": PartitionSpec()}}


def mesh_of(replicas, columns):
    return Mesh(np.reshape(jax.devices()[: replicas * columns], (replicas, columns)), ("data", "x"))


def placed(mesh):
    return jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), TREE, SPECS)


def load(snapshot, mesh):
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), placed(mesh))
    return snapshot.load(tree=like)["tree"]


def buffer_on(mesh, size=1):
    return SnapshotBuffer(None, mesh, size)


def take(buffer, step, tree, last_good_step=np.inf, **metadata):
    metadata["position"] = {"step": step}
    buffer.take({"tree": tree}, device_checksums({"tree": tree}), metadata, last_good_step, time.perf_counter())
    return buffer


@pytest.fixture
def folder(tmp_path):
    buffer, folder = buffer_on(mesh_of(2, 2)), SnapshotFolder(str(tmp_path))
    take(buffer, 5, placed(mesh_of(2, 2)), note="é")
    buffer.write(folder)
    return folder


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (1, 4)])
def test_a_written_snapshot_loads_on_any_mesh(folder, shape):
    snapshot = folder.open(5, {})
    assert snapshot.metadata == {"note": "é", "position": {"step": 5}}
    assert_trees_equal(load(snapshot, mesh_of(*shape)), TREE)


def test_a_snapshot_outlives_its_donated_state_and_its_donated_copy():
    mesh, buffer = mesh_of(2, 2), buffer_on(mesh_of(2, 2))
    overwrite = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    tree = jax.tree.map(jnp.copy, placed(mesh))
    take(buffer, 1, tree)
    jax.block_until_ready([overwrite(tree), overwrite(load(buffer.held[1], mesh))])
    assert_trees_equal(load(buffer.held[1], mesh), TREE)


def test_one_that_lacks_a_column_is_not_offered(folder, tmp_path):
    (tmp_path / "5/1-0/manifest.json").unlink()
    assert folder.open(5, damage := {}) is None
    assert not damage


def test_a_process_reads_only_the_first_manifest_and_those_of_its_own_columns(tmp_path, monkeypatch):
    mesh, folder, read = mesh_of(1, 4), SnapshotFolder(str(tmp_path)), []
    take(buffer_on(mesh), 5, placed(mesh)).write(folder)
    for column in range(4):
        shutil.copytree(tmp_path / f"5/{column}-0", tmp_path / f"5/{column}-1")
    read_bytes, own = snapshot_module.read_bytes, mesh.devices[0, 2]
    monkeypatch.setattr(snapshot_module, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    # As in a process that has the third device alone.
    monkeypatch.setitem(vars(mesh), "local_devices", [own])
    monkeypatch.setattr(
        jax, "make_array_from_callback", lambda shape, sharding, get: get(sharding.devices_indices_map(shape)[own])
    )
    np.testing.assert_array_equal(load(folder.open(5, {}), mesh)["by_row"], VALUES[4:6])
    assert read == [f"{tmp_path}/5/{part}/manifest.json" for part in ("0-0", "2-0")]


def test_a_column_whose_only_manifest_is_damaged_fails_the_load(folder, tmp_path):
    (tmp_path / "5/1-0/manifest.json").write_text("{}")
    with pytest.raises(DamagedCheckpoint, match="some shard has no intact copy"):
        load(folder.open(5, damage := {}), mesh_of(2, 2))
    assert damage[str(tmp_path / "5/1-0")].endswith("manifest.json does not match its checksum")


@pytest.mark.slow
def test_survivors_sign_in_and_snapshots_open_in_a_bucket(tmp_path):
    code = (
        "from tests.checkpoint.test_snapshot import *; from jaxlm.storage import full_path\n"
        "mesh, folder = mesh_of(1, 2), SnapshotFolder(full_path('gs://bucket/snapshots'))\n"
        "take(buffer_on(mesh), 5, placed(mesh)).write(folder)\n"
        "folder.add_survivor(0); assert folder.survivors() == {0}\n"
        "folder.add_survivor(3); assert (folder.survivors(), folder.steps()) == ({0, 3}, [5])\n"
        "folder.forget_survivors(); folder.forget_survivors()\n"
        "assert_trees_equal(load(folder.open(5, {}), mesh), TREE)"
    )
    with serving_bucket(tmp_path) as bucket:
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | bucket.environment, check=True)
        assert {name.split("/")[1] for name in bucket.names()} == {"5"}


def test_every_flipped_bit_is_noticed_and_another_replica_stands_in(folder, tmp_path):
    shutil.copytree(tmp_path / "5/0-0", tmp_path / "5/0-1")
    for file in (tmp_path / "5/0-0").iterdir():
        content = file.read_bytes()
        for place in [len(content) * n // 7 for n in (0, 2, 4, 6)]:
            file.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
            assert_trees_equal(load(folder.open(5, damage := {}), mesh_of(1, 1)), TREE)
            assert list(damage) == [str(file.parent)]
        file.write_bytes(content)
    (tmp_path / "5/1-0/arrays.bin").write_bytes(b"short")
    with pytest.raises(DamagedCheckpoint, match="some shard has no intact copy"):
        load(folder.open(5, damage := {}), mesh_of(1, 1))
    assert damage[str(tmp_path / "5/1-0")].endswith("arrays.bin is missing or truncated")


def test_two_generations_are_held_and_a_third_from_before_suspect_steps():
    buffer, tree, held = buffer_on(mesh_of(1, 1)), placed(mesh_of(1, 1)), []
    for step, last_good in enumerate([np.inf, np.inf, np.inf, 2, 2, 2, np.inf], 1):
        take(buffer, step, tree, last_good)
        held.append(list(buffer.held))
    assert held[2:] == [[2, 3], [2, 3, 4], [2, 4, 5], [2, 5, 6], [6, 7]]


def test_the_default_interval_is_the_shortest_within_its_share_of_the_time(monkeypatch):
    monkeypatch.setattr(snapshot_module, "free_memory_by_limit", lambda: {"host": 10**10})
    buffer = buffer_on(mesh_of(1, 1), size=10**9)  # taken to cost a second

    def interval(step_seconds):
        return next(step for step in range(1, 10**4) if buffer.is_due(step, buffer.interval(step_seconds)))

    alone = interval(2.0)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert (alone, interval(2.0), interval(60.0)) == (250, 50, 2)


def test_by_default_none_is_taken_that_the_host_has_no_room_for(caplog):
    assert not buffer_on(mesh_of(1, 1), size=2**50).is_due(10**9, 1)
    assert "snapshots are off" in caplog.text


@pytest.mark.parametrize(("replicas", "named"), [(2, [1, 3]), (3, [3])])
def test_replicas_that_differ_are_named(monkeypatch, replicas, named):
    monkeypatch.setattr(consensus, "own_rank", lambda: 1)  # as on a pod, where rank 1 may have index 0
    monkeypatch.setattr("socket.gethostname", lambda: "here")
    mesh = mesh_of(replicas, 2)
    whole = placed(mesh)["by_row"]
    shards = [shard.data + (shard.device.id == 3) for shard in whole.addressable_shards]
    tree = {"w": jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, shards)}
    cause = ReplicaChecker(mesh, is_enabled=True).compare_all(tree, {}, 1).cause
    assert cause.startswith("w differs")
    assert [device for device in range(6) if f"here (process 1, device {device})" in cause] == named
    assert ReplicaChecker(mesh, is_enabled=False).compare_all(tree, {}, 1) is None
