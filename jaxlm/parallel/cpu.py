"""All CPU-only tuning: compiler options, synchronous dispatch and malloc. None of it affects a GPU or a TPU.

XLA allocates a step's scratch memory at every call. glibc maps such a large block afresh and unmaps it afterwards, and
the page faults take a sixth of the step. `keep_freed_memory` makes glibc reuse the block. That works only on the main
thread's heap, so `synchronous_cpu_dispatch` runs the step on the thread that calls it.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.parallel.devices import memory_limit
from jaxlm.parallel.distributed import jax_config

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_DEFAULT_MMAP_MAX = 65536
_DEFAULT_TRIM_THRESHOLD = 64 * 2**20  # the most that glibc raises it to by itself


def cpu_options(dtype: Any, deterministic: bool) -> dict[str, bool | int | str]:
    """The compiler's options for a step whose matmuls are in `dtype`."""
    options: dict[str, bool | int | str] = {
        "xla_cpu_copy_insertion_use_region_analysis": True,  # or each step copies the moments before updating them
        "xla_cpu_enable_concurrency_optimized_scheduler": False,  # one matmul fills the cores; order for memory
        "xla_cpu_prefer_vector_width": 512,
    }
    # Leave YNNPACK only the reductions. Matmuls then go to Eigen, which on x86 has a faster float32 kernel,
    # but splits a long sum by the number of threads.
    if platform.machine() == "x86_64" and dtype == jnp.float32 and not deterministic:
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return options


def tracing_for_cpu() -> bool:
    """Whether the mesh in scope is of CPUs. The default backend can differ: a plan compiles for absent devices."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform == "cpu"


@contextlib.contextmanager
def synchronous_cpu_dispatch() -> Iterator[None]:
    """CPU devices that are opened within it run programs on the calling thread, for the life of the process."""
    with jax_config(jax_cpu_enable_async_dispatch=False):
        yield


@contextlib.contextmanager
def keep_freed_memory(step_bytes: int) -> Iterator[None]:
    """Within it, glibc returns no memory to the system. A heap can fragment, so this needs plenty of free memory."""
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # frees what compiling and loading have left
    with contextlib.ExitStack() as restore:
        if 3 * step_bytes < memory_limit(jax.local_devices()):
            restore.callback(_reset_malloc, libc)
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)
        yield


def _reset_malloc(libc: ctypes.CDLL) -> None:
    """glibc cannot report its settings, so this goes back to its environment variables or its defaults."""
    for option, variable, default in [
        (_M_MMAP_MAX, "MALLOC_MMAP_MAX_", _DEFAULT_MMAP_MAX),
        (_M_TRIM_THRESHOLD, "MALLOC_TRIM_THRESHOLD_", _DEFAULT_TRIM_THRESHOLD),
    ]:
        value = os.environ.get(variable, "")
        libc.mallopt(option, int(value) if value.removeprefix("-").isdecimal() else default)
    libc.malloc_trim(0)
