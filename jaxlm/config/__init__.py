"""The config of a run: frozen dataclasses, and how they are loaded and validated. It imports no JAX."""

from jaxlm.config.model import ModelConfig
from jaxlm.config.objective import ObjectiveConfig
from jaxlm.config.optim import OptimConfig
from jaxlm.config.sections import (
    CheckpointConfig,
    Config,
    DataConfig,
    EvalConfig,
    LogConfig,
    LoraConfig,
    MeshConfig,
    RecoveryConfig,
    TrainConfig,
)

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "EvalConfig",
    "LogConfig",
    "LoraConfig",
    "MeshConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimConfig",
    "RecoveryConfig",
    "TrainConfig",
]
