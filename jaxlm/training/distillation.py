"""`objective.name=distill`: the KL divergence between a frozen teacher's predictions and the student's."""

from typing import Any

import jax

from jaxlm.data.rows import Batch
from jaxlm.kernels.logprobs import Divergence, weighted_divergence
from jaxlm.training.objectives import BoundModel, Metrics, Objective


class Distillation(Objective):
    def loss(self, model: BoundModel, batch: Batch) -> tuple[jax.Array, Metrics]:
        return self._normalized_loss(model, batch, 1.0)

    def _normalized_loss(self, model: BoundModel, batch: Batch, divisor: Any) -> tuple[jax.Array, Metrics]:
        settings: Any = self.config.objective
        teacher, is_reverse = model.reference, settings.loss == "reverse_kl"
        assert teacher
        how = Divergence(is_reverse, settings.temperature, settings.ce_weight, model.soft_cap, teacher.soft_cap)
        ours, theirs = ((each.hidden_states(batch), each.output_head) for each in (model, teacher))
        # The kernel rounds its gradients in the forward pass, so dividing its result would be too late.
        total, (kl, cross_entropy) = weighted_divergence(*ours, theirs, batch.targets, batch.weights / divisor, how)
        return total, {"kl": (kl * batch.weights).sum(), "cross_entropy": (cross_entropy * batch.weights).sum()}
