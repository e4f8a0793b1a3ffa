"""Building a tokenizer's three files: `tokenizer.json`, `tokenizer_config.json` and `generation_config.json`.

A Hugging Face folder can spread its settings over eight files, which are merged here as `transformers` merges them.
SentencePiece models and the byte tokenizer are converted to `tokenizer.json`, with the same ids.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxlm.data.model_folder import ModelFolder
from jaxlm.errors import InputError, refuse

Spec = dict[str, Any]  # the contents of `tokenizer.json`, or a part of them
Settings = dict[str, Any]  # the contents of either config file

SENTENCEPIECE_FILE = "tokenizer.model"
SPEC_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
TEMPLATE_FILES = (SETTINGS_FILE, "chat_template.jinja", "additional_chat_templates/*.jinja")
_SPECIAL_FILE, _ADDED_FILE = "special_tokens_map.json", "added_tokens.json"
SMALL_FILES = (*TEMPLATE_FILES, SPEC_FILE, GENERATION_FILE, SENTENCEPIECE_FILE, "config.json", _SPECIAL_FILE)
"""The files that describe most models and their tokenizers, without the weights."""
PLAIN_CLASS = "PreTrainedTokenizerFast"
"""The `transformers` class that uses `tokenizer.json` unchanged. A family's own class rebuilds it."""
END_OF_TEXT = "<|endoftext|>"

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes a space
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_OTHER_VOCABULARIES = ("vocab.json", "vocab.txt", "tekken.json", "tiktoken.model", "spiece.model")
_CONVERT = f"write a {SPEC_FILE} with `AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)` in `transformers`"
_COMMON_EOS_TOKENS = ("</s>", END_OF_TEXT, "<|end_of_text|>", "<eos>", "[EOS]")
_GENERIC_CLASSES = ("PreTrained", "TokenizersBackend")
# The special tokens that `transformers` assumes for each class.
_CLASS_TOKENS = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "GPTNeoX": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
}
# The class that `transformers` uses for each `model_type` when no file names one.
_DEFAULT_CLASSES = {"gpt2": "GPT2", "gpt_neox": "GPTNeoX", "qwen2": "Qwen2", "qwen3": "Qwen2"}
_UNSUPPORTED = {
    "split_special_tokens": "set it to false, and a special token in a text is read as that token",
    "sanitize_control_tokens": "set it to false, and a special token in a message is read as that token",
    "fast_tokenizer_files": f"remove it, and rename the file that you mean to {SPEC_FILE}",
}


# Reading a Hugging Face folder


def read_files(
    folder: ModelFolder, spec_file: str = SPEC_FILE, inherited: Mapping[str, bytes] | None = None
) -> dict[str, bytes]:
    """Returns the three files. A folder without a vocabulary, such as an adapter's, amends the `inherited` files."""
    if folder.version == 1:
        settings = _plain_tokens(folder.json(_SPECIAL_FILE) | folder.json(SETTINGS_FILE))
        spec = _with_settings_v1(_vocabulary(folder, spec_file, settings), settings)
    else:
        settings = _settings(folder)
        spec = json.loads(inherited[SPEC_FILE]) if inherited else _vocabulary(folder, spec_file, settings)
        is_converted = not (inherited or (folder.path / spec_file).exists())
        refuse(f"{folder.name}: {problem}" for problem in _unsupported(folder, spec, settings, is_converted))
        base = json.loads(inherited[SETTINGS_FILE]) if inherited else {}
        settings |= {role: token for role, token in _default_tokens(spec, settings).items() if role not in base}
        spec, settings = _with_settings(folder, spec, settings, is_converted), base | _plain_tokens(settings)

    added = {token["content"] for token in spec["added_tokens"]}
    settings["eos_token"] = settings.get("eos_token") or next((end for end in _COMMON_EOS_TOKENS if end in added), None)
    if template := template_setting(folder):
        settings["chat_template"] = template
    return as_files(spec | {"truncation": None, "padding": None}, settings, generation_settings(folder))


def has_vocabulary(folder: ModelFolder) -> bool:
    return folder.has(SPEC_FILE, SENTENCEPIECE_FILE, *_OTHER_VOCABULARIES)


def generation_settings(folder: ModelFolder) -> Settings:
    model = folder.json("config.json")
    ids = {name: model[name] for name in ("bos_token_id", "eos_token_id") if name in model}
    return ids | folder.json(GENERATION_FILE)


