"""Opening a MODEL: a run, a checkpoint, a Hugging Face or PEFT folder, or a Hub id."""

import shlex

from etils import epath

from jaxlm.checkpoint.format import Checkpoint, is_checkpoint
from jaxlm.checkpoint.series import CheckpointSeries
from jaxlm.config import ModelConfig
from jaxlm.config.checks import typed
from jaxlm.config.data import READER_VERSION
from jaxlm.config.loading import config_from_json
from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.tokenizer_files import SMALL_FILES
from jaxlm.errors import InputError
from jaxlm.huggingface.adapter_config import ADAPTER_CONFIG, adapter_base
from jaxlm.huggingface.reading import INDEX_FILE
from jaxlm.inference.adapted import LoraCheckpointModel, PeftModel
from jaxlm.inference.saved import CheckpointModel, HuggingFaceModel, SavedModel
from jaxlm.storage import full_path


def open_model(name: str, changes: ModelConfig | None = None, base: str | None = None) -> SavedModel:
    """A run stands for its newest checkpoint. The fields that `changes` sets replace the model's own.

    `base` takes the place of the base model that an adapter names.
    """
    saved = _open(name, READER_VERSION, base, "Name the base with --base, or with base= in jaxlm.load.")
    if changes:
        saved.config = typed(changes, "model.").over(saved.config)
    return saved


def open_base(name: str, version: int, adapters: tuple[str, ...] = ()) -> SavedModel:
    """The model beneath a run, or beneath some `adapters`. No flag can name its own base."""
    if full_path(name) in map(full_path, adapters):
        raise InputError(f"{name} is its own base")
    advice = f"Merge it first, with `jaxlm export {shlex.quote(name)} merged --base MODEL`, and use `merged` instead."
    return _open(name, version, None, advice, adapters)


def _open(name: str, version: int, base: str | None, advice: str, adapters: tuple[str, ...] = ()) -> SavedModel:
    """`advice` tells the user how to name another base."""

    def beneath(named: str | None, version: int) -> SavedModel:
        try:
            if not (chosen := base or named):
                raise InputError("it names none")
            return open_base(chosen, version, (*adapters, name))
        except InputError as error:
            raise InputError(f"cannot open the base model of {name}: {error}\n{advice}") from None

    found = _find(name, version)
    if isinstance(found, Checkpoint) and found.metadata.get("base"):
        own_version = config_from_json(found.metadata["config"]).data.version
        return LoraCheckpointModel(found, beneath(found.metadata["base"], own_version), advice)
    if isinstance(found, ModelFolder) and (found.path / ADAPTER_CONFIG).exists():
        return PeftModel(found, beneath(adapter_base(found), version))
    if base:
        raise InputError(f"{name} is not a LoRA adapter, so it takes no base")
    return CheckpointModel(found) if isinstance(found, Checkpoint) else HuggingFaceModel(found)


def _find(name: str, version: int) -> Checkpoint | ModelFolder:
    path = epath.Path(full_path(name))
    series = CheckpointSeries(path / "checkpoints")
    if is_checkpoint(path):
        return Checkpoint(path)
    if steps := series.steps():
        return Checkpoint(series.path(steps[-1]))
    if (path / "metrics.jsonl").exists():
        raise InputError(f"the run {name} has saved no checkpoint yet")
    return ModelFolder(name, [*SMALL_FILES, INDEX_FILE, ADAPTER_CONFIG], version)
