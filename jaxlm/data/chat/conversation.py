"""The one step from a record, in any of the usual layouts, to a conversation."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxlm.config.sections import MESSAGE_FIELDS, READER_VERSION
from jaxlm.data.chat.dialects import (
    ROW_FIELDS,
    TURN_FIELDS,
    exclusion,
    folded,
    is_message,
    lookalikes,
    standard_message,
    standard_row,
    template_variables,
)
from jaxlm.data.chat.messages import Fields, check_order, from_json, message_fields, renamed, to_message, to_tools
from jaxlm.data.documents import EMPTY
from jaxlm.data.readers.json_rows import DEPTH_LIMIT, depth_of
from jaxlm.data.record import BadRow, Record
from jaxlm.data.tally import EXCLUDED
from jaxlm.errors import InputError

MAX_MESSAGES = 2000  # finding the turns takes time that grows with the square of their number
TOO_DEEP = f"the row nests lists and objects over the limit of {DEPTH_LIMIT} deep"
_PAIRS: tuple[tuple[str, str], ...] = (("prompt", "completion"), ("instruction", "output"))
_LAYOUTS = (*((name,) for name in MESSAGE_FIELDS), _PAIRS[0], (*_PAIRS[1], "input", "history"))
_SWITCH = {"true": True, "1": True, "false": False, "0": False, "": False}


class Conversation(NamedTuple):
    place: str
    messages: list[Fields]  # as chat templates take them
    tools: list[Fields] | None
    trained: list[int]  # the numbers, from 0, of the messages to learn
    variables: Fields  # for the template
    version: int  # `data.reader_version`

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @property
    def weight(self) -> int:
        """In characters, with an allowance for what a template adds."""
        return sum(len(message["content"]) + 64 for message in self.messages)


def is_conversation(row: Any, rename: Mapping[str, str], version: int = READER_VERSION) -> bool:
    """Or something that is meant for one, and is better refused as such than read as text."""
    if version > 1 and is_message(row[0] if isinstance(row, list) and row else row):
        return True
    if not isinstance(row, dict):
        return False
    names, pairs = {rename.get(name, name): value for name, value in row.items()}, _PAIRS
    if version > 1:
        names, pairs = folded(names, ROW_FIELDS), (*_PAIRS, ("chosen", "rejected"))
    has_messages = any(isinstance(names.get(name), list | dict | str) for name in MESSAGE_FIELDS)
    return has_messages or any(first in names and second in names for first, second in pairs)


def to_conversation(record: Record, rename: Mapping[str, str], version: int = READER_VERSION) -> Conversation | BadRow:
    try:
        row, variables = _fields(record.row, rename, version), {}
        if version > 1:
            if cause := exclusion(row):
                return BadRow(record.place, f"{EXCLUDED}: {cause}")
            row, variables = standard_row(row), template_variables(row)
        messages, context = _messages(row, rename, version)
        check_order(messages, has_inline_calls=version > 1)
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        weights = [message.pop("weight", 1) for message in messages]
        trained = [
            number for number in answers[-1 if _only_last(row) else 0 :] if number >= context and weights[number]
        ]
        if any(not (messages[number]["content"].strip() or "tool_calls" in messages[number]) for number in trained):
            return BadRow(record.place, EMPTY)
        tools = to_tools(row.get("tools"))
        if version > 1 and max(map(depth_of, (row, messages, tools, variables))) > DEPTH_LIMIT:
            raise InputError(TOO_DEEP)
        return Conversation(record.place, messages, tools, trained, variables, version)
    except InputError as error:
        return BadRow(record.place, str(error))
    except RecursionError:
        return BadRow(record.place, TOO_DEEP)


def field_names(row: Any, rename: Mapping[str, str]) -> set[str]:
    """Of a row and of its messages, before they are renamed."""
    return set(row if isinstance(row, dict) else ()) | _message_field_names(row, rename)


def unused_fields(row: Any, rename: Mapping[str, str]) -> set[str]:
    """Those of a row and of its messages that mean nothing here, under their own names."""
    unused = {name for name in _message_field_names(row, rename) if name.strip().lower() not in TURN_FIELDS}
    if isinstance(row, dict):
        fields = folded({rename.get(name, name): value for name, value in row.items() if value is not None}, ROW_FIELDS)
        layout = next((names for names in _LAYOUTS if fields.keys() >= set(names[:2])), ())
        unread = {"rejected", *(name for names in _LAYOUTS for name in names)} - set(layout)
        used = ROW_FIELDS - unread - lookalikes(fields)
        unused |= {name for name in row.keys() - used if name.strip().lower() not in used - row.keys()}
    return unused - rename.keys()


def _fields(row: Any, rename: Mapping[str, str], version: int) -> Fields:
    if version > 1 and isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise InputError("this source holds conversations, but the row has no fields")
    return folded(renamed(row, rename), ROW_FIELDS) if version > 1 else renamed(row, rename)


def _messages(row: Fields, rename: Mapping[str, str], version: int) -> tuple[list[Fields], int]:
    """As templates take them, and how many of them are only the prompt."""
    given, context = _given_messages(row)
    if system := row.get("system"):
        given, context = [{"role": "system", "content": system}, *given], context + 1
    if version > 1 and len(given) > MAX_MESSAGES:
        raise InputError(f"the row has {len(given):,} messages, over the limit of {MAX_MESSAGES:,}; divide it")
    messages = []
    for number, each in enumerate(given, 1):
        fields = message_fields(each, label := f"message {number}", rename)
        messages.append(to_message(standard_message(fields, label) if version > 1 else fields, label))
    if version > 1 and system and [(each["role"], each["content"]) for each in messages[1:2]] == [("system", system)]:
        return messages[1:], context - 1
    return messages, context


def _message_field_names(row: Any, rename: Mapping[str, str]) -> set[str]:
    messages: list[Any] = []
    with contextlib.suppress(InputError, RecursionError):
        messages, _ = _given_messages(_fields(row, rename, READER_VERSION))
    return {name for message in messages if isinstance(message, dict) for name in message}


def _given_messages(row: Fields) -> tuple[list[Any], int]:
    """The messages, and how many of them are only the prompt."""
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
    columns = messages.values() if isinstance(messages, dict) else ()  # TFDS turns a list of objects inside out
    if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
        return [dict(zip(messages, values, strict=True)) for values in zip(*columns, strict=True)]
    if not isinstance(messages, list):
        raise InputError(f"the field {name!r} holds {type(messages).__name__}, not a list of messages")
    return messages


def _turns(value: Any, role: str) -> list[Any]:
    """A prompt or a completion is one message's content, or messages."""
    is_messages = isinstance(value, list) and not any(isinstance(item, dict) and "type" in item for item in value)
    return value if is_messages else [{"role": role, "content": value}]


def _only_last(row: Fields) -> bool:
    if (switch := _SWITCH.get(str(row.get("only_last", "")).strip().lower())) is None:
        raise InputError(f"only_last must be true or false, not {row['only_last']!r}")
    return switch
