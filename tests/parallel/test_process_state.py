"""`fit` and `load` leave their caller's process as they found it."""

import subprocess
import sys

import pytest

from jaxlm.config.fields import override
from tests.support import ROOT, config_file

CALLER = """
import ctypes, gc, logging, os, platform, resource, signal, sys, threading, time, warnings
import fsspec, jax, jaxlm, pytest, requests
# What other packages change when they are imported is not ours to restore.
import jaxlm.training.loop, jaxlm.inference.language_model
from orbax.checkpoint import v1
logging.root.handlers.clear()  # Orbax adds one whenever it logs and finds none

def maps_large_blocks():
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    block = libc.malloc(2**29)
    libc.free(ctypes.c_void_p(block))
    spans = ([int(end, 16) for end in line.split()[0].split("-")] for line in open("/proc/self/maps"))
    return not any(start <= block + 2**28 < stop for start, stop in spans) and block % 4096 == 16

def state():
    loggers = map(logging.getLogger, ("", "jaxlm", "absl", "asyncio"))
    return {
        **jax.config.values,
        **os.environ,
        **{f"logger {each.name}": (each.level, each.filters[:], each.handlers[:]) for each in loggers},
        "warnings": warnings.filters[:],
        "unraisablehook": sys.unraisablehook,
        "fsspec": (dict(fsspec.registry), dict(fsspec.config.conf)),
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "signals": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)],
        "malloc": maps_large_blocks(),
        "sys.path": sys.path[:],
        "threads": sorted(thread.name for thread in threading.enumerate()),
    }

def assert_unchanged():
    gc.collect()  # a caught exception keeps the loop's frame, and so its data loader
    deadline = time.monotonic() + 10  # for threads that have been told to end
    while state() != before and time.monotonic() < deadline:
        time.sleep(0.1)
    after = state()
    changes = {name: (before.get(name), value) for name, value in after.items() if before.get(name) != value}
    assert not changes, changes

before = state()
assert before["malloc"] is not False
with pytest.raises(ZeroDivisionError):
    jaxlm.fit(sys.argv[1], [lambda row: row["step"] == 2 and 1 / 0])
assert_unchanged()
with pytest.raises(jaxlm.JaxlmError):
    jaxlm.fit(jaxlm.config_from(sys.argv[1], seed=1))
assert_unchanged()
jaxlm.fit(sys.argv[1])
assert_unchanged()
model = jaxlm.load(sys.argv[2])
model.score("the cat")
first, second = (model.stream("the", max_tokens=2) for _ in range(2))
next(first), next(second), list(first), list(second)
assert_unchanged()
"""


@pytest.mark.slow
def test_training_and_generating_restore_every_setting(config, tmp_path):
    config = override(config, {"log.to": ()})  # importing a tracker sets variables of its own
    command = [sys.executable, "-c", CALLER, config_file(config, tmp_path / "config.py"), config.out_dir]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
