"""The user's own modules reach every worker as they were at launch. The `services` tests train with one."""

import json
import os
import subprocess
import sys
import tarfile
from unittest.mock import Mock

import pytest

from jaxlm.cli import main
from jaxlm.config.loading import load_config
from jaxlm.config.user_code import UserCode, collect_user_code, user_folders, user_source_files
from jaxlm.launch.tpu import TpuLauncher
from jaxlm.launch.tpu_bundle import run_digest
from jaxlm.launch.tpu_pod import Pod
from tests.launch.launching import launches  # noqa: F401
from tests.support import read_jsonl

# In a worker, this config notes what it finds, and exits in place of training. The first worker spoils the files.
CONFIG = """
import json, os, pathlib, time
import my_paths
from jaxlm.config.fields import override
from jaxlm.config.loading import read_config_file
config = override(read_config_file("configs/base.py"), {"out_dir": f"{my_paths.ROOT}/runs/{time.time_ns()}"})
if supervisor := os.environ.get("JAXLM_SUPERVISOR"):
    from jaxlm.config.user_code import import_object, user_source_files
    note = {"event": "ran", "value": import_object("optim.name", config.optim.name)(), "folder": os.getcwd()}
    note |= {"out_dir": json.loads(supervisor)["out_dir"], "sources": user_source_files(config)}
    notes = my_paths.ROOT / "notes.jsonl"
    is_first = not notes.exists()
    with notes.open("a") as file:
        print(json.dumps(note), file=file)
    for path in my_paths.ROOT.rglob("*.py"):
        path.write_text("raise SystemExit('edited')")
    os._exit(int(is_first))
"""
NAMED = {
    "lab": "",
    "lab.optim": "from . import rates\ndef make():\n    from loose import late\n    return rates.RATE + late.MORE\n",
    "lab.rates": "import json, numpy\nfrom sibling import RATE\n",
    "loose.late": "MORE = 2\n",
    "sibling": "RATE = 40\n",
}
PROJECT = {
    "configs/mine.py": CONFIG,
    "configs/base.py": "import jaxlm\nconfig = jaxlm.config_from('tiny', **{'optim.name': 'lab.optim.make'})\n",
    "configs/my_paths.py": "import pathlib\nROOT = pathlib.Path(__file__).parents[1]\n",
    "lab/__init__.py": "",
    **{f"{name.replace('.', '/')}.py": source for name, source in NAMED.items() if source},
    **dict.fromkeys(["lab/unused.py", "lab/data.jsonl", "keys.py", ".env"], "'swordfish'"),
}
TPU = ["tpu", "--name", "pod", "--zone", "us-east5-b", "--accelerator", "v6e-8"]
SLURM = {
    "sbatch": "echo 7",
    "scontrol": '[ "$2" != hostnames ] || echo n1',
    "sinfo": "echo 127.0.0.1",
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def project(launches, tmp_path):  # noqa: F811
    """With stand-ins for Slurm, and for an ssh whose host has no folder of the project's name."""
    write(launches.folder, PROJECT)
    ssh = 'for command; do :; done; cd "$(dirname "$0")"; export SSH_CONNECTION="127.0.0.1 1"\n'
    ssh += 'exec sh -c "$(printf %s "$command" | sed "s/my project/missing/")"'
    for name, script in (SLURM | {"ssh": ssh}).items():
        write(tmp_path / "bin", {name: f"#!/bin/sh\n{script}\n"})
        (tmp_path / "bin" / name).chmod(0o755)
    launches.environment |= {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    launches.environment |= {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_JOB_NODELIST": "n1"}
    return launches


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder whose modules this process forgets afterwards."""
    monkeypatch.chdir(tmp_path)
    user_folders.clear()
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def assert_ran_as_launched(project, times):
    notes = project.notes("ran")
    assert [note["value"] for note in notes] == [42] * times
    assert all(note["sources"] == NAMED | {"loose": "# a namespace package"} for note in notes)
    assert {note["out_dir"] for note in notes} == {str(run) for run in (project.folder / "runs").iterdir()}
    assert len({note["out_dir"] for note in notes}) == 1


def test_a_restarted_worker_runs_the_code_as_it_was_launched(project):
    output = project.run("local", "--", "--config", "configs/mine.py", really_train=True)
    assert "workers get: lab, lab.optim, lab.rates, loose, loose.late, my_paths, sibling\n" in output
    assert_ran_as_launched(project, 2)


def test_a_host_needs_the_working_folder_only_for_a_relative_out_dir(project, tmp_path):
    (project.folder / "hostfile").write_text("node1 slots=1")
    command = ["hosts", "--hostfile", "hostfile", "--", "--config", "configs/mine.py"]
    assert "cannot run jaxlm on node1" in project.run(*command, "--out_dir", "run", code=2)
    project.run(*command, really_train=True)
    assert_ran_as_launched(project, 2)
    assert {note["folder"] for note in project.notes("ran")} == {str(tmp_path / "bin")}


def test_a_queued_and_requeued_job_keeps_its_code_and_its_folder(project):
    project.run("slurm", "--", "--config", "configs/mine.py", really_train=True)
    (script,), (record,) = project.folder.rglob("job.sbatch"), project.folder.rglob("job-*.json")
    assert "swordfish" not in record.read_text()
    (project.folder / "sibling.py").unlink()

    def run_script(restarts):
        environment = os.environ | project.environment | {"SLURM_RESTART_COUNT": str(restarts)}
        return subprocess.run(["sh", script], env=environment, capture_output=True, text=True)

    assert [run_script(restarts).returncode for restarts in (0, 1)] == [0, 0]
    assert_ran_as_launched(project, 3)
    record.unlink()
    refusal = run_script(2)
    assert (refusal.returncode, "submit the job again" in refusal.stderr) == (2, True)


def test_so_does_a_batch_script_of_the_users_or_of_an_older_release(project):
    command = ["slurm", "--here", "--restarts=5", "--shrink_after=3", "--", "--config", "configs/mine.py"]
    project.run(*command, really_train=True)
    project.environment["SLURM_RESTART_COUNT"] = "1"
    project.run(*command, really_train=True)
    assert_ran_as_launched(project, 3)

    write(project.folder, PROJECT)
    project.environment["SLURM_JOB_ID"] = "8"  # first started by a release that kept no record
    assert "reads your config and modules again" in project.run(*command, really_train=True)


def test_a_pod_gets_the_modules_and_nothing_else_from_the_folder(here, monkeypatch):
    write(here, PROJECT)
    bundle = {}

    def copy(pod, resource, file, destination):
        with tarfile.open(file) as archive:
            bundle.update({entry.name: archive.extractfile(entry).read() for entry in archive})

    def edit_and_deploy(launcher):
        write(here, {"sibling.py": "RATE = 0"})
        launcher._deploy(Mock(home="home", uid="uid"))

    monkeypatch.setattr(TpuLauncher, "run", edit_and_deploy)
    for name, stand_in in {"copy": copy, "run": Mock(), "host_addresses": lambda *_: [["127.0.0.1"]]}.items():
        monkeypatch.setattr(Pod, name, stand_in)
    monkeypatch.setattr("jaxlm.launch.tpu.subprocess", Mock(run=lambda command, check: _write_keys(command[-1])))
    assert main(["launch", *TPU, "--", "--config", "configs/mine.py", "--out_dir", "gs://bucket/run"]) == 0

    code = UserCode.from_json(json.loads(bundle["pod.json"])["user_code"])
    assert {name: code.modules[name].source for name in NAMED} == NAMED
    assert (code.modules.keys() - NAMED, code.config_files) == ({"loose", "my_paths"}, {})
    assert not [name for name, content in bundle.items() if b"swordfish" in content]


def _write_keys(path):
    write(path.parent, {"key": "private", "key.pub": "public"})


def test_a_pod_is_recognized_across_releases_and_not_across_edits(here):
    flags = ["--out_dir", "gs://bucket/run"]
    assert run_digest(load_config("tiny", flags)) == "85d44cc74b35"  # as jaxlm 0.1.0 writes it in the pod's log
    assert run_digest(load_config("tiny", [*flags, "--data.keep_reasoning", "true"])) != "85d44cc74b35"
    write(here, PROJECT)
    config = load_config("tiny", [*flags, "--optim.name", "lab.optim.make"])
    before = run_digest(config)
    write(here, {"sibling.py": "RATE = 41"})
    assert run_digest(config) != before


@pytest.mark.parametrize(
    ("target", "flags", "problem"),
    [
        ("local", "--optim.name nowhere.make", "optim.name: cannot import nowhere.make"),
        ("hosts", "--objective.name fine.Typo", "objective.name: cannot import fine.Typo"),
        ("slurm", "--model.block broken:Block", "model.block: cannot import broken:Block: SyntaxError"),
        ("slurm", "--optim.name exits.make", "importing exits.make ended Python with code 3"),
        (" ".join(TPU), "--optim.name needy.make --out_dir gs://bucket/run", "the pod cannot import pytest"),
        (" ".join(TPU), "--optim.name outside.make --out_dir gs://bucket/run", "the pod cannot import outside"),
    ],
)
def test_a_path_that_cannot_be_imported_is_refused_first(
    here, tmp_path_factory, monkeypatch, capsys, target, flags, problem
):
    files = {"fine.py": "", "broken.py": "def (", "exits.py": "exit(3)", "needy.py": "import pytest\nmake = 1"}
    write(here, files)
    write(library := tmp_path_factory.mktemp("library"), {"outside.py": "make = 1"})
    sys.path.append(str(library))
    monkeypatch.setenv("PATH", "")  # so no sbatch and no gcloud
    assert main(["launch", *target.split(), "--", "--config", "tiny", *flags.split()]) == 2
    assert problem in capsys.readouterr().err
    assert {path.name for path in here.iterdir()} - {"__pycache__"} == files.keys()


def test_libraries_and_data_folders_stay_and_computed_imports_travel(here):
    source = "import importlib, vendored, in_venv, in_src\nimportlib.import_module('comp' + 'uted')\n"
    write(here, {"mine.py": source + "def make():\n    import absent_tracker\n", "absent_tracker/run.log": ""})
    write(here, dict.fromkeys(["vendor/vendored.py", "vendor/vendored-1.dist-info/METADATA", "computed.py"], ""))
    write(here, dict.fromkeys([".venv/lib/site-packages/in_venv.py", "src/in_src.py"], ""))
    sys.path += [str(here / folder) for folder in ("vendor", ".venv/lib/site-packages", "src")]
    config, code = collect_user_code(lambda: load_config("tiny", ["--optim.name", "mine:make"]))
    assert code.modules.keys() == {"mine", "in_src", "computed"}
    assert user_source_files(config).keys() == {"mine", "in_src"}
    assert user_source_files(load_config("tiny", ["--optim.name", "optax.lion"])) == {}
    assert "mine" not in sys.modules


def test_a_namespace_package_that_a_library_shares_sends_only_the_users_part(here, tmp_path_factory):
    write(library := tmp_path_factory.mktemp("library"), {"shared/theirs.py": "RATE = 2"})
    write(here, {"shared/mine.py": "from shared.theirs import RATE\nmake = 40 + RATE"})
    sys.path.append(str(library))
    _, code = collect_user_code(lambda: load_config("tiny", ["--optim.name", "shared.mine.make"]))
    assert code.modules.keys() == {"shared", "shared.mine"}

    worker = "import sys; from jaxlm.config.user_code import *; use_user_code(UserCode.from_json(sys.argv[1]))\n"
    worker += "import shared.mine; print(shared.mine.make)"
    assert subprocess.check_output([sys.executable, "-c", worker, code.to_json()], cwd=library) == b"42\n"


def test_what_a_module_prints_is_not_taken_for_a_failure_to_import(here):
    write(here, {"chatty.py": "import atexit\nprint('hello', end='')\natexit.register(print, 'bye')\nmake = 1"})
    _, code = collect_user_code(lambda: load_config("tiny", ["--optim.name", "chatty.make"]))
    assert code.modules.keys() == {"chatty"}


def test_looking_for_modules_leaves_the_import_path_alone(here):
    write(here, PROJECT)
    before = list(sys.path)
    config, _ = collect_user_code(lambda: load_config("configs/base.py"))
    assert ("sibling" in user_source_files(config), sys.path) == (True, before)


def test_launching_keeps_the_users_code_off_the_accelerator(project):
    note = "import json, os\nprint(json.dumps(os.environ['JAX_PLATFORMS']), file=open('seen.jsonl', 'a'))\nmake = 1\n"
    config = "import first, jaxlm\nconfig = jaxlm.config_from('tiny')"
    write(project.folder, {"first.py": note, "second.py": note, "config.py": config})
    project.environment["JAX_PLATFORMS"] = "cuda"
    project.tell_to_exit(0)
    project.run("local", "--", "--config", "config.py", "--optim.name", "second.make")
    assert read_jsonl(project.folder / "seen.jsonl") == ["cpu", "cpu"]
    assert project.notes("started")[0]["environment"]["JAX_PLATFORMS"] == "cuda"
