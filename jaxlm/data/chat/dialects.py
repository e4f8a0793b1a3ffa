"""What TRL, Axolotl, LLaMA-Factory, OpenAI and `transformers` mean by a row's fields: each is honoured or refused."""

import math
import re
from collections.abc import Collection
from typing import Any

from jaxlm.config.sections import (
    CHAT_FIELDS,
    IGNORE,
    MASK_FIELDS,
    MEDIA_FIELDS,
    MESSAGE_FIELDS,
    NEWER_CHAT_FIELDS,
    REASONING_FIELDS,
    ROW_SWITCHES,
    SWITCH_FIELDS,
)
from jaxlm.data.chat.messages import ROLES, SHAREGPT_FIELDS, SHAREGPT_ROLES, Fields, from_json, renamed, to_text
from jaxlm.errors import InputError

_TURN_SWITCHES = (*SWITCH_FIELDS, "label", "loss", "loss_scale", "masked")
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_SPAN_FIELDS = ("train_detail", "training_detail", "reasoning_training_detail", "mask")
_OTHER_ROLES = {"developer": "system", "model": "assistant", "function": "tool", "ipython": "tool"}
_PART_FIELDS = ("text", "value", "content", "thinking")
_PART_TYPES = {
    **dict.fromkeys(["text", "input_text", "output_text"], "content"),
    **dict.fromkeys(["reasoning", "thinking"], "reasoning_content"),
    "tool_call": "tool_calls",
}
_RESERVED_VARIABLES = {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}

ROW_FIELDS = frozenset([*CHAT_FIELDS, *NEWER_CHAT_FIELDS])
TURN_FIELDS = frozenset(
    [
        *("role", "content", "name", "tool_calls", "tool_call_id", "function_call"),
        *(*SHAREGPT_FIELDS, *_TURN_SWITCHES, *_SPAN_FIELDS, *REASONING_FIELDS, *MEDIA_FIELDS),
    ]
)
_ROLE_NAMES = (*ROLES, *SHAREGPT_ROLES, *_OTHER_ROLES)
_LISTED_MESSAGES = re.compile(rf"""\s*\[\s*\{{.*?["'](?:role|from)["']:\s*["']({"|".join(_ROLE_NAMES)})["']""", re.S)


def folded(fields: Fields, known: Collection[str]) -> Fields:
    """With `Input` as `input`, unless it has both, and without NaN, which is how pandas spells a missing field."""
    names = (name.strip().lower() for name in fields)
    return {
        name if name in known and name not in fields else given: value
        for name, (given, value) in zip(names, fields.items(), strict=True)
        if not (isinstance(value, float) and math.isnan(value))
    }


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {SHAREGPT_FIELDS.get(name, name): item for name, item in folded(value, TURN_FIELDS).items()}
    return "content" in fields and str(fields.get("role")).strip().lower() in _ROLE_NAMES


def exclusion(row: Fields) -> str | None:
    """Why the row is not to be trained on, if it says so."""
    for name, trains in _switches(row, ROW_SWITCHES, "the row").items():
        if not trains:
            return f"its {name} is {row[name]!r}; if that means something else, {_ignore(name)}"
    return None


def standard_row(row: Fields) -> Fields:
    _refuse_media(row, "the row")
    for name in MASK_FIELDS:
        if name in row and re.match(r"\[[-\d]|\[(true|false)", str(row[name]), re.IGNORECASE):
            raise InputError(
                f"the row has a mask of tokens in {name!r}, but jaxlm makes its own; mark turns with a weight of 0 or "
                f"1, and {_ignore(name)}"
            )
    if _holds(row.get("chosen")) and not any(row.get(name) == row["chosen"] for name in MESSAGE_FIELDS):
        raise InputError(
            "the row is a preference pair, but jaxlm has no preference loss; to fine-tune on the chosen answers, "
            f"use --data.rename {_chosen_renaming(row)}"
        )
    changes = {"tools": row["functions"]} if "functions" in row and not row.get("tools") else {}
    if _first_role(row.get("prompt")):
        changes["prompt"] = from_json(row["prompt"], "the list of messages in 'prompt'")
    if _first_role(row.get("completion")) in ("assistant", "gpt", "model"):  # others are a dialogue that it wrote
        changes["completion"] = from_json(row["completion"], "the list of messages in 'completion'")
    elif is_message(row.get("completion")):
        changes["completion"] = [row["completion"]]
    return row | changes


