"""Opening a MODEL: a run, a checkpoint, a Hugging Face or PEFT folder, or a Hub id.

Each kind is a `SavedModel`. Opening one reads its config. It reads no weights and imports none of the user's code.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import math
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.checkpoint.format import Checkpoint, CheckpointSeries, best_checkpoint, is_checkpoint, where_moved
from jaxlm.config import ModelConfig
from jaxlm.config.fields import describe, typed
from jaxlm.config.loading import config_from_json
from jaxlm.config.sections import READER_VERSION, Quantize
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
from jaxlm.formats.bitsandbytes import is_4bit, is_all_nf4
from jaxlm.formats.config_json import family_for, family_named, read_config
from jaxlm.formats.family import Family
from jaxlm.formats.peft import ADAPTER_CONFIG, adapter_base, adapter_quantize, adapter_vocab_size, read_adapter
from jaxlm.formats.safetensors_files import (
    INDEX_FILE,
    Arrays,
    HostShards,
    TensorFiles,
    in_batches,
    open_weights,
    read_weights,
)
from jaxlm.model.lora import A, adapted_kernels, is_adapter, merge, model_to_train, trained_names, with_adapters
from jaxlm.model.quantization import Quantized
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, abstract_params, declared
from jaxlm.parallel.sharding import jit_on, sharding
from jaxlm.storage import exists, full_path

log = logging.getLogger(__name__)

BASE_FINGERPRINT = "base model fingerprint"
"""The key under which a LoRA checkpoint records the `identity` of its base."""

_TABLES = ("embedding", "head")  # the weights with a row for each token
_ELEMENTS_AT_ONCE = 2**24  # how much of a checkpoint is read at a time, unless one weight is larger


def open_model(
    name: str, changes: ModelConfig | None = None, base: str | None = None, quantize: Any = None
) -> "SavedModel":
    """Opens a model for use. A run stands for its newest checkpoint.

    The fields that `changes` sets replace the model's own. `base` replaces the base model that a LoRA adapter names.
    """
    saved = open_as_stored(name, base)
    saved.apply(changes or ModelConfig(), quantize)
    return saved


def open_as_stored(name: str, base: str | None = None) -> "SavedModel":
    """Opens a model to look at its config, which may name a custom block. Call `apply` before using it."""
    return _open(name, READER_VERSION, base, "Name the base with --base, or with base= in Python.")


def open_base(name: str, version: int, adapters: tuple[str, ...] = ()) -> "SavedModel":
    """Opens the model that a run starts from, or the base of some `adapters`, with the config that it stores.

    Pass that config through `ModelConfig.over` before using the model. `version` is the run's `data.reader_version`.
    """
    if full_path(name) in map(full_path, adapters):
        raise InputError(f"{name} is its own base")
    # If this model is an adapter too, no flag can name its base.
    advice = f"Merge it first, with `jaxlm export {shlex.quote(name)} merged --base MODEL`, and use `merged` instead."
    return _open(name, version, None, advice, adapters)


def tables_with_rows(abstract: Mapping[str, Any], rows: int, dtype: Any = None) -> dict[str, Any]:
    """The embedding table and the head of `abstract`, for a vocabulary of another size."""

    def resized(like: Any) -> jax.ShapeDtypeStruct:
        shape = (rows, like.shape[1])
        layout = sharding(like.sharding.mesh, shape, ("vocab", "width"))
        return jax.ShapeDtypeStruct(shape, dtype or like.dtype, sharding=layout)

    return {name: resized(abstract[name]) for name in _TABLES if name in abstract}


class SavedModel(ABC):
    name: str
    location: str  # a name that finds these same weights from any working directory
    config: ModelConfig  # resolved

    def apply(self, changes: ModelConfig, quantize: Any = None) -> None:
        """Changes the config. Refuses what the weights depend on, and a custom block that `changes` does not name."""
        self.config = typed(changes, "model.").over(self.config)
        if quantize not in (None, *get_args(Quantize)):
            raise InputError(f"quantize must be {describe(Quantize)}, not {quantize!r}")
        if quantize:
            self.quantize = quantize

    @functools.cached_property
    def quantize(self) -> Quantize:
        """The form in which its projections are used: as they are stored, or as its adapter was trained on them."""
        return "none"

    def quantize_for(self, asked: Quantize) -> Quantize:
        """The `lora.quantize` of a run that starts from it. An adapter is merged first, so its own does not count."""
        return self.quantize if asked == "none" else asked

    def transformer(self) -> Transformer:
        return Transformer(self.config)

    @functools.cached_property
    def family(self) -> Family:
        """The family whose tensor names it has in Hugging Face and PEFT files."""
        return family_for(self.config)

    @property
    def sources(self) -> list["SavedModel"]:
        """This model, then its base, and so on."""
        return [self]

    @property
    def is_4bit(self) -> bool:
        """Whether it is stored by bitsandbytes, and so has no unquantized weights."""
        return False

    @property
    def is_bfloat16(self) -> bool:
        """Whether its weights are known to be stored in bfloat16."""
        return False

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._read_tokenizer()
        if tokenizer.vocab_size > self.config.vocab_size and isinstance(tokenizer, JsonTokenizer):
            tokenizer = tokenizer.trimmed_to(self.config.vocab_size)
        if tokenizer.vocab_size > self.config.vocab_size:
            raise InputError(
                f"the tokenizer of {self.name} has {tokenizer.vocab_size:,} tokens, more than the "
                f"{self.config.vocab_size:,} rows of its embedding table; is it another model's tokenizer?"
            )
        return tokenizer

    @property
    def generation(self) -> dict[str, Any]:
        """Its generation settings, which an adapter on it inherits."""
        return self.tokenizer.as_json.generation

    @abstractmethod
    def _read_tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def check_weights(self) -> None:
        """Downloads the weights if necessary, and raises any problem that shows without reading them all."""

    @abstractmethod
    def load(self, abstract: Mapping[str, Any]) -> Params:
        """The weights in `abstract`, with its dtypes and shardings."""

    def load_in_turn(self, batches: Sequence[Mapping[str, Any]]) -> Iterator[Params]:
        """All the weights, in parts. Each is read only when it is asked for, so that memory need not hold the model."""
        return map(self.load, batches)

    @abstractmethod
    def identity(self) -> str:
        """A hash of the stored weights, which is the same for a copy of them. Every process must call it."""


class CheckpointModel(SavedModel):
    """A jaxlm checkpoint that holds all the weights."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = self.location = str(checkpoint.path)
        self.checkpoint = checkpoint
        self.config = config_from_json(checkpoint.metadata["config"]).model

    def _read_tokenizer(self) -> Tokenizer:
        return tokenizer_from_files(self.checkpoint.files())

    def check_weights(self) -> None:
        """A checkpoint's arrays are checked as they are read."""

    def load(self, abstract: Mapping[str, Any]) -> Params:
        """Reads a few weights at a time, since each is read as it was saved, perhaps in float32, and then cast."""
        params = {name: self._quantized(name, like) for name, like in abstract.items() if isinstance(like, Quantized)}
        plain = [(name, like) for name, like in abstract.items() if name not in params]
        largest_first = sorted(plain, key=lambda item: (-item[1].size, item[0]))  # while most memory is free
        for batch in in_batches(largest_first, lambda like: like.size, _ELEMENTS_AT_ONCE):
            params |= self.checkpoint.load(params=batch)["params"]
        return params

    def _quantized(self, name: str, like: Quantized) -> Quantized:
        stack = self.checkpoint.load(params={name: like.dense_like(jnp.float32)})["params"][name]
        shards, matrix_at = HostShards(like), jit_on(like.values.sharding.mesh, lambda stack, place: stack[*place])
        for place in np.ndindex(like.shape[:-2]):
            shards.put(place, like.of(np.asarray(matrix_at(stack, np.array(place)))))
        return shards.to_devices()

    def identity(self) -> str:
        return self.checkpoint.digest("params")


