"""`objective.name=dpo`: direct preference optimization, with the IPO and SimPO losses as variants.

A row holds whole pairs. Segments 1 and 2 are its first pair's chosen and rejected answers, 3 and 4 the next, and so on.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm.config import Config
from jaxlm.data.rows import Batch, batch_type
from jaxlm.training.objectives import BoundModel, Metrics, Objective


class DPO(Objective):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        settings: Any = config.objective
        self._settings = settings
        if settings.loss == "ipo":
            self._loss_unit = max(1 / (2 * settings.beta) ** 2, 1)  # its loss at the start

    def normalizer(self, batch: Batch) -> jax.Array:
        """The number of pairs."""
        return (batch.segments.max(1) // 2).sum()

    def _with_totals(self, batch: Batch) -> Any:
        """The SFT term is a mean over tokens, and not over pairs, so it needs the mean length of a chosen answer."""
        length = (batch.weights * (batch.segments % 2)).sum() / jnp.maximum(self.normalizer(batch), 1)
        return batch_type("chosen_length")(*batch, jnp.full(len(batch.tokens), jnp.maximum(length, 1)))

    def loss(self, model: BoundModel, batch: Any) -> tuple[jax.Array, Metrics]:
        settings, beta = self._settings, self._settings.beta
        logprobs = model.token_logprobs(batch)
        log_ratios = logprobs - model.reference.token_logprobs(batch) if model.reference else logprobs
        lengths, sums = (_by_answer(batch, x) for x in (jnp.ones_like(logprobs), log_ratios))
        means, is_pair = sums / jnp.maximum(lengths, 1), lengths[0] > 0

        chosen, rejected = beta * (means if settings.loss == "simpo" else sums)  # the implicit rewards
        if settings.loss == "ipo":
            losses = (means[0] - means[1] - 1 / (2 * beta)) ** 2
        else:
            losses = -jax.nn.log_sigmoid(chosen - rejected - (settings.margin or 0))
        cross_entropy = -_by_answer(batch, logprobs)[0] / batch.chosen_length[:, None]
        if settings.ce_weight:
            losses += settings.ce_weight * cross_entropy

        metrics = {
            "reward_margin": chosen - rejected,
            "reward_accuracy": chosen > rejected,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
            "cross_entropy": cross_entropy,
        }
        return losses.sum(where=is_pair), {name: x.sum(where=is_pair) for name, x in metrics.items()}


def _by_answer(batch: Batch, x: jax.Array) -> jax.Array:
    """[2, batch, pairs]: `x` [batch, seq] summed over each chosen answer's targets, and over each rejected one's."""
    pairs = max(x.shape[1] // 2, 1)
    by_segment = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=2 * pairs))
    sums = by_segment(x * batch.weights, batch.segments - 1)  # padding becomes segment -1, which is dropped
    return jnp.moveaxis(sums.reshape(len(x), pairs, 2), 2, 0)
