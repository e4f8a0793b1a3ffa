"""Real processes, joined by `jax.distributed` over loopback."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxlm
from jaxlm.checkpoint.format import checkpoint_at
from jaxlm.config.fields import override
from tests.data.support import write_jsonl
from tests.support import (
    ROOT,
    assert_trees_close,
    assert_trees_equal,
    config_file,
    finish,
    read_jsonl,
    saved_arrays,
    start_jaxlm,
)

pytestmark = pytest.mark.slow


def cluster_of_two():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}


@pytest.mark.exhaustive
def test_a_process_may_come_later_than_a_collective_would_wait():
    code = (
        "import jax, time; from jaxlm.parallel.distributed import join_cluster, all_reduce_max; join_cluster()\n"
        "rank = jax.process_index(); time.sleep(33 * rank); assert all_reduce_max(rank) == 1"
    )
    environment = os.environ | cluster_of_two()
    workers = [
        subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=environment | {"JAX_PROCESS_ID": rank})
        for rank in "01"
    ]
    assert [finish(worker).returncode for worker in workers] == [0, 0]


def train_on_two(path, flags):
    cluster = cluster_of_two()
    workers = [
        start_jaxlm("train", "--config", path, *flags.split(), devices=2, JAX_PROCESS_ID=str(rank), **cluster)
        for rank in range(2)
    ]
    with ThreadPoolExecutor() as pool:
        leader, follower = pool.map(finish, workers)
    assert (leader.returncode, follower.returncode) == (0, 0), leader.stderr + follower.stderr
    assert "in 2 processes" in leader.stderr
    assert "tokens/s" not in follower.stderr


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"mesh.data": 2}, marks=pytest.mark.exhaustive),
        {"mesh.context": 4},
        pytest.param(
            {"mesh.fsdp": 1, "mesh.data": 1, "mesh.context": 2, "mesh.tensor": 2, "train.offload": ("optimizer",)},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=str,
)
def test_two_processes_agree_with_one_device_and_resume_exactly(config, tmp_path, changes):
    config = override(config, {"train.steps": 20, "optim.min_lr": 1e-3, "optim.warmup_steps": 0, "checkpoint.keep": 0})
    config = override(config, {"checkpoint.every": 1})
    jaxlm.fit(config)
    path = config_file(override(config, changes), tmp_path / "config.py")
    train_on_two(path, f"--out_dir {tmp_path}/two")
    train_on_two(path, f"--out_dir {tmp_path}/paused --train.max_time 0.001")
    train_on_two(path, f"--out_dir {tmp_path}/paused --checkpoint.every 0")

    one, two = (read_jsonl(tmp_path / run / "metrics.jsonl") for run in ("run", "two"))
    for measure in ("loss", "val_loss", "grad_norm"):
        assert [row.get(measure) for row in two] == pytest.approx([row.get(measure) for row in one], abs=1e-5)
    # After one step, Adam's first moment is a tenth of the gradient.
    assert_trees_close(*(saved_arrays(tmp_path / run / "checkpoints/1", "optimizer") for run in ("two", "run")), 1e-6)
    assert_trees_close(*(saved_arrays(tmp_path / run / "checkpoints/20") for run in ("two", "run")), 1e-4)
    assert_trees_equal(*(saved_arrays(tmp_path / run / "checkpoints/20") for run in ("two", "paused")))


@pytest.mark.exhaustive
def test_two_processes_add_tokens_change_stages_and_keep_the_best_as_one_does(config, tmp_path):
    jaxlm.fit(config)
    digits = write_jsonl(tmp_path / "digits.jsonl", [f"<n>{7**power}" for power in range(300)])
    changes = {"init_from": config.out_dir, "model": jaxlm.ModelConfig(), "out_dir": str(tmp_path / "one")}
    changes |= {"data.train": (config.data.train, str(digits)), "data.weights": (1, 0), "data.add_tokens": ("<n>",)}
    changes |= {"data.tokenizer": None, "train.steps": 12, "eval.every": 1}
    config = override(config, changes | {"checkpoint.keep": 1, "checkpoint.keep_best": 2})
    jaxlm.fit(override(config, {"data.stages": [(5, (1, 3))]}))
    path = config_file(override(config, {"out_dir": str(tmp_path / "two")}), tmp_path / "config.py")
    train_on_two(path, "--train.stop_at 2 --optim.lr 0.5")
    train_on_two(path, "--train.stop_at 4 --resume start_over")
    train_on_two(path, "--data.weights 1 3 --allow_changes")

    one, two = tmp_path / "one", tmp_path / "two"
    for measure in ("loss", "val_loss"):
        expected, found = ([row.get(measure) for row in read_jsonl(run / "metrics.jsonl")] for run in (one, two))
        assert found == pytest.approx(expected, abs=1e-5)
    assert sorted(os.listdir(two / "checkpoints")) == sorted(os.listdir(one / "checkpoints"))
    assert os.listdir(two / "previous/1/checkpoints") != []
    assert_trees_close(*(saved_arrays(checkpoint_at(f"{run}/best").path) for run in (two, one)), 1e-4)
