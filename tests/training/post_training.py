"""Small models, data, rewards and configs for DPO, GRPO and distillation."""

import random

from jaxlm import ModelConfig
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.tokenizer import ByteTokenizer
from tests.data.chats import write_rows
from tests.formats.support import write_model
from tests.support import small_config, write_documents

CALLS = []
"""The arguments of each call of `recorded`."""
REWARDS = "tests.training.post_training"


def vowels(completions, **_):
    return [sum(map(text.count, "aeiouAEIOU")) for text in completions]


def recorded(**arguments):
    """The first token, which differs within a group, over a column of the data."""
    CALLS.append(arguments)
    return [ids[0] / scale for ids, scale in zip(arguments["completion_ids"], arguments["scale"], strict=True)]


def words(chance, most):
    return " ".join(chance.choices(["a", "cat", "sat", "on", "the", "mat"], k=chance.randint(1, most)))


def pair_rows(count=120):
    chance = random.Random(0)
    return [
        {"prompt": f"{number}:", "chosen": f" {words(chance, 3)}", "rejected": f" {words(chance, 2).upper()}"}
        for number in range(count)
    ]


def prompt_rows(count=40):
    chance = random.Random(0)
    return [{"prompt": f"{number} {words(chance, 4)}", "scale": 100 + number} for number in range(count)]


def write_base(folder, stops=(), **settings):
    """A model on bytes. With many `stops`, its completions have many lengths."""
    tokenizer = ByteTokenizer().as_json.with_generation_defaults({"eos_token_id": list(stops)})
    write_model(
        folder, for_chat(tokenizer, settings.pop("template")) if "template" in settings else tokenizer, **settings
    )
    return str(folder)


def post_config(name, folder, changes=None):
    """Six steps of an objective, from a model and on data that it writes to `folder`."""
    data, own = folder / f"{name}.jsonl", {}
    if not (folder / "base").exists():
        write_base(folder / "base", stops=range(200, 240))
        write_base(folder / "teacher", layers=1, width=48, tie_embeddings=True)
        write_rows(folder / "dpo.jsonl", pair_rows())
        write_rows(folder / "grpo.jsonl", prompt_rows())
        write_documents(folder / "distill.jsonl")
    if name == "grpo":
        own = {"objective.rewards": (f"{REWARDS}.recorded",), "objective.samples": 4, "objective.max_tokens": 8}
    if name == "distill":
        own = {"objective.teacher": str(folder / "teacher")}
    paths = {"out_dir": str(folder / "run"), "init_from": str(folder / "base"), "data.train": str(data)}
    common = {"model": ModelConfig(), "data.tokenizer": None, "objective.name": name, "log.to": ()}
    return small_config(paths | common | own | (changes or {}))
