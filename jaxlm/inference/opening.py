"""Opening a MODEL: a run, a checkpoint, a Hugging Face or PEFT folder, or a Hub id."""

from etils import epath

from jaxlm.checkpoint.format import Checkpoint, is_checkpoint
from jaxlm.checkpoint.series import CheckpointSeries
from jaxlm.config import ModelConfig
from jaxlm.config.checks import typed
from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.tokenizer_files import SMALL_FILES
from jaxlm.errors import InputError
from jaxlm.huggingface.peft import ADAPTER_CONFIG, adapter_base
from jaxlm.huggingface.reading import INDEX_FILE
from jaxlm.inference.adapted import LoraCheckpointModel, PeftModel
from jaxlm.inference.saved import CheckpointModel, HuggingFaceModel, SavedModel
from jaxlm.storage import full_path


def open_model(name: str, changes: ModelConfig | None = None, base: str | None = None) -> SavedModel:
    """A run stands for its newest checkpoint. The fields that `changes` sets replace the model's own.

    `base` takes the place of the base model that an adapter names.
    """
    found = _find(name)
    saved: SavedModel
    if isinstance(found, Checkpoint) and found.facts.get("base"):
        saved = LoraCheckpointModel(found, _open_base(name, base or found.facts["base"]))
    elif isinstance(found, ModelFolder) and (found.path / ADAPTER_CONFIG).exists():
        saved = PeftModel(found, _open_base(name, base or adapter_base(found)))
    elif base:
        raise InputError(f"{name} is not a LoRA adapter, so it takes no base")
    else:
        saved = CheckpointModel(found) if isinstance(found, Checkpoint) else HuggingFaceModel(found)
    if changes:
        saved.config = typed(changes, "model.").over(saved.config)
    return saved


def _find(name: str) -> Checkpoint | ModelFolder:
    path = epath.Path(full_path(name))
    series = CheckpointSeries(path / "checkpoints")
    if is_checkpoint(path):
        return Checkpoint(path)
    if steps := series.steps():
        return Checkpoint(series.path(steps[-1]))
    if (path / "metrics.jsonl").exists():
        raise InputError(f"the run {name} has saved no checkpoint yet")
    return ModelFolder(name, [*SMALL_FILES, INDEX_FILE, ADAPTER_CONFIG])


def _open_base(adapter: str, base: str | None) -> SavedModel:
    try:
        if not base or full_path(base) == full_path(adapter):
            raise InputError("it names none but itself" if base else "it names none")
        return open_model(base)
    except InputError as error:
        raise InputError(f"cannot open the base model of {adapter}: {error}\nName it with --base") from None
