"""The fields that other tools give a meaning to are honoured or refused."""

import csv
import json
import re

import pyarrow.parquet
import pytest

from jaxlm.data.chat.conversation import MAX_MESSAGES, to_conversation, unused_fields
from jaxlm.data.records import Record
from jaxlm.errors import InputError
from tests.data.chats import CHATML, bracketed, turns, write_rows, write_tokenizer
from tests.data.support import data_config, dataset_of

USER, ANSWER = turns("q", "a")
PAIR = {"prompt": "q", "completion": "a"}
EXPECTED = "User:\nq\n\nAssistant:\n⟦a<|endoftext|>⟧\n"
PLAIN = {"chat_template": "plain", "seq_len": 256}


def read(tmp_path, *rows, **options):
    return bracketed(dataset_of(write_rows(tmp_path / "a.jsonl", rows), **PLAIN, **options))


def parsed(row, **rename):
    return to_conversation(Record("here", row), rename)


def write_table(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        write_rows(path, rows)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_an_answer_marked_as_bad_is_left_out_and_counted(tmp_path, command, name):
    rows = [PAIR | {"completion": "bad", "label": False}, PAIR | {"label": True}, PAIR | {"label": None}]
    source = write_table(tmp_path / name, rows)
    assert bracketed(dataset_of(source, **PLAIN)) == [EXPECTED] * 2
    code, output, _ = command("prepare", data_config(source, **PLAIN))
    assert code == 0
    assert re.search(rf"1 row is excluded from training, such as\n.*{name}.*[12]: .*--data.rename label=ignore", output)
    assert command("prepare", data_config(source, **PLAIN), "--check")[0] == 0
    assert len(bracketed(dataset_of(source, rename="label=ignore", **PLAIN))) == 3


def test_every_switch_of_a_row_is_honoured(tmp_path):
    names = ["label", "Label", "kto_tag", "weight", "loss_weight", "loss_mask", "train", "training"]
    off = [PAIR | {"completion": "bad", name: value} for name in names for value in (False, 0, 0.0, "False")]
    on = [*(PAIR | {name: True} for name in names), PAIR | {"label": "math", "images": [], "labels": ["easy"]}]
    assert read(tmp_path, *off, *on) == [EXPECTED] * len(on)


def test_every_switch_of_a_turn_is_honoured():
    names = ["weight", "loss_weight", "loss_mask", "loss", "loss_scale", "train", "Train", "training", "label"]
    parts = [{"type": "text", "text": "a", "train": False}, {"type": "text", "text": "b", "weight": 0}]
    for off in [*({name: False} for name in names), {"masked": True}, {"content": parts}]:
        assert parsed({"messages": [USER | {"weight": 1, "train": False}, ANSWER | off, USER, ANSWER]}).trained == [3]


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"label": 2},
        PAIR | {"weight": 0.5},
        PAIR | {"images": ["cat.jpg"]},
        PAIR | {"completion_mask": [0, 1]},
        PAIR | {"labels": [-100, 7]},
        PAIR | {"loss_mask": [0, 1]},
        {"messages": [USER | {"audio": "a.wav"}, ANSWER]},
        {"messages": [USER, ANSWER | {"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]}]},
        {"messages": [USER, ANSWER | {"loss_weight": 2}]},
        {"messages": [USER, ANSWER | {"loss_scale": 2.0}]},
        {"conversation": [USER, ANSWER]},
        {"prompt": "q", "chosen": "a", "rejected": "0"},
        {"instruction": "q", "chosen": "a", "rejected": "b"},
        {"prompt": "q", "chosen": [USER, ANSWER], "rejected": turns("q", "b")},
        {"conversations": [USER], "chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "b"}},
    ],
)
def test_what_cannot_be_honoured_is_refused_with_a_fix_that_works(tmp_path, row):
    with pytest.raises(InputError, match=r"a\.jsonl:1: ") as error:
        read(tmp_path, row)
    assert read(tmp_path, row, rename=tuple(re.findall(r"\w+=\w+", str(error.value)))) == [EXPECTED]


def test_only_a_whole_and_wanted_conversation_is_advised_as_the_messages(tmp_path):
    with pytest.raises(InputError, match="rename chosen_messages=messages"):
        read(tmp_path, {"asked": [USER], "rejected_messages": turns("q", "b"), "chosen_messages": [USER, ANSWER]})


def test_axolotls_segments_are_not_advised_to_become_rows_of_text(tmp_path):
    with pytest.raises(InputError, match=r"Axolotl's segments.*'prompt'.*'completion'"):
        read(tmp_path, {"segments": [{"label": False, "text": "q"}, {"label": True, "text": "a"}]})


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([USER | {"train": True}, ANSWER], "only assistant messages are trained on"),
        ([USER, ANSWER | {"content": [{"text": "a", "train": False}, {"text": "b"}]}], "only some parts"),
        ([USER | {"content": [{"type": "image", "text": "a cat"}]}, ANSWER], "must be text"),
        (PAIR | {"chat_template_kwargs": {"messages": []}}, "may not set messages"),
        (PAIR | {"chat_template_kwargs": [1]}, "not an object"),
        (PAIR | {"prompt": str([USER])}, "the list of messages in 'prompt' is not JSON"),
        (PAIR | {"extra": nested(600)}, "over the limit of 100 deep"),
        (PAIR | {"tools": json.dumps([{"name": "f", "parameters": nested(600)}])}, "over the limit of 100 deep"),
        ([USER, ANSWER] * (MAX_MESSAGES // 2 + 1), "over the limit of 2,000"),
    ],
)
def test_other_refusals_name_their_cause(row, cause):
    assert cause in parsed(row).cause


def test_other_spellings_give_the_same_conversation(tmp_path):
    rows = [
        [USER, ANSWER],
        {"Instruction": "q", "Output": "a"},
        {"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])},
        {
            "messages": [
                {"Role": "user", "Content": "q"},
                {"role": "model", "content": [{"type": "text", "value": "a"}]},
            ]
        },
        {"messages": [USER, ANSWER], "chosen": [USER, ANSWER], "rejected": turns("q", "b")},
    ]
    assert read(tmp_path, *rows) == [EXPECTED] * len(rows)
    system, developer = ({"role": role, "content": "s"} for role in ("system", "developer"))
    rows = [[developer, USER, ANSWER], {"system": "s", "messages": [system, USER, ANSWER]}]
    assert read(tmp_path, *rows) == [f"System:\ns\n\n{EXPECTED}"] * 2


def test_the_nulls_that_a_table_fills_in_mean_nothing(tmp_path):
    def row(part, **fields):
        return {"messages": [USER | {"content": [{"text": "q"}]}, ANSWER | {"content": [part]}], **fields}

    blanks = {"image": {"bytes": None, "path": ""}, "images": [None], "chat_template_kwargs": {"a": None}}
    rows = [row({"type": "text", "text": "a", "weight": 1}, **blanks), row({"text": "a"})]
    assert bracketed(dataset_of(write_table(tmp_path / "a.parquet", rows), **PLAIN)) == [EXPECTED] * 2
    assert parsed(PAIR | {"chat_template_kwargs": {"a": None, "b": False}}).variables == {"b": False}


def test_the_nan_that_pandas_fills_in_means_nothing(tmp_path):
    blanks = dict.fromkeys(["input", "system", "history", "tools", "only_last"], float("nan"))
    rows = [{"instruction": "q", "output": "a"} | blanks, [USER, ANSWER | {"tool_calls": float("nan")}]]
    assert read(tmp_path, *rows) == [EXPECTED] * 2


def test_json_that_is_no_list_of_messages_stays_text():
    for text in ('[{"from": "Hull", "to": "Cork"}]', '["a", "b"]', f"{json.dumps([USER])} Is this polite?"):
        assert parsed({"prompt": text, "completion": text}).messages == turns(text, text)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_tables_hold_lists_as_text_and_headings_in_any_case(tmp_path, name):
    source = write_table(tmp_path / name, [{"prompt": json.dumps([USER]), "completion": "a"}])
    assert bracketed(dataset_of(source, **PLAIN)) == [EXPECTED]
    source = write_table(tmp_path / f"b{name}", [{"instruction": "q", "Input": "ctx", "output": "a"}])
    assert bracketed(dataset_of(source, **PLAIN)) == [EXPECTED.replace("q", "q\n\nctx")]


def test_a_file_of_single_messages_is_refused_unless_it_is_meant_as_text(tmp_path):
    (source := tmp_path / "a.json").write_text(json.dumps([USER, ANSWER]))
    with pytest.raises(InputError, match=r"single message.*--data.text_field content"):
        dataset_of(source, **PLAIN)
    assert dataset_of(source, text_field="content").tokenized[str(source)].store.documents == 2
    source.write_text(json.dumps([[USER, ANSWER]]))
    assert bracketed(dataset_of(source, **PLAIN)) == [EXPECTED]


def test_calls_and_reasoning_in_other_forms():
    function = {"name": "f", "arguments": {"x": 1}}
    expected = parsed({"messages": [USER, {"role": "assistant", "tool_calls": [function]}], "tools": [{"name": "f"}]})
    for caller in (
        {"function_call": function | {"arguments": '{"x": 1}'}},
        {"tool_calls": [{"name": "f", "parameters": {"x": 1}}]},
        {"content": [{"type": "tool_call", "value": json.dumps(function)}]},
    ):
        assert parsed({"messages": [USER, {"role": "assistant"} | caller], "functions": [{"name": "f"}]}) == expected
    parts = [{"type": "reasoning", "value": "hm"}, {"type": "text", "text": "a"}]
    for thinker in ({"content": parts}, {"thinking": "hm"}, {"reasoning_content": "hm"}):
        assert parsed([USER, ANSWER | thinker]).messages[1] == ANSWER | {"reasoning_content": "hm", "thinking": "hm"}


def test_a_row_gives_variables_to_its_template(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "t", "{{ mood }}{{ documents[0].text if documents else '' }}" + CHATML)
    rows = [PAIR | {"chat_template_kwargs": {"mood": "calm"}}, PAIR | {"documents": [{"text": "doc"}]}, PAIR]
    texts = bracketed(dataset_of(write_rows(tmp_path / "a.jsonl", rows), tokenizer=tokenizer, seq_len=256))
    assert [text.partition("<")[0] for text in texts] == ["calm", "doc", ""]


def test_unused_fields_depend_on_the_layout():
    assert unused_fields(PAIR | {"input": "x", "id": 1, "label": True}, {}) == {"input", "id"}
    assert unused_fields(PAIR | {"label": "bad", "labels": ["easy"]}, {}) == {"label", "labels"}
    assert unused_fields(PAIR | {"label": ""}, {}) == set()
    assert unused_fields({"q": "q", "Input": "x", "output": "a"}, {"q": "instruction"}) == set()
    assert unused_fields({"instruction": "q", "Input": "x", "input": "y", "output": "a"}, {}) == {"Input"}
    assert unused_fields([{"from": "human", "value": "q", "time": 3}], {}) == {"time"}


def test_a_run_of_the_first_release_reads_as_it_did(tmp_path):
    rows = [
        PAIR | {"label": False},
        {"messages": [USER, ANSWER | {"train": False}], "images": ["cat.jpg"]},
        {"instruction": "q", "Input": "ctx", "output": "a"},
        {"messages": [{"role": "developer", "content": "s"}, USER, ANSWER]},
        {"messages": [USER, ANSWER, {"role": "tool", "content": "3"}, ANSWER]},
        [USER, ANSWER],
        PAIR | {"extra": nested(200)},
        {"messages": [USER, ANSWER | {"extra": nested(200)}]},
    ]
    assert read(tmp_path, *rows, reader_version=1, bad_rows="skip") == [EXPECTED] * 5


@pytest.mark.parametrize("version", [1, 2])
def test_a_call_nested_near_pythons_limit_is_no_crash(tmp_path, version):
    def row(depth):
        call = f'{{"name": "f", "arguments": {{"x": {"[" * depth}{"]" * depth}}}}}'
        return {"messages": [USER, {"role": "assistant", "tool_calls": call}]}

    rows = [PAIR, *map(row, range(800, 1100, 3))]
    assert read(tmp_path, *rows, reader_version=version, bad_rows="skip")[0] == EXPECTED
