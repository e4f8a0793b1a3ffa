import csv
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.parallel.sharding import build_mesh
from jaxlm.training import diagnostics
from jaxlm.training.diagnostics import estimate_noise, to_metrics
from jaxlm.training.state import Program, step_seed
from jaxlm.training.step import lower_step
from tests.monitor.tracking import scalars, tensorboard
from tests.support import (
    assert_trees_equal,
    differentiator,
    random_batch,
    random_state,
    read_jsonl,
    small_program,
    take_steps,
)

WATCHED = {"log.per_layer": True, "log.noise_scale": True, "train.micro_batch_size": 2, "train.scan_layers": True}


@functools.cache
def first_step():
    """The initial weights, a function that takes step 1 from them, and one that gives a batch's gradients."""
    program = small_program(WATCHED | {"mesh.fsdp": 2}, devices=2)
    step, start = lower_step(program).compile(), random_state(program)
    differentiate = differentiator(small_program({"train.scan_layers": True}))

    def take(batch, diagnose=True):
        fresh = jax.tree.map(np.array, start)
        return jax.device_get(step(fresh, {}, batch, np.float32(1e-2), step_seed(program, 1), np.bool_(diagnose)))

    return start.params, take, lambda batch: jax.device_get(differentiate(start.params, {}, batch)[1])


def flat(tree):
    return np.concatenate([tree[name].ravel() for name in sorted(tree)], dtype=np.float64)


def test_a_diagnosis_changes_no_bit_of_the_state():
    _, take, _ = first_step()
    (plain, unmeasured), (diagnosed, measured) = take(random_batch(0), False), take(random_batch(0))
    assert_trees_equal(diagnosed, plain)
    previous = {"grad_signal": 2.0, "grad_variance": 6.0}
    always = {name: measured[name].item() for name in ("loss", "grad_norm", "skipped_steps")}
    assert to_metrics(unmeasured, previous) == always | previous | {"noise_scale": 3.0}


def test_norms_and_zeros_match_numpy():
    params, take, gradients = first_step()
    state, measures = take(random_batch(0))
    row, grads = to_metrics(measures, {}), gradients(random_batch(0))
    moved = {name: state.params[name] - params[name] for name in params}
    for column, tree in {"grad_norm": grads, "param_norm": params, "update_norm": moved}.items():
        assert row[column] == pytest.approx(np.linalg.norm(flat(tree)), rel=1e-4)
        for layer in (0, 1):
            own = {name: x[layer] for name, x in tree.items() if name.startswith("blocks.")}
            assert row[f"{column}/layer_{layer}"] == pytest.approx(np.linalg.norm(flat(own)), rel=1e-4)
    assert row["grad_zeros"] == pytest.approx((flat(grads) == 0).mean(), rel=1e-4)
    assert row["grad_zeros"] > 0.1  # the embeddings of tokens that the batch lacks


@pytest.fixture
def with_grad_max(monkeypatch):
    """Makes the one change that the docstring of `measure` describes."""
    measure = diagnostics.measure

    def extended(program, grads, *rest):
        return measure(program, grads, *rest) | {"grad_max": optax.tree.max(jax.tree.map(jnp.abs, grads))}

    monkeypatch.setattr(diagnostics, "measure", extended)