class HuggingFaceModel(SavedModel):
    """A folder or a Hub repository with a `config.json` and safetensors."""

    def __init__(self, folder: ModelFolder) -> None:
        self.name, self.location, self.folder = folder.name, folder.location, folder
        file = folder.json("config.json")
        if not file:
            raise InputError(f"{folder.name} holds no model: it has no config.json, and no checkpoint")
        self._quantization: Any = file.get("quantization_config")
        try:
            self.family = family_named(file.get("model_type"))
            self.config = read_config(self.family, file, folder.version)
        except InputError as error:
            raise InputError(*(f"{folder.name}/config.json: {problem}" for problem in error.args)) from None

    @functools.cached_property
    def quantize(self) -> Quantize:
        """Some releases of `transformers` quantize experts and some do not, and config.json does not say which."""
        if self.is_4bit and is_all_nf4(self._quantization) and not self.config.experts:
            return "nf4"
        if self.is_4bit:
            log.warning(
                f"{self.name} is in 4 bits, but perhaps not all in NF4 with double quantization, so it is dequantized "
                "and takes 4 times the memory. To quantize all of it, give --lora.quantize nf4, or --quantize nf4"
            )
        return "none"

    @property
    def is_4bit(self) -> bool:
        return is_4bit(self._quantization)

    @property
    def is_bfloat16(self) -> bool:
        return set(self._files.dtypes.values()) == {"BF16"}

    @property
    def generation(self) -> dict[str, Any]:
        return generation_settings(self.folder)  # the folder need not have a tokenizer

    def _read_tokenizer(self) -> Tokenizer:
        return folder_tokenizer(self.folder)

    @functools.cached_property
    def _files(self) -> TensorFiles:
        return open_weights(self.folder, self.family, self.config)

    def check_weights(self) -> None:
        _ = self._files

    def load(self, abstract: Mapping[str, Any]) -> Params:
        return read_weights(self._files, self.family, self.config, abstract)

    def identity(self) -> str:
        return self._files.digest


