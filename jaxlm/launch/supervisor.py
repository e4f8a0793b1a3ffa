"""The supervisor: restarts a run's workers after a transient failure, and drops those that keep failing."""

import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from jaxlm.config import Config
from jaxlm.config.sections import default_cache_dir
from jaxlm.config.user_code import UserCode
from jaxlm.errors import DamageError, Diverged, InputError, Interrupted, JaxlmError, OutOfMemoryError, StorageError
from jaxlm.launch.slots import RemoteProcess, Slot
from jaxlm.launch.workers import Address, Exit, Worker, running_workers, watch
from jaxlm.monitor.records import Records
from jaxlm.parallel.devices import WORKED_VARIABLE
from jaxlm.parallel.rendezvous import allow_open_files
from jaxlm.recovery.channel import Fault, SupervisorInfo, handling
from jaxlm.recovery.lock import locked
from jaxlm.storage import full_path, is_remote, require_held

log = logging.getLogger(__name__)

_PERMANENT_ERRORS = {kind.exit_code: kind for kind in (InputError, Diverged, OutOfMemoryError)}
_FILES_PER_WORKER = 5  # its input, output and log, and its connections to the rendezvous and to JAX's service
_MAX_BACKOFF = 60
_STORAGE_BACKOFF, _MAX_STORAGE_BACKOFF = 5, 300  # longer, since the storage client's own retries have failed
_HEALTHY_SECONDS = 600  # an attempt that lasts this long resets every slot's count of failures


@dataclass(frozen=True)
class Job:
    """What every worker runs."""

    config: Config
    arguments: Sequence[str]  # of `jaxlm train`; they describe `config`
    user_code: UserCode = field(default_factory=UserCode)


@dataclass(frozen=True)
class RestartPolicy:
    restarts: int = 5  # the most in a row that reach no new step
    shrink_after: int = 3  # consecutive failures of one worker before the run continues without it; 0 is never
    outage_seconds: int = 0  # how long to wait for storage, even if that takes more restarts


class Layout(NamedTuple):
    """A number of workers, and the mesh that their devices form."""

    workers: int
    data: int
    fsdp: int
    tensor: int
    expert: int = 1
    context: int = 1


