"""The grouped matmul of a mixture of experts: each group of consecutive rows is multiplied by its own matrix.

`x` is [rows, inputs], `kernels` is [groups, inputs, outputs], and `sizes` [groups] counts each group's rows. A group
may be empty. Rows after the last group give zeros. That is `lax.ragged_dot`, which on a CPU or a GPU multiplies every
row by every matrix, and so is only the reference here. Pallas is imported on first use.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm._compat import gpu_core_count, jax_is_at_least
from jaxlm.errors import in_a_line
from jaxlm.kernels.selection import first_that_passes

_CPU_TILES = (32, 64, 96, 128, 192, 256)
_HOPPER_CORES = 132  # of an H100 SXM or an H200


class Backend(NamedTuple):
    """The three products of a grouped matmul and its backward pass."""

    product: Callable[..., jax.Array]  # (x, kernels, sizes, transpose), where `transpose` is of each matrix
    kernel_gradient: Callable[..., jax.Array]  # (x, d_out, sizes), which gives [groups, inputs, outputs]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_matmul(x: jax.Array, kernels: jax.Array, sizes: jax.Array, backend: Backend) -> jax.Array:
    """[rows, outputs], in the dtype of `x`. It works on one device's arrays, so call it inside a `shard_map`."""
    return backend.product(x, kernels.astype(x.dtype), sizes, transpose=False)


def _forward(x: jax.Array, kernels: jax.Array, sizes: jax.Array, backend: Backend) -> Any:
    return backend.product(x, kernels.astype(x.dtype), sizes, transpose=False), (x, kernels, sizes)


def _backward(backend: Backend, saved: Any, d_out: jax.Array) -> Any:
    x, kernels, sizes = saved
    d_x = backend.product(d_out, kernels.astype(x.dtype), sizes, transpose=True)
    return d_x, backend.kernel_gradient(x, d_out, sizes).astype(kernels.dtype), None


grouped_matmul.defvjp(_forward, _backward)


def _pad_rows(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, -len(x) % multiple), (0, 0)])


def _first_rows(x: jax.Array, count: jax.Array) -> jax.Array:
    """Zeroes the other rows. A kernel leaves them unwritten, so they may hold NaN."""
    return jnp.where(jnp.arange(len(x))[:, None] < count, x, 0)


# --- Padded tiles, in plain XLA ---


class _Tiles(NamedTuple):
    """Each group's rows, cut into tiles of at most one height. The arrays are [the most tiles that there can be]."""

    groups: jax.Array
    starts: jax.Array  # the first row
    heights: jax.Array  # 0 for those that are not needed, which come last

    @classmethod
    def of(cls, sizes: jax.Array, rows: int, height: int) -> "_Tiles":
        counts, numbers = -(-sizes // height), jnp.arange(min(rows // height + len(sizes), rows))
        groups = (numbers[:, None] >= counts.cumsum()[:-1]).sum(1)
        offsets = (numbers - (counts.cumsum() - counts)[groups]) * height
        return cls(groups, (sizes.cumsum() - sizes)[groups] + offsets, jnp.clip(sizes[groups] - offsets, 0, height))

    def gather(self, x: jax.Array, height: int) -> jax.Array:
        """[tiles, height, features], padded with zeros."""
        places = jnp.arange(height)
        rows = jnp.where(places < self.heights[:, None], self.starts[:, None] + places, len(x))
        return x.at[rows].get(mode="fill", fill_value=0)


def _batched_tiles(sizes: jax.Array, rows: int) -> tuple[_Tiles, int]:
    """Tiles of half a mean group. Lower ones would pad less, but each tile takes a copy of its matrix."""
    height = 8 * math.ceil(rows / len(sizes) / 16)
    return _Tiles.of(sizes, rows, height), height


@functools.partial(jax.jit, static_argnames="transpose")
def _batched_product(x: jax.Array, kernels: jax.Array, sizes: jax.Array, transpose: bool) -> jax.Array:
    tiles, height = _batched_tiles(sizes, len(x))
    out = tiles.gather(x, height) @ (kernels.mT if transpose else kernels)[tiles.groups]
    rows = jnp.arange(len(x))
    own = (rows[:, None] >= tiles.starts[1:]).sum(1)
    return _first_rows(out[own, rows - tiles.starts[own]], sizes.sum())


@jax.jit
def _batched_kernel_gradient(x: jax.Array, d_out: jax.Array, sizes: jax.Array) -> jax.Array:
    tiles, height = _batched_tiles(sizes, len(x))
    by_tile = jnp.matmul(tiles.gather(x, height).mT, tiles.gather(d_out, height), preferred_element_type=jnp.float32)
    return jax.ops.segment_sum(by_tile, tiles.groups, len(sizes), indices_are_sorted=True)


# With a check for negative indices, XLA would copy a slice that it can otherwise update in place.
_read = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
_write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)


