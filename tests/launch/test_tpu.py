"""`jaxlm launch tpu`, with the real gcloud against a fake API and the storage emulator."""

import json
import os
import re
import signal
import stat
import subprocess
import uuid
from pathlib import Path
from unittest.mock import Mock

import pytest

from jaxlm.config.fields import override
from jaxlm.config.loading import load_config
from jaxlm.config.user_code import UserCode
from jaxlm.launch import tpu_supervisor
from jaxlm.launch.tpu_pod import _IDLE_WATCH
from tests.launch.cloud import serving_cloud
from tests.launch.launching import AWKWARD, SECRET, launches, own_optimizer, program, wait_for  # noqa: F401
from tests.support import ROOT, config_file

pytestmark = pytest.mark.services

POD = ["--name", "pod", "--zone", "us-east5-b", "--project", "project"]
TINY = ["--config", "tiny", "--out_dir", "gs://bucket/run", "--train.batch_size", "16"]
STAND_IN = ["tpu", *POD, "--env", "PYTHONPATH", "--accelerator"]


@pytest.fixture
def cloud(launches, tmp_path, monkeypatch):  # noqa: F811
    from gcp_storage_emulator import server

    from tests.data.servers import serving_bucket

    def read_data(request, query, read=server._read_data):
        """gcloud puts an upload's boundary in single quotes, which Google takes and the emulator does not."""
        if kind := request.headers["Content-Type"]:
            request.headers.replace_header("Content-Type", kind.replace("'", '"'))
        return read(request, query)

    monkeypatch.setattr(server, "_read_data", read_data)
    program("gcloud")
    with (
        serving_bucket(tmp_path / "gcloud") as bucket,
        serving_cloud(launches.folder / "cloud", bucket, os.environ["PATH"]) as own,
    ):
        bucket.storage.get_bucket("bucket")["location"] = "US-EAST5"
        launches.environment |= own.environment
        own.bucket, own.launches = bucket, launches
        yield own


def node_of(resource):
    return resource["tpu"]["nodeSpec"][0]["node"]


@pytest.mark.exhaustive
def test_create_train_preempt_recreate_resume_and_delete(cloud, config, text_file):
    cloud.bucket.write("text.jsonl", text_file.read_bytes())
    places = {"out_dir": "gs://bucket/run", "data.train": "gs://bucket/text.jsonl", "resume": "never"}
    config = override(config, places | {"train.batch_size": 16, "checkpoint.every": 3, "log.to": ()})

    def preempt_at_the_last_save(method, path):
        if "run/checkpoints/6" in path and not cloud.deleted:
            cloud.preempt("pod")

    cloud.bucket.fails = preempt_at_the_last_save
    path = config_file(config, cloud.launches.folder / "config.py")
    command = ["tpu", *POD, "--accelerator", "v6e-16", "--spot", "--", "--config", path]
    command += ["--optim.name", own_optimizer(cloud.launches.folder)[0]]
    output = cloud.launches.run(*command, really_train=True)

    for line in ("pod is WAITING_FOR_RESOURCES", "pod was preempted", "2 of 2 workers started", "step 6/6"):
        assert line in output
    assert len(cloud.created) == len(cloud.deleted) == 2
    assert all("spot" in each and node_of(each)["runtimeVersion"] == "v2-alpha-tpuv6e" for each in cloud.created)
    events, metrics = (
        [json.loads(line) for line in cloud.bucket.read(f"run/{name}.jsonl").splitlines()]
        for name in ("events", "metrics")
    )
    assert [event["step"] for event in events if event["event"] in ("started", "resumed")] == [0, 3]
    assert [row["step"] for row in metrics if "loss" in row] == [1, 2, 3, 4, 5, 6]
    assert not [name for name in cloud.bucket.names() if SECRET.encode() in cloud.bucket.read(name)]

    assert "has finished" in cloud.launches.run(*command)
    assert len(cloud.created) == 2


