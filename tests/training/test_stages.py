"""Changing a run on its way: stages of the data, the record of changes and branches, and starting over."""

import json
from pathlib import Path

import pytest

from jaxlm.checkpoint.format import Checkpoint
from jaxlm.cli import main
from jaxlm.config import ModelConfig, RecoveryConfig
from jaxlm.config.fields import override
from jaxlm.errors import InputError, Interrupted
from jaxlm.formats.saved_model import open_model
from jaxlm.monitor.history import read_history
from jaxlm.recovery.spikes import SpikeDetector
from tests.data.support import write_jsonl
from tests.support import config_file, run_jaxlm, snapshot
from tests.training.runs import assert_same_run, events, fit, history
from tests.training.test_resume import damage

ALLOWED = {"allow_changes": True}


def checkpoints(run):
    return sorted(int(path.name) for path in Path(run, "checkpoints").iterdir())


def test_new_weights_on_resuming_equal_the_stage_declared(config, tmp_path, capsys):
    digits = write_jsonl(tmp_path / "digits.jsonl", [str(7**power) for power in range(300)])
    config = override(config, {"data.train": (config.data.train, str(digits)), "data.weights": (0.9, 0.1)})
    declared = override(config, {"out_dir": str(tmp_path / "declared"), "data.stages": [[4, [0.5, 0.5]]]})
    fit(declared, {"train.stop_at": 4})
    with pytest.raises(InputError, match=r"change data\.stages instead"):
        fit(declared, {"data.weights": (0, 1)} | ALLOWED)
    with pytest.raises(InputError, match="steps 5 to 6, which are all that is left, would keep their weights"):
        fit(declared, {"data.stages": [[2, [0, 1]], [4, [0.5, 0.5]], [7, [1, 0]]]} | ALLOWED)
    fit(declared)
    fit(config, {"train.stop_at": 3})
    fit(config, {"data.weights": (0.5, 0.5)} | ALLOWED)
    assert_same_run(config.out_dir, declared.out_dir, 6)
    (changed,), (staged,) = events(config.out_dir, "changed"), events(declared.out_dir, "stage")
    for event in (changed, staged):
        assert (event["step"], event["changes"]) == (3, {"data.weights": [[0.9, 0.1], [0.5, 0.5]]})
    saved = [Checkpoint(Path(run.out_dir, "checkpoints/6")).metadata for run in (config, declared)]
    assert [[stage["step"] for stage in each["stages"]] for each in saved] == [[1, 4]] * 2
    assert saved[0]["guard"] == saved[1]["guard"]
    assert [event["step"] for event in saved[0]["history"]] == [3]

    def inspected(*flags):
        capsys.readouterr()
        assert main(["inspect", "--json", *map(str, flags)]) == 0
        return capsys.readouterr().out

    fresh = config_file(override(declared, {"out_dir": str(tmp_path / "unused")}), tmp_path / "config.py")
    for step in (2, 5):
        assert inspected("--step", step, "--resume", config.out_dir) == inspected("--step", step, "--config", fresh)


@pytest.mark.parametrize(("stages", "is_spike"), [((), True), ((41,), False), ((44,), True)])
def test_a_higher_loss_in_a_new_stage_is_no_spike(stages, is_spike):
    spikes = SpikeDetector(RecoveryConfig(), 1000, 100, stages)
    rollbacks = [spikes.observe(step, 2.0 if step < 41 else 4.0, True) for step in range(1, 46)]
    assert any(rollbacks) == is_spike


@pytest.mark.slow
def test_a_finished_wsd_run_is_extended_with_a_warning_and_keeps_its_milestones(config, tmp_path, capsys):
    config = override(config, {"optim.schedule": "wsd", "optim.decay_share": 0.5, "checkpoint.keep": 1})
    run = Path(config.out_dir)
    fit(config)
    before = snapshot(run)
    for idle in ({"optim.lr": 0.02}, {"train.steps": 9, "train.stop_at": 6}):
        with pytest.raises(InputError, match=f"changing {next(iter(idle))} would train nothing"):
            fit(config, idle | ALLOWED)
    assert snapshot(run) == before
    assert "No step was left" not in capsys.readouterr().err
    fit(config)
    assert "No step was left" in capsys.readouterr().err

    longer = {"train.steps": 16, "checkpoint.every": 7} | ALLOWED
    fit(config, longer)
    warning = f"jumps from 0.0001 to 0.001 at step 7. To go on from before the decay, give --resume {run}/checkpoints/3"
    assert warning in capsys.readouterr().err
    assert checkpoints(run) == [3, 6, 8, 16]

    branch = tmp_path / "branch"
    fit(config, longer | {"out_dir": branch, "resume": run / "checkpoints/3", "train.stop_at": 5})
    assert "jumps" not in capsys.readouterr().err
    (event,) = events(branch, "branched")
    assert (event["step"], event["parent"], event["changes"]) == (3, str(run), {"train.steps": [6, 16]})
    assert read_history(str(branch)).column("step").tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.exhaustive
