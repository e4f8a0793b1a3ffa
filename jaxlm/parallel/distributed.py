"""Multi-process runs: starting up, ranks, and collectives between the hosts.

A process has two numbers, which differ on a TPU pod. Its rank is the id that it was started with. Users see ranks in
logs, messages and file names, and rank 0 is the leader. `jax.process_index()` follows the TPU topology, and is used
only to tell which process a device belongs to.

Every process must call a collective, in the same order.
"""

import contextlib
import functools
import importlib.metadata
import itertools
import json
import os
import re
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jaxlib
import numpy as np
from jax.experimental import multihost_utils

from jaxlm import _compat
from jaxlm.errors import InputError, JaxlmError, refuse
from jaxlm.parallel.devices import WORKED_VARIABLE, WantedAccelerator, wanted_accelerator
from jaxlm.parallel.rendezvous import ADDRESS_VARIABLE, host_rendezvous, join_rendezvous, split_address

_CLUSTER_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_WEEK_IN_MILLISECONDS = 7 * 24 * 3600 * 1000
_INSTALL_ADVICE = {
    "GPU": "Check that `nvidia-smi` works, and install one of jaxlm's extras: `cuda` for CUDA 13, which needs "
    "driver 580 and SM 7.5 or newer, or else `cuda12`.",
    "TPU": "Install jaxlm's extra `tpu`, and stop any other program that is using the chips.",
}
_collective_ids = itertools.count()

_Membership = tuple[str, int, int]  # the coordinator's address, the process count and this rank


# --- Ranks and collectives ---


def own_rank() -> int:
    return _compat.distributed_rank()


def is_leader() -> bool:
    """Whether this is the process that writes logs and prints to the user."""
    return own_rank() == 0


def all_gather_object(value: Any) -> list[Any]:
    """Every process's `value`, in rank order. The values travel as JSON through the coordinator, not the devices."""
    if jax.process_count() == 1:
        return [json.loads(json.dumps(value))]
    client, folder = _compat.distributed_client(), f"jaxlm/gathered/{next(_collective_ids)}/"
    client.key_value_set(f"{folder}{own_rank():08}", json.dumps(value))
    barrier(folder)
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]


def all_reduce_max(value: int) -> int:
    """The largest of every process's `value`."""
    if jax.process_count() == 1:
        return value
    barrier("all_reduce_max")
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def barrier(name: str) -> None:
    """Waits for every process, for as long as preparing data may take. A device collective times out in seconds."""
    if jax.process_count() > 1:
        _compat.distributed_client().wait_at_barrier(f"jaxlm {next(_collective_ids)} {name}", _WEEK_IN_MILLISECONDS)


# --- Settings of the whole process ---


