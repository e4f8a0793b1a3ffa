import gc
import json
import re
import shutil
from pathlib import Path

import jax
import pytest

from jaxlm.checkpoint.format import Checkpoint, sealed, unsealed
from jaxlm.config.fields import override
from jaxlm.errors import InputError, StorageError
from jaxlm.training.validation import Validation
from tests.support import assert_trees_close, config_file, read_jsonl, run_jaxlm, saved_arrays, snapshot
from tests.training.runs import assert_same_run, events, fit, history


@pytest.fixture
def unbroken(config, tmp_path):
    fit(config, {"out_dir": tmp_path / "unbroken", "checkpoint.every": 2})
    return tmp_path / "unbroken"


@pytest.mark.slow
def test_stops_around_an_epochs_end_equal_the_unbroken_run(config, tmp_path):
    text = " ".join(row["text"] for row in read_jsonl(config.data.train)).replace("é", "e")
    (tmp_path / "ten steps.txt").write_text(text[: 10 * 8 * 32])
    data = {"data.train": tmp_path / "ten steps.txt", "data.valid": config.data.train}
    config = override(config, data | {"train.steps": None, "train.epochs": 2})
    assert fit(config, {"out_dir": tmp_path / "unbroken"})["step"] == 20
    for stop in (9, 10, 15, None):
        fit(config, {"train.stop_at": stop})
    assert_same_run(config.out_dir, tmp_path / "unbroken", 20)


@pytest.mark.slow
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


@pytest.mark.exhaustive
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


@pytest.mark.slow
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
    with pytest.raises(InputError, match=r"optim.name: was adamw, now sgd"):
        fit(config, changes | {"allow_changes": True, "optim.name": "sgd"})
    with pytest.raises(InputError, match=r"holds no counters .*--init_from"):
        fit(config, changes | {"allow_changes": True, "train.precision": "fp16-mixed", "train.steps": 9})


def test_data_edited_in_place_is_noticed(config, tmp_path):
    data = Path(shutil.copy(config.data.train, tmp_path / "data.jsonl"))
    fit(config, {"data.train": data, "train.stop_at": 1})
    data.write_text(data.read_text().replace("cat", "cot", 1))
    with pytest.raises(InputError, match="data fingerprint: was"):
        fit(config, {"data.train": data})


@pytest.mark.slow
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


def damage(checkpoint, how):
    arrays = max((path for path in checkpoint.glob("params/**/*") if path.is_file()), key=lambda f: f.stat().st_size)
    file = checkpoint / "about/manifest.json" if how == "manifest" else arrays
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:1000] if how == "cut" else content)


@pytest.mark.parametrize(
    "how", ["flip", *(pytest.param(how, marks=pytest.mark.exhaustive) for how in ("cut", "manifest"))]
)
def test_a_damaged_checkpoint_is_named_and_set_aside_and_the_one_before_is_used(config, unbroken, how, capsys):
    run = Path(shutil.copytree(unbroken, config.out_dir))
    damage(run / "checkpoints/6", how)
    contents = sorted(content for content, _ in snapshot(run / "checkpoints/6").values())
    fit(config)
    assert re.search("warning: the checkpoint .*checkpoints/6 is damaged.*set aside", capsys.readouterr().err)
    assert [event["path"] for event in events(run, "damaged")] == [str(run / "checkpoints/6")]
    assert [event["step"] for event in events(run, "resumed")] == [4]
    assert sorted(content for content, _ in snapshot(run / "checkpoints/set-aside/6").values()) == contents
    assert_same_run(run, unbroken, 6)


@pytest.mark.exhaustive
def test_falling_back_never_holds_two_states(config, unbroken, monkeypatch):
    run, alive, load = Path(shutil.copytree(unbroken, config.out_dir)), [], Checkpoint.load
    damage(run / "checkpoints/6", "flip")

    def counting(checkpoint, **abstract):
        gc.collect()
        alive.append(sum(array.nbytes for array in jax.live_arrays()))
        return load(checkpoint, **abstract)

    monkeypatch.setattr(Checkpoint, "load", counting)
    fit(config)
    assert alive[1] - alive[0] < 31_968  # a twelfth of the state


