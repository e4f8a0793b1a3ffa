"""A run's folder: what it already holds, whether a config may continue that, and going back to a step."""

import contextlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from jaxlm.checkpoint.format import Checkpoint, DamagedCheckpoint
from jaxlm.checkpoint.series import CheckpointSeries
from jaxlm.config import Config
from jaxlm.config.loading import config_from_json, config_to_json
from jaxlm.data.files import file_at
from jaxlm.errors import InputError
from jaxlm.monitor.records import Records
from jaxlm.parallel.processes import is_leader
from jaxlm.storage import full_path, is_remote, write_bytes
from jaxlm.training.identity import differences, refuse_changes

FORMAT = 1
_PACKAGES = ("jaxlm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


class RunFolder:
    """Opening one writes nothing."""

    def __init__(self, config: Config) -> None:
        self.path = epath.Path(full_path(config.out_dir))
        if file_at(str(self.path)):
            raise InputError(f"out_dir {self.path} is a file")
        if not is_remote(self.path) and not _can_create(Path(self.path)):
            raise InputError(f"cannot write to out_dir {self.path}")
        self.checkpoints = CheckpointSeries(self.path / "checkpoints", config.checkpoint.keep)
        self.records = Records(self.path, writes=is_leader())
        self._description = self.path / "config.json"
        previous = self._previous_run()
        if previous and config.resume == "never":
            raise InputError(f"{self.path} already holds a run, and resume is `never`; choose another out_dir")
        self.resume_from = self._checkpoint_to_resume(config)
        # Both the run that is here and, if that is another, the one that it will continue.
        self._earlier = {self.path: previous} if previous else {}
        if self.resume_from:
            self._earlier[self.resume_from.path] = self.resume_from.facts

    def refuse_other_run(self, config: Config, data: Mapping[str, Any]) -> None:
        """Compares `config`, and those facts about the data that are known so far, with the earlier run's."""
        for place, earlier in self._earlier.items():
            changes = differences(config_from_json(earlier["config"]), config)
            changes |= {name: (was, now) for name, now in data.items() if (was := earlier["data"].get(name)) != now}
            # Weights mean nothing in another model, on another base, or to another tokenizer.
            if any(name.startswith(("model.", "lora.", "base", "tokenizer")) for name in changes):
                refuse_changes(place, changes, "Choose another out_dir.")
            if not config.allow_changes:
                refuse_changes(place, changes, "Choose another out_dir, or continue this one with --allow_changes.")

    def describe(self, config: Config, data: Mapping[str, Any]) -> None:
        """Creates the folder, and writes `config.json`."""
        if not is_leader():
            return
        versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
        description = {**config_to_json(config), "format": FORMAT, "versions": versions, "fingerprints": data}
        try:
            write_bytes(str(self._description), (json.dumps(description, indent=2) + "\n").encode())
        except OSError as error:
            raise InputError(f"cannot write to out_dir {self.path}: {error.strerror or 'no such bucket'}") from None

    def _previous_run(self) -> dict[str, Any] | None:
        """The config and data of the run here, unless it never finished a step."""
        if not self._description.exists():
            return None
        try:
            saved = json.loads(self._description.read_bytes())
            run = {"config": saved, "data": saved["fingerprints"]}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._description} is not a jaxlm run's; choose another out_dir") from None
        if saved["format"] > FORMAT:
            raise InputError(f"{self.path} has format {saved['format']}, from a newer jaxlm; upgrade to open it")
        return run if self.checkpoints.steps() or any(row["step"] for row in self.records.metrics()) else None

    def _checkpoint_to_resume(self, config: Config) -> Checkpoint | None:
        steps = self.checkpoints.steps()
        if config.resume not in ("auto", "never", "must"):
            with contextlib.suppress(DamagedCheckpoint):  # a good reason to name an earlier one
                if steps and _same_command(newest := Checkpoint(self.checkpoints.path(steps[-1])), config):
                    return newest
            return Checkpoint(config.resume)
        if config.resume == "must" and not steps:
            raise InputError(f"resume is `must`, but {self.path} holds no checkpoint")
        return Checkpoint(self.checkpoints.path(steps[-1])) if steps else None


def _same_command(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether `config` wrote it, having gone back already. A job that is requeued must not go back again."""
    saved = config_from_json(checkpoint.facts["config"])
    not_yet_resolved = ("model.", "lora.", "train.precision")
    return saved.resume == config.resume and all(
        name.startswith(not_yet_resolved) for name in differences(saved, config)
    )


def _can_create(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
