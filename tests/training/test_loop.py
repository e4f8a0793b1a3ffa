import dataclasses
import itertools
import json
import math
import re
import time

import jax
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.data.corpus import Corpus
from jaxlm.errors import InputError
from jaxlm.parallel import devices
from jaxlm.training import loop
from jaxlm.training.run import prepare_run
from tests.support import config_file, read_jsonl, run_jaxlm


def train(config, changes=None):
    """The run's metrics."""
    config = override(config, changes or {})
    last = jaxlm.fit(config)
    rows = read_jsonl(f"{config.out_dir}/metrics.jsonl")
    assert last == rows[-1]
    return rows


@pytest.mark.smoke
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


def test_the_host_looks_at_a_step_only_to_log_it(config):
    run, steps = prepare_run(override(config, {"train.steps": 9, "log.every": 4})), itertools.count(1)

    def sealed_step(*arguments):
        state, measures = run.train_step(*arguments)
        return state, measures if next(steps) in (1, 4, 8, 9) else None  # which would break any use of it

    assert loop.train(dataclasses.replace(run, train_step=sealed_step), started=0)["step"] == 9


def test_waiting_for_data_counts_against_the_speed(config, monkeypatch):
    def slowly(corpus, steps, rows):
        for step in steps:
            time.sleep(0.1)
            yield corpus.batch(step, rows)

    monkeypatch.setattr(Corpus, "batches", slowly)
    assert all(row["tokens_per_s"] < 8 * 32 / 0.1 for row in train(config)[1:])
