"""A saved model with new tokens, whose rows in the embedding table and the head start from the mean of the old rows.

A new token's logit is then the mean of the old logits, so the model's predictions hardly change until it trains.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.config.sections import Quantize
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.formats.saved_model import SavedModel, tables_with_rows
from jaxlm.model.weights import Params

_ALIGNMENT = 64


class ResizedModel(SavedModel):
    """`original` with a `tokenizer` whose ids from `first_new` on are new to it. Spare rows of its table are used."""

    def __init__(self, original: SavedModel, tokenizer: Tokenizer, first_new: int) -> None:
        self.name, self.location, self.original = original.name, original.location, original
        self._extended, self._first_new = tokenizer, first_new
        # A table that grows stays a multiple of what it was, so that `mesh.tensor` still divides it.
        rows = original.config.vocab_size
        multiple = math.gcd(rows, _ALIGNMENT)
        rows = max(rows, multiple * math.ceil(tokenizer.vocab_size / multiple))
        self.config = dataclasses.replace(original.config, vocab_size=rows)

    def quantize_for(self, asked: Quantize) -> Quantize:
        return self.original.quantize_for(asked)

    @property
    def sources(self) -> list[SavedModel]:
        return self.original.sources

    def _read_tokenizer(self) -> Tokenizer:
        return self._extended

    def check_weights(self) -> None:
        self.original.check_weights()

    def load(self, abstract: Mapping[str, Any]) -> Params:
        # In float32, so that a reference in bfloat16 gets the rounded rows of the model that trains.
        tables = tables_with_rows(abstract, self.original.config.vocab_size, jnp.float32)
        params = self.original.load({**abstract, **tables})
        for name in tables:
            resize = jax.jit(self._resized, static_argnums=1, out_shardings=abstract[name].sharding)
            params[name] = resize(params.pop(name), abstract[name].dtype)
        return params

    def identity(self) -> str:
        """That of the stored weights, from which the new rows follow."""
        return self.original.identity()

    def _resized(self, table: jax.Array, dtype: Any) -> jax.Array:
        ids = jnp.arange(self.config.vocab_size)[:, None]
        is_new = (ids >= self._first_new) & ((ids < self._extended.vocab_size) | (ids >= len(table)))
        padded = jnp.pad(table, [(0, len(ids) - len(table)), (0, 0)])
        return jnp.where(is_new, padded.mean(0, where=ids < self._first_new), padded).astype(dtype)
