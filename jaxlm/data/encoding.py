"""Turning documents and conversations into the tokens that the cache stores."""

import collections
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.masking import Masked, Masker
from jaxlm.data.records import RECORD_LIMIT, BadRow, Document, LongText, blocks_of
from jaxlm.data.sources import ChatSource, ReadStats
from jaxlm.data.store import TokenSpan, concatenate_spans
from jaxlm.data.tokenizer import JsonTokenizer, SentencePieceTokenizer, Tokenizer
from jaxlm.errors import InputError

PIECE_CHARACTERS = 2**16
_CONTEXT = 256  # characters on each side of a cut: longer than any token, or any tokenizer's lookahead
# SentencePiece slows down as its input grows, and its tokens are short. For other tokenizers, more cuts cost time.
_SENTENCEPIECE_CHARACTERS, _SENTENCEPIECE_CONTEXT = 2**12, 64
_CUTS = re.compile(r"\w\b|\n(?=\S)")  # the end of a word, or the start of a line
_BATCH_CHARACTERS = 2**19  # for each core
_CONVERSATIONS_PER_SPAN = 256


class Piece(NamedTuple):
    """A document, or a part of a long one. A later part starts with an overlap, whose tokens are dropped."""

    text: str
    overlap_characters: int = 0
    overlap_tokens: int = 0  # with the BOS, if the tokenizer adds one
    is_end: bool = True  # of its document

    @property
    def size(self) -> int:
        """In characters, plus an allowance for the fixed cost of a piece."""
        return len(self.text) + 64


class TextEncoder:
    """Tokenizes documents in pieces of bounded size. The ids are those that each document would get whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.vocab_size = tokenizer, tokenizer.vocab_size
        self.cache_key = [tokenizer.fingerprint, tokenizer.eos_id, PIECE_CHARACTERS, _SENTENCEPIECE_CHARACTERS]

    def pieces(self, documents: Iterable[Document]) -> Iterator[Piece]:
        for document in documents:
            yield from split_document(document, self._tokenizer)

    def encode(self, pieces: Iterable[Piece], stats: ReadStats) -> Iterator[TokenSpan]:
        """Yields the tokens of `pieces`, with an EOS after each document.

        A tokenizer spreads a batch over all cores and releases the GIL. Two batches run at once, so that no core
        idles at the end of a batch, while this thread reads the next.
        """
        pending: collections.deque[Future[TokenSpan]] = collections.deque()
        with ThreadPoolExecutor(2) as pool:
            for batch in map(list, group_by_size(pieces, _BATCH_CHARACTERS * (os.cpu_count() or 1))):
                stats.characters += sum(len(piece.text) - piece.overlap_characters for piece in batch)
                pending.append(pool.submit(self._encode_batch, batch))
                if len(pending) > 2:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _encode_batch(self, pieces: Sequence[Piece]) -> TokenSpan:
        eos, arrays, ends, length = np.array([self._tokenizer.eos_id], np.int32), [], [], 0
        for piece, ids in zip(pieces, self._tokenizer.encode([piece.text for piece in pieces]), strict=True):
            arrays.append(ids[piece.overlap_tokens :])
            length += len(arrays[-1])
            if piece.is_end:
                arrays.append(eos)
                ends.append(length)
                length += 1
        is_end = np.zeros(length, bool)
        is_end[ends] = True
        return TokenSpan(np.concatenate(arrays), is_end)


class ChatEncoder:
    """Tokenizes conversations. A token is stored as `2 * id + has_loss`, so the checksums cover the loss mask."""

    def __init__(self, source: ChatSource, tokenizer: JsonTokenizer, data: DataConfig) -> None:
        self._source, self._tokenizer, self._data = source, tokenizer, data
        self.vocab_size = 2 * tokenizer.vocab_size
        self.cache_key = [tokenizer.fingerprint, source.rename, data.seq_len, data.too_long]
        if data.keep_reasoning:
            self.cache_key.append("keep_reasoning")

    def pieces(self, conversations: Iterable[Conversation]) -> Iterable[Conversation]:
        return conversations

    def encode(self, conversations: Iterable[Conversation], stats: ReadStats) -> Iterator[TokenSpan]:
        return in_spans(self._spans(conversations, stats))

    def _spans(self, conversations: Iterable[Conversation], stats: ReadStats) -> Iterator[TokenSpan]:
        data, limit = self._data, self._data.seq_len + 1  # the last token is only a target
        masked = masked_conversations(conversations, self._source, self._tokenizer, stats, data.keep_reasoning)
        for location, (ids, has_loss, characters, _) in masked:
            if problem := length_problem(location, has_loss, data):
                stats.add(problem)
                if problem.kind != "truncated":
                    continue
            kept = ids[:limit]
            stats.characters += characters * len(kept) // len(ids)
            stats.special_ids.update(self._tokenizer.added_tokens.keys() & set(kept.tolist()))
            yield TokenSpan(2 * kept + has_loss[:limit], np.arange(len(kept)) == len(kept) - 1)


def in_spans(short: Iterator[TokenSpan]) -> Iterator[TokenSpan]:
    """Joins short spans into long ones, which are quicker to write."""
    while batch := list(itertools.islice(short, _CONVERSATIONS_PER_SPAN)):
        yield concatenate_spans(batch)


def masked_conversations(
    conversations: Iterable[Conversation],
    source: ChatSource,
    tokenizer: JsonTokenizer,
    stats: ReadStats,
    keeps_reasoning: bool = False,
) -> Iterator[tuple[str, Masked]]:
    """Yields each conversation's location and tokens. Skipped and incomplete ones are counted in `stats`."""
    mask = Masker(tokenizer, keeps_reasoning)
    for conversation in conversations:
        if not conversation.trained:
            stats.add(no_assistant_row(conversation.location))
        elif isinstance(masked := mask(conversation), BadRow):
            stats.add(source.skip_or_raise(masked))
        else:
            if masked.omitted:
                stats.add(BadRow(conversation.location, masked.omitted, "incomplete"))
            yield conversation.location, masked


