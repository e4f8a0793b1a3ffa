"""Parsing a record for post-training: a preference `Pair` for DPO, or a `Prompt` with its columns for GRPO.

As in TRL, a `prompt` that is text is used as it is, and messages go through the chat template. A `question`, an
`instruction` or the like is a user's message. With `templates_text`, so is a `prompt`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.config.columns import IGNORE, MEDIA_FIELDS, MESSAGE_FIELDS, QUESTION_FIELDS, SWITCH_FIELDS
from jaxlm.data.chat.conversation import (
    TOO_DEEP,
    Conversation,
    Fields,
    as_messages,
    conversation_of,
    from_json,
    normalized_fields,
    plain,
    role_of,
    row_fields,
)
from jaxlm.data.records import BadRow, Record, empty_row, is_too_deep, text_problem
from jaxlm.errors import InputError

_ANSWERS = ("chosen", "rejected")
_ANY_CASE = ("prompt", "answer", *QUESTION_FIELDS)
_NEED_A_TEMPLATE = ("system", "tools", "functions", "chat_template_kwargs")
_SETTINGS = (*_NEED_A_TEMPLATE, "documents", "only_last", *MEDIA_FIELDS)


class Pair(NamedTuple):
    """Two answers to one prompt. Each is whole: a conversation, or a text that starts with `prompt`."""

    location: str
    chosen: Conversation | str
    rejected: Conversation | str
    prompt: str = ""

    @property
    def text(self) -> str:
        return "\n".join(map(_text_of, (self.chosen, self.rejected)))

    @property
    def size(self) -> int:
        return len(self.text) + 64


class Prompt(NamedTuple):
    location: str
    prompt: Conversation | str
    columns: str  # what the reward functions get of the row, as a JSON object. `prompt` is text or messages

    @property
    def text(self) -> str:
        return _text_of(self.prompt)

    @property
    def size(self) -> int:
        return len(self.text) + len(self.columns) + 64


def to_pair(record: Record, rename: Mapping[str, str], version: int, templates_text: bool) -> Pair | BadRow:
    try:
        row = _fields(record, rename, version, "a preference pair")
        if not row.keys() >= set(_ANSWERS):
            raise InputError(
                f"objective.name=dpo needs the fields 'chosen' and 'rejected'; found {_listed(row)}. "
                "Map other names with data.rename, as in better=chosen worse=rejected"
            )
        if refused := _refused(record.location, row, version, SWITCH_FIELDS):
            return refused
        answers: list[Any] = [as_messages(row[name], name) for name in _ANSWERS]
        if sum(isinstance(each, str) for each in answers) == 1:  # an answer may be text that only looks like JSON
            answers = [row[name] for name in _ANSWERS]
        if isinstance(answers[0], str) != isinstance(answers[1], str):
            raise InputError("'chosen' and 'rejected' must both be text, or both be messages")
        is_whole = isinstance(answers[0], list) and any(
            role_of(each[0], rename) != "assistant" for each in answers if each
        )
        if is_whole:
            prompt: Any = _system_message(row, answers[0], rename)
        elif any(_is_blank(row[name]) for name in _prompt_fields(row)[:1]):
            return empty_row(record.location)
        else:
            prompt = _prompt_of(row, templates_text or isinstance(answers[0], list))
        if isinstance(answers[0], str) and not isinstance(prompt, list):
            return _text_pair(record.location, row, prompt, templates_text)
        sides = [_with_settings(row, prompt=prompt or [], completion=answer) for answer in answers]
        return _chat_pair([conversation_of(record.location, side, rename, version) for side in sides], is_whole)
    except (InputError, RecursionError) as error:
        return BadRow(record.location, str(error) if isinstance(error, InputError) else TOO_DEEP)


def to_prompt(record: Record, rename: Mapping[str, str], version: int, templates_text: bool) -> Prompt | BadRow:
    try:
        row = _fields(record, rename, version, "a prompt")
        if (prompt := _prompt_of(row, templates_text)) is None:
            raise InputError(
                f"objective.name=grpo needs a field 'prompt' or 'question'; found {_listed(row)}. "
                "Map another name with data.rename, as in task=question"
            )
        if refused := _refused(record.location, row, version):
            return refused
        parsed: Any = prompt
        if isinstance(prompt, str):
            _check_plain_text(row)
        else:
            # The answer is a stand-in, which makes the order of the messages that of a finished conversation.
            if prompt and role_of(prompt[-1], rename) == "assistant":
                raise InputError(
                    "the prompt ends with the assistant's message; remove that, or move it to a column of its own"
                )
            fields = _with_settings(row, prompt=prompt, completion="?")
            if isinstance(parsed := conversation_of(record.location, fields, rename, version), BadRow):
                return parsed
            parsed = parsed._replace(messages=parsed.messages[:-1], trained=[])
        if not _text_of(parsed).strip():
            return empty_row(record.location)
        # Reward functions get a prompt in the form that the data has it in.
        given = as_messages(next(row[name] for name in _prompt_fields(row)), "prompt")
        if not isinstance(parsed, str):
            given = parsed.messages[-1]["content"] if isinstance(given, str) else parsed.messages
        columns = _columns(record.row, rename) | {"prompt": given}
        stored = json.dumps(columns, ensure_ascii=False, sort_keys=True, default=str)
        if problem := text_problem(stored):
            raise InputError(problem)
        return Prompt(record.location, parsed, stored)
    except (InputError, RecursionError) as error:
        return BadRow(record.location, str(error) if isinstance(error, InputError) else TOO_DEEP)


def shared_length(*sequences: Any) -> int:
    """The length of their common prefix."""
    differences = (at for at, items in enumerate(zip(*sequences, strict=False)) if items.count(items[0]) < len(items))
    return next(differences, min(map(len, sequences)))


def _fields(record: Record, rename: Mapping[str, str], version: int, wanted: str) -> Fields:
    if not isinstance(record.row, dict):
        raise InputError(f"the row has no fields, so it is not {wanted}; give JSON lines, CSV or Parquet")
    if is_too_deep(record.row):
        raise InputError(TOO_DEEP)
    return normalized_fields(row_fields(record.row, rename, version), _ANY_CASE)


def _prompt_fields(row: Fields) -> list[str]:
    """Those that could hold the prompt, the likeliest first."""
    names = [name for name in ("prompt", *MESSAGE_FIELDS, *QUESTION_FIELDS) if name in row]
    return sorted(names + ["input"] * bool(row.get("input")), key=lambda name: _is_blank(row[name]))


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _system_message(row: Fields, whole: list[Any], rename: Mapping[str, str]) -> list[Any]:
    """A whole conversation repeats the row's `prompt`, though perhaps not its system message."""
    prompt = as_messages(row["prompt"], "prompt") if isinstance(row.get("prompt"), str | list) else ""
    starts = [role_of(each[0], rename) for each in (prompt, whole) if each and isinstance(each, list)]
    return list(prompt[:1]) if starts == ["system", "user"] else []