class AdaptedModel(SavedModel):
    """A base model with a LoRA adapter on top."""

    base: SavedModel
    scale: float = 1.0
    dropout: float = 0.0

    @property
    @abstractmethod
    def adapter(self) -> Arrays:
        """The trained weights. They are small, so they are held on the host."""

    @property
    def unpadded_adapter(self) -> Arrays:
        """`adapter` with the tables that PEFT expects: it resizes the base's to a larger tokenizer's exact size."""
        rows = max(self.base.config.vocab_size, self.tokenizer.vocab_size)
        return {name: values[:rows] if name in _TABLES else values for name, values in self.adapter.items()}

    def transformer(self) -> Transformer:
        """Keeps the adapter unmerged, so that bfloat16 cannot round it away."""
        ranks = {name.rpartition(".")[0]: a.shape[-1] for name, a in self.adapter.items() if name.endswith(A)}
        return with_adapters(self.config, ranks, self.scale)

    def quantize_for(self, asked: Quantize) -> Quantize:
        if asked != "none":
            raise self._cannot_quantize()
        return asked

    def _cannot_quantize(self) -> InputError:
        return InputError(f"cannot quantize {self.name}, which is a LoRA adapter. {self._how_to_quantize()}")

    def _how_to_quantize(self) -> str:
        export = f"jaxlm export {shlex.quote(self.name)}"
        commands = f"`{export} merged --quantize none`"
        if self.base.is_4bit:  # a checkpoint takes no other base than its own, and a PEFT adapter does
            commands = f"`{export} peft --format peft` and `jaxlm export peft merged --quantize none --base ORIGINAL`"
        return f"For a model to quantize, merge it into the unquantized base, with {commands}"

    @functools.cached_property
    def family(self) -> Family:
        return self.base.family

    @property
    def sources(self) -> list[SavedModel]:
        return [self, *self.base.sources]

    def check_weights(self) -> None:
        self.base.check_weights()
        _ = self.adapter

    def load(self, abstract: Mapping[str, Any]) -> Params:
        [params] = self.load_in_turn([abstract])
        return params

    def load_in_turn(self, batches: Sequence[Mapping[str, Any]]) -> Iterator[Params]:
        """Merges the adapter into the base weights, unless the `batches` have LoRA matrices of their own."""
        self.check_weights()
        abstract = {name: like for batch in batches for name, like in batch.items()}
        kernels = {name: (a, b) for name, a, b in adapted_kernels(self.adapter)}
        to_merge = {} if any(map(is_adapter, abstract)) else kernels
        stored = self._to_read_from_base(abstract, to_merge)
        if to_merge:
            self._announce_merge()
        parts = self.base.load_in_turn([{name: stored[name] for name in batch if name in stored} for batch in batches])
        squared_error = squared_norm = 0.0
        for batch, params in zip(batches, parts, strict=True):
            for name, like in sorted(batch.items()):
                if name in self.adapter:
                    like = like.dense_like(jnp.float32) if isinstance(like, Quantized) else like
                    values = self.adapter[name].astype(like.dtype)
                    params[name] = jax.make_array_from_callback(like.shape, like.sharding, values.__getitem__)
                elif name in to_merge:
                    a, b = to_merge[name]
                    merge_into = jax.jit(merge, static_argnums=3, out_shardings=(like.sharding, None, None))
                    params[name], error, norm = merge_into(params.pop(name), a, self.scale * b, like.dtype)
                    if like.dtype == jnp.bfloat16:
                        squared_error, squared_norm = squared_error + float(error), squared_norm + float(norm)
                elif isinstance(params.get(name), Quantized) and not isinstance(like, Quantized):
                    dequantize = jax.jit(type(params[name]).astype, static_argnums=1, out_shardings=like.sharding)
                    params[name] = dequantize(params[name], like.dtype)
            yield params
        if squared_norm:
            log.warning(
                f"merging in bfloat16 loses {math.sqrt(squared_error / squared_norm):.1%} of the adapter to rounding, "
                "by norm; to keep all of it, use `jaxlm export` with --dtype float32, or unmerged with --format peft"
            )

    def _to_read_from_base(self, abstract: Mapping[str, Any], to_merge: Mapping[str, Any]) -> dict[str, Any]:
        """The base's weights, in the form that the adapter was trained on."""
        wanted = {name: like for name, like in abstract.items() if not is_adapter(name)}
        if split := [name for name in to_merge if name not in wanted]:
            raise InputError(
                f"cannot merge the LoRA adapter {self.name}, because {split[0]} is stored as several weights; "
                "start from its base model, or resume the LoRA run"
            )
        if any(isinstance(wanted[name], Quantized) for name in to_merge):
            raise self._cannot_quantize()
        if not self.base.is_bfloat16:  # so that the sum is rounded only once
            wanted |= {name: wanted[name].update(dtype=jnp.float32) for name in to_merge}
        if self.config.vocab_size != self.base.config.vocab_size:  # the adapter's own tables replace these
            wanted |= tables_with_rows(wanted, self.base.config.vocab_size)
        mesh = abstract["embedding"].sharding.mesh
        as_trained = abstract_params(Transformer(self.config), mesh, jnp.float32, self.quantize)
        return wanted | {name: like for name, like in as_trained.items() if isinstance(like, Quantized)}

    def _announce_merge(self) -> None:
        merging = f"Merging the LoRA adapter {self.name} into {self.base.name}"
        if self.quantize == "none" and not self.base.is_4bit:
            log.info(f"{merging}, as it is stored")
        else:
            log.info(
                f"{merging}, dequantized from {'4 bits' if self.quantize == 'none' else self.quantize}. "
                f"Quantizing the result again would round most of the adapter away. {self._how_to_quantize()}"
            )

    def identity(self) -> str:
        digest = hashlib.sha256(f"{self.base.identity()} {self.scale}".encode())
        digest.update(b"" if self.quantize == "none" else self.quantize.encode())
        for name in sorted(self.adapter):
            digest.update(name.encode() + self.adapter[name].tobytes())
        return digest.hexdigest()


