"""Everything that is wrong with the data, where preparation stops at the first."""

import collections
from collections.abc import Generator, Iterator

from jaxlm.config.sections import DataConfig, listed
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.masking import Masker
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.encoding import cut
from jaxlm.data.record import BadRow, LongText
from jaxlm.data.sources import ChatSource, Source, TextSource, TokenSource, is_fault, locate_source, unused_renames
from jaxlm.data.tally import EXCLUDED, Tally, report_losses
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError


def data_problems(data: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> Iterator[str]:
    """Reads every source to its end, and writes nothing. Token files may hold ids below `vocab_size`."""
    sources: list[Source] = []
    named = [(name, False) for name in listed(data.train)] + [(name, True) for name in listed(data.valid)]
    for name, held_out in named:
        try:
            source = locate_source(name, data.text_field, True, data.rename, data.format, data.version, held_out)
            is_repeated = any((name, source.files) == (earlier.name, earlier.files) for earlier in sources)
            if is_repeated and (isinstance(source, TokenSource) or not source.names_splits(source.files[0])):
                continue
            sources.append(source)
            if isinstance(source, TokenSource):
                source.check_indexes()
                is_empty = not sum(1 for _ in source.open(vocab_size, tokenizer).stretches())
            else:
                mask = None
                try:
                    if isinstance(source, ChatSource):
                        mask = Masker(for_chat(tokenizer, data.chat_template), data.keep_reasoning)
                except InputError as error:  # roles, order and tool calls can be checked without a template
                    yield f"{name}: {error}"
                is_empty = not (yield from _row_problems(source, tokenizer, mask))
            if is_empty:
                yield f"{name} holds no document"
        except InputError as error:
            yield str(error)
    yield from unused_renames("data.rename", sources)


def _row_problems(
    source: TextSource | ChatSource, tokenizer: Tokenizer, mask: Masker | None
) -> Generator[str, None, int]:
    """Returns the number of good documents."""
    documents, tally = 0, Tally()
    for file in source.files:
        try:
            for row in source.rows([file]):
                if isinstance(row, Conversation):
                    if isinstance(masked := mask(row) if mask else None, BadRow):
                        yield str(masked)
                    elif masked and masked.loss:
                        tally.add("incomplete", BadRow(row.place, masked.loss))
                elif isinstance(row, LongText):
                    collections.deque(cut(row, tokenizer), maxlen=0)
                elif isinstance(row, BadRow) and is_fault(row):
                    yield str(row)
                elif isinstance(row, BadRow) and row.cause.startswith(EXCLUDED):
                    tally.add("excluded", row)
                documents += not isinstance(row, BadRow)
        except InputError as error:  # the rest of this file is lost, but not the next
            yield str(error)
    report_losses(source.name, tally, is_total=False)
    return documents
