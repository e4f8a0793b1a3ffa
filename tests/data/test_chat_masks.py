"""Ids are those of the whole rendering, and only the assistant's part of it trains."""

import datetime
import io
import json
import re

import pytest
import sentencepiece

from jaxlm.data.chat.templates import render_chat
from jaxlm.data.tokenizer import open_tokenizer
from jaxlm.data.tokenizer_files import sentencepiece_spec
from jaxlm.errors import InputError
from tests.data.chats import CHATS, REASONING, TEMPLATES, bracketed, call, stored, turns, write_rows, write_tokenizer
from tests.data.support import dataset_of
from tests.support import published


def rendered(tmp_path, template, rows, spec=None):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", template, spec)
    return dataset_of(write_rows(tmp_path / "a.jsonl", rows), tokenizer=tokenizer, seq_len=4096)


def merging_spec():
    """As Llama 2's: a word's token holds the space before it."""
    model, lines = io.BytesIO(), [json.dumps(CHATS), "Q: the answer A: the answer"]
    options = {"model_type": "bpe", "vocab_size": 600, "hard_vocab_limit": False, "byte_fallback": True}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options)
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    return sentencepiece_spec(model.getvalue()) | {"normalizer": None, "pre_tokenizer": spaces}


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_mask_is_what_the_generation_tags_would_say(tmp_path, style):
    dataset = rendered(tmp_path, TEMPLATES[style], CHATS.values())
    marking = re.sub(r"{%(-?) generation %}", r"{{\1 '⟦' }}", TEMPLATES[style])
    marking = re.sub(r"{%(-?) endgeneration %}", r"{{\1 '⟧' }}", marking)
    marker = open_tokenizer(write_tokenizer(tmp_path / "marking", marking))
    assert bracketed(dataset) == [render_chat(marker, **chat) for chat in CHATS.values()]


def test_masks_by_hand_where_earlier_turns_are_rewritten(tmp_path):
    assert bracketed(rendered(tmp_path, TEMPLATES["mistral"], [CHATS["repeats"]])) == [
        "<s>[INST] yes[/INST]⟦ yes</s>⟧[INST] Echo.\n\nassistant[/INST]⟦ assistant</s>⟧"
    ]
    opens_reasoning = REASONING.replace(r"assistant\n' if add", r"assistant\n<think>\n' if add")
    assert bracketed(rendered(tmp_path, opens_reasoning, [CHATS["reasoning"]])) == [
        "<|im_start|>user\n1?<|im_end|>\n<|im_start|>assistant\n⟦one<|im_end|>⟧\n"
        "<|im_start|>user\n2?<|im_end|>\n<|im_start|>assistant\n<think>\n⟦so\n</think>\n\ntwo<|im_end|>⟧\n"
    ]


def test_a_system_prompt_that_is_shown_only_until_the_answer_goes_where_the_model_will_see_it(tmp_path):
    as_mistral_v3 = TEMPLATES["mistral"].replace("system if last else", "system if loop.last else")
    dataset = rendered(tmp_path, as_mistral_v3, [CHATS["repeats"], CHATS["repeats"] | {"only_last": True}])
    prompt = "<s>[INST] yes[/INST] yes</s>[INST] Echo.\n\nassistant[/INST]"
    assert render_chat(dataset.tokenizer, CHATS["repeats"]["messages"][:-1], add_generation_prompt=True) == prompt
    assert bracketed(dataset) == [
        "<s>[INST] yes[/INST]⟦ yes</s>⟧[INST] Echo.\n\nassistant[/INST]⟦ assistant</s>⟧",
        f"{prompt}⟦ assistant</s>⟧",
    ]
    with pytest.raises(InputError, match="leaves out the system prompt"):  # its prompt would not be the trained one
        rendered(tmp_path, as_mistral_v3.replace(r"content ~ '\n\n'", "content ~ ' | '"), [CHATS["repeats"]])