@pytest.mark.exhaustive
def test_two_slices_start_once_despite_ssh_then_detach_attach_and_stop(cloud):
    launches, training = cloud.launches, [*TINY, "--eval.prompt", AWKWARD]  # noqa: F811
    command = [*STAND_IN, "v6e-8", "--slices", "2", "--", *training]
    cloud.states = ["ACTIVE"]
    (cloud.folder / "cut-ssh").touch()
    first = launches.start(*command)
    wait_for(lambda: "worker 0 is training" in first.output() or first.poll() is not None)
    first.send_signal(signal.SIGINT)
    assert "detached" in launches.finish(first, 75)
    assert not (cloud.folder / "cut-ssh").exists()

    workers = launches.started(2)
    for number, worker in enumerate(workers):
        shipped, variables = Path(worker["folder"]), worker["environment"]
        assert shipped.is_relative_to(cloud.folder / f"host-{number + 1}")
        assert load_config(str(shipped / "config.py")) == load_config("tiny", training[2:])
        assert (shipped / "jaxlm/train.py").read_bytes() == (ROOT / "jaxlm/train.py").read_bytes()
        assert (variables["HF_TOKEN"], variables["JAXLM_ACCELERATOR"]) == (SECRET, "TPU")
        multislice = (variables[f"MEGASCALE_{name}"] for name in ("COORDINATOR_ADDRESS", "NUM_SLICES", "SLICE_ID"))
        assert tuple(multislice) == ("127.0.0.1", "2", str(number))
    launches.assert_secret_is_kept("pod.json")
    (private,) = cloud.folder.rglob("pod.json")
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    assert SECRET not in json.dumps(cloud.created)

    assert "other settings" in launches.run(*command, "--seed", "1", code=2)
    assert "pod is ACTIVE: 2 x v6e-8, for gs://bucket/run" in launches.run("tpu", "status", *POD)
    assert "2 of 2 workers started" in launches.run("tpu", "logs", *POD)
    assert launches.run("tpu", "logs", *POD, "--rank", "1") == "worker 1 is training\n"
    second = launches.start(*command)
    wait_for(lambda: "worker 0 is training" in second.output())
    launches.run("tpu", "stop", *POD)
    assert "ended with code 75" in launches.finish(second, 75)
    assert [len(launches.notes(event)) for event in ("started", "saved")] == [2, 2]
    assert len(cloud.created) == len(cloud.deleted) == 1


@pytest.mark.exhaustive
def test_after_a_failed_install_the_pod_deletes_itself_with_no_launcher(cloud):
    cloud.states = ["ACTIVE"]
    (cloud.folder / "full-host-2").touch()
    launch = cloud.launches.start(*STAND_IN, "v6e-16", "--", *TINY)
    wait_for(lambda: list(cloud.folder.glob("host-1/*/current")) or launch.poll() is not None)
    launch.kill()
    wait_for(lambda: cloud.deleted)
    log = cloud.bucket.read("run/launch/pod.log").decode()
    assert "The install failed on 127.0.0.2" in log
    assert "No space left on device" in log
    assert "127.0.0.1" not in log
    assert log.endswith("ended 1\n")
    assert not cloud.launches.notes("started")


@pytest.mark.exhaustive
def test_a_kept_pod_outlives_its_run_and_out_of_memory_is_not_retried(cloud):
    cloud.states = ["ACTIVE"]
    cloud.launches.tell_to_exit(4)
    assert "is kept" in cloud.launches.run(*STAND_IN, "v6e-8", "--keep", "--", *TINY, code=4)
    assert (len(cloud.created), len(cloud.launches.notes("started")), cloud.deleted) == (1, 1, [])
    assert "startup-script" not in json.dumps(cloud.created)
    assert "created with --keep" in cloud.launches.run(*STAND_IN, "v6e-8", "--", *TINY, code=2)


