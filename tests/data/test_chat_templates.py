"""What a template loses is counted and can be trained, what it refuses is rewritten, and it runs within limits."""

import re

import pytest

from jaxlm.data.chat import templates
from jaxlm.data.chat.templates import render_chat
from jaxlm.data.tokenizer import open_tokenizer
from jaxlm.errors import InputError
from tests.data.chats import CHATML, CHATS, LLAMA3, REASONING, bracketed, call, turns, write_rows, write_tokenizer
from tests.data.support import data_config, dataset_of

# As DeepSeek-R1's: it cuts the reasoning from every answer, and opens it in the generation prompt.
CUTTING = r"""
{%- for m in messages %}{{ m.role ~ ':' ~ m.content.split('</think>')[-1] ~ eos_token }}{% endfor %}
{{- 'assistant:<think>\n' if add_generation_prompt else '' }}"""

# As Mistral v0.3's: it finds the last question by comparing, and is strict about roles, tools and ids.
STRICT = r"""
{%- set last = messages | selectattr('role', 'eq', 'user') | list | last %}
{%- for m in messages %}
    {%- if m.role == 'system' %}{{ m.content if loop.first else raise_exception('one system message') }}
    {%- elif m.role == 'user' %}
        {{- 'TOOLS=' ~ tools[0].function.name if tools and m == last else '' }}
        {{- '[' ~ m.content ~ ']' }}
    {%- elif m.role == 'tool' %}{{ '(' + m.tool_call_id + ' ' + m.content + ')' }}
    {%- elif m.tool_calls %}
        {%- for c in m.tool_calls %}
            {{- c.id ~ c.function | tojson if c.id | length == 9 else raise_exception('ids have 9 characters') }}
        {%- endfor %}{{ eos_token }}
    {%- else %}{{ m.content ~ eos_token }}{% endif %}
{%- endfor %}"""

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
ASK, SAY = turns("Hull?", "3 m.")
THINKS = turns("1?", "<think>\nfirst\n</think>one", "2?", "<think>\nsecond\n</think>two")
THINKS_APART = [ASK, SAY | {"reasoning_content": "first"}, ASK, SAY | {"reasoning": "second"}]
RESULT = {"role": "tool", "content": "3"}


def calls(*ports, text=""):
    return {"role": "assistant", "content": text, "tool_calls": [call("tide", f"{p:x<9}", port=p) for p in ports]}


def prepared(tmp_path, template, *rows, **options):
    """The text of each conversation, and the incomplete ones."""
    tokenizer = write_tokenizer(tmp_path / "tokenizer", template)
    dataset = dataset_of(write_rows(tmp_path / "a.jsonl", rows), tokenizer=tokenizer, seq_len=2048, **options)
    (tokenized,) = dataset.tokenized.values()
    return bracketed(dataset), tokenized.stats.examples.get("incomplete", [])


def trained(text):
    return "".join(re.findall("⟦(.*?)⟧", text, re.S))


@pytest.mark.parametrize(
    ("template", "messages", "cause", "words"),
    [
        (CUTTING, THINKS, "the reasoning of message 2", ["first", "second"]),
        (CUTTING, THINKS_APART, "the reasoning of message 2", ["first", "second"]),
        (REASONING, THINKS, "the reasoning of message 2", ["first", "second"]),
        (REASONING, THINKS_APART, "the reasoning of message 2", ["first", "second"]),
        (LLAMA3, [ASK, calls("Hull", text="Hull"), RESULT, SAY], "text of message 2", ["Hull\n"]),
        (CHATML.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), [ASK, calls("a", "b")], "a call", ['"b"']),
        (CHATML.replace("call.function | tojson", "call.function.name"), [ASK, calls("Cork")], "a call", ["Cork"]),
        (CHATML.replace("m.content }}", "m.content.split('#')[-1] }}"), turns("?", "so # 4"), "text of", ["so"]),
        (CHATML.replace("m.content }}", "m.content.replace('very', '') }}"), turns("?", "a very b"), "text", ["very"]),
    ],
    ids=range(9),
)
def test_a_loss_is_located_and_its_fix_trains_it(tmp_path, template, messages, cause, words):
    rows = [{"messages": [ASK, SAY]}, {"messages": messages, "tools": TOOLS if "tool_calls" in messages[1] else None}]
    (_, text), (loss,) = prepared(tmp_path, template, *rows)
    assert re.search(rf"a\.jsonl:2: the chat template .*{cause}", loss)
    assert words[0] not in trained(text)
    fix = {"keep_reasoning": True} if "--data.keep_reasoning true" in loss else {"chat_template": "plain"}
    assert f"--data.{next(iter(fix))}" in loss
    (_, text), losses = prepared(tmp_path, template, *rows, **fix)
    assert ([trained(text).count(word) for word in words], losses) == ([1] * len(words), [])


