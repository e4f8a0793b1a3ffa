import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm.checkpoint.format import DamagedCheckpoint
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.training.run import Position, prepare_run
from jaxlm.training.validation import Validation
from tests.support import assert_trees_close, assert_trees_equal, read_jsonl, saved_arrays, snapshot


def fit(config, changes=None):
    return jaxlm.fit(override(config, changes or {}))


def history(folder):
    timed = ("tokens_per_s", "mfu", "mfu_palm")
    return [{key: row[key] for key in row if key not in timed} for row in read_jsonl(Path(folder, "metrics.jsonl"))]


def assert_same_run(folder, expected, step):
    assert history(folder) == history(expected)
    for tree in ("params", "optimizer", "counters"):
        assert_trees_equal(*(saved_arrays(Path(run, "checkpoints", str(step)), tree) for run in (folder, expected)))


@pytest.fixture
def unbroken(config, tmp_path):
    fit(config, {"out_dir": tmp_path / "unbroken", "checkpoint.every": 2})
    return tmp_path / "unbroken"


def test_stops_around_an_epochs_end_equal_the_unbroken_run(config, tmp_path):
    text = Path(config.data.train).read_text().replace("é", "e")
    (tmp_path / "ten steps.txt").write_text(text[: 10 * 8 * 32])
    data = {"data.train": tmp_path / "ten steps.txt", "data.valid": config.data.train}
    config = override(config, data | {"train.steps": None, "train.epochs": 2})
    assert fit(config, {"out_dir": tmp_path / "unbroken"})["step"] == 20
    for stop in (9, 10, 15, None):
        fit(config, {"train.stop_at": stop})
    assert_same_run(config.out_dir, tmp_path / "unbroken", 20)


def test_a_run_resumes_on_another_mesh_with_other_layers_and_data_elsewhere(config, unbroken, use_devices, tmp_path):
    fit(config, {"train.stop_at": 3})
    use_devices(8)
    moved = shutil.copy(config.data.train, tmp_path / "moved.jsonl")
    fit(
        config,
        {"mesh.data": 2, "mesh.tensor": 2, "train.scan_layers": True, "train.remat": "full", "data.train": moved},
    )
    assert_trees_close(*(saved_arrays(Path(run, "checkpoints/6")) for run in (config.out_dir, unbroken)), 1e-5)


def test_a_cut_off_save_is_passed_over_and_its_steps_are_logged_once(config, unbroken):
    run = Path(shutil.copytree(unbroken, config.out_dir))
    (run / "checkpoints/6").rename(run / "checkpoints/6.orbax-checkpoint-tmp")
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    fit(config)
    assert_same_run(run, unbroken, 6)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["2", "4", "6"]


def test_going_back_to_a_checkpoint_sets_the_later_ones_aside(config, unbroken):
    run = Path(shutil.copytree(unbroken, config.out_dir))
    fit(config, {"resume": run / "checkpoints/2"})
    assert_same_run(run, unbroken, 6)
    assert sorted(path.name for path in (run / "checkpoints/set-aside").iterdir()) == ["4", "6"]


def test_a_command_goes_back_only_once(config, unbroken):
    run = Path(shutil.copytree(unbroken, config.out_dir))
    for stop, changes in [(3, {}), (5, {}), (4, {"optim.lr": 0.1, "allow_changes": True})]:
        fit(config, {"resume": run / "checkpoints/2", "train.stop_at": stop} | changes)
    assert [event["step"] for event in read_jsonl(run / "events.jsonl") if event["event"] == "resumed"] == [2, 3, 2]


def test_an_interrupted_validation_loses_no_step(config, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Validation, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(config, {"eval.at_start": False})
    assert Path(config.out_dir, "checkpoints/6").is_dir()
    assert history(config.out_dir)[-1]["step"] == 6


def test_a_checkpoint_starts_a_new_folder_and_stays_untouched(config, unbroken):
    before = snapshot(unbroken)
    fit(config, {"resume": unbroken / "checkpoints/4"})
    assert history(config.out_dir) == history(unbroken)[-2:]
    assert snapshot(unbroken) == before


def test_a_finished_run_trains_no_more(config):
    last = fit(config)
    before = snapshot(Path(config.out_dir, "checkpoints"))
    assert fit(config) == last
    assert snapshot(Path(config.out_dir, "checkpoints")) == before


def test_changes_are_listed_and_then_applied_whole_if_asked_for(config):
    fit(config)
    changes = {"train.steps": 8, "optim.lr": 0.5, "optim.min_lr": 0.5}
    with pytest.raises(InputError, match=r"train.steps: was 6, now 8\n  optim.lr: was 0.001, now 0.5"):
        fit(config, changes)
    last = fit(config, changes | {"allow_changes": True})
    assert (last["step"], last["lr"]) == (8, 0.5)
    with pytest.raises(InputError, match="at step 8, past the budget of 6"):
        fit(config, {"allow_changes": True})
    with pytest.raises(InputError, match=r"model.layers: was 2, now 3"):
        fit(config, changes | {"allow_changes": True, "model.layers": 3})


def test_data_edited_in_place_is_noticed(config, tmp_path):
    data = Path(shutil.copy(config.data.train, tmp_path / "data.jsonl"))
    fit(config, {"data.train": data, "train.stop_at": 1})
    data.write_text(data.read_text().replace("cat", "cot", 1))
    with pytest.raises(InputError, match="data fingerprint: was"):
        fit(config, {"data.train": data})


def test_a_trained_tokenizer_comes_from_the_checkpoint_and_no_other_will_do(config, tmp_path, capsys):
    config = override(config, {"data.tokenizer": None, "model.vocab_size": 300})
    fit(config, {"train.stop_at": 1})
    assert "Training a tokenizer" in capsys.readouterr().err
    fit(config, {"train.stop_at": 2, "data.cache_dir": tmp_path / "empty"})
    assert "Training a tokenizer" not in capsys.readouterr().err
    with pytest.raises(InputError, match="tokenizer fingerprint: was"):
        fit(config, {"data.tokenizer": "bytes", "allow_changes": True})


def test_never_and_must(config):
    with pytest.raises(InputError, match="holds no checkpoint"):
        fit(config, {"resume": "must"})
    fit(config, {"resume": "never", "train.stop_at": 1})
    with pytest.raises(InputError, match="already holds a run"):
        fit(config, {"resume": "never"})
    assert fit(config, {"resume": "must"})["step"] == 6


def test_a_damaged_checkpoint_is_refused_and_nothing_is_lost(config, unbroken):
    run = Path(shutil.copytree(unbroken, config.out_dir))
    largest = max(
        (path for path in (run / "checkpoints/6/params").rglob("*") if path.is_file()),
        key=lambda path: path.stat().st_size,
    )
    largest.write_bytes(largest.read_bytes()[:1000])
    before = snapshot(run)
    with pytest.raises(DamagedCheckpoint, match="checkpoints/6"):
        fit(config)
    assert snapshot(run) == before


def test_token_counts_do_not_wrap(config):
    run = prepare_run(config)
    state, _, _ = run.restore(None)
    run.save(state, Position(step=5, tokens=2**31 + 1 - 8 * 32))
    run.folder.checkpoints.wait()
    assert fit(config)["tokens"] == 2**31 + 1
