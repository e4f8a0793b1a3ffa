"""The written-out gradients against those that JAX derives from the definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.kernels.ops import matmul, normalize, swiglu
from tests.support import assert_trees_close

X, UP, D_OUT = np.random.default_rng(0).normal(0.5, 2, (3, 2, 5, 16)).astype(np.float32)
SCALE, BIAS = np.random.default_rng(1).normal(1, 0.5, (2, 16)).astype(np.float32)


def results(function, *arguments):
    out, backward = jax.vjp(function, *arguments)
    return out, backward(D_OUT.astype(out.dtype))


@pytest.mark.parametrize(("scale", "bias"), [(None, None), (SCALE, None), (SCALE, BIAS)], ids=["bare", "rms", "layer"])
def test_norms(scale, bias):
    def definition(x, scale, bias):
        if bias is not None:
            return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 0.1) * scale + bias
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * (1 if scale is None else scale)

    actual = jax.jit(lambda: results(lambda *arguments: normalize(*arguments, 0.1), X, scale, bias))()
    assert_trees_close(actual, jax.jit(lambda: results(definition, X, scale, bias))(), 1e-5)


def test_swiglu():
    expected = jax.jit(lambda: results(lambda gate, up: gate / (1 + jnp.exp(-gate)) * up, X, UP))()
    assert_trees_close(jax.jit(lambda: results(swiglu, X, UP))(), expected, 1e-5)


def test_in_bfloat16_no_float32_activation_is_kept():
    x = X.astype(jnp.bfloat16)
    kept = jax.eval_shape(lambda: jax.vjp(lambda x, scale: swiglu(normalize(x, scale, None, 0.1), x), x, SCALE)[1])
    assert {leaf.dtype.name for leaf in jax.tree.leaves(kept) if leaf.shape == X.shape} == {"bfloat16"}


@pytest.mark.parametrize("as_on_a_cpu", [True, False])
def test_matmul(as_on_a_cpu, monkeypatch):
    monkeypatch.setattr("jaxlm.kernels.ops.tracing_for_cpu", lambda: as_on_a_cpu)
    random = np.random.default_rng(0)
    x, kernel, d_out = (random.standard_normal(shape, np.float32) for shape in ((2, 3, 4), (4, 5), (2, 3, 5)))
    d_x, d_kernel = jax.vjp(matmul, x, kernel)[1](d_out)
    np.testing.assert_allclose(d_x, d_out @ kernel.T, atol=1e-5)
    np.testing.assert_allclose(d_kernel, np.einsum("bsi,bso->io", x, d_out), atol=1e-5)
