"""An objective whose rows come in pairs, and which adds arrays to the batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import find_sources
from jaxlm.errors import InputError
from jaxlm.extend import Objective
from jaxlm.parallel.sharding import jit_on
from jaxlm.plan.planner import make_candidate, make_plan
from jaxlm.plan.targets import named_target
from jaxlm.training.autofit import step_candidates
from jaxlm.training.batches import device_batch
from jaxlm.training.step_checks import check_objective_sums, check_step
from jaxlm.training.validation import Validation
from tests.support import assert_trees_close, random_batch, random_state, read_jsonl, small_program, take_steps
from tests.training.test_objectives import forward, target_logprobs

PAIRWISE = {"objective.name": f"{__name__}.Pairwise"}
SGD = {"optim.name": "sgd", "optim.weight_decay": 0.0, "optim.clip_norm": 0.0}


class Pairwise(Objective):
    group_size = 2

    def extra_arrays(self, group):
        return {"margin": group.tokens[::-1].mean(1) / 100, "is_even": group.targets % 2 == 0}

    def normalizer(self, batch):
        return batch.margin.sum()

    def loss(self, model, batch):
        first, second = (model.token_logprobs(batch) * batch.is_even).mean(1).reshape(-1, 2).T
        return jax.nn.softplus(second - first + batch.margin[::2]).sum(), {}


def plain_loss(program, params, rows):
    scores = jnp.where(rows.targets % 2, 0, target_logprobs(forward(program, params, rows)[0], rows)).mean(1)
    margins = rows.tokens.mean(1) / 100
    return sum(jax.nn.softplus(scores[i + 1] - scores[i] + margins[i + 1]) for i in range(0, 8, 2)) / margins.sum()


@functools.cache
def plain_results():
    program = small_program()
    differentiate = jit_on(program.mesh, jax.value_and_grad(functools.partial(plain_loss, program)))
    return jax.device_get(differentiate(random_state(program).params, random_batch(0)))


@pytest.mark.parametrize(
    ("changes", "devices", "micro_batches"),
    [
        ({}, 1, 1),
        ({"train.micro_batch_size": 3}, 1, 4),
        ({"train.micro_batch_size": 4}, 1, 2),
        ({"mesh.data": 2, "mesh.fsdp": 2}, 4, 1),
        ({"mesh.fsdp": 2, "mesh.tensor": 2, "train.micro_batch_size": 2}, 4, 2),
        ({"mesh.data": 2, "mesh.tensor": 2, "train.micro_batch_size": 2}, 4, 2),
    ],
)
def test_a_pairwise_loss_gives_the_same_update_however_the_batch_is_split(changes, devices, micro_batches):
    program = small_program(PAIRWISE | SGD | changes, devices)
    assert program.micro_batches == micro_batches
    state, (measures,) = take_steps(program, [device_batch(program, random_batch(0))], 1.0, random_state(program))
    update = jax.tree.map(np.subtract, random_state(program).params, jax.device_get(state.params))
    assert np.abs(update["blocks.mlp.up.kernel"]).max() > 1e-3
    assert_trees_close((measures["loss"], update), plain_results(), 2e-6)


def test_settings_that_would_separate_a_pair_are_refused_or_never_tried():
    with pytest.raises(InputError, match=r"batch_size \(8\) must be a multiple of 16: .* groups of 2 on each"):
        check_step(small_program(PAIRWISE, devices=8))
    with pytest.raises(InputError, match=r"micro_batch_size \(1\) must be at least 2"):
        check_step(small_program(PAIRWISE | {"train.micro_batch_size": 1}))
    config = small_program(PAIRWISE | {"train.batch_size": 24}).config
    with pytest.raises(InputError, match="must be a multiple of 16"):
        make_candidate(config, named_target("h100-8"))
    options = step_candidates(make_candidate(config, named_target("h100-2")))
    assert {option.config.train.micro_batch_size for option in options} == {2, 4, 6, 12}


def test_a_batch_that_would_separate_a_pair_is_refused_before_the_data_is_read():
    with pytest.raises(InputError, match="must be a multiple of 16"):
        check_step(small_program(PAIRWISE | {"model.vocab_size": None}, devices=8))


def test_a_search_that_finds_no_mesh_names_a_batch_size_that_works():
    config = small_program(PAIRWISE | {"model.kv_heads": 1}).config
    with pytest.raises(InputError, match=r"make train.batch_size a multiple of 16$"):
        make_plan(config, named_target("h100-8"), search=True)


def test_editing_a_group_in_place_leaves_the_batch_alone(monkeypatch):
    def extra_arrays(_, group):
        group.weights[:, :16] = 0
        return {"second_half": group.weights}

    monkeypatch.setattr(Pairwise, "extra_arrays", extra_arrays)
    weights = random_batch(0).weights.copy()
    batch = device_batch(small_program(PAIRWISE), random_batch(0))
    np.testing.assert_array_equal(batch.weights, weights)
    np.testing.assert_array_equal(batch.second_half, weights * (np.arange(32) >= 16))


def test_a_mean_over_pairs_is_refused(monkeypatch):
    monkeypatch.setattr(Pairwise, "loss", lambda _, model, batch: (batch.margin.reshape(-1, 2)[:, 0].mean(), {}))
    with pytest.raises(InputError, match="must return the loss as a sum"):
        check_objective_sums(small_program(PAIRWISE))


def test_arrays_whose_dtype_depends_on_the_rows_are_refused(monkeypatch):
    monkeypatch.setattr(Pairwise, "extra_arrays", lambda _, group: {"a": [1, 1 if group.weights.all() else 0.5]})
    with pytest.raises(InputError, match=r"the same arrays: a int32\[2\], not a float32\[2\]"):
        device_batch(small_program(PAIRWISE), random_batch(0))


def test_the_bad_batch_probe_gets_the_extra_arrays(config):
    program, plain = small_program(PAIRWISE | {"train.micro_batch_size": 2}, devices=2), small_program()
    dataset, params = open_dataset(config, find_sources(config)), random_state(program).params
    expected = jit_on(plain.mesh, functools.partial(plain_loss, plain))(params, dataset.batch(3))
    assert Validation(program, dataset, 6).batch_loss(params, {}, 3) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_trains_on_pairs_and_validates(config, use_devices):
    use_devices(2)
    last = jaxlm.fit(override(config, PAIRWISE | {"train.micro_batch_size": 2, "optim.lr": 0.01}))
    first = next(row for row in read_jsonl(f"{config.out_dir}/metrics.jsonl") if "loss" in row)
    assert last["step"] == 6
    assert last["loss"] < 2 < last["val_loss"]
    assert first["grad_norm"] > 0
