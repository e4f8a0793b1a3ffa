"""Joining the processes of a run, and the little that their hosts say to each other."""

import contextlib
import itertools
import json
import os
import socket
from typing import Any

import jax
import numpy as np
from jax._src import clusters  # private: JAX offers its detection only together with connecting
from jax._src.distributed import global_state  # private: JAX has no public barrier or store off the devices
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental import multihost_utils

from jaxlm.errors import InputError, refuse
from jaxlm.parallel.accelerators import wanted_accelerator
from jaxlm.parallel.backend import check_plugin, start_backend
from jaxlm.parallel.roll_call import ADDRESS_VARIABLE, answer_roll_call, calling_roll, split_address

_CLUSTER_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_WEEK_IN_MILLISECONDS = 7 * 24 * 3600 * 1000
_barrier_numbers = itertools.count()


def join_cluster(allows_cpus: bool = False) -> None:
    """Connects to the other processes, if there are any, and opens the accelerator that the job is meant for.

    If it cannot, that is an error, unless the caller `allows_cpus`.
    """
    wanted = wanted_accelerator(jax.config.values["jax_platform_name"] or jax.config.values["jax_platforms"])
    if not jax.distributed.is_initialized():
        on_tpu = wanted is not None and wanted.kind == "TPU"
        _take_own_device(on_tpu)
        if wanted and not allows_cpus:
            check_plugin(wanted)
        if place := _described_place() or _detected_place(on_tpu):
            _connect(*place)
    if wanted and not allows_cpus:
        start_backend(wanted)


def _take_own_device(on_tpu: bool) -> None:
    if (index := own_gpu()) is None:
        return
    if on_tpu and index != "0" and not {"TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"} & set(os.environ):
        raise InputError("several processes on this host would each claim all of its TPU chips; start one on each host")
    jax.config.update("jax_cuda_visible_devices", index)
    jax.config.update("jax_rocm_visible_devices", index)


def _connect(address: str, count: int, rank: int) -> None:
    if backends_are_initialized():
        raise InputError(
            f"this is one of {count} processes, and it has used JAX before joining the others; "
            "call jaxlm before any use of a device, or begin with jax.distributed.initialize()"
        )
    _wait_for_all(address, count, rank)
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM away from Python
    jax.distributed.initialize(address, count, rank, cluster_detection_method="deactivate")


def own_gpu() -> str | None:
    """Which of the visible GPUs is this process's, unless it is to take them all."""
    variables = os.environ
    if len((variables.get("CUDA_VISIBLE_DEVICES") or ",").split(",")) == 1:  # the scheduler has already chosen
        return None
    if "LOCAL_RANK" in variables:
        return variables["LOCAL_RANK"]
    if variables.get("SLURM_STEP_NUM_TASKS") != variables.get("SLURM_STEP_NUM_NODES"):
        return variables.get("SLURM_LOCALID")
    if variables.get("OMPI_COMM_WORLD_LOCAL_SIZE") != "1":
        return variables.get("OMPI_COMM_WORLD_LOCAL_RANK")
    return None


def _described_place() -> tuple[str, int, int] | None:
    """The coordinator's address, the number of processes, and this one's rank."""
    if not any(name in os.environ for name in _CLUSTER_VARIABLES):
        return None
    needed = ", ".join(_CLUSTER_VARIABLES)
    refuse(f"{name} is not set; a cluster needs {needed}" for name in _CLUSTER_VARIABLES if name not in os.environ)
    address, count, rank = (os.environ[name] for name in _CLUSTER_VARIABLES)
    if not (count.isdecimal() and rank.isdecimal() and int(rank) < int(count)):
        raise InputError(f"JAX_PROCESS_ID ({rank}) must be a whole number below JAX_NUM_PROCESSES ({count})")
    return address, int(count), int(rank)


def _detected_place(on_tpu: bool) -> tuple[str, int, int] | None:
    if not (_started_as_many() or (on_tpu and _on_tpu_pod())):
        return None
    detect = clusters.ClusterEnv.auto_detect_unset_distributed_params
    address, count, rank, _ = detect(None, None, None, None, None, 300)
    if address is None or count is None or rank is None:
        raise InputError(f"JAX cannot tell where the other processes are; set {', '.join(_CLUSTER_VARIABLES)}")
    return address, count, rank


def _started_as_many() -> bool:
    return any(int(os.environ.get(name, 1)) > 1 for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))


def _on_tpu_pod() -> bool:
    """JAX's own detection takes a lone host for a cluster too, and asks a metadata server that a notebook lacks."""
    if int(os.environ.get("MEGASCALE_NUM_SLICES") or 1) > 1:
        return True
    if backends_are_initialized():
        return jax.process_count() > 1
    if os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":  # how one host of a pod is told to work alone
        return False
    if clusters.GkeTpuCluster.is_env_present():  # variables list the hosts, as they also do on Kaggle and Colab
        return len(clusters.GkeTpuCluster._get_worker_list_in_slice()) > 1
    try:
        return clusters.GceTpuCluster.is_env_present() and clusters.GceTpuCluster.get_process_count() > 1
    except OSError as error:
        raise InputError(
            f"cannot ask the metadata server whether this TPU is part of a pod ({type(error).__name__}); "
            "if it is a single host, set TPU_WORKER_HOSTNAMES=localhost"
        ) from None


def _wait_for_all(address: str, count: int, rank: int) -> None:
    """Without a supervisor, process 0 calls the roll on the port that JAX takes next."""
    everywhere = f"{'[::]' if socket.has_dualstack_ipv6() else '0.0.0.0'}:{split_address(address)[1]}"
    bind = split_address(os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", everywhere))
    calls = rank == 0 and ADDRESS_VARIABLE not in os.environ
    with calling_roll(*bind, count) if calls else contextlib.nullcontext():
        answer_roll_call(os.environ.get(ADDRESS_VARIABLE, address), rank, count)


def is_leader() -> bool:
    """Whether this is the process that writes logs and talks to the user.

    It is the one that was started as rank 0. On a TPU pod, `jax.process_index` follows the wiring instead.
    """
    return global_state.process_id == 0


def all_reduce_max(value: int) -> int:
    """The largest of every process's `value`. All of them must call it at the same point."""
    if jax.process_count() == 1:
        return value
    barrier("all_reduce_max")
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def all_gather_object(value: Any) -> list[Any]:
    """Every process's `value`, through JSON and no device, the leader's first. All must call it at the same point."""
    if jax.process_count() == 1:
        return [json.loads(json.dumps(value))]
    client, folder = global_state.client, f"jaxlm/gathered/{next(_barrier_numbers)}/"
    assert client
    client.key_value_set(f"{folder}{global_state.process_id:08}", json.dumps(value))
    barrier(folder)
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]


def barrier(name: str) -> None:
    """Waits for every process, for as long as preparing data may take. A collective would time out in seconds."""
    if jax.process_count() > 1:
        assert global_state.client
        global_state.client.wait_at_barrier(f"jaxlm {next(_barrier_numbers)} {name}", _WEEK_IN_MILLISECONDS)
