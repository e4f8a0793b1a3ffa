"""The checks before step 1."""

import json
import os
import re
import subprocess
import sys

import jax
import pytest

from jaxlm import MeshConfig
from jaxlm.launch.workers import Address, coordination_service
from jaxlm.parallel.sharding import build_mesh
from jaxlm.recovery import preflight
from tests.support import ROOT, finish

CHECKS = """
import importlib.metadata, json, os, sys
from jaxlm import Config
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.parallel.distributed import barrier, join_cluster
from jaxlm.recovery.preflight import check_cluster, check_data, hold_run_folder

def verdict(check, argument):
    try:
        return check(argument)
    except InputError as error:
        return str(error)

def hold(config):
    with hold_run_folder(config):
        pass

join_cluster()
rank, shared = int(os.environ["JAX_PROCESS_ID"]), Config(out_dir=sys.argv[1])
verdicts = {
    "same": verdict(check_cluster, override(shared, {"data.cache_dir": f"disk{rank}"})),
    "same data": verdict(check_data, {"data fingerprint": "ab"}),
    "config": verdict(check_cluster, override(shared, {"seed": rank})),
    "data": verdict(check_data, {"bytes of data": 5, "data fingerprint": f"ab{rank}"}),
    "code": verdict(check_cluster, override(shared, {"objective.name": "mine.Loss"})),
    "folder": verdict(hold, Config(out_dir="run")),
}
if rank:
    version = importlib.metadata.version
    importlib.metadata.version = lambda name: "0.1" if name == "optax" else version(name)
verdicts["version"] = verdict(check_cluster, shared)
print(json.dumps(verdicts), flush=True)
barrier("end")
os._exit(0)
"""


@pytest.mark.slow
def test_every_process_names_the_same_differences(tmp_path):
    hosts = [tmp_path / name for name in "ab"]
    with coordination_service(Address(), 2) as cluster:
        workers = []
        for rank, host in enumerate(hosts):
            (host / "run").mkdir(parents=True)
            (host / "mine.py").write_text(f"Loss = {rank}")
            environment = os.environ | cluster | {"JAX_PROCESS_ID": str(rank), "PYTHONPATH": str(ROOT)}
            command = [sys.executable, "-c", CHECKS, tmp_path / "shared"]
            workers.append(subprocess.Popen(command, cwd=host, env=environment, stdout=subprocess.PIPE))
        first, second = (json.loads(finish(worker).stdout.splitlines()[-1]) for worker in workers)

    assert first == second
    assert first["same"] is first["same data"] is None
    assert first["config"].splitlines()[1:-1] == ["  seed: 0 on process 0; 1 on process 1"]
    assert first["data"].splitlines()[1:-1] == ["  data fingerprint: ab0 on process 0; ab1 on process 1"]
    assert re.search(r"optax: \S+ on process 0; 0.1 on process 1", first["version"])
    assert re.search(r"the code of mine: \w+ on process 0; \w+ on process 1", first["code"])
    assert "out_dir is not shared" in first["folder"]
    assert "by process 1 " in first["folder"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "mine.py"]


@pytest.mark.smoke
def test_each_slow_axis_is_named_but_never_on_a_cpu(monkeypatch):
    warnings, mesh = [], build_mesh(MeshConfig(data=2, fsdp=1, tensor=2), jax.devices()[:4])
    monkeypatch.setattr(preflight.log, "warning", warnings.append)
    monkeypatch.setattr(preflight, "_PROBE_BYTES", 4096)
    preflight.check_links(mesh)
    monkeypatch.setitem(preflight._SLOW_LINKS, ("cpu", False), (1e-12, "slow"))
    preflight.check_links(mesh)
    assert not warnings
    monkeypatch.setitem(preflight._SLOW_LINKS, ("cpu", False), (1e6, "slow"))
    preflight.check_links(mesh)
    assert [re.search(r"mesh\.(\w+)", warning)[1] for warning in warnings] == ["data", "tensor"]
