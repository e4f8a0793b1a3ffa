import json
import math
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm import OptimConfig
from jaxlm.config.fields import override
from jaxlm.config.loading import config_from_json, config_to_json, load_config
from jaxlm.config.sections import checked
from jaxlm.errors import InputError
from jaxlm.extend import Block, weight
from jaxlm.formats.config_json import family_for
from jaxlm.model.weights import declared
from jaxlm.parallel.sharding import jit_on
from jaxlm.training.optimizers import imported_optimizer, learning_rate, with_orthogonal_head
from jaxlm.training.precision import working_copy
from jaxlm.training.state import abstract_state, shardings_of
from jaxlm.training.step_checks import check_step
from tests.support import (
    ROOT,
    assert_trees_close,
    assert_trees_equal,
    config_file,
    lora_config,
    read_jsonl,
    saved_arrays,
    small_config,
    small_program,
)

LR, DECAY = 0.01, 0.1


def second_update(changes, devices=1):
    """Random weights, two random gradients, and the update that the second one causes."""
    program, random = small_program(changes, devices), np.random.default_rng(0)
    shapes = abstract_state(program).params
    trees = [{name: random.standard_normal(x.shape, np.float32) for name, x in shapes.items()} for _ in range(3)]
    update = jit_on(program.mesh, lambda *trees: after_two_steps(program.optimizer(LR), *trees))
    return *trees, jax.device_get(update(*jax.device_put(trees, [shardings_of(shapes)] * 3)))


def after_two_steps(optimizer, params, first, second):
    return optimizer.update(second, optimizer.update(first, optimizer.init(params), params)[1], params)[0]


@pytest.mark.smoke
def test_muon_matches_optax_on_matrices_and_is_adamw_elsewhere():
    mesh = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}  # whose four shards do not divide three layers
    params, first, second, actual = second_update(mesh | {"model.layers": 3, "optim.name": "muon"}, devices=8)
    matrices = [name for name in params if name.endswith("kernel")]

    @jax.jit
    def reference(params, first, second):
        adamw = optax.adamw(LR, 0.9, 0.95, weight_decay=DECAY, mask={name: "norm" not in name for name in params})
        by_layer = dict.fromkeys(matrices, optax.contrib.MuonDimensionNumbers(1, 2))
        # Its own momentum is bias-corrected, which Muon's authors' is not.
        muon = optax.contrib.muon(
            LR, beta=0, weight_decay=DECAY, consistent_rms=0.2, muon_weight_dimension_numbers=by_layer
        )
        nesterov = {name: second[name] + 0.9 * (second[name] + 0.9 * first[name]) for name in matrices}
        own = {name: params[name] for name in matrices}
        return after_two_steps(adamw, params, first, second) | muon.update(nesterov, muon.init(own), own)[0]

    assert len(matrices) == 7
    assert_trees_close(actual, reference(params, first, second), 1e-6)


def test_sgd_and_the_embeddings_rate_by_hand():
    params, first, second, actual = second_update({"optim.name": "sgd", "optim.lr": 0.5, "optim.embedding_lr": 1.5})
    for name, update in actual.items():
        direction = second[name] + 0.9 * first[name] + (0 if "norm" in name else DECAY * params[name])
        assert_trees_close(update, -(3 * LR if name in ("embedding", "head") else LR) * direction, 1e-6)