def test_kept_reasoning_by_hand(tmp_path):
    assert prepared(tmp_path, CUTTING, {"messages": THINKS[:2]}, keep_reasoning=True)[0] == [
        "user:1?</s>assistant:<think>\n⟦first\n</think>one</s>⟧"
    ]
    (text,), _ = prepared(tmp_path, REASONING, {"messages": THINKS_APART}, keep_reasoning=True)
    assert trained(text) == "".join(f"<think>\n{word}\n</think>\n\n3 m.<|im_end|>" for word in ("first", "second"))


def test_escaping_trimming_and_new_layouts_are_no_loss(tmp_path):
    result = RESULT | {"content": '{"Köln":\n"3"}'}
    rows = [CHATS["white space"], {"messages": [ASK, calls('K"ö\nln'), result, SAY], "tools": TOOLS}]
    assert prepared(tmp_path, LLAMA3, *rows)[1] == []
    twice = [ASK, SAY | {"reasoning_content": " so\n", "reasoning": " so\n"}]
    assert prepared(tmp_path, REASONING, {"messages": THINKS[:2]}, {"messages": twice})[1] == []


def test_prepare_and_its_check_report_omissions(tmp_path, command):
    source = write_rows(tmp_path / "a.jsonl", [{"messages": THINKS}] * 7)
    config = data_config(source, tokenizer=write_tokenizer(tmp_path / "tokenizer", CUTTING), seq_len=256)
    for flags in ([], ["--check"]):
        code, *said = command("prepare", config, *flags)
        assert code == 0
        assert re.search(r"7 conversations lose content .*such as\s+\S*a\.jsonl:1: .*reasoning", "".join(said))
        assert "lose content" not in "".join(command("prepare", config, *flags, "--data.keep_reasoning", "true")[1:])


def test_a_call_that_trains_before_its_tool_is_shown_is_reported(tmp_path):
    exchange, thanks = [ASK, calls("Hull"), RESULT, SAY], turns("Thanks", "Bye")
    rows = [
        {"messages": exchange + thanks},
        {"messages": thanks + exchange},
        {"messages": exchange + thanks, "only_last": True},
    ]
    rows = [row | {"tools": TOOLS} for row in rows]
    (loss,) = prepared(tmp_path, STRICT, *rows)[1]
    assert re.search(r"a\.jsonl:1: .*lists a tool only after message 2 calls it.*chatml or plain", loss)
    assert prepared(tmp_path, STRICT, *rows, chat_template="plain")[1] == []


def test_a_repeated_question_is_accepted(tmp_path):
    row = {"messages": turns("Go on", "One.", "Go on", "Two."), "tools": TOOLS}
    assert prepared(tmp_path, STRICT, row) == (["TOOLS=tide[Go on]⟦One.</s>⟧TOOLS=tide[Go on]⟦Two.</s>⟧"], [])


def test_a_strict_template_gets_ids_wrapped_tools_and_one_system_message(tmp_path):
    function = '{"name": "tide", "arguments": {}}'
    callers = [
        {"from": "function_call", "value": function},
        {"from": "gpt", "value": f"<tool_call>\n{function}\n</tool_call>"},
        {"role": "assistant", "tool_calls": [call("tide", "call_0123456789")]},
    ]
    start = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, ASK]
    rows = [{"conversations": [*start, caller, RESULT, SAY], "tools": '[{"name": "tide"}]'} for caller in callers]
    texts, losses = prepared(tmp_path, STRICT, *rows)
    expected = rf"A\n\nBTOOLS=tide\[Hull\?\]⟦(\w{{9}}){re.escape(function)}</s>⟧\(\1 3\)⟦3 m.</s>⟧"
    assert ([bool(re.fullmatch(expected, text)) for text in texts], losses) == ([True] * 3, [])


