"""One interface to `tokenizer.json`, SentencePiece and byte tokenizers. A checkpoint stores a tokenizer's `files`."""

import functools
import hashlib
import io
import json
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.config.sections import READER_VERSION
from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.tokenizer_files import (
    END_OF_TEXT,
    GENERATION_FILE,
    SENTENCEPIECE_FILE,
    SETTINGS_FILE,
    SMALL_FILES,
    SPEC_FILE,
    as_files,
    byte_spec,
    model_vocabulary,
    read_files,
    sentencepiece_spec,
    settings_file,
)
from jaxlm.errors import InputError

log = logging.getLogger(__name__)


class Tokenizer(ABC):
    files: Mapping[str, bytes]
    vocab_size: int
    eos_id: int
    stop_ids: tuple[int, ...]  # generation stops at any of these ids
    stop_texts: tuple[str, ...] = ()  # or at any of these strings
    special_tokens: dict[str, str]  # such as `bos_token`, as chat templates name them
    chat_templates: Mapping[str, str] = {}  # by name: `default`, and sometimes `tool_use`

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's ids, after a BOS if this tokenizer adds one, and with no EOS."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @property
    @abstractmethod
    def as_json(self) -> "JsonTokenizer":
        """The same tokenizer in the format that `transformers` reads."""

    def encode_rendered(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encodes texts that already contain their special tokens, such as a chat template's output. Adds no BOS."""
        return self.as_json.encode_rendered(texts)

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def fingerprint(self) -> str:
        digests = [name.encode() + hashlib.sha256(content).digest() for name, content in sorted(self.files.items())]
        return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


class JsonTokenizer(Tokenizer):
    """A `tokenizer.json`, with its special tokens, chat template and stop tokens. Raises ValueError for a bad one."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        import tokenizers

        self.files, settings = files, json.loads(files[SETTINGS_FILE])
        try:
            self._backend: Any = tokenizers.Tokenizer.from_str(files[SPEC_FILE].decode())
            if hasattr(self._backend, "compile"):  # from version 1.0
                self._backend = self._backend.compile()
        except Exception as error:  # earlier versions raise a bare Exception
            raise ValueError(error) from None
        self.vocab_size = max(self.vocabulary.values()) + 1

        named = {name: value for name, value in settings.items() if name.endswith("_token")}
        self.special_tokens = {name: value for name, value in named.items() if isinstance(value, str)}
        if (eos_id := self.token_id("eos_token")) is None:
            raise ValueError(f"it has no end-of-sequence token; name one as `eos_token` in {SETTINGS_FILE} beside it")
        self.eos_id = eos_id
        generation = json.loads(files[GENERATION_FILE])
        self.stop_ids = tuple(dict.fromkeys([self.eos_id, *_listed(generation.get("eos_token_id"))]))
        self.stop_texts = tuple(_listed(generation.get("stop_strings")))

        template = settings.get("chat_template") or []
        listed = [{"name": "default", "template": template}] if isinstance(template, str) else template
        self.chat_templates = {entry["name"]: entry["template"] for entry in listed}

        # The ids that the post-processor puts before a text, such as a BOS. An EOS that it appends is not used.
        wrapped, bare = (self._backend.encode("a", add_special_tokens=add).ids for add in (True, False))
        self._prefix_ids = np.array(wrapped[: wrapped.index(bare[0])] if bare else [], np.int32)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.concatenate([self._prefix_ids, ids]) for ids in self.encode_rendered(texts)]

    def encode_rendered(self, texts: Sequence[str]) -> list[np.ndarray]:
        # Before version 1.0, `encode_batch` also works out offsets, which nothing here needs.
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        # From 1.0, making a list of the ids would take longer than finding them.
        return [
            np.array(np.from_dlpack(encoded.ids_dlpack) if hasattr(encoded, "ids_dlpack") else encoded.ids, np.int32)
            for encoded in encode(list(texts), add_special_tokens=False)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode([int(i) for i in ids if i < self.vocab_size], skip_special_tokens=True))

    def decode_with_special_tokens(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(map(int, ids)), skip_special_tokens=False))

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        """The added tokens by id, except those that are only white space."""
        added = json.loads(self.files[SPEC_FILE])["added_tokens"]
        return {token["id"]: token["content"] for token in added if token["content"].strip()}

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def token_id(self, role: str) -> int | None:
        """The id of one of `special_tokens`, such as `bos_token`."""
        return self._backend.token_to_id(self.special_tokens[role]) if role in self.special_tokens else None

    @property
    def as_json(self) -> "JsonTokenizer":
        return self

    @property
    def generation(self) -> dict[str, Any]:
        """What `generation_config.json` holds, with every stop token."""
        stops = list(self.stop_ids) if len(self.stop_ids) > 1 else self.eos_id
        return dict(json.loads(self.files[GENERATION_FILE]), eos_token_id=stops)

    def with_generation_defaults(self, generation: Mapping[str, Any]) -> "JsonTokenizer":
        """Returns a copy with `generation` as its default generation settings, and with the stop tokens of both."""
        stops = list(dict.fromkeys([*self.stop_ids, *_listed(generation.get("eos_token_id"))]))
        settings = {**generation, **self.generation, "eos_token_id": stops}
        return JsonTokenizer({**self.files, GENERATION_FILE: settings_file(settings)})

    def check(self) -> None:
        """Raises ValueError for a BOS id outside the vocabulary, or for malformed stop tokens."""
        if beyond := [index for index in self._prefix_ids if index >= self.vocab_size]:
            raise ValueError(
                f"it starts each text with the id {beyond[0]}, but its ids end at {self.vocab_size - 1}; "
                f"correct that id in the post_processor of {SPEC_FILE}"
            )
        if not all(isinstance(index, int) for index in self.stop_ids):
            raise ValueError(f"eos_token_id must be an id or a list of ids, not {list(self.stop_ids[1:])}")
        if not all(isinstance(text, str) for text in self.stop_texts):
            raise ValueError(f"stop_strings must be a text or a list of texts, not {list(self.stop_texts)}")

    def trimmed_to(self, rows: int) -> "JsonTokenizer":
        """Drops the added tokens whose ids are past an embedding table, such as `[PAD]`, unless any is needed."""
        spec = json.loads(self.files[SPEC_FILE])
        beyond = [token["content"] for token in spec["added_tokens"] if token["id"] >= rows]
        templates = "".join(self.chat_templates.values())
        used = [token for role, token in self.special_tokens.items() if role in templates]
        largest_needed = max(self.eos_id, *self._prefix_ids, *model_vocabulary(spec).values())
        if largest_needed >= rows or any(token in templates or token in used for token in beyond):
            return self
        log.warning(f"the embedding table has no row for {', '.join(beyond[:3])}; such tokens are read as plain text")
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < rows]
        return JsonTokenizer({**self.files, SPEC_FILE: json.dumps(spec, ensure_ascii=False).encode()})


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are UTF-8 bytes, and 256 ends a document."""

    def __init__(self) -> None:
        self.files, self.vocab_size, self.eos_id, self.stop_ids = {}, 257, 256, (256,)
        self.special_tokens = {"eos_token": END_OF_TEXT}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(i) for i in ids if i < 256).decode(errors="replace")

    @functools.cached_property
    def as_json(self) -> JsonTokenizer:
        return JsonTokenizer(as_files(byte_spec(), self.special_tokens, {}))


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model on its own, which adds no BOS. Raises ValueError for a bad one."""

    def __init__(self, model: bytes) -> None:
        import sentencepiece

        self.files = {SENTENCEPIECE_FILE: model}
        self._processor = processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(model)
        except RuntimeError:
            raise ValueError(f"it is not a SentencePiece model or a {SPEC_FILE}") from None
        self.vocab_size, self.eos_id, self.stop_ids = processor.vocab_size(), processor.eos_id(), (processor.eos_id(),)
        if self.eos_id < 0:
            raise ValueError("it has no end-of-sequence token to end documents with")
        ids = {"bos_token": processor.bos_id(), "eos_token": self.eos_id, "unk_token": processor.unk_id()}
        self.special_tokens = {name: processor.id_to_piece(index) for name, index in ids.items() if index >= 0}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        # A list starts a pool of threads, which costs more than one short text.
        encoded = [self._processor.encode(texts[0])] if len(texts) == 1 else self._processor.encode(list(texts))
        return [np.array(ids, np.int32) for ids in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode([int(i) for i in ids if i < self.vocab_size]))

    @functools.cached_property
    def as_json(self) -> JsonTokenizer:
        try:
            return JsonTokenizer(as_files(sentencepiece_spec(self.files[SENTENCEPIECE_FILE]), self.special_tokens, {}))
        except ValueError as error:
            raise InputError(f"cannot convert the tokenizer: {error}") from None


def tokenizer_from_files(files: Mapping[str, bytes]) -> Tokenizer:
    if SPEC_FILE in files:
        return JsonTokenizer(files)
    return SentencePieceTokenizer(files[SENTENCEPIECE_FILE]) if files else ByteTokenizer()


def open_tokenizer(name: str, version: int = READER_VERSION) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names: `bytes`, a file, a Hugging Face folder or a Hub id."""
    path = Path(os.path.expanduser(name))
    if name == "bytes":
        return ByteTokenizer()
    if not path.is_file():
        if path.suffix in (".json", ".model") and not path.is_dir():
            raise InputError(f"cannot read the tokenizer {name}: no such file")
        return folder_tokenizer(ModelFolder(name, SMALL_FILES, version))
    if path.suffix == ".json":  # the files beside it name its special tokens
        return folder_tokenizer(ModelFolder(str(path.parent), (), version), path.name)
    try:
        return SentencePieceTokenizer(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot use the tokenizer {name}: {error}") from None


def folder_tokenizer(
    folder: ModelFolder, spec_file: str = SPEC_FILE, inherited: Tokenizer | None = None
) -> JsonTokenizer:
    """A folder without a vocabulary, such as an adapter's, amends the `inherited` tokenizer."""
    try:
        tokenizer = JsonTokenizer(read_files(folder, spec_file, inherited.as_json.files if inherited else None))
        if folder.version > 1:
            tokenizer.check()
        return tokenizer
    except (OSError, ValueError) as error:
        raise InputError(f"cannot use the tokenizer in {folder.name}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"cannot use the tokenizer in {folder.name}: a setting is malformed ({error!r})") from None


def train_sentencepiece(texts: Iterable[str], vocab_size: int) -> bytes:
    """Trains a lossless BPE model of `vocab_size` pieces, or fewer if the text is too short, and serializes it."""
    import sentencepiece

    lines = (line for text in texts for line in text.split("\n"))
    # SentencePiece skips long lines, so they are cut.
    sentences = (line[start : start + 1000] for line in lines for start in range(0, len(line), 1000))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences,
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            user_defined_symbols=["\n"],
            minloglevel=2,
        )
    except RuntimeError as error:
        raise InputError(
            f"cannot train a tokenizer of {vocab_size} pieces: raise model.vocab_size, or use --data.tokenizer "
            f"bytes. SentencePiece says: {str(error).rpartition('] ')[2]}"
        ) from None
    return model.getvalue()


def _listed(setting: Any) -> list[Any]:
    return [] if setting is None else setting if isinstance(setting, list) else [setting]