def test_muon_for_a_sharded_head_matches_its_singular_value_decomposition():
    mesh = {"mesh.fsdp": 2, "mesh.tensor": 2, "model.vocab_size": 256}
    rates = {"optim.lr": 0.5, "optim.embedding_lr": 1.5, "optim.head_lr": 1.0}
    params, first, second, actual = second_update(mesh | rates | {"optim.name": "muon", "optim.muon_head": True}, 4)
    old, new = first["head"].astype(float), second["head"].astype(float)
    rows = (0.9 * old + new) / np.sqrt((0.95 * old**2 + new**2).mean(-1, keepdims=True))
    left, values, right = np.linalg.svd(rows / np.linalg.norm(rows), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    direction = 0.2 * math.sqrt(256) * (left * values) @ right
    np.testing.assert_allclose(actual["head"], -2 * LR * (direction + DECAY * params["head"]), atol=1e-6)
    adamw = jax.jit(lambda *trees: after_two_steps(optax.adamw(3 * LR, 0.9, 0.95, weight_decay=DECAY), *trees))
    assert_trees_close(actual["embedding"], adamw(*(tree["embedding"] for tree in (params, first, second))), 1e-6)


def test_muon_for_the_head_stays_bounded_on_a_gradient_of_low_rank_or_of_zeros():
    """Rounding gives such a Gram matrix negative eigenvalues, which the iteration amplifies."""
    muon, random = with_orthogonal_head(optax.scale_by_adam()), np.random.default_rng(0)
    direction = jax.jit(lambda head: muon.update({"head": head}, muon.init({"head": head}))[0]["head"])
    gradient = np.outer(random.standard_normal(400, np.float32), random.standard_normal(64, np.float32))
    largest, second, *_ = np.linalg.svdvals(direction(gradient)) / (0.2 * math.sqrt(400))
    assert abs(largest - 1) < 0.35
    assert second < 0.01
    assert not direction(0 * gradient).any()


def test_init_scale_shrinks_only_the_input_projections_and_the_model_is_still_a_llama():
    plain, small = small_program(), small_program({"model.init_scale": 0.25})
    before, after = ({name: x.initial[1] for name, x in declared(each.model).items()} for each in (plain, small))
    ratios = {name.split(".")[-2]: after[name] / std for name, std in before.items() if after[name] != std}
    assert ratios == dict.fromkeys(("q", "k", "v", "gate", "up"), 0.25)
    assert family_for(override(small.config, {"model.context_length": 32}).model).model_type == "llama"


def test_an_imported_optimizer_sees_each_layer_alone_and_follows_the_schedule():
    """LAMB scales an array's update by that array's norm."""
    params, first, second, actual = second_update({"optim.name": "optax.lamb", "optim.args": {"b1": 0.5}})
    name = "blocks.mlp.up.kernel"
    each_layer = jax.jit(jax.vmap(lambda *own: after_two_steps(optax.lamb(LR, b1=0.5), *own)))
    expected = np.asarray(each_layer(params[name], first[name], second[name])) - LR * DECAY * params[name]
    assert_trees_close(actual[name], expected, 1e-6)


def test_an_imported_optimizers_default_decay_is_not_added():
    lion, weights = imported_optimizer(OptimConfig(name="optax.lion"), stacked=()), {"x": np.float32(1000)}
    assert jax.jit(lambda x: after_two_steps(lion, x, x, x))(weights)["x"] == pytest.approx(1)  # the gradient's sign


@pytest.mark.parametrize(
    "changes",
    [{"optim.name": "muon"}, {"optim.name": "optax.adafactor", "optim.args": {"min_dim_size_to_factor": 8}}],
    ids=["muon", "adafactor"],
)
def test_every_moment_is_sharded(changes):
    moments = jax.tree.leaves_with_path(abstract_state(small_program(changes | {"model.vocab_size": 256}, 4)).optimizer)
    large = [leaf for path, leaf in moments if leaf.size > 1 and "norm" not in jax.tree_util.keystr(path)]
    assert len(large) >= 9
    assert all(4 * math.prod(leaf.sharding.shard_shape(leaf.shape)) == leaf.size for leaf in large)


def test_an_imported_optimizers_scalars_are_not_rounded_to_bfloat16(monkeypatch):
    monkeypatch.setattr(optax, "injected", optax.inject_hyperparams(optax.adam), raising=False)
    adam = imported_optimizer(OptimConfig(name="optax.injected"), stacked=())
    state = jax.jit(adam.init)({"x": np.ones(4, jax.numpy.bfloat16)})
    assert (state.hyperparams["b2"], state.inner_state[0].nu["x"].dtype.name) == (np.float32(0.999), "bfloat16")


@pytest.mark.parametrize("folder", ["configs", "."])
def test_an_optimizer_is_found_beside_the_config_or_in_the_working_folder(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])  # as the `jaxlm` script has it
    (tmp_path / "configs").mkdir()
    (tmp_path / folder / "myopt.py").write_text("from optax import lion as make")
    config_file(small_config(), tmp_path / "configs/mine.py")
    check_step(small_program({"optim": load_config("configs/mine.py", ["--optim.name", "myopt.make"]).optim}))
    assert sys.modules.pop("myopt").make is optax.lion


def test_muon_for_the_head_keeps_the_state_so_a_run_can_resume_with_it():
    states = (abstract_state(small_program({"optim.name": "muon", "optim.muon_head": on})) for on in (False, True))
    assert next(states) == next(states)


