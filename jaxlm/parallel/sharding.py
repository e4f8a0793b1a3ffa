"""The device mesh, and the one table that says how arrays are sharded over it.

Weights and activations name logical axes, such as `batch` or `heads`. `MESH_AXES` maps each to axes of the mesh.
A new kind of parallelism is an entry in that table, and a field of `MeshConfig` with the new mesh axis's name.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxlm.config import Config, MeshConfig, ModelConfig
from jaxlm.errors import InputError
from jaxlm.parallel.compiling import with_compile_cache

MESH_AXES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    "seq": ("context",),
    "width": ("fsdp", "expert", "context"),  # of a weight; an activation's width is not sharded
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("expert",),
    "layers": (),
    None: (),
}
_OPTIONAL_AXES = ("expert", "context")  # left out when 1, so that runs keep the mesh that their checkpoints describe


def mesh_axes(axis: str | None, mesh: Any = None) -> tuple[str, ...]:
    """The mesh axes that split a logical axis, by default on the mesh that is being traced."""
    present = (mesh or jax.sharding.get_abstract_mesh()).axis_names
    return tuple(name for name in MESH_AXES[axis] if name not in _OPTIONAL_AXES or name in present)


def spec(*axes: str | None, mesh: Any = None) -> PartitionSpec:
    """The `PartitionSpec` for logical axes. Inside a `shard_map`, it leaves out the mesh axes that are mapped.

    An array with an `experts` axis is split over `mesh.expert` along that one, and so not along its width as well.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes

    def names(axis: str | None) -> tuple[str, ...] | None:
        taken = (*manual, *MESH_AXES["experts"]) if "experts" in axes and axis != "experts" else manual
        return tuple(name for name in mesh_axes(axis, mesh) if name not in taken) or None

    return PartitionSpec(*map(names, axes))


def parts(axis: str | None, mesh: Any = None) -> int:
    """Into how many parts a logical axis is split, by default on the mesh that is being traced."""
    mesh = mesh or jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[name] for name in mesh_axes(axis, mesh))


def local_parts(axis: str) -> int:
    """`parts` of an array as it is being traced. Inside a `shard_map`, the mapped axes have already split it."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[name] for name in mesh_axes(axis) if name not in mesh.manual_axes)


def sharding(mesh: Mesh, shape: Sequence[int] = (), axes: Sequence[str | None] = ()) -> NamedSharding:
    """The sharding of an array. An axis that does not divide evenly, such as an odd vocabulary, is replicated."""
    even = [axis if size % parts(axis, mesh) == 0 else None for size, axis in zip(shape, axes, strict=True)]
    return NamedSharding(mesh, spec(*even, mesh=mesh))


def token_axes(x: jax.Array) -> tuple[str | None, ...]:
    """The logical axes of [batch, seq, ...] for a `shard_map`. Decoding has too few tokens to split along `seq`."""
    return "batch", None if x.shape[1] % parts("seq") else "seq"


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Fixes an activation's sharding, so that the compiler gathers the weights and not the activation."""
    return jax.lax.with_sharding_constraint(x, spec(*axes))


