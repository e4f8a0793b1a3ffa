"""Small tokenizers with the definitions of published ones, and texts that tell tokenizers apart."""

import functools
import io
import itertools
import json
import random
import sysconfig
from pathlib import Path

import sentencepiece

from jaxlm.data.new_tokens import with_tokens
from jaxlm.data.tokenizer import ByteTokenizer, JsonTokenizer, SentencePieceTokenizer, train_sentencepiece
from jaxlm.data.tokenizer_files import SPEC_FILE, added_token, bos_post_processor, byte_spec

CHATML = ("<|im_start|>", "<|im_end|>")
AWKWARD = [
    *("", " ", "  two  spaces ", "Hello world", "\n", "a\n\n\n b\r\n\tc \n", " " * 37 + "x", "1 12 123 1234567 3.14"),
    *("I'm sure they'LL say DON'T", "camelCase HTTPServer snake_case", "café naïve Straße", "日本語のテキスト、한국어"),
    *("🙂 👩‍👩‍👧 🇩🇪", "Привет, мир!", "a\xa0b\u2003c\u200b", "def f(x):\n    return x  # ...\n", "a/b//c/\n", "½ ² ٣٤"),
    *("<0x41> [PAD300] <s", "\x00\x01\x7f", "=" * 41, "aaaaaaa", "  7  x"),
]


def awkward_texts(count, extra=()):
    """`AWKWARD`, and `count` random joins of its parts."""
    chance, parts = random.Random(0), [*AWKWARD, *extra]

    def part():
        text = chance.choice(parts)
        start = chance.randint(0, len(text)) * (chance.random() < 0.5)
        return text[start : start + chance.choice([1, 3, 100])]

    return [*parts, *("".join(part() for _ in range(chance.randint(2, 8))) for _ in range(count))]


@functools.cache
def corpus():
    return [Path(sysconfig.get_path("stdlib"), "textwrap.py").read_text("utf-8"), *awkward_texts(300)]


def changed(tokenizer, **parts):
    """With other parts of `tokenizer.json`. A function gets the old part."""
    files = tokenizer.as_json.files
    spec = json.loads(files[SPEC_FILE])
    spec |= {name: part(spec[name]) if callable(part) else part for name, part in parts.items()}
    return JsonTokenizer({**files, SPEC_FILE: json.dumps(spec).encode()})


@functools.cache
def our_sentencepiece():
    return SentencePieceTokenizer(train_sentencepiece(corpus(), 700))


def other_sentencepiece(**options):
    """By default, with Llama 2's settings."""
    usual = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    usual |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "vocab_size": 600}
    lines, model = "\n".join(corpus()).split("\n"), io.BytesIO()
    options = usual | {"hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options)
    return SentencePieceTokenizer(model.getvalue())


def metaspace(scheme):
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return changed(other_sentencepiece(), normalizer=None, pre_tokenizer=spaces)


def gemma2():
    """Its tab is no byte, its runs of spaces are added tokens, and it splits at spaces once none is left."""
    tokenizer = other_sentencepiece(add_dummy_prefix=False).as_json
    vocab = {text.replace("<0x09>", "\t"): index for text, index in tokenizer.vocabulary.items()}
    return changed(
        tokenizer,
        model=lambda model: model | {"vocab": vocab},
        added_tokens=lambda added: [*added, added_token("▁▁", vocab["▁▁"], special=False)],
        pre_tokenizer={"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
    )


def phi3():
    tokenizer = with_tokens(other_sentencepiece(), ("<|endoftext|>", *CHATML))
    return changed(
        tokenizer,
        added_tokens=lambda added: [token | {"rstrip": token["content"] in ("</s>", *CHATML)} for token in added],
        post_processor=bos_post_processor("<s>", 1),
    )


@functools.cache
def _byte_level_model():
    """Its merges cross the borders of words, so that each pattern gives other ids."""
    spec = byte_spec()
    vocab, merges = spec["model"]["vocab"], []
    letters = list(vocab)
    for text in awkward_texts(20):
        spelled = [letters[byte] for byte in text.encode()]
        for pair in itertools.pairwise(spelled):
            if "".join(pair) not in vocab:
                vocab["".join(pair)] = len(vocab)
                merges.append(pair)
    return spec["model"] | {"merges": merges}


def byte_level(*patterns, word=None, **model):
    """`word` is a token that no merge makes."""
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False} for each in patterns
    ]
    model = _byte_level_model() | model
    if word:
        model["vocab"] = model["vocab"] | {word: len(model["vocab"])}
    spaces = added_token("    ", len(model["vocab"]), special=False)
    return changed(
        ByteTokenizer(),
        model=model,
        pre_tokenizer={"type": "Sequence", "pretokenizers": [*steps, last]},
        added_tokens=lambda added: [*added, spaces],
    )
