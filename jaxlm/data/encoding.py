"""Documents into tokens, in pieces of bounded size, with the ids that each would get whole."""

import collections
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jaxlm.data.documents import Document, blocks_of
from jaxlm.data.record import RECORD_LIMIT, LongText
from jaxlm.data.stretch import Stretch
from jaxlm.data.tally import Tally
from jaxlm.data.tokenizer import SentencePieceTokenizer, Tokenizer
from jaxlm.errors import InputError

PIECE_CHARACTERS = 2**16
_CONTEXT = 256  # characters on each side of a cut: more than a token, or a tokenizer's look ahead, spans
# SentencePiece slows down as its input grows, and its tokens are short. Others pay more for each cut than they save.
_SENTENCEPIECE_CHARACTERS, _SENTENCEPIECE_CONTEXT = 2**12, 64
_CUTS = re.compile(r"\w\b|\n(?=\S)")  # the end of a word, or the start of a line
_BATCH_CHARACTERS = 2**19  # for each core


class Piece(NamedTuple):
    text: str
    repeated_characters: int = 0  # it starts with the end of the piece before,
    repeated_tokens: int = 0  # whose ids, and any BOS, are dropped
    closes: bool = True

    @property
    def weight(self) -> int:
        """In characters, with an allowance for what even the shortest piece costs."""
        return len(self.text) + 64


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.vocab_size = tokenizer, tokenizer.vocab_size
        self.settings = [tokenizer.fingerprint, tokenizer.eos_id, PIECE_CHARACTERS, _SENTENCEPIECE_CHARACTERS]

    def pieces(self, document: Document) -> Iterator[Piece]:
        return cut(document, self._tokenizer)

    def encode(self, pieces: Iterable[Piece], tally: Tally) -> Iterator[Stretch]:
        def counted() -> Iterator[Piece]:
            for piece in pieces:
                tally.characters += len(piece.text) - piece.repeated_characters
                yield piece

        return encode(counted(), self._tokenizer)


def cut(document: Document, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Cuts only where the tokenizer shows that the text after a place does not change the ids before it."""
    if isinstance(document, str) and len(document) <= PIECE_CHARACTERS:
        yield Piece(document)
        return
    length, context = PIECE_CHARACTERS, _CONTEXT
    if isinstance(tokenizer, SentencePieceTokenizer):
        length, context = min(length, _SENTENCEPIECE_CHARACTERS), _SENTENCEPIECE_CONTEXT
    text, repeated, searched = "", (0, 0), length
    for block in blocks_of(document):
        text, start = text + block, 0
        while match := _CUTS.search(text, searched):
            if (place := match.end()) > len(text) - context:
                break
            (before,) = tokenizer.encode([text[place - context : place]])
            (around,) = tokenizer.encode([text[place - context : place + context]])
            searched = place
            if np.array_equal(before, around[: len(before)]):
                yield Piece(text[start:place], *repeated, closes=False)
                start, repeated, searched = place - context, (context, len(before)), place + length
        text, searched = text[start:], max(searched, len(text) - context - 1) - start
        if len(text) > RECORD_LIMIT and isinstance(document, LongText):  # any other is within the limit
            raise InputError(
                f"{document.path}: over {RECORD_LIMIT >> 20} MiB of text has no end of a word, from {text[:30]!r} on; "
                "break it into lines, or into several documents"
            )
    yield Piece(text, *repeated)


def encode(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Stretch]:
    """The tokens of `pieces`, with an EOS after each document.

    A tokenizer spreads a batch over all cores without the GIL. Two batches are in it at once, so that no
    core idles at the end of one, while this thread reads the next.
    """
    waiting: collections.deque[Future[Stretch]] = collections.deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in _batches(pieces, _BATCH_CHARACTERS * (os.cpu_count() or 1)):
            waiting.append(pool.submit(_encode_batch, batch, tokenizer))
            if len(waiting) > 2:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _batches(pieces: Iterable[Piece], weight: int) -> Iterator[list[Piece]]:
    batch, room = [], weight
    for piece in pieces:
        batch.append(piece)
        if (room := room - piece.weight) <= 0:
            yield batch
            batch, room = [], weight
    if batch:
        yield batch


def _encode_batch(pieces: Sequence[Piece], tokenizer: Tokenizer) -> Stretch:
    eos, arrays, ends, length = np.array([tokenizer.eos_id], np.int32), [], [], 0
    for piece, ids in zip(pieces, tokenizer.encode([piece.text for piece in pieces]), strict=True):
        arrays.append(ids[piece.repeated_tokens :])
        length += len(arrays[-1])
        if piece.closes:
            arrays.append(eos)
            ends.append(length)
            length += 1
    closes = np.zeros(length, bool)
    closes[ends] = True
    return Stretch(np.concatenate(arrays), closes)
