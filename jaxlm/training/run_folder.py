"""A run's folder: what it already holds, and whether a config may continue that."""

import importlib.metadata
import json
import logging
import platform
from collections.abc import Mapping
from typing import Any

from etils import epath

from jaxlm.config import Config
from jaxlm.config.loading import config_from_json, config_to_json
from jaxlm.errors import InputError
from jaxlm.monitor.records import Records
from jaxlm.parallel.distributed import is_leader
from jaxlm.storage import exists, full_path, read_bytes, write_bytes
from jaxlm.training.identity import differences, refuse_changes
from jaxlm.training.saved_states import SavedStates

log = logging.getLogger(__name__)

FORMAT = 1
_PACKAGES = ("jaxlm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


class RunFolder:
    """Opening one writes nothing."""

    def __init__(self, config: Config) -> None:
        self.path = epath.Path(full_path(config.out_dir))
        self.records = Records(self.path, writes=is_leader())
        self._description = self.path / "config.json"
        self.states = SavedStates(self.path, config)
        description = self._read_description()
        has_trained = description and (self.states.has_own or any(row["step"] for row in self.records.metrics()))
        previous = self.states.own_facts or (description if has_trained else None)
        if previous and config.resume == "never":
            raise InputError(f"{self.path} already holds a run, and resume is `never`; choose another out_dir")
        # Both the run that is here and, if that is another, the one that it will continue.
        self._earlier = {self.path: previous} if previous else {}
        if self.states.newest:
            self._earlier[epath.Path(self.states.newest.path)] = self.states.newest.metadata

    def refuse_other_run(self, config: Config, data: Mapping[str, Any]) -> None:
        """Compares `config`, and those facts about the data that are known so far, with the earlier run's."""
        for place, earlier in self._earlier.items():
            changes = differences(config_from_json(earlier["config"]), config)
            changes |= {name: (was, now) for name, now in data.items() if (was := earlier["data"].get(name)) != now}
            # Weights mean nothing in another model, on another base, or to another tokenizer; nor moments to
            # another optimizer.
            if any(name.startswith(("model.", "lora.", "base", "tokenizer", "optim.name")) for name in changes):
                refuse_changes(place, changes, "Choose another out_dir.")
            if not config.allow_changes:
                refuse_changes(place, changes, "Choose another out_dir, or continue this one with --allow_changes.")

    def describe(self, config: Config, data: Mapping[str, Any]) -> None:
        """Writes `config.json`."""
        if not is_leader():
            return
        versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
        description = {**config_to_json(config), "format": FORMAT, "versions": versions, "fingerprints": data}
        write_bytes(str(self._description), (json.dumps(description, indent=2) + "\n").encode())

    def _read_description(self) -> dict[str, Any] | None:
        """The config and data of the run that was started here, if any."""
        try:
            saved = json.loads(read_bytes(str(self._description)))
            run, is_newer = {"config": saved, "data": dict(saved["fingerprints"])}, saved["format"] > FORMAT
            if not is_newer:
                config_from_json(saved)  # raises for a value of the wrong type
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError, KeyError, TypeError) as error:
            # Other programs use both names, but write whole JSON. A supervisor has written events.jsonl by now.
            is_damage = isinstance(error, ValueError | RecursionError) and exists(f"{self.path}/metrics.jsonl")
            if not (self.states.has_own or is_damage):
                raise InputError(f"{self._description} is not a jaxlm run's; choose another out_dir") from None
            log.warning(f"{self._description} is damaged, and will be written again")
            return None
        if is_newer:
            raise InputError(f"{self.path} has format {saved['format']}, from a newer jaxlm; upgrade to open it")
        return run


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
