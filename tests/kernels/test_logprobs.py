import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlm import MeshConfig
from jaxlm.kernels.logprobs import Divergence, token_logprobs, token_losses, weighted_divergence, weighted_loss
from jaxlm.parallel.sharding import MESH_AXES, build_mesh, jit_on, sharding


def mesh_of(data=1, fsdp=1, tensor=1):
    return build_mesh(MeshConfig(data=data, fsdp=fsdp, tensor=tensor), jax.devices()[: data * fsdp * tensor])


def plain_logprobs(hidden, head, targets):
    return jnp.take_along_axis(jax.nn.log_softmax(hidden @ head.T), targets[..., None], -1)[..., 0]


def random_inputs(vocab, seq=13):
    """Hidden states, a head, targets that cover the vocabulary, and a cotangent of either sign."""
    random = np.random.default_rng(0)
    hidden, head = random.standard_normal((4, seq, 16), np.float32), random.standard_normal((vocab, 16), np.float32)
    return hidden, head, np.arange(4 * seq).reshape(4, seq) % vocab, random.standard_normal((4, seq), np.float32)


def value_and_gradients(logprobs, hidden, head, targets, cotangent):
    value, backward = jax.vjp(lambda *x: logprobs(*x, targets), hidden, head)
    return value, *backward(cotangent)


def assert_near_plain_softmax(actual, inputs, tolerance):
    """The largest error of the value and of each gradient, relative to its largest entry."""
    expected = value_and_gradients(plain_logprobs, *inputs)
    errors = [float(abs(np.float32(a) - b).max() / abs(b).max()) for a, b in zip(actual, expected, strict=True)]
    print(f"relative errors: {errors}")
    assert all(error < tolerance for error in errors)  # `max` would pass over a NaN


@pytest.mark.parametrize(
    ("sizes", "vocab", "as_on_a_cpu"),
    [
        ({}, 50, True),
        ({}, 50, False),
        ({"tensor": 4}, 48, True),
        ({"tensor": 4}, 51, False),
        ({"fsdp": 4}, 50, True),
        ({"data": 4}, 50, True),
        ({"data": 2, "fsdp": 2, "tensor": 2}, 51, True),
    ],
    ids=str,
)
def test_token_logprobs_and_its_gradients_match_a_plain_softmax(sizes, vocab, as_on_a_cpu, monkeypatch):
    monkeypatch.setattr("jaxlm.kernels.logprobs.tracing_for_cpu", lambda: as_on_a_cpu)
    inputs = random_inputs(vocab)
    actual = jit_on(mesh_of(**sizes), functools.partial(value_and_gradients, token_logprobs))(*inputs)
    assert_near_plain_softmax(actual, inputs, 2e-6)


def test_a_soft_cap_reaches_both_losses_and_their_gradients():
    hidden, head, targets, weights = random_inputs(51)

    def plain(hidden, head):
        logits = 3 * jnp.tanh(hidden @ head.T / 3)
        return (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()

    losses = (
        plain,
        lambda *x: weighted_loss(*x, targets, weights, soft_cap=3.0),
        lambda *x: -(token_logprobs(*x, targets, 3.0) * weights).sum(),
    )
    each = jit_on(mesh_of(tensor=2), lambda *x: [jax.value_and_grad(loss, (0, 1))(*x) for loss in losses])
    expected, *results = map(jax.tree.leaves, each(hidden, head))
    for result in results:
        for actual, wanted in zip(result, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=2e-5)


def test_token_logprobs_inside_each_replicas_shard_map():
    rows, whole = jax.P("data"), jax.P()

    def on_each_replica(*inputs):
        value, d_hidden, d_head = value_and_gradients(token_logprobs, *inputs)
        return value, d_hidden, jax.lax.psum(d_head, "data")

    specs = {"in_specs": (rows, whole, rows, rows), "out_specs": (rows, rows, whole)}
    mapped, inputs = jax.shard_map(on_each_replica, axis_names={"data"}, check_vma=False, **specs), random_inputs(51)
    assert_near_plain_softmax(jit_on(mesh_of(2, 2, 2), mapped)(*inputs), inputs, 2e-6)


@pytest.mark.parametrize(("batch", "seq"), [("fsdp", "data"), ("data", "fsdp")])
def test_the_heads_gradient_is_summed_over_a_sharded_sequence(batch, seq, monkeypatch):
    mesh, inputs = mesh_of(2, 2, 2), random_inputs(51, seq=14)
    monkeypatch.setitem(MESH_AXES, "batch", (batch,))
    monkeypatch.setitem(MESH_AXES, "seq", (seq,))
    actual = jit_on(mesh, functools.partial(value_and_gradients, token_logprobs))(*inputs)
    assert_near_plain_softmax(actual, inputs, 2e-6)


@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "tensor": 2}], ids=str)
def test_token_logprobs_in_bfloat16(sizes):
    hidden, head, *rest = random_inputs(51)
    hidden, head = hidden.astype(jnp.bfloat16), np.float32(head.astype(jnp.bfloat16))  # as mixed precision has them
    actual = jit_on(mesh_of(**sizes), functools.partial(value_and_gradients, token_logprobs))(hidden, head, *rest)
    assert [x.dtype.name for x in actual] == ["float32", "bfloat16", "float32"]
    assert_near_plain_softmax(actual, (np.float32(hidden), head, *rest), 0.01)


