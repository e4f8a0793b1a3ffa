"""Parsing a record into a `Conversation`, from any of the usual layouts: messages, prompt and completion, or Alpaca.

The fields of TRL, Axolotl, LLaMA-Factory, ShareGPT and OpenAI are each honoured, or refused with an `InputError`.
"""

import contextlib
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.config.columns import (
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
from jaxlm.config.sections import READER_VERSION
from jaxlm.data.records import DEPTH_LIMIT, BadRow, Record, empty_row, is_too_deep
from jaxlm.errors import InputError

Fields = dict[str, Any]

MAX_MESSAGES = 2000  # the time to find the loss mask grows with the square of the number of messages
TOO_DEEP = f"the row has lists and objects nested over the limit of {DEPTH_LIMIT} deep"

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

_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_ROLE_NAMES = (*_ROLES, *_SHAREGPT_ROLES, *_OTHER_ROLES)
_TURN_FIELDS = frozenset(
    [
        *("role", "content", "name", "tool_calls", "tool_call_id", "function_call"),
        *(*_SHAREGPT_FIELDS, *_TURN_SWITCHES, *_SPAN_FIELDS, *REASONING_FIELDS, *MEDIA_FIELDS),
    ]
)

_ROW_FIELDS = frozenset([*CHAT_FIELDS, *NEWER_CHAT_FIELDS])
_PAIRS: tuple[tuple[str, str], ...] = (("prompt", "completion"), ("instruction", "output"))
_LAYOUTS = (*((name,) for name in MESSAGE_FIELDS), _PAIRS[0], (*_PAIRS[1], "input", "history"))
_SWITCH = {"true": True, "1": True, "false": False, "0": False, "": False}
_RESERVED_VARIABLES = {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
_LISTED_MESSAGES = re.compile(rf"""\s*\[\s*\{{.*?["'](?:role|from)["']:\s*["']({"|".join(_ROLE_NAMES)})["']""", re.S)
_MAY_FOLLOW = {
    "system": (None, "system"),
    "user": (None, "system", "assistant", "tool"),
    "assistant": ("system", "user", "tool"),
    "tool": ("assistant", "tool"),
}


class Conversation(NamedTuple):
    location: str
    messages: list[Fields]  # as chat templates take them
    tools: list[Fields] | None
    trained: list[int]  # the indices of the messages with a loss
    variables: Fields  # for the template
    version: int  # `data.reader_version`

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @property
    def size(self) -> int:
        """In characters, plus an allowance for what a template adds."""
        return sum(len(message["content"]) + 64 for message in self.messages)


def to_conversation(record: Record, rename: Mapping[str, str], version: int = READER_VERSION) -> Conversation | BadRow:
    try:
        return conversation_of(record.location, row_fields(record.row, rename, version), rename, version)
    except (InputError, RecursionError) as error:
        return BadRow(record.location, str(error) if isinstance(error, InputError) else TOO_DEEP)


def conversation_of(
    location: str, row: Fields, rename: Mapping[str, str], version: int = READER_VERSION
) -> Conversation | BadRow:
    """From the `row_fields` of a record. `rename` is for the fields of its messages."""
    try:
        variables = {}
        if version > 1:
            for name, trains in _loss_flags(row, ROW_SWITCHES, "the row").items():
                if not trains:
                    cause = f"its {name} is {row[name]!r}; if that field means something else, {_how_to_ignore(name)}"
                    return BadRow(location, cause, "excluded")
            row, variables = _standard_row(row), _template_variables(row)
        messages, context = _messages(row, rename, version)
        _check_order(messages, has_inline_calls=version > 1)
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        weights = [message.pop("weight", 1) for message in messages]
        answers = answers[-1:] if _only_last(row) else answers
        trained = [number for number in answers if number >= context and weights[number]]
        if any(not (messages[number]["content"].strip() or "tool_calls" in messages[number]) for number in trained):
            return empty_row(location)
        tools = _to_tools(row.get("tools"))
        if version > 1 and any(map(is_too_deep, (row, messages, tools, variables))):
            raise InputError(TOO_DEEP)
        return Conversation(location, messages, tools, trained, variables, version)
    except InputError as error:
        return BadRow(location, str(error))


def is_conversation(row: Any, rename: Mapping[str, str], version: int = READER_VERSION) -> bool:
    """Also true for a malformed conversation, so that it gets an error and is not read as text."""
    if version > 1 and _is_message(row[0] if isinstance(row, list) and row else row):
        return True
    if not isinstance(row, dict):
        return False
    names, pairs = {rename.get(name, name): value for name, value in row.items()}, _PAIRS
    if version > 1:
        names, pairs = normalized_fields(names, _ROW_FIELDS), (*_PAIRS, ("chosen", "rejected"))
    has_messages = any(isinstance(names.get(name), list | dict | str) for name in MESSAGE_FIELDS)
    return has_messages or any(first in names and second in names for first, second in pairs)


def field_names(row: Any, rename: Mapping[str, str]) -> set[str]:
    """The field names of a row and of its messages, before renaming."""
    return set(row if isinstance(row, dict) else ()) | _message_field_names(row, rename)


def unused_fields(row: Any, rename: Mapping[str, str]) -> set[str]:
    """The field names of a row and of its messages that training ignores."""
    unused = {name for name in _message_field_names(row, rename) if name.strip().lower() not in _TURN_FIELDS}
    if isinstance(row, dict):
        fields = normalized_fields(
            {rename.get(name, name): value for name, value in row.items() if value is not None}, _ROW_FIELDS
        )
        layout = next((names for names in _LAYOUTS if fields.keys() >= set(names[:2])), ())
        unread = {"rejected", *(name for names in _LAYOUTS for name in names)} - set(layout)
        used = _ROW_FIELDS - unread - _false_matches(fields)
        unused |= {name for name in row.keys() - used if name.strip().lower() not in used - row.keys()}
    return unused - rename.keys()


def row_fields(row: Any, rename: Mapping[str, str], version: int) -> Fields:
    if version > 1 and isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise InputError("this source holds conversations, but the row has no fields")
    return normalized_fields(_renamed(row, rename), _ROW_FIELDS) if version > 1 else _renamed(row, rename)


def _standard_row(row: Fields) -> Fields:
    """Refuses media, token masks and preference pairs. Parses messages that are stored as JSON text."""
    _refuse_media(row, "the row")
    for name in MASK_FIELDS:
        if name in row and re.match(r"\[[-\d]|\[(true|false)", str(row[name]), re.IGNORECASE):
            raise InputError(
                f"the row has a token mask in {name!r}, but jaxlm computes its own; mark turns with a weight of 0 or "
                f"1, and {_how_to_ignore(name)}"
            )
    if _has_value(row.get("chosen")) and not any(row.get(name) == row["chosen"] for name in MESSAGE_FIELDS):
        raise InputError(
            "the row is a preference pair, so train on it with --objective.name dpo; to fine-tune on the chosen "
            f"answers alone, use --data.rename {_chosen_renaming(row)}"
        )
    changes = {"tools": row["functions"]} if "functions" in row and not row.get("tools") else {}
    if _first_role(row.get("prompt")):
        changes["prompt"] = from_json(row["prompt"], "the list of messages in 'prompt'")
    if _first_role(row.get("completion")) in ("assistant", "gpt", "model"):  # or else the model wrote a dialogue
        changes["completion"] = from_json(row["completion"], "the list of messages in 'completion'")
    elif _is_message(row.get("completion")):
        changes["completion"] = [row["completion"]]
    return row | changes


def _template_variables(row: Fields) -> Fields:
    variables = from_json(row.get("chat_template_kwargs") or {}, "the field 'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise InputError(f"the field 'chat_template_kwargs' holds {type(variables).__name__}, not an object")
    variables = _renamed(variables, {})
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        raise InputError(f"the field 'chat_template_kwargs' may not set {min(reserved)}; remove that key")
    return variables | {"documents": row["documents"]} if _has_documents(row) else variables


def _messages(row: Fields, rename: Mapping[str, str], version: int) -> tuple[list[Fields], int]:
    """Returns the normalized messages, and how many of them are only the prompt."""
    given, context = _given_messages(row)
    if system := row.get("system"):
        given, context = [{"role": "system", "content": system}, *given], context + 1
    if version > 1 and len(given) > MAX_MESSAGES:
        raise InputError(f"the row has {len(given):,} messages, over the limit of {MAX_MESSAGES:,}; split it")
    messages = [to_message(each, f"message {number}", rename, version) for number, each in enumerate(given, 1)]
    if version > 1 and system and [(each["role"], each["content"]) for each in messages[1:2]] == [("system", system)]:
        return messages[1:], context - 1
    return messages, context


def _given_messages(row: Fields) -> tuple[list[Any], int]:
    """Returns the messages of any layout, and how many of them are only the prompt."""
    for name in MESSAGE_FIELDS:
        if name in row:
            return _listed(row[name], name), 0
    if "prompt" in row and "completion" in row:
        prompt = _turns(row["prompt"], "user")
        return prompt + _turns(row["completion"], "assistant"), len(prompt)
    if "instruction" in row and "output" in row:
        request = [row["instruction"], row.get("input", "")]
        if not all(isinstance(part, str) for part in request):
            raise InputError("the fields 'instruction' and 'input' must hold text")
        history = from_json(row.get("history") or [], "the field 'history'")
        if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
            raise InputError("the field 'history' must be a list of [instruction, output] pairs")
        pairs = [*history, ("\n\n".join(filter(None, request)), row["output"])]
        return [turn for asked, said in pairs for turn in _turns(asked, "user") + _turns(said, "assistant")], 0
    if _is_message(row):
        raise InputError(
            'the row is a single message, not a conversation; write each conversation as {"messages": [...]} on a '
            "line of its own, or read the messages as plain text with --data.text_field "
            + next((name for name in row if name.strip().lower() == "value"), "content")
        )
    raise InputError(
        "this source holds conversations, but the row has no 'messages', 'prompt' with 'completion', or 'instruction' "
        f"with 'output'; found {', '.join(map(repr, row)) or 'no fields'}. Map other names with data.rename, "
        "and give plain text as a source of its own"
    )


def _listed(messages: Any, name: str) -> list[Any]:
    messages = from_json(messages, f"the field {name!r}")
    columns = messages.values() if isinstance(messages, dict) else ()  # TFDS stores a list of objects as columns
    if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
        return [dict(zip(messages, values, strict=True)) for values in zip(*columns, strict=True)]
    if not isinstance(messages, list):
        raise InputError(f"the field {name!r} holds {type(messages).__name__}, not a list of messages")
    return messages


def _turns(value: Any, role: str) -> list[Any]:
    """A prompt or a completion is either one message's content or a list of messages."""
    is_messages = isinstance(value, list) and not any(isinstance(item, dict) and "type" in item for item in value)
    return value if is_messages else [{"role": role, "content": value}]


def as_messages(value: Any, name: str) -> str | list[Any]:
    """A field that holds text, one message or a list of messages. A CSV cell holds the last two as JSON."""
    if isinstance(value, str) and (_first_role(value) or _first_role(f"[{value}]")):
        value = from_json(value, f"the list of messages in {name!r}")
    if isinstance(value, dict) and not all(isinstance(column, list) for column in value.values()):
        return [value]
    if not isinstance(value, str | list | dict):
        raise InputError(f"the field {name!r} holds {type(value).__name__}, not text or messages")
    return value if isinstance(value, str) else _listed(value, name)


def role_of(message: Any, rename: Mapping[str, str]) -> str:
    return str(to_message(message, "a message", rename, READER_VERSION)["role"])


def _check_order(messages: Sequence[Fields], has_inline_calls: bool) -> None:
    """With `has_inline_calls`, a tool result without a call id may answer a call that is written in the text."""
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
                raise InputError(f"{label} has the tool_call_id {answered!r}, but no unanswered call has that id")
            unanswered = unanswered - {str(answered)} if answered else set()
        elif unanswered or (calls and previous != "tool"):
            raise InputError(f"{label} comes before the result of a tool call; add a message with the role tool")
        else:
            said, calls = message["content"], message.get("tool_calls", [])
            unanswered = {str(call["id"]) for call in calls if "id" in call}
        previous = role


def _only_last(row: Fields) -> bool:
    if (switch := _SWITCH.get(str(row.get("only_last", "")).strip().lower())) is None:
        raise InputError(f"only_last must be true or false, not {row['only_last']!r}")
    return switch


def _message_field_names(row: Any, rename: Mapping[str, str]) -> set[str]:
    messages: list[Any] = []
    with contextlib.suppress(InputError, RecursionError):
        messages, _ = _given_messages(row_fields(row, rename, READER_VERSION))
    return {name for message in messages if isinstance(message, dict) for name in message}


def _has_documents(row: Fields) -> bool:
    """Whether `documents` is a list of objects, as `apply_chat_template` takes it."""
    documents = row.get("documents")
    return isinstance(documents, list) and {type(document) for document in documents} == {dict}


def _false_matches(row: Fields) -> set[str]:
    """Fields that have a known name, but a value that means something else, such as the label "math"."""
    names = set(MASK_FIELDS)  # `_standard_row` refuses a true mask
    names |= set() if _has_documents(row) else {"documents"}
    return names if str(row.get("label", "")).strip().lower() in ("", *_BOOLEANS) else names | {"label"}


def _chosen_renaming(row: Fields) -> str:
    """The `data.rename` that trains on the chosen answers of a preference pair."""
    first = row["chosen"][0] if isinstance(row["chosen"], list) else None
    speaker = str(first.get("role", first.get("from"))) if isinstance(first, dict) else _first_role(row["chosen"])
    if speaker in ("system", "user", "human"):
        return "chosen=messages"
    prompt = next((name for name in (*MESSAGE_FIELDS, "prompt", "instruction", "question") if name in row), "FIELD")
    if prompt == "instruction":
        return "chosen=output"
    return "chosen=completion" if prompt == "prompt" else f"{prompt}=prompt chosen=completion"


def _first_role(value: Any) -> str | None:
    """The first role in a list of messages that is stored as text, as in a CSV cell. None for any other value."""
    match = isinstance(value, str) and value.rstrip().endswith("]") and _LISTED_MESSAGES.match(value)
    return match[1] if match else None


# One message, tool call or tool, in the form that chat templates take


def to_message(given: Any, label: str, rename: Mapping[str, str], version: int) -> Fields:
    """Returns a new message with a standard role, text content, and any calls in `tool_calls`.

    `label` names the message in errors. Unknown fields are kept for the template.
    """
    if not isinstance(given, dict):
        raise InputError(f"{label} is {type(given).__name__}, not an object with a role and content")
    if _is_standard(given) and rename.keys().isdisjoint(given):  # the usual case, kept fast
        return dict(given)
    message = _renamed(given, {**_SHAREGPT_FIELDS, **rename})
    return _validated(_from_other_formats(message, label) if version > 1 else message, label)


def _to_tools(given: Any) -> list[Fields] | None:
    if not (tools := from_json(given or None, "the field 'tools'")):
        return None
    if not (isinstance(tools, list) and all(map(function_name, tools))):
        raise InputError("the field 'tools' must be a list of functions, each with a name")
    return tools


def function_name(tool_or_call: Any) -> str | None:
    function = tool_or_call.get("function", tool_or_call) if isinstance(tool_or_call, dict) else None
    return name if isinstance(function, dict) and isinstance(name := function.get("name"), str) else None


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {_SHAREGPT_FIELDS.get(name, name): item for name, item in normalized_fields(value, _TURN_FIELDS).items()}
    return "content" in fields and str(fields.get("role")).strip().lower() in _ROLE_NAMES


def _renamed(fields: Fields, rename: Mapping[str, str]) -> Fields:
    """Applies `data.rename`. Drops nulls, which is how a table stores a field that only other rows have."""
    present = {name: plain(value) for name, value in fields.items() if value is not None and rename.get(name) != IGNORE}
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
        return plain(json.loads(value)) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{holder} is not JSON ({getattr(error, 'msg', error)})") from None


def _loss_flags(fields: Fields, names: Collection[str], holder: str) -> dict[str, bool]:
    """For each of `names` that is set, such as `weight` or `train`, whether it says to train."""
    flags = {}
    for name in filter(fields.__contains__, names):
        if (text := str(fields[name]).strip().lower()) in _BOOLEANS:
            flags[name] = _BOOLEANS[text] != (name == "masked")
        elif text in ("", "nan") or (name == "label" and not re.fullmatch(r"-?[\d.]+", text)):
            continue  # a blank cell, or a label such as "math"
        else:
            raise InputError(
                f"{holder} has the {name} {fields[name]!r:.60}, but that field turns the loss on or off; "
                f"make it 0 or 1, or {_how_to_ignore(name)}"
            )
    return flags


def _refuse_media(fields: Fields, holder: str) -> None:
    for name in MEDIA_FIELDS:
        if _has_value(fields.get(name)):
            raise InputError(
                f"{holder} has {name!r}, but jaxlm reads only text; to train without it, {_how_to_ignore(name)}"
            )


def _has_value(value: Any) -> bool:
    """Whether the value is not blank. Tables store a blank in many ways, such as NaN, or an image with null bytes."""
    if isinstance(value, list | dict):
        return any(map(_has_value, value.values() if isinstance(value, dict) else value))
    return value not in (None, "", "[]") and value == value


def _how_to_ignore(name: str) -> str:
    return f"ignore it with --data.rename {name}={IGNORE}"


def _is_standard(message: Fields) -> bool:
    role, content = message.get("role"), message.get("content")
    return len(message) == 2 and isinstance(content, str) and isinstance(role, str) and role in _ROLES


def _from_other_formats(message: Fields, label: str) -> Fields:
    """Translates other libraries' roles, content parts, calls and loss flags. The flags become a `weight` of 0 or 1."""
    message = {
        _SHAREGPT_FIELDS.get(name, name): value for name, value in normalized_fields(message, _TURN_FIELDS).items()
    }
    _refuse_media(message, label)
    for name in _SPAN_FIELDS:
        if _has_value(message.get(name)):
            raise InputError(
                f"{label} has a {name}, but jaxlm cannot train on part of a message; give it a weight of 0 or 1, "
                f"and {_how_to_ignore(name)}"
            )
    role = str(message.get("role")).strip().lower()
    if role in _OTHER_ROLES:
        role = message["role"] = _OTHER_ROLES[role]
    flags = _loss_flags(message, _TURN_SWITCHES, label)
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
    calls_field = "content" if role == "function_call" else "tool_calls"
    if calls := message.get(calls_field):
        calls = from_json(calls, f"the tool call of {label}")
        message[calls_field] = list(map(_standard_call, calls if isinstance(calls, list) else [calls]))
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
            part = _renamed(part, {}) if isinstance(part, dict) else {"text": part}
            is_bare = part.keys() <= {*_PART_FIELDS, *_TURN_SWITCHES}
            if not (target := _PART_TYPES.get(str(part.get("type", "text" if is_bare else None)))):
                raise InputError(f"the {field} of {label} must be text or a list of text parts, not {str(part)[:60]}")
            value = next((part[name] for name in _PART_FIELDS if name in part), part)
            fields.setdefault(field if target == "content" else target, []).append(value)
            trains.add(all(_loss_flags(part, _TURN_SWITCHES, f"a part of {label}").values()))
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
    call = _renamed(
        given if "function" in given else {"type": "function", "function": given, "id": given.get("id")}, {}
    )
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


def plain(value: Any) -> Any:
    """Converts the NumPy values and bytes that TFDS gives to Python's own types."""
    if isinstance(value, str):
        return value
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
