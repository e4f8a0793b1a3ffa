"""`train.quantize`: a projection's three matmuls in FP8 or int8, and the devices that gain from them.

Each operand is scaled by its own largest magnitude as it is used (current scaling), so there is no state, and no
finite value overflows. FP8 has one scale for a tensor, which is all that cuBLAS takes. int8 has too little range for
that, and has one for each vector along the axis that is summed over.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.errors import InputError
from jaxlm.parallel.cpu import tracing_for_cpu
from jaxlm.parallel.sharding import local_parts

Axes = tuple[int, ...]

_SMALLEST_SCALE = 1e-30  # of a tensor of zeros
# The TPUs whose published rate in that type is twice their bfloat16 rate.
_FASTER_TPUS = {
    "fp8": ("TPU7x",),
    "int8": ("TPU v5 lite", "TPU v5e", "TPU v5", "TPU v5p", "TPU v6 lite", "TPU v6e"),
}
_OLDEST_GPU = {"fp8": 8.9, "int8": 7.5}  # by compute capability: Ada, and Turing


def is_faster(kind: str, device: Any) -> bool:
    """Whether the device multiplies in `kind` faster than in 16 bits."""
    if device.platform == "gpu":
        capability = str(device.compute_capability)  # on AMD's it is a name, and their FP8 types may differ
        return capability[0].isdigit() and float(capability) >= _OLDEST_GPU[kind]
    return device.device_kind in _FASTER_TPUS[kind]


def check_support(kind: str, device: Any) -> None:
    """A CPU gains nothing either, but emulates both, so that their accuracy can be tried before paying for a device."""
    if kind != "none" and device.platform != "cpu" and not is_faster(kind, device):
        instead = next((other for other in QUANTIZED_MATMULS if is_faster(other, device)), "none")
        raise InputError(
            f"train.quantize={kind} would only lose accuracy: the {device.device_kind} has no faster {kind} matmul; "
            f"use train.quantize={instead}"
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(dot: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array) -> jax.Array:
    return dot(x, kernel.astype(x.dtype), (2,), (0,), x.dtype)


def _matmul_backward(dot: Callable[..., jax.Array], saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    d_x = dot(d_out, kernel.astype(x.dtype), (2,), (1,), x.dtype, gradient=0)
    return d_x, dot(x, d_out, (0, 1), (0, 1), kernel.dtype, gradient=1)


_matmul.defvjp(lambda dot, x, kernel: (_matmul(dot, x, kernel), (x, kernel)), _matmul_backward)


def _fp8_dot(a: jax.Array, b: jax.Array, a_axes: Axes, b_axes: Axes, dtype: Any, gradient: int | None = None) -> Any:
    """XLA turns a dot of two such `rounded` operands into one FP8 call of cuBLAS, which applies their scales too."""
    wide = jnp.bfloat16 if a.dtype == jnp.bfloat16 else jnp.float32  # a scale could underflow in float16

    def rounded(x: jax.Array, is_gradient: bool) -> jax.Array:
        kind = jnp.float8_e5m2 if is_gradient else jnp.float8_e4m3fn  # a gradient needs range more than digits
        x, scale = _scaled(x, None, float(jnp.finfo(kind).max))
        return x.astype(kind).astype(wide) * scale.astype(wide)

    precision = None if gradient is None else "highest"  # which turns off cuBLAS's fast accumulation
    a, b = rounded(a, gradient == 0), rounded(b, gradient == 1)
    return _dot(a, b, a_axes, b_axes, jnp.promote_types(dtype, wide), precision).astype(dtype)


def _int8_dot(a: jax.Array, b: jax.Array, a_axes: Axes, b_axes: Axes, dtype: Any, gradient: int | None = None) -> Any:
    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        terms = math.prod(a.shape[axis] for axis in a_axes)
        most = min(127, math.isqrt((2**31 - 1) // terms))  # so that no sum can overflow
        (a, a_scale), (b, b_scale) = _scaled(a, a_axes, most), _scaled(b, b_axes, most)
        product = _dot(jnp.round(a).astype(jnp.int8), jnp.round(b).astype(jnp.int8), a_axes, b_axes, jnp.int32)
        return (product * a_scale.squeeze(a_axes)[..., None] * b_scale.squeeze(b_axes)).astype(dtype)

    if a_axes != (0, 1) or (shards := math.gcd(len(a), local_parts("batch"))) == 1:
        return dot(a, b)
    # A sum over tokens. Each device scales and sums its own rows, or a large job would be left with few levels.
    by_shard = (x.reshape(shards, -1, *x.shape[1:]) for x in (a, b))
    return jax.vmap(dot)(*by_shard).sum(0)


def _scaled(x: jax.Array, axes: Axes | None, most: float) -> tuple[jax.Array, jax.Array]:
    """`x` within ±`most`, and the scale that undoes that. An infinity or a NaN reaches the result through the scale."""
    scale = jnp.maximum(jnp.abs(x).max(axes, keepdims=axes is not None).astype(jnp.float32) / most, _SMALLEST_SCALE)
    scale = jax.lax.reduce_precision(scale, 8, 7)  # so that bfloat16 holds it exactly
    return jnp.clip(x / scale, -most, most), scale  # beyond its range by a rounding, e4m3 would be NaN


def _dot(a: jax.Array, b: jax.Array, a_axes: Axes, b_axes: Axes, dtype: Any, precision: Any = None) -> jax.Array:
    if tracing_for_cpu():  # whose fast matmul is in float32, which holds these values exactly
        a, b, dtype = a.astype(jnp.float32), b.astype(jnp.float32), jnp.float32
    return jax.lax.dot_general(a, b, ((a_axes, b_axes), ((), ())), precision, preferred_element_type=dtype)


QUANTIZED_MATMULS = {"fp8": functools.partial(_matmul, _fp8_dot), "int8": functools.partial(_matmul, _int8_dot)}
"""By `train.quantize`. Each stands in for `ops.matmul`."""
