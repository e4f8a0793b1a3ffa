"""A source is one name in `data.train` or `data.valid`: files of text, of conversations or of tokens.

`find_source` lists the files and detects their kind. A source of text or conversations then parses its rows.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import re
import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from jaxlm.config.columns import (
    CHAT_FIELDS,
    IGNORE,
    MASK_FIELDS,
    NEWER_CHAT_FIELDS,
    SWITCH_FIELDS,
    TEXT_FIELDS,
    renaming,
)
from jaxlm.config.sections import READER_VERSION, Format, listed
from jaxlm.data.chat.conversation import Conversation, field_names, is_conversation, to_conversation, unused_fields
from jaxlm.data.files import File, OnRead
from jaxlm.data.listing import ALL, HELD_OUT, TOKEN_FILE, is_row_in, list_files, some_of
from jaxlm.data.pretokenized import TokenSource, find_token_source
from jaxlm.data.readers import read_records
from jaxlm.data.records import BadRow, Document, Kind, LongText, Record, Records, blocks_of, empty_row, text_problem
from jaxlm.errors import InputError, did_you_mean

log = logging.getLogger(__name__)

Row = TypeVar("Row")

_ROWS_PROBED = 1000
_FILES_PROBED = 16
_NAMES_LISTED = 50
_SPLIT_FIELD = "split"
_CONTROL_FIELDS = (*SWITCH_FIELDS, *MASK_FIELDS, "role")  # these can keep a row of text from training
_ROLES = ("system", "user", "human", "prompter", "assistant")
_NAME_THE_FIELDS = (
    "Set data.text_field to the field with the text. For conversations, use a separate source and map its fields, "
    "as in --data.rename question=prompt answer=completion"
)
_SUMMARIES: dict[Kind, tuple[str, str]] = {  # for one row, and for several
    "bad": ("bad row was skipped", "bad rows were skipped"),
    "empty": ("empty row was skipped", "empty rows were skipped"),
    "excluded": ("row is excluded from training", "rows are excluded from training"),
    "target-less": (
        "conversation has no assistant tokens to train on",
        "conversations have no assistant tokens to train on",
    ),
    "dropped": ("conversation was dropped as too long", "conversations were dropped as too long"),
    "truncated": ("conversation was truncated", "conversations were truncated"),
    "incomplete": (
        "conversation loses content in the chat template",
        "conversations lose content in the chat template",
    ),
    "untemplated": (
        "row is plain text, and gets no chat template",
        "rows are plain text, and get no chat template",
    ),
}
_EXAMPLES = 5  # kept of each kind


@dataclass
class ReadStats:
    """What reading a source found. Cache manifests store it, under these field names."""

    characters: int = 0
    rows: Counter[Kind] = dataclasses.field(default_factory=Counter)
    examples: dict[Kind, list[str]] = dataclasses.field(default_factory=dict)  # the first rows, with their causes
    special_ids: set[int] = dataclasses.field(default_factory=set)  # the special tokens that conversations use

    def add(self, row: BadRow) -> None:
        self.rows[row.kind] += 1
        if self.rows[row.kind] <= _EXAMPLES:
            self.examples.setdefault(row.kind, []).append(str(row))

    def good_rows(self, rows: Iterable[Row | BadRow]) -> Iterator[Row]:
        """Yields the good rows, and counts the others."""
        for row in rows:
            if isinstance(row, BadRow):
                self.add(row)
            else:
                yield row

    def summary(self, kind: Kind) -> str:
        """For example, "40 conversations have no assistant tokens to train on"."""
        return f"{self.rows[kind]:,} {_SUMMARIES[kind][self.rows[kind] != 1]}"

    def warn(self, source: str) -> None:
        """Logs a warning for each kind of row that does not train in full, except empty ones."""
        for kind in self.rows:
            if kind == "bad":
                log.warning(f"{source}: {self.summary(kind)}; `jaxlm prepare --check` lists all bad rows")
            elif kind != "empty":
                log.warning(f"{source}: {self.summary(kind)}, such as {self.examples[kind][0]}")

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"special_ids": sorted(self.special_ids)}

    @classmethod
    def from_json(cls, parts: Iterable[dict[str, Any]]) -> "ReadStats":
        """Adds up several results of `to_json`."""
        total = cls()
        for part in parts:
            total.characters += part["characters"]
            total.rows.update(part["rows"])
            total.special_ids.update(part["special_ids"])
            for kind, examples in part["examples"].items():
                total.examples[kind] = [*total.examples.get(kind, []), *examples][:_EXAMPLES]
        return total


@dataclass(frozen=True)
class RecordSource(ABC, Generic[Row]):
    """Files whose records are parsed into rows: documents or conversations."""

    name: str
    files: Sequence[File]
    fields: Sequence[str]
    skips_bad_rows: bool
    format: Format
    version: int  # `data.reader_version`
    rename: Mapping[str, str]
    split: str  # the split to keep, of rows that have a `split` field

    def rows(self, files: Iterable[File], on_read: OnRead | None = None) -> Iterator[Row | BadRow]:
        """Yields the rows of `files`, with a `BadRow` for each skipped one. Raises at one that may not be skipped."""
        for file in files:
            for record in self._records(file, on_read):
                row = record if isinstance(record, BadRow) else self._of_other_split(record) or self._parse(record)
                yield self.skip_or_raise(row) if isinstance(row, BadRow) else row

    def peek(self, files: Iterable[File], columns: Sequence[str], limit: int | None = None) -> Iterator[Record]:
        """Yields the good ones of the first `limit` records. Stops quietly at an error, which `rows` reports later.

        A columnar format reads only `columns`, or all columns if that is empty.
        """
        records = (record for file in files for record in read_records(file, columns, None, self.format, self.version))
        with contextlib.suppress(InputError):
            yield from (record for record in itertools.islice(records, limit) if isinstance(record, Record))

    def skip_or_raise(self, row: BadRow) -> BadRow:
        if row.kind == "bad" and not self.skips_bad_rows:
            raise InputError(f"{row}\n`jaxlm prepare --check` lists all bad rows, and --data.bad_rows skip skips them")
        return row

    def unused_fields(self) -> list[str]:
        """The fields that training ignores, in the first rows of a sample of the files."""
        sample = self.files[:: -(-len(self.files) // _FILES_PROBED)]
        rows = (record.row for file in sample for record in self.peek([file], (), _ROWS_PROBED))
        unused = {name for row in rows if isinstance(row, dict | list) for name in self._unused(row)}
        return sorted(name for name in unused if self.split == ALL or name.lower() != _SPLIT_FIELD)

    def has_rows_of_split(self) -> bool:
        return not all(map(self._of_other_split, self.peek(self.files, self._columns)))

    def names_splits(self, file: File) -> bool:
        """Whether the file's rows are selected by their `split` field."""
        first = next(self.peek([file], self._columns, 1), None)
        return bool(first and self.split != ALL and self._control_field(first.row, _SPLIT_FIELD))

    @property
    def _columns(self) -> Sequence[str]:
        return self.fields if self.split == ALL else (*self.fields, _SPLIT_FIELD)

    def _records(self, file: File, on_read: OnRead | None) -> Records:
        """Reads all columns if the wanted ones are missing, so that the error can list those that exist."""
        records = read_records(file, self._columns, on_read, self.format, self.version)
        first = list(itertools.islice(records, 1))
        row = first[0].row if first and isinstance(first[0], Record) else None
        if isinstance(row, dict) and row and row.keys() <= set(self._columns) - set(self.fields):
            return read_records(file, (), None, self.format, self.version)
        return itertools.chain(first, records)

    def _of_other_split(self, record: Record) -> BadRow | None:
        if self.split == ALL:
            return None
        own = self._control_field(record.row, _SPLIT_FIELD)
        if is_row_in(own := own if isinstance(own, str) else "", self.split):
            return None
        cause = f"its split is {own!r}" if own else "it has no split"
        return BadRow(record.location, f"{cause}; end the source's name in #SPLIT or #all to read it", "excluded")

    def _control_field(self, row: Any, field: str) -> Any:
        """The value of `field` or `Field`, unless `data.rename` gives it another meaning."""
        if not isinstance(row, dict):
            return None
        name = field if field in row else field.title()
        return row[name] if name in row and self.rename.keys().isdisjoint((field, name)) else None

    @abstractmethod
    def _parse(self, record: Record) -> Row | BadRow: ...

    @abstractmethod
    def _unused(self, row: Any) -> set[str]: ...


