"""What the tests of every launch target share."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, read_jsonl

AWKWARD = 'it\'s "a" $(touch pwned) `touch pwned` $HOME; * \\n café\nsecond line'
SECRET = "hf_n0b0dyMaySeeThis"
# The command, asking the cloud more often than it otherwise would.
_JAXLM = "import sys, jaxlm.cli, jaxlm.launch.tpu as l; l._POLL_SECONDS = 2; sys.exit(jaxlm.cli.main())"


def own_optimizer(folder):
    """Writes a module of the user's that imports another. Returns its import path, and the other's file."""
    (folder / "my_optimizer.py").write_text("from my_helper import adam as make\n")
    (folder / "my_helper.py").write_text("from optax import adam\n")
    return "my_optimizer.make", folder / "my_helper.py"


def program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return path or pytest.fail(f"{name} is missing; .ci/services installs it")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain at line {condition.__code__.co_firstlineno}"
        time.sleep(0.2)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def marked_processes(variable, prefix):
    """Those that a test started, however they have detached since: they carry its folder in a variable."""
    everyone = psutil.process_iter(["environ"])
    return [each for each in everyone if (each.info["environ"] or {}).get(variable, "").startswith(str(prefix))]


def kill(processes):
    for stop in (psutil.Process.suspend, psutil.Process.kill):  # none gets to see another go
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                stop(process)


class Launches:
    """Runs `jaxlm launch` in a folder, with the stand-in for a worker unless told otherwise."""

    def __init__(self, folder):
        self.folder, self._started = folder, []
        self.environment = {"JAX_NUM_CPU_DEVICES": "1", "HF_TOKEN": SECRET, "STAND_IN": str(folder)}

    def start(self, *arguments, really_train=False):
        search_path = [ROOT] if really_train else [ROOT, Path(__file__).parent / "stand_in"]
        environment = os.environ | self.environment | {"PYTHONPATH": ":".join(map(str, search_path))}
        output = self.folder / f"launch-{len(self._started)}.log"
        with output.open("wb") as file:
            command = [sys.executable, "-c", _JAXLM, "launch", *map(str, arguments)]
            process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=file, stderr=file)
        process.output = output.read_text
        self._started.append(process)
        return process

    def run(self, *arguments, code=0, **options):
        return self.finish(self.start(*arguments, **options), code)

    def finish(self, process, code=0):
        assert process.wait(1800) == code, process.output()
        return process.output()

    def notes(self, event):
        path = self.folder / "notes.jsonl"
        return [note for note in (read_jsonl(path) if path.exists() else []) if note["event"] == event]

    def started(self, count):
        """Waits for so many starts of a stand-in, and gives their notes by rank."""
        wait_for(lambda: len(self.notes("started")) >= count)
        return sorted(self.notes("started"), key=lambda note: note["rank"])

    def tell_to_exit(self, code, rank=None):
        (self.folder / ("exit" if rank is None else f"exit-{rank}")).symlink_to(str(code))

    def assert_secret_is_kept(self, *private_files):
        assert not [each for each in psutil.process_iter(["cmdline"]) if SECRET in str(each.info["cmdline"])]
        files = (path for path in self.folder.rglob("*") if path.is_file())
        holders = {path.name for path in files if SECRET.encode() in path.read_bytes()}
        assert holders <= {"notes.jsonl", *private_files}
        assert not list(self.folder.rglob("pwned"))

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
        kill(marked_processes("STAND_IN", self.folder))


@pytest.fixture
def launches(tmp_path):
    (tmp_path / "my project").mkdir()
    with contextlib.closing(Launches(tmp_path / "my project")) as own:
        yield own
