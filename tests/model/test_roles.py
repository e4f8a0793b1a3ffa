"""A custom block with experts and a router, and one whose kernel is stored as int8."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxlm
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.extend import Attention, Block, Norm, weight
from jaxlm.inference.generation import by_layer
from jaxlm.model.flops import flops_per_token
from jaxlm.parallel.sharding import jit_on
from jaxlm.training.diagnostics import to_metrics
from jaxlm.training.estimates import Candidate, local_target
from jaxlm.training.state import abstract_frozen, abstract_state, initial_state
from jaxlm.training.step_checks import check_step
from tests.model.support import assert_cached_decoding_equals_the_full_pass
from tests.support import assert_trees_close, differentiator, random_batch, random_state, small_program, take_steps

EXPERTS, INT8 = ({"model.block": f"{__name__}.{name}"} for name in ("Experts", "Quantized"))
LORA = {"lora.rank": 2, "init_from": "base"}
dtypes_seen = {}


class Experts(Block):
    """Two of six experts. `down` shards its experts, and `up` each expert's matrix."""

    def __init__(self, config):
        width = ("width", config.width)
        self.attention_norm, self.attention = Norm(config, config.width), Attention(config)
        self.gate = weight(width, ("experts", 6), role="router", std=0.1)
        self.up = weight(("experts", 6), width, ("mlp", 12), role="expert", std=0.1, share=2 / 6)
        self.down = weight(("mlp", 6), (None, 12), width, role="expert", std=0.1, share=2 / 6)

    def __call__(self, x, rotate, attend):
        dtypes_seen.update(router=self.gate[...].dtype, expert=self.up[...].dtype)
        x += self.attention(self.attention_norm(x), rotate, attend)
        logits = x @ self.gate[...]
        shares = jax.nn.softmax(logits, where=logits >= jax.lax.top_k(logits, 2)[0][..., -1:])
        hidden = jax.nn.gelu(jnp.einsum("bsw,ewh->bseh", x, self.up[...]))
        return x + jnp.einsum("bse,bseh,ehw->bsw", shares, hidden, self.down[...]), {}


def test_flops_and_activations_count_the_experts_that_a_token_uses():
    program = small_program(EXPERTS)
    attention, router, two_experts, head = 32 * (32 + 16 + 16 + 32), 32 * 6, 2 * 2 * 32 * 12, 257 * 32
    used, scores = 2 * (attention + router + two_experts) + head, 12 * 2 * 32 * 32
    assert flops_per_token(program.model, 32).palm == pytest.approx(6 * used + scores)
    assert flops_per_token(program.model, 32, trained=()).palm == pytest.approx(4 * used + scores)
    sizes = Candidate.of(program, local_target()).sizes
    assert (sizes.mlp_inputs, sizes.mlp_outputs) == pytest.approx((2 * 12, 6 + 2 * 12 + 2 * 32 - 32))
    assert sizes.in_a_layer - sizes.used_in_a_layer == pytest.approx(2 * two_experts)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_experts_are_cast_and_a_router_stays_in_float32(precision):
    program = small_program(EXPERTS | {"train.precision": precision, "train.scan_layers": True})
    params = initial_state(program).params
    assert params["blocks.gate"].dtype == jnp.float32
    assert params["blocks.up"].dtype == program.weight_dtype
    jax.eval_shape(differentiator(program), params, {}, random_batch(0))
    assert dtypes_seen == {"router": jnp.float32, "expert": jnp.bfloat16}
    decoding = by_layer(program.model, params, jnp.bfloat16)
    assert (decoding["blocks.gate"][0].dtype, decoding["blocks.up"][0].dtype) == (jnp.float32, jnp.bfloat16)


def test_lora_freezes_experts_and_routers_whatever_their_names():
    lora = EXPERTS | LORA | {"train.precision": "bf16-mixed", "lora.also_train": ("norms",)}
    frozen = abstract_frozen(small_program(lora | {"lora.targets": ("q",)}))
    assert (frozen["blocks.gate"].dtype, frozen["blocks.up"].dtype) == (jnp.float32, jnp.bfloat16)
    with pytest.raises(InputError, match="Linear named gate, up, down"):
        check_step(small_program(lora))


