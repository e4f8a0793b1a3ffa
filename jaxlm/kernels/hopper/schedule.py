"""Which blocks of scores a kernel computes, and in what order. Plain JAX: it runs before the kernel does.

A kernel holds a tile of tokens still, and streams past it the blocks of tokens that the tile meets. Under the causal,
window and document masks together, each token meets one unbroken span of others, and neither end of that span moves
backwards along the row. So a tile meets one unbroken run of blocks, and no block in the run is empty.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlm.kernels.attention import chunk_of

TILE = 128
_ENOUGH_PROGRAMS = 512  # about four for each of an H100's 132 cores, so that short ones even out the long


class Spans(NamedTuple):
    """[batch, seq]: the first and the last place that each token meets."""

    first: Any
    last: Any


class Tile(NamedTuple):
    """A line of the schedule."""

    row: Any
    number: Any  # within the row
    first_block: Any
    blocks: Any
    whole_from: Any  # the blocks from this one up to `whole_to`, which is excluded, need no mask
    whole_to: Any


def spans(shape: tuple[int, ...], segments: Any, window: int, start: Any = None, size: int = 0) -> tuple[Spans, Spans]:
    """The keys that each query sees, and the queries that see each key.

    With a `start`, the queries are the `size` tokens from there on. A key that none of them sees has an empty span.
    """
    length = shape[1]
    places = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), shape)
    reach = (window or length) - 1
    first, last = jnp.maximum(places - reach, 0), jnp.minimum(places + reach, length - 1)
    if segments is not None:
        first = jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, 1), places, first), 1)
        last = jax.lax.cummin(jnp.where(segments != jnp.roll(segments, -1, 1), places, last), 1, reverse=True)
    of_keys = Spans(places, last)
    if start is not None:
        of_keys = Spans(jnp.clip(places - start, 0, size), jnp.clip(last - start, -1, size - 1))
    return chunk_of(Spans(first, places), start, size), of_keys


def schedule(spans: Spans, block: int) -> jax.Array:
    """[tiles, fields of `Tile`], the longest first: the GPU starts programs in order, as its cores come free."""
    first, last = (x.reshape(len(x), -1, TILE) for x in spans)
    row, number = jnp.indices(first.shape[:2], jnp.int32)
    tiles = Tile(
        row=row,
        number=number,
        first_block=first[..., 0] // block,
        blocks=last[..., -1] // block - first[..., 0] // block + 1,
        whole_from=(first[..., -1] + block - 1) // block,
        whole_to=(last[..., 0] + 1) // block,
    )
    return jnp.stack(tiles, -1).reshape(-1, len(tiles))[jnp.argsort(-tiles.blocks.ravel())]


def heads_per_program(tiles: int, heads: int, dividing: int) -> int:
    """Several heads in turn hide each one's first loads behind the one before, but leave fewer programs to share."""
    most = max(tiles * heads // _ENOUGH_PROGRAMS, 1)
    return max(count for count in range(1, most + 1) if dividing % count == 0)
