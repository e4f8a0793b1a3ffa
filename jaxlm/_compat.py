"""The supported versions of JAX and its libraries, and every private or version-dependent API that jaxlm uses.

After an upgrade of a dependency, this is the file to check. Each function imports what it needs when it is called, so
importing this module does not import JAX.
"""

import contextlib
import functools
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from typing import Any, Self, TypeVar

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from jaxlm import storage
from jaxlm.errors import InputError

T = TypeVar("T")

# --- Versions ---

# The oldest and the newest supported version of each, as in pyproject.toml.
SUPPORTED = {
    "jax": ("0.10.2", "0.12.1"),
    "jaxlib": ("0.10.2", "0.12.1"),
    "flax": ("0.12.8", "0.12.12"),
    "optax": ("0.2.6", "0.2.9"),
    "orbax-checkpoint": ("0.12", "0.12.13"),
    "grain": ("0.2.16", "0.2.19"),
}
# An upgrade of jax alone would leave its accelerator's plugin behind.
_EXTRA_OF_PLUGIN = {"jax-cuda13-plugin": "[cuda13]", "jax-cuda12-plugin": "[cuda12]", "libtpu": "[tpu]"}


def check_versions() -> None:
    """Raises if the installed versions do not work with jaxlm or with each other, and gives the pip command to run.

    pip enforces the ranges only while it installs jaxlm. A later upgrade can leave a mix that fails inside an import.
    """
    installed = {name: found for name in SUPPORTED if (found := next(iter(metadata.distributions(name=name)), None))}
    if mismatch := next(_mismatches(installed), None):
        raise InputError(f"{mismatch}. To fix it:\n  {_upgrade_command()}")


def _mismatches(installed: Mapping[str, metadata.Distribution]) -> Iterator[str]:
    versions = {name: found.version for name, found in installed.items()}

    def is_outside(name: str, specifier: str) -> bool:
        return name in versions and not SpecifierSet(specifier).contains(versions[name], prereleases=True)

    for name, (oldest, newest) in SUPPORTED.items():
        if is_outside(name, f">={oldest},<={newest}"):
            yield f"{name} {versions[name]} is installed, and jaxlm works with {oldest} to {newest}"
    for name, found in installed.items():
        for needed in (Requirement(line) for line in found.requires or () if ";" not in line):
            if is_outside(needed.name, str(needed.specifier)):
                yield f"{needed.name} {versions[needed.name]} is installed, and {name} {found.version} needs {needed}"
    # These releases of flax declare no newest jax, but import a name that it has dropped.
    if is_outside("jax", "<0.11.2") and is_outside("flax", ">=0.12.10"):
        yield f"flax {versions['flax']} is installed, and jax {versions['jax']} needs flax>=0.12.10"


def _upgrade_command() -> str:
    """Installs the newest supported version of each package that is available for this Python."""
    extra = next((extra for plugin, extra in _EXTRA_OF_PLUGIN.items() if any(metadata.distributions(name=plugin))), "")
    wanted = [f"{name}{extra if name == 'jax' else ''}<={newest}" for name, (_, newest) in SUPPORTED.items()]
    return shlex.join([sys.executable, "-m", "pip", "install", "--upgrade", *wanted])


def jax_is_at_least(*version: int) -> bool:
    import jax

    return jax.__version_info__ >= version


@contextlib.contextmanager
def gpu_core_count(count: int) -> Iterator[None]:
    """JAX's `transposed_ragged_dot` asks the first device for its cores. Compiling for an absent GPU, that is a CPU."""
    import types
    from unittest import mock

    import jax

    device = types.SimpleNamespace(core_count=getattr(jax.devices()[0], "core_count", count))
    with mock.patch.object(jax, "devices", return_value=[device]):
        yield


# --- JAX's distributed runtime ---


def distributed_rank() -> int:
    """The `process_id` that was given to `jax.distributed.initialize`, or 0. JAX has no public name for it."""
    from jax._src.distributed import global_state

    return global_state.process_id


