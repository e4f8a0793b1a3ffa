"""The cache, and `jaxlm prepare`."""

import gzip
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from jaxlm.data import cache as token_cache
from jaxlm.data.sources import find_source
from jaxlm.errors import InputError, StorageError
from tests.data.support import (
    batches,
    byte_ids,
    data_config,
    dataset_of,
    make_texts,
    stored_ids,
    write_jsonl,
    write_megatron,
    write_parquet,
)
from tests.support import ROOT, config_file, finish, snapshot

TEXTS = make_texts(120)
BAD_ROWS = '{"text": "a"}\nnot JSON\n\n{"body": "b"}\n{"text": ""}\n{"text": "c"}\n'


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


def parts_in(cache):
    """The token files of the parts that are whole."""
    whole = {path.with_suffix(".bin") for path in cache.glob("*/*-*.json")}
    return {path: facts for path, facts in snapshot(cache).items() if path in whole}


def test_the_cache_is_keyed_on_all_that_shapes_it_and_nothing_else(source, cache):
    first, before = dataset_of(source), snapshot(cache)
    dataset_of(source, seq_len=8, documents="joined", holdout=0.5, changes={"seed": 1})
    assert snapshot(cache) == before

    os.utime(source, (1, 1))
    assert dataset_of(source).fingerprint == first.fingerprint
    source.write_text(source.read_text().replace("cat", "cot", 1))
    assert dataset_of(source).fingerprint != first.fingerprint

    source.write_text('{"text": "a b", "title": "c"}\nbad\n')
    assert stored_ids(dataset_of(source, bad_rows="skip")) == byte_ids(["a b"])
    assert stored_ids(dataset_of(source, bad_rows="skip", text_field="title")) == byte_ids(["c"])
    assert stored_ids(dataset_of(source, bad_rows="skip", tokenizer=None)) != byte_ids(["a b"])
    with pytest.raises(InputError, match=r"a\.jsonl:2"):
        dataset_of(source)


def test_the_fingerprint_sees_order_and_boundaries(tmp_path):
    sources = [[[1, 2], [3, 4]], [[3, 4], [1, 2]], [[1], [2, 3, 4]], [[1, 2], [3, 4, 0]]]
    assert len({dataset_of(write_megatron(tmp_path / "a", ids)).fingerprint for ids in sources}) == 4


def test_a_killed_preparation_resumes_with_the_parts_that_were_whole(tmp_path, source, cache, small_parts):
    code = f"""
import os, sys
from jaxlm.cli import main
from jaxlm.data import cache as token_cache
from jaxlm.data import encoding
token_cache.PART_SIZE, encoding.PIECE_CHARACTERS = {token_cache.PART_SIZE}, 300
sys.addaudithook(lambda event, a: event == "os.rename" and a[1].endswith("0-3.idx") and os.kill(os.getpid(), 9))
main(sys.argv[1:])"""
    config = config_file(data_config(source, cache_dir=str(cache)), tmp_path / "config.py")
    killed = subprocess.run([sys.executable, "-c", code, "inspect", "--config", config], cwd=ROOT)
    whole = parts_in(cache)
    assert (killed.returncode, len(whole), len(list(cache.glob("*/*.draft")))) == (-signal.SIGKILL, 3, 1)

    assert stored_ids(dataset_of(source)) == byte_ids(TEXTS)
    assert whole.items() < parts_in(cache).items()
    assert not list(cache.glob("*/*.draft"))


