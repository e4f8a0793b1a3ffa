"""Parquet, a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

_BUFFER = 2**20


def parquet_rows(path: str, stream: IO[bytes], fields: Sequence[str]) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    # Without a buffer size, a whole row group is read at once, and that may be the whole file.
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True)
    columns = [name for name in table.schema_arrow.names if name in fields] or None
    for batch in table.iter_batches(256, columns=columns, use_threads=False):
        yield from ({name: _without_nulls(value) for name, value in row.items()} for row in batch.to_pylist())


def _without_nulls(value: Any) -> Any:
    """A column of objects gives each the fields of all, so a tool call would gain other calls' arguments."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
