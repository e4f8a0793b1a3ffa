"""What preparing and reading tokens asks of a bucket, counted by the stand-in. A host is a thread here."""

import asyncio
import collections
import shutil
import types

import numpy as np
import pytest

from jaxlm import storage
from jaxlm.data import cache as token_cache
from jaxlm.data import files
from jaxlm.data.chat.templates import TemplateTimeout
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import ProcessGroup, find_sources
from jaxlm.errors import DamageError, InputError, StorageError
from tests.data.chats import write_rows
from tests.data.support import batches, byte_ids, data_config, dataset_of, make_texts, write_jsonl, write_megatron
from tests.threaded_cluster import on_each_process

pytestmark = pytest.mark.slow

TEXTS = make_texts(120)
CACHE = "gs://bucket/cache"
STEPS = range(1, 7)
ROWS = 8 * len(STEPS)


@pytest.fixture
def texts(tmp_path):
    return write_jsonl(tmp_path / "texts.jsonl", TEXTS)


@pytest.fixture
def chats(tmp_path):
    return write_rows(tmp_path / "chats.jsonl", [{"prompt": f"{n}+1", "completion": f"{n + 1}"} for n in range(600)])


def upload(bucket, folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        bucket.write(str(path.relative_to(folder.parent)), path.read_bytes())


def requests_for(bucket, dataset, local):
    """For the rows of `STEPS`, which must be those of `local`."""
    bucket.requests.clear()
    assert batches(dataset, STEPS) == batches(local, STEPS)
    return len(bucket.requests)


def test_a_row_of_cached_text_is_one_request_and_is_checked(bucket, texts):
    dataset, local = dataset_of(texts, cache_dir=CACHE), dataset_of(texts)
    assert (requests_for(bucket, dataset, local), dataset.fingerprint) == (ROWS, local.fingerprint)
    (name,) = (name for name in bucket.names() if name.endswith(".blocks"))
    bucket.write(name, bytes(len(bucket.read(name))))
    with pytest.raises(DamageError, match="is damaged near token"):
        dataset.batch(1)


def test_a_row_outlasts_three_rounds_of_the_clients_retries(bucket, texts, monkeypatch):
    dataset, refusals = dataset_of(texts, cache_dir=CACHE), [429, 503] * 10
    expected = dataset.batch(1, [0])
    monkeypatch.setattr("gcsfs.retry.asyncio", types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0)))
    monkeypatch.setattr(storage, "RETRY_PAUSES", [0] * len(storage.RETRY_PAUSES))
    bucket.fails = lambda method, path: refusals.pop() if refusals else None
    np.testing.assert_equal(tuple(dataset.batch(1, [0])), tuple(expected))
    assert not refusals


def test_a_cache_of_format_1_has_its_index_and_checksums_fetched_once(bucket, texts, cache):
    local = dataset_of(texts)
    upload(bucket, cache)
    assert requests_for(bucket, dataset_of(texts, cache_dir=CACHE), local) == ROWS + 2


@pytest.mark.parametrize("version", [1, 2])
def test_a_row_of_megatron_files_is_one_request(tmp_path, bucket, version):
    (tmp_path / "tokens").mkdir()
    local = dataset_of(write_megatron(tmp_path / "tokens/a", byte_ids(TEXTS)))
    upload(bucket, tmp_path / "tokens")
    assert requests_for(bucket, dataset_of("gs://bucket/tokens", reader_version=version), local) == ROWS


def test_rows_of_many_conversations_take_a_request_for_each_page(bucket, chats, monkeypatch):
    monkeypatch.setattr(files, "_PAGE", 5001)
    options = {"chat_template": "plain", "seq_len": 256}
    dataset, local = dataset_of(chats, cache_dir=CACHE, **options), dataset_of(chats, **options)
    assert np.median(local.batch(1).segments.max(axis=1)) > 4
    assert requests_for(bucket, dataset, local) < ROWS / 4


def test_a_full_disk_gets_no_copy(bucket, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=10**6))
    bucket.write("a", b"0123456789")
    copy = files.LocalCopy()
    assert [copy.read_bytes("gs://bucket/a", 2, 5) for _ in range(2)] == [b"234"] * 2
    assert bucket.downloads == [("a", 3)] * 2


def open_on_hosts(monkeypatch, config, count):
    """Each host's first batch, or its error."""
    cluster = types.SimpleNamespace(all_gather_object=None)

    def work(number):
        hosts = ProcessGroup(token_cache.Shard(number, count), cluster.all_gather_object)
        try:
            return batches(open_dataset(config, find_sources(config), processes=hosts), [1])
        except (InputError, StorageError) as error:
            return error

    return on_each_process(monkeypatch, count, work, [cluster])


def writes(bucket):
    return collections.Counter(request.name for request in bucket.requests if request.method != "GET")


def test_64_hosts_write_each_name_once(bucket, texts, small_parts, monkeypatch):
    bucket.limits_writes, options = True, {"tokenizer": None, "changes": {"model.vocab_size": 320}}
    results = open_on_hosts(monkeypatch, data_config(texts, cache_dir=CACHE, **options), 64)
    assert results == [batches(dataset_of(texts, **options), [1])] * 64
    assert writes(bucket) == dict.fromkeys(bucket.names(), 1)
    assert sum(name.endswith(".blocks") for name in bucket.names()) > 8


def test_shards_that_are_separate_jobs_write_each_name_once(bucket, texts, small_parts, command):
    bucket.limits_writes = True
    for shard in (2, 0, 1, 2):
        assert command("prepare", data_config(texts, cache_dir=CACHE), "--shard", f"{shard}/3")[0] == 0
    assert writes(bucket) == dict.fromkeys(bucket.names(), 1)
    assert bucket.names()[-1].endswith("store.json")


def test_a_write_that_another_job_beat_is_no_error(bucket):
    bucket.fails = lambda method, path: (bucket.write("a", b"same") or 403) if method == "POST" else None
    token_cache.write_once("gs://bucket/a", b"same")
    with pytest.raises(StorageError, match="gs://bucket/b"):
        token_cache.write_once("gs://bucket/b", b"same")


@pytest.mark.parametrize(("raised", "kind"), [(StorageError, StorageError), (TemplateTimeout, InputError)])
def test_one_hosts_error_stops_all_and_none_does_its_work_again(bucket, texts, small_parts, monkeypatch, raised, kind):
    write, tried = token_cache.write_token_file, []

    def failing(prefix, *rest):
        tried.append(prefix)
        if prefix.endswith("0-2"):
            raise raised("it failed")
        return write(prefix, *rest)

    monkeypatch.setattr(token_cache, "write_token_file", failing)
    errors = open_on_hosts(monkeypatch, data_config(texts, cache_dir=CACHE), 4)
    assert [(type(error), str(error)) for error in errors] == [(kind, "it failed")] * 4
    assert len(tried) == len(set(tried))