def test_results_keep_their_calls_when_ids_are_replaced(tmp_path):
    caller = {"role": "assistant", "tool_calls": [call("tide", "1", port="Hull"), call("tide", "2", port="Cork")]}
    results = [RESULT | {"tool_call_id": "2", "content": "Cork"}, RESULT | {"tool_call_id": "1", "content": "Hull"}]
    (text,), _ = prepared(tmp_path, STRICT, {"messages": [ASK, caller, *results]})
    called = dict(re.findall(r'(\w{9})\{.*?"port": "(\w+)"', text))
    assert (dict(re.findall(r"\((\w{9}) (\w+)\)", text)), len(called)) == (called, 2)


def test_calls_in_the_text_train_and_their_results_are_wrapped_once(tmp_path):
    said = '<tool_call>\n{"name": "tide"}\n</tool_call>'
    messages = [*turns("Hull?", said), RESULT | {"content": "<tool_response>\n3\n</tool_response>"}, SAY]
    for template in (None, "chatml"):
        (text,), _ = prepared(tmp_path, CHATML, {"messages": messages}, chat_template=template)
        assert (trained(text), text.count("<tool_response>")) == (f"{said}<|im_end|>3 m.<|im_end|>", 1)


def test_a_run_of_the_first_release_skips_what_it_did(tmp_path):
    early = [ASK, calls("Hull"), RESULT | {"tool_call_id": "Hullxxxxx"}, SAY, *turns("Thanks", "Bye")]
    no_ids = [ASK, {"role": "assistant", "tool_calls": [{"name": "tide"}]}]
    rows = [{"messages": messages, "tools": TOOLS} for messages in (early, no_ids, [ASK, SAY] * 2)]
    assert prepared(tmp_path, STRICT, *rows, reader_version=1, bad_rows="skip")[0] == [
        '[Hull?]⟦Hullxxxxx{"name": "tide", "arguments": {"port": "Hull"}}</s>⟧(Hullxxxxx 3)⟦3 m.</s>⟧'
        "TOOLS=tide[Thanks]⟦Bye</s>⟧"
    ]


FOREVER = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set ns = namespace(x='ab') %}{% for i in range(99) %}{% set ns.x = BODY %}{% endfor %}{{ ns.x }}"
TIME, SIZE = "over the limit of 0.2 s", "over the limit of 100,000 characters"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (FOREVER, TIME),
        (
            "{% macro f(n) %}{% if n %}{% if f(n - 1) or f(n - 1) %}{% endif %}{% endif %}{% endmacro %}{{ f(40) }}",
            TIME,
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit"),
        ("{% macro f(x) %}{{ f(x ~ x) }}{% endmacro %}{{ f('a') }}", SIZE),
        ("{% for i in range(99999) %}some text{% endfor %}", SIZE),
        *((DOUBLING.replace("BODY", body), SIZE) for body in ("ns.x + ns.x", "[ns.x, ns.x]", "{1: ns.x, 2: ns.x}")),
        *(
            (f"{{{{ {value} }}}}", SIZE)
            for value in (
                *("'a' * 10 ** 15", "10 ** 15 * [1]", "9 ** (9 ** 12)", "'a' | center(10 ** 15)", "'a'.ljust(10**15)"),
                *("'%999999999999999s' % 1", "'{:999999999999999}'.format(1)", "[1] | tojson(indent=10 ** 15)"),
            )
        ),
    ],
)
def test_a_template_runs_within_limits(tmp_path, monkeypatch, template, cause):
    monkeypatch.setattr(templates, "MAX_SECONDS", 0.2 if cause == TIME else 60)
    monkeypatch.setattr(templates, "MAX_CHARACTERS", 10**12 if cause == TIME else 100_000)
    with pytest.raises(InputError, match=cause):
        render_chat(open_tokenizer(write_tokenizer(tmp_path, template)), [ASK])


def test_a_row_that_runs_out_of_time_is_never_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(templates, "MAX_SECONDS", 0.2)
    template = f"{{% if messages | length > 2 %}}{FOREVER}{{% endif %}}{CHATML}"
    with pytest.raises(InputError, match=rf"a\.jsonl:2: .*{TIME}"):
        prepared(tmp_path, template, {"messages": [ASK, SAY]}, {"messages": THINKS}, bad_rows="skip")
