"""Parsing a record into a `Conversation`, from any of the usual layouts: messages, prompt and completion, or Alpaca."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.config.sections import (
    CHAT_FIELDS,
    MASK_FIELDS,
    MESSAGE_FIELDS,
    NEWER_CHAT_FIELDS,
    READER_VERSION,
    ROW_SWITCHES,
)
from jaxlm.data.chat.messages import (
    BOOLEANS,
    ROLE_NAMES,
    TURN_FIELDS,
    Fields,
    from_json,
    has_value,
    how_to_ignore,
    is_message,
    loss_flags,
    normalized_fields,
    refuse_media,
    renamed,
    to_message,
    to_tools,
)
from jaxlm.data.records import DEPTH_LIMIT, BadRow, Record, empty_row, is_too_deep
from jaxlm.errors import InputError

MAX_MESSAGES = 2000  # the time to find the loss mask grows with the square of the number of messages
TOO_DEEP = f"the row has lists and objects nested over the limit of {DEPTH_LIMIT} deep"

_ROW_FIELDS = frozenset([*CHAT_FIELDS, *NEWER_CHAT_FIELDS])
_PAIRS: tuple[tuple[str, str], ...] = (("prompt", "completion"), ("instruction", "output"))
_LAYOUTS = (*((name,) for name in MESSAGE_FIELDS), _PAIRS[0], (*_PAIRS[1], "input", "history"))
_SWITCH = {"true": True, "1": True, "false": False, "0": False, "": False}
_RESERVED_VARIABLES = {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
_LISTED_MESSAGES = re.compile(rf"""\s*\[\s*\{{.*?["'](?:role|from)["']:\s*["']({"|".join(ROLE_NAMES)})["']""", re.S)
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
        row, variables = _fields(record.row, rename, version), {}
        if version > 1:
            for name, trains in loss_flags(row, ROW_SWITCHES, "the row").items():
                if not trains:
                    cause = f"its {name} is {row[name]!r}; if that field means something else, {how_to_ignore(name)}"
                    return BadRow(record.location, cause, "excluded")
            row, variables = _standard_row(row), _template_variables(row)
        messages, context = _messages(row, rename, version)
        _check_order(messages, has_inline_calls=version > 1)
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        weights = [message.pop("weight", 1) for message in messages]
        answers = answers[-1:] if _only_last(row) else answers
        trained = [number for number in answers if number >= context and weights[number]]
        if any(not (messages[number]["content"].strip() or "tool_calls" in messages[number]) for number in trained):
            return empty_row(record.location)
        tools = to_tools(row.get("tools"))
        if version > 1 and any(map(is_too_deep, (row, messages, tools, variables))):
            raise InputError(TOO_DEEP)
        return Conversation(record.location, messages, tools, trained, variables, version)
    except InputError as error:
        return BadRow(record.location, str(error))
    except RecursionError:
        return BadRow(record.location, TOO_DEEP)


def is_conversation(row: Any, rename: Mapping[str, str], version: int = READER_VERSION) -> bool:
    """Also true for a malformed conversation, so that it gets an error and is not read as text."""
    if version > 1 and is_message(row[0] if isinstance(row, list) and row else row):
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
    unused = {name for name in _message_field_names(row, rename) if name.strip().lower() not in TURN_FIELDS}
    if isinstance(row, dict):
        fields = normalized_fields(
            {rename.get(name, name): value for name, value in row.items() if value is not None}, _ROW_FIELDS
        )
        layout = next((names for names in _LAYOUTS if fields.keys() >= set(names[:2])), ())
        unread = {"rejected", *(name for names in _LAYOUTS for name in names)} - set(layout)
        used = _ROW_FIELDS - unread - _false_matches(fields)
        unused |= {name for name in row.keys() - used if name.strip().lower() not in used - row.keys()}
    return unused - rename.keys()


def _fields(row: Any, rename: Mapping[str, str], version: int) -> Fields:
    if version > 1 and isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise InputError("this source holds conversations, but the row has no fields")
    return normalized_fields(renamed(row, rename), _ROW_FIELDS) if version > 1 else renamed(row, rename)


def _standard_row(row: Fields) -> Fields:
    """Refuses media, token masks and preference pairs. Parses messages that are stored as JSON text."""
    refuse_media(row, "the row")
    for name in MASK_FIELDS:
        if name in row and re.match(r"\[[-\d]|\[(true|false)", str(row[name]), re.IGNORECASE):
            raise InputError(
                f"the row has a token mask in {name!r}, but jaxlm computes its own; mark turns with a weight of 0 or "
                f"1, and {how_to_ignore(name)}"
            )
    if has_value(row.get("chosen")) and not any(row.get(name) == row["chosen"] for name in MESSAGE_FIELDS):
        raise InputError(
            "the row is a preference pair, but jaxlm has no preference loss; to fine-tune on the chosen answers, "
            f"use --data.rename {_chosen_renaming(row)}"
        )
    changes = {"tools": row["functions"]} if "functions" in row and not row.get("tools") else {}
    if _first_role(row.get("prompt")):
        changes["prompt"] = from_json(row["prompt"], "the list of messages in 'prompt'")
    if _first_role(row.get("completion")) in (
        "assistant",
        "gpt",
        "model",
    ):  # other text is a dialogue that the model wrote
        changes["completion"] = from_json(row["completion"], "the list of messages in 'completion'")
    elif is_message(row.get("completion")):
        changes["completion"] = [row["completion"]]
    return row | changes


def _template_variables(row: Fields) -> Fields:
    variables = from_json(row.get("chat_template_kwargs") or {}, "the field 'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise InputError(f"the field 'chat_template_kwargs' holds {type(variables).__name__}, not an object")
    variables = renamed(variables, {})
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
    if is_message(row):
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
        messages, _ = _given_messages(_fields(row, rename, READER_VERSION))
    return {name for message in messages if isinstance(message, dict) for name in message}


def _has_documents(row: Fields) -> bool:
    """Whether `documents` is a list of objects, as `apply_chat_template` takes it."""
    documents = row.get("documents")
    return isinstance(documents, list) and {type(document) for document in documents} == {dict}


def _false_matches(row: Fields) -> set[str]:
    """Fields that have a known name, but a value that means something else, such as the label "math"."""
    names = set(MASK_FIELDS)  # `_standard_row` refuses a true mask
    names |= set() if _has_documents(row) else {"documents"}
    return names if str(row.get("label", "")).strip().lower() in ("", *BOOLEANS) else names | {"label"}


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
