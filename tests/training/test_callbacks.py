"""`jaxlm.fit(config, callbacks=[...])`."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from tests.support import ROOT, config_file, finish, read_jsonl
from tests.training.runs import assert_same_run, before_step, events, flip_a_bit, history
from tests.training.test_processes import cluster_of_two


def test_each_callback_gets_its_own_copy_of_each_row(config):
    seen = []
    last = jaxlm.fit(override(config, {"log.every": 4, "eval.every": 3}), callbacks=[dict.clear, seen.append])
    assert seen == read_jsonl(f"{config.out_dir}/metrics.jsonl")
    assert [(row["step"], "val_loss" in row) for row in seen] == [(0, 1), (1, 0), (3, 1), (4, 0), (6, 1)]
    assert last == seen[-1]


@pytest.mark.parametrize("stop", [0, 2])
def test_a_true_result_saves_and_stops_and_the_run_resumes_exactly(config, tmp_path, stop):
    jaxlm.fit(override(config, {"out_dir": tmp_path / "unbroken"}))
    seen = []
    assert jaxlm.fit(config, [lambda row: row["step"] == stop, seen.append])["step"] == seen[-1]["step"] == stop
    assert [event["step"] for event in events(config.out_dir, "paused")] == [stop]
    assert Path(config.out_dir, f"checkpoints/{stop}").is_dir() == (stop > 0)
    jaxlm.fit(config)
    assert_same_run(config.out_dir, tmp_path / "unbroken", 6)


@pytest.mark.parametrize(("fail", "error"), [(lambda: 1 / 0, ZeroDivisionError), (sys.exit, SystemExit)])
def test_an_exception_in_a_callback_reaches_the_caller_after_the_run_has_saved(config, fail, error):
    with pytest.raises(error):
        jaxlm.fit(config, [lambda row: row["step"] == 3 and fail()])
    assert os.listdir(f"{config.out_dir}/checkpoints") == ["3"]
    assert jaxlm.fit(config)["step"] == 6


@pytest.mark.slow
def test_a_rollback_before_the_save_does_not_cancel_a_callback_s_stop(config, use_devices, monkeypatch):
    use_devices(2)
    config = override(config, {"mesh.data": 2, "recovery.snapshot_every": 2})
    before_step(monkeypatch, 3, lambda state: flip_a_bit(state, jax.devices()[1]))
    answers = iter([False, False, False, True])  # for steps 0 to 3, and never again
    assert jaxlm.fit(config, [lambda row: next(answers, False)])["step"] == 3
    assert [(event["from_step"], event["step"]) for event in events(config.out_dir, "rolled_back")] == [(3, 2)]
    assert os.listdir(f"{config.out_dir}/checkpoints") == ["3"]


@pytest.mark.parametrize("callbacks", [print, ["print"], None])
def test_what_is_not_a_list_of_functions_is_refused(config, callbacks):
    with pytest.raises(InputError, match="callbacks must be a list of functions"):
        jaxlm.fit(config, callbacks)
    assert not Path(config.out_dir).exists()


@pytest.mark.slow
def test_one_process_s_callback_stops_them_all(config, tmp_path):
    code = (
        "import jaxlm, os, sys\n"
        "callbacks = [lambda row: row['step'] == 3] if os.environ['JAX_PROCESS_ID'] == '1' else []\n"
        "assert jaxlm.fit(sys.argv[1], callbacks)['step'] == 3"
    )
    command = [sys.executable, "-c", code, config_file(config, tmp_path / "config.py")]
    environment = os.environ | cluster_of_two() | {"JAX_NUM_CPU_DEVICES": "1"}
    workers = [subprocess.Popen(command, cwd=ROOT, env=environment | {"JAX_PROCESS_ID": rank}) for rank in "01"]
    assert [finish(worker).returncode for worker in workers] == [0, 0]
    assert (history(config.out_dir)[-1]["step"], os.listdir(f"{config.out_dir}/checkpoints")) == (3, ["3"])
