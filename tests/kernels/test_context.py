"""Context parallelism: each kernel on rows that are split over devices, against JAX's own attention on whole rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import MeshConfig, _compat
from jaxlm.errors import InputError
from jaxlm.kernels import selection
from jaxlm.kernels.attention import AttentionSpec, attend, reference
from jaxlm.kernels.attention_cudnn import cudnn_attention
from jaxlm.kernels.attention_pallas import splash_attention
from jaxlm.kernels.attention_xla import xla_attention
from jaxlm.parallel.sharding import build_mesh, jit_on
from tests.kernels.test_attention import stock
from tests.kernels.test_cudnn import stand_in

exhaustive = pytest.mark.exhaustive
SPLASH = functools.partial(splash_attention, interpret=True)


def assert_matches_one_device(kernel, context, length, packed, window, head_dim=8, whole=stock, **options):
    """With one key head, and so more shards than key heads. A document ends at a chunk's edge, and others inside."""
    random, places = np.random.default_rng(0), np.arange(length)
    q, k, v, d_out = (random.standard_normal((2, length, heads, head_dim), np.float32) for heads in (2, 1, 1, 2))
    ends = np.array([[0.07, 0.5, 0.55], [0.3, 0.31, 0.97]]) * length
    segments = np.int32([np.digitize(places, each) ^ 3 for each in ends]) if packed else None
    sinks = [np.float32([0.5, 2])] if options.pop("sinks", False) else []
    spec, mesh = AttentionSpec(window, **options), build_mesh(MeshConfig(context=context), jax.devices()[:context])

    def results(function, *inputs):
        out, backward = jax.vjp(lambda q, k, v, *sinks: function(q, k, v, segments, spec, *sinks), *inputs)
        return out, *backward(d_out)

    actual = jit_on(mesh, functools.partial(results, functools.partial(attend, kernel)))(q, k, v, *sinks)
    for got, wanted in zip(actual, jax.jit(functools.partial(results, whole))(q, k, v, *sinks), strict=True):
        print(f"{np.abs(got - wanted).max():.1e}", end=" ")
        np.testing.assert_allclose(got, wanted, atol=1e-5, rtol=1e-5 * bool(sinks))


@pytest.mark.parametrize(("context", "length", "packed", "window"), [(2, 100, False, 0), (4, 200, True, 40)])
def test_xla(context, length, packed, window):
    assert_matches_one_device(functools.partial(xla_attention, block=8), context, length, packed, window)


@pytest.mark.parametrize("kernel", [xla_attention, pytest.param(SPLASH, marks=exhaustive)], ids=["xla", "splash"])
def test_a_soft_cap_and_sinks(kernel):
    assert_matches_one_device(kernel, 2, 24, True, 0, whole=reference, soft_cap=1.5, sinks=True)


@pytest.mark.parametrize(
    ("context", "length", "packed", "window"),
    [
        pytest.param(4, 1040, True, 200, marks=pytest.mark.slow),
        pytest.param(2, 512, False, 0, marks=pytest.mark.slow),
        pytest.param(2, 2400, True, 0, marks=exhaustive),
        pytest.param(4, 1024, False, 3, marks=exhaustive),
    ],
)
def test_splash_in_the_interpreter(context, length, packed, window):
    assert_matches_one_device(SPLASH, context, length, packed, window, head_dim=64)


