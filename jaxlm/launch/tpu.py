"""`jaxlm launch tpu` on the user's machine: request a pod, deploy the run, follow its log, and replace a lost pod.

All state is in the cloud, so a launcher can die and another can take over. `tpu_pod.py` wraps gcloud, and
`tpu_bundle.py` builds what the pod receives. On the pod, `tpu_controller.sh` installs and runs it.
"""

import contextlib
import logging
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from jaxlm.config.fields import override
from jaxlm.errors import InputError, Interrupted, JaxlmError, refuse
from jaxlm.launch.supervisor import Job
from jaxlm.launch.tpu_bundle import problems, run_digest, shared_files, write_bundle
from jaxlm.launch.tpu_pod import GcloudError, Pod, PodLog, PodRequest, QueuedResource

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 15.0
_QUIET_POLLS = 40  # polls without a new line in the log, before the launcher checks the pod's health
_REQUEST_RETRIES = 5  # for a run that has had a pod before; a new run fails at once
_DEPLOY_TRIES = _DELETE_TRIES = 3
_STOP_MINUTES = 20  # how long `stop` waits for the checkpoint
_SPOT_SAVE_SECONDS = 600  # a preemption leaves too little time to save
# States of a queued resource:
_WAITING = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING")
_UNDELETABLE = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
# States of a slice:
_GONE = {"PREEMPTED", "TERMINATED"}
_IN_MAINTENANCE = {"UNHEALTHY_MAINTENANCE", "REPAIRING"}


