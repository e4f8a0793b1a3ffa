"""Opening a MODEL: a run, a checkpoint, a Hugging Face or PEFT folder, or a Hub id."""

import contextlib
import functools
import hashlib
import logging
import math
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxlm.checkpoint.format import Checkpoint, is_checkpoint
from jaxlm.checkpoint.series import CheckpointSeries
from jaxlm.config import ModelConfig
from jaxlm.config.fields import typed
from jaxlm.config.loading import config_from_json
from jaxlm.config.sections import READER_VERSION
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.tokenizer import JsonTokenizer, Tokenizer, folder_tokenizer, tokenizer_from_files
from jaxlm.data.tokenizer_files import (
    GENERATION_FILE,
    SMALL_FILES,
    SPEC_FILE,
    generation_settings,
    has_vocabulary,
    template_setting,
)
from jaxlm.errors import InputError
from jaxlm.formats.adapter_config import ADAPTER_CONFIG, adapter_base
from jaxlm.formats.hf_config import read_config
from jaxlm.formats.peft import Arrays, read_adapter
from jaxlm.formats.safetensors_files import INDEX_FILE, Tensors, open_weights, read_weights
from jaxlm.model.lora import A, adapted_kernels, is_adapter, merge, model_to_train, trained_names, with_adapters
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, declared
from jaxlm.storage import full_path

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


log = logging.getLogger(__name__)

BASE_FINGERPRINT = "base model fingerprint"


class AdaptedModel(SavedModel):
    base: SavedModel
    scale: float = 1.0
    dropout: float = 0.0

    @property
    @abstractmethod
    def adapter(self) -> Arrays:
        """The trained weights, on the host, since they are small."""

    def transformer(self) -> Transformer:
        """With the adapter kept apart, where bfloat16 cannot round it away."""
        ranks = {name.split(".")[-2]: a.shape[-1] for name, a in self.adapter.items() if name.endswith(A)}
        return with_adapters(self.config, ranks, self.scale)

    @property
    def sources(self) -> list[SavedModel]:
        return [self, *self.base.sources]

    def check_weights(self) -> None:
        self.base.check_weights()
        _ = self.adapter

    def load(self, abstract: Mapping[str, Any]) -> Params:
        """The adapter is merged in, unless `abstract` has places for it."""
        self.check_weights()
        wanted = {name: like for name, like in abstract.items() if not is_adapter(name)}
        to_merge = list(adapted_kernels(self.adapter)) if len(wanted) == len(abstract) else []
        if not self.base.is_bfloat16:  # so that the sum is rounded only once
            wanted |= {name: wanted[name].update(dtype=jnp.float32) for name, _, _ in to_merge}
        params = self.base.load(wanted)
        for name in sorted(self.adapter.keys() & abstract.keys()):
            like, values = abstract[name], self.adapter[name].astype(abstract[name].dtype)
            params[name] = jax.make_array_from_callback(like.shape, like.sharding, values.__getitem__)

        lost = size = 0.0
        for name, a, b in to_merge:
            like = abstract[name]
            merging = jax.jit(merge, static_argnums=3, out_shardings=(like.sharding, None, None))
            params[name], error, change = merging(params.pop(name), a, self.scale * b, like.dtype)
            if like.dtype == jnp.bfloat16:
                lost, size = lost + float(error), size + float(change)
        if size:
            log.warning(
                f"merging in bfloat16 loses {math.sqrt(lost / size):.1%} of the adapter, by norm, to rounding; "
                "`jaxlm export` keeps it whole in float32 (--dtype float32) or as a bare adapter (--format peft)"
            )
        return params

    def identity(self) -> str:
        digest = hashlib.sha256(f"{self.base.identity()} {self.scale}".encode())
        for name in sorted(self.adapter):
            digest.update(name.encode() + self.adapter[name].tobytes())
        return digest.hexdigest()