def no_assistant_row(location: str) -> BadRow:
    return BadRow(location, "it has no assistant message to train on", "target-less")


def length_problem(location: str, has_loss: np.ndarray, data: DataConfig) -> BadRow | None:
    """What becomes of a conversation whose assistant tokens do not all fit in a row."""
    limit = data.seq_len + 1  # the last token is only a target
    if not has_loss[limit:].any():
        return None
    cause = f"its {len(has_loss):,} tokens need a data.seq_len above {data.seq_len:,}"
    if data.too_long == "drop":
        return BadRow(location, cause, "dropped")
    if not has_loss[:limit].any():
        return BadRow(location, f"{cause}, and truncation removes every assistant token", "target-less")
    return BadRow(location, cause, "truncated")


def split_document(document: Document, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Cuts a long document, but only where the text after the cut does not change the ids before it."""
    if isinstance(document, str) and len(document) <= PIECE_CHARACTERS:
        yield Piece(document)
        return
    length, context = PIECE_CHARACTERS, _CONTEXT
    if isinstance(tokenizer, SentencePieceTokenizer):
        length, context = min(length, _SENTENCEPIECE_CHARACTERS), _SENTENCEPIECE_CONTEXT
    text, overlap, searched = "", (0, 0), length
    for block in blocks_of(document):
        text, start = text + block, 0
        while match := _CUTS.search(text, searched):
            if (cut := match.end()) > len(text) - context:
                break
            (before,) = tokenizer.encode([text[cut - context : cut]])
            (around,) = tokenizer.encode([text[cut - context : cut + context]])
            searched = cut
            if np.array_equal(before, around[: len(before)]):
                yield Piece(text[start:cut], *overlap, is_end=False)
                start, overlap, searched = cut - context, (context, len(before)), cut + length
        text, searched = text[start:], max(searched, len(text) - context - 1) - start
        if len(text) > RECORD_LIMIT and isinstance(document, LongText):  # other documents are within the limit
            raise InputError(
                f"{document.path}: over {RECORD_LIMIT >> 20} MiB of text has no word boundary, from {text[:30]!r} on; "
                "break it into lines, or into several documents"
            )
    yield Piece(text, *overlap)


def group_by_size(items: Iterable[Any], limit: int) -> Iterator[Iterator[Any]]:
    """Yields runs of items, lazily. A run ends once the `size` of its items adds up to `limit`."""
    number, room = -1, 0

    def group_of(item: Any) -> int:
        nonlocal number, room
        if room <= 0:
            number, room = number + 1, limit
        room -= item.size
        return number

    return (group for _, group in itertools.groupby(items, group_of))