@dataclass(frozen=True)
class TextSource(RecordSource[Document]):
    def documents(self, stats: ReadStats | None = None) -> Iterator[str]:
        """Yields each whole document. Skipped rows are counted in `stats`."""
        return ("".join(blocks_of(row)) for row in (stats or ReadStats()).good_rows(self.rows(self.files)))

    @property
    def _columns(self) -> Sequence[str]:
        return super()._columns if self.version == 1 else (*super()._columns, *_CONTROL_FIELDS)

    def _parse(self, record: Record) -> Document | BadRow:
        if self.version > 1 and isinstance(record.row, dict) and not record.row.keys().isdisjoint(_CONTROL_FIELDS):
            for field in _CONTROL_FIELDS:
                if field not in self.fields and (skipped := self._check_control_field(record, field)):
                    return skipped
        return _to_document(record, self.fields)

    def _check_control_field(self, record: Record, field: str) -> BadRow | None:
        value, fix = self._control_field(record.row, field), f"--data.rename {field}={IGNORE} trains on all of its text"
        if field == "role":
            if self.fields == TEXT_FIELDS and str(value).lower() in _ROLES:
                cause = "the row is one message; list each conversation's messages in one row"
                return BadRow(record.location, f"{cause}; {fix}")
        elif isinstance(value, list):
            if (-100 if field == "labels" else 0) in value:
                cause = f"the field {field!r} masks some tokens, but only conversations have a loss mask"
                return BadRow(record.location, f"{cause}; {fix}")
        elif field in SWITCH_FIELDS and str(value).strip().lower() in ("false", "0", "0.0"):
            return BadRow(record.location, f"its {field} is {value}; {fix}", "excluded")
        return None

    def _unused(self, row: Any) -> set[str]:
        if isinstance(row, list):
            return set()
        spellings = {name.lower(): name for name in row}  # a CSV header can have any case
        used = (name if name in row else spellings[name.lower()] for name in self.fields if name.lower() in spellings)
        return set(row) - {next(used, None)}


