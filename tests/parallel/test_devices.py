from types import SimpleNamespace

import pytest

from jaxlm.parallel import devices
from jaxlm.parallel.devices import free_host_memory, free_memory_by_limit

HOST, UNLIMITED = 1000, 2**63 - 4096


def v2(limit, used, high="max", **stat):
    return {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}


def v1(limit, used, **stat):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


MACHINES = {
    "Slurm on v2, where the job has the limit and another step uses some of it": (
        "0::/slurmstepd.scope/job_7/step_0/task_0",
        {
            "slurmstepd.scope/job_7": v2(500, 400, file=300, shmem=50, active_file=100, inactive_file=150),
            "slurmstepd.scope/job_7/step_0": v2(500, 20),
            "slurmstepd.scope/job_7/step_0/task_0": v2("max", 20),
            "slurmstepd.scope/job_8": v2(5, 0),
        },
        350,
    ),
    "Slurm on v1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n1:name=systemd:/other\n0::/",
        {
            "memory": v1(UNLIMITED, 900),
            "memory/other": v1(5, 0),
            "memory/slurm/job_7": v1(500, 400, inactive_file=1, total_active_file=100, total_inactive_file=150),
            "memory/slurm/job_7/step_0": v1(UNLIMITED, 20),
        },
        350,
    ),
    "Docker on v2": ("0::/", {"": v2(300, 100)}, 200),
    "Docker on v1, whose path is the host's": ("4:memory:/docker/abc", {"memory": v1(300, 100)}, 200),
    "Kubernetes on v1, with the pod's limit out of sight": (
        "4:memory:/kubepods/pod1/abc",
        {"memory": v1(UNLIMITED, 100, hierarchical_memory_limit=300)},
        200,
    ),
    "Kubernetes on v2, throttled": ("0::/pod:1/abc", {"pod:1/abc": v2(400, 100, high=300)}, 200),
    "a sandbox with no statistics": ("4:memory:/", {"memory": {"memory.limit_in_bytes": 300}}, 300),
    "a group that is over its limit": ("0::/", {"": v2(300, 310)}, 0),
    "a limit above what the host has": ("0::/", {"": v2(5000, 100)}, HOST),
    "no cgroups": (None, {}, HOST),
}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))

    def make(memberships, groups):
        if memberships:
            (tmp_path / "self").write_text(f"{memberships}\n")
        for group, files in groups.items():
            (folder := tmp_path / "cgroup" / group).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                lines = [f"{key} {x}" for key, x in value.items()] if isinstance(value, dict) else [value]
                (folder / name).write_text("".join(f"{line}\n" for line in lines))

    return make


@pytest.mark.parametrize("machine", MACHINES)
def test_the_tightest_limit_counts_less_what_cannot_be_reclaimed(stand_in, machine):
    memberships, groups, free = MACHINES[machine]
    stand_in(memberships, groups)
    assert free_host_memory() == free


def test_two_workers_give_one_name_only_to_the_limits_that_they_share(stand_in):
    stand_in("0::/job/a", {"job": v2(500, 0), "job/a": v2(300, 0), "job/b": v2(300, 0)})
    first = free_memory_by_limit()
    stand_in("0::/job/b", {})
    assert sorted(first[name] for name in first.keys() & free_memory_by_limit().keys()) == [500, HOST]
