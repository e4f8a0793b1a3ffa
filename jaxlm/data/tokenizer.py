"""Tokenizers behind one interface. Each is wholly described by its `files`, which a checkpoint keeps."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxlm.errors import InputError

SENTENCEPIECE_FILE = "tokenizer.model"


class Tokenizer(ABC):
    files: Mapping[str, bytes]
    vocab_size: int
    eos_id: int

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's ids, after a BOS if this tokenizer adds one, and with no EOS."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @property
    def fingerprint(self) -> str:
        digests = [name.encode() + hashlib.sha256(content).digest() for name, content in sorted(self.files.items())]
        return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are UTF-8 bytes, and 256 ends a document."""

    def __init__(self) -> None:
        self.files, self.vocab_size, self.eos_id = {}, 257, 256

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(i) for i in ids if i < 256).decode(errors="replace")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes) -> None:
        import sentencepiece

        self.files = {SENTENCEPIECE_FILE: model}
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)
        self.vocab_size, self.eos_id = self._processor.vocab_size(), self._processor.eos_id()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self._processor.encode(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode([int(i) for i in ids if i < self.vocab_size]))


def tokenizer_from_files(files: Mapping[str, bytes]) -> Tokenizer:
    return SentencePieceTokenizer(files[SENTENCEPIECE_FILE]) if files else ByteTokenizer()


def open_tokenizer(name: str) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    if name == "bytes":
        return ByteTokenizer()
    try:
        tokenizer = SentencePieceTokenizer(Path(name).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the tokenizer {name}: {error.strerror}") from None
    except RuntimeError:
        raise InputError(f"the tokenizer {name} is not a SentencePiece model") from None
    if tokenizer.eos_id < 0:
        raise InputError(f"the tokenizer {name} has no end-of-sequence token to end documents with")
    return tokenizer
