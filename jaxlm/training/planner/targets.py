"""The machines that a run can be planned for: their makers' figures, and devices that their real compilers accept."""

import importlib.util
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jaxlm.errors import InputError
from jaxlm.parallel.devices import CUDA_PLUGINS, memory_limit
from jaxlm.parallel.sharding import count_slices

_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Chip:
    """Stands in for a JAX device. Rates are in bytes a second."""

    device_kind: str
    platform: str
    memory: int
    memory_rate: float
    link_rate: float  # one way, along one axis of a TPU's grid, or through NVLink or PCIe
    network_rate: float  # its share of the links between slices or nodes
    compute_capability: str | None = None


CHIPS = {
    "v5e": Chip("TPU v5 lite", "tpu", int(15.75 * 2**30), 820e9, 45e9, 3.1e9),
    "v5p": Chip("TPU v5", "tpu", int(95.74 * 2**30), 2765e9, 90e9, 6.2e9),
    "v6e": Chip("TPU v6 lite", "tpu", int(31.24 * 2**30), 1640e9, 90e9, 12.5e9),
    # A GPU's memory is what CUDA reports. These have NVLink, and a network card each, as in a DGX.
    "a100": Chip("NVIDIA A100-SXM4-80GB", "gpu", 85_100_068_864, 2039e9, 300e9, 25e9, "8.0"),
    "a100_40gb": Chip("NVIDIA A100-SXM4-40GB", "gpu", 42_298_834_944, 1555e9, 300e9, 25e9, "8.0"),
    "h100": Chip("NVIDIA H100 80GB HBM3", "gpu", 84_942_979_072, 3352e9, 450e9, 50e9, "9.0"),
    "h200": Chip("NVIDIA H200", "gpu", 150_109_880_320, 4800e9, 450e9, 50e9, "9.0"),
    "b200": Chip("NVIDIA B200", "gpu", 191_514_411_008, 7672e9, 900e9, 50e9, "10.0"),
    # These have only PCIe 4.0, which a GeForce crosses twice, by way of the host. A node is taken to have 100 Gbit/s.
    "l4": Chip("NVIDIA L4", "gpu", 23_659_151_360, 300e9, 32e9, 1.6e9, "8.9"),
    "rtx4090": Chip("NVIDIA GeForce RTX 4090", "gpu", 25_250_627_584, 1008e9, 16e9, 1.6e9, "8.9"),
}


class _Cores(NamedTuple):
    """What XLA must know of a GPU besides. A core is a streaming multiprocessor."""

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

# By the number in a target's name, which counts a v5p chip twice.
_FLAT_GRIDS = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_V5P_GRIDS = {
    **{8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8", 512: "4x8x8"},
    **{1024: "8x8x8", 2048: "8x8x16", 4096: "8x16x16", 8192: "16x16x16"},
}
_GRIDS = {"v5e": _FLAT_GRIDS, "v6e": _FLAT_GRIDS, "v5p": _V5P_GRIDS}


@dataclass(frozen=True)
class Target:
    name: str
    chip: Chip
    count: int  # of devices
    limit: int  # bytes that a run may use on each
    slices: int = 1  # or nodes
    grid: tuple[int, ...] = ()  # of a TPU slice
    present: Sequence[Any] = ()  # the devices themselves, if they are at hand

    @property
    def rings(self) -> tuple[bool, ...]:
        """Whether each axis of the grid has its ends joined."""
        if len(self.grid) == 3:
            return (min(self.grid) >= 4,) * 3
        return tuple(size == 16 for size in self.grid)

    @property
    def missing_extra(self) -> str | None:
        """The extra that holds its compiler, unless that is installed."""
        extra, modules = ("tpu", ("libtpu",)) if self.grid else ("cuda", CUDA_PLUGINS)
        return None if self.present or any(map(importlib.util.find_spec, modules)) else extra

    def devices(self) -> Sequence[Any]:
        """Unless they are at hand, these can be compiled for and nothing more."""
        if self.present:
            return self.present
        family = self.name.partition("-")[0]
        if not self.grid:
            nodes = f"{self.slices}x1x{self.count // self.slices}"
            return topologies.get_topology_desc(
                family, "cuda", target_config=_gpu_config(family), topology=nodes
            ).devices
        # libtpu would ask a cloud metadata server which machine this is, and complains if nobody tells it.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        return topologies.get_topology_desc(
            f"{family}:{'x'.join(map(str, self.grid))}",
            "tpu",
            chip_config_name="megacore" if family == "v5p" else "default",
            chips_per_host_bounds=(2, 2, 1) if self.count > 1 else (1, 1, 1),
            wrap=(*self.rings, False)[:3],
            num_slices=1,
        ).devices


def named_target(name: str) -> Target:
    parts = re.fullmatch(r"(\w+)-([1-9][0-9]{0,4})", name.lower().replace("v5litepod", "v5e"))
    if not parts or parts[1] not in CHIPS:
        raise InputError(f"unknown target {name!r}; give {', '.join(CHIPS)} and a size, as in v5e-8 or h100-8")
    family, size, chip = parts[1], int(parts[2]), CHIPS[parts[1]]
    if chip.platform == "gpu":
        if size > _GPUS_IN_A_NODE and size % _GPUS_IN_A_NODE:
            raise InputError(f"there is no {name}: give up to {_GPUS_IN_A_NODE} GPUs, or a multiple of that")
        return Target(parts[0], chip, size, int(chip.memory * _gpu_share()), slices=math.ceil(size / _GPUS_IN_A_NODE))
    if size not in _GRIDS[family]:
        raise InputError(f"there is no {name}: the sizes of {family} are {', '.join(map(str, _GRIDS[family]))}")
    grid = tuple(map(int, _GRIDS[family][size].split("x")))
    return Target(parts[0], chip, math.prod(grid), chip.memory, grid=grid)


def target_at_hand() -> Target:
    """A device that is not in `CHIPS` borrows the rates of one that is, which serve only to rank settings."""
    devices = jax.devices()
    kind, platform, limit = devices[0].device_kind, devices[0].platform, memory_limit(jax.local_devices())
    family = next((name for name, chip in CHIPS.items() if chip.device_kind == kind), "")
    is_on_pcie = platform == "gpu" and not re.search("SXM|GH200", kind)
    chip = CHIPS.get(family) or replace(
        CHIPS["rtx4090" if is_on_pcie else "h100"], device_kind=kind, platform=platform, memory=limit
    )
    if platform == "cpu":  # whose memory is far faster for its arithmetic
        chip = replace(chip, memory_rate=20 * chip.memory_rate)
    slices = count_slices(devices)
    grids = (tuple(map(int, grid.split("x"))) for grid in _GRIDS.get(family, {}).values())
    grid = next((grid for grid in grids if math.prod(grid) * slices == len(devices)), ())
    return Target("the devices at hand", chip, len(devices), limit, slices, grid, devices)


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


def _gpu_share() -> float:
    """Of a GPU's memory, what JAX takes."""
    share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or "0.75"
    try:
        return float(share)
    except ValueError:
        raise InputError(f"XLA_CLIENT_MEM_FRACTION must be a number such as 0.9, not {share!r}") from None
