"""The compile cache of a cluster, with real processes that each have a disk of their own or share one."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import ROOT, finish

pytestmark = pytest.mark.slow

# Its collectives do not depend on each other, which is what deadlocks when only one process loads it from a cache.
WORKER = """
import json, sys, time
import jax, numpy as np
from jaxlm.parallel.compile_cache import use_compile_cache
from jaxlm.parallel.processes import join_cluster

join_cluster()
use_compile_cache()
use_compile_cache()
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
on = lambda *axes: jax.NamedSharding(mesh, jax.P(*axes))
x = jax.make_array_from_callback((8, 8), on("a", "b"), lambda part: np.arange(64.0, dtype="f").reshape(8, 8)[part])

def sums(x):
    return (x @ x.T).sum(), jax.lax.with_sharding_constraint(2 * x, on("b", "a")).sum(0), x.max(0), x.T @ x

time.sleep(float(sys.argv[1]) * jax.process_index())
total = float(jax.jit(sums, out_shardings=on())(x)[0])
print("\\n" + json.dumps({"total": total, "hits": events.count("/jax/compilation_cache/cache_hits")}))
"""


def hits_of_two(*disks, second_is_late_by=0):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, str(second_is_late_by)],
            env=os.environ
            | cluster
            | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PROCESS_ID": rank, "XDG_CACHE_HOME": str(disk)},
            cwd=ROOT,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for rank, disk in zip("01", disks, strict=True)
    ]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda worker: finish(worker, timeout=240), workers))
    assert [result.returncode for result in results] == [0, 0], [result.stderr for result in results]
    reports = [json.loads(result.stdout.splitlines()[-1]) for result in results]
    x = np.arange(64.0).reshape(8, 8)
    assert [report["total"] for report in reports] == [(x @ x.T).sum()] * 2
    return [report["hits"] for report in reports]


@pytest.mark.smoke
def test_every_process_finds_a_program_that_any_disk_holds(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert hits_of_two(first, second) == [0, 0]
    assert hits_of_two(first, second) == [1, 1]
    shutil.rmtree(first)
    assert hits_of_two(first, second) == [1, 1]


def test_no_process_finds_a_program_that_is_new_or_damaged(tmp_path):
    assert hits_of_two(tmp_path, tmp_path, second_is_late_by=3) == [0, 0]
    (program,) = tmp_path.rglob("jit_sums-*")
    program.write_bytes(program.read_bytes()[:-1])
    assert hits_of_two(tmp_path, tmp_path) == [0, 0]
    assert hits_of_two(tmp_path, tmp_path) == [1, 1]
