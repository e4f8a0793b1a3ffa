"""What a supervisor and its workers say to each other, by means that also cross ssh and srun.

The supervisor speaks through a variable and signals. A worker prints reports among its other output.
"""

import dataclasses
import json
import os
import signal
import socket
from dataclasses import dataclass, field
from typing import Any

RESCUE = signal.SIGUSR1  # "another worker is gone: write out your snapshots and leave"
_VARIABLE = "JAXLM_SUPERVISOR"
_MARK = b"\x1ejaxlm "


@dataclass(frozen=True)
class Fault:
    """What a restart is recovering from."""

    cause: str
    step: int  # the last that any worker had finished
    seconds: dict[str, float]  # of the recovery's phases so far
    restarted_at: float


@dataclass(frozen=True)
class SupervisorInfo:
    """What a supervisor tells each worker that it starts."""

    launched_at: float  # when the supervisor began, in seconds since the epoch
    fault: Fault | None = None
    lock: str = ""  # the token of the supervisor's lock on the run folder
    out_dir: str = ""  # that folder, which a config file may name anew each time that it is read
    host: str = field(default_factory=socket.gethostname)  # the supervisor's

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(dataclasses.asdict(self))}


def supervisor_info() -> SupervisorInfo | None:
    """This process's, if it has a supervisor."""
    if _VARIABLE not in os.environ:
        return None
    told = json.loads(os.environ[_VARIABLE])
    return SupervisorInfo(**told | {"fault": told["fault"] and Fault(**told["fault"])})


def report(**facts: Any) -> bool:
    """Tells the supervisor, if there is one. False if it is gone."""
    try:
        if _VARIABLE in os.environ:
            os.write(1, _MARK + json.dumps(facts).encode() + b"\n")  # unbuffered, so that threads cannot mix
    except OSError:
        return False
    return True


def split_report(line: bytes) -> tuple[bytes, dict[str, Any]]:
    """A line of a worker's output as its ordinary text, and the report that may have cut into it."""
    text, _, facts = line.partition(_MARK)
    try:
        return text, json.loads(facts or "{}")
    except ValueError:  # a kill cut it short
        return text, {}
