"""Reading a file as a stream of records. Its name decides the decompressor and the format.

The readers of Parquet, Arrow and TFDS are here. Those of plain text, JSON and CSV are in `text_readers.py`.
"""

import bz2
import functools
import gzip
import itertools
import json
import lzma
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from jaxlm._compat import prepared_tfds_builder
from jaxlm.config.sections import READER_VERSION, Format
from jaxlm.data import text_readers
from jaxlm.data.files import File, OnRead, files_in
from jaxlm.data.records import Record, Records, reporting_read_errors
from jaxlm.data.text_readers import BLOCK, head_of
from jaxlm.errors import InputError
from jaxlm.storage import full_path, is_remote

TFDS_PREFIX = "tfds:"
TFDS_MARKER = "features.json"  # lies beside the files of a prepared dataset

_FORMATS = {
    **dict.fromkeys(["txt", "text", "md"], "text"),
    **dict.fromkeys(["jsonl", "ndjson", "jl", "jsonlines", "ldjson"], "jsonl"),
    **{name: name for name in ["json", "csv", "tsv", "parquet", "arrow", "array_record", "tfrecord"]},
}
_VERSION_1_EXTENSIONS = "txt text md jsonl ndjson json csv tsv parquet array_record tfrecord".split()  # noqa: SIM905
# Source code is text when it is named or matched by a glob. In a folder, it is usually the script that made the data.
_SOURCE_CODE = re.compile(
    "adoc|asm|bash|bat|c|cc|clj|cmake|cpp|cs|css|cu|cuh|cxx|dart|el|erl|ex|exs|f90|go|h|hpp|hs|htm|html|java|js|jsx|kt|"
    "lean|lisp|lua|m|markdown|mdx|ml|php|pl|proto|ps1|py|pyi|pyx|r|rb|rs|rst|s|scala|scss|sh|sql|swift|tex|ts|tsx|"
    "v|vue|zig|zsh"
)
_FORMAT_SETTING = "data.format (--format in jaxlm eval)"
_UNPACK = "unpack it, and give the folder as the source"
# Files that are never read: how each starts, and its message.
_SIGNATURES = {
    rb"version https://git-lfs\.github\.com/spec/v1\r?\n": "a Git LFS pointer, not the data; run `git lfs pull`",
    rb"(\.\./)*(\.git)?/annex/objects/\S+\s*\Z": "a git-annex pointer, not the data; run `git annex get`",
    rb"PK\x03\x04.*(xl/(work|theme|_rels)|\.spreadsheet)": "a spreadsheet; save it as CSV in UTF-8",
    rb"PK\x03\x04.*(\[Content_Types\]\.xml|word/document|mimetypeapplication/)|\xd0\xcf\x11\xe0|\{\\rtf1": (
        "an office document or an e-book; save it as plain text, or a spreadsheet as CSV, in UTF-8"
    ),
    rb"PK\x03\x04": f"a zip archive; {_UNPACK}",
    rb".{257}ustar(\x0000|  \0)": f"a tar archive; {_UNPACK}",
    rb"7z\xbc\xaf|Rar!\x1a": f"a 7z or RAR archive; {_UNPACK}",
    rb"%PDF-\d\.\d *[\r\n%]": "a PDF; extract its text first, as `pdftotext` does",
    rb"SQLite format 3\0": "an SQLite database; export the table as CSV or JSON lines",
    rb"\x04\x22\x4d\x18": "compressed with LZ4; decompress it",
}
# Files that are read only in some formats: how each starts, those formats, and its message in any other.
_MISNAMED = {
    rb"\x1f\x8b\x08": (["gz"], "compressed with gzip; rename it to end in .gz"),
    rb"\x28\xb5\x2f\xfd": (["zst", "zstd"], "compressed with Zstandard; rename it to end in .zst"),
    rb"BZh\d1AY&SY": (["bz2"], "compressed with bzip2; rename it to end in .bz2"),
    rb"\xfd7zXZ\0": (["xz"], "compressed with xz; rename it to end in .xz"),
    rb"PAR1\x15": (["parquet"], "Parquet; rename it to end in .parquet"),
    rb"ARROW1\0\0|\xff\xff\xff\xff...\0": (["arrow"], "Arrow; rename it to end in .arrow"),
    rb"(?i)\s*<(!doctype )?html": (["text", ""], "a web page, as a failed download leaves; download the file itself"),
    rb"\s*```": (["text", ""], "in a Markdown code fence; delete the two lines of backticks"),
}
_JSON_LINES = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:.*\}\s*(\n\{\s*"|\Z)')
_JSON_ARRAY = re.compile(rb'\s*\[\s*\{\s*"[^"\n]*"\s*:')

_ARROW_BATCH_ROWS = 256
_ARROW_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_ARROW_JSON = "extension<arrow.json>"


def read_records(
    file: File,
    fields: Sequence[str],
    on_read: OnRead | None = None,
    format: Format = "auto",
    version: int = READER_VERSION,
) -> Records:
    """Yields a file's rows. A columnar format reads only `fields`, if it has any of them.

    Damage that hides where the next row starts raises `InputError`. Other damage gives a `BadRow`.
    """
    extension, compression = _extensions(file.name, version)
    kind = _format_of(extension, format)
    with reporting_read_errors(file.path), file.open(on_read) as stored:
        stream = _OPENERS[compression](stored) if compression else stored
        if version > 1:
            if compression:  # an LFS pointer or a failed download has the name of the real file
                _check_signature(file.path, head_of(stored), compression)
            _check_signature(file.path, head_of(stream), kind)
            if format == "auto":
                _check_extension(file.path, head_of(stream), extension)
        elif format == "auto" and extension not in _VERSION_1_EXTENSIONS:
            kind = "text"
        yield from _parse(file.path, stream, kind, fields, version)


def has_reader(file: File, format: Format, version: int) -> bool:
    """Whether the file is read when its folder is the source."""
    extension, _ = _extensions(file.name, version)
    if version == 1:
        return extension in _VERSION_1_EXTENSIONS
    return format == "text" if _SOURCE_CODE.fullmatch(extension) else bool(_format_of(extension, format))


def _parse(path: str, stream: IO[bytes], format: str, fields: Sequence[str], version: int) -> Records:
    if format == "text":
        return text_readers.read_text(path, stream)
    if format in ("json", "jsonl"):
        return (text_readers.read_json if version > 1 else text_readers.read_json_v1)(path, stream, format)
    if format in ("csv", "tsv"):
        return (text_readers.read_csv if version > 1 else text_readers.read_csv_v1)(path, stream, fields, format)
    if format == "parquet":
        rows = _rows_of(_parquet_batches(stream, fields), decodes_json=version > 1)
    elif format == "arrow":
        rows = _rows_of(_arrow_batches(stream, fields), decodes_json=True)
    else:
        rows = _tfds_examples(path, _tfrecords(stream) if format == "tfrecord" else _array_records(path, stream))
    return (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


# Detecting the format


def _extensions(name: str, version: int) -> tuple[str, str]:
    """Returns the extensions of the format and of the compression. Either may be empty."""
    name = re.sub(r"-\d+-of-\d+$", "", name.lower())  # TFDS numbers its files after the extension
    if version > 1:
        name = re.sub(r"(\.\d+|-\d+-of-\d+)(?=(\.\w+)?$)", "", re.sub(r"\.tgz$", ".tar.gz", name))  # as `split` does
    _, *extensions = name.split(".")
    compression = extensions.pop() if extensions and extensions[-1] in _OPENERS else ""
    return extensions[-1] if extensions else "", compression


def _format_of(extension: str, given: Format) -> str:
    """Empty if unknown. `data.format` also overrides the ambiguous extensions: `.txt`, and `.jl`, which Julia uses."""
    known = _FORMATS.get(extension) or ("text" if _SOURCE_CODE.fullmatch(extension) else "")
    return given if given != "auto" and (not known or extension in ("txt", "text", "jl")) else known


def _check_signature(path: str, head: bytes, format: str) -> None:
    """Raises if the file's first bytes show that it is not in `format`."""
    for signature, content in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise InputError(f"{path} is {content}")
    for signature, (formats, content) in _MISNAMED.items():
        if format not in formats and re.match(signature, head, re.DOTALL):
            raise InputError(f"{path} is {content}")


def _check_extension(path: str, head: bytes, extension: str) -> None:
    """Raises if the extension names no format, or if a `.txt` or `.jl` file looks like another format."""
    if not _format_of(extension, "auto"):
        raise InputError(
            f"{path}: cannot tell the format from the file name; give it an extension such as .txt or .jsonl, or "
            f"set {_FORMAT_SETTING} to text, jsonl, json, csv, tsv or parquet"
        )
    if extension in ("txt", "text") and _JSON_LINES.match(head):
        raise InputError(f"{path} looks like JSON lines; set {_FORMAT_SETTING} to jsonl, or to text if it is prose")
    if extension in ("txt", "text") and _JSON_ARRAY.match(head):
        raise InputError(f"{path} looks like JSON; set {_FORMAT_SETTING} to json, jsonl or, if it is prose, text")
    if extension == "jl" and head.lstrip()[:1] not in b'{["':
        raise InputError(f"{path} does not look like JSON lines; if it is Julia, set {_FORMAT_SETTING} to text")


def _open_zstd(stream: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(stream)


_OPENERS: dict[str, Any] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zst": _open_zstd, "zstd": _open_zstd}


# Parquet and Arrow


def _parquet_batches(stream: IO[bytes], fields: Sequence[str]) -> Iterator[Any]:
    import pyarrow.parquet

    # Without a buffer size, a whole row group is read at once, and that may be the whole file.
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True)
    columns = _select_columns(table.schema_arrow.names, fields)
    return table.iter_batches(_ARROW_BATCH_ROWS, columns=columns, use_threads=False)


def _arrow_batches(stream: IO[bytes], fields: Sequence[str]) -> Iterator[Any]:
    """Reads either of Arrow's layouts: a file with an index, or the stream that `datasets` writes."""
    import pyarrow.ipc

    has_index = head_of(stream).startswith(b"ARROW1")
    try:
        reader = (pyarrow.ipc.open_file if has_index else pyarrow.ipc.open_stream)(stream)
        columns = _select_columns(reader.schema.names, fields)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if has_index else reader:
            batch = batch.select(columns) if columns else batch
            batch.validate(full=True)  # Arrow trusts the offsets that it reads
            yield from (batch.slice(start, _ARROW_BATCH_ROWS) for start in range(0, len(batch), _ARROW_BATCH_ROWS))
    except MemoryError:
        raise ValueError("a batch claims to be larger than memory") from None
    if not has_index:
        stream.seek(-len(_ARROW_END_OF_STREAM), os.SEEK_CUR)
        if stream.read(len(_ARROW_END_OF_STREAM) + 1) != _ARROW_END_OF_STREAM:
            raise ValueError("it does not end with its end-of-stream marker")


def _select_columns(names: Sequence[str], fields: Sequence[str]) -> list[str] | None:
    """The columns to read, or None for all. Matching ignores case, so that a message can point out a misspelt name."""
    wanted = {field.lower() for field in fields}
    return [name for name in names if name.strip().lower() in wanted] or None


def _rows_of(batches: Iterable[Any], decodes_json: bool) -> Iterator[dict[str, Any]]:
    for batch in batches:
        json_columns = [column for column in batch.schema if decodes_json and _ARROW_JSON in str(column.type)]
        for row in batch.to_pylist():
            row = {name: _without_nulls(value) for name, value in row.items()}
            for column in json_columns:
                row[column.name] = _decode_json(row[column.name], column.type)
            yield row


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct the fields of all the others, as nulls. A tool call would gain other calls' arguments."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _decode_json(value: Any, kind: Any) -> Any:
    """`datasets` stores values that share no type, such as messages with and without tool calls, as JSON text."""
    if isinstance(value, dict):
        return {name: _decode_json(item, kind[name].type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decode_json(item, kind.value_type) for item in value]
    return json.loads(value) if isinstance(value, str) and str(kind) == _ARROW_JSON else value


# TensorFlow Datasets, without TensorFlow


def tfds_files(name: str, split: str) -> list[File]:
    """The files of one split. `name` is `tfds:NAME[/CONFIG][:VERSION]`, or the folder of one version."""
    builder = _tfds_builder(name if name.startswith(TFDS_PREFIX) else full_path(name))
    splits = builder.info.splits
    if split not in splits:
        raise InputError(f"{name} has no split {split!r}; add one of {', '.join(f'#{known}' for known in splits)}")
    present = {file.name: file for file in files_in(full_path(builder.data_dir))}
    if missing := [wanted for wanted in splits[split].filenames if wanted not in present]:
        raise InputError(f"{builder.data_dir} is missing {missing[0]}; copy or build the dataset again")
    return [present[wanted] for wanted in splits[split].filenames]


def _array_records(path: str, stream: IO[bytes]) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    with tempfile.NamedTemporaryFile() as copy:
        if is_remote(path):  # the library takes a path, not a stream
            shutil.copyfileobj(stream, copy)
            copy.flush()
        reader = ArrayRecordReader(copy.name if is_remote(path) else path)
        yield from (reader.read() for _ in range(reader.num_records()))
        reader.close()


def _tfrecords(stream: Any) -> Iterator[bytes]:
    """Grain's TFRecord reader is not used, because it takes only local files and ignores their checksums."""
    import google_crc32c

    def checked(size: int) -> bytes:
        blocks = (stream.read(min(BLOCK, size - start)) for start in range(0, size, BLOCK))  # the size may be false
        content, stored = b"".join(itertools.takewhile(bool, blocks)), stream.read(4)
        crc = google_crc32c.value(content)
        if stored != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
            raise ValueError("a record does not match its checksum")
        return content

    while stream.peek(1):
        yield checked(int.from_bytes(checked(8), "little"))


def _tfds_examples(path: str, serialized: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    folder, _, name = path.rpartition("/")
    info, count = _tfds_info(folder), 0
    for record in serialized:
        yield info.features.deserialize_example_np(record)
        count += 1
    for split in info.splits.values():
        if count < (expected := dict(zip(split.filenames, split.shard_lengths, strict=True)).get(name, 0)):
            raise ValueError(f"it has {count:,} of its {expected:,} records")


@functools.lru_cache(maxsize=1)
def _tfds_info(folder: str) -> Any:
    return _tfds_builder(folder).info


def _tfds_builder(location: str) -> Any:
    import tensorflow_datasets as tfds

    if (name := location.removeprefix(TFDS_PREFIX)) == location:
        try:
            return tfds.builder_from_directory(location)
        except (OSError, ValueError) as error:
            raise InputError(f"{location} is not a prepared TFDS dataset: {error}") from None
    try:
        return prepared_tfds_builder(name)
    except ValueError:  # which includes `DatasetNotFoundError`
        raise InputError(
            f"no TFDS dataset {name} in $TFDS_DATA_DIR or ~/tensorflow_datasets; "
            f"prepare it with `tfds build {name} --file_format array_record`, or give its folder as the source"
        ) from None
