"""What a run is asked to do: frozen dataclasses, their loading and their checks. Imports no JAX."""

from jaxlm.config.data import DataConfig
from jaxlm.config.log import LogConfig
from jaxlm.config.lora import LoraConfig
from jaxlm.config.model import ModelConfig
from jaxlm.config.optim import OptimConfig
from jaxlm.config.recovery import RecoveryConfig
from jaxlm.config.sections import (
    CheckpointConfig,
    Config,
    EvalConfig,
    MeshConfig,
    ObjectiveConfig,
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