@dataclass(frozen=True)
class ChatSource(RecordSource[Conversation]):
    def field_names(self, columns: Sequence[str]) -> Iterator[set[str]]:
        """Yields the field names of each row and its messages. `columns` is as for `peek`."""
        rows = (record.row for file in self.files for record in self.peek([file], columns))
        return (field_names(row, self.rename) for row in rows if isinstance(row, dict | list))

    def _parse(self, record: Record) -> Conversation | BadRow:
        return to_conversation(record, self.rename, self.version)

    def _unused(self, row: Any) -> set[str]:
        return unused_fields(row, self.rename)


Source = TextSource | ChatSource | TokenSource


def find_source(
    name: str,
    text_field: str | Sequence[str] = TEXT_FIELDS,
    skips_bad_rows: bool = False,
    rename: Sequence[str] = (),
    format: Format = "auto",
    version: int = READER_VERSION,
    held_out: bool = False,
    needs_good_row: bool = True,
    read_as: Callable[[Source], Source] = lambda source: source,
) -> Source:
    """Lists the source's files, and reads up to its first good row.

    A dataset with splits gives its training split, or with `held_out` its validation split. `read_as` may change
    how its rows are parsed.
    """
    files, split = list_files(name, format, version, held_out)
    not_tokens = [file for file in files if not TOKEN_FILE.search(file.name)]
    if not not_tokens:
        return read_as(find_token_source(name, files, version))
    if len(not_tokens) < len(files):
        raise InputError(f"{name} has both token files and text, such as {not_tokens[0].name}; use a glob to choose")
    text = TextSource(name, files, listed(text_field), skips_bad_rows, format, version, renaming(rename), split)
    if split == HELD_OUT and not text.has_rows_of_split():  # as a folder with only a training split is read whole
        text = replace(text, split=ALL)
    source = read_as(as_conversations(text) if _holds_conversations(text) else text)
    if needs_good_row and not isinstance(source, TokenSource):
        _require_good_row(source)
    return source


def _require_good_row(source: TextSource | ChatSource) -> None:
    name, stats = source.name, ReadStats()
    for row in source.rows(source.files):
        if not isinstance(row, BadRow):
            return
        stats.add(row)
        if stats.rows["bad"] == _ROWS_PROBED:
            break
    if stats.rows["bad"]:
        raise InputError(f"{stats.examples['bad'][0]}\n{name} starts with only bad rows")
    if stats.rows["excluded"]:
        raise InputError(f"every row of {name} is excluded from training, such as {stats.examples['excluded'][0]}")
    cause = f": the text is blank in all {stats.rows['empty']:,} of its rows" if stats.rows["empty"] > 1 else ""
    raise InputError(f"{name} is empty{cause}")