@pytest.mark.parametrize("as_on_a_cpu", [True, False])
@pytest.mark.parametrize(("sizes", "vocab", "z"), [((1, 1, 1), 50, 0.0), ((2, 2, 2), 50, 0.0), ((1, 2, 4), 51, 0.01)])
def test_the_weighted_loss_and_its_gradients_match_optax(sizes, vocab, z, as_on_a_cpu, monkeypatch):
    monkeypatch.setattr("jaxlm.kernels.logprobs.tracing_for_cpu", lambda: as_on_a_cpu)
    mesh, random = mesh_of(*sizes), np.random.default_rng(0)
    hidden, head = 10 * random.standard_normal((4, 13, 16), np.float32), random.standard_normal((vocab, 16), np.float32)
    targets, weights = np.arange(52).reshape(4, 13) % vocab, random.random((4, 13), np.float32)

    def plain(hidden, head):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ head.T, targets)

    def with_z_loss(hidden, head):
        return plain(hidden, head) + z * jax.nn.logsumexp(hidden @ head.T, axis=-1) ** 2

    losses = plain(hidden, head)
    np.testing.assert_allclose(jit_on(mesh, token_losses)(hidden, head, targets), losses, atol=1e-4)
    fused = jax.value_and_grad(lambda x, head, weights: 3 * weighted_loss(x, head, targets, weights, z), (0, 1, 2))
    gradients = jax.grad(lambda *x: 3 * (with_z_loss(*x) * weights).sum(), (0, 1))(hidden, head)
    actual, expected = (
        jit_on(mesh, fused)(hidden, head, weights),
        (3 * (losses * weights).sum(), (*gradients, 3 * losses)),
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3), actual, expected)


@pytest.mark.parametrize("tensor", [1, 4])
@pytest.mark.parametrize(
    ("length", "vocab", "limit"),
    [(256, 8192, 0.5), (8192, 65536, 0.15)],
    ids=["the fewest chunks", "the largest chunks"],
)
def test_the_full_logits_never_exist(length, vocab, limit, tensor):
    """A device's temporary memory stays under `limit` times its share of the float32 logits."""
    mesh, rows = mesh_of(tensor=tensor), 8
    hidden, targets, weights = (
        jax.ShapeDtypeStruct((rows, length, *rest), dtype)
        for rest, dtype in [((16,), jnp.float32), ((), jnp.int32), ((), jnp.float32)]
    )
    head = jax.ShapeDtypeStruct((vocab, 16), jnp.float32, sharding=sharding(mesh, (vocab, 16), ("vocab", "width")))

    def share_of_the_logits(function):
        size = (
            jit_on(mesh, function).lower(hidden, head, targets, weights).compile().memory_analysis().temp_size_in_bytes
        )
        print(f"{size:,} bytes")
        return size / (4 * rows * length * vocab / tensor)

    assert share_of_the_logits(jax.grad(weighted_loss, (0, 1))) < limit
    assert share_of_the_logits(functools.partial(value_and_gradients, token_logprobs)) < limit
    assert share_of_the_logits(functools.partial(value_and_gradients, plain_logprobs)) >= 1


@pytest.mark.parametrize(("is_reverse", "teacher_vocab"), [(False, 30), (True, 30), (True, 45)])
def test_the_divergence_with_soft_caps_and_heads_of_two_sizes_is_the_plain_formula(is_reverse, teacher_vocab):
    random, how = np.random.default_rng(0), Divergence(is_reverse, 1.5, 0.3, 4.0, 6.0)
    shapes = [(2, 6, 8), (37, 8), (2, 6, 5), (teacher_vocab, 5), (2, 6)]
    hidden, head, *teacher, weights = (random.normal(size=shape).astype(np.float32) for shape in shapes)
    targets = random.integers(30, size=(2, 6))

    def plain(hidden, head):
        logits, theirs = 4 * jnp.tanh(hidden @ head.T / 4), 6 * jnp.tanh(teacher[0] @ teacher[1][:37].T / 6)
        q, p = jax.nn.log_softmax(logits / 1.5), jax.nn.log_softmax(theirs / 1.5)
        p = jnp.pad(p, [(0, 0), (0, 0), (0, 37 - p.shape[-1])], constant_values=-30)
        kl = (jnp.exp(q) * (q - p) if is_reverse else jnp.exp(p) * (p - q)).sum(-1)
        return (
            (kl - 0.3 * jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]) * weights
        ).sum()

    def chunked(hidden, head):
        return weighted_divergence(hidden, head, tuple(teacher), targets, weights, how)[0]

    mesh = mesh_of(fsdp=2, tensor=2)
    found, expected = (jit_on(mesh, jax.value_and_grad(f, (0, 1)))(hidden, head) for f in (chunked, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), found, expected)


def test_the_divergence_holds_neither_model_s_logits():
    def loss(hidden, head, teacher, targets):
        return weighted_divergence(hidden, head, teacher, targets, jnp.ones(targets.shape), Divergence())[0]

    hidden, head = jax.ShapeDtypeStruct((8, 4096, 64), jnp.float32), jax.ShapeDtypeStruct((2**17, 64), jnp.float32)
    step = jit_on(mesh_of(), jax.grad(loss, (0, 1)))
    compiled = step.lower(hidden, head, (hidden, head), jax.ShapeDtypeStruct((8, 4096), jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 8 * 4096 * 2**17 / 4
