"""Everything that only a real GPU or TPU can show, in one offline command that ends within 8 minutes.

    python benchmarks/accelerator_check.py [--out accelerator_check.json] [--small] [--only PART ...]

    resume     a run that is resumed from a checkpoint ends as the unbroken one does
    parity     each attention kernel, and the fused loss, agree with their references
    attention  the kernels' times, from attention.py
    training   `llama_1b` beside the PyTorch baseline, from mfu.py, and then other settings while time remains

Each part is a process with a deadline, so one that fails or hangs costs only itself. The results are saved after each.
It works from a checkout, with nothing of jaxlm installed. The exit code is 1 if any part failed.
"""

import argparse
import importlib.metadata
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from workers import Failed, Worker

HERE = Path(__file__).resolve().parent
Report = dict[str, Any]

_SECONDS = 465  # and a few to end a part that hangs
_TO_REPORT = 15  # what a part that keeps its own time leaves for starting and printing
_PACKAGES = ("jax", "torch", "transformers")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_GCE_CHECK": "true"}

# An eighth of `llama_1b`'s batch, so that a step takes seconds. The optimizer's share grows, on both sides alike.
_TRAINING = "--config llama_1b --train.batch_size 64 --sweep --pairs 3 --steps 1"
_SMALL_TRAINING = (
    "--config llama_1b --model.layers 1 --model.width 64 --model.heads 2 --model.kv_heads 1 --model.mlp_width 128 "
    "--model.vocab_size 512 --data.tokenizer bytes --data.seq_len 64 --train.batch_size 1 --pairs 3 --steps 1"
)


class Part(NamedTuple):
    name: str
    share: float  # its weight in dividing the time that is left, so a quick part leaves more to the later ones
    arguments: Callable[[float], list[Any]]  # Python's, given the seconds that it has


def parts(small: bool) -> list[Part]:
    size = ["--small"] if small else []

    def attention(seconds: float) -> list[Any]:  # so that one kernel that hangs leaves time for the others
        return [HERE / "attention.py", "--json", *size, "--limit", seconds / 2.5]

    def training(seconds: float) -> list[Any]:
        flags = (_SMALL_TRAINING if small else _TRAINING).split()
        return [HERE / "mfu.py", "--json", *flags, "--limit", seconds - _TO_REPORT, "--patience", 0.7 * seconds]

    return [
        Part("resume", 75, lambda _: [HERE / "accelerator_parts.py", "resume", *size]),
        Part("parity", 55, lambda _: [HERE / "accelerator_parts.py", "parity", *size]),
        Part("attention", 105, attention),
        Part("training", 230, training),
    ]


def run_part(part: Part, seconds: float) -> Report:
    """A part prints its result as a line of JSON, and passes by exiting with 0."""
    started, outcome = time.monotonic(), {"passed": False}
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    try:
        with Worker([sys.executable, *part.arguments(seconds)], os.environ | _OFFLINE | {"PYTHONPATH": path}) as worker:
            outcome["result"] = worker.answer(started + seconds)
            outcome["passed"] = worker.exit_code(started + seconds) == 0
    except Failed as failure:
        outcome["failure"] = str(failure)
    return outcome | {"seconds": round(time.monotonic() - started, 1)}


def check(chosen: list[Part], seconds: float, out: Path) -> bool:
    deadline = time.monotonic() + seconds
    installed = (package for name in _PACKAGES for package in importlib.metadata.distributions(name=name))
    report: Report = {"versions": {package.name: package.version for package in installed}, "parts": {}}
    for number, part in enumerate(chosen):
        share = part.share / sum(later.share for later in chosen[number:])
        report["parts"][part.name] = outcome = run_part(part, share * (deadline - time.monotonic()))
        out.write_text(json.dumps(report, indent=2) + "\n")
        verdict = "passed" if outcome["passed"] else f"FAILED {outcome.get('failure', '')}".strip()
        print(f"{part.name}, {outcome['seconds']:.0f} s: {verdict}", flush=True)
    return all(outcome["passed"] for outcome in report["parts"].values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("accelerator_check.json"))
    parser.add_argument("--small", action="store_true", help="a size for a CPU")
    parser.add_argument("--only", nargs="+", choices=[part.name for part in parts(False)], help="they share the time")
    parser.add_argument("--limit", type=float, default=_SECONDS, help="seconds for it all")
    options = parser.parse_args()
    if not options.out.parent.is_dir() or options.out.is_dir():
        parser.error(f"--out must be a file in a folder that exists, not {options.out}")
    chosen = [part for part in parts(options.small) if part.name in (options.only or [part.name])]
    passed = check(chosen, options.limit, options.out)
    print(f"The results are in {options.out}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
