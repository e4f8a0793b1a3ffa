"""A model's loss on a whole data source, also in units that do not depend on its tokenizer."""

import itertools
import logging
import math
from collections.abc import Iterator

import numpy as np

from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.encoding import masked_conversations
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.documents import EMPTY
from jaxlm.data.readers import BadRow
from jaxlm.data.sources import ChatSource, Source, TokenSource
from jaxlm.data.tally import Tally, report_losses
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError
from jaxlm.inference.language_model import LanguageModel
from jaxlm.inference.passages import Passage
from jaxlm.inference.scoring import total

log = logging.getLogger(__name__)

_DOCUMENTS_AT_ONCE = 512


def evaluate(model: LanguageModel, source: Source, seq_len: int | None, limit: int | None) -> dict[str, float]:
    remaining, score = itertools.islice(_documents(source, model.tokenizer), limit), total([])
    count = size = characters = 0
    while documents := list(itertools.islice(remaining, _DOCUMENTS_AT_ONCE)):
        if count:
            log.info(f"{count:,} documents, {score.tokens:,.0f} tokens")
        score = total([score, *model.score_ids([each for passages, _ in documents for each in passages], seq_len)])
        count += len(documents)
        size += sum(len(text.encode()) for _, text in documents)
        characters += sum(len(text) for _, text in documents)
    if not (score.tokens and size):
        raise InputError(f"{source.name} has no text to score")
    return {
        "loss": score.loss,
        "perplexity": score.perplexity,
        "bits_per_byte": score.nats / math.log(2) / size,
        "tokens_per_character": score.tokens / characters,
        "tokens": round(score.tokens),
        "documents": count,
    }


def _documents(source: Source, tokenizer: Tokenizer) -> Iterator[tuple[list[Passage], str]]:
    """What is scored of each, framed as in training, and its text."""
    if isinstance(source, ChatSource):
        return _answers(source, tokenizer)
    if isinstance(source, TokenSource):
        stored = source.open(tokenizer.vocab_size).ids_by_document()
        return (([Passage(ids)], tokenizer.decode(ids.tolist())) for ids in stored)
    return (([Passage(np.append(tokenizer.encode([text])[0], tokenizer.eos_id))], text) for text in source.documents())


def _answers(source: ChatSource, tokenizer: Tokenizer) -> Iterator[tuple[list[Passage], str]]:
    """Each of the assistant's turns, given as much of what comes before it as fits in a row."""
    if not tokenizer.chat_template:
        raise InputError(f"{source.name} holds conversations, but the model has no chat template to write them with")
    tally = Tally()

    def conversations() -> Iterator[Conversation]:
        for row in source.rows(source.files):
            if isinstance(row, BadRow):
                tally.add("target-less" if row.cause == EMPTY else "bad", row)
            else:
                yield row

    for _, (ids, trains, _) in masked_conversations(conversations(), source, for_chat(tokenizer, None), tally):
        turns = np.flatnonzero(np.diff(trains, prepend=False, append=False)).reshape(-1, 2)
        yield [Passage(ids[:end], start) for start, end in turns], tokenizer.decode(ids[trains].tolist())
    report_losses(source.name, tally, is_total=False)
