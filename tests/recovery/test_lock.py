"""The lease on a run's folder in a bucket, and the client that every call to a bucket goes through."""

import contextlib
import errno
import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from etils import epath

from jaxlm import storage
from jaxlm.config.loading import read_config_file
from jaxlm.errors import InputError
from jaxlm.recovery import lock
from jaxlm.recovery.lock import locked
from jaxlm.storage import FolderLost, write_bytes
from tests.support import ROOT

RUN = "gs://bucket/run"


@pytest.fixture
def bucket(bucket, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.2)
    return bucket


def renewals(bucket):
    return [request.status for request in bucket.requests if request.method == "POST"][1:]


def test_of_two_runs_that_find_a_dead_ones_lease_only_one_takes_it(bucket, monkeypatch):
    bucket.write("run/run.lock", b"process 1 on a dead host\n")
    both = threading.Barrier(2, timeout=60)
    writes, holders = itertools.count(), []

    def stalls(method, path):
        """Both have decided before either writes, and the second write is late."""
        return method == "POST" and next(writes) < 2 and both.wait() * 0.1

    def take(_):
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(InputError):
                holders.append(stack.enter_context(locked(RUN)))
            both.wait()

    bucket.stalls = stalls
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(take, range(2)))
    assert len(holders) == 1
    assert bucket.names() == []


def test_a_stalled_renewal_is_overtaken_and_cannot_land_later(bucket):
    go_on, writes = threading.Event(), itertools.count()
    bucket.stalls = lambda method, path: method == "POST" and next(writes) == 1 and not go_on.wait(60)
    with locked(RUN):
        while not renewals(bucket):
            time.sleep(0.01)
        assert next(writes) > 2
        go_on.set()
        while 412 not in renewals(bucket):
            time.sleep(0.01)
        storage.require_held(RUN)
    assert bucket.names() == []


def test_a_renewal_whose_answer_was_lost_keeps_the_lease(bucket):
    lease = lock._Lease(f"{RUN}/run.lock", b"mine\n")
    assert lease.write()
    bucket.write("run/run.lock", b"mine\nlater")
    assert lease.write()
    bucket.write("run/run.lock", b"theirs\n")
    assert not lease.write()
    lease.release()
    assert bucket.read("run/run.lock") == b"theirs\n"


def test_a_folder_that_was_emptied_is_not_written_again(bucket):
    with locked(RUN):
        bucket.delete("run/run.lock")
        with pytest.raises(FolderLost):
            write_bytes(f"{RUN}/config.json", b"{}")
        while 412 not in renewals(bucket):
            time.sleep(0.01)
    assert bucket.names() == []


def test_a_zonal_bucket_and_a_name_that_orbax_would_cut_short_are_refused(bucket):
    with pytest.raises(InputError, match="a name without #"), locked(f"{RUN}#2"):
        pass
    bucket.location_type = "zone"
    with pytest.raises(InputError, match="zonal bucket"), locked(RUN):
        pass
    assert bucket.names() == []


def test_a_runs_config_json_follows_it_into_a_bucket(bucket):
    saved = b'{"out_dir": "first place", "fingerprints": {}}'
    write_bytes(f"{RUN}/config.json", saved)
    write_bytes(f"{RUN}/events.jsonl", b"")
    assert read_config_file(f"{RUN}/config.json").out_dir == RUN


def test_a_full_disk_is_reported_with_the_path(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"No space left on device: .*run\.lock"), locked(str(tmp_path)):
        pass
    with pytest.raises(OSError, match=r"No space left on device: .*config\.json"):
        write_bytes(f"{tmp_path}/config.json", b"{}")


@pytest.mark.parametrize("url", ["gs://bucket//run", "gs://bucket/./run//", "gs://bucket/a/../.run"])
def test_a_folder_in_a_bucket_is_where_orbax_writes_and_a_data_file_keeps_its_name(url):
    assert storage.full_path(url) == str(epath.Path(url))
    assert storage.full_path(url, is_data=True) == url.rstrip("/")


def test_removing_takes_no_name_for_a_pattern(bucket):
    for name in ("r[u]*/2/a", "r[u]*/20/a", "run/2/a"):
        bucket.write(name, b"1")
    storage.remove("gs://bucket/r[u]*/2")
    assert bucket.names() == ["r[u]*/20/a", "run/2/a"]


@pytest.mark.slow
def test_checkpoints_in_a_bucket_take_any_name_and_one_client(bucket, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise RuntimeError('epath chose TensorFlow')")
    bucket.write("lr3/checkpoints/1/commit_success.txt", b"Another run's, which the name would match as a pattern")
    code = """if True:
        import fsspec, gcsfs
        from etils.epath import backend
        from tests.checkpoint.test_checkpoint import *
        series = CheckpointSeries("gs://bucket/lr[3e-4]/checkpoints", keep=2)
        save(series, 1, 2, 3)
        series.rewind(2)
        storage.remove(f"{series.path(2)}/tree/manifest.ocdbt")  # as if it had never been merged
        for path in (series.path(2), f"{series.folder}/set-aside/3"):
            assert_trees_equal(load(path)[0], TREE)
        assert series.steps() == [2]
        with storage.remote("gs://bucket") as ours:
            for client in (ours, backend.fsspec_backend.fs("gs://bucket")):
                assert type(client) is gcsfs.core.GCSFileSystem and not client.dircache.use_listings_cache
        assert fsspec.registry.get("gcs") is not gcsfs.core.GCSFileSystem and os.environ["EPATH_USE_TF"] == "1"
    """
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "EPATH_USE_TF": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)
    assert "lr3/checkpoints/1/commit_success.txt" in bucket.names()
    assert not any("uploadType=resumable" in request.path for request in bucket.requests)  # see `storage_path_class`
