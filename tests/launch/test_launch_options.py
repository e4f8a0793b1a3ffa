"""What `jaxlm launch` decides with no cluster at hand: hostfiles, refusals, scripts and dry runs."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from importlib.metadata import PackageNotFoundError
from unittest.mock import Mock

import pytest

from jaxlm.cli import main
from jaxlm.config.loading import load_config, shipped_configs
from jaxlm.errors import InputError
from jaxlm.launch import slurm
from jaxlm.launch.hosts import filter_hosts, localhost_slots, read_hostfile
from jaxlm.launch.slots import AGENT_MODULE, Slot
from jaxlm.launch.tpu_bundle import shared_files
from tests.support import ROOT

TWO = {"node1": [0, 1, 2, 3], "me@node2": [0, 1]}
TPU = "tpu --name pod --zone us-east5-b --accelerator v6e-8 --dry-run"
ON_A_BUCKET = "-- --config tiny --out_dir gs://bucket/run"


@pytest.mark.parametrize(
    "content",
    [
        b"node1 slots=4\nme@node2 slots=2",
        b"\xef\xbb\xbfnode1 slots=4\r\n\r\nme@node2 slots=2\r\n",
        b"# rack 1\n\n  node1\tslots = 4  # new\n#node3 slots=8\nme@node2\xc2\xa0slots=2 \n\n",
    ],
)
def test_a_hostfile_as_people_save_it(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert read_hostfile(tmp_path / "hosts") == TWO


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"a slots=1\n\nb slots=eight", r"hosts:3: .* not 'b slots=eight'"),
        (b"a", "hosts:1: "),
        (b"a slots=0", "hosts:1: "),
        (b"-v slots=1", "hosts:1: "),
        (b"a slots=1\na slots=2", "hosts:2: a is listed twice"),
        (b"# none", "lists no host"),
        ("a slots=1".encode("utf-16"), "not UTF-8"),
        pytest.param(b"#" * 5_000_000, "too long for a hostfile", id="long"),
        pytest.param(b"x\n" * 1000, "^20 problems", id="many problems"),
        pytest.param(b"".join(b"n%d slots=9999\n" % n for n in range(200)), "limit is 1,048,576", id="many slots"),
    ],
)
def test_a_bad_hostfile_is_located(tmp_path, content, problem):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(InputError, match=problem):
        read_hostfile(tmp_path / "hosts")


def test_filters():
    assert filter_hosts(TWO, "node2@node1:2,0", None) == {"node1": [0, 2], "me@node2": [0, 1]}
    assert filter_hosts(TWO, None, "node1:1@node2") == {"node1": [0, 2, 3]}
    assert filter_hosts(TWO, "node1", "node1:0") == {"node1": [1, 2, 3]}
    for include, exclude, problem in [
        ("nodee1", None, "--include names the unknown host 'nodee1'; did you mean node1"),
        (None, "node2:2", "--exclude: node2 has no slot '2'"),
        ("node1:", None, "has no slot ''"),
        ("node1", "node1", "leave no slot"),
    ]:
        with pytest.raises(InputError, match=problem):
            filter_hosts(TWO, include, exclude)


def test_without_a_hostfile_the_devices_are_this_machines(monkeypatch):
    monkeypatch.setattr("glob.glob", lambda pattern: ["/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia2"])
    assert [slot.environment for slot in localhost_slots(None, None)] == [{}]
    assert [slot.environment["LOCAL_RANK"] for slot in localhost_slots(None, "localhost:1")] == ["0", "2"]
    assert {slot.environment["JAXLM_ACCELERATOR"] for slot in localhost_slots("localhost", None)} == {"GPU"}


def test_the_code_of_a_command_that_reached_no_agent_is_not_the_workers():
    process = Slot("far", agent=["sh", "-c", "echo no route; exit 2"]).start([], {})
    assert (list(process.lines()), process.wait(), process.has_started()) == ([b"no route\n"], 1, False)


def test_a_remote_worker_that_reads_its_input_takes_none_of_the_supervisors_signals(tmp_path):
    """As `jaxlm.debug` does. The worker here is a stand-in, which reads to the end of its input."""
    worker = "import sys, time\nif 'jaxlm.train' in sys.orig_argv: print(repr(sys.stdin.read())); time.sleep(600)"
    (tmp_path / "sitecustomize.py").write_text(worker)
    environment = {"PYTHONPATH": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    process = Slot("far", environment, [sys.executable, "-m", AGENT_MODULE]).start([], {})
    (give_up := threading.Timer(60, process.send_signal, [signal.SIGKILL])).start()
    lines = process.lines()
    first = next(lines)
    give_up.cancel()
    process.send_signal(signal.SIGTERM)
    assert (first, list(lines), process.wait()) == (b"''\n", [], -signal.SIGTERM)


@pytest.mark.parametrize(
    ("switch", "parameters", "network", "lacking"),
    [
        ("switch/none", "(null)", None, None),
        (
            "switch/hpe_slingshot",
            "vnis=1024-4095,job_vni,single_node_vni=user",
            "depth=8,job_vni,single_node_vni",
            None,
        ),
        ("switch/hpe_slingshot", "job_vni=none,single_node_vni=all", None, "job_vni"),
        ("switch/hpe_slingshot", "(null)", None, "job_vni and single_node_vni"),
    ],
)
def test_on_slingshot_all_steps_use_the_jobs_network(
    tmp_path, monkeypatch, caplog, switch, parameters, network, lacking
):
    settings = f"SwitchParameters        = {parameters}\nSwitchType              = {switch}"
    programs = {
        "scontrol": f"if [ $2 = config ]; then echo '{settings}'; else echo n1 n2; fi",
        "srun": 'while [ "${1#--}" != "$1" ]; do echo "$1"; shift; done; SLINGSHOT_VNIS=1030,1025 exec "$@"',
        "python": "printenv SLINGSHOT_VNIS",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-2]")
    monkeypatch.setenv("SLURM_NETWORK", "depth=8")
    monkeypatch.setattr(sys, "executable", "python")

    *options, vnis = subprocess.check_output(slurm._slots()[1].agent, text=True).split()

    assert dict(option.partition("=")[::2] for option in options).get("--network") == network
    assert vnis == ("1025" if network else "1030,1025")
    assert re.findall("lack (.*), so", caplog.text) == ([lacking] if lacking else [])


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("local --processes 0 -- --config tiny", "at least 1"),
        ("local --restarts -1 -- --config tiny", "at least 0"),
        ("local --config tiny", "go after a lone --"),
        ("hosts --hostfile nowhere -- --config tiny", "cannot read the hostfile nowhere"),
        ("hosts --env KEY=swordfish -- --config tiny", "export KEY first"),
        ("slurm --time 4:00 -- --config tiny", "MINUTES or"),
        ("slurm --time 5 --dry-run -- --config tiny", "leaves no time to train"),
        ("slurm --dry-run -- --config tiny --optim.lr fast", "optim.lr must be"),
        ("slurm --here -- --config tiny", "only in a batch script"),
        (f"{TPU} -- --config tiny", "out_dir must be on gs://"),
        (f"{TPU} --name My_Pod {ON_A_BUCKET}", "--name takes"),
        (f"{TPU} --zone us-east5 {ON_A_BUCKET}", "--zone must be"),
        (f"{TPU} --accelerator h100 {ON_A_BUCKET}", "--accelerator must be"),
        (f"{TPU} --gcloud network=mine labels=team=a {ON_A_BUCKET}", "--gcloud cannot take labels,"),
        (f"{TPU} --gcloud metadata=startup-script=true {ON_A_BUCKET}", "cannot take metadata=startup-script,"),
        (f"{TPU} {ON_A_BUCKET} --data.train text.jsonl", "text.jsonl, which the pod cannot see"),
        (f"{TPU} {ON_A_BUCKET} --data.tokenizer ./mine.model", "data.tokenizer names"),
        (f"{TPU} {ON_A_BUCKET} --objective.name distill --objective.teacher ./big", "objective.teacher names"),
        (f"{TPU} --slices 2 {ON_A_BUCKET}", "train.batch_size (8) must be a multiple of mesh.data x mesh.fsdp (16)"),
        (f"{TPU} --accelerator v5p-8 {ON_A_BUCKET} --mesh.fsdp 8", "number of devices (4)"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(command, problem, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    try:
        code = main(["launch", *command.split()])
    except SystemExit as leaving:
        code = leaving.code
    printed = capsys.readouterr()
    assert (code, printed.out, list(tmp_path.iterdir())) == (2, "", [])
    assert problem in printed.err
    assert "swordfish" not in printed.err


def example(name, tmp_path, **variables):
    """The output of a dry run, where no program but jaxlm can be found."""
    (tmp_path / "jaxlm").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m jaxlm "$@"\n')
    (tmp_path / "jaxlm").chmod(0o755)
    environment = os.environ | variables | {"PATH": str(tmp_path), "DRY_RUN": "1", "HF_TOKEN": "swordfish"}
    output = subprocess.check_output([ROOT / "launch" / name], cwd=ROOT, env=environment, text=True)
    assert "swordfish" not in output
    return output.splitlines()


def test_the_examples_hold(tmp_path):
    (create,) = (line for line in example("tpu.sh", tmp_path, BUCKET="gs://b") if " create " in line)
    assert {"--accelerator-type=v6e-16", "--runtime-version=v2-alpha-tpuv6e", "--spot"} <= set(create.split())
    wanted = ("nodes=2", "ntasks-per-node=8", "gpus-per-node=8", "time=240", "signal=B:USR1@300", "partition=p")
    assert {f"#SBATCH --{option}" for option in wanted} <= set(example("slurm.sh", tmp_path, PARTITION="p"))
    assert read_hostfile(ROOT / "launch/hostfile") == {"node1": [*range(8)], "node2": [*range(8)]}


def test_a_pod_gets_the_same_config_and_this_environments_versions(tmp_path, monkeypatch):
    import jax

    for name in shipped_configs():
        config = load_config(name)
        files = shared_files(config)
        (tmp_path / "config.py").write_bytes(files["config.py"])
        assert load_config(str(tmp_path / "config.py")) == config
    assert f"jax=={jax.__version__}" in files["constraints.txt"].decode().split()
    assert re.findall(r"^jax(?:\[\w+\])?(?=[<>;])", files["requirements.txt"].decode(), re.MULTILINE) == [
        "jax",
        "jax[tpu]",
    ]
    package = {path for path in (ROOT / "jaxlm").rglob("*.*") if "__pycache__" not in path.parts}
    assert {ROOT / name for name in files if name.startswith("jaxlm/")} == package

    declared = ["a>=1", "b; (os_name == 'posix') and extra == 'tpu'", 'c; extra == "wandb"', "d; extra == 'mlflow'"]
    monkeypatch.setattr("importlib.metadata.requires", lambda package: declared)
    files = shared_files(load_config("tiny", ["--log.to", "wandb"]))
    assert files["requirements.txt"] == b"a>=1\nb; (os_name == 'posix')\nc\n"

    monkeypatch.setattr("importlib.metadata.requires", Mock(side_effect=PackageNotFoundError))
    with pytest.raises(InputError, match="jaxlm must be installed"):
        shared_files(load_config("tiny"))
