"""`mesh.context` changes nothing but rounding: for each kind of layer, each objective, and beside the other axes."""

import functools

import jax
import numpy as np
import pytest

from jaxlm import MeshConfig
from jaxlm.config.fields import override
from jaxlm.config.sections import checked
from jaxlm.errors import InputError
from jaxlm.launch.supervisor import Layout, smaller_layout
from jaxlm.parallel.sharding import division_problems, mesh_sizes
from jaxlm.training.batches import device_batch
from jaxlm.training.state import abstract_frozen
from tests.support import assert_trees_close, differentiator, random_batch, random_state, saved_arrays, small_program
from tests.training.post_training import post_config
from tests.training.runs import events, fit, history

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
WINDOWS = {"model.window": 5, "model.attention_pattern": ("local", "global"), "train.remat": "qkv"}
EXPERTS = {"model.experts": 4, "model.expert_width": 16}
HYBRID = {"model.attention_interval": 2, "model.delta_key_heads": 2, "model.delta_key_dim": 8}
LORA = {"lora.rank": 2, "lora.dropout": 0.3, "init_from": "base"}


def loss_and_gradients(changes, devices=1):
    program, random = small_program(changes, devices), np.random.default_rng(1)
    frozen = jax.tree.map(lambda like: np.float32(random.normal(0, 0.3, like.shape)), abstract_frozen(program))
    return jax.device_get(differentiator(program)(random_state(program).params, frozen, random_batch(0)))


@pytest.mark.parametrize(
    ("model", "mesh", "devices"),
    [
        (WINDOWS, {"context": 4}, 4),
        pytest.param({"train.micro_batch_size": 1}, {"data": 2, "context": 2, "tensor": 2}, 8, marks=slow),
        pytest.param(EXPERTS, {"fsdp": 2, "expert": 2, "context": 2}, 8, marks=slow),
        pytest.param(HYBRID, {"context": 2}, 2, marks=slow),
        pytest.param(HYBRID, {"context": 4, "tensor": 2}, 8, marks=exhaustive),
        pytest.param(LORA | {"train.scan_layers": True}, {"fsdp": 2, "context": 4}, 8, marks=exhaustive),
        pytest.param({"data.documents": "joined", "model.attention_sinks": True}, {"context": 2}, 2, marks=exhaustive),
        pytest.param({"objective.name": "tests.training.test_objectives.PerRow"}, {"context": 4}, 4, marks=exhaustive),
    ],
    ids=str,
)
def test_the_loss_and_gradients_are_one_device_s(model, mesh, devices):
    actual, expected = loss_and_gradients(model | {"mesh": MeshConfig(**mesh)}, devices), loss_and_gradients(model)
    print(f"{max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), actual, expected))):.1e}")
    assert_trees_close(actual, expected, 1e-5)


@exhaustive
@pytest.mark.parametrize("name", ["dpo", "distill"])
def test_a_checkpoint_moves_between_contexts_under_each_objective(tmp_path, use_devices, name):
    changes = {"objective.ce_weight": 0.5, "optim.name": "sgd", "optim.lr": 0.03, "eval.at_start": False}
    config = post_config(name, tmp_path, changes)
    use_devices(1)
    fit(config, {"out_dir": (whole := str(tmp_path / "whole"))})
    for context, last in [(2, 2), (1, 4), (4, 6)]:
        use_devices(context)
        fit(config, {"mesh.context": context, "train.stop_at": last})
    assert history(config.out_dir) == [pytest.approx(row, rel=1e-5, abs=1e-5) for row in history(whole)]
    assert_trees_close(*(saved_arrays(f"{run}/checkpoints/6") for run in (config.out_dir, whole)), 1e-5)


@exhaustive
@pytest.mark.parametrize("model", [EXPERTS, HYBRID], ids=["experts", "hybrid"])
def test_a_run_samples_the_same_text(config, tmp_path, use_devices, model):
    config = override(config, model | {"eval.prompt": "the", "eval.at_start": False, "model.context_length": 64})
    fit(config, {"out_dir": str(tmp_path / "whole")})
    use_devices(2)
    fit(config, {"mesh.context": 2})
    assert events(config.out_dir, "sample")[-1]["text"] == events(tmp_path / "whole", "sample")[-1]["text"]


def test_a_batch_and_an_objective_s_own_arrays_arrive_split_along_the_sequence():
    changes = {"objective.name": "tests.training.test_groups.Pairwise", "mesh.context": 2}
    batch = device_batch(small_program(changes, 4), rows := random_batch(0))
    shards = [x.addressable_shards[3].data for x in (batch.tokens, batch.is_even, batch.margin)]
    assert [shard.shape for shard in shards] == [(4, 16), (4, 16), (4,)]
    np.testing.assert_array_equal(shards[0], rows.tokens[4:, 16:])


def test_it_spans_nodes_only_when_the_other_axes_cannot():
    sizes = functools.partial(mesh_sizes, devices=32, slices=4)
    assert sizes(MeshConfig(context=8)) == {"data": 4, "fsdp": 1, "context": 8, "tensor": 1}
    assert sizes(MeshConfig(context=16)) == {"data": 2, "fsdp": 1, "context": 16, "tensor": 1}
    assert sizes(MeshConfig(context=4, tensor=8)) == {"data": 1, "fsdp": 1, "context": 4, "tensor": 8}
    with pytest.raises(InputError, match=r"^mesh\.tensor \(16\) must fit within each of the 4"):
        sizes(MeshConfig(context=2, tensor=16))


def test_a_job_that_shrinks_keeps_it():
    assert smaller_layout(Layout(8, 2, 1, 1, context=4), 7, batch_size=2) == Layout(4, 1, 1, 1, context=4)


def test_what_it_cannot_split_is_refused(tmp_path):
    program = small_program({"mesh.context": 4, "data.seq_len": 36}, 4)
    assert list(division_problems(program.config, program.mesh)) == [
        "data.seq_len (36) must be a multiple of 2 x mesh.context (8)"
    ]
    with pytest.raises(InputError, match=r"grpo samples with a KV cache, which mesh\.context cannot split"):
        checked(post_config("grpo", tmp_path, {"mesh.context": 2}))
