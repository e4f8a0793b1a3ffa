"""Workers on this machine."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxlm.errors import InputError, OutOfMemoryError
from jaxlm.parallel.devices import tpu_chips, wanted_accelerator

_TRAIN = (sys.executable, "-m", "jaxlm.train")
_MEMORY_EVENTS = Path("/proc/vmstat")
_DYING_SECONDS = 30  # the kernel counts a kill before its victim has given its memory back
# How a host's chips are wired, by their generation and number.
_TPU_GRIDS = {
    **{(generation, 4): "2,2,1" for generation in ("v3", "v4", "v5e", "v5p", "v6e", "tpu7x")},
    ("v5e", 8): "4,2,1",
    ("v6e", 8): "2,4,1",
}
_FIRST_TPU_PORT = 8476


@dataclass(frozen=True)
class LocalSlot:
    name: str
    environment: Mapping[str, str] = field(default_factory=dict)
    command: Sequence[str] = _TRAIN

    def start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> "LocalProcess":
        return LocalProcess([*self.command, *arguments], {**os.environ, **self.environment, **environment})


def local_slots(count: int) -> list[LocalSlot]:
    """A lone worker takes all of the machine's devices, and each of several takes one."""
    if count == 1:
        return [LocalSlot("local:0")]
    wanted, chips = wanted_accelerator(os.environ.get("JAX_PLATFORMS")), tpu_chips()
    shares = _one_chip_each(count, chips) if chips and wanted and wanted.kind == "TPU" else [{}] * count
    return [LocalSlot(f"local:{n}", {"LOCAL_RANK": str(n), **share}) for n, share in enumerate(shares)]


def _one_chip_each(count: int, chips: Sequence[str]) -> list[dict[str, str]]:
    """The variables by which libtpu gives each worker one chip, and still makes one slice of them."""
    grid = _TPU_GRIDS.get((chips[0], len(chips)))
    if not grid or count != len(chips):
        counts = f"1 or {len(chips)}" if grid else "1"
        raise InputError(f"--processes must be {counts} on this TPU host, not {count}")
    ports = range(_FIRST_TPU_PORT, _FIRST_TPU_PORT + count)
    shared = {
        "TPU_PROCESS_BOUNDS": grid,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{port}" for port in ports),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    return [
        shared | {"TPU_VISIBLE_CHIPS": str(n), "CLOUD_TPU_TASK_ID": str(n), "TPU_PROCESS_PORT": str(port)}
        for n, port in enumerate(ports)
    ]


class LocalProcess:
    """In a session of its own: Ctrl-C reaches only the supervisor, and whatever it starts ends with it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._popen = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        self.pid = self._popen.pid

    def lines(self) -> Iterator[bytes]:
        assert self._popen.stdout
        with self._popen.stdout as output:
            yield from output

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
