"""Sparing a step on a CPU from page faults.

XLA allocates a step's scratch memory anew at each call. glibc maps so large a block afresh and returns it
afterwards, and faulting its pages in again takes a sixth of the step. It will reuse the block instead, but
only from the main thread's heap.
"""

import ctypes
import platform

import jax

from jaxlm.parallel.devices import memory_limit

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def run_on_the_calling_thread() -> None:
    """Concerns only CPU devices, and only if called before their first use."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def reuse_scratch_memory(size: int) -> None:
    """Stops glibc from giving memory back, if there is plenty beside a step of `size` bytes: a heap can fragment."""
    on_glibc_cpu = jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc"
    if on_glibc_cpu and 3 * size < memory_limit(jax.local_devices()):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
