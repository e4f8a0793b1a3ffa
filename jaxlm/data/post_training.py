"""Preference pairs and prompts, from a source through the token store to rows. `chat/examples.py` parses them.

Both are stored as conversations are, in values of `2 * id + flag`. A pair is two documents, the chosen answer and then
the rejected one, and the flag is the loss mask. A prompt is one document: its tokens, and then the bytes of its
columns as JSON, which have the flag. So the checksums and the fingerprint cover what the reward functions read.
"""

import contextlib
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxlm.config import Config, DataConfig
from jaxlm.config.columns import MESSAGE_FIELDS, QUESTION_FIELDS
from jaxlm.data.chat.conversation import Conversation, unused_fields
from jaxlm.data.chat.examples import Pair, Prompt, shared_length, to_pair, to_prompt
from jaxlm.data.chat.masking import TRAINING_DATE, Masker
from jaxlm.data.chat.templates import TemplateTimeout, for_chat, render_chat
from jaxlm.data.encoding import in_spans, no_assistant_row
from jaxlm.data.records import BadRow, Record
from jaxlm.data.rows import Batch, ChatRows, kept_for_training, padding_row
from jaxlm.data.sources import ChatSource, ReadStats, TextSource
from jaxlm.data.store import TokenSpan, TokenStore, concatenate_spans
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError, JaxlmError


@dataclass(frozen=True)
class ExampleSource(ChatSource, ABC):
    """It reads every column."""

    templates_text: bool  # whether a prompt that is text becomes a user's message
    room: int  # the input tokens that a row has for a pair, or for a prompt

    @property
    def _columns(self) -> Sequence[str]:
        return ()

    @abstractmethod
    def encoder(self, tokenizer: Tokenizer, data: DataConfig) -> "ExampleEncoder": ...

    @abstractmethod
    def table(self, store: TokenStore, seq_len: int) -> "ChatRows | PromptRows": ...


class PairSource(ExampleSource):
    def encoder(self, tokenizer: Tokenizer, data: DataConfig) -> "ExampleEncoder":
        return PairEncoder(self, tokenizer, data)

    def table(self, store: TokenStore, seq_len: int) -> ChatRows:
        return ChatRows(store, store.document_bounds(), seq_len, together=2)

    def _parse(self, record: Record) -> Any:
        return to_pair(record, self.rename, self.version, self.templates_text)

    def _unused(self, row: Any) -> set[str]:
        prompts = {"prompt", *MESSAGE_FIELDS, *QUESTION_FIELDS}
        used = {
            "rejected",
            *prompts,
            *(("input", "history") if "instruction" in row or prompts.isdisjoint(row) else ()),
        }
        return {name for name in unused_fields(row, self.rename) if name.strip().lower() not in used}


class PromptSource(ExampleSource):
    def encoder(self, tokenizer: Tokenizer, data: DataConfig) -> "ExampleEncoder":
        return PromptEncoder(self, tokenizer, data)

    def table(self, store: TokenStore, seq_len: int) -> "PromptRows":
        return PromptRows(store, store.document_bounds(), seq_len, self)

    def _parse(self, record: Record) -> Any:
        return to_prompt(record, self.rename, self.version, self.templates_text)

    def _unused(self, row: Any) -> set[str]:
        return set()


def as_examples(config: Config, source: Any) -> Any:
    """The source as the config's objective reads it."""
    seq_len = config.data.seq_len
    objective: Any = config.objective.resolved(seq_len)
    if objective.name not in ("dpo", "grpo"):
        return source
    if not isinstance(source, TextSource | ChatSource):
        raise InputError(f"{source.name} holds token files, which objective.name={objective.name} cannot read")
    settings: Any = vars(replace(source, fields=())) | {"templates_text": bool(config.data.chat_template)}
    if objective.name == "grpo":  # a completion's last token is only a target
        return PromptSource(**settings, room=seq_len + 1 - objective.max_tokens)
    return PairSource(**settings, room=seq_len)


