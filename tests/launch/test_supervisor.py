"""The supervisor's decisions, with workers that only act out their part."""

import json
import resource
import signal
import sys
from unittest.mock import Mock

import psutil
import pytest

from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.errors import InputError, Interrupted, JaxlmError, StorageError
from jaxlm.launch import workers
from jaxlm.launch.slots import Slot
from jaxlm.launch.supervisor import Job, Layout, RestartPolicy, Supervisor, smaller_layout
from jaxlm.recovery.lock import locked
from tests.training.runs import events

PRELUDE = """
import json, os, signal, subprocess, sys, time
def report(**facts): os.write(1, b"\\x1ejaxlm " + json.dumps(facts).encode() + b"\\n")
def wait():
    while True: report(phase="training"); time.sleep(0.05)
fault = json.loads(os.environ["JAXLM_SUPERVISOR"])["fault"]
slot, step = int(os.environ["SLOT"]), fault["step"] if fault else 0
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(75))
"""


@pytest.fixture
def supervise(config, monkeypatch):
    def run(script, count=2, changes=None, **policy):
        command = [sys.executable, "-S", "-c", PRELUDE + script]
        slots = [Slot(f"slot{n}", {"SLOT": str(n)}, command=command) for n in range(count)]
        Supervisor(Job(override(config, changes or {}), ["a b", "$(c)"]), slots, RestartPolicy(**policy)).run()

    run.pauses = []
    monkeypatch.setattr(Supervisor, "_pause", lambda _, seconds: run.pauses.append(seconds))
    run.events = lambda kind: events(config.out_dir, kind)
    yield run
    assert not any(psutil.pid_exists(event["pid"]) for event in run.events("worker_started"))


@pytest.mark.parametrize("code", [2, 3, 4, 5])
def test_a_fault_that_would_only_come_again_is_not_retried(supervise, tmp_path, code):
    with pytest.raises(JaxlmError, match=r"worker 1 \(slot1\) stopped: why\n.*rank-1.log") as raised:
        supervise(f"slot or wait(); report(error='why', is_damaged={code == 5}); sys.exit({code})")
    assert raised.value.exit_code == code
    assert len(supervise.events("worker_started")) == 2
    assert (tmp_path / "run/logs/rank-1.log").read_text() == "error: why\n"


def test_a_worker_that_is_slow_to_start_does_not_hide_another_s_error(supervise, monkeypatch):
    monkeypatch.setattr(workers, "_SILENCE_AT_RESCUE", 0.1)
    script = "signal.signal(signal.SIGUSR1, signal.SIG_IGN); time.sleep(0.3 if slot else 1)"
    with pytest.raises(InputError, match="stopped: why"):
        supervise(f"{script}; report(error='why'); sys.exit(2)", restarts=0)


def test_a_storage_error_is_restarted_after_a_pause_and_drops_no_worker(supervise):
    script = "report(step=step + 1, stepped=True); step == 4 and sys.exit(); "
    supervise(script + "slot or wait(); report(error='503'); sys.exit(5)")
    assert (supervise.pauses, supervise.events("shrunk")) == ([5] * 4, [])


@pytest.mark.parametrize(("outage_seconds", "pauses"), [(0, [5, 10]), (700, [5, 10, 20, 40, 80, 160, 300, 300])])
def test_storage_that_stays_away_ends_with_its_own_code(supervise, outage_seconds, pauses):
    with pytest.raises(StorageError, match=f"stopped: 503\nGave up after {len(pauses)} restarts"):
        supervise("report(error='503'); sys.exit(5)", count=1, restarts=2, outage_seconds=outage_seconds)
    assert supervise.pauses == pauses


def test_a_patient_supervisor_waits_to_lock_the_folder(supervise, config, monkeypatch):
    outage = StorageError("cannot access the bucket")
    monkeypatch.setattr("jaxlm.launch.supervisor.locked", Mock(side_effect=[outage, outage, locked(config.out_dir)]))
    supervise("", count=1, outage_seconds=3600)
    assert supervise.pauses == [5, 10]


def test_logs_that_cannot_be_written_end_no_run(config, tmp_path, caplog):
    (tmp_path / "run/events.jsonl").mkdir(parents=True)
    (tmp_path / "run/logs").touch()
    Supervisor(Job(config, []), [Slot("slot", command=["echo", "hello"])]).run()
    assert caplog.text.count("(training goes on)") == 2


def test_a_workers_escapes_are_shown_as_text(supervise, capsys):
    supervise(r"print('a\x1b[2Jb')", count=1)
    assert capsys.readouterr().err == "a\\x1b[2Jb\n"


def test_a_supervisor_that_lost_its_folder_starts_nothing_there(config, tmp_path):
    command = ["sh", "-c", 'sleep 0.5; mv "$0" "$0-moved" && mkdir "$0"; echo gone; exit 1', config.out_dir]
    with pytest.raises(InputError, match="was removed, moved or taken"):
        Supervisor(Job(config, []), [Slot("slot", command=command)]).run()
    assert not list((tmp_path / "run").iterdir())


def test_workers_train_in_the_supervisors_folder_whatever_their_clock_says(config, supervise, tmp_path, monkeypatch):
    supervise("print(os.environ['JAXLM_SUPERVISOR'])", count=1)
    monkeypatch.setenv("JAXLM_SUPERVISOR", (tmp_path / "run/logs/rank-0.log").read_text())
    monkeypatch.setattr("jaxlm.fit", fit := Mock())
    assert main(["train", "--config", "tiny", "--out_dir", "a second later"]) == 0
    assert fit.call_args.args[0].out_dir == config.out_dir


