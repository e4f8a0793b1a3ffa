"""Tokenizing once. An entry is a folder, named after all that shapes it, which appears whole or not at all."""

import hashlib
import itertools
import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.config.paths import default_cache_dir
from jaxlm.data.sources import Source
from jaxlm.data.store import TokenStore, write_store
from jaxlm.data.tokenizer import SENTENCEPIECE_FILE, SentencePieceTokenizer, Tokenizer
from jaxlm.data.tokenizer_training import train_sentencepiece

log = logging.getLogger(__name__)

STORE_FORMAT = 1


class Cache:
    def __init__(self, folder: str | None) -> None:
        self.folder = Path(folder or default_cache_dir()).expanduser()

    def trained_tokenizer(self, sources: Sequence[Source], vocab_size: int) -> Tokenizer:
        def build(folder: Path) -> None:
            log.info(f"Training a tokenizer of {vocab_size:,} pieces")
            (folder / SENTENCEPIECE_FILE).write_bytes(train_sentencepiece(sources, vocab_size))

        folder = self._entry("tokenizer", [vocab_size, *map(_stamp, sources)], build)
        return SentencePieceTokenizer((folder / SENTENCEPIECE_FILE).read_bytes())

    def tokens(self, source: Source, tokenizer: Tokenizer) -> tuple[TokenStore, str]:
        """The source's tokens, and their fingerprint."""

        def build(folder: Path) -> None:
            log.info(f"Tokenizing {source.name}")
            fingerprint = write_store(folder / "tokens", _framed(source, tokenizer), tokenizer.vocab_size)
            (folder / "store.json").write_text(json.dumps({"format": STORE_FORMAT, "fingerprint": fingerprint}))

        folder = self._entry("tokens", [tokenizer.fingerprint, _stamp(source)], build)
        return TokenStore(folder / "tokens"), json.loads((folder / "store.json").read_text())["fingerprint"]

    def _entry(self, kind: str, inputs: Any, build: Callable[[Path], None]) -> Path:
        key = hashlib.sha256(json.dumps([STORE_FORMAT, inputs]).encode()).hexdigest()[:24]
        folder = self.folder / f"{kind}-{key}"
        if not folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                unfinished = Path(scratch, "entry")
                unfinished.mkdir()
                build(unfinished)
                try:
                    unfinished.rename(folder)
                except OSError:
                    if not folder.exists():  # otherwise another process has made the same entry
                        raise
        return folder


def _stamp(source: Source) -> list[Any]:
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in source.files]


def _framed(source: Source, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    documents = source.documents()
    while texts := list(itertools.islice(documents, 256)):
        yield from (np.append(ids, tokenizer.eos_id) for ids in tokenizer.encode(texts))
