"""A user's own loss, and a block's auxiliary loss and metrics. The references use full logits on one device."""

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
from jaxlm.extend import Block
from jaxlm.model.weights import bind
from jaxlm.parallel.sharding import jit_on
from jaxlm.training.diagnostics import check_metric_names
from jaxlm.training.objectives import Objective
from jaxlm.training.state import step_seed
from jaxlm.training.step import loss_and_gradients, lower_step
from jaxlm.training.step_checks import check_objective_sums, check_step
from tests.support import (
    assert_trees_close,
    config_file,
    lora_config,
    random_batch,
    random_state,
    read_jsonl,
    run_jaxlm,
    saved_arrays,
    small_config,
    small_program,
    write_documents,
)

FOCAL = {"objective.name": "examples.custom_loss.FocalLoss"}
EVERY_AXIS = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "train.micro_batch_size": 1}


class PerRow(Objective):
    """Not linear in the weights, and partly without them. It also makes a second forward pass and its own logits."""

    def normalizer(self, batch):
        return len(batch.tokens)

    def loss(self, model, batch):
        by_row = (model.token_logprobs(batch) * batch.weights**2).sum(1)
        shifted = model.hidden_states(batch._replace(tokens=batch.tokens + 1)).astype(jnp.float32)
        penalty = jax.nn.logsumexp(shifted @ model.output_head.T, axis=-1).mean(1)
        return (jax.nn.softplus(-by_row / 100) + penalty).sum(), {"rows/long": (batch.weights.sum(1) > 10).sum()}


class Regularized(Block):
    def __call__(self, x, rotate, attend):
        x, _ = super().__call__(x, rotate, attend)
        exact = x.astype(jnp.float32)
        return x, {"loss": (exact**2).mean(-1), "activation_max": exact.max(-1)}


def forward(program, params, batch):
    """The full logits, and the blocks' auxiliary outputs."""
    model = bind(program.model, params)
    hidden, aux = model(batch.tokens, batch.segments, batch.positions, program.execution)
    return hidden @ model.output_head.T, aux


def target_logprobs(logits, batch):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), batch.targets[..., None], -1)[..., 0]


def weighted_batch():
    batch = random_batch(0)
    return batch._replace(weights=batch.weights * np.linspace(0.5, 2, 32, dtype=np.float32))


def step_results(changes, devices=1, scale=1.0):
    """The loss, gradients and metrics that a step computes for `weighted_batch`."""
    program = small_program(changes, devices)

    def results(params, batch):
        return loss_and_gradients(program, params, {}, batch, step_seed(program, 1), scale, False)[:3]

    return jax.device_get(jit_on(program.mesh, results)(random_state(program).params, weighted_batch()))


def reference_results(program, loss):
    differentiate = jit_on(program.mesh, jax.value_and_grad(loss, has_aux=True))
    (value, metrics), grads = differentiate(random_state(program).params, weighted_batch())
    return jax.device_get((value, grads, metrics))


@functools.cache
def per_row_reference():
    program = small_program()

    def loss(params, batch):
        by_row = (target_logprobs(forward(program, params, batch)[0], batch) * batch.weights**2).sum(1)
        shifted, _ = forward(program, params, batch._replace(tokens=batch.tokens + 1))
        return jax.nn.softplus(-by_row / 100).mean() + jax.nn.logsumexp(shifted, axis=-1).mean(), {"rows/long": 0.5}

    return reference_results(program, loss)


@pytest.mark.parametrize(("changes", "devices"), [({}, 1), (EVERY_AXIS, 8)], ids=["whole", "split on every axis"])
def test_a_custom_loss_is_the_same_however_the_batch_is_split(changes, devices):
    actual = step_results({"objective.name": f"{__name__}.PerRow"} | changes, devices)
    assert_trees_close(actual, per_row_reference(), 1e-5)


def test_the_float16_loss_scale_reaches_a_custom_loss_and_not_its_results():
    changes = {"objective.name": f"{__name__}.PerRow", "train.precision": "fp16-mixed", "train.micro_batch_size": 4}
    loss, grads, metrics = step_results(changes, scale=1024.0)
    expected_loss, expected_grads, expected_metrics = per_row_reference()
    assert (loss, metrics) == (pytest.approx(expected_loss, rel=1e-3), expected_metrics)
    for name, expected in expected_grads.items():
        assert np.linalg.norm(grads[name] - expected) < 0.01 * np.linalg.norm(expected), name


