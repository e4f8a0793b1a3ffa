import jax
import numpy as np
import pytest

from jaxlm.kernels.matmul import matmul


@pytest.mark.parametrize("as_on_a_cpu", [True, False])
def test_gradients_match_numpy(as_on_a_cpu, monkeypatch):
    monkeypatch.setattr("jaxlm.kernels.matmul.tracing_for_cpu", lambda: as_on_a_cpu)
    random = np.random.default_rng(0)
    x, kernel, d_out = (random.standard_normal(shape, np.float32) for shape in ((2, 3, 4), (4, 5), (2, 3, 5)))
    d_x, d_kernel = jax.vjp(matmul, x, kernel)[1](d_out)
    np.testing.assert_allclose(d_x, d_out @ kernel.T, atol=1e-5)
    np.testing.assert_allclose(d_kernel, np.einsum("bsi,bso->io", x, d_out), atol=1e-5)
