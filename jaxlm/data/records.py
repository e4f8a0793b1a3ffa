"""What readers produce: records, bad rows that know their file and line, and counts of the rows that were skipped."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from jaxlm.errors import InputError, JaxlmError

log = logging.getLogger(__name__)

RECORD_LIMIT = 2**26  # bytes
DEPTH_LIMIT = 100  # levels of lists and objects
TOO_LONG = f"the record is over the limit of {RECORD_LIMIT >> 20} MiB"
NOT_UTF8 = "the text is not UTF-8; save it as UTF-8"

Row = TypeVar("Row")
Kind = Literal["bad", "empty", "excluded", "target-less", "dropped", "truncated", "incomplete"]
"""Why a row does not train in full. Only `bad` is an error. Cache manifests store these names."""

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
}
_EXAMPLES = 5  # kept of each kind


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


@dataclass
class ReadStats:
    """What reading a source found. Cache manifests store it, under these field names."""

    characters: int = 0
    rows: Counter[Kind] = field(default_factory=Counter)
    examples: dict[Kind, list[str]] = field(default_factory=dict)  # the first rows, each with its location and cause
    special_ids: set[int] = field(default_factory=set)  # the special tokens that conversations use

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


def empty_row(location: str) -> BadRow:
    return BadRow(location, "the text is empty", "empty")


def row_location(path: str, number: int) -> str:
    return f"{path}, row {number}"


def blocks_of(document: Document) -> Iterator[str]:
    return iter([document]) if isinstance(document, str) else document.blocks


def utf8_size(text: str) -> int | None:
    """Returns None for text that was not UTF-8. Readers decode such bytes to lone surrogates, to report the row."""
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        return None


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
        cause = getattr(error, "strerror", None) or f"it is truncated or damaged ({first_line(error)})"
        raise InputError(f"{path}: cannot read the file: {cause}") from None


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
