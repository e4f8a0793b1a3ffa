"""What training minimises: the `Objective` interface, and next-token cross-entropy. `_BUILT_IN` has the rest."""

import pkgutil
from collections.abc import Callable
from typing import Any

import jax

from jaxlm.config import Config
from jaxlm.config.user_code import import_object
from jaxlm.data.rows import Batch
from jaxlm.errors import InputError
from jaxlm.kernels.logprobs import token_logprobs, weighted_loss

Metrics = dict[str, jax.Array]

_BUILT_IN = {
    "lm": "objectives:CrossEntropy",
    "dpo": "dpo:DPO",
    "grpo": "grpo:GRPO",
    "distill": "distillation:Distillation",
}


class BoundModel:
    """The model with this step's weights, as an objective sees it. Its forward pass on `batch` runs only once."""

    reference: "BoundModel | None" = None  # the frozen reference or teacher of a built-in objective

    def __init__(self, forward: Callable[..., Any], output_head: jax.Array, batch: Batch, soft_cap: Any = None) -> None:
        self._forward, self._batch, self.soft_cap = forward, batch, soft_cap
        self._hidden, self.aux = forward(batch.tokens, batch.segments, batch.positions)
        self.output_head = output_head  # [vocab, width]

    def hidden_states(self, batch: Batch) -> jax.Array:
        """[batch, seq, width]: the last hidden states, in the compute dtype. Other inputs cost another forward pass."""
        own = self._batch
        if batch.tokens is own.tokens and batch.segments is own.segments and batch.positions is own.positions:
            return self._hidden
        return self._forward(batch.tokens, batch.segments, batch.positions)[0]

    def token_logprobs(self, batch: Batch) -> jax.Array:
        """[batch, seq]: the log-probability of each target, in float32. The full logits are never held in memory."""
        return token_logprobs(self.hidden_states(batch), self.output_head, batch.targets, self.soft_cap)


class Objective:
    """A training loss. Subclass it, define `loss`, and give the class's import path as `objective.name`.

    A step minimises the sum of `loss` over all micro-batches and devices, divided by the whole batch's `normalizer`.
    Any split of the batch therefore gives the same update.
    """

    group_size: int = 1
    """How many consecutive rows belong together, such as 2 for pairs. No micro-batch or device gets part of a group."""
    _loss_unit: float = 1  # `recovery.spike` is a multiple of this

    def __init__(self, config: Config) -> None:
        self.config = config

    def extra_arrays(self, group: Batch) -> dict[str, Any]:
        """Arrays to add to the batch, [group_size] or [group_size, seq] each, from one group's rows. In NumPy."""
        return {}

    def normalizer(self, batch: Batch) -> jax.Array:
        """The scalar that divides the loss and the metrics, from the global batch. By default, its target count."""
        return batch.weights.sum()

    def loss(self, model: BoundModel, batch: Batch) -> tuple[jax.Array, Metrics]:
        """The loss of one micro-batch and any metrics to log, each a sum over the rows and not a mean."""
        raise NotImplementedError("define loss(self, model, batch)")

    def _with_totals(self, batch: Batch) -> Batch:
        """The global batch, with whatever else its micro-batches must know of the whole."""
        return batch

    def _normalized_loss(self, model: BoundModel, batch: Batch, divisor: jax.Array) -> tuple[jax.Array, Metrics]:
        """What the step differentiates. `divisor` is the normalizer over the float16 loss scale."""
        total, metrics = self.loss(model, batch)
        return total / divisor, metrics


class CrossEntropy(Objective):
    """`objective.name=lm`: next-token prediction, for pretraining and supervised fine-tuning."""

    def loss(self, model: BoundModel, batch: Batch) -> tuple[jax.Array, Metrics]:
        hidden, z_loss, cap = model.hidden_states(batch), self.config.optim.z_loss, self.config.model.logit_soft_cap
        return weighted_loss(hidden, model.output_head, batch.targets, batch.weights, z_loss, cap), {}

    def _normalized_loss(self, model: BoundModel, batch: Batch, divisor: jax.Array) -> tuple[jax.Array, Metrics]:
        # `weighted_loss` rounds its gradients in the forward pass, so dividing its result would be too late.
        return self.loss(model, batch._replace(weights=batch.weights / divisor))


def objective_class(name: str) -> type[Objective]:
    """The class that `objective.name` names."""
    own = _BUILT_IN.get(name)  # by name, since those modules import this one
    found = pkgutil.resolve_name(f"jaxlm.training.{own}") if own else import_object("objective.name", name)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise InputError(f"objective.name: {name} must be a subclass of jaxlm.extend.Objective")
    return found
