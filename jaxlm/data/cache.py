"""Tokenizing once. An entry is a folder that is named after all that shapes it."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxlm.config import DataConfig
from jaxlm.config.sections import default_cache_dir, listed, renaming
from jaxlm.data import preparation
from jaxlm.data.chat.encoding import ChatEncoder
from jaxlm.data.encoding import TextEncoder
from jaxlm.data.files import File, file_at
from jaxlm.data.preparation import STORE_FORMAT, Encoder, Preparation, Shard, write_once
from jaxlm.data.sources import ChatSource, Source, TextSource, TokenSource, as_conversations
from jaxlm.data.store import TokenStore
from jaxlm.data.stretch import sum_of_neighbours
from jaxlm.data.tally import Tally, total_tally
from jaxlm.data.tokenizer import SENTENCEPIECE_FILE, SentencePieceTokenizer, Tokenizer
from jaxlm.data.tokenizer_training import train_sentencepiece
from jaxlm.errors import InputError
from jaxlm.storage import full_path, read_bytes, write_bytes

log = logging.getLogger(__name__)


class Tokenized(NamedTuple):
    """A whole source."""

    store: TokenStore
    hash: int  # of the tokens and their division into documents
    tally: Tally  # empty where only the tokens were given


class Cache:
    def __init__(self, data: DataConfig) -> None:
        self.folder, self._data = full_path(data.cache_dir or default_cache_dir()), data

    def trained_tokenizer(self, sources: Sequence[Source], vocab_size: int) -> Tokenizer:
        texts = [source for source in sources if not isinstance(source, TokenSource)]
        if given := [source.name for source in sources if isinstance(source, TokenSource)]:
            raise InputError(f"{given[0]} is already tokenized; set data.tokenizer to the tokenizer that wrote it")
        path = f"{self._entry('tokenizer', vocab_size, *map(_stamp, texts))}/{SENTENCEPIECE_FILE}"
        if not file_at(path):
            log.info(f"Training a tokenizer of {vocab_size:,} pieces")
            write_once(path, train_sentencepiece(texts, vocab_size))
        return SentencePieceTokenizer(read_bytes(path))

    def prepare(self, sources: Sequence[Source], tokenizer: Tokenizer, shard: Shard) -> None:
        """Does a shard's share of the tokenizing."""
        for turn, each in enumerate(self._preparations(sources, tokenizer)):  # or small sources would all fall to 0
            each.work(shard._replace(number=(shard.number + turn) % shard.total))

    def finish(self, sources: Sequence[Source], tokenizer: Tokenizer) -> bool:
        """Returns whether all the shares are done, and if so writes the manifests."""
        return all(each.manifest() for each in self._preparations(sources, tokenizer))

    def tokenized(self, source: Source, tokenizer: Tokenizer) -> Tokenized:
        """Finishes whatever is missing first."""
        if isinstance(source, TokenSource):
            return _in_place(source, tokenizer)
        unfinished = self._preparation(source, tokenizer)
        unfinished.work(Shard())
        manifest = unfinished.manifest()
        assert manifest
        return Tokenized(
            TokenStore(unfinished.token_files(manifest), unfinished.encoder.vocab_size),
            sum_of_neighbours((part["layout"]["tokens"], part["hash"]) for part in manifest["parts"].values()),
            total_tally([manifest["tally"]]),
        )

    def save_listing(self, source: TextSource | ChatSource, held_out: bool) -> None:
        """What it takes to find a source's tokens when its files cannot be listed."""
        if source != self.saved_listing(source.name, held_out):
            listing = {"files": source.files, "split": source.split, "is_chat": isinstance(source, ChatSource)}
            write_bytes(self._listing_path(source.name, held_out), json.dumps(listing).encode())

    def saved_listing(self, name: str, held_out: bool) -> TextSource | ChatSource | None:
        data = self._data
        with contextlib.suppress(FileNotFoundError, ValueError):
            saved = json.loads(read_bytes(self._listing_path(name, held_out)))
            files, fields = [File(*file) for file in saved["files"]], listed(data.text_field)
            skips_bad_rows, rename = data.bad_rows == "skip", renaming(data.rename)
            text = TextSource(name, files, fields, skips_bad_rows, data.format, data.version, rename, saved["split"])
            return as_conversations(text) if saved["is_chat"] else text
        return None

    def _listing_path(self, name: str, held_out: bool) -> str:
        settings = listed(self._data.text_field), self._data.rename, self._data.format, self._data.version
        return f"{self._entry('listing', name, held_out, *settings)}.json"

    def _preparations(self, sources: Sequence[Source], tokenizer: Tokenizer) -> list[Preparation]:
        return [self._preparation(each, tokenizer) for each in sources if not isinstance(each, TokenSource)]

    def _preparation(self, source: TextSource | ChatSource, tokenizer: Tokenizer) -> Preparation:
        encoder: Encoder = (
            ChatEncoder(source, tokenizer.as_json, self._data)
            if isinstance(source, ChatSource)
            else TextEncoder(tokenizer)
        )
        folder = self._entry("tokens", encoder.settings, preparation.PART_SIZE, _stamp(source))
        return Preparation(folder, source, encoder)

    def _entry(self, kind: str, *inputs: Any) -> str:
        return f"{self.folder}/{kind}-{hashlib.sha256(json.dumps([STORE_FORMAT, inputs]).encode()).hexdigest()[:24]}"


def _stamp(source: TextSource | ChatSource) -> list[Any]:
    stamp = [source.files, source.fields, source.skips_bad_rows]
    return stamp if source.version == 1 else [*stamp, source.format, source.version, source.rename, source.split]


def _in_place(source: TokenSource, tokenizer: Tokenizer) -> Tokenized:
    store = source.open(tokenizer.vocab_size, tokenizer)
    if not len(store):
        raise InputError(f"{source.name} is empty")
    return Tokenized(store, store.sampled_hash(), Tally())
