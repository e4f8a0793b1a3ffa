"""`model.block`: the shipped example through every command, and blocks with mistakes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxlm
from jaxlm import ModelConfig
from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.extend import Attention, Block, Linear, Norm, weight
from jaxlm.model.transformer import Transformer
from jaxlm.training.state import Program, abstract_state
from tests.model.support import assert_cached_decoding_equals_the_full_pass
from tests.support import (
    assert_trees_close,
    assert_trees_equal,
    config_file,
    differentiator,
    random_batch,
    random_state,
    read_jsonl,
    run_jaxlm,
    saved_arrays,
    small_config,
    small_program,
)
from tests.training.runs import events

EXAMPLE = "examples.custom_block.GatedBlock"
SHARDED = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}


def train(config, folder, *flags):
    result = run_jaxlm("train", "--config", config_file(config, folder.with_suffix(".py")), "--out_dir", folder, *flags)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def example_config(text_file):
    changes = {"model.block": EXAMPLE, "data.train": str(text_file), "optim.lr": 0.01, "eval.prompt": "the"}
    return small_config(changes | {"checkpoint.every": 3})


@pytest.fixture(scope="module")
def run(example_config, tmp_path_factory):
    return train(example_config, tmp_path_factory.mktemp("block") / "run")


@pytest.mark.slow
def test_the_example_trains_its_own_weights_and_resumes_bit_for_bit(run, example_config, tmp_path):
    rows = [row for row in read_jsonl(run / "metrics.jsonl") if "loss" in row]
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.5
    assert rows[0]["attention_gate"] == pytest.approx(0.5, abs=0.02)
    assert events(run, "sample")[0]["text"].startswith("the")
    params = saved_arrays(run / "checkpoints/6")
    assert params["blocks.mlp_scale"].shape == (2, 32)
    assert 0.001 < np.abs(params["blocks.mlp_scale"] - 0.1).mean() < 0.1

    resumed = train(example_config, tmp_path / "resumed", "--resume", run / "checkpoints/3")
    assert read_jsonl(resumed / "metrics.jsonl")[0]["step"] == 4
    assert_trees_equal(saved_arrays(resumed / "checkpoints/6"), params)


@pytest.mark.slow
def test_the_example_is_scored_and_takes_lora(run, example_config, tmp_path, use_devices):
    use_devices(1)
    changes = {"model": ModelConfig(block=EXAMPLE), "data.tokenizer": None, "lora.rank": 4, "lora.dropout": 0.1}
    jaxlm.fit(override(example_config, changes | {"init_from": str(run), "out_dir": str(tmp_path / "lora")}))
    assert saved_arrays(tmp_path / "lora/checkpoints/6")["blocks.mlp.up.lora_b"].any()
    base, adapted = (jaxlm.load(folder, block=EXAMPLE) for folder in (run, tmp_path / "lora"))
    assert adapted.score("the cat sat").loss < base.score("the cat sat").loss < 5
    assert adapted.generate("the", max_tokens=4)


class SideBranch(Block):
    """Its matrix is a bare weight, and it does not cast its float32 scale."""

    def __init__(self, config):
        super().__init__(config)
        self.side = weight(("width", config.width), ("mlp", 8), role="matrix", std=0.1)
        self.side_scale = weight(("mlp", 8), role="norm", mean=1.0)

    def __call__(self, x, rotate, attend):
        side = jnp.tanh(x @ self.side[...]) * self.side_scale[...]
        return super().__call__(x + side @ self.side[...].T, rotate, attend)


@pytest.mark.parametrize(
    ("block", "how", "name", "shard"),
    [
        (EXAMPLE, {"train.remat": "full", "train.scan_layers": True}, "blocks.attention_gate.kernel", (2, 16, 32)),
        (f"{__name__}.SideBranch", {"train.remat": "qkv"}, "blocks.side", (2, 16, 4)),
    ],
    ids=["the example, scanned", "tensor parallel, unrolled"],
)
def test_a_block_matches_one_device_on_a_sharded_mesh_with_remat(block, how, name, shard):
    alone = small_program({"model.block": block})
    sharded = small_program({"model.block": block, **SHARDED, **how}, devices=8)
    own = abstract_state(sharded).params[name]
    assert own.sharding.shard_shape(own.shape) == shard
    arguments = (random_state(alone).params, {}, random_batch(0))
    expected = differentiator(alone)(*arguments)
    assert np.abs(expected[1][name]).max() > 1e-4
    assert_trees_close(differentiator(sharded)(*arguments), expected, 1e-5)


def test_a_block_that_promotes_to_float32_can_be_scanned_in_bfloat16():
    how = {"model.block": f"{__name__}.SideBranch", "train.precision": "bf16-mixed", "train.scan_layers": True}
    program = small_program(how)
    loss, _ = jax.eval_shape(differentiator(program), random_state(program).params, {}, random_batch(0))
    assert loss.shape == ()


class ScaledScores(Block):
    def __call__(self, x, rotate, attend):
        return super().__call__(x, rotate, lambda q, k, v: attend(q, k, v, scale=2.0))


@pytest.mark.parametrize("block", [EXAMPLE, f"{__name__}.ScaledScores"])
def test_cached_decoding_equals_the_full_pass(block):
    program = small_program({"model.block": block, "mesh.fsdp": 2, "mesh.tensor": 2}, devices=4)
    assert_cached_decoding_equals_the_full_pass(program, random_state(program).params)


def test_a_scale_given_to_attend_acts_as_larger_queries_do():
    plain, scaled = small_program(), small_program({"model.block": f"{__name__}.ScaledScores"})
    params = random_state(plain).params
    larger = params | {"blocks.attention.q.kernel": params["blocks.attention.q.kernel"] * np.float32(2 * 8**0.5)}
    expected = differentiator(plain)(larger, {}, random_batch(0))[0]
    assert differentiator(scaled)(params, {}, random_batch(0))[0] == pytest.approx(float(expected), rel=1e-6)


def test_matmul_fusion_leaves_a_custom_block_alone(monkeypatch):
    """The example's gate reads a norm, whose scale fusion would move into q, k and v."""
    program = small_program({"model.block": EXAMPLE})
    arguments = (random_state(program).params, {}, random_batch(0))
    expected = differentiator(program)(*arguments)
    monkeypatch.setattr(Program, "fuses_matmuls", True)
    assert_trees_close(differentiator(program)(*arguments), expected, 1e-6)


