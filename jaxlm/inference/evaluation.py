"""A model's loss on a whole data source, also in units that do not depend on its tokenizer."""

import itertools
import logging
import math
from collections.abc import Iterator

import numpy as np

from jaxlm.data.sources import Source, TokenSource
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
        score = total([score, *model.score_ids([Passage(ids) for ids, _ in documents], seq_len)])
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


def _documents(source: Source, tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, str]]:
    """Each one's ids, framed as in training, and its text."""
    if isinstance(source, TokenSource):
        return ((ids, tokenizer.decode(ids.tolist())) for ids in source.open(tokenizer.vocab_size).ids_by_document())
    return ((np.append(tokenizer.encode([text])[0], tokenizer.eos_id), text) for text in source.documents())
