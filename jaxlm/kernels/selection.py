"""Choosing an attention kernel, and checking it on the real device before it is trusted."""

import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxlm.errors import InputError, in_a_line
from jaxlm.kernels.attention import AttentionSpec, Kernel, reference
from jaxlm.kernels.attention_accelerators import (
    check_hopper_support,
    cudnn_attention,
    hopper_attention,
    splash_attention,
)
from jaxlm.kernels.attention_xla import xla_attention
from jaxlm.parallel.compiling import compile_with, deterministic_options
from jaxlm.parallel.devices import is_out_of_memory, memory_limit
from jaxlm.parallel.distributed import all_reduce_max

log = logging.getLogger(__name__)

KERNELS: dict[str, Kernel] = {
    "pallas": splash_attention,
    "pallas-hopper": hopper_attention,
    "cudnn": cudnn_attention,
    "xla": xla_attention,
}
_FASTEST_FIRST = {"tpu": ("pallas", "xla"), "gpu": ("cudnn", "xla")}
_LONGEST_CHECK = 2048  # the reference holds the whole score matrix

# Where `auto` takes the Hopper kernel: shapes at which it was right, and the fastest, on the device itself.
# `benchmarks/attention.py` prints the lines to add: (device kind, length, group, head size, window, packed).
HOPPER_IS_FASTEST: list[tuple[str, int, int, int, int, bool]] = []


class Workload(NamedTuple):
    """What a run will ask of a kernel."""

    length: int
    group: int  # query heads to a key head
    head_dim: int
    dtype: Any
    windows: Iterable[int]
    packed: bool
    deterministic: bool = False
    kv_heads: int = 1  # on one device


def candidates(asked: str, platform: str) -> tuple[str, ...]:
    """The kernels to try for `train.attention`, in order."""
    if (asked, platform) == ("pallas", "gpu"):
        return ("pallas-hopper",)
    available = _FASTEST_FIRST.get(platform, ("xla",))
    if asked not in ("auto", *available):
        raise InputError(f"train.attention={asked} does not run on a {platform.upper()}; use {' or '.join(available)}")
    return available if asked == "auto" else (asked,)


def choose_kernel(names: Sequence[str], workload: Workload, device: Any, used: str | None = None) -> str:
    """The fastest kernel that passes its check on every host: one of `names`, or Hopper's where it measured faster.

    Kernels round differently, so the one that a run has `used` so far is tried first.
    """
    if "pallas-hopper" in names:
        check_hopper_support(workload.head_dim, workload.dtype, device)
    if len(names) > 1 and _hopper_is_fastest(workload, device):
        names = ["pallas-hopper", *names]
    names = sorted(names, key=lambda name: name != used)
    for name in names:
        fault = _fault(KERNELS[name], workload, device)
        if name == "cudnn" and workload.deterministic and name not in (used, names[-1]):
            fault = fault or _workspace_fault(KERNELS[name], workload, device)
        if not all_reduce_max(fault is not None):
            return name
        message = f"the {name} attention kernel failed its start-up check: {fault or 'on another host'}"
        if name != names[-1]:
            log.warning(f"{message}; trying the next kernel")
    raise InputError(message)


def _hopper_is_fastest(workload: Workload, device: Any) -> bool:
    windows = (window if window < workload.length else 0 for window in workload.windows)
    shape = (device.device_kind, workload.length, workload.group, workload.head_dim)
    is_measured = all((*shape, window, workload.packed) in HOPPER_IS_FASTEST for window in windows)
    return is_measured and workload.dtype == jnp.bfloat16


def _fault(kernel: Kernel, workload: Workload, device: Any) -> str | None:
    """How the kernel's output or gradients differ from the reference's, if they do."""
    length = min(workload.length, _LONGEST_CHECK - workload.length % 2)  # cuDNN refuses some odd lengths
    rows = 1 if device.platform == "cpu" else 2  # an accelerator's kernels find each row's documents for themselves
    random = np.random.default_rng(0)
    q, k, v, d_out = (
        random.standard_normal((rows, length, 2 * heads, workload.head_dim)).astype(workload.dtype)
        for heads in (workload.group, 1, 1, workload.group)
    )
    # A long document and short ones, whose ends fall inside blocks.
    documents = np.digitize(np.arange(length) / length, [0.1, 0.83])
    segments = np.stack([documents, documents[::-1]])[:rows] if workload.packed else None
    # Accelerators round the inputs of float32 matmuls too.
    tolerance = 1e-4 if device.platform == "cpu" and workload.dtype == jnp.float32 else 3e-2

    for window in set(workload.windows):
        # A window that the run's rows exceed must also cut into the check's shorter ones.
        window = 0 if window >= workload.length else window if window < length else length // 2
        inputs = jax.device_put((q, k, v, d_out, segments), device)
        try:
            actual, expected = jax.device_get(_compile([kernel, reference], window, inputs, workload, device)(*inputs))
        except Exception as error:  # each back end refuses a shape or a device in its own way
            return in_a_line(error)
        for name, got, wanted in zip(("output", "dq", "dk", "dv"), actual, expected, strict=True):
            error_size = np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1.0)
            if not error_size < tolerance:
                return f"its {name} is off by {error_size:.1%}"
    return None


def _workspace_fault(kernel: Kernel, workload: Workload, device: Any) -> str | None:
    """cuDNN's deterministic backward pass can hold every head's whole score matrix, and the check's rows are short."""
    row = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(_mesh_of(device), jax.P()))
    q, k = (
        row((1, workload.length, heads * workload.kv_heads, workload.head_dim), workload.dtype)
        for heads in (workload.group, 1)
    )
    segments = row((1, workload.length), jnp.int32) if workload.packed else None
    try:
        sizes: Any = _compile([kernel], 0, (q, k, k, q, segments), workload, device).memory_analysis()
        fits = sizes.temp_size_in_bytes <= memory_limit([device]) / 2
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        fits = False
    return None if fits else "under train.deterministic, it needs over half the device's memory for one row"


def _compile(
    kernels: Sequence[Kernel], window: int, inputs: Sequence[Any], workload: Workload, device: Any
) -> jax.stages.Compiled:
    """Each kernel's output and gradients. A deterministic step gets other cuDNN kernels, so this must too."""

    def results(kernel: Kernel, *inputs: jax.Array) -> list[jax.Array]:
        q, k, v, d_out, segments = inputs
        out, backward = jax.vjp(lambda q, k, v: kernel(q, k, v, segments, AttentionSpec(window)), q, k, v)
        return [x.astype(jnp.float32) for x in (out, *backward(d_out))]

    mesh = _mesh_of(device)
    lowered = jax.jit(lambda *inputs: [results(kernel, *inputs) for kernel in kernels]).lower(*inputs)
    return compile_with(lowered, mesh, deterministic_options(mesh) if workload.deterministic else {}, {})


def _mesh_of(device: Any) -> Mesh:
    return Mesh([device], ("device",))
