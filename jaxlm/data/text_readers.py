"""The readers of plain text, JSON and CSV. A row that cannot be parsed becomes a `BadRow`.

The functions that end in `_v1` are those of `data.reader_version` 1. They are frozen, so old runs keep their batches.
"""

import codecs
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

from jaxlm.config.columns import CHAT_FIELDS, TEXT_FIELDS
from jaxlm.data.records import (
    DEPTH_LIMIT,
    NOT_UTF8,
    RECORD_LIMIT,
    TOO_LONG,
    BadRow,
    LongText,
    Record,
    Records,
    is_too_deep,
    reporting_read_errors,
    text_problem,
)
from jaxlm.errors import InputError, in_a_line

BLOCK = 2**20  # characters or bytes in one read
_TOO_DEEP = f"the JSON is nested more than {DEPTH_LIMIT} levels deep"
_JSON_TOO_LONG = f"{TOO_LONG}; if it is one object that contains all the rows, save the rows as JSON lines"
_INDENTED = re.compile(rb'\s*+(\[|\{(.*[\[{])?|\{.*,(?=\s*\n\s*"))[ \t]*\r?\n')  # a first line that leaves a value open
_SPACE = re.compile("[ \t\n\ufeff]*")
_LOOKAHEAD = 16  # characters: a number or an escape this near the end of a block may continue in the next

_LINES_ABOVE_HEADER = 20
_QUOTED = r'"(?:[^"]++|"")*+"'
_WELL_QUOTED_TSV = re.compile(rf'(?:(?:{_QUOTED}|[^"\t\n]*+)(?:[\t\n]|\Z))*+')
_NEEDLESSLY_QUOTED = re.compile(r'"[^",;]+"')  # spreadsheets also quote commas and semicolons


# Plain text


def read_text(path: str, stream: IO[bytes]) -> Records:
    """The whole file is one document."""
    text = _decode(stream)
    first = text.read(BLOCK)

    def problem(block: str, line: int) -> BadRow | None:
        if not text_problem(block) and "\0" not in first[:4]:  # UTF-16 passes for UTF-8 with NULs in it
            return None
        line += re.split("[\0\ud800-\udfff]", block, maxsplit=1)[0].count("\n")
        return BadRow(f"{path}:{line}", NOT_UTF8)

    def blocks() -> Iterator[str]:
        line = 1
        with reporting_read_errors(path):
            for block in itertools.chain([first], iter(functools.partial(text.read, BLOCK), "")):
                if bad := problem(block, line):  # too late to leave the document out
                    raise InputError(str(bad))
                yield block
                line += block.count("\n")

    yield problem(first, 1) or Record(path, first if len(first) < BLOCK else LongText(path, blocks()))


def head_of(stream: Any) -> bytes:
    """The first few kilobytes, without consuming them."""
    return stream.peek(2**16)[: 2**16].removeprefix(codecs.BOM_UTF8)


