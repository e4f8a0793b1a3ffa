"""A tokenizer as GGUF's settings: its vocabulary, special tokens and chat templates.

llama.cpp has a fixed set of algorithms, and a wrong choice splits text differently without a word. So a tokenizer is
matched by its definition, and refused if none matches.
"""

import json
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from gguf import TokenType

from jaxlm.data.tokenizer import JsonTokenizer, Tokenizer
from jaxlm.data.tokenizer_files import SPEC_FILE, Spec, model_vocabulary
from jaxlm.errors import InputError
from jaxlm.formats.family import Json
from jaxlm.formats.sentencepiece_model import SPACE, merges_of, sentencepiece_model, space_prefix, spec_of, steps_of

log = logging.getLogger(__name__)


class _Splitter(NamedTuple):
    """A pre-tokenizer of llama.cpp."""

    name: str
    patterns: tuple[str, ...]  # as published tokenizers spell them, applied in turn
    ignores_merges: bool = False  # whether a word that is a token is taken whole
    is_ascii_cased: bool = False  # llama.cpp knows upper from lower case only in ASCII


_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_LLAMA3 = (_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES)
_QWEN2 = (_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES)
_QWEN35 = (_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_TEKKEN = (*_CASED, _DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES)
_GPT4O = (*(f"{word}{_SUFFIX}?" for word in _CASED), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES)
SPLITTERS = (
    _Splitter("smollm", (_DIGIT, _GPT2)),
    _Splitter("gpt-2", (_GPT2,)),
    _Splitter("llama-bpe", ("|".join(_LLAMA3),), ignores_merges=True),
    _Splitter("dbrx", ("|".join(_LLAMA3),)),
    _Splitter("qwen2", ("|".join(_QWEN2),)),
    _Splitter("qwen35", ("|".join(_QWEN35),)),
    _Splitter("tekken", ("|".join(_TEKKEN),), ignores_merges=True, is_ascii_cased=True),
    _Splitter("gpt-4o", ("|".join(_GPT4O),), is_ascii_cased=True),
)
_FIRST_SPACE = {  # by `add_space_prefix`
    True: "unlike this tokenizer, llama.cpp also adds a space after a special token, and before a leading space",
    False: "unlike this tokenizer, llama.cpp adds no space before a text; start a plain prompt with one",
}
_STOP_ROLES = ("eos", "eot", "eom")
_PHI3_KEEPS_SPACES = {"<unk>", "<s>", "<|endoftext|>"}


class _Vocabulary(NamedTuple):
    tokens: dict[int, tuple[str, TokenType, float]]  # by id: the text, its type and its score
    settings: Json
    caveats: list[str]  # the texts that llama.cpp splits differently, with any file


def tokenizer_settings(tokenizer: Tokenizer, rows: int, allows_inexact: bool = False) -> Json:
    """The file's keys for a model with `rows` embeddings. `allows_inexact` only warns of texts that get other ids."""
    spec = spec_of(tokenizer)
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps_of(spec, "pre_tokenizer"))
    try:
        vocabulary = _byte_level(tokenizer.as_json, spec) if is_byte_level else _sentencepiece(tokenizer, spec)
        settings = vocabulary.settings | _special_ids(tokenizer, rows)
        name = _name_for_stripping(spec)
    except ValueError as error:
        raise InputError(
            f"llama.cpp would split text differently from this model's tokenizer: {error}; use --format hf"
        ) from None
    caveats = [*vocabulary.caveats, *_extra_bos(tokenizer)]
    if caveats and not allows_inexact:
        raise InputError(
            f"GGUF cannot express this model's tokenizer exactly: {'; '.join(caveats)}. "
            "To accept that, give --inexact_tokenizer (inexact_tokenizer=True in Python)"
        )
    for caveat in (*caveats, *_lost_stops(tokenizer)):
        log.warning(caveat)

    entries = (vocabulary.tokens.get(index, (f"[PAD{index}]", TokenType.UNUSED, 0.0)) for index in range(rows))
    texts, kinds, scores = zip(*entries, strict=True)
    settings |= {"tokens": list(texts), "token_type": list(map(int, kinds))}
    if not is_byte_level:
        settings["scores"] = list(scores)
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | _templates(tokenizer) | name


