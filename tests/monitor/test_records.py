"""`metrics.jsonl` and `events.jsonl`: damage, failed writes, and what a long run's files cost."""

import contextlib
import json
import resource
import tracemalloc

import pytest

from jaxlm import storage
from jaxlm.monitor import records
from jaxlm.monitor.records import Records
from jaxlm.recovery.lock import locked
from tests.monitor.tracking import DAMAGE, jsonl, rows, start, trackers, wait_until
from tests.support import read_jsonl, snapshot

BOTH = ("tensorboard", "csv")
REMOTE = "gs://bucket/run"


@pytest.fixture
def small_margins(monkeypatch):
    """A few thousand rows are then a long file."""
    monkeypatch.setattr(records, "_MARGIN_BYTES", 2000)
    monkeypatch.setattr(records, "_BLOCK_BYTES", 1000)


@pytest.fixture
def bucket(bucket, monkeypatch):
    monkeypatch.setattr(records, "_UPLOAD_SECONDS", 0)
    return bucket


@contextlib.contextmanager
def disk_full_at(size):
    """A write stops there, in the middle of a line."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def resume(folder, step, saved=()):
    record = Records(str(folder))
    record.rewind(step, [*saved] or record.latest_metrics(step)[-3:])
    record.add_event("resumed", step=step)
    return record


@pytest.mark.parametrize("line", [*DAMAGE.values(), b'{"loss": 1}', b'{"step": "3"}'], ids=[*DAMAGE, "no step", "text"])
def test_a_damaged_row_is_named_and_restored_from_the_checkpoint(tmp_path, caplog, line):
    (tmp_path / "metrics.jsonl").write_bytes(jsonl(rows(1, 2)) + line + b"\n" + jsonl(rows(4, 6)))
    assert list(Records(str(tmp_path)).metrics()) == rows(1, 2) + rows(4, 6)
    resume(tmp_path, 5, saved=rows(3, 5))
    assert read_jsonl(tmp_path / "metrics.jsonl") == rows(1, 5)
    assert caplog.messages == [f"{tmp_path}/metrics.jsonl has 1 damaged line, now removed"]


@pytest.mark.parametrize("line", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_last_event_does_not_spoil_the_next(tmp_path, caplog, line):
    (tmp_path / "events.jsonl").write_bytes(b'{"event": "started"}\n' + line)
    resume(tmp_path, 0)
    assert [event["event"] for event in read_jsonl(tmp_path / "events.jsonl")] == ["started", "resumed"]
    assert "events.jsonl has 1 damaged line" in caplog.text


@pytest.mark.parametrize("step", [1, 37, 1499, 1500, 1502, 2999, 3000, 5000])
@pytest.mark.parametrize("middle", [b"", b"\0" * 20_000 + b"\n", b'{"step": 9999}\n', b'{"step": 0}\n'], ids=range(4))
def test_a_long_file_is_cut_at_the_step_whatever_lies_in_its_middle(tmp_path, small_margins, step, middle):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(jsonl(rows(1, 1500)) + middle + jsonl(rows(1501, 3000)))
    record = resume(tmp_path, step)
    record.add_metrics(last := {"step": step + 1})
    assert [row for row in record.metrics() if "loss" in row] == rows(1, min(step, 3000))
    assert list(record.metrics(after=step))[-1:] == [last] == [json.loads(path.read_bytes().splitlines()[-1])]


def test_resuming_reads_and_holds_little_of_a_long_run(tmp_path, small_margins, monkeypatch):
    (tmp_path / "metrics.jsonl").write_bytes(content := jsonl(rows(1, 20_000)))
    start(tmp_path, rows(20_000, 20_000), [], to=("csv",))
    sizes = []

    def read_bytes(*arguments):
        sizes.append(len(found := storage.read_bytes(*arguments)))
        return found

    monkeypatch.setattr(records, "read_bytes", read_bytes)
    tracemalloc.start()
    try:
        record = resume(tmp_path, 19_990)
        start(tmp_path, record.latest_metrics(19_990)[-3:], rows(19_991, 19_991, 0.5), to=("csv",))
        assert next(record.metrics())["step"] == 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sizes) < len(content) / 10
    assert peak < len(content) / 2
    table = (tmp_path / "metrics.csv").read_text().splitlines()
    assert (len(table), table[1], table[-1]) == (19_992, "1,1.0,", "19991,19991.5,")


def test_rows_wait_for_a_full_disk_up_to_a_limit(tmp_path, caplog, monkeypatch):
    record = resume(tmp_path, 0)
    monkeypatch.setattr(records, "_MAX_PENDING_BYTES", len(jsonl(rows(2, 5))))
    with disk_full_at(len(jsonl(rows(1, 1))) + 10):
        for row in rows(1, 8):
            record.add_metrics(row)
    record.add_event("finished")
    assert read_jsonl(tmp_path / "metrics.jsonl") == rows(1, 5)
    (warning,) = (entry.message for entry in caplog.records if entry.levelname == "WARNING")
    assert f"cannot write {tmp_path}/metrics.jsonl (training goes on)" in warning
    record.add_metrics(*rows(9, 9))  # the stored rows no longer count against the limit
    assert read_jsonl(tmp_path / "metrics.jsonl") == rows(1, 5) + rows(9, 9)


def test_a_run_that_lost_its_folder_logs_nothing_there(tmp_path, caplog):
    with locked(str(folder := tmp_path / "run")):
        record = resume(folder, 0)
        folder.rename(tmp_path / "moved")
        folder.mkdir()
        record.add_metrics({"step": 1})
        record.add_event("finished")
        start(folder, [], rows(1, 2), to=BOTH)
        assert (snapshot(folder), list(folder.iterdir()), caplog.messages) == ({}, [], [])


@pytest.mark.slow
def test_a_flush_to_a_bucket_costs_only_its_new_rows(bucket, monkeypatch):
    monkeypatch.setattr("jaxlm.monitor.trackers._SEND_SECONDS", 0.01)
    bucket.write("run/metrics.jsonl", jsonl(rows(1, 3000)))
    record = resume(REMOTE, 2990)
    with trackers(REMOTE, to=BOTH) as tracking:
        tracking.rewind(2990, rows(2990, 2990))
        wait_until(lambda: all(each._tracker and each._tracker.last_step == 2990 for each in tracking._senders))
        bucket.requests.clear()
        record.add_metrics(new := {"step": 2991, "loss": 0.5})
        tracking.add(new)
        record.flush()
    assert sum(request.bytes_in for request in bucket.requests) < 3000
    assert not bucket.downloads
    assert bucket.read("run/metrics.jsonl") == jsonl([*rows(1, 2990), new])
    assert bucket.read("run/metrics.csv").splitlines()[2990:] == [b"2990,2990.0,", b"2991,0.5,"]
    assert not [name for name in bucket.names() if name.endswith(storage.DRAFT)]


@pytest.mark.slow
@pytest.mark.parametrize("refused", ["", "/compose", ".draft"], ids=["all", "joining", "tidying up"])
def test_each_row_reaches_a_bucket_once_after_an_outage(bucket, caplog, refused):
    record = resume(REMOTE, 0)
    bucket.fails = lambda method, path: refused in path and (method == "DELETE" or refused != ".draft") and 403
    for row in rows(1, 3):
        record.add_metrics(row)
        record.add_event("sample", step=row["step"])
    record.rewind(2, [])
    assert caplog.text.count("cannot write gs://bucket/run/metrics.jsonl (training goes on)") == 1
    record.flush()
    bucket.fails = lambda method, path: None
    record.add_metrics(again := {"step": 3})
    record.flush()
    assert bucket.read("run/metrics.jsonl") == jsonl([*rows(1, 2), again])
    assert [json.loads(line)["step"] for line in bucket.read("run/events.jsonl").splitlines()] == [0, 1, 2, 3]
