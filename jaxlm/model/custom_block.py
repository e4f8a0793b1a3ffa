"""`model.block`: imports a user's block, and checks it by tracing it once, before anything compiles."""

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlm.config import MeshConfig, ModelConfig
from jaxlm.config.user_code import import_object, reporting_errors
from jaxlm.errors import InputError, refuse
from jaxlm.kernels.attention import AttentionSpec
from jaxlm.model.layers import Block, score_options
from jaxlm.model.rope import rotations
from jaxlm.model.weights import Role, bind, declared, is_matrix
from jaxlm.parallel.sharding import MESH_AXES, abstract_mesh, mesh_axes

_AXES = tuple(axis for axis in MESH_AXES if axis not in ("batch", "seq", "layers"))
_ROLES = tuple(role for role in get_args(Role) if role != "adapter")
_BATCH, _SEQ = 3, 5  # of the traced input


def custom_block(config: ModelConfig) -> Block:
    """An instance of the class that `config.block` names."""
    path = str(config.block)
    block_class = import_object("model.block", path)
    if not (isinstance(block_class, type) and issubclass(block_class, Block)):
        raise InputError(f"model.block: {path} must be a subclass of jaxlm.extend.Block")
    with reporting_errors(f"model.block: {path} failed", block_class.__module__):
        block = block_class(config)
        problems = list(_weight_problems(block)) or list(_call_problems(block, config))
    refuse(f"model.block: {path} {problem}" for problem in problems)
    return block


def attention_options(config: ModelConfig) -> dict[str, Any]:
    """The keywords that the model's block gives `attend`, which a kernel must honour. `sinks` is only True."""
    if not config.block:
        return _configured_options(config)
    config = dataclasses.replace(config, vocab_size=config.vocab_size or 256)  # the data may not have been read yet
    _, calls = _trace(custom_block(config), config)
    return {name: value for _, options in calls for name, value in options.items()}


def _configured_options(config: ModelConfig) -> dict[str, Any]:
    return score_options(config) | ({"sinks": True} if config.attention_sinks else {})


def _weight_problems(block: Block) -> Iterator[str]:
    for path, node in nnx.iter_graph(block):
        name = ".".join(map(str, path))
        if isinstance(node, nnx.Param) and "role" in node.get_metadata():
            used = [each for axis in node.axes if axis in MESH_AXES for each in mesh_axes(axis)]
            if unknown := [axis for axis in node.axes if axis not in _AXES]:
                yield f"declares {name} with the unknown axis {unknown[0]!r}; use one of {_AXES}"
            elif len(set(used)) < len(used):
                yield f"declares {name} with axes {node.axes}, which use one mesh axis twice; change one to None"
            if not all(isinstance(size, numbers.Integral) and size > 0 for size in node.shape):
                yield f"declares {name} with the shape {node.shape}; each size must be a positive integer"
            if node.role not in _ROLES:
                yield f"declares {name} with the unknown role {node.role!r}; use one of {_ROLES}"
            elif node.role == "expert" and len(node.axes) != 3:
                yield f"declares the expert weight {name} with {len(node.axes)} axes; use [experts, inputs, outputs]"
            elif is_matrix(node) and len(node.axes) < 2:
                yield f"declares the vector {name} with the role {node.role!r}; use 'norm' for a scale, or 'bias'"
        elif hasattr(node, "shape"):
            yield f"holds an array, {name}; declare a weight with jaxlm.extend.weight, or make a constant in __call__"


def _trace(block: Block, config: ModelConfig) -> tuple[Any, list[Any]]:
    """The shapes of what the block returns, and for each call of `attend`, its arrays' shapes and its options."""
    calls = []

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, *, sinks: Any = None, **options: Any) -> jax.Array:
        _check_options(AttentionSpec(**options))
        if sinks is not None and _shape(sinks) != (config.heads,):
            raise TypeError(f"attend's sinks must be an array of shape ({config.heads},), not {_shape(sinks)}")
        used = {name: value for name, value in options.items() if value or name != "soft_cap"}
        calls.append(([q.shape, k.shape, v.shape], used if sinks is None else used | {"sinks": True}))
        return q

    def call(params: Any, x: jax.Array) -> Any:
        return bind(block, params)(x, rotations(config, jnp.zeros(x.shape[:2], jnp.int32))["usual"], attend)

    x = jax.ShapeDtypeStruct((_BATCH, _SEQ, config.width), jnp.float32)
    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(abstract_mesh(MeshConfig(), 1) if mesh.empty else mesh):
        return jax.eval_shape(call, {name: param.get_value() for name, param in declared(block).items()}, x), calls


def _check_options(spec: AttentionSpec) -> None:
    """Any other value would fail only when the step compiles, or would give NaNs or no causal mask."""
    if any(isinstance(option, jax.Array) for option in spec):
        raise TypeError("attend's options must be Python numbers; for a learned scale, multiply q by it")
    if not (isinstance(spec.window, numbers.Integral) and spec.window >= 0):
        raise ValueError(f"attend's window must be a number of tokens, or 0 for no limit, not {spec.window!r}")
    for name, value in [("scale", spec.scale), ("soft_cap", spec.soft_cap)]:
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise ValueError(f"attend's {name} must be a finite Python number or None, not {value!r}")


def _call_problems(block: Block, config: ModelConfig) -> Iterator[str]:
    result, calls = _trace(block, config)
    shape = (_BATCH, _SEQ, config.width)
    given = f"for an x of shape {shape}"
    qkv = [(_BATCH, _SEQ, heads, config.head_dim) for heads in (config.heads, config.kv_heads, config.kv_heads)]
    if len(calls) > 1:
        yield f"calls attend {len(calls)} times; a layer has one KV cache, so call it at most once"
    elif calls and calls[0][0] != qkv:
        yield f"must call attend with q, k and v of shapes {qkv} {given}, not {calls[0][0]}"
    for name in _configured_options(config):
        if not any(name in options for _, options in calls):
            yield f"does not give attend the keyword {name}, so model.attention_{name} would have no effect"
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        yield "must return (x, aux), where aux is a dict of arrays; return `x, {}` if it has none"
        return
    y, aux = result
    if _shape(y) != shape:
        yield f"must return an array of the shape of x; {given} it returns {_shape(y)}"
    for key, value in aux.items():
        if _shape(value) != shape[:2]:
            yield f"must return aux[{key!r}] with a value for each token, [batch, seq]; {given} it is {_shape(value)}"


def _shape(value: Any) -> Any:
    return getattr(value, "shape", f"a {type(value).__name__}")
