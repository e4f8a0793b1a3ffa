"""TensorBoard and CSV, and what all trackers share."""

import csv
import json
import subprocess
import sys
import threading

import pytest

from jaxlm.config.loading import load_config
from jaxlm.errors import InputError
from jaxlm.monitor import trackers as module
from tests.monitor.tracking import (
    jsonl,
    log_a_new_column,
    losses,
    rows,
    scalars,
    start,
    tensorboard,
    trackers,
    wait_until,
)
from tests.support import ROOT

BOTH = ("tensorboard", "csv")


@pytest.fixture(autouse=True)
def quick_deliveries(monkeypatch):
    monkeypatch.setattr(module, "_SEND_SECONDS", 0.005)
    monkeypatch.setattr(module, "_MAX_RETRY_SECONDS", 0.01)


def table(folder):
    path = folder / "metrics.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def assert_both_hold(folder, expected):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    assert scalars(tensorboard(folder)) == losses(expected)
    # Not only hidden by the reader: TensorBoard has two, which treat a restart differently.
    paths = sorted((folder / "tensorboard").iterdir())
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    stored = [(event.step, x.simple_value) for event in events for x in event.summary.value if x.tag == "loss"]
    assert stored == losses(expected)
    assert [(int(row["step"]), float(row["loss"])) for row in table(folder)] == losses(expected)


@pytest.mark.smoke
def test_tensorboard_is_the_default_and_gets_numbers_config_and_samples(tmp_path):
    new = [{"step": 0, "val_loss": 5.5}, {"step": 1, "loss": float("nan"), "time/step": 0.25, "mfu": None}]
    start(tmp_path, [], new, sample="<b>a</b>\n\n# b", seed=7)
    board = tensorboard(tmp_path)
    assert {tag: scalars(board, tag) for tag in board.Tags()["scalars"]} == {
        "val_loss": [(0, 5.5)],
        "time/step": [(1, 0.25)],
    }
    (config,), (sample,) = (board.Tensors(f"{name}/text_summary") for name in ("config", "sample"))
    assert json.loads(config.tensor_proto.string_val[0])["seed"] == 7
    assert [path.name for path in tmp_path.iterdir()] == ["tensorboard"]

    from tensorboard.plugin_util import markdown_to_safe_html

    shown = markdown_to_safe_html(sample.tensor_proto.string_val[0])
    assert (sample.step, shown.split()) == (1, ["<pre><code>&lt;b&gt;a&lt;/b&gt;", "#", "b", "</code></pre>"])


@pytest.mark.parametrize("file_bytes", [2**22, 100])
@pytest.mark.parametrize(("held", "kept"), [(9, 5), (3, 5), (5, 5), (9, 0), (0, 5), (2100, 1500)])
def test_after_a_restart_the_files_hold_each_step_once(tmp_path, monkeypatch, held, kept, file_bytes):
    monkeypatch.setattr(module, "_EVENT_FILE_BYTES", file_bytes)
    start(tmp_path, [], rows(1, held), to=BOTH)
    start(tmp_path, rows(1, kept), again := rows(kept + 1, kept + 2, 0.5), to=BOTH)
    assert_both_hold(tmp_path, rows(1, kept) + again)


@pytest.mark.parametrize("lost_bytes", [1, 10, 30, 60])
def test_a_record_that_a_kill_cut_short_is_written_again(tmp_path, lost_bytes):
    start(tmp_path, [], rows(1, 5), to=BOTH)
    for path in (*(tmp_path / "tensorboard").iterdir(), tmp_path / "metrics.csv"):
        path.write_bytes(path.read_bytes()[:-lost_bytes])
    start(tmp_path, rows(1, 5), rows(6, 7), to=BOTH)
    assert_both_hold(tmp_path, rows(1, 7))


@pytest.mark.parametrize("place", [-2, -20, -40], ids=["checksum", "data", "header"])
def test_a_damaged_record_is_written_again(tmp_path, place):
    start(tmp_path, [], rows(1, 5), to=BOTH)
    (path,) = (tmp_path / "tensorboard").iterdir()
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    start(tmp_path, rows(1, 5), rows(6, 7), to=BOTH)
    assert_both_hold(tmp_path, rows(1, 7))