class AttentionOnly(Block):
    def __init__(self, config):
        self.norm, self.attention = Norm(config, config.width), Attention(config)

    def __call__(self, x, rotate, attend):
        return x + self.attention(self.norm(x), rotate, attend), {}


def test_lora_takes_the_projections_that_a_block_has_and_refuses_the_rest():
    lora = {"model.block": f"{__name__}.AttentionOnly", "lora.rank": 2, "init_from": "base"}
    with pytest.raises(InputError, match=r"Linear named gate, up, down; set lora.targets to some of q, k, v, o$"):
        _ = small_program(lora).model
    program = small_program(lora | {"lora.targets": ("v",), "lora.also_train": ("norms",)})
    expected = {"blocks.attention.v.lora_a", "blocks.attention.v.lora_b", "blocks.norm.scale", "norm.scale"}
    assert set(program.trained) == expected


class TokenShift(Block):
    def __call__(self, x, rotate, attend):
        return super().__call__(x + jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1], rotate, attend)


@pytest.mark.slow
def test_a_block_that_mixes_tokens_outside_attend_is_scored_but_does_not_generate(config, use_devices, capsys):
    use_devices(1)
    block = f"{__name__}.TokenShift"
    assert jaxlm.fit(override(config, {"model.block": block, "eval.prompt": "the", "eval.every": 2}))["step"] == 6
    said = "".join(capsys.readouterr())
    assert (said.count("`attend`. Training goes on without eval.prompt samples"), said.count("not causal")) == (1, 0)
    assert not events(config.out_dir, "sample")
    model = jaxlm.load(config.out_dir, block=block)
    assert model.score("the cat").tokens == 7
    with pytest.raises(InputError, match="mixes tokens outside `attend`"):
        model.generate("the")


class SeesTheFuture(Block):
    """Its gate starts at 0, so it is causal until it has trained."""

    def __init__(self, config):
        super().__init__(config)
        self.gate = weight((None, config.width), role="norm")

    def __call__(self, x, rotate, attend):
        return super().__call__(x + self.gate[...] * x.mean(1, keepdims=True), rotate, attend)


@pytest.mark.slow
def test_a_block_that_sees_later_tokens_gets_one_warning(config, use_devices, capsys):
    use_devices(1)
    jaxlm.fit(override(config, {"model.block": f"{__name__}.SeesTheFuture", "eval.every": 2}))
    before, after = "".join(capsys.readouterr()).split("is not causal")
    assert "step 0/6  validation" in before
    assert "step 6/6  validation" in after


def declaring(make):
    def __init__(self, config):
        Block.__init__(self, config)
        self.extra = make()

    return type("Faulty", (Block,), {"__init__": __init__, "__module__": __name__})


def computing(call):
    return type("Faulty", (Block,), {"__call__": call, "__module__": __name__})


