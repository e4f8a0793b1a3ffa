"""Opening a MODEL: a run, a checkpoint, a Hugging Face folder or a Hub id. No weight is read until it is asked for."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from etils import epath

from jaxlm.checkpoint.format import Checkpoint, is_checkpoint
from jaxlm.checkpoint.series import CheckpointSeries
from jaxlm.config import ModelConfig
from jaxlm.config.checks import typed
from jaxlm.config.loading import config_from_json
from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.tokenizer import Tokenizer, folder_tokenizer, tokenizer_from_files
from jaxlm.data.tokenizer_files import SMALL_FILES
from jaxlm.errors import InputError
from jaxlm.huggingface.config import read_config
from jaxlm.huggingface.reading import INDEX_FILE, Tensors, open_weights, read_weights
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params
from jaxlm.storage import full_path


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
        if tokenizer.vocab_size > self.config.vocab_size:
            raise InputError(
                f"the tokenizer of {self.name} has {tokenizer.vocab_size:,} tokens, more than the "
                f"{self.config.vocab_size:,} rows of its embedding table; is it another model's tokenizer?"
            )
        return tokenizer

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
        """A digest of the stored weights, which stays the same wherever they are copied."""


class CheckpointModel(SavedModel):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = self.location = str(checkpoint.path)
        self.checkpoint = checkpoint
        self.config = config_from_json(checkpoint.facts["config"]).model

    def _read_tokenizer(self) -> Tokenizer:
        return tokenizer_from_files(self.checkpoint.files())

    def check_weights(self) -> None:
        """Nothing to do: a checkpoint's arrays are checked as they are read."""

    def load(self, abstract: Mapping[str, Any]) -> Params:
        return dict(self.checkpoint.load(params=abstract)["params"])

    def identity(self) -> str:
        return self.checkpoint.digest("params")


class HuggingFaceModel(SavedModel):
    def __init__(self, folder: ModelFolder) -> None:
        self.name, self.location, self.folder = folder.name, folder.location, folder
        file = folder.json("config.json")
        if not file:
            raise InputError(f"{folder.name} holds no model: it has no config.json, and no checkpoint")
        try:
            self.config = read_config(file)
        except InputError as error:
            raise InputError(*(f"{folder.name}/config.json: {problem}" for problem in error.args)) from None

    def _read_tokenizer(self) -> Tokenizer:
        return folder_tokenizer(self.folder)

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
        digest = hashlib.sha256()
        for path in self._tensors.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def open_model(name: str, changes: ModelConfig | None = None, base: str | None = None) -> SavedModel:
    """A run stands for its newest checkpoint. The fields that `changes` sets replace the model's own.

    `base` takes the place of the base model that an adapter names.
    """
    from jaxlm.huggingface.peft import ADAPTER_CONFIG, adapter_base
    from jaxlm.inference.adapted import LoraCheckpointModel, PeftModel

    found = _find(name)
    saved: SavedModel
    if isinstance(found, Checkpoint) and found.facts.get("base"):
        saved = LoraCheckpointModel(found, _open_base(name, base or found.facts["base"]))
    elif isinstance(found, ModelFolder) and (found.path / ADAPTER_CONFIG).exists():
        saved = PeftModel(found, _open_base(name, base or adapter_base(found)))
    elif base:
        raise InputError(f"{name} is not a LoRA adapter, so it takes no base")
    else:
        saved = CheckpointModel(found) if isinstance(found, Checkpoint) else HuggingFaceModel(found)
    if changes:
        saved.config = typed(changes, "model.").over(saved.config)
    return saved


def _find(name: str) -> Checkpoint | ModelFolder:
    from jaxlm.huggingface.peft import ADAPTER_CONFIG

    path = epath.Path(full_path(name))
    series = CheckpointSeries(path / "checkpoints")
    if is_checkpoint(path):
        return Checkpoint(path)
    if steps := series.steps():
        return Checkpoint(series.path(steps[-1]))
    if (path / "metrics.jsonl").exists():
        raise InputError(f"the run {name} has saved no checkpoint yet")
    return ModelFolder(name, [*SMALL_FILES, INDEX_FILE, ADAPTER_CONFIG])


def _open_base(adapter: str, base: str | None) -> SavedModel:
    try:
        if not base or full_path(base) == full_path(adapter):
            raise InputError("it names none but itself" if base else "it names none")
        return open_model(base)
    except InputError as error:
        raise InputError(f"cannot open the base model of {adapter}: {error}\nName it with --base") from None
