"""Muon beside a tuned AdamW on the built-in corpus: tokens and seconds to the same validation loss.

    ./run python benchmarks/optimizers.py [--steps N] [--out FOLDER] [--section.field VALUE ...]

A rate is doubled or halved until the best lies between two worse ones. First comes AdamW's rate for all weights; then
that of the embeddings and head, which are AdamW's under both optimizers; then each optimizer's rate for the rest.
AdamW's best final loss is the target. Muon trains for other budgets, each with its whole schedule, until two of them
lie around that target.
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
from typing import NamedTuple

import jaxlm
from jaxlm.config.loading import load_config

SCALED_DOWN = (
    "--model.layers 2 --model.width 128 --model.mlp_width 344 --model.vocab_size 2048 "
    "--data.seq_len 128 --eval.every 0 --eval.at_start false --eval.prompt none --eval.batches 64"
)
FIRST_RATE, BUDGET_FACTOR, MOST_RUNS = 4e-3, 0.75, 8
DIVERGED = 3  # the exit code


class Recipe(NamedTuple):
    name: str
    lr: float
    embedding_lr: float | None = None

    def flags(self, steps: int) -> list[str]:
        embedding = f" --optim.embedding_lr {self.embedding_lr}" if self.embedding_lr else ""
        return f"--optim.name {self.name} --optim.lr {self.lr} --train.steps {steps}{embedding}".split()


def train(flags: list[str]) -> dict[str, float]:
    """The last metrics of a run, or none if it diverged."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            return jaxlm.fit(load_config("tiny", [*flags, "--out_dir", folder]))
        except jaxlm.JaxlmError as error:
            return {} if error.exit_code == DIVERGED else sys.exit(str(error))


def final_row(out: Path, flags: list[str]) -> dict[str, float]:
    """As `train`, but a run whose result is in `out` is not repeated."""
    result = out / f"{hashlib.sha256(' '.join(flags).encode()).hexdigest()[:12]}.json"
    if not result.exists():
        out.mkdir(parents=True, exist_ok=True)
        result.write_text(json.dumps(train(flags)))
    return json.loads(result.read_text())


def best_rate(loss_at: Callable[[float], float], first: float) -> float:
    """A rate that does better than both its double and its half."""
    losses = {first: loss_at(first)}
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
    def loss(recipe: Recipe, steps: int = steps) -> float:
        value = final_row(out, flags + recipe.flags(steps)).get("val_loss")
        value = value if value is not None and math.isfinite(value) else math.inf
        print(*recipe, f"for {steps} steps: {value:.4f}", file=sys.stderr)
        return value

    def tuned(name: str, first: float) -> Recipe:
        return Recipe(name, best_rate(lambda rate: loss(Recipe(name, rate, embedding)), first), embedding)

    shared = best_rate(lambda rate: loss(Recipe("adamw", rate)), FIRST_RATE)
    embedding = best_rate(lambda rate: loss(Recipe("adamw", shared, rate)), 4 * shared)
    adamw, muon = tuned("adamw", shared), tuned("muon", 4 * shared)
    target = loss(adamw)
    share = steps_to(target, lambda steps: loss(muon, steps), steps) / steps

    speeds: dict[Recipe, list[float]] = {adamw: [], muon: []}
    one_lap = f"--train.stop_at {timed_steps} --log.every {timed_steps}".split()  # which starts after step 1
    for recipe in [adamw, muon] * pairs:
        speeds[recipe].append(train(flags + recipe.flags(steps) + one_lap)["tokens_per_s"])
    slowdowns = [a / b for a, b in zip(speeds[adamw], speeds[muon], strict=True)]

    print(f"{'':6}{'rate':>8}{'embedding':>11}{'final loss':>12}{'tokens/s':>10}{'tokens':>11}{'seconds':>9}")
    for recipe, needed in ((adamw, 1), (muon, share)):
        final, speed = final_row(out, flags + recipe.flags(steps)), statistics.median(speeds[recipe])
        start = f"{recipe.name:6}{recipe.lr:>8g}{recipe.embedding_lr:>11g}{final['val_loss']:>12.3f}"
        print(f"{start}{speed:>10,.0f}{needed * final['tokens']:>11,.0f}{needed * final['tokens'] / speed:>9.1f}")
    print("Muon's step, in AdamW steps:", *(f"{slowdown:.2f}" for slowdown in slowdowns))
    time = share * statistics.median(slowdowns)
    print(f"To a loss of {target:.3f}, Muon takes {share:.2f} of the tokens and {time:.2f} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300, help="the budget at which the rates are tuned")
    parser.add_argument("--pairs", type=int, default=3, help="timed runs of each optimizer")
    parser.add_argument("--timed-steps", type=int, default=60)
    parser.add_argument("--out", type=Path, help="keeps the results, so that a second call only repeats the timing")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*SCALED_DOWN.split(), *flags]
        compare(options.out or Path(scratch), flags, options.steps, options.pairs, options.timed_steps)


if __name__ == "__main__":
    main()
