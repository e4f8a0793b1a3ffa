"""W&B and MLflow through their real clients, and trackers whose run folder is in a bucket."""

import contextlib
import gzip
import json
import os
import socket
import struct
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest

from tests.data.servers import _serving, serving_bucket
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

pytestmark = pytest.mark.slow


@pytest.fixture
def nobody():
    """A port of ours that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch, nobody):
    """The clients see none of the user's settings, and send no telemetry."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    home = str(tmp_path / "home")
    settings = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], home) | {
        "NETRC": str(tmp_path / "netrc"),
        "NO_PROXY": "127.0.0.1",
        "WANDB_BASE_URL": f"http://{nobody}",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",  # which would ask a cloud's metadata server what machine this is
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxlm.monitor.trackers._SEND_SECONDS", 0.01)


@pytest.fixture
def wandb():
    yield (module := client("wandb"))
    module.teardown()


def client(name):
    if not os.environ.get("CI"):
        return pytest.importorskip(name)
    return __import__(name)


def in_a_process(code, **environment):
    code = f"from tests.monitor.tracking import *\n{code}"
    options = {"env": os.environ | environment | {"PYTHONPATH": str(ROOT)}, "timeout": 300}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def offline_records(folder, kind):
    """From W&B's logs: blocks of 32 KiB, with a record in one piece (1), or in a first, middle and last (2 to 4)."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        content, place, data = path.read_bytes(), 7, b""
        while place + 7 <= len(content):
            _, size, piece = struct.unpack_from("<IHB", content, place)
            data, place = data + content[place + 7 : place + 7 + size], place + 7 + size
            place += left if (left := -place % 2**15) < 7 else 0
            if piece in (1, 4):
                record, data = Record.FromString(data), b""
                if record.HasField(kind):
                    yield getattr(record, kind)


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_offline_has_one_run_id_and_one_record_a_step(tmp_path, monkeypatch, wandb):
    monkeypatch.setenv("WANDB_MODE", "offline")
    options = {"to": ("wandb",), "project": "p", "name": "n", "group": "g", "entity": "e", "seed": 7}
    start(tmp_path, [], rows(1, 5), **options)
    start(tmp_path, rows(1, 3), rows(4, 7, 0.5), **options)
    start(tmp_path, rows(1, 9), rows(10, 10), sample="Once", **options)

    runs = list(offline_records(tmp_path, "run"))
    assert len({run.run_id for run in runs}) == 1
    assert {(run.project, run.display_name, run.run_group, run.entity) for run in runs} == {("p", "n", "g", "e")}
    assert values(runs[0].config.update)["seed"] == 7
    history = [values(record.item) for record in offline_records(tmp_path, "history")]
    assert [(row["_step"], row["loss"]) for row in history] == losses(rows(1, 5) + rows(6, 7, 0.5) + rows(8, 10))
    summaries = [values(record.update) for record in offline_records(tmp_path, "summary")]
    assert "Once" in [summary.get("sample") for summary in summaries]


def test_every_host_is_a_run_in_one_group(tmp_path, monkeypatch, wandb):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for rank in (0, 1):
        start(tmp_path / "mine", [], rows(1, 1), to=("wandb",), every_host=True, rank=rank)
    runs = {run.run_id: (run.run_group, run.display_name) for run in offline_records(tmp_path / "mine", "run")}
    assert sorted(runs.values()) == [("mine", "mine-0"), ("mine", "mine-1")]


@contextlib.contextmanager
def serving_wandb():
    """As much of a W&B server as the client needs to create, stream and resume a run. Gives each run's history.

    A run whose history is set to None is deleted.
    """
    histories = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = json.loads(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)
            if (
                "upsertBucket" in request.get("query", "")
                and histories.get(request["variables"].get("name"), 0) is None
            ):
                return self.send_error(409, "run was previously created and deleted; try a new run id")
            if self.path.endswith("/file_stream"):
                lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
                histories[self.path.split("/")[-2]] += lines
            answer = json.dumps({"data": self.answer(request.get("query", ""), request.get("variables"))}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        def answer(self, query, variables):
            project = {"id": "1", "name": "jaxlm", "entity": {"id": "1", "name": "e"}}
            if "upsertBucket" in query:
                histories.setdefault(name := variables.get("name") or variables["id"], [])
                return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
            if "historyTail" in query and (lines := histories.get(variables["name"])):
                counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
                tails = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "summaryMetrics": lines[-1]}
                run = {"name": variables["name"], "config": "{}", "wandbConfig": '{"t": 1}', **counts, **tails}
                return {"model": project | {"bucket": run}}
            if "createRunFiles" in query:
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
            return {"viewer": {"id": "1", "entity": "e"}, "serverInfo": {"features": []}}

        def log_message(self, *message):
            pass

    with _serving(Handler) as address:
        yield f"http://{address}", histories


def test_wandb_online_gets_what_its_server_lacks(tmp_path, monkeypatch, wandb):
    monkeypatch.setenv("WANDB_API_KEY", key := "5ec" * 13 + "0")
    with serving_wandb() as (host, histories):
        start(tmp_path, [], rows(1, 3), to=("wandb",), host=host)
        start(tmp_path, rows(1, 5), rows(6, 7), to=("wandb",), host=host)
        start(tmp_path, rows(1, 5), rows(6, 8, 0.5), to=("wandb",), host=host)
    (history,) = histories.values()
    assert losses(map(json.loads, history)) == losses(rows(1, 7) + rows(8, 8, 0.5))
    assert key not in "".join(history)


def test_wandb_online_is_tried_again_after_it_refused_a_run(tmp_path, monkeypatch, wandb, caplog):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    (tmp_path / "trackers").mkdir()
    (tmp_path / "trackers/wandb-0.id").write_text("mine")
    with serving_wandb() as (host, histories), trackers(tmp_path, to=("wandb",), host=host) as tracking:
        histories["mine"] = ["not JSON"]
        tracking.rewind(2, rows(1, 2))
        wait_until(lambda: "cannot log to wandb" in caplog.text or "W&B run:" in caplog.text)
        assert "cannot log to wandb" in caplog.text
        histories["mine"] = ['{"_step": 1, "step": 1, "loss": 1.0}']
    assert losses(map(json.loads, histories["mine"])) == losses(rows(1, 2))


def test_wandb_without_a_key_says_how_to_get_one(tmp_path, wandb, caplog):
    start(tmp_path, [], rows(1, 2), to=("wandb", "tensorboard"))
    assert "no API key; run `wandb login`" in caplog.text
    assert scalars(tensorboard(tmp_path)) == losses(rows(1, 2))


def test_mlflow_has_one_run_and_one_record_a_step(tmp_path, nobody, monkeypatch, caplog):
    mlflow = client("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:secret@{nobody}")
    start(tmp_path, [], rows(1, 2), to=("mlflow",))
    assert "cannot log to mlflow" in caplog.text
    assert not [record for record in caplog.records if record.name.startswith("jaxlm") and "secret" in record.message]

    options = {"to": ("mlflow",), "host": f"sqlite:///{tmp_path}/mlflow.db", "project": "p", "name": "n", "group": "g"}
    start(tmp_path, rows(1, 2), rows(3, 600), seed=7, **options)
    reader = mlflow.MlflowClient(options["host"])

    def only_run():
        (run,) = reader.search_runs([reader.get_experiment_by_name("p").experiment_id])
        return run

    with trackers(tmp_path, seed=8, **options) as tracking:
        tracking.rewind(598, rows(1, 598))
        for row in rows(599, 602, 0.5):
            tracking.add(row)
        wait_until(lambda: only_run().data.metrics["step"] == 602)
        assert only_run().info.status == "RUNNING"
        tracking.rewind(600, rows(1, 598) + rows(599, 600, 0.5))
        for row in rows(601, 603, 0.25):
            tracking.add(row)
        tracking.add_text("sample", 603, "Once")

    run = only_run()
    history = sorted((point.step, point.value) for point in reader.get_metric_history(run.info.run_id, "loss"))
    assert history == losses(rows(1, 600) + rows(601, 602, 0.5) + rows(603, 603, 0.25))
    assert (run.info.run_name, run.info.status, run.data.tags["group"]) == ("n", "FINISHED", "g")
    assert (run.data.params["seed"], run.data.tags["seed"]) == ("7", "8")
    assert [path.read_text() for path in tmp_path.glob("mlruns/**/sample/603.txt")] == ["Once"]


def test_a_new_column_reaches_wandb(tmp_path, monkeypatch, wandb):
    monkeypatch.setenv("WANDB_MODE", "offline")
    expected = log_a_new_column(tmp_path, to=("wandb",))
    history = [values(record.item) for record in offline_records(tmp_path, "history")]
    assert [(row["_step"], row["z_loss"]) for row in history if "z_loss" in row] == expected


def test_a_new_column_reaches_mlflow(tmp_path):
    reader = client("mlflow").MlflowClient(host := f"sqlite:///{tmp_path}/mlflow.db")
    expected = log_a_new_column(tmp_path, to=("mlflow",), host=host, project="p")
    (run,) = reader.search_runs([reader.get_experiment_by_name("p").experiment_id])
    history = reader.get_metric_history(run.info.run_id, "z_loss")
    assert sorted((point.step, point.value) for point in history) == expected


def test_a_wandb_run_that_was_deleted_is_made_anew(tmp_path, monkeypatch, wandb, caplog):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    (tmp_path / "metrics.jsonl").write_bytes(jsonl(rows(1, 4)))
    with serving_wandb() as (host, histories):
        start(tmp_path, [], rows(1, 3), to=("wandb",), host=host)
        histories[deleted := next(iter(histories))] = None
        start(tmp_path, rows(3, 3), rows(4, 4), to=("wandb",), host=host)
        start(tmp_path, rows(4, 4), rows(5, 5), to=("wandb",), host=host)
    (history,) = filter(None, histories.values())
    assert losses(map(json.loads, history)) == losses(rows(1, 5))
    assert caplog.text.count(f"W&B has no run {deleted}") == 1


@pytest.mark.parametrize(("deleted", "project"), [("run", "p"), ("experiment", "p-2")])
def test_what_was_deleted_in_mlflow_is_made_anew(tmp_path, deleted, project):
    options = {"to": ("mlflow",), "host": f"sqlite:///{tmp_path}/mlflow.db", "project": "p"}
    reader = client("mlflow").MlflowClient(options["host"])
    experiment = reader.create_experiment("p")
    (tmp_path / "metrics.jsonl").write_bytes(jsonl(rows(1, 4)))
    with trackers(tmp_path, **options) as tracking:
        tracking.rewind(3, rows(1, 3))
        wait_until(lambda: reader.search_runs([experiment], "metrics.step = 3"))
        if deleted == "run":
            reader.delete_run(reader.search_runs([experiment])[0].info.run_id)
        else:
            reader.delete_experiment(experiment)
        tracking.add(*rows(4, 4))
    start(tmp_path, rows(4, 4), rows(5, 5), **options)
    (run,) = reader.search_runs([reader.get_experiment_by_name(project).experiment_id])
    history = sorted((point.step, point.value) for point in reader.get_metric_history(run.info.run_id, "loss"))
    assert history == losses(rows(1, 5))


def test_a_process_ends_although_the_server_never_answers(tmp_path):
    client("wandb"), client("mlflow")
    code = """
import socket
silent = {name: socket.create_server(("127.0.0.1", 0)) for name in ("wandb", "mlflow")}
for name, server in silent.items():
    tracking = trackers(".", to=(name,), host=f"http://127.0.0.1:{server.getsockname()[1]}")
    tracking.rewind(2, rows(1, 2))
    tracking.close(0)
    server.settimeout(200)
    server.accept()[0].detach()
"""
    # This also waits for W&B's own process, which shares the output.
    result = in_a_process(code, WANDB_API_KEY="0" * 40)
    assert result.stderr.count("did not answer in time") == 2


def test_files_and_the_report_work_in_a_bucket(tmp_path):
    code = """
from jaxlm.cli import main
from jaxlm.monitor.records import Records
start("gs://bucket/run", [], rows(1, 5), to=("tensorboard", "csv"))
start("gs://bucket/run", rows(1, 3), rows(4, 4, 0.5), to=("tensorboard", "csv"))
records = Records("gs://bucket/run")
records.add_metrics({"step": 4, "loss": 4.5})
records.add_event("sample", step=4, text="Once upon a bucket")
assert main(["report", "gs://bucket/run", "--out", "gs://bucket/report.html"]) == 0
"""
    with serving_bucket(tmp_path) as bucket:
        in_a_process(code, **bucket.environment)
        for name in bucket.names():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(bucket.read(name))
    assert scalars(tensorboard(tmp_path / "run")) == losses(rows(1, 3) + rows(4, 4, 0.5))
    assert (tmp_path / "run/metrics.csv").read_text() == "step,loss,mfu\n1,1.0,\n2,2.0,\n3,3.0,\n4,4.5,\n"
    assert "Once upon a bucket" in (tmp_path / "report.html").read_text()
