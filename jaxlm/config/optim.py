"""The optimizer's section of the config."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jaxlm.config.fields import Fraction, Natural, NonNegative, Positive, Section


@dataclass(frozen=True, kw_only=True)
class OptimConfig(Section):
    """The optimizer and its learning rate."""

    name: Literal["adamw"] = "adamw"
    """The optimizer."""
    lr: Positive = 1e-3
    """Peak learning rate."""
    min_lr: NonNegative | None = None
    """Learning rate at the last step. By default, a tenth of the peak."""
    warmup_steps: Natural = 100
    """Steps over which the rate rises linearly to its peak."""
    schedule: Literal["cosine"] = "cosine"
    """How the rate falls after warm-up."""
    beta1: Fraction = 0.9
    """Decay of the first moment."""
    beta2: Fraction = 0.95
    """Decay of the second moment."""
    eps: Positive = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. Norms and biases get none."""
    clip_norm: NonNegative = 1.0
    """Gradients are scaled down to this global norm. 0 is off."""

    def problems(self) -> Iterator[str]:
        if (self.min_lr or 0) > self.lr:
            yield f"optim.min_lr ({self.min_lr}) must not exceed optim.lr ({self.lr})"
