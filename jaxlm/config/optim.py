"""The config of the optimizer and its learning rate schedule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxlm.config.fields import Fraction, Natural, NonNegative, Positive, Section, Share
from jaxlm.config.user_code import is_import_path
from jaxlm.errors import did_you_mean

# The built-in optimizers, and which of Adam's settings each one uses.
_ADAM_SETTINGS = ("beta1", "beta2", "eps")
_OPTIMIZERS = {"adamw": _ADAM_SETTINGS, "muon": _ADAM_SETTINGS, "sgd": ("beta1",)}


@dataclass(frozen=True, kw_only=True)
class OptimConfig(Section):
    """The optimizer and the learning rate schedule."""

    name: str = "adamw"
    """The optimizer: `adamw`, `muon`, `sgd`, or the import path of a function that returns an optax optimizer, such as
    `optax.lion`. `muon` uses Muon for the layers' matrices and AdamW for the other weights."""
    args: dict[str, Any] = field(default_factory=dict, hash=False)
    """Keyword arguments for an optimizer that is named by import path. As a flag: `b1=0.9 nesterov=true`."""
    lr: Positive = 1e-3
    """Peak learning rate."""
    embedding_lr: Positive | None = None
    """Peak learning rate of the embeddings and the output head, on the same schedule. By default, `optim.lr`."""
    head_lr: Positive | None = None
    """Peak learning rate of an output head that is not tied to the embeddings. By default, the embeddings' rate."""
    muon_head: bool = False
    """With `muon`: orthogonalize the output head's update too. The head must not be tied to the embeddings."""
    min_lr: NonNegative | None = None
    """Learning rate at the last step. By default, a tenth of the peak."""
    warmup_steps: Natural | Fraction = 100
    """Warmup: the steps over which the learning rate rises linearly to its peak. A number below 1 is a warmup ratio:
    that share of the training length."""
    schedule: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    """Learning rate schedule after warmup. `wsd` (warmup-stable-decay) holds the peak and then decays linearly."""
    decay_share: Share = 0.2
    """With the `wsd` schedule: the last fraction of training, over which the learning rate decays."""
    beta1: Fraction = 0.9
    """Adam's decay rate for the first moment. It is also the momentum of Muon and SGD."""
    beta2: Fraction = 0.95
    """Adam's decay rate for the second moment."""
    eps: Positive = 1e-8
    """Adam's epsilon, added to the square root of the second moment."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. It does not apply to norms and biases."""
    clip_norm: NonNegative = 1.0
    """Gradient clipping: the maximum global gradient norm. 0 turns clipping off."""
    z_loss: NonNegative = 0.0
    """Weight of the z-loss, which is the squared log of the softmax denominator. It keeps logits from drifting."""
    balance_loss: NonNegative | None = None
    """With experts: weight of the load balancing loss (auxiliary loss), which is 1 when the load is even. By default,
    0.01, or 0 under LoRA."""
    router_z_loss: NonNegative | None = None
    """With experts: weight of the z-loss on the router's logits. By default, 0.001, or 0 under LoRA."""

    @property
    def is_imported(self) -> bool:
        return self.name not in _OPTIMIZERS

    def warmup(self, steps: int) -> int:
        """The steps of warmup in a run of `steps`."""
        return math.ceil(round(self.warmup_steps * steps, 6)) if self.warmup_steps < 1 else int(self.warmup_steps)

    def decay_start(self, steps: int) -> float:
        """The learning rate falls after this step, in a run of `steps`, unless it is constant."""
        return max(self.warmup(steps), steps * (1 - self.decay_share) if self.schedule == "wsd" else 0)

    def last_stable_step(self, steps: int) -> int | None:
        """The last step before a WSD decay, from which a longer run can go on."""
        return math.floor(round(self.decay_start(steps), 6)) if self.schedule == "wsd" else None

    @property
    def lr_multipliers(self) -> dict[str, float]:
        """The learning rates of the embeddings and of the head, as multiples of the other weights'."""
        embedding_lr = self.embedding_lr or self.lr
        return {"embedding_lr": embedding_lr / self.lr, "head_lr": (self.head_lr or embedding_lr) / self.lr}

    def problems(self) -> Iterator[str]:
        if (self.min_lr or 0) > self.lr:
            yield f"optim.min_lr ({self.min_lr}) must not exceed optim.lr ({self.lr})"
        if self.schedule == "constant" and self.min_lr not in (None, self.lr):
            yield "a constant learning rate never falls to optim.min_lr; give --optim.min_lr none"
        if self.schedule != "wsd" and self.decay_share != OptimConfig.decay_share:
            yield f"optim.decay_share is for the wsd schedule, not for {self.schedule}"
        if self.is_imported and not is_import_path(self.name):
            choices = f"{', '.join(_OPTIMIZERS)} or an import path such as optax.lion"
            yield f"optim.name must be {choices}, not {self.name!r}{did_you_mean(self.name.lower(), _OPTIMIZERS)}"
            return
        if self.args and not self.is_imported:
            yield f"optim.args is for an optimizer that is given by its import path, not for {self.name}"
        if self.muon_head and self.name != "muon":
            yield f"optim.muon_head is for muon, not for {self.name}; give --optim.muon_head false"
        for name in _ADAM_SETTINGS:
            if name not in _OPTIMIZERS.get(self.name, ()) and getattr(self, name) != getattr(OptimConfig, name):
                hint = "; give its own arguments in optim.args" if self.is_imported else ""
                yield f"optim.{name} does not apply to {self.name}{hint}"
        if "learning_rate" in self.args:
            yield "give the learning rate as optim.lr, not as learning_rate in optim.args"
        if self.args.get("weight_decay") and self.weight_decay:
            yield f"optim.weight_decay ({self.weight_decay}) would add to weight_decay in optim.args; set one to 0"