def _prompt_of(row: Fields, as_chat: bool) -> str | list[Any] | None:
    """The row's prompt as text or as messages, or None if it has none."""
    if not (name := next(iter(_prompt_fields(row)), None)):
        return None
    prompt = as_messages(from_json(row[name], f"the field {name!r}") if name in MESSAGE_FIELDS else row[name], name)
    if isinstance(prompt, list) or not (as_chat or name != "prompt"):
        return prompt
    if name == "instruction" and (row.get("input") or row.get("history")):
        alpaca = {field: row[field] for field in (name, "input", "history") if field in row}
        if isinstance(whole := conversation_of("", alpaca | {"output": "?"}, {}), BadRow):
            raise InputError(whole.cause)
        return whole.messages[:-1]
    return [{"role": "user", "content": prompt}]


def _check_plain_text(row: Fields) -> None:
    if name := next(filter(row.get, _NEED_A_TEMPLATE), None):
        raise InputError(
            f"the row has {name!r}, which needs a chat template, but its prompt is plain text; "
            "make it a user's message with --data.rename prompt=question"
        )


def _with_settings(row: Fields, **content: Any) -> Fields:
    """A row of chat data with other content. It keeps the system prompt, the tools and the like."""
    return {name: value for name, value in row.items() if name in _SETTINGS} | content


def _refused(location: str, row: Fields, version: int, switches: Sequence[str] = ()) -> BadRow | None:
    """Whether the row has media, or one of `switches` excludes it, as it would a conversation."""
    fields = _with_settings(row, prompt="?", completion="?") | {name: row[name] for name in switches if name in row}
    return found if isinstance(found := conversation_of(location, fields, {}, version), BadRow) else None


def _text_pair(location: str, row: Fields, prompt: str | None, templates_text: bool) -> Pair | BadRow:
    chosen, rejected = row["chosen"], row["rejected"]
    _check_plain_text(row)
    if problem := text_problem(f"{prompt}{chosen}{rejected}"):
        raise InputError(problem)
    if _is_blank(chosen) or _is_blank(rejected):
        return empty_row(location)
    if chosen == rejected:
        return _tie(location)
    if prompt is not None:
        return Pair(location, prompt + chosen, prompt + rejected, prompt)
    shared = chosen[: shared_length(chosen, rejected)]
    if templates_text or not shared.strip():
        why = "to give the chat template" if templates_text else "and its two answers do not start with one"
        raise InputError(f"the row has no 'prompt' or 'question' {why}; found {_listed(row)}. Map it with data.rename")
    return Pair(location, chosen, rejected, shared.removesuffix(" "))  # a space belongs to the word after it


def _chat_pair(parsed: Sequence[Any], is_whole: bool) -> Pair | BadRow:
    """Of two whole conversations, the messages that both start with are the prompt."""
    for name, side in zip(_ANSWERS, parsed, strict=True):
        if isinstance(side, BadRow):
            return side._replace(cause=f"with {name!r}, {side.cause}") if side.kind == "bad" else side
    chosen, rejected = parsed
    if chosen.messages == rejected.messages:
        return _tie(chosen.location)
    shared = shared_length(chosen.messages, rejected.messages) if is_whole else 0
    sides = [side._replace(trained=[at for at in side.trained if at >= shared]) for side in (chosen, rejected)]
    if is_whole and not all(side.trained[:1] == [shared] for side in sides):
        raise InputError(
            f"'chosen' and 'rejected' must be the same up to an answer of the assistant, but they part at message "
            f"{shared + 1}, which is not one in both"
        )
    return Pair(chosen.location, sides[0], sides[1])


def _columns(row: Fields, rename: Mapping[str, str]) -> Fields:
    """The row's fields under their new names. A null stays, since a reward function may name that column."""
    kept = normalized_fields({name: x for name, x in row.items() if name and name not in rename}, _ANY_CASE)
    moved = {rename[name]: x for name, x in row.items() if rename.get(name, IGNORE) != IGNORE}
    return plain(kept | moved)


def _tie(location: str) -> BadRow:
    return BadRow(location, "its chosen and rejected answers are the same", "excluded")


def _text_of(content: Conversation | str) -> str:
    return content if isinstance(content, str) else content.text


def _listed(row: Fields) -> str:
    return ", ".join(map(repr, row)) or "no fields"
