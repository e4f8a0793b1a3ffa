"""Joining the processes of a run, and the little that their hosts say to each other."""

import glob
import importlib.util
import itertools
import os

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxlm.errors import refuse

_CLUSTER_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_WEEK_IN_MILLISECONDS = 7 * 24 * 3600 * 1000
_barrier_numbers = itertools.count()


def join_cluster() -> None:
    """Connects to the other processes, if there are any. Must come before any use of a device."""
    if jax.distributed.is_initialized():
        return
    if any(name in os.environ for name in _CLUSTER_VARIABLES):
        needed = ", ".join(_CLUSTER_VARIABLES)
        refuse(f"{name} is not set; a cluster needs {needed}" for name in _CLUSTER_VARIABLES if name not in os.environ)
        address, count, rank = (os.environ[name] for name in _CLUSTER_VARIABLES)
        jax.distributed.initialize(address, int(count), int(rank), cluster_detection_method="deactivate")
    elif _started_as_many() or _on_tpu_host():
        jax.distributed.initialize()


def _started_as_many() -> bool:
    return any(int(os.environ.get(name, 1)) > 1 for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))


def _on_tpu_host() -> bool:
    # JAX's own detection asks a cloud metadata server, so it runs only where there are TPU chips.
    has_chips = bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))
    wanted = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    return has_chips and wanted and importlib.util.find_spec("libtpu") is not None


def is_leader() -> bool:
    """Whether this is the process that writes logs and talks to the user."""
    return jax.process_index() == 0


def largest(value: int) -> int:
    """The largest of every process's `value`. All of them must call it at the same point."""
    if jax.process_count() == 1:
        return value
    barrier("largest")
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def barrier(name: str) -> None:
    """Waits for every process, for as long as preparing data may take. A collective would time out in seconds."""
    if jax.process_count() > 1:
        from jax._src.distributed import global_state  # private: JAX has no public barrier off the devices

        assert global_state.client
        global_state.client.wait_at_barrier(f"jaxlm {next(_barrier_numbers)} {name}", _WEEK_IN_MILLISECONDS)
