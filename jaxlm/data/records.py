"""What a reader yields: a `Record` for each row, or a `BadRow` for one that cannot be used."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from jaxlm.errors import InputError, JaxlmError, in_a_line

RECORD_LIMIT = 2**26  # bytes
DEPTH_LIMIT = 100  # levels of lists and objects
NOT_UTF8 = "the text is not UTF-8; save it as UTF-8"
TOO_LONG = f"the record is over the limit of {RECORD_LIMIT >> 20} MiB"

Kind = Literal["bad", "empty", "excluded", "target-less", "dropped", "truncated", "incomplete", "untemplated"]
"""Why a row does not train in full. Only `bad` is an error. Cache manifests store these names."""


class LongText(NamedTuple):
    """A large text file. Its blocks must be consumed before the next record is read."""

    path: str
    blocks: Iterator[str]


class Record(NamedTuple):
    location: str  # "file:line", or "file, row N" in a format without lines
    row: Any  # a dict of fields; for a text file, its text or a `LongText`


class BadRow(NamedTuple):
    """A row that is skipped, or that does not train in full."""

    location: str
    cause: str
    kind: Kind = "bad"

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}"


Records = Iterator[Record | BadRow]
Document = str | LongText


def empty_row(location: str) -> BadRow:
    return BadRow(location, "the text is empty", "empty")


def blocks_of(document: Document) -> Iterator[str]:
    return iter([document]) if isinstance(document, str) else document.blocks


def text_problem(text: str) -> str | None:
    """Why the text cannot be a record. Bytes that are not UTF-8 were decoded to lone surrogates, to be found here."""
    try:
        return TOO_LONG if len(text if text.isascii() else text.encode()) > RECORD_LIMIT else None
    except UnicodeEncodeError:
        return NOT_UTF8


def is_too_deep(value: Any, levels: int = DEPTH_LIMIT) -> bool:
    """Whether lists and objects nest more than `levels` deep. It runs on every row, so it skips strings early."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list):
        return False
    for item in value if levels else ():
        if type(item) is not str and is_too_deep(item, levels - 1):
            return True
    return not levels


@contextlib.contextmanager
def reporting_read_errors(path: str) -> Iterator[None]:
    """Turns any error in reading a file into an `InputError` that names the file."""
    try:
        yield
    except (JaxlmError, MemoryError):
        raise
    except ImportError as error:
        raise InputError(f"{path}: reading this format needs a package that is missing: {error.name}") from None
    except Exception as error:  # each decompressor and parser has its own exception types
        cause = getattr(error, "strerror", None) or f"it is truncated or damaged ({in_a_line(error)})"
        raise InputError(f"{path}: cannot read the file: {cause}") from None
