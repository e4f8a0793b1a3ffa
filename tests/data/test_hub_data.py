"""Data sets on a stand-in for the Hub, by id, config and split, and while it fails. And encoded objects in a bucket."""

import gzip
import json
import socket
import types

import huggingface_hub.constants
import pytest

from jaxlm.data.sources import find_source
from jaxlm.errors import InputError, StorageError
from tests.data.chats import write_rows
from tests.data.servers import _HubHandler, serving_bucket, serving_hub
from tests.data.support import batches, data_config, dataset_of, make_texts, write_jsonl, write_parquet
from tests.support import config_file, run_jaxlm

NAME = "hf://datasets/me/ferries"
README = """---
license: mit
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: [en/a-*, en/b.jsonl]}
  - {split: test, path: en/c.jsonl}
- config_name: de
  data_dir: de
- config_name: sft
  data_files:
  - {split: train_sft, path: ./en/b.*}
  - {split: test_sft, path: en/c.*}
- config_name: whole
  data_files: de/**.jsonl
---
# Ferries
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `folder` holds the data set. The next `failures` requests get a 429."""
    hub = types.SimpleNamespace(folder=tmp_path / "hub", failures=0)
    hub.folder.mkdir()

    class Handler(_HubHandler):
        def do_GET(self):
            if not hub.failures:
                return super().do_GET()
            hub.failures -= 1
            return self._send(429, b"slow down")

    with serving_hub("me/ferries", hub.folder, tmp_path / "home", Handler) as environment:
        # The client read its environment when it was imported.
        endpoint = environment["HF_ENDPOINT"]
        files = huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            huggingface_hub.constants.ENDPOINT, endpoint
        )
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        for setting in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET"):
            monkeypatch.setattr(huggingface_hub.constants, setting, True)
        monkeypatch.setattr("jaxlm.data.listing._HUB_WAITS", (0, 0, 0))
        forget()
        yield hub
        forget()


def only_loopback(host, *arguments, resolve=socket.getaddrinfo):
    assert host == "127.0.0.1"
    return resolve(host, *arguments)


def forget():
    """As a new process would."""
    huggingface_hub.HfFileSystem.clear_instance_cache()
    huggingface_hub.close_session()


def fill(hub, names):
    for name in names.split():
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (write_parquet if name.endswith("parquet") else write_jsonl)(hub.folder / name, [name])


def read(name, **options):
    return " ".join(find_source(name, **options).documents())


def test_a_data_set_in_the_default_layout(hub):
    fill(hub, "data/train-00000-of-00001.parquet data/validation-00000-of-00001.parquet")
    (hub.folder / "README.md").write_text("---\nlicense: mit\n---\nconfigs: none")
    assert read(NAME) == read(f"{NAME}/data") == read(f"{NAME}@main") == "data/train-00000-of-00001.parquet"
    assert read(f"{NAME}#validation") == read(NAME, held_out=True) == "data/validation-00000-of-00001.parquet"
    assert read(f"{NAME}/data#validation") == read(f"{NAME}/*/v*.parquet") == read(NAME, held_out=True)


def test_configs_and_splits_that_the_readme_declares(hub, warnings):
    fill(hub, "en/a-0.parquet en/b.jsonl en/c.jsonl de/train.jsonl de/dev.jsonl")
    (hub.folder / "README.md").write_text(README)
    warnings.set_level("INFO", "jaxlm")
    expected = {
        "": "en/a-0.parquet en/b.jsonl",
        "#test": "en/c.jsonl",
        "#de": "de/train.jsonl",
        "#de/validation": "de/dev.jsonl",
        "#sft/train_sft": "en/b.jsonl",
        "#whole": "de/dev.jsonl de/train.jsonl",
    }
    for place in (NAME, str(hub.folder)):
        assert {asked: read(place + asked) for asked in expected} == expected
    assert f"{NAME}#de/SPLIT" in warnings.text
    assert f"{NAME}#en: skipped 2 files (de/dev.jsonl, de/train.jsonl)" in warnings.text
    with pytest.raises(InputError, match=f"no train split; choose a split, as in {NAME}#sft/train_sft"):
        read(f"{NAME}#sft")
    with pytest.raises(InputError, match=r"no config 'fr'; add #CONFIG or #CONFIG/SPLIT, with one of en, de, sft"):
        read(f"{NAME}#fr/train")
    (hub.folder / "README.md").write_text(README.replace("default: true", ""))
    with pytest.raises(InputError, match="has several configs; add #CONFIG"):
        read(str(hub.folder))


def test_a_name_that_is_not_there(hub):
    with pytest.raises(InputError, match=r"no data file at hf://datasets/me/none#train; .*hf auth login"):
        read("hf://datasets/me/none#train")
    with pytest.raises(InputError, match=f"a dataset on the Hub is {NAME}"):
        read("me/ferries")


def test_a_refusal_to_look_up_the_repository_is_retried(hub):
    fill(hub, "a.jsonl")
    hub.failures = 1
    assert read(f"{NAME}/a.jsonl") == "a.jsonl"
    forget()
    hub.failures = 99
    with pytest.raises(StorageError, match=rf"cannot access {NAME}/a\.jsonl: .*429"):
        read(f"{NAME}/a.jsonl")


def test_a_finished_cache_needs_no_hub(hub, command, warnings):
    write_jsonl(hub.folder / "train.jsonl", make_texts())
    write_rows(hub.folder / "test.jsonl", [{"question": "q", "completion": "a"}])
    settings = {"valid": NAME, "rename": "question=prompt", "chat_template": "plain", "tokenizer": None}
    settings["changes"] = {"model.vocab_size": 320}
    online = dataset_of(NAME, **settings)
    forget()
    hub.failures = 99

    offline = dataset_of(NAME, **settings)

    assert (batches(offline), list(offline.valid)) == (batches(online), list(online.valid))
    assert f"Using the cached tokens of {NAME}" in warnings.text
    assert command("prepare", data_config(NAME, **settings))[0] == 0


@pytest.mark.slow
def test_an_object_with_a_content_encoding_is_read_or_refused(tmp_path):
    texts = ["ferry " * 500_000 + str(number) for number in range(3)]  # more than one block, once it is decompressed
    content = gzip.compress(write_jsonl(tmp_path / "a.jsonl", texts).read_bytes())
    with serving_bucket(tmp_path) as bucket:

        def inspect(source):
            config = config_file(data_config(source), tmp_path / "config.py")
            return run_jaxlm("inspect", "--config", config, "--json", **bucket.environment)

        for name in ("d [1]/train.jsonl", "d [1]/test.jsonl.gz"):
            bucket.write(name, content, contentEncoding="gzip")
        result, refused = inspect("gs://bucket/d [1]/*.jsonl"), inspect("gs://bucket/d [1]#test")

    assert result.returncode == 0, result.stderr
    assert [json.loads(result.stdout)] == batches(dataset_of(tmp_path / "a.jsonl"), [1])
    assert (refused.returncode, "test.jsonl.gz is stored with Content-Encoding: gzip" in refused.stderr) == (2, True)
