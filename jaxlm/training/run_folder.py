"""The run that a folder already holds: its config.json, and whether a config may continue it.

JAX is imported only if there is such a run, since commands that look at the data need it for nothing else.
"""

import contextlib
import importlib.metadata
import json
import logging
import platform
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxlm.config.changes import AFFECT_BATCHES, NEVER_TO_CHANGE, differences
from jaxlm.config.fields import override
from jaxlm.config.loading import config_from_json, config_to_json
from jaxlm.config.sections import RESUME_MODES, Config
from jaxlm.data.dataset import Dataset
from jaxlm.data.prepare import Sources
from jaxlm.errors import InputError
from jaxlm.monitor.records import Records
from jaxlm.storage import exists, full_path, read_bytes, require_held, write_bytes

if TYPE_CHECKING:
    from jaxlm.checkpoint.format import Checkpoint
    from jaxlm.checkpoint.manager import CheckpointManager
    from jaxlm.formats.saved_model import CheckpointModel, SavedModel

log = logging.getLogger(__name__)

Metadata = Mapping[str, Any]  # of a checkpoint, with its `config` and the fingerprints of its `data`

FORMAT = 1  # of a run folder
# What belongs to one run. The lock, the token cache and the launcher's logs stay when a folder starts over.
_RUN_FILES = (
    *("checkpoints", "snapshots", "metrics.jsonl", "metrics.csv", "events.jsonl"),
    *("tensorboard", "trackers", "wandb", "config.json"),
)
_PACKAGES = ("jaxlm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def earlier_runs(config: Config, checkpoints: "CheckpointManager") -> dict[str, Metadata]:
    """By path: the run that has trained in `out_dir`, and the state that this start resumes, if there are such."""
    folder = full_path(config.out_dir)
    started = _read_config(folder, has_checkpoints=checkpoints.has_own)
    if config.resume == "start_over":
        return {}
    rows = Records(folder, writes=False).metrics()
    has_trained = started and (checkpoints.has_own or any(row["step"] for row in rows))
    here = checkpoints.own_metadata or (started if has_trained else None)
    if here and config.resume == "never":
        raise InputError(f"{folder} already holds a run, and resume is `never`; choose another out_dir")
    resumed = {checkpoints.newest.path: checkpoints.newest.metadata} if checkpoints.newest else {}
    return {folder: here, **resumed} if here else dict(resumed)


def refuse_other_run(earlier: Mapping[str, Metadata], config: Config, fingerprints: Mapping[str, Any]) -> None:
    """Compares `config`, and the fingerprints that are known so far, with those of the `earlier_runs`."""
    for place, metadata in earlier.items():
        changes = changes_since(metadata, config, fingerprints)
        is_allowable = not any(name.startswith(NEVER_TO_CHANGE) for name in changes)
        if changes and not (is_allowable and config.allow_changes):
            earlier_data = config_from_json(metadata["config"]).data.train
            if changes.keys() & {"bytes of data", "data fingerprint"} and earlier_data != config.data.train:
                changes["data.train"] = earlier_data, config.data.train
            listed = "".join(f"\n  {name}: was {old}, now {new}" for name, (old, new) in changes.items())
            hint = ", or continue this one with --allow_changes" if is_allowable else ""
            again = f" {how_to_start_over(config)}." if place.startswith(full_path(config.out_dir)) else ""
            raise InputError(f"{place} holds a different run:{listed}\nChoose another out_dir{hint}.{again}")


def how_to_start_over(config: Config) -> str:
    saved = "" if config.resume == "auto" else f"--config {full_path(config.out_dir)}/config.json "
    return f"To train from step 1 in this folder, give {saved}--resume start_over"


def refuse_moving(folder: str, *models: "SavedModel | None") -> None:
    """Starting over must not move weights that the run has yet to read."""
    for source in (source for model in models if model for source in model.sources):
        if source.location.startswith(f"{folder}/checkpoints/"):
            raise InputError(f"this run needs {source.name}, which starting over would move; choose another out_dir")


def move_run_aside(folder: str) -> None:
    """Moves the run in `folder` to `previous/N` in it, where it is a run folder like any other."""
    from jaxlm.checkpoint.format import BEST_FILE, move, previous_folders

    if exists(f"{folder}/config.json") or exists(f"{folder}/checkpoints"):
        require_held(folder)
        place = next(place for place in previous_folders(folder) if not exists(place))
        for name in (BEST_FILE, *_RUN_FILES):
            if exists(f"{folder}/{name}"):
                move(f"{folder}/{name}", f"{place}/{name}")
        log.info(f"Starting over. The earlier run is now in {place}")


def changes_since(metadata: Metadata, config: Config, fingerprints: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each setting and fingerprint that has changed since a checkpoint was saved."""
    data = {name: (was, now) for name, now in fingerprints.items() if (was := metadata["data"].get(name)) != now}
    return differences(config_from_json(metadata["config"]), config) | data


def with_reader_version(config: Config, metadata: Metadata) -> Config:
    """Spells out `data.reader_version`. `metadata` is that of the state that the run resumes, if there is one."""
    data = config_from_json(metadata["config"]).data if metadata and not config.data.reader_version else config.data
    return override(config, {"data.reader_version": data.version})


def write_config(config: Config, fingerprints: Mapping[str, Any]) -> None:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in _PACKAGES:
        versions[name] = next((found.version for found in importlib.metadata.distributions(name=name)), None)
    content = {**config_to_json(config), "format": FORMAT, "versions": versions, "fingerprints": fingerprints}
    write_bytes(f"{full_path(config.out_dir)}/config.json", (json.dumps(content, indent=2) + "\n").encode())


def _read_config(folder: str, has_checkpoints: bool) -> Metadata | None:
    """The config and fingerprints of the run that was started in a folder, if one was."""
    path = f"{folder}/config.json"
    try:
        saved = json.loads(read_bytes(path))
        metadata, is_newer = {"config": saved, "data": dict(saved["fingerprints"])}, saved["format"] > FORMAT
        if not is_newer:
            config_from_json(saved)  # raises for a value of the wrong type
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        # Other programs use both names, but write whole JSON. A supervisor has written events.jsonl by now.
        is_damage = isinstance(error, ValueError | RecursionError) and exists(f"{folder}/metrics.jsonl")
        if not (has_checkpoints or is_damage):
            raise InputError(f"{path} is not a jaxlm run's; choose another out_dir") from None
        log.warning(f"{path} is damaged, and will be written again")
        return None
    if is_newer:
        raise InputError(f"{folder} has format {saved['format']}, from a newer jaxlm; upgrade to open it")
    return metadata


# --- For commands that look at a run's data, and write nothing ---


def with_resumed_reader(config: Config) -> Config:
    """`config`, set to read its files as the run that it would resume does."""
    return with_reader_version(config, checkpoint.metadata if (checkpoint := _resumed_checkpoint(config)) else {})


def resumed_model(config: Config, sources: Sources | None = None) -> "CheckpointModel | None":
    """The checkpoint that `config` would resume, unless its batches differ."""
    if not (checkpoint := _resumed_checkpoint(config)):
        return None
    from jaxlm.formats.saved_model import CheckpointModel

    changed = differences(config_from_json(checkpoint.metadata["config"]), config)
    changes = {name: values for name, values in changed.items() if name.startswith(AFFECT_BATCHES)}
    if sources and (size := checkpoint.metadata["data"]["bytes of data"]) != sources.size:
        changes["bytes of data"] = size, sources.size
    if changes:
        listed = "; ".join(f"{name} was {old}, now {new}" for name, (old, new) in changes.items())
        log.warning(f"these are not the batches that {checkpoint.path} was trained on: {listed}")
    return CheckpointModel(checkpoint) if config.allow_changes or not changes else None


def follow_run(dataset: Dataset, run: "CheckpointModel | None") -> None:
    """Gives `dataset` the stages that the run has been through."""
    dataset.resume(run.checkpoint.metadata if run else {})
    if run and run.checkpoint.metadata["data"]["data fingerprint"] != dataset.fingerprint:
        log.warning(f"these are not the tokens that {run.name} was trained on: the data or the tokenizer has changed")


def _resumed_checkpoint(config: Config) -> "Checkpoint | None":
    folder = full_path(config.out_dir)
    is_named = config.resume not in RESUME_MODES and full_path(config.resume) != folder
    if config.resume == "start_over" or not (is_named or exists(f"{folder}/config.json")):
        return None  # without importing JAX
    from jaxlm.checkpoint.format import Checkpoint, CheckpointSeries, DamagedCheckpoint, checkpoint_at

    series = CheckpointSeries(f"{folder}/checkpoints")
    for step in reversed(series.steps()):
        with contextlib.suppress(DamagedCheckpoint):
            return Checkpoint(series.path(step))
    return checkpoint_at(config.resume) if is_named else None
