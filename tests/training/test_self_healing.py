"""Faults within one process: bad data, bad bits, signals and full disks."""

import errno
import functools
import io
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.data.dataset import Dataset
from jaxlm.errors import Diverged, InputError, Interrupted
from jaxlm.inference.scoring import Scorer
from jaxlm.monitor.records import Records
from jaxlm.recovery.lock import locked
from jaxlm.training.loop import Trainer
from jaxlm.training.objectives import Objective
from tests.support import ROOT, config_file, lora_config, read_jsonl, saved_arrays, snapshot
from tests.training.runs import assert_same_run, before_step, events, fit, flip_a_bit, history, wrap_step


def poison(monkeypatch, steps, weight=1.0):
    """Those steps' targets become a byte that the text never holds."""
    clean = Dataset.batch

    def batch(corpus, step, rows=None):
        found = clean(corpus, step, rows)
        if step not in steps:
            return found
        return found._replace(targets=np.full_like(found.targets, 1), weights=found.weights * np.float32(weight))

    monkeypatch.setattr(Dataset, "batch", batch)


def crash(_):
    raise RuntimeError("a crash")


@pytest.fixture
def longer(config):
    return override(config, {"train.steps": 70, "optim.lr": 0.01, "recovery.snapshot_every": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [0, pytest.param(1, marks=pytest.mark.exhaustive), pytest.param(2, marks=pytest.mark.exhaustive)]
)
def test_a_poisoned_stretch_costs_under_2_percent_where_it_ruins_an_unguarded_run(config, tmp_path, monkeypatch, seed):
    config = override(config, {"seed": seed, "train.steps": 300, "optim.lr": 0.01, "eval.batches": 0, "log.every": 10})
    clean = fit(config, {"out_dir": tmp_path / "clean"})["val_loss"]
    poison(monkeypatch, range(265, 281))
    guarded = fit(config)["val_loss"]
    unguarded = fit(config, {"out_dir": tmp_path / "unguarded", "recovery.rollback": False})["val_loss"]
    print(f"seed {seed}: clean {clean:.4f}, guarded {guarded / clean - 1:+.2%}, unguarded {unguarded / clean - 1:+.2%}")
    assert abs(guarded / clean - 1) < 0.02 < unguarded / clean - 1
    assert not events(tmp_path / "clean", "rolled_back")


@pytest.mark.slow
def test_the_same_batches_are_skipped_whatever_the_rollback_starts_from(longer, tmp_path, monkeypatch, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    poison(monkeypatch, range(41, 53))
    fit(longer)
    assert "skipped the batches of steps 40 to 52; see each with `jaxlm inspect --step 40`" in capsys.readouterr().err
    (event,) = events(longer.out_dir, "rolled_back")
    assert (event["source"], event["step"], event["steps_lost"], event["skipped"]) == ("snapshot", 39, 6, [40, 45])
    rows = read_jsonl(f"{longer.out_dir}/metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(71))
    assert [row["step"] for row in rows if row.get("skipped")] == list(range(40, 53))
    assert (rows[-1]["skipped_steps"], rows[39]["time/lost"]) == (13, 0)
    assert rows[40]["time/lost"] > 0

    scalars = EventAccumulator(f"{longer.out_dir}/tensorboard").Reload().Scalars("loss")
    kept = [(row["step"], pytest.approx(row["loss"])) for row in rows if row.get("loss")]
    assert [(scalar.step, scalar.value) for scalar in scalars] == kept
    assert main(["report", longer.out_dir, "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert ("steps 40 to 52" in page, "the loss is not finite" in page) == (True, False)

    # With no snapshots, and paused inside the spike and inside the skipped range.
    for stop in (30, 43, 48, None):
        changes = {"recovery.snapshot_every": 0, "train.stop_at": stop, "checkpoint.keep": 1}
        fit(longer, {"out_dir": tmp_path / "paused"} | changes)
    assert [event["step"] for event in events(tmp_path / "paused", "rolled_back")] == [30]
    assert_same_run(tmp_path / "paused", longer.out_dir, 70)


class ShiftedLoss(Objective):
    """Cross-entropy and 100 more. Beside it, the plain cross-entropy of any batch looks abnormally low."""

    def loss(self, model, batch):
        return ((100 - model.token_logprobs(batch)) * batch.weights).sum(), {}


@pytest.mark.slow
def test_skipping_ends_with_the_bad_batches_under_a_loss_on_another_scale(longer, monkeypatch):
    poison(monkeypatch, range(41, 53))
    last = fit(longer, {"objective.name": f"{__name__}.ShiftedLoss"})
    assert [(event["first"], event["last"]) for event in events(longer.out_dir, "skipped")] == [(40, 52)]
    assert (last["step"], last["skipped_steps"]) == (70, 13)
    assert last["loss"] == pytest.approx(100 + last["val_loss"], abs=0.5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"recovery.max_rollbacks": 0}, "after 0 rollbacks"), ({}, "were all skipped")],
)
def test_a_run_that_cannot_be_healed_exits_3_with_its_last_good_checkpoint(longer, monkeypatch, changes, cause):
    poison(monkeypatch, range(9, 100), weight=np.nan)
    with pytest.raises(Diverged, match=cause) as raised:
        fit(longer, {"checkpoint.every": 6, "checkpoint.keep": 1} | changes)
    assert raised.value.exit_code == 3
    assert Path(longer.out_dir, "checkpoints/6").is_dir()
    assert all(np.isfinite(x).all() for x in saved_arrays(Path(longer.out_dir, "checkpoints/6")).values())
    assert cause in events(longer.out_dir, "diverged")[0]["cause"]


@pytest.mark.slow
def test_a_slow_blow_up_exits_3_and_resumes_from_before_it(config):
    changes = {"train.steps": 100, "optim.warmup_steps": 100, "optim.lr": 30.0, "checkpoint.keep": 1}
    fit(config, changes | {"train.stop_at": 2})
    with pytest.raises(Diverged, match="the loss has risen") as error:
        fit(
            config, changes | {"checkpoint.every": 4}
        )  # so one is saved before the rise has lasted long enough to count
    assert len(os.listdir(Path(config.out_dir, "checkpoints/set-aside"))) == 1  # the rest of the rise's were pruned
    last = fit(config, changes | {"optim.lr": 0.01, "allow_changes": True, "train.steps": 20})
    _, resumed = events(config.out_dir, "resumed")
    assert 2 <= resumed["step"] < int(re.search(r"high in steps (\d+)", str(error.value))[1])
    assert last["step"] == 20


@pytest.mark.slow
def test_a_corrupted_replica_is_named_and_undone(config, tmp_path, use_devices, monkeypatch):
    use_devices(4)
    config = override(config, {"mesh.data": 2, "recovery.snapshot_every": 2})
    fit(config, {"out_dir": tmp_path / "unbroken"})
    before_step(monkeypatch, 3, lambda state: flip_a_bit(state, jax.devices()[3]))
    fit(config)
    (event,) = events(config.out_dir, "rolled_back")
    assert (event["from_step"], event["step"], event["skipped"]) == (4, 2, None)
    assert "(process 0, device 3)" in event["cause"]
    assert_same_run(config.out_dir, tmp_path / "unbroken", 6)


@pytest.mark.slow
def test_a_state_whose_replicas_differ_is_never_held_as_a_snapshot(config, use_devices, monkeypatch):
    """A dying run writes out whatever it holds. Here it dies just as it begins to roll back."""
    use_devices(2)
    before_step(monkeypatch, 3, lambda state: flip_a_bit(state, jax.devices()[1]))
    monkeypatch.setattr(Trainer, "roll_back", lambda self, rollback: crash(self))
    with pytest.raises(RuntimeError, match="a crash"):
        fit(config, {"mesh.data": 2, "recovery.snapshot_every": 1})
    assert sorted(os.listdir(f"{config.out_dir}/snapshots")) == ["1", "2"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_corrupted_copy_of_loras_base_is_loaded_again(config, tmp_path, text_file, use_devices, monkeypatch):
    fit(config, {"out_dir": tmp_path / "base", "train.steps": 1})
    use_devices(2)
    config = lora_config(tmp_path, text_file, {"mesh.data": 2, "checkpoint.every": 3, "recovery.snapshot_every": 1})
    fit(config, {"out_dir": tmp_path / "unbroken"})
    calls = itertools.count(1)

    def flipping(step, state, frozen, *rest):
        if next(calls) == 4:
            frozen |= flip_a_bit(state._replace(params=frozen), jax.devices()[1]).params
        return step(state, frozen, *rest)

    wrap_step(monkeypatch, lambda step: functools.partial(flipping, step))
    fit(config)
    assert [(event["from_step"], event["step"]) for event in events(config.out_dir, "rolled_back")] == [(6, 3)]
    assert_same_run(config.out_dir, tmp_path / "unbroken", 6)


@pytest.fixture
def unbroken(config, tmp_path):
    fit(config, {"out_dir": tmp_path / "unbroken", "eval.every": 2})
    return tmp_path / "unbroken"


@pytest.mark.slow
def test_a_crash_leaves_snapshots_that_also_restore_lost_rows(config, unbroken, monkeypatch):
    config, run = override(config, {"recovery.snapshot_every": 1, "eval.every": 2}), Path(config.out_dir)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="a crash"):  # noqa: PT012
        before_step(patch, 6, crash)
        fit(config)
    assert sorted(path.name for path in (run / "snapshots").iterdir()) == ["4", "5"]
    (run / "metrics.jsonl").write_text("".join((run / "metrics.jsonl").read_text().splitlines(True)[:3]))
    (run / "snapshots/5/0-0/arrays.bin").write_bytes(b"")
    fit(config)
    assert [event["step"] for event in events(run, "resumed")] == [4]
    assert [path.name for path in (run / "snapshots").iterdir()] == ["set-aside"]
    assert (run / "snapshots/set-aside/5-0-0/manifest.json").exists()
    assert_same_run(run, unbroken, 6)


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGTERM, Interrupted), pytest.param(signal.SIGINT, KeyboardInterrupt, marks=pytest.mark.exhaustive)],
)
def test_a_signal_saves_and_stops(config, unbroken, monkeypatch, number, raised):
    config, handler = override(config, {"eval.every": 2}), signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(raised, match="saved at step 3"):  # noqa: PT012
        before_step(patch, 2, lambda _: signal.raise_signal(number))
        fit(config, {"eval.every": 0})
    assert signal.getsignal(number) == handler
    fit(config)
    assert [event["step"] for event in events(config.out_dir, "resumed")] == [3]
    assert history(config.out_dir)[3:] == history(unbroken)[3:]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_signal_cuts_a_validation_short_and_the_next_start_completes_it(config, tmp_path, monkeypatch):
    config = override(config, {"eval.at_start": False, "eval.every": 2, "eval.batches": 0})
    fit(config, {"out_dir": tmp_path / "unbroken"})
    calls, score = [], Scorer.__call__
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="saved at step 2"):  # noqa: PT012
        patch.setattr(Scorer, "__call__", lambda *given: calls.append(os.kill(os.getpid(), 15)) or score(*given))
        fit(config)
    assert len(calls) == 1
    assert "val_loss" not in history(config.out_dir)[-1]
    fit(config)
    assert_same_run(config.out_dir, tmp_path / "unbroken", 6)