def test_a_turn_may_reason_and_call_without_saying_anything(tmp_path):
    template = REASONING.replace(
        "(m.tool_calls | tojson if", r"(('\n' if answer.strip() else '') ~ 'CALL ' ~ m.tool_calls[0].function.name if"
    )
    messages = turns("Bonn?", "<think>\nhm\n</think>\n\n")
    messages[1]["tool_calls"] = [call("weather", "a")]
    assert bracketed(rendered(tmp_path, template, [{"messages": messages}])) == [
        "<|im_start|>user\nBonn?<|im_end|>\n<|im_start|>assistant\n⟦<think>\nhm\n</think>\n\nCALL weather<|im_end|>⟧\n"
    ]


def test_calls_from_parquet_gain_no_arguments_from_other_rows(tmp_path):
    import pyarrow.parquet

    calls = [call("weather", "a", city="Bonn"), call("add", "b", x=1)]
    rows = [{"messages": [*turns("Go"), {"role": "assistant", "content": "", "tool_calls": [each]}]} for each in calls]
    expected = bracketed(rendered(tmp_path, TEMPLATES["chatml"], rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert bracketed(dataset_of(tmp_path / "a.parquet", tokenizer=str(tmp_path / "tokenizer"), seq_len=512)) == expected


def test_a_token_that_joins_the_header_to_the_answer_trains(tmp_path):
    template = "{% for m in messages %}{{ m.content ~ (' A: ' if m.role == 'user' else eos_token) }}{% endfor %}"
    spec = merging_spec()
    ((ids, mask),) = stored(rendered(tmp_path, template, [{"messages": turns(*["Q:", "the answer"] * 2)}], spec))
    pieces = {index: piece for piece, index in spec["model"]["vocab"].items()}
    assert [pieces[i] for i, trains in zip(ids, mask, strict=True) if trains] == ["▁the", "▁answer", "</s>"] * 2


@pytest.mark.parametrize(
    ("body", "chat", "cause"),
    [
        ("{{ m.content[:12] ~ eos_token }}", "one turn", "cannot find the text of message 2"),
        ("{{ m.content ~ eos_token ~ m.content | length }}", "one turn", "rewrites the messages"),
        ("{{ m.content ~ (eos_token if loop.last else '') }}", "repeats", "does not close it with a stop token"),
        ("{{ m.content ~ ('?' if add_generation_prompt else eos_token) }}", "one turn", "after its generation prompt"),
        ("{{ m.content ~ eos_token }}", "tools", "leaves out the tool weather"),
        ("{{ tools ~ m.content ~ eos_token }}", "tools", "leaves out the call to weather"),
        ("{{ m.content ~ eos_token if m.role != 'system' else '' }}", "repeats", "leaves out the system prompt"),
        ("{{ raise_exception('no') if m.role == 'system' else m.content ~ eos_token }}", "repeats", "failed: no"),
    ],
)
def test_a_mask_that_is_not_certain_is_a_located_bad_row(tmp_path, body, chat, cause):
    with pytest.raises(InputError, match=rf"a\.jsonl:1: .*{cause}"):
        rendered(tmp_path, f"{{% for m in messages %}}{body}{{% endfor %}}", [CHATS[chat]])


def test_a_template_that_tells_the_date_trains_the_same_on_any_day(tmp_path):
    dataset = rendered(tmp_path, "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["chatml"], [CHATS["one turn"]])
    assert bracketed(dataset)[0].startswith("01 Jan 2025<|im_start|>")
    assert str(datetime.date.today().year) in render_chat(dataset.tokenizer, turns("hi"))


def test_the_built_in_templates_by_hand(tmp_path):
    messages = [CHATS["tools"]["messages"][number] for number in (5, 6)] + [{"role": "tool", "content": "sun"}]
    chat = {"messages": [*messages, {"role": "assistant", "content": "Sunny."}], "tools": [{"name": "weather"}]}
    source, tokenizer = write_rows(tmp_path / "a.jsonl", [chat]), write_tokenizer(tmp_path / "tokenizer", None)
    called = '{"name": "weather", "arguments": {"city": "Bonn"}}'
    assert bracketed(dataset_of(source, tokenizer=tokenizer, chat_template="chatml", seq_len=512)) == [
        '<s><|im_start|>system\nYou can call these tools:\n{"name": "weather"}\n<|im_end|>\n'
        f"<|im_start|>user\nUnd Bonn?<|im_end|>\n<|im_start|>assistant\n⟦<tool_call>\n{called}\n</tool_call>"
        "<|im_end|>⟧\n<|im_start|>tool\nsun<|im_end|>\n<|im_start|>assistant\n⟦Sunny.<|im_end|>⟧\n"
    ]
    assert bracketed(dataset_of(source, chat_template="plain", seq_len=512)) == [
        f'Tools:\n{{"name": "weather"}}\n\nUser:\nUnd Bonn?\n\nAssistant:\n⟦Call: {called}<|endoftext|>⟧\n'
        "Tool:\nsun\n\nAssistant:\n⟦Sunny.<|endoftext|>⟧\n"
    ]


def test_a_named_template_and_its_stop_token_join_the_tokenizer(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [CHATS["one turn"]])
    base, other = write_tokenizer(tmp_path / "base"), write_tokenizer(tmp_path / "other", TEMPLATES["llama3"])
    (file := tmp_path / "a.jinja").write_text(open_tokenizer(other).chat_template)
    by_folder, by_file = (dataset_of(source, tokenizer=base, chat_template=str(x), seq_len=99) for x in (other, file))
    tokenizer = by_folder.tokenizer
    assert tokenizer.files == by_file.tokenizer.files
    assert tokenizer.decode_with_special_tokens(tokenizer.stop_ids) == "</s><|eom_id|><|eot_id|>"
    assert by_folder.chat_tokens == {
        257: "<s>",
        263: "<|start_header_id|>",
        264: "<|end_header_id|>",
        265: "<|eot_id|>",
    }


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "the model has none; set data.chat_template to chatml, plain"),
        ("chatlm", "there is no chat template chatlm"),
        ("lost.jinja", "cannot read data.chat_template lost.jinja"),
        ("chatml", "could never stop; use --data.chat_template plain"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        dataset_of(write_rows(tmp_path / "a.jsonl", [CHATS["one turn"]]), chat_template=template)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("chat_template.jinja", b"caf\xe9", "cannot read data.chat_template .*utf-8"),
        ("tokenizer_config.json", b'{"chat_template": ["a"]}', "tokenizer_config.json is malformed"),
    ],
)
def test_a_folder_with_a_damaged_template_is_refused(tmp_path, file, content, message):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(InputError, match=message):
        dataset_of(write_rows(tmp_path / "a.jsonl", [CHATS["one turn"]]), chat_template=str(tmp_path))


@pytest.mark.reference
@pytest.mark.parametrize("style", TEMPLATES)
def test_ids_and_masks_equal_transformers(tmp_path, style):
    from transformers import AutoTokenizer

    ours = stored(rendered(tmp_path, TEMPLATES[style], CHATS.values(), merging_spec()))
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    for (ids, mask), chat in zip(ours, CHATS.values(), strict=True):
        options = {"tools": chat.get("tools"), "chat_template": TEMPLATES[style], "return_assistant_tokens_mask": True}
        expected = theirs.apply_chat_template(chat["messages"], **options)
        assert (ids, mask) == (expected.input_ids, expected.assistant_masks)


@pytest.mark.reference
def test_smollm2_with_its_own_template_equals_transformers(tmp_path):
    from transformers import AutoTokenizer

    name = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [{"messages": c["messages"]} for c in CHATS.values()][:-1]
    source, theirs = write_rows(tmp_path / "a.jsonl", chats), AutoTokenizer.from_pretrained(name)
    ours = stored(dataset_of(source, tokenizer=name, seq_len=1024))
    assert (
        stored(dataset_of(source, tokenizer=name.removesuffix("-Instruct"), chat_template=name, seq_len=1024)) == ours
    )
    for (ids, mask), chat in zip(ours, chats, strict=True):
        assert ids == theirs.apply_chat_template(chat["messages"]).input_ids
        trained = theirs.decode([index for index, trains in zip(ids, mask, strict=True) if trains])
        answers = [message["content"] for message in chat["messages"] if message["role"] == "assistant"]
        # Its tokenizer joins the header's newline to any that open the answer.
        assert trained.lstrip("\n") == "".join(f"{answer}<|im_end|>" for answer in answers).lstrip("\n")
