"""The optimizer and its schedule. The rate follows from the step, not from a counter in the state."""

import math
from typing import Any

import optax

from jaxlm.config import OptimConfig
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import Params, declared, is_matrix


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1, in a budget of `steps`."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    floor = config.lr / 10 if config.min_lr is None else config.min_lr
    progress = (step - config.warmup_steps) / (steps - config.warmup_steps)
    return floor + (config.lr - floor) * (1 + math.cos(math.pi * progress)) / 2


def optimizer(config: OptimConfig, model: Transformer, lr: Any) -> optax.GradientTransformation:
    def decayed(params: Params) -> dict[str, bool]:
        return {name: is_matrix(param) for name, param in declared(model).items() if name in params}

    return optax.adamw(lr, config.beta1, config.beta2, config.eps, weight_decay=config.weight_decay, mask=decayed)
