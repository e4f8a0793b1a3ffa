"""`train.quantize` in a step and in a run."""

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.training.state import abstract_state
from tests.accelerators import candidate_of
from tests.kernels.test_remat import equations
from tests.support import differentiator, random_batch, random_state, small_program
from tests.training.post_training import post_config
from tests.training.runs import assert_same_run, fit, history


def test_it_covers_each_projection_both_ways_and_spares_the_head_and_the_router():
    experts = {"model.experts": 4, "model.expert_width": 16, "model.shared_expert_width": 24, "model.layers": 1}
    program = small_program(experts | {"train.quantize": "fp8"})
    traced = differentiator(program).trace(abstract_state(program).params, {}, random_batch(0))
    casts = (
        each.outvars[0].aval for each in equations(traced.jaxpr.jaxpr) if each.primitive.name.startswith("convert")
    )
    gradients = sorted(each.shape[-1] for each in casts if each.dtype == "float8_e5m2")
    assert gradients == sorted(
        2 * [32, 16, 16, 32, 24, 24, 32]
    )  # for the input and the kernel of q, k, v, o and the MLP
    assert abstract_state(program) == abstract_state(small_program(experts))


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize(
    ("changes", "devices"),
    [
        pytest.param({"train.remat": "matmuls", "train.scan_layers": True}, 1, marks=pytest.mark.slow),
        pytest.param(
            {"mesh.data": 2, "mesh.context": 2, "train.precision": "bf16-mixed"}, 8, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_gradients_are_near_float32_s(kind, changes, devices):
    def gradients(program):
        found = differentiator(program)(random_state(program).params, {}, random_batch(0))[1]
        return np.concatenate([np.ravel(x) for x in jax.device_get(jax.tree.leaves(found))])

    expected, actual = gradients(small_program()), gradients(small_program(changes | {"train.quantize": kind}, devices))
    assert 0.003 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < {"fp8": 0.2, "int8": 0.05}[kind]


def test_on_a_gpu_a_reference_and_its_model_are_both_unfused_and_a_teacher_stays_exact():
    def setting(flags):
        candidate = candidate_of("llama_1b", "h100-1", f"--model.layers 1 --train.quantize fp8 {flags}")
        return candidate.fuses_matmuls, candidate.reference_matmuls

    assert (setting(""), setting("--objective.name dpo")) == ((True, "none"), (False, "fp8"))
    distilling = small_program({"train.quantize": "fp8", "objective.name": "distill", "objective.teacher": "large"})
    assert distilling.reference_matmuls == "none"


@pytest.mark.exhaustive
def test_a_run_resumes_exactly_and_its_reference_rounds_alike(tmp_path, use_devices, capsys):
    use_devices(1)
    config = post_config("dpo", tmp_path, {"train.quantize": "fp8"})
    fit(config, {"out_dir": str(tmp_path / "unbroken")})
    assert "a CPU only emulates train.quantize=fp8" in capsys.readouterr().err
    fit(config, {"train.stop_at": 3})
    with pytest.raises(InputError, match=r"train\.quantize: was fp8, now none"):
        fit(config, {"train.quantize": "none"})
    fit(config)
    assert_same_run(config.out_dir, tmp_path / "unbroken", 6)
    assert history(config.out_dir)[1]["loss"] == pytest.approx(np.log(2), abs=1e-3)


@pytest.mark.exhaustive
def test_tiny_ends_near_its_float32_loss(tmp_path, use_devices):
    use_devices(1)
    config = jaxlm.config_from("tiny", **{"eval.every": 0, "eval.at_start": False, "eval.prompt": None})
    losses = {
        kind: jaxlm.fit(override(config, {"out_dir": str(tmp_path / kind), "train.quantize": kind}))["val_loss"]
        for kind in ("none", "fp8", "int8")
    }
    print(losses)
    assert len(set(losses.values())) == 3
    assert losses == pytest.approx(dict.fromkeys(losses, losses["none"]), rel=0.015)
