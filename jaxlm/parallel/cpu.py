"""Sparing a small model on a CPU from page faults.

XLA allocates a step's scratch memory anew at each call. glibc maps so large a block afresh and returns it
afterwards, and faulting its pages in again takes a sixth of the step. It will reuse the block instead, but
only from the main thread's heap.
"""

import ctypes
import platform

import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_KEPT = 2**31 - 1  # a larger step has the arithmetic to hide its faults, and no memory to spare


def run_on_the_calling_thread() -> None:
    """Concerns only CPU devices, and only if called before their first use."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def reuse_scratch_memory(size: int) -> None:
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc" and size < _MOST_KEPT // 2:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
