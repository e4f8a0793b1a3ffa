"""Real workers under `jaxlm launch local`, struck from outside."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from jaxlm.config.fields import override
from tests.support import ROOT, config_file, small_config
from tests.training.post_training import post_config
from tests.training.runs import assert_same_run, events, history

pytestmark = pytest.mark.slow

STEPS = 60
# Slow enough to be struck in mid-run on any machine. A config file is code that every worker runs.
PACED = """
import time
from jaxlm.training import loop
rate = loop.learning_rate
loop.learning_rate = lambda *given: time.sleep(0.03) or rate(*given)
"""


class Launch:
    def __init__(self, config, folder, options="", code="", processes=4):
        self.folder, self.output = folder / "run", folder / "output.txt"
        path = config_file(override(config, {"out_dir": str(self.folder)}), folder / "config.py")
        in_a_worker = f"import os\nif 'JAXLM_SUPERVISOR' in os.environ:\n    exec({PACED + code!r})\n"
        path.write_text(path.read_text() + in_a_worker)
        command = [sys.executable, "-m", "jaxlm", "launch", "local", "--processes", str(processes), *options.split()]
        with self.output.open("w") as output:
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
            self.process = subprocess.Popen(
                [*command, "--", "--config", path], cwd=ROOT, env=environment, stderr=output
            )

    def events(self, kind):
        return events(self.folder, kind) if (self.folder / "events.jsonl").exists() else []

    def step(self):
        """The last that has been logged."""
        file = self.folder / "metrics.jsonl"
        return file.read_bytes().count(b"\n") - 1 if file.exists() else -1

    def wait_until(self, condition):
        deadline = time.monotonic() + 900
        while not condition():
            assert self.process.poll() is None, self.output.read_text()
            assert time.monotonic() < deadline, self.output.read_text()
            time.sleep(0.005)

    def strike(self, rank, number):
        os.kill([event["pid"] for event in self.events("worker_started") if event["rank"] == rank][-1], number)

    def finish(self, code=0):
        assert self.process.wait(900) == code, self.output.read_text()
        assert not [event for event in self.events("worker_started") if psutil.pid_exists(event["pid"])]
        return self.output.read_text()

    def close(self):
        for process in psutil.Process(self.process.pid).children() if self.process.poll() is None else []:
            process.kill()
        self.process.kill()


@pytest.fixture(scope="module")
def config(text_file):
    changes = {"mesh.data": 2, "mesh.fsdp": 2, "recovery.snapshot_every": 1, "checkpoint.every": 40}
    return small_config(changes | {"data.train": str(text_file), "train.steps": STEPS, "log.to": ()})


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    run = Launch(config, tmp_path_factory.mktemp("unbroken"))
    assert "Goodput" in run.finish()
    assert [row["step"] for row in history(run.folder)] == list(range(STEPS + 1))
    return run.folder


@pytest.fixture
def launch(config, tmp_path, unbroken, request):
    def start(changes=None, **options):
        run = Launch(override(config, changes or {}), tmp_path, **options)
        request.addfinalizer(run.close)
        return run

    return start


def assert_healed(run, unbroken, struck_after, cause):
    run.finish()
    recovered = run.events("recovered")[0]
    assert cause in recovered["cause"]
    assert recovered["source"] == "snapshot"
    assert recovered["step"] >= struck_after - 1
    assert recovered["steps_lost"] <= 1
    assert set(recovered["seconds"]) == {"rescue", "backoff", "start", "compile", "restore"}
    assert_same_run(run.folder, unbroken, STEPS)


@pytest.mark.parametrize("rank", [pytest.param(3, marks=pytest.mark.exhaustive), 0])
def test_a_killed_worker_costs_at_most_the_step_in_flight(launch, unbroken, rank):
    run = launch({"resume": "never"})
    run.wait_until(lambda: run.step() >= 10)
    reached = run.step()
    run.strike(rank, signal.SIGKILL)
    assert_healed(run, unbroken, reached, f"worker {rank} (local:{rank}) was killed by signal 9")


@pytest.mark.exhaustive
def test_a_frozen_worker_gives_stack_traces_and_a_restart(launch, unbroken):
    run = launch({"recovery.stall_seconds": 10})
    run.wait_until(lambda: run.step() >= 10)
    reached = run.step()
    run.strike(1, signal.SIGSTOP)
    assert_healed(run, unbroken, reached, "worker 1 (local:1) was silent")
    assert any("in take_steps" in log.read_text() for log in (run.folder / "logs").iterdir())


@pytest.mark.exhaustive
def test_a_kill_during_a_save(launch, unbroken):
    run = launch()
    run.wait_until(lambda: any(run.folder.glob("checkpoints/40.*tmp")))
    run.strike(2, signal.SIGKILL)
    assert_healed(run, unbroken, 40, "worker 2")
    assert all(path.name.isdecimal() for path in (run.folder / "checkpoints").iterdir())


@pytest.mark.exhaustive
def test_a_run_goes_on_without_a_worker_that_keeps_failing(launch, unbroken):
    run = launch(options="--shrink_after 2")
    run.wait_until(lambda: run.step() >= 10)
    run.strike(2, signal.SIGKILL)
    run.wait_until(lambda: len(run.events("worker_started")) == 8)
    run.strike(2, signal.SIGKILL)
    assert "mesh data=1 fsdp=2 tensor=1, in 2 processes" in run.finish()
    assert run.events("recovered")[-1]["step"] >= 9
    for column in ("step", "tokens", "lr", "loss", "val_loss"):
        shrunk, whole = ([row.get(column) for row in history(folder)] for folder in (run.folder, unbroken))
        assert shrunk == pytest.approx(whole, abs=1e-4)


@pytest.mark.exhaustive
def test_a_corrupted_replica_and_preemptions_of_a_worker_and_of_the_supervisor(launch, unbroken):
    flip = (
        "import jax, pytest; from tests.training.runs import before_step, flip_a_bit\n"
        "if os.environ['JAX_PROCESS_ID'] == '3' and '\"fault\": null' in os.environ['JAXLM_SUPERVISOR']:\n"
        "    before_step(pytest.MonkeyPatch(), 5, lambda state: flip_a_bit(state, jax.local_devices()[0]))"
    )
    run = launch(code=flip)
    run.wait_until(lambda: run.step() >= 10)
    assert "(process 3, device" in run.events("rolled_back")[0]["cause"]
    run.strike(2, signal.SIGTERM)
    run.wait_until(lambda: run.events("recovered") and run.step() > run.events("recovered")[0]["step"])
    run.process.terminate()
    run.finish(75)
    first, second = (event["step"] for event in run.events("interrupted"))
    assert [run.events("recovered")[0][key] for key in ("source", "step", "steps_lost")] == ["checkpoint", first, 0]
    assert Path(run.folder, f"checkpoints/{second}").is_dir()
    assert history(run.folder) == history(unbroken)[: second + 1]


@pytest.mark.exhaustive
def test_workers_leave_when_the_supervisor_is_killed(launch):
    run = launch()
    run.wait_until(lambda: run.step() >= 5)
    workers = [psutil.Process(event["pid"]) for event in run.events("worker_started")]
    run.process.kill()
    _, alive = psutil.wait_procs(workers, timeout=120)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


@pytest.mark.exhaustive
def test_a_grpo_run_on_two_workers_that_loses_one_ends_the_same(tmp_path, request):
    changes = {"train.steps": 20, "mesh.data": 2, "recovery.snapshot_every": 1, "objective.beta": 0.1, "eval.every": 8}
    config, runs = post_config("grpo", tmp_path, changes), []
    for name in ("unbroken", "struck"):
        (tmp_path / name).mkdir()
        runs.append(run := Launch(config, tmp_path / name, processes=2))
        request.addfinalizer(run.close)
        if name == "struck":
            run.wait_until(lambda run=run: run.step() >= 5)
            run.strike(1, signal.SIGKILL)
        run.finish()
    (recovered,) = run.events("recovered")
    assert (recovered["source"], 4 <= recovered["step"] < 20) == ("snapshot", True)
    assert_same_run(run.folder, runs[0].folder, 20)
