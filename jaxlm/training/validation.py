"""Using the model while it trains: the validation loss on the same rows every time, and a sample of its text."""

import dataclasses
import functools
import logging
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlm.config import Config
from jaxlm.data.dataset import Dataset
from jaxlm.data.files import fetch_all
from jaxlm.data.mixture import shuffled
from jaxlm.data.post_training import PromptRows
from jaxlm.data.rows import Batch, ChatRows, padding_row, stack_rows
from jaxlm.errors import InputError
from jaxlm.inference.generation import Generator, Sampling, by_layer
from jaxlm.inference.scoring import Scorer, total
from jaxlm.model.weights import Params
from jaxlm.monitor.records import Row
from jaxlm.parallel.sharding import jit_on, local_rows
from jaxlm.training.batches import device_batch
from jaxlm.training.rollouts import Rollouts
from jaxlm.training.state import Program, step_seed
from jaxlm.training.step import loss_and_gradients

log = logging.getLogger(__name__)

_SAMPLE_TOKENS = 64
_SAMPLE_TEMPERATURE = 0.7  # a young model that always takes the likeliest token only repeats itself


def check_validation(config: Config, dataset: Dataset) -> None:
    """Raises now, not hours into the run."""
    has_targets = any(
        isinstance(table := dataset.valid[name], PromptRows) or table[i].weights.any()
        for name, rows in _rows(config, dataset).items()
        for i in rows
    )
    if not has_targets and (config.eval.every or config.eval.at_start or config.eval.at_end):
        raise InputError(
            "there is nothing to validate on: give data.valid, raise data.holdout, or switch validation off "
            "with --eval.every 0 --eval.at_start false --eval.at_end false"
        )
    length = len(dataset.tokenizer.encode([config.eval.prompt])[0]) if config.eval.prompt else 0
    if length >= config.model.context_length:
        raise InputError(f"eval.prompt has {length:,} tokens and fills the model's context; shorten it")


