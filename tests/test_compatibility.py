"""What earlier versions wrote still opens.

`fixtures/format-1` holds a run that paused at step 4 of 8, and a cache, both of format 1. The figures here are those
that the code which wrote them gave. Never make them again: a new format gets a folder of its own.
"""

import dataclasses
import json
import shutil

import pytest

import jaxlm
from jaxlm import Config, DataConfig, EvalConfig, LogConfig, ModelConfig, OptimConfig, TrainConfig
from jaxlm.config.changes import differences
from jaxlm.config.loading import config_from_json
from jaxlm.data.cache import Cache
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.files import File
from jaxlm.data.sources import find_source
from jaxlm.data.tokenizer import ByteTokenizer
from tests.support import ROOT, read_jsonl, snapshot

FORMAT_1 = ROOT / "tests/fixtures/format-1"
NOTES = [row["text"] for row in read_jsonl(FORMAT_1 / "notes.jsonl")]
CONFIG = Config(
    out_dir="run",
    model=ModelConfig(layers=2, width=8, heads=2, kv_heads=1, mlp_width=16, vocab_size=320, tie_embeddings=True),
    data=DataConfig(train="notes.jsonl", seq_len=32, holdout=0.15, cache_dir="cache"),
    train=TrainConfig(steps=8, batch_size=4),
    optim=OptimConfig(lr=0.05, warmup_steps=2),
    eval=EvalConfig(every=0, batches=0),
    log=LogConfig(every=1),
)


@pytest.fixture
def copy(tmp_path, monkeypatch, use_devices):
    use_devices(1)
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    return tmp_path / "copy"


def as_it_was(name):
    """A source with the path and time by which the cache knows it."""
    source = find_source(name, version=1)
    return dataclasses.replace(source, files=[File(f"/tmp/format-1/{name}", source.files[0].size, "0")])


def test_a_checkpoint_scores_as_it_did(copy):
    before = snapshot(copy)
    assert jaxlm.load("run").score(NOTES[0])[:2] == pytest.approx((249.98392, 51), rel=1e-5)
    assert snapshot(copy) == before


def test_a_run_resumes_as_it_did(copy):
    earlier = read_jsonl("run/metrics.jsonl")
    jaxlm.fit(CONFIG)
    rows = read_jsonl("run/metrics.jsonl")
    assert rows[:5] == earlier
    assert [row["loss"] for row in rows[5:]] == pytest.approx([4.896788, 4.825620, 4.816756, 4.615643], abs=1e-4)
    assert rows[-1]["val_loss"] == pytest.approx(4.701112, abs=1e-4)


def test_a_stored_yarn_or_window_pattern_is_no_change():
    settings = {"rope_scaling": "yarn", "rope_factor": 4.0, "rope_original_length": 8}
    settings |= {"window": 8, "attention_pattern": ["global", "local"]}
    stored = json.loads((FORMAT_1 / "run/config.json").read_text())
    stored["model"] |= settings | {"rope_slow_turns": 1.0, "rope_fast_turns": 32.0}
    saved = config_from_json(stored)
    now = dataclasses.replace(saved, model=dataclasses.replace(CONFIG.model, **settings).resolved())
    assert saved.model.rope_truncate
    assert not differences(saved, now)


def test_a_cache_is_found_and_read_whole(copy):
    before, cache, notes = snapshot(copy), Cache(dataclasses.replace(CONFIG.data, seq_len=64)), as_it_was("notes.jsonl")
    tokenizer = cache.trained_tokenizer([notes], 320)
    texts = cache.tokenized(notes, tokenizer)
    assert [tokenizer.decode(ids) for ids in texts.store.ids_by_document()] == NOTES
    assert texts.stats.characters == sum(map(len, NOTES))

    chats = cache.tokenized(as_it_was("chats.jsonl"), for_chat(ByteTokenizer(), "plain"))
    answers = [(stored // 2)[stored % 2 == 1].tolist() for stored in chats.store.ids_by_document()]
    assert answers == [[*row["completion"].encode(), 256] for row in read_jsonl("chats.jsonl")]
    assert snapshot(copy) == before


def test_the_fixture_is_of_format_1():
    described = [FORMAT_1 / "run/config.json", *FORMAT_1.rglob("manifest.json"), *FORMAT_1.rglob("store.json")]
    assert [json.loads(path.read_text())["format"] for path in described] == [1] * 4
