"""Training a SentencePiece BPE that gives back any text exactly, whitespace included."""

import io
from collections.abc import Iterator, Sequence

from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.documents import blocks_of
from jaxlm.data.record import BadRow
from jaxlm.data.sources import ChatSource, TextSource
from jaxlm.errors import InputError

_SAMPLE_CHARACTERS = 50_000_000


def train_sentencepiece(sources: Sequence[TextSource | ChatSource], vocab_size: int) -> bytes:
    """A serialized model with `vocab_size` pieces, or fewer if the text is too short to fill them."""
    import sentencepiece

    lines = [line for source in sources for line in _sample(source, _SAMPLE_CHARACTERS // len(sources))]
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            user_defined_symbols=["\n"],
            minloglevel=2,
        )
    except RuntimeError as error:
        raise InputError(
            f"cannot train a tokenizer of {vocab_size} pieces: raise model.vocab_size, or use --data.tokenizer "
            f"bytes. SentencePiece says: {str(error).rpartition('] ')[2]}"
        ) from None
    return model.getvalue()


def _sample(source: TextSource | ChatSource, characters: int) -> Iterator[str]:
    """The source's first lines, cut short enough that SentencePiece skips none."""
    for row in source.rows(source.files):
        if isinstance(row, BadRow):
            continue
        text = ""
        for block in blocks_of(row.text if isinstance(row, Conversation) else row):
            text += block[: characters - len(text)]
            if len(text) == characters:
                break
        for line in text.split("\n"):
            yield from (line[start : start + 1000] for start in range(0, len(line), 1000))
        characters -= len(text)
        if characters <= 0:
            return