def distributed_client() -> Any:
    """The coordination service's client. JAX has no public barrier or key-value store that works without devices."""
    from jax._src.distributed import global_state

    return global_state.client


def start_coordination_service(address: str, processes: int) -> Any:
    """Starts the service in this process, until its `shutdown()`. JAX's public API starts it only inside rank 0."""
    from unittest import mock

    # The service would log every barrier. The level is read on import, and child processes must not inherit it.
    with mock.patch.dict(os.environ, TF_CPP_MIN_LOG_LEVEL="3"):
        from jaxlib._jax import get_distributed_runtime_service

    return get_distributed_runtime_service(address, processes, recoverable=True)


def detect_cluster() -> tuple[str, int, int] | None:
    """The coordinator's address, the process count and this rank. JAX's public API detects only while it connects."""
    from jax._src.clusters import ClusterEnv

    address, count, rank, _ = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, None, None, 300)
    return None if address is None or count is None or rank is None else (address, count, rank)


def count_tpu_hosts() -> int:
    """Raises `OSError` if no environment variable lists the hosts and the metadata server does not answer."""
    from jax._src.clusters import GceTpuCluster, GkeTpuCluster

    if GkeTpuCluster.is_env_present():  # variables list the hosts, as they also do on Kaggle and Colab
        return len(GkeTpuCluster._get_worker_list_in_slice())
    return GceTpuCluster.get_process_count() if GceTpuCluster.is_env_present() else 1


# --- JAX's backends and compilers ---


def backends_are_initialized() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def has_libtpu() -> bool:
    from jax._src import cloud_tpu_init

    return cloud_tpu_init.get_tpu_library_path() is not None


def load_plugins() -> tuple[bool, list[BaseException]]:
    """Loads the accelerator plugins without opening a device. Returns whether any loaded, and the errors of the rest.

    JAX's public API loads them only while it opens the devices, and only logs the errors.
    """
    from jax._src import xla_bridge

    errors: list[BaseException] = []

    def take_error(record: logging.LogRecord) -> bool:
        if error := record.exc_info and record.exc_info[1]:
            errors.append(error)
        return not error

    xla_bridge.logger.addFilter(take_error)
    try:
        xla_bridge._discover_and_register_pjrt_plugins()
    finally:
        xla_bridge.logger.removeFilter(take_error)
    return any(factory.c_api for factory in xla_bridge._backend_factories.values()), errors


def backend_error(platform: str) -> str | None:
    """Why JAX skipped a platform, such as "cuda", when it opened the devices."""
    from jax._src import xla_bridge

    return xla_bridge._backend_errors.get(platform)


def offline_gpus(name: str, target_config: str, nodes: int, gpus_per_node: int) -> Sequence[Any]:
    """Devices to compile for without a driver. `target_config` is XLA's GpuTargetConfigProto, as text."""
    from jax.experimental import topologies

    topology = f"{nodes}x1x{gpus_per_node}"
    return topologies.get_topology_desc(name, "cuda", target_config=target_config, topology=topology).devices


def offline_tpus(generation: str, grid: Sequence[int], wraps: Sequence[bool]) -> Sequence[Any]:
    """The devices of one slice, to compile for without a TPU. The keywords are libtpu's own."""
    from jax.experimental import topologies

    # libtpu would ask a cloud metadata server which machine this is, and complains if nobody tells it.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    return topologies.get_topology_desc(
        f"{generation}:{'x'.join(map(str, grid))}",
        "tpu",
        chip_config_name="megacore" if generation == "v5p" else "default",
        chips_per_host_bounds=(2, 2, 1) if max(grid) > 1 else (1, 1, 1),
        wrap=(*wraps, False)[:3],
        num_slices=1,
    ).devices


def is_compile_only(device: Any) -> bool:
    """Whether the device only describes hardware to compile for, as those of `offline_gpus` do."""
    return bool(device.client.runtime_type == "compile_only_runtime")


