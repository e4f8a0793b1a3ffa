"""A mistake exits with its code and its cause, and changes nothing on disk."""

import re

import pytest

from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.training import setup as run
from tests.support import config_file, snapshot


@pytest.fixture
def command(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "other.txt").write_text("other text " * 100)
    path = config_file(override(config, {"data.cache_dir": str(tmp_path / "cache")}), tmp_path / "config.py")
    return lambda flags="": main(["train", "--config", str(path), *flags.split()])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data.train missing.txt", "data.train: .*missing.txt"),
        ("--data.valid missing.txt", "data.valid: .*missing.txt"),
        ("--data.train empty.txt", "empty.txt"),
        ("--data.tokenizer other.txt", "other.txt"),
        ("--train.batch_size 12", r"train.batch_size \(12\) must be a multiple of mesh.data x mesh.fsdp \(8\)"),
        ("--mesh.tensor 4", r"model.kv_heads \(2\) must be a multiple of mesh.tensor \(4\)"),
        ("--mesh.data 3", r"number of devices \(8\)"),
        ("--optim.lrr 1", "did you mean --optim.lr"),
        ("--train.attention cudnn", "cudnn does not run on a CPU"),
        ("--out_dir other.txt", "is a file"),
        ("--out_dir other.txt/run", "cannot write to out_dir"),
        ("--lora.targets q", "without lora.rank, every weight would train"),
        ("--resume nowhere", "nowhere is not a jaxlm checkpoint"),
    ],
)
def test_bad_input(command, use_devices, tmp_path, capsys, flags, cause):
    use_devices(8)
    before = sorted(tmp_path.rglob("*"))
    assert command(flags) == 2
    assert re.search(cause, capsys.readouterr().err)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_that_holds_a_different_run(command, tmp_path, capsys):
    assert command("--train.stop_at 1") == 0
    before = snapshot(tmp_path)
    for flags, cause in [("--seed 1", "seed: was 0, now 1"), ("--data.train other.txt", "bytes of data: was")]:
        assert command(flags) == 2
        assert cause in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_a_folder_with_someone_elses_config(command, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert command("--out_dir .") == 2
    assert "is not a jaxlm run's" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_too_large_for_memory_names_flags_that_fit(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "memory_limit", lambda device: 1000)
    assert command() == 4
    assert "more devices" in capsys.readouterr().err
    monkeypatch.setattr(run, "memory_limit", lambda device: 1_200_000)
    assert command("--train.micro_batch_size 8 --train.remat none") == 4
    assert not (tmp_path / "run").exists()
    assert command(capsys.readouterr().err.split("with: ")[1]) == 0
