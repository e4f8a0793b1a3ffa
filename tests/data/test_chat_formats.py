"""Each layout of a conversation means the same, and each mistake in one is named with its line."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest

from jaxlm.data.chat.conversation import to_conversation
from jaxlm.data.prepare import find_sources
from jaxlm.data.records import Record
from jaxlm.data.sources import ChatSource, TextSource, find_source
from jaxlm.errors import InputError
from tests.data.chats import bracketed, call, turns, write_rows
from tests.data.support import data_config, dataset_of

USER, ANSWER = turns("a\n\nb", "c")
EXPECTED = "User:\na\n\nb\n\nAssistant:\n⟦c<|endoftext|>⟧\n"
CALLER = {"role": "assistant", "content": None, "tool_calls": [call("f", "1", x=1)]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "2"}
PLAIN = {"chat_template": "plain", "seq_len": 256}


def read(tmp_path, *rows, **options):
    return bracketed(dataset_of(write_rows(tmp_path / "a.jsonl", rows), **PLAIN, **options))


def test_every_layout_gives_the_same_conversation(tmp_path):
    parts = [{"type": "text", "text": "a\n"}, {"type": "text", "text": "\nb"}]
    rows = [
        {"messages": [USER, ANSWER], "id": 7},
        {"interactions": [USER | {"role": "User"}, ANSWER]},
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"messages": [USER | {"content": parts}, ANSWER | {"tool_calls": None, "weight": None}], "tools": None},
        {"prompt": "a\n\nb", "completion": "c"},
        {"prompt": [USER], "completion": [ANSWER]},
        {"instruction": "a", "input": "b", "output": "c"},
        {"instruction": "a\n\nb", "input": "", "output": "c"},
        {"question": "a\n\nb", "answer": "c"},
        {"messages": [{"speaker": "user", "content": "a\n\nb"}, ANSWER]},
    ]
    assert read(tmp_path, *rows, rename=("question=prompt", "answer=completion", "speaker=role")) == [EXPECTED] * 10


def test_every_file_format_holds_conversations(tmp_path):
    rows = [{"chat": [USER, ANSWER], "only_last": False}, {"chat": [USER, CALLER, RESULT, ANSWER], "only_last": True}]
    write_rows(tmp_path / "a.jsonl", rows)
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *((json.dumps(row["chat"]), row["only_last"]) for row in rows)])
    called = 'Assistant:\nCall: {"name": "f", "arguments": {"x": 1}}<|endoftext|>\nTool:\n2\n\nAssistant:'
    for extension in ("jsonl", "json", "parquet", "csv"):
        dataset = dataset_of(tmp_path / f"a.{extension}", rename="chat=messages", **PLAIN)
        assert bracketed(dataset) == [EXPECTED, EXPECTED.replace("Assistant:", called)], extension

    as_tfds = {"role": np.array([b"user", b"assistant"], object), "content": np.array([b"a\n\nb", b"c"], object)}
    assert to_conversation(Record("", {"messages": as_tfds}), {}).messages == [USER, ANSWER]


def test_the_forms_of_a_tool_call_are_one(tmp_path):
    function = {"name": "f", "arguments": {"x": 1}}
    callers = [
        CALLER,
        {"role": "assistant", "tool_calls": [function]},
        {"role": "assistant", "tool_calls": [{"function": function | {"arguments": '{"x": 1}'}}]},
        {"from": "function_call", "value": json.dumps(function)},
    ]
    (text,) = set(read(tmp_path, *({"messages": [USER, caller]} for caller in callers)))
    assert f"⟦Call: {json.dumps(function)}<|endoftext|>⟧" in text


def test_turns_are_switched_off(tmp_path):
    first, off, last = turns("1", "x"), [USER, ANSWER | {"weight": 0}], turns("2", "y")
    rows = [
        {"messages": first + off + last, "system": "Be brief."},
        {"messages": first + last + [USER], "only_last": True},
        {"prompt": [*first, USER], "completion": "c", "system": "Be brief."},
        {"history": [["1", "x"]], "instruction": "2", "output": "y"},
    ]
    texts = read(tmp_path, *rows)
    assert [[part[0] for part in text.split("⟦")[1:]] for text in texts] == [["x", "y"], ["y"], ["c"], ["x", "y"]]
    assert texts[0].startswith("System:\nBe brief.\n\nUser:\n1")


def test_a_row_with_text_too_is_a_conversation_unless_the_text_is_named(tmp_path, warnings):
    name = str(write_rows(tmp_path / "a.jsonl", [{"instruction": "a", "output": "b", "text": "a b"}]))
    assert (type(find_source(name)), type(find_source(name, "text"))) == (ChatSource, TextSource)
    dataset_of(name, text_field="text", rename="a=input")
    assert "every source was read as plain text" in warnings.text


MISTAKES = [
    ([USER, {"role": "bot", "content": "c"}], "message 2 has the role 'bot'"),
    ([{"content": "a"}], "message 1 has no role"),
    ([USER, {"role": "assistant"}], "message 2 has no content"),
    ([USER, "c"], "message 2 is str"),
    ([USER | {"content": [{"type": "image_url"}]}, ANSWER], "the content of message 1 must be text"),
    ([USER, ANSWER | {"weight": 0.5}], "the weight 0.5"),
    ([USER, ANSWER | {"content": "\ud800"}], "not UTF-8"),
    ([ANSWER], "message 1 (assistant) comes first"),
    ([USER, USER, ANSWER], "message 2 (user) follows a message of the user"),
    ([USER, ANSWER, ANSWER], "message 3 (assistant) follows a message of the assistant"),
    ([USER, {"role": "system", "content": "s"}, ANSWER], "message 2 (system) follows"),
    ([USER, ANSWER, RESULT], "message 3 (tool) follows no tool call"),
    ([USER, CALLER, RESULT | {"tool_call_id": "9"}], "tool_call_id '9'"),
    ([USER, CALLER, USER], "message 3 (user) comes before the result"),
    ([USER, CALLER | {"tool_calls": [call("f", "1"), call("f", "2")]}, RESULT, ANSWER], "4 (assistant) comes before"),
    ([USER | {"tool_calls": CALLER["tool_calls"]}], "only assistant messages can have them"),
    ([USER, CALLER | {"tool_calls": [{"arguments": {}}]}], "names no function"),
    ([USER, CALLER | {"tool_calls": [{"name": "f", "arguments": "{x"}]}], "arguments to f in message 2 is not JSON"),
    ([USER, CALLER | {"tool_calls": [{"name": "f", "arguments": [1]}]}], "must be an object"),
    ({"messages": 3}, "not a list of messages"),
    ({"messages": [USER, ANSWER], "tools": [{}]}, "each with a name"),
    ({"messages": [USER, ANSWER], "only_last": "perhaps"}, "only_last must be true or false"),
    ({"text": "prose"}, "give plain text as a source of its own"),
]


def test_check_names_every_mistake_by_line_and_skipping_counts_them(tmp_path, command, cache):
    rows = [{"messages": row} if isinstance(row, list) else row for row, _ in MISTAKES]
    source = write_rows(tmp_path / "a.jsonl", [{"messages": [USER, ANSWER]}, *rows])
    code, output, _ = command("prepare", data_config(source, **PLAIN), "--check")
    assert (code, cache.exists()) == (2, False)
    for number, (line, (_, cause)) in enumerate(zip(output.splitlines(), MISTAKES, strict=True), 2):
        assert (line.startswith(f"{source}:{number}: "), cause in line) == (True, True), line

    assert f"{source}:2: message 2 has the role" in command("prepare", data_config(source, **PLAIN))[2]
    assert f"{len(MISTAKES)} bad rows" in command("prepare", data_config(source, bad_rows="skip", **PLAIN))[1]


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ((), r"a\.jsonl:1: .*found 'q', 'a', 'context'.*--data.rename question=prompt answer=completion"),
        (("q",), "takes pairs such as question=prompt"),
        (("prompt=q",), "gives prompt the name 'q'"),
        (("q=prompt", "q=completion"), "names a field twice"),
        (("q=prompt", "context=prompt", "a=completion"), "gives the same name to two of the fields"),
    ],
)
def test_unknown_fields_and_bad_renamings_are_refused(tmp_path, rename, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, {"q": "a", "a": "b", "context": "c"}, rename=rename)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("flags", [(), ("--check",)])
def test_a_renamed_field_that_no_row_has_is_refused(tmp_path, command, name, flags):
    rows = [{"instruction": "a", "context": "b", "output": "c"}]
    write_rows(tmp_path / "a.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    code, output, messages = command("prepare", data_config(tmp_path / name, rename="contxt=input", **PLAIN), *flags)
    assert code == 2
    assert "names the field 'contxt', which no row or message has; did you mean context?" in output + messages


def test_a_renamed_field_may_be_rare_and_in_one_source(tmp_path):
    plain = {"instruction": "a", "output": "c"}
    sources = [write_rows(tmp_path / "a.jsonl", [plain]), tmp_path / "b.jsonl"]
    write_rows(sources[1], [plain] * 2000 + [plain | {"context": "b"}])
    assert find_sources(data_config(*sources, rename="context=input")).has_conversations
