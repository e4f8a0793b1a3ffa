"""A Cloud TPU pod through gcloud: its queued resource, its hosts, and the log that it keeps in the bucket."""

import json
import logging
import re
import shlex
import subprocess
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from jaxlm.errors import InputError, JaxlmError

log = logging.getLogger(__name__)

# By family: the runtime for JAX, and how many of the units in an accelerator's name make one JAX device.
_FAMILIES = {
    "v4": ("tpu-ubuntu2204-base", 2),
    "v5litepod": ("v2-alpha-tpuv5-lite", 1),
    "v5p": ("v2-alpha-tpuv5", 2),
    "v6e": ("v2-alpha-tpuv6e", 1),
}
_LABEL, _KEPT_LABEL = "jaxlm-pod", "jaxlm-kept"
_RESOURCES, _NODES = ("compute", "tpus", "queued-resources"), ("compute", "tpus", "tpu-vm")
_ABSENT = re.compile(r"NOT_FOUND|not found: 404|matched no objects")
_IDLE_MINUTES = 30
# Every host runs this as it boots, and deletes an idle pod. A pod is idle if it was granted or rebooted with no
# launcher attached. It writes its uid to the bucket first, since to the API this deletion looks like a person's.
_IDLE_WATCH = """#!/bin/sh
(
  idle=0
  while sleep 60; do
    if pgrep -f '[j]axlm-{uid}'; then idle=0; else idle=$((idle + 1)); fi
    if [ $idle -ge {minutes} ]; then
      note=$(mktemp) && echo {uid} >"$note" && timeout 120 gcloud storage cp "$note" {note_url}
      {delete} && exit
    fi
  done
) >/dev/null 2>&1 &
"""


class GcloudError(JaxlmError):
    pass


@dataclass(frozen=True)
class PodRequest:
    """The pod that a launch asks for."""

    accelerator: str  # as the API spells it
    slices: int
    spot: bool
    keep: bool
    options: Sequence[str]  # more options of `queued-resources create`, without their dashes

    @property
    def runtime(self) -> str:
        return _FAMILIES[self.accelerator.partition("-")[0]][0]

    @property
    def devices(self) -> int:
        family, _, size = self.accelerator.partition("-")
        return self.slices * int(size) // _FAMILIES[family][1]


def accelerator_type(name: str) -> str:
    family, _, size = name.lower().replace("v5e-", "v5litepod-").partition("-")
    if family not in _FAMILIES or not re.fullmatch("[1-9][0-9]*", size) or int(size) % _FAMILIES[family][1]:
        raise InputError(f"--accelerator must be a v4, v5e, v5p or v6e with its size, such as v6e-16, not {name!r}")
    return f"{family}-{size}"


@dataclass(frozen=True)
class QueuedResource:
    """A queued resource that jaxlm created."""

    uid: str  # distinguishes it from earlier and later resources of the same name
    out_dir: str
    accelerator: str
    nodes: Sequence[str]  # one for each slice
    has_external_ips: bool
    is_kept: bool  # so it has no idle watch
    state: str
    by_user: bool = False  # an API call, and not Google, took its nodes away
    failure: str = ""

    @property
    def home(self) -> str:
        """Its folder on every host."""
        return f"jaxlm-{self.uid}"

    @property
    def summary(self) -> str:
        return f"{len(self.nodes)} x {self.accelerator}, for {self.out_dir}"

    @property
    def is_lost(self) -> bool:
        return self.state in ("SUSPENDING", "SUSPENDED", "FAILED")

    @property
    def is_deleted(self) -> bool:
        """By an API call, and not by Google. It may not be gone yet."""
        return self.state == "DELETING" or (self.by_user and self.is_lost)


