"""Normalizing one message, tool call or tool to the form that chat templates take.

The fields of TRL, Axolotl, LLaMA-Factory, ShareGPT and OpenAI are each honoured, or refused with an `InputError`.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxlm.config.sections import IGNORE, MEDIA_FIELDS, REASONING_FIELDS, SWITCH_FIELDS
from jaxlm.errors import InputError

Fields = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_OTHER_ROLES = {"developer": "system", "model": "assistant", "function": "tool", "ipython": "tool"}
_TURN_SWITCHES = (*SWITCH_FIELDS, "label", "loss", "loss_scale", "masked")
_SPAN_FIELDS = ("train_detail", "training_detail", "reasoning_training_detail", "mask")
_PART_FIELDS = ("text", "value", "content", "thinking")
_PART_TYPES = {
    **dict.fromkeys(["text", "input_text", "output_text"], "content"),
    **dict.fromkeys(["reasoning", "thinking"], "reasoning_content"),
    "tool_call": "tool_calls",
}

BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
ROLE_NAMES = (*_ROLES, *_SHAREGPT_ROLES, *_OTHER_ROLES)
TURN_FIELDS = frozenset(
    [
        *("role", "content", "name", "tool_calls", "tool_call_id", "function_call"),
        *(*_SHAREGPT_FIELDS, *_TURN_SWITCHES, *_SPAN_FIELDS, *REASONING_FIELDS, *MEDIA_FIELDS),
    ]
)


def to_message(given: Any, label: str, rename: Mapping[str, str], version: int) -> Fields:
    """Returns a new message with a standard role, text content, and any calls in `tool_calls`.

    `label` names the message in errors. Unknown fields are kept for the template.
    """
    if not isinstance(given, dict):
        raise InputError(f"{label} is {type(given).__name__}, not an object with a role and content")
    if _is_standard(given) and rename.keys().isdisjoint(given):  # the usual case, kept fast
        return dict(given)
    message = renamed(given, {**_SHAREGPT_FIELDS, **rename})
    return _validated(_from_other_tools(message, label) if version > 1 else message, label)


def to_tools(given: Any) -> list[Fields] | None:
    if not (tools := from_json(given or None, "the field 'tools'")):
        return None
    if not (isinstance(tools, list) and all(map(function_name, tools))):
        raise InputError("the field 'tools' must be a list of functions, each with a name")
    return tools


def function_name(tool_or_call: Any) -> str | None:
    function = tool_or_call.get("function", tool_or_call) if isinstance(tool_or_call, dict) else None
    return name if isinstance(function, dict) and isinstance(name := function.get("name"), str) else None


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {_SHAREGPT_FIELDS.get(name, name): item for name, item in normalized_fields(value, TURN_FIELDS).items()}
    return "content" in fields and str(fields.get("role")).strip().lower() in ROLE_NAMES


def renamed(fields: Fields, rename: Mapping[str, str]) -> Fields:
    """Applies `data.rename`. Drops nulls, which is how a table stores a field that only other rows have."""
    present = {
        name: _plain(value) for name, value in fields.items() if value is not None and rename.get(name) != IGNORE
    }
    moved = [(rename[name], value) for name, value in present.items() if name in rename]
    if len(dict(moved)) < len(moved):
        raise InputError(f"data.rename gives the same name to two of the fields {', '.join(map(repr, present))}")
    return {name: value for name, value in present.items() if name not in rename} | dict(moved)


def normalized_fields(fields: Fields, known: Collection[str]) -> Fields:
    """Lowercases known names, unless both spellings are present. Drops NaN, which pandas uses for a missing field."""
    names = (name.strip().lower() for name in fields)
    return {
        name if name in known and name not in fields else given: value
        for name, (given, value) in zip(names, fields.items(), strict=True)
        if not (isinstance(value, float) and math.isnan(value))
    }


def from_json(value: Any, holder: str) -> Any:
    """Parses a string as JSON, since CSV files and OpenAI's format store lists and objects as JSON text."""
    try:
        return _plain(json.loads(value)) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{holder} is not JSON ({getattr(error, 'msg', error)})") from None


def loss_flags(fields: Fields, names: Collection[str], holder: str) -> dict[str, bool]:
    """For each of `names` that is set, such as `weight` or `train`, whether it says to train."""
    flags = {}
    for name in filter(fields.__contains__, names):
        if (text := str(fields[name]).strip().lower()) in BOOLEANS:
            flags[name] = BOOLEANS[text] != (name == "masked")
        elif text in ("", "nan") or (name == "label" and not re.fullmatch(r"-?[\d.]+", text)):
            continue  # a blank cell, or a label such as "math"
        else:
            raise InputError(
                f"{holder} has the {name} {fields[name]!r:.60}, but that field turns the loss on or off; "
                f"make it 0 or 1, or {how_to_ignore(name)}"
            )
    return flags


def refuse_media(fields: Fields, holder: str) -> None:
    for name in MEDIA_FIELDS:
        if has_value(fields.get(name)):
            raise InputError(
                f"{holder} has {name!r}, but jaxlm reads only text; to train without it, {how_to_ignore(name)}"
            )


def has_value(value: Any) -> bool:
    """Whether the value is not blank. Tables store a blank in many ways, such as NaN, or an image with null bytes."""
    if isinstance(value, list | dict):
        return any(map(has_value, value.values() if isinstance(value, dict) else value))
    return value not in (None, "", "[]") and value == value


def how_to_ignore(name: str) -> str:
    return f"ignore it with --data.rename {name}={IGNORE}"


def _is_standard(message: Fields) -> bool:
    role, content = message.get("role"), message.get("content")
    return len(message) == 2 and isinstance(content, str) and isinstance(role, str) and role in _ROLES


