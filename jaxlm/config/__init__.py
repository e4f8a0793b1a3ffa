"""What a run is asked to do: frozen dataclasses, their loading and their checks. Imports no JAX."""

from jaxlm.config.data import DataConfig
from jaxlm.config.model import ModelConfig
from jaxlm.config.sections import (
    CheckpointConfig,
    Config,
    EvalConfig,
    LogConfig,
    MeshConfig,
    OptimConfig,
    TrainConfig,
)

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "EvalConfig",
    "LogConfig",
    "MeshConfig",
    "ModelConfig",
    "OptimConfig",
    "TrainConfig",
]
