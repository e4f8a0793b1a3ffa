"""The token cache. Each source is tokenized once, into a folder named after a hash of all that affects its tokens.

The work is done in parts, which survive a kill and which many machines can share. Neighbouring files form a group.
A group is read from start to end, and its text is divided into parts:

    G-P.bin, .idx, .sum   part P of group G, in format 1
    G-P.blocks, .idx      the same in format 2, which is used for text in a bucket
    G-P.json              written last, to mark the part as complete
    G.json                written once the group has been read: its number of parts, and its skipped rows
    store.json            the manifest: all the JSON files in one, written once nothing is missing

A bucket allows one write a second to a name, so each name has one writer.
"""

import contextlib
import datetime
import hashlib
import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxlm import storage
from jaxlm.config import DataConfig
from jaxlm.config.columns import renaming
from jaxlm.config.sections import default_cache_dir, listed
from jaxlm.data.encoding import ChatEncoder, TextEncoder, group_by_size
from jaxlm.data.files import File, LocalCopy, fetch_all
from jaxlm.data.post_training import ExampleEncoder, ExampleSource
from jaxlm.data.pretokenized import TokenSource
from jaxlm.data.records import blocks_of
from jaxlm.data.sources import ChatSource, ReadStats, Source, TextSource, as_conversations
from jaxlm.data.store import BLOCKS, Layout, TokenFile, TokenStore, combine_hashes, write_token_file
from jaxlm.data.tokenizer import SentencePieceTokenizer, Tokenizer, train_sentencepiece
from jaxlm.data.tokenizer_files import SENTENCEPIECE_FILE
from jaxlm.errors import DamageError, InputError, StorageError

log = logging.getLogger(__name__)

Encoder = TextEncoder | ChatEncoder | ExampleEncoder

STORE_FORMAT = 1
PART_SIZE = 2**28  # bytes of files in a group, and characters in a part
_BLOCKS_FORMAT = 2  # of a part
_MANIFEST = "store"
_PROGRESS_SECONDS = 5
_TOKENIZER_TRAINING_CHARACTERS = 50_000_000


class Shard(NamedTuple):
    """One of `total` machines that divide the work, counted from 0."""

    number: int
    total: int


class Tokenized(NamedTuple):
    """A whole source, tokenized."""

    store: TokenStore
    hash: int  # of the tokens and their division into documents
    stats: ReadStats  # empty for a source of token files


