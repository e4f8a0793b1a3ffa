"""A run folder's `config.json`, and whether a config continues the run that a folder or a checkpoint holds. No JAX."""

import importlib.metadata
import json
import logging
import platform
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jaxlm.config import Config
from jaxlm.config.fields import flatten, override
from jaxlm.config.loading import config_from_json, config_to_json
from jaxlm.errors import InputError
from jaxlm.storage import exists, full_path, read_bytes, write_bytes

if TYPE_CHECKING:
    from jaxlm.checkpoint.manager import CheckpointManager

log = logging.getLogger(__name__)

Changes = dict[str, tuple[Any, Any]]
"""Each setting or fingerprint that differs, as it was and as it is."""

FORMAT = 1
_PACKAGES = ("jaxlm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
# Where and how fast a run goes, and what it reports. Data and tokenizer count by content, not by path.
_FREE_TO_CHANGE = (
    *("out_dir", "resume", "allow_changes", "mesh.", "eval.", "checkpoint.", "log.", "recovery."),
    *("data.train", "data.valid", "data.tokenizer", "data.chat_template", "data.cache_dir", "data.reader_version"),
    *("train.stop_at", "train.max_time", "train.micro_batch_size", "train.remat", "train.scan_layers"),
    *("train.attention", "train.deterministic", "model.context_length"),
)
# Weights mean nothing in another model, on another base, or to another tokenizer; nor moments to another optimizer.
_NEVER_TO_CHANGE = ("model.", "lora.", "base", "tokenizer", "optim.name")


class RunFolder:
    """Opening one writes nothing. Only a process that `writes` ever does."""

    def __init__(
        self, config: Config, checkpoints: "CheckpointManager", metrics: Callable[[], Iterable[Any]], writes: bool
    ) -> None:
        self.path, self._writes = full_path(config.out_dir), writes
        self._config_file = f"{self.path}/config.json"
        started = self._read_config(has_checkpoints=checkpoints.has_own)
        has_trained = started and (checkpoints.has_own or any(row["step"] for row in metrics()))
        previous = checkpoints.own_metadata or (started if has_trained else None)
        if previous and config.resume == "never":
            raise InputError(f"{self.path} already holds a run, and resume is `never`; choose another out_dir")
        # Both the run that is here and, if that is another, the one that it will continue.
        self._earlier = {self.path: previous} if previous else {}
        if checkpoints.newest:
            self._earlier[checkpoints.newest.path] = checkpoints.newest.metadata

    def refuse_other_run(self, config: Config, fingerprints: Mapping[str, Any]) -> None:
        """Compares `config`, and the fingerprints that are known so far, with those of the earlier run."""
        for place, metadata in self._earlier.items():
            changes = changes_since(metadata, config, fingerprints)
            is_allowable = not any(name.startswith(_NEVER_TO_CHANGE) for name in changes)
            if changes and not (is_allowable and config.allow_changes):
                listed = "".join(f"\n  {name}: was {old}, now {new}" for name, (old, new) in changes.items())
                hint = ", or continue this one with --allow_changes" if is_allowable else ""
                raise InputError(f"{place} holds a different run:{listed}\nChoose another out_dir{hint}.")

    def write_config(self, config: Config, fingerprints: Mapping[str, Any]) -> None:
        if self._writes:
            versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
            content = {**config_to_json(config), "format": FORMAT, "versions": versions, "fingerprints": fingerprints}
            write_bytes(self._config_file, (json.dumps(content, indent=2) + "\n").encode())

    def _read_config(self, has_checkpoints: bool) -> dict[str, Any] | None:
        """The config and fingerprints of the run that was started here, if any, as a checkpoint's metadata has them."""
        try:
            saved = json.loads(read_bytes(self._config_file))
            metadata, is_newer = {"config": saved, "data": dict(saved["fingerprints"])}, saved["format"] > FORMAT
            if not is_newer:
                config_from_json(saved)  # raises for a value of the wrong type
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError, KeyError, TypeError) as error:
            # Other programs use both names, but write whole JSON. A supervisor has written events.jsonl by now.
            is_damage = isinstance(error, ValueError | RecursionError) and exists(f"{self.path}/metrics.jsonl")
            if not (has_checkpoints or is_damage):
                raise InputError(f"{self._config_file} is not a jaxlm run's; choose another out_dir") from None
            log.warning(f"{self._config_file} is damaged, and will be written again")
            return None
        if is_newer:
            raise InputError(f"{self.path} has format {saved['format']}, from a newer jaxlm; upgrade to open it")
        return metadata


def differences(saved: Config, now: Config) -> Changes:
    """The settings that would give other weights. A new field is one of them, unless it is `_FREE_TO_CHANGE`."""
    old, new = flatten(saved), flatten(now)
    if new["model.vocab_size"] is None:  # it follows the tokenizer, which is compared by itself
        del new["model.vocab_size"]
    if now.lora.rank:  # its base, too, counts by content
        del new["init_from"]
    return {
        name: (old[name], new[name]) for name in new if old[name] != new[name] and not name.startswith(_FREE_TO_CHANGE)
    }


def changes_since(metadata: Mapping[str, Any], config: Config, fingerprints: Mapping[str, Any]) -> Changes:
    """How a config and its data differ from those that a checkpoint was saved with."""
    data = {name: (was, now) for name, now in fingerprints.items() if (was := metadata["data"].get(name)) != now}
    return differences(config_from_json(metadata["config"]), config) | data


def is_same_command(metadata: Mapping[str, Any], config: Config) -> bool:
    """Whether a checkpoint was saved by a start with this very config, `resume` included."""
    earlier, not_yet_resolved = config_from_json(metadata["config"]), ("model.", "lora.", "train.precision")
    is_alike = all(name.startswith(not_yet_resolved) for name in differences(earlier, config))
    return is_alike and earlier.resume == config.resume


def with_reader_version(config: Config, metadata: Mapping[str, Any]) -> Config:
    """Spells out `data.reader_version`. `metadata` is that of the state that the run resumes, if there is one."""
    data = config_from_json(metadata["config"]).data if metadata and not config.data.reader_version else config.data
    return override(config, {"data.reader_version": data.version})


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