@pytest.mark.parametrize(("mesh", "devices"), [({}, 1), ({"mesh.fsdp": 4, "mesh.tensor": 2}, 8)])
def test_muon_takes_each_experts_matrix_on_its_own_and_leaves_a_router_to_adamw(mesh, devices):
    program = small_program(EXPERTS | mesh | {"optim.name": "muon", "optim.weight_decay": 0.3}, devices)
    params, optim, random = random_state(program).params, program.config.optim, np.random.default_rng(1)
    # Experts whose gradients differ in size, which one norm for all of them would not even out.
    grads = {name: random.standard_normal(x.shape, np.float32) for name, x in params.items()}
    grads["blocks.up"] *= np.float32(10.0 ** -np.arange(6))[:, None, None]

    def update(optimizer, grads, params):
        return optimizer.update(grads, optimizer.init(params), params)[0]

    actual = jit_on(program.mesh, lambda *trees: update(program.optimizer(1.0), *trees))(grads, params)
    muon = optax.contrib.muon(1.0, beta=optim.beta1, eps=1e-15, weight_decay=0.3, consistent_rms=0.2)
    for name in ("blocks.up", "blocks.down"):
        each = [list(tree[name].reshape(12, *tree[name].shape[2:])) for tree in (grads, params)]
        expected = np.reshape(jax.jit(lambda *trees: update(muon, *trees))(*each), params[name].shape)
        np.testing.assert_allclose(actual[name], expected, atol=1e-4)
    adamw = optax.adamw(1.0, optim.beta1, optim.beta2, optim.eps, weight_decay=0.3)
    assert_trees_close(actual["blocks.gate"], update(adamw, grads["blocks.gate"], params["blocks.gate"]), 1e-5)


def test_a_sharded_step_with_experts_logs_each_layers_norm():
    how = {"mesh.fsdp": 2, "mesh.tensor": 2, "optim.name": "muon", "log.per_layer": True}
    program = small_program(EXPERTS | how, devices=4)
    row = to_metrics(take_steps(program, 1, state=random_state(program), diagnose=True)[1][0], {})
    square = sum((x[1] ** 2).sum() for name, x in random_state(program).params.items() if name.startswith("blocks."))
    assert row["param_norm/layer_1"] == pytest.approx(square**0.5, rel=1e-5)


def test_experts_decode():
    program = small_program(EXPERTS)
    assert_cached_decoding_equals_the_full_pass(program, random_state(program).params)


class Int8Kernel(nnx.Module):
    def __init__(self, inputs, outputs):
        self.values = weight(inputs, outputs, role="matrix", dtype=jnp.int8)
        self.scales = weight(outputs, role="quantization", dtype=jnp.float32)

    def __getitem__(self, _):
        assert self.values[...].dtype == jnp.int8
        return self.values[...] * self.scales[...]


class Quantized(Block):
    def __init__(self, config):
        super().__init__(config)
        self.mlp.up.kernel = Int8Kernel(self.mlp.up.inputs, self.mlp.up.outputs)


def quantized(params):
    """The weights for `Quantized`, and those of the plain model that equals it."""
    kernel = params["blocks.mlp.up.kernel"]
    scales = np.abs(kernel).max(1) / np.float32(127)
    values = np.int8(np.round(kernel / scales[:, None]))
    stored = {name: x for name, x in params.items() if x is not kernel}
    stored |= {"blocks.mlp.up.kernel.values": values, "blocks.mlp.up.kernel.scales": scales}
    return stored, params | {"blocks.mlp.up.kernel": values * scales[:, None]}


