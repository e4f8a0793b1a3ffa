"""Messages, tool calls and tools in the form that chat templates take. What has no such form is an `InputError`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm.config.sections import IGNORE
from jaxlm.errors import InputError

Fields = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
SHAREGPT_FIELDS = {"from": "role", "value": "content"}
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_MAY_FOLLOW = {
    "system": (None, "system"),
    "user": (None, "system", "assistant", "tool"),
    "assistant": ("system", "user", "tool"),
    "tool": ("assistant", "tool"),
}


def renamed(fields: Fields, rename: Mapping[str, str]) -> Fields:
    """Without nulls, which is how a table spells a field that only other rows have."""
    present = {
        name: _plain(value) for name, value in fields.items() if value is not None and rename.get(name) != IGNORE
    }
    moved = [(rename[name], value) for name, value in present.items() if name in rename]
    if len(dict(moved)) < len(moved):
        raise InputError(f"data.rename gives one name to two of the fields {', '.join(map(repr, present))}")
    return {name: value for name, value in present.items() if name not in rename} | dict(moved)


def from_json(value: Any, holder: str) -> Any:
    """CSV files and OpenAI's format hold lists and objects as JSON text."""
    try:
        return _plain(json.loads(value)) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{holder} is not JSON ({getattr(error, 'msg', error)})") from None


def message_fields(given: Any, label: str, rename: Mapping[str, str]) -> Fields:
    if not isinstance(given, dict):
        raise InputError(f"{label} is {type(given).__name__}, not an object with a role and content")
    return renamed(given, {**SHAREGPT_FIELDS, **rename})


def to_message(message: Fields, label: str) -> Fields:
    """Fields that are not known here, such as `reasoning_content`, are left for the template."""
    if (named := message.get("role")) is None:
        raise InputError(f"{label} has no role; found {', '.join(map(repr, message))}. Map it with data.rename")
    named = str(named).strip().lower()
    if (role := SHAREGPT_ROLES.get(named, named)) not in ROLES:
        raise InputError(f"{label} has the role {named!r}; use one of {', '.join(ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"{label} has the weight {message['weight']!r}; use 0 or 1")
    if "function_call" in message:
        raise InputError(f"{label} has a function_call; list it in tool_calls")

    calls = message.pop("content", None) if named == "function_call" else message.pop("tool_calls", None)
    if calls := from_json(calls or None, f"the tool call of {label}"):
        if role != "assistant":
            raise InputError(f"{label} has tool calls, but only the assistant makes them")
        message["tool_calls"] = [_call(call, label) for call in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in message:
        raise InputError(f"{label} has no content")
    return message | {"role": role, "content": to_text(message.get("content", ""), label)}


def to_tools(given: Any) -> list[Fields] | None:
    if not (tools := from_json(given or None, "the field 'tools'")):
        return None
    if not (isinstance(tools, list) and all(map(function_name, tools))):
        raise InputError("the field 'tools' must be a list of functions, each with a name")
    return tools


def function_name(tool_or_call: Any) -> str | None:
    function = tool_or_call.get("function", tool_or_call) if isinstance(tool_or_call, dict) else None
    return name if isinstance(function, dict) and isinstance(name := function.get("name"), str) else None


def check_order(messages: Sequence[Fields], has_inline_calls: bool) -> None:
    """With `has_inline_calls`, a result that names no call may answer one that is written in the text."""
    previous, said, calls, unanswered = None, "", list[Fields](), set[str]()
    for number, message in enumerate(messages, 1):
        role, label = message["role"], f"message {number} ({message['role']})"
        if previous not in _MAY_FOLLOW[role]:
            raise InputError(
                f"{label} {f'follows a message of the {previous}' if previous else 'comes first'}; the order is "
                "system, then user and assistant in turn, with tool results after their calls"
            )
        if role == "tool":
            answered = message.get("tool_call_id")
            if not (calls or (has_inline_calls and (not answered or "<tool_call>" in said))):
                raise InputError(f"{label} follows no tool call; list the call in the assistant's tool_calls")
            if answered and any("id" in call for call in calls) and str(answered) not in unanswered:
                raise InputError(f"{label} has the tool_call_id {answered!r}, but no call of that id awaits a result")
            unanswered = unanswered - {str(answered)} if answered else set()
        elif unanswered or (calls and previous != "tool"):
            raise InputError(f"{label} comes before the result of a tool call; add a message with the role tool")
        else:
            said, calls = message["content"], message.get("tool_calls", [])
            unanswered = {str(call["id"]) for call in calls if "id" in call}
        previous = role


def _call(given: Any, label: str) -> Fields:
    if not (name := function_name(given)):
        raise InputError(f"a tool call of {label} names no function")
    call = renamed(given if "function" in given else {"type": "function", "function": given, "id": given.get("id")}, {})
    holder = f"the arguments to {name} in {label}"
    arguments = from_json(call["function"].get("arguments") or {}, f"the text of {holder}")
    if not isinstance(arguments, dict):
        raise InputError(f"{holder} must be an object, not {type(arguments).__name__}")
    return call | {"function": {"name": name, "arguments": arguments}}


def to_text(content: Any, label: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"the content of {label} must be text or a list of text parts, not {str(content)[:60]}")
    return "".join(texts)  # type: ignore[arg-type]


def _plain(value: Any) -> Any:
    """TFDS gives NumPy's types and bytes."""
    if isinstance(value, str):
        return value
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