@dataclass(frozen=True)
class PodLog:
    """The first and the last lines of the controller's log. See tpu_controller.sh."""

    lines: dict[int, str]  # by number
    uid: str = ""
    launch: str = ""
    digest: str = ""  # see `run_digest`
    code: int | None = None  # the exit code, once the run has ended

    @classmethod
    def parse(cls, text: str) -> Self:
        lines = {int(number): line for number, line in re.findall(r"^(\d+):(.*)", text, re.MULTILINE)}
        if not (heading := re.fullmatch(r"Pod (\w+), launch (\S+), config (\w+)", lines.get(1, ""))):
            return cls({})
        ending = re.search(r"^ended (\d+)$", text, re.MULTILINE)
        return cls(lines, heading[1], heading[2], heading[3], int(ending[1]) if ending else None)


@dataclass(frozen=True)
class Pod:
    name: str
    zone: str
    project: str | None = None
    dry_run: bool = False  # print each command in place of running it

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]([a-z0-9-]{0,48}[a-z0-9])?", self.name):
            raise InputError(
                f"--name takes up to 50 lowercase letters, digits and dashes, and starts with a letter; "
                f"it is {self.name!r}"
            )
        if not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", self.zone):
            raise InputError(f"--zone must be a zone such as us-east5-b, not {self.zone!r}")

    @property
    def location(self) -> list[str]:
        return [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]

    def find(self) -> QueuedResource | None:
        """Refuses a resource that jaxlm did not create, so that no other method can change or delete it."""
        if not (answer := self._gcloud(*_RESOURCES, "describe", self.name, *self.location, "--format=json", absent="")):
            return None
        found = json.loads(answer)
        spec, state = found["tpu"]["nodeSpec"][0], found.get("state", {})
        node = spec["node"]
        if _LABEL not in node.get("labels", {}):
            raise InputError(f"{self.name} exists in {self.zone}, and jaxlm did not create it; choose another --name")
        return QueuedResource(
            node["labels"][_LABEL],
            node["description"],
            node["acceleratorType"],
            self._nodes(spec.get("multisliceParams", {}).get("nodeCount", 1)),
            node.get("networkConfig", {}).get("enableExternalIps", False),
            _KEPT_LABEL in node["labels"],
            state.get("state", "CREATING"),
            state.get("stateInitiator") == "USER",
            state.get("failedData", {}).get("error", {}).get("message", ""),
        )

    def create(self, request: PodRequest, out_dir: str) -> QueuedResource:
        uid = uuid.uuid4().hex[:12]
        labels = f"{_LABEL}={uid}" + (f",{_KEPT_LABEL}=true" if request.keep else "")
        # The last of a repeated option wins: the user may choose another runtime, and override nothing else.
        flags = [f"--runtime-version={request.runtime}", *(f"--{option}" for option in request.options)]
        flags += [f"--accelerator-type={request.accelerator}"]
        flags += [f"--node-count={request.slices}" if request.slices > 1 else f"--node-id={self.name}"]
        flags += [f"--labels={labels}", f"--description={out_dir}", *(["--spot"] if request.spot else [])]
        with tempfile.NamedTemporaryFile("w", suffix=".sh") as script:
            if not request.keep:
                delete = shlex.join(["gcloud", *self._deletion, "--async", "--quiet"])
                note_url = shlex.quote(self._idle_note_url(out_dir))
                watch = _IDLE_WATCH.format(uid=uid, minutes=_IDLE_MINUTES, note_url=note_url, delete=delete)
                print(watch, file=script, flush=True)
                flags.append(f"--metadata-from-file=startup-script={script.name}")
            self._gcloud(*_RESOURCES, "create", self.name, *flags, *self.location)
        nodes, is_public = self._nodes(request.slices), "internal-ips" not in request.options
        return QueuedResource(uid, out_dir, request.accelerator, nodes, is_public, request.keep, "CREATING")

    def delete(self) -> None:
        self._gcloud(*self._deletion, absent="")

    def describe_node(self, node: str) -> dict[str, Any]:
        return json.loads(self._gcloud(*_NODES, "describe", node, *self.location, "--format=json") or "{}")

    def host_addresses(self, resource: QueuedResource) -> list[list[str]]:
        """The internal IP addresses of each slice's hosts."""
        nodes = map(self.describe_node, resource.nodes)
        # A host has one endpoint on each of its networks.
        endpoints = [node["networkEndpoints"][:: len(node.get("networkConfigs", ())) or 1] for node in nodes]
        return [[endpoint["ipAddress"] for endpoint in hosts] for hosts in endpoints]

    def unhealthy_states(self, resource: QueuedResource) -> set[str]:
        """Any bad `state` or `health` of its slices. The queued resource stays ACTIVE through all of them."""
        nodes = map(self.describe_node, resource.nodes)
        found = {node[field] for node in nodes for field in ("state", "health") if field in node}
        return found - {"READY", "HEALTHY", "HEALTH_UNSPECIFIED"}

    def has_deleted_itself(self, resource: QueuedResource) -> bool:
        """Whether its idle watch deleted it, as happens during long maintenance."""
        note = self._gcloud("storage", "cat", self._idle_note_url(resource.out_dir), absent="")
        return note.strip() == resource.uid

    def run(self, resource: QueuedResource, command: str, everywhere: bool = False) -> str:
        """On the first host, or on all. The command must be idempotent: gcloud runs it again when ssh fails."""
        # Node by node, since `queued-resources ssh` can succeed without having reached any.
        flags = [*self._ssh_flags(resource), f"--worker={'all' if everywhere else 0}", f"--command={command}"]
        return "".join(
            self._gcloud(*_NODES, "ssh", node, *flags) for node in resource.nodes[: None if everywhere else 1]
        )

    def copy(self, resource: QueuedResource, file: str, destination: str) -> None:
        """To the first host."""
        self._gcloud(
            *_NODES, "scp", file, f"{resource.nodes[0]}:{destination}", *self._ssh_flags(resource), "--worker=0"
        )

    def log_url(self, out_dir: str) -> str:
        return f"{out_dir}/launch/{self.name}.log"

    def read_log(self, out_dir: str) -> PodLog:
        return PodLog.parse(self._gcloud("storage", "cat", self.log_url(out_dir), absent=""))

    def check_bucket(self, out_dir: str) -> None:
        """Refuses a bucket in another region, where every checkpoint would be slow and billed as network egress."""
        bucket, region = "/".join(out_dir.split("/")[:3]), self.zone.rpartition("-")[0]
        found = json.loads(self._gcloud("storage", "buckets", "describe", bucket, "--format=json", absent="") or "{}")
        if (location := found.get("location", "").lower()) != region and not self.dry_run:
            fault = f"is in {location}, and the pod in {region}" if found else "does not exist"
            raise InputError(f"{bucket} {fault}; make one with `gcloud storage buckets create --location={region}`")
        if seconds := int((found.get("soft_delete_policy") or {}).get("retentionDurationSeconds", 0)):
            log.warning(
                f"{bucket} has soft delete, so every deleted checkpoint and every earlier version of a log is billed "
                f"for {seconds / 86400:g} days more; turn it off with "
                f"`gcloud storage buckets update {bucket} --clear-soft-delete`"
            )

    @property
    def _deletion(self) -> list[str]:
        return [*_RESOURCES, "delete", self.name, *self.location, "--force"]

    def _idle_note_url(self, out_dir: str) -> str:
        return f"{out_dir}/launch/{self.name}.idle"

    def _nodes(self, slices: int) -> list[str]:
        return [f"{self.name}-{number}" for number in range(slices)] if slices > 1 else [self.name]

    def _ssh_flags(self, resource: QueuedResource) -> list[str]:
        return [*self.location, *([] if resource.has_external_ips else ["--internal-ip"])]

    def _gcloud(self, *arguments: str, absent: str | None = None) -> str:
        """Its output; or `absent`, if that is given and what the command names does not exist."""
        command = ["gcloud", *arguments, "--quiet"]
        if self.dry_run:
            print(shlex.join(command))
            return ""
        try:
            answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        except FileNotFoundError:
            raise InputError("cannot find gcloud; install the Google Cloud CLI, and run `gcloud auth login`") from None
        if not answer.returncode:
            return answer.stdout.decode(errors="replace")
        message = answer.stderr.decode(errors="replace").strip()
        if absent is not None and _ABSENT.search(message):
            return absent
        raise GcloudError(message[-2000:])
