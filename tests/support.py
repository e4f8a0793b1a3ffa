"""What tests of several areas need."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from jaxlm import Config, DataConfig, EvalConfig, LogConfig, ModelConfig, OptimConfig, TrainConfig
from jaxlm.config.fields import override
from jaxlm.parallel.mesh import build_mesh
from jaxlm.training.program import Program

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


def write_documents(path, count=300, seed=0):
    words = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "café", "and", "then"]
    chance = random.Random(seed)
    texts = (" ".join(chance.choices(words, k=chance.randint(1, 20))) for _ in range(count))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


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