@pytest.mark.parametrize(
    ("changes", "devices", "scale", "tolerance"),
    [
        ({}, 1, 1.0, 1e-5),
        (FOCAL | EVERY_AXIS | {"train.scan_layers": True, "train.remat": "full"}, 8, 1.0, 1e-5),
        ({"train.precision": "fp16-mixed"}, 1, 1024.0, 5e-3),
    ],
    ids=["built-in loss", "custom loss on every axis", "float16"],
)
def test_a_blocks_auxiliary_loss_is_added_and_its_metrics_are_averaged(changes, devices, scale, tolerance):
    block = {"model.block": f"{__name__}.Regularized"}
    program = small_program(block)

    def loss(params, batch):
        def mean(x):
            return (x * batch.weights).sum() / batch.weights.sum()

        logits, aux = forward(program, params, batch)
        losses = -target_logprobs(logits, batch)
        metrics = {"aux_loss": mean(aux["loss"].sum(0)), "activation_max": mean(aux["activation_max"].mean(0))}
        if "objective.name" in changes:
            metrics["cross_entropy"] = mean(losses)
            losses *= (1 - jnp.exp(-losses)) ** 2
        return mean(losses) + metrics["aux_loss"], metrics

    expected = reference_results(program, loss)
    assert expected[2]["aux_loss"] > 0.1
    assert_trees_close(step_results(block | changes, devices, scale), expected, tolerance)


@pytest.mark.parametrize("name", ["lr", "cross_entropy"], ids=["a built-in column", "the objective's metric"])
def test_a_blocks_metric_cannot_overwrite_another(name, monkeypatch):
    monkeypatch.setattr(Regularized, "__call__", lambda self, x, rotate, attend: (x, {name: x.mean(-1)}))
    with pytest.raises(InputError, match=f"'{name}' clashes"):
        lower_step(small_program(FOCAL | {"model.block": f"{__name__}.Regularized"}))


def summed(model, batch):
    return model.token_logprobs(batch).sum()


def with_while_loop(self, model, batch):
    return jax.lax.while_loop(lambda x: x < 0, lambda x: x / 2 + 1, summed(model, batch)), {}


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("loss", Objective.loss, r"define loss\(self, model, batch\)"),
        ("loss", lambda _, *x: summed(*x), r"must return \(sum, dict of metrics\), not float32\[\]"),
        ("loss", lambda _, model, batch: (model.token_logprobs(batch), {}), r"float32 scalar, not float32\[8, 32\]"),
        ("loss", lambda _, *x: (summed(*x).astype(jnp.bfloat16), {}), r"float32 scalar, not bfloat16\[\]"),
        ("loss", lambda _, *x: (summed(*x), {"each": x[1].weights}), r"'each' as a scalar sum, not float32\[8, 32\]"),
        ("loss", lambda _, *x: (summed(*x), {"text": "a"}), "'text' as a scalar sum, not str"),
        ("loss", lambda _, *x: (summed(*x), {"loss": 1}), "'loss' clashes with another column"),
        ("loss", lambda _, *x: (summed(*x), {"time/step": 1}), "'time/step' clashes with another column"),
        ("loss", lambda _, *x: (summed(*x), {"a,b": 1}), "'a,b' must be a string of letters"),
        ("loss", lambda _, model, batch: batch.labels, r"failed at .*test_objectives.py:\d+: AttributeError: .*labels"),
        ("loss", lambda _, model, batch: batch.mask, "it has tokens, targets, segments, positions, weights"),
        ("loss", lambda _, model, batch: model.logprobs(batch), r"did you mean token_logprobs\?"),
        ("loss", with_while_loop, "Reverse-mode differentiation does not work"),
        ("__init__", lambda self: None, "failed: TypeError"),
        ("normalizer", lambda _, batch: batch.weights.sum(1), r"normalizer must return a scalar, not float32\[8\]"),
        ("group_size", 1.5, "group_size must be a positive integer, not 1.5"),
        ("group_size", 3, r"train.batch_size \(8\) must be a multiple of 3: .* in groups of 3$"),
        ("extra_arrays", lambda _, group: group.tokens, "must return a dict of arrays, not ndarray"),
        ("extra_arrays", lambda _, group: {"weights": group.weights}, "'weights', which every batch has"),
        ("extra_arrays", lambda _, group: {"a": 1}, r"'a' with the shape \(1,\) or \(1, 32\), not \(\)"),
        ("extra_arrays", lambda _, group: {"a": ["text"]}, "'a' as numbers or booleans, not str"),
        ("extra_arrays", lambda _, group: {"a": [None]}, "'a' as numbers or booleans, not object"),
        ("extra_arrays", lambda _, group: {"a": [2**40]}, "do not fit in 32 bits"),
        ("extra_arrays", lambda _, group: group.text, r"extra_arrays failed at .*test_objectives.py:\d+"),
    ],
)
def test_a_broken_objective_is_refused_in_a_line(method, function, message, monkeypatch):
    monkeypatch.setattr(PerRow, method, function)
    with pytest.raises(InputError, match=message) as raised:
        check_step(small_program({"objective.name": f"{__name__}.PerRow"}))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("loss", "what"),
    [
        (lambda _, model, batch: (-model.token_logprobs(batch).mean(), {}), "the loss"),
        (lambda _, *x: (summed(*x) / x[1].weights.sum(), {}), "the loss"),
        (lambda _, *x: (summed(*x), {"id": x[1].tokens.mean(), "none": 0}), "the metric 'id'"),
    ],
)
def test_a_mean_in_place_of_a_sum_is_refused(config, loss, what, monkeypatch):
    monkeypatch.setattr(PerRow, "loss", loss)
    with pytest.raises(InputError, match=f"must return {what} as a sum") as raised:
        jaxlm.fit(override(config, {"objective.name": f"{__name__}.PerRow"}))
    assert len(raised.value.args) == 1