def template_setting(folder: ModelFolder) -> Any:
    """The folder's chat templates as `tokenizer_config.json` holds them: one, a list of named ones, or None."""
    templates = {path.stem: path for path in sorted(folder.path.glob("additional_chat_templates/*.jinja"))}
    if (default := folder.path / "chat_template.jinja").exists():
        templates["default"] = default
    texts = {name: path.read_text("utf-8") for name, path in templates.items()}
    if list(texts) == ["default"]:
        return texts["default"]
    given = texts or folder.json(SETTINGS_FILE).get("chat_template")
    return [{"name": name, "template": text} for name, text in given.items()] if isinstance(given, dict) else given


def as_files(spec: Spec, settings: Settings, generation: Settings) -> dict[str, bytes]:
    return {
        SPEC_FILE: json.dumps(spec, ensure_ascii=False).encode(),
        SETTINGS_FILE: settings_file(settings),
        GENERATION_FILE: settings_file(generation),
    }


def settings_file(settings: Settings) -> bytes:
    return json.dumps(settings, ensure_ascii=False, indent=2).encode()


def _settings(folder: ModelFolder) -> Settings:
    settings, older = folder.json(SETTINGS_FILE), folder.json(_SPECIAL_FILE)
    if "added_tokens_decoder" not in settings:  # which supersedes the older files
        settings |= older
    elif "eos_token" in older:
        settings.setdefault("eos_token", older["eos_token"])
    if isinstance(settings.get("extra_special_tokens"), dict):
        settings |= settings["extra_special_tokens"] | {"extra_special_tokens": {}}
    if named := (model := folder.json("config.json")).get("tokenizer_class"):
        settings.setdefault("tokenizer_class", named)
    if (usual := _DEFAULT_CLASSES.get(str(model.get("model_type")))) and (folder.path / SPEC_FILE).exists():
        settings.setdefault("tokenizer_class", f"{usual}Tokenizer")
    return settings


def _default_tokens(spec: Spec, settings: Settings) -> Settings:
    known = model_vocabulary(spec).keys() | {token["content"] for token in spec.get("added_tokens", [])}
    usual = _CLASS_TOKENS.get(_class_name(settings), {})
    return {role: token for role, token in usual.items() if token in known and role not in settings}


def _vocabulary(folder: ModelFolder, spec_file: str, settings: Settings) -> Spec:
    """Reads `tokenizer.json`, or else converts `tokenizer.model`."""
    if (folder.path / spec_file).exists():
        spec = folder.json(spec_file)
        if not isinstance(spec.get("model"), dict):
            raise InputError(f"{folder.name}/{spec_file} is not a tokenizer; give a {SPEC_FILE}")
        return spec
    if not (folder.path / SENTENCEPIECE_FILE).exists():
        if other := next(filter(folder.has, _OTHER_VOCABULARIES), None):
            raise InputError(f"jaxlm does not read the {other} of {folder.name}; {_CONVERT}")
        raise InputError(f"{folder.name} has no tokenizer: neither {SPEC_FILE} nor {SENTENCEPIECE_FILE}")
    try:
        spec = sentencepiece_spec((folder.path / SENTENCEPIECE_FILE).read_bytes())
    except Exception as error:  # protobuf's own, for a file of another kind
        raise InputError(f"cannot read {folder.name}/{SENTENCEPIECE_FILE} ({error}); {_CONVERT}") from None
    special = {token["content"]: token["id"] for token in spec["added_tokens"]}
    bos = _plain_tokens(settings).get("bos_token") or "<s>"
    if settings.get("add_bos_token", _class_name(settings) == "Llama") and bos in special:
        spec["post_processor"] = bos_post_processor(bos, special[bos])
    return spec


def _unsupported(folder: ModelFolder, spec: Spec, settings: Settings, is_converted: bool) -> Iterator[str]:
    yield from (
        f"{name} in {SETTINGS_FILE} is not supported: {fix}" for name, fix in _UNSUPPORTED.items() if settings.get(name)
    )
    classes = settings.get("auto_map")  # older files have the tokenizer's entry alone
    code = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    # Given one of its own classes, `transformers` also ignores the code, unless it is told to trust it.
    if code not in (None, [None, PLAIN_CLASS]) and _class_name(settings) not in (*_CLASS_TOKENS, *_GENERIC_CLASSES):
        yield f"auto_map in {SETTINGS_FILE} is not supported: jaxlm never runs a tokenizer's own code; remove the key"
    if settings.get("fix_mistral_regex") and _is_mistral(folder) and "{Lu}" not in str(spec.get("pre_tokenizer")):
        yield f"fix_mistral_regex in {SETTINGS_FILE} is not supported: {SPEC_FILE} lacks that pattern; {_CONVERT}"
    if spec["model"].get("dropout"):
        yield f"dropout in {SPEC_FILE} is not supported: a text must always give the same tokens; set it to null"
    if is_converted and _class_name(settings) not in ("", "Llama", *_GENERIC_CLASSES):
        yield f"cannot read {SENTENCEPIECE_FILE} as {settings['tokenizer_class']} would; {_CONVERT}"
    elif is_converted and _class_name(settings) != "Llama" and settings.get("legacy") is False:
        yield f"legacy=false in {SETTINGS_FILE} is not supported without LlamaTokenizer; {_CONVERT}"