def _decode(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")


def _lines(path: str, stream: IO[bytes]) -> Iterator[str | BadRow]:
    text = _decode(stream)
    for number, line in enumerate(iter(functools.partial(text.readline, RECORD_LIMIT + 1), ""), 1):
        if not (problem := text_problem(line)):
            yield line
            continue
        yield BadRow(f"{path}:{number}", problem)
        while line and not line.endswith("\n"):
            line = text.readline(BLOCK)


# JSON


def read_json(path: str, stream: IO[bytes], format: str) -> Records:
    """Reads an array, a sequence of indented objects, or JSON lines, which C4 and others also name `.json`."""
    head = head_of(stream)
    if _INDENTED.match(head) or (format == "json" and head.lstrip().startswith(b"[")):
        return _JsonStream(path, _decode(stream)).records()
    return _json_lines(path, stream, limits_depth=True)


def read_json_v1(path: str, stream: Any, format: str) -> Records:
    if format == "jsonl" or not stream.peek(1).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        yield from _json_lines(path, stream, limits_depth=False)
        return
    import ijson

    # The parser is fed block by block, because `ijson.items` would read a row of any size into memory.
    rows, text = ijson.sendable_list(), _decode(stream)
    parser, number, unparsed = ijson.items_coro(rows, "item", use_float=True), 0, 0
    while True:
        block, problem = text.read(BLOCK), None
        try:
            parser.send(block.encode(errors="surrogateescape")) if block else parser.close()
        except (ijson.JSONError, UnicodeDecodeError) as error:
            problem = text_problem(block) or f"the JSON is truncated or invalid ({in_a_line(error)})"
        unparsed = 0 if rows else unparsed + len(block)
        for row in rows:
            number += 1
            yield Record(f"{path}, row {number}", row)
        rows.clear()
        if problem or unparsed > RECORD_LIMIT:
            raise InputError(f"{path}, row {number + 1}: {problem or TOO_LONG}")
        if not block:
            return


def _json_lines(path: str, stream: IO[bytes], limits_depth: bool) -> Records:
    for number, line in enumerate(_lines(path, stream), 1):
        if isinstance(line, BadRow):
            yield line._replace(cause=_JSON_TOO_LONG) if number == 1 and line.cause == TOO_LONG else line
        # Files that were joined with `cat` keep their byte-order marks.
        elif (line := line.removeprefix("\ufeff")) and not line.isspace():
            location = f"{path}:{number}"
            try:
                row = json.loads(line)
            except RecursionError:
                yield BadRow(location, _TOO_DEEP)
            except ValueError as error:
                yield BadRow(location, f"the line is not JSON ({getattr(error, 'msg', error)})")
            else:
                yield BadRow(location, _TOO_DEEP) if limits_depth and is_too_deep(row) else Record(location, row)


class _JsonStream:
    """Streams JSON of any size, by running the standard parser over a window that holds at least one row."""

    def __init__(self, path: str, text: IO[str]) -> None:
        self._path, self._text, self._decode = path, text, json.JSONDecoder().raw_decode
        self._window, self._at, self._lines_passed, self._row = "", 0, 0, 1

    def records(self) -> Records:
        if not self._take("["):
            while self._next_character():
                yield self._record()
        elif not self._take("]"):
            yield self._record()
            while self._take(","):
                yield self._record()
            if not self._take("]"):
                raise self._invalid("Expecting ',' or ']'", self._at)
        if self._next_character():
            raise InputError(
                f"{self._path}:{self._line(self._at)}: there is more data after the JSON array; put each array in its "
                "own file, or rename the file to .jsonl if each line is a row"
            )

    def _record(self) -> Record | BadRow:
        (row, text), location = self._value(), self._location()
        self._row += 1
        if problem := text_problem(text):
            return BadRow(location, _JSON_TOO_LONG if problem == TOO_LONG else problem)
        return BadRow(location, _TOO_DEEP) if is_too_deep(row) else Record(location, row)

    def _value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        self._next_character()
        while True:
            start, near_the_end = self._at, len(self._window) - _LOOKAHEAD
            try:
                value, end = self._decode(self._window, start)
                if end < near_the_end or not self._widen():
                    self._at = end
                    return value, self._window[start:end]
            except json.JSONDecodeError as error:
                if not ((error.pos >= near_the_end or error.msg.startswith("Unterminated")) and self._widen()):
                    raise self._invalid(error.msg, error.pos) from None
            except ValueError as error:  # an integer of thousands of digits
                raise self._invalid(str(error), start) from None
            except RecursionError:
                raise InputError(f"{self._location()}: {_TOO_DEEP}") from None

    def _take(self, character: str) -> bool:
        is_next = self._next_character() == character
        self._at += is_next
        return is_next

    def _next_character(self) -> str:
        """Skips white space. Returns "" at the end of the file."""
        while True:
            self._at = _SPACE.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._widen():
                return self._window[self._at : self._at + 1]

    def _widen(self) -> bool:
        """Drops what has been parsed and doubles the rest, unless the file has ended."""
        if (unparsed := len(self._window) - self._at) > RECORD_LIMIT + _LOOKAHEAD:
            raise InputError(f"{self._location()}: {_JSON_TOO_LONG}")
        if block := self._text.read(max(BLOCK, min(unparsed, RECORD_LIMIT - unparsed))):
            self._lines_passed += self._window.count("\n", 0, self._at)
            self._window, self._at = self._window[self._at :] + block, 0
        return bool(block)

    def _line(self, at: int) -> int:
        return self._lines_passed + self._window.count("\n", 0, at) + 1

    def _location(self) -> str:
        return f"{self._path}, row {self._row}"

    def _invalid(self, cause: str, at: int) -> InputError:
        return InputError(f"{self._location()}: the JSON is truncated or invalid on line {self._line(at)} ({cause})")


# CSV and TSV


def read_csv(path: str, stream: IO[bytes], fields: Sequence[str], format: str) -> Records:
    # Files that were joined with `cat` keep their byte-order marks, and their headers.
    lines = (line.removeprefix("\ufeff") for line in _csv_lines(path, stream))
    spellings = {name.lower(): name for name in fields or (*TEXT_FIELDS, *CHAT_FIELDS)}  # headers are typed by hand
    top = _first_block(lines)
    above, delimiter = _find_header(top, spellings, "\t,;" if format == "tsv" else ",;\t")
    # A single column, with a comma before any quotation mark: its writer does not quote commas.
    if top and delimiter not in top[above] and ", " in "".join(top[above:]).partition('"')[0]:
        delimiter = "\t"
    rows = _csv_rows(path, itertools.chain(top[above:], lines), above + 1, delimiter)
    names: list[str] = []
    header: set[str] = set()
    previous: list[str] = []
    # Many TSV files have no quoting. This one has it if its header is quoted, or if a value spans several lines that
    # do not look like rows.
    is_quoted = delimiter != "\t" or any(line.startswith('"') for line in top[above : above + 1])
    for first, last, values in rows:
        location, cells = f"{path}:{first}", [value.strip().lower() for value in values]
        if not any(cells):
            continue
        if not names or header == {*cells, ""}:
            names = [spellings.get(cell, value.strip()) for cell, value in zip(cells, values, strict=True)]
            header = {*cells, ""}
            if twice := [name for name in fields if names.count(name) > 1]:
                raise InputError(f"{location}: two columns are named {twice[0]}; rename one")
        elif _is_another_header(cells, previous, header & spellings.keys()):
            yield BadRow(location, "the row looks like the header of another table; put each table in its own file")
        elif len(values) != len(names):
            yield _wrong_width(location, values, names, delimiter)
        elif not is_quoted and last > first and _look_like_rows(_non_blank("\t".join(values).split("\n")), len(names)):
            yield _merged_rows(location, last)
        else:
            is_quoted = is_quoted or last > first
            yield Record(location, dict(zip(names, values, strict=True)))
        previous = cells


def read_csv_v1(path: str, stream: IO[bytes], fields: Sequence[str], format: str) -> Records:
    header, body = itertools.tee(_csv_lines(path, stream))
    delimiter = max("\t" if format == "tsv" else ",;\t", key=next(filter(str.strip, header), "").count)
    del header  # or `tee` would keep every line for it
    names, is_quoted, spellings = None, delimiter != "\t", {name.lower(): name for name in fields}
    for first, last, values in _parse_csv(path, body, 1, delimiter=delimiter):
        if not _non_blank(values):
            continue
        if names is None:
            names = [spellings.get(name.strip().lower(), name.strip()) for name in values]
        elif len(values) != len(names):
            yield _wrong_width(f"{path}:{first}", values, names, delimiter)
        elif not is_quoted and _look_like_rows("\t".join(values).split("\n"), len(names)):
            yield _merged_rows(f"{path}:{first}", last)
        else:
            is_quoted = is_quoted or last > first
            yield Record(f"{path}:{first}", dict(zip(names, values, strict=True)))


def _csv_lines(path: str, stream: IO[bytes]) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    for line in _lines(path, stream):
        if isinstance(line, BadRow):  # it may open or close a quotation
            raise InputError(str(line))
        yield line


def _find_header(lines: Sequence[str], wanted: Collection[str], delimiters: str) -> tuple[int, str]:
    """Finds the first line that names a wanted column. Returns the number of lines above it, and its delimiter."""
    others: list[tuple[int, str]] = []  # the lines that could head a table, but name no such column
    widest = 1
    filled = [(number, line) for number, line in enumerate(lines) if line.strip()]
    for (number, line), (_, below) in itertools.pairwise([*filled[: _LINES_ABOVE_HEADER + 1], (0, "")]):
        if not others and (hint := re.match(r'"?sep=([,;|\t])', line)):  # Excel's
            delimiters = hint[1]
            continue
        # Many locales save with semicolons. Only the header shows the delimiter reliably, since it has no prose.
        delimiter = "\t" if delimiters[0] == "\t" and "\t" in line else max(delimiters, key=line.count)
        cells = _non_blank(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        is_title = len(cells) == 1 and line[0] != delimiter and _is_header_of_several(below, wanted)
        if not is_title and any(cell.strip().lower() in wanted for cell in cells):
            if widest == 1 or len(cells) > widest:  # or it is a row of the table above, with such a word as a value
                return number, delimiter
            break
        is_sentence = line.count(", ") == line.count(delimiter) > below.count(", ")
        if cells and not (cells[0].startswith("#") or is_sentence or (len(cells) == 1 and " " in cells[0])):
            others.append((number, delimiter))
            widest = max(widest, len(cells))
        if others and line.count('"') % 2:  # the next line is inside a value
            break
    return others[0] if others else (0, delimiters[0])


def _is_header_of_several(line: str, wanted: Collection[str]) -> bool:
    cells = re.split("[,;\t]", line.strip().lower())
    return len(cells) > 1 and all(map(str.isidentifier, cells)) and any(cell in wanted for cell in cells)


def _is_another_header(cells: Sequence[str], previous: Sequence[str], used: set[str]) -> bool:
    """True if all cells are names, and the used columns' names stand where the row before has more than a word."""
    if not (used and used.issubset(cells) and all(map(str.isidentifier, _non_blank(cells)))):
        return False
    return not any(above.isidentifier() for cell, above in zip(cells, previous, strict=False) if cell in used)


def _csv_rows(path: str, lines: Iterator[str], number: int, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Like `_parse_csv`, but detects how the file quotes and spaces its values. The header comes first."""
    header = next(lines, "")
    lines = itertools.chain([header], lines)
    if delimiter != "\t":
        is_spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")
        yield from _parse_csv(path, lines, number, delimiter=delimiter, skipinitialspace=is_spaced)
        return
    for line in lines:
        if '"' in line:  # a TSV file shows whether it uses quoting only at its first quotation mark
            sample = _first_block(itertools.chain([line], lines))
            quoting = csv.QUOTE_NONE if _is_unquoted(sample, header) else csv.QUOTE_MINIMAL
            yield from _parse_csv(path, itertools.chain(sample, lines), number, delimiter="\t", quoting=quoting)
            return
        yield number, number, line.removesuffix("\n").split("\t")
        number += 1


def _parse_csv(path: str, lines: Iterator[str], number: int, **dialect: Any) -> Iterator[tuple[int, int, list[str]]]:
    """Yields each row's first line number, last line number and values. `lines` start at line `number`."""
    reader, first = csv.reader(lines, strict=True, **dialect), number
    try:
        for values in reader:
            yield first, number + reader.line_num - 1, values
            first = number + reader.line_num
    except csv.Error as error:
        cause = TOO_LONG if "limit" in str(error) else f"the row is not CSV ({error}); check its quotation marks"
        raise InputError(f"{path}:{first}: {cause}") from None


def _is_unquoted(lines: Sequence[str], header: str) -> bool:
    """True if the lines have a quotation mark that no CSV writer would write, and each line before it is one row."""
    text = "".join(lines)
    rest = _WELL_QUOTED_TSV.sub("", text, count=1)
    before = text[: len(text) - len(rest)]
    is_unclosed = rest.startswith('"') and not re.match(_QUOTED, rest)  # it may close after these lines
    if is_unclosed or '""' in before:
        return False
    if not rest:  # a writer that quotes values that do not need it also quotes the header
        cells = re.split("[\t\n]", text)
        is_needed = any(cell.count('"') == 1 for cell in cells)
        return '"' not in header and not is_needed and any(map(_NEEDLESSLY_QUOTED.fullmatch, cells))
    return all(line.count("\t") == header.count("\t") for line in _non_blank(lines[: before.count("\n") + 1]))


def _look_like_rows(lines: Sequence[str], width: int) -> bool:
    """Whether each line has as many tabs as a row. With a single column there is no way to tell."""
    is_indented = all(line.startswith("\t") for line in lines[1:])  # as code is
    return width > 1 and not is_indented and all(line.count("\t") == width - 1 for line in lines)


def _merged_rows(location: str, last_line: int) -> BadRow:
    fix = "quote each value that has quotation marks and double those marks, or save the file as JSONL"
    return BadRow(location, f"a quotation mark joins the rows up to line {last_line}; {fix}")


def _wrong_width(location: str, values: Sequence[str], names: Sequence[str], delimiter: str) -> BadRow:
    advice = f"quote text that has {delimiter!r}" if len(values) > len(names) else "quote text that has line breaks"
    return BadRow(location, f"{len(values)} values for {len(names)} columns; {advice}")


def _first_block(lines: Iterator[str]) -> list[str]:
    sample, room = [], BLOCK
    for line in lines:
        sample.append(line)
        if (room := room - len(line)) <= 0:
            break
    return sample


def _non_blank(texts: Sequence[str]) -> list[str]:
    return list(filter(str.strip, texts))
