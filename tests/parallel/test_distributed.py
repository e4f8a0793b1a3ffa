"""Jobs that are meant for GPUs or TPUs, on stand-ins for their machines."""

import contextlib
import os
import socket
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import pytest
from jax._src import cloud_tpu_init, xla_bridge
from jax._src.clusters import cloud_tpu_cluster

from jaxlm import _compat
from jaxlm.cli import launch, main
from jaxlm.errors import InputError, JaxlmError
from jaxlm.parallel import devices, distributed
from jaxlm.parallel.distributed import join_cluster, shared_context
from tests.support import config_file, read_jsonl, run_jaxlm

V5E, V6E, NETWORK_CARD = "0x0063", "0x006f", "0x0042"
ONE_HOST = {"agent-worker-number": "0", "worker-network-endpoints": "a:1:10.0.0.1", "tpu-env": ""}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Call it to describe one on which JAX, as here, has only CPUs."""
    jax.devices()

    def describe(variables="", gpus=0, google_devices=()):
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))
        jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS"))
        for number in range(gpus):
            (tmp_path / f"nvidia{number}").touch()
        for number, product in enumerate(google_devices):
            (device := tmp_path / f"0000:00:0{number}.0").mkdir()
            (device / "vendor").write_text("0x1ae0\n")
            (device / "device").write_text(f"{product}\n")

    for name in list(os.environ):
        if name.startswith(("JAX_PLATFORMS", "CUDA_", "SLURM_", "TPU_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(devices, "_NVIDIA_FILES", [f"{tmp_path}/nvidia[0-9]*"])
    monkeypatch.setattr(devices, "CUDA_PLUGINS", ["json"])  # installed, and no use to JAX
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(cloud_tpu_init, "get_tpu_library_path", lambda: None)
    monkeypatch.setattr(xla_bridge, "_backend_factories", {"cpu": xla_bridge._backend_factories["cpu"]})
    monkeypatch.setattr(distributed, "_mismatched_plugins", list)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", Mock(side_effect=ConnectionError))
    before = {name: jax.config.values[name] for name in jax.config.values if "platforms" in name or "visible" in name}
    yield describe
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def join_on_tpu(machine, monkeypatch):
    """Call it to join on a TPU host that works, for the place that the process takes, if any."""

    def join(variables="", metadata=None, processes_seen=None):
        machine(variables, google_devices=[V5E] * 4)
        if metadata is not None:
            answers = defaultdict(lambda: ("", 404), {key: (value, 200) for key, value in metadata.items()})
            monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", answers.__getitem__)
        monkeypatch.setattr(_compat, "backends_are_initialized", lambda: bool(processes_seen))
        monkeypatch.setattr(jax, "process_count", lambda: processes_seen)
        join_cluster()
        return initialize.call_args and initialize.call_args.args

    monkeypatch.setattr(cloud_tpu_init, "get_tpu_library_path", lambda: "libtpu.so")
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax.distributed, "initialize", initialize := Mock())
    monkeypatch.setattr(distributed, "_rendezvous", Mock())
    monkeypatch.setattr(socket, "gethostbyname", lambda name: name)
    return join


@pytest.mark.smoke
@pytest.mark.parametrize(
    "host",
    [
        pytest.param({"variables": "TPU_PROCESS_ADDRESSES=local TPU_SKIP_MDS_QUERY=1"}, id="Kaggle"),
        pytest.param({"variables": "TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0"}, id="Colab"),
        pytest.param({"variables": "TPU_SKIP_MDS_QUERY=1"}, id="told to ask nobody"),
        pytest.param({"processes_seen": 1}, id="after jax.devices()"),
        pytest.param({"metadata": ONE_HOST}, id="a TPU VM"),
        pytest.param({"variables": "TPU_WORKER_HOSTNAMES=a,b TPU_PROCESS_BOUNDS=1,1,1"}, id="one host of a pod"),
    ],
)
def test_a_single_tpu_host_joins_nothing(join_on_tpu, host):
    assert join_on_tpu(**host) is None


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("variables", "metadata", "place"),
    [
        ("", {"agent-worker-number": "1", "worker-network-endpoints": "a:1:first,b:2:second"}, ("first", 2, 1)),
        ("TPU_WORKER_HOSTNAMES=a,b,c TPU_WORKER_ID=2", {}, ("a", 3, 2)),
        ("MEGASCALE_NUM_SLICES=2 MEGASCALE_SLICE_ID=1 MEGASCALE_COORDINATOR_ADDRESS=m", ONE_HOST, ("m", 2, 1)),
        ("", ONE_HOST | {"tpu-env": "MEGASCALE_NUM_SLICES: '4'\nMEGASCALE_COORDINATOR_ADDRESS: 'm'"}, ("m", 4, 0)),
    ],
)
def test_pods_and_slices_are_joined(join_on_tpu, variables, metadata, place):
    address, count, rank = join_on_tpu(variables, metadata)
    assert (address.partition(":")[0], count, rank) == place


@pytest.mark.parametrize(
    ("host", "problem"),
    [
        ({"metadata": ONE_HOST | {"worker-network-endpoints": "a,b"}, "processes_seen": 2}, "used JAX before joining"),
        ({}, "cannot ask the metadata server.*set TPU_WORKER_HOSTNAMES=localhost"),
        ({"variables": "LOCAL_RANK=1"}, "would each claim all of its TPU chips"),
    ],
)
def test_a_tpu_host_that_cannot_join_says_why(join_on_tpu, host, problem):
    with pytest.raises(InputError, match=problem):
        join_on_tpu(**host)


@pytest.mark.parametrize(("chips", "grid"), [([V5E] * 4, "2,2,1"), ([V5E] * 8, "4,2,1"), ([V6E] * 8, "2,4,1")])
def test_local_workers_take_a_chip_each_and_none_is_dropped(machine, monkeypatch, capsys, chips, grid):
    machine(google_devices=[NETWORK_CARD, *chips])
    monkeypatch.setattr(launch, "Supervisor", supervisor := Mock())
    assert main(["launch", "local", "--processes", "3", "--", "--config", "tiny"]) == 2
    assert f"--processes must be 1 or {len(chips)}" in capsys.readouterr().err

    assert main(["launch", "local", "--processes", str(len(chips)), "--", "--config", "tiny"]) == 0
    *_, slots, policy = supervisor.call_args.args
    assert (len(slots), policy.shrink_after) == (len(chips), 0)
    addresses = ",".join(f"localhost:{port}" for port in sorted({s.environment["TPU_PROCESS_PORT"] for s in slots}))
    for number, slot in enumerate(slots):
        names = ("TPU_VISIBLE_CHIPS", "CLOUD_TPU_TASK_ID", "TPU_PROCESS_BOUNDS", "TPU_PROCESS_ADDRESSES")
        assert [slot.environment[name] for name in names] == [str(number), str(number), grid, addresses]

    machine("JAX_PLATFORMS=cpu")
    assert main(["launch", "local", "--processes", "3", "--", "--config", "tiny"]) == 0


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("description", "problem"),
    [
        ({"gpus": 1}, "has an NVIDIA GPU, but JAX cannot use a GPU: no CUDA plugin.*\n.*driver 580.*`cuda12`"),
        ({"variables": "CUDA_VISIBLE_DEVICES=0"}, "CUDA_VISIBLE_DEVICES is 0, but"),
        ({"variables": "SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES="}, "Slurm gave this job GPUs, but"),
        ({"variables": "SLURM_JOB_ID=7 SLURM_JOB_GPUS=0"}, "Slurm gave this job GPUs, but"),
        ({"variables": "SLURM_JOB_ID=7", "gpus": 1}, "has an NVIDIA GPU"),
        ({"variables": "JAXLM_ACCELERATOR=GPU"}, "launched on GPUs, but"),
        ({"variables": "JAX_PLATFORMS=cuda,cpu"}, "set to use cuda,cpu, but"),
        ({"variables": "JAXLM_ACCELERATOR=TPU"}, "launched on TPUs, but"),
        ({"google_devices": [V6E]}, "has TPU chips, but JAX cannot use a TPU: libtpu is not installed.\n.*extra `tpu`"),
    ],
)
def test_a_job_for_accelerators_does_not_run_on_cpus(machine, monkeypatch, description, problem):
    machine(**description)
    with pytest.raises(InputError, match=f"{problem}(?s:.*)JAX_PLATFORMS=cpu"):
        join_cluster()
    machine("JAX_PLATFORMS=cpu")
    join_cluster()


def test_a_laptop_with_a_gpu_and_no_cuda_extra_trains_on_its_cpu(machine, monkeypatch):
    machine(gpus=1)
    monkeypatch.setattr(devices, "CUDA_PLUGINS", ["not_installed"])
    assert devices.wanted_accelerator(None) is None


def test_loading_a_model_falls_back_to_cpus(machine):
    machine("CUDA_VISIBLE_DEVICES=0")
    join_cluster(allows_cpus=True)
    assert jax.default_backend() == "cpu"


@pytest.mark.parametrize(
    "description",
    [
        {"google_devices": [NETWORK_CARD]},
        {"variables": "CUDA_VISIBLE_DEVICES=", "gpus": 1},
        {"variables": "CUDA_VISIBLE_DEVICES=-1", "gpus": 1},
        {"variables": "SLURM_JOB_ID=7 SLURM_GPUS_ON_NODE=0", "gpus": 8},
    ],
)
def test_a_job_without_accelerators_is_left_alone(machine, monkeypatch, description):
    machine(**description)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert devices.wanted_accelerator(None) is None


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (["cpu"], "no device was found"),
        (AssertionError(), "no device was found"),
        (RuntimeError("no supported devices (you may need to uninstall the plugin)"), "no supported devices"),
    ],
)
def test_a_plugin_that_opens_no_gpu_is_final_unless_it_once_did(machine, monkeypatch, outcome, cause):
    machine(gpus=1)
    xla_bridge._backend_factories["cuda"] = SimpleNamespace(c_api=object())
    for code in (2, 1):
        monkeypatch.setattr(jax, "default_backend", Mock(side_effect=outcome))
        with pytest.raises(JaxlmError, match=f"cannot use a GPU: {cause}.\n") as raised:
            join_cluster()
        assert raised.value.exit_code == code
        machine("JAXLM_DEVICES_WORKED=1")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    join_cluster()


@pytest.mark.parametrize(("is_in_cluster", "code"), [(False, 2), (True, 1)])
def test_a_slice_that_fails_to_start_is_worth_a_restart(join_on_tpu, monkeypatch, is_in_cluster, code):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: is_in_cluster)
    monkeypatch.setattr(jax, "default_backend", Mock(side_effect=RuntimeError("deadline exceeded")))
    with pytest.raises(JaxlmError, match="cannot use a TPU: deadline exceeded") as raised:
        join_on_tpu(metadata=ONE_HOST)
    assert raised.value.exit_code == code


@pytest.mark.slow
def test_a_launch_with_a_broken_plugin_gives_the_cause_and_does_not_restart(tmp_path, config):
    files = {
        "jax_plugins/broken.py": "def initialize(): raise RuntimeError('Outdated cuDNN installation found.')",
        "jax_cuda12_plugin-0.4.30.dist-info/METADATA": "Name: jax-cuda12-plugin\nVersion: 0.4.30\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    command = ["launch", "local", "--processes", "2", "--", "--config", config_file(config, tmp_path / "config.py")]

    result = run_jaxlm(*command, JAX_PLATFORMS="", CUDA_VISIBLE_DEVICES="0,1", PYTHONPATH=str(tmp_path))

    assert result.returncode == 2, result.stderr
    assert "jax-cuda12-plugin is 0.4.30, and jaxlib" in result.stderr
    assert "its plugin failed to load: Outdated cuDNN installation found." in result.stderr
    assert "Traceback" not in result.stderr
    assert [event["event"] for event in read_jsonl(tmp_path / "run/events.jsonl")].count("worker_started") == 2


def test_a_shared_context_lasts_until_its_last_user_leaves_in_any_order():
    events = []

    @contextlib.contextmanager
    @shared_context
    def shared():
        events.append("set up")
        yield
        events.append("undone")

    first, second = shared(), shared()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert events == ["set up"]
    second.__exit__(None, None, None)
    with pytest.raises(ZeroDivisionError), shared():
        events.append(1 / 0)
    assert events == ["set up", "undone"] * 2
