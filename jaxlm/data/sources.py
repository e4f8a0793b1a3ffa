"""What the name of a source stands for: files of text, of conversations or of tokens."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from jaxlm.config.sections import (
    CHAT_FIELDS,
    IGNORE,
    MASK_FIELDS,
    NEWER_CHAT_FIELDS,
    READER_VERSION,
    SWITCH_FIELDS,
    TEXT_FIELDS,
    Format,
    listed,
    renaming,
)
from jaxlm.data.chat.conversation import Conversation, field_names, is_conversation, to_conversation, unused_fields
from jaxlm.data.documents import EMPTY, Document, blocks_of, to_document
from jaxlm.data.files import File, OnRead
from jaxlm.data.listing import TOKEN_FILE, Lister
from jaxlm.data.readers import read_records
from jaxlm.data.record import BadRow, Record, Records
from jaxlm.data.splits import ALL, HELD_OUT, is_row_in
from jaxlm.data.store import TokenSource, find_token_source
from jaxlm.data.tally import EXCLUDED, Tally
from jaxlm.errors import InputError, did_you_mean

_ROWS_PROBED = 1000
_FILES_PROBED = 16
_SPLIT_FIELD = "split"
_TEXT_MARKS = (*SWITCH_FIELDS, *MASK_FIELDS, "role")
_ROLES = ("system", "user", "human", "prompter", "assistant")

Row = TypeVar("Row")


@dataclass(frozen=True)
class RecordSource(ABC, Generic[Row]):
    name: str
    files: Sequence[File]
    fields: Sequence[str]
    skips_bad_rows: bool
    format: Format
    version: int  # `data.reader_version`
    rename: Mapping[str, str]
    split: str  # wanted of rows that name their own

    def rows(self, files: Iterable[File], on_read: OnRead | None = None) -> Iterator[Row | BadRow]:
        """The rows of some of the files, and those that are left out. Stops at one that may not be."""
        for file in files:
            for record in self._records_to_parse(file, on_read):
                row = record if isinstance(record, BadRow) else self._of_other_split(record) or self._parse(record)
                yield self.passed_over(row) if isinstance(row, BadRow) else row

    def records(self, files: Iterable[File], columns: Sequence[str], on_read: OnRead | None = None) -> Records:
        """A format with columns gives only `columns`, or with none, all."""
        for file in files:
            yield from read_records(file, columns, on_read, self.format, self.version)

    def passed_over(self, row: BadRow) -> BadRow:
        """Raises unless the row may be left out."""
        if is_fault(row) and not self.skips_bad_rows:
            raise InputError(f"{row}\n`jaxlm prepare --check` lists all bad rows; data.bad_rows can skip them")
        return row

    def unused_fields(self) -> list[str]:
        """Of the first rows of some files from all over the source."""
        unused: set[str] = set()
        for file in self.files[:: -(-len(self.files) // _FILES_PROBED)]:
            with contextlib.suppress(InputError):  # in a column that is not read
                for record in itertools.islice(self.records([file], ()), _ROWS_PROBED):
                    unused |= self._unused(record.row) if isinstance(record, Record) else set()
        return sorted(name for name in unused if self.split == ALL or name.lower() != _SPLIT_FIELD)

    def has_rows_of_split(self) -> bool:
        with contextlib.suppress(InputError):  # it is met again, when the rows are read
            records = self.records(self.files, self._columns)
            return any(isinstance(record, Record) and not self._of_other_split(record) for record in records)
        return True

    def names_splits(self, file: File) -> bool:
        """Whether its rows are chosen by a field that names their split."""
        first = next(self.records([file], self._columns), None)
        return self.split != ALL and isinstance(first, Record) and bool(self._mark(first.row, _SPLIT_FIELD))

    @property
    def _columns(self) -> Sequence[str]:
        return self.fields if self.split == ALL else (*self.fields, _SPLIT_FIELD)

    def _records_to_parse(self, file: File, on_read: OnRead | None) -> Records:
        """With all columns if the wanted ones are missing, so that the message can list those that are there."""
        records = self.records([file], self._columns, on_read)
        first = list(itertools.islice(records, 1))
        row = first[0].row if first and isinstance(first[0], Record) else None
        if isinstance(row, dict) and row and row.keys() <= set(self._columns) - set(self.fields):
            return self.records([file], ())
        return itertools.chain(first, records)

    def _of_other_split(self, record: Record) -> BadRow | None:
        if self.split == ALL:
            return None
        own = self._mark(record.row, _SPLIT_FIELD)
        if is_row_in(own := own if isinstance(own, str) else "", self.split):
            return None
        cause = f"its split is {own!r}" if own else "it names no split"
        return BadRow(record.place, f"{EXCLUDED}: {cause}; a source that ends in #SPLIT reads that split, or #all")

    def _mark(self, row: Any, field: str) -> Any:
        name = field if isinstance(row, dict) and field in row else field.title()
        return row.get(name) if isinstance(row, dict) and self.rename.keys().isdisjoint((field, name)) else None

    @abstractmethod
    def _parse(self, record: Record) -> Row | BadRow: ...

    @abstractmethod
    def _unused(self, row: Any) -> set[str]: ...


@dataclass(frozen=True)
class TextSource(RecordSource[Document]):
    def documents(self, tally: Tally | None = None) -> Iterator[str]:
        """Each document, whole. Rows that are left out go to `tally`."""
        return ("".join(blocks_of(row)) for row in (tally or Tally()).good(self.rows(self.files)))

    @property
    def _columns(self) -> Sequence[str]:
        return super()._columns if self.version == 1 else (*super()._columns, *_TEXT_MARKS)

    def _parse(self, record: Record) -> Document | BadRow:
        if self.version > 1 and isinstance(record.row, dict) and not record.row.keys().isdisjoint(_TEXT_MARKS):
            for field in _TEXT_MARKS:
                if field not in self.fields and (cause := self._objection(field, self._mark(record.row, field))):
                    return BadRow(record.place, f"{cause}; --data.rename {field}={IGNORE} trains on all of its text")
        return to_document(record, self.fields)

    def _objection(self, field: str, value: Any) -> str | None:
        """Why a row with this field does not train as text."""
        if field == "role":
            is_message = self.fields == TEXT_FIELDS and str(value).lower() in _ROLES
            return "the row is one message; list each conversation's messages in one row" if is_message else None
        if isinstance(value, list):
            hides_tokens = (-100 if field == "labels" else 0) in value
            return f"the field {field!r} masks some tokens, which only conversations can" if hides_tokens else None
        is_off = field in SWITCH_FIELDS and str(value).strip().lower() in ("false", "0", "0.0")
        return f"{EXCLUDED}: its {field} is {value}" if is_off else None

    def _unused(self, row: Any) -> set[str]:
        spellings = {name.lower(): name for name in row} if isinstance(row, dict) else {}  # of a CSV file's heading
        names = (
            field if field in row else spellings[field.lower()] for field in self.fields if field.lower() in spellings
        )
        return set(row) - {next(names, None)} if spellings else set()


@dataclass(frozen=True)
class ChatSource(RecordSource[Conversation]):
    def field_names(self, columns: Sequence[str]) -> Iterator[set[str]]:
        """Those of each row and its messages. A format with columns gives only `columns`, or with none, all."""
        for file in self.files:
            with contextlib.suppress(InputError):  # it is met again, when the rows are read
                for record in self.records([file], columns):
                    if isinstance(record, Record) and isinstance(record.row, dict | list):
                        yield field_names(record.row, self.rename)

    def _parse(self, record: Record) -> Conversation | BadRow:
        return to_conversation(record, self.rename, self.version)

    def _unused(self, row: Any) -> set[str]:
        return unused_fields(row, self.rename) if isinstance(row, dict | list) else set()


Source = TextSource | ChatSource | TokenSource


def is_fault(row: BadRow) -> bool:
    """Rows that are empty, or marked as not to be trained, are left out without one."""
    return row.cause != EMPTY and not row.cause.startswith(EXCLUDED)


def find_source(
    name: str,
    text_field: str | Sequence[str] = TEXT_FIELDS,
    skips_bad_rows: bool = False,
    rename: Sequence[str] = (),
    format: Format = "auto",
    version: int = READER_VERSION,
    held_out: bool = False,
) -> Source:
    """Finds the files, and reads no more than shows that they hold something.

    Of a data set with splits, it is the training split, or with `held_out` the one for validation.
    """
    source = locate_source(name, text_field, skips_bad_rows, rename, format, version, held_out)
    if isinstance(source, TokenSource):
        return source
    faults, excluded = [], None
    for row in source.rows(source.files):
        if not isinstance(row, BadRow):
            return source
        if is_fault(row):
            faults.append(row)
        elif row.cause != EMPTY:
            excluded = excluded or row
        if len(faults) == _ROWS_PROBED:
            break
    if faults:
        raise InputError(f"{faults[0]}\n{name} starts with nothing but bad rows")
    raise InputError(f"every row of {name} is left out, such as {excluded}" if excluded else f"{name} is empty")


def locate_source(
    name: str,
    text_field: str | Sequence[str],
    skips_bad_rows: bool,
    rename: Sequence[str],
    format: Format,
    version: int,
    held_out: bool = False,
) -> Source:
    """`find_source`, which is content with files that hold nothing of use."""
    files, split = Lister(format, version, held_out)(name)
    text = [file for file in files if not TOKEN_FILE.search(file.name)]
    if not text:
        return find_token_source(name, files, version)
    if len(text) < len(files):
        raise InputError(f"{name} holds both token files and text, such as {text[0].name}; choose with a glob")
    source = TextSource(name, files, listed(text_field), skips_bad_rows, format, version, renaming(rename), split)
    if split == HELD_OUT and not source.has_rows_of_split():  # as a folder with only a training split is read whole
        source = replace(source, split=ALL)
    return as_conversations(source) if _holds_conversations(source) else source


def as_conversations(text: TextSource) -> ChatSource:
    fields = (*CHAT_FIELDS, *text.rename, *(NEWER_CHAT_FIELDS if text.version > 1 else ()))
    return ChatSource(**vars(replace(text, fields=fields)))


def unused_renames(setting: str, sources: Iterable[Source]) -> Iterator[str]:
    """A problem for each renamed field that no conversation has. Reads only until it has seen them all."""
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
    """The first row that is either decides. One that is both is a conversation, unless its text field was named."""
    records = text.records(text.files, (*text.fields, *as_conversations(text).fields))
    with contextlib.suppress(InputError):  # it is met again, when the rows are read
        for record in itertools.islice(records, _ROWS_PROBED):
            if isinstance(record, BadRow):
                continue
            if isinstance(row := record.row, dict):
                if has_text := any(field in row for field in text.fields):  # which a preference pair has not
                    row = {name: value for name, value in row.items() if name != "rejected" or name in text.rename}
            else:
                has_text = text.version == 1 or not isinstance(row, list)
            if is_conversation(row, text.rename, text.version) and (text.fields == TEXT_FIELDS or not has_text):
                return True
            if has_text:
                break
    return False