class LoraCheckpointModel(AdaptedModel):
    """The checkpoint of a LoRA run. `advice` tells the user how to name another base."""

    def __init__(self, checkpoint: Checkpoint, base: SavedModel, advice: str) -> None:
        run = config_from_json(checkpoint.metadata["config"])
        self.name = self.location = str(checkpoint.path)
        self.config, self.base, self.scale, self.dropout = run.model, base, run.lora.scale, run.lora.dropout
        self._checkpoint, self._lora, self._advice = checkpoint, run.lora, advice
        self.quantize = run.lora.quantize
        # The user allows only this model's block. A base that is an adapter too would import its own.
        if base.config.block not in (None, run.model.block):
            raise InputError(
                f"{base.name} has model.block={base.config.block}, which {self.name} was not trained with, "
                f"so it cannot be its base.\n{advice}"
            )

    def _read_tokenizer(self) -> Tokenizer:
        return tokenizer_from_files(self._checkpoint.files())

    @functools.cached_property
    def adapter(self) -> Arrays:
        if self.base.identity() != self._checkpoint.metadata["data"][BASE_FINGERPRINT]:
            on_the_hub = " If a Hub model has changed since, give its id with the earlier @revision."
            raise InputError(
                f"the weights of {self.base.name} are not those that {self.name} was trained on."
                f"{where_moved(self._checkpoint.metadata['base']) or on_the_hub}\n{self._advice}"
            )
        model = model_to_train(self.config, self._lora)
        params, replicated = declared(model), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P())
        abstract = {
            name: jax.ShapeDtypeStruct(params[name].shape, jnp.float32, sharding=replicated)
            for name in trained_names(model, self._lora)
        }
        return {name: np.asarray(array) for name, array in self._checkpoint.load(params=abstract)["params"].items()}


