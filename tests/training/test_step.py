import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import OptimConfig
from jaxlm.model.weights import count_parameters
from jaxlm.plan.hlo import array_bytes
from jaxlm.training.autofit import peak_bytes
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.precision import cast_like
from jaxlm.training.state import initial_state
from jaxlm.training.step import lower_step
from tests.accelerators import between_nodes
from tests.support import (
    assert_trees_close,
    assert_trees_equal,
    differentiator,
    random_batch,
    random_state,
    small_program,
    take_steps,
)


@functools.cache
def outcome(devices=1, **changes):
    """The first gradients, 20 losses and the last weights."""
    program = small_program(changes, devices)
    _, gradients = differentiator(program)(initial_state(program).params, {}, random_batch(0))
    state, measures = take_steps(program, 20)
    return jax.device_get((gradients, np.array([step["loss"] for step in measures]), state.params))


@pytest.mark.parametrize(
    "changes",
    [
        {"devices": 8, "mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "train.micro_batch_size": 1},
        {"devices": 8, "mesh.fsdp": 8, "train.scan_layers": True, "train.remat": "matmuls"},
        {"train.micro_batch_size": 3, "train.remat": "full"},
    ],
    ids=str,
)
def test_how_a_step_is_computed_does_not_change_it(changes):
    for actual, expected, tolerance in zip(outcome(**changes), outcome(), (1e-5, 1e-5, 1e-4), strict=True):
        assert_trees_close(actual, expected, tolerance)


def test_the_update_is_clipped_adamw_with_no_decay_on_norms():
    program = small_program({"optim.clip_norm": 0.05, "optim.eps": 1e-3, "optim.weight_decay": 0.5})
    differentiate = differentiator(program)
    params = jax.device_get(initial_state(program).params)
    mean, square = dict.fromkeys(params, 0.0), dict.fromkeys(params, 0.0)
    for step in (1, 2, 3):
        gradients = jax.device_get(differentiate(params, {}, random_batch(step - 1))[1])
        norm = math.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        assert norm > 0.05
        for name, gradient in gradients.items():
            mean[name] = 0.9 * mean[name] + 0.1 * gradient * 0.05 / norm
            square[name] = 0.95 * square[name] + 0.05 * (gradient * 0.05 / norm) ** 2
            direction = mean[name] / (1 - 0.9**step) / (np.sqrt(square[name] / (1 - 0.95**step)) + 1e-3)
            params[name] = params[name] - 1e-2 * (direction + (0 if "norm" in name else 0.5 * params[name]))
    state, measures = take_steps(program, 3, lr=1e-2)
    assert_trees_close(state.params, params, 1e-6)
    assert measures[-1]["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_z_loss_reaches_the_gradient_and_not_the_logged_loss():
    program = small_program({"optim.z_loss": 1.0})
    loss, gradients = differentiator(program)(initial_state(program).params, {}, random_batch(0))
    plain_gradients, plain_losses, _ = outcome()
    assert loss == pytest.approx(plain_losses[0], rel=1e-6)
    # The cross-entropy does not change when all logits move together, so its gradient has no such part.
    assert abs(plain_gradients["head"].sum(0)).max() < 1e-5 < 0.1 < abs(gradients["head"].sum(0)).max()


def test_a_step_with_a_non_finite_gradient_changes_nothing():
    program = small_program()
    state, _ = take_steps(program, 2)
    before, poisoned, step = jax.tree.map(np.array, state), random_batch(2), lower_step(program).compile()
    poisoned.weights[0, 0] = np.nan
    state, measures = take_steps(program, [poisoned], state=state)
    assert_trees_equal((state.params, state.optimizer), (before.params, before.optimizer))
    assert measures[0]["skipped_steps"] == 1
    assert step.memory_analysis().alias_size_in_bytes >= 3 * sum(x.nbytes for x in before.params.values())


def test_small_updates_survive_mixed_precision():
    def movement(precision):
        state, _ = take_steps(small_program({"train.precision": precision}), 10, lr=1e-4)
        dtypes = {leaf.dtype.name for leaf in jax.tree.leaves((state.params, state.optimizer)) if leaf.ndim}
        return dtypes, np.asarray(state.params["norm.scale"], np.float32) - 1

    (_, exact), (mixed_dtypes, mixed) = movement("float32"), movement("bf16-mixed")
    assert mixed_dtypes == {"float32"}
    assert 0 < np.linalg.norm(mixed - exact) < 0.05 * np.linalg.norm(exact)


def test_replicas_sum_their_gradients_once_a_step():
    program = small_program({"mesh.data": 2, "train.micro_batch_size": 1}, devices=2)
    sums = between_nodes(lower_step(program).compile().as_text(), 1)
    assert {each.runs for each in sums} == {1}
    exchanged = sum(sum(array_bytes(each.shape)) for each in sums)
    assert exchanged == pytest.approx(4 * count_parameters(program.model), rel=0.01)


def test_true_bfloat16_halves_the_state_and_learns():
    state, measures = take_steps(small_program({"train.precision": "bf16-true"}), [random_batch(0)] * 20, lr=1e-2)
    assert all(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves((state.params, state.optimizer)) if leaf.ndim)
    assert measures[-1]["loss"] < measures[0]["loss"] - 2


def test_true_bfloat16_keeps_a_slow_decay_of_weights_and_moments():
    program = small_program({"train.precision": "bf16-true", "optim.beta2": 0.999})
    state, no_targets = jax.tree.map(np.ones_like, random_state(program)), random_batch(0)
    for moment in state.optimizer[0].mu.values():
        moment[:] = 0
    no_targets.weights[:] = 0
    state, _ = take_steps(program, [no_targets] * 50, lr=5e-3, state=state)
    assert np.float32(state.optimizer[0].nu["head"]).mean() == pytest.approx(0.999**50, abs=1e-3)
    assert np.float32(state.params["head"]).mean() == pytest.approx((1 - 5e-3 * 0.1) ** 50, abs=1e-3)


def test_stochastic_rounding_is_unbiased_and_follows_from_the_seed_on_any_mesh():
    def rounded(x, seed=(1, 2)):
        cast = jax.jit(lambda x, seed: cast_like([x, x], [x.astype(jnp.bfloat16)] * 2, seed))
        return np.float32(cast(x, np.uint32(seed)))

    x = np.full((64, 256), -1 - 2**-9, np.float32)
    first, second = both = rounded(x)
    assert set(first.flat) == {-1, -1 - 2**-7}
    assert (first < -1).mean() == pytest.approx(1 / 4, abs=0.01)
    for other in (second, rounded(x, (3, 4))[0]):
        assert ((first < -1) & (other < -1)).mean() == pytest.approx(1 / 16, abs=0.01)
    layout = jax.NamedSharding(small_program({"mesh.tensor": 2}, devices=8).mesh, jax.P("fsdp", "tensor"))
    np.testing.assert_array_equal(rounded(jax.device_put(x, layout)), both)
    exact = np.float32([0, 1.5, np.inf, -np.inf, np.uint32(0x7FFFFFFF).view(np.float32)])  # the last is a GPU's NaN
    np.testing.assert_array_equal(rounded(exact)[0], exact)


@pytest.mark.slow
def test_each_remat_policy_saves_memory():
    shape = {"model.layers": 16, "model.mlp_width": 256, "data.seq_len": 128}
    none, matmuls, full = (
        peak_bytes(lower_step(small_program(shape | {"train.remat": remat})).compile())
        for remat in ("none", "matmuls", "full")
    )
    assert none > 1.3 * matmuls > 1.3 * 2 * full


def test_the_schedule_by_hand():
    config = OptimConfig(lr=4e-4, min_lr=4e-5, warmup_steps=10)
    rates = [learning_rate(config, step, 110) for step in (1, 5, 10, 60, 110)]
    assert rates == pytest.approx([4e-5, 2e-4, 4e-4, 2.2e-4, 4e-5])
    assert learning_rate(OptimConfig(lr=1.0, warmup_steps=0), 4, 4) == pytest.approx(0.1)