class Cache:
    def __init__(self, data: DataConfig) -> None:
        self.folder, self._data = storage.full_path(data.cache_dir or default_cache_dir()), data

    def tokenized(self, source: Source, tokenizer: Tokenizer) -> Tokenized:
        """Opens a source's tokens, after tokenizing any parts that are missing. Token files are read in place."""
        if isinstance(source, TokenSource):
            store = source.open(tokenizer.vocab_size, tokenizer)
            if not len(store):
                raise InputError(f"{source.name} is empty")
            return Tokenized(store, store.sampled_hash(), ReadStats())
        return self._entry(source, tokenizer).open()

    def prepare(self, sources: Sequence[Source], tokenizer: Tokenizer, shard: Shard) -> None:
        """Does one shard of the tokenizing. Shards rotate from source to source, to spread small sources too."""
        for number, entry in enumerate(self._entries(sources, tokenizer)):
            entry.tokenize(shard._replace(number=(shard.number + number) % shard.total))

    def finish(self, sources: Sequence[Source], tokenizer: Tokenizer) -> bool:
        """Returns whether all shards are done, and if so writes the manifests."""
        return all(entry.manifest() for entry in self._entries(sources, tokenizer))

    def trained_tokenizer(self, sources: Sequence[Source], vocab_size: int) -> Tokenizer:
        """A tokenizer that leaves room within `vocab_size` for `data.add_tokens`, which the caller adds."""
        vocab_size -= len(self._data.add_tokens)
        texts = [source for source in sources if not isinstance(source, TokenSource)]
        if tokenized := [source.name for source in sources if isinstance(source, TokenSource)]:
            raise InputError(f"{tokenized[0]} is already tokenized; set data.tokenizer to the tokenizer that wrote it")
        path = f"{self._path('tokenizer', vocab_size, *map(_source_key, texts))}/{SENTENCEPIECE_FILE}"
        if not storage.exists(path):
            log.info(f"Training a tokenizer of {vocab_size:,} pieces")
            characters = _TOKENIZER_TRAINING_CHARACTERS // len(texts)
            sample = [text for source in texts for text in _first_texts(source, characters)]
            write_once(path, train_sentencepiece(sample, vocab_size))
        return SentencePieceTokenizer(storage.read_bytes(path))

    def save_listing(self, source: TextSource | ChatSource, held_out: bool) -> None:
        """Saves a source's list of files, so that its tokens can be found while the files cannot be listed."""
        saved, is_chat = self.saved_listing(source.name, held_out), isinstance(source, ChatSource)
        if isinstance(source, ExampleSource):  # it does not say how other objectives read these files
            is_chat = isinstance(saved, ChatSource)
        if not saved or (saved.files, saved.split, isinstance(saved, ChatSource)) != (
            source.files,
            source.split,
            is_chat,
        ):
            listing = {"files": source.files, "split": source.split, "is_chat": is_chat}
            storage.write_bytes(self._listing_path(source.name, held_out), json.dumps(listing).encode())

    def saved_listing(self, name: str, held_out: bool) -> TextSource | ChatSource | None:
        data = self._data
        with contextlib.suppress(FileNotFoundError, ValueError):
            saved = json.loads(storage.read_bytes(self._listing_path(name, held_out)))
            files, fields = [File(*file) for file in saved["files"]], listed(data.text_field)
            skips_bad_rows, rename = data.bad_rows == "skip", renaming(data.rename)
            text = TextSource(name, files, fields, skips_bad_rows, data.format, data.version, rename, saved["split"])
            return as_conversations(text) if saved["is_chat"] else text
        return None

    def _listing_path(self, name: str, held_out: bool) -> str:
        settings = listed(self._data.text_field), self._data.rename, self._data.format, self._data.version
        return f"{self._path('listing', name, held_out, *settings)}.json"

    def _entries(self, sources: Sequence[Source], tokenizer: Tokenizer) -> list["_Entry"]:
        return [self._entry(source, tokenizer) for source in sources if not isinstance(source, TokenSource)]

    def _entry(self, source: TextSource | ChatSource, tokenizer: Tokenizer) -> "_Entry":
        encoder: Encoder
        if isinstance(source, ExampleSource):
            encoder = source.encoder(tokenizer, self._data)
        elif isinstance(source, ChatSource):
            encoder = ChatEncoder(source, tokenizer.as_json, self._data)
        else:
            encoder = TextEncoder(tokenizer)
        return _Entry(self._path("tokens", encoder.cache_key, PART_SIZE, _source_key(source)), source, encoder)

    def _path(self, kind: str, *key: Any) -> str:
        return f"{self.folder}/{kind}-{hashlib.sha256(json.dumps([STORE_FORMAT, key]).encode()).hexdigest()[:24]}"