def _zeros_for(left: jax.Array, right: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Zeros that depend on a product's operands. XLA would make constant ones when the step starts, and copy them."""
    return jnp.full(shape, 0 * left.ravel()[0] * right.ravel()[0], dtype)


def _for_each_tile(visit: Callable[..., jax.Array], sizes: jax.Array, rows: int, result: jax.Array) -> jax.Array:
    """Folds `visit(height, result, group, start, own)` over the tiles. `own` [height, 1] marks the group's rows.

    Each tile takes the least of a few heights that holds it, since a CPU is slow on low tiles and pays for padding.
    Each height has its own loop: in a branch, jax 0.10.2 would copy the whole result for every tile.
    """
    heights = sorted({min(height, rows) for height in _CPU_TILES})
    tiles = _Tiles.of(sizes, rows, heights[-1])
    order = jnp.argsort(tiles.heights)

    def step(height: int, number: jax.Array, result: jax.Array) -> jax.Array:
        tile = _Tiles(*(each[order[number]] for each in tiles))
        start = jnp.minimum(tile.starts, rows - height)
        places = jnp.arange(height)[:, None] + start - tile.starts
        return visit(height, result, tile.groups, start, (places >= 0) & (places < tile.heights))

    ends = (tiles.heights[:, None] <= np.array([0, *heights])).sum(0)
    for height, first, end in zip(heights, ends[:-1], ends[1:], strict=True):
        result = jax.lax.fori_loop(first, end, functools.partial(step, height), result)
    return result


@functools.partial(jax.jit, static_argnames="transpose")
def _looped_product(x: jax.Array, kernels: jax.Array, sizes: jax.Array, transpose: bool) -> jax.Array:
    def visit(height: int, out: jax.Array, group: jax.Array, start: jax.Array, own: jax.Array) -> jax.Array:
        kernel = _read(kernels, group, 1)[0]
        new = _read(x, start, height) @ (kernel.T if transpose else kernel)
        return _write(out, jnp.where(own, new, _read(out, start, height)), start)

    shape = (len(x), kernels.shape[1 if transpose else 2])
    return _for_each_tile(visit, sizes, len(x), _zeros_for(x, kernels, shape, x.dtype))


@jax.jit
def _looped_kernel_gradient(x: jax.Array, d_out: jax.Array, sizes: jax.Array) -> jax.Array:
    def visit(height: int, sums: jax.Array, group: jax.Array, start: jax.Array, own: jax.Array) -> jax.Array:
        left, right = jnp.where(own, _read(x, start, height), 0), _read(d_out, start, height)
        new = jnp.einsum("ri,ro->io", left, right, preferred_element_type=jnp.float32)
        return _write(sums, _read(sums, group, 1) + new, group)

    shape = (len(sizes), x.shape[1], d_out.shape[1])
    return _for_each_tile(visit, sizes, len(x), _zeros_for(x, d_out, shape, jnp.float32))


# --- Megablox, JAX's Pallas kernels for TPUs ---


def _megablox_tiling(x: jax.Array, groups: int, outputs: int) -> tuple[int, int, int]:
    """Up to MaxText's (512, 1024, 1024), for bfloat16. Each group costs a tile more, so small groups get low tiles."""
    widest = 2048 // x.dtype.itemsize
    inner, outer = (128 * math.ceil(size / math.ceil(size / widest) / 128) for size in (x.shape[1], outputs))
    return next((height for height in (512, 256) if 2 * height * groups <= len(x)), 128), inner, outer


def _megablox_product(x: jax.Array, kernels: jax.Array, sizes: jax.Array, transpose: bool) -> jax.Array:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

    tiling = _megablox_tiling(x, len(sizes), kernels.shape[1 if transpose else 2])
    out = gmm(_pad_rows(x, tiling[0]), kernels, sizes, x.dtype, tiling, transpose_rhs=transpose)
    return _first_rows(out[: len(x)], sizes.sum())


def _megablox_kernel_gradient(x: jax.Array, d_out: jax.Array, sizes: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

    tiling = _megablox_tiling(x, len(sizes), d_out.shape[1])
    return tgmm(_pad_rows(x, tiling[0]).T, _pad_rows(d_out, tiling[0]), sizes, x.dtype, tiling)


# --- JAX's Mosaic GPU kernels for Hopper ---


def _hopper_blocks(outputs: int) -> dict[str, Any]:
    block = math.gcd(outputs, 128)
    return {"block_n": block, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": outputs // block}


def _hopper_product(x: jax.Array, kernels: jax.Array, sizes: jax.Array, transpose: bool) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    blocks = _hopper_blocks(kernels.shape[1 if transpose else 2])
    out = ragged_dot(_pad_rows(x, 128), kernels, group_sizes=sizes, transpose_rhs=transpose, block_m=128, **blocks)
    return _first_rows(out[: len(x)], sizes.sum())


def _hopper_kernel_gradient(x: jax.Array, d_out: jax.Array, sizes: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    blocks = _hopper_blocks(d_out.shape[1]) | {"block_m": math.gcd(x.shape[1], 128)}
    with gpu_core_count(_HOPPER_CORES):
        return transposed_ragged_dot(_pad_rows(x, 128), _pad_rows(d_out, 128), group_sizes=sizes, **blocks)


# --- Choosing a back end ---

BACKENDS = {
    "megablox": Backend(_megablox_product, _megablox_kernel_gradient),
    "hopper": Backend(_hopper_product, _hopper_kernel_gradient),
    "tile-loop": Backend(_looped_product, _looped_kernel_gradient),  # on a GPU, the host would wait for each tile
    "tiles": Backend(_batched_product, _batched_kernel_gradient),
}


class Workload(NamedTuple):
    """The experts on one device. Their matrices are [width, hidden] and [hidden, width]."""

    width: int
    hidden: int
    dtype: Any


def candidates(workload: Workload, device: Any) -> tuple[str, ...]:
    """The back ends that take this workload on `device`, which need not be present. The fastest is first."""
    dtype, is_hopper = jnp.dtype(workload.dtype), str(getattr(device, "compute_capability", "")) == "9.0"
    is_aligned = math.gcd(workload.width, workload.hidden) % 64 == 0
    able = {
        "megablox": device.platform == "tpu" and dtype != jnp.float16,
        "hopper": is_hopper and dtype.itemsize == 2 and is_aligned and jax_is_at_least(0, 11, 2),
        "tile-loop": device.platform == "cpu",
    }
    return tuple(name for name in BACKENDS if able.get(name, True))


def choose_backend(names: Sequence[str], workload: Workload, device: Any, used: str | None = None) -> str:
    """The first of `names` that passes its check on every host. The one that a run has `used` so far is tried first."""
    return first_that_passes("grouped matmul", names, lambda name: _fault(BACKENDS[name], workload, device), used)


def _fault(backend: Backend, workload: Workload, device: Any) -> str | None:
    """How the output or the gradients differ from the reference's, if they do. The backward pass has both shapes."""
    sizes = np.array([0, 3, 0, 290, 77, 0], np.int32)  # these end inside tiles, and leave rows over
    # As few features as give the same blocks, since the reference does six times the work.
    width, hidden = (min(size, 2048 + size % 128) for size in (workload.width, workload.hidden))
    random = np.random.default_rng(0)
    x, kernels, d_out = (
        random.standard_normal(shape, np.float32).astype(workload.dtype)
        for shape in ((400, width), (len(sizes), width, hidden), (400, hidden))
    )

    def results(x: jax.Array, kernels: jax.Array, d_out: jax.Array, sizes: jax.Array) -> Any:
        out, backward = jax.vjp(lambda x, kernels: grouped_matmul(x, kernels, sizes, backend), x, kernels)
        reference = functools.partial(jax.lax.ragged_dot, group_sizes=sizes, precision="highest")
        exact, exact_backward = jax.vjp(reference, x.astype(jnp.float32), kernels.astype(jnp.float32))
        return (out, *backward(d_out)), (exact, *exact_backward(d_out.astype(jnp.float32)))

    try:
        actual, expected = jax.device_get(jax.jit(results)(*jax.device_put((x, kernels, d_out, sizes), device)))
    except Exception as error:  # each back end refuses a shape or a device in its own way
        return in_a_line(error)
    # Accelerators round the inputs of float32 matmuls too.
    tolerance = 1e-4 if device.platform == "cpu" and workload.dtype == jnp.float32 else 2e-2
    lengths = (sizes.sum(), sizes.sum(), None)  # a TPU's `ragged_dot` promises nothing of the rows left over
    for name, got, wanted, length in zip(("output", "dx", "dkernels"), actual, expected, lengths, strict=True):
        wanted = np.where(np.arange(len(wanted))[:, None] < length, wanted, 0) if length else wanted
        error_size = np.linalg.norm(np.float32(got) - wanted) / np.linalg.norm(wanted)
        if not error_size < tolerance:
            return f"its {name} is off by {error_size:.1%}"
    return None
