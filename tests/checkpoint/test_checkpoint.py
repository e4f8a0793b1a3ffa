import builtins
import errno
import gc
import json
import logging
import os
import random
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlm import storage
from jaxlm.checkpoint import arrays
from jaxlm.checkpoint import format as checkpoint_format
from jaxlm.checkpoint.format import Checkpoint, CheckpointSeries, DamagedCheckpoint, checkpoint_at, checksums
from jaxlm.errors import InputError, StorageError
from jaxlm.recovery.lock import locked
from tests.support import ROOT, assert_trees_equal, snapshot
from tests.training.storage_faults import fault

VALUES = np.random.default_rng(0).standard_normal((512, 64), np.float32)
TREE = {"a.b": VALUES, "nested": (VALUES[:8].astype(jnp.bfloat16), np.int32(7))}
FILES = {"tokenizer.model": b"pieces"}


def placed(tree, devices):
    mesh = Mesh(jax.devices()[:devices], ("x",))
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*["x"][: x.ndim]))), tree)


def load(path, devices=1):
    checkpoint = Checkpoint(path)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), placed(TREE, devices))
    return checkpoint.load(tree=like)["tree"], checkpoint.metadata, checkpoint.files()


@pytest.fixture
def series(tmp_path):
    series = CheckpointSeries(str(tmp_path / "checkpoints"), keep=1)
    series.save(1, {"tree": placed(TREE, 8)}, {"step": 1}, FILES)
    series.wait()
    return series


def test_a_checksum_ignores_the_mesh_and_nothing_else():
    assert checksums(placed(TREE, 1)) == checksums(placed(TREE, 8))
    flipped = np.repeat(VALUES[None], 32, axis=0)
    flipped.view(np.uint32)[:, 5, 5] ^= np.uint32(1) << np.arange(32, dtype=np.uint32)
    swapped = [VALUES[::-1], VALUES[:, ::-1], np.roll(VALUES, 8, axis=0)]
    assert len({checksums(x) for x in [VALUES, *flipped, *swapped]}) == 36


def test_a_copy_opens_on_one_device_and_reading_changes_no_file(series, tmp_path):
    copy = shutil.move(series.path(1), tmp_path / "copy é")
    before = snapshot(copy)
    tree, facts, files = load(copy)
    assert_trees_equal(tree, TREE)
    assert (facts, files, snapshot(copy)) == ({"step": 1}, FILES, before)


