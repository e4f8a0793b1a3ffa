"""Compiling: XLA's options for a training step, and the compile cache.

Options go with each compilation. In XLA_FLAGS, an option that this version of XLA lacks would abort the process.
"""

import contextlib
import functools
import hashlib
import logging
import os
import platform
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.sharding import Mesh

from jaxlm import _compat, storage
from jaxlm.config.sections import default_cache_dir
from jaxlm.errors import StorageError
from jaxlm.parallel.cpu import cpu_options
from jaxlm.parallel.distributed import all_gather_object, jax_config, shared_context

log = logging.getLogger(__name__)

Options = dict[str, bool | int | str]

# --- Compiler options ---

_GPU_OVERLAP: Options = {"xla_gpu_enable_latency_hiding_scheduler": True}
# Gather the next layer's weights, and scatter the last one's gradients, while this layer computes. Unrolled layers
# need only the scheduler.
_GPU_PIPELINING: Options = {
    "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_pipeline_reduce_scatter": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 0,  # combined, a layer's scatters wait for its last matmul
}
# A v5e fuses collectives with matmuls by default. These chips cannot, but can offload collectives to SparseCores.
_WITH_SPARSE_CORES = ("TPU v5", "TPU v5p", "TPU v6 lite", "TPU v6e")
_SPARSE_CORE_OVERLAP: Options = {
    f"xla_tpu_enable_sparse_core_collective_offload_{collective}": "true"
    for collective in ("all_gather", "2d_all_gather", "3d_all_gather", "reduce_scatter")
}


def step_options(mesh: Mesh, dtype: Any, deterministic: bool, pipelines: bool) -> tuple[Options, Options]:
    """The options that a training step requires, and those that only make it faster."""
    device, required = mesh.devices.flat[0], deterministic_options(mesh) if deterministic else {}
    if device.platform == "cpu":
        return required, _unless_mentioned(cpu_options(dtype, deterministic))
    if device.platform != "gpu":
        return required, overlap_options(mesh, pipelines)
    # For an absent GPU. From jax 0.12, XLA would ask the driver about cuDNN, so only Triton's matmuls work.
    if _compat.is_compile_only(device) and _compat.jax_is_at_least(0, 12):
        required |= {"xla_gpu_experimental_disable_binary_libraries": True, "xla_gpu_enable_triton_gemm": True}
    # Otherwise cuBLAS runs every matmul: it accumulates in place, and autotuning Triton slows the compile.
    return required, _unless_mentioned({"xla_gpu_enable_triton_gemm": False}) | overlap_options(mesh, pipelines)


def overlap_options(mesh: Mesh, pipelines: bool) -> Options:
    """The options that overlap collectives with computation, except those that the user has set."""
    device = mesh.devices.flat[0]
    if mesh.size > 1 and device.platform == "gpu":
        options = _GPU_OVERLAP | _GPU_PIPELINING if pipelines else _GPU_OVERLAP
    elif mesh.size > 1 and device.device_kind in _WITH_SPARSE_CORES:
        options = _SPARSE_CORE_OVERLAP
    else:
        return {}
    return _unless_mentioned(options)


