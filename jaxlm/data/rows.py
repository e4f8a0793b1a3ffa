"""A stretch of tokens as a fixed table of rows, each found by arithmetic."""

from dataclasses import dataclass, replace

import numpy as np

from jaxlm.config.sections import Documents
from jaxlm.data.batch import Batch, padding_row
from jaxlm.data.chat.rows import ChatRows
from jaxlm.data.store import TokenStore
from jaxlm.data.stretch import Stretch
from jaxlm.data.tokenizer import Tokenizer

_CONTEXT = 4  # tokens: as many as a character has bytes


@dataclass(frozen=True)
class TextRows:
    """A row's last target is the next row's first input, and the last row is padded: no token is lost."""

    store: TokenStore
    start: int
    stop: int
    seq_len: int
    documents: Documents

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @property
    def targets(self) -> int:
        """The tokens with a loss: all but the first and, unless documents are `joined`, the first of each."""
        if self.store.delimiter:
            return self.store.count(self._has_loss, self.start, self.stop - 1)
        ends = self.store.documents_ended(self.stop - 1) - self.store.documents_ended(self.start)
        return self.tokens - 1 - (0 if self.documents == "joined" else ends)

    def split(self, share: float) -> tuple["TextRows", "TextRows | None"]:
        """Holds out the last tokens, if the share comes to any that can be scored."""
        if (held_out := round(self.tokens * share)) <= 1:
            return self, None
        return replace(self, stop=self.stop - held_out), replace(self, start=self.stop - held_out)

    def text_bytes(self, index: int, tokenizer: Tokenizer) -> int:
        """The UTF-8 bytes that a row adds to the text of those before it."""
        start = self.start + index * self.seq_len
        # A token's text can depend on those before it, and a row can start within a character.
        first = max(start - _CONTEXT, self.start)
        stretch = self.store.read(first, min(start + self.seq_len + 1, self.stop))
        counted = stretch.between(0, start + 1 - first if index else 0)
        return _text_bytes(stretch, tokenizer) - _text_bytes(counted, tokenizer)

    def __len__(self) -> int:
        return -(-max(self.tokens - 1, 0) // self.seq_len)

    def __getitem__(self, index: int) -> Batch:
        if not 0 <= index < len(self):
            raise IndexError(index)
        start = self.start + int(index) * self.seq_len
        ids, closes = stretch = self.store.read(start, min(start + self.seq_len + 1, self.stop))
        filled = len(ids) - 1
        restarts = (closes[:-2].nonzero()[0] + 1).tolist() if self.documents == "isolated" else []
        bounds = np.array([0, *restarts, filled], np.int32)
        lengths = bounds[1:] - bounds[:-1]

        row = padding_row(self.seq_len)
        row.tokens[:filled], row.targets[:filled] = ids[:-1], ids[1:]
        row.segments[:filled] = np.arange(1, len(bounds), dtype=np.int32).repeat(lengths)
        row.positions[:filled] = np.arange(filled, dtype=np.int32) - bounds[:-1].repeat(lengths)
        row.weights[:filled] = self._has_loss(stretch)[:-1]
        return row

    def _has_loss(self, inputs: Stretch) -> np.ndarray:
        """Whether each token is trained to predict the next."""
        delimiter = self.store.delimiter
        if self.documents == "joined_no_eod_loss" and delimiter:
            return inputs.ids != delimiter.id  # as with Megatron's --eod-mask-loss
        # A delimiter that starts a document is also the target that teaches the one before it to stop.
        if self.documents == "joined" or (delimiter and delimiter.comes_first):
            return np.ones_like(inputs.closes)
        return ~inputs.closes


Rows = TextRows | ChatRows


def _text_bytes(stretch: Stretch, tokenizer: Tokenizer) -> int:
    text = "".join(tokenizer.decode(ids.tolist()) for ids in np.split(stretch.ids, np.flatnonzero(stretch.closes) + 1))
    return len(text.replace("\N{REPLACEMENT CHARACTER}", "?").encode())  # each stands for a byte of a cut character
