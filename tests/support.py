"""What tests of several areas need."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxlm import Config, DataConfig, EvalConfig, LogConfig, ModelConfig, OptimConfig, TrainConfig
from jaxlm.config.fields import override
from jaxlm.data.rows import Batch
from jaxlm.parallel.sharding import build_mesh, jit_on
from jaxlm.training.state import Program, abstract_state, initial_state, step_seed
from jaxlm.training.step import loss_and_gradients, lower_step

ROOT = Path(__file__).parent.parent


def small_config(changes=None):
    """Two layers on bytes. `changes` are by dotted name."""
    config = Config(
        model=ModelConfig(layers=2, width=32, heads=4, kv_heads=2, mlp_width=48),
        data=DataConfig(tokenizer="bytes", seq_len=32, holdout=0.05),
        train=TrainConfig(steps=6, batch_size=8),
        optim=OptimConfig(warmup_steps=2),
        eval=EvalConfig(every=0, batches=1),
        log=LogConfig(every=1),
    )
    return override(config, changes or {})


def small_program(changes=None, devices=1):
    config = small_config({"model.vocab_size": 257} | (changes or {}))
    config = override(config, {"model": config.model.resolved()})
    return Program(config, build_mesh(config.mesh, jax.devices()[:devices]))


def random_batch(seed):
    """For `small_program`. Rows alternate between 3 targets and 30, which a mean of means would get wrong."""
    tokens, targets = np.random.default_rng(seed).integers(0, 256, (2, 8, 32), np.int32)
    places, boundaries = np.arange(32, dtype=np.int32), np.arange(8, 16, dtype=np.int32)[:, None]
    second = places >= boundaries
    weights = places < np.tile([[3], [30]], (4, 1))
    return Batch(tokens, targets, np.int32(1) + second, places - second * boundaries, weights.astype(np.float32))


def random_state(program):
    """In NumPy, with every moment and counter at 0: far quicker than compiling `initial_state`."""
    state, random = (
        jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract_state(program)),
        np.random.default_rng(0),
    )
    for name, x in state.params.items():
        x += random.normal(name.endswith("scale"), 0.1, x.shape)
    return state


def take_steps(program, batches, lr=1e-3, state=None, frozen=None, diagnose=False):
    """The state after some batches, or after that many random ones, and what each step measured."""
    step, state, measures = lower_step(program).compile(), state or initial_state(program), []
    for number, batch in enumerate(map(random_batch, range(batches)) if isinstance(batches, int) else batches, 1):
        seed = step_seed(program, number)
        state, measured = step(state, frozen or {}, batch, np.float32(lr), seed, np.bool_(diagnose))
        measures.append(jax.device_get(measured))
    return state, measures


def differentiator(program, scale=1.0, **options):
    """A function from the weights and a batch to the loss and its gradients."""

    def differentiate(params, frozen, batch):
        return loss_and_gradients(program, params, frozen, batch, step_seed(program, 1), scale, False)[:2]

    return jit_on(program.mesh, differentiate, **options)


def assert_trees_equal(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.asarray(a), b, strict=True), actual, expected)


def assert_trees_close(actual, expected, tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance), actual, expected)


def write_documents(path, count=300, seed=0):
    words = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "café", "and", "then"]
    chance = random.Random(seed)
    texts = (" ".join(chance.choices(words, k=chance.randint(1, 20))) for _ in range(count))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def published(name):
    """A model's Hub id. If the Hub refuses that model, the test is skipped and CI's summary says so."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns="config.json")
    except OSError as error:
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if status not in (403, 404):
            raise
        with open(os.environ.get("JAXLM_TESTS_NOT_RUN", os.devnull), "a") as notes:
            print(f"!!! DID NOT RUN: {os.environ['PYTEST_CURRENT_TEST']}. The Hub refused {name}.", file=notes)
        pytest.skip(f"the Hub answered {status} for {name}")
    return name


def config_file(config, path):
    """Writes `config` as a file for `--config`."""
    path.write_text(f"from jaxlm import *\nconfig = {config!r}\n")
    return path


def start_jaxlm(*arguments, devices=1, **environment):
    """The command in a process of its own."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | environment
    command = [sys.executable, "-m", "jaxlm", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process, timeout=600):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run_jaxlm(*arguments, **options):
    return finish(start_jaxlm(*arguments, **options))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def saved_arrays(checkpoint, tree="params"):
    """One of a checkpoint's trees as NumPy arrays, read by Orbax alone."""
    from orbax.checkpoint import v1 as ocp

    shapes = ocp.checkpointables_metadata(checkpoint).metadata[tree]
    wanted = {name: np.empty(like.shape, like.dtype) for name, like in shapes.items()}
    return ocp.load_checkpointables(checkpoint, {tree: wanted})[tree]


def snapshot(folder):
    """Every file's content and time, to show that nothing changed."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def lora_config(folder, text_file, changes=None):
    """Adapts the model in `folder / "base"`, quickly enough for the adapter to show."""
    paths = {"out_dir": str(folder / "run"), "init_from": str(folder / "base"), "data.train": str(text_file)}
    lora = {"model": ModelConfig(), "data.tokenizer": None, "lora.rank": 4, "optim.lr": 0.01}
    return small_config(paths | lora | (changes or {}))
