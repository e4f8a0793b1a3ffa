"""Keeping a run going: start its workers, and start them again after each fault that may pass."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from etils import epath

from jaxlm.cluster.attempt import started, watch
from jaxlm.cluster.coordinator import Address
from jaxlm.cluster.shrinking import Layout, shrunk
from jaxlm.cluster.worker import Ending, Slot, Worker
from jaxlm.config import Config
from jaxlm.config.sections import default_cache_dir
from jaxlm.errors import DamageError, Diverged, InputError, Interrupted, JaxlmError, OutOfMemoryError, StorageError
from jaxlm.monitor.records import Records
from jaxlm.parallel.devices import WORKED_VARIABLE
from jaxlm.parallel.rendezvous import allow_open_files
from jaxlm.recovery.channel import Fault, SupervisorInfo
from jaxlm.recovery.lock import locked
from jaxlm.recovery.signals import handling
from jaxlm.storage import full_path, is_remote, require_held

log = logging.getLogger(__name__)

_LASTING = {kind.exit_code: kind for kind in (InputError, Diverged, OutOfMemoryError)}
_FILES_PER_WORKER = 5  # its input, output and log, and its connections to the roll call and to JAX's service
_LONGEST_BACKOFF = 60
_STORAGE_BACKOFF, _LONGEST_STORAGE_BACKOFF = 5, 300  # the clients' own retries have failed already
_HEALTHY_SECONDS = 600  # an attempt that lasts this long clears every worker's record


@dataclass(frozen=True)
class Policy:
    restarts: int = 5  # in a row that reach no new step
    shrink_after: int = 3  # failures in a row of one worker, before the run goes on without it; 0 is never
    outage_seconds: int = 0  # how long to wait for storage, even if that takes more restarts


def logs_folder(config: Config) -> Path:
    """In the run folder or, since a bucket's files cannot grow, in this machine's cache."""
    folder = full_path(config.out_dir)
    return default_cache_dir() / "logs" / folder.partition("://")[2] if is_remote(folder) else Path(folder, "logs")


def _lasting(worker: Worker, ending: Ending) -> type[JaxlmError] | None:
    """The error for a failure that would only come again."""
    return DamageError if worker.reported.get("is_damaged") else _LASTING.get(ending.code)


def _backoff(fruitless: int, is_outage: bool) -> int:
    """Seconds to wait, after that many failures in a row that reached no new step."""
    if is_outage:
        return min(_STORAGE_BACKOFF * 2 ** max(fruitless - 1, 0), _LONGEST_STORAGE_BACKOFF)
    return min(2 ** (fruitless - 1), _LONGEST_BACKOFF) if fruitless else 0


class Supervisor:
    """`config` is what `arguments`, those of `jaxlm train`, describe. Each rank's output is kept in `logs`."""

    def __init__(
        self,
        config: Config,
        arguments: Sequence[str],
        slots: Sequence[Slot],
        policy: Policy = Policy(),
        address: Address = Address(),  # noqa: B008
        logs: Path | None = None,
    ) -> None:
        self._config, self._policy, self._address = config, policy, address
        self._folder = full_path(config.out_dir)
        self._records = Records(epath.Path(self._folder))
        self._logs = logs or logs_folder(config)
        self._arguments, self._changes = arguments, dict[str, object]()
        self._slots = list(slots)  # those not yet given up on, of which the layout uses the first
        mesh = config.mesh  # a guess of one device each, until a worker reports the truth
        fsdp = mesh.fsdp or len(slots) // ((mesh.data or 1) * mesh.tensor) or 1
        self._layout = Layout(len(slots), mesh.data or len(slots) // (fsdp * mesh.tensor) or 1, fsdp, mesh.tensor)
        self._strikes: dict[str, int] = {}  # failures in a row, by slot
        self._environment: dict[str, str] = {}
        self._stop_requests = 0

    def run(self) -> None:
        """Returns when the run has finished or paused, and otherwise raises the error with the workers' exit code."""
        allow_open_files(len(self._slots), _FILES_PER_WORKER)
        with contextlib.ExitStack() as stack:
            briefing = SupervisorInfo(time.time(), lock=self._lock(stack), out_dir=self._config.out_dir)
            stack.enter_context(handling([signal.SIGTERM, signal.SIGINT, signal.SIGHUP], self._request_stop))
            furthest, fruitless, waited = 0, 0, 0
            while True:
                began = time.monotonic()
                workers = self._attempt(briefing)
                if all(worker.ending and worker.ending.code == 0 for worker in workers):
                    return
                require_held(self._folder)
                culprit, ending = self._first_failure(workers)
                cause, reached = f"{culprit} {ending.cause}", max(w.reported.get("step", 0) for w in workers)
                self._records.add_event("failed", step=reached, rank=culprit.rank, code=ending.code, cause=cause)

                advanced = reached > furthest and any(worker.reported.get("stepped") for worker in workers)
                furthest = max(furthest, reached)
                fruitless, waited = (0, 0) if advanced else (fruitless + 1, waited)
                if kind := _lasting(culprit, ending):
                    raise kind(f"{cause}\nIts log is {culprit.log_path}")
                is_outage = ending.code == StorageError.exit_code
                if not is_outage and self._shrinks(workers, time.monotonic() - began):
                    fruitless = 0
                is_patient = is_outage and waited < self._policy.outage_seconds
                if not self._policy.restarts or (fruitless > self._policy.restarts and not is_patient):
                    message = f"{cause}\nGave up after {max(fruitless - 1, 0)} restarts; see {culprit.log_path}"
                    raise StorageError(message) if is_outage else JaxlmError(message)

                rescue, backoff = max(time.monotonic() - ending.time, 0), _backoff(fruitless, is_outage)
                log.warning(f"{cause}; restarting{f' in {backoff} s' if backoff else ''}")
                self._pause(backoff)
                waited += backoff
                lost_up_to = reached if advanced or not briefing.fault else briefing.fault.step
                fault = Fault(cause, lost_up_to, {"rescue": rescue, "backoff": backoff}, time.time())
                briefing = replace(briefing, fault=fault)

    def _lock(self, stack: contextlib.ExitStack) -> str:
        """Holds the run folder until `stack` closes, and gives the lock's token."""
        failures, waited = 0, 0
        while True:
            try:
                return stack.enter_context(locked(self._folder))
            except StorageError as error:
                if waited >= self._policy.outage_seconds:
                    raise
                backoff = _backoff(failures := failures + 1, is_outage=True)
                log.warning(f"{error}; trying again in {backoff} s")
            self._pause(backoff)
            waited += backoff

    def _attempt(self, briefing: SupervisorInfo) -> list[Worker]:
        require_held(self._folder)
        try:
            self._logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            log.warning(f"cannot keep the workers' logs (training goes on): {error}")
        flags = [f"--{name}={value}" for name, value in self._changes.items()]
        slots, environment = self._slots[: self._layout.workers], self._environment | briefing.as_environment()
        with started(slots, [*self._arguments, *flags], environment, self._address, self._logs) as workers:
            details = [{"rank": worker.rank, "pid": worker.process.pid, "slot": worker.slot.name} for worker in workers]
            self._records.add_events("worker_started", details)
            watch(workers, self._config.recovery.stall_seconds, lambda: self._stop_requests)
        for worker in workers:
            if "mesh" in worker.reported:
                self._layout = Layout(len(workers), **worker.reported["mesh"])
                self._environment[WORKED_VARIABLE] = "1"
                if self._config.resume == "never":  # the run that the folder now holds is ours
                    self._changes["resume"] = "auto"
        return workers

    def _first_failure(self, workers: Sequence[Worker]) -> tuple[Worker, Ending]:
        """The failure that the others followed from."""
        failures = [(worker, worker.ending) for worker in workers if worker.ending and worker.ending.code]
        failures.sort(key=lambda failure: (failure[1].is_interruption, failure[1].time))
        if self._stop_requests and not (failures and _lasting(*failures[0])):
            if failures and failures[0][1].code == StorageError.exit_code:  # so it may not have saved
                log.warning(f"{failures[0][0]} {failures[0][1].cause}")
            self._stop()
        return failures[0]

    def _shrinks(self, workers: Sequence[Worker], seconds: float) -> bool:
        """Gives up on the slots that keep failing, such as all those of a dead host, if the run can do without them."""
        at_fault = [worker.slot.name for worker in workers if worker.ending and not worker.ending.is_interruption]
        earlier = self._strikes if seconds < _HEALTHY_SECONDS else {}
        # What fails everywhere is no slot's fault.
        self._strikes = {name: earlier.get(name, 0) + 1 for name in at_fault if len(at_fault) < len(workers)}
        dropped = [name for name, strikes in self._strikes.items() if 0 < self._policy.shrink_after <= strikes]
        left = [slot for slot in self._slots if slot.name not in dropped]
        if not (dropped and (layout := shrunk(self._layout, len(left), self._config.train.batch_size))):
            return False
        self._slots, self._layout, names = left, layout, ", ".join(dropped)
        self._changes |= {"mesh.data": layout.data, "mesh.fsdp": layout.fsdp}
        self._records.add_event("shrunk", processes=layout.workers, without=names)
        log.warning(f"going on with {layout.workers} workers, without those that keep failing: {names}")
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
        raise Interrupted("the run was told to stop; the same command continues it")
