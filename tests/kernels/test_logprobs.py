import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlm import MeshConfig
from jaxlm.kernels.logprobs import token_losses, weighted_loss
from jaxlm.parallel.sharding import build_mesh, jit_on


@pytest.mark.parametrize("as_on_a_cpu", [True, False])
@pytest.mark.parametrize(("sizes", "vocab", "z"), [((1, 1, 1), 50, 0.0), ((2, 2, 2), 50, 0.0), ((1, 2, 4), 51, 0.01)])
def test_loss_and_gradients_match_optax(sizes, vocab, z, as_on_a_cpu, monkeypatch):
    monkeypatch.setattr("jaxlm.kernels.logprobs.tracing_for_cpu", lambda: as_on_a_cpu)
    data, fsdp, tensor = sizes
    mesh = build_mesh(MeshConfig(data=data, fsdp=fsdp, tensor=tensor), jax.devices()[: data * fsdp * tensor])
    random = np.random.default_rng(0)
    hidden, head = 10 * random.standard_normal((4, 13, 16), np.float32), random.standard_normal((vocab, 16), np.float32)
    targets, weights = np.arange(52).reshape(4, 13) % vocab, random.random((4, 13), np.float32)

    def plain(hidden, head):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ head.T, targets)

    def with_z_loss(hidden, head):
        return plain(hidden, head) + z * jax.nn.logsumexp(hidden @ head.T, axis=-1) ** 2

    np.testing.assert_allclose(jit_on(mesh, token_losses)(hidden, head, targets), plain(hidden, head), atol=1e-4)
    fused = jax.value_and_grad(lambda *x: 3 * weighted_loss(*x, targets, weights, z), (0, 1))
    gradients = jax.grad(lambda *x: 3 * (with_z_loss(*x) * weights).sum(), (0, 1))(hidden, head)
    actual, expected = jit_on(mesh, fused)(hidden, head), (3 * (plain(hidden, head) * weights).sum(), gradients)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3), actual, expected)


@pytest.mark.parametrize("tensor", [1, 4])
def test_the_full_logits_never_exist(tensor):
    rows, length, vocab = 8, 8192, 65536
    mesh = build_mesh(MeshConfig(tensor=tensor), jax.devices()[:tensor])
    shapes = [((rows, length, 16), jnp.float32), ((vocab, 16), jnp.float32), ((rows, length), jnp.int32)]
    arguments = [jax.ShapeDtypeStruct(*shape) for shape in [*shapes, ((rows, length), jnp.float32)]]
    compiled = jit_on(mesh, jax.grad(weighted_loss, (0, 1))).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * rows * length * vocab / tensor / 2
