"""Choosing a chat template, and making it and its end-of-turn token a part of the tokenizer's files."""

import json
from collections.abc import Mapping
from pathlib import Path

from jaxlm.data.chat.rendering import render_chat
from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.tokenizer import JsonTokenizer, Tokenizer
from jaxlm.data.tokenizer_files import GENERATION_FILE, SETTINGS_FILE, TEMPLATE_FILES, settings_file, template_setting
from jaxlm.errors import InputError

_BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.jinja"))}
_NAME_ONE = f"set data.chat_template to {', '.join(_BUILT_IN)}, a .jinja file, or a chat model's folder or Hub id"
_ANSWER = "The answer."


def for_chat(tokenizer: Tokenizer, template_name: str | None) -> JsonTokenizer:
    """`tokenizer` with the named template, or its own, stopping at the end of a turn. Twice is the same as once."""
    tokenizer = tokenizer.as_json
    if template_name:
        tokenizer = _amended(tokenizer, SETTINGS_FILE, {"chat_template": _template_named(template_name)})
    if not tokenizer.chat_template:
        raise InputError(f"conversations need a chat template, and the model has none; {_NAME_ONE}")
    if (end := _end_of_turn(tokenizer)) in tokenizer.stop_ids:
        return tokenizer
    return _amended(tokenizer, GENERATION_FILE, {"eos_token_id": [*tokenizer.stop_ids, end]})


def _template_named(name: str) -> object:
    path = _BUILT_IN.get(name) or Path(name).expanduser()
    if path.is_file() or path.suffix == ".jinja":
        try:
            return path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read data.chat_template {name}: {getattr(error, 'strerror', error)}") from None
    if not (path.is_dir() or "/" in name):
        raise InputError(f"there is no chat template {name}; {_NAME_ONE}")
    if not (template := template_setting(ModelFolder(name, TEMPLATE_FILES))):
        raise InputError(f"{name} has no chat template; {_NAME_ONE}")
    return template


def _end_of_turn(tokenizer: JsonTokenizer) -> int:
    """The first special token after an answer."""
    exchange = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": _ANSWER}]
    _, answer, closing = render_chat(tokenizer, exchange).partition(_ANSWER)
    if not answer:
        raise InputError(f"the chat template does not show the assistant's messages; {_NAME_ONE}")
    for index in tokenizer.encode_rendered([answer + closing])[0].tolist():
        if index in tokenizer.added_tokens:
            return index
    raise InputError(
        f"the chat template ends the assistant's turn with {closing!r}, in which this tokenizer has no special token, "
        "so the model could never stop; use --data.chat_template plain, or end the turn with {{ eos_token }}"
    )


def _amended(tokenizer: JsonTokenizer, file: str, changes: Mapping[str, object]) -> JsonTokenizer:
    return JsonTokenizer({**tokenizer.files, file: settings_file(json.loads(tokenizer.files[file]) | changes)})
