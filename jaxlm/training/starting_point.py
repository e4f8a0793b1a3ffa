"""What a run starts from, or resumes: the architecture, the tokenizer and the weights.

JAX is imported only if there is such a model, since commands that look at the data need it for nothing else.
"""

import contextlib
import logging
from typing import TYPE_CHECKING, NamedTuple

from jaxlm.checkpoint.run_folder import differences, with_reader_version
from jaxlm.config import Config
from jaxlm.config.fields import override
from jaxlm.config.loading import config_from_json
from jaxlm.data.dataset import Dataset
from jaxlm.data.prepare import Sources
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError
from jaxlm.storage import exists, full_path

if TYPE_CHECKING:
    from jaxlm.checkpoint.format import Checkpoint
    from jaxlm.formats.saved_model import CheckpointModel, SavedModel

log = logging.getLogger(__name__)

_SHAPE_A_BATCH = ("seed", "init_from", "data.", "train.batch_size", "model.vocab_size")


class Start(NamedTuple):
    config: Config  # with its model resolved
    base: "SavedModel | None"
    tokenizer: Tokenizer | None  # the base's, unless the config names another


def starting_point(config: Config, resumed: "CheckpointModel | None" = None) -> Start:
    """The base is the checkpoint that the run resumes or, failing that, `init_from`. LoRA always needs the latter."""
    base: SavedModel | None = resumed
    if config.init_from and (config.lora.rank or not resumed):
        from jaxlm.formats.saved_model import open_base

        # A run stands for its newest checkpoint, but an adapter belongs to the one that it started on.
        started_on = resumed.checkpoint.metadata.get("base", "") if resumed else ""
        name = started_on if started_on.startswith(f"{full_path(config.init_from)}/") else config.init_from
        base = open_base(name, config.data.version)
        if config.data.tokenizer:
            log.warning(f"data.tokenizer replaces the tokenizer of {config.init_from}; their ids must mean the same")
    model = config.model.over(base.config) if base and config.init_from else config.model.resolved()
    context, seq_len = model.context_length or config.data.seq_len, config.data.seq_len
    if seq_len > context:
        raise InputError(
            f"data.seq_len ({seq_len:,}) exceeds the model's context of {context:,} tokens; lower it, "
            "or extend the model with --model.context_length and perhaps --model.rope_scaling"
        )
    config = override(config, {"model": model, "model.context_length": context})
    if config.lora.rank:  # spelt out, so that a checkpoint does not depend on the defaults
        config = override(config, {"lora": config.lora.resolved(model)})
    return Start(config, base, (resumed or base).tokenizer if base and not config.data.tokenizer else None)


def with_resumed_reader(config: Config) -> Config:
    """`config`, set to read its files as the run that it would resume does."""
    return with_reader_version(config, checkpoint.metadata if (checkpoint := _resumed_checkpoint(config)) else {})


def resumed_model(config: Config, sources: Sources | None = None) -> "CheckpointModel | None":
    """For commands that write nothing: the checkpoint that `config` would resume, unless its batches differ."""
    if not (checkpoint := _resumed_checkpoint(config)):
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


def warn_of_other_tokens(run: "CheckpointModel | None", dataset: Dataset) -> None:
    if run and run.checkpoint.metadata["data"]["data fingerprint"] != dataset.fingerprint:
        log.warning(f"these are not the tokens that {run.name} was trained on: the data or the tokenizer has changed")


def _resumed_checkpoint(config: Config) -> "Checkpoint | None":
    folder = full_path(config.out_dir)
    is_named = config.resume not in ("auto", "never", "must") and full_path(config.resume) != folder
    if not (is_named or exists(f"{folder}/config.json")):
        return None  # without importing JAX
    from jaxlm.checkpoint.format import Checkpoint, DamagedCheckpoint
    from jaxlm.checkpoint.series import CheckpointSeries, checkpoint_at

    series = CheckpointSeries(f"{folder}/checkpoints")
    for step in reversed(series.steps()):
        with contextlib.suppress(DamagedCheckpoint):
            return Checkpoint(series.path(step))
    return checkpoint_at(config.resume) if is_named else None
