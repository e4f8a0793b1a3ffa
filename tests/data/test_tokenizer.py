import argparse
import inspect
import io
import json

import pytest
import sentencepiece

from jaxlm.data.chat.templates import render_chat
from jaxlm.data.tokenizer import ByteTokenizer, SentencePieceTokenizer, open_tokenizer, tokenizer_from_files
from jaxlm.data.tokenizer_files import bos_post_processor, byte_spec
from jaxlm.errors import InputError
from tests.support import published

CODE = inspect.getsource(argparse)
TEXTS = [CODE[:20_000], "  two spaces,\ta tab\n\n\nand lines \n", "naïve 日本語 🙂", "x <mask> y", "a", ""]
LOSSLESS = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
RECIPES = {
    "jaxlm": {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": ["\n"], **LOSSLESS},
    "llama": {"model_type": "bpe", **LOSSLESS},
    "symbols": {"model_type": "bpe", "user_defined_symbols": ["<mask>"], **LOSSLESS},
    "default": {},
}
CHAT = [
    {"role": "user", "content": "Wetter in Köln? <b>"},
    {"role": "assistant", "content": "", "tool_calls": [{"name": "weather", "arguments": {"z": 1, "city": "Köln"}}]},
    {"role": "tool", "content": "晴れ"},
]
TEMPLATE = """{{ bos_token }}{{ strftime_now('%Y') }}
{% for tool in tools or [] %}
    {{ tool | tojson(indent=1) }}
{% endfor %}
{% for message in messages %}
    {% if message.role == 'system' %}{{ raise_exception('no system turns') }}{% endif %}
    {% if message.tool_calls %}
        {% generation %}{{ message.tool_calls | tojson }}{{ eos_token }}{% endgeneration %}
        {% continue %}
    {% endif %}
[{{ message.role }}] {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""


def trained(recipe):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CODE.splitlines()),
        model_writer=model,
        vocab_size=600,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        **RECIPES[recipe],
    )
    return model.getvalue()


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def ids(encoded):
    return [row.tolist() for row in encoded]


@pytest.mark.smoke
@pytest.mark.parametrize("recipe", ["bytes", *RECIPES])
def test_conversion_to_json_keeps_the_ids(recipe):
    tokenizer = ByteTokenizer() if recipe == "bytes" else SentencePieceTokenizer(trained(recipe))
    converted = tokenizer_from_files(tokenizer.as_json.files)
    # A unigram model breaks ties within a run of one character, such as `=====`, by its rounding.
    texts = TEXTS[1:] if recipe == "default" else TEXTS
    assert ids(converted.encode(texts)) == ids(tokenizer.encode(texts))
    assert (converted.vocab_size, converted.eos_id) == (tokenizer.vocab_size, tokenizer.eos_id)
    if recipe != "default":
        assert [converted.decode(row) for row in converted.encode(texts)] == texts


def test_rendered_text_spells_its_special_tokens():
    tokenizer = SentencePieceTokenizer(trained("jaxlm"))
    (word,) = ids(tokenizer.encode(["parser"]))
    assert ids(tokenizer.encode_rendered(["<s>parser</s>"])) == [[1, *word, 2]]


def test_bos_is_added_once_and_the_files_own_eos_truncation_and_padding_never(tmp_path):
    frame = bos_post_processor("<|endoftext|>", 256)
    frame["single"].append(frame["single"][0])
    limit = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    write(tmp_path, tokenizer=byte_spec() | {"post_processor": frame, "truncation": limit})
    tokenizer = open_tokenizer(str(tmp_path / "tokenizer.json"))
    assert ids(tokenizer.encode(["abc"])) == [[256, 97, 98, 99]]
    assert ids(tokenizer.encode_rendered(["abc"])) == [[97, 98, 99]]


def test_a_folder_with_only_sentencepiece_follows_its_settings(tmp_path):
    model = trained("llama")
    (tmp_path / "tokenizer.model").write_bytes(model)
    write(tmp_path, tokenizer_config={"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode("the parser")
    assert ids(open_tokenizer(str(tmp_path)).encode(["the parser"])) == [[1, *expected]]
    assert ids(open_tokenizer(str(tmp_path / "tokenizer.model")).encode(["the parser"])) == [expected]


def test_files_carry_templates_added_tokens_and_stop_tokens(tmp_path):
    settings = {"eos_token": {"content": "<end>"}, "added_tokens_decoder": {"257": {"content": "<end>"}}}
    write(tmp_path, tokenizer=byte_spec(), tokenizer_config=settings, generation_config={"eos_token_id": [256, 10]})
    (tmp_path / "chat_template.jinja").write_text("plain{{ eos_token }}")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}")
    tokenizer = tokenizer_from_files(open_tokenizer(str(tmp_path)).files)
    assert (tokenizer.vocab_size, tokenizer.stop_ids) == (258, (257, 256, 10))
    assert render_chat(tokenizer, CHAT) == "plain<end>"
    assert render_chat(tokenizer, CHAT, tools=[{"z": "<é>", "a": 1}]) == '[{"z": "<é>", "a": 1}]'


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no tokenizer"),
        ({"tokenizer": {"vocab": {}}}, "is not a tokenizer"),
        ({"tokenizer": {"model": {"type": "Other"}}}, "cannot use the tokenizer"),
        ({"tokenizer": byte_spec() | {"added_tokens": []}}, "no end-of-sequence token"),
    ],
)
def test_bad_tokenizers_are_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_tokenizer(write(tmp_path, **files))


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), (TEMPLATE, "no system turns"), ("{{ messages.append(1) }}", "unsafe")],
)
def test_template_failures_are_the_users_to_fix(template, message):
    tokenizer = ByteTokenizer()
    tokenizer.chat_templates = {"default": template}
    with pytest.raises(InputError, match=message):
        render_chat(tokenizer, [{"role": "system", "content": "hi"}])


@pytest.mark.reference
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m", "openai-community/gpt2", "llama", "legacy"]
)
def test_ids_and_chats_equal_transformers(name, tmp_path):
    from transformers import AutoTokenizer

    if "/" in name:
        published(name)
    else:  # a file in the form of Llama 2's
        spec = json.loads(SentencePieceTokenizer(trained("llama")).as_json.files["tokenizer.json"])
        settings = {"tokenizer_class": "LlamaTokenizer", "legacy": name == "legacy"}
        settings |= {"bos_token": "<s>", "eos_token": "</s>"}
        name = write(
            tmp_path, tokenizer=spec | {"post_processor": bos_post_processor("<s>", 1)}, tokenizer_config=settings
        )
    ours, theirs = open_tokenizer(name), AutoTokenizer.from_pretrained(name)
    assert ids(ours.encode(TEXTS)) == theirs(TEXTS).input_ids
    for template in filter(None, (ours.chat_template, TEMPLATE)):
        tools = [{"name": "weather", "about": "<é>"}]
        ours.chat_templates = {"default": template}
        text = render_chat(ours, CHAT, tools, add_generation_prompt=True)
        expected = theirs.apply_chat_template(CHAT, tools=tools, chat_template=template, add_generation_prompt=True)
        assert ids(ours.encode_rendered([text])) == [expected.input_ids]