def settings_to_embed_constants() -> dict[str, int]:
    """JAX settings that keep every closed-over constant in a program's text. Newer JAX makes large ones arguments."""
    import jax

    name = "jax_embedded_constants_max_bytes"
    return {name: sys.maxsize} if name in jax.config.values else {}


def used_arguments(lowered: Any) -> list[str]:
    """The names of the arguments that a lowered program uses. JAX offers its MLIR module only for debugging."""
    main = next(op for op in lowered.compiler_ir().body.operations if op.attributes["sym_name"].value == "main")
    return [str(argument.location) for argument in main.arguments]


def is_cudnn_forward(primitive: Any, *_: Any, **__: Any) -> bool:
    """A remat policy that saves the outputs of cuDNN attention. JAX gives its log-sum-exp no `checkpoint_name`."""
    return bool(primitive.name == "dot_product_attention_fwd_wrapper")


def cudnn_forward(q: Any, kv: Any, mask: Any, lengths: Any, scale: float) -> Any:
    """cuDNN's output, and its log-sum-exp [batch, heads, seq] in float32, which JAX's public function would round.

    It is causal, or else each row's first `lengths[0]` queries see its first `lengths[1]` keys.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    kind, operands = cudnn.MaskType.PADDING if lengths else cudnn.MaskType.CAUSAL, (q, *kv, None, mask, *lengths)
    attention: Any = cudnn.dot_product_attention
    return attention(*operands, scale=scale, mask_type=kind, return_residual=True)


def cudnn_backward(q: Any, kv: Any, mask: Any, lengths: Any, scale: float, *results: Any) -> Any:
    """dq, dk and dv of `cudnn_forward`, from `results` of the caller's choice: `lse`, `out` and `d_out`."""
    import jax.numpy as jnp
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    unused = jnp.zeros(0, q.dtype)
    bias = unused if mask is None else cudnn.combine_bias_and_mask(None, mask, q.dtype)
    return cudnn._dot_product_attention_bwd_p_wrapper.bind(
        *(q, *kv, bias, *(lengths or [unused] * 2), *[unused] * 4, *results),
        scale=scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(mask is not None, False),  # has a bias, and needs its gradient
        mask_type=cudnn.MaskType.PADDING if lengths else cudnn.MaskType.CAUSAL,
        layout=cudnn.AttentionLayout.BTNH.value,
        sliding_window_length=None,
        **({"score_mod": None} if jax_is_at_least(0, 12) else {}),
    )


@contextlib.contextmanager
def cudnn_limits_of(device: Any) -> Iterator[None]:
    """JAX asks the first device which head sizes cuDNN takes. Compiling for an absent GPU, that is a CPU."""
    from unittest import mock

    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    def is_at_least(capability: str) -> bool:
        return device.platform == "gpu" and float(device.compute_capability) >= float(capability)

    with mock.patch.object(cudnn, "check_compute_capability", is_at_least):
        yield


# --- Orbax, TensorStore and epath ---


@contextlib.contextmanager
def root_logger_restored() -> Iterator[None]:
    """Keeps Orbax and Grain from leaving a root logging handler, which would disable the caller's `basicConfig`.

    They log through absl, even on import, and absl calls `basicConfig` whenever the root logger has no handler.
    """
    with contextlib.ExitStack() as undo:
        if not logging.root.handlers:
            logging.basicConfig()
            undo.callback(logging.root.removeHandler, logging.root.handlers[0])
        yield


def merge_ocdbt_indexes(tree: os.PathLike[str]) -> None:
    """Writes the index of a saved tree from the indexes of its processes, as Orbax does at the end of a save."""
    from orbax.checkpoint._src.asyncio_utils import run_sync
    from orbax.checkpoint._src.serialization.ocdbt_utils import merge_ocdbt_per_process_files
    from orbax.checkpoint._src.serialization.tensorstore_utils import get_ts_context

    run_sync(merge_ocdbt_per_process_files(tree, get_ts_context(), use_zarr3=True))