def _unless_mentioned(options: Options) -> Options:
    """Drops the options that the user has set in XLA_FLAGS or LIBTPU_INIT_ARGS."""
    flags = " ".join(os.environ.get(variable, "") for variable in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    mentioned = re.findall(r"--(?:no)?(xla_\w+)", flags)
    return {name: value for name, value in options.items() if name not in mentioned}


def deterministic_options(mesh: Mesh) -> Options:
    """No atomic adds and no autotuning. CPUs and TPUs have neither."""
    return {"xla_gpu_deterministic_ops": True} if mesh.devices.flat[0].platform == "gpu" else {}


# --- Compiling ---


def compile_with(lowered: jax.stages.Lowered, mesh: Mesh, required: Options, optional: Options) -> jax.stages.Compiled:
    """Compiles a program for `mesh`, or loads it from the compile cache. It is a collective if `mesh` spans hosts."""
    compile = functools.partial(_compile, lowered, required, optional)
    processes = len({device.process_index for device in mesh.devices.flat})
    if jax.process_count() == 1 or 1 < processes < jax.process_count():  # a collective needs every process
        return compile()
    return _load_or_compile(lowered, mesh, optional | required, compile)


def with_compile_cache(jitted: Any, mesh: Mesh) -> Any:
    """Makes a jitted function compile through `compile_with` in a multi-process run. No argument may be static.

    A call with new shapes, dtypes or shardings is then a collective, so these must be the same in every process.
    """
    if jax.process_count() == 1:
        return jitted
    programs: dict[Any, jax.stages.Compiled] = {}

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jitted(*arguments)
        # One process may pass a NumPy array where another passes an uncommitted JAX array. Neither may compile alone.
        shardings = [leaf.sharding if getattr(leaf, "committed", False) else None for leaf in leaves]
        signature = (structure, *map(jax.typeof, leaves), *shardings)
        if signature not in programs:
            programs[signature] = compile_with(jitted.lower(*arguments), mesh, {}, {})
        return programs[signature](*arguments)

    call.lower, call.trace = jitted.lower, jitted.trace  # type: ignore[attr-defined]
    return call


def _compile(lowered: jax.stages.Lowered, required: Options, optional: Options) -> jax.stages.Compiled:
    """XLA renames its options often, so an `optional` one that it does not know is left out."""
    try:
        return lowered.compile(optional | required or None)
    except jax.errors.JaxRuntimeError as error:
        unknown = re.search(r"No such compile option: '(\w+)'", str(error))
        if not unknown or unknown[1] not in optional:
            raise
    log.warning(f"this release of XLA has no {unknown[1]}; compiling without it")
    return _compile(lowered, required, {name: value for name, value in optional.items() if name != unknown[1]})


# --- The compile cache ---
#
# A program deadlocks if one process loads it from a cache while another compiles it. On a CPU the two copies enter
# their collectives in different orders. On a GPU the process that compiles waits for the other's share of the
# autotuning. JAX's own cache causes exactly that, since only rank 0 writes to it. So a multi-process run turns it off,
# and `compile_with` keeps the executables itself: either all processes load one, or all compile it.

_ID_BYTES = _DIGEST_BYTES = 32
_cache_folder: str | None = None  # None unless this is a multi-process run with the cache on


@contextlib.contextmanager
@shared_context  # two streams of generated text can enter and leave in any order
def use_compile_cache() -> Iterator[None]:
    """Within it, compiled programs are kept on disk. Enter it after `join_cluster`.

    JAX's own settings, such as JAX_COMPILATION_CACHE_DIR and JAX_ENABLE_COMPILATION_CACHE, take precedence.
    """
    global _cache_folder
    folder = jax.config.values["jax_compilation_cache_dir"] or str(default_cache_dir() / "compiled")
    if jax.process_count() > 1 and jax.config.values["jax_enable_compilation_cache"]:
        _cache_folder = storage.full_path(f"{folder}/multi-process")
    with jax_config(**_cache_settings(folder)):
        reset_cache()  # or JAX would keep to the settings of its first compilation
        yield
    _cache_folder = None
    reset_cache()


def _cache_settings(folder: str) -> dict[str, Any]:
    if jax.process_count() > 1:
        return {
            "jax_enable_compilation_cache": False,
            # A program names its source files. On a CPU, copies that name different paths hang in a collective.
            "jax_hlo_source_file_canonicalization_regex": ".*/",
            **_compat.settings_to_embed_constants(),  # so that the cache key covers their values
        }
    if jax.config.values["jax_compilation_cache_dir"]:
        return {}
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" in os.environ:
        return {"jax_compilation_cache_dir": folder}
    return {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0.2}


def _load_or_compile(
    lowered: jax.stages.Lowered, mesh: Mesh, options: Options, compile: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """Loads only if every process of the mesh has an intact copy, and all copies come from the same compilation."""
    gather = all_gather_object if mesh.is_multi_process else lambda value: [value]
    path = _cache_folder and f"{_cache_folder}/{_cache_key(lowered, mesh, options)}"
    stored_id, executable = _read_entry(path) if path else (None, b"")
    stored_ids, (new_id, *_) = zip(*gather([stored_id, uuid.uuid4().hex]), strict=True)
    if stored_id and len(set(stored_ids)) == 1:
        loaded = _deserialize(executable, lowered, mesh)
        if all(gather(loaded is not None)) and loaded:
            return loaded
    compiled = compile()
    if path and _read_entry(path)[0] != new_id:  # or a process that shares the folder has just written it
        _write_entry(path, new_id, compiled)
    return compiled


def _read_entry(path: str) -> tuple[str | None, bytes]:
    """The id of the compilation, and the serialized executable. A missing or damaged file has no id."""
    with contextlib.suppress(OSError, StorageError):
        entry = storage.read_bytes(path)
        digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content[:_ID_BYTES].decode(), content[_ID_BYTES:]
    return None, b""


def _write_entry(path: str, compilation_id: str, compiled: jax.stages.Compiled) -> None:
    with contextlib.suppress(Exception):  # a full disk, or a program with callbacks, only slows the next start
        content = compilation_id.encode() + serialize_executable.serialize(compiled)[0]
        storage.write_bytes(path, hashlib.sha256(content).digest() + content)


def _deserialize(executable: bytes, lowered: jax.stages.Lowered, mesh: Mesh) -> jax.stages.Compiled | None:
    """This unpickles, so it takes only what this process has read from the user's own cache folder."""
    devices = list(mesh.devices.flat)
    with contextlib.suppress(Exception):  # pickle and XLA raise many kinds, and the cure for each is to compile
        return serialize_executable.deserialize_and_load(
            executable, lowered.in_tree, lowered.out_tree, devices[0].client, devices
        )
    return None


def _cache_key(lowered: jax.stages.Lowered, mesh: Mesh, options: Options) -> str:
    """A hash of everything that decides what the compiler produces."""
    devices = list(mesh.devices.flat)
    parts = [
        lowered.as_text(),
        [lowered.args_info, *_compat.used_arguments(lowered)],  # the text does not say which arguments it leaves out
        options,
        [os.environ.get(variable) for variable in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        jax.config.values,
        (jax.__version__, jaxlib.__version__, devices[0].client.platform_version),
        [(device, device.device_kind, device.process_index) for device in devices],
        _cpu_features() if devices[0].platform == "cpu" else None,
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _cpu_features() -> list[str]:
    with contextlib.suppress(OSError):
        return re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())[:1]
    return [platform.processor()]
