"""What the three kernels share: a loading warpgroup that feeds two computing ones through rings in shared memory.

A program works on one tile. Each computing warpgroup owns half of the tile's tokens, and both read every block.

Why the barriers are in a safe order:

1. No product starts before its operands land. Only `Ring.take` gives out a slot's buffers, after waiting on `filled`.
2. No load overwrites an operand in use. `Ring.load` waits on `freed`, which needs both warpgroups, and each calls
   `Ring.free` only below the `finish` that awaits its last product on the slot. Products finish in the order issued.
3. No barrier gets two phases ahead of a waiter, which its one parity bit would hide. A slot's `filled` and `freed`
   complete in strict alternation, and both warpgroups take and free every item.
4. Nothing deadlocks. An item's load waits only for an earlier item of its ring to be freed, and freeing that one
   needs no item that is loaded later. The forward pass frees values a step late, so its rings have two slots or more.
5. A result is fenced between its write to shared memory and its copy out, and the copy is awaited before the buffer
   is written again or the program ends.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxlm.kernels.hopper.schedule import TILE, Spans, Tile

Ref = Any

WORKERS = 2  # computing warpgroups
ROWS = TILE // WORKERS  # the height of a tensor-core product
# A core has 512 registers for each thread of a warpgroup, and gives them out in eights.
_WORKER_REGISTERS, _LOADER_REGISTERS = 240, 24


class Ring(NamedTuple):
    """A queue in shared memory. Items are numbered from 0, and an item is one array for each buffer."""

    buffers: Sequence[Ref]
    filled: Ref
    freed: Ref

    @classmethod
    def of(cls, slots: int, *shapes: tuple[int, ...]) -> "Ring":
        return cls(
            [shared(slots, shape) for shape in shapes],
            plgpu.Barrier(num_arrivals=len(shapes), num_barriers=slots),
            plgpu.Barrier(num_arrivals=WORKERS, num_barriers=slots),
        )

    def load(self, item: Any, *sources: Ref) -> None:
        slot = self._slot(item)
        pl.when(item != slot)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.filled.at[slot])

    def take(self, item: Any) -> list[Ref]:
        slot = self._slot(item)
        plgpu.barrier_wait(self.filled.at[slot])
        return [buffer.at[slot] for buffer in self.buffers]

    def free(self, item: Any) -> None:
        plgpu.barrier_arrive(self.freed.at[self._slot(item)])

    def _slot(self, item: Any) -> jax.Array:
        return jax.lax.rem(jnp.int32(item), jnp.int32(self.buffers[0].shape[0]))


def shared(count: int, shape: tuple[int, ...]) -> Any:
    """`count` float32 vectors, or bfloat16 matrices in the layout that the tensor cores read."""
    if len(shape) == 1:
        return plgpu.SMEM((count, *shape), jnp.float32)
    layout = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
    return plgpu.SMEM((count, *shape), jnp.bfloat16, transforms=layout)


def launch(body: Callable[..., None], name: str, grid: tuple[int, int], outputs: Any, scratch: Any) -> Any:
    """A kernel with a program for each tile and each set of heads."""
    return plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=scratch,
        grid=grid,
        grid_names=("tile", "head_set"),
        num_threads=WORKERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )


def specialise(schedule: Ref, load: Callable[[Tile], None], compute: Callable[[Tile, jax.Array], None]) -> None:
    """Runs `load` on the last warpgroup, and `compute` on the others, which get most of its registers."""
    warpgroup = jax.lax.axis_index("warpgroup")

    def tile() -> Tile:  # read apart in each branch, since what crosses a change of registers is spilled
        return Tile(*(schedule[jax.lax.axis_index("tile"), field] for field in range(len(Tile._fields))))

    @pl.when(warpgroup < WORKERS)
    def _() -> None:
        plgpu.set_max_registers(_WORKER_REGISTERS, action="increase")
        compute(tile(), warpgroup)
        plgpu.wait_smem_to_gmem(0)

    @pl.when(warpgroup == WORKERS)
    def _() -> None:
        plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        load(tile())


def load_by_query(
    tile: Tile, heads: int, tiles: Ring, sources: Sequence[Ref], keys: Ring, k: Ref, values: Ring, v: Ref
) -> None:
    """The loader of a kernel that holds queries still: for each of `heads`, its tile of `sources`, then its blocks."""
    group, block = sources[0].shape[2] // k.shape[2], keys.buffers[0].shape[1]

    @pl.loop(0, heads)
    def _(turn: jax.Array) -> None:
        head = jax.lax.axis_index("head_set") * heads + turn
        tiles.load(turn, *(source.at[tile.row, part(tile.number, TILE), head] for source in sources))

        @pl.loop(0, tile.blocks)
        def _(step: jax.Array) -> None:
            where = (tile.row, part(tile.first_block + step, block), jax.lax.div(head, jnp.int32(group)))
            keys.load(turn * tile.blocks + step, k.at[where])
            values.load(turn * tile.blocks + step, v.at[where])


def store(worker: jax.Array, *results: tuple[jax.Array, Ref, Ref]) -> None:
    """Starts copying out each (value, its staging buffers, its destination)."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for value, staging, _ in results:
        staging[worker] = value.astype(staging.dtype)
    plgpu.commit_smem()
    for _, staging, destination in results:
        plgpu.copy_smem_to_gmem(staging.at[worker], destination)


class Mask:
    """The mask of some of a tile's rows."""

    def __init__(self, tile: Tile, rows: Any, spans: Spans) -> None:
        self._tile = tile
        self._spans = Spans(*(by_row(ref.at[tile.row, rows]) for ref in spans))

    def apply(self, step: Any, scores: jax.Array, then: Callable[[jax.Array], Any]) -> Any:
        """`then` of the masked scores of the tile's `step`th block. A whole block skips the masking.

        `then` goes inside the branches so that it overlaps a product that is still running. In straight code, ptxas
        moves the wait for that product above it.
        """
        block = self._tile.first_block + step

        def branch(mask: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[[], Any]:
            return lambda: jax.lax.optimization_barrier(then(mask(scores, block * scores.shape[1])))

        is_whole = (block >= self._tile.whole_from) & (block < self._tile.whole_to)
        return jax.lax.cond(is_whole, branch(lambda scores, _: scores), branch(self._masked))

    def _masked(self, scores: jax.Array, start: jax.Array) -> jax.Array:
        column = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=plgpu.Layout.WGMMA)
        # Two bits of a column come from the thread, and the rest are constants. Taken whole, columns fill 32 registers.
        by_thread, constant = column & 6, column & ~6
        first, last = (across(x - start, scores) - by_thread for x in jax.lax.optimization_barrier(self._spans))
        return jnp.where((constant >= first) & (constant <= last), scores, -jnp.inf)


def finish(accumulator: Ref, later: int = 0) -> jax.Array:
    """Waits for all but the `later` newest products, and reads the accumulator."""
    return plgpu.wgmma_accumulator_load(accumulator, wait_n=later)


def log2_scale(head_dim: int) -> float:
    """Takes q.k to a power of two, the exponential that the hardware has. The saved log-sum-exp is in base 2 too."""
    return math.log2(math.e) / math.sqrt(head_dim)


def part(number: Any, size: int) -> Any:
    """The `number`th slice of `size` tokens."""
    return pl.ds(pl.multiple_of(number * size, size), size)


def by_row(ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def across(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(per_row, like.shape, [0])


def full(shape: tuple[int, ...], value: float) -> jax.Array:
    """A matrix, or a number for each row, in the registers' layout for products."""
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)
