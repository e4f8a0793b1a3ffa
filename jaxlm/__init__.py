"""jaxlm pretrains and fine-tunes language models with JAX. Only the names in `__all__` are public."""

from typing import Any

from jaxlm.config import (
    CheckpointConfig,
    Config,
    DataConfig,
    EvalConfig,
    LogConfig,
    MeshConfig,
    ModelConfig,
    OptimConfig,
    TrainConfig,
)
from jaxlm.errors import JaxlmError

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "EvalConfig",
    "JaxlmError",
    "LogConfig",
    "MeshConfig",
    "ModelConfig",
    "OptimConfig",
    "TrainConfig",
    "fit",
]


def fit(config: Config) -> dict[str, Any]:
    """Trains, or resumes, the run that `config` describes. Returns its last row of metrics."""
    from jaxlm.training import loop  # JAX takes seconds to import, and config files import this package.

    return loop.fit(config)
