"""A file as a stream of records, through the decompressor and the reader that its name calls for."""

import bz2
import functools
import gzip
import lzma
import sys
from collections.abc import Callable, Sequence
from typing import IO, Any

from jaxlm.config.sections import READER_VERSION, Format
from jaxlm.data.files import File, OnRead
from jaxlm.data.readers import version1
from jaxlm.data.readers.arrow import arrow_rows
from jaxlm.data.readers.csv_rows import csv_rows
from jaxlm.data.readers.formats import parse_name, refuse_other_content, refuse_unclear_name
from jaxlm.data.readers.json_rows import json_rows
from jaxlm.data.readers.parquet import parquet_rows
from jaxlm.data.readers.text import head_of, plain_text
from jaxlm.data.readers.tfds import array_record_rows, tfrecord_rows
from jaxlm.data.record import Records, numbered, reported


def read_records(
    file: File,
    fields: Sequence[str],
    on_read: OnRead | None = None,
    format: Format = "auto",
    version: int = READER_VERSION,
) -> Records:
    """A file's rows. A format with columns gives only `fields`, if it has any of them.

    Damage that hides where the next row starts is an `InputError`, not a bad row.
    """
    name = parse_name(file.name, version)
    kind = name.format(format)
    with reported(file.path), file.open(on_read) as stored:
        stream = _DECOMPRESSORS[name.compression](stored) if name.compression else stored
        if version == 1:
            kind = kind if name.extension in version1.EXTENSIONS or format != "auto" else None
            yield from (_READERS | version1.READERS)[kind or "text"](file.path, stream, fields)
            return
        if name.compression:  # a pointer, or a failed download, has the name of what it stands for
            refuse_other_content(file.path, head_of(stored), name.compression)
        refuse_other_content(file.path, head_of(stream), kind)
        if format == "auto":
            refuse_unclear_name(file.path, head_of(stream), name)
        yield from _READERS[kind or "text"](file.path, stream, fields)


def has_reader(file: File, format: Format = "auto", version: int = READER_VERSION) -> bool:
    """Whether it is read as a part of its folder."""
    name = parse_name(file.name, version)
    if version == 1:
        return name.extension in version1.EXTENSIONS
    return format == "text" if name.is_source_code else name.format(format) is not None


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
    "text": plain_text,
    "jsonl": functools.partial(json_rows, one_line_array=False),
    "json": json_rows,
    "csv": csv_rows,
    "tsv": functools.partial(csv_rows, delimiters="\t,;"),
    "parquet": numbered(parquet_rows),
    "arrow": numbered(arrow_rows),
    "array_record": numbered(array_record_rows),
    "tfrecord": numbered(tfrecord_rows),
}