class _Entry:
    """The folder that holds one source's tokens."""

    def __init__(self, folder: str, source: TextSource | ChatSource, encoder: Encoder) -> None:
        self._folder, self._source, self._encoder = folder, source, encoder
        self._groups = list(map(list, group_by_size(source.files, PART_SIZE)))

    def tokenize(self, shard: Shard) -> None:
        """Writes the shard's missing parts. Parts depend only on the text, so every machine divides it alike."""
        if storage.exists(self._json_path(_MANIFEST)):
            return
        done = self._done()
        # Each shard takes whole groups. With too few groups, a team of shards reads the same one and shares its parts.
        teams = min(shard.total, len(self._groups))
        team = range(shard.number % teams, shard.total, teams)

        def is_wanted(group: int, part: int) -> bool:
            return team[part % len(team)] == shard.number and f"{group}-{part}" not in done

        groups = [
            group
            for group in range(team[0], len(self._groups), teams)
            if str(group) not in done or any(is_wanted(group, part) for part in range(self._load(group)["parts"]))
        ]
        progress = _Progress(self._source.name, sum(file.size for group in groups for file in self._groups[group]))
        for group in groups:
            parts, stats = 0, ReadStats()
            rows: Iterator[Any] = stats.good_rows(self._source.rows(self._groups[group], progress.advance))
            for pieces in group_by_size(self._encoder.pieces(rows), PART_SIZE):
                if is_wanted(group, parts):
                    self._write_part(f"{group}-{parts}", pieces)
                parts += 1
            if shard.number == team[0] and str(group) not in done:
                self._save(group, {"parts": parts, "tally": stats.to_json()})

    def manifest(self) -> dict[str, Any] | None:
        """Returns None while any part is missing. The first call that finds all the parts writes the manifest."""
        if storage.exists(self._json_path(_MANIFEST)):
            return self._load(_MANIFEST)
        done, numbers, is_remote = self._done(), range(len(self._groups)), storage.is_remote(self._folder)
        if not done.issuperset(map(str, numbers)):
            return None
        groups = fetch_all(self._load, numbers, is_remote)
        names = [f"{group}-{part}" for group in numbers for part in range(groups[group]["parts"])]
        if not done.issuperset(names):
            return None
        parts = fetch_all(self._load, names, is_remote)
        stats = ReadStats.from_json([metadata.pop("tally") for metadata in groups + parts])
        manifest = {"format": STORE_FORMAT, "parts": dict(zip(names, parts, strict=True)), "tally": stats.to_json()}
        write_once(self._json_path(_MANIFEST), json.dumps(manifest).encode())
        for name in storage.names_in(self._folder):
            if name.endswith(storage.DRAFT):  # left by a killed process
                storage.remove(f"{self._folder}/{name}")
        return manifest

    def open(self) -> Tokenized:
        self.tokenize(Shard(0, 1))
        manifest = self.manifest()
        assert manifest
        # A row of text is one range of tokens. A row of conversations is many, so those are read from a local copy.
        files, read_copy = [], LocalCopy().read_bytes
        read_tokens = read_copy if isinstance(self._source, ChatSource) else storage.read_bytes
        for name, part in manifest["parts"].items():
            at, layout = f"{self._folder}/{name}", Layout(**part["layout"])
            tokens, sums = (at + BLOCKS, None) if part.get("format") == _BLOCKS_FORMAT else (f"{at}.bin", f"{at}.sum")
            files.append(TokenFile(tokens, f"{at}.idx", layout, sums, read_tokens=read_tokens, read_index=read_copy))
        needed = {path for file in files for path in (file.bin_path, file.idx_path, file.sum_path) if path}
        if missing := needed - {f"{self._folder}/{name}" for name in storage.names_in(self._folder)}:
            raise DamageError(
                f"the cache of {self._source.name} is missing {min(missing)}; delete that file's folder to rebuild it"
            )
        return Tokenized(
            TokenStore(files, self._encoder.vocab_size),
            combine_hashes((part["layout"]["tokens"], part["hash"]) for part in manifest["parts"].values()),
            ReadStats.from_json([manifest["tally"]]),
        )

    def _write_part(self, name: str, pieces: Iterable[Any]) -> None:
        stats, as_blocks = ReadStats(), storage.is_remote(self._folder) and isinstance(self._source, TextSource)
        spans = self._encoder.encode(pieces, stats)
        layout, digest = write_token_file(f"{self._folder}/{name}", spans, self._encoder.vocab_size, as_blocks)
        metadata = {"layout": layout._asdict(), "hash": digest, "tally": stats.to_json()}
        self._save(name, metadata | {"format": _BLOCKS_FORMAT if as_blocks else STORE_FORMAT})

    def _done(self) -> set[str]:
        """The names of the finished groups and parts."""
        return {name.removesuffix(".json") for name in storage.names_in(self._folder) if name.endswith(".json")}

    def _load(self, name: str | int) -> dict[str, Any]:
        try:
            return json.loads(storage.read_bytes(self._json_path(name)))
        except ValueError:
            raise DamageError(f"{self._json_path(name)} is damaged; delete its folder to rebuild it") from None

    def _save(self, name: str | int, metadata: dict[str, Any]) -> None:
        storage.write_bytes(self._json_path(name), json.dumps(metadata).encode())

    def _json_path(self, name: str | int) -> str:
        return f"{self._folder}/{name}.json"


def write_once(path: str, content: bytes) -> None:
    """Writes a file that several jobs may race to write, with the same content. Losing the race is not an error."""
    try:
        if not storage.exists(path):
            storage.write_bytes(path, content)
    except StorageError:
        if not storage.exists(path):
            raise


class _Progress:
    def __init__(self, name: str, size: int) -> None:
        self._name, self._size, self._read = name, size, 0
        self._started = self._shown = time.monotonic()
        if size:
            log.info(f"Tokenizing {name}: {size / 1e6:,.1f} MB")

    def advance(self, size: int) -> None:
        self._read = min(self._read + size, self._size)
        if self._read and (now := time.monotonic()) - self._shown >= _PROGRESS_SECONDS:
            self._shown, rate = now, self._read / (now - self._started)
            left = datetime.timedelta(seconds=round((self._size - self._read) / rate))
            log.info(f"Tokenizing {self._name}: {self._read / self._size:.0%}, {rate / 1e6:,.1f} MB/s, {left} left")


def _source_key(source: TextSource | ChatSource) -> list[Any]:
    key = [source.files, source.fields, source.skips_bad_rows]
    return key if source.version == 1 else [*key, source.format, source.version, source.rename, source.split]


def _first_texts(source: TextSource | ChatSource, characters: int) -> Iterator[str]:
    """The text of the source's first rows, up to `characters` in all."""
    rows: Iterator[Any] = ReadStats().good_rows(source.rows(source.files))
    for row in rows:
        text = ""
        for block in blocks_of(row.text if isinstance(source, ChatSource) else row):
            text += block[: characters - len(text)]
            if len(text) == characters:
                break
        yield text
        characters -= len(text)
        if characters <= 0:
            return
