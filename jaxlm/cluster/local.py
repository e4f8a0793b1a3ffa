"""Workers on this machine."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxlm.errors import OutOfMemoryError

_TRAIN = (sys.executable, "-m", "jaxlm.train")
_MEMORY_EVENTS = Path("/proc/vmstat")
_DYING_SECONDS = 30  # the kernel counts a kill before its victim has given its memory back


@dataclass(frozen=True)
class LocalSlot:
    name: str
    environment: Mapping[str, str] = field(default_factory=dict)
    command: Sequence[str] = _TRAIN

    def start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> "LocalProcess":
        return LocalProcess([*self.command, *arguments], {**os.environ, **self.environment, **environment})


def local_slots(count: int) -> list[LocalSlot]:
    """A lone worker takes all of the machine's devices, and each of several takes one."""
    return [LocalSlot(f"local:{n}", {"LOCAL_RANK": str(n)} if count > 1 else {}) for n in range(count)]


class LocalProcess:
    """In a session of its own: Ctrl-C reaches only the supervisor, and whatever it starts ends with it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._popen = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        self.pid, self.stdout = self._popen.pid, self._popen.stdout

    def send_signal(self, sig: int) -> None:
        self._popen.send_signal(sig)

    def wait(self) -> int:
        """As `Popen.wait`, but a kill by the kernel for want of memory gives our own code for that."""
        counts = [_memory_kills()]
        while self._popen.returncode is None:
            since = time.monotonic()
            while self._popen.poll() is None and time.monotonic() - since < _DYING_SECONDS:
                time.sleep(0.01)
            counts = [*counts[-2:], _memory_kills()]
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        starved = self._popen.returncode == -signal.SIGKILL and counts[-1] > counts[0]
        return OutOfMemoryError.exit_code if starved else self._popen.returncode


def _memory_kills() -> int:
    """How many processes Linux has killed for want of memory."""
    lines = _MEMORY_EVENTS.read_text().splitlines() if _MEMORY_EVENTS.exists() else []
    return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
