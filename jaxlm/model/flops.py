"""The work in a training step, by arithmetic. A compiler's own count takes a scanned layer once."""

import math
from collections.abc import Collection
from typing import NamedTuple

from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import declared, is_matrix


class FlopsPerToken(NamedTuple):
    """Of the forward and backward passes' matrix products. Recomputation does not count."""

    masked: float  # with only the attention that the causal and window masks leave
    palm: float  # with every query against every key, as the PaLM paper counts


def flops_per_token(model: Transformer, seq_len: int, trained: Collection[str] | None = None) -> FlopsPerToken:
    """A weight is in three products, or in two if it is not among the `trained`, which by default all are."""
    config = model.config
    products = sum(
        (6 if trained is None or name in trained else 4) * math.prod(param.shape)
        for name, param in declared(model).items()
        if is_matrix(param) and (name != "embedding" or config.tie_embeddings)
    )
    per_key = 12 * config.layers * config.heads * config.head_dim
    reaches = [min(window or seq_len, seq_len) for window in config.windows]
    mean_keys = sum(reach - reach * (reach - 1) / (2 * seq_len) for reach in reaches) / len(reaches)
    return FlopsPerToken(products + per_key * mean_keys, products + per_key * seq_len)