def _byte_level(tokenizer: JsonTokenizer, spec: Spec) -> _Vocabulary:
    model, normalizers = spec["model"], [step["type"] for step in steps_of(spec, "normalizer")]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ValueError("it is not plain BPE")
    if set(normalizers) - {"NFC"}:
        raise ValueError(f"it normalizes text ({', '.join(normalizers)})")
    splitter = _splitter(tokenizer, spec)
    tokens = {index: (text, TokenType.NORMAL, 0.0) for text, index in model_vocabulary(spec).items()}
    for token in spec["added_tokens"]:
        tokens[token["id"]] = token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED, 0.0
    # The list cannot be empty. This merge never applies, since byte-level text has no tabs.
    merges = list(map(" ".join, merges_of(spec))) or ["\t \t"]
    caveats = []
    if normalizers:
        caveats.append("llama.cpp does not normalize Unicode, as this tokenizer does; give it text in NFC, as most is")
    if splitter.is_ascii_cased:
        caveats.append("llama.cpp may split words differently at combining marks, and at capitals outside ASCII")
    return _Vocabulary(tokens, {"model": "gpt2", "pre": splitter.name, "merges": merges}, caveats)


def _splitter(tokenizer: JsonTokenizer, spec: Spec) -> _Splitter:
    patterns = tuple(pattern for step in steps_of(spec, "pre_tokenizer") for pattern in _patterns(step))
    ignores_merges = bool(spec["model"].get("ignore_merges"))
    if not (spec["model"]["merges"] or ignores_merges):  # each byte is a token, however the text is split
        return SPLITTERS[0]
    alike = [splitter for splitter in SPLITTERS if splitter.patterns == patterns]
    if not alike:
        raise ValueError(f"it has no pre-tokenizer with the pattern {' and then '.join(patterns) or 'none'}")
    for splitter in alike:
        if splitter.ignores_merges == ignores_merges:
            return splitter
    if not _merges_make_every_token(tokenizer, spec):
        raise ValueError(f"its {alike[0].name} pre-tokenizer lacks ignore_merges={str(ignores_merges).lower()}")
    return alike[0]