def template_variables(row: Fields) -> Fields:
    variables = from_json(row.get("chat_template_kwargs") or {}, "the field 'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise InputError(f"the field 'chat_template_kwargs' holds {type(variables).__name__}, not an object")
    variables = renamed(variables, {})
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        raise InputError(f"the field 'chat_template_kwargs' may not set {min(reserved)}; remove that")
    return variables | {"documents": row["documents"]} if has_documents(row) else variables


def has_documents(row: Fields) -> bool:
    """As `apply_chat_template` takes them."""
    documents = row.get("documents")
    return isinstance(documents, list) and {type(document) for document in documents} == {dict}


def lookalikes(row: Fields) -> set[str]:
    """Fields that have a known name, but a value that means something else, such as the label "math"."""
    names = set(MASK_FIELDS)  # `standard_row` refuses a true mask
    names |= set() if has_documents(row) else {"documents"}
    return names if str(row.get("label", "")).strip().lower() in ("", *_TRUTH) else names | {"label"}


def standard_message(message: Fields, label: str) -> Fields:
    """With one of the usual roles, plain text, its calls in `tool_calls`, and a weight of 0 or 1."""
    if message.keys() == {"role", "content"} and message["role"] in ROLES and isinstance(message["content"], str):
        return message
    message = {SHAREGPT_FIELDS.get(name, name): value for name, value in folded(message, TURN_FIELDS).items()}
    _refuse_media(message, label)
    for name in _SPAN_FIELDS:
        if _holds(message.get(name)):
            raise InputError(
                f"{label} has a {name}, but a message trains whole or not at all; give it a weight of 0 or 1, "
                f"and {_ignore(name)}"
            )
    role = str(message.get("role")).strip().lower()
    if role in _OTHER_ROLES:
        role = message["role"] = _OTHER_ROLES[role]
    switches = _switches(message, _TURN_SWITCHES, label)
    if SHAREGPT_ROLES.get(role, role) != "assistant":
        # Tables fill the others in for every turn, whoever speaks.
        for name in sorted(switches.keys() - {"weight", "label", "masked"}):
            if switches[name]:
                raise InputError(
                    f"{label} has {name} set to {message[name]!r}, but only the assistant's messages train; "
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
    return message | {"weight": int(parts_train and all(switches.values()))}


def _join_parts(message: Fields, label: str) -> bool:
    """Moves each part of the content to the field for its type. Returns whether the parts train."""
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
            trains.add(all(_switches(part, _TURN_SWITCHES, f"a part of {label}").values()))
    if len(trains) > 1:
        raise InputError(f"only some parts of {label} are to train, but a message trains whole or not at all")
    for field, values in fields.items():
        if message.get(field) and (field == "tool_calls" or not isinstance(message[field], list)):
            raise InputError(f"{label} has {field} both as a field and as a part of its content; remove one")
        if field == "tool_calls":
            message[field] = [from_json(value, f"a tool call of {label}") for value in values]
        else:
            message[field] = "".join(to_text(value, label) for value in values)
    return all(trains)


def _standard_call(call: Any) -> Any:
    """Llama's calls have `parameters`, LangChain's `args` and Anthropic's `input`."""
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _standard_call(call["function"])}
    arguments: Any = next((call[name] for name in ("arguments", "parameters", "args", "input") if call.get(name)), {})
    return call | {"arguments": arguments}


def _switches(fields: Fields, names: Collection[str], holder: str) -> dict[str, bool]:
    """For each of these fields that is set, whether it says to train."""
    switches = {}
    for name in filter(fields.__contains__, names):
        if (text := str(fields[name]).strip().lower()) in _TRUTH:
            switches[name] = _TRUTH[text] != (name == "masked")
        elif text in ("", "nan") or (name == "label" and not re.fullmatch(r"-?[\d.]+", text)):
            continue  # a blank cell, or a label such as "math"
        else:
            raise InputError(
                f"{holder} has the {name} {fields[name]!r:.60}, but that field says whether to train; "
                f"make it 0 or 1, or {_ignore(name)}"
            )
    return switches


def _refuse_media(fields: Fields, holder: str) -> None:
    for name in MEDIA_FIELDS:
        if _holds(fields.get(name)):
            raise InputError(f"{holder} has {name!r}, but jaxlm reads only text; to train without it, {_ignore(name)}")


def _chosen_renaming(row: Fields) -> str:
    first = row["chosen"][0] if isinstance(row["chosen"], list) else None
    speaker = str(first.get("role", first.get("from"))) if isinstance(first, dict) else _first_role(row["chosen"])
    if speaker in ("system", "user", "human"):
        return "chosen=messages"
    prompt = next((name for name in (*MESSAGE_FIELDS, "prompt", "instruction", "question") if name in row), "FIELD")
    if prompt == "instruction":
        return "chosen=output"
    return "chosen=completion" if prompt == "prompt" else f"{prompt}=prompt chosen=completion"


def _first_role(value: Any) -> str | None:
    """Of text that spells a list of messages, as a cell of a CSV file does."""
    match = isinstance(value, str) and value.rstrip().endswith("]") and _LISTED_MESSAGES.match(value)
    return match[1] if match else None


def _holds(value: Any) -> bool:
    """Tables spell a blank in many ways, such as NaN, or an image whose bytes and path are null."""
    if isinstance(value, list | dict):
        return any(map(_holds, value.values() if isinstance(value, dict) else value))
    return value not in (None, "", "[]") and value == value


def _ignore(name: str) -> str:
    return f"leave it out with --data.rename {name}={IGNORE}"