def test_a_pod_that_is_granted_after_its_launcher_died_deletes_itself(cloud, tmp_path):
    cloud.states = []
    launch = cloud.launches.start(*STAND_IN, "v6e-8", "--", *TINY)
    wait_for(lambda: cloud.created)
    launch.kill()
    (tmp_path / "boot.sh").write_text(
        'sleep() { echo "$1" >>slept; }\n' + node_of(cloud.created[0])["metadata"]["startup-script"]
    )
    subprocess.run(["sh", "boot.sh"], cwd=tmp_path, env=os.environ | cloud.launches.environment, check=True)
    wait_for(lambda: cloud.deleted)
    assert sum(map(int, (tmp_path / "slept").read_text().split())) == 30 * 60
    assert cloud.bucket.read("run/launch/pod.idle").decode().strip() == node_of(cloud.created[0])["labels"]["jaxlm-pod"]


def test_the_idle_watch_spares_a_host_that_runs_only_an_agent(tmp_path, monkeypatch):
    token = uuid.uuid4().hex
    shared, python = tmp_path / f"jaxlm-{token}/launch/shared", tmp_path / f"jaxlm-{token}/venv/bin/python"
    shared.mkdir(parents=True)
    python.parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\necho up\nread order\n")
    python.chmod(0o755)
    config_file(load_config("tiny"), shared / "config.py")
    monkeypatch.chdir(shared)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tpu_supervisor, "Supervisor", supervisor := Mock())
    tpu_supervisor.supervise([["127.0.0.1"]], ["ssh"], {}, 0, False, UserCode().to_json())
    assert supervisor.call_args.args[2].outage_seconds == 3600
    (slot,) = supervisor.call_args.args[1]

    def is_deleted_within_three_minutes():
        watch = _IDLE_WATCH.format(uid=token, minutes=2, note_url="nowhere", delete="touch deleted")
        script = f"sleep() {{ [ $((ticks += 1)) -le 3 ]; }}\ntimeout() {{ false; }}\n{watch}wait\n"
        subprocess.run(["sh"], input=script, text=True, cwd=tmp_path, check=True)
        return (tmp_path / "deleted").exists()

    on_the_host = ["sh", "-c", slot.agent[-1]]
    with subprocess.Popen(on_the_host, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        assert agent.stdout.readline() == b"up\n"
        assert not is_deleted_within_three_minutes()
    assert is_deleted_within_three_minutes()


def test_nothing_is_left_behind_without_quota_or_capacity(cloud):
    command = [*STAND_IN, "v6e-8", "--", *TINY]
    cloud.has_quota = False
    assert "Quota limit" in cloud.launches.run(*command, code=1)
    cloud.has_quota, cloud.states = True, ["FAILED"]
    assert "no more capacity" in cloud.launches.run(*command, code=1)
    assert (len(cloud.created), cloud.resources) == (1, {})


def test_a_wrong_bucket_or_another_owners_pod_is_refused(cloud):
    command = [*STAND_IN, "v6e-8", "--", *TINY]
    cloud.bucket.storage.get_bucket("bucket")["softDeletePolicy"] = {"retentionDurationSeconds": "604800"}
    spec = {"nodeId": "pod", "node": {"acceleratorType": "v6e-8"}}
    cloud.resources["pod"] = {"tpu": {"nodeSpec": [spec]}, "state": {"state": "SUSPENDED"}}
    assert re.search(r"--clear-soft-delete`\n.*jaxlm did not create it", cloud.launches.run(*command, code=2))
    assert "jaxlm did not create it" in cloud.launches.run("tpu", "stop", *POD, code=2)
    assert "gs://other does not exist" in cloud.launches.run(*command, "--out_dir", "gs://other/run", code=2)
    cloud.bucket.storage.get_bucket("bucket")["location"] = "US"
    assert "is in us, and the pod in us-east5" in cloud.launches.run(*command, code=2)
    assert cloud.created == cloud.deleted == []
