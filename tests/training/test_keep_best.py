"""Which checkpoints a run keeps, and early stopping. The validation losses are scripted."""

import math
from pathlib import Path

import pytest

import jaxlm
from jaxlm.checkpoint.format import checkpoint_at
from jaxlm.checkpoint.retention import Retention
from jaxlm.config import ModelConfig, OptimConfig
from jaxlm.config.fields import override
from jaxlm.config.loading import config_to_json
from jaxlm.config.sections import checked
from jaxlm.errors import InputError
from jaxlm.formats.saved_model import open_model
from jaxlm.training.validation import Validation
from tests.support import small_config
from tests.training.runs import events, fit

LOSSES = [9, 5, 3, math.nan, 4, 2, 6, 6, 6, 6, 1]  # by step


@pytest.fixture
def scripted(config, monkeypatch):
    monkeypatch.setattr(Validation, "__call__", lambda self, params, is_interrupted, step: {"val_loss": LOSSES[step]})
    return override(config, {"train.steps": 10, "eval.every": 1, "checkpoint.keep": 1})


def kept(config):
    return sorted(int(path.name) for path in Path(config.out_dir, "checkpoints").iterdir())


def test_the_best_and_every_nth_are_kept_across_restarts(scripted, capsys):
    config = override(scripted, {"checkpoint.keep_best": 2, "checkpoint.keep_every": 3})
    best = f"{config.out_dir}/best"
    fit(config, {"train.stop_at": 2})  # saved before it is validated
    fit(config, {"train.stop_at": 8})
    assert kept(config) == [2, 3, 5, 6, 8]
    assert f"{best} is step 5, whose val_loss is 2.0000" in capsys.readouterr().err
    assert open_model(best).location == checkpoint_at(best).path == f"{config.out_dir}/checkpoints/5"
    fit(config)
    assert kept(config) == [3, 5, 6, 9, 10]
    fit(config, {"eval.batches": 2})  # which trains nothing
    assert checkpoint_at(best).path.endswith("/10")
    assert events(config.out_dir, "changed")[0]["changes"] == {"validation rows": [8, 16]}


def test_patience_stops_a_run_until_it_is_raised(scripted):
    assert fit(scripted, {"eval.patience": 2})["step"] == 4
    assert fit(scripted, {"eval.patience": 2})["step"] == 4
    assert fit(scripted, {"eval.patience": 3})["step"] == 8
    assert kept(scripted) == [8]
    assert "no improvement in 3 validations" in events(scripted.out_dir, "finished")[-1]["cause"]
    with pytest.raises(InputError, match=r"--checkpoint\.keep_best 1"):
        open_model(f"{scripted.out_dir}/best")


@pytest.mark.exhaustive
def test_the_best_can_be_asked_for_later_and_outlasts_going_back_without_the_flag(scripted):
    config, best = override(scripted, {"checkpoint.keep_every": 2, "train.stop_at": 8}), f"{scripted.out_dir}/best"
    fit(config)
    assert not Path(config.out_dir, "best.json").exists()
    fit(config, {"checkpoint.keep_best": 1})
    assert checkpoint_at(best).path.endswith("/2")
    fit(config, {"resume": best, "train.stop_at": 4})
    assert checkpoint_at(best).path.endswith("/2")


@pytest.mark.exhaustive
def test_a_run_keeps_the_best_that_it_started_on_unless_it_names_another_model(scripted, tmp_path):
    base = override(scripted, {"checkpoint.keep_best": 1, "checkpoint.keep": 0})
    fit(base, {"train.stop_at": 4})
    best = f"{base.out_dir}/best"
    lora = override(base, {"model": ModelConfig(), "data.tokenizer": None, "lora.rank": 2, "train.stop_at": 1})
    pinned = override(lora, {"init_from": best, "out_dir": str(tmp_path / "pinned")})
    newest = override(lora, {"init_from": base.out_dir, "out_dir": str(tmp_path / "newest")})
    fit(pinned)
    fit(newest)
    fit(base)
    fit(pinned, {"train.stop_at": 2})
    assert open_model(pinned.out_dir).base.location == f"{base.out_dir}/checkpoints/2"
    for other in (best, jaxlm.export(base.out_dir, tmp_path / "best")):
        with pytest.raises(InputError, match="base model fingerprint"):
            fit(newest, {"init_from": other, "train.stop_at": 2})


@pytest.mark.exhaustive
def test_a_change_gets_the_whole_patience(scripted):
    fit(scripted, {"eval.patience": 3})
    assert fit(scripted, {"eval.patience": 3, "optim.lr": 1e-4, "allow_changes": True})["step"] == 10


def retention(validation="a", **changes):
    return Retention(small_config({"checkpoint.keep_best": 1} | changes), lambda config: config.train.steps, validation)


@pytest.mark.parametrize(
    ("steps", "share", "stable"), [(1000, 0.8, 200), (1000, 0.9, 100), (170, 0.3, 119), (9, 0.5, 4)]
)
def test_the_step_before_a_decay_is_not_rounded_down_by_floating_point(steps, share, stable):
    assert OptimConfig(schedule="wsd", decay_share=share, warmup_steps=0).last_stable_step(steps) == stable


def test_grpo_keeps_the_highest_reward():
    kept = retention(**{"objective.name": "grpo"})
    for step, reward in enumerate([0.1, 0.7, 0.3], 1):
        kept.observe({"step": step, "val_reward": reward})
    assert kept.best() == [2]


def test_a_best_that_was_never_written_does_not_displace_one_that_was():
    first, second = retention(), retention()
    first.observe({"step": 1, "val_loss": 2.0})
    pruning = first.is_kept
    first.observe({"step": 2, "val_loss": 1.0})
    second.restore({"position": {"step": 3}, "retention": first.state_dict()}, {}, saved_steps=[1])
    assert (first.best(), second.best(), pruning(1)) == ([2], [1], True)


@pytest.mark.parametrize(("changes", "best"), [({"validation": "b"}, [4]), ({"checkpoint.keep_best": 0}, [])])
def test_when_a_ranking_ends_its_best_stays_even_if_it_was_saved_before_its_score(changes, best):
    first, second = retention(), retention(**changes)
    first.observe({"step": 1, "val_loss": 1.0})
    second.restore({"position": {"step": 3}, "retention": first.state_dict()}, {"step": 3, "val_loss": 0.5}, [1, 3])
    second.observe({"step": 4, "val_loss": 7.0})
    assert (second.best(), second.is_kept(1), second.is_kept(3)) == (best, True, True)


def test_after_a_change_only_later_scores_must_improve():
    kept = retention()
    for step, loss in enumerate([5, 3, 8, 7, 6, 9], 1):
        kept.observe({"step": step, "val_loss": loss})
    assert (kept.since_best(after=0), kept.since_best(after=2), kept.since_best(after=6)) == (4, 1, 0)


def test_the_end_of_a_released_run_is_kept_when_it_is_extended():
    extended = retention(**{"train.steps": 20})
    extended.restore({"position": {"step": 6}, "config": config_to_json(small_config())}, {}, [6])
    assert list(filter(extended.is_kept, range(30))) == [6, 20]


@pytest.mark.parametrize("name", ["eval.patience", "checkpoint.keep_best"])
def test_they_need_validations(name):
    with pytest.raises(InputError, match=f"{name} compares validations"):
        checked(small_config({name: 1}))
