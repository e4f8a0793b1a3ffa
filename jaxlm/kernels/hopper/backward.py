"""The backward kernels: one holds queries still and sums dq, the other holds keys still and sums dk and dv.

Both recompute the weights, while the product for the weights' gradient runs. That makes seven products where a single
kernel has five, but a single kernel must add to dq atomically, and would not give the same bits twice.

`lse` and `expected` are [batch, heads, seq]. The second is each query's d_out . out.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxlm.kernels.hopper import pipeline
from jaxlm.kernels.hopper.pipeline import ROWS, WORKERS, Mask, Ref, Ring, across, by_row, finish, full, part
from jaxlm.kernels.hopper.schedule import TILE, Spans, Tile, heads_per_program, schedule


def query_gradient(
    q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array, lse: jax.Array, expected: jax.Array, spans: Spans
) -> jax.Array:
    heads, size = q.shape[2:]
    block = 128
    tiles = schedule(spans, block)
    own_heads = heads_per_program(len(tiles), heads, dividing=heads)

    def kernel(q: Ref, k: Ref, v: Ref, d_out: Ref, lse: Ref, expected: Ref, tiles: Ref, *refs: Any) -> None:
        first, last, d_q, queries, keys, values, staging = refs

        def load(tile: Tile) -> None:
            pipeline.load_by_query(tile, own_heads, queries, [q, d_out], keys, k, values, v)

        def compute(tile: Tile, worker: jax.Array) -> None:
            rows = part(tile.number * WORKERS + worker, ROWS)
            mask = Mask(tile, rows, Spans(first, last))

            @pl.loop(0, own_heads)
            def _(turn: jax.Array) -> None:
                head = jax.lax.axis_index("head_set") * own_heads + turn
                own_lse, own_expected = (by_row(ref.at[tile.row, head, rows]) for ref in (lse, expected))
                held = queries.take(turn)

                def next_block(step: jax.Array, total: jax.Array) -> jax.Array:
                    item = turn * tile.blocks + step
                    own_q, own_d_out = _own_rows(held, worker)
                    [block_k], [block_v] = keys.take(item), values.take(item)
                    weights, d_weights = _recompute(
                        (own_q, block_k), (own_d_out, block_v), mask, step, lambda x: across(own_lse, x)
                    )
                    values.free(item)
                    [total] = _add_products([total], [(weights * (d_weights - across(own_expected, weights)), block_k)])
                    keys.free(item)
                    return total

                total = jax.lax.fori_loop(0, tile.blocks, next_block, full((ROWS, size), 0))
                queries.free(turn)
                pipeline.store(worker, (total * size**-0.5, staging, d_q.at[tile.row, rows, head]))

        pipeline.specialise(tiles, load, compute)

    queries, blocks = Ring.of(128 // size, (TILE, size), (TILE, size)), Ring.of(256 // size, (block, size))
    scratch = (queries, blocks, blocks, pipeline.shared(WORKERS, (ROWS, size)))
    grid, output = (len(tiles), heads // own_heads), jax.ShapeDtypeStruct(q.shape, q.dtype)
    return pipeline.launch(kernel, "attention_dq", grid, output, scratch)(q, k, v, d_out, lse, expected, tiles, *spans)


def key_gradients(
    q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array, lse: jax.Array, expected: jax.Array, spans: Spans
) -> list[jax.Array]:
    """dk and dv. Scores are transposed here, [keys, queries], so that they feed the next products from registers."""
    heads, size = q.shape[2:]
    group = heads // k.shape[2]
    block = 64  # with two sums and two blocks of scores in registers, 128 spills
    tiles = schedule(spans, block)
    own_heads = heads_per_program(len(tiles), heads, dividing=group)

    def kernel(q: Ref, k: Ref, v: Ref, d_out: Ref, lse: Ref, expected: Ref, tiles: Ref, *refs: Any) -> None:
        first, last, d_k, d_v, keys, queries, staging = refs
        head_set = jax.lax.axis_index("head_set")

        def load(tile: Tile) -> None:
            where = (tile.row, part(tile.number, TILE), jax.lax.div(head_set, jnp.int32(group // own_heads)))
            keys.load(0, k.at[where], v.at[where])

            @pl.loop(0, own_heads)
            def _(turn: jax.Array) -> None:
                @pl.loop(0, tile.blocks)
                def _(step: jax.Array) -> None:
                    head, places = head_set * own_heads + turn, part(tile.first_block + step, block)
                    matrices = (ref.at[tile.row, places, head] for ref in (q, d_out))
                    vectors = (ref.at[tile.row, head, places] for ref in (lse, expected))
                    queries.load(turn * tile.blocks + step, *matrices, *vectors)

        def compute(tile: Tile, worker: jax.Array) -> None:
            rows = part(tile.number * WORKERS + worker, ROWS)
            mask = Mask(tile, rows, Spans(first, last))
            held = keys.take(0)

            def next_block(turn: jax.Array, step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
                item = turn * tile.blocks + step
                own_k, own_v = _own_rows(held, worker)
                block_q, block_d_out, block_lse, block_expected = queries.take(item)
                weights, d_weights = _recompute(
                    (own_k, block_q), (own_v, block_d_out), mask, step, lambda x: _down(block_lse, x)
                )
                d_scores = weights * (d_weights - _down(block_expected, weights))
                # The fence orders the plain reads of the two vectors before the load that replaces them.
                totals = _add_products(totals, [(d_scores, block_q), (weights, block_d_out)], plgpu.commit_smem)
                queries.free(item)
                return totals

            def next_head(turn: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
                return jax.lax.fori_loop(0, tile.blocks, functools.partial(next_block, turn), totals)

            totals = jax.lax.fori_loop(0, own_heads, next_head, [full((ROWS, size), 0)] * 2)
            pipeline.store(worker, (totals[0] * size**-0.5, staging, d_k.at[tile.row, rows, head_set]))
            pipeline.store(worker, (totals[1], staging, d_v.at[tile.row, rows, head_set]))

        pipeline.specialise(tiles, load, compute)

    keys, queries = Ring.of(1, (TILE, size), (TILE, size)), Ring.of(4, (block, size), (block, size), (block,), (block,))
    scratch = (keys, queries, pipeline.shared(WORKERS, (ROWS, size)))
    grid = (len(tiles), heads // own_heads)
    outputs = [jax.ShapeDtypeStruct((*k.shape[:2], grid[1], size), k.dtype)] * 2
    shares = pipeline.launch(kernel, "attention_dkv", grid, outputs, scratch)(
        q, k, v, d_out, lse, expected, tiles, *spans
    )
    return [x.reshape(*k.shape[:3], -1, size).sum(3) for x in shares]  # over the programs that share a key head


def _own_rows(held: list[Ref], worker: jax.Array) -> list[Ref]:
    """The barrier keeps these addresses inside the loop over blocks. Hoisted out of it, they spill."""
    return [ref.at[part(jax.lax.optimization_barrier(worker), ROWS)] for ref in held]


def _recompute(
    for_scores: tuple[Ref, Ref],
    for_d_weights: tuple[Ref, Ref],
    mask: Mask,
    step: jax.Array,
    lse_like: Callable[[jax.Array], jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """A block's weights and their gradient, each from a pair of [tokens, head_dim] operands. Awaits both products."""
    block, size = for_scores[1].shape
    scale = pipeline.log2_scale(size)

    def products(scores: Ref, d_weights: Ref) -> tuple[jax.Array, jax.Array]:
        for accumulator, (own, streamed) in ((scores, for_scores), (d_weights, for_d_weights)):
            plgpu.wgmma(accumulator, own, streamed.transpose((1, 0)))
        weights = mask.apply(step, finish(scores, later=1), lambda x: jnp.exp2(x * scale - lse_like(x)))
        return weights, finish(d_weights)

    return pl.run_scoped(products, *[plgpu.ACC((ROWS, block), jnp.float32)] * 2)


def _add_products(
    totals: list[jax.Array], pairs: list[tuple[jax.Array, Ref]], meanwhile: Callable[[], None] = lambda: None
) -> list[jax.Array]:
    """Each total plus its pair's product. Awaits them all."""
    rounded = [(left.astype(right.dtype), right) for left, right in pairs]

    def products(accumulators: list[Ref]) -> None:
        for accumulator, pair in zip(accumulators, rounded, strict=True):
            plgpu.wgmma(accumulator, *pair)
        meanwhile()
        finish(accumulators[-1])

    return pl.run_state(products)([plgpu.ACC.init(total) for total in totals])


def _down(per_column: Ref, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(plgpu.load(per_column, layout=plgpu.Layout.WGMMA.reduce(0)), like.shape, [1])