@pytest.mark.slow
def test_no_flipped_bit_gives_a_wrong_state(series):
    caught = set()
    for path, (content, _) in snapshot(series.path(1)).items():
        for place in [len(content) * n // 7 for n in (1, 3, 4, 6) if content]:
            path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
            try:
                tree, facts, files = load(series.path(1))
            except DamagedCheckpoint as error:
                caught.add(str(error).split(": ", 1)[1])
            else:  # the bit was in something that is never read
                assert_trees_equal(tree, TREE)
                assert (facts, files) == ({"step": 1}, FILES)
        path.write_bytes(content)
    assert {f"{name} does not match its checksum" for name in ("tree a.b", "manifest.json", *FILES)} <= caught


def test_an_edited_manifest_and_a_newer_format_are_refused(series, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_format, "FORMAT", 0)
        with pytest.raises(InputError, match="newer jaxlm"):
            Checkpoint(series.path(1))
    manifest = Path(series.path(1), "about/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"facts": {"step": 2}}))
    with pytest.raises(DamagedCheckpoint):
        Checkpoint(series.path(1))


def test_a_save_holds_the_values_of_its_moment_though_they_are_donated(series):
    tree = jax.tree.map(jnp.copy, placed(TREE, 8))
    series.save(2, {"tree": tree}, {}, FILES)
    jax.block_until_ready(jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)(tree))
    series.wait()
    assert series.steps() == [2]
    assert_trees_equal(load(series.path(2))[0], TREE)


def test_a_failed_background_save_is_reported_and_keeps_the_older_one(series):
    series.save(2, {"tree": placed(TREE, 8)}, {}, {"no/such/folder": b""})
    with pytest.raises(StorageError, match=r"cannot save .*2"):
        series.wait()
    assert series.steps() == [1]
    assert_trees_equal(load(series.path(1))[0], TREE)


def save(series, *steps):
    for step in steps:
        series.save(step, {"tree": placed(TREE, 8)}, {"step": step}, FILES)
    series.wait()


def largest_file(folder):
    return max(snapshot(folder), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize(
    "name", ["lr[3e-4]", "** ?{a,b}", "%41#|a::b é\n~", "logs:", "back\\slash\\", "a.__lock", os.fsdecode(b"caf\xe9")]
)
def test_any_name_will_do_for_a_folder(tmp_path, name):
    series = CheckpointSeries(str(tmp_path / name / "checkpoints"), keep=1)
    save(series, 1, 2)
    assert os.listdir(series.folder) == ["2"]
    assert Path(series.path(2), "tree/manifest.ocdbt").exists()
    assert_trees_equal(load(series.path(2))[0], TREE)


def test_one_whose_index_was_never_merged_opens_unchanged(tmp_path):
    from orbax.checkpoint import v1 as ocp

    path = tmp_path / "proj [old]/checkpoints/1"
    ocp.save_checkpointables(path, checkpoint_format.checkpointables({"tree": placed(TREE, 8)}, {}, FILES))
    assert not (path / "tree/manifest.ocdbt").exists()
    before = snapshot(path)
    assert_trees_equal(load(checkpoint_at(str(tmp_path / "proj [old]")).path)[0], TREE)
    assert snapshot(path) == before


@pytest.mark.parametrize("harm", [lambda file: os.truncate(file, file.stat().st_size // 2), os.remove])
def test_a_save_that_does_not_open_is_reported_and_prunes_nothing(series, monkeypatch, harm):
    def harming(path, contents, save=arrays.save):
        wait = save(path, contents)
        return lambda: (wait(), harm(largest_file(path)))

    monkeypatch.setattr(arrays, "save", harming)
    with pytest.raises(StorageError, match=r"cannot save .*2; earlier checkpoints are intact"):
        save(series, 2)
    assert_trees_equal(load(series.path(1))[0], TREE)
    assert checkpoint_at(str(series.folder)).metadata == {"step": 1}


def test_only_those_that_open_count_as_kept(series):
    save(CheckpointSeries(series.folder), 2, 3)
    os.truncate(largest_file(series.path(3)), 100)
    save(CheckpointSeries(series.folder, keep=2), 4)
    assert series.steps() == [2, 3, 4]


def test_a_folder_that_is_moved_during_a_confirmation_is_not_waited_for(series, caplog, monkeypatch):
    checkpoint = Checkpoint(series.path(1))
    monkeypatch.setattr(checkpoint, "files", lambda: os.rename(series.folder, f"{series.folder}-moved"))
    with locked(str(series.folder)), pytest.raises(storage.FolderLost):
        checkpoint.confirm()
    assert "trying again" not in caplog.text


def test_confirming_reads_no_array(series):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    series.save(2, {"tree": placed({"large": np.tile(VALUES, (64, 1)) * np.arange(64 * 512)[:, None]}, 8)}, {}, FILES)
    series.wait()
    before = bytes_read()
    Checkpoint(series.path(2)).confirm()
    assert bytes_read() - before < largest_file(series.path(2)).stat().st_size / 10


PASSING = [
    ConnectionResetError(errno.ECONNRESET, "reset"),
    OSError(errno.EIO, "I/O"),
    ValueError("UNAVAILABLE: 503"),
    ValueError("FAILED_PRECONDITION: stale [os_error_code='116']"),
    RuntimeError("unheard of"),
]


@pytest.mark.parametrize("error", PASSING, ids=str)
def test_an_error_that_proves_no_damage_is_retried_and_never_called_damage(series, monkeypatch, error):
    def flaky(*arguments, load=arrays.load):
        if failures:
            raise Exception("while reading an array") from failures.pop()
        return load(*arguments)

    monkeypatch.setattr(storage, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(arrays, "load", flaky)
    failures = [error] * 2
    assert_trees_equal(load(series.path(1))[0], TREE)
    failures = [error] * 3
    with pytest.raises(StorageError, match=r"cannot read .*1, which is left as it is") as raised:
        load(series.path(1))
    assert not isinstance(raised.value, DamagedCheckpoint)


@pytest.mark.parametrize("pauses", [pytest.param((), marks=pytest.mark.exhaustive), (0, 0, 0)])
@pytest.mark.slow
def test_a_disk_that_fails_now_and_then_makes_no_checkpoint_seem_damaged(series, monkeypatch, pauses):
    def flaky(call):
        def calling(path, *arguments, **options):
            if str(path).startswith(str(series.folder)) and chance.random() < (0.2 if pauses else 0.05):
                raise OSError(errno.EIO, "I/O", path)
            return call(path, *arguments, **options)

        return calling

    chance, outcomes, complaints = random.Random(0), set(), []
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    monkeypatch.setattr(storage, "RETRY_PAUSES", pauses)
    for module, name in [(os, "stat"), (os, "listdir"), (os, "open"), (builtins, "open")]:
        monkeypatch.setattr(module, name, flaky(getattr(module, name)))
    for read in [load, lambda path: Checkpoint(path).confirm()] * 20:
        try:
            read(series.path(1))
            outcomes.add("read")
        except (OSError, StorageError) as error:
            outcomes.add(type(error))
    assert ("read" if pauses else StorageError) in outcomes
    assert DamagedCheckpoint not in outcomes
    gc.collect()
    assert not complaints


@pytest.mark.slow
def test_every_file_that_is_cut_short_or_missing_is_damage_or_harmless_and_logs_no_traceback(series, caplog):
    damaged = set()
    for path, (content, _) in snapshot(series.path(1)).items():
        for harm in (lambda file: os.truncate(file, file.stat().st_size // 2), os.remove):
            harm(path)
            try:
                assert_trees_equal(load(series.path(1))[0], TREE)
            except DamagedCheckpoint:
                damaged.add(path)
        path.write_bytes(content)
    assert largest_file(series.path(1)) in damaged
    assert "Traceback" not in caplog.text


@pytest.mark.slow
def test_a_disk_that_takes_no_more_gives_one_message_and_is_left_no_fuller(series):
    code = (
        "import resource, sys; from tests.checkpoint.test_checkpoint import *\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))\n"
        "try: save(CheckpointSeries(sys.argv[1], keep=1), 2)\n"
        "except StorageError as error: sys.exit(str(error))"
    )
    result = subprocess.run([sys.executable, "-c", code, series.folder], cwd=ROOT, capture_output=True, text=True)
    assert result.stderr == f"cannot save {series.path(2)}; earlier checkpoints are intact: File too large\n"
    assert os.listdir(series.folder) == ["1"]


@pytest.mark.parametrize("call", [0, 5])
def test_a_failed_save_leaves_no_hook_and_nothing_to_warn_of_later(tmp_path, recwarn, call):
    def hooks():
        return sys.unraisablehook, logging.getLogger("asyncio").filters[:], warnings.filters[:]

    before, contents = hooks(), checkpoint_format.checkpointables({"tree": placed(TREE, 1)}, {}, FILES)
    with fault(str(tmp_path), call, "EACCES"), pytest.raises(PermissionError):
        arrays.save(f"{tmp_path}/1", contents)()
    gc.collect()
    assert hooks() == before
    assert not [warning for warning in recwarn if "never awaited" in str(warning.message)]
