"""Tables with a heading, separated by commas, semicolons or tabs."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import IO

from jaxlm.data.readers.text import lines_of
from jaxlm.data.record import RECORD_LIMIT, TOO_LONG, BadRow, Record, Records
from jaxlm.errors import InputError

_QUOTE_IT = "put each value that has such marks in quotation marks and double its own, or save the file as JSONL"


def csv_rows(path: str, stream: IO[bytes], fields: Sequence[str], delimiters: str = ",;\t") -> Records:
    def lines() -> Iterator[str]:
        for line in lines_of(path, stream):
            if isinstance(line, BadRow):  # it may open or close a quotation
                raise InputError(str(line))
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    heading, body = itertools.tee(lines())
    # Spreadsheets in much of the world save with semicolons. Only the heading, which holds no prose, tells.
    delimiter = max(delimiters, key=next(filter(str.strip, heading), "").count)
    del heading  # or `tee` would keep every line for it
    reader, names, line = csv.reader(body, delimiter=delimiter, strict=True), None, 1
    # Many programs write tabs and no quoting. A value of several lines that are not rows shows that this one quotes.
    is_quoted = delimiter != "\t"
    try:
        for values in reader:
            place, line = f"{path}:{line}", reader.line_num + 1
            if not any(map(str.strip, values)):
                continue
            if names is None:
                spellings = {name.lower(): name for name in fields}  # headings are typed by hand
                names = [spellings.get(name.strip().lower(), name.strip()) for name in values]
                if twice := [name for name in fields if names.count(name) > 1]:
                    raise InputError(f"{place}: two columns are called {twice[0]}; rename one")
            elif len(values) != len(names):
                yield BadRow(place, f"{len(values)} values for {len(names)} columns; quote text that has {delimiter!r}")
            elif not is_quoted and _are_merged_rows(values):
                yield BadRow(place, f"a quotation mark joins the rows up to line {reader.line_num}; {_QUOTE_IT}")
            else:
                is_quoted = is_quoted or any("\n" in value for value in values)
                yield Record(place, dict(zip(names, values, strict=True)))
    except csv.Error as error:
        cause = TOO_LONG if "limit" in str(error) else f"the row is not CSV ({error}); check its quotation marks"
        raise InputError(f"{path}:{line}: {cause}") from None


def _are_merged_rows(values: Sequence[str]) -> bool:
    """Whether they span lines of which each has as many tabs as a row. In a single column, nothing tells."""
    lines, tabs = "\t".join(values).split("\n"), len(values) - 1
    is_indented = all(line.startswith("\t") for line in lines[1:])  # as code is
    return tabs > 0 and not is_indented and all(line.count("\t") == tabs for line in lines)
