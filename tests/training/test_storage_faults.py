"""Whole runs under generated names and faults, and runs whose folder is taken from them."""

import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxlm import storage
from jaxlm.checkpoint.format import Checkpoint, CheckpointSeries
from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.recovery.channel import SupervisorInfo
from jaxlm.recovery.lock import locked
from jaxlm.recovery.preflight import hold_run_folder
from jaxlm.storage import FolderLost
from tests.support import ROOT, config_file, finish, snapshot, start_jaxlm
from tests.training.runs import before_step, events, fit, history
from tests.training.storage_faults import fault

PIECES = [
    "[3e-4]",
    "[",
    "]",
    "[!a]",
    "*",
    "**",
    "?",
    "{a,b}",
    "%2F",
    "#",
    "|",
    ":",
    "::",
    "gs:",
    " ",
    "é",
    "模型",
    "\n",
]
PIECES += ["\\", "'", '"', "$HOME", "&", ";", "~", ".", "-", "run", os.fsdecode(b"\xe9")]
CALLS_IN_A_SAVE, WRITES_IN_A_SAVE = 80, 40  # roughly: Python's calls on a disk, and all requests that change a bucket


def generated_name(chance):
    return "a" + "".join(chance.choices(PIECES, k=chance.randint(1, 6)))


def sound_steps(run):
    """Of the checkpoints, each of which must load in full."""
    series, here = CheckpointSeries(f"{run}/checkpoints"), jax.numpy.zeros(()).sharding
    for step in series.steps():
        checkpoint = Checkpoint(series.path(step))
        records = json.loads(Path(checkpoint.path, "about/manifest.json").read_text())["arrays"]
        checkpoint.load(
            **{
                tree: {name: jax.ShapeDtypeStruct(x["shape"], x["dtype"], sharding=here) for name, x in arrays.items()}
                for tree, arrays in records.items()
            }
        )
    return series.steps()


class Witness:
    """Sees the checkpoints before each change to a run, as a kill at that moment would leave them."""

    def __init__(self, keep):
        self.keep, self.newest, self.faults = keep, 0, []

    def sees(self, steps, changing=""):
        self.newest = max(self.newest, *steps, 0)
        if lost := set(range(1, self.newest + 1)[-self.keep :]) - set(steps):
            self.faults.append(f"{lost} are gone too soon")
        if any(f"/checkpoints/{step}/" in changing for step in steps):
            self.faults.append(f"{changing} changes in a checkpoint that counts as finished")

    def assert_nothing_lost(self, sound_steps, code):
        self.sees(sound_steps)
        assert not self.faults
        assert code in (2, 5, -9) or (code, self.newest) == (0, 6)


def exit_code(arguments, folder, number, kind, witness):
    def look(path):
        witness.sees([step for step in range(1, 7) if (folder / f"checkpoints/{step}").exists()], path)

    if kind != "SIGKILL":
        with fault(str(folder), number, kind, look):
            return main(arguments)
    command = [sys.executable, "-m", "tests.training.storage_faults", json.dumps([str(folder), number, kind])]
    return subprocess.run([*command, *arguments], cwd=ROOT, timeout=300).returncode


def seeds(kinds, in_ci, more):
    return [pytest.param(kinds, seed, marks=[pytest.mark.exhaustive] * (seed in more)) for seed in [*in_ci, *more]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "seed"),
    seeds("EIO ENOSPC ECONNRESET EACCES", [2], [0, 1, *range(3, 20)]) + seeds("SIGKILL", [20], range(21, 26)),
)
def test_no_name_and_no_fault_costs_a_checkpoint(config, tmp_path, monkeypatch, capfd, kinds, seed):
    monkeypatch.setattr(storage, "RETRY_PAUSES", (0, 0))
    chance = random.Random(seed)
    home = tmp_path / generated_name(chance)
    run, cache, export = (home / f"{kind}{generated_name(chance)}" for kind in "rce")
    keep = chance.randint(1, 3)
    changes = {"out_dir": str(run), "data.cache_dir": str(cache), "checkpoint.every": 1, "checkpoint.keep": keep}
    path = config_file(override(config, changes | {"recovery.snapshot_every": 0}), tmp_path / "config.py")
    train, witness = ["train", "--config", str(path)], Witness(keep)

    for number in [*chance.sample(range(4 * CALLS_IN_A_SAVE), 2 if kinds == "SIGKILL" else 3), -1]:
        code = exit_code(train, run, number, chance.choice(kinds.split()) if number >= 0 else None, witness)
        witness.assert_nothing_lost(sound_steps(run), code)
    assert code == 0
    assert not (run / "checkpoints/set-aside").exists()
    assert history(run)[-1]["step"] == 6

    before = snapshot(run)
    if exit_code(["export", str(run), str(export)], run, chance.randrange(20), "EIO", witness):
        assert main(["export", str(run), str(export)]) == 0
    assert main(["generate", str(export), "--prompt", "a", "--max_tokens", "1"]) == 0
    assert snapshot(run) == before
    assert "Traceback" not in capfd.readouterr().err


