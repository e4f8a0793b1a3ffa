"""The loss of a model on rows of tokens."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxlm.data.batch import Batch, padding_row, stack_rows
from jaxlm.kernels.cross_entropy import token_losses
from jaxlm.model.transformer import Execution, Transformer
from jaxlm.model.weights import Params, bind
from jaxlm.parallel.sharding import jit_on, local_rows, shard_rows, sharding


class Score(NamedTuple):
    nats: float  # summed over the targets
    tokens: float

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)


def total(scores: Sequence[Score]) -> Score:
    return Score(math.fsum(score.nats for score in scores), math.fsum(score.tokens for score in scores))


class Scorer:
    """Scores `rows_at_once` rows in each call to the devices, so it compiles once."""

    def __init__(self, model: Transformer, how: Execution, mesh: Mesh, rows_at_once: int, seq_len: int) -> None:
        def score_rows(params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
            bound = bind(model, params)
            hidden = bound(batch.tokens, batch.segments, batch.positions, how)
            losses = token_losses(hidden, bound.output_head, batch.targets)
            return (losses * batch.weights).sum(1), batch.weights.sum(1)

        self._score_rows = jit_on(mesh, score_rows, out_shardings=sharding(mesh))
        self._mesh, self._rows_at_once, self._padding = mesh, rows_at_once, padding_row(seq_len)

    def __call__(self, params: Params, table: Any, indices: Sequence[int]) -> list[Score]:
        """The score of `table[i]` for each of `indices`. A host reads only its own rows."""
        results, mine = [], local_rows(self._mesh, self._rows_at_once)
        for first in range(0, len(indices), self._rows_at_once):
            rows = [table[indices[i]] if i < len(indices) else self._padding for i in first + mine]
            results.append(self._score_rows(params, shard_rows(self._mesh, stack_rows(rows), self._rows_at_once)))
        pairs = (pair for nats, tokens in jax.device_get(results) for pair in zip(nats, tokens, strict=True))
        return [Score(float(nats), float(tokens)) for nats, tokens in pairs][: len(indices)]
