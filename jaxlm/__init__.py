"""jaxlm pretrains and fine-tunes language models with JAX. Only the names in `__all__` are public."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxlm._compat import check_versions, root_logger_restored
from jaxlm.config import (
    CheckpointConfig,
    Config,
    DataConfig,
    EvalConfig,
    LogConfig,
    LoraConfig,
    MeshConfig,
    ModelConfig,
    ObjectiveConfig,
    OptimConfig,
    RecoveryConfig,
    TrainConfig,
)
from jaxlm.config.loading import config_from
from jaxlm.errors import InputError, JaxlmError

if TYPE_CHECKING:
    from jaxlm.inference.language_model import LanguageModel

__version__ = "0.1.0"  # as in pyproject.toml; a checkout that was never installed has no metadata to read

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "EvalConfig",
    "JaxlmError",
    "LogConfig",
    "LoraConfig",
    "MeshConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimConfig",
    "RecoveryConfig",
    "TrainConfig",
    "config_from",
    "debug",
    "export",
    "fit",
    "load",
]


def fit(
    config: Config | str | os.PathLike[str], callbacks: Sequence[Callable[[dict[str, Any]], object]] = ()
) -> dict[str, Any]:
    """Trains, or resumes, the run that `config` describes. Returns its last row of metrics.

    In place of a `Config` it takes what `--config` does: a file, or a shipped name such as "tiny".
    Each of the `callbacks` gets each row of metrics. If one returns a true value, the run saves and stops.
    """
    check_versions()
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise InputError(f"callbacks must be a list of functions, such as [print], not {callbacks!r:.100}")
    if isinstance(config, str | os.PathLike):
        config = config_from(config)
    elif not isinstance(config, Config):
        raise InputError(f"fit takes a jaxlm.Config, a config file or a shipped name, not a {type(config).__name__}")
    with root_logger_restored():
        from jaxlm.training import loop  # JAX takes seconds to import, and config files import this package.

        return loop.fit(config, callbacks)


def debug(rank: int = 0) -> None:
    """Opens a debugger at the call site, in process `rank`. Every process must call it; the others wait."""
    from jaxlm.recovery.watchdog import open_debugger

    open_debugger(rank, sys._getframe(1))


def load(
    model: str | os.PathLike[str],
    *,
    precision: str = "auto",
    base: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    **changes: Any,
) -> "LanguageModel":
    """Loads a run, a checkpoint, a Hugging Face or PEFT folder, or a Hub id, for scoring and generation.

    `base` is the base model of a LoRA adapter, if it has moved.
    `quantize` is "none", "nf4" or "int8". By default, a QLoRA adapter gets its base as it was trained on it.
    `changes` are fields of `ModelConfig` that do not affect the weights, such as `context_length`.
    A checkpoint with a custom block needs `block="my_block.MyBlock"`, which allows importing that code.
    """
    check_versions()
    from jaxlm.formats.saved_model import open_model
    from jaxlm.inference.language_model import LanguageModel

    saved = open_model(os.fspath(model), ModelConfig(**changes), os.fspath(base) if base else None, quantize)
    return LanguageModel(saved, precision)


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "hf",
    dtype: str = "float32",
    overwrite: bool = False,
    base: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    push: str | None = None,
    inexact_tokenizer: bool = False,
    **changes: Any,
) -> Path:
    """Writes a model to the local folder or GGUF file `out`, as `jaxlm export` does. Returns its absolute path.

    `format="hf"` writes a folder for `transformers`, and `"gguf"` a file for llama.cpp. Both merge any LoRA adapter
    into the base weights. `"peft"` and `"gguf-lora"` write only the adapter.
    `dtype` is "float32" or "bfloat16", or for `"gguf"` also "q8_0" or "q4_0".
    `push="OWNER/NAME"` then uploads the export to the Hugging Face Hub, with a model card.
    `inexact_tokenizer` allows a GGUF file whose tokenizer gives some texts other ids in llama.cpp.
    `overwrite` allows replacing an earlier export. `model`, `base`, `quantize` and `changes` are as in `load`.
    """
    check_versions()
    from jaxlm.formats.export import export_model

    return export_model(
        model, out, format, dtype, overwrite, base, ModelConfig(**changes), quantize, push, inexact_tokenizer
    )
