"""`train.offload` changes where arrays are, and no result. A CPU has both kinds of memory, but counts them as one."""

import functools

import jax
import numpy as np
import pytest

from jaxlm.checkpoint.format import checkpointables
from jaxlm.checkpoint.snapshot import SnapshotBuffer
from jaxlm.config.fields import override
from jaxlm.config.sections import checked
from jaxlm.errors import InputError
from jaxlm.parallel.sharding import sharding
from jaxlm.training.state import abstract_state
from tests.kernels.test_remat import equations
from tests.support import (
    assert_trees_close,
    differentiator,
    random_batch,
    saved_arrays,
    small_config,
    small_program,
    take_steps,
)
from tests.training.runs import assert_same_run, before_step, events, fit, flip_a_bit

BOTH = {"train.offload": ("optimizer", "activations"), "train.remat": "qkv"}
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("changes", "devices"),
    [
        pytest.param({"log.per_layer": True, "train.scan_layers": True}, 1, marks=pytest.mark.slow),
        exhaustive({"optim.name": "muon", "mesh.data": 2, "mesh.context": 2}, 8),
        exhaustive({"optim.name": "optax.adafactor", "train.remat": "full"}, 2),
        exhaustive({"optim.name": "optax.contrib.prodigy", "train.remat": "matmuls"}, 1),  # one step size for all
        exhaustive({"train.precision": "bf16-true", "model.experts": 4, "model.expert_width": 16}, 1),
    ],
    ids=str,
)
def test_steps_and_diagnostics_are_the_same(changes, devices):
    (state, measures), expected = (
        take_steps(small_program(BOTH | changes | offload, devices), 3, diagnose=True)
        for offload in ({}, {"train.offload": None})
    )
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state.optimizer) if x.ndim} == {"pinned_host"}
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state.params)} == {"device"}
    assert_trees_close(jax.device_get(state), jax.device_get(expected[0]), 1e-6)
    assert_trees_close(measures, expected[1], 1e-4)


def test_a_layer_s_input_and_all_that_remat_saves_go_to_the_host():
    def moved(remat):
        program = small_program({"train.offload": ("activations",), "train.remat": remat, "model.layers": 1})
        traced = differentiator(program).trace(abstract_state(program).params, {}, random_batch(0))
        puts = (each for each in equations(traced.jaxpr.jaxpr) if each.primitive.name == "device_put")
        return sum(x.aval.size for each in puts for x in each.outvars if x.aval.memory_space == jax.memory.Space.Host)

    tokens = 8 * 32
    assert moved("full") == tokens * 32
    assert moved("qkv") == tokens * (32 + (32 + 16 + 16 + 32) + (32 + 4))  # and q, k, v, o, and attention's results


def test_a_checkpoint_is_written_from_a_copy_that_no_step_takes_over():
    """A GPU refuses to donate a buffer that NumPy still views."""
    moments = jax.device_put(np.ones(64, np.float32), sharding(small_program().mesh).with_memory_kind("pinned_host"))
    copy = checkpointables({"optimizer": {"mu": moments}}, {}, {})["optimizer"]["mu"]
    assert copy.sharding.memory_kind == "pinned_host"
    assert copy.unsafe_buffer_pointer() != moments.unsafe_buffer_pointer()


def test_a_host_with_too_little_memory_gets_a_warning(caplog):
    SnapshotBuffer(0, small_program().mesh, state_bytes=0, host_bytes=2**50)
    assert "train.offload may get the run killed" in caplog.text


def test_activations_need_remat():
    with pytest.raises(InputError, match=r"train\.remat cannot be none"):
        checked(small_config({"train.offload": "activations", "train.remat": "none"}))


@pytest.mark.slow
def test_a_run_resumes_and_rolls_back_to_a_snapshot(config, tmp_path, use_devices, monkeypatch):
    use_devices(2)
    config = override(config, BOTH | {"mesh.data": 2, "recovery.snapshot_every": 1, "eval.at_start": False})
    fit(config, {"out_dir": str(tmp_path / "unbroken")})
    fit(config, {"train.stop_at": 2})
    monkeypatch.setattr("jaxlm.checkpoint.snapshot._BYTES_AT_ONCE", 200_000)
    before_step(monkeypatch, 3, lambda state: flip_a_bit(state, jax.devices()[1]))
    fit(config)
    assert len(events(config.out_dir, "rolled_back")) == 1
    assert_same_run(config.out_dir, tmp_path / "unbroken", 6)


@pytest.mark.exhaustive
def test_a_run_may_turn_it_on_and_off_and_change_its_precision(config, tmp_path):
    fit(config, {"out_dir": str(tmp_path / "plain")})
    for offload, last in [(None, 2), (("optimizer",), 4), (None, 6)]:
        fit(config, {"train.offload": offload, "train.stop_at": last})
    assert_trees_close(*(saved_arrays(f"{run}/checkpoints/6") for run in (config.out_dir, tmp_path / "plain")), 1e-6)
    longer = {"train.steps": 7, "train.precision": "bf16-true", "allow_changes": True}
    assert fit(config, longer | {"train.offload": ("optimizer",)})["step"] == 7
