"""What makes a training step fast on a CPU: the compiler's options, and memory that stays mapped.

XLA allocates a step's scratch memory anew at each call. glibc maps so large a block afresh and returns it
afterwards, and faulting its pages in again takes a sixth of the step. It will reuse the block instead, but
only from the main thread's heap.
"""

import ctypes
import platform
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.parallel.devices import memory_limit

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def cpu_options(dtype: Any, deterministic: bool) -> dict[str, bool | int | str]:
    """The compiler's options for a step that multiplies in `dtype`."""
    options: dict[str, bool | int | str] = {
        "xla_cpu_copy_insertion_use_region_analysis": True,  # or each step copies the moments before updating them
        "xla_cpu_enable_concurrency_optimized_scheduler": False,  # one product fills the cores; order for memory
        "xla_cpu_prefer_vector_width": 512,
    }
    # Leave YNNPACK only the reductions. Products then go to Eigen, which on x86 has a faster float32 kernel,
    # but splits a long sum by the number of threads.
    if platform.machine() == "x86_64" and dtype == jnp.float32 and not deterministic:
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return options


def tracing_for_cpu() -> bool:
    """Whether the mesh in scope is of CPUs. The default back end would not tell: a plan compiles for absent devices."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform == "cpu"


def run_on_the_calling_thread() -> None:
    """Concerns only CPU devices, and only if called before their first use."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def reuse_scratch_memory(size: int) -> None:
    """Stops glibc from giving memory back, if there is plenty beside a step of `size` bytes: a heap can fragment."""
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # what compiling and loading have left
    if 3 * size < memory_limit(jax.local_devices()):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
