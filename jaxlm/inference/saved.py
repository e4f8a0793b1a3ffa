"""Models on disk, behind one interface. No weight is read until it is asked for."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from jaxlm.checkpoint.format import Checkpoint
from jaxlm.config import ModelConfig
from jaxlm.config.loading import config_from_json
from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.tokenizer import JsonTokenizer, Tokenizer, folder_tokenizer, tokenizer_from_files
from jaxlm.data.tokenizer_files import generation_settings
from jaxlm.errors import InputError
from jaxlm.huggingface.config import read_config
from jaxlm.huggingface.reading import Tensors, open_weights, read_weights
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params

_ELEMENTS_AT_ONCE = 2**24  # of a checkpoint's weights, unless one of them is larger


class SavedModel(ABC):
    name: str
    location: str  # a name that finds these very weights from any working directory
    config: ModelConfig  # resolved

    def transformer(self) -> Transformer:
        """The module to run it with."""
        return Transformer(self.config)

    @property
    def sources(self) -> list["SavedModel"]:
        """Itself, and any model that it builds on."""
        return [self]

    @property
    def is_bfloat16(self) -> bool:
        """Whether it is known to lose nothing when it is loaded in bfloat16."""
        return False

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._read_tokenizer()
        if tokenizer.vocab_size > self.config.vocab_size and isinstance(tokenizer, JsonTokenizer):
            tokenizer = tokenizer.within(self.config.vocab_size)
        if tokenizer.vocab_size > self.config.vocab_size:
            raise InputError(
                f"the tokenizer of {self.name} has {tokenizer.vocab_size:,} tokens, more than the "
                f"{self.config.vocab_size:,} rows of its embedding table; is it another model's tokenizer?"
            )
        return tokenizer

    @property
    def generation(self) -> dict[str, Any]:
        """Its generation settings, which an adapter inherits."""
        return self.tokenizer.as_json.generation

    @abstractmethod
    def _read_tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def check_weights(self) -> None:
        """Fetches the weights, and raises what can be seen to be wrong without reading them all."""

    @abstractmethod
    def load(self, abstract: Mapping[str, Any]) -> Params:
        """All the weights, with the dtypes and shardings of `abstract`."""

    @abstractmethod
    def identity(self) -> str:
        """A digest of the stored weights, which stays the same wherever they are copied. All processes must ask."""


class CheckpointModel(SavedModel):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = self.location = str(checkpoint.path)
        self.checkpoint = checkpoint
        self.config = config_from_json(checkpoint.metadata["config"]).model

    def _read_tokenizer(self) -> Tokenizer:
        return tokenizer_from_files(self.checkpoint.files())

    def check_weights(self) -> None:
        """Nothing to do: a checkpoint's arrays are checked as they are read."""

    def load(self, abstract: Mapping[str, Any]) -> Params:
        """A few at a time, since each is read as it was saved, perhaps in float32, and only then cast."""
        params: Params = {}
        for some in _largest_first(abstract):
            params |= self.checkpoint.load(params=some)["params"]
        return params

    def identity(self) -> str:
        return self.checkpoint.digest("params")


def _largest_first(abstract: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """In portions. The largest go while there is most room."""
    portion: dict[str, Any] = {}
    for name in sorted(abstract, key=lambda name: (-abstract[name].size, name)):
        if portion and abstract[name].size + sum(like.size for like in portion.values()) > _ELEMENTS_AT_ONCE:
            yield portion
            portion = {}
        portion[name] = abstract[name]
    yield portion


class HuggingFaceModel(SavedModel):
    def __init__(self, folder: ModelFolder) -> None:
        self.name, self.location, self.folder = folder.name, folder.location, folder
        file = folder.json("config.json")
        if not file:
            raise InputError(f"{folder.name} holds no model: it has no config.json, and no checkpoint")
        try:
            self.config = read_config(file, folder.version)
        except InputError as error:
            raise InputError(*(f"{folder.name}/config.json: {problem}" for problem in error.args)) from None

    def _read_tokenizer(self) -> Tokenizer:
        return folder_tokenizer(self.folder)

    @property
    def generation(self) -> dict[str, Any]:
        return generation_settings(self.folder)  # the folder need not have a tokenizer

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return open_weights(self.folder, self.config)

    @property
    def is_bfloat16(self) -> bool:
        return set(self._tensors.dtypes.values()) == {"BF16"}

    def check_weights(self) -> None:
        _ = self._tensors

    def load(self, abstract: Mapping[str, Any]) -> Params:
        return read_weights(self._tensors, self.config, abstract)

    def identity(self) -> str:
        return self._tensors.digest
