"""The `tiny_best` recipe beside a tuned AdamW on the built-in corpus: tokens and time to the same validation loss.

    ./run python benchmarks/optimizers.py [--scaled-down] [--ablate] [--out FOLDER] [--section.field VALUE ...]

The baseline is `tiny`. On the first seed, its learning rate and that of its embeddings and head are doubled or halved
until no such change helps. On each seed, its final loss is then the target. The recipe trains as it is shipped, for
other budgets, each with its whole schedule, until two of them lie around that target.
Time is those tokens at each one's speed, which is measured afterwards in short alternating runs.

Config flags apply to both.
"""

import argparse
import contextlib
import functools
import hashlib
import io
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jaxlm
from jaxlm.config.fields import flatten
from jaxlm.config.loading import load_config, with_changes

Settings = dict[str, Any]

BASELINE, RECIPE = "tiny", "tiny_best"
FINAL_LOSS_ONLY = "--eval.every 0 --eval.at_start false --eval.prompt none --eval.batches 16"
# With the same share of its work in the head and in Muon's iteration.
SCALED_DOWN = "--model.layers 2 --model.width 128 --model.mlp_width 344 --model.vocab_size 2048 --data.seq_len 128"
FIRST_RATES = {"optim.lr": 2e-3, "optim.embedding_lr": 0.064}
FIRST_SHARE, BUDGET_FACTOR, MOST_MOVES = 0.3, 0.8, 12
DIVERGED = 3  # the exit code

# Parts of the recipe, and their fields. An ablation gives those the baseline's values.
PARTS = {
    "Muon for the head": ("optim.muon_head",),
    "the head's own rate": ("optim.head_lr",),
    "small initial weights": ("model.init_scale",),
    "QK norm": ("model.qk_norm",),
    "low momentum": ("optim.beta1",),
    "its schedule": ("optim.schedule", "optim.decay_share", "optim.warmup_steps"),
}


