"""One attempt at a run: start a worker process in each slot, collect its output, and watch until all have exited."""

import contextlib
import math
import re
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm._compat import start_coordination_service
from jaxlm.errors import InputError, Interrupted, OutOfMemoryError
from jaxlm.launch.slots import Process, Slot
from jaxlm.monitor.console import say
from jaxlm.parallel.rendezvous import ADDRESS_VARIABLE, host_rendezvous
from jaxlm.recovery.channel import RESCUE, split_report
from jaxlm.storage import FolderLost, require_held

_POLL_SECONDS = 0.02
# Seconds without a report before a worker counts as hung. The first two add to `recovery.stall_seconds`.
_SILENCE_AT_START = 900  # a library can hold the GIL for minutes, as when it trains a tokenizer
_SILENCE_MARGIN = 5  # lets the worker's own watchdog fire first and print stack traces
_SILENCE_AT_RESCUE = 5
_SILENCE_AT_EARLY_RESCUE = 30  # it may still be importing JAX, and as a hung worker it would hide the real error
_MAX_RESCUE_SECONDS = 900
_INTERRUPTED_CODES = (Interrupted.exit_code, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class Address(NamedTuple):
    """Where the supervisor serves the rendezvous and JAX's coordination service."""

    host: str = "127.0.0.1"  # by which the workers reach this machine
    bind: str = "127.0.0.1"  # the interface to listen on


class Exit(NamedTuple):
    time: float  # monotonic
    code: int
    cause: str

    @property
    def is_interruption(self) -> bool:
        """The worker was told to stop, or stopped because another failed. It is not at fault."""
        return self.code in _INTERRUPTED_CODES


@contextlib.contextmanager
def running_workers(
    slots: Sequence[Slot],
    arguments: Sequence[str],
    environment: Mapping[str, str],
    user_code: str,
    address: Address,
    logs: Path,
) -> Iterator[list["Worker"]]:
    """Starts a worker in each slot, and kills any that are left when the block ends."""
    workers: list[Worker] = []
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(coordination_service(address, len(slots))) if len(slots) > 1 else {}
        try:
            for rank, slot in enumerate(slots):
                membership = {**cluster, "JAX_PROCESS_ID": str(rank)} if cluster else {}
                process = slot.start(arguments, {**environment, **membership}, user_code)
                workers.append(Worker(rank, slot, process, logs / f"rank-{rank}.log"))
            yield workers
        finally:
            for worker in workers:
                worker.signal(signal.SIGKILL)
            deadline = time.monotonic() + 30  # a host that is gone never confirms
            for worker in workers:
                worker.join(max(deadline - time.monotonic(), 0))


def watch(workers: Sequence["Worker"], stall_seconds: float, stop_requests: Callable[[], int]) -> None:
    """Returns when all workers have exited. After the first failure, the others get time to write their snapshots.

    Time is counted in polls, so a supervisor that was itself suspended does not take its workers for hung.
    """
    rescue_seconds = 0.0
    while (alive := [worker for worker in workers if not worker.exit]) and stop_requests() < 2:
        time.sleep(_POLL_SECONDS)
        if any(worker.exit and worker.exit.code for worker in workers):
            rescue_seconds += _POLL_SECONDS
        for worker in alive:
            worker.silent_seconds += _POLL_SECONDS
            is_starting = worker.reported.get("phase", "data") in ("data", "setup")
            timeout = stall_seconds + (_SILENCE_AT_START if is_starting else _SILENCE_MARGIN)
            if rescue_seconds:
                worker.signal(RESCUE)
                timeout = _SILENCE_AT_EARLY_RESCUE if is_starting else _SILENCE_AT_RESCUE
            elif stop_requests():
                worker.signal(signal.SIGTERM)
            if worker.silent_seconds > timeout or rescue_seconds > _MAX_RESCUE_SECONDS:
                worker.kill_as_hung()


@contextlib.contextmanager
def coordination_service(address: Address, processes: int) -> Iterator[dict[str, str]]:
    """Runs JAX's coordination service outside the workers, so that the death of rank 0 does not abort the rest.

    Yields the environment variables by which the workers connect to it.
    """
    try:
        with socket.create_server((address.bind, 0)) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise InputError(f"cannot listen on {address.bind}: {error.strerror}") from None
    service = start_coordination_service(f"{address.bind}:{port}", processes)
    try:
        with host_rendezvous(address.bind, 0, processes) as rendezvous_port:
            yield {
                "JAX_COORDINATOR_ADDRESS": f"{address.host}:{port}",
                "JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:0",  # for process 0's own service, which nobody uses
                "JAX_NUM_PROCESSES": str(processes),
                ADDRESS_VARIABLE: f"{address.host}:{rendezvous_port}",
            }
    finally:
        service.shutdown()


class Worker:
    """One training process as the supervisor sees it: its output, its reports and its exit."""

    def __init__(self, rank: int, slot: Slot, process: Process, log_path: Path) -> None:
        self.rank, self.slot, self.process, self.log_path = rank, slot, process, log_path
        self.reported: dict[str, Any] = {}  # the latest value of everything that it has reported
        self.silent_seconds = 0.0  # since its last report; `watch` adds to it
        self.exit: Exit | None = None
        self._last_line, self._last_report_at = "", time.monotonic()
        self._signals_sent: set[int] = set()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._waiter = threading.Thread(target=self._wait, daemon=True)
        self._waiter.start()

    def __str__(self) -> str:
        return f"worker {self.rank} ({self.slot.name})"

    def signal(self, number: int) -> None:
        """Sends each signal at most once."""
        if self._waiter.is_alive() and number not in self._signals_sent:
            self._signals_sent.add(number)
            self.process.send_signal(number)

    def kill_as_hung(self) -> None:
        """The failure is dated to the worker's last report."""
        cause = f"was silent for {time.monotonic() - self._last_report_at:.0f} s"
        self.exit = self.exit or Exit(self._last_report_at, -signal.SIGKILL, cause)
        self.signal(signal.SIGKILL)

    def join(self, seconds: float) -> None:
        self._waiter.join(seconds)

    def _read(self) -> None:
        for line in self.process.lines():
            text, report = split_report(line)
            if report:
                self.reported = self.reported | report
                self.silent_seconds, self._last_report_at = 0.0, time.monotonic()
            if text:
                self._log(text, show=self.rank == 0 or self.reported.get("phase") == "debugger")
            if "error" in report:  # the supervisor shows only the first worker's error
                self._log(f"error: {report['error']}\n".encode(), show=False)

    def _log(self, line: bytes, show: bool) -> None:
        text = line.decode(errors="replace")
        self._last_line = text.strip() or self._last_line
        # Neither a full disk nor a closed terminal may stop the reading, or the worker would block.
        with contextlib.suppress(OSError, FolderLost):
            require_held(self.log_path)
            with self.log_path.open("ab") as file:
                file.write(line)
        if show and not text.startswith("[Gloo] Rank"):  # gloo prints a line for every connection
            say(re.sub(r"\r\n?", "\n", text), end="")  # progress bars end their lines with \r

    def _wait(self) -> None:
        code, exited_at = self.process.wait(), time.monotonic()
        self._reader.join(5)
        if -code in self._signals_sent:  # our signal came before the worker had a handler for it
            self.exit = self.exit or Exit(math.inf, Interrupted.exit_code, "was stopped")
        self.exit = self.exit or Exit(exited_at, code, self._cause(code))

    def _cause(self, code: int) -> str:
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if "error" in self.reported:
            return f"stopped: {self.reported['error']}"
        if code == OutOfMemoryError.exit_code:
            return "was killed when its host ran out of memory"
        return f"exited with code {code}: {self._last_line}"
