"""Templates that end earlier turns with another token (gpt-oss), or that edit the system prompt (SmolLM3)."""

import pytest

from tests.data.chats import SPECIAL, bracketed, call, stored, turns, write_rows, write_tokenizer
from tests.data.support import dataset_of

# Reasoning is a message of its own, shown only from the last answer on. `<|end|>` must not stop generation.
CHANNELS = r"""
{{- tools | tojson if tools else '' }}
{%- for m in messages %}
    {%- set answers = messages[loop.index:] | selectattr('role', '==', 'assistant') | rejectattr('tool_calls') | list %}
    {{- m.role ~ ':' }}
    {%- if m.thinking and not answers %}{{ 'analysis ' ~ m.thinking ~ '<|end|>assistant:' }}{% endif %}
    {%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson ~ '<|call|>' }}
    {%- elif m.role == 'assistant' %}{{ 'final ' ~ m.content ~ (eos_token if loop.last else '<|end|>') }}
    {%- else %}{{ m.content ~ '<|end|>' }}{% endif %}
{%- endfor %}
{{- 'assistant:' if add_generation_prompt else '' }}"""

SWITCHES = r"""
{%- set opening = '<think></think>' if '/no_think' in messages[0].content else '' %}
{{- messages[0].content.replace('/no_think', '').rstrip() or 'Be kind.' }}
{%- for m in messages[1:] %}{{ '|' ~ (opening if m.role == 'assistant' else '') ~ m.content ~ eos_token }}{% endfor %}
{{- '|' ~ opening if add_generation_prompt else '' }}"""

ASK, SAY = turns("Hull?", "3 m.")
CALL = {"role": "assistant", "content": "", "thinking": "Look.", "tool_calls": [call("tide", "a", port="Hull")]}
CALLED = '{"name": "tide", "arguments": {"port": "Hull"}}<|call|>'
THINKS = [ASK, SAY | {"thinking": "First."}, ASK, SAY | {"thinking": "Second."}]
ROWS = [
    {"messages": turns("1?", "a<|end|>b \n", "2?", "c")},
    {"messages": [ASK, CALL]},
    {"messages": [ASK, CALL, {"role": "tool", "content": "3"}, SAY, ASK, SAY]},
]


def prepared(tmp_path, template, rows, **options):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", template, special=[*SPECIAL, "<|end|>", "<|call|>"])
    return dataset_of(write_rows(tmp_path / "a.jsonl", rows), tokenizer=tokenizer, seq_len=512, **options)


def omissions(dataset):
    (tokenized,) = dataset.tokenized.values()
    return tokenized.stats.examples.get("incomplete", [])


def with_system(*prompts):
    return [{"messages": [{"role": "system", "content": prompt}, ASK, SAY]} for prompt in prompts]


def test_an_earlier_answer_trains_without_the_token_that_replaces_its_stop(tmp_path):
    dataset = prepared(tmp_path, CHANNELS, ROWS)
    assert dataset.tokenizer.decode_with_special_tokens(dataset.tokenizer.stop_ids) == "</s><|eom_id|><|call|>"
    assert bracketed(dataset) == [
        "user:1?<|end|>assistant:⟦final a<|end|>b \n⟧<|end|>user:2?<|end|>assistant:⟦final c</s>⟧",
        f"user:Hull?<|end|>assistant:⟦analysis Look.<|end|>assistant:{CALLED}⟧",
        f"user:Hull?<|end|>assistant:⟦{CALLED}⟧tool:3<|end|>assistant:⟦final 3 m.⟧<|end|>"
        "user:Hull?<|end|>assistant:⟦final 3 m.</s>⟧",
    ]


def test_a_reasoning_channel_gets_no_think_tags_and_the_advice_trains_all_of_it(tmp_path):
    dataset = prepared(tmp_path, CHANNELS, [{"messages": THINKS}], keep_reasoning=True)
    (omission,) = omissions(dataset)
    assert "the reasoning of message 2; to train on all of it, end a row at each such message" in omission
    assert "<think>" not in bracketed(dataset)[0]

    dataset = prepared(tmp_path, CHANNELS, [{"messages": THINKS[:end], "only_last": True} for end in (2, 4)])
    assert omissions(dataset) == []
    assert [text.partition("⟦")[2] for text in bracketed(dataset)] == [
        f"analysis {thought}<|end|>assistant:final 3 m.</s>⟧" for thought in ("First.", "Second.")
    ]


def test_a_switch_in_the_system_prompt_is_neither_a_rewrite_nor_an_omission(tmp_path):
    dataset = prepared(tmp_path, SWITCHES, with_system("/no_think", "Be brief. /no_think", "/no_think Be brief."))
    rest = "|Hull?</s>|<think></think>⟦3 m.</s>⟧"
    assert (bracketed(dataset), omissions(dataset)) == (
        [system + rest for system in ("Be kind.", "Be brief.", " Be brief.")],
        [],
    )


def test_text_that_is_cut_from_an_edited_system_prompt_is_reported(tmp_path):
    cutting = SWITCHES.replace("replace('/no_think', '')", "replace('/no_think', '').replace('very', '')")
    (omission,) = omissions(prepared(tmp_path, cutting, with_system("Be very brief. /no_think")))
    assert "leaves out text of message 1" in omission


@pytest.mark.parametrize(("template", "rows"), [(CHANNELS, ROWS), (SWITCHES, with_system("/no_think"))], ids=range(2))
def test_a_run_of_the_first_release_still_skips_these_rows(tmp_path, template, rows):
    dataset = prepared(tmp_path, template, [*rows, *with_system("Hi")], reader_version=1, bad_rows="skip")
    assert (len(stored(dataset)), len(dataset.tokenizer.stop_ids)) == (1, 2)


@pytest.mark.reference
def test_ids_equal_transformers(tmp_path):
    from transformers import AutoTokenizer

    ours = [ids for ids, _ in stored(prepared(tmp_path, CHANNELS, ROWS))]
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert ours == [theirs.apply_chat_template(row["messages"]).input_ids for row in ROWS]