class PodFailure(JaxlmError):
    """The run failed on the pod, with this exit code."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class TpuLauncher:
    def __init__(self, pod: Pod, request: PodRequest, job: Job, variables: Mapping[str, str], restarts: int) -> None:
        config = job.config
        refuse(problems(config, request, variables))
        self._pod, self._request, self._config = pod, request, config
        self._variables, self._restarts = variables, restarts
        self._out_dir, self._digest = config.out_dir.rstrip("/"), run_digest(config)
        if request.spot and config.checkpoint.every_seconds is None:
            config = override(config, {"checkpoint.every_seconds": _SPOT_SAVE_SECONDS})
        self._files = shared_files(config)  # read once, so that a later edit cannot reach a recreated pod
        self._user_code = replace(job.user_code, config_files={})  # the pod gets the resolved config instead
        self._log = PodLog({})  # as last read
        self._old_launch = ""  # a launch that had ended before this command began

    def run(self) -> None:
        """Starts the run or attaches to it, and returns when it has finished."""
        self._pod.check_bucket(self._out_dir)
        resource, earlier = self._pod.find(), self._pod.read_log(self._out_dir)
        if resource:
            self._refuse_other_run(resource, earlier)
        if earlier.code == 0 and earlier.digest == self._digest and not self._config.train.max_time:
            log.info(f"This run has finished; to launch it anyway, remove {self._pod.log_url(self._out_dir)}")
            return self._release(resource)
        self._log = replace(earlier, lines={})
        if earlier.code is not None:
            self._old_launch = earlier.launch
            if resource and resource.uid == earlier.uid and resource.state != "ACTIVE":  # it is deleting itself
                _delete(self._pod, resource)
                resource = None

        failures = 0
        while True:
            resource = self._follow(resource or self._request_pod())
            if self._has_ended(resource):
                break
            _delete(self._pod, resource)
            failures = failures + 1 if resource.state == "FAILED" else 0
            if failures > self._request_retries():
                raise JaxlmError(f"the request for {self._pod.name} failed: {resource.failure}")
            what = "failed" if failures else "was idle, and deleted itself" if resource.is_deleted else "was preempted"
            log.warning(f"{self._pod.name} {what}; requesting it again")
            resource = None

        self._release(resource)
        if code := self._log.code:
            raise PodFailure(f"the run ended with code {code}; its logs are in {self._out_dir}/launch", code)

    def print_commands(self) -> None:
        """For `--dry-run`, in which the pod prints each gcloud command and runs none."""
        self._pod.check_bucket(self._out_dir)
        resource = self._pod.create(self._request, self._out_dir)
        self._pod.find()
        for node in resource.nodes:
            self._pod.describe_node(node)
        self._start_controller(resource, "LAUNCH", "bundle.tar.gz", "PUBLIC_KEY")
        self._pod.read_log(self._out_dir)
        if not self._request.keep:
            self._pod.delete()

    # 1. Get a pod.

    def _refuse_other_run(self, resource: QueuedResource, latest: PodLog) -> None:
        same_shape = (resource.accelerator, len(resource.nodes)) == (self._request.accelerator, self._request.slices)
        is_busy = latest.uid == resource.uid and latest.code is None and latest.digest != self._digest
        if resource.out_dir != self._out_dir or is_busy or not same_shape:
            raise InputError(
                f"{self._pod.name} was launched with other settings or other modules of yours, as {resource.summary}; "
                "end it with `jaxlm launch tpu stop`, or choose another --name"
            )
        if resource.is_kept != self._request.keep:
            made, remedy = ("with", "add") if resource.is_kept else ("without", "drop")
            raise InputError(
                f"{self._pod.name} was created {made} --keep, which cannot be changed; {remedy} --keep, "
                "or end it with `jaxlm launch tpu stop`"
            )

    def _request_pod(self) -> QueuedResource:
        failures = 0
        try:
            while True:
                try:
                    return self._pod.create(self._request, self._out_dir)
                except GcloudError as error:
                    if (failures := failures + 1) > self._request_retries():
                        raise
                    log.warning(f"{error}\nRequesting {self._pod.name} again")
                time.sleep(_POLL_SECONDS)
                if found := _retry_forever(self._pod.find):  # the request worked, and only its answer was lost
                    self._refuse_other_run(found, self._log)
                    return found
        except KeyboardInterrupt:
            command = " ".join(["jaxlm launch tpu stop", f"--name={self._pod.name}", *self._pod.location])
            log.warning(f"{self._pod.name} may be queued, and is billed once granted; cancel it with `{command}`")
            raise

    def _request_retries(self) -> int:
        return _REQUEST_RETRIES if self._is_resuming() else 0

    def _is_resuming(self) -> bool:
        """Whether this run was under way on an earlier pod."""
        return self._log.digest == self._digest and self._log.code is None

    # 2. Follow it, until the run ends or the pod is lost.

    def _follow(self, resource: QueuedResource) -> QueuedResource:
        """Returns the resource's last state. Ctrl-C detaches from a pod that trains, and deletes one that does not."""
        state, quiet_polls = "", 0
        try:
            while True:
                found = _retry_forever(self._pod.find)
                resource = found if found and found.uid == resource.uid else replace(resource, state="DELETING")
                if resource.state != state:
                    state = resource.state
                    log.info(f"{self._pod.name} is {state}")
                if state not in _WAITING:
                    quiet_polls = 0 if self._show_new_lines(resource) else quiet_polls + 1

                if self._has_ended(resource):
                    return resource
                if resource.is_deleted and not _retry_forever(partial(self._pod.has_deleted_itself, resource)):
                    _delete(self._pod, resource)
                    raise Interrupted(f"{self._pod.name} was deleted; run the same command to resume the run")
                if resource.is_deleted or resource.is_lost:
                    return resource
                if state == "ACTIVE" and not self._is_deployed(resource):
                    if not self._deploy_with_retries(resource):
                        return resource
                elif state == "ACTIVE" and quiet_polls >= _QUIET_POLLS:
                    quiet_polls = 0
                    if not self._redeploy_if_idle(resource):
                        return resource
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            self._show_new_lines(resource)
            if self._is_deployed(resource):
                raise Interrupted("detached: the run continues, and the same command attaches again") from None
            self._release(resource)
            raise

    def _show_new_lines(self, resource: QueuedResource) -> bool:
        """Reads the pod's log from the bucket. Returns whether it has grown."""
        earlier, self._log = self._log, _retry_forever(lambda: self._pod.read_log(self._out_dir))
        shown = max(earlier.lines, default=0) if earlier.launch == self._log.launch else 0
        lines = [line for number, line in self._log.lines.items() if number > shown and self._is_deployed(resource)]
        for line in lines:
            log.info(line)
        return bool(lines)

    def _is_deployed(self, resource: QueuedResource) -> bool:
        """Whether the log is of a launch that this command started on `resource`, or attached to."""
        return self._log.uid == resource.uid and self._log.launch != self._old_launch

    def _has_ended(self, resource: QueuedResource) -> bool:
        return self._is_deployed(resource) and self._log.code is not None

    # 3. Deploy the run when the pod becomes active, and again after a reboot.

    def _deploy_with_retries(self, resource: QueuedResource) -> bool:
        """False if the pod must be replaced. The install happens later, and the controller reports its failure."""
        for _ in range(_DEPLOY_TRIES):
            try:
                self._deploy(resource)
                return True
            except GcloudError as error:
                log.warning(f"cannot start the run on {self._pod.name}: {error}")
            time.sleep(_POLL_SECONDS)
            found = _retry_forever(self._pod.find)
            self._show_new_lines(resource)
            if not found or (found.uid, found.state) != (resource.uid, "ACTIVE") or self._is_deployed(resource):
                return True
        with contextlib.suppress(GcloudError):
            if outage := self._outage(resource):
                return not self._needs_new_pod(outage)
        self._release(resource)
        raise JaxlmError(f"the run did not start on {self._pod.name} in {_DEPLOY_TRIES} tries")

    def _redeploy_if_idle(self, resource: QueuedResource) -> bool:
        """False if the pod must be replaced."""
        try:
            if self._needs_new_pod(self._outage(resource)):
                return False
            is_idle = "idle" in self._pod.run(resource, _echo_if_idle(resource)).split()
            if is_idle and not self._show_new_lines(resource) and self._log.code is None:
                self._deploy(resource)
        except GcloudError as error:
            log.warning(f"cannot reach {self._pod.name}: {error}")
        return True

    def _outage(self, resource: QueuedResource) -> set[str]:
        """The states of preemption or maintenance that the pod's slices are in."""
        if outage := self._pod.unhealthy_states(resource) & (_GONE | _IN_MAINTENANCE):
            log.warning(f"{self._pod.name} is {' and '.join(sorted(outage))}")
        return outage

    def _needs_new_pod(self, outage: set[str]) -> bool:
        """Spot capacity does not come back from maintenance."""
        return bool(outage if self._request.spot else outage & _GONE)

    def _deploy(self, resource: QueuedResource) -> None:
        slices = self._pod.host_addresses(resource)
        launch = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}"
        ssh = ["ssh", "-i", f"~/{resource.home}/{launch}/key", "-oStrictHostKeyChecking=accept-new", "-oBatchMode=yes"]
        controller = {
            "name": self._pod.name,
            "location": self._pod.location,
            "uid": resource.uid,
            "home": resource.home,
            "launch": launch,
            "digest": self._digest,
            "log_url": self._pod.log_url(self._out_dir),
            "ssh": ssh,
            "hosts": [host for hosts in slices for host in hosts],
            "deletes": not self._request.keep,
            "poll_seconds": _POLL_SECONDS,
        }
        supervisor = {
            "slices": slices,
            "ssh": ssh,
            "variables": self._variables,
            "restarts": self._restarts,
            "resumed": self._is_resuming(),
            "user_code": self._user_code.to_json(),
        }
        log.info(f"Sending the code and the config to {self._pod.name}")
        with tempfile.TemporaryDirectory() as folder:
            key, bundle = Path(folder, "key"), Path(folder, "bundle.tar.gz")
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "jaxlm", "-f", key], check=True)
            write_bundle(bundle, self._files, key.read_bytes(), controller, supervisor)
            self._start_controller(resource, launch, str(bundle), key.with_suffix(".pub").read_text().strip())

    def _start_controller(self, resource: QueuedResource, launch: str, bundle: str, public_key: str) -> None:
        folder = f"{resource.home}/{launch}"
        authorize = f"umask 077 && mkdir -p .ssh {folder} && printf '\\n%s\\n' '{public_key}' >> .ssh/authorized_keys"
        self._pod.run(resource, authorize, everywhere=True)
        self._pod.copy(resource, bundle, f"{folder}/bundle.tar.gz")
        unpack = "tar xzmf bundle.tar.gz --skip-old-files"
        self._pod.run(resource, f"cd {folder} && {unpack} && bash shared/jaxlm/launch/tpu_controller.sh start")

    # 4. Clean up.

    def _release(self, resource: QueuedResource | None) -> None:
        """The pod deletes itself when the run ends. This makes sure of it."""
        if resource and self._request.keep:
            log.info(f"{self._pod.name} is kept, and billed, until `jaxlm launch tpu stop`")
        elif resource:
            _delete(self._pod, resource)


