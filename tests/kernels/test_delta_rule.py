"""The chunked gated delta rule against the recurrence, which `tests/model/test_delta_net.py` ties to `transformers`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm.kernels import delta_rule
from jaxlm.kernels.delta_rule import chunked, recurrent
from jaxlm.model.remat import REMAT_POLICIES


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(delta_rule, "_BLOCK", 128)


def inputs(case, length=203):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 2, length, 2, 8))
    v, state = rng.normal(size=(2, length, 4, 6)), rng.normal(size=(2, 4, 8, 6))
    log_decay, beta = -rng.exponential(0.05, (2, length, 4)), rng.uniform(size=(2, length, 4))
    if case == "documents":  # starts on both sides of a chunk's and a block's edge, and in the middle
        log_decay[0, [0, 5, 6, 63, 128, 202]] = log_decay[1, [64, 100, 127]] = -np.inf
    elif case == "strong decay":
        log_decay *= rng.choice([1, 1, 1, 1e3, 1e5, 1e30], log_decay.shape)
    elif case == "one key":
        k, log_decay, beta = k[:, :1] + 0.01 * k, 0 * log_decay, 1 - 0.01 * beta
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    return [x.astype(np.float32) for x in (q, k, v, log_decay, beta, state)]


@functools.partial(jax.jit, static_argnums=0)
def results_and_gradients(rule, *arrays):
    results, backward = jax.vjp(rule, *arrays)
    return *results, *backward(tuple(jnp.cos(jnp.arange(x.size)).reshape(x.shape).astype(x.dtype) for x in results))


def assert_equals_the_recurrence(arrays, tolerance):
    actual, expected = (results_and_gradients(rule, *arrays) for rule in (chunked, recurrent))
    for name, x, y in zip(["out", "state", "dq", "dk", "dv", "dg", "dbeta", "dstate"], actual, expected, strict=True):
        x, y = np.float32(x), np.float32(y)
        assert np.abs(x - y).max() <= tolerance * max(np.abs(y).max(), 1e-6), name


@pytest.mark.parametrize("case", ["weak decay", "documents", "strong decay", "one key"])
def test_results_and_gradients_equal_the_recurrence(case):
    assert_equals_the_recurrence(inputs(case), 3e-5)


def test_bfloat16_is_close_at_a_length_under_one_chunk():
    arrays = inputs("weak decay", length=43)
    assert_equals_the_recurrence([*(x.astype(jnp.bfloat16) for x in arrays[:3]), *arrays[3:]], 2e-2)


def test_nothing_at_all_crosses_a_reset():
    q, k, v, log_decay, beta, state = inputs("documents")
    changed = v.copy()
    changed[1, :100] *= 1e6
    before = results_and_gradients(chunked, q, k, v, log_decay, beta, state)[0]
    after = results_and_gradients(chunked, q, k, changed, log_decay, beta, 1e6 * state)[0]
    np.testing.assert_array_equal(after[1, 100:], before[1, 100:])


def test_the_backward_pass_keeps_little_more_than_the_inputs():
    arrays = inputs("weak decay", length=1024)
    saved = jax.eval_shape(lambda *arrays: jax.vjp(chunked, *arrays)[1], *arrays)
    assert sum(x.size for x in jax.tree.leaves(saved)) < 1.2 * sum(x.size for x in arrays)


@pytest.mark.parametrize(("remat", "loops"), [("attention", 5), ("full", 7)])
def test_it_lowers_for_tpu_with_loops_only_over_blocks_and_chunks(remat, loops):
    """Two loops forward and three backward. A policy that saves attention's results needs no second forward pass."""

    def loss(arrays):
        return jnp.square(chunked(*arrays)[0]).sum()

    gradient = jax.jit(jax.value_and_grad(jax.checkpoint(loss, policy=REMAT_POLICIES[remat])))
    arrays = [inputs("weak decay", length=384)]
    lengths = re.findall(r"\blength=(\d+)", str(gradient.trace(*arrays).jaxpr))
    assert (len(lengths), set(lengths)) == (loops, {"2", "3"})
    assert "custom_call" not in jax.export.export(gradient, platforms=["tpu"])(*arrays).mlir_module()
