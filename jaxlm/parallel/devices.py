"""What the hardware offers: which accelerator a job expects, its peak FLOP/s, its precisions and its memory.

The launchers use this module too, so it does not import JAX.
"""

import contextlib
import glob
import importlib.util
import os
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import psutil

# --- Which accelerator a job expects ---

ASKED_VARIABLE = "JAXLM_ACCELERATOR"  # GPU or TPU; set by a launcher that allocated such devices
WORKED_VARIABLE = "JAXLM_DEVICES_WORKED"  # set by a supervisor once its workers have opened their devices
CUDA_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")

_PLATFORMS = {"tpu": "TPU", "gpu": "GPU", "cuda": "GPU", "rocm": "GPU"}
_NVIDIA_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so.1")
_NO_GPUS = ("", "-1", "NoDevFiles")  # the last is Slurm's
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_TPUS = {"0x0027": "v3", "0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "tpu7x"}


class WantedAccelerator(NamedTuple):
    kind: str  # GPU or TPU
    reason: str


def wanted_accelerator(platforms: str | None) -> WantedAccelerator | None:
    """What the launcher, the scheduler or the machine implies, or None for a job that may run on CPUs.

    `platforms` is the value of JAX_PLATFORMS, and overrides all of those.
    """
    if platforms:
        kind = _PLATFORMS.get(platforms.partition(",")[0])
        return WantedAccelerator(kind, f"JAX is set to use {platforms}") if kind else None
    if tpu_chips():
        return WantedAccelerator("TPU", "this machine has TPU chips")
    if kind := os.environ.get(ASKED_VARIABLE):
        return WantedAccelerator(kind, f"this job was launched on {kind}s")
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0" or {"SLURM_JOB_GPUS", "SLURM_STEP_GPUS"} & set(os.environ):
        return WantedAccelerator("GPU", "Slurm gave this job GPUs")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return None if visible in _NO_GPUS else WantedAccelerator("GPU", f"CUDA_VISIBLE_DEVICES is {visible}")
    files = [file for pattern in _NVIDIA_FILES for file in glob.glob(pattern)]
    if "SLURM_JOB_ID" in os.environ:  # other jobs' GPUs are visible, but cannot be read
        files = [file for file in files if os.access(file, os.R_OK)]
    # A laptop with a GPU but no CUDA plugin trains on its CPU, with JAX's own warning.
    has_plugin = any(map(importlib.util.find_spec, CUDA_PLUGINS))
    return WantedAccelerator("GPU", "this machine has an NVIDIA GPU") if files and has_plugin else None


def tpu_chips() -> list[str]:
    """The generation of each TPU chip in this machine, such as v6e."""
    ids = (
        [(device / name).read_text().strip() for name in ("vendor", "device")]
        for device in _PCI_DEVICES.glob("*.0")  # a chip may have more PCI functions than the first
    )
    return [_TPUS[product] for vendor, product in ids if vendor == _GOOGLE and product in _TPUS]


# --- Speed and precision ---

# Dense 16-bit TFLOP/s with float32 accumulation, which on a GeForce is half the rate with float16 accumulation.
# Whole names only: "TPU v5" and "NVIDIA L4" each begin another device's name.
_PEAK_TFLOPS = {
    "Tesla T4": 65,
    "Tesla V100-PCIE-16GB": 112,
    "Tesla V100-PCIE-32GB": 112,
    "Tesla V100-SXM2-16GB": 125,
    "Tesla V100-SXM2-32GB": 125,
    "Tesla V100S-PCIE-32GB": 130,
    "NVIDIA A10": 125,
    "NVIDIA A10G": 70,
    "NVIDIA A40": 149.7,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA L4": 121,
    "NVIDIA L40": 181,
    "NVIDIA L40S": 362,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H200": 989,
    "NVIDIA GH200 120GB": 989,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA GH200 144G HBM3e": 989,
    "NVIDIA B200": 2250,
    "NVIDIA RTX A6000": 154.8,
    "NVIDIA RTX 6000 Ada Generation": 364,
    "NVIDIA GeForce RTX 3070": 40.6,
    "NVIDIA GeForce RTX 3080": 59.5,
    "NVIDIA GeForce RTX 3080 Ti": 68.2,
    "NVIDIA GeForce RTX 3090": 71,
    "NVIDIA GeForce RTX 3090 Ti": 80,
    "NVIDIA GeForce RTX 4080": 97.5,
    "NVIDIA GeForce RTX 4090": 165.2,
    "NVIDIA GeForce RTX 5080": 112.6,
    "NVIDIA GeForce RTX 5090": 209.5,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
    "TPU7x": 1153.5,
}


def peak_flops(device: Any) -> float | None:
    tflops = _PEAK_TFLOPS.get(device.device_kind)
    return tflops and tflops * 1e12


def multiplies_in_bfloat16(device: Any) -> bool:
    if device.platform == "gpu":
        return not str(getattr(device, "compute_capability", "8")).startswith(("5.", "6.", "7."))
    return bool(device.platform == "tpu")


def default_precision(device: Any) -> str:
    """What `train.precision=auto` means. Volta and Turing have tensor cores, but only for float16."""
    if multiplies_in_bfloat16(device):
        return "bf16-mixed"
    return "fp16-mixed" if device.platform == "gpu" and device.compute_capability.startswith("7.") else "float32"


# --- Memory ---

PINNED_HOST = "pinned_host"
_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def memory_limit(devices: Sequence[Any]) -> int:
    """Bytes that each of this process's `devices` can give to a run. CPU devices share what the host has free."""
    if stats := devices[0].memory_stats():
        return int(stats["bytes_limit"])
    return free_host_memory() // len(devices)


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def lift_pinned_memory_limit() -> None:
    """XLA pins at most 64 GiB for GPUs, however much the host has. It reads this when it opens them."""
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(max(psutil.virtual_memory().total >> 30, 64)))


