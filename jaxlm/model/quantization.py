"""Frozen kernels that are stored quantized, for QLoRA: NF4 with double quantization, and int8.

A `Quantized` takes the place of a kernel's array in `Params`. It stands for [..., inputs, outputs], and each of its
arrays is [..., some rows, outputs], so that they are all stacked, sharded and split as that kernel would be.
Quantizing is done in NumPy, which gives the same bits on every host.
"""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.errors import InputError
from jaxlm.parallel.sharding import constrain
from jaxlm.storage import in_parallel

NF4_LEVELS = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    np.float32,
)
"""NormalFloat: quantiles of a normal distribution (Dettmers et al., 2023)."""
BLOCK = 64  # weights that share a scale
NESTED_BLOCK = 256  # scales that share a range
_GROUP = BLOCK * NESTED_BLOCK  # weights that share a range
_WEIGHTS_AT_ONCE = 2**17  # which stay in a core's cache


def _dynamic_levels() -> np.ndarray:
    """The 8-bit levels of the scales: 64 even steps from 0.1 to 1, half as many in each decade below, and 0 and 1."""
    decades = [10.0 ** (power - 6) * (0.1 + 0.9 * (np.arange(2**power) + 0.5) / 2**power) for power in range(7)]
    positive = np.concatenate(decades)
    return np.concatenate([-positive[::-1], [0], positive, [1]]).astype(np.float32)


SCALE_LEVELS = _dynamic_levels()


@dataclass(frozen=True)
class Quantized(ABC):
    values: Any

    @classmethod
    def of(cls, kernel: np.ndarray) -> Self:
        """Quantizes each [inputs, outputs] matrix on its own."""
        if kernel.ndim == 2:
            return cls._of_matrix(kernel)
        return jax.tree.map(lambda *each: np.stack(each), *map(cls.of, kernel))

    @classmethod
    @abstractmethod
    def _of_matrix(cls, kernel: np.ndarray) -> Self: ...

    @classmethod
    @abstractmethod
    def rows(cls, inputs: int) -> dict[str, tuple[int, Any]]:
        """The number of rows and the dtype of each array."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def astype(self, dtype: Any) -> jax.Array:
        """The dequantized kernel."""

    def dense_like(self, dtype: Any) -> jax.ShapeDtypeStruct:
        """Of an abstract one: the kernel that it stands for."""
        return jax.ShapeDtypeStruct(self.shape, dtype, sharding=self.values.sharding)

    def __getitem__(self, index: Any) -> jax.Array:
        """So that `kernel[...]` is still an array in a custom block."""
        return self.astype(jnp.float32)[index]


class PackedNF4(NamedTuple):
    """A flattened [outputs, inputs] matrix, as bitsandbytes stores it."""

    packed: np.ndarray  # two codes in a byte, the first in the high bits
    absmax: np.ndarray  # each block's largest magnitude less `offset`, as a code of `SCALE_LEVELS`
    nested_absmax: np.ndarray  # the range of those codes, for each `NESTED_BLOCK` of them
    offset: np.float32


def pack_nf4(weight: np.ndarray) -> PackedNF4:
    def pack(first: int) -> tuple[np.ndarray, np.ndarray]:
        scaled, absmax = _normalized(flat[first : first + _WEIGHTS_AT_ONCE], BLOCK)
        codes = np.zeros(len(scaled), np.uint8)
        for bound in _midpoints(NF4_LEVELS):  # several times as fast as a binary search
            codes += (scaled > bound).view(np.uint8)
        return codes[::2] << 4 | codes[1::2], absmax

    flat = weight.ravel()
    packed, absmax = map(np.concatenate, zip(*in_parallel(pack, range(0, len(flat), _WEIGHTS_AT_ONCE)), strict=True))
    offset = np.float32(absmax.mean(dtype=np.float64))
    scaled, nested_absmax = _normalized(absmax - offset, NESTED_BLOCK)
    steps = np.float32(2**16 - 1)  # bitsandbytes' CPU kernel looks the level up in a table of this many
    scaled = np.floor((scaled + 1) / 2 * steps + 0.5) * 2 / steps - 1
    return PackedNF4(packed, np.searchsorted(_midpoints(SCALE_LEVELS), scaled).astype(np.uint8), nested_absmax, offset)


def _normalized(flat: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Each block divided by its largest magnitude, and those magnitudes. The last block may be short."""
    blocks = np.pad(flat.astype(np.float32), (0, -len(flat) % block)).reshape(-1, block)
    absmax = np.abs(blocks).max(1)
    return (blocks * (1 / np.maximum(absmax, np.float32(1e-38)))[:, None]).ravel()[: len(flat)], absmax