class Encoded(NamedTuple):
    span: TokenSpan
    problems: list[BadRow]  # why it does not train in full


class ExampleEncoder(ABC):
    def __init__(self, source: ExampleSource, tokenizer: Tokenizer, data: DataConfig) -> None:
        self._source, self._tokenizer, self._data = source, tokenizer, data
        self.vocab_size = 2 * max(tokenizer.vocab_size, 256)
        settings = [source.rename, source.templates_text, source.room, data.keep_reasoning, data.too_long]
        self.cache_key = [type(source).__name__, tokenizer.fingerprint, *settings]

    def pieces(self, examples: Iterable[Any]) -> Iterable[Any]:
        return examples

    def encode(self, examples: Iterable[Any], stats: ReadStats) -> Iterator[TokenSpan]:
        return in_spans(self._spans(examples, stats))

    def _spans(self, examples: Iterable[Any], stats: ReadStats) -> Iterator[TokenSpan]:
        for example in examples:
            if isinstance(encoded := self(example), BadRow):
                stats.add(self._source.skip_or_raise(encoded))
                continue
            for problem in encoded.problems:
                stats.add(problem)
            yield encoded.span

    @abstractmethod
    def __call__(self, example: Any) -> Encoded | BadRow: ...

    def _untemplated(self, location: str) -> list[BadRow]:
        """Of a row of plain text, for a model that would expect its chat template."""
        fix = "if its prompt is a user's message, add --data.rename prompt=question"
        return [BadRow(location, fix, "untemplated")] if self._tokenizer.chat_template else []

    @functools.cached_property
    def _chat_tokenizer(self) -> Any:
        """It raises if there is no chat template."""
        return for_chat(self._tokenizer, None, self._source.version)