def as_conversations(text: TextSource) -> ChatSource:
    fields = (*CHAT_FIELDS, *text.rename, *(NEWER_CHAT_FIELDS if text.version > 1 else ()))
    return ChatSource(**vars(replace(text, fields=fields)))


def unused_renames(setting: str, sources: Iterable[Source]) -> Iterator[str]:
    """Yields a message for each renamed field that no conversation has. Stops reading once it has seen them all."""
    chats = [source for source in sources if isinstance(source, ChatSource)]
    unseen = {theirs for chat in chats for theirs, ours in chat.rename.items() if ours != IGNORE}
    for rows in itertools.zip_longest(*(chat.field_names(chat.fields) for chat in chats), fillvalue=set[str]()):
        if not (unseen := unseen.difference(*rows)):
            return
    found = sorted({name for chat in chats for name in next(chat.field_names(()), ())})
    for name in sorted(unseen):
        hint = did_you_mean(name, found) or f"; found {', '.join(map(repr, found))}"
        yield f"{setting} names the field {name!r}, which no row or message has{hint}"


def _holds_conversations(text: TextSource) -> bool:
    """The first row that is text or a conversation decides. A row that is both is text only if its field was named."""
    for _, row in text.peek(text.files, (*text.fields, *as_conversations(text).fields), _ROWS_PROBED):
        if not isinstance(row, dict):
            has_text = text.version == 1 or not isinstance(row, list)
        elif has_text := any(name in row for name in text.fields):  # then it is not a preference pair
            row = {name: value for name, value in row.items() if name != "rejected" or name in text.rename}
        if is_conversation(row, text.rename, text.version) and (text.fields == TEXT_FIELDS or not has_text):
            return True
        if has_text:
            break
    return False


def _to_document(record: Record, fields: Sequence[str]) -> Document | BadRow:
    """The text in the first of `fields` that the record has."""
    if isinstance(record.row, LongText):
        return record.row
    text, field = record.row, None
    if isinstance(record.row, dict):
        for field in fields:
            if field in record.row:
                break
        else:
            wanted, found = " or ".join(map(repr, fields)), some_of(map(repr, record.row), _NAMES_LISTED)
            return BadRow(record.location, f"no field {wanted}; found {found or 'no fields'}. {_advice(record.row)}")
        text = record.row[field]
    if isinstance(text, bytes):
        text = text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        holder = "the row" if field is None else f"the field {field!r}"
        cause = f"{holder} holds {'null' if text is None else type(text).__name__}, not text"
        fix = "if it holds all the rows, save them as JSON lines, or as an array of objects in a .json file"
        return BadRow(record.location, f"{cause}; {fix}" if isinstance(text, list | dict) else cause)
    if problem := text_problem(text):
        return BadRow(record.location, problem)
    return text if text and not text.isspace() else empty_row(record.location)


def _advice(row: dict[str, Any]) -> str:
    """The fix for a row without text. The row may be a whole file, such as `{"data": [...]}` or `{"id": {...}}`."""
    for name, value in row.items():
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, dict) and {"role", "from"} & first.keys():
            if "reject" not in name and re.search("'(assistant|gpt)'", str(value[-1])):
                return f"If {name!r} holds its messages, add --data.rename {shlex.quote(f'{name}=messages')}"
        elif name == "segments" and isinstance(first, dict) and "label" in first:
            return (
                "Axolotl's segments are not supported; give the masked text as 'prompt', and the rest as 'completion'"
            )
        elif isinstance(first, dict) or (isinstance(first, str) and len(row) == 1):
            command = shlex.join(["jq", "-c", f".[{json.dumps(name)}][]"])
            return f"If the rows are the list in {name!r}, `{command}` writes them as JSON lines. {_NAME_THE_FIELDS}"
    if row and all(isinstance(value, dict) for value in row.values()):
        return f"If each of these is a row, `jq -c '.[]'` writes them as JSON lines. {_NAME_THE_FIELDS}"
    return _NAME_THE_FIELDS
