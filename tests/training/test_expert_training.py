"""Training with experts: the same run on any mesh, the router's losses, and the counters of load."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.monitor.logger import DEAD_EXPERT_STEPS
from jaxlm.parallel.sharding import division_problems
from jaxlm.training.autofit import compile_step
from jaxlm.training.balancing import Balance, router_loss, update_counters
from jaxlm.training.state import Program, abstract_state
from jaxlm.training.step_checks import check_step
from tests.support import (
    assert_trees_close,
    assert_trees_equal,
    config_file,
    differentiator,
    lora_config,
    random_batch,
    random_state,
    read_jsonl,
    run_jaxlm,
    saved_arrays,
    small_config,
    small_program,
    take_steps,
)
from tests.training.runs import assert_same_run, before_step, events, fit

EXPERTS = {"model.experts": 4, "model.expert_width": 16, "optim.balance_loss": 0.5, "optim.router_z_loss": 0.1}
COLUMNS = ("balance_loss", "router_z_loss", "expert_load_max")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def padded_batch(seed, padding=0):
    batch = random_batch(seed)
    is_real = (batch.weights > 0) | (np.arange(32) < 6)
    return batch._replace(tokens=np.where(is_real, batch.tokens, padding), segments=batch.segments * is_real)


def curves(changes, devices=1, padding=0):
    program = small_program(EXPERTS | changes, devices)
    state = random_state(program)
    if program.scales_loss:
        state.counters["loss_scale"] += 256
    _, measures = take_steps(program, [padded_batch(seed, padding) for seed in range(20)], state=state)
    return np.array([[each["loss"], each["grad_norm"], *map(each["metrics"].get, COLUMNS)] for each in measures])


@pytest.fixture(scope="module")
def on_one_device():
    return curves({})


@slow
@pytest.mark.parametrize(
    ("changes", "devices"),
    [
        ({"mesh.expert": 2, "mesh.fsdp": 2, "train.micro_batch_size": 1, "train.scan_layers": True}, 4),
        pytest.param({"mesh.expert": 2, "mesh.fsdp": 2, "train.remat": "matmuls"}, 4, marks=exhaustive),
        pytest.param({"mesh.data": 2, "mesh.expert": 2, "mesh.tensor": 2, "train.remat": "full"}, 8, marks=exhaustive),
        pytest.param({"mesh.data": 2, "mesh.fsdp": 2, "train.micro_batch_size": 1}, 4, marks=exhaustive),
        pytest.param({"train.micro_batch_size": 2}, 1, marks=exhaustive),
    ],
    ids=str,
)
def test_neither_the_mesh_nor_the_micro_batch_nor_the_padding_changes_20_steps(on_one_device, changes, devices):
    actual = curves(changes, devices, padding=7)
    print(np.abs(actual - on_one_device).max(0))
    np.testing.assert_allclose(actual, on_one_device, rtol=0, atol=1e-4)


@slow
@exhaustive
def test_muon_orthogonalizes_each_expert_on_any_mesh():
    muon = {"optim.name": "muon"}
    np.testing.assert_allclose(curves(muon | {"mesh.expert": 2, "mesh.tensor": 2}, 8), curves(muon), atol=1e-4)


@slow
def test_fused_matmuls_give_the_same_gradients(monkeypatch):
    changes = EXPERTS | {"model.dense_layers": 1, "model.shared_expert_width": 8}
    arguments = (random_state(small_program(changes)).params, {}, random_batch(0))
    expected = differentiator(small_program(changes))(*arguments)
    monkeypatch.setattr(Program, "fuses_matmuls", True)
    assert_trees_close(differentiator(small_program(changes))(*arguments), expected, 1e-5)


def test_the_router_s_gradient_is_that_of_the_published_losses_on_the_real_tokens():
    batch, config = padded_batch(0), small_config(EXPERTS)
    logits = np.random.default_rng(0).normal([1, 0, 0, -1], 1, (2, 8, 32, 4)).astype(np.float32)
    choices, is_real = np.argsort(-logits)[..., :2], batch.segments > 0
    shares = np.stack([np.bincount(layer[is_real].ravel()) / (2 * is_real.sum()) for layer in choices])

    def published(logits):
        real = logits[:, is_real]
        switch = 4 * (shares * jax.nn.softmax(real).mean(1)).sum(-1).mean()
        return 0.5 * switch + 0.1 * (jax.nn.logsumexp(real, -1) ** 2).mean(), switch

    @jax.jit
    def two_steps(logits):
        def loss(logits, counters):
            aux = {"router_logits": logits, "router_choices": choices}
            return router_loss(config, aux, batch, Balance.of(counters, batch))

        counters = {"expert_load": jnp.ones((2, 4)), "expert_idle_steps": jnp.zeros((2, 4), int)}
        counters, first = update_counters(counters, loss(logits, counters)[1], True)
        return first, *jax.grad(loss, has_aux=True)(logits, counters)

    first, gradient, second = two_steps(logits)
    expected, switch = jax.jit(jax.grad(published, has_aux=True))(logits)
    np.testing.assert_allclose(gradient, expected, rtol=0, atol=1e-8)
    actual = [first["balance_loss"], second["balance_loss"], first["expert_load_max"]]
    np.testing.assert_allclose(actual, [1, switch, 4 * shares.max()], rtol=1e-5)


@slow
@exhaustive
def test_the_balancing_loss_evens_the_load():
    def load(weight):
        changes = {"model.layers": 1, "model.experts": 8, "optim.balance_loss": weight, "optim.router_z_loss": 0}
        program = small_program(EXPERTS | changes)
        state = random_state(program)
        state.params["embedding"] += 0.1  # so that most tokens start with the same few experts
        _, measures = take_steps(program, [random_batch(0)] * 200, state=state)
        return np.array([each["metrics"]["expert_load_max"] for each in measures[-30:]])

    balanced, free = load(0.1), load(0)
    assert balanced.max() < 1.4 < free.min()


@slow
def test_one_cpu_neither_all_reduces_nor_copies_the_experts_gradients():
    text = compile_step(small_program(EXPERTS | {"model.experts": 5, "model.layers": 1})).as_text()
    operations = re.findall(r"= .*f32\[5,(?:32,16|16,32)\].*? ([a-z-]+)\(%", text)
    assert "while" in operations
    assert not {"all-reduce", "copy"} & set(operations)
    assert not re.search(r"f32\[512,\d+\]\S* copy\(%\S*dynamic-update-slice", text)  # nor all the rows, for each tile


@pytest.mark.parametrize(("finite", "idle", "dead"), [(True, [0, DEAD_EXPERT_STEPS, 1], 1), (False, None, 0)])
def test_an_expert_is_dead_after_enough_steps_without_a_token(finite, idle, dead):
    before = [DEAD_EXPERT_STEPS - 1, DEAD_EXPERT_STEPS - 1, 0]
    counters = {"expert_load": np.ones((1, 3)), "expert_idle_steps": np.array([before])}
    counters, metrics = update_counters(counters, {"expert_tokens": np.array([[6, 0, 0]])}, finite)
    assert (counters["expert_idle_steps"].tolist(), metrics["dead_experts"]) == ([idle or before], dead)


def test_experts_are_split_by_number_and_other_weights_by_width():
    program = small_program(EXPERTS | {"mesh.expert": 2, "mesh.tensor": 2}, 8)
    shards = {name: like.sharding.shard_shape(like.shape) for name, like in abstract_state(program).params.items()}
    assert (shards["blocks.mlp.up.kernel"], shards["blocks.attention.q.kernel"]) == ((2, 2, 16, 8), (2, 8, 16))
    assert program.device_summary == "8 x cpu, mesh data=1 fsdp=2 expert=2 tensor=2"
    assert small_program(EXPERTS, 8).device_summary == "8 x cpu, mesh data=1 fsdp=8 tensor=1"  # as checkpoints have it


def test_settings_that_experts_cannot_honour_are_refused():
    for changes, message in [({}, "has nothing to split"), ({"model.experts": 3}, "multiple of mesh.expert (2)")]:
        program = small_program(changes | {"mesh.expert": 2}, 2)
        assert message in " ".join(division_problems(program.config, program.mesh))
    with pytest.raises(InputError, match=r"optim\.balance_loss needs model\.experts"):
        check_step(small_program({"optim.balance_loss": 0.1}))


def run_config(folder, text_file):
    return small_config(EXPERTS | {"out_dir": str(folder), "data.train": str(text_file), "train.steps": 20})


@slow
@pytest.mark.exhaustive
def test_a_run_resumes_bit_for_bit_and_warns_of_dead_experts(tmp_path, text_file, use_devices, monkeypatch, capfd):
    use_devices(2)
    monkeypatch.setattr("jaxlm.training.balancing.DEAD_EXPERT_STEPS", 0)
    changes = {"mesh.expert": 2, "checkpoint.every": 10, "model.layers": 1, "eval.prompt": "the"}
    config = override(run_config(tmp_path / "whole", text_file), changes)
    assert jaxlm.fit(config)["expert_load_max"] > 1
    assert capfd.readouterr().err.count("warning: 4 dead experts") == 1
    jaxlm.fit(override(config, {"out_dir": str(tmp_path / "resumed"), "resume": f"{tmp_path}/whole/checkpoints/10"}))
    for tree in ("params", "counters"):
        assert_trees_equal(*(saved_arrays(tmp_path / run / "checkpoints/20", tree) for run in ("whole", "resumed")))
    assert isinstance(jaxlm.load(str(tmp_path / "whole")).generate("the", max_tokens=3), str)


def columns(folder):
    return np.array([[row[name] for name in ("loss", *COLUMNS)] for row in read_jsonl(folder / "metrics.jsonl")[1:]])


@slow
@exhaustive
def test_muon_resumes_on_another_mesh_and_lora_tunes_the_result_on_either(tmp_path, text_file, use_devices):
    config = override(run_config(tmp_path / "whole", text_file), {"optim.name": "muon", "model.layers": 1})
    tuning = lora_config(tmp_path, text_file, {"init_from": str(tmp_path / "whole")})
    use_devices(2)
    fit(config, {"mesh.expert": 2})
    fit(config, {"mesh.expert": 2, "out_dir": tmp_path / "moved", "train.stop_at": 10})
    fit(tuning, {"mesh.expert": 2, "out_dir": tmp_path / "lora on two"})
    use_devices(1)
    fit(config, {"out_dir": tmp_path / "moved"})
    fit(tuning, {"out_dir": tmp_path / "lora on one"})
    for run, expected in [("moved", "whole"), ("lora on one", "lora on two")]:
        np.testing.assert_allclose(columns(tmp_path / run), columns(tmp_path / expected), rtol=0, atol=1e-4)


@slow
@exhaustive
def test_a_rollback_restores_the_experts_load(tmp_path, text_file, use_devices, monkeypatch):
    use_devices(2)
    config = override(run_config(tmp_path / "snapshot", text_file), {"mesh.expert": 2, "model.layers": 1})

    def spoil(state):
        return state._replace(counters=state.counters | {"expert_load": state.counters["expert_load"] * np.nan})

    before_step(monkeypatch, 11, spoil)
    fit(config, {"recovery.snapshot_every": 5})
    fit(config, {"out_dir": tmp_path / "checkpoint", "recovery.snapshot_every": 0, "checkpoint.every": 5})
    for source in ("snapshot", "checkpoint"):
        assert [event["source"] for event in events(tmp_path / source, "rolled_back")] == [source]
    assert np.isfinite(read_jsonl(tmp_path / "snapshot/metrics.jsonl")[-1]["balance_loss"])
    assert_same_run(tmp_path / "snapshot", tmp_path / "checkpoint", 20)


@slow
@exhaustive
def test_two_processes_train_as_one_device_does(tmp_path, text_file, use_devices):
    use_devices(1)
    jaxlm.fit(run_config(tmp_path / "one", text_file))
    file = config_file(run_config(tmp_path / "two", text_file), tmp_path / "config.py")
    result = run_jaxlm("launch", "local", "--processes", 2, "--", "--config", file, "--mesh.expert", 2)
    assert result.returncode == 0, result.stderr
    one, two = columns(tmp_path / "one"), columns(tmp_path / "two")
    print(np.abs(one - two).max(0))
    np.testing.assert_allclose(two, one, rtol=0, atol=1e-4)


@slow
@exhaustive
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "fp16-mixed"])
def test_16_bits_stay_near_float32(on_one_device, precision):
    changes = {"train.precision": precision, "mesh.expert": 2, "train.micro_batch_size": 1, "train.remat": "attention"}
    np.testing.assert_allclose(curves(changes, 4)[0], on_one_device[0], rtol=0.05)
