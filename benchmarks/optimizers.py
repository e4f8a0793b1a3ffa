"""Muon beside a tuned AdamW on the built-in corpus: tokens and seconds to the same validation loss.

    ./run python benchmarks/optimizers.py [--steps N] [--out FOLDER] [--section.field VALUE ...]

Each optimizer's rate is doubled or halved until the best lies between two worse ones. AdamW's best final loss is the
target. Muon then trains for other budgets, each with its whole schedule, until two of them lie around the target.
Seconds are those tokens at each optimizer's speed, which is timed afterwards in short alternating runs.

The model is `tiny` scaled down, with the same share of its work in the head and in Muon's iteration. Flags change it.
"""

import argparse
import contextlib
import hashlib
import io
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from trials import time_jaxlm

import jaxlm
from jaxlm.config.loading import load_config

SCALED_DOWN = (
    "--config tiny --model.layers 2 --model.width 128 --model.mlp_width 344 --model.vocab_size 2048 "
    "--data.seq_len 128 --eval.every 0 --eval.at_start false --eval.prompt none --eval.batches 64"
)
FIRST_RATE, BUDGET_FACTOR, MOST_RUNS = 4e-3, 0.75, 8
DIVERGED = 3
OPTIMIZERS = ("adamw", "muon")


def final_row(out: Path, flags: list[str]) -> dict[str, float]:
    """The last metrics of a whole run. One that `out` already holds is not repeated."""
    folder = out / hashlib.sha256(" ".join(flags).encode()).hexdigest()[:12]
    if not (result := folder / "result.json").exists():
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                row = jaxlm.fit(load_config(flags[1], [*flags[2:], "--out_dir", str(folder)]))
        except jaxlm.JaxlmError as error:
            row = {} if error.exit_code == DIVERGED else sys.exit(str(error))
        result.write_text(json.dumps(row))
    return json.loads(result.read_text())


def best_rate(loss_at: Callable[[float], float]) -> float:
    """A rate that does better than both its double and its half."""
    losses = {FIRST_RATE: loss_at(FIRST_RATE)}
    while len(losses) <= MOST_RUNS:
        best = min(losses, key=lambda rate: (losses[rate], rate))
        untried = [rate for rate in (best * 2, best / 2) if rate not in losses]
        if not untried:
            return best
        losses[untried[0]] = loss_at(untried[0])
    sys.exit(f"the best rate is still at the edge of the sweep: {losses}")


def steps_to(target: float, loss_after: Callable[[int], float], steps: int) -> float:
    """The budget that ends at the `target` loss, interpolated in its logarithm between two that were run."""
    loss = loss_after(steps)
    for _ in range(MOST_RUNS):
        other_steps = math.floor(steps * BUDGET_FACTOR) if loss <= target else math.ceil(steps / BUDGET_FACTOR)
        other_loss = loss_after(other_steps)
        if (other_loss <= target) != (loss <= target):
            return steps * (other_steps / steps) ** ((target - loss) / (other_loss - loss))
        steps, loss = other_steps, other_loss
    sys.exit(f"no two budgets lie around a loss of {target:.4f}")


def compare(out: Path, flags: list[str], steps: int, pairs: int, timed_steps: int) -> None:
    def settings(name: str, rate: float, steps: int) -> list[str]:
        return [*flags, *f"--optim.name {name} --optim.lr {rate} --train.steps {steps}".split()]

    def loss(name: str, rate: float, steps: int) -> float:
        value = final_row(out, settings(name, rate, steps)).get("val_loss")
        value = value if value is not None and math.isfinite(value) else math.inf
        print(f"{name:6} rate {rate:<7g}{steps:>6} steps  loss {value:.4f}", file=sys.stderr)
        return value

    rates = {name: best_rate(lambda rate, name=name: loss(name, rate, steps)) for name in OPTIMIZERS}
    finals = {name: final_row(out, settings(name, rates[name], steps)) for name in OPTIMIZERS}
    target, tokens = finals["adamw"]["val_loss"], finals["adamw"]["tokens"]
    muon_steps = steps_to(target, lambda steps: loss("muon", rates["muon"], steps), steps)
    needed = {"adamw": tokens, "muon": tokens * muon_steps / steps}

    speeds: dict[str, list[float]] = {name: [] for name in OPTIMIZERS}
    for name in OPTIMIZERS * pairs:
        trial, _ = time_jaxlm(settings(name, rates[name], 10 + timed_steps + 1), 10, timed_steps)
        speeds[name].append(trial["tokens_per_s"])
    seconds = {name: needed[name] / statistics.median(speeds[name]) for name in OPTIMIZERS}

    print(f"{'':6}{'best rate':>10}{'final loss':>12}{'tokens/s':>10}{f'tokens to {target:.3f}':>17}{'seconds':>9}")
    for name in OPTIMIZERS:
        tuned = f"{name:6}{rates[name]:>10g}{finals[name]['val_loss']:>12.3f}"
        print(f"{tuned}{statistics.median(speeds[name]):>10,.0f}{needed[name]:>17,.0f}{seconds[name]:>9.1f}")
    print(f"Muon takes {muon_steps / steps:.2f} of the tokens and {seconds['muon'] / seconds['adamw']:.2f} of the time")
    print("its step, in AdamW steps:", *(f"{a / b:.2f}" for a, b in zip(*speeds.values(), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300, help="the budget at which the rates are tuned")
    parser.add_argument("--pairs", type=int, default=3, help="timed runs of each optimizer")
    parser.add_argument("--timed-steps", type=int, default=60)
    parser.add_argument("--out", type=Path, help="keeps the runs, so that a second call only repeats the timing")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*SCALED_DOWN.split(), *flags]
        compare(options.out or Path(scratch), flags, options.steps, options.pairs, options.timed_steps)


if __name__ == "__main__":
    main()
