"""FP8 and int8 matmuls against NumPy, in the types that an accelerator gets. A CPU's mesh would widen them first."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxlm import MeshConfig
from jaxlm.errors import InputError
from jaxlm.kernels import quantized_matmul
from jaxlm.kernels.quantized_matmul import QUANTIZED_MATMULS, check_support
from jaxlm.parallel.sharding import build_mesh, jit_on
from jaxlm.training.estimates import CHIPS

pytestmark = pytest.mark.smoke


@pytest.fixture
def results(monkeypatch):
    monkeypatch.setattr(quantized_matmul, "tracing_for_cpu", lambda: False)

    def run(kind, x, kernel, d_out, devices=1):
        def both_ways(x, kernel, d_out):
            out, backward = jax.vjp(QUANTIZED_MATMULS[kind], x, kernel)
            return out, *backward(d_out)

        mesh = build_mesh(MeshConfig(), jax.devices()[:devices])
        return [np.float64(each) for each in jit_on(mesh, both_ways)(x, kernel, d_out)]

    return run


def operands(dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in ((4, 16, 32), (32, 48), (4, 16, 48))]


def exact(x, kernel, d_out):
    x, kernel, d_out = map(np.float64, (x, kernel, d_out))
    return x @ kernel, d_out @ kernel.T, np.einsum("bsi,bso->io", x, d_out)


def errors(actual, expected):
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual, expected, strict=True)]


def test_fp8_is_e4m3_forward_and_e5m2_for_gradients_with_a_scale_for_each_tensor(results):
    def rounded(x, kind):
        most = float(ml_dtypes.finfo(kind).max)
        scale = np.float32((np.abs(x).max() / most).astype(ml_dtypes.bfloat16))
        return np.clip(x / scale, -most, most).astype(kind).astype(np.float32) * scale

    x, kernel, d_out = operands()
    kinds = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
    actual = results("fp8", x, kernel, d_out)
    assert max(errors(actual, exact(*map(rounded, (x, kernel, d_out), kinds)))) < 1e-6
    assert all(0.02 < error < 0.08 for error in errors(actual, exact(x, kernel, d_out)))


@pytest.mark.parametrize("devices", [1, 4])
def test_int8_has_a_scale_for_each_vector(results, devices):
    x, kernel, d_out = operands()
    assert all(
        0.003 < error < 0.012 for error in errors(results("int8", x, kernel, d_out, devices), exact(x, kernel, d_out))
    )
    x[0, 0] *= 1e6  # with one scale for the tensor, every other token would become 0
    assert errors([results("int8", x, kernel, d_out, devices)[0][1:]], [x[1:] @ kernel])[0] < 0.012


def test_an_int8_sum_over_many_tokens_does_not_overflow(results):
    ones = np.ones((1, 200_000, 2), np.float32)
    np.testing.assert_allclose(results("int8", ones, np.ones((2, 2), np.float32), ones)[2], 200_000, rtol=0.01)


@pytest.mark.parametrize("kind", QUANTIZED_MATMULS)
@pytest.mark.parametrize(("dtype", "outlier"), [(jnp.float32, 3e18), (jnp.bfloat16, 3e18), (jnp.float16, 120)])
def test_an_outlier_never_becomes_nan_and_an_infinity_is_not_hidden(results, kind, dtype, outlier):
    """Each operand has one in turn, at every magnitude within a factor of 2, since the scale is rounded."""
    step = jax.jit(
        lambda *inputs: (lambda out, back: (out, *back(inputs[2])))(*jax.vjp(QUANTIZED_MATMULS[kind], *inputs[:2]))
    )
    with jax.set_mesh(build_mesh(MeshConfig(), jax.devices()[:1])):
        for which in range(3):
            for value in [*np.linspace(outlier, 2 * outlier, 9), 0, np.inf]:
                inputs = operands(dtype)
                inputs[which] *= value != 0
                inputs[which].flat[5] = value
                is_finite = all(np.isfinite(np.float32(each)).all() for each in step(*inputs))
                assert is_finite == np.isfinite(value), (which, value)


def test_a_device_that_gains_nothing_is_refused_by_name():
    def takes(device):
        for kind in QUANTIZED_MATMULS:
            try:
                check_support(kind, device)
                yield kind
            except InputError as error:
                assert f"the {device.device_kind} has no faster {kind} matmul" in str(error)  # noqa: PT017

    v100 = SimpleNamespace(platform="gpu", device_kind="Tesla V100", compute_capability="7.0")
    devices = CHIPS | {"v100": v100, "v4": SimpleNamespace(platform="tpu", device_kind="TPU v4")}
    assert {name: " ".join(takes(device)) for name, device in devices.items()} == {
        **dict.fromkeys(["v5e", "v5p", "v6e", "a100", "a100_40gb"], "int8"),
        **dict.fromkeys(["h100", "h200", "b200", "l4", "rtx4090"], "fp8 int8"),
        **dict.fromkeys(["v100", "v4"], ""),
    }
