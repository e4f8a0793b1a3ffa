"""Where the hosts of a run keep their tokens when the config names no cache. A host is a thread here."""

import threading
import types

import pytest

from jaxlm.data import cache, prepare
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import ProcessGroup, find_sources
from tests.data.support import batches, data_config, dataset_of, make_texts, write_jsonl
from tests.threaded_cluster import on_each_process


@pytest.mark.parametrize(
    ("homes", "cache_dir", "is_in_a_bucket", "used"),
    [
        ("abc", None, True, {"run"}),
        ("aab", None, True, {"run"}),
        ("aba", None, True, {"run"}),
        ("aaa", None, True, {"a"}),
        ("abc", "named", True, {"named"}),
        ("abc", None, False, {"a", "b", "c"}),
    ],
)
def test_hosts_with_caches_of_their_own_tokenize_once_into_the_run_folder(
    tmp_path, monkeypatch, small_parts, homes, cache_dir, is_in_a_bucket, used
):
    source = write_jsonl(tmp_path / "text.jsonl", make_texts())
    expected, disks = batches(dataset_of(source)), tmp_path / "disks"
    config = data_config(source, cache_dir=cache_dir and str(disks / cache_dir), changes={"out_dir": f"{disks}/run"})
    host, cluster, written = threading.local(), types.SimpleNamespace(all_gather_object=None), []
    write = cache.write_token_file
    monkeypatch.setattr(cache, "write_token_file", lambda at, *rest: written.append(at) or write(at, *rest))
    monkeypatch.setattr(prepare, "is_remote", lambda path: is_in_a_bucket)
    for module in (cache, prepare):
        monkeypatch.setattr(module, "default_cache_dir", lambda: host.home)

    def open_on(number):
        host.home = disks / homes[number]
        hosts = ProcessGroup(cache.Shard(number, len(homes)), cluster.all_gather_object)
        return batches(open_dataset(config, find_sources(config), processes=hosts))

    assert on_each_process(monkeypatch, len(homes), open_on, [cluster]) == [expected] * len(homes)
    assert len(written) == len(set(written)) > len(homes)
    assert {path.relative_to(disks).parts[0] for path in disks.rglob("*") if path.is_file()} == used
    assert not list(disks.rglob("hosts-*"))
