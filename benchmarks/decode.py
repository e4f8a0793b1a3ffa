"""jaxlm's greedy decoding beside `transformers.generate`, on the same weights in float32, alternating in one run.

    .ci/env reference
    ./run python benchmarks/decode.py [--model HuggingFaceTB/SmolLM2-135M]

A trial is timed from text to text, with its prompts, after a first one that compiles. Both must write the same text.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

import jaxlm

HERE = Path(__file__).parent
PROMPTS = [
    "The three laws of motion say that a body",
    "Once upon a time, in a village by the sea,",
    "def quicksort(items):",
    "The history of the Roman Empire begins",
    "To bake a loaf of bread, first",
    "Photosynthesis is",
    "In this essay I will argue that cities should",
    "The largest planet in the solar system",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=48, help="new tokens for each prompt")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--reference-python", default=str(HERE.parent / ".venvs/reference/bin/python"))
    options = parser.parse_args()

    model = jaxlm.load(options.model, precision="float32")
    command = [options.reference_python, HERE / "decode_worker.py", options.model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def pair(prompts: list[str], tokens: int) -> tuple[float, float, int]:
            """Each side's seconds, and the tokens written."""
            assert peer.stdout
            print(json.dumps({"prompts": prompts, "tokens": tokens}), file=peer.stdin, flush=True)
            theirs = json.loads(peer.stdout.readline())
            started = time.perf_counter()
            texts = model.generate(prompts, max_tokens=tokens)
            seconds = time.perf_counter() - started
            assert texts == theirs["texts"], "the two wrote different texts"
            return seconds, theirs["seconds"], theirs["tokens"]

        print(f"{'batch':>5}{'jaxlm':>9}{'transformers':>14}  tokens/s, and their ratio")
        for prompts in (PROMPTS[:1], PROMPTS):
            first, _, _ = pair(prompts, 2)
            pairs = [pair(prompts, options.tokens) for _ in range(options.pairs)]
            ours, theirs = (statistics.median(each[2] / each[side] for each in pairs) for side in (0, 1))
            ratios = [each[1] / each[0] for each in pairs]
            listed = " ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"{len(prompts):>5}{ours:>9.1f}{theirs:>14.1f}  {statistics.median(ratios):.2f}", end="")
            print(f", the median of {listed}; jaxlm's first call took {first:.0f} s", flush=True)


if __name__ == "__main__":
    main()
