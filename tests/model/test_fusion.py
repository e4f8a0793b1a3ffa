"""A GPU's fused step, on CPUs, against the plain one."""

import jax
import numpy as np
import pytest

from jaxlm.training.state import Program
from jaxlm.training.step import lower_step
from tests.support import assert_trees_close, differentiator, random_batch, random_state, small_program

NEOX = {"model.norm": "layer", "model.activation": "gelu", "model.attention_bias": "all", "model.mlp_bias": True}
GEMMA = {"model.norm": "zero_centered_rms", "model.norm_position": "both", "model.activation": "geglu"}
HYBRID = {"model.attention_interval": 2, "model.attention_gate": True, "model.delta_key_dim": 8}
QWEN = {"model.qk_norm": True, "model.attention_bias": "qkv", "model.tie_embeddings": True, "model.mlp_bias": True}


@pytest.mark.parametrize(
    ("model", "how", "devices"),
    [
        (QWEN, {"mesh.data": 2, "mesh.tensor": 2, "train.micro_batch_size": 2, "train.remat": "qkv"}, 4),
        (NEOX, {"mesh.fsdp": 2, "mesh.tensor": 2, "train.scan_layers": True}, 4),
        (GEMMA | {"model.attention_gate": True}, {}, 1),
        ({"model.norm_position": "after", "model.qk_norm": "all_heads", "model.activation": "relu2"}, {}, 1),
        pytest.param(HYBRID, {"mesh.tensor": 2}, 2, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
    ids=["unrolled and accumulating", "scanned", "norms on both sides", "norms after", "hybrid"],
)
def test_the_loss_and_gradients_are_the_plain_models(model, how, devices, monkeypatch):
    plain = small_program(model)
    arguments = (random_state(plain).params, {}, random_batch(0))
    expected = differentiator(plain)(*arguments)
    monkeypatch.setattr(Program, "fuses_matmuls", True)
    assert_trees_close(differentiator(small_program(model | how, devices))(*arguments), expected, 1e-5)


@pytest.mark.parametrize(
    "how",
    [
        {"train.precision": "fp16-mixed", "train.micro_batch_size": 2},
        {"train.precision": "bf16-true", "train.micro_batch_size": 2, "mesh.fsdp": 2, "train.scan_layers": True},
    ],
    ids=["scaled float16", "bfloat16, with pipelined layers"],
)
def test_in_16_bits_the_gradients_are_near_float32s(how, monkeypatch):
    plain = small_program()
    params, batch = random_state(plain).params, random_batch(0)
    expected = jax.device_get(differentiator(plain)(params, {}, batch)[1])
    monkeypatch.setattr(Program, "fuses_matmuls", True)
    monkeypatch.setattr(Program, "prefetches_weights", "mesh.fsdp" in how)
    program = small_program(how, how.get("mesh.fsdp", 1))
    scale = 1024.0 if program.scales_loss else 1.0
    params = {name: x.astype(program.weight_dtype) for name, x in params.items()}
    actual = differentiator(program, scale)(params, {}, batch)[1]
    for name, wanted in expected.items():
        assert np.linalg.norm(actual[name] - wanted) < 0.03 * np.linalg.norm(wanted), name


def test_a_layer_has_three_matmuls_fewer_in_each_pass(monkeypatch):
    def matmuls():
        return lower_step(small_program()).as_text().count("dot_general")

    plain = matmuls()
    monkeypatch.setattr(Program, "fuses_matmuls", True)
    assert plain - matmuls() >= 2 * 3 * 2  # a function that the layers share is in the text once
