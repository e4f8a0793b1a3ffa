import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import LoraConfig, ModelConfig
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.model.flops import flops_per_token
from jaxlm.model.lora import adapted_kernels, is_adapter, merge
from jaxlm.model.weights import bind, count_parameters, declared
from jaxlm.parallel.sharding import jit_on
from jaxlm.training.state import abstract_frozen, abstract_state, initial_state
from jaxlm.training.step import lower_step
from tests.support import (
    assert_trees_close,
    assert_trees_equal,
    differentiator,
    random_batch,
    small_program,
    take_steps,
)

SHAPE = {"model.vocab_size": 32_768, "model.width": 64, "model.kv_heads": 4, "model.mlp_width": 192}


def without_lora(program):
    return dataclasses.replace(program, config=override(program.config, {"lora": LoraConfig()}))


def frozen_for(program):
    base = initial_state(without_lora(program)).params
    return {name: base[name].astype(like.dtype) for name, like in abstract_frozen(program).items()}


def logits(program, params):
    def forward(params, batch):
        model = bind(program.model, params)
        return model(batch.tokens, batch.segments, batch.positions, program.execution)[0] @ model.output_head.T

    return jit_on(program.mesh, forward)(params, random_batch(0))


def test_parameter_counts():
    program = small_program(SHAPE | {"lora.rank": 16})
    assert count_parameters(without_lora(program).model) == 4_301_120
    assert sum(like.size for like in abstract_state(program).params.values()) == 40_960


@functools.cache
def four_steps(precision, devices):
    """Checks what must hold on any mesh, and returns the losses and the adapter."""
    program = small_program(SHAPE | {"lora.rank": 16, "train.precision": precision, "optim.clip_norm": 0.1}, devices)
    base, frozen, state = without_lora(program), frozen_for(program), initial_state(program)
    start, base_before = jax.tree.map(np.array, (state.params, frozen))

    assert {x.dtype for x in frozen.values()} == {jnp.dtype(program.execution.dtype)}
    assert {x.dtype.name for x in jax.tree.leaves((state.params, state.optimizer)) if x.ndim} == {"float32"}
    assert sum(x.size for x in jax.tree.leaves(state.optimizer) if x.ndim) == 2 * 40_960

    loss, gradients = differentiator(program, out_shardings=None)(state.params, frozen, random_batch(0))
    assert all(map(is_adapter, gradients))
    for name, gradient in gradients.items():  # FSDP splits the model's width, which one side of each adapter has
        has_width = "width" in declared(program.model)[name].axes
        assert gradient.addressable_shards[0].data.size == gradient.size // (devices if has_width else 1)

    assert_trees_equal(logits(program, frozen | state.params), np.asarray(logits(base, frozen)))
    assert_trees_close(loss, differentiator(base)(frozen, {}, random_batch(0))[0], 1e-6)
    for name, a, b in adapted_kernels(start):
        assert a.any()
        assert_trees_equal(
            jax.jit(merge, static_argnums=3)(frozen[name], a, b, frozen[name].dtype)[0], base_before[name]
        )

    state, measures = take_steps(program, 4, state=state, frozen=frozen)
    assert all(step["grad_norm"] > 0.1 for step in measures)
    assert all((np.asarray(state.params[name]) != start[name]).mean() > 0.99 for name in start)
    assert_trees_equal(frozen, base_before)
    return np.array([step["loss"] for step in measures]), jax.device_get(state.params)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_one_device_and_two_agree_in_float32():
    assert_trees_close(four_steps("float32", 2), four_steps("float32", 1), 1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_one_device_and_two_agree_in_bfloat16():
    assert_trees_close(four_steps("bf16-mixed", 2)[0], four_steps("bf16-mixed", 1)[0], 1e-2)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_dropout_is_the_same_however_the_step_is_computed():
    def adapter(changes, devices=1):
        program = small_program({"lora.rank": 4, "lora.dropout": 0.5} | changes, devices)
        return jax.device_get(take_steps(program, 3, frozen=frozen_for(program))[0].params)

    sharded = {"mesh.data": 2, "mesh.tensor": 2, "train.micro_batch_size": 1, "train.remat": "full"}
    plain, name = adapter({}), "blocks.mlp.up.lora_b"
    assert_trees_close(adapter(sharded | {"train.scan_layers": True}, 8), plain, 1e-5)
    assert np.abs(adapter({"lora.dropout": 0.0})[name] - plain[name]).max() > 1e-3


@pytest.mark.slow
def test_frozen_weights_cost_no_gradient():
    # Wide and short, and with a number of tokens that gives no activation the shape of a weight.
    shape = {"model.width": 512, "model.mlp_width": 2048, "model.vocab_size": 32_768, "train.batch_size": 48}
    programs = [small_program(shape | {"lora.rank": rank}) for rank in (0, 1)]
    full, lora = (lower_step(program).compile().as_text() for program in programs)
    for gradient in ("f32[512,2048]", "f32[32768,512]"):
        assert [
            any(f"= {gradient}" in line and " dot(" in line for line in text.splitlines()) for text in (full, lora)
        ] == [True, False]


@pytest.mark.parametrize(
    ("changes", "whole"),
    [
        ({"lora.also_train": ("head",)}, {"head"}),
        ({"lora.also_train": ("head",), "model.tie_embeddings": True}, {"embedding"}),
        (
            {"lora.also_train": ("norms", "embeddings"), "train.precision": "bf16-true"},
            {"embedding", "norm.scale", "blocks.mlp_norm.scale", "blocks.attention_norm.scale"},
        ),
    ],
)
def test_what_trains(changes, whole):
    params = abstract_state(small_program({"lora.rank": 2, "lora.targets": ("v",)} | changes)).params
    assert set(params) == whole | {"blocks.attention.v.lora_a", "blocks.attention.v.lora_b"}
    assert all(like.dtype == jnp.float32 for like in params.values())


def test_a_model_without_a_gate_has_six_targets():
    model = ModelConfig(activation="gelu").resolved()
    assert LoraConfig(rank=1).resolved(model).targets == ("q", "k", "v", "o", "up", "down")
    with pytest.raises(InputError, match="choose from q, k, v, o, up, down"):
        LoraConfig(rank=1, targets=("gate",)).resolved(model)


def test_flops_match_a_hand_count():
    program = small_program({"lora.rank": 2, "lora.targets": ("q", "down")})
    frozen = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) + 257 * 32  # forward, and the gradient of the input
    adapters = 2 * 2 * ((32 + 32) + (48 + 32))  # those two, and their own gradient
    attention = 3 * 2 * (2 * 2 * 4 * 8) * (1 + 2 + 3 + 4) / 4
    assert flops_per_token(program.model, 4, program.trained).masked == 4 * frozen + 6 * adapters + attention
