"""Everything that only a real GPU or TPU can show, in one offline command that ends within 10 minutes.

    python benchmarks/accelerator_check.py [--out accelerator_check.json] [--small] [--only PART ...]

    training   `llama_1b` beside the PyTorch baseline, from mfu.py, and then other settings while time remains
    fp8        `llama_1b` with FP8 matmuls, or int8 ones on a device without FP8, beside itself in bfloat16
    parity     each attention kernel, and the fused loss, agree with their references
    resume     a run that is resumed from a checkpoint ends as the unbroken one does
    offload    so does one with `train.offload`
    experts    each grouped matmul of a mixture of experts agrees with its reference; its time beside a dense matmul
    attention  the kernels' times, from attention.py

Each part is a process with a deadline, so one that fails or hangs costs only itself. Each result is saved as it comes.
It works from a checkout, with nothing of jaxlm installed. The exit code is 1 if any part failed.
"""

import argparse
import importlib.metadata
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from workers import Failed, Worker

HERE = Path(__file__).resolve().parent
Report = dict[str, Any]

_SECONDS = 570  # and a few to end a part that hangs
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
    arguments: Callable[[float, float], list[Any]]  # Python's, given its share of the seconds, and its most
    overrun: float = 1  # the multiple of its share that it may take, at the cost of the later ones


def parts(small: bool) -> list[Part]:
    size = ["--small"] if small else []

    def training(share: float, most: float) -> list[Any]:  # only the two cold compiles for the ratio may overrun
        flags = (_SMALL_TRAINING if small else _TRAINING).split()
        limits = ["--limit", most - _TO_REPORT, "--sweep-limit", share - _TO_REPORT, "--patience", 0.8 * most]
        return [HERE / "mfu.py", "--stream", *flags, *limits]

    def fp8(_: float, most: float) -> list[Any]:  # the compile cache has the other side's step by now
        flags = (_SMALL_TRAINING if small else _TRAINING).replace("--sweep", "").split()
        return [HERE / "mfu.py", "--stream", *flags, "--peer", "unquantized", "--limit", most - _TO_REPORT]

    def attention(share: float, _: float) -> list[Any]:  # so that one kernel that hangs leaves time for the others
        return [HERE / "attention.py", "--stream", *size, "--limit", share / 2]

    return [
        Part("training", 240, training, overrun=1.6),
        Part("fp8", 130, fp8, overrun=1.6),
        Part("parity", 50, lambda *_: [HERE / "accelerator_parts.py", "parity", *size]),
        Part("resume", 75, lambda *_: [HERE / "accelerator_parts.py", "resume", *size]),
        Part("offload", 60, lambda *_: [HERE / "accelerator_parts.py", "offload", *size]),
        Part("experts", 50, lambda *_: [HERE / "accelerator_parts.py", "experts", *size]),
        Part("attention", 100, attention),
    ]


def outcomes(part: Part, share: float, most: float) -> Iterator[Report]:
    """A part prints all that it has so far as a line of JSON, as often as it likes, and passes by exiting with 0."""
    started, latest = time.monotonic(), {}

    def outcome(failure: str | None) -> Report:
        verdict = {"passed": False, "failure": failure} if failure else {"passed": True}
        return verdict | latest | {"seconds": round(time.monotonic() - started, 1)}

    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | _OFFLINE | {"PYTHONPATH": path}
    try:
        with Worker([sys.executable, *part.arguments(share, most)], environment) as worker:
            for result in worker.answers(started + most):
                latest = {"result": result}
                yield outcome("not finished")
    except Failed as failure:
        yield outcome(str(failure))
    else:
        yield outcome(None if latest else "it printed no result")


def check(chosen: list[Part], seconds: float, out: Path) -> bool:
    deadline = time.monotonic() + seconds
    installed = (package for name in _PACKAGES for package in importlib.metadata.distributions(name=name))
    report: Report = {"versions": {package.name: package.version for package in installed}, "parts": {}}
    for number, part in enumerate(chosen):
        left = deadline - time.monotonic()
        share = left * part.share / sum(later.share for later in chosen[number:])
        for outcome in outcomes(part, share, min(part.overrun * share, left)):
            report["parts"][part.name] = outcome
            save(report, out)
        verdict = "passed" if outcome["passed"] else f"FAILED {outcome['failure']}"
        print(f"{part.name}, {outcome['seconds']:.0f} s: {verdict}", flush=True)
    return all(outcome["passed"] for outcome in report["parts"].values())


def save(report: Report, out: Path) -> None:
    """By renaming, so that a kill never leaves half a file."""
    draft = out.with_name(f"{out.name}.partial")
    draft.write_text(json.dumps(report, indent=2) + "\n")
    draft.replace(out)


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
