"""What the TPU launcher does when Google takes a pod away, with a stand-in for gcloud."""

import dataclasses
import json
from unittest.mock import Mock

import pytest

from jaxlm.config.loading import load_config
from jaxlm.errors import Interrupted, JaxlmError
from jaxlm.launch import tpu
from jaxlm.launch.supervisor import Job
from jaxlm.launch.tpu_bundle import problems
from jaxlm.launch.tpu_pod import GcloudError, Pod, PodLog, PodRequest, QueuedResource

MAINTENANCE = {"health": "UNHEALTHY_MAINTENANCE"}
FLAGS = ["--out_dir", "gs://bucket/run"]


class Cloud:
    """Each look at the first pod applies the next of `changes`. The run finishes on any later pod."""

    def __init__(self, changes):
        self.changes, self.created, self.resource = list(changes), 0, None
        self.health, self.is_reachable, self.idle_note, self.log = "HEALTHY", True, "", PodLog({})

    def create(self, request, out_dir):
        self.created += 1
        self.resource = QueuedResource(
            f"pod{self.created}", out_dir, request.accelerator, ["pod"], True, False, "ACTIVE"
        )
        if self.created > 1:
            self.changes, self.health, self.is_reachable = [], "HEALTHY", True
        return self.resource

    def find(self):
        if self.resource and self.created == 1:
            assert self.changes, "the launcher waits for ever"
            vars(self).update(self.changes.pop(0))
        return self.resource

    def delete(self):
        self.resource = None

    def gcloud(self, *arguments, absent=None):
        if "describe" in arguments:
            return json.dumps({"state": "READY", "health": self.health})
        if arguments[:2] == ("storage", "cat"):
            return self.idle_note
        raise GcloudError("Connection refused")

    def deploy(self, resource):
        if not self.is_reachable:
            raise GcloudError("Connection refused")
        self.log = PodLog({}, resource.uid, f"launch{self.created}", code=0 if self.created > 1 else None)


def launcher_for(spot, *flags):
    request = PodRequest("v6e-8", 1, spot, False, [])
    return tpu.TpuLauncher(Pod("pod", "us-east5-b"), request, Job(load_config("tiny", [*FLAGS, *flags]), []), {}, 5)


@pytest.fixture
def pods_used(monkeypatch):
    def run(*changes, spot=False):
        cloud = Cloud(changes)
        for name in ("create", "find", "delete"):
            monkeypatch.setattr(Pod, name, getattr(cloud, name))
        monkeypatch.setattr(Pod, "_gcloud", cloud.gcloud)
        monkeypatch.setattr(Pod, "read_log", lambda *_: cloud.log)
        monkeypatch.setattr(tpu.TpuLauncher, "_deploy", cloud.deploy)
        launcher_for(spot).run()
        assert cloud.resource is None
        return cloud.created

    monkeypatch.setattr(Pod, "check_bucket", Mock())
    monkeypatch.setattr(tpu, "shared_files", Mock())
    monkeypatch.setattr(tpu, "_POLL_SECONDS", 0)
    monkeypatch.setattr(tpu, "_QUIET_POLLS", 1)
    return run


@pytest.mark.parametrize(
    ("spot", "flags", "seconds"),
    [(True, [], 600), (True, ["--checkpoint.every_seconds", "90"], 90), (False, [], None)],
)
def test_a_spot_pod_saves_by_the_clock(tmp_path, spot, flags, seconds):
    (tmp_path / "config.py").write_bytes(launcher_for(spot, *flags)._files["config.py"])
    assert load_config(str(tmp_path / "config.py")).checkpoint.every_seconds == seconds


@pytest.mark.parametrize("start", [[{}], [{"is_reachable": False}]], ids=["while training", "from birth"])
def test_maintenance_replaces_a_spot_pod_and_is_waited_out_on_another(pods_used, caplog, start):
    outage = [*start, MAINTENANCE, *[{}] * 10]
    assert pods_used(*outage, spot=True) == 2
    assert "pod is UNHEALTHY_MAINTENANCE" in caplog.text
    finished = {"health": "HEALTHY", "log": PodLog({}, "pod1", "launch1", code=0)}
    assert pods_used(*outage, finished, {}, {}) == 1


def test_a_healthy_pod_that_cannot_be_reached_is_given_up(pods_used):
    with pytest.raises(JaxlmError, match="did not start on pod in 3 tries"):
        pods_used({"is_reachable": False}, *[{}] * 10, spot=True)


@pytest.mark.parametrize("is_seen_leaving", [False, True])
def test_a_pod_that_deleted_itself_is_asked_for_again_and_one_that_a_person_deleted_is_not(pods_used, is_seen_leaving):
    leaving = QueuedResource("pod1", "gs://bucket/run", "v6e-8", ["pod"], True, False, "SUSPENDING", by_user=True)
    states = [leaving, dataclasses.replace(leaving, state="DELETING"), None] if is_seen_leaving else [None]
    deletion = [{"resource": resource} for resource in states]
    assert pods_used({}, MAINTENANCE, {"idle_note": "pod1\n"}, *deletion) == 2
    with pytest.raises(Interrupted, match="pod was deleted"):
        pods_used({}, MAINTENANCE, {"idle_note": "an earlier pod\n"}, *deletion)


@pytest.mark.parametrize("seconds", ["604800", "0", None])
def test_soft_delete_is_named_with_the_command_that_turns_it_off(monkeypatch, caplog, seconds):
    policy = {"soft_delete_policy": {"retentionDurationSeconds": seconds}} if seconds else {}
    monkeypatch.setattr(Pod, "_gcloud", Mock(return_value=json.dumps({"location": "US-EAST5"} | policy)))
    Pod("pod", "us-east5-b").check_bucket("gs://bucket/run")
    advice = "7 days more; turn it off with `gcloud storage buckets update gs://bucket --clear-soft-delete`"
    assert [advice in message for message in caplog.messages] == [True] * (seconds == "604800")


@pytest.mark.parametrize(
    ("flags", "variables", "is_refused"),
    [
        ("wandb", {"WANDB_MODE": "offline"}, True),
        ("wandb", {"WANDB_MODE": "dryrun"}, True),
        ("wandb", {}, False),
        ("csv", {"WANDB_MODE": "offline"}, False),
        ("mlflow", {}, True),
        ("mlflow", {"MLFLOW_TRACKING_URI": "file:///tmp/mlruns"}, True),
        ("mlflow", {"MLFLOW_TRACKING_URI": "mlruns"}, True),
        ("mlflow --log.host sqlite:///mine.db", {"MLFLOW_TRACKING_URI": "https://mlflow.example"}, True),
        ("mlflow", {"MLFLOW_TRACKING_URI": "databricks"}, False),
        ("mlflow --log.host https://mlflow.example", {}, False),
    ],
)
def test_a_tracker_whose_data_would_go_with_the_pod_is_refused(flags, variables, is_refused):
    config = load_config("tiny", [*FLAGS, "--log.to", *flags.split()])
    found = problems(config, PodRequest("v6e-8", 1, False, False, []), variables)
    assert ["on the pod, which is deleted" in problem for problem in found] == [True] * is_refused
