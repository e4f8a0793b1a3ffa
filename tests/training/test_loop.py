import json
import math
import re
import time

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.data.dataset import Dataset
from jaxlm.errors import InputError
from jaxlm.monitor import logger as logger
from jaxlm.parallel import devices
from jaxlm.training.setup import prepare_run
from tests.support import config_file, read_jsonl, run_jaxlm
from tests.training.runs import events, wrap_step


def train(config, changes=None):
    """The run's metrics."""
    config = override(config, changes or {})
    last = jaxlm.fit(config)
    rows = read_jsonl(f"{config.out_dir}/metrics.jsonl")
    assert last == rows[-1]
    return rows


@pytest.mark.smoke
@pytest.mark.slow
def test_the_command_trains_pauses_and_resumes(config, tmp_path):
    flags = "--train.steps 40 --optim.lr 1e-2 --log.every 10 --mesh.tensor 2".split()  # noqa: SIM905
    command = ["train", "--config", config_file(config, tmp_path / "config.py"), *flags]
    paused, resumed = run_jaxlm(*command, "--train.stop_at", 15, devices=4), run_jaxlm(*command, devices=4)
    assert (paused.returncode, resumed.returncode) == (0, 0), paused.stderr + resumed.stderr
    for said in (
        "4 x cpu",
        "data=1 fsdp=2 tensor=2",
        "31,968 parameters",
        "xla, checked",
        "epochs",
        "Paused at step 15",
    ):
        assert said in paused.stderr
    assert re.search(r"step 20/40  loss \d\.\d+  [\d,]+ tokens/s .* left\n", resumed.stderr)
    assert re.search(r"Finished at step 40 of 40: 10,240 tokens.*tokens/s, peak memory", resumed.stderr)
    assert "\x1b" not in resumed.stderr
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [row["step"] for row in rows] == [0, 1, 10, 15, 20, 30, 40]
    assert rows[-1]["val_loss"] < rows[0]["val_loss"] - 3
    described = json.loads((tmp_path / "run/config.json").read_text())
    assert (described["model"]["vocab_size"], described["train"]["precision"]) == (257, "float32")
    assert described["versions"]["jax"] == jax.__version__


def test_metrics_and_checkpoints_come_at_their_intervals(config, tmp_path, monkeypatch):
    monkeypatch.setitem(devices._PEAK_TFLOPS, "cpu", 2)
    rows = train(config, {"train.steps": 7, "eval.every": 3, "checkpoint.every": 2, "checkpoint.keep": 2})
    assert [row["step"] for row in rows] == list(range(8))
    assert [row["step"] for row in rows if "val_loss" in row] == [0, 3, 6, 7]
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["6", "7"]
    assert [row["lr"] for row in rows[1:3]] + [rows[7]["lr"]] == pytest.approx([5e-4, 1e-3, 1e-4])
    last = rows[-1]
    assert last["tokens"] == 7 * 8 * 32
    assert last["val_perplexity"] == pytest.approx(math.e ** last["val_loss"])
    assert last["mfu_palm"] == pytest.approx(last["tokens_per_s"] * (6 * 23_584 + 12 * 2 * 32 * 32) / 2e12)
    assert 0 < last["mfu"] < last["mfu_palm"]


@pytest.mark.exhaustive
def test_warm_up_counts_steps_and_validation_can_be_off(config):
    changes = {"train.micro_batch_size": 2, "eval.at_start": False, "eval.at_end": False, "data.holdout": 0}
    rows = train(config, changes)
    assert max(rows, key=lambda row: row["lr"])["step"] == 2
    assert not any("val_loss" in row or row["mfu"] is not None for row in rows)


def test_budgets_round_up_to_whole_steps(config, tmp_path):
    (tmp_path / "text.txt").write_text("x" * 32 * 20)
    config = override(
        config, {"train.steps": None, "data.train": str(tmp_path / "text.txt"), "data.valid": config.data.train}
    )
    budgets = [{"train.tokens": 512}, {"train.tokens": 513}, {"train.epochs": 2}, {"train.epochs": 1}]
    assert [prepare_run(override(config, budget)).steps for budget in budgets] == [2, 3, 5, 3]