class PairEncoder(ExampleEncoder):
    def __call__(self, pair: Pair) -> Encoded | BadRow:
        problems: list[BadRow] = []
        if isinstance(pair.chosen, str) and isinstance(pair.rejected, str):
            sides = self._text_sides(pair.prompt, pair.chosen, pair.rejected)
            problems = self._untemplated(pair.location)
        else:
            sides = []
            for conversation in (pair.chosen, pair.rejected):
                assert isinstance(conversation, Conversation)
                masked = self._mask(conversation) if conversation.trained else no_assistant_row(pair.location)
                if isinstance(masked, BadRow):
                    return masked
                sides.append((2 * masked.ids + masked.has_loss)[: len(np.trim_zeros(masked.has_loss, "b"))])
                problems = [BadRow(pair.location, masked.omitted, "incomplete")] if masked.omitted else problems

        limit, (chosen, rejected) = self._source.room + 2, map(len, sides)  # each one's last token is only a target
        if chosen + rejected > limit:
            cause = f"the prompt with each of its two answers needs a data.seq_len of {chosen + rejected - 2:,}"
            if self._data.too_long == "drop":
                return BadRow(pair.location, cause, "dropped")
            longest = max(limit // 2, limit - min(chosen, rejected))
            sides = [side[:longest] for side in sides]
            if np.array_equal(sides[0], sides[1]) or not all((side & 1).any() for side in sides):
                return BadRow(pair.location, f"{cause}, and truncation leaves nothing to compare", "dropped")
            problems.append(BadRow(pair.location, cause, "truncated"))
        return Encoded(concatenate_spans(list(map(_document, sides))), problems)

    def _text_sides(self, *texts: str) -> list[np.ndarray]:
        """A token that joins the prompt's end to an answer's start is the answer's."""
        eos, encoded = self._tokenizer.eos_id, self._tokenizer.encode(texts)
        given = max(shared_length(*(ids.tolist() for ids in encoded)), 1)
        wholes = (ids if len(ids) > given and ids[-1] == eos else np.append(ids, eos) for ids in encoded[1:])
        return [2 * ids + (np.arange(len(ids)) >= given) for ids in wholes]

    @functools.cached_property
    def _mask(self) -> Masker:
        return Masker(self._chat_tokenizer, self._data.keep_reasoning)


class PromptEncoder(ExampleEncoder):
    def __call__(self, example: Prompt) -> Encoded | BadRow:
        location, prompt, columns = example
        if isinstance(prompt, str):
            (ids,) = self._tokenizer.encode([prompt])
        else:
            tokenizer = self._chat_tokenizer
            try:
                text = render_chat(tokenizer, prompt.messages, prompt.tools, True, TRAINING_DATE, prompt.variables)
            except TemplateTimeout as error:
                raise TemplateTimeout(f"{location}: {error}") from None
            except InputError as error:
                return BadRow(location, str(error))
            (ids,) = tokenizer.encode_rendered([text])
        if not len(ids):
            return BadRow(location, "the tokenizer has no token for any of the prompt's text")
        if len(ids) > self._source.room:
            room = f"data.seq_len and objective.max_tokens leave room for {self._source.room:,}"
            return BadRow(location, f"its prompt has {len(ids):,} tokens, and {room}", "dropped")
        stored = np.frombuffer(columns.encode(), np.uint8).astype(np.int32)
        problems = self._untemplated(location) if isinstance(prompt, str) else []
        return Encoded(_document(np.concatenate([2 * ids, 2 * stored + 1])), problems)


def _document(values: np.ndarray) -> TokenSpan:
    return TokenSpan(values.astype(np.int32), np.arange(len(values)) == len(values) - 1)


class StoredPrompt(NamedTuple):
    ids: np.ndarray
    columns: dict[str, Any]
    source: PromptSource

    def location(self) -> str:
        """It reads the source again, since a stored location would tie the fingerprint to the files' paths."""
        source, stored = self.source, json.dumps(self.columns, ensure_ascii=False, sort_keys=True)
        rows: Iterator[Any] = replace(source, skips_bad_rows=True).rows(source.files)
        with contextlib.suppress(JaxlmError, StopIteration):  # the files may have moved or changed
            return next(row.location for row in rows if isinstance(row, Prompt) and row.columns == stored)
        return str(self)

    def __str__(self) -> str:
        return f"{self.source.name}, at the prompt {self.columns['prompt']!r:.200}"


@dataclass(frozen=True, eq=False)
class PromptRows:
    """A prompt in each row, with no targets. Sampling fills in the rest of the row."""

    store: TokenStore
    bounds: np.ndarray  # offsets in the store: where each prompt starts, and where the last ends
    seq_len: int
    source: PromptSource

    @property
    def tokens(self) -> int:
        """Each row counts as full, so that a mixture's weights are shares of the prompts."""
        return len(self) * self.seq_len

    def split(self, share: float) -> tuple["PromptRows", "PromptRows | None"]:
        if (kept := kept_for_training(len(self), share)) == len(self):
            return self, None
        return replace(self, bounds=self.bounds[: kept + 1]), replace(self, bounds=self.bounds[kept:])

    def prompt(self, index: int) -> StoredPrompt:
        values, is_byte = np.divmod(self.store.read(*self.bounds[index : index + 2].tolist()).ids, 2)
        columns = json.loads(values[is_byte == 1].astype(np.uint8).tobytes())
        return StoredPrompt(values[is_byte == 0], columns, self.source)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Batch:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return completed_row(self.prompt(index).ids, np.zeros(1, np.int32), self.seq_len, has_loss=False)


def completed_row(prompt: np.ndarray, completion: np.ndarray, seq_len: int, has_loss: bool = True) -> Batch:
    """The row of a prompt and a completion of at least one token."""
    row, ids = padding_row(seq_len), np.concatenate([prompt, completion])
    filled = len(ids) - 1
    row.tokens[:filled], row.targets[:filled] = ids[:-1], ids[1:]
    row.segments[:filled], row.positions[:filled] = 1, np.arange(filled)
    row.weights[len(prompt) - 1 : filled] = has_loss
    return row
