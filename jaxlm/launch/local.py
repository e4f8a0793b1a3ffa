"""`jaxlm launch local`: workers as child processes of this one."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxlm.config.user_code import start_with_user_code
from jaxlm.errors import InputError, OutOfMemoryError
from jaxlm.parallel.devices import tpu_chips, wanted_accelerator

_TRAIN = (sys.executable, "-m", "jaxlm.train")
_VMSTAT = Path("/proc/vmstat")
_OOM_WINDOW_SECONDS = 30  # Linux counts an out-of-memory kill before the killed process has exited
# How a host's chips are wired, by their generation and number.
_TPU_GRIDS = {
    **{(generation, 4): "2,2,1" for generation in ("v3", "v4", "v5e", "v5p", "v6e", "tpu7x")},
    ("v5e", 8): "4,2,1",
    ("v6e", 8): "2,4,1",
}
_FIRST_TPU_PORT = 8476


def local_slots(count: int) -> list["LocalSlot"]:
    """A single worker takes all of the machine's devices. Several take one each."""
    if count == 1:
        return [LocalSlot("local:0")]
    wanted, chips = wanted_accelerator(os.environ.get("JAX_PLATFORMS")), tpu_chips()
    shares = _one_chip_each(count, chips) if chips and wanted and wanted.kind == "TPU" else [{}] * count
    return [LocalSlot(f"local:{n}", {"LOCAL_RANK": str(n), **share}) for n, share in enumerate(shares)]


@dataclass(frozen=True)
class LocalSlot:
    name: str
    environment: Mapping[str, str] = field(default_factory=dict)
    command: Sequence[str] = _TRAIN

    def start(self, arguments: Sequence[str], environment: Mapping[str, str], user_code: str = "") -> "LocalProcess":
        return LocalProcess([*self.command, *arguments], {**os.environ, **self.environment, **environment}, user_code)


class LocalProcess:
    """Runs in its own session, so Ctrl-C reaches only the supervisor, and the worker's children can be killed."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], user_code: str) -> None:
        self._popen = start_with_user_code(
            command, environment, user_code, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        self.pid = self._popen.pid

    def lines(self) -> Iterator[bytes]:
        assert self._popen.stdout
        with self._popen.stdout as output:
            yield from output

    def send_signal(self, sig: int) -> None:
        self._popen.send_signal(sig)

    def wait(self) -> int:
        """As `Popen.wait`, but a kill by Linux's OOM killer gives jaxlm's exit code for out of memory."""
        counts = [_oom_kills()]
        while self._popen.returncode is None:
            since = time.monotonic()
            while self._popen.poll() is None and time.monotonic() - since < _OOM_WINDOW_SECONDS:
                time.sleep(0.01)
            counts = [*counts[-2:], _oom_kills()]
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        is_oom = self._popen.returncode == -signal.SIGKILL and counts[-1] > counts[0]
        return OutOfMemoryError.exit_code if is_oom else self._popen.returncode


def _oom_kills() -> int:
    lines = _VMSTAT.read_text().splitlines() if _VMSTAT.exists() else []
    return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))


def _one_chip_each(count: int, chips: Sequence[str]) -> list[dict[str, str]]:
    """The variables by which libtpu gives each worker one chip, and still forms one slice of them."""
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