def finished_in(bucket):
    """The folders of the checkpoints, by step."""
    found = (re.fullmatch(r"(.*/checkpoints/(\d+)/)commit_success.txt", name) for name in bucket.names())
    return {int(match[2]): match[1] for match in found if match}


def sound_steps_in(bucket, copy):
    shutil.rmtree(copy, ignore_errors=True)
    for (step, folder), name in itertools.product(finished_in(bucket).items(), bucket.names()):
        if name.startswith(folder) and not name.endswith("/"):
            (file := copy / f"checkpoints/{step}" / name.removeprefix(folder)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(bucket.read(name))
    return sound_steps(copy)


def exit_code_in(bucket, arguments, number, kind, witness):
    """At that write or deletion among the checkpoints, the process is killed, or three requests of any kind fail."""
    changes, failures = itertools.count(), []

    def fails(method, path):
        if method != "GET" and "/checkpoints/" in path:
            witness.sees(finished_in(bucket), path if method == "DELETE" and "commit_success" not in path else "")
            if (is_due := next(changes) == number) and kind == "SIGKILL":
                process.kill()
            elif is_due:
                failures.extend([int(kind)] * 3)
        return failures and failures.pop()

    bucket.fails = fails
    result = finish(process := start_jaxlm(*arguments))
    assert "Traceback" not in result.stderr
    return result.returncode


@pytest.mark.slow
@pytest.mark.parametrize(("kinds", "seed"), seeds("SIGKILL 403 503", [], range(8)))
def test_no_name_and_no_fault_costs_a_checkpoint_in_a_bucket(config, tmp_path, bucket, kinds, seed):
    """Unlike on a disk, TensorStore's own calls are among those that fail."""
    chance = random.Random(seed)
    run = "a" + "".join(chance.choices([piece for piece in PIECES[:-1] if piece not in "#?\n"], k=4))
    witness = Witness(keep=chance.randint(1, 2))
    changes = {"out_dir": f"gs://bucket/{run}", "checkpoint.every": 1, "checkpoint.keep": witness.keep}
    path = config_file(override(config, changes | {"recovery.snapshot_every": 0}), tmp_path / "config.py")

    for kind in [*chance.sample(kinds.split(), 2), None]:
        number = chance.randrange(3 * WRITES_IN_A_SAVE) if kind else -1
        code = exit_code_in(bucket, ["train", "--config", path], number, kind, witness)
        witness.assert_nothing_lost(sound_steps_in(bucket, tmp_path / "copy"), code)
        if f"{run}/run.lock" in bucket.names():
            bucket.delete(f"{run}/run.lock")  # in place of a wait for the lease to run out
    assert code == 0
    assert not any("set-aside" in name for name in bucket.names())


def test_a_run_that_is_copied_under_a_pattern_resumes_and_keeps_checkpoints_that_open(config, tmp_path):
    config = override(config, {"checkpoint.every": 1, "checkpoint.keep": 2})
    fit(config, {"train.stop_at": 4})
    copy = shutil.copytree(config.out_dir, tmp_path / "proj [old]/lr[3e-4]")
    fit(config, {"out_dir": copy})
    assert [event["step"] for event in events(copy, "resumed")] == [4]
    assert sound_steps(copy) == [5, 6]


@pytest.mark.parametrize("is_supervised", [False, True])
@pytest.mark.parametrize("is_taken", [False, True])
def test_a_run_whose_folder_is_gone_writes_no_more(config, tmp_path, monkeypatch, request, is_taken, is_supervised):
    run, others = Path(config.out_dir), {}

    def take_away(_):
        run.rename(tmp_path / "moved")
        if is_taken:
            run.mkdir()
            (run / "run.lock").write_text("process 1 on another host")
            others.update(snapshot(run))

    before_step(monkeypatch, 3, take_away)
    if is_supervised:
        token = (lock := locked(str(run))).__enter__()
        request.addfinalizer(lambda: lock.__exit__(None, None, None))
        monkeypatch.setattr(storage._claims[-1], "folder", "elsewhere")  # as if another process held it
        monkeypatch.setattr("jaxlm.recovery.preflight.supervisor_info", lambda: SupervisorInfo(0, lock=token))
    with pytest.raises(FolderLost, match="was removed, moved or taken"):
        fit(config, {"recovery.snapshot_every": 1, "log.to": ("csv", "tensorboard")})
    assert (run.exists(), snapshot(run)) == (is_taken, others)


def test_a_worker_takes_the_lock_only_where_its_supervisor_cannot_reach(config, monkeypatch):
    def supervise(token, **more):
        for variable in SupervisorInfo(0, lock=token, **more).as_environment().items():
            monkeypatch.setenv(*variable)

    supervise("a token")
    with pytest.raises(FolderLost), hold_run_folder(config):
        pass
    supervise("a token", host="one without this disk")
    with hold_run_folder(config), pytest.raises(InputError, match="is in use"), locked(config.out_dir):
        pass
    with locked(config.out_dir) as token:
        supervise(token, host="one that shares it")
        with hold_run_folder(config):
            assert token in Path(config.out_dir, "run.lock").read_text()
