"""The mixture-of-experts layer, against every expert applied to every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlm import LoraConfig, MeshConfig, ModelConfig
from jaxlm.errors import InputError
from jaxlm.model.experts import Experts, with_backend
from jaxlm.model.flops import flops_per_token
from jaxlm.model.lora import model_to_train, trained_names
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import bind, count_parameters, declared
from jaxlm.parallel.sharding import build_mesh, jit_on
from tests.model.support import assert_cached_decoding_equals_the_full_pass
from tests.support import assert_trees_close, random_state, small_program

EVERYTHING = {"mlp_bias": True, "shared_expert_width": 8, "shared_expert_gate": True, "normalize_top_k": False}


def plain(config, params, x):
    def linear(name, x):
        return x @ params[f"{name}.kernel"] + params.get(f"{name}.bias", 0)

    def expert(number):
        def own(name, x):
            return x @ params[f"{name}.kernel"][number] + (params[f"{name}.bias"][number] if config.mlp_bias else 0)

        if config.activation == "gelu":
            return own("down", jax.nn.gelu(own("up", x), approximate=False))
        return own("down", jax.nn.silu(own("gate", x)) * own("up", x))

    probs = jax.nn.softmax(linear("router", x))
    rank = (probs[..., None, :] > probs[..., None]).sum(-1)
    kept = jnp.where(rank < config.experts_per_token, probs, 0)
    kept /= kept.sum(-1, keepdims=True) if config.normalize_top_k else 1
    y = sum(kept[..., number, None] * expert(number) for number in range(config.experts))
    if config.shared_expert_width:
        shared = linear("shared.down", jax.nn.silu(linear("shared.gate", x)) * linear("shared.up", x))
        y += jax.nn.sigmoid(linear("shared_gate", x)) * shared
    return y


@pytest.mark.parametrize(
    ("fields", "mesh", "backend"),
    [
        ({"activation": "gelu", "experts_per_token": 1, "mlp_bias": True, "normalize_top_k": False}, {}, "tile-loop"),
        (EVERYTHING | {"experts_per_token": 3}, {"fsdp": 2, "expert": 2, "tensor": 2}, "tiles"),
        pytest.param({"mlp_bias": True}, {"expert": 4}, "tile-loop", marks=pytest.mark.slow),
    ],
)
def test_outputs_and_gradients_are_right_even_when_all_tokens_choose_one_expert(fields, mesh, backend):
    config = ModelConfig(width=16, experts=4, expert_width=12, **fields).resolved()
    layer, random = with_backend(Experts(config), backend), np.random.default_rng(0)
    params = {name: random.normal(0, 0.3, each.shape).astype(np.float32) for name, each in declared(layer).items()}
    x, d_out = random.standard_normal((2, 4, 80, 16), np.float32)

    def results(forward, params, x):
        y, backward = jax.vjp(forward, params, x)
        return y, backward(d_out / 100)

    devices = build_mesh(MeshConfig(**mesh), jax.devices()[: int(np.prod(list(mesh.values())))])
    ours = jit_on(devices, lambda *inputs: results(lambda params, x: bind(layer, params)(x)[0], *inputs))
    reference = jax.jit(lambda *inputs: results(lambda params, x: plain(config, params, x), *inputs))
    for bias in ([0, 0, 0, 0], [0, 0, 12, -12]):
        params["router.bias"] = np.float32(bias)
        assert_trees_close(ours(params, x), reference(params, x), 2e-5)
    assert ((x @ params["router.kernel"] + bias).argmax(-1) == 2).all()


def test_cached_decoding_equals_the_full_pass():
    fields = {"experts": 4, "dense_layers": 1} | EVERYTHING
    program = small_program({f"model.{name}": value for name, value in fields.items()})
    assert_cached_decoding_equals_the_full_pass(program, random_state(program).params)


def test_flops_count_only_the_experts_that_a_token_goes_to():
    dense = Transformer(ModelConfig(vocab_size=100, mlp_width=96).resolved())
    sparse = Transformer(ModelConfig(vocab_size=100, experts=8, experts_per_token=3, expert_width=32).resolved())
    routers = 4 * 256 * 8
    assert count_parameters(sparse, active=True) == count_parameters(dense) + routers
    assert flops_per_token(sparse, 64).masked == flops_per_token(dense, 64).masked + 6 * routers


def test_lora_adapts_attention_and_the_dense_and_shared_mlps_but_no_expert():
    def adapted(targets=(), **fields):
        lora = LoraConfig(rank=2, targets=targets)
        model = model_to_train(ModelConfig(vocab_size=8, experts=4, **fields).resolved(), lora)
        return {name.rsplit(".", 2)[0] for name in trained_names(model, lora)}

    assert adapted() == {"blocks.attention"}
    assert adapted(["up"], dense_layers=1, shared_expert_width=8) == {"dense_blocks.mlp", "blocks.mlp.shared"}
    with pytest.raises(InputError, match=r"experts take no adapters.*choose from q, k, v, o"):
        adapted(["up"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"expert_width": 8}, "model.expert_width needs model.experts"),
        ({"experts": 2, "experts_per_token": 3}, "must not exceed model.experts"),
        ({"experts": 2, "dense_layers": 4}, "must be less than model.layers"),
        ({"experts": 2, "shared_expert_gate": True}, "needs model.shared_expert_width"),
        ({"experts": 2, "block": "my.Block"}, "cannot be used with model.block"),
    ],
)
def test_contradictions_are_refused(fields, message):
    assert message in " ".join(ModelConfig(**fields).problems())