def ocdbt_value_ends(tree: str) -> Iterator[tuple[str, int]]:
    """For each value that a saved tree keeps outside its index: the file, and the offset at which the value ends."""
    import tensorstore as ts
    from orbax.checkpoint._src.serialization.tensorstore_utils import build_kvstore_tspec, get_ts_context

    store: Any = ts.KvStore.open(build_kvstore_tspec(tree), context=get_ts_context()).result().base
    nodes = [ts.ocdbt.dump(store).result()["versions"][-1]["root"]]
    while nodes:
        node = nodes.pop()
        if "location" in node:
            nodes += ts.ocdbt.dump(store, node["location"]).result()["entries"]
        elif "indirect_value" in node:
            _, base, name, offset, length = node["indirect_value"].split(":")
            yield f"{base}{name}", int(offset) + int(length)


def storage_path_class(failed_reads: list[Exception]) -> Any:
    """A kind of epath that goes through `storage`, and adds the error of each failed read to `failed_reads`.

    epath reads `lr[3e-4]` as a glob, and an I/O error as a missing file. The class of its paths is private.
    """
    from etils import epath

    base: Any = type(epath.Path())

    class StoragePath(base):
        def exists(self) -> bool:
            return self._read(storage.exists)

        def is_dir(self) -> bool:
            return self._read(storage.is_folder)

        def read_text(self, encoding: str | None = None) -> str:
            return self._read(storage.read_bytes).decode()

        def iterdir(self) -> Iterator[Self]:
            return (self / name for name in self._read(storage.names_in))

        def glob(self, pattern: str) -> Iterator[Self]:
            folder, last = os.path.split(pattern)
            return (path for path in (self / folder).iterdir() if path.match(last))

        def _read(self, read: Callable[[str], T]) -> T:
            try:
                return read(str(self))
            except Exception as error:
                if not isinstance(error, FileNotFoundError):
                    failed_reads.append(error)
                raise

        def write_bytes(self, data: Any) -> int:
            if not storage.is_remote(self):
                return super().write_bytes(data)
            # In one request. After a failed upload from an open file of gcsfs, Python 3.12.1 can crash.
            storage.write_bytes(str(self), data)
            return len(data)

        def write_text(self, data: str, *options: Any, **named: Any) -> int:
            self.write_bytes(data.encode())
            return len(data)

        def unlink(self, missing_ok: bool = False) -> None:
            storage.remove(str(self))

        rmtree = unlink

        def rename(self, target: Any) -> Self:
            storage.require_held(target)  # on a disk, this is what finishes a save
            return super().rename(target)

    return StoragePath


@functools.cache
def make_epath_use_gcsfs() -> None:
    """Makes epath reach gs:// with the same kind of client as `storage`, and never through TensorFlow.

    epath chooses once and remembers. The settings that it chooses by are changed only for that moment.
    """
    from unittest import mock

    import fsspec
    from etils.epath import backend, gpath
    from fsspec.registry import _registry
    from gcsfs.core import GCSFileSystem

    options = fsspec.config.conf.get("gcs", {}) | {"use_listings_cache": False}
    with (
        mock.patch.object(gpath, "_epath_use_tf", return_value=False),
        mock.patch.dict(_registry, gcs=GCSFileSystem),
        mock.patch.dict(fsspec.config.conf, gcs=options),
    ):
        gpath._is_tf_installed.cache_clear()
        gpath._is_tf_installed()
        backend.fsspec_backend._get_filesystem.cache_clear()
        backend.fsspec_backend.fs("gs://")


# --- Optional packages ---


def has_wandb_key(host: str) -> bool:
    """Finds an API key for `host`. `wandb.init` would ask on the terminal, and `wandb.login` would save the host."""
    from wandb.sdk.lib.wbauth import authenticate_session

    return bool(authenticate_session(host=host, source="jaxlm", prompt=False))


def prepared_tfds_builder(name: str) -> Any:
    """A dataset that has been built already. `tfds.builder` would also accept one that has not."""
    from tensorflow_datasets.core import read_only_builder

    return read_only_builder.builder_from_files(name)
