"""Weights. One declaration gives a weight's shape, sharding, role, stored dtype and initial values.

A module is built with no arrays in it. Its values are kept apart, as `Params`, and `bind` puts them in.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxlm.config.sections import Quantize
from jaxlm.model.quantization import FORMATS, Quantized
from jaxlm.parallel.sharding import sharding

Params = dict[str, Any]
"""Arrays by dotted name, such as `blocks.attention.q.kernel`. Under QLoRA, a frozen kernel is a `Quantized`."""
Weights = dict[str, Any]
"""`Params` rearranged for speed: perhaps fused, and perhaps with each stacked weight as a sequence of its layers."""
Axis = tuple[str | None, int]
"""A logical name from the sharding table, and a size."""
Role = Literal["matrix", "adapter", "embedding", "expert", "router", "norm", "bias", "quantization"]
"""What a weight is for. An `adapter` is a LoRA matrix. An `embedding` is the input table or the output head.
An `expert` is [experts, inputs, outputs]. `quantization` is for the scales and zero points of a quantized matrix."""

ModuleT = TypeVar("ModuleT", bound=nnx.Module)


def weight(*axes: Axis, role: Role, mean: float = 0.0, std: float = 0.0, dtype: Any = None, share: float = 1) -> Any:
    """Declares a weight that starts as normal noise around `mean`. In a bound module, `weight[...]` is its array.

    Each axis is a logical name and a size, such as `("width", 256)`. The name decides how that axis is sharded.
    With a `dtype`, it is stored in that one whatever the precision. A token uses a `share` of an `expert` weight.
    """
    if not axes or not all(isinstance(axis, tuple) and len(axis) == 2 for axis in axes):
        raise TypeError(f"a weight takes one or more (name, size) axes, such as (None, 1), not {axes}")
    if share != 1 and not (role == "expert" and 0 < share < 1):
        raise ValueError(f"share must be above 0 and at most 1, and is only for an expert, not {share} for a {role}")
    if dtype is None and role == "router":  # rounding would change which experts a token goes to
        dtype = jnp.float32
    names, shape = zip(*axes, strict=True)
    like = jax.ShapeDtypeStruct(shape, jnp.float32 if dtype is None else dtype)
    return nnx.Param(like, axes=names, role=role, initial=(mean, std), has_own_dtype=dtype is not None, share=share)


def as_stored(param: Any) -> Any:
    """`param[...]`, except that a `Quantized` kernel stays so."""
    is_quantized = isinstance(param, nnx.Param) and isinstance(param.get_value(), Quantized)
    return param.get_value() if is_quantized else param[...]


def stacked(module: ModuleT, count: int) -> ModuleT:
    """`count` copies of `module` in one, along a new first axis of each weight."""
    for param in declared(module).values():
        param.set_value(jax.ShapeDtypeStruct((count, *param.shape), param.dtype))
        param.set_metadata(axes=("layers", *param.axes))
    return module


def unstacked(module: ModuleT) -> list[ModuleT]:
    """The layers of a bound `stacked` module. Each weight is one stacked array, or already a tuple of its layers."""
    leaves, structure = jax.tree.flatten(module, is_leaf=lambda node: isinstance(node, tuple))
    layers = (leaf if isinstance(leaf, tuple) else jnp.unstack(leaf) for leaf in leaves)
    return [jax.tree.unflatten(structure, layer) for layer in zip(*layers, strict=True)]


def declared(module: nnx.Module) -> dict[str, Any]:
    """The module's `nnx.Param`s by dotted name."""
    return {_name(path, node): node for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Param)}


def count_parameters(module: nnx.Module, active: bool = False) -> int:
    """With `active`, only the experts that one token goes to count."""
    return sum(round(math.prod(param.shape) * (param.share if active else 1)) for param in declared(module).values())


def is_matrix(param: Any) -> bool:
    """Whether a declared weight is a matrix of any kind, and so neither a norm's weight nor a bias."""
    return param.role in ("matrix", "adapter", "embedding", "expert", "router")


def dtype_of(param: Any, default: Any) -> Any:
    """The dtype to hold a declared weight in: its own, or else the `default` that the precision gives."""
    return param.dtype if param.has_own_dtype else default


def is_stacked(param: Any) -> bool:
    """Whether a declared weight has one entry for each layer, along its first axis."""
    return param.axes[0] == "layers"


def abstract_params(module: nnx.Module, mesh: Mesh, dtype: Any, quantize: Quantize = "none") -> dict[str, Any]:
    """The shapes, dtypes and shardings of `Params`. `quantize` is for the kernels of projections and experts."""

    def abstract(name: str, param: Any) -> Any:
        def like(shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, shape, param.axes))

        is_kernel = name.endswith(".kernel") and param.role in ("matrix", "expert") and not param.has_own_dtype
        if quantize == "none" or not is_kernel:
            return like(param.shape, dtype_of(param, dtype))
        *stack, inputs, outputs = param.shape
        arrays = FORMATS[quantize].rows(inputs).items()
        return FORMATS[quantize](**{field: like((*stack, rows, outputs), kind) for field, (rows, kind) in arrays})

    return {name: abstract(name, param) for name, param in declared(module).items()}


def initial_params(module: nnx.Module, key: jax.Array) -> Params:
    """In float32. Each weight's values follow from the key and its name, whatever else the model holds."""
    params = {}
    for name, param in declared(module).items():
        mean, std = param.initial
        noise = jax.random.normal(jax.random.fold_in(key, zlib.crc32(name.encode())), param.shape) if std else 0
        params[name] = jnp.full(param.shape, mean, jnp.float32) + std * noise
    return params


def bind(module: ModuleT, params: Params) -> ModuleT:
    """A copy of `module` that holds `params`."""
    graph, state = nnx.split(module)
    values = [(path, param.replace(params[_name(path, param)])) for path, param in nnx.to_flat_state(state)]
    return nnx.merge(graph, nnx.from_flat_state(values))


def _name(path: Sequence[Any], param: Any) -> str:
    """An adapter's weights are named as if they were its `Linear`'s own: `q.lora_a` stands beside `q.kernel`."""
    return ".".join(map(str, [*path[:-2], path[-1]] if param.role == "adapter" else path))