def _with_settings(folder: ModelFolder, spec: Spec, settings: Settings, is_converted: bool) -> Spec:
    """Changes the spec as `transformers` does when it loads the folder."""
    class_name, prefix = _class_name(settings), settings.get("add_prefix_space")
    if class_name == "Llama" and is_converted and spec["model"]["type"] == "BPE":
        symbols = _user_symbols((folder.path / SENTENCEPIECE_FILE).read_bytes())
        spec["added_tokens"] += [added_token(text, index, special=False) for text, index in symbols.items()]
        spec |= _llama_spaces(settings)
    elif class_name == "Llama" and spec["model"].get("byte_fallback") and not _keeps_its_spec(folder):
        spec |= _llama_spaces(settings)
    elif class_name in ("GPT2", "GPTNeoX", "Qwen2") and prefix is not None and (splitter := spec.get("pre_tokenizer")):
        for step in splitter.get("pretokenizers", [splitter]):
            step |= {"add_prefix_space": prefix} if step["type"] == "ByteLevel" else {}
    by_id = folder.json(_ADDED_FILE) if "added_tokens_decoder" not in settings and folder.has(_ADDED_FILE) else {}
    added = _added_tokens(spec, settings, by_id)
    if is_converted:  # or the space that starts a text would become a part of each
        added = [token | {"normalized": False} for token in added]
    return spec | {"added_tokens": added}


def _with_settings_v1(spec: Spec, settings: Settings) -> Spec:
    if _class_name(settings) == "Llama" and spec["model"].get("byte_fallback"):
        spec |= _llama_spaces(settings)
    listed = settings.get("added_tokens_decoder", {})
    added = {int(index): added_token(index=int(index), **token) for index, token in listed.items()}
    added |= {token["id"]: token for token in spec.get("added_tokens", [])}
    return spec | {"added_tokens": [added[index] for index in sorted(added)]}


def _llama_spaces(settings: Settings) -> Spec:
    """Llama's handling of spaces. With `legacy`, a space also follows each special token."""
    scheme = "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": spaces}


def _class_name(settings: Settings) -> str:
    return str(settings.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")


def _keeps_its_spec(folder: ModelFolder) -> bool:
    """`transformers` uses these models' `tokenizer.json` unchanged, whatever class they name."""
    return _is_mistral(folder) or folder.json("config.json").get("model_type") == "phi3"


def _is_mistral(folder: ModelFolder) -> bool:
    return folder.json("config.json").get("model_type") in ("mistral", "ministral", "mixtral")


def _plain_tokens(settings: Settings) -> Settings:
    """Replaces each special token's object with its text."""
    return {
        name: value["content"] if name.endswith("_token") and isinstance(value, dict) else value
        for name, value in settings.items()
    }


# Added tokens


def added_token(content: str, index: int, **flags: bool) -> Spec:
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": index, "content": content, **plain, **flags}


def model_vocabulary(spec: Spec) -> dict[str, int]:
    """The ids by token, without the added tokens."""
    vocab = spec["model"].get("vocab", {})
    return dict(vocab) if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}


def _added_tokens(spec: Spec, settings: Mapping[str, Any], by_id: Mapping[str, int]) -> list[Spec]:
    """Merges the added tokens of `tokenizer.json`, of the settings, and of `added_tokens.json`, which is `by_id`.

    As in `transformers`, a known token keeps its id and a new one takes the next free id. Raises ValueError if a file
    gives a new token another id, since the weights may have been trained with either.
    """
    named = list(_named_tokens(settings))
    special = {token["content"] for token in named}
    numbered = [token | {"id": int(index)} for index, token in settings.get("added_tokens_decoder", {}).items()]
    added = {token["content"]: token for token in spec.get("added_tokens", [])}
    numbered += [{"content": text, "id": index} for text, index in by_id.items() if text not in added]
    ids = model_vocabulary(spec)
    next_id = max(ids.values(), default=-1) + 1
    for token in [*_by_id(list(added.values())), *_by_id(numbered), *named]:
        text = token["content"]
        if text not in ids:
            if token.get("id", next_id) != next_id:
                raise ValueError(
                    f"its files give the added token {text} the id {token['id']}, but the next free id is {next_id}; "
                    "correct the id, or remove the token"
                )
            ids[text], next_id = next_id, next_id + 1
        if "id" in token or text not in added:
            is_special = token.get("special", False) or text in special
            flags = {name: token[name] for name in _FLAGS if name in token} | {"special": is_special}
            added[text] = added_token(text, ids[text], **{"normalized": not is_special} | flags)
    return _by_id(list(added.values()))