def test_a_sum_passes_the_check_for_a_mean_and_so_does_a_loss_that_needs_the_real_shapes(monkeypatch):
    calls, loss = [], PerRow.loss
    monkeypatch.setattr(PerRow, "loss", lambda *arguments: calls.append(loss(*arguments)) or calls[-1])
    check_objective_sums(small_program({"objective.name": f"{__name__}.PerRow"}))
    monkeypatch.setattr(PerRow, "loss", lambda _, model, batch: calls.append(0) or batch.weights.reshape(-1, 32, 8))
    check_objective_sums(small_program({"objective.name": f"{__name__}.PerRow"}))
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective.name": "math.pi"}, r"math.pi must be a subclass of jaxlm\.extend\.Objective"),
        ({"objective.name": "fractions.Fraction"}, "must be a subclass"),
        ({"objective.name": "no_such_module.Loss"}, "cannot import no_such_module.Loss"),
        ({"objective.name": "examples.custom_loss.Focal"}, r"did you mean FocalLoss\?"),
        ({"objective.name": "examples.custom_loss.py"}, "give module.Name, not the name of a file"),
        (FOCAL | {"optim.z_loss": 1e-4}, "z_loss works only with objective.name=lm"),
        ({"objective.name": f"{__name__}.PerRow", "log.noise_scale": True}, "overrides normalizer"),
    ],
)
@pytest.mark.parametrize("vocab_size", [257, None], ids=["with a vocabulary", "before the data is read"])
def test_settings_that_a_custom_objective_cannot_honour_are_refused(changes, message, vocab_size):
    with pytest.raises(InputError, match=message):
        check_step(small_program(changes | {"model.vocab_size": vocab_size}))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A folder with a model that predicts well enough for focal loss to differ from cross-entropy, and its data."""
    folder = tmp_path_factory.mktemp("objectives")
    text_file = write_documents(folder / "documents.jsonl")
    paths = {"out_dir": str(folder / "base"), "data.train": str(text_file)}
    config = small_config(paths | {"train.steps": 30, "optim.lr": 0.01, "log.per_layer": True, "log.noise_scale": True})
    result = run_jaxlm("train", "--config", config_file(config, folder / "base.py"))
    assert result.returncode == 0, result.stderr
    return folder, text_file


@pytest.mark.slow
def test_no_built_in_column_can_be_overwritten(base):
    for column in read_jsonl(base[0] / "base/metrics.jsonl")[-1]:
        with pytest.raises(InputError, match="clashes"):
            check_metric_names([column])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "devices"),
    [({"lora.rank": 0}, 1), ({"lora.rank": 0} | EVERY_AXIS, 8), ({"train.micro_batch_size": 2}, 2)],
    ids=["whole", "split on every axis", "LoRA"],
)
def test_the_example_trains_through_the_command(base, changes, devices, tmp_path):
    folder, text_file = base
    config = lora_config(folder, text_file, changes | {"out_dir": str(tmp_path), "log.to": ("csv",), "train.steps": 20})
    path = config_file(config, folder / "focal.py")
    result = run_jaxlm("train", "--config", path, "--objective.name", FOCAL["objective.name"], devices=devices)
    assert result.returncode == 0, result.stderr
    start, first, *_, last = read_jsonl(tmp_path / "metrics.jsonl")

    program, data = small_program(), small_config({"data.train": str(text_file)})
    batch = open_dataset(data, find_sources(data)).batch(1)
    params = saved_arrays(folder / "base/checkpoints/30")
    logits = np.float64(jit_on(program.mesh, functools.partial(forward, program))(params, batch)[0])
    p = np.take_along_axis(np.exp(logits), batch.targets[..., None], -1)[..., 0] / np.exp(logits).sum(-1)
    assert first["loss"] == pytest.approx(np.average(-((1 - p) ** 2) * np.log(p), weights=batch.weights), rel=1e-5)
    assert first["cross_entropy"] == pytest.approx(np.average(-np.log(p), weights=batch.weights), rel=1e-5)
    assert first["loss"] < 0.9 * first["cross_entropy"]

    # Validation is cross-entropy, as it was for the base model.
    assert start["val_loss"] == pytest.approx(read_jsonl(folder / "base/metrics.jsonl")[-1]["val_loss"], rel=1e-5)
    assert last["val_loss"] < start["val_loss"]
    assert "cross_entropy" in (tmp_path / "metrics.csv").read_text().splitlines()[0].split(",")


@pytest.mark.slow
def test_a_broken_objective_ends_the_command_with_its_line_and_no_traceback(config, tmp_path):
    lines = ["from jaxlm.extend import Objective", "class Loss(Objective):", "  def loss(self, model, batch): 1 / 0"]
    (tmp_path / "broken.py").write_text("\n".join(lines))
    path = config_file(override(config, {"objective.name": "broken.Loss"}), tmp_path / "mine.py")
    result = run_jaxlm("train", "--config", path)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "broken.py:3: ZeroDivisionError" in result.stderr