class Supervisor:
    """Runs a job in some slots. Each rank's output is kept in `logs`."""

    def __init__(
        self,
        job: Job,
        slots: Sequence[Slot],
        policy: RestartPolicy = RestartPolicy(),
        address: Address = Address(),  # noqa: B008
        logs: Path | None = None,
    ) -> None:
        self._job, self._config, self._policy, self._address = job, job.config, policy, address
        self._folder = full_path(job.config.out_dir)
        self._records = Records(self._folder)
        self._logs = logs or logs_folder(job.config)
        self._slots = list(slots)  # those not yet dropped; the layout uses the first ones
        mesh = job.config.mesh  # assume one device for each worker, until a worker reports its mesh
        inner = (mesh.tensor, mesh.expert, mesh.context)
        left = len(slots) // math.prod(inner)
        fsdp = mesh.fsdp or left // (mesh.data or 1) or 1
        self._layout = Layout(len(slots), mesh.data or left // fsdp or 1, fsdp, *inner)
        self._group_size = 1  # of the objective's rows, which no layout may separate
        self._slot_failures: dict[str, int] = {}  # consecutive, by the slot's name
        self._overrides: dict[str, object] = {}  # config fields that a restart changes
        self._environment: dict[str, str] = {}
        self._stop_requests = 0

    def run(self) -> None:
        """Returns when the run has finished or paused. Otherwise raises the error that has the workers' exit code."""
        allow_open_files(len(self._slots), _FILES_PER_WORKER)
        with contextlib.ExitStack() as stack:
            info = SupervisorInfo(time.time(), lock=self._lock(stack), out_dir=self._config.out_dir)
            stack.enter_context(handling([signal.SIGTERM, signal.SIGINT, signal.SIGHUP], self._request_stop))
            furthest_step = 0
            failures, waited = 0, 0  # failed attempts, and seconds of backoff, since the run last reached a new step
            while True:
                began = time.monotonic()
                workers = self._attempt(info)
                if all(worker.exit and worker.exit.code == 0 for worker in workers):
                    return

                require_held(self._folder)
                failed, exit = self._first_failure(workers)
                cause, step = f"{failed} {exit.cause}", max(worker.reported.get("step", 0) for worker in workers)
                self._records.add_event("failed", step=step, rank=failed.rank, code=exit.code, cause=cause)
                if error := _permanent_error(failed, exit):
                    raise error(f"{cause}\nIts log is {failed.log_path}")

                advanced = step > furthest_step and any(worker.reported.get("stepped") for worker in workers)
                furthest_step = max(furthest_step, step)
                failures, waited = (0, 0) if advanced else (failures + 1, waited)
                is_outage = exit.code == StorageError.exit_code
                if not is_outage and self._drop_failing_slots(workers, time.monotonic() - began):
                    failures = 0
                waits_for_storage = is_outage and waited < self._policy.outage_seconds
                if not self._policy.restarts or (failures > self._policy.restarts and not waits_for_storage):
                    message = f"{cause}\nGave up after {max(failures - 1, 0)} restarts; see {failed.log_path}"
                    raise StorageError(message) if is_outage else JaxlmError(message)

                rescue, backoff = max(time.monotonic() - exit.time, 0), _backoff(failures, is_outage)
                log.warning(f"{cause}; restarting{f' in {backoff} s' if backoff else ''}")
                self._pause(backoff)
                waited += backoff
                last_step = step if advanced or not info.fault else info.fault.step
                info = replace(info, fault=Fault(cause, last_step, {"rescue": rescue, "backoff": backoff}, time.time()))

    def _lock(self, stack: contextlib.ExitStack) -> str:
        """Locks the run folder until `stack` closes, and returns the lock's token."""
        failures, waited = 0, 0
        while True:
            try:
                return stack.enter_context(locked(self._folder))
            except StorageError as error:
                if waited >= self._policy.outage_seconds:
                    raise
                failures += 1
                backoff = _backoff(failures, is_outage=True)
                log.warning(f"{error}; trying again in {backoff} s")
            self._pause(backoff)
            waited += backoff

    def _attempt(self, info: SupervisorInfo) -> list[Worker]:
        """Starts the workers, and returns them when all have exited."""
        require_held(self._folder)
        try:
            self._logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            log.warning(f"cannot write the workers' logs (training goes on): {error}")
        slots, user_code = self._slots[: self._layout.workers], self._job.user_code.to_json()
        arguments = [*self._job.arguments, *(f"--{name}={value}" for name, value in self._overrides.items())]
        environment = self._environment | info.as_environment()
        with running_workers(slots, arguments, environment, user_code, self._address, self._logs) as workers:
            details = [{"rank": worker.rank, "pid": worker.process.pid, "slot": worker.slot.name} for worker in workers]
            self._records.add_events("worker_started", details)
            if remote := [worker.process for worker in workers if isinstance(worker.process, RemoteProcess)]:
                log.info(f"{sum(process.has_started() for process in remote)} of {len(remote)} workers started")
            watch(workers, self._config.recovery.stall_seconds, lambda: self._stop_requests)
        for worker in workers:
            if "mesh" in worker.reported:
                self._layout = Layout(len(workers), **worker.reported["mesh"])
                self._group_size = worker.reported.get("group_size", 1)
                self._environment[WORKED_VARIABLE] = "1"
                if self._config.resume in ("never", "start_over"):  # the run that the folder now holds is ours
                    self._overrides["resume"] = "auto"
        return workers

    def _first_failure(self, workers: Sequence[Worker]) -> tuple[Worker, Exit]:
        """The failure that caused the others. Raises `Interrupted` if the user stopped the run."""
        failures = [(worker, worker.exit) for worker in workers if worker.exit and worker.exit.code]
        failures.sort(key=lambda failure: (failure[1].is_interruption, failure[1].time))
        if self._stop_requests and not (failures and _permanent_error(*failures[0])):
            if failures and failures[0][1].code == StorageError.exit_code:  # so it may not have saved
                log.warning(f"{failures[0][0]} {failures[0][1].cause}")
            self._stop()
        return failures[0]

    def _drop_failing_slots(self, workers: Sequence[Worker], seconds: float) -> bool:
        """Drops the slots that keep failing, such as a dead host's, if a smaller mesh fits. Returns whether it did."""
        at_fault = [worker.slot.name for worker in workers if worker.exit and not worker.exit.is_interruption]
        if len(at_fault) == len(workers):  # a failure on every worker is no slot's fault
            at_fault = []
        earlier = self._slot_failures if seconds < _HEALTHY_SECONDS else {}
        self._slot_failures = {name: earlier.get(name, 0) + 1 for name in at_fault}
        dropped = [name for name, count in self._slot_failures.items() if 0 < self._policy.shrink_after <= count]
        left = [slot for slot in self._slots if slot.name not in dropped]
        groups = self._config.train.batch_size // self._group_size
        if not (dropped and (layout := smaller_layout(self._layout, len(left), groups))):
            return False
        self._slots, self._layout, names = left, layout, ", ".join(dropped)
        self._overrides |= {"mesh.data": layout.data, "mesh.fsdp": layout.fsdp}
        self._records.add_event("shrunk", processes=layout.workers, without=names)
        log.warning(f"continuing with {layout.workers} workers, without those that keep failing: {names}")
        return True

    def _request_stop(self, number: int) -> None:
        # A scheduler may send SIGTERM more than once. Only a second Ctrl-C means "do not wait".
        self._stop_requests = self._stop_requests + 1 if number == signal.SIGINT else max(self._stop_requests, 1)
        if number == signal.SIGINT and self._stop_requests == 1:
            with contextlib.suppress(OSError):
                os.write(2, b"\nSaving; press Ctrl-C again to stop at once\n")

    def _pause(self, seconds: int) -> None:
        for _ in range(10 * seconds):
            time.sleep(0 if self._stop_requests else 0.1)
        if self._stop_requests:
            self._stop()

    def _stop(self) -> NoReturn:
        raise Interrupted("the run was told to stop; run the same command to resume it")


def logs_folder(config: Config) -> Path:
    """`OUT_DIR/logs`. For a bucket, whose files cannot be appended to, a folder in this machine's cache."""
    folder = full_path(config.out_dir)
    return default_cache_dir() / "logs" / folder.partition("://")[2] if is_remote(folder) else Path(folder, "logs")


def smaller_layout(layout: Layout, max_workers: int, batch_size: int) -> Layout | None:
    """The largest layout of at most `max_workers` that keeps the global batch, if there is one.

    It drops replicas first. Only the last replica is sharded over fewer devices, which then need more memory each.
    """
    inner = layout.tensor * layout.expert * layout.context  # these axes keep their sizes
    devices_each = layout.data * layout.fsdp * inner // layout.workers
    for workers in range(min(max_workers, layout.workers), 0, -1):
        outer, spare = divmod(workers * devices_each, inner)
        fsdp = min(layout.fsdp, outer)
        if not (spare or batch_size % (outer * layout.expert) or outer % fsdp or layout.fsdp % fsdp):
            return layout._replace(workers=workers, data=outer // fsdp, fsdp=fsdp)
    return None


def _permanent_error(worker: Worker, exit: Exit) -> type[JaxlmError] | None:
    """The error to raise, if a restart would fail in the same way."""
    return DamageError if worker.reported.get("is_damaged") else _PERMANENT_ERRORS.get(exit.code)


def _backoff(failures: int, is_outage: bool) -> int:
    """Seconds to wait after that many consecutive failures that reached no new step."""
    if is_outage:
        return min(_STORAGE_BACKOFF * 2 ** max(failures - 1, 0), _MAX_STORAGE_BACKOFF)
    return min(2 ** (failures - 1), _MAX_BACKOFF) if failures else 0