def _named_tokens(settings: Mapping[str, Any]) -> Iterator[Spec]:
    """The special tokens that the settings name without an id, in the order in which `transformers` adds them."""
    roles = [*_ROLES, *(name for name in settings if name.endswith("_token") and name not in _ROLES)]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    for token in [*map(settings.get, roles), *extra]:
        if token and isinstance(token, str | dict):
            yield {"content": token} if isinstance(token, str) else token


def _by_id(tokens: Sequence[Spec]) -> list[Spec]:
    return sorted(tokens, key=lambda token: token["id"])


# Converting to `tokenizer.json`


def byte_spec() -> Spec:
    # The byte-level format spells a printable byte as itself, and the others with the characters from 256 on.
    hidden = [*range(33), *range(127, 161), 173]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocab | {END_OF_TEXT: 256}, "merges": []}
    return _spec(model, {END_OF_TEXT: 256}, pre_tokenizer=byte_level, decoder=byte_level)


def sentencepiece_spec(serialized: bytes) -> Spec:
    """Raises ValueError for a model that is neither BPE nor unigram."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(serialized)
    trainer, rules, kinds = proto.trainer_spec, proto.normalizer_spec, ModelProto.SentencePiece
    vocab = {entry.piece: index for index, entry in enumerate(proto.pieces)}
    scores = {entry.piece: entry.score for entry in proto.pieces if entry.type == kinds.NORMAL}
    special = {
        entry.piece: vocab[entry.piece] for entry in proto.pieces if entry.type in (kinds.CONTROL, kinds.UNKNOWN)
    }
    # A user's symbols are cut out first, and never merge with their neighbours.
    symbols = sorted(_user_symbols(serialized), key=len, reverse=True)
    cut = {"type": "Split", "pattern": {"Regex": "|".join(map(re.escape, symbols))}, "behavior": "Isolated"}

    model: Spec
    if trainer.model_type == trainer.BPE:
        model = {"type": "BPE", "vocab": vocab, "merges": _merges(scores), "fuse_unk": True}
        model |= {"unk_token": trainer.unk_piece, "ignore_merges": any(len(symbol) > 1 for symbol in symbols)}
    elif trainer.model_type == trainer.UNIGRAM:
        model = {"type": "Unigram", "unk_id": trainer.unk_id, "vocab": [(x.piece, x.score) for x in proto.pieces]}
    else:
        raise ValueError("only a BPE or unigram SentencePiece model can be written as tokenizer.json")

    decoders = [_replace("String", _SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * rules.add_dummy_prefix
    return _spec(
        model | {"byte_fallback": trainer.byte_fallback},
        special,
        normalizer={"type": "Sequence", "normalizers": _normalizers(rules)},
        pre_tokenizer=cut | {"invert": False} if symbols else None,
        decoder={"type": "Sequence", "decoders": decoders},
    )


def bos_post_processor(token: str, index: int) -> Spec:
    first, second = (
        [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": text, "type_id": 0}}] for text in "AB"
    )
    tokens = {token: {"id": token, "ids": [index], "tokens": [token]}}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": tokens}


def _user_symbols(serialized: bytes) -> dict[str, int]:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    pieces = enumerate(ModelProto.FromString(serialized).pieces)
    return {entry.piece: index for index, entry in pieces if entry.type == ModelProto.SentencePiece.USER_DEFINED}


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece merges the neighbours that make the best piece, so each merge ranks as the piece that it makes."""
    best_first = sorted(scores, key=lambda piece: -scores[piece])
    halves = ((piece[:cut], piece[cut:]) for piece in best_first for cut in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in halves if left in scores and right in scores]


def _normalizers(rules: Any) -> list[Spec]:
    steps: list[Spec] = []
    if rules.precompiled_charsmap:
        steps.append(
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(rules.precompiled_charsmap).decode()}
        )
    if rules.remove_extra_whitespaces:
        steps += [_replace("Regex", " {2,}", " "), _replace("Regex", r"\A | \z", "")]
    if rules.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": _SPACE})
    return [*steps, _replace("String", " ", _SPACE)]


def _replace(kind: str, pattern: str, content: str) -> Spec:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _spec(model: Spec, special: dict[str, int], **stages: Spec | None) -> Spec:
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"))
    added = [added_token(content, index) for content, index in special.items()]
    return {"version": "1.0", "added_tokens": added, **unused, **stages, "model": model}
