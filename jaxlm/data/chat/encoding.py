"""Conversations into stored tokens. Each is twice its id, plus one if it trains, so checksums cover the mask."""

from collections.abc import Iterable, Iterator

import numpy as np

from jaxlm.config.sections import DataConfig
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.masking import Masker
from jaxlm.data.record import BadRow
from jaxlm.data.sources import ChatSource
from jaxlm.data.stretch import Stretch, joined
from jaxlm.data.tally import Tally
from jaxlm.data.tokenizer import JsonTokenizer

_AT_ONCE = 256  # conversations in a stretch


def masked_conversations(
    conversations: Iterable[Conversation],
    source: ChatSource,
    tokenizer: JsonTokenizer,
    tally: Tally,
    keeps_reasoning: bool = False,
) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray, int]]]:
    """Each one's place and tokens. Those that are left out, or that the template loses a part of, go to `tally`."""
    mask = Masker(tokenizer, keeps_reasoning)
    for conversation in conversations:
        if not conversation.trained:
            tally.add("target-less", BadRow(conversation.place, "no message of the assistant is to be trained"))
        elif isinstance(masked := mask(conversation), BadRow):
            tally.add("bad", source.passed_over(masked))
        else:
            if masked.loss:
                tally.add("incomplete", BadRow(conversation.place, masked.loss))
            yield conversation.place, (masked.ids, masked.trains, masked.characters)


class ChatEncoder:
    def __init__(self, source: ChatSource, tokenizer: JsonTokenizer, data: DataConfig) -> None:
        self._source, self._tokenizer, self._seq_len, self._too_long = source, tokenizer, data.seq_len, data.too_long
        self.vocab_size = 2 * tokenizer.vocab_size
        self.settings = [tokenizer.fingerprint, source.rename, data.seq_len, data.too_long]
        self._keeps_reasoning = data.keep_reasoning
        if data.keep_reasoning:
            self.settings.append("keep_reasoning")

    def pieces(self, conversation: Conversation) -> Iterable[Conversation]:
        return [conversation]

    def encode(self, conversations: Iterable[Conversation], tally: Tally) -> Iterator[Stretch]:
        waiting, room = [], self._seq_len + 1  # the last token is only a target
        for place, (ids, trains, characters) in masked_conversations(
            conversations, self._source, self._tokenizer, tally, self._keeps_reasoning
        ):
            if trains[room:].any():
                excess = f"its {len(ids):,} tokens need a data.seq_len above {self._seq_len:,}"
                if self._too_long == "drop":
                    tally.add("dropped", BadRow(place, excess))
                    continue
                if not trains[:room].any():
                    tally.add("target-less", BadRow(place, f"{excess}, and the assistant's come after the cut"))
                    continue
                tally.add("truncated", BadRow(place, excess))
            kept = ids[:room]
            tally.characters += characters * len(kept) // len(ids)
            tally.special_ids.update(self._tokenizer.added_tokens.keys() & set(kept.tolist()))
            waiting.append(Stretch(2 * kept + trains[:room], np.arange(len(kept)) == len(kept) - 1))
            if len(waiting) == _AT_ONCE:
                yield joined(waiting)
                waiting = []
        if waiting:
            yield joined(waiting)