@pytest.mark.slow
def test_a_signal_is_heard_while_the_main_thread_is_stuck_compiling(config, tmp_path):
    code = (
        "import ctypes, os, sys, threading; from jaxlm.cli import main; from jaxlm.training import setup\n"
        "def compile_for_ever(*_):\n"
        "    threading.Timer(0.5, os.kill, [os.getpid(), 15]).start()\n"
        "    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)\n"
        "    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)\n"
        "setup.autofit = compile_for_ever; main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, "train", "--config", config_file(config, tmp_path / "config.py")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (result.returncode, "told to stop" in result.stderr) == (75, True), result.stderr


def test_two_runs_cannot_write_to_one_folder(config, monkeypatch):
    def second_run(_):
        with pytest.raises(InputError, match=f"in use by process {os.getpid()} on"):
            fit(config)
        tried.append(True)

    tried = []
    before_step(monkeypatch, 2, second_run)
    assert (fit(config)["step"], tried) == (6, [True])
    with locked(config.out_dir):
        assert Path(config.out_dir, "run.lock").exists()


@pytest.mark.slow
def test_a_full_disk_exits_5_with_earlier_checkpoints_whole(config, unbroken, tmp_path, monkeypatch, capsys):
    config = override(config, {"eval.every": 2})
    fit(config, {"train.stop_at": 2})
    before = snapshot(tmp_path / "run/checkpoints/2")

    def add_metrics(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Records, "add_metrics", add_metrics)
        assert main(["train", "--config", str(config_file(config, tmp_path / "config.py"))]) == 5
    assert "No space left" in capsys.readouterr().err
    assert snapshot(tmp_path / "run/checkpoints/2") == before
    fit(config)
    assert_same_run(config.out_dir, unbroken, 6)


def test_a_lone_process_that_stalls_shows_where_but_not_while_in_the_debugger(config, monkeypatch, capfd):
    def look(state):
        capfd.readouterr()
        jaxlm.debug()
        shown = "".join(capfd.readouterr())
        assert "no progress" not in shown
        assert "['skipped_steps']" in shown
        deadline = time.monotonic() + 120
        while not re.search(r"no progress for \d+ s.*in look\n", shown, re.DOTALL):
            assert time.monotonic() < deadline
            time.sleep(0.1)
            shown += capfd.readouterr().err

    monkeypatch.setattr(sys, "stdin", io.StringIO("import time; time.sleep(1.5)\np list(state.counters)\ncontinue\n"))
    before_step(monkeypatch, 25, look)
    assert fit(config, {"recovery.stall_seconds": 0.5, "train.steps": 25, "eval.at_start": False})["step"] == 25
