"""Compiling: XLA's options for a training step, and the compile cache.

Options go with each compilation. In XLA_FLAGS, an option that this version of XLA lacks would abort the process.
"""

import contextlib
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
from jaxlm.parallel.distributed import all_gather_object, jax_config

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


def matmul_options(mesh: Mesh) -> Options:
    """On a GPU, cuBLAS runs every matmul: it accumulates in place, and autotuning Triton slows the compile."""
    return unless_mentioned({"xla_gpu_enable_triton_gemm": False}) if mesh.devices.flat[0].platform == "gpu" else {}


def overlap_options(mesh: Mesh, pipelines: bool) -> Options:
    """The options that overlap collectives with computation, except those that the user has set."""
    device = mesh.devices.flat[0]
    if mesh.size > 1 and device.platform == "gpu":
        options = _GPU_OVERLAP | _GPU_PIPELINING if pipelines else _GPU_OVERLAP
    elif mesh.size > 1 and device.device_kind in _WITH_SPARSE_CORES:
        options = _SPARSE_CORE_OVERLAP
    else:
        return {}
    return unless_mentioned(options)


def unless_mentioned(options: Options) -> Options:
    """Drops the options that the user has set in XLA_FLAGS or LIBTPU_INIT_ARGS."""
    flags = " ".join(os.environ.get(variable, "") for variable in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    mentioned = re.findall(r"--(?:no)?(xla_\w+)", flags)
    return {name: value for name, value in options.items() if name not in mentioned}


def deterministic_options(mesh: Mesh) -> Options:
    """No atomic adds and no autotuning. CPUs and TPUs have neither."""
    return {"xla_gpu_deterministic_ops": True} if mesh.devices.flat[0].platform == "gpu" else {}


def offline_options(mesh: Mesh) -> Options:
    """For a GPU that is absent. From jax 0.12, XLA would ask the driver about cuDNN, so only Triton's matmuls work."""
    device = mesh.devices.flat[0]
    if device.platform == "gpu" and _compat.is_compile_only(device) and _compat.jax_is_at_least(0, 12):
        return {"xla_gpu_experimental_disable_binary_libraries": True, "xla_gpu_enable_triton_gemm": True}
    return {}


def compile_with(lowered: jax.stages.Lowered, mesh: Mesh, required: Options, optional: Options) -> jax.stages.Compiled:
    """Compiles a program for `mesh`, or loads it from the compile cache. In a multi-process run it is a collective."""
    if jax.process_count() == 1 or not (folder := _cluster_folder()):
        return _compile(lowered, required, optional)
    if "jax.const" in lowered.as_text():  # the text lacks these constants' values, so no key could cover them
        return _compile(lowered, required, optional)
    path = f"{folder}/{_cache_key(lowered, mesh, optional | required)}"
    return _load_or_compile(path, lowered, mesh, lambda: _compile(lowered, required, optional))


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
_cluster_folders: list[str | None] = []  # one for each `use_compile_cache` that is open in a multi-process run


@contextlib.contextmanager
def use_compile_cache() -> Iterator[None]:
    """Within it, compiled programs are kept on disk. Enter it after `join_cluster`.

    JAX's own settings, such as JAX_COMPILATION_CACHE_DIR and JAX_ENABLE_COMPILATION_CACHE, take precedence.
    """
    settings = jax.config.values
    folder = settings["jax_compilation_cache_dir"] or str(default_cache_dir() / "compiled")
    options: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        if jax.process_count() > 1 and not _cluster_folders:
            _cluster_folders.append(f"{folder}/multi-process" if settings["jax_enable_compilation_cache"] else None)
            stack.callback(_cluster_folders.pop)
            options = {
                "jax_enable_compilation_cache": False,
                "jax_persistent_cache_enable_xla_caches": "none",  # autotuning results would differ between hosts too
                # A program names its source files. On a CPU, copies that name different paths hang in a collective.
                "jax_hlo_source_file_canonicalization_regex": ".*/",
            }
        elif jax.process_count() == 1 and not settings["jax_compilation_cache_dir"]:
            options = {"jax_compilation_cache_dir": folder}
            if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
                options["jax_persistent_cache_min_compile_time_secs"] = 0.2
        if options:  # JAX reads these once, until its cache is reset
            stack.callback(reset_cache)
            stack.enter_context(jax_config(**options))
            reset_cache()
        yield


def _cluster_folder() -> str | None:
    return _cluster_folders[0] if _cluster_folders else None


def _load_or_compile(
    path: str, lowered: jax.stages.Lowered, mesh: Mesh, compile: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """Loads only if every process has an intact copy from one and the same compilation."""
    stored_id, executable = _read_entry(path)
    stored_ids, new_ids = zip(*all_gather_object([stored_id, uuid.uuid4().hex]), strict=True)
    if stored_id and len(set(stored_ids)) == 1:
        loaded = None
        with contextlib.suppress(Exception):  # pickle and XLA raise many kinds, and compiling cures them all
            devices = list(mesh.devices.flat)
            loaded = serialize_executable.deserialize_and_load(
                executable, lowered.in_tree, lowered.out_tree, devices[0].client, devices
            )
        if all(all_gather_object(loaded is not None)) and loaded:
            return loaded
    compiled = compile()
    with contextlib.suppress(Exception):  # a full disk, or a program with callbacks, only slows the next start
        if _read_entry(path)[0] != new_ids[0]:  # or another process that shares the folder has written it
            content = new_ids[0].encode() + serialize_executable.serialize(compiled)[0]
            storage.write_bytes(storage.full_path(path), hashlib.sha256(content).digest() + content)
    return compiled


def _read_entry(path: str) -> tuple[str | None, bytes]:
    """The id of the compilation, and the serialized executable. A missing or damaged file has no id."""
    with contextlib.suppress(OSError, StorageError):
        entry = storage.read_bytes(storage.full_path(path))
        digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content[:_ID_BYTES].decode(), content[_ID_BYTES:]
    return None, b""


def _cache_key(lowered: jax.stages.Lowered, mesh: Mesh, options: Options) -> str:
    """A hash of everything that decides what the compiler produces."""
    devices = list(mesh.devices.flat)
    parts = [
        lowered.as_text(),
        lowered.args_info,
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
