"""A training step with experts on a CPU, beside a dense step of the same active size and `transformers`' experts.

    ./run python benchmarks/experts.py [--config tiny_moe] [--section.field VALUE ...]     # after `.ci/env reference`

Each contender is a process, and they take turns, so that all meet the same noise. A ratio is the median over the turns.
`transformers` trains a Mixtral of the same shape in a bare loop, with fused AdamW. Its other expert implementations,
`deepgemm` and `sonicmoe`, need a GPU.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile

import contenders
import psutil
from contenders import HERE
from mfu import Result, race

from jaxlm.config import Config
from jaxlm.config.fields import override
from jaxlm.config.loading import load_config
from jaxlm.errors import InputError

_IMPLEMENTATIONS = ["eager", "grouped_mm", "batched_mm"]


def as_dense(config: Config) -> str:
    """The flags that replace the experts with one MLP as wide as those that a token goes to."""
    model, unset = config.model, ("experts_per_token", "expert_width", "normalize_top_k")
    flags = f"--model.experts 0 --model.mlp_width {model.experts_per_token * model.expert_width}"
    return " ".join([flags, *(f"--model.{name} none" for name in unset)])


def batched_mm_bytes(config: Config) -> int:
    """`batched_mm` copies an expert's weights for each token that goes to it, and keeps the copies."""
    model, tokens = config.model, config.train.batch_size * config.data.seq_len
    return 4 * model.layers * tokens * model.experts_per_token * 3 * model.width * model.expert_width


def ratio(slower: Result, faster: Result) -> float:
    return statistics.median(a / b for a, b in zip(slower["seconds"], faster["seconds"], strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--config", default="tiny_moe")
    parser.add_argument("--peers", nargs="*", default=_IMPLEMENTATIONS, help="NAME+compile adds torch.compile")
    parser.add_argument("--peer-python", default=HERE.parent / ".venvs/reference/bin/python")
    parser.add_argument("--pairs", type=int, default=5, help="timed turns for each contender")
    parser.add_argument("--steps", type=int, default=3, help="steps in a turn")
    parser.add_argument("--warmup", type=int, default=2, help="steps before the first turn")
    parser.add_argument("--patience", type=float, default=600, help="seconds for a turn, or to start and warm up")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    options, flags = parser.parse_known_args()
    if min(options.pairs, options.steps, options.warmup) < 1:
        parser.error("--pairs, --steps and --warmup must be at least 1")
    os.environ["JAX_PLATFORMS"], flags = "cpu", ["--optim.name", "adamw", "--train.precision", "float32", *flags]
    try:
        config = load_config(options.config, flags)
    except InputError as error:
        parser.error(str(error))
    config = override(config, {"model": config.model.resolved()})
    if not (config.model.experts and config.model.vocab_size):
        parser.error("the config must give model.experts and model.vocab_size")

    needed, free, skipped = batched_mm_bytes(config), psutil.virtual_memory().available, []
    if "batched_mm" in options.peers and 2 * needed > free:  # with their gradients
        options.peers.remove("batched_mm")
        failure = f"not run: its copies of the weights need {needed / 2**30:.0f} GiB, and {free / 2**30:.0f} is free"
        skipped = [{"side": "transformers", "setting": "batched_mm", "failure": failure}]
    with tempfile.TemporaryDirectory() as folder:
        sparse, dense = contenders.ours(["--config", options.config, *flags], ["", as_dense(config)], folder)
        ours = [sparse._replace(setting="experts"), dense._replace(setting="dense")]
        peers = contenders.experts(options.peer_python, config, options.peers)
        results = race([*ours, *peers], options, math.inf) + skipped

    report: Result = {"results": results, "times_a_dense_step": None, "speedup_over_transformers": None}
    own, same_size, *theirs = (None if "failure" in result else result for result in results)
    if own and same_size:
        report["times_a_dense_step"] = ratio(own, same_size)
    if own and any(theirs):
        report["speedup_over_transformers"] = min(ratio(peer, own) for peer in theirs if peer)
    print(json.dumps(report) if options.json else table(report, options.steps))
    return 0 if own and same_size and (any(theirs) or not peers) else 1


def table(report: Result, steps: int) -> str:
    lines = []
    for result in report["results"]:
        if "failure" in result:
            outcome = result["failure"].splitlines()[-1]
        else:
            outcome = (
                f"{statistics.median(result['seconds']) / steps:.3f} s a step, {result['peak_bytes'] / 2**30:.2f} GiB"
            )
        lines.append(f"{'{side}, {setting}'.format(**result):<36}{outcome}")
    if slowdown := report["times_a_dense_step"]:
        lines.append(f"a step with experts takes {slowdown:.2f} times as long as the dense one")
    if speedup := report["speedup_over_transformers"]:
        lines.append(f"it is {speedup:.2f} times as fast as the fastest of transformers")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
