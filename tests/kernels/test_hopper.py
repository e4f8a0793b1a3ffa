"""The Hopper kernel, in the interpreter. Only the newest jax's can run it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.kernels.attention import AttentionSpec, reference
from jaxlm.kernels.attention_pallas import hopper_attention
from jaxlm.kernels.hopper import schedule
from jaxlm.kernels.selection import _in_chunks
from tests.kernels.interpreter import interpreted


def documents(random, rows, length, count):
    """Segments as the data gives them, from 1 and then 0 for padding. No boundary is at a block's edge."""
    boundaries = random.choice([place for place in range(length) if place % 64], (count, rows, 1), replace=False)
    return (1 + (np.arange(length) >= boundaries).sum(0, np.int32)) % (count + 1)


@pytest.mark.parametrize(
    ("block", "window", "count", "start"),
    [(128, 0, 0, None), (64, 300, 0, None), (128, 0, 3, None), (64, 129, 9, None), (64, 0, 3, 384), (64, 200, 0, 450)],
)
def test_the_schedule_has_exactly_the_blocks_that_the_mask_leaves(block, window, count, start):
    rows, length = 6, 1024
    segments = documents(np.random.default_rng(count), rows, length, count)
    if count:
        segments[0] = np.arange(length) // 256  # boundaries at the blocks' edges too
    behind = np.arange(length)[:, None] - np.arange(length)
    mask = (behind >= 0) & (behind < (window or length)) & (segments[:, :, None] == segments[:, None, :])
    mask = mask if start is None else mask[:, start : start + 256]

    @jax.jit
    def schedules(segments):
        return [
            schedule.schedule(spans, block) for spans in schedule.spans((rows, length), segments, window, start, 256)
        ]

    for lines, pairs in zip(schedules(segments if count else None), (mask, mask.swapaxes(1, 2)), strict=True):
        tiles = [schedule.Tile(*line) for line in lines.tolist()]
        assert sorted((tile.row, tile.number) for tile in tiles) == list(
            np.ndindex(rows, pairs.shape[1] // schedule.TILE)
        )
        assert [tile.blocks for tile in tiles] == sorted((tile.blocks for tile in tiles), reverse=True)
        for tile in tiles:
            blocks = pairs[tile.row].reshape(-1, schedule.TILE, pairs.shape[2] // block, block)[tile.number]
            some, every = (np.flatnonzero(reduce(blocks, (0, 2))).tolist() for reduce in (np.any, np.all))
            assert tile.blocks >= 0
            assert some == list(range(tile.first_block, tile.first_block + tile.blocks))
            assert every == list(range(tile.whole_from, tile.whole_to))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "length", "heads", "kv_heads", "head_dim", "window", "count", "programs"),
    [
        pytest.param(1, 640, 3, 1, 64, 0, 0, 1, id="causal, three heads to a program", marks=pytest.mark.exhaustive),
        pytest.param(2, 512, 2, 2, 128, 0, 2, 1, id="packed, two key heads to a program", marks=pytest.mark.exhaustive),
        pytest.param(1, 600, 4, 1, 128, 300, 1, 10, id="packed, windowed, padded, two programs to a group"),
        pytest.param(
            1,
            512,
            2,
            2,
            64,
            50,
            6,
            512,
            id="short documents and window, a head to a program",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_output_and_gradients(monkeypatch, rows, length, heads, kv_heads, head_dim, window, count, programs):
    monkeypatch.setattr(schedule, "_ENOUGH_PROGRAMS", programs)
    random = np.random.default_rng(length + head_dim)
    arrays = [
        random.standard_normal((rows, length, each, head_dim)).astype(jnp.bfloat16)
        for each in (heads, kv_heads, kv_heads, heads)
    ]
    segments = documents(random, rows, length, count) if count else None

    def results(kernel, q, k, v, d_out):
        out, backward = jax.vjp(lambda *qkv: kernel(*qkv, segments, AttentionSpec(window)), q, k, v)
        return out, *backward(d_out)

    run = jax.jit(results, static_argnums=0)
    with interpreted():
        actual = [np.asarray(x, np.float32) for x in run(hopper_attention, *arrays)]
    for got, wanted in zip(actual, run(reference, *(x.astype(np.float32) for x in arrays)), strict=True):
        error, size = (np.linalg.norm(x, axis=-1) for x in (got - wanted, wanted))
        print(f"{np.linalg.norm(error) / np.linalg.norm(size):.2%}", end=" ")
        assert np.linalg.norm(error) < 0.005 * np.linalg.norm(size)  # bfloat16 rounds by up to 0.4%
        assert (error < 0.02 * (size + size.mean())).all()  # and no single token is off


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chunks", "length", "window", "count"),
    [(4, 600, 0, 2), pytest.param(8, 1024, 200, 0, marks=pytest.mark.exhaustive)],
)
def test_the_chunks_of_context_parallelism_give_what_the_whole_row_does(chunks, length, window, count):
    """In bfloat16, as the kernel must. A key's gradient is rounded once for each chunk."""
    random, spec = np.random.default_rng(0), AttentionSpec(window)
    q, k, v, d_out = (random.standard_normal((1, length, each, 64)).astype(jnp.bfloat16) for each in (2, 1, 1, 2))
    segments = documents(random, 1, length, count) if count else None

    def results(kernel, q, k, v, d_out):
        out, backward = jax.vjp(lambda *qkv: kernel(*qkv, segments, spec), q, k, v)
        return out, *backward(d_out)

    with interpreted():
        in_chunks = functools.partial(_in_chunks, hopper_attention, chunks)
        actual = [np.asarray(x, np.float32) for x in jax.jit(results, static_argnums=0)(in_chunks, q, k, v, d_out)]
    for got, wanted in zip(actual, results(reference, *map(np.float32, (q, k, v, d_out))), strict=True):
        error, size = (np.linalg.norm(x, axis=-1) for x in (got - wanted, wanted))
        print(f"{np.linalg.norm(error) / np.linalg.norm(size):.2%}", end=" ")
        assert np.linalg.norm(error) < 0.005 * np.linalg.norm(size)
        assert (error < 0.02 * (size + size.mean())).all()


def test_a_scale_reaches_the_kernels_through_the_queries(monkeypatch):
    def stand_in(q, k, v, segments, start, window):  # which, like them, knows only the default scale
        return reference(q, k, v, segments, AttentionSpec(window))

    monkeypatch.setattr("jaxlm.kernels.attention_pallas._hopper", stand_in)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 20, 2, 64)).astype(jnp.bfloat16)
    expected = jax.nn.dot_product_attention(*(np.float32(x) for x in (q, k, v)), scale=0.03, is_causal=True)
    np.testing.assert_allclose(
        np.float32(hopper_attention(q, k, v, None, AttentionSpec(scale=0.03))), expected, atol=0.02
    )


def skips_the_wait(monkeypatch, pipeline):
    monkeypatch.setattr(pipeline.Ring, "take", lambda ring, item: [x.at[ring._slot(item)] for x in ring.buffers])


def frees_early(monkeypatch, pipeline):
    take, free = pipeline.Ring.take, pipeline.Ring.free
    monkeypatch.setattr(pipeline.Ring, "take", lambda ring, item: (take(ring, item), free(ring, item))[0])
    monkeypatch.setattr(pipeline.Ring, "free", lambda ring, item: None)


@pytest.mark.slow
@pytest.mark.parametrize("mistake", [skips_the_wait, pytest.param(frees_early, marks=pytest.mark.exhaustive)])
def test_a_misplaced_barrier_would_be_noticed(monkeypatch, mistake):
    from jaxlm.kernels.hopper import pipeline

    mistake(monkeypatch, pipeline)
    x = jnp.ones((1, 640, 1, 64), jnp.bfloat16)
    with interpreted(), pytest.raises(Exception, match="RACE DETECTED"):
        jax.jit(lambda x: hopper_attention(x, x, x, None, AttentionSpec()))(x).block_until_ready()