def train(config: jaxlm.Config) -> dict[str, float]:
    """The last metrics of a run, or none if it diverged."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            return jaxlm.fit(with_changes(config, {"out_dir": folder}))
        except jaxlm.JaxlmError as error:
            return {} if error.exit_code == DIVERGED else sys.exit(str(error))


@dataclass(frozen=True)
class Runs:
    """Changes of one config. A run whose result is in `out` is not repeated."""

    name: str
    config: jaxlm.Config
    out: Path

    def loss(self, changes: Settings, seed: int = 0) -> float:
        config, defaults = with_changes(self.config, changes | {"seed": seed}), flatten(jaxlm.Config())
        settings = {name: value for name, value in flatten(config).items() if value != defaults[name]}
        result = self.out / f"{hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]}.json"
        if not result.exists():
            result.write_text(json.dumps({"settings": settings, "metrics": train(config)}))
        loss = json.loads(result.read_text())["metrics"].get("val_loss")
        loss = loss if loss is not None and math.isfinite(loss) else math.inf
        print(f"{self.name}, seed {seed}, {as_flags(changes)}: {loss:.4f}", file=sys.stderr)
        return loss

    def speed(self, changes: Settings, steps: int) -> float:
        one_lap = {"train.stop_at": steps, "log.every": steps}  # which starts after step 1
        return train(with_changes(self.config, changes | one_lap))["tokens_per_s"]

    def values(self, *names: str) -> Settings:
        return {name: flatten(self.config)[name] for name in names}


def as_flags(settings: Settings) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in settings.items())


def tuned(loss_at: Callable[[Settings], float], rates: Settings) -> Settings:
    """Rates that do no worse than with any one of them doubled or halved."""
    for _ in range(MOST_MOVES):
        loss = loss_at(rates)
        neighbours = (rates | {name: rate * factor} for name, rate in rates.items() for factor in (2, 0.5))
        if not (better := next((other for other in neighbours if loss_at(other) < loss), None)):
            return rates
        rates = better
    sys.exit(f"the best rates are still at the edge of the sweep: {rates}")


def steps_to(target: float, loss_after: Callable[[int], float], steps: int) -> float:
    """The budget that ends at the `target` loss, interpolated in its logarithm between two that were run."""
    loss = loss_after(steps)
    for _ in range(MOST_MOVES):
        other_steps = math.floor(steps * BUDGET_FACTOR) if loss <= target else math.ceil(steps / BUDGET_FACTOR)
        other_loss = loss_after(other_steps)
        if (other_loss <= target) != (loss <= target):
            return steps * (other_steps / steps) ** ((target - loss) / (other_loss - loss))
        steps, loss = other_steps, other_loss
    sys.exit(f"no two budgets lie around a loss of {target:.4f}")


def print_row(label: str, values: list[float]) -> None:
    print(f"{label:46}", *(f"{value:7.3f}" for value in values), f"  mean {statistics.mean(values):.3f}", flush=True)


def compare(adamw: Runs, recipe: Runs, options: argparse.Namespace) -> None:
    seeds, rates = range(options.seeds), tuned(adamw.loss, FIRST_RATES)
    short = round(FIRST_SHARE * options.steps)

    def losses(label: str, runs: Runs, changes: Settings) -> list[float]:
        print_row(label, values := [runs.loss(changes, seed) for seed in seeds])
        return values

    def loss_after(seed: int, steps: int) -> float:
        return recipe.loss({"train.steps": steps}, seed)

    def shares_to(targets: list[float]) -> list[float]:
        steps = [steps_to(targets[seed], functools.partial(loss_after, seed), short) for seed in seeds]
        print_row("the recipe's share of the tokens", shares := [each / options.steps for each in steps])
        return shares

    print(f"AdamW's best rates: {as_flags(rates)}")
    targets = losses(f"AdamW's loss after {options.steps} steps", adamw, rates)
    losses(f"the recipe's loss after {short} steps", recipe, {"train.steps": short})
    shares = shares_to(targets)

    if options.pairs:
        timed = options.timed_steps
        slowdowns = [adamw.speed(rates, timed) / recipe.speed({}, timed) for _ in range(options.pairs)]
        print_row("the recipe's step, in AdamW steps", slowdowns)
        print_row("its share of the time", [share * statistics.median(slowdowns) for share in shares])

    if options.ablate:
        for part, names in PARTS.items():
            losses(f"after {short} steps, without {part}", recipe, adamw.values(*names) | {"train.steps": short})
        borrowed = recipe.values(*(name for part in PARTS if "head" not in part for name in PARTS[part]))
        first = rates | recipe.values("optim.embedding_lr") | {"optim.head_lr": rates["optim.embedding_lr"] / 4}
        rates = tuned(lambda rates: adamw.loss(borrowed | rates), first)
        print(f"AdamW's best rates with all of the recipe but Muon: {as_flags(rates)}")
        shares_to(losses(f"its loss after {options.steps} steps", adamw, borrowed | rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300, help="AdamW's budget")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scaled-down", action="store_true", help="a tenth of the work: 2 layers of width 128")
    parser.add_argument("--ablate", action="store_true", help="also drop each part, and lend the parts to AdamW")
    parser.add_argument("--pairs", type=int, default=3, help="timed runs of each; 0 on a busy machine")
    parser.add_argument("--timed-steps", type=int, default=30)
    parser.add_argument("--out", type=Path, help="keeps the results, so that a second call only repeats the timing")
    options, flags = parser.parse_known_args()
    size = SCALED_DOWN if options.scaled_down else ""
    flags = [*f"{FINAL_LOSS_ONLY} {size} --train.steps {options.steps}".split(), *flags]
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        adamw, recipe = (Runs(name, load_config(name, flags), out) for name in (BASELINE, RECIPE))
        compare(adamw, recipe, options)


if __name__ == "__main__":
    main()
