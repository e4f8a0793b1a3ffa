"""`jaxlm.fit` leaves the process that calls it as it found it."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, config_file

# In a process of its own, since an earlier test's run would hide whatever only the first one changes.
CALLER = """
import json, logging, os, signal, sys, threading, time, warnings
import jax, jaxlm

def settings():
    loggers = {name: logging.getLogger(name) for name in ("", "jaxlm", "jax")}
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    found = {f"jax.config {name}": value for name, value in jax.config.values.items()}
    found |= {f"environment {name}": value for name, value in os.environ.items()}
    found |= {f"signal {number}": signal.getsignal(number) for number in signal.valid_signals()}
    found |= {f"logger {name}": (one.level, one.handlers, one.propagate) for name, one in loggers.items()}
    found |= {f"sys.{name}": getattr(sys, name) for name in ("path", "unraisablehook", "excepthook", "stderr")}
    found |= {f"filter {one}": True for one in warnings.filters}
    found |= {f"thread {thread.name}": True for thread in threading.enumerate()}
    return {name: repr(value) for name, value in (found | {"wakeup": wakeup, "folder": os.getcwd()}).items()}

def changes():
    deadline = time.monotonic() + 10  # for threads that have been told to end
    while settings() != before and time.monotonic() < deadline:
        time.sleep(0.1)
    after = settings()
    return {name: [before.get(name), after.get(name)] for name in before | after if before.get(name) != after.get(name)}

signal.signal(signal.SIGTERM, lambda *_: None)
before, results = settings(), {}
try:
    jaxlm.fit(sys.argv[1], [lambda row: row["step"] == 2 and 1 / 0])
except ZeroDivisionError:
    results["failed"] = changes()
try:
    jaxlm.fit(jaxlm.config_from(sys.argv[1], seed=1))
except jaxlm.JaxlmError:
    results["refused"] = changes()
jaxlm.fit(sys.argv[1])
print(json.dumps(results | {"finished": changes()}))
"""


@pytest.mark.slow
def test_no_setting_handler_or_thread_outlives_a_run_however_it_ends(config, tmp_path):
    command = [sys.executable, "-c", CALLER, config_file(config, tmp_path / "config.py")]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {"failed": {}, "refused": {}, "finished": {}}
