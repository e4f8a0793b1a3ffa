"""gs:// and hf://. Each command is a process of its own, so that its clients start with the right environment."""

import collections
import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from jaxlm.config.fields import flatten, override
from jaxlm.config.loading import load_config
from tests.data.servers import serving_hub
from tests.data.support import batches, data_config, dataset_of, make_texts, write_jsonl, write_megatron, write_parquet
from tests.support import config_file, finish, read_jsonl, run_jaxlm

pytestmark = pytest.mark.slow

TEXTS = make_texts()


@pytest.fixture
def jaxlm(tmp_path, bucket):
    def run(name, config, *flags, code=0):
        result = run_jaxlm(name, "--config", config_file(config, tmp_path / "config.py"), *flags, **bucket.environment)
        assert result.returncode == code, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


def test_sources_and_the_cache_live_in_a_bucket_that_sometimes_fails(tmp_path, bucket, jaxlm):
    bucket.write("my data/2.jsonl.gz", gzip.compress(write_jsonl(tmp_path / "a", TEXTS[:20]).read_bytes()))
    bucket.write("my data/10.parquet", write_parquet(tmp_path / "b", TEXTS[20:]).read_bytes())
    bucket.write("my data/README.md", b"About")
    bucket.write("my data2/other.txt", b"A neighbour")
    failed = set()

    def fails(method, path):
        """The first download of each kind of file, and the first upload."""
        kind = path.partition("?")[0].rpartition(".")[2] if "alt=media" in path else method
        if kind in ("gz", "parquet", "blocks", "POST") and kind not in failed:
            failed.add(kind)
            return 503

    bucket.fails = fails
    (expected,) = batches(dataset_of(write_jsonl(tmp_path / "all.jsonl", TEXTS)), [3])
    first = jaxlm("inspect", data_config("gs://bucket/my data", cache_dir="gs://bucket/cache"), "--step", 3, "--json")
    again = jaxlm("inspect", data_config("gs://bucket/my data/*", cache_dir="gs://bucket/cache"), "--step", 3, "--json")

    assert failed == {"gz", "parquet", "blocks", "POST"}
    assert json.loads(first.stdout) == json.loads(again.stdout) == expected
    assert "Tokenizing" in first.stderr
    assert "Tokenizing" not in again.stderr


def test_token_files_in_a_bucket_are_read_by_range(tmp_path, bucket, jaxlm):
    documents = np.random.default_rng(0).integers(0, 256, (200_000, 100))
    documents[:, -1] = 256
    prefix = write_megatron(tmp_path / "tokens", documents)
    for name in ("tokens.bin", "tokens.idx"):
        bucket.write(name, (tmp_path / name).read_bytes())

    result = jaxlm("inspect", data_config("gs://bucket/tokens"), "--step", 70_000, "--json")

    assert [json.loads(result.stdout)] == batches(dataset_of(prefix), [70_000])
    downloaded = collections.Counter()
    for name, size in bucket.downloads:
        downloaded[name] += size
    assert 0 < downloaded["tokens.bin"] < 0.06 * len(bucket.read("tokens.bin"))
    assert 0 < downloaded["tokens.idx"] < 0.25 * len(bucket.read("tokens.idx"))


def test_missing_data_is_not_confused_with_a_bucket_that_refuses(bucket, jaxlm):
    assert "no data file at gs://bucket/none" in jaxlm("inspect", data_config("gs://bucket/none"), code=2).stderr
    bucket.fails = lambda method, path: 403
    assert "cannot access gs://bucket/none" in jaxlm("inspect", data_config("gs://bucket/none"), code=5).stderr