class Validation:
    """Each of its programs compiles when it is first used. `steps` is the budget."""

    def __init__(self, program: Program, dataset: Dataset, steps: int, rollouts: Rollouts | None = None) -> None:
        self._program, self._config, self._dataset, self._steps = program, program.config, dataset, steps
        self._rows, self._rollouts = _rows(program.config, dataset), rollouts
        how = dataclasses.replace(program.execution, scan_layers=True)  # unrolling would not repay its compile time
        model, mesh = program.model, program.mesh
        self.scorer = Scorer(model, how, mesh, program.global_micro_batch_size, program.config.data.seq_len)
        self._generator, self._can_generate = Generator(model, how.dtype, mesh), True
        self._checks_causality = bool(program.config.model.block)
        self._objective = jit_on(mesh, functools.partial(_objective_loss, program))

    def is_due(self, step: int) -> bool:
        when = self._config.eval
        if step == 0:
            return when.at_start
        return (step == self._steps and when.at_end) or (when.every > 0 and step % when.every == 0)

    def __call__(self, params: Params, is_interrupted: Callable[[], bool] = lambda: False, step: int = 0) -> Row:
        """The scores over all the chosen rows and, with several sources, of each. Empty if interrupted."""
        if self._checks_causality:  # every time, since a weight that mixes tokens may start at 0
            self._warn_unless_causal(params)
        if self._rollouts:
            return self._rewards(self._rollouts, params, is_interrupted, step)
        if self._config.objective.name == "dpo":
            return self._objective_scores(params, is_interrupted)
        scores = self._cross_entropy(params, is_interrupted)
        if scores and self._config.objective.name == "distill":
            kl = self._objective_scores(params, is_interrupted).get("val_kl")
            return {} if kl is None else scores | {"val_kl": kl}
        return scores

    def _rewards(self, rollouts: Rollouts, params: Params, is_interrupted: Callable[[], bool], step: int) -> Row:
        """GRPO's metrics. The random keys are the same every time."""
        by_source: dict[str, list[Any]] = {}
        size, seed, first = self._config.train.batch_size // self._dataset.samples, step_seed(self._program, 0), 0
        for name, rows in self._rows.items():
            table: Any = self._dataset.valid[name]
            for at in range(0, len(rows), size):
                if is_interrupted():
                    return {}
                prompts = [table.prompt(row) for row in rows[at : at + size]]
                by_source.setdefault(name, []).append(rollouts.sample(params, prompts, step, seed, first))
                first += len(prompts)
        overall = rollouts.metrics([rollout for each in by_source.values() for rollout in each])
        each = {name: rollouts.metrics(own)["reward"] for name, own in by_source.items() if len(by_source) > 1}
        return {f"val_{key}": value for key, value in overall.items()} | {f"val_reward/{n}": x for n, x in each.items()}

    def _objective_scores(self, params: Params, is_interrupted: Callable[[], bool]) -> Row:
        """The objective's own loss and metrics, without dropout."""
        program, size = self._program, self._config.train.batch_size
        mine, padding = local_rows(program.mesh, size), padding_row(self._config.data.seq_len)
        trained = {name: params[name] for name in program.trained}
        frozen = {name: x for name, x in params.items() if name not in trained}
        by_source: dict[str, list[Any]] = {}
        for name, rows in self._rows.items():
            table = self._dataset.valid[name]
            for first in range(0, len(rows), size):
                if is_interrupted():
                    return {}
                batch = stack_rows([table[rows[at]] if at < len(rows) else padding for at in first + mine])
                result = self._objective(trained, frozen, device_batch(program, batch), None)
                by_source.setdefault(name, []).append(jax.device_get(result))
        overall = _pooled([result for each in by_source.values() for result in each])
        each = {f"val_loss/{name}": _pooled(own)["loss"] for name, own in by_source.items() if len(by_source) > 1}
        return {f"val_{key}": value for key, value in overall.items()} | each

    def _cross_entropy(self, params: Params, is_interrupted: Callable[[], bool]) -> Row:
        scores, batch_size = {}, self._config.train.batch_size
        for name, rows in self._rows.items():
            by_row = []
            for first in range(0, len(rows), batch_size):
                if is_interrupted():
                    return {}
                by_row += self.scorer(params, self._dataset.valid[name], rows[first : first + batch_size])
            scores[name] = total(by_row)
        overall = total(list(scores.values()))
        each = {f"val_loss/{name}": score.loss for name, score in scores.items() if score.tokens and len(scores) > 1}
        bits = overall.bits_per_byte(self._text_bytes)
        return {"val_loss": overall.loss, "val_perplexity": overall.perplexity, "val_bits_per_byte": bits, **each}

    def sample(self, params: Params, prompt: str) -> str | None:
        """The prompt and its continuation, or None for a custom block that cannot generate."""
        if not self._can_generate:
            return None
        # A copy by layer decodes faster, and takes the room of a step's gradients. LoRA leaves no such room.
        model, dtype = self._program.model, self._program.execution.dtype
        weights = params if self._config.lora.rank else by_layer(model, dict(params), dtype)
        try:
            self._generator.check_custom_block(weights)  # every time, since a weight that mixes tokens may start at 0
        except InputError as error:
            log.warning(f"{error}. Training goes on without eval.prompt samples")
            self._can_generate = False
            return None
        tokenizer = self._dataset.tokenizer
        ids = tokenizer.encode([prompt])
        room = min(_SAMPLE_TOKENS, self._config.model.context_length - len(ids[0]))
        sampling = Sampling(max_tokens=room, temperature=_SAMPLE_TEMPERATURE, seed=self._config.seed)
        pieces = self._generator.stream(weights, tokenizer, ids, sampling, batch_size=1)
        return prompt + "".join(piece.text for piece in pieces)

    def batch_loss(self, params: Params, frozen: Params, step: int) -> float:
        """The training loss that a step would have, in the objective's own units, without training on its batch."""
        rows = self._dataset.batch(step, local_rows(self._program.mesh, self._config.train.batch_size))
        batch = self._rollouts.batch(frozen | params, step)[0] if self._rollouts else device_batch(self._program, rows)
        return float(self._objective(params, frozen, batch, step_seed(self._program, step))[1]["loss"])

    def warn_of_unlearned_chat_tokens(self, params: Params) -> None:
        """Of special tokens in the chat template that a frozen model has never learned.

        No one pattern in the embedding table marks such a token in every model, so the model itself is asked. Training
        has only ever pushed its probability down, and the model predicts it worse than chance even where it belongs.
        """
        names, config = self._dataset.chat_tokens, self._config.model
        if not names or ("embedding" if config.tie_embeddings else "head") in self._program.trained:
            return
        rows = [table[0] for table in self._dataset.train.values() if isinstance(table, ChatRows)]
        every_target = [row._replace(weights=(row.segments > 0).astype(row.weights.dtype)) for row in rows]
        losses: dict[int, list[float]] = {}
        for row, (nats, *_) in zip(rows, self.scorer.by_token(params, every_target, range(len(rows))), strict=True):
            for token in names.keys() & set(row.targets[row.segments > 0].tolist()):
                losses.setdefault(token, []).extend(nats[(row.targets == token) & (row.segments > 0)])
        unlearned = [
            token for token in sorted(losses) if statistics.median(losses[token]) > math.log(config.vocab_size)
        ]
        # A chat model need not predict the tokens of the user's turn. Only one that the assistant must write is proof.
        if any(row.weights[row.targets == token].any() for token in unlearned for row in rows):
            log.warning(
                f"the base model seems never to have learned {', '.join(names[token] for token in unlearned)}, and "
                "adapters alone may not teach it to end its turn. Train these tokens with --lora.also_train embeddings "
                "head, or avoid them with --data.chat_template plain"
            )

    def _warn_unless_causal(self, params: Params) -> None:
        """Scores two rows that differ only in their second half. The first half's losses must not differ."""
        length, vocab = self._config.data.seq_len, self._config.model.vocab_size
        positions, half = np.arange(length, dtype=np.int32), length // 2
        row = Batch(positions % vocab, positions % vocab, np.ones_like(positions), positions, np.ones(length, "f"))
        changed = row._replace(tokens=(positions + (positions >= half)) % vocab)
        before, after = (self.scorer.by_token(params, [each], [0])[0][0, :half] for each in (row, changed))
        if not np.allclose(before, after, rtol=0, atol=1e-5, equal_nan=True):
            self._checks_causality = False
            log.warning(
                f"model.block {self._config.model.block} is not causal: a token's loss depends on later tokens, so "
                "the training and validation losses are too low. Mix tokens only through `attend`, or from earlier ones"
            )

    @functools.cached_property
    def _text_bytes(self) -> int:
        size = 0
        tables: dict[str, Any] = self._dataset.valid
        for name, table in tables.items():
            measure = functools.partial(table.text_bytes, tokenizer=self._dataset.tokenizer)
            size += sum(fetch_all(measure, self._rows[name], table.store.is_remote))
        return size


def _objective_loss(program: Program, params: Params, frozen: Params, batch: Batch, seed: jax.Array | None) -> Any:
    """The batch's normalizer, and its loss and metrics. The compiler drops the gradients."""
    loss, _, metrics, _ = loss_and_gradients(program, params, frozen, batch, seed, 1.0, False)
    return program.objective.normalizer(batch), {"loss": loss, **metrics}


def _pooled(results: list[Any]) -> Row:
    """The means over several results of `_objective_loss`."""
    count = sum(float(normalizer) for normalizer, _ in results) or math.nan
    return {
        key: sum(float(normalizer) * float(means[key]) for normalizer, means in results) / count
        for key in results[0][1]
    }


def _rows(config: Config, dataset: Dataset) -> dict[str, range | list[int]]:
    """Each source's share of the rows to score, from all over it, since data is often sorted."""
    wanted = config.eval.batches * config.train.batch_size // dataset.samples
    sizes = {name: len(table) for name, table in dataset.valid.items()}
    if not 0 < wanted < (available := sum(sizes.values())):
        return {name: range(size) for name, size in sizes.items()}
    return {name: [shuffled(i, size) for i in range(-(-size * wanted // available))] for name, size in sizes.items()}
