"""Every file format as a stream of records, each of which knows where it came from."""

import bz2
import codecs
import contextlib
import csv
import functools
import gzip
import io
import itertools
import json
import lzma
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from jaxlm.data.files import File, OnRead
from jaxlm.data.tfds import array_record_rows, tfrecord_rows
from jaxlm.errors import InputError, JaxlmError

RECORD_LIMIT = 2**26
TOO_LONG = f"the record is over the limit of {RECORD_LIMIT >> 20} MiB"
NOT_UTF8 = "the text is not UTF-8; save it as UTF-8"
_BLOCK = 2**20


class Record(NamedTuple):
    place: str  # "file:line", or "file, row N" in a format without lines
    row: Any  # the fields by name; for a text file its text, or if that is long an iterator over blocks of it


class BadRow(NamedTuple):
    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


Records = Iterator[Record | BadRow]


def read_records(file: File, fields: Sequence[str], on_read: OnRead | None = None) -> Records:
    """A file's rows. A format with columns gives only `fields`, if it has any of them.

    Damage that hides where the next row starts is an `InputError`, not a bad row.
    """
    kind, compression = _kind(file)
    with _reported(file.path), file.open(on_read) as stored:
        stream = _DECOMPRESSORS[compression](stored) if compression else stored
        yield from _READERS.get(kind, _plain_text)(file.path, stream, fields)


def has_reader(file: File) -> bool:
    """Whether its name says what format it has. Any other is taken for plain text."""
    return _kind(file)[0] in _READERS


def utf8_size(text: str) -> int | None:
    """None for text that was not UTF-8, which is decoded to lone surrogates so that its row can be named."""
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        return None


def _kind(file: File) -> tuple[str, str]:
    """The extensions of the format and of the compression."""
    # TFDS numbers its files after the extension.
    _, *extensions = re.sub(r"-\d+-of-\d+$", "", file.name.lower()).split(".")
    compression = extensions.pop() if extensions and extensions[-1] in _DECOMPRESSORS else ""
    return (extensions[-1] if extensions else ""), compression


@contextlib.contextmanager
def _reported(path: str) -> Iterator[None]:
    try:
        yield
    except (JaxlmError, MemoryError):
        raise
    except ImportError as error:
        raise InputError(f"{path}: reading this format needs a package that is missing: {error.name}") from None
    except Exception as error:  # each decompressor and parser has kinds of its own
        cause = getattr(error, "strerror", None) or f"it is cut off or damaged ({_first_line(error)})"
        raise InputError(f"{path}: cannot read the file: {cause}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _decoded(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")


def _plain_text(path: str, stream: IO[bytes], fields: Sequence[str]) -> Records:
    text = _decoded(stream)
    first = text.read(_BLOCK)

    def problem(block: str, line: int) -> BadRow | None:
        if utf8_size(block) is not None and "\0" not in first[:4]:  # UTF-16 passes for UTF-8 with NULs in it
            return None
        line += re.split("[\0\ud800-\udfff]", block, maxsplit=1)[0].count("\n")
        return BadRow(f"{path}:{line}", NOT_UTF8)

    def blocks() -> Iterator[str]:
        line = 1
        with _reported(path):
            for block in itertools.chain([first], iter(functools.partial(text.read, _BLOCK), "")):
                if bad := problem(block, line):  # too late to leave the document out
                    raise InputError(str(bad))
                yield block
                line += block.count("\n")

    yield problem(first, 1) or Record(path, first if len(first) < _BLOCK else blocks())


def _lines(path: str, stream: IO[bytes]) -> Iterator[str | BadRow]:
    text = _decoded(stream)
    for number, line in enumerate(iter(functools.partial(text.readline, RECORD_LIMIT + 1), ""), 1):
        size = utf8_size(line)
        if size is not None and size <= RECORD_LIMIT:
            yield line
            continue
        yield BadRow(f"{path}:{number}", TOO_LONG if size else NOT_UTF8)
        while line and not line.endswith("\n"):
            line = text.readline(_BLOCK)


