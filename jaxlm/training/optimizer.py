"""The optimizer and its schedule. The rate follows from the step, not from a counter in the state."""

import math
from typing import Any

import optax

from jaxlm.config import OptimConfig
from jaxlm.model.weights import Params, declared, is_matrix
from jaxlm.training.imported_optimizer import imported_optimizer
from jaxlm.training.muon import muon
from jaxlm.training.program import Program

_EMBEDDINGS = ("embedding", "head")


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1, in a budget of `steps`."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    falls_after = max(config.warmup_steps, steps * (1 - config.decay_share) if config.schedule == "wsd" else 0)
    if step <= falls_after or config.schedule == "constant":
        return config.lr
    floor = config.lr / 10 if config.min_lr is None else config.min_lr
    progress = (step - falls_after) / (steps - falls_after)
    left = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    return floor + (config.lr - floor) * left


def is_elementwise(config: OptimConfig) -> bool:
    return config.name in ("adamw", "sgd")


def optimizer(program: Program, lr: Any) -> optax.GradientTransformation:
    """For a step at the rate `lr`. A checkpoint names the moments by their place in the chain: add only at its end."""
    config, weights = program.config.optim, declared(program.model)
    matrices = {name: is_matrix(weights[name]) for name in program.trained}
    stacked = {name for name in program.trained if weights[name].axes[0] == "layers"}

    direction = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    if config.name == "sgd":
        direction = optax.trace(config.beta1)
    elif config.name == "muon":
        labels = {name: "muon" if matrices[name] and name in stacked else "adam" for name in program.trained}
        direction = optax.partition({"muon": muon(program), "adam": direction}, labels)
    elif config.is_imported:
        direction = imported_optimizer(config, stacked)

    def at_rate(directions: Params, _: Any) -> Params:
        embedding_lr = lr * (config.embedding_lr / config.lr) if config.embedding_lr else lr
        return {name: -(embedding_lr if name in _EMBEDDINGS else lr) * x for name, x in directions.items()}

    return optax.chain(direction, optax.add_decayed_weights(config.weight_decay, matrices), optax.stateless(at_rate))
