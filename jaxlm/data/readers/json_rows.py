"""JSON lines, and JSON arrays of any size."""

import codecs
import json
from collections.abc import Sequence
from typing import IO, Any

from jaxlm.data.readers.text import BLOCK, decoded, lines_of
from jaxlm.data.record import NOT_UTF8, RECORD_LIMIT, TOO_LONG, BadRow, Record, Records, first_line, utf8_size
from jaxlm.errors import InputError


def json_lines(path: str, stream: IO[bytes], fields: Sequence[str]) -> Records:
    for number, line in enumerate(lines_of(path, stream), 1):
        if isinstance(line, BadRow):
            yield line
        elif not line.isspace():
            try:
                # Files that were joined with `cat` keep their byte-order marks.
                yield Record(f"{path}:{number}", json.loads(line.removeprefix("\ufeff")))
            except (ValueError, RecursionError) as error:
                yield BadRow(f"{path}:{number}", f"the line is not JSON ({getattr(error, 'msg', error)})")


def json_rows(path: str, stream: Any, fields: Sequence[str]) -> Records:
    """An array, or JSON lines, which C4 and others also call `.json`."""
    if not stream.peek(1).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        yield from json_lines(path, stream, fields)
        return
    import ijson

    rows = ijson.sendable_list()
    parser, number, unparsed = ijson.items_coro(rows, "item", use_float=True), 0, 0
    text = decoded(stream)
    while True:
        block, problem = text.read(BLOCK), None
        try:
            parser.send(block.encode(errors="surrogateescape")) if block else parser.close()
        except (ijson.JSONError, UnicodeDecodeError) as error:
            problem = NOT_UTF8 if utf8_size(block) is None else f"the JSON is cut off or invalid ({first_line(error)})"
        unparsed = 0 if rows else unparsed + len(block)
        for row in rows:
            number += 1
            yield Record(f"{path}, row {number}", row)
        rows.clear()
        if problem or unparsed > RECORD_LIMIT:
            raise InputError(f"{path}, row {number + 1}: {problem or TOO_LONG}")
        if not block:
            return
