"""Scores a model on a whole data source, for `jaxlm eval --data`."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np

from jaxlm.data.chat.templates import for_chat
from jaxlm.data.encoding import masked_conversations
from jaxlm.data.sources import ChatSource, ReadStats, Source, TokenSource
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError
from jaxlm.inference.language_model import LanguageModel
from jaxlm.inference.scoring import Passage, total

log = logging.getLogger(__name__)

_DOCUMENTS_AT_ONCE = 512


def evaluate(
    model: LanguageModel, source: Source, seq_len: int | None, limit: int | None, chat_template: str | None = None
) -> dict[str, float]:
    """The loss, perplexity and bits per byte of the first `limit` documents, or of all."""
    stats, tokenizer = ReadStats(), for_chat(model.tokenizer, chat_template) if chat_template else model.tokenizer
    remaining, score = itertools.islice(_documents(source, tokenizer, stats), limit), total([])
    count = size = characters = 0
    while documents := list(itertools.islice(remaining, _DOCUMENTS_AT_ONCE)):
        if count:
            log.info(f"{count:,} documents, {score.tokens:,.0f} tokens")
        score = total([score, *model.score_ids([each for passages, _ in documents for each in passages], seq_len)])
        count += len(documents)
        size += sum(len(text.encode()) for _, text in documents)
        characters += sum(len(text) for _, text in documents)
    stats.warn(source.name)
    if not (score.tokens and size):
        raise InputError(f"{source.name} has no text to score")
    return {
        "loss": score.loss,
        "perplexity": score.perplexity,
        "bits_per_byte": score.bits_per_byte(size),
        "tokens_per_character": score.tokens / characters,
        "tokens": round(score.tokens),
        "documents": count,
    }


def _documents(source: Source, tokenizer: Tokenizer, stats: ReadStats) -> Iterator[tuple[list[Passage], str]]:
    """Each document's passages, tokenized as in training, and its text. `stats` counts the dropped rows."""
    if isinstance(source, ChatSource):
        return _answers(source, tokenizer, stats)
    if isinstance(source, TokenSource):
        stored = source.open(tokenizer.vocab_size, tokenizer).ids_by_document()
        return (([Passage(ids)], tokenizer.decode(ids.tolist())) for ids in stored)
    texts = source.documents(stats)
    return (([Passage(np.append(tokenizer.encode([text])[0], tokenizer.eos_id))], text) for text in texts)


def _answers(source: ChatSource, tokenizer: Tokenizer, stats: ReadStats) -> Iterator[tuple[list[Passage], str]]:
    """Each of the assistant's turns, given as much of what comes before it as fits in a row."""
    if not tokenizer.chat_template:
        raise InputError(
            f"{source.name} holds conversations, but the model has no chat template; "
            "name one with --chat_template, such as plain"
        )
    conversations = stats.good_rows(source.rows(source.files))
    for _, (ids, trains, *_) in masked_conversations(conversations, source, for_chat(tokenizer, None), stats):
        turns = np.flatnonzero(np.diff(trains, prepend=False, append=False)).reshape(-1, 2)
        yield [Passage(ids[:end], start) for start, end in turns], tokenizer.decode(ids[trains].tolist())
