"""What a custom block (`model.block`) or a custom loss (`objective.name`) is built from. See `docs/extending.md`."""

from jaxlm.model.layers import MLP, Attention, Block, Linear, Norm
from jaxlm.model.weights import weight
from jaxlm.training.objectives import Objective

__all__ = ["MLP", "Attention", "Block", "Linear", "Norm", "Objective", "weight"]