def stop(pod: Pod, resource: QueuedResource) -> None:
    """Lets the run save, and deletes the pod, even one that was launched with `--keep`."""

    def is_training() -> bool:
        found, latest = _retry_forever(pod.find), _retry_forever(lambda: pod.read_log(resource.out_dir))
        return bool(found and found.state == "ACTIVE" and latest.uid == found.uid and latest.code is None)

    command = f"touch {resource.home}/current/stop && {{ {_echo_if_idle(resource)}; }}"
    try:
        if is_training() and "idle" not in pod.run(resource, command).split():
            log.info("Saving")
            deadline = time.monotonic() + 60 * _STOP_MINUTES
            while is_training():
                if time.monotonic() > deadline:
                    log.warning(f"the run has not saved in {_STOP_MINUTES} minutes; only its last checkpoint is kept")
                    break
                time.sleep(_POLL_SECONDS)
    except GcloudError as error:
        log.warning(f"cannot tell the run to save, so only its last checkpoint is kept: {error}")
    _delete(pod, resource)


def _echo_if_idle(resource: QueuedResource) -> str:
    """A shell command for the first host. A running controller holds this lock."""
    return f"flock -n {resource.home}/lock echo idle || true"


def _delete(pod: Pod, resource: QueuedResource) -> None:
    """Returns when the pod is gone. A later pod of the same name is left alone."""
    failures = 0
    while (found := _retry_forever(pod.find)) and found.uid == resource.uid:
        if found.state not in _UNDELETABLE:
            try:
                pod.delete()
                break
            except GcloudError as error:  # the pod may be deleting itself
                if (failures := failures + 1) == _DELETE_TRIES:
                    raise JaxlmError(f"cannot delete {pod.name}, which may still be billed: {error}") from None
        time.sleep(_POLL_SECONDS)
    log.info(f"{pod.name} is deleted")


def _retry_forever(call: Callable[[], T]) -> T:
    """A laptop may lose its network or its login while the run continues."""
    last_error = ""
    while True:
        try:
            return call()
        except GcloudError as error:
            if str(error) != last_error:
                last_error = str(error)
                log.warning(f"{error}\nTrying again until it works")
            time.sleep(_POLL_SECONDS)