def test_a_run_in_a_bucket_resumes_prunes_and_goes_back(tmp_path, bucket, jaxlm, text_file):
    changes = {"checkpoint.every": 2, "checkpoint.keep": 2, "eval.at_start": False, "eval.at_end": False}
    config = data_config(text_file, changes=changes | {"out_dir": "gs://bucket/run"})
    jaxlm("train", override(config, {"out_dir": str(tmp_path / "run")}))
    unbroken = [(row["step"], row["loss"]) for row in read_jsonl(tmp_path / "run/metrics.jsonl")]

    def stored(name):
        return [json.loads(line) for line in bucket.read(f"run/{name}.jsonl").splitlines()]

    def folders(depth):
        return {"/".join(name.split("/")[2:depth]) for name in bucket.names() if name.startswith("run/checkpoints/")}

    jaxlm("train", config, "--train.stop_at", 4)
    bucket.delete("run/checkpoints/4/commit_success.txt")  # as a kill during the save would leave it
    resumed = jaxlm("train", config, "--out_dir", "gs://bucket//run/")  # as from gs://$BUCKET/$EMPTY/run/
    assert "Resuming from gs://bucket/run/checkpoints/2" in resumed.stderr
    assert [(row["step"], row["loss"]) for row in stored("metrics")] == unbroken
    assert [event["event"] for event in stored("events")] == ["started", "paused", "resumed", "finished"]
    assert folders(3) == {"4", "6"}

    jaxlm("train", config, "--resume", "gs://bucket/run/checkpoints/4", "--train.stop_at", 5)
    assert [(row["step"], row["loss"]) for row in stored("metrics")] == unbroken[:5]
    assert folders(3) == {"4", "5", "set-aside"}
    assert "set-aside/6/about/manifest.json" in folders(6)


@pytest.mark.exhaustive
def test_the_fineweb_recipe_trains_on_a_hub_data_set_of_its_schema(tmp_path):
    sample = tmp_path / "hub/sample/10BT"
    sample.mkdir(parents=True)
    (tmp_path / "hub/README.md").write_text("About")
    for number, texts in enumerate([TEXTS[:30], TEXTS[30:]]):
        names = {"id": "<urn:uuid:0>", "dump": "CC-MAIN-2013-20", "url": "http://a.example", "file_path": "a.warc.gz"}
        scores = {"language": "en", "language_score": 0.9, "token_count": 9, "score": 2.5, "int_score": 3}
        columns = {name: [value] * len(texts) for name, value in (names | scores).items()}
        write_parquet(sample / f"00{number}_00000.parquet", texts, **columns)
    shrunk = "--model.layers 1 --model.width 32 --model.heads 4 --model.mlp_width 32 --model.vocab_size 400"
    flags = f"{shrunk} --data.seq_len 32 --data.holdout 0.05 --train.batch_size 4 --train.steps 2".split()
    flags += ["--out_dir", tmp_path / "run", "--data.cache_dir", tmp_path / "cache"]

    with serving_hub("HuggingFaceFW/fineweb-edu", tmp_path / "hub", tmp_path / "home") as environment:
        trained = run_jaxlm("train", "--config", "llama_1b_fineweb", *flags, **environment)
        pattern = "hf://datasets/HuggingFaceFW/fineweb-edu/sample/*/*.parquet"
        shown = run_jaxlm("inspect", "--config", "llama_1b_fineweb", *flags, "--data.train", pattern, **environment)
    local = run_jaxlm("inspect", "--config", "llama_1b_fineweb", *flags, "--data.train", sample)

    assert trained.returncode == 0, trained.stderr
    assert [row["step"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")] == [0, 1, 2]
    assert shown.stdout == local.stdout != "", shown.stderr
    assert flatten(load_config("llama_1b_fineweb").model) == flatten(load_config("llama_1b").model)


def test_a_lease_in_a_bucket_refuses_a_second_run_until_its_holder_is_dead(bucket):
    code = (
        "import sys; from jaxlm.recovery import lock; lock._RENEWAL_SECONDS, lock._RENEWALS_MISSED = 0.2, 25\n"
        "with lock.locked('gs://bucket/run'): print('held', flush=True); sys.stdin.read()"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)

    def start():
        return subprocess.Popen([sys.executable, "-c", code], env=os.environ | bucket.environment, text=True, **pipes)

    with start() as first:
        assert first.stdout.readline() == "held\n"
        assert f"in use by process {first.pid} on" in finish(start()).stderr
        first.kill()
    assert finish(start()).stdout == "held\n"
    assert bucket.names() == []
