"""The checkpoint manager among processes whose listings of the run folder differ, as on a network file system."""

import jax
import jax.numpy as jnp
import pytest

from jaxlm import Config
from jaxlm.checkpoint import format as checkpoint_format
from jaxlm.checkpoint import manager
from jaxlm.checkpoint.format import CheckpointSeries
from jaxlm.checkpoint.manager import CheckpointManager, Restored
from jaxlm.checkpoint.snapshot import SnapshotBuffer
from jaxlm.errors import Interrupted
from tests.checkpoint.test_snapshot import mesh_of
from tests.threaded_cluster import on_each_process


@pytest.fixture
def on_two_hosts(tmp_path, monkeypatch):
    """Call it with `work(manager)`. Steps 1 and 2 are saved; the second host stops listing 2 after it starts."""
    series, steps, hidden = CheckpointSeries(f"{tmp_path}/checkpoints"), CheckpointSeries.steps, set()
    for step in (1, 2):
        series.save(step, {"tree": {"w": jnp.zeros(2)}}, {"position": {"step": step, "tokens": 0}}, {})
    series.wait()
    snapshots = SnapshotBuffer(0, mesh_of(1, 1), 0)
    monkeypatch.setattr(
        CheckpointSeries, "steps", lambda self: [at for at in steps(self) if not (jax.process_index() and at in hidden)]
    )
    for module in (manager, checkpoint_format):
        monkeypatch.setattr(module, "barrier", lambda name: None)
        monkeypatch.setattr(module, "is_leader", lambda: jax.process_index() == 0)

    def run(work, is_stale_at_start=False):
        def process(index):
            try:
                checkpoints = CheckpointManager(Config(out_dir=str(tmp_path), resume="must"))
                checkpoints.snapshots = snapshots
                hidden.add(2)
                return work(checkpoints)
            except Interrupted as error:
                return str(error).partition(" in ")[0]

        hidden.update({1, 2} if is_stale_at_start else ())
        return on_each_process(monkeypatch, 2, process, [manager])

    return run


DISAGREEMENT = ["the hosts do not yet see the same files"] * 2


def test_a_host_that_sees_no_checkpoint_yet_causes_a_restart_and_no_refusal(on_two_hosts):
    assert on_two_hosts(lambda checkpoints: None, is_stale_at_start=True) == DISAGREEMENT


def test_a_rollback_never_loads_the_shards_of_different_checkpoints(on_two_hosts):
    assert on_two_hosts(lambda checkpoints: checkpoints.restore({"tree": {}}, before=3)) == DISAGREEMENT


def test_all_save_at_the_same_steps_after_going_back_to_a_snapshot(on_two_hosts):
    def is_due(checkpoints):
        checkpoints.rewind(Restored("snapshot", 0.0, step=2))
        return checkpoints.is_due(2, is_wanted=True)

    assert on_two_hosts(is_due) == [False, False]