def test_a_kill_for_want_of_memory_is_not_retried(supervise, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm.launch.slots._VMSTAT", counts := tmp_path / "vmstat")
    with pytest.raises(JaxlmError, match="ran out of memory") as raised:
        supervise(f"time.sleep(0.5); open({str(counts)!r}, 'w').write('oom_kill 1'); os.kill(os.getpid(), 9)", count=1)
    assert raised.value.exit_code == 4


def test_restarts_back_off_up_to_a_limit_that_progress_renews(supervise):
    script = "report(step=min(step + 1, 3), stepped=step < 3); print('last words'); sys.exit(1)"
    with pytest.raises(JaxlmError, match="exited with code 1: last words\nGave up after 3 restarts"):
        supervise(script, count=1, restarts=3)
    assert supervise.pauses == [0, 0, 0, 1, 2, 4]


def test_a_silent_worker_is_killed_with_all_that_it_started(supervise, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_SILENCE_MARGIN", 0.5)
    child = f"open({str(tmp_path / 'child')!r}, 'w').write(str(subprocess.Popen(['sleep', '600']).pid))"
    freeze = "report(phase='training'); os.kill(os.getpid(), signal.SIGSTOP)"
    supervise(f"if not fault: {child}; {freeze}", count=1, changes={"recovery.stall_seconds": 0.1})
    assert "was silent" in supervise.events("failed")[0]["cause"]
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_worker_that_keeps_failing_is_dropped_and_the_mesh_follows(supervise, tmp_path):
    script = (
        "if os.environ['JAX_NUM_PROCESSES'] == '2': print(json.dumps([slot, *sys.argv[1:]])); sys.exit()\n"
        "report(mesh=dict(data=2, fsdp=4, tensor=1)); slot == 1 or wait(); os.kill(os.getpid(), 9)"
    )
    supervise(script, count=4)
    assert [event["rank"] for event in supervise.events("failed")] == [1, 1, 1]
    said = json.loads((tmp_path / "run/logs/rank-1.log").read_text())
    assert said == [2, "a b", "$(c)", "--mesh.data=1", "--mesh.fsdp=4"]


def test_a_smaller_mesh_keeps_the_objectives_groups_whole(supervise, tmp_path):
    script = (
        "if os.environ['JAX_NUM_PROCESSES'] != '4': print(sys.argv[-2]); sys.exit()\n"
        "report(mesh=dict(data=4, fsdp=1, tensor=1), group_size=3); slot == 1 or wait(); os.kill(os.getpid(), 9)"
    )
    supervise(script, count=4, changes={"train.batch_size": 12})  # three workers would get four rows each
    assert (tmp_path / "run/logs/rank-1.log").read_text() == "--mesh.data=2\n"


def test_slots_that_fail_together_are_dropped_together(supervise):
    script = "os.environ['JAX_NUM_PROCESSES'] == '2' and sys.exit(); slot >= 2 or wait(); "
    supervise(script + "signal.signal(10, signal.SIG_IGN); time.sleep(2); sys.exit(1)", count=4, shrink_after=2)
    assert [event["without"] for event in supervise.events("shrunk")] == ["slot2, slot3"]


@pytest.mark.parametrize(
    ("before", "left", "batch", "after"),
    [
        ((4, 4, 1, 1), 3, 12, (3, 3, 1, 1)),
        ((4, 2, 2, 1), 3, 12, (2, 1, 2, 1)),
        ((8, 1, 8, 1), 7, 48, (4, 1, 4, 1)),
        ((4, 2, 4, 4), 3, 8, (2, 1, 4, 4)),
        ((2, 1, 1, 2), 1, 8, None),
        ((8, 4, 1, 1, 2), 7, 12, (6, 3, 1, 1, 2)),
        ((8, 4, 1, 1, 2), 5, 6, (2, 1, 1, 1, 2)),
    ],
)
def test_shrinking_keeps_the_batch_whole_and_the_shards_as_small_as_it_can(before, left, batch, after):
    assert smaller_layout(Layout(*before), left, batch) == (after and Layout(*after))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_supervisor_reaches_every_worker_and_is_not_retried(supervise, number):
    script = f"signal.signal(15, lambda *_: sys.exit(75)); slot and os.kill(os.getppid(), {number:d}); wait()"
    with pytest.raises(Interrupted):
        supervise(script)
    assert len(supervise.events("worker_started")) == 2


def test_workers_are_told_once_their_devices_have_worked(supervise, tmp_path):
    script = "print(os.environ.get('JAXLM_DEVICES_WORKED'), flush=True)\n"
    script += "step == 1 and report(mesh=dict(data=1, fsdp=1, tensor=1)); report(step=step + 1, stepped=True)\n"
    supervise(script + "sys.exit(step < 2)", count=1)
    assert (tmp_path / "run/logs/rank-0.log").read_text().split() == ["None", "None", "1"]


def test_more_workers_than_the_soft_limit_of_open_files_allows(config):
    agent = r"read order; printf '\036jaxlm-agent pid 1\n'; sleep 2; printf '\036jaxlm-agent code 0\n'"
    slots = [Slot(f"host{n}", agent=["sh", "-c", agent]) for n in range(40)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
    try:
        Supervisor(Job(config, []), slots, RestartPolicy(restarts=0)).run()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(events(config.out_dir, "worker_started")) == 40


def test_a_hard_limit_that_is_too_low_starts_no_worker(config, tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    with pytest.raises(InputError, match=r"coordinating 256 processes takes 1,\d+ open files.* is 1,024"):
        Supervisor(Job(config, []), [Slot("slot", command=["true"])] * 256).run()
    assert not (tmp_path / "run").exists()


def test_a_folder_in_use_starts_no_worker(supervise, config):
    supervise("", count=1)
    with locked(config.out_dir), pytest.raises(InputError, match="in use by process"):
        supervise("")
    assert len(supervise.events("worker_started")) == 1
