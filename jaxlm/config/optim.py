"""The optimizer's section of the config."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxlm.config.fields import Fraction, Natural, NonNegative, Positive, Section, Share
from jaxlm.errors import did_you_mean

# The built-in optimizers, and which of Adam's settings each has a use for.
_ADAM = ("beta1", "beta2", "eps")
_BUILT_IN = {"adamw": _ADAM, "muon": _ADAM, "sgd": ("beta1",)}


@dataclass(frozen=True, kw_only=True)
class OptimConfig(Section):
    """The optimizer and its learning rate."""

    name: str = "adamw"
    """`adamw`; `muon`, for the layers' matrices, with AdamW for the rest; `sgd`; or the import path of a function
    that makes an optax optimizer, such as `optax.lion`."""
    args: dict[str, Any] = field(default_factory=dict, hash=False)
    """Keyword arguments of an optimizer that is given by its import path. As a flag: `b1=0.9 nesterov=true`."""
    lr: Positive = 1e-3
    """Peak learning rate."""
    embedding_lr: Positive | None = None
    """Peak rate of the embeddings and the output head, which keep that ratio to `optim.lr`. By default the same."""
    min_lr: NonNegative | None = None
    """Learning rate at the last step. By default, a tenth of the peak."""
    warmup_steps: Natural = 100
    """Steps over which the rate rises linearly to its peak."""
    schedule: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    """How the rate falls after warm-up. `wsd` (warmup-stable-decay) holds the peak, then falls linearly."""
    decay_share: Share = 0.2
    """The share of the budget, at its end, over which `wsd` falls."""
    beta1: Fraction = 0.9
    """Decay of the first moment, and the momentum of Muon and SGD."""
    beta2: Fraction = 0.95
    """Decay of the second moment."""
    eps: Positive = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. Norms and biases get none."""
    clip_norm: NonNegative = 1.0
    """Gradients are scaled down to this global norm. 0 is off."""
    z_loss: NonNegative = 0.0
    """Also minimise this times the squared log of the softmax's denominator, so that logits do not drift."""

    @property
    def is_imported(self) -> bool:
        return self.name not in _BUILT_IN

    def problems(self) -> Iterator[str]:
        if (self.min_lr or 0) > self.lr:
            yield f"optim.min_lr ({self.min_lr}) must not exceed optim.lr ({self.lr})"
        if self.schedule == "constant" and self.min_lr not in (None, self.lr):
            yield "a constant rate never falls to optim.min_lr; give --optim.min_lr none"
        if self.schedule != "wsd" and self.decay_share != OptimConfig.decay_share:
            yield f"optim.decay_share is for the wsd schedule, not for {self.schedule}"
        if self.is_imported and not re.fullmatch(r"\w+([.:]\w+)+", self.name):
            kinds = f"{', '.join(_BUILT_IN)} or an import path such as optax.lion"
            yield f"optim.name must be {kinds}, not {self.name!r}{did_you_mean(self.name.lower(), _BUILT_IN)}"
            return
        if self.args and not self.is_imported:
            yield f"optim.args is for an optimizer that is given by its import path, not for {self.name}"
        for name in _ADAM:
            if name not in _BUILT_IN.get(self.name, ()) and getattr(self, name) != getattr(OptimConfig, name):
                hint = "; give its own arguments in optim.args" if self.is_imported else ""
                yield f"optim.{name} does not apply to {self.name}{hint}"
        if "learning_rate" in self.args:
            yield "give the rate as optim.lr, not as learning_rate in optim.args"
        if self.args.get("weight_decay") and self.weight_decay:
            yield f"optim.weight_decay ({self.weight_decay}) would add to weight_decay in optim.args; set one to 0"
