"""`objective.name=grpo`: group relative policy optimization. `rollouts.py` samples its batches, a completion to a row.

Each batch is sampled from the weights that it then trains, once. So the importance ratio is 1, and is never clipped.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config import Config
from jaxlm.config.fields import LARGEST_NUMBER
from jaxlm.data.rows import Batch
from jaxlm.kernels.logprobs import token_logprobs
from jaxlm.model.layers import scaled
from jaxlm.training.objectives import BoundModel, Metrics, Objective

_STD_EPS = 1e-4  # TRL's


class GRPO(Objective):
    _loss_unit = LARGEST_NUMBER  # the value of a policy loss is noise, so only one that is not finite is a bad sign

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._settings: Any = config.objective

    def extra_arrays(self, group: Batch) -> dict[str, Any]:
        """Sampling replaces these, with the completions."""
        return {"advantages": np.zeros(len(group.tokens), np.float32)}

    def normalizer(self, batch: Batch) -> Any:
        rows, longest = len(batch.tokens), self._settings.max_tokens
        return {"grpo": rows, "dr_grpo": rows * longest}.get(self._settings.loss, batch.weights.sum())

    def _with_totals(self, batch: Batch) -> Batch:
        """The original loss is a mean over completions, of means over their tokens."""
        if self._settings.loss != "grpo":
            return batch
        return batch._replace(weights=batch.weights / jnp.maximum(batch.weights.sum(1, keepdims=True), 1))

    def loss(self, model: BoundModel, batch: Any) -> tuple[jax.Array, Metrics]:
        settings = self._settings
        # The output head is spared the prompt and most of the padding.
        places = (batch.weights > 0).argmax(1, keepdims=True) + jnp.arange(settings.max_tokens)

        def completions(x: jax.Array) -> jax.Array:  # from [batch, seq, ...] to [batch, max_tokens, ...]
            return jax.vmap(lambda row, own: row[own])(x, places)

        def logprobs_of(model: BoundModel) -> jax.Array:
            hidden = scaled(completions(model.hidden_states(batch)), 1 / settings.temperature)
            cap = model.soft_cap and model.soft_cap / settings.temperature
            return token_logprobs(hidden, model.output_head, completions(batch.targets), cap)

        logprobs, weights = logprobs_of(model), completions(batch.weights)
        ratio = jnp.exp(logprobs - jax.lax.stop_gradient(logprobs))
        total = -(ratio * batch.advantages[:, None] * weights).sum()
        if not model.reference:
            return total, {}
        gap = jnp.where(weights > 0, logprobs_of(model.reference) - logprobs, 0)  # padding's could overflow below
        kl = (ratio * (jnp.expm1(gap) - gap) * weights).sum()
        return total + settings.beta * kl, {"kl": kl}


def advantages(rewards: np.ndarray) -> np.ndarray:
    """[prompts, samples]: each reward's distance from its group's mean, in standard deviations.

    A NaN stands for a completion that no function scored. It gets 0, and does not count in its group.
    """
    scored = np.ma.masked_invalid(rewards)
    centered = scored - scored.mean(1, keepdims=True)
    return (centered / (spread(rewards)[:, None] + _STD_EPS)).filled(0).astype(np.float32)


def spread(rewards: np.ndarray) -> np.ndarray:
    """[prompts]: each group's standard deviation, with Bessel's correction."""
    return np.ma.masked_invalid(rewards).std(1, ddof=1).filled(0)
