"""Who has joined, and which GPU each takes."""

import errno
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxlm import _compat
from jaxlm.errors import InputError
from jaxlm.launch.workers import Address, coordination_service
from jaxlm.parallel import distributed
from jaxlm.parallel.rendezvous import ADDRESS_VARIABLE, host_rendezvous, join_rendezvous, name_processes


def verdicts(address, *answers):
    with ThreadPoolExecutor(len(answers)) as pool:
        calls = [pool.submit(join_rendezvous, address, rank, count) for rank, count in answers]
    return {str(call.exception() or "all here") for call in calls}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_all_pass_together_despite_a_stray_connection():
    with host_rendezvous("127.0.0.1", 0, 3) as port:
        with socket.create_connection(("127.0.0.1", port)) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert verdicts(f"127.0.0.1:{port}", (2, 3), (0, 3), (1, 3)) == {"all here"}
        socket.create_server(("127.0.0.1", port)).close()


def test_under_a_supervisor_all_who_came_hear_who_did_not(monkeypatch):
    monkeypatch.setenv("JAXLM_JOIN_SECONDS", "2")
    with coordination_service(Address(), 6) as variables:
        (verdict,) = verdicts(variables[ADDRESS_VARIABLE], (0, 6), (2, 6))
    assert "2 of 6 processes have joined, but not processes 1, 3-5" in verdict


@pytest.mark.parametrize(
    ("answers", "problem"),
    [([(1, 3), (1, 3)], "two processes have the id 1"), ([(1, 4)], "expects 4 processes, and the others 3")],
)
def test_a_wrong_description_is_refused_at_once(answers, problem):
    with host_rendezvous("127.0.0.1", 0, 3) as port:
        (verdict,) = verdicts(f"127.0.0.1:{port}", *answers)
    assert problem in verdict


def test_a_coordinator_with_no_file_left_says_so_at_once(monkeypatch):
    accepted, accept = [], socket.socket.accept

    def accept_only_one(server):
        if accepted:
            raise OSError(errno.EMFILE, "Too many open files")
        accepted.append(accept(server))
        return accepted[0]

    monkeypatch.setenv("JAXLM_JOIN_SECONDS", "5")
    monkeypatch.setattr(socket.socket, "accept", accept_only_one)
    with host_rendezvous("127.0.0.1", 0, 3) as port:
        (verdict,) = verdicts(f"127.0.0.1:{port}", (0, 3))
    assert "ran out of open files: 1 of 3 processes have joined" in verdict


@pytest.mark.parametrize(
    ("rank", "problem"),
    [
        ("0", "1 of 2 processes have joined, but not process 1"),
        ("1", "process 1 of 2 found no coordinator at 127.0.0.1:"),
        ("2", r"JAX_PROCESS_ID \(2\) must be a whole number below"),
    ],
)
def test_started_on_one_host_only(monkeypatch, rank, problem):
    address = free_address()
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    for name, value in (cluster | {"JAX_PROCESS_ID": rank, "JAXLM_JOIN_SECONDS": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(_compat, "backends_are_initialized", lambda: False)
    with pytest.raises(InputError, match=problem):
        distributed.join_cluster()


@pytest.mark.smoke
def test_a_task_of_srun_finds_its_place(monkeypatch):
    task = {
        "JOB_ID": "7",
        "STEP_NODELIST": "n[3-4]",
        "NTASKS": "4",
        "STEP_NUM_TASKS": "4",
        "PROCID": "3",
        "LOCALID": "1",
    }
    for name, value in task.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("JAX_COORDINATOR_PORT", "1234")
    assert distributed._detected_membership(on_tpu=False) == ("n3:1234", 4, 3)


@pytest.mark.parametrize(
    ("variables", "gpu"),
    [
        ("", None),
        ("LOCAL_RANK=2", "2"),
        ("LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=4,5 SLURM_LOCALID=0", "1"),
        ("SLURM_LOCALID=3 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NUM_NODES=2", "3"),
        ("SLURM_LOCALID=3 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NUM_NODES=2 CUDA_VISIBLE_DEVICES=3", None),
        ("SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2", None),
        ("SLURM_LOCALID=0", None),  # a batch script itself
        ("OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2", "1"),
    ],
)
def test_a_process_takes_one_gpu_only_if_it_shares_them(monkeypatch, variables, gpu):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert distributed.own_gpu() == gpu


def test_processes_are_named_in_ranges():
    assert name_processes([4]) == "process 4"
    assert name_processes([9, 0, 1, 2, 5, 8]) == "processes 0-2, 5, 8-9"