def _json_lines(path: str, stream: IO[bytes], fields: Sequence[str]) -> Records:
    for number, line in enumerate(_lines(path, stream), 1):
        if isinstance(line, BadRow):
            yield line
        elif not line.isspace():
            try:
                # Files that were joined with `cat` keep their byte-order marks.
                yield Record(f"{path}:{number}", json.loads(line.removeprefix("\ufeff")))
            except (ValueError, RecursionError) as error:
                yield BadRow(f"{path}:{number}", f"the line is not JSON ({getattr(error, 'msg', error)})")


def _json(path: str, stream: Any, fields: Sequence[str]) -> Records:
    """An array, or JSON lines, which C4 and others also call `.json`."""
    if not stream.peek(1).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        yield from _json_lines(path, stream, fields)
        return
    import ijson

    rows = ijson.sendable_list()
    parser, number, unparsed = ijson.items_coro(rows, "item", use_float=True), 0, 0
    text = _decoded(stream)
    while True:
        block, problem = text.read(_BLOCK), None
        try:
            parser.send(block.encode(errors="surrogateescape")) if block else parser.close()
        except (ijson.JSONError, UnicodeDecodeError) as error:
            problem = NOT_UTF8 if utf8_size(block) is None else f"the JSON is cut off or invalid ({_first_line(error)})"
        unparsed = 0 if rows else unparsed + len(block)
        for row in rows:
            number += 1
            yield Record(f"{path}, row {number}", row)
        rows.clear()
        if problem or unparsed > RECORD_LIMIT:
            raise InputError(f"{path}, row {number + 1}: {problem or TOO_LONG}")
        if not block:
            return


def _csv(path: str, stream: IO[bytes], fields: Sequence[str], delimiters: str = ",;\t") -> Records:
    def lines() -> Iterator[str]:
        for line in _lines(path, stream):
            if isinstance(line, BadRow):  # it may open or close a quotation
                raise InputError(str(line))
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    heading, body = itertools.tee(lines())
    # Spreadsheets in much of the world save with semicolons. Only the heading, which holds no prose, tells.
    delimiter = max(delimiters, key=next(filter(str.strip, heading), "").count)
    del heading  # or `tee` would keep every line for it
    reader, names, line = csv.reader(body, delimiter=delimiter, strict=True), None, 1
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
            elif len(values) == len(names):
                yield Record(place, dict(zip(names, values, strict=True)))
            else:
                yield BadRow(place, f"{len(values)} values for {len(names)} columns; quote text that has {delimiter!r}")
    except csv.Error as error:
        cause = TOO_LONG if "limit" in str(error) else f"the row is not CSV ({error}); check its quotation marks"
        raise InputError(f"{path}:{line}: {cause}") from None


def _parquet_rows(path: str, stream: IO[bytes], fields: Sequence[str]) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    # Without a buffer size, a whole row group is read at once, and that may be the whole file.
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BLOCK, pre_buffer=False, page_checksum_verification=True)
    columns = [name for name in table.schema_arrow.names if name in fields] or None
    for batch in table.iter_batches(256, columns=columns, use_threads=False):
        yield from ({name: _without_nulls(value) for name, value in row.items()} for row in batch.to_pylist())


def _without_nulls(value: Any) -> Any:
    """A column of objects gives each the fields of all, so a tool call would gain other calls' arguments."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _numbered(read_rows: Callable[..., Iterator[Any]]) -> Callable[..., Records]:
    def read(path: str, stream: IO[bytes], fields: Sequence[str]) -> Records:
        return (Record(f"{path}, row {number}", row) for number, row in enumerate(read_rows(path, stream, fields), 1))

    return read


def _open_zstd(stream: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(stream)


_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    "gz": gzip.open,
    "zst": _open_zstd,
    "zstd": _open_zstd,
    "bz2": bz2.open,
    "xz": lzma.open,
}
_READERS: dict[str, Callable[..., Records]] = {
    **dict.fromkeys(["txt", "text", "md"], _plain_text),
    **dict.fromkeys(["jsonl", "ndjson"], _json_lines),
    "json": _json,
    "csv": _csv,
    "tsv": functools.partial(_csv, delimiters="\t"),
    "parquet": _numbered(_parquet_rows),
    "array_record": _numbered(array_record_rows),
    "tfrecord": _numbered(tfrecord_rows),
}