def test_max_time_pauses_with_a_checkpoint(config, tmp_path):
    assert train(config, {"train.max_time": 1e-6})[-1]["step"] == 1
    assert (tmp_path / "run/checkpoints/1").is_dir()
    assert [event["event"] for event in read_jsonl(tmp_path / "run/events.jsonl")] == ["started", "paused"]


def test_validation_that_cannot_run_fails_before_step_1(config, tmp_path):
    with pytest.raises(InputError, match="nothing to validate on"):
        train(config, {"data.holdout": 0, "eval.at_start": False})
    assert not (tmp_path / "run").exists()


def test_the_host_stays_a_step_behind_except_to_log(config, monkeypatch):
    dispatched, waits = [], []

    class Measure:
        def __init__(self, value):
            self.value, self.step = value, len(dispatched)

        def __array__(self, *_, **__):
            waits.append((len(dispatched), self.step))
            return np.asarray(self.value)

    def watched(step):
        def call(*arguments):
            dispatched.append(None)
            state, measures = step(*arguments)
            return state, jax.tree.map(Measure, measures)

        return call

    wrap_step(monkeypatch, watched)
    train(config, {"train.steps": 9, "log.every": 4, "recovery.snapshot_every": 0})
    assert {step for newest, step in waits if step == newest} == {1, 4, 8, 9}
    assert {step for _, step in waits} == set(range(1, 10))


def test_waiting_for_data_counts_against_the_speed_and_is_named(config, monkeypatch, capsys):
    def slowly(corpus, steps, rows):
        for step in steps:
            time.sleep(0.1)
            yield corpus.batch(step, rows)

    monkeypatch.setattr(Dataset, "batches", slowly)
    monkeypatch.setattr(logger, "_STARVED_SECONDS", 0.3)
    monkeypatch.setattr(logger, "_STARVED_SHARE", 0.01)
    rows = train(config)
    assert all(row["tokens_per_s"] < 8 * 32 / 0.1 for row in rows[1:])
    assert rows[-1]["time/data"] >= 0.6
    assert capsys.readouterr().err.count("data is the bottleneck") == 1


@pytest.mark.exhaustive
def test_a_step_that_compiles_again_is_named_and_timed_as_compiling(config, monkeypatch, capsys):
    train(config, {"train.stop_at": 2})
    assert "compiled again" not in capsys.readouterr().err
    wrap_step(monkeypatch, lambda step: lambda *arguments: (jax.jit(lambda: 0)(), step(*arguments))[1])
    rows = train(config)
    assert capsys.readouterr().err.count("a step compiled again") == 1
    assert rows[5]["time/compile"] > rows[4]["time/compile"]


@pytest.mark.slow
def test_the_timers_cover_the_whole_run_over_all_its_starts(config):
    began = time.perf_counter()
    first = train(config, {"train.stop_at": 3, "eval.every": 3})[-1]
    last, took = train(config)[-1], time.perf_counter() - began
    times = {name: seconds for name, seconds in last.items() if name.startswith("time/")}
    assert all(times[f"time/{phase}"] > first[f"time/{phase}"] > 0 for phase in ("step", "data", "other"))
    assert times["time/lost"] == 0
    ended = events(config.out_dir, "finished")[0]
    assert sum(times.values()) <= ended["seconds"] + 0.01 < took
    assert ended["goodput"] == pytest.approx(times["time/step"] / ended["seconds"], abs=1e-3)
    assert last["epoch"] == 6 * 8 / prepare_run(config).dataset.rows_per_epoch
    assert 10**7 < last["memory_bytes"] < 1.01 * last["peak_memory_bytes"]


def test_checkpoints_come_by_the_clock_too(config, tmp_path):
    train(config, {"checkpoint.every_seconds": 1e-6, "checkpoint.keep": 0, "train.steps": 3})
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["1", "2", "3"]
