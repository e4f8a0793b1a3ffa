"""Targets such as `h100-8` and `v5e-256`, with devices that XLA can compile for although this machine lacks them."""

import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxlm import _compat
from jaxlm.errors import InputError
from jaxlm.parallel.devices import CUDA_PLUGINS
from jaxlm.training.estimates import CHIPS, TPU_GRIDS, Target

_GPUS_IN_A_NODE = 8


class OfflineTarget(Target):
    """Its devices can be compiled for, but cannot run anything."""

    @property
    def missing_extra(self) -> str | None:
        """The extra of jaxlm that holds this target's compiler, unless that is installed."""
        extra, modules = ("tpu", ("libtpu",)) if self.grid else ("cuda", CUDA_PLUGINS)
        return None if any(map(importlib.util.find_spec, modules)) else extra

    def devices(self) -> Sequence[Any]:
        family = self.name.partition("-")[0]
        if self.grid:
            return _compat.offline_tpus(family, self.grid, self.rings)
        return _compat.offline_gpus(family, _gpu_config(family), self.slices, self.count // self.slices)


def named_target(name: str) -> OfflineTarget:
    parts = re.fullmatch(r"(\w+)-([1-9][0-9]{0,4})", name.lower().replace("v5litepod", "v5e"))
    if not parts or parts[1] not in CHIPS:
        raise InputError(f"unknown target {name!r}; give a chip ({', '.join(CHIPS)}) and a size, as in v5e-8 or h100-8")
    family, size, chip = parts[1], int(parts[2]), CHIPS[parts[1]]
    if chip.platform == "gpu":
        if size > _GPUS_IN_A_NODE and size % _GPUS_IN_A_NODE:
            raise InputError(f"there is no {name}: give up to {_GPUS_IN_A_NODE} GPUs, or a multiple of that")
        limit, nodes = int(chip.memory * _gpu_memory_fraction()), math.ceil(size / _GPUS_IN_A_NODE)
        return OfflineTarget(parts[0], chip, size, limit, slices=nodes)
    if size not in TPU_GRIDS[family]:
        raise InputError(f"there is no {name}: the sizes of {family} are {', '.join(map(str, TPU_GRIDS[family]))}")
    grid = TPU_GRIDS[family][size]
    return OfflineTarget(parts[0], chip, math.prod(grid), chip.memory, grid=grid)


def _gpu_memory_fraction() -> float:
    """The share of a GPU's memory that JAX preallocates."""
    share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or "0.75"
    try:
        return float(share)
    except ValueError:
        raise InputError(f"XLA_CLIENT_MEM_FRACTION must be a number such as 0.9, not {share!r}") from None


class _Cores(NamedTuple):
    """What XLA needs to know about a GPU beyond its `Chip`. A core is a streaming multiprocessor."""

    number: int
    clock_ghz: float
    fpus: int  # in a core, as are the next two
    threads: int
    shared_kib: int
    l2_mib: float


_CORES = {
    "a100": _Cores(108, 1.41, 64, 2048, 164, 40),
    "a100_40gb": _Cores(108, 1.41, 64, 2048, 164, 40),
    "h100": _Cores(132, 1.98, 128, 2048, 228, 50),
    "h200": _Cores(132, 1.98, 128, 2048, 228, 60),
    "b200": _Cores(148, 1.965, 128, 2048, 228, 126.5),
    "l4": _Cores(58, 2.04, 128, 1536, 100, 48),
    "rtx4090": _Cores(128, 2.52, 128, 1536, 100, 72),
}


def _gpu_config(family: str) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    chip, cores = CHIPS[family], _CORES[family]
    major, minor = map(int, str(chip.compute_capability).split("."))
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{chip.device_kind}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          name: "{chip.device_kind}" driver_version: "13.0.0" runtime_version: "13.0.0"
          cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
          core_count: {cores.number} fpus_per_core: {cores.fpus} clock_rate_ghz: {cores.clock_ghz}
          device_memory_size: {chip.memory} memory_bandwidth: {int(chip.memory_rate)}
          l2_cache_size: {int(cores.l2_mib * 2**20)} shared_memory_per_core: {cores.shared_kib * 1024}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {(cores.shared_kib - 1) * 1024}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {cores.threads}
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
    """