def _from_other_tools(message: Fields, label: str) -> Fields:
    """Translates other tools' roles, content parts, calls and loss flags. The flags become a `weight` of 0 or 1."""
    message = {
        _SHAREGPT_FIELDS.get(name, name): value for name, value in normalized_fields(message, TURN_FIELDS).items()
    }
    refuse_media(message, label)
    for name in _SPAN_FIELDS:
        if has_value(message.get(name)):
            raise InputError(
                f"{label} has a {name}, but jaxlm cannot train on part of a message; give it a weight of 0 or 1, "
                f"and {how_to_ignore(name)}"
            )
    role = str(message.get("role")).strip().lower()
    if role in _OTHER_ROLES:
        role = message["role"] = _OTHER_ROLES[role]
    flags = loss_flags(message, _TURN_SWITCHES, label)
    if _SHAREGPT_ROLES.get(role, role) != "assistant":
        # Tables often set `weight`, `label` and `masked` on every message, whatever its role.
        for name in sorted(flags.keys() - {"weight", "label", "masked"}):
            if flags[name]:
                raise InputError(
                    f"{label} has {name} set to {message[name]!r}, but only assistant messages are trained on; "
                    "set it to false, or remove it"
                )
    if call := message.pop("function_call", None):
        message["tool_calls"] = message.get("tool_calls") or call
    parts_train = _join_parts(message, label)
    if calls := message.get("tool_calls" if role != "function_call" else "content"):
        calls = from_json(calls, f"the tool call of {label}")
        listed = list(map(_standard_call, calls if isinstance(calls, list) else [calls]))
        message["tool_calls" if role != "function_call" else "content"] = listed
    # Templates read one name or the other, so `transformers` fills in both.
    if names := [name for name in ("reasoning_content", "thinking", "reasoning") if name in message]:
        message = {"thinking": message[names[0]], **message, "reasoning_content": message[names[0]]}
    return message | {"weight": int(parts_train and all(flags.values()))}


def _join_parts(message: Fields, label: str) -> bool:
    """Moves each part of the content to the field for its type. Returns whether the parts have a loss."""
    trains, fields = set(), dict[str, list[Any]]()
    for field in ("content", *REASONING_FIELDS):
        if not isinstance(parts := message.get(field), list) or message.get("role") == "function_call":
            continue
        fields.setdefault(field, [])
        for part in parts:
            part = renamed(part, {}) if isinstance(part, dict) else {"text": part}
            is_bare = part.keys() <= {*_PART_FIELDS, *_TURN_SWITCHES}
            if not (target := _PART_TYPES.get(str(part.get("type", "text" if is_bare else None)))):
                raise InputError(f"the {field} of {label} must be text or a list of text parts, not {str(part)[:60]}")
            value = next((part[name] for name in _PART_FIELDS if name in part), part)
            fields.setdefault(field if target == "content" else target, []).append(value)
            trains.add(all(loss_flags(part, _TURN_SWITCHES, f"a part of {label}").values()))
    if len(trains) > 1:
        raise InputError(
            f"only some parts of {label} are marked for training, but jaxlm cannot train on part of a message"
        )
    for field, values in fields.items():
        if message.get(field) and (field == "tool_calls" or not isinstance(message[field], list)):
            raise InputError(f"{label} has {field} both as a field and as a part of its content; remove one")
        if field == "tool_calls":
            message[field] = [from_json(value, f"a tool call of {label}") for value in values]
        else:
            message[field] = "".join(_to_text(value, label) for value in values)
    return all(trains)


def _standard_call(call: Any) -> Any:
    """A call's arguments are `parameters` in Llama's format, `args` in LangChain's and `input` in Anthropic's."""
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _standard_call(call["function"])}
    arguments: Any = next((call[name] for name in ("arguments", "parameters", "args", "input") if call.get(name)), {})
    return call | {"arguments": arguments}


def _validated(message: Fields, label: str) -> Fields:
    """Checks the role, the weight, the calls and the content."""
    if (named := message.get("role")) is None:
        raise InputError(f"{label} has no role; found {', '.join(map(repr, message))}. Map it with data.rename")
    named = str(named).strip().lower()
    if (role := _SHAREGPT_ROLES.get(named, named)) not in _ROLES:
        raise InputError(f"{label} has the role {named!r}; use one of {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"{label} has the weight {message['weight']!r}; use 0 or 1")
    if "function_call" in message:
        raise InputError(f"{label} has a function_call; list it in tool_calls")

    calls = message.pop("content", None) if named == "function_call" else message.pop("tool_calls", None)
    if calls := from_json(calls or None, f"the tool call of {label}"):
        if role != "assistant":
            raise InputError(f"{label} has tool calls, but only assistant messages can have them")
        message["tool_calls"] = [_call(call, label) for call in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in message:
        raise InputError(f"{label} has no content")
    return message | {"role": role, "content": _to_text(message.get("content", ""), label)}


def _call(given: Any, label: str) -> Fields:
    if not (name := function_name(given)):
        raise InputError(f"a tool call of {label} names no function")
    call = renamed(given if "function" in given else {"type": "function", "function": given, "id": given.get("id")}, {})
    holder = f"the arguments to {name} in {label}"
    arguments = from_json(call["function"].get("arguments") or {}, f"the text of {holder}")
    if not isinstance(arguments, dict):
        raise InputError(f"{holder} must be an object, not {type(arguments).__name__}")
    return call | {"function": {"name": name, "arguments": arguments}}


def _to_text(content: Any, label: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"the content of {label} must be text or a list of text parts, not {str(content)[:60]}")
    return "".join(texts)  # type: ignore[arg-type]


def _plain(value: Any) -> Any:
    """Converts the NumPy values and bytes that TFDS gives to Python's own types."""
    if isinstance(value, str):
        return value
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
