"""The run that a config would resume, for commands that look at its data and write nothing to its folder."""

import contextlib
import logging
from typing import TYPE_CHECKING

from jaxlm.config import Config
from jaxlm.config.loading import config_from_json
from jaxlm.data.dataset import Dataset
from jaxlm.data.files import file_at
from jaxlm.data.prepare import Sources
from jaxlm.storage import full_path
from jaxlm.training.identity import differences, with_reader_version

if TYPE_CHECKING:
    from jaxlm.checkpoint.format import Checkpoint
    from jaxlm.formats.saved_model import CheckpointModel

log = logging.getLogger(__name__)

_SHAPE_A_BATCH = ("seed", "init_from", "data.", "train.batch_size", "model.vocab_size")


def with_own_reader(config: Config) -> Config:
    """`config`, set to read its files as its run does."""
    return with_reader_version(config, checkpoint.metadata if (checkpoint := _checkpoint(config)) else {})


def own_run(config: Config, sources: Sources | None = None) -> "CheckpointModel | None":
    """Its checkpoint, which has its tokenizer. A run whose batches differ is named, and is not this config's."""
    if not (checkpoint := _checkpoint(config)):
        return None
    from jaxlm.formats.saved_model import CheckpointModel

    changed = differences(config_from_json(checkpoint.metadata["config"]), config)
    changes = {name: values for name, values in changed.items() if name.startswith(_SHAPE_A_BATCH)}
    if sources and (size := checkpoint.metadata["data"]["bytes of data"]) != sources.size:
        changes["bytes of data"] = size, sources.size
    if changes:
        listed = "; ".join(f"{name} was {old}, now {new}" for name, (old, new) in changes.items())
        log.warning(f"these are not the batches that {checkpoint.path} was trained on: {listed}")
    return CheckpointModel(checkpoint) if config.allow_changes or not changes else None


def warn_of_other_tokens(run: "CheckpointModel | None", corpus: Dataset) -> None:
    if run and run.checkpoint.metadata["data"]["data fingerprint"] != corpus.fingerprint:
        log.warning(f"these are not the tokens that {run.name} was trained on: the data or the tokenizer has changed")


def _checkpoint(config: Config) -> "Checkpoint | None":
    folder = full_path(config.out_dir)
    is_named = config.resume not in ("auto", "never", "must") and full_path(config.resume) != folder
    if not (is_named or file_at(f"{folder}/config.json")):
        return None  # without importing JAX
    from etils import epath

    from jaxlm.checkpoint.format import Checkpoint, DamagedCheckpoint
    from jaxlm.checkpoint.series import CheckpointSeries, checkpoint_at

    series = CheckpointSeries(epath.Path(folder) / "checkpoints")
    for step in reversed(series.steps()):
        with contextlib.suppress(DamagedCheckpoint):
            return Checkpoint(series.path(step))
    return checkpoint_at(config.resume) if is_named else None