def test_an_event_file_from_another_writer_is_continued(tmp_path):
    """It has the name that released runs gave theirs, and TensorBoard's own code writes it."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    (tmp_path / "tensorboard").mkdir()
    with (tmp_path / "tensorboard/events.out.tfevents.1700000000000000000.jaxlm").open("wb") as file:
        for row in rows(1, 9):
            event = Event(step=row["step"], summary={"value": [{"tag": "loss", "simple_value": row["loss"]}]})
            RecordWriter(file).write(event.SerializeToString())
    start(tmp_path, rows(5, 5), again := rows(6, 7, 0.5))
    assert scalars(tensorboard(tmp_path)) == losses(rows(1, 5) + again)


def test_a_rollback_reaches_the_files_and_a_tensorboard_that_is_open(tmp_path):
    with trackers(tmp_path, to=BOTH) as tracking:
        tracking.rewind(0, [])
        tracking.add_text("sample", 8, "abandoned")
        for row in rows(1, 9):
            tracking.add(row)
        wait_until(lambda: (tmp_path / "tensorboard").exists() and tensorboard(tmp_path).Tags()["scalars"])
        watching = tensorboard(tmp_path)
        wait_until(lambda: len(scalars(watching.Reload())) == 9)
        tracking.rewind(4, rows(1, 4))
        tracking.add(again := {"step": 7, "loss": 0.5})
    assert scalars(watching.Reload()) == losses([*rows(1, 4), again])
    assert_both_hold(tmp_path, [*rows(1, 4), again])
    assert "sample/text_summary" not in tensorboard(tmp_path).Tags()["tensors"]


def test_the_table_gains_columns_as_they_appear(tmp_path):
    with trackers(tmp_path, to=("csv",)) as tracking:
        tracking.rewind(0, [])
        tracking.add({"step": 0, "val_loss": 5.5})
        wait_until(lambda: table(tmp_path))
        tracking.add({"step": 1, "loss": float("inf"), "tokens": 2**60 + 1, "mfu": None})
    assert (tmp_path / "metrics.csv").read_text() == f"step,val_loss,loss,tokens,mfu\n0,5.5,,,\n1,,,{2**60 + 1},\n"


def test_a_new_column_reaches_both_files(tmp_path):
    expected = log_a_new_column(tmp_path, to=BOTH)
    assert scalars(tensorboard(tmp_path), "z_loss") == expected
    assert [(int(row["step"]), float(row["z_loss"])) for row in table(tmp_path) if row["z_loss"]] == expected
    assert_both_hold(tmp_path, rows(1, 5))


@pytest.mark.parametrize("source", ["news, 2024.txt", 'a "b".txt', "a\n1,2\n.txt", "a\r.txt", "x,=1+1", "caf\udce9"])
def test_a_sources_name_is_one_column_across_restarts(tmp_path, source):
    first, name = {"step": 1, f"val_loss/{source}": 1.5, "loss": 2.5}, f"val_loss/{source}".replace("\udce9", "\\udce9")
    start(tmp_path, [], [first], to=BOTH)
    start(tmp_path, [first], [{"step": 2, "lr": 0.5}], to=BOTH)
    with (tmp_path / "metrics.csv").open(newline="") as file:
        assert [*csv.reader(file)] == [["step", name, "loss", "lr"], ["1", "1.5", "2.5", ""], ["2", "", "", "0.5"]]
    assert scalars(tensorboard(tmp_path), name) == [(1, 1.5)]


@pytest.mark.parametrize("content", [b"step,a, b,loss\n1,7,1.0\n", b"step,loss\r\n1,7\r\n", b"\xff\0", b'"step\n1\n'])
def test_a_table_that_is_shifted_or_damaged_is_written_again(tmp_path, content):
    (tmp_path / "metrics.csv").write_bytes(content)
    start(tmp_path, rows(1, 2), rows(3, 3), to=BOTH)
    assert_both_hold(tmp_path, rows(1, 3))


def test_rows_that_no_longer_wait_in_memory_come_from_the_record(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_MAX_QUEUED", 3)
    monkeypatch.setattr(module, "_SEND_SECONDS", 1000)
    (folder := tmp_path / "lr[3e-4]").mkdir()
    (folder / "metrics.jsonl").write_bytes(jsonl(rows(1, 30)))
    start(folder, rows(9, 10), rows(11, 25), to=BOTH)
    with trackers(folder, to=BOTH) as tracking:
        tracking.rewind(20, rows(20, 20))
        for row in rows(21, 30):
            tracking.add(row)
        assert [len(each._points) for each in tracking._senders] == [3, 3]
    assert_both_hold(folder, rows(1, 30))


def test_a_failing_tracker_warns_once_spares_the_others_and_catches_up(tmp_path, caplog):
    (obstacle := tmp_path / "tensorboard").touch()
    with trackers(tmp_path, to=BOTH) as tracking:
        tracking.rewind(0, [])
        for row in rows(1, 3):
            tracking.add(row)
        wait_until(lambda: caplog.messages and len(table(tmp_path)) == 3)
        obstacle.unlink()
    assert sum("cannot log to tensorboard (training goes on)" in message for message in caplog.messages) == 1
    assert_both_hold(tmp_path, rows(1, 3))


def test_a_tracker_that_hangs_holds_up_neither_rows_nor_closing(tmp_path, monkeypatch, caplog):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(module.Csv, "add", lambda *_: (entered.set(), released.wait()))
    with trackers(tmp_path, to=("csv",)) as tracking:
        tracking.rewind(1, rows(1, 1))
        entered.wait()
        for row in rows(2, 10_000):
            tracking.add(row)
        (closer := threading.Thread(target=tracking.close, args=[0.01])).start()
        closer.join()
    released.set()
    assert [message.partition(";")[0] for message in caplog.messages] == ["csv did not answer in time"]


def test_a_warning_does_not_repeat_a_password(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise ConnectionError("no answer from http://ann:se/cret@127.0.0.1:1/api")

    monkeypatch.setattr(module.Csv, "rewind", refuse)
    start(tmp_path, [], [], to=("csv",))
    assert caplog.messages[-1].endswith("no answer from http://127.0.0.1:1/api")


def test_a_missing_package_names_its_extra(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    start(tmp_path, [], rows(1, 2), to=("wandb", *BOTH))
    assert caplog.messages == ["wandb is not installed, so nothing is logged to it; install jaxlm's extra [wandb]"]
    assert_both_hold(tmp_path, rows(1, 2))


def test_nothing_is_written_by_other_processes_with_no_tracker_or_before_the_start(tmp_path):
    start(tmp_path, [], rows(1, 2), to=(*BOTH, "wandb", "mlflow"), rank=1)
    start(tmp_path, [], rows(1, 2), to=load_config("tiny", ["--log.to", "none"]).log.to)
    with trackers(tmp_path, to=BOTH):
        pass
    assert not list(tmp_path.iterdir())


def test_the_loop_imports_no_client(tmp_path):
    code = (
        "import os, sys; from tests.monitor.tracking import *; from jaxlm.monitor import trackers as module\n"
        "module._SEND_SECONDS = 1e3\n"
        f"tracking = trackers({str(tmp_path)!r}, to=('tensorboard', 'wandb', 'mlflow'))\n"
        "tracking.rewind(0, []); tracking.add({'step': 1})\n"
        "os._exit(len({'tensorboardX', 'wandb', 'mlflow'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--log.host https://ann:secret@127.0.0.1", "MLFLOW_TRACKING_URI"),
        ("--log.host postgresql://127.0.0.1/db?password=secret", "MLFLOW_TRACKING_URI"),
        ("--log.host http://127.0.0.1 --log.to wandb mlflow", "cannot serve both"),
        ("--log.to tensorbored", "one of tensorboard, csv, wandb, mlflow"),
        ("--log.every_host", "needs wandb"),
        ("--log.profile 9 3", "a first and a last step"),
        ("--log.profile 1 2 3", "a first and a last step"),
    ],
)
def test_bad_settings_are_refused(flags, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_config("tiny", flags.split())
    assert "secret" not in str(refusal.value)
