import functools

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.training.precision import update_loss_scale
from jaxlm.training.state import abstract_state, step_seed
from jaxlm.training.step import lower_step
from tests.support import (
    assert_trees_equal,
    differentiator,
    random_batch,
    random_state,
    read_jsonl,
    saved_arrays,
    small_program,
)

FP16 = {"train.precision": "fp16-mixed"}


@functools.cache
def compiled():
    program = small_program(FP16 | {"model.layers": 1})
    return program, lower_step(program).compile()


def first_step(batch, scale):
    program, step = compiled()
    state = random_state(program)
    state.counters["loss_scale"] = np.float32(scale)
    return jax.device_get(step(state, {}, batch, np.float32(1e-3), step_seed(program, 1), np.False_))


def test_the_scale_saves_gradients_that_float16_would_lose():
    batch, in_float32 = random_batch(0), small_program({"model.layers": 1})
    batch.weights[:] *= 1e-15  # far below the floor of the loss's denominator: each counts as one in a million
    loss, gradients = jax.device_get(differentiator(in_float32)(random_state(in_float32).params, {}, batch))

    def errors(scale):
        moments = first_step(batch, scale)[0].optimizer[0].mu
        return [np.linalg.norm(moments[name] / 0.1 - x) / np.linalg.norm(x) for name, x in gradients.items()]

    assert max(errors(2.0**16)) < 0.005 < 0.05 < min(errors(1.0))
    assert first_step(batch, 2.0**16)[1]["loss"] == pytest.approx(loss, rel=1e-3)


def test_an_overflow_changes_only_the_scale():
    state, measures = first_step(random_batch(0), 2.0**30)
    assert_trees_equal(state[:2], random_state(compiled()[0])[:2])
    assert (measures["overflowed"], measures["skipped_steps"], state.counters["loss_scale"]) == (True, 1, 2.0**29)
    assert measures["loss"] == first_step(random_batch(0), 1.0)[1]["loss"]


@pytest.mark.parametrize(
    ("before", "loss", "finite", "after", "overflowed"),
    [
        ((8, 5), 1.0, True, (8, 6), False),
        ((8, 999), 1.0, True, (16, 0), False),
        ((2**32, 999), 1.0, True, (2**32, 0), False),
        ((8, 999), 1.0, False, (4, 0), True),
        ((1, 5), 1.0, False, (1, 5), False),
        ((8, 5), np.nan, False, (8, 5), False),
    ],
)
def test_how_the_scale_moves(before, loss, finite, after, overflowed):
    counters = {"loss_scale": np.float32(before[0]), "steps_at_scale": np.int32(before[1])}
    counters, lowered = jax.jit(update_loss_scale)(counters, np.float32(loss), np.bool_(finite))
    assert ((counters["loss_scale"].item(), counters["steps_at_scale"].item()), lowered) == (after, overflowed)


def test_other_precisions_keep_their_checkpoints_counters():
    assert list(abstract_state(small_program({"train.precision": "bf16-mixed"})).counters) == ["skipped_steps"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_validates_samples_resumes_and_opens(config, tmp_path, use_devices):
    use_devices(2)
    changes = {"train.steps": 20, "train.micro_batch_size": 2, "optim.lr": 1e-2, "eval.prompt": "the"}
    config = override(config, FP16 | changes)
    jaxlm.fit(override(config, {"train.stop_at": 10}))
    jaxlm.fit(config)
    start, *rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert rows[-1]["val_loss"] < start["val_loss"] - 2
    counters = saved_arrays(tmp_path / "run/checkpoints/20", "counters")
    assert counters["loss_scale"] == rows[-1]["loss_scale"] == 2.0 ** (16 - rows[-1]["skipped_steps"])
    assert counters["steps_at_scale"] > 10  # so it went on counting through the pause
    (sample,) = (event for event in read_jsonl(tmp_path / "run/events.jsonl") if event["event"] == "sample")
    assert len(sample["text"]) > len("the")
    assert set(jaxlm.load(tmp_path / "run").generate("the", max_tokens=4, temperature=0)) <= set(" theacdogsrnumf")
