"""Checks of a cluster before step 1. Every process calls each at the same point, and all raise the same error."""

import contextlib
import hashlib
import importlib.metadata
import logging
import platform
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlm.config import Config
from jaxlm.config.fields import flatten
from jaxlm.config.user_code import user_source_files
from jaxlm.errors import InputError, StorageError, refuse
from jaxlm.parallel.distributed import all_gather_object, is_leader
from jaxlm.parallel.rendezvous import name_processes
from jaxlm.recovery.channel import supervisor_info
from jaxlm.recovery.lock import is_locked_with, locked
from jaxlm.storage import full_path, guarding, read_bytes, remove, require_held, write_bytes

log = logging.getLogger(__name__)

_PACKAGES = ("jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "tokenizers")
_PROBE_BYTES = 64 * 2**20
# By platform, and whether an axis leaves its node or slice: the GB/s below which to warn, and the likely cause.
# Each is estimated, to lie between the published rates of the healthy link and of what a collective falls back on.
_SLOW_LINKS = {
    ("gpu", False): (50, "these GPUs seem to have no NVLink"),
    ("gpu", True): (5, "NCCL seems to use neither InfiniBand nor RoCE; NCCL_DEBUG=INFO shows its choice"),
    ("tpu", False): (10, "a link between chips may be faulty"),
    ("tpu", True): (0.5, "the network between the slices is slow"),
}


@contextlib.contextmanager
def hold_run_folder(config: Config) -> Iterator[None]:
    """Locks the folder, unless a supervisor has, and checks the cluster. Each later write checks the lock too."""
    folder, problems = full_path(config.out_dir), []
    token = _supervisors_token(folder) if is_leader() else ""
    with contextlib.ExitStack() as stack:
        if locks := token is None:
            try:
                token = stack.enter_context(locked(folder))
            except InputError as error:
                problems.append(str(error))
        problems, token = all_gather_object([problems, token])[0]
        refuse(problems)
        check_cluster(config)  # first, or a folder that the hosts do not share would seem lost
        if token and not locks:
            stack.enter_context(guarding(folder, token))
        require_held(folder)
        yield


def check_cluster(config: Config) -> None:
    """Refuses processes that differ in config, code or versions, or that do not share the run folder."""
    if jax.process_count() > 1:
        settings = {name: repr(value) for name, value in flatten(config).items() if name != "data.cache_dir"}
        _refuse_differences(settings | _software(config), "Give every host the same command, code and packages.")
        _refuse_unshared(full_path(config.out_dir))


def check_data(fingerprints: Mapping[str, Any]) -> None:
    _refuse_differences(fingerprints, "Give every host the same files.")


def check_links(mesh: Mesh) -> None:
    """Warns of each axis of the mesh along which an all-reduce is slow."""
    slices = np.vectorize(lambda device: getattr(device, "slice_index", 0))(mesh.devices)
    for position, axis in enumerate(mesh.axis_names):
        kind = (mesh.devices.flat[0].platform, bool(np.ptp(slices, axis=position).any()))
        if mesh.shape[axis] > 1 and kind in _SLOW_LINKS:
            least, cause = _SLOW_LINKS[kind]
            if (rate := _gigabytes_per_second(mesh, axis)) < least:
                log.warning(f"an all-reduce along mesh.{axis} moves only {rate:.2g} GB/s: {cause}")


def _supervisors_token(folder: str) -> str | None:
    """None without a supervisor, or with one on a machine that does not share the folder."""
    if not (supervisor := supervisor_info()):
        return None
    return (
        supervisor.lock if supervisor.host == socket.gethostname() or is_locked_with(folder, supervisor.lock) else None
    )


def _gigabytes_per_second(mesh: Mesh, axis: str) -> float:
    """What each device sends in a ring all-reduce, over the best of three times: NCCL's "bus bandwidth"."""
    each = PartitionSpec(mesh.axis_names)
    shape, sharding = (mesh.size, _PROBE_BYTES // 4), NamedSharding(mesh, each)
    values = jax.jit(lambda: jnp.zeros(shape, jnp.float32), out_shardings=sharding)()
    total = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, axis), mesh=mesh, in_specs=each, out_specs=each))
    seconds = []
    for _ in range(4):  # the first compiles and connects
        began = time.perf_counter()
        total(values).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * (1 - 1 / mesh.shape[axis]) * _PROBE_BYTES / min(seconds) / 1e9


def _software(config: Config) -> dict[str, str]:
    code = hashlib.sha256()
    for file in sorted(Path(__file__).parent.parent.rglob("*.py")):
        code.update(file.read_bytes())
    found = {"jaxlm's code": code.hexdigest()[:12], "Python": ".".join(platform.python_version_tuple()[:2])}
    for name, source in user_source_files(config).items():
        found[f"the code of {name}"] = hashlib.sha256(source.encode(errors="replace")).hexdigest()[:12]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _refuse_differences(values: Mapping[str, Any], remedy: str) -> None:
    # A digest first: on a large cluster, everyone's values to everyone would be gigabytes.
    if len(set(all_gather_object(hashlib.sha256(repr(values).encode()).hexdigest()[:16]))) == 1:
        return
    everyones, lines = all_gather_object({name: str(value) for name, value in values.items()}), ""
    for name in dict.fromkeys(name for theirs in everyones for name in theirs):
        holders = defaultdict(list)
        for rank, theirs in enumerate(everyones):
            holders[theirs.get(name, "none")].append(rank)
        if len(holders) > 1:
            lines += f"\n  {name}: " + "; ".join(f"{value} on {name_processes(on)}" for value, on in holders.items())
    if lines:
        raise InputError(f"the processes differ:{lines}\n{remedy}")


def _refuse_unshared(folder: str) -> None:
    """The leader writes a file of a new name, which no cache can know to be missing, and the others look for it."""
    probe = f"{folder}/shared-{all_gather_object(uuid.uuid4().hex)[0]}"
    try:
        if problem := all_gather_object(_failure(write_bytes, probe, b"?") if is_leader() else None)[0]:
            raise InputError(f"cannot write to out_dir {folder}: {problem}")
        failures = all_gather_object(_failure(read_bytes, probe) and socket.gethostname())
    finally:
        if is_leader():
            with contextlib.suppress(OSError, StorageError):
                remove(probe)
    if blind := {rank: host for rank, host in enumerate(failures) if host}:
        raise InputError(
            f"out_dir is not shared: what process 0 writes there cannot be read by {name_processes(blind)} "
            f"(on {', '.join(dict.fromkeys(blind.values()))}); use a network file system or gs://"
        )


def _failure(action: Any, *arguments: Any) -> str | None:
    try:
        action(*arguments)
    except (OSError, StorageError) as error:
        return str(error)
    return None