@pytest.mark.parametrize("files", [1, 2, 12])
def test_shards_divide_the_work_and_do_none_twice(tmp_path, cache, small_parts, command, files):
    for number in range(files):
        write_jsonl(tmp_path / f"{number}.jsonl", TEXTS[number * 120 // files : (number + 1) * 120 // files])
    config, done = data_config(tmp_path / "*.jsonl"), {}
    for shard in (2, 0, 1):
        code, output, _ = command("prepare", config, "--shard", f"{shard}/3")
        assert (code, "others are not yet" in output, "documents" in output) == (0, shard != 1, shard == 1)
        assert done.items() < parts_in(cache).items()
        done = parts_in(cache)
    assert stored_ids(dataset_of(tmp_path / "*.jsonl")) == byte_ids(TEXTS)
    assert parts_in(cache) == done


def test_an_unfinished_cache_is_finished_and_a_damaged_one_refused(source, cache, small_parts, command):
    command("prepare", data_config(source), "--shard", "1/2")
    assert stored_ids(dataset_of(source)) == byte_ids(TEXTS)
    next(cache.glob("*/0-2.bin")).unlink()
    with pytest.raises(StorageError, match=r"a\.jsonl is missing .*0-2\.bin"):
        dataset_of(source)


def test_statistics_by_hand(tmp_path, command):
    """Each training source has 20 tokens, the last 4 held out, and so 3 rows of 5."""
    text = write_jsonl(tmp_path / "a.jsonl", ["éééé", "", "abcdefghij"])
    tokens = write_megatron(tmp_path / "b", byte_ids(["abcd"] * 4))
    _, output, _ = command("prepare", data_config(text, tokens, weights=(3, 1), seq_len=5, holdout=0.2))
    assert [line.split() for line in output.splitlines()[1:3]] == [
        [str(text), "2", "20", "14", "1.429", "75.00%", "12.00"],
        [str(tokens), "4", "20", "12", "-", "25.00%", "4.00"],
    ]
    assert f"{text}: 1 empty row was skipped," in output
    assert f"{text}:2: the text is empty" in output


def test_progress_is_shown(source, command, monkeypatch):
    monkeypatch.setattr(token_cache, "_PROGRESS_SECONDS", 0)
    assert f"Tokenizing {source}: 100%" in command("prepare", data_config(source))[2]


def test_a_bad_row_stops_preparation_or_is_skipped_and_counted(source, command):
    source.write_text(BAD_ROWS)
    code, _, messages = command("prepare", data_config(source))
    assert (code, f"{source}:2: the line is not JSON" in messages) == (2, True)
    for _ in ("fresh", "cached"):
        code, output, messages = command("prepare", data_config(source, bad_rows="skip"))
        assert (code, "2 bad rows were skipped" in messages, f"{source}:4: no field" in output) == (0, True, True)
    assert stored_ids(dataset_of(source, bad_rows="skip")) == byte_ids("ac")


def test_check_lists_every_bad_row_of_every_source_and_writes_nothing(tmp_path, source, cache, command):
    assert command("prepare", data_config(source), "--check")[:2] == (0, "No bad rows.\n")
    (folder := tmp_path / "data").mkdir()
    (folder / "1.jsonl.gz").write_bytes(gzip.compress(source.read_bytes())[:-20])
    (folder / "2.jsonl").write_text(BAD_ROWS)
    write_parquet(folder / "3.parquet", ["a", None])
    write_megatron(tmp_path / "tokens", [[1] * 2**20, [300]])
    config = data_config(folder, tmp_path / "missing", valid=str(tmp_path / "tokens"))

    code, output, messages = command("prepare", config, "--check")

    expected = ["1.jsonl.gz: ", "2.jsonl:2: ", "2.jsonl:4: ", "3.parquet, row 2: ", "no data file", "has the id 300"]
    assert all(part in line for part, line in zip(expected, output.splitlines(), strict=True)), output
    assert (code, "6 problems" in messages, cache.exists()) == (2, True, False)


def test_builtin_is_the_standard_library_without_its_tests():
    library, source = Path(sysconfig.get_path("stdlib")), find_source("builtin")
    names = {Path(file.path).relative_to(library) for file in source.files}
    assert {Path("os.py"), Path("json/decoder.py")} <= names
    assert not any({"test", "site-packages"} & set(name.parts) for name in names)
    assert (library / "os.py").read_text() in source.documents()


def test_a_trained_tokenizer_is_cached_and_the_same_from_any_format(tmp_path, source, cache):
    options = {"tokenizer": None, "changes": {"model.vocab_size": 320}}
    dataset, before = dataset_of(source, **options), snapshot(cache)
    assert dataset.tokenizer.vocab_size == 320
    assert list(map(dataset.tokenizer.decode, stored_ids(dataset))) == TEXTS
    assert dataset_of(source, **options).fingerprint == dataset.fingerprint
    assert snapshot(cache) == before
    assert batches(dataset_of(write_parquet(tmp_path / "a.parquet", TEXTS), **options)) == batches(dataset)


HOST = """
import json, sys, jax, numpy
from jax.experimental.multihost_utils import process_allgather
from jaxlm.config.loading import load_config
from jaxlm.data import cache as token_cache
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import ProcessGroup, find_sources
from jaxlm.parallel.distributed import all_gather_object, join_cluster
from jaxlm.parallel.sharding import build_mesh, local_rows, shard_rows

token_cache.PART_SIZE, written = 1500, []
sys.addaudithook(lambda event, a: event == "os.rename" and a[1].endswith((".bin", ".model")) and written.append(a[1]))
join_cluster()
config = load_config(sys.argv[1])
hosts = ProcessGroup(token_cache.Shard(jax.process_index(), jax.process_count()), all_gather_object)
dataset, mesh = open_dataset(config, find_sources(config), processes=hosts), build_mesh(config.mesh, jax.devices())
mine = dataset.batches(range(1, 4), local_rows(mesh, 8))
batches = [process_allgather(shard_rows(mesh, rows, 8), tiled=True) for rows in mine]
batches = [jax.tree.map(numpy.ndarray.tolist, batch._asdict()) for batch in batches]
open(sys.argv[2], "w").write(json.dumps({"written": written, "batches": batches}))
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_several_processes_tokenize_once_and_make_the_batches_of_one(tmp_path, source, text_file, count):
    options = {"weights": (1, 3), "tokenizer": None, "changes": {"model.vocab_size": 320}}
    config = config_file(
        data_config(source, text_file, cache_dir=str(tmp_path / "shared"), **options), tmp_path / "c.py"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": str(count), "JAX_NUM_CPU_DEVICES": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, config, tmp_path / f"{rank}.out"],
            cwd=ROOT,
            env=os.environ | cluster | {"JAX_PROCESS_ID": str(rank)},
        )
        for rank in range(count)
    ]
    assert [finish(process).returncode for process in processes] == [0] * count

    hosts = [json.loads((tmp_path / f"{rank}.out").read_text()) for rank in range(count)]
    written = [path for host in hosts for path in host["written"]]
    assert len(written) == len(set(written))
    for host in hosts:
        assert host["written"]
        assert host["batches"] == batches(dataset_of(source, text_file, **options), [1, 2, 3])
