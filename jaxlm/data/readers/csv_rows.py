"""Tables with a heading, separated by commas, semicolons or tabs."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import IO

from jaxlm.config.sections import CHAT_FIELDS, TEXT_FIELDS
from jaxlm.data.readers.text import BLOCK, lines_of
from jaxlm.data.record import RECORD_LIMIT, TOO_LONG, BadRow, Record, Records
from jaxlm.errors import InputError

_LINES_ABOVE_HEADING = 20
_QUOTE_IT = "put each value that has such marks in quotation marks and double its own, or save the file as JSONL"
_QUOTED = r'"(?:[^"]++|"")*+"'
_WELL_QUOTED_TSV = re.compile(rf'(?:(?:{_QUOTED}|[^"\t\n]*+)(?:[\t\n]|\Z))*+')
_NEEDLESSLY_QUOTED = re.compile(r'"[^",;]+"')  # spreadsheets also quote commas and semicolons


def csv_rows(path: str, stream: IO[bytes], fields: Sequence[str], delimiters: str = ",;\t") -> Records:
    # Files that were joined with `cat` keep their byte-order marks, and their headings.
    lines = (line.removeprefix("\ufeff") for line in csv_lines(path, stream))
    spellings = {name.lower(): name for name in fields or (*TEXT_FIELDS, *CHAT_FIELDS)}  # headings are typed by hand
    top = _sample(lines)
    above, delimiter = _find_heading(top, spellings, delimiters)
    if _is_one_column_of_prose(top[above:], delimiter):
        delimiter = "\t"
    rows = _rows(path, itertools.chain(top[above:], lines), above + 1, delimiter)
    names: list[str] = []
    heading: set[str] = set()
    previous: list[str] = []
    # Many programs write tabs and no quoting. A quoted heading shows that this one quotes, and so does a value of
    # several lines that are not rows.
    is_quoted = delimiter != "\t" or any(line.startswith('"') for line in top[above : above + 1])
    for first, last, values in rows:
        place, cells = f"{path}:{first}", [value.strip().lower() for value in values]
        if not any(cells):
            continue
        if not names or heading == {*cells, ""}:
            names = [spellings.get(cell, value.strip()) for cell, value in zip(cells, values, strict=True)]
            heading = {*cells, ""}
            if twice := [name for name in fields if names.count(name) > 1]:
                raise InputError(f"{place}: two columns are called {twice[0]}; rename one")
        elif _is_another_heading(cells, previous, heading & spellings.keys()):
            yield BadRow(place, "the row looks like the heading of another table; give each table a file of its own")
        elif len(values) != len(names):
            yield wrong_width(place, values, names, delimiter)
        elif not is_quoted and last > first and look_like_rows(_filled("\t".join(values).split("\n")), len(names)):
            yield merged_rows(place, last)
        else:
            is_quoted = is_quoted or last > first
            yield Record(place, dict(zip(names, values, strict=True)))
        previous = cells


def csv_lines(path: str, stream: IO[bytes]) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    for line in lines_of(path, stream):
        if isinstance(line, BadRow):  # it may open or close a quotation
            raise InputError(str(line))
        yield line


def look_like_rows(lines: Sequence[str], width: int) -> bool:
    """Whether each has as many tabs as a row. In a single column, nothing tells."""
    is_indented = all(line.startswith("\t") for line in lines[1:])  # as code is
    return width > 1 and not is_indented and all(line.count("\t") == width - 1 for line in lines)


def merged_rows(place: str, last_line: int) -> BadRow:
    return BadRow(place, f"a quotation mark joins the rows up to line {last_line}; {_QUOTE_IT}")


def wrong_width(place: str, values: Sequence[str], names: Sequence[str], delimiter: str) -> BadRow:
    advice = f"quote text that has {delimiter!r}" if len(values) > len(names) else "quote text that has line breaks"
    return BadRow(place, f"{len(values)} values for {len(names)} columns; {advice}")


def not_csv(place: str, error: csv.Error) -> InputError:
    cause = TOO_LONG if "limit" in str(error) else f"the row is not CSV ({error}); check its quotation marks"
    return InputError(f"{place}: {cause}")


def _find_heading(lines: Sequence[str], wanted: Collection[str], delimiters: str) -> tuple[int, str]:
    """The number of lines above it, and its delimiter. It is the first line that names a wanted column."""
    others: list[tuple[int, str]] = []  # the lines that could head a table, but name no such column
    widest = 1
    filled = [(number, line) for number, line in enumerate(lines) if line.strip()]
    for (number, line), (_, below) in itertools.pairwise([*filled[: _LINES_ABOVE_HEADING + 1], (0, "")]):
        if not others and (hint := re.match(r'"?sep=([,;|\t])', line)):  # Excel's
            delimiters = hint[1]
            continue
        # Spreadsheets in much of the world save with semicolons. Only the heading, which holds no prose, tells.
        delimiter = "\t" if delimiters[0] == "\t" and "\t" in line else max(delimiters, key=line.count)
        cells = _filled(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        is_title = len(cells) == 1 and line[0] != delimiter and _is_heading_of_several(below, wanted)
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


def _is_heading_of_several(line: str, wanted: Collection[str]) -> bool:
    cells = re.split("[,;\t]", line.strip().lower())
    return len(cells) > 1 and all(map(str.isidentifier, cells)) and any(cell in wanted for cell in cells)


def _is_one_column_of_prose(lines: Sequence[str], delimiter: str) -> bool:
    """Its heading shows no delimiter. A comma before any quotation mark shows that commas are not quoted."""
    return bool(lines) and delimiter not in lines[0] and ", " in "".join(lines).partition('"')[0]


def _is_another_heading(cells: Sequence[str], previous: Sequence[str], used: set[str]) -> bool:
    """Whether it is all names, with those of the used columns where the row before has no single word."""
    if not (used and used.issubset(cells) and all(map(str.isidentifier, _filled(cells)))):
        return False
    return not any(above.isidentifier() for cell, above in zip(cells, previous, strict=False) if cell in used)


def _rows(path: str, lines: Iterator[str], number: int, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's first line, last line and values. `number` is that of the first line, which is the heading."""
    heading = next(lines, "")
    lines, is_quoted = itertools.chain([heading], lines), True
    if delimiter == "\t":  # whether it quotes matters, and shows, only from its first quotation mark on
        for line in lines:
            if '"' in line:
                sample = _sample(itertools.chain([line], lines))
                lines, is_quoted = itertools.chain(sample, lines), not _is_unquoted(sample, heading)
                break
            yield number, number, line.removesuffix("\n").split("\t")
            number += 1
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=delimiter != "\t" and 0 < heading.count(delimiter) == heading.count(f"{delimiter} "),
        strict=True,
    )
    first = number
    try:
        for values in reader:
            yield first, number + reader.line_num - 1, values
            first = number + reader.line_num
    except csv.Error as error:
        raise not_csv(f"{path}:{first}", error) from None


def _is_unquoted(lines: Sequence[str], heading: str) -> bool:
    """Whether they hold a quotation mark that no CSV writer would write, and up to there each line is a row."""
    text = "".join(lines)
    rest = _WELL_QUOTED_TSV.sub("", text, count=1)
    before = text[: len(text) - len(rest)]
    is_unclosed = rest.startswith('"') and not re.match(_QUOTED, rest)  # it may close after these lines
    if is_unclosed or '""' in before:
        return False
    if not rest:  # a writer that quotes values that do not need it also quotes the heading
        cells = re.split("[\t\n]", text)
        is_needed = any(cell.count('"') == 1 for cell in cells)
        return '"' not in heading and not is_needed and any(map(_NEEDLESSLY_QUOTED.fullmatch, cells))
    return all(line.count("\t") == heading.count("\t") for line in _filled(lines[: before.count("\n") + 1]))


def _sample(lines: Iterator[str]) -> list[str]:
    sample, room = [], BLOCK
    for line in lines:
        sample.append(line)
        if (room := room - len(line)) <= 0:
            break
    return sample


def _filled(texts: Sequence[str]) -> list[str]:
    return list(filter(str.strip, texts))