def jit_on(mesh: Mesh, function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, with `mesh` in scope while `function` is traced. By default every device gets the results."""

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*arguments)

    jitted = jax.jit(traced, **{"out_shardings": sharding(mesh), **options})
    return jitted if "static_argnums" in options else with_compile_cache(jitted, mesh)


def row_shards(mesh: Mesh) -> int:
    """Into how many parts a batch's rows are split."""
    return parts("batch", mesh)


def local_rows(mesh: Mesh, rows: int) -> np.ndarray:
    """Which of a global batch's rows this process holds, in order."""
    slices = NamedSharding(mesh, spec("batch", mesh=mesh)).addressable_devices_indices_map((rows,)).values()
    return np.unique(np.concatenate([np.arange(rows)[index] for index in slices]))


def shard_rows(mesh: Mesh, tree: Any, rows: int) -> Any:
    """Global arrays of `rows` rows, from this process's `local_rows` of each, which it gives whole."""
    sharding_for = functools.cache(functools.partial(batch_sharding, mesh))  # a batch's arrays mostly have one shape

    def shard(x: np.ndarray) -> jax.Array:
        shape = (rows, *x.shape[1:])
        return jax.make_array_from_process_local_data(sharding_for(shape), x, shape)

    return jax.tree.map(shard, tree)


def batch_sharding(mesh: Mesh, shape: Sequence[int]) -> NamedSharding:
    """The sharding of one of a batch's arrays: [batch, seq], or [batch] with a value for each row."""
    return sharding(mesh, shape, ("batch", "seq")[: len(shape)])


def build_mesh(config: MeshConfig, devices: Sequence[Any]) -> Mesh:
    """A mesh whose slow links, between TPU slices or GPU nodes, run along `data` as far as they can."""
    slices = count_slices(devices)
    sizes = mesh_sizes(config, len(devices), slices)
    across = _across_slices(sizes, slices)
    within = tuple(sizes[axis] // across[axis] for axis in sizes)
    # In plain device order, a pod's all-gathers compile to all-reduces.
    if slices == 1:
        grid = mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
    else:
        between = tuple(across.values())
        grid = mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(sizes))


def abstract_mesh(config: MeshConfig, devices: int, slices: int = 1) -> Any:
    """The shape of `build_mesh`'s result, for devices that this machine does not have."""
    sizes = mesh_sizes(config, devices, slices)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def mesh_sizes(config: MeshConfig, devices: int, slices: int) -> dict[str, int]:
    """The size of each mesh axis, slowest links first. An unset `data` or `fsdp` takes the devices that are left."""
    given = {axis: getattr(config, axis) for axes in MESH_AXES.values() for axis in axes}
    inner = {
        axis: size
        for axis, size in given.items()
        if axis not in ("data", "fsdp") and (size > 1 or axis not in _OPTIONAL_AXES)
    }
    left = devices // math.prod(inner.values())
    data = config.data or (left // config.fsdp if config.fsdp else math.gcd(left, slices)) or 1
    sizes = {"data": data, "fsdp": config.fsdp or left // data or 1, **inner}
    if math.prod(sizes.values()) != devices:
        raise InputError(f"{_product(sizes)} must equal the number of devices ({devices})")
    if math.prod(_across_slices(sizes, slices).values()) != slices:
        inner.pop("context", None)
        raise InputError(f"{_product(inner)} must fit within each of the {slices} slices or nodes")
    return sizes


def _across_slices(sizes: dict[str, int], slices: int) -> dict[str, int]:
    """How many slices each axis spans. `expert` and `tensor` exchange too much to span any."""
    across = dict.fromkeys(sizes, 1)
    for axis in [axis for axis in ("data", "fsdp", "context") if axis in sizes]:
        across[axis] = math.gcd(sizes[axis], slices // math.prod(across.values()))
    return across


def count_slices(devices: Sequence[Any]) -> int:
    """TPU slices, or GPU nodes. Nodes of unequal size make no grid, and count as one."""
    sizes = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    return len(sizes) if len(set(sizes.values())) == 1 else 1


def division_problems(config: Config, mesh: Mesh) -> Iterator[str]:
    """A message for each size in a resolved config that the mesh does not divide. Nothing is rounded to fit."""
    model = config.model
    if parts("experts", mesh) > 1 and not model.experts:
        yield f"model.experts is 0, so mesh.expert ({parts('experts', mesh)}) has nothing to split; use mesh.fsdp"
    if parts("seq", mesh) > 1 and config.data.seq_len % (chunks := 2 * parts("seq", mesh)):
        yield f"data.seq_len ({config.data.seq_len}) must be a multiple of 2 x mesh.context ({chunks})"
    yield from _uneven_sizes(mesh, [("train.batch_size", config.train.batch_size, "batch")])
    yield from model_division_problems(model, mesh)


def model_division_problems(model: ModelConfig, mesh: Mesh) -> Iterator[str]:
    sizes = [
        ("model.width", model.width, "width"),
        ("model.heads", model.heads, "heads"),
        ("model.kv_heads", model.kv_heads, "heads"),
        ("model.delta_key_heads", model.delta_key_heads or 0, "heads"),
        ("model.mlp_width", model.mlp_width if model.dense_layers != 0 else 0, "mlp"),
        ("model.experts", model.experts, "experts"),
        ("model.expert_width", model.expert_width or 0, "mlp"),
        ("model.shared_expert_width", model.shared_expert_width or 0, "mlp"),
    ]
    return _uneven_sizes(mesh, sizes)


def _uneven_sizes(mesh: Mesh, sizes: Sequence[tuple[str, int, str]]) -> Iterator[str]:
    for name, size, axis in sizes:
        if parts(axis, mesh) > 1 and size % parts(axis, mesh):
            fields = " x ".join(f"mesh.{each}" for each in mesh_axes(axis, mesh))
            yield f"{name} ({size}) must be a multiple of {fields} ({parts(axis, mesh)})"


def _product(sizes: dict[str, int]) -> str:
    return " x ".join(f"mesh.{axis} ({size})" for axis, size in sizes.items())
