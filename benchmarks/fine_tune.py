"""LoRA on conversations: jaxlm's real loop beside `transformers` with `peft`, alternating in one run.

    .ci/env reference
    ./run python benchmarks/fine_tune.py --config smollm2_lora --data.train chats.jsonl [--loss]

Both train the same adapters on the same conversations, with the same tokens in the loss, and are timed by those
tokens. jaxlm packs the conversations into rows. The peer pads them into batches of 8, as `Trainer` does by default,
and also takes them one at a time, with no padding. With `--lora.quantize nf4`, it uses bitsandbytes.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from trials import HERE, Result, result_of, time_jaxlm

from jaxlm.config import Config
from jaxlm.config.loading import config_from_json
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import find_sources
from jaxlm.training.optimizers import learning_rate
from jaxlm.training.starting_point import starting_point

PEERS = {"peft, batches of 8": 8, "peft, one at a time": 1}


def conversations(rows: Iterable[Sequence[Any]]) -> Iterator[dict[str, list[int]]]:
    """Those in some packed rows, as `transformers` takes them."""
    for tokens, targets, segments, _, weights in rows:
        for inside in (segments == segment for segment in range(1, segments.max() + 1)):
            labels = np.where(weights[inside], targets[inside], -100).tolist()
            yield {"input_ids": [int(tokens[inside][0]), *targets[inside].tolist()], "labels": [-100, *labels]}


def peer_job(config: Config, steps: range, validates: bool) -> dict[str, Any]:
    """The same steps of the same run. `config` is the one that the run saved."""
    dataset = open_dataset(config, find_sources(config), starting_point(config).tokenizer)
    held_out = (table[row] for table in dataset.valid.values() for row in range(len(table)) if validates)
    return {
        "model": config.init_from,
        "seed": config.seed,
        "lora": dataclasses.asdict(config.lora),
        "optim": dataclasses.asdict(config.optim),
        "steps": [list(conversations(zip(*dataset.batch(step), strict=True))) for step in steps],
        "learning_rates": [learning_rate(config.optim, step, dataset.budget(config)) for step in steps],
        "held_out": list(conversations(held_out)),
    }


def run_peer(python: str, job: dict[str, Any], batch_size: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job | {"batch_size": batch_size}))
        return result_of(python, HERE / "peft_worker.py", Path(folder, "job.json"))


def compare_losses(flags: list[str], python: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = ["--out_dir", folder, "--eval.batches", "0", "--eval.at_start", "false"]
        subprocess.run([sys.executable, "-m", "jaxlm.train", *flags, *settings], check=True)
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
        config = config_from_json(json.loads(Path(folder, "config.json").read_text()))
    ours, theirs = last["val_loss"], run_peer(python, peer_job(config, range(1, last["step"] + 1), True), 1)["val_loss"]
    print(f"held-out loss after {last['step']} steps: jaxlm {ours:.4f}, peft {theirs:.4f} ({ours / theirs - 1:+.2%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each trial")
    parser.add_argument("--peft-python", default=str(HERE.parent / ".venvs/reference/bin/python"))
    parser.add_argument("--loss", action="store_true", help="train to the end, and compare the held-out losses instead")
    options, flags = parser.parse_known_args()
    if options.loss:
        return compare_losses(flags, options.peft_python)

    trials: dict[str, list[Result]] = {name: [] for name in ("jaxlm", *PEERS)}
    for pair in range(1, options.pairs + 1):
        ours, config = time_jaxlm([*flags, "--eval.at_start", "false"], 1, options.steps)
        job = peer_job(config, range(2, 2 + options.steps), validates=False)
        trained = sum(label >= 0 for step in job["steps"] for example in step for label in example["labels"])
        seconds = options.steps * config.train.batch_size * config.data.seq_len / ours["tokens_per_s"]
        trials["jaxlm"].append(ours | {"seconds": seconds})
        for name, batch_size in PEERS.items():
            trials[name].append(run_peer(options.peft_python, job, batch_size))
        print(
            f"pair {pair}:",
            {name: round(trained / runs[-1]["seconds"]) for name, runs in trials.items()},
            file=sys.stderr,
        )

    print(f"{'':22}{'trained tokens/s':>18}{'peak GiB':>10}{'jaxlm / this':>14}")
    for name, runs in trials.items():
        seconds, peak = (statistics.median(run[measure] for run in runs) for measure in ("seconds", "peak_bytes"))
        ratio = statistics.median(
            run["seconds"] / ours["seconds"] for run, ours in zip(runs, trials["jaxlm"], strict=True)
        )
        print(f"{name:22}{trained / seconds:>18,.0f}{peak / 2**30:>10.2f}{ratio:>14.2f}")


if __name__ == "__main__":
    main()
