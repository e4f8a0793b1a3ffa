"""Counts a model's FLOPs per token, for MFU."""

import math
from collections.abc import Collection
from typing import NamedTuple

from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import declared


class FlopsPerToken(NamedTuple):
    """The matmul FLOPs of the forward and backward passes. Recomputation (remat) does not count."""

    masked: float  # with only the attention that the causal and window masks leave
    palm: float  # with every query against every key, as the PaLM paper counts


def flops_per_token(
    model: Transformer, seq_len: int, trained: Collection[str] | None = None, scored: float = 1
) -> FlopsPerToken:
    """For MFU, from the shapes, because XLA counts a scanned layer only once. By default every weight is `trained`.

    The output head is applied to a `scored` share of the tokens.
    """
    config = model.config
    matmuls = sum(  # three matmuls for each weight that a token uses, or two if it is frozen
        (6 if trained is None or name in trained else 4)
        * (scored if name == model.head_name else param.share)
        * math.prod(param.shape)
        for name, param in declared(model).items()
        if param.role in ("matrix", "adapter", "expert", "router") or name == model.head_name
    )
    windows = [min(kind.window or seq_len, seq_len) for kind in model.kinds if kind.group != "delta_blocks"]
    if recurrent := config.layers - len(windows):
        matmuls += recurrent * getattr(model, "delta_blocks").attention.flops_per_token()  # noqa: B009
    per_key = 12 * len(windows) * config.heads * config.head_dim
    mean_keys = sum(size - size * (size - 1) / (2 * seq_len) for size in windows) / len(windows)
    return FlopsPerToken(matmuls + per_key * mean_keys, matmuls + per_key * seq_len)
