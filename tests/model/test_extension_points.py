"""What later features will add: a group of blocks, a mesh axis, an activation function, a matmul."""

import functools
import inspect
import typing

import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import ModelConfig
from jaxlm.model import transformer
from jaxlm.model.flops import flops_per_token
from jaxlm.model.layers import ACTIVATIONS, Block
from jaxlm.model.lora import with_adapters
from jaxlm.model.weights import bind, declared, unstacked
from jaxlm.parallel.sharding import jit_on
from jaxlm.training import diagnostics
from jaxlm.training.diagnostics import to_metrics
from jaxlm.training.state import Program
from tests.model.support import assert_cached_decoding_equals_the_full_pass, forward
from tests.support import assert_trees_close, differentiator, random_batch, random_state, small_program, take_steps

WINDOWED = {"model.layers": 6, "model.window": 4, "model.attention_pattern": ("local", "global")}


class Reporting(Block):
    """Computes what `Block` does, and reports a weight by which a test can tell its layer."""

    def __call__(self, x, rotate, attend):
        return super().__call__(x, rotate, attend)[0], {"scale": jnp.full(x.shape[:2], self.mlp_norm.scale[...][0])}


def use_two_groups(monkeypatch, first, size):
    def block_groups(config):
        return {"blocks": (first(config), range(size)), "upper": (Reporting(config), range(size, config.layers))}

    monkeypatch.setattr(transformer, "block_groups", block_groups)


def in_two_groups(params, size):
    lower = {name: x[:size] for name, x in params.items() if name.startswith("blocks.")}
    return params | lower | {name.replace("blocks.", "upper."): params[name][size:] for name in lower}


@pytest.mark.parametrize(("scan", "fuse"), [(True, False), (False, True)], ids=["scanned", "unrolled and fused"])
def test_two_groups_train_as_one_with_the_same_weights_does(monkeypatch, scan, fuse):
    one = small_program(WINDOWED | {"train.scan_layers": True})
    params, batch = random_state(one).params, random_batch(0)
    loss, grads = differentiator(one)(params, {}, batch)
    use_two_groups(monkeypatch, Block, 3)  # the second group starts in the middle of the attention pattern
    monkeypatch.setattr(Program, "fuses_matmuls", fuse)
    two = small_program(WINDOWED | {"train.scan_layers": scan, "train.remat": "attention"})
    assert_trees_close(differentiator(two)(in_two_groups(params, 3), {}, batch), (loss, in_two_groups(grads, 3)), 1e-5)
    assert flops_per_token(two.model, 32) == flops_per_token(one.model, 32)


@pytest.mark.parametrize(("first", "reported"), [(Block, slice(2, None)), (Reporting, slice(None))])
@pytest.mark.parametrize("scan", [True, False])
def test_aux_is_stacked_in_order_over_the_layers_that_return_it(monkeypatch, scan, first, reported):
    params = random_state(small_program(WINDOWED)).params
    use_two_groups(monkeypatch, first, 2)
    program = small_program(WINDOWED | {"train.scan_layers": scan})
    _, aux = forward(program, in_two_groups(params, 2), random_batch(0).tokens)
    np.testing.assert_array_equal(aux["scale"][:, 7, 31], params["blocks.mlp_norm.scale"][reported, 0])


def test_alternating_groups_log_their_norms_in_the_order_of_the_layers():
    program = small_program({"model.layers": 3, "model.attention_interval": 2, "log.per_layer": True})
    params = random_state(program).params
    table = jit_on(program.mesh, functools.partial(diagnostics.norm_table, program))(params, params, params)
    middle = sum((x**2).sum() for name, x in params.items() if name.startswith("blocks."))
    np.testing.assert_allclose(table[2, 1], middle, rtol=1e-5)  # row 0 is the whole model's


def test_two_groups_log_the_norms_of_each_layer(monkeypatch):
    use_two_groups(monkeypatch, Block, 1)
    program = small_program({"model.layers": 3, "log.per_layer": True})
    params = random_state(program).params
    row = to_metrics(take_steps(program, 1, state=random_state(program), diagnose=True)[1][0], {})
    for layer, (group, index) in enumerate([("blocks.", 0), ("upper.", 0), ("upper.", 1)]):
        square = sum((x[index] ** 2).sum() for name, x in params.items() if name.startswith(group))
        assert row[f"param_norm/layer_{layer}"] == pytest.approx(square**0.5, rel=1e-5)


def test_two_groups_decode(monkeypatch):
    use_two_groups(monkeypatch, Block, 3)
    program = small_program(WINDOWED)
    assert_cached_decoding_equals_the_full_pass(program, random_state(program).params)


def test_each_activation_has_a_function_that_takes_a_gate_only_if_its_name_says_so():
    assert set(typing.get_args(typing.get_type_hints(ModelConfig)["activation"])) == set(ACTIVATIONS)
    for name, function in ACTIVATIONS.items():
        required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
        assert len(required) == 1 + ModelConfig(activation=name).has_gated_mlp, name


def test_a_linear_takes_another_matmul_and_keeps_its_adapter():
    program = small_program()
    model = with_adapters(program.config.model, {"up": 2}, scale=3.0)
    model.blocks.mlp.up.matmul = lambda x, kernel: x @ jnp.round(kernel, 1)
    random = np.random.default_rng(0)
    params = {name: random.standard_normal(param.shape, np.float32) for name, param in declared(model).items()}
    x = random.standard_normal((2, 5, 32), np.float32)
    actual = jit_on(program.mesh, lambda params: unstacked(bind(model, params).blocks)[1].mlp.up(x))(params)
    kernel, a, b = (params[f"blocks.mlp.up.{name}"][1] for name in ("kernel", "lora_a", "lora_b"))
    np.testing.assert_allclose(actual, x @ kernel.round(1) + 3 * x @ a @ b, atol=1e-4)
