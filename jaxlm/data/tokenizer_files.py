"""Gathering a Hugging Face tokenizer, whose settings can be spread over seven files, into three."""

import json
from typing import Any

from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.tokenizer_formats import Spec, added_token, sentencepiece_spec, starting_with
from jaxlm.errors import InputError

SENTENCEPIECE_FILE = "tokenizer.model"
SPEC_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
TEMPLATE_FILES = (SETTINGS_FILE, "chat_template.jinja", "additional_chat_templates/*.jinja")
SMALL_FILES = (
    *TEMPLATE_FILES,
    SPEC_FILE,
    GENERATION_FILE,
    SENTENCEPIECE_FILE,
    "config.json",
    "special_tokens_map.json",
)
"""All that describes a model and its tokenizer, short of the weights."""

_USUAL_ENDS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]")


def gather_files(folder: ModelFolder, spec_file: str = SPEC_FILE) -> dict[str, bytes]:
    settings = folder.json("special_tokens_map.json") | folder.json(SETTINGS_FILE)
    settings = {name: _content(value) if name.endswith("_token") else value for name, value in settings.items()}
    spec = _spec(folder, spec_file, settings)

    model = folder.json("config.json")
    generation: dict[str, Any] = {name: model[name] for name in ("bos_token_id", "eos_token_id") if name in model}
    generation |= folder.json(GENERATION_FILE)
    added = {token["content"] for token in spec["added_tokens"]}
    settings["eos_token"] = settings.get("eos_token") or next((end for end in _USUAL_ENDS if end in added), None)
    if template := template_setting(folder):
        settings["chat_template"] = template
    return as_files(spec, settings, generation)


def template_setting(folder: ModelFolder) -> Any:
    """The folder's chat templates as `tokenizer_config.json` holds them: one, a list of named ones, or None."""
    templates = {path.stem: path for path in sorted(folder.path.glob("additional_chat_templates/*.jinja"))}
    if (default := folder.path / "chat_template.jinja").exists():
        templates["default"] = default
    listed = [{"name": name, "template": path.read_text("utf-8")} for name, path in templates.items()]
    if list(templates) == ["default"]:
        return listed[0]["template"]
    return listed or folder.json(SETTINGS_FILE).get("chat_template")


def as_files(spec: Spec, settings: dict[str, Any], generation: dict[str, Any]) -> dict[str, bytes]:
    return {
        SPEC_FILE: json.dumps(spec, ensure_ascii=False).encode(),
        SETTINGS_FILE: settings_file(settings),
        GENERATION_FILE: settings_file(generation),
    }


def settings_file(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, ensure_ascii=False, indent=2).encode()


def _spec(folder: ModelFolder, spec_file: str, settings: dict[str, Any]) -> Spec:
    """`tokenizer.json`, amended as `transformers` amends it when it loads the folder."""
    is_llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    if (folder.path / spec_file).exists():
        spec = folder.json(spec_file)
        if not isinstance(spec.get("model"), dict):
            raise InputError(f"{folder.path / spec_file} is not a tokenizer; give a {SPEC_FILE}")
    elif (folder.path / SENTENCEPIECE_FILE).exists():
        try:
            spec = sentencepiece_spec((folder.path / SENTENCEPIECE_FILE).read_bytes())
        except Exception as error:  # protobuf's own, for a file of another kind
            raise InputError(f"cannot read {folder.path / SENTENCEPIECE_FILE}: {error}") from None
        special = {token["content"]: token["id"] for token in spec["added_tokens"]}
        if settings.get("add_bos_token", is_llama) and (bos := settings.get("bos_token") or "<s>") in special:
            spec["post_processor"] = starting_with(bos, special[bos])
    else:
        raise InputError(f"{folder.name} has no tokenizer: neither {SPEC_FILE} nor {SENTENCEPIECE_FILE}")

    if is_llama and spec["model"].get("byte_fallback"):  # older files also put a space after each special token
        scheme = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}
        spec |= {"normalizer": None, "pre_tokenizer": spaces}
    listed = settings.get("added_tokens_decoder", {})
    added = {int(index): added_token(index=int(index), **token) for index, token in listed.items()}
    added |= {token["id"]: token for token in spec.get("added_tokens", [])}
    return spec | {"added_tokens": [added[index] for index in sorted(added)], "truncation": None, "padding": None}


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token