@pytest.mark.slow
def test_a_new_metric_is_right_on_any_mesh(with_grad_max):
    program = small_program({"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}, devices=8)
    params = random_state(program).params
    _, (measures,) = take_steps(program, 1, state=random_state(program), diagnose=True)
    expected = abs(flat(differentiator(small_program())(params, {}, random_batch(0))[1])).max()
    assert to_metrics(measures, {})["grad_max"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_new_metrics_reach_the_files_and_the_callbacks(with_grad_max, config, tmp_path):
    changes = {"objective.name": "examples.custom_loss.FocalLoss", "log.to": ("csv", "tensorboard"), "log.every": 3}
    seen = []
    jaxlm.fit(override(config, changes), callbacks=[seen.append])
    with (tmp_path / "run/metrics.csv").open() as file:
        table = list(csv.DictReader(file))
    for name in ("grad_max", "cross_entropy"):
        logged = {row["step"]: row[name] for row in read_jsonl(tmp_path / "run/metrics.jsonl") if name in row}
        assert list(logged) == [1, 3, 6]
        assert {row["step"]: row[name] for row in seen if name in row} == logged
        assert {int(row["step"]): float(row[name]) for row in table if row[name]} == logged
        assert dict(scalars(tensorboard(tmp_path / "run"), name)) == pytest.approx(logged)


def test_the_noise_scale_of_a_corpus_of_two_examples():
    """Averaged over every batch that can be drawn from it, the estimates must be the true values."""
    _, take, gradients = first_step()

    def batch_of(examples, weights):
        """One target in each of the first rows, which go to the two micro-batches in turn."""
        batch = jax.tree.map(lambda x: x[np.resize(examples, 8)], random_batch(0))
        batch.tokens[:, 0], batch.weights[:] = 7, 0
        batch.weights[: len(weights), 0] = weights
        return batch

    first, second = (flat(gradients(batch_of([example], [1]))) for example in (0, 1))
    signal, variance = np.sum((first + second) ** 2) / 4, np.sum((first - second) ** 2) / 4

    weights = [3, 0.5, 1, 0, 2]  # 6 in one micro-batch and 0.5 in the other, on both devices
    steps = [take(batch_of(examples, weights))[1] for examples in itertools.product((0, 1), repeat=5)]
    estimates = [estimate_noise(step["noise"], step["grad_norm"].item()) for step in steps]
    assert np.mean(estimates, axis=0) == pytest.approx((signal, variance), rel=1e-3)

    row, smoothed = {}, []
    for index in np.random.default_rng(0).integers(len(steps), size=2000):
        row = to_metrics(steps[index], row)
        smoothed.append(row["noise_scale"])
    assert np.median([scale or np.inf for scale in smoothed]) == pytest.approx(variance / signal, rel=0.15)
    assert to_metrics(steps[0], {"grad_signal": 2.0})["grad_signal"] == pytest.approx(0.95 * 2 + 0.05 * estimates[0][0])


@pytest.mark.parametrize("weights", [[1, 0], [0, 0], [1, np.nan]], ids=str)
def test_a_step_that_gives_no_estimate_leaves_the_averages(weights):
    batch, previous = random_batch(0), {"grad_signal": 2.0, "grad_variance": 6.0}
    batch.weights[:] = np.tile(weights, 4)[:, None]
    assert to_metrics(first_step()[1](batch)[1], previous).items() >= previous.items()


@pytest.mark.gpu_compiler
@pytest.mark.exhaustive
def test_on_a_gpu_diagnostics_need_no_branch():
    from tests.accelerators import h100s

    config = small_program(WATCHED | {"model.layers": 1, "train.attention": "xla"}).config
    program = Program(config, build_mesh(config.mesh, h100s(2)))
    assert " conditional(" not in lower_step(program).compile().as_text()


def test_a_gpus_way_to_measure_gives_the_same_columns(monkeypatch):
    program = small_program(WATCHED | {"mesh.data": 2}, devices=2)
    _, take, _ = first_step()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cuda, default: cuda())
    step = lower_step(program).compile()
    for diagnose in (False, True):
        inputs = (random_batch(0), np.float32(1e-2), step_seed(program, 1), np.bool_(diagnose))
        measures = jax.device_get(step(random_state(program), {}, *inputs)[1])
        actual, expected = to_metrics(measures, {}), to_metrics(take(random_batch(0), diagnose)[1], {})
        for estimate in ("noise_scale", "grad_signal", "grad_variance"):  # these replicas split the batch further
            assert bool(actual.pop(estimate) != 0) == bool(expected.pop(estimate) != 0)
        assert actual == pytest.approx(expected, rel=1e-4)
    # Each replica's micro-batch is a sample of its own, of two rows with 3 targets each, or with 30.
    assert measures["noise"][:, 1].sum() == pytest.approx(2 * (6**2 + 60**2) / 132**2, rel=1e-5)


def test_the_noise_scale_needs_two_micro_batches():
    with pytest.raises(InputError, match=r"only one; give --train\.micro_batch_size 4"):
        lower_step(small_program({"log.noise_scale": True, "train.micro_batch_size": 8}))