@contextlib.contextmanager
def jax_config(**options: Any) -> Iterator[None]:
    """Sets JAX options for every thread, and restores them on exit."""
    before = {name: jax.config.values[name] for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def shared_context(setup: Callable[[], Iterator[None]]) -> Callable[[], Iterator[None]]:
    """Under `contextmanager`, lets blocks overlap in any order or thread: the first sets up, and the last undoes."""
    lock, undo, users = threading.RLock(), contextlib.ExitStack(), 0  # the garbage collector may end a block

    @functools.wraps(setup)
    def enter() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                undo.enter_context(contextlib.contextmanager(setup)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return enter


# --- Starting up ---


def join_cluster(allows_cpus: bool = False) -> None:
    """Connects to the other processes, if there are any, and opens the devices.

    JAX falls back to CPUs with a warning when it cannot use the job's accelerator. Here that is an error, unless the
    caller `allows_cpus`.
    """
    wanted = wanted_accelerator(jax.config.values["jax_platform_name"] or jax.config.values["jax_platforms"])
    on_tpu, required = wanted is not None and wanted.kind == "TPU", None if allows_cpus else wanted
    with contextlib.ExitStack() as stack:
        if not jax.distributed.is_initialized():
            stack.enter_context(_only_own_gpu(on_tpu))
            if required:
                _check_plugin(required)
            if membership := _membership_from_variables() or _detected_membership(on_tpu):
                _connect(*membership)
        if required:
            _open_accelerator(required)
        jax.devices()  # JAX reads which GPUs are visible only now


def own_gpu() -> str | None:
    """The index of this process's GPU among the visible ones, or None if it takes them all."""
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


def _only_own_gpu(on_tpu: bool) -> contextlib.AbstractContextManager[None]:
    if (index := own_gpu()) is None:
        return contextlib.nullcontext()
    if on_tpu and index != "0" and not {"TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"} & set(os.environ):
        raise InputError(
            "several processes on this host would each claim all of its TPU chips; start one process on each host"
        )
    return jax_config(jax_cuda_visible_devices=index, jax_rocm_visible_devices=index)


def _membership_from_variables() -> _Membership | None:
    if not any(name in os.environ for name in _CLUSTER_VARIABLES):
        return None
    needed = ", ".join(_CLUSTER_VARIABLES)
    refuse(f"{name} is not set; a cluster needs {needed}" for name in _CLUSTER_VARIABLES if name not in os.environ)
    address, count, rank = (os.environ[name] for name in _CLUSTER_VARIABLES)
    if not (count.isdecimal() and rank.isdecimal() and int(rank) < int(count)):
        raise InputError(f"JAX_PROCESS_ID ({rank}) must be a whole number below JAX_NUM_PROCESSES ({count})")
    return address, int(count), int(rank)


def _detected_membership(on_tpu: bool) -> _Membership | None:
    """Under `srun` or `mpirun`, or on a TPU pod."""
    tasks = max(int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
    if not (tasks > 1 or (on_tpu and _on_tpu_pod())):
        return None
    if not (detected := _compat.detect_cluster()):
        raise InputError(f"JAX cannot detect where the other processes are; set {', '.join(_CLUSTER_VARIABLES)}")
    return detected


def _on_tpu_pod() -> bool:
    """JAX's own detection treats a single host as a cluster too, and asks a metadata server that a notebook lacks."""
    if int(os.environ.get("MEGASCALE_NUM_SLICES") or 1) > 1:
        return True
    if _compat.backends_are_initialized():
        return jax.process_count() > 1
    if os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":  # how one host of a pod is told to work alone
        return False
    try:
        return _compat.count_tpu_hosts() > 1
    except OSError as error:
        raise InputError(
            f"cannot ask the metadata server whether this TPU is part of a pod ({type(error).__name__}); "
            "if it is a single host, set TPU_WORKER_HOSTNAMES=localhost"
        ) from None


def _connect(address: str, count: int, rank: int) -> None:
    if _compat.backends_are_initialized():
        raise InputError(
            f"this is one of {count} processes, and it has used JAX before joining the others; "
            "call jaxlm before any other use of JAX's devices, or call jax.distributed.initialize() first"
        )
    _rendezvous(address, count, rank)
    with jax_config(jax_enable_preemption_service=False):  # it would replace Python's SIGTERM handler
        jax.distributed.initialize(address, count, rank, cluster_detection_method="deactivate")


def _rendezvous(address: str, count: int, rank: int) -> None:
    """Without a supervisor, rank 0 hosts the rendezvous on the port that JAX's coordinator takes next."""
    all_interfaces = f"{'[::]' if socket.has_dualstack_ipv6() else '0.0.0.0'}:{split_address(address)[1]}"
    bind = split_address(os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", all_interfaces))
    is_host = rank == 0 and ADDRESS_VARIABLE not in os.environ
    with host_rendezvous(*bind, count) if is_host else contextlib.nullcontext():
        join_rendezvous(os.environ.get(ADDRESS_VARIABLE, address), rank, count)


# --- Opening the accelerator ---


def _check_plugin(wanted: WantedAccelerator) -> None:
    """Runs before connecting: once this process has joined a cluster, the others would wait for it."""
    if wanted.kind == "TPU":
        if not _compat.has_libtpu():
            _refuse_cpus(wanted, "libtpu is not installed")
        return
    is_loaded, errors = _compat.load_plugins()
    if not is_loaded:
        texts = (f"{error} ({error.__cause__})" if error.__cause__ else str(error) for error in errors)
        failures = [f"its plugin failed to load: {' '.join(text.split())}" for text in texts]
        _refuse_cpus(wanted, "; ".join([*_mismatched_plugins(), *failures]) or "no CUDA plugin is loaded")


def _open_accelerator(wanted: WantedAccelerator) -> None:
    cause = None
    try:
        if jax.default_backend() != "cpu":
            return
        cause = _compat.backend_error("tpu" if wanted.kind == "TPU" else "cuda")
    except AssertionError:  # JAX has skipped the only platform that it was given
        pass
    except RuntimeError as error:
        cause = re.sub(r" \((set JAX_PLATFORMS|you may need to uninstall).*", "", str(error))  # advice to use CPUs
    # The chips of a slice start together, so the fault may lie with a host that has just been preempted.
    is_transient = wanted.kind == "TPU" and jax.distributed.is_initialized()
    _refuse_cpus(wanted, "; ".join([*_mismatched_plugins(), cause or "no device was found"]), is_transient)


def _mismatched_plugins() -> list[str]:
    return [
        f"{found.name} is {found.version}, and jaxlib {jaxlib.__version__}"
        for found in importlib.metadata.distributions()
        if re.fullmatch(r"jax.cuda\d+.(plugin|pjrt)", found.name or "") and found.version != jaxlib.__version__
    ]


def _refuse_cpus(wanted: WantedAccelerator, cause: str, is_transient: bool = False) -> NoReturn:
    """If the devices have worked before, the install is fine, so the exit code lets a supervisor restart the run."""
    kind = JaxlmError if is_transient or WORKED_VARIABLE in os.environ else InputError
    raise kind(
        f"{wanted.reason}, but JAX cannot use a {wanted.kind}: {cause.rstrip('.')}.\n"
        f"{_INSTALL_ADVICE[wanted.kind]} To run on CPUs on purpose, set JAX_PLATFORMS=cpu."
    ) from None
