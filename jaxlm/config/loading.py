"""A config from a file and flags, or from the JSON that a run saved."""

import dataclasses
import json
import os
import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm.config.fields import conform, flatten, override, settings
from jaxlm.config.model import ModelConfig
from jaxlm.config.sections import BUDGETS, Config, checked
from jaxlm.errors import InputError, did_you_mean, refuse
from jaxlm.storage import exists, full_path, is_remote, names_in, read_bytes

_OTHER_FORMATS = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".ini": "INI"}
_ABOUT_A_RUN = ("format", "versions", "fingerprints")  # beside the settings in a run's config.json
_MOST_JSON_BYTES = 2**26


def config_from(name_or_path: str | os.PathLike[str], **changes: Any) -> Config:
    return with_changes(read_config_file(os.fspath(name_or_path)), changes)


def with_changes(config: Config, values: dict[str, Any], problems: Sequence[str] = ()) -> Config:
    if any(budget in values for budget in BUDGETS):
        values = dict.fromkeys(BUDGETS) | values
    # These flags name a whole model, which takes the place of one that the file describes.
    if values.get("init_from") and not config.init_from:
        values = {"model": ModelConfig(), "data.tokenizer": None} | values
    elif values.get("model.preset") and not values.get("init_from"):
        values = {"model": ModelConfig(), "init_from": None} | values
    return checked(override(config, values), problems)


def read_config_file(name: str) -> Config:
    """Of a Python file, a JSON file or a shipped name. Modules in the working folder become importable."""
    shipped, path = shipped_configs(), Path(os.path.expanduser(name))
    is_file, suffix = os.path.isfile(path), path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"{name} is {_OTHER_FORMATS[suffix]}, and a config is Python or JSON. Write a .py file that defines "
            f"`config = jaxlm.Config(...)`, as {shipped['tiny']} does, or give --config tiny with flags"
        )
    if not (is_file or name in shipped or (is_remote(name) and suffix == ".json")):
        hint = did_you_mean(path.stem, shipped) or f"; the shipped ones are {', '.join(shipped)}"
        if os.path.isfile(inside := path / "config.json"):
            hint = f"; did you mean {inside}?"
        raise InputError(f"no config file {name}{hint}")
    # Last, so that a user's file cannot hide a library.
    sys.path += [folder for folder in (os.path.abspath(path.parent), os.getcwd()) if folder not in sys.path]
    return _read_json(name) if suffix == ".json" else _run_python(path if is_file else shipped[name])


def _read_json(name: str) -> Config:
    """A run's config.json, or any object with some of its sections and fields."""
    path = full_path(name)
    try:
        if len(content := read_bytes(path, stop=_MOST_JSON_BYTES + 1)) > _MOST_JSON_BYTES:
            raise InputError(f"{name} is too large for a config: it has over {_MOST_JSON_BYTES:,} bytes")
        given = json.loads(content)
    except FileNotFoundError:
        raise InputError(f"no config file {name}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise InputError(f'{name} must hold an object, such as {{"train": {{"steps": 100}}}}')
    if "model_type" in given:
        folder = os.path.dirname(name) or "."
        raise InputError(
            f"{name} describes a Hugging Face model; to train that, give --config tiny --init_from {folder}"
        )
    known, values = flatten(Config()), dict[str, Any]()
    for key, value in given.items():
        if isinstance(value, dict) and key not in (*known, *_ABOUT_A_RUN):
            values |= {f"{key}.{field}": item for field, item in value.items()}
        elif key not in _ABOUT_A_RUN:
            values[key] = value
    refuse(f"{name}: unknown setting {key}{did_you_mean(key, known)}" for key in values if key not in known)
    if "fingerprints" in given:
        values |= {"allow_changes": False, "train.stop_at": None}  # these were given for one start
        folder = os.path.dirname(path)
        if values.get("resume") in ("never", "must") or any(map(str.isdecimal, names_in(f"{folder}/checkpoints"))):
            values["resume"] = "auto"  # with a path, any new setting would send the run back there
        if exists(f"{folder}/events.jsonl"):  # the run may have moved
            values["out_dir"] = folder
    return override(Config(), values)


def _run_python(path: Path) -> Config:
    try:
        config = runpy.run_path(str(path)).get("config")
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}:{lines[-1]}" if lines else str(path)
        causes = error.args if isinstance(error, InputError) else [f"{type(error).__name__}: {error}"]
        raise InputError(*(f"{place}: {cause}" for cause in causes)) from None
    if not isinstance(config, Config):
        raise InputError(f"{path} must define `config = jaxlm.Config(...)`")
    return config


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    # Inside the package in a wheel, and beside it in a checkout.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def config_to_json(config: Config) -> dict[str, Any]:
    return dataclasses.asdict(config)


def config_from_json(saved: Mapping[str, Any]) -> Config:
    """The inverse of `config_to_json`. A field that was added since takes its default."""
    values: dict[str, Any] = {"data.reader_version": 1}  # of runs that recorded none
    for name, _, field, _ in settings(Config()):
        section, _, key = name.rpartition(".")
        source = saved.get(section, {}) if section else saved
        if key in source:
            values[name] = None if source[key] is None else conform(source[key], field.type)
    config = override(Config(), values)
    return dataclasses.replace(config, model=config.model.resolved())