class PeftModel(AdaptedModel):
    """A folder or a Hub repository with an `adapter_config.json`."""

    def __init__(self, folder: ModelFolder, base: SavedModel) -> None:
        self.name, self.location, self.base, self._folder = folder.name, folder.location, base, folder
        # An adapter that adds tokens comes with its tokenizer, and with larger tables.
        rows = adapter_vocab_size(folder, self._peft_family, base.config) if has_vocabulary(folder) else 0
        self.config = dataclasses.replace(base.config, vocab_size=max(rows, base.config.vocab_size))

    @functools.cached_property
    def quantize(self) -> Quantize:
        return adapter_quantize(self._folder, self._peft_family) or self.base.quantize_for("none")

    def _read_tokenizer(self) -> Tokenizer:
        """The adapter's own tokenizer files override those of its base."""
        folder = self._folder
        if folder.version == 1:
            return folder_tokenizer(folder) if (folder.path / SPEC_FILE).exists() else self.base.tokenizer
        tokenizer = folder_tokenizer(folder, inherited=None if has_vocabulary(folder) else self.base.tokenizer)
        if template_setting(folder) and not folder.has(GENERATION_FILE):  # PEFT saves no stop tokens
            with contextlib.suppress(InputError):  # the template may have no token that ends a turn
                tokenizer = for_chat(tokenizer, None)
        return tokenizer.with_generation_defaults(self.base.generation)

    @functools.cached_property
    def adapter(self) -> Arrays:
        return read_adapter(self._folder, self._peft_family, self.config)

    @property
    def _peft_family(self) -> Family:
        try:
            return self.family
        except InputError as error:
            raise InputError(f"{self.base.name} cannot be the base of the PEFT adapter {self.name}: {error}") from None


def _open(name: str, version: int, base: str | None, advice: str, adapters: tuple[str, ...] = ()) -> SavedModel:
    """`advice` tells the user how to name another base. `adapters` are the models that build on this one."""

    def open_own_base(stored_name: str | None, version: int) -> SavedModel:
        try:
            if not (chosen := base or stored_name):
                raise InputError(f"its {ADAPTER_CONFIG} has no base_model_name_or_path")
            return open_base(chosen, version, (*adapters, name))
        except InputError as error:
            moved = where_moved(stored_name) if stored_name else ""
            raise InputError(f"cannot open the base model of {name}: {error}{moved}\n{advice}") from None

    found = _find(name, version)
    if isinstance(found, Checkpoint) and found.metadata.get("base"):
        own_version = config_from_json(found.metadata["config"]).data.version
        return LoraCheckpointModel(found, open_own_base(found.metadata["base"], own_version), advice)
    if isinstance(found, ModelFolder) and (found.path / ADAPTER_CONFIG).exists():
        return PeftModel(found, open_own_base(adapter_base(found), version))
    if base:
        raise InputError(f"{name} is not a LoRA adapter, so it has no base model to replace; leave out --base")
    return CheckpointModel(found) if isinstance(found, Checkpoint) else HuggingFaceModel(found)


def _find(name: str, version: int) -> Checkpoint | ModelFolder:
    path = full_path(name)
    series = CheckpointSeries(f"{path}/checkpoints")
    if best := best_checkpoint(path):
        return best
    if is_checkpoint(path):
        return Checkpoint(path)
    if steps := series.steps():
        return Checkpoint(series.path(steps[-1]))
    if exists(f"{path}/metrics.jsonl"):
        raise InputError(f"the run {name} has saved no checkpoint yet")
    return ModelFolder(name, [*SMALL_FILES, INDEX_FILE, ADAPTER_CONFIG], version)
