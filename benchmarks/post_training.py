"""DPO and GRPO with LoRA: jaxlm's real loop beside TRL's trainers, alternating in one run.

    .ci/env reference
    ./run python benchmarks/post_training.py dpo gsm8k.jsonl
    ./run python benchmarks/post_training.py grpo gsm8k.jsonl

The file has GSM8K's `question` and `answer`. For DPO, a question's own solution is chosen, and the next one's rejected.
Both trainers get the same model, adapters and examples, in float32 and without gradient checkpointing. The first step
is not timed. TRL takes one pair at a time, so that it pads as little as it can.
Other flags go to jaxlm's config, from which TRL's settings are taken.
"""

import argparse
import dataclasses
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from trials import HERE, Result, result_of, time_jaxlm

from jaxlm.config import Config
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import find_sources
from jaxlm.training.starting_point import starting_point

FLAGS = {
    "dpo": "--config smollm2_dpo --train.micro_batch_size 1",
    "grpo": "--config smollm2_grpo --data.seq_len 192 --objective.max_tokens 64 --train.micro_batch_size 4",
}


def rows_for(method: str, problems: list[dict[str, str]]) -> list[dict[str, Any]]:
    if method == "grpo":
        return [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in problems]
    pairs = itertools.pairwise(problems)
    return [{"question": row["question"], "chosen": row["answer"], "rejected": other["answer"]} for row, other in pairs]


def examples_by_step(config: Config, steps: int) -> list[list[dict[str, Any]]]:
    """What jaxlm trained on, as TRL takes it. Pairs are turned back into text, which holds the chat template."""
    config, _, tokenizer = starting_point(config)
    dataset = open_dataset(config, find_sources(config), tokenizer)
    if config.objective.name == "grpo":
        return [[prompt.columns for prompt in dataset.prompts(step)] for step in range(1, steps + 1)]
    decode = dataset.tokenizer.as_json.decode_with_special_tokens

    def pairs(tokens: Any, targets: Any, segments: Any, _: Any, weights: Any) -> Any:
        for first in range(1, segments.max(), 2):
            chosen, rejected = (decode(targets[(segments == at) & (weights > 0)]) for at in (first, first + 1))
            given = (segments == first).argmax(), ((segments == first) & (weights > 0)).argmax() + 1
            yield {"prompt": decode(tokens[slice(*given)]), "chosen": chosen, "rejected": rejected}

    batches = map(dataset.batch, range(1, steps + 1))
    return [[pair for row in zip(*batch, strict=True) for pair in pairs(*row)] for batch in batches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("method", choices=FLAGS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pairs", type=int, default=3, help="of trials")
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each trial")
    parser.add_argument("--trl-python", default=str(HERE.parent / ".venvs/reference/bin/python"))
    options, flags = parser.parse_known_args()

    trials: dict[str, list[Result]] = {"jaxlm": [], "TRL": []}
    with tempfile.TemporaryDirectory() as folder:
        data, job = Path(folder, "data.jsonl"), Path(folder, "job.json")
        problems = list(map(json.loads, options.data.read_text("utf-8").splitlines()))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows_for(options.method, problems)))
        same = f"--data.train {data} --eval.at_start false --train.remat none --train.precision float32"
        for pair in range(1, options.pairs + 1):
            ours, config = time_jaxlm([*FLAGS[options.method].split(), *same.split(), *flags], 1, options.steps)
            first, *timed = examples_by_step(config, 1 + options.steps)
            seconds = options.steps * config.train.batch_size * config.data.seq_len / ours["tokens_per_s"]
            trials["jaxlm"].append(ours | {"per_example": seconds / sum(map(len, timed))})
            examples = {"first": first, "timed": list(itertools.chain(*timed)), "steps": options.steps}
            job.write_text(json.dumps(dataclasses.asdict(config) | examples))
            trials["TRL"].append(result_of(options.trl_python, HERE / "trl_worker.py", job))
            print(f"pair {pair}:", {name: runs[-1] for name, runs in trials.items()}, file=sys.stderr)

    print(f"{'':8}{'s a pair' if options.method == 'dpo' else 's a prompt':>12}{'peak GiB':>10}{'jaxlm / this':>14}")
    for name, runs in trials.items():
        seconds, peak = (statistics.median(run[measure] for run in runs) for measure in ("per_example", "peak_bytes"))
        ratios = (run["per_example"] / ours["per_example"] for run, ours in zip(runs, trials["jaxlm"], strict=True))
        print(f"{name:8}{seconds:>12.2f}{peak / 2**30:>10.2f}{statistics.median(ratios):>14.2f}")


if __name__ == "__main__":
    main()
