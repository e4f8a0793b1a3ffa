"""The data's settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jaxlm.config.fields import Count, Fraction, Section

Documents = Literal["isolated", "joined", "joined_no_eod_loss"]


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """The text, and how it becomes rows of tokens."""

    train: str | tuple[str, ...] = "builtin"
    """Sources to train on: text or JSONL files, or `builtin`, which is Python's standard library."""
    valid: str | tuple[str, ...] = ()
    """Sources to validate on. With none, `data.holdout` is taken from the training data."""
    holdout: Fraction = 0.01
    """With no `data.valid`: the share of tokens, at the end of each source, kept for validation."""
    tokenizer: str | None = None
    """`bytes` or a SentencePiece model file. With none, one is trained on `data.train`."""
    seq_len: Count = 256
    """Tokens in a row."""
    documents: Documents = "isolated"
    """Whether attention, positions and targets stop at a document's end (`isolated`), or run on
    (`joined`), or run on with no loss where the input is the end-of-document token."""
    cache_dir: str | None = None
    """Where tokenized data is kept. By default, `jaxlm` in $XDG_CACHE_HOME or ~/.cache."""

    def problems(self) -> Iterator[str]:
        if not self.train:
            yield "data.train names no source"
