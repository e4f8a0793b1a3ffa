"""The work in a training step, by arithmetic. A compiler's own count takes a scanned layer once."""

import math
from typing import NamedTuple

from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import declared, is_matrix


class FlopsPerToken(NamedTuple):
    """Of the forward and backward passes' matrix products. Recomputation does not count."""

    masked: float  # with only the attention that the causal and window masks leave
    palm: float  # with every query against every key, as the PaLM paper counts


def flops_per_token(model: Transformer, seq_len: int) -> FlopsPerToken:
    config = model.config
    matrices = sum(math.prod(param.shape) for param in declared(model.blocks).values() if is_matrix(param))
    products = 6 * (matrices + config.vocab_size * config.width)
    per_key = 12 * config.layers * config.heads * config.head_dim
    reaches = [min(window or seq_len, seq_len) for window in config.windows]
    mean_keys = sum(reach - reach * (reach - 1) / (2 * seq_len) for reach in reaches) / len(reaches)
    return FlopsPerToken(products + per_key * mean_keys, products + per_key * seq_len)
