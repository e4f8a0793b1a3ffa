"""The forward kernel. As in FlashAttention-3, softmax hides behind the products in two ways.

A warpgroup issues one block's scores together with the previous block's values, and takes the softmax of the first
while the second runs. And the two warpgroups issue in turns, so that one's softmax falls in the other's products.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxlm.kernels.hopper import pipeline
from jaxlm.kernels.hopper.pipeline import ROWS, WORKERS, Mask, Ref, Ring, across, finish, full, part
from jaxlm.kernels.hopper.schedule import TILE, Spans, Tile, heads_per_program, schedule

_BLOCK = 128
_NO_SCORE = -1e30  # finite, so that a row that sees nothing in its tile's first block gives no NaN


def forward(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp as [batch, heads, seq]."""
    batch, length, heads, size = q.shape
    tiles = schedule(spans, _BLOCK)
    own_heads = heads_per_program(len(tiles), heads, dividing=heads)
    scale = pipeline.log2_scale(size)

    def kernel(q: Ref, k: Ref, v: Ref, tiles: Ref, first: Ref, last: Ref, out: Ref, lse: Ref, *scratch: Any) -> None:
        queries, keys, values, staged_out, staged_lse, may_issue = scratch

        def load(tile: Tile) -> None:
            pipeline.load_by_query(tile, own_heads, queries, [q], keys, k, values, v)

        def compute(tile: Tile, worker: jax.Array) -> None:
            rows = part(tile.number * WORKERS + worker, ROWS)
            mask = Mask(tile, rows, Spans(first, last))

            # One permit passes to and fro. Both warpgroups issue equally often, and take their operands first.
            def issue(*products: tuple[Ref, Any, Ref]) -> None:
                plgpu.barrier_wait(may_issue.at[worker])
                for product in products:
                    plgpu.wgmma(*product)
                plgpu.barrier_arrive(may_issue.at[1 - worker])

            pl.when(worker == 1)(lambda: plgpu.barrier_arrive(may_issue.at[0]))

            @pl.loop(0, own_heads)
            def _(turn: jax.Array) -> None:
                own_q = queries.take(turn)[0].at[part(worker, ROWS)]
                base = turn * tile.blocks

                def weigh(step: Any, top: jax.Array, total: jax.Array, *alongside: Any) -> Any:
                    """`_softmax` of a block. A product `alongside` is issued with its scores, and left running."""
                    [block_k] = keys.take(base + step)

                    def product(scores: Ref) -> jax.Array:
                        issue((scores, own_q, block_k.transpose((1, 0))), *alongside)
                        return finish(scores, later=len(alongside))

                    scores = pl.run_scoped(product, plgpu.ACC((ROWS, _BLOCK), jnp.float32))
                    keys.free(base + step)
                    return mask.apply(step, scores, lambda scores: _softmax(scores, scale, top, total))

                def next_block(step: jax.Array, carry: Any) -> Any:
                    mixed, previous, top, total = carry
                    [block_v] = values.take(base + step - 1)

                    def overlapped(refs: Any) -> None:
                        accumulator, *results = refs
                        alongside = (accumulator, previous, block_v)
                        for ref, result in zip(results, weigh(step, top, total, alongside), strict=True):
                            ref[...] = result
                        finish(accumulator)

                    state = (plgpu.ACC.init(mixed), full(previous.shape, 0), top, top, total)
                    mixed, weights, fade, top, total = pl.run_state(overlapped)(state)
                    values.free(base + step - 1)
                    return mixed * across(fade, mixed), weights.astype(v.dtype), top, total

                weights, _, top, total = weigh(0, full((ROWS,), _NO_SCORE), full((ROWS,), 0))
                carry = (full((ROWS, size), 0), weights.astype(v.dtype), top, total)
                mixed, weights, top, total = jax.lax.fori_loop(1, tile.blocks, next_block, carry)
                queries.free(turn)

                def last_block(accumulator: Ref) -> None:
                    plgpu.wgmma(accumulator, weights, *values.take(base + tile.blocks - 1))
                    finish(accumulator)

                mixed = pl.run_state(last_block)(plgpu.ACC.init(mixed))
                values.free(base + tile.blocks - 1)
                head = jax.lax.axis_index("head_set") * own_heads + turn
                pipeline.store(
                    worker,
                    (mixed * across(1 / total, mixed), staged_out, out.at[tile.row, rows, head]),
                    (top + jnp.log2(total), staged_lse, lse.at[tile.row, head, rows]),
                )

        pipeline.specialise(tiles, load, compute)

    blocks = Ring.of(256 // size, (_BLOCK, size))  # as many as fit
    staging = (pipeline.shared(WORKERS, (ROWS, size)), pipeline.shared(WORKERS, (ROWS,)))
    scratch = (Ring.of(2, (TILE, size)), blocks, blocks, *staging, plgpu.Barrier(num_barriers=WORKERS))
    outputs = (jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((batch, heads, length), jnp.float32))
    grid = (len(tiles), heads // own_heads)
    return pipeline.launch(kernel, "attention_forward", grid, outputs, scratch)(q, k, v, tiles, *spans)


def _softmax(scores: jax.Array, scale: float, top: jax.Array, total: jax.Array) -> tuple[jax.Array, ...]:
    """A block's weights, how far they fade the earlier ones, and each row's new top score and total weight."""
    new_top = jnp.maximum(top, scores.max(1) * scale)
    weights, fade = jnp.exp2(scores * scale - across(new_top, scores)), jnp.exp2(top - new_top)
    return weights, fade, new_top, total * fade + weights.sum(1)