def test_adamws_moments_keep_the_names_that_checkpoints_have():
    state = abstract_state(small_program({"optim.embedding_lr": 0.1}))
    paths = [path for path, _ in jax.tree.leaves_with_path(state.optimizer)]
    names = {jax.tree_util.keystr(path, simple=True, separator=".") for path in paths}
    assert names == {"0.count", *(f"0.{moment}.{name}" for moment in ("mu", "nu") for name in state.params)}


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({"schedule": "linear", "min_lr": 0.0}, [0.5, 1, 0.5, 2 / 9, 1 / 9, 0]),
        ({"schedule": "constant"}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "wsd"}, [0.5, 1, 1, 1, 0.55, 0.1]),
        ({"schedule": "wsd", "decay_share": 1.0}, [0.5, 1, 0.55, 0.3, 0.2, 0.1]),
    ],
    ids=str,
)
def test_the_other_schedules_by_hand(changes, rates):
    config = OptimConfig(lr=1.0, warmup_steps=10, **changes)
    assert [learning_rate(config, step, 100) for step in (5, 10, 55, 80, 90, 100)] == pytest.approx(rates)


@pytest.mark.parametrize(
    "words",
    [
        ["b1=0.5", "nesterov=true", "mu_dtype=bfloat16", "mask=none", "steps=[1, 2]"],
        ["{'b1': 0.5, 'nesterov': True, 'mu_dtype': 'bfloat16', 'mask': None, 'steps': (1, 2)}"],
    ],
)
def test_arguments_come_from_flags_and_survive_json(words):
    config = load_config("tiny", ["--optim.name", "optax.adamw", "--optim.args", *words])
    assert config.optim.args == {"b1": 0.5, "nesterov": True, "mu_dtype": "bfloat16", "mask": None, "steps": (1, 2)}
    saved = config_from_json(json.loads(json.dumps(config_to_json(config)))).optim
    assert (saved, hash(saved)) == (config.optim, hash(config.optim))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "Moun"}, "did you mean muon"),
        ({"name": "sgd", "beta2": 0.5}, "beta2 does not apply to sgd"),
        ({"name": "optax.lion", "beta1": 0.5}, "its own arguments in optim.args"),
        ({"args": {"b1": 0.5}}, "not for adamw"),
        ({"name": "optax.lion", "args": {"mask": len}}, "pairs of plain data"),
        ({"name": "optax.lion", "args": "b1"}, "pairs of plain data"),
        ({"name": "optax.lion", "args": {"learning_rate": 1}}, "as optim.lr"),
        ({"name": "optax.lion", "args": {"weight_decay": 1}}, "set one to 0"),
        ({"name": "optax.lion", "args": {"b_1": 0.5}}, "did you mean b1"),
        ({"name": "optax.lion", "args": {"b1": "high"}}, "cannot make an update: TypeError"),
        ({"name": "optax.loin"}, "cannot import optax.loin"),
        ({"name": "no_such_module.lion"}, "cannot import no_such_module.lion"),
        ({"name": "optax.clip"}, "must take a learning_rate"),
        ({"name": "math.pi"}, "not a callable"),
        ({"name": "optax.contrib.schedule_free_adamw"}, "is schedule-free"),
        ({"name": "optax.lbfgs"}, "cannot make an update"),
        ({"name": "optax.noisy_sgd", "args": {"key": 0}}, "only real numbers"),
        ({"schedule": "constant", "min_lr": 0.0}, "never falls"),
        ({"decay_share": 0.5}, "for the wsd schedule"),
        ({"muon_head": True}, "is for muon, not for adamw"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused(changes, message):
    def start():
        config = checked(small_config({f"optim.{name}": value for name, value in changes.items()}))
        check_step(small_program({"optim": config.optim}))

    with pytest.raises(InputError, match=message):
        start()


def test_a_rate_for_frozen_embeddings_is_refused():
    changes = {"lora.rank": 4, "optim.embedding_lr": 0.1}
    check_step(small_program(changes | {"lora.also_train": ("head",)}))
    with pytest.raises(InputError, match="nothing to train"):
        check_step(small_program(changes))


@pytest.mark.parametrize("model", [{"model.tie_embeddings": True}, {"lora.rank": 4}], ids=str)
@pytest.mark.parametrize("setting", [{"optim.head_lr": 0.1}, {"optim.name": "muon", "optim.muon_head": True}], ids=str)
def test_a_setting_for_a_tied_or_frozen_head_is_refused(model, setting):
    with pytest.raises(InputError, match="needs an output head"):
        check_step(small_program(model | setting))


class OddlyNamed(Block):
    """Its weights' names and ranks say nothing of their roles."""

    def __init__(self, config):
        super().__init__(config)
        self.kernel = weight(("width", config.width), (None, 4), role="bias")
        self.scale = weight(("width", config.width), (None, 4), role="matrix")
        self.table = weight((None, 4), ("width", config.width), role="embedding")


class WithExperts(Block):
    def __init__(self, config):
        super().__init__(config)
        self.experts = weight((None, 2), ("width", config.width), (None, 4), role="matrix")


def test_decay_muon_the_embeddings_rate_and_casting_go_by_role():
    block = {"model.block": f"{__name__}.OddlyNamed"}
    changes = block | {"optim.name": "muon", "optim.lr": 0.5, "optim.embedding_lr": 1.5}
    params, first, second, actual = second_update(changes)
    adam = after_two_steps(optax.adam(LR, 0.9, 0.95), params, first, second)
    assert_trees_close(actual["blocks.kernel"], adam["blocks.kernel"], 1e-6)
    assert_trees_close(actual["blocks.table"], 3 * (adam["blocks.table"] - LR * DECAY * params["blocks.table"]), 1e-6)
    direction = (actual["blocks.scale"] / -LR - DECAY * params["blocks.scale"]) / (0.2 * math.sqrt(32))
    assert abs(np.linalg.svdvals(direction) - 1).max() < 0.35

    program = small_program(block | {"train.precision": "bf16-mixed", "train.scan_layers": True})
    weights = jit_on(program.mesh, lambda params: working_copy(program, params)[1]).eval_shape(params)
    dtypes = [weights[f"blocks.{name}"].dtype.name for name in ("kernel", "scale", "table")]
    assert dtypes == ["float32", "bfloat16", "float32"]


def test_muon_refuses_a_matrix_with_three_axes():
    with pytest.raises(InputError, match=r"two axes, but blocks\.experts has 3"):
        check_step(small_program({"model.block": f"{__name__}.WithExperts", "optim.name": "muon"}))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_imported_optimizers_run_resumes_and_opens_without_it(config, tmp_path, monkeypatch, use_devices):
    use_devices(2)
    (tmp_path / "my_optimizers.py").write_text("from optax import adafactor as factored")
    monkeypatch.syspath_prepend(tmp_path)
    chosen = {"optim.name": "my_optimizers.factored", "optim.args": {"min_dim_size_to_factor": 8}}
    config = override(config, chosen | {"model.layers": 1, "eval.at_start": False, "eval.at_end": False})
    jaxlm.fit(override(config, {"checkpoint.every": 3}))
    jaxlm.fit(override(config, {"out_dir": tmp_path / "resumed", "resume": str(tmp_path / "run/checkpoints/3")}))
    for tree in ("params", "optimizer"):
        assert_trees_equal(*(saved_arrays(tmp_path / run / "checkpoints/6", tree) for run in ("run", "resumed")))

    del sys.modules["my_optimizers"]
    jaxlm.load(tmp_path / "run").generate("the", max_tokens=1)
    assert "my_optimizers" not in sys.modules


@pytest.mark.slow
@pytest.mark.exhaustive
def test_muon_trains_an_adapter_in_float16(config, text_file, tmp_path, use_devices):
    jaxlm.fit(override(config, {"out_dir": tmp_path / "base", "train.steps": 1, "eval.at_start": False}))
    use_devices(2)
    jaxlm.fit(lora_config(tmp_path, text_file, {"optim.name": "muon", "train.precision": "fp16-mixed"}))
    start, *_, end = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert end["val_loss"] < start["val_loss"] - 0.05


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_benchmark_runs(text_file, tmp_path):
    small = "--model.layers 1 --model.width 16 --model.mlp_width 16 --model.vocab_size none --data.seq_len 16"
    brief = "--steps 30 --seeds 1 --pairs 1 --timed-steps 10 --eval.batches 2"
    data = ["--data.tokenizer", "bytes", "--data.train", text_file, "--out", tmp_path / "results"]
    command = [sys.executable, ROOT / "benchmarks/optimizers.py", *small.split(), *brief.split(), *data]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(row in result.stdout for row in ("share of the tokens", "share of the time"))
    runs = [json.loads(path.read_text())["settings"] for path in (tmp_path / "results").iterdir()]
    for name, best in re.findall(r"--(\S+) (\S+)", result.stdout.splitlines()[0]):
        swept = [run.get(name, getattr(OptimConfig, name.removeprefix("optim."))) for run in runs]
        assert {float(best) / 2, float(best) * 2} <= set(swept)
