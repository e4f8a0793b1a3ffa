"""`data.add_tokens` in a tokenizer, and the chat templates that need it."""

import json
import shlex

import pytest

from jaxlm.data.chat.templates import for_chat
from jaxlm.data.new_tokens import with_tokens
from jaxlm.data.tokenizer import ByteTokenizer, SentencePieceTokenizer, open_tokenizer, train_sentencepiece
from jaxlm.data.tokenizer_files import byte_spec
from jaxlm.errors import InputError
from tests.data.chats import LLAMA3, untagged
from tests.data.support import make_texts

CHATML = ("<|im_start|>", "<|im_end|>")


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_new_tokens_take_the_next_ids_and_other_text_keeps_its_own(kind):
    texts = make_texts()
    old = ByteTokenizer() if kind == "bytes" else SentencePieceTokenizer(train_sentencepiece(texts, 300))
    new, size = with_tokens(old, CHATML), old.vocab_size
    assert new.vocab_size == size + 2
    for text, before in zip(texts, old.encode(texts), strict=True):
        (ids,) = new.encode([f"<|im_start|>{text}<|im_end|>"])
        assert ids.tolist() == [size, *before, size + 1]
        assert new.decode(ids) == text


def test_a_token_that_is_there_keeps_its_id():
    old = ByteTokenizer()
    assert with_tokens(old, ["<|endoftext|>"]) is with_tokens(old, []) is old
    once = with_tokens(old, CHATML[:1])
    assert with_tokens(once, CHATML).fingerprint == with_tokens(old, CHATML).fingerprint
    assert with_tokens(old, ["~", "<x>"]).as_json.added_tokens == {126: "~", 256: "<|endoftext|>", 257: "<x>"}


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (["<a>", ""], "has an empty token"),
        (["<a>", "<b>", "<a>"], "names <a> twice"),
        (["<a> <b>"], "is not one token; give each by itself, as in --data.add_tokens '<a>' '<b>'"),
        (["<a>,<b>"], "as in --data.add_tokens '<a>' '<b>'"),
        (["<\udce9>"], "is not UTF-8"),
        (["é"], "already uses é to spell other text"),
    ],
)
def test_bad_tokens_are_refused(tokens, message):
    with pytest.raises(InputError, match=message):
        with_tokens(ByteTokenizer(), tokens)


def test_a_vocabulary_with_gaps_is_refused(tmp_path):
    spec = byte_spec()
    del spec["model"]["vocab"]["~"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(InputError, match="ids have gaps"):
        with_tokens(open_tokenizer(str(tmp_path)), CHATML)


@pytest.mark.parametrize(
    ("template", "needed"),
    [("chatml", CHATML), ("llama3.jinja", ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"))],
)
def test_a_template_names_the_flag_that_makes_it_work(tmp_path, monkeypatch, caplog, template, needed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama3.jinja").write_text(untagged(LLAMA3))
    with pytest.raises(InputError, match="could never stop") as error:
        for_chat(ByteTokenizer(), template)
    flag = str(error.value).partition("train with ")[2]
    assert shlex.split(flag) == ["--data.add_tokens", *needed]
    assert f"'{needed[0]}'" in flag
    assert for_chat(with_tokens(ByteTokenizer(), needed), template).stop_ids == (256, 256 + len(needed))
    assert not caplog.text
    for_chat(with_tokens(ByteTokenizer(), needed[-1:]), template)  # it can stop, so it only warns
    assert flag in caplog.text