def attends_twice(self, x, rotate, attend):
    return self.attention(self.attention(x, rotate, attend), rotate, attend), {}


Faulty = None


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (Norm, "must be a subclass of jaxlm.extend.Block"),
        (attends_twice, "must be a subclass of jaxlm.extend.Block"),
        (declaring(lambda: weight(("hidden", 4), role="bias")), "declares extra with the unknown axis 'hidden'"),
        (declaring(lambda: weight((None, 4), role="gate")), "declares extra with the unknown role 'gate'"),
        (declaring(lambda: weight((None, 4), role="matrix")), "declares the vector extra with the role 'matrix'"),
        (declaring(lambda: weight((None, 4), (None, 4), role="expert")), "expert weight extra with 2 axes"),
        (declaring(lambda: weight((None, 4), role="bias", share=0.5)), "share .* is only for an expert"),
        (declaring(lambda: weight((None, 32 / 4), role="bias")), r"shape \(8.0,\); each size must be a positive"),
        (declaring(lambda: weight((None, 0), role="bias")), r"shape \(0,\); each size must be a positive"),
        (declaring(lambda: weight(4, role="bias")), r"failed at .*test_custom_block.py:\d+: .*\(name, size\) axes"),
        (declaring(lambda: Linear(("width", 4), ("width", 4), 0.1)), "extra.kernel .* use one mesh axis twice"),
        (declaring(lambda: nnx.Param(np.ones(4))), "holds an array, extra; declare a weight"),
        (declaring(lambda: np.ones(4)), "holds an array, extra; declare a weight"),
        (computing(lambda self, x, *_: x), r"must return \(x, aux\)"),
        (computing(lambda self, x, *_: (x[:, 0], {})), r"of the shape of x; .* it returns \(3, 32\)"),
        (computing(lambda self, x, *_: (x, {"loss": x.sum()})), r"aux\['loss'\] with a value for each token"),
        (computing(lambda self, x, *_: (self.missing(x), {})), r"test_custom_block.py:\d+: AttributeError"),
        (computing(lambda self, x, _, attend: (attend(x, x, x), {})), "must call attend with q, k and v of shapes"),
        (computing(lambda self, x, _, attend: (attend(x, x, x, cap=1), {})), "unexpected keyword argument 'cap'"),
        (computing(lambda self, x, _, attend: (attend(x, x, x, scale=x.max()), {})), "for a learned scale, multiply q"),
        (computing(lambda self, x, _, attend: (attend(x, x, x, sinks=x), {})), "sinks must be an array of shape"),
        (computing(lambda self, x, _, attend: (attend(x, x, x, soft_cap=np.inf), {})), "soft_cap must be a finite"),
        (computing(lambda self, x, _, attend: (attend(x, x, x, scale="2"), {})), "scale must be a finite .* not '2'"),
        (computing(lambda self, x, _, attend: (attend(x, x, x, window=-1), {})), "or 0 for no limit, not -1"),
        (computing(attends_twice), "calls attend 2 times"),
    ],
)
def test_a_mistake_gets_a_short_message(block, message, monkeypatch):
    monkeypatch.setitem(globals(), "Faulty", block)
    with pytest.raises(InputError, match=f"^model.block: {__name__}.Faulty .*{message}"):
        Transformer(ModelConfig(block=f"{__name__}.Faulty", width=32, vocab_size=8).resolved())


@pytest.mark.parametrize("setting", [{"attention_scale": 2.0}, {"attention_soft_cap": 5.0}, {"attention_sinks": True}])
def test_an_attention_setting_that_the_block_drops_is_refused(setting, monkeypatch):
    def without_options(self, x, rotate, attend):
        return Block.__call__(self, x, rotate, lambda q, k, v, **_: attend(q, k, v))

    config = ModelConfig(block=f"{__name__}.Faulty", width=32, vocab_size=8, **setting).resolved()
    monkeypatch.setitem(globals(), "Faulty", computing(Block.__call__))
    Transformer(config)
    monkeypatch.setitem(globals(), "Faulty", computing(without_options))
    with pytest.raises(InputError, match=rf"model\.{next(iter(setting))} would have no effect"):
        Transformer(config)


def test_the_command_refuses_a_faulty_block_before_it_compiles_or_writes(config, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setitem(globals(), "Faulty", computing(lambda self, x, *_: x))
    file = config_file(override(config, {"model.block": f"{__name__}.Faulty"}), tmp_path / "config.py")
    jax.clear_caches()
    with jax.log_compiles():
        assert main(["train", "--config", str(file)]) == 2
    assert "must return (x, aux)" in capsys.readouterr().err
    assert "Compiling" not in caplog.text
    assert not (tmp_path / "run").exists()
