"""`jaxlm inspect` and `jaxlm prepare` show a run's data as the run saw it."""

import json
import shutil

import pytest

from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.data.cache import Cache
from tests.data.support import batches, dataset_of
from tests.support import config_file, snapshot
from tests.test_compatibility import CONFIG, FORMAT_1


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """In a copy of a paused run that trained its tokenizer, whose cache is gone."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy", ignore=shutil.ignore_patterns("cache")))

    def run(name, *flags, config=CONFIG):
        assert main([name, "--config", str(config_file(config, tmp_path / "c.py")), *flags]) == 0
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("changes", [{"optim.lr": 1}, {"out_dir": "new", "resume": "run/checkpoints/4"}])
def test_the_tokenizer_is_the_checkpoint_s(command, monkeypatch, changes):
    monkeypatch.delattr(Cache, "trained_tokenizer")
    config, before = override(CONFIG, changes), snapshot("run")
    shown, statistics = command("inspect", "--step", "3", "--json", config=config), command("prepare", config=config)
    its_own = {"tokenizer": "run/checkpoints/4/about/tokenizer.model", "changes": {"train.batch_size": 4}}
    assert [json.loads(shown.out)] == batches(dataset_of("notes.jsonl", holdout=0.15, **its_own), [3])
    assert statistics.out.splitlines()[1].split()[:3] == ["notes.jsonl", "12", "557"]
    assert "warning" not in shown.err + statistics.err
    assert snapshot("run") == before


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--seed 1 --train.batch_size 2", "seed was 0, now 1; train.batch_size was 4, now 2"),
        ("--data.train chats.jsonl --data.chat_template plain --data.seq_len 64", "bytes of data was 935, now 196"),
        ("--data.tokenizer bytes", "not the tokens that"),
    ],
)
def test_batches_that_are_not_the_run_s_come_with_a_warning(command, flags, warning):
    assert warning in command("inspect", *flags.split()).err
