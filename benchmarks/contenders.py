"""Who trains in `mfu.py`: jaxlm in each of its settings, and each peer in each of its own."""

import dataclasses
import json
import math
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.config import Config
from jaxlm.formats.config_json import family_for, write_config
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import count_parameters

HERE = Path(__file__).parent

# Only steps are timed, and a run that waits for its turn has not stalled.
_ONLY_STEPS = (
    "--train.steps 1000000 --eval.every 0 --eval.at_start false --eval.prompt none --checkpoint.every 0 "
    "--recovery.stall_seconds 86400"
)
_GOOD_MICRO_BATCH = 16_384  # tokens: about what fills an accelerator's matmuls


class Contender(NamedTuple):
    side: str
    setting: str
    command: list[Any]

    def __str__(self) -> str:
        return f"{self.side}, {self.setting}"


def ours(flags: list[str], settings: list[str], folder: str) -> list[Contender]:
    """`flags` are those of `jaxlm train`, and each of the `settings` is some more, or one of XLA's."""
    command = [sys.executable, HERE / "jaxlm_worker.py", *flags, *_ONLY_STEPS.split()]

    def with_setting(setting: str) -> list[Any]:
        if setting.startswith("--xla_"):
            return ["env", f"XLA_FLAGS={os.environ.get('XLA_FLAGS', '')} {setting}", *command]
        return [*command, *setting.split()]

    return [
        Contender("jaxlm", setting or "as configured", [*with_setting(setting), "--out_dir", f"{folder}/{number}"])
        for number, setting in enumerate(settings)
    ]


def sweep(config: Config, platform: str) -> list[str]:
    """Other settings that train the same weights, the likeliest gain first."""
    train, rows, settings = config.train, micro_batch(config, platform), []
    if platform == "gpu" and train.attention == "auto":
        settings += ["--train.attention pallas"]
    if train.remat == "auto":  # which finds the fastest that fits each size
        settings += [f"--train.micro_batch_size {size}" for size in _dividing(config, 2 * rows, rows // 2)]
        settings += [f"--train.micro_batch_size {rows} --train.remat matmuls"]
    else:
        settings += [f"--train.remat {remat}" for remat in ("none", "matmuls") if remat != train.remat]
        for size in _dividing(config, 2 * rows, rows // 2):
            settings += [f"--train.micro_batch_size {size} --train.remat {remat}" for remat in ("none", "matmuls")]
    settings += ["--xla_gpu_enable_triton_gemm=true"] if platform == "gpu" else []
    is_scanned = platform != "gpu" if train.scan_layers is None else train.scan_layers
    return [*settings, f"--train.scan_layers {'false' if is_scanned else 'true'}"]


def litgpt(python: str, config: Config, platform: str) -> list[Contender]:
    job = _job(config, platform) | {"peer": "litgpt", "model": dataclasses.asdict(config.model)}
    job["micro_batch_size"] = micro_batch(config, platform)
    return [
        Contender("LitGPT", mode, [python, HERE / "torch_worker.py", json.dumps(job | {"compile": mode == "compiled"})])
        for mode in ("compiled", "eager")
    ]


def pytorch(python: str, config: Config, platform: str) -> list[Contender]:
    model = dataclasses.replace(config.model, context_length=config.model.context_length or config.data.seq_len)
    job = _job(config, platform) | {"peer": "transformers", "model": write_config(family_for(model), model)}
    command, rows = [python, HERE / "torch_worker.py"], micro_batch(config, platform)
    sizes = _dividing(config, 2 * rows, rows, rows // 2, *([4 * rows] if config.train.micro_batch_size else []))
    return [
        Contender("PyTorch", f"micro-batch {size}", [*command, json.dumps(job | {"micro_batch_size": size})])
        for size in sorted(sizes, key=lambda size: abs(math.log2(size * config.data.seq_len / _GOOD_MICRO_BATCH)))
    ]


def experts(python: str, config: Config, implementations: list[str]) -> list[Contender]:
    """A Mixtral on a CPU, with each of the expert `implementations`. A name may end in `+compile`."""
    model = config.model
    file = {"model_type": "mixtral", "vocab_size": model.vocab_size, "hidden_size": model.width}
    file |= {
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
    }
    file |= {"num_local_experts": model.experts, "num_experts_per_tok": model.experts_per_token}
    file |= {"intermediate_size": model.expert_width, "tie_word_embeddings": model.tie_embeddings}
    job = _job(config, "cpu") | {"peer": "experts", "model": file, "micro_batch_size": config.train.batch_size}

    def command(name: str) -> list[Any]:
        choice = {"experts": name.removesuffix("+compile"), "compile": name.endswith("+compile")}
        return [python, HERE / "torch_worker.py", json.dumps(job | choice)]

    return [Contender("transformers", name, command(name)) for name in implementations]


def micro_batch(config: Config, platform: str) -> int:
    """The rows that other sizes are tried around."""
    batch = config.train.batch_size
    likely = batch if platform == "cpu" else max(_GOOD_MICRO_BATCH // config.data.seq_len, 1)
    return _dividing(config, *range(min(config.train.micro_batch_size or likely, batch), 0, -1))[0]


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