def _patterns(step: Spec) -> list[str]:
    """The regular expressions that a step of a pre-tokenizer splits by."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return [_GPT2] if step.get("use_regex", True) else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return [_DIGIT]
    # Keeping only the matches is the same, because each known pattern matches all of a text.
    keeps_matches = step.get("behavior") == "Isolated" or (step.get("behavior") == "Removed" and step.get("invert"))
    if step["type"] == "Split" and keeps_matches and "Regex" in step["pattern"]:
        return [step["pattern"]["Regex"]]
    raise ValueError(f"it lacks the pre-tokenizer {json.dumps(step, ensure_ascii=False):.200}")


def _merges_make_every_token(tokenizer: JsonTokenizer, spec: Spec) -> bool:
    """If they do, `ignore_merges` has no effect."""
    bare = spec | {"normalizer": None, "pre_tokenizer": None, "model": spec["model"] | {"ignore_merges": False}}
    merging = JsonTokenizer({**tokenizer.files, SPEC_FILE: json.dumps(bare).encode()})
    return all(len(ids) == 1 for ids in merging.encode_rendered(list(model_vocabulary(spec))))


def _sentencepiece(tokenizer: Tokenizer, spec: Spec) -> _Vocabulary:
    model, prefix = sentencepiece_model(tokenizer), space_prefix(spec)
    trainer, rules = model.trainer_spec, model.normalizer_spec
    if trainer.model_type != trainer.BPE or not trainer.byte_fallback or trainer.treat_whitespace_as_suffix:
        raise ValueError("it is not SentencePiece's usual BPE with byte fallback")
    if rules.precompiled_charsmap or rules.remove_extra_whitespaces:
        raise ValueError("it normalizes text, or removes extra spaces")
    if prefix == "always":
        raise ValueError("it adds a space after a special token only if none is there (legacy=true)")
    added = {token["content"]: token for token in spec["added_tokens"]}
    if prefix == "dummy" and (normalized := [text for text, token in added.items() if token["normalized"]]):
        raise ValueError(f"it reads the added token {normalized[0]} only after a space (normalized=true)")

    tokens = {}
    for index, entry in enumerate(model.pieces):
        kind = TokenType(entry.type)  # GGUF took SentencePiece's numbers
        if kind == TokenType.USER_DEFINED and entry.piece not in added:
            # llama.cpp cuts a symbol out of the raw text, and treats what follows as a new text.
            if len(entry.piece) == 1:
                kind = TokenType.NORMAL
            elif prefix == "dummy" or SPACE in entry.piece:
                raise ValueError(f"it would change the spaces around the user-defined symbol {entry.piece}")
        tokens[index] = entry.piece, kind, entry.score
    # `first` adds a space before a plain prompt, and none in a chat. llama.cpp cannot do both, so the use decides.
    adds_space = prefix == "dummy" or (prefix == "first" and not tokenizer.chat_template)
    settings = {"model": "llama", "add_space_prefix": adds_space, "unknown_token_id": trainer.unk_id}
    return _Vocabulary(tokens, settings, [_FIRST_SPACE[adds_space]] if prefix == "first" else [])


def _name_for_stripping(spec: Spec) -> Json:
    """GGUF has no flags for a token. llama.cpp strips spaces after Phi-3's, which it knows by the model's name."""
    added = {token["content"]: token for token in spec["added_tokens"]}
    stripping = {text for text, token in added.items() if token["rstrip"]}
    is_phi3 = added.keys() >= {*_PHI3_KEEPS_SPACES, "</s>"} and stripping == added.keys() - _PHI3_KEEPS_SPACES
    for text, token in added.items():
        for flag in ("single_word", "lstrip") if is_phi3 else ("single_word", "lstrip", "rstrip"):
            if token[flag]:
                raise ValueError(f"it cannot give the added token {text} the flag {flag}")
    return {"general.name": "phi-3"} if is_phi3 else {}


def _special_ids(tokenizer: Tokenizer, rows: int) -> Json:
    start = tokenizer.encode([""])[0].tolist()
    if len(start) > 1:
        raise ValueError(f"it starts each text with {len(start)} tokens")
    named = {"bos": start[0] if start else tokenizer.as_json.token_id("bos_token")}
    if named["bos"] is None:  # or llama.cpp would take an ordinary token for it
        named["bos"] = tokenizer.eos_id
    named |= zip(_STOP_ROLES, (index for index in tokenizer.stop_ids if 0 <= index < rows), strict=False)
    ids = {f"{role}_token_id": index for role, index in named.items()}
    return ids | {"add_bos_token": bool(start), "add_eos_token": False}


def _templates(tokenizer: Tokenizer) -> Json:
    templates = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in tokenizer.chat_templates.items()}
    if "bos_token" not in tokenizer.special_tokens:  # in llama.cpp, there always is one
        unset = "{% set bos_token = '' %}"
        templates = {name: unset + text if "bos_token" in text else text for name, text in templates.items()}
    keys: Json = {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in templates.items()}
    others = [name for name in templates if name != "default"]
    return keys | {"tokenizer.chat_templates": others} if others else keys


def _lost_stops(tokenizer: Tokenizer) -> Iterator[str]:
    decode = tokenizer.as_json.decode_with_special_tokens
    if stops := [*(decode([index]) for index in tokenizer.stop_ids[len(_STOP_ROLES) :]), *tokenizer.stop_texts]:
        yield f"GGUF holds only three stop tokens, and no stop strings; tell llama.cpp to stop at {stops} too"


def _extra_bos(tokenizer: Tokenizer) -> Iterator[str]:
    template = tokenizer.chat_template
    bos = tokenizer.as_json.decode_with_special_tokens(tokenizer.encode([""])[0].tolist())
    if template and bos not in template and "bos_token" not in template:
        yield (
            f"llama.cpp starts a chat with {bos}, which the template does not; "
            "for chats, run it with --override-kv tokenizer.ggml.add_bos_token=bool:false"
        )