@pytest.mark.slow
@pytest.mark.exhaustive
def test_where_memory_is_short_a_resumed_run_needs_no_more_than_a_fresh_one(config, tmp_path):
    wide = {"model.width": 1024, "model.mlp_width": 2048, "train.batch_size": 1, "eval.at_start": False}
    path = config_file(override(config, wide), tmp_path / "config.py")
    # With memory to spare, a CPU run keeps what it frees, and its peak follows the luck of the heap.
    path.write_text(f"{path.read_text()}import jaxlm.parallel.cpu as cpu\ncpu.memory_limit = lambda devices: 0\n")
    for stop in (2, 4):
        result = run_jaxlm("train", "--config", path, "--train.stop_at", stop, MALLOC_MMAP_THRESHOLD_="65536")
        assert result.returncode == 0
    fresh, resumed = (event["peak_bytes"] for event in events(config.out_dir, "paused"))
    assert resumed < 1.1 * fresh


@pytest.mark.slow
def test_with_no_sound_checkpoint_the_run_does_not_start_over_and_nothing_is_lost(config, unbroken):
    run = Path(shutil.copytree(unbroken, config.out_dir))
    for step, how in [(2, "manifest"), (4, "flip"), (6, "flip")]:
        damage(run / f"checkpoints/{step}", how)
    before = snapshot(run)
    with pytest.raises(StorageError, match=r"checkpoints/2.*checkpoints/4.*checkpoints/6.*No intact checkpoint"):
        fit(config)
    with pytest.raises(StorageError, match="checkpoints/4 is damaged"):
        fit(config, {"resume": run / "checkpoints/4"})
    assert snapshot(run) == before


@pytest.mark.exhaustive
def test_token_counts_do_not_wrap(config):
    fit(config, {"train.stop_at": 5})
    file = Path(config.out_dir, "checkpoints/5/about/manifest.json")
    manifest = unsealed(file.read_bytes())
    manifest["facts"]["position"]["tokens"] = 2**31 + 1 - 8 * 32
    file.write_bytes(sealed(manifest))
    assert fit(config)["tokens"] == 2**31 + 1


def test_the_attention_kernel_stays_the_one_that_the_run_has_used(config, monkeypatch):
    fit(config, {"train.stop_at": 1})
    preferred = []
    monkeypatch.setattr(
        "jaxlm.training.state.choose_kernel", lambda names, *given: preferred.append(given[-1]) or names[0]
    )
    fit(config)
    assert preferred == ["xla"]


@pytest.mark.parametrize(
    "left", [b'{"model": {"lay', *(pytest.param(left, marks=pytest.mark.exhaustive) for left in (b"[]", b"\xff"))]
)
def test_a_damaged_config_json_is_written_again(config, left, capsys):
    fit(config, {"train.stop_at": 5})
    file = Path(config.out_dir, "config.json")
    file.write_bytes(left)
    with pytest.raises(InputError, match="already holds a run"):
        fit(config, {"resume": "never"})
    assert fit(config)["step"] == 6
    assert f"warning: {file} is damaged" in capsys.readouterr().err
    assert [event["step"] for event in events(config.out_dir, "resumed")] == [5]
    assert json.loads(file.read_text())["train"]["steps"] == 6


@pytest.mark.parametrize(
    "left", ["[" * 100_000, '{"format": 1, "fingerprints": {}, "train": {"steps": "x"}}'], ids=["deep", "mistyped"]
)
def test_a_damaged_config_json_counts_for_nothing_before_the_first_checkpoint(config, left, capsys):
    Path(config.out_dir).mkdir()
    Path(config.out_dir, "config.json").write_text(left)
    Path(config.out_dir, "metrics.jsonl").write_text('{"step": 1}\n')
    assert fit(config)["step"] == 6
    assert "config.json is damaged" in capsys.readouterr().err


def test_another_programs_config_json_is_left_alone(config):
    Path(config.out_dir).mkdir()
    Path(config.out_dir, "config.json").write_text('{"model_type": "llama"}')
    for name in ("events.jsonl", "metrics.jsonl"):  # a supervisor's, and that program's
        Path(config.out_dir, name).touch()
    with pytest.raises(InputError, match="is not a jaxlm run's"):
        fit(config)


@pytest.mark.slow
def test_resume_takes_a_run_folder(config, tmp_path):
    fit(config, {"train.stop_at": 2})
    fit(config, {"resume": f"{config.out_dir}/", "train.stop_at": 4})
    fit(config, {"resume": config.out_dir, "out_dir": tmp_path / "new"})
    resumed = [event["step"] for run in (config.out_dir, tmp_path / "new") for event in events(run, "resumed")]
    assert resumed == [2, 4]
    with pytest.raises(InputError, match="nor a run that has one"):
        fit(config, {"resume": tmp_path})