def _midpoints(levels: np.ndarray) -> np.ndarray:
    return (levels[:-1] + levels[1:]) / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NF4(Quantized):
    """A `PackedNF4`, with all that an output needs in its own column. `values` holds the codes of two inputs."""

    scales: Any  # the code of each block's scale. Where 64 does not divide the inputs, parts of a block repeat it
    ranges: Any  # of each nested block that the column touches
    phases: Any  # [1, outputs]: how many weights into its first nested block the column starts
    offsets: Any  # [1, outputs]

    @classmethod
    def _of_matrix(cls, kernel: np.ndarray) -> Self:
        return cls.from_packed(pack_nf4(kernel.T), *kernel.shape)

    @classmethod
    def from_packed(cls, stored: PackedNF4, inputs: int, outputs: int) -> Self:
        starts = inputs * np.arange(outputs)[None]  # of each column, in the flattened matrix
        blocks = (starts + np.arange(0, inputs, math.gcd(inputs, BLOCK))[:, None]) // BLOCK
        groups = starts // _GROUP + np.arange(cls.rows(inputs)["ranges"][0])[:, None]
        return cls(
            values=stored.packed.reshape(outputs, -1).T,
            scales=stored.absmax[blocks],
            ranges=stored.nested_absmax.take(groups, mode="clip"),
            phases=(starts % _GROUP).astype(np.int32),
            offsets=np.full(starts.shape, stored.offset, np.float32),
        )

    @classmethod
    def rows(cls, inputs: int) -> dict[str, tuple[int, Any]]:
        if inputs % 2:
            raise InputError(f"NF4 packs a projection's inputs in pairs, and this model has {inputs:,}; use int8")
        return {
            "values": (inputs // 2, np.uint8),
            "scales": (inputs // math.gcd(inputs, BLOCK), np.uint8),
            "ranges": (math.ceil(inputs / _GROUP) + 1, np.float32),
            "phases": (1, np.int32),
            "offsets": (1, np.float32),
        }

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, pairs, outputs = self.values.shape
        return *stack, 2 * pairs, outputs

    def astype(self, dtype: Any) -> jax.Array:
        *stack, inputs, outputs = self.shape
        block = math.gcd(inputs, BLOCK)
        groups = (self.phases + jnp.arange(0, inputs, block)[:, None]) // _GROUP
        choices = (jnp.broadcast_to(each[..., None, :], groups.shape) for each in jnp.unstack(self.ranges, axis=-2))
        scales = _look_up(SCALE_LEVELS, self.scales) * jax.lax.select_n(groups, *choices) + self.offsets
        scales = jax.lax.optimization_barrier(scales)  # or each would be worked out again for all its weights
        codes = self.values.reshape(*stack, -1, block // 2, 1, outputs) >> np.array([[4], [0]], np.uint8)
        return (_look_up(NF4_LEVELS, codes & 15) * scales[..., None, None, :]).reshape(self.shape).astype(dtype)


def _look_up(levels: np.ndarray, codes: jax.Array) -> jax.Array:
    return jnp.asarray(levels).at[codes].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8(Quantized):
    scales: Any  # [1, outputs]

    @classmethod
    def _of_matrix(cls, kernel: np.ndarray) -> Self:
        kernel = kernel.astype(np.float32)
        scales = np.maximum(np.abs(kernel).max(0, keepdims=True), np.float32(1e-30)) / 127
        return cls(np.rint(kernel / scales).astype(np.int8), scales)

    @classmethod
    def rows(cls, inputs: int) -> dict[str, tuple[int, Any]]:
        return {"values": (inputs, np.int8), "scales": (1, np.float32)}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def astype(self, dtype: Any) -> jax.Array:
        return jnp.asarray(self.values * self.scales, dtype)


FORMATS: dict[str, type[Quantized]] = {"nf4": NF4, "int8": Int8}
"""By `lora.quantize`."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def dequantizing(matmul: Callable[..., jax.Array], axes: Any, x: jax.Array, kernel: Quantized) -> jax.Array:
    """`matmul` of `x` and the dequantized kernel. The backward pass saves neither, and dequantizes it again.

    `axes` is how the matmul wants the kernel sharded, so that FSDP gathers it while it is still small.
    """
    return matmul(*_just_in_time(x, kernel, axes))


def _just_in_time(x: jax.Array, kernel: Quantized, axes: Any) -> tuple[jax.Array, jax.Array]:
    """Dequantizes only once `x` is there. XLA would otherwise do it for every layer ahead of time, and keep them."""
    x, kernel = jax.lax.optimization_barrier((x, kernel))
    return x, dataclasses.replace(kernel, values=constrain(kernel.values, *axes)).astype(x.dtype)


def _dequantizing_backward(matmul: Callable[..., jax.Array], axes: Any, kernel: Quantized, d_out: jax.Array) -> Any:
    d_out, dense = _just_in_time(d_out, kernel, axes)
    any_input = jnp.zeros((*d_out.shape[:-1], len(dense)), d_out.dtype)  # a matmul is linear in it
    return *jax.vjp(lambda x: matmul(x, dense), any_input)[1](d_out), None


dequantizing.defvjp(lambda *inputs: (dequantizing(*inputs), inputs[-1]), _dequantizing_backward)
