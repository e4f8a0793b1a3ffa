"""Validation during training, on the same rows every time."""

import dataclasses
import functools
from collections.abc import Callable

from jaxlm.data.dataset import Dataset
from jaxlm.data.files import fetch_all
from jaxlm.data.shuffle import shuffled
from jaxlm.errors import InputError
from jaxlm.inference.scoring import Scorer, total
from jaxlm.model.weights import Params
from jaxlm.monitor.records import Row
from jaxlm.training.state import Program


class Validation:
    def __init__(self, program: Program, corpus: Dataset) -> None:
        """Raises now, not hours into the run, if there is nothing to score."""
        config = program.config
        self._schedule, self._tables, self._tokenizer = config.eval, corpus.valid, corpus.tokenizer
        self.fit_to(program)
        self._batch_size = config.train.batch_size
        wanted = config.eval.batches * config.train.batch_size
        available = sum(map(len, corpus.valid.values()))
        self._rows = {name: _sample(len(table), wanted, available) for name, table in corpus.valid.items()}
        has_targets = any(self._tables[name][i].weights.any() for name, rows in self._rows.items() for i in rows)
        if not has_targets and (config.eval.every or config.eval.at_start or config.eval.at_end):
            raise InputError(
                "there is nothing to validate on: give data.valid, raise data.holdout, or switch validation off "
                "with --eval.every 0 --eval.at_start false --eval.at_end false"
            )

    def fit_to(self, program: Program) -> None:
        """Scores as many rows at once as `program` trains on. Unrolled layers would not repay their compile time."""
        how = dataclasses.replace(program.execution, scan_layers=True)
        self.scorer = Scorer(
            program.model, how, program.mesh, program.global_micro_batch_size, program.config.data.seq_len
        )

    def is_due(self, step: int, steps: int) -> bool:
        when = self._schedule
        if step == 0:
            return when.at_start
        return (step == steps and when.at_end) or (when.every > 0 and step % when.every == 0)

    def __call__(self, params: Params, is_interrupted: Callable[[], bool] = lambda: False) -> Row:
        """The loss over all the scored rows and, with several sources, `val_loss/NAME` for each. Or nothing."""
        scores = {}
        for name, rows in self._rows.items():
            by_row = []
            for first in range(0, len(rows), self._batch_size):
                if is_interrupted():
                    return {}
                by_row += self.scorer(params, self._tables[name], rows[first : first + self._batch_size])
            scores[name] = total(by_row)
        overall = total(list(scores.values()))
        each = {f"val_loss/{name}": score.loss for name, score in scores.items() if score.tokens and len(scores) > 1}
        bits = overall.bits_per_byte(self._text_bytes)
        return {"val_loss": overall.loss, "val_perplexity": overall.perplexity, "val_bits_per_byte": bits, **each}

    @functools.cached_property
    def _text_bytes(self) -> int:
        size = 0
        for name, table in self._tables.items():
            measure = functools.partial(table.text_bytes, tokenizer=self._tokenizer)
            size += sum(fetch_all(measure, self._rows[name], table.store.is_remote))
        return size


def _sample(size: int, wanted: int, available: int) -> range | list[int]:
    """A table's share of the `wanted` rows, from all over it, since data is often sorted."""
    if not 0 < wanted < available:
        return range(size)
    return [shuffled(place, size) for place in range(-(-size * wanted // available))]
