"""LoRA on conversations: jaxlm's real loop beside `transformers` with `peft`, alternating in one run.

    .ci/env reference
    ./run python benchmarks/fine_tune.py --config smollm2_lora --data.train chats.jsonl

Both train the same adapters on the same conversations, with the same tokens in the loss, and are timed by those
tokens. jaxlm packs the conversations into rows. The peer pads them into batches of 8, as `Trainer` does by default,
and also takes them one at a time, with no padding.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import tempfile
from pathlib import Path

from trials import HERE, Result, result_of, time_jaxlm

from jaxlm.config import Config
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import find_sources
from jaxlm.training.starting_point import starting_point

PEERS = {"peft, batches of 8": 8, "peft, one at a time": 1}


def conversations(config: Config, steps: range) -> list[dict[str, list[int]]]:
    """Those in some steps' batches, as `transformers` takes them."""
    config, _, tokenizer = starting_point(config)
    dataset, found = open_dataset(config, find_sources(config), tokenizer), []
    for batch in map(dataset.batch, steps):
        for tokens, targets, segments, _, weights in zip(*batch, strict=True):
            for inside in (segments == segment for segment in range(1, segments.max() + 1)):
                labels = [
                    int(token) if weight else -100
                    for token, weight in zip(targets[inside], weights[inside], strict=True)
                ]
                found.append(
                    {"input_ids": [int(tokens[inside][0]), *targets[inside].tolist()], "labels": [-100, *labels]}
                )
    return found


def time_peer(python: str, config: Config, examples: list[dict[str, list[int]]], batch_size: int) -> Result:
    job = {"model": config.init_from, "lora": dataclasses.asdict(config.lora), "examples": examples}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job | {"batch_size": batch_size}))
        return result_of(python, HERE / "peft_worker.py", Path(folder, "job.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each trial")
    parser.add_argument("--peft-python", default=str(HERE.parent / ".venvs/reference/bin/python"))
    options, flags = parser.parse_known_args()

    trials: dict[str, list[Result]] = {name: [] for name in ("jaxlm", *PEERS)}
    for pair in range(1, options.pairs + 1):
        ours, config = time_jaxlm([*flags, "--eval.at_start", "false"], 1, options.steps)
        examples = conversations(config, range(2, 2 + options.steps))
        trained = sum(label >= 0 for example in examples for label in example["labels"])
        seconds = options.steps * config.train.batch_size * config.data.seq_len / ours["tokens_per_s"]
        trials["jaxlm"].append(ours | {"seconds": seconds})
        for name, batch_size in PEERS.items():
            trials[name].append(time_peer(options.peft_python, config, examples, batch_size))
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
