"""LoRA's settings."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from jaxlm.config.fields import Fraction, Natural, Positive, Section
from jaxlm.config.model import ModelConfig
from jaxlm.errors import InputError

Target = Literal["q", "k", "v", "o", "gate", "up", "down"]


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Section):
    """Low-rank adapters, which train while the weights of `init_from` stay frozen."""

    rank: Natural = 0
    """Rank of each adapter. 0 is off: every weight trains."""
    alpha: Positive | None = None
    """An adapter's output is scaled by alpha / rank. By default, twice the rank."""
    dropout: Fraction = 0.0
    """Share of an adapter's inputs that are dropped in training."""
    targets: tuple[Target, ...] = ()
    """The projections that get an adapter. By default, all that the model has."""
    also_train: tuple[Literal["norms", "embeddings", "head"], ...] = ()
    """Weights that train in full beside the adapters. In a tied model, `embeddings` and `head` are the same."""

    def problems(self) -> Iterator[str]:
        if not self.rank and (given := [f"lora.{name}" for name, value in vars(self).items() if value]):
            yield f"without lora.rank, every weight would train and {', '.join(given)} would do nothing"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0

    def resolved(self, model: ModelConfig) -> Self:
        """A copy with no default left to work out."""
        present = [name for name in get_args(Target) if name != "gate" or model.activation == "swiglu"]
        if not set(self.targets) <= set(present):
            raise InputError(f"lora.targets: this model's MLP has no gate; choose from {', '.join(present)}")
        targets = tuple(name for name in present if name in (self.targets or present))
        return replace(self, targets=targets, alpha=self.alpha or self.scale * self.rank)