def is_offloaded(array: Any) -> bool:
    """Whether an array, or an abstract one, is in the pinned host memory of `train.offload`."""
    return getattr(getattr(array, "sharding", None), "memory_kind", None) == PINNED_HOST


def memory_in_use(device: Any) -> int:
    """Bytes in use on an accelerator, or by this whole process for a CPU."""
    stats = device.memory_stats()
    return int(stats["bytes_in_use"] if stats else psutil.Process().memory_info().rss)


def peak_memory(device: Any) -> int:
    """The most bytes in use so far: on an accelerator, or by this whole process for a CPU."""
    if stats := device.memory_stats():
        return int(stats["peak_bytes_in_use"])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_host_memory() -> int:
    """Bytes that this process can still allocate before it hits a limit, as of Slurm, Docker or Kubernetes."""
    return min(free_memory_by_limit().values())


def free_memory_by_limit() -> dict[str, int]:
    """Bytes left on the host, and in each cgroup above this process. Processes under one limit give it one name."""
    free = {"host": int(psutil.virtual_memory().available)}
    for folder in _own_cgroups():
        numbers = _read_numbers(folder)
        # Above `memory.high` a process all but stops. Version 1 also tells of ancestors that a container cannot see.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes", "hierarchical_memory_limit")
        if limits := [numbers[name] for name in names if name in numbers]:
            used = numbers.get("memory.current", numbers.get("memory.usage_in_bytes", 0))
            # The kernel drops cached files before it kills. These two lists leave out tmpfs, which it cannot drop.
            cache = sum(numbers.get(f"total_{name}", numbers.get(name, 0)) for name in ("active_file", "inactive_file"))
            free[f"cgroup {folder.stat().st_ino}"] = max(min(limits) - max(used - cache, 0), 0)
    return free


def _own_cgroups() -> Iterator[Path]:
    """This process's cgroups and their ancestors. In a container, its own may be mounted at the root."""
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # version 2 names none
            own = PurePosixPath(path.lstrip("/"))
            yield from (_CGROUPS / controllers / group for group in (own, *own.parents))


def _read_numbers(cgroup: Path) -> dict[str, int]:
    """A cgroup's limits, usage and statistics, by the kernel's names. A limit of `max` is left out."""
    files = ("memory.max", "memory.high", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes")
    texts = {name: _read(cgroup / name).strip() for name in files}
    texts |= dict(line.split(maxsplit=1) for line in _read(cgroup / "memory.stat").splitlines())
    return {name: int(text) for name, text in texts.items() if text.isdecimal()}


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):  # each kernel and sandbox has only some of these files
        return path.read_text()
    return ""
