"""Choosing an attention kernel, and checking it on the real device before it is trusted."""

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxlm.errors import InputError, in_a_line
from jaxlm.kernels.attention import AttentionSpec, Kernel, reference
from jaxlm.kernels.attention_cudnn import cudnn_attention
from jaxlm.kernels.attention_pallas import check_hopper_support, hopper_attention, splash_attention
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
_LACKS = dict.fromkeys(["cudnn", "pallas-hopper"], ("soft_cap", "sinks"))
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
    options: Mapping[str, Any] = {}  # the keywords that the block gives `attend`; only the presence of `sinks` counts
    context: int = 1  # devices that split a row


def candidates(asked: str, platform: str, options: Collection[str] = ()) -> tuple[str, ...]:
    """The kernels to try for `train.attention`, in order. Each has all of a block's `options`."""
    names = _on_platform(asked, platform)
    if able := tuple(name for name in names if not _lacking(name, options)):
        return able
    lack = " or ".join(_lacking(names[0], options))
    raise InputError(f"train.attention={asked} has no {lack}, which this model needs; use train.attention=auto")


def _lacking(name: str, options: Collection[str]) -> list[str]:
    return [option for option in _LACKS.get(name, ()) if option in options]


def _on_platform(asked: str, platform: str) -> tuple[str, ...]:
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
    last_resort = [name for name in names if name != used][-1:]

    def check(name: str) -> str | None:
        fault = _fault(KERNELS[name], workload, device)
        if name == "cudnn" and workload.deterministic and name not in (used, *last_resort):
            return fault or _workspace_fault(KERNELS[name], workload, device)
        return fault

    return first_that_passes("attention kernel", names, check, used)


def first_that_passes(kind: str, names: Sequence[str], check: Callable[[str], str | None], used: str | None) -> str:
    """The first kernel in which `check` finds no fault on any host. The one that a run has `used` is tried first."""
    names = sorted(names, key=lambda name: name != used)
    for name in names:
        fault = check(name)
        if not all_reduce_max(fault is not None):
            return name
        message = f"the {name} {kind} failed its start-up check: {fault or 'on another host'}"
        if name != names[-1]:
            log.warning(f"{message}; trying the next kernel")
    raise InputError(message)


def _hopper_is_fastest(workload: Workload, device: Any) -> bool:
    windows = (window if window < workload.length else 0 for window in workload.windows)
    shape = (device.device_kind, workload.length, workload.group, workload.head_dim)
    is_measured = all((*shape, window, workload.packed) in HOPPER_IS_FASTEST for window in windows)
    is_measured &= workload.context == 1
    return is_measured and workload.dtype == jnp.bfloat16 and not _lacking("pallas-hopper", workload.options)


def _fault(kernel: Kernel, workload: Workload, device: Any) -> str | None:
    """How the kernel's output or gradients differ from the reference's, if they do."""
    length = min(workload.length, _LONGEST_CHECK - workload.length % 2)  # cuDNN refuses some odd lengths
    if workload.context > 1:
        chunk = workload.length // (2 * workload.context)
        kernel, length = functools.partial(_in_chunks, kernel, 4), 4 * min(chunk, _LONGEST_CHECK // 4 - chunk % 2)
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

    options = dict(workload.options)
    sinks = [np.linspace(0, 4, q.shape[2], dtype=np.float32)] if options.pop("sinks", False) else []
    if scale := options.get("scale"):  # the tolerance is for scores of about 1
        q = (q / (scale * workload.head_dim**0.5)).astype(q.dtype)
    if options.get("soft_cap"):  # which a usual cap of 50 would hardly change
        options["soft_cap"] = min(options["soft_cap"], 1.5)

    for spec in {AttentionSpec(window)._replace(**options) for window in workload.windows}:
        # A window that the run's rows exceed must also cut into the check's shorter ones.
        window = 0 if spec.window >= workload.length else spec.window if spec.window < length else length // 2
        inputs = jax.device_put((q, k, v, d_out, segments, *sinks), device)
        try:
            both = _compile([kernel, reference], spec._replace(window=window), inputs, workload, device)
            actual, expected = jax.device_get(both(*inputs))
        except Exception as error:  # each back end refuses a shape or a device in its own way
            return in_a_line(error)
        for name, got, wanted in zip(("output", "dq", "dk", "dv", "dsinks"), actual, expected, strict=False):
            error_size = np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1.0)
            if not error_size < tolerance:
                return f"its {name} is off by {error_size:.1%}"
    return None


def _in_chunks(kernel: Kernel, count: int, q: jax.Array, *others: Any) -> jax.Array:
    """Calls `kernel` as context parallelism does, for one chunk of the queries at a time."""
    chunks, starts = jnp.stack(jnp.split(q, count, axis=1)), jnp.arange(0, q.shape[1], q.shape[1] // count)
    outputs = jax.lax.map(lambda each: kernel(each[0], *others, start=each[1]), (chunks, starts))
    return jnp.concatenate(outputs, axis=1)


def _workspace_fault(kernel: Kernel, workload: Workload, device: Any) -> str | None:
    """cuDNN's deterministic backward pass can hold every head's whole score matrix, and the check's rows are short."""
    row = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(_mesh_of(device), jax.P()))
    q, k = (
        row((1, workload.length, heads * workload.kv_heads, workload.head_dim), workload.dtype)
        for heads in (workload.group, 1)
    )
    if workload.context > 1:
        chunk = workload.length // (2 * workload.context)
        kernel, q = functools.partial(kernel, start=workload.length - chunk), q.update(shape=(1, chunk, *q.shape[2:]))
    segments = row((1, workload.length), jnp.int32) if workload.packed else None
    try:
        sizes: Any = _compile([kernel], AttentionSpec(), (q, k, k, q, segments), workload, device).memory_analysis()
        fits = sizes.temp_size_in_bytes <= memory_limit([device]) / 2
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        fits = False
    return None if fits else "under train.deterministic, it needs over half the device's memory for one row"


def _compile(
    kernels: Sequence[Kernel], spec: AttentionSpec, inputs: Sequence[Any], workload: Workload, device: Any
) -> jax.stages.Compiled:
    """Each kernel's output and gradients. A deterministic step gets other cuDNN kernels, so this must too."""

    def results(kernel: Kernel, *inputs: jax.Array) -> list[jax.Array]:
        q, k, v, d_out, segments, *sinks = inputs
        out, backward = jax.vjp(lambda q, k, v, *sinks: kernel(q, k, v, segments, spec, *sinks), q, k, v, *sinks)
        return [x.astype(jnp.float32) for x in (out, *backward(d_out))]

    mesh = _mesh_of(device)
    lowered = jax.jit(lambda *inputs: [results(kernel, *inputs) for kernel in kernels]).lower(*inputs)
    return compile_with(lowered, mesh, deterministic_options(mesh) if workload.deterministic else {}, {})


def _mesh_of(device: Any) -> Mesh:
    return Mesh([device], ("device",))