@pytest.fixture
def cudnn_on_a_cpu(monkeypatch):
    """The textbook's forward and backward passes, with NaN wherever cuDNN promises nothing."""

    def scores(q, k, mask, lengths, scale):
        queries, keys = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
        seen = keys <= queries
        if lengths:
            seen = (queries < lengths[0][:, None, None, None]) & (keys < lengths[1][:, None, None, None])
        seen &= True if mask is None else mask
        return jnp.where(seen, scale * jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]), -jnp.inf)

    def spoiled(x, lengths, which):
        is_known = jnp.arange(x.shape[1]) < lengths[which][:, None] if lengths else jnp.ones(x.shape[:2], bool)
        is_known &= (jnp.stack(lengths) > 0).all() if lengths else True
        return jnp.where(is_known[..., None, None], x, jnp.nan)

    def forward(q, kv, mask, lengths, scale):
        logits = scores(q, kv[0], mask, lengths, scale)
        out = jnp.einsum("bhqk,bkd->bqhd", jax.nn.softmax(logits), kv[1][:, :, 0])
        return spoiled(out, lengths, 0), spoiled(jax.nn.logsumexp(logits, -1).mT[..., None], lengths, 0)[..., 0].mT

    def backward(q, kv, mask, lengths, scale, lse, out, d_out):
        (k, v), weights = (x[:, :, 0] for x in kv), jnp.exp(scores(q, kv[0], mask, lengths, scale) - lse[..., None])
        d_scores = scale * weights * (jnp.einsum("bqhd,bkd->bhqk", d_out, v) - (d_out * out).sum(-1).mT[..., None])
        d_kv = (jnp.einsum("bhqk,bqhd->bkd", *pair)[:, :, None] for pair in ((d_scores, q), (weights, d_out)))
        return spoiled(jnp.einsum("bhqk,bkd->bqhd", d_scores, k), lengths, 0), *(spoiled(x, lengths, 1) for x in d_kv)

    monkeypatch.setattr(_compat, "cudnn_forward", forward)
    monkeypatch.setattr(_compat, "cudnn_backward", backward)
    monkeypatch.setattr("jax._src.nn.functions.cudnn_dot_product_attention", stand_in)
    monkeypatch.setattr("tests.kernels.test_cudnn.combine_bias_and_mask", lambda _, mask, dtype: as_bias(mask))


def as_bias(mask):
    return None if mask is None else jnp.where(mask, 0.0, -1e30)


@pytest.mark.parametrize(("context", "packed", "window"), [(2, False, 0), (4, True, 0), (4, True, 14)])
def test_cudnn_s_calls_add_up(cudnn_on_a_cpu, context, packed, window):
    assert_matches_one_device(cudnn_attention, context, 48, packed, window, scale=0.5)


def test_the_start_up_check_sees_that_cudnn_cannot_mask_an_odd_chunk(cudnn_on_a_cpu):
    workload = selection.Workload(4 * 1001, 2, 8, jnp.float32, [0], packed=True, context=2)
    with pytest.raises(InputError, match="cuDNN masks only chunks of an even length"):
        selection.choose_kernel(["cudnn"], workload, jax.devices()[0])


def test_every_device_has_the_same_number_of_scores():
    mesh = build_mesh(MeshConfig(context=4), jax.devices()[:4])

    def count_scores(q, k, v, segments, spec, sinks, start):
        own = spec.visible(start + jnp.arange(q.shape[1]), jnp.arange(k.shape[1])).sum()
        return jnp.zeros_like(q).at[0, 0, 0].set(own * (jnp.arange(4) == jax.lax.axis_index("context")))

    x = np.zeros((1, 64, 1, 4), np.float32)
    counts = jit_on(mesh, lambda x: attend(count_scores, x, x, x, None, AttentionSpec()).sum((0, 1, 2)))(x)
    assert counts.tolist() == [64 * 65 / 2 / 4] * 4


def test_the_start_up_check_covers_chunks(monkeypatch):
    monkeypatch.setitem(selection.KERNELS, "cudnn", lambda *arguments, start=None: reference(*arguments))
    workload, device = selection.Workload(32, 2, 8, jnp.float32, [0], packed=True), jax.devices()[0]
    assert selection.choose_kernel(["cudnn"], workload, device) == "cudnn"
    with pytest.raises(InputError, match="output is off"):
        selection.choose_kernel(["cudnn"], workload._replace(context=2), device)