def test_a_jump_of_the_embeddings_own_learning_rate_is_announced(config, capsys):
    config = override(config, {"optim.schedule": "constant", "optim.head_lr": 0.002})
    fit(config, {"train.stop_at": 4})
    fit(config, {"optim.embedding_lr": 0.05, "optim.head_lr": 0.0021} | ALLOWED)
    jumps = [line for line in capsys.readouterr().err.splitlines() if "jumps" in line]
    assert jumps == ["warning: the rate of optim.embedding_lr jumps from 0.001 to 0.05 at step 5"]
    assert events(config.out_dir, "changed")[0]["embedding_lr_jump"] == pytest.approx([0.001, 0.05])


@pytest.mark.exhaustive
def test_another_batch_size_keeps_the_budget_in_tokens(config):
    config = override(config, {"train.steps": None, "train.tokens": 6 * 8 * 32})
    fit(config, {"train.stop_at": 4})
    fit(config, {"train.batch_size": 4, "train.stop_at": 5} | ALLOWED)
    last = fit(config, {"train.batch_size": 4})
    assert (last["step"], last["tokens"]) == (8, config.train.tokens)
    assert len(events(config.out_dir, "changed")) == 1


@pytest.mark.exhaustive
def test_falling_back_to_before_a_new_batch_size_still_trains_every_token(config):
    config = override(config, {"train.steps": None, "train.tokens": 8 * 8 * 32, "checkpoint.every": 2})
    fit(config, {"train.stop_at": 4})
    damage(Path(config.out_dir, "checkpoints/4"), "flip")
    with pytest.raises(Interrupted, match="another number of steps"):
        fit(config, {"train.batch_size": 4} | ALLOWED)
    assert fit(config, {"train.batch_size": 4} | ALLOWED)["tokens"] == config.train.tokens


def test_a_job_that_can_be_requeued_cannot_start_over(config, tmp_path, capsys):
    file = config_file(override(config, {"resume": "start_over"}), tmp_path / "config.py")
    assert main(["launch", "slurm", "--nodes", "1", "--dry_run", "--", "--config", str(file)]) == 2
    assert "move or delete" in capsys.readouterr().err


@pytest.mark.slow
def test_starting_over_moves_the_earlier_run_aside(config):
    run = Path(config.out_dir)
    fit(config, {"train.stop_at": 4})
    earlier, before, again = history(run), snapshot(run), {"resume": "start_over", "optim.lr": 0.01}
    with pytest.raises(InputError, match="give --resume start_over"):
        fit(config, {"optim.lr": 0.01})
    for bad, message in [({"data.train": "missing.txt"}, "missing.txt"), ({"init_from": run}, "would move")]:
        with pytest.raises(InputError, match=message):
            fit(config, again | bad)
    assert snapshot(run) == before

    fit(config, again | {"train.stop_at": 2})
    assert (checkpoints(run), checkpoints(run / "previous/1"), history(run / "previous/1")) == ([2], [4], earlier)
    assert [row["step"] for row in history(run)] == [0, 1, 2]
    assert json.loads((run / "previous/1/config.json").read_text())["optim"]["lr"] == 0.001
    assert main(["train", "--resume", str(run)]) == 0
    assert [event["step"] for event in events(run, "resumed")] == [2]


@pytest.mark.exhaustive
def test_starting_over_keeps_the_base_that_it_needs_and_says_where_another_run_s_went(config, tmp_path):
    config = override(config, {"out_dir": str(tmp_path / "checkpoints")})
    fit(config)
    tuned = override(config, {"model": ModelConfig(), "data.tokenizer": None})
    fit(tuned, {"init_from": config.out_dir, "out_dir": tmp_path / "lora", "lora.rank": 2})
    for start in (config.out_dir, tmp_path / "lora"):
        with pytest.raises(InputError, match="checkpoints/6, which starting over would move"):
            fit(tuned, {"init_from": start, "resume": "start_over"})
    assert checkpoints(config.out_dir) == [6]

    moved = f"{config.out_dir}/previous/1/checkpoints/6"
    fit(config, {"resume": "start_over", "seed": 1, "train.stop_at": 5})
    with pytest.raises(InputError, match=f"moved that checkpoint to {moved}"):
        fit(tuned, {"init_from": config.out_dir, "out_dir": tmp_path / "lora", "lora.rank": 2})
    for _ in ("nothing is at the old path", "other weights are"):
        with pytest.raises(InputError, match=f"moved that checkpoint to {moved}"):
            open_model(str(tmp_path / "lora")).check_weights()
        fit(config, {"seed": 1})
    open_model(str(tmp_path / "lora"), base=moved).check_weights()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_starting_over_in_a_bucket_leaves_a_run_that_resumes(config, tmp_path, bucket):
    changes = {"out_dir": "gs://bucket/run", "eval.every": 2, "checkpoint.keep_best": 1, "train.stop_at": 4}
    file = config_file(override(config, changes), tmp_path / "config.py")
    for flags in (
        "",
        "--resume start_over --train.stop_at 2",
        "--out_dir gs://bucket/run/previous/1 --train.stop_at 5",
    ):
        result = run_jaxlm("train", "--config", file, *flags.split())
        assert result.returncode == 0, result.stderr
    assert "step 1/6" not in result.stderr
    assert {name.split("/")[2] for name in bucket.names() if name.startswith("run/checkpoints/")} == {"2"}
    assert {"run/best.json", "run/previous/1/best.json", "run/previous/1/metrics.jsonl"} <= set(bucket.names())
