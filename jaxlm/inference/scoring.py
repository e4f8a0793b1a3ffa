"""Scoring: a model's loss on rows of tokens, and the packing of passages of any length into such rows."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxlm.data.rows import Batch, padding_row, stack_rows
from jaxlm.kernels.logprobs import token_losses
from jaxlm.model.transformer import Execution, Transformer
from jaxlm.model.weights import Params, bind
from jaxlm.parallel.sharding import jit_on, local_rows, shard_rows


class Score(NamedTuple):
    nats: float  # summed over the targets
    tokens: float
    misses: float = 0  # targets that are not the likeliest token, where they are counted

    @classmethod
    def of(cls, by_token: np.ndarray) -> "Score":
        """From [fields, tokens]."""
        return cls(*by_token.sum(1, dtype=np.float64).tolist())

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else math.nan

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)

    def bits_per_byte(self, size: int) -> float:
        """`size` is that of the scored text in UTF-8, without special tokens."""
        return self.nats / math.log(2) / size if size else math.nan


def total(scores: Sequence[Score]) -> Score:
    return Score(*(math.fsum(score[field] for score in scores) for field in range(len(Score._fields))))


class Scorer:
    """Scores `rows_at_once` rows in each call to the devices, so it compiles once."""

    def __init__(
        self,
        model: Transformer,
        how: Execution,
        mesh: Mesh,
        rows_at_once: int,
        seq_len: int,
        count_misses: bool = False,
    ) -> None:
        how = dataclasses.replace(how, matrices_in_place=True)

        def score_rows(params: Params, batch: Batch) -> jax.Array:
            bound = bind(model, params)
            hidden, _ = bound(batch.tokens, batch.segments, batch.positions, how)
            losses = token_losses(hidden, bound.output_head, batch.targets, model.config.logit_soft_cap)
            fields = [losses, jnp.ones_like(losses)]
            if count_misses:
                fields.append(_likeliest(hidden, bound.output_head) != batch.targets)
            return jnp.stack(fields, axis=1) * batch.weights[:, None]

        self._score_rows = jit_on(mesh, score_rows)
        self._mesh, self._rows_at_once, self._padding = mesh, rows_at_once, padding_row(seq_len)

    def __call__(self, params: Params, table: Any, indices: Sequence[int]) -> list[Score]:
        """The score of `table[i]` for each of `indices`."""
        return list(map(Score.of, self.by_token(params, table, indices)))

    def by_token(self, params: Params, table: Any, indices: Sequence[int]) -> list[np.ndarray]:
        """[fields of `Score`, seq] for each of `indices`. A host reads only its own rows."""
        results, mine = [], local_rows(self._mesh, self._rows_at_once)
        for first in range(0, len(indices), self._rows_at_once):
            rows = [table[indices[i]] if i < len(indices) else self._padding for i in first + mine]
            results.append(self._score_rows(params, shard_rows(self._mesh, stack_rows(rows), self._rows_at_once)))
        return [row for rows in jax.device_get(results) for row in rows][: len(indices)]


def _likeliest(hidden: jax.Array, head: jax.Array) -> jax.Array:
    """[batch, seq], from a few positions' logits at a time."""
    head = head.astype(hidden.dtype)
    return jax.lax.map(lambda x: (x @ head.T).argmax(-1), hidden.swapaxes(0, 1), batch_size=64).T


class Passage(NamedTuple):
    ids: np.ndarray
    given: int = 1  # how many of the first ids are only context; the rest are scored


class Place(NamedTuple):
    """Where `pack` put a passage, or one part of a long passage."""

    passage: int
    row: int
    columns: slice


def pack(passages: Sequence[Passage], seq_len: int) -> tuple[list[Batch], list[Place]]:
    """Rows in which each scored token is a target once. A passage is cut only if it is longer than a row."""
    rows: list[Batch] = []
    places, free = [], np.zeros(0, int)
    parts = [(number, part) for number, passage in enumerate(passages) for part in _parts(passage, seq_len)]
    for segment, (number, (ids, given)) in enumerate(sorted(parts, key=lambda part: -len(part[1].ids)), 1):
        size = len(ids) - 1
        if not (free >= size).any():
            rows.append(padding_row(seq_len))
            free = np.append(free, seq_len)
        index = int((free >= size).argmax())
        row, columns = rows[index], slice(seq_len - free[index], seq_len - free[index] + size)
        row.tokens[columns], row.targets[columns], row.segments[columns] = ids[:-1], ids[1:], segment
        row.positions[columns], row.weights[columns] = np.arange(size), np.arange(1, size + 1) >= given
        free[index] -= size
        places.append(Place(number, index, columns))
    return rows, places


def _parts(passage: Passage, seq_len: int) -> Iterator[Passage]:
    """A part's last target is the next part's first input. A long prompt loses its start before its answer is cut."""
    first = min(max(len(passage.ids) - 1 - seq_len, 0), passage.given - 1)
    for start in range(first, len(passage.ids) - 1, seq_len):
        yield Passage(passage.ids[start : start + seq_len + 1], passage.given - start)
