"""A base model with a LoRA adapter on top: a LoRA run's checkpoint, or a PEFT folder."""

import contextlib
import functools
import hashlib
import logging
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.checkpoint.format import Checkpoint
from jaxlm.config.loading import config_from_json
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.tokenizer import Tokenizer, folder_tokenizer, tokenizer_from_files
from jaxlm.data.tokenizer_files import GENERATION_FILE, SPEC_FILE, has_vocabulary, template_setting
from jaxlm.errors import InputError
from jaxlm.huggingface.peft import Arrays, read_adapter
from jaxlm.inference.saved import SavedModel
from jaxlm.model.lora import A, adapted_kernels, is_adapter, merge, model_to_train, trained_names, with_adapters
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, declared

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
