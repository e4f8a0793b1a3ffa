"""Starts a worker process, on this machine or on another host. A slot is a place for one; a launch target lists slots.

On another host, the supervisor runs this module as an agent, through ssh or srun. The two talk over the agent's
standard input and output, so no port is opened and no shell sees an argument or a secret. The supervisor sends one line
of JSON that describes the worker, then signal names and empty heartbeat lines. The agent sends the worker's output,
between two marked lines that hold its pid and its exit code.
"""

import contextlib
import json
import os
import queue
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from jaxlm.config.user_code import DESCRIPTOR_VARIABLE
from jaxlm.errors import JaxlmError, OutOfMemoryError, refuse
from jaxlm.recovery.channel import handling

AGENT_MODULE = "jaxlm.launch.slots"
# Forwarded to every remote worker, since they mean the same on any machine.
PORTABLE_VARIABLES = (
    *("HF_TOKEN", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_MODE", "MLFLOW_TRACKING_*"),
    *("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAXLM_JOIN_SECONDS"),
)
# IPv4, because workers reach the coordinator at the address that they see ssh come from.
_SSH_OPTIONS = ("-T", "-oAddressFamily=inet", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15")
_MARK = b"\x1ejaxlm-agent "
_HEARTBEAT_SECONDS, _HEARTBEAT_TIMEOUT = 10, 300
_START_TIMEOUT, _EXIT_TIMEOUT = 60, 20
_VMSTAT = Path("/proc/vmstat")
_OOM_WINDOW_SECONDS = 30  # Linux counts an out-of-memory kill before the killed process has exited


@dataclass(frozen=True)
class Slot:
    """A place where one worker can run."""

    name: str
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)  # may hold secrets
    agent: Sequence[str] = ()  # the command that starts the agent, if the slot is on another host
    command: Sequence[str] = (sys.executable, "-m", "jaxlm.train")  # the worker, if it is on this one

    def start(self, arguments: Sequence[str], environment: Mapping[str, str], user_code: str = "") -> "Process":
        """Starts `jaxlm train ARGUMENTS` with these variables added. `user_code` is from `UserCode.to_json`."""
        environment = {**self.environment, **environment}
        if not self.agent:
            return LocalProcess([*self.command, *arguments], environment, user_code)
        worker = {"arguments": arguments, "environment": environment, "user_code": user_code}
        return RemoteProcess(self.agent, json.dumps(worker))


def over_ssh(ssh: Sequence[str], host: str, folder: str, command: Sequence[str], need_folder: bool = True) -> list[str]:
    """The ssh command that runs `command` in a folder of `host`, or at home if the folder is missing and not needed."""
    then = " &&" if need_folder else " 2>/dev/null;"
    return [*ssh, *_SSH_OPTIONS, "--", host, f"cd {shlex.quote(folder)}{then} exec {shlex.join(command)}"]


def forwarded_variables(patterns: Sequence[str], named: Sequence[str]) -> dict[str, str]:
    """The environment variables that match a pattern, and those that the user named with `--env`."""
    refuse(
        f"--env takes the names of variables that are set; export {name.partition('=')[0]} first"
        for name in named
        if name not in os.environ
    )
    wanted = (name for name in os.environ if name in named or any(fnmatchcase(name, like) for like in patterns))
    return {name: os.environ[name] for name in wanted}


class LocalProcess:
    """Runs in its own session, so Ctrl-C reaches only the supervisor, and the worker's children can be killed."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], user_code: str) -> None:
        with tempfile.TemporaryFile() as file:  # it has no name, and the worker inherits it
            file.write(user_code.encode())
            file.seek(0)
            self._popen = subprocess.Popen(
                command,
                env={**os.environ, **environment, DESCRIPTOR_VARIABLE: str(file.fileno())},
                pass_fds=[file.fileno()],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    def lines(self) -> Iterator[bytes]:
        """Its standard output and error together. A worker exits when nothing reads them any more."""
        assert self._popen.stdout
        with self._popen.stdout as output:
            yield from output

    def send_signal(self, sig: int) -> None:
        """Returns promptly and raises nothing, even if the worker is gone."""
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


class RemoteProcess:
    """The supervisor's end of the connection to an agent. It behaves as a `LocalProcess` does."""

    def __init__(self, command: Sequence[str], first_message: str) -> None:
        # In its own session, so that Ctrl-C does not close the connection before the worker has saved.
        self._connection = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        self._outbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._outbox.put(first_message)
        self._status: dict[bytes, int] = {}  # the worker's pid, and later its exit code
        self._answered, self._ended = threading.Event(), threading.Event()
        self._began, self._killed = time.monotonic(), False
        threading.Thread(target=self._send, daemon=True).start()

    def has_started(self) -> bool:
        """Waits up to a minute for the agent's answer."""
        self._answered.wait(self._began + _START_TIMEOUT - time.monotonic())
        return b"pid" in self._status

    @property
    def pid(self) -> int:
        """The worker's pid on its host, or that of ssh or srun here if the worker has not started."""
        return self._status[b"pid"] if self.has_started() else self._connection.pid

    def lines(self) -> Iterator[bytes]:
        """Also reads the agent's answers, so the other methods need a thread that consumes these lines."""
        assert self._connection.stdout
        with contextlib.suppress(OSError), self._connection.stdout as lines:
            for line in lines:
                text, _, status = line.partition(_MARK)
                # Text after the exit code is srun's, and must not be taken for the worker's last line.
                if text and b"code" not in self._status:
                    yield text
                if status.endswith(b"\n"):
                    name, number = status.split()
                    self._status[name] = int(number)
                    self._answered.set()
            if set(self._status) == {b"pid"} and not self._killed:
                yield b"the connection to its host was lost\n"
        self._answered.set()
        self._ended.set()

    def send_signal(self, sig: int) -> None:
        self._outbox.put(signal.Signals(sig).name)  # numbers differ between systems
        if sig == signal.SIGKILL:
            self._killed = True
            disconnect = threading.Timer(_EXIT_TIMEOUT if self._answered.is_set() else 0, self._connection.kill)
            disconnect.daemon = True
            disconnect.start()

    def wait(self) -> int:
        """A lost connection counts as a transient failure, whatever code ssh or srun gives."""
        self._connection.wait()
        self._outbox.put(None)
        self._ended.wait(_EXIT_TIMEOUT)
        return self._status.get(b"code", -signal.SIGKILL if self._killed else JaxlmError.exit_code)

    def _send(self) -> None:
        assert self._connection.stdin
        with contextlib.suppress(OSError), self._connection.stdin as pipe:
            while True:
                try:
                    message = self._outbox.get(timeout=_HEARTBEAT_SECONDS)
                except queue.Empty:
                    message = ""
                if message is None:
                    return
                pipe.write(message.encode() + b"\n")
                pipe.flush()


Process = LocalProcess | RemoteProcess


def run_agent() -> None:
    """The host's end of the connection. Runs one worker, and kills it if the supervisor disappears."""
    inbox = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115  (a buffer would hide lines from `select`)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a worker that reads its input would take the supervisor's signals
    worker = Slot("").start(**json.loads(inbox.readline()))

    def send(line: bytes) -> None:
        with contextlib.suppress(OSError):
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()

    def forward_output() -> None:
        for line in worker.lines():
            send(line)

    def forward_signals() -> None:
        with contextlib.suppress(OSError):
            while select.select([inbox], [], [], _HEARTBEAT_TIMEOUT)[0] and (line := inbox.readline()):
                if name := line.decode().strip():
                    worker.send_signal(signal.Signals[name])
        worker.send_signal(signal.SIGKILL)  # no supervisor holds the run folder's lock for it any more

    with handling([signal.SIGTERM, signal.SIGINT, signal.SIGHUP], worker.send_signal):
        send(b"%spid %d\n" % (_MARK, worker.pid))
        output = threading.Thread(target=forward_output, daemon=True)
        output.start()
        threading.Thread(target=forward_signals, daemon=True).start()
        code = worker.wait()
        output.join()
        send(b"%scode %d\n" % (_MARK, code))


if __name__ == "__main__":
    run_agent()