class LoraCheckpointModel(AdaptedModel):
    def __init__(self, checkpoint: Checkpoint, base: SavedModel, advice: str) -> None:
        """`advice` tells the user how to name another base."""
        run = config_from_json(checkpoint.metadata["config"])
        self.name = self.location = str(checkpoint.path)
        self.config, self.base, self.scale, self.dropout = run.model, base, run.lora.scale, run.lora.dropout
        self._checkpoint, self._lora, self._advice = checkpoint, run.lora, advice

    def _read_tokenizer(self) -> Tokenizer:
        return tokenizer_from_files(self._checkpoint.files())

    @functools.cached_property
    def adapter(self) -> Arrays:
        if self.base.identity() != self._checkpoint.metadata["data"][BASE_FINGERPRINT]:
            raise InputError(
                f"the weights of {self.base.name} are not those that {self.name} was trained on. "
                f"The original may be a Hub id with its @revision.\n{self._advice}"
            )
        model = model_to_train(self.config, self._lora)
        shapes = {name: declared(model)[name].shape for name in trained_names(model, self._lora)}
        everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P())
        abstract = {
            name: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=everywhere) for name, shape in shapes.items()
        }
        return {name: np.asarray(array) for name, array in self._checkpoint.load(params=abstract)["params"].items()}


class PeftModel(AdaptedModel):
    def __init__(self, folder: ModelFolder, base: SavedModel) -> None:
        self.name, self.location, self.config, self.base = folder.name, folder.location, base.config, base
        self._folder = folder

    def _read_tokenizer(self) -> Tokenizer:
        """The adapter's own files, over its base's."""
        folder = self._folder
        if folder.version == 1:
            return folder_tokenizer(folder) if (folder.path / SPEC_FILE).exists() else self.base.tokenizer
        tokenizer = folder_tokenizer(folder, inherited=None if has_vocabulary(folder) else self.base.tokenizer)
        if template_setting(folder) and not folder.has(GENERATION_FILE):  # PEFT saves no stop tokens
            with contextlib.suppress(InputError):  # the template may have no token that ends a turn
                tokenizer = for_chat(tokenizer, None)
        return tokenizer.inheriting(self.base.generation)

    @functools.cached_property
    def adapter(self) -> Arrays:
        return read_adapter(self._folder, self.config)


def open_model(name: str, changes: ModelConfig | None = None, base: str | None = None) -> SavedModel:
    """A run stands for its newest checkpoint. The fields that `changes` sets replace the model's own.

    `base` takes the place of the base model that an adapter names.
    """
    saved = _open(name, READER_VERSION, base, "Name the base with --base, or with base= in jaxlm.load.")
    if changes:
        saved.config = typed(changes, "model.").over(saved.config)
    return saved


def open_base(name: str, version: int, adapters: tuple[str, ...] = ()) -> SavedModel:
    """The model beneath a run, or beneath some `adapters`. No flag can name its own base."""
    if full_path(name) in map(full_path, adapters):
        raise InputError(f"{name} is its own base")
    advice = f"Merge it first, with `jaxlm export {shlex.quote(name)} merged --base MODEL`, and use `merged` instead."
    return _open(name, version, None, advice, adapters)


def _open(name: str, version: int, base: str | None, advice: str, adapters: tuple[str, ...] = ()) -> SavedModel:
    """`advice` tells the user how to name another base."""

    def beneath(named: str | None, version: int) -> SavedModel:
        try:
            if not (chosen := base or named):
                raise InputError("it names none")
            return open_base(chosen, version, (*adapters, name))
        except InputError as error:
            raise InputError(f"cannot open the base model of {name}: {error}\n{advice}") from None

    found = _find(name, version)
    if isinstance(found, Checkpoint) and found.metadata.get("base"):
        own_version = config_from_json(found.metadata["config"]).data.version
        return LoraCheckpointModel(found, beneath(found.metadata["base"], own_version), advice)
    if isinstance(found, ModelFolder) and (found.path / ADAPTER_CONFIG).exists():
        return PeftModel(found, beneath(adapter_base(found), version))
    if base:
        raise InputError(f"{name} is not a LoRA adapter, so it takes no base")
    return CheckpointModel(found) if isinstance(found, Checkpoint) else HuggingFaceModel(found)


def _find(name: str, version: int) -> Checkpoint | ModelFolder:
    path = epath.Path(full_path(name))
    series = CheckpointSeries(f"{path}/checkpoints")
    if is_checkpoint(path):
        return Checkpoint(path)
    if steps := series.steps():
        return Checkpoint(series.path(steps[-1]))
    if (path / "metrics.jsonl").exists():
        raise InputError(f"the run {name} has saved no checkpoint yet")
    return ModelFolder(name, [*SMALL_FILES, INDEX_FILE, ADAPTER_CONFIG], version)
