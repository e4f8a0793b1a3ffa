import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlm.checkpoint import format as checkpoint_format
from jaxlm.checkpoint.checksum import checksums
from jaxlm.checkpoint.format import Checkpoint, DamagedCheckpoint
from jaxlm.checkpoint.series import CheckpointSeries
from jaxlm.errors import InputError, JaxlmError, StorageError
from tests.support import assert_trees_equal, snapshot

VALUES = np.random.default_rng(0).standard_normal((512, 64), np.float32)
TREE = {"a.b": VALUES, "nested": (VALUES[:8].astype(jnp.bfloat16), np.int32(7))}
FILES = {"tokenizer.model": b"pieces"}


def placed(tree, devices):
    mesh = Mesh(jax.devices()[:devices], ("x",))
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*["x"][: x.ndim]))), tree)


def load(path, devices=1):
    checkpoint = Checkpoint(path)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), placed(TREE, devices))
    return checkpoint.load(tree=like)["tree"], checkpoint.facts, checkpoint.files()


@pytest.fixture
def series(tmp_path):
    series = CheckpointSeries(epath.Path(tmp_path / "checkpoints"), keep=1)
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


def test_no_flipped_bit_gives_a_wrong_state(series):
    caught = set()
    for path, (content, _) in snapshot(series.path(1)).items():
        for place in [len(content) * n // 7 for n in (1, 3, 4, 6) if content]:
            path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
            try:
                tree, facts, files = load(series.path(1))
            except JaxlmError as error:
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
    manifest = series.path(1) / "about/manifest.json"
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
