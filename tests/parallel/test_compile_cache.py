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
import json, os, sys, time
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import serialize_executable
from jaxlm.checkpoint.format import checksum_vector
from jaxlm.parallel.compiling import use_compile_cache
from jaxlm.parallel.distributed import join_cluster
from jaxlm.parallel.sharding import jit_on

join_cluster()
compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="", **more: event.endswith("backend_compile_duration") and compiled.append(fun_name)
)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
on = lambda *axes: jax.NamedSharding(mesh, jax.P(*axes))
whole = np.arange(64.0, dtype="f").reshape(8, 8)
x = jax.make_array_from_callback((8, 8), on("a", "b"), lambda part: whole[part])

def sums(x):
    return (x @ x.T).sum(), jax.lax.with_sharding_constraint(2 * x, on("b", "a")).sum(0), x.max(0), x.T @ x

def total(function, *arguments):
    return float(jax.tree.leaves(jit_on(mesh, function, out_shardings=on())(*arguments))[0])

exec(sys.argv[1 + jax.process_index()])
with use_compile_cache(), use_compile_cache():
    report = {"total": total(sums, x), "loaded": "jit(sums)" not in compiled}
    # Pairs of programs whose text differs only in a large constant, or not at all.
    report["constants"] = [total(lambda x: (x[0, 1] * np.full(4096, n, "f")).sum(), x) for n in (1, 2)]
    report["constants"] += [total(lambda x, c=jnp.full(4096, n, "f"): (x[0, 1] * c).sum(), x) for n in (3, 4)]
    report["arguments"] = [total(lambda pair: pair[n].sum(), (x, x + 1)) for n in (0, 1)]
    # In the second call, only one process passes another kind of array.
    scaled = jit_on(mesh, lambda x, scale: (x * scale).sum())
    scaled.trace(x, np.float32(1))
    scales = np.float32(1), (np, jnp)[jax.process_index()].float32(2)
    report["scaled"] = [float(scaled(x, scale)) for scale in scales]
    parts = [x, *(shard.data for shard in x.addressable_shards)]
    report["checksums"] = [checksum_vector([part]).tolist() for part in parts]
    report["checksum compiles"] = compiled.count("jit(_checksum_vector)")
    report["expected"] = [checksum_vector([part]).tolist() for part in [whole, *map(np.asarray, parts[1:])]]
print("\\n" + json.dumps(report))
"""


def loaded_by_two(*disks, second_runs="", checksum_compiles=None):
    """Whether each of two processes loaded the program from its cache, rather than compile it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, "", second_runs],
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
    assert [report["constants"] for report in reports] == [[4096, 8192, 12288, 16384]] * 2
    assert [report["arguments"] for report in reports] == [[x.sum(), (x + 1).sum()]] * 2
    assert [report["scaled"] for report in reports] == [[x.sum(), 2 * x.sum()]] * 2
    assert [report["checksums"] for report in reports] == [report["expected"] for report in reports]
    if checksum_compiles:
        assert [report["checksum compiles"] for report in reports] == checksum_compiles
    return [report["loaded"] for report in reports]


@pytest.mark.smoke
def test_a_program_is_loaded_only_if_every_disk_holds_it(tmp_path):
    """Of a process's three checksum programs, two are for one device each, and need only be on its own disk."""
    first, second = tmp_path / "first", tmp_path / "second"
    assert loaded_by_two(first, second, checksum_compiles=[3, 3]) == [False, False]
    assert loaded_by_two(first, second, checksum_compiles=[0, 0]) == [True, True]
    shutil.rmtree(first)
    assert loaded_by_two(first, second, checksum_compiles=[3, 1]) == [False, False]
    assert loaded_by_two(second, first, checksum_compiles=[2, 2]) == [True, True]


def test_no_process_loads_a_program_that_is_new_or_damaged(tmp_path):
    assert loaded_by_two(tmp_path, tmp_path, second_runs="time.sleep(3)") == [False, False]
    for program in (tmp_path / "jaxlm/compiled/multi-process").iterdir():
        program.write_bytes(program.read_bytes()[:-1])
    assert loaded_by_two(tmp_path, tmp_path) == [False, False]
    assert loaded_by_two(tmp_path, tmp_path) == [True, True]


def test_all_compile_if_one_cannot_load_or_has_another_compilation(tmp_path):
    first, second, earlier = tmp_path / "first", tmp_path / "second", tmp_path / "earlier"
    assert loaded_by_two(first, second) == [False, False]
    shutil.copytree(second, earlier)
    assert loaded_by_two(first, second, second_runs="del serialize_executable.deserialize_and_load") == [False, False]
    assert loaded_by_two(first, earlier) == [False, False]
    turn_off = "jax.config.update('jax_enable_compilation_cache', False)"
    assert loaded_by_two(first, earlier, second_runs=turn_off) == [False, False]


def test_a_process_that_cannot_make_its_cache_folder_still_joins_the_collectives(tmp_path):
    (file := tmp_path / "file").touch()
    assert loaded_by_two(tmp_path, file) == [False, False]
    assert loaded_by_two(tmp_path, file) == [False, False]