@pytest.mark.parametrize(
    ("how", "devices"), [({}, 1), ({"mesh.fsdp": 2, "mesh.tensor": 2, "train.scan_layers": True}, 4)]
)
def test_an_adapter_on_an_int8_kernel_gets_the_gradients_of_the_dequantized_one(how, devices):
    lora = LORA | {"lora.also_train": ("norms",)}
    plain, program = small_program(lora), small_program(lora | INT8 | how, devices)
    trained = random_state(plain).params
    base = {name: x for name, x in random_state(small_program()).params.items() if name not in trained}
    stored, dequantized = quantized(base)
    assert {name: x.dtype for name, x in abstract_frozen(program).items()} == {n: x.dtype for n, x in stored.items()}
    assert abstract_state(program).params.keys() == trained.keys()
    expected = differentiator(plain)(trained, dequantized, random_batch(0))
    assert np.abs(expected[1]["blocks.mlp.up.lora_a"]).max() > 1e-4
    assert_trees_close(differentiator(program)(trained, stored, random_batch(0)), expected, 1e-5)
    assert flops_per_token(program.model, 32, program.trained) == flops_per_token(plain.model, 32, plain.trained)


def test_an_int8_kernel_keeps_its_dtypes_in_bfloat16_and_in_decoding():
    program = small_program(LORA | INT8 | {"train.precision": "bf16-true"})
    frozen = {name: jnp.zeros(like.shape, like.dtype) for name, like in abstract_frozen(program).items()}
    weights = by_layer(program.model, frozen | random_state(program).params, jnp.bfloat16)
    dtypes = [
        weights[f"blocks.mlp.{name}"][0].dtype for name in ("up.kernel.values", "up.kernel.scales", "down.kernel")
    ]
    assert dtypes == [jnp.int8, jnp.float32, jnp.bfloat16]


def test_an_integer_weight_is_never_trained():
    with pytest.raises(InputError, match=r"up.kernel.values is stored as int8, which cannot be trained"):
        check_step(small_program(INT8 | {"model.vocab_size": None}))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_experts_train_and_generate_and_a_saved_float_is_never_cast_to_an_integer(config, use_devices, monkeypatch):
    use_devices(1)
    last = jaxlm.fit(override(config, EXPERTS | {"optim.lr": 0.01, "optim.name": "muon"}))
    assert last["loss"] < 5
    assert jaxlm.load(config.out_dir, block=EXPERTS["model.block"]).generate("the", max_tokens=4)

    def declare_as_int8(self, config, declare=Experts.__init__):
        declare(self, config)
        self.up = weight(("experts", 6), ("width", 32), ("mlp", 12), role="expert", dtype=jnp.int8)

    monkeypatch.setattr(Experts, "__init__", declare_as_int8)
    with pytest.raises(InputError, match=r"blocks.up as float32, which cannot be cast to int8"):
        jaxlm.load(config.out_dir, block=EXPERTS["model.block"]).score("the cat")


class Scaled(Block):
    """Its kernel is a module, as a quantized one is, but of floats that can be trained."""

    def __init__(self, config):
        super().__init__(config)
        self.mlp.up.kernel = ScaledKernel(self.mlp.up.inputs, self.mlp.up.outputs)


class ScaledKernel(nnx.Module):
    def __init__(self, inputs, outputs):
        self.values = weight(inputs, outputs, role="matrix", std=0.1)
        self.scales = weight(outputs, role="quantization", mean=1.0)

    def __getitem__(self, _):
        return self.values[...] * self.scales[...]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_adapter_on_a_kernel_of_several_weights_is_scored_but_not_merged(config, use_devices, tmp_path):
    use_devices(1)
    block, lora = f"{__name__}.Scaled", str(tmp_path / "lora")
    jaxlm.fit(override(config, {"model.block": block}))
    tuned = override(config, {"model": jaxlm.ModelConfig(block=block), "data.tokenizer": None})
    jaxlm.fit(override(tuned, {"init_from": config.out_dir, "out_dir": lora, "lora.rank": 2, "optim.lr": 0.01}))
    base, adapted = (jaxlm.load(folder, block=block).score("the cat sat") for folder in (config.out_dir, lora))
    assert adapted.loss < base.loss
    with pytest.raises(InputError, match=r"cannot merge .* blocks.mlp.up.kernel is stored as several weights"):
        jaxlm.fit(override(tuned, {"init_from": lora, "out_dir": str(tmp_path / "merged")}))
