"""The channel between a supervisor and its workers. It also works through ssh and srun.

The supervisor sends an environment variable and signals. A worker prints marked reports among its other output.
"""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

RESCUE = signal.SIGUSR1  # another worker has failed: write your snapshots to disk and exit
_VARIABLE = "JAXLM_SUPERVISOR"
_MARK = b"\x1ejaxlm "


@dataclass(frozen=True)
class Fault:
    """What a restart is recovering from."""

    cause: str
    step: int  # the last step that any worker finished
    seconds: dict[str, float]  # spent in each phase of the recovery so far
    restarted_at: float


@dataclass(frozen=True)
class SupervisorInfo:
    """What a supervisor tells each worker that it starts."""

    launched_at: float  # when the supervisor began, in seconds since the epoch
    fault: Fault | None = None
    lock: str = ""  # the token of the supervisor's lock on the run folder
    out_dir: str = ""  # the run folder; a config file may name a new one each time that it is read
    host: str = field(default_factory=socket.gethostname)  # the supervisor's

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(dataclasses.asdict(self))}


def supervisor_info() -> SupervisorInfo | None:
    """What this process was told by its supervisor, if it has one."""
    if _VARIABLE not in os.environ:
        return None
    info = json.loads(os.environ[_VARIABLE])
    return SupervisorInfo(**info | {"fault": info["fault"] and Fault(**info["fault"])})


def report(**values: Any) -> bool:
    """Sends these values to the supervisor, if there is one. Returns False if it has exited."""
    try:
        if _VARIABLE in os.environ:
            os.write(1, _MARK + json.dumps(values).encode() + b"\n")  # unbuffered, so threads cannot interleave
    except OSError:
        return False
    return True


def split_report(line: bytes) -> tuple[bytes, dict[str, Any]]:
    """Splits a line of a worker's output into ordinary text and the report that may follow it."""
    text, _, values = line.partition(_MARK)
    try:
        return text, json.loads(values or "{}")
    except ValueError:  # the worker was killed in mid-line
        return text, {}


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Handles these signals inside the block, and then restores the previous handlers.

    Does nothing off the main thread, where Python allows no handlers. Leaves SIGHUP ignored under `nohup`.
    """
    wanted = numbers if threading.current_thread() is threading.main_thread() else ()
    active = [number for number in wanted if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in active}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
