"""Preference pairs and prompts, from files to rows."""

import csv
import json
import random
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxlm.data.chat.templates import for_chat
from jaxlm.data.prepare import data_problems
from jaxlm.data.tokenizer import ByteTokenizer, open_tokenizer
from jaxlm.errors import InputError
from tests.data.chats import bracketed, turns, write_rows
from tests.data.support import data_config, dataset_of

DPO = {"objective.name": "dpo"}
GRPO = {"objective.name": "grpo", "objective.rewards": "format", "objective.samples": 4, "objective.max_tokens": 8}
END = "<|endoftext|>"
ASKED, YES, NO = turns("Q?"), *([{"role": "assistant", "content": text}] for text in ("yes", "no"))


@pytest.fixture
def chat(tmp_path):
    """A tokenizer on bytes whose own template is `plain`."""
    (folder := tmp_path / "tokenizer").mkdir()
    for name, content in for_chat(ByteTokenizer(), "plain").files.items():
        (folder / name).write_bytes(content)
    return {"tokenizer": str(folder), "seq_len": 128}


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            cells = ([x if isinstance(x, str) else json.dumps(x) for x in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    else:
        write_rows(path, rows)
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": YES, "rejected": NO},
        {"question": 17, "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "Q?", "chosen": ASKED + YES, "rejected": ASKED + NO, "messages": ASKED + YES, "score": 3},
        {"prompt": "Q?", "chosen": YES, "rejected": NO},
        {"prompt": ASKED, "chosen": "yes", "rejected": "no"},
        {"system": "", "prompt": "", "question": "Q?", "chosen": "yes", "rejected": "no"},
        {"Question": "Q?", "Chosen": "yes", "Rejected": "no"},
        {"system": "", "input": "Q?", "chosen": "yes", "rejected": "no"},
        {"instruction": "Q?", "input": "", "chosen": "yes", "rejected": "no"},
        {
            "conversations": [{"from": "human", "value": "Q?"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ],
    ids=[
        "messages",
        "implicit",
        "UltraFeedback",
        "text prompt",
        "text answers",
        "Orca",
        "capitals",
        "input",
        "Alpaca",
        "ShareGPT",
    ],
)
def test_every_layout_of_a_pair_gives_the_same_tokens(tmp_path, chat, row, suffix):
    dataset = dataset_of(write(tmp_path / f"pairs{suffix}", [row]), changes=DPO, **chat)
    assert bracketed(dataset) == [f"User:\nQ?\n\nAssistant:\n⟦{answer}{END}⟧" for answer in ("yes", "no")]


def test_text_is_used_as_it_is_and_only_what_differs_is_trained(tmp_path, chat, caplog):
    rows = [
        {"prompt": "The sky is", "chosen": " blue", "rejected": f" green{END}"},
        {"input": "", "chosen": "Grass is green", "rejected": "Grass is red"},
        {"chosen": turns("1", "2", "3", "yes"), "rejected": turns("1", "2", "3", "no")},
    ]
    dataset_of(write_rows(tmp_path / "pairs.jsonl", rows), changes=DPO, **chat)
    caplog.clear()  # the cache must warn too
    found = bracketed(dataset_of(tmp_path / "pairs.jsonl", changes=DPO, **chat))
    assert found[:4] == [
        f"The sky is⟦ blue{END}⟧",
        f"The sky is⟦ green{END}⟧",
        f"Grass is⟦ green{END}⟧",
        f"Grass is⟦ red{END}⟧",
    ]
    assert [re.findall("⟦(.*?)<", text) for text in found[4:]] == [["yes"], ["no"]]
    assert "2 rows are plain text, and get no chat template" in caplog.text
    path = write_rows(tmp_path / "one.jsonl", rows[:1])
    assert bracketed(dataset_of(path, changes=DPO, chat_template="plain", seq_len=128))[0].startswith("User:\nThe sky")


def test_whole_conversations_keep_the_prompt_s_system_message(tmp_path, chat):
    row = {"prompt": [{"role": "system", "content": "S"}], "chosen": ASKED + YES, "rejected": ASKED + NO}
    found = bracketed(dataset_of(write_rows(tmp_path / "pairs.jsonl", [row]), changes=DPO, **chat))
    assert found[0] == f"System:\nS\n\nUser:\nQ?\n\nAssistant:\n⟦yes{END}⟧"


def test_pairs_are_packed_whole_and_each_once(tmp_path):
    chance = random.Random(0)
    rows = [
        {"prompt": f"{at}:", "chosen": "y" * chance.randint(1, 60), "rejected": "n" * chance.randint(1, 20)}
        for at in range(600)
    ]
    dataset, seen = dataset_of(write_rows(tmp_path / "pairs.jsonl", rows), changes=DPO, seq_len=256, holdout=0.1), []
    for table in (*dataset.train.values(), *dataset.valid.values()):
        for row in table:
            texts = [bytes(row.tokens[row.segments == at].tolist()).decode() for at in range(1, row.segments.max() + 1)]
            seen += zip(texts[::2], texts[1::2], strict=True)
        assert table.tokens / (256 * len(table)) > (0.99 if len(table) > 50 else 0.9)
    assert sorted(seen) == sorted((row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]) for row in rows)


def test_pairs_that_do_not_train_in_full_are_counted(tmp_path):
    rows = [
        {"prompt": "a", "chosen": "b" * 40, "rejected": "c" * 3},
        {"prompt": "a", "chosen": "b" * 40, "rejected": "c" * 40},
        {"prompt": "a" * 20, "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": "b", "rejected": "b"},
        {"prompt": "a", "chosen": "b", "rejected": "c", "weight": 0},
        {"prompt": "a", "chosen": "b", "rejected": " "},
        {"prompt": "a", "chosen": "b", "rejected": "c"},
    ]
    path = write_rows(tmp_path / "pairs.jsonl", rows)
    ((store, _, stats),) = dataset_of(path, changes=DPO).tokenized.values()
    assert np.diff(store.document_bounds()).tolist() == [29, 5, 17, 17, 3, 3]
    assert stats.rows == {"truncated": 2, "dropped": 1, "excluded": 2, "empty": 1}
    assert dataset_of(path, changes=DPO, too_long="drop").tokenized[str(path)].stats.rows["dropped"] == 3


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        (DPO, {"messages": ASKED + YES}, "needs the fields 'chosen' and 'rejected'; found 'messages'"),
        (DPO, {"prompt": "a", "chosen": "b", "rejected": None}, "needs the fields"),
        (DPO, {"prompt": "a", "chosen": "b", "rejected": NO}, "both be text, or both be messages"),
        (DPO, {"prompt": "a", "chosen": 1, "rejected": 2}, "'chosen' holds int"),
        (DPO, {"chosen": turns("a", "b"), "rejected": turns("c", "d")}, "part at message 1"),
        (DPO, {"chosen": YES, "rejected": NO}, "with 'chosen', message 1 .assistant. comes first"),
        (DPO, {"prompt": "a", "chosen": "b", "rejected": "c", "images": ["x.png"]}, "reads only text"),
        (DPO, {"query": "a", "chosen": "b", "rejected": "c"}, "no 'prompt' or 'question' .*found 'query'"),
        (DPO, {"system": "s", "prompt": "a", "chosen": "b", "rejected": "c"}, "'system', which needs a chat template"),
        (GRPO, {"task": "a"}, "needs a field 'prompt' or 'question'; found 'task'"),
        (GRPO, {"messages": ASKED + YES}, "ends with the assistant's message"),
        (GRPO, {"prompt": "a", "answer": "\ud800"}, "not UTF-8"),
    ],
)
def test_a_bad_row_is_located(tmp_path, chat, objective, row, message):
    good = {"prompt": "a", "chosen": "b", "rejected": "c"}
    path = write_rows(tmp_path / "rows.jsonl", [good, row, good])
    with pytest.raises(InputError, match=f"rows.jsonl:2: .*{message}"):
        dataset_of(path, changes=objective, **chat)
    (problem,) = data_problems(data_config(path, changes=objective), open_tokenizer(chat["tokenizer"]), 257)
    assert problem.startswith(f"{path}:2: ")
    assert dataset_of(path, changes=objective, bad_rows="skip", **chat).tokenized[str(path)].stats.rows["bad"] == 1


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_prompt_keeps_its_columns(tmp_path, chat, suffix):
    rows = [{"task": f"{at} é?", "gold": at, "tests": [{"in": "x"}], "note": None, "junk": 1} for at in range(5)]
    path, rename = write(tmp_path / f"prompts{suffix}", rows), ("task=question", "gold=answer", "junk=ignore")
    dataset = dataset_of(path, changes=GRPO, rename=rename, **chat)
    prompts = [prompt for step in (1, 2, 3) for prompt in dataset.prompts(step)][:5]
    assert sorted(prompt.columns["answer"] for prompt in prompts) == list(range(5))
    for prompt in prompts:
        asked = f"{(at := prompt.columns['answer'])} é?"
        assert dataset.tokenizer.decode(prompt.ids) == f"User:\n{asked}\n\nAssistant:\n"
        assert prompt.columns == {
            "prompt": asked,
            "question": asked,
            "answer": at,
            "tests": [{"in": "x"}],
            "note": None,
        }
        assert re.fullmatch(rf"{re.escape(str(path))}(:|, row ){at + 1}", prompt.location())
    assert (dataset.rows_per_epoch, dataset.epochs(5)) == (20, {str(path): 2})
    assert [dataset.tokenizer.decode(row).rstrip("\0") for row in dataset.batch(1).tokens] == [
        dataset.tokenizer.decode(prompt.ids) for prompt in prompts[:2] for _ in range(4)
    ]


def test_a_prompt_s_fingerprint_has_its_columns_and_not_its_path(tmp_path):
    def fingerprint(name, answer):
        rows = [{"prompt": "a" * 25, "answer": answer}, {"prompt": "a" * 26, "answer": 0}]
        dataset = dataset_of(write_rows(tmp_path / name, rows), changes=GRPO)
        assert dataset.tokenized[str(tmp_path / name)].stats.rows == {"dropped": 1}  # 25 + 8 tokens fill a row of 32
        return dataset.fingerprint

    assert fingerprint("a.jsonl", 1) == fingerprint("b.jsonl", 1) != fingerprint("c.jsonl", 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective.name": "DPO"}, "did you mean dpo"),
        ({"objective.beta": 0.1}, "objective.beta is for objective.name dpo or grpo, not for lm"),
        (DPO | {"objective.loss": "dapo"}, "is for objective.name grpo"),
        (DPO | {"objective.margin": 1}, "is for objective.loss simpo"),
        (DPO | {"objective.beta": 0}, "must be above 0"),
        (DPO | {"objective.loss": "simpo", "objective.reference": "x"}, "uses no reference"),
        (DPO | {"optim.z_loss": 0.1}, "only with objective.name=lm"),
        ({"objective.name": "grpo"}, "needs objective.rewards"),
        (GRPO | {"objective.rewards": "exact"}, "objective.rewards takes exact_answer, format or"),
        (GRPO | {"objective.reward_weights": (1, 2)}, "2 values for the 1 functions"),
        (GRPO | {"objective.samples": 1}, "at least 2"),
        (GRPO | {"objective.samples": 3}, "must divide it"),
        (GRPO | {"objective.max_tokens": 32}, "must be below data.seq_len"),
        (GRPO | {"objective.reference": "x"}, "only for its KL penalty"),
        ({"objective.name": "distill"}, "needs a model in objective.teacher"),
    ],
)
def test_a_setting_that_would_do_nothing_or_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        data_config("builtin", changes=changes)
