"""The device mesh, and whether a config can be laid over it."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.experimental import mesh_utils
from jax.sharding import Mesh

from jaxlm.config import Config, MeshConfig
from jaxlm.errors import InputError

AXES = ("data", "fsdp", "tensor")


def build_mesh(config: MeshConfig, devices: Sequence[Any]) -> Mesh:
    """A mesh whose slow links, between TPU slices or GPU nodes, run along `data` as far as they can."""
    slices = count_slices(devices)
    data, fsdp, tensor = mesh_sizes(config, len(devices), slices)
    data_across = math.gcd(data, slices)
    fsdp_across = slices // data_across
    within = (data // data_across, fsdp // fsdp_across, tensor)
    # In plain device order, a pod's all-gathers compile to all-reduces.
    if slices == 1:
        grid = mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
    else:
        across = (data_across, fsdp_across, 1)
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES)


def count_slices(devices: Sequence[Any]) -> int:
    """TPU slices, or GPU nodes. Nodes of unequal size make no grid, and count as one."""
    sizes = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    return len(sizes) if len(set(sizes.values())) == 1 else 1


def mesh_sizes(config: MeshConfig, devices: int, slices: int) -> tuple[int, int, int]:
    """The size of each of `AXES`."""
    data = config.data or (devices // (config.fsdp * config.tensor) if config.fsdp else slices) or 1
    fsdp = config.fsdp or devices // (data * config.tensor) or 1
    if data * fsdp * config.tensor != devices:
        raise InputError(
            f"mesh.data ({data}) x mesh.fsdp ({fsdp}) x mesh.tensor ({config.tensor}) "
            f"must equal the number of devices ({devices})"
        )
    if data * fsdp % slices:
        raise InputError(f"mesh.tensor ({config.tensor}) must fit within each of the {slices} slices or nodes")
    return data, fsdp, config.tensor


def row_shards(mesh: Mesh) -> int:
    """Into how many parts a batch's rows are split."""
    return mesh.shape["data"] * mesh.shape["fsdp"]


def division_problems(config: Config, mesh: Mesh) -> Iterator[str]:
    """The sizes in a resolved config that the mesh cannot divide. Nothing is ever rounded to fit."""
    model, tensor = config.model, mesh.shape["tensor"]
    for name, size, axes, parts in [
        ("train.batch_size", config.train.batch_size, "mesh.data x mesh.fsdp", row_shards(mesh)),
        ("model.width", model.width, "mesh.fsdp", mesh.shape["fsdp"]),
        ("model.heads", model.heads, "mesh.tensor", tensor),
        ("model.kv_heads", model.kv_heads, "mesh.tensor", tensor),
        ("model.mlp_width", model.mlp_width, "mesh.tensor", tensor),
    ]:
        if size % parts:
            yield f"{name} ({size}) must be a multiple of {axes} ({parts})"
