"""The host memory that import and export take, beside their budget: the model's size plus one file shard.

    ./run python benchmarks/conversion_memory.py [--model HuggingFaceTB/SmolLM2-135M]

Each job is a process of its own, on Linux. Its figure is the peak resident memory, mapped files included, above
what the process held with its libraries and the tokenizer loaded. The model is held in float32.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

from jaxlm import Config
from jaxlm.checkpoint.format import CheckpointSeries
from jaxlm.config.loading import config_to_json
from jaxlm.formats.export import load_on_host
from jaxlm.formats.safetensors_files import write_weights
from jaxlm.formats.saved_model import HuggingFaceModel, open_model
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import count_parameters

SHARD_BYTES = 150 * 10**6  # small, so that a small model has several


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(model: str, out: Path | None) -> int:
    from orbax.checkpoint import v1  # noqa: F401

    saved = open_model(model)
    jax.jit(lambda x: x + 1)(saved.tokenizer.vocab_size).block_until_ready()  # starts the compiler
    before = resident("VmRSS")
    params = load_on_host(saved, "float32")
    if out:
        write_weights(out, saved.family, saved.config, params, SHARD_BYTES)
    return resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return print(measure(options.model, options.out))

    saved = open_model(options.model)
    assert isinstance(saved, HuggingFaceModel), "give a Hugging Face folder or a Hub id"
    size = 4 * count_parameters(Transformer(saved.config))
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as out:
        series = CheckpointSeries(f"{run}/checkpoints")
        facts = {"config": config_to_json(Config(model=saved.config))}
        series.save(1, {"params": load_on_host(saved, "float32")}, facts, saved.tokenizer.files)
        series.wait()
        jobs = {"import": ([options.model], saved.folder.path), "export": ([run, "--out", out], Path(out))}
        for name, (arguments, files) in jobs.items():
            peak = int(subprocess.check_output([sys.executable, __file__, "--worker", "--model", *arguments]))
            shard = max(file.stat().st_size for file in files.glob("*.safetensors"))
            budget = f"{size / 1e6:,.0f} MB of model and a shard of {shard / 1e6:,.0f} MB"
            print(f"{name}: {peak / 1e6:,.0f} MB, {peak / (size + shard):.2f} of {budget}")


if __name__ == "__main__":
    main()
