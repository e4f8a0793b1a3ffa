"""Everything that is wrong with the data, where preparation stops at the first."""

import collections
from collections.abc import Generator, Iterator

from jaxlm.config.data import DataConfig, listed
from jaxlm.data.documents import EMPTY, blocks_of
from jaxlm.data.readers import BadRow
from jaxlm.data.sources import TextSource, TokenSource, locate_source
from jaxlm.errors import InputError


def data_problems(data: DataConfig, vocab_size: int) -> Iterator[str]:
    """Reads every source to its end, and writes nothing. Token files may hold ids below `vocab_size`."""
    for name in dict.fromkeys(listed(data.train) + listed(data.valid)):
        try:
            source = locate_source(name, data.text_field, skips_bad_rows=True)
            if isinstance(source, TokenSource):
                is_empty = not sum(1 for _ in source.open(vocab_size).stretches())
            else:
                is_empty = not (yield from _text_problems(source))
            if is_empty:
                yield f"{name} holds no document"
        except InputError as error:
            yield str(error)


def _text_problems(source: TextSource) -> Generator[str, None, int]:
    """Returns the number of good documents."""
    documents = 0
    for file in source.files:
        try:
            for row in source.rows([file]):
                if not isinstance(row, BadRow):
                    collections.deque(blocks_of(row), maxlen=0)
                    documents += 1
                elif row.cause != EMPTY:
                    yield str(row)
        except InputError as error:  # the rest of this file is lost, but not the next
            yield str(error)
    return documents
