"""A custom loss: focal loss, which counts a token less the better the model already predicts it.

jaxlm train --config tiny --objective.name examples.custom_loss.FocalLoss
"""

import jax.numpy as jnp

from jaxlm.extend import Objective


class FocalLoss(Objective):
    def loss(self, model, batch):
        logprobs = model.token_logprobs(batch)  # [batch, seq]
        focal = -((1 - jnp.exp(logprobs)) ** 2) * logprobs
        # Return sums, not means. The weights are 0 on padding and on tokens that are not trained.
        return (focal * batch.weights).sum(), {"cross_entropy": (-logprobs * batch.weights).sum()}
