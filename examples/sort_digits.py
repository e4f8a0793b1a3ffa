"""GRPO teaches a small model with random weights to sort four digits, from a reward function alone.

python examples/sort_digits.py                  # writes digits/prompts.jsonl and a tokenizer
jaxlm train --config examples/sort_digits.py
"""

import itertools
import json
import random
from pathlib import Path

from jaxlm import Config, DataConfig, EvalConfig, LogConfig, ModelConfig, ObjectiveConfig, OptimConfig, TrainConfig

config = Config(
    out_dir="runs/sort_digits",
    model=ModelConfig(layers=2, width=64, heads=4, context_length=16),
    data=DataConfig(train="digits/prompts.jsonl", tokenizer="digits", seq_len=8, holdout=0.02),
    objective=ObjectiveConfig(name="grpo", rewards=("sort_digits.correct_places",), max_tokens=4),
    train=TrainConfig(steps=500, batch_size=128),
    optim=OptimConfig(lr=1e-3, warmup_steps=10, weight_decay=0.0),
    eval=EvalConfig(every=100, batches=0),
    log=LogConfig(every=50),
)


def correct_places(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """The share of the places that hold the right digit. All or nothing would be too rare to learn from."""
    return [
        sum(map(str.__eq__, given, wanted)) / len(wanted) for given, wanted in zip(completions, answer, strict=True)
    ]


def write_data(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    numbers = ["".join(digits) for digits in itertools.product("0123456789", repeat=4)]
    random.Random(0).shuffle(numbers)
    rows = ({"prompt": f"{number}=", "answer": "".join(sorted(number))} for number in numbers)
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    vocab = {text: index for index, text in enumerate([*"0123456789=", "<|endoftext|>"])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    tokenizer = {
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "added_tokens": [{"id": 11, "content": "<|endoftext|>", **flags}],
        "decoder": {"type": "Fuse"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    write_data(Path("digits"))
