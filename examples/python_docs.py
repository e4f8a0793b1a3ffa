"""Writes the walk-through's data from Python's own docstrings: plain text, conversations and preference pairs.

python examples/python_docs.py FOLDER
"""

import builtins
import json
import math
import random
import sys
from pathlib import Path

QUESTIONS = ("What does {} do?", "Explain {}.", "What is {} for?", "Tell me about {}.", "Describe {}.", "Help with {}")


def summaries():
    """The first line of each function's docstring, where that is a short sentence."""
    for prefix, owner in {"": builtins, "math.": math, "list.": list, "dict.": dict}.items():
        for name, function in vars(owner).items():
            line = (function.__doc__ or "").partition("\n")[0]
            if callable(function) and name.islower() and name[0] != "_" and line.endswith(".") and len(line) < 70:
                yield prefix + name, line


def write(path, rows):
    random.Random(0).shuffle(rows)  # the end of a file is held out for validation
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{path}: {len(rows)} rows")


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    answers, choose = dict(summaries()), random.Random(0).choice
    chats, pairs = [], []
    for name, answer in answers.items():
        for question in QUESTIONS:
            prompt = [{"role": "user", "content": question.format(name)}]
            wrong = choose([other for other in answers.values() if other != answer])
            chosen, rejected = ([{"role": "assistant", "content": text}] for text in (answer, wrong))
            chats.append({"messages": prompt + chosen})
            pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    write(folder / "docs.jsonl", [{"text": f"{name}: {answer}"} for name, answer in answers.items()])
    write(folder / "chats.jsonl", chats)
    write(folder / "pairs.jsonl", pairs)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
