"""The one step from a record to a document."""

from collections.abc import Iterator, Sequence

from jaxlm.data.record import NOT_UTF8, RECORD_LIMIT, TOO_LONG, BadRow, LongText, Record, utf8_size

Document = str | LongText
EMPTY = "the text is empty"  # left out and counted, but never an error
_NAME_THE_FIELDS = (
    "Name the field in data.text_field; or give conversations as a source of their own, and map their fields "
    "as in --data.rename question=prompt answer=completion"
)


def to_document(record: Record, fields: Sequence[str]) -> Document | BadRow:
    """The text in the first of `fields` that the record has."""
    if isinstance(record.row, LongText):
        return record.row
    text, field = record.row, None
    if isinstance(record.row, dict):
        for field in fields:
            if field in record.row:
                break
        else:
            found = ", ".join(map(repr, record.row)) or "no fields"
            wanted = " or ".join(map(repr, fields))
            return BadRow(record.place, f"no field {wanted}; found {found}. {_NAME_THE_FIELDS}")
        text = record.row[field]
    if isinstance(text, bytes):
        text = text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        holder = "the row" if field is None else f"the field {field!r}"
        return BadRow(record.place, f"{holder} holds {'null' if text is None else type(text).__name__}, not text")
    size = utf8_size(text)
    if size is None or size > RECORD_LIMIT:
        return BadRow(record.place, TOO_LONG if size else NOT_UTF8)
    return text if text and not text.isspace() else BadRow(record.place, EMPTY)


def blocks_of(document: Document) -> Iterator[str]:
    return iter([document]) if isinstance(document, str) else document.blocks
