"""Who trains in `mfu.py`: jaxlm in each of its settings, and each peer in each of its own."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.config import Config
from jaxlm.huggingface.config import write_config
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import count_parameters

HERE = Path(__file__).parent

# Only steps are timed, and a run that waits for its turn has not stalled.
_ONLY_STEPS = (
    "--train.steps 1000000 --eval.every 0 --eval.at_start false --eval.prompt none --checkpoint.every 0 "
    "--recovery.stall_seconds 86400"
)


class Contender(NamedTuple):
    side: str
    setting: str
    command: list[Any]

    def __str__(self) -> str:
        return f"{self.side}, {self.setting}"


def ours(flags: list[str], settings: list[str], folder: str) -> list[Contender]:
    """`flags` are those of `jaxlm train`, and each of the `settings` is some more."""
    command = [sys.executable, HERE / "jaxlm_worker.py", *flags, *_ONLY_STEPS.split()]
    return [
        Contender("jaxlm", setting or "as configured", [*command, *setting.split(), "--out_dir", f"{folder}/{number}"])
        for number, setting in enumerate(settings)
    ]


def sweep(config: Config, platform: str) -> list[str]:
    """Other settings that train the same weights, the likeliest gain first."""
    train, rows = config.train, micro_batch(config)
    settings = [f"--train.remat {remat}" for remat in ("none", "matmuls") if remat != train.remat]
    for size in _dividing(config, 2 * rows, rows // 2):
        settings += [f"--train.micro_batch_size {size} --train.remat {remat}" for remat in ("matmuls", "none")]
    if platform == "gpu" and train.attention == "auto":
        settings.insert(1, "--train.attention pallas")
    return [*settings, "--train.scan_layers false"] if train.scan_layers is not False else settings


def litgpt(python: str, config: Config, platform: str) -> list[Contender]:
    job = _job(config, platform) | {"peer": "litgpt", "model": dataclasses.asdict(config.model)}
    job["micro_batch_size"] = micro_batch(config)
    return [
        Contender("LitGPT", mode, [python, HERE / "torch_worker.py", json.dumps(job | {"compile": mode == "compiled"})])
        for mode in ("compiled", "eager")
    ]


def pytorch(python: str, config: Config, platform: str) -> list[Contender]:
    model = dataclasses.replace(config.model, context_length=config.model.context_length or config.data.seq_len)
    job = _job(config, platform) | {"peer": "transformers", "model": write_config(model)}
    command, rows = [python, HERE / "torch_worker.py"], micro_batch(config)
    return [
        Contender("PyTorch", f"micro-batch {size}", [*command, json.dumps(job | {"micro_batch_size": size})])
        for size in _dividing(config, 2 * rows, 4 * rows, rows, rows // 2)
    ]


def micro_batch(config: Config) -> int:
    batch = config.train.batch_size
    return _dividing(config, *range(min(config.train.micro_batch_size or batch, batch), 0, -1))[0]


def _dividing(config: Config, *sizes: int) -> list[int]:
    return [size for size in sizes if size and config.train.batch_size % size == 0]


def _job(config: Config, platform: str) -> dict[str, Any]:
    return {
        "device": "cuda" if platform == "gpu" else "cpu",
        "parameters": count_parameters(Transformer(config.model)),
        "batch_size": config.train.batch_size,
        "seq_len": config.data.seq_len,
        "precision": config.train.precision,
    }
