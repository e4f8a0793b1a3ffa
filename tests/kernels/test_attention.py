import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.errors import InputError
from jaxlm.kernels import selection
from jaxlm.kernels.attention import AttentionSpec, reference
from jaxlm.kernels.attention_pallas import splash_attention, splash_block_size
from jaxlm.kernels.attention_xla import xla_attention


def inputs(length, packed, head_dim=16):
    random = np.random.default_rng(length)
    q, k, v, d_out = (random.standard_normal((2, length, heads, head_dim), np.float32) for heads in (4, 2, 2, 4))
    segments = np.cumsum(random.random((2, length)) < 2 / length, axis=1, dtype=np.int32)
    return q, k, v, d_out, segments if packed else None


def stock(q, k, v, segments, spec):
    mask = None if segments is None else (segments[:, :, None] == segments[:, None, :])[:, None]
    reach = (spec.window - 1, 0) if spec.window else None
    return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=spec.scale, is_causal=True, local_window_size=reach)


def assert_matches_stock(kernel, length, packed, window, head_dim=16, scale=None):
    @functools.partial(jax.jit, static_argnums=0)
    def results(function, q, k, v, d_out, segments):
        out, backward = jax.vjp(lambda *qkv: function(*qkv, segments, AttentionSpec(window, scale)), q, k, v)
        return out, *backward(d_out)

    arrays = inputs(length, packed, head_dim)
    for actual, expected in zip(results(kernel, *arrays), results(stock, *arrays), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=2e-5)


def test_the_reference_matches_jaxs_own():
    assert_matches_stock(reference, 50, True, 7)


@pytest.mark.parametrize(
    ("length", "block", "packed", "window"),
    [
        (512, 64, True, 128),
        (100, 16, False, 0),
        (100, 16, True, 0),
        (301, 256, False, 0),
        (100, 32, True, 0),
        (96, 32, False, 34),
        (33, 64, True, 1),
    ],
)
def test_xla(length, block, packed, window):
    assert_matches_stock(functools.partial(xla_attention, block=block), length, packed, window)


@pytest.mark.parametrize(("length", "packed", "window"), [(512, True, 128), (300, False, 0)])
def test_splash_in_the_interpreter(length, packed, window):
    assert_matches_stock(functools.partial(splash_attention, interpret=True), length, packed, window, head_dim=64)


@pytest.mark.parametrize(
    "kernel",
    [reference, xla_attention, functools.partial(splash_attention, interpret=True)],
    ids=["reference", "xla", "splash"],
)
def test_a_scale_replaces_the_default(kernel):
    assert_matches_stock(kernel, 40, True, 9, head_dim=64, scale=0.05)


def test_xla_memory_is_linear_in_the_length():
    def scratch_bytes(length):
        x, segments = (
            jax.ShapeDtypeStruct((1, length, 2, 32), jnp.float32),
            jax.ShapeDtypeStruct((1, length), jnp.int32),
        )
        gradient = jax.grad(
            lambda q, k, v, segments: xla_attention(q, k, v, segments, AttentionSpec()).sum(), (0, 1, 2)
        )
        return jax.jit(gradient).lower(x, x, x, segments).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(16384) < 4.5 * scratch_bytes(4096)


WORKLOAD = selection.Workload(length=32, group=2, head_dim=8, dtype=jnp.float32, windows=[8], packed=True)


def refuses(*_):
    raise NotImplementedError("no such shape")


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda q, k, v, segments, spec: reference(q, k, v, None, spec), "output is off"),
        (lambda q, k, v, segments, spec: reference(q, k, v, segments, AttentionSpec(spec.window + 1)), "output is off"),
        (lambda q, k, v, *rest: reference(q, jax.lax.stop_gradient(k), v, *rest), "dk is off"),
        (lambda *arguments: reference(*arguments) * jnp.nan, "output is off by nan"),
        (refuses, "no such shape"),
    ],
)
def test_a_wrong_kernel_is_passed_over_by_auto_and_refused_by_name(monkeypatch, caplog, kernel, fault):
    monkeypatch.setitem(selection.KERNELS, "cudnn", kernel)
    with caplog.at_level(logging.WARNING):
        assert selection.choose_kernel(selection.candidates("auto", "gpu"), WORKLOAD, jax.devices()[0]) == "xla"
    assert fault in caplog.text
    with pytest.raises(InputError, match=f"cudnn attention kernel failed.*{fault}"):
        selection.choose_kernel(selection.candidates("cudnn", "gpu"), WORKLOAD, jax.devices()[0])


def test_a_kernel_for_another_device_is_refused():
    with pytest.raises(InputError, match="pallas does not run on a CPU"):
        selection.candidates("pallas", "cpu")


@pytest.mark.parametrize(
    ("generation", "length", "head_dim", "window", "block"),
    [
        *[(5, 8192, 128, 0, 512), (6, 8192, 128, 0, 1024), (7, 8192, 128, 4096, 1024)],
        *[(6, 2048, 64, 0, 512), (6, 8192, 256, 0, 512), (6, 8192, 128, 1024, 512)],
        *[(5, 100, 64, 0, 128), (5, 640, 64, 0, 384), (5, 2176, 64, 0, 512)],
    ],
)
def test_splash_block_sizes(generation, length, head_dim, window, block):
    assert splash_block_size(generation, length, head_dim, window) == block
