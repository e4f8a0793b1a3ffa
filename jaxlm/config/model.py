"""The architecture's settings."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from jaxlm.config.fields import Count, Natural, Positive, Section


def _unset(fallback: Any = None) -> Any:
    """A field that is None until `resolved`, so that a setting can be told from a default."""
    return dataclasses.field(default=None, metadata={"fallback": fallback})


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """The transformer. Left alone, its options describe a Llama."""

    layers: Count = _unset(4)
    """Number of transformer blocks."""
    width: Count = _unset(256)
    """Size of the residual stream."""
    heads: Count = _unset(4)
    """Number of query heads."""
    kv_heads: Count = _unset()
    """Number of key and value heads. By default, as many as query heads."""
    head_dim: Count = _unset()
    """Size of each head. By default, width / heads."""
    mlp_width: Count = _unset()
    """Hidden size of the MLP. By default, 8/3 of the width, rounded up to a multiple of 16."""
    vocab_size: Count = _unset()
    """Rows of the embedding table. By default, the tokenizer's size; a trained tokenizer aims for this."""
    tie_embeddings: bool = _unset(False)
    """Use the embedding table as the output head."""
    norm_eps: Positive = _unset(1e-5)
    """Added to the variance in each norm."""
    rope_theta: Positive = _unset(10_000.0)
    """Base of the rotary frequencies."""
    window: Natural = _unset(0)
    """Sliding window: a token attends to this many tokens, itself included. 0 is no limit."""

    def problems(self) -> Iterator[str]:
        model = self.resolved()
        if self.head_dim is None and model.width % model.heads:
            yield f"model.heads ({model.heads}) must divide model.width ({model.width})"
        elif model.head_dim % 2:
            yield f"rotary embeddings need an even head size, not {model.head_dim}"
        if model.heads % model.kv_heads:
            yield f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads})"

    def resolved(self) -> Self:
        """A copy with every field set, except `vocab_size`, which waits for the tokenizer."""
        fields = dataclasses.fields(self)
        model = self._filled(**{field.name: field.metadata["fallback"] for field in fields})
        return model._filled(
            kv_heads=model.heads,
            head_dim=model.width // model.heads,
            mlp_width=16 * math.ceil(model.width / 6),
        )

    def _filled(self, **fallbacks: Any) -> Self:
        missing = {name: value for name, value in fallbacks.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)
