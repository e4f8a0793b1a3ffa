"""Loads a config from a shipped name, a Python file or a JSON file, and applies flags such as `--optim.lr 3e-4`."""

import dataclasses
import json
import os
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm.config.fields import conform, flatten, override, parse_flags, settings, suggest_setting
from jaxlm.config.model import ModelConfig
from jaxlm.config.sections import BUDGETS, RESUME_MODES, Config, checked
from jaxlm.config.user_code import is_config_file, run_config_file, search_for_modules_in
from jaxlm.errors import InputError, did_you_mean, refuse
from jaxlm.storage import exists, full_path, is_remote, names_in, read_bytes

_OTHER_FORMATS = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".ini": "INI"}
_RUN_METADATA = ("format", "versions", "fingerprints")  # the keys of a run's config.json that are not settings
_MAX_JSON_BYTES = 2**26


def config_from(name_or_path: str | os.PathLike[str], **changes: Any) -> Config:
    """The validated config of a shipped name, a .py file or a .json file, with `changes` applied as flags are.

    For example: `config_from("tiny", out_dir="runs/mine", **{"optim.lr": 3e-4})`.
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise InputError(f"config_from takes a config file or a shipped name, not a {type(name_or_path).__name__}")
    return with_changes(read_config_file(os.fsdecode(name_or_path)), changes)


def load_config(name: str, flags: Sequence[str] = ()) -> Config:
    """The validated config of a file or a shipped name, with the flags applied."""
    values, problems = parse_flags(flags, Config)
    try:
        config = read_config_file(name)
    except InputError as error:
        raise InputError(*error.args, *problems) from None
    return with_changes(config, values, problems)


def with_changes(config: Config, changes: Mapping[str, Any], problems: Sequence[str] = ()) -> Config:
    """Applies changes by dotted name and validates the result. Any `problems` are raised together with its own."""
    known = flatten(config)
    unknown = [f"unknown setting {name}{suggest_setting(name, known)}" for name in changes if name not in known]
    values = {name: value for name, value in changes.items() if name in known}
    if any(budget in values for budget in BUDGETS):  # a new training length replaces the old one, in any unit
        values = dict.fromkeys(BUDGETS) | values
    # `init_from` and `model.preset` name a whole model, which replaces the one in the config.
    if values.get("init_from") and not config.init_from:
        values = {"model": ModelConfig(), "data.tokenizer": None} | values
    elif values.get("model.preset") and not values.get("init_from"):
        values = {"model": ModelConfig(), "init_from": None} | values
    return checked(override(config, values), [*problems, *unknown])


def read_config_file(name: str) -> Config:
    """The config of a shipped name, a .py file or a .json file, not yet validated."""
    shipped, path = shipped_configs(), Path(os.path.expanduser(name))
    is_file, suffix = is_config_file(path), path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"{name} is {_OTHER_FORMATS[suffix]}, and a config is Python or JSON. Write a .py file that defines "
            f"`config = jaxlm.Config(...)`, as {shipped['tiny']} does, or give --config tiny with flags"
        )
    if not (is_file or name in shipped or (is_remote(name) and suffix == ".json")):
        hint = did_you_mean(path.stem, shipped) or f"; the shipped configs are {', '.join(shipped)}"
        if os.path.isfile(inside := path / "config.json"):
            hint = f"; did you mean {inside}?"
        raise InputError(f"no config file {name}{hint}")
    if suffix == ".json":
        search_for_modules_in(os.getcwd(), path.parent)  # the user's own modules come before any in a run folder
        return read_json_config(name)
    return _run_python(path if is_file else shipped[name], path.parent)


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent.parent  # configs/ is inside it in a wheel, and beside it in a checkout
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def config_to_json(config: Config) -> dict[str, Any]:
    return dataclasses.asdict(config)


def config_from_json(saved: Mapping[str, Any]) -> Config:
    """The inverse of `config_to_json`. A field that was added since takes its default, and no limit applies."""
    values: dict[str, Any] = {"data.reader_version": 1}  # for runs that recorded none
    for name, _, field, _ in settings(Config()):
        section, _, key = name.rpartition(".")
        source = saved.get(section, {}) if section else saved
        if key in source:
            values[name] = None if source[key] is None else conform(source[key], field.type)
    config = override(Config(), values)
    return dataclasses.replace(config, model=config.model.resolved())


def _run_python(path: Path, folder: Path) -> Config:
    try:
        config = run_config_file(path, folder, os.getcwd()).get("config")
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}:{lines[-1]}" if lines else str(path)
        causes = error.args if isinstance(error, InputError) else [f"{type(error).__name__}: {error}"]
        raise InputError(*(f"{place}: {cause}" for cause in causes)) from None
    if not isinstance(config, Config):
        raise InputError(f"{path} must define `config = jaxlm.Config(...)`")
    return config


def read_json_config(name: str) -> Config:
    """Reads a run's config.json, or any JSON object with some of its sections and fields."""
    path = full_path(name)
    try:
        if len(content := read_bytes(path, stop=_MAX_JSON_BYTES + 1)) > _MAX_JSON_BYTES:
            raise InputError(f"{name} is too large for a config: it has over {_MAX_JSON_BYTES:,} bytes")
        given = json.loads(content)
    except FileNotFoundError:
        raise InputError(f"no config file {name}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise InputError(f'{name} must hold an object, such as {{"train": {{"steps": 100}}}}')
    if "model_type" in given:
        folder = os.path.dirname(name) or "."
        raise InputError(f"{name} describes a Hugging Face model; to train it, give --config tiny --init_from {folder}")
    known, values = flatten(Config()), dict[str, Any]()
    for key, value in given.items():
        if isinstance(value, dict) and key not in (*known, *_RUN_METADATA):
            values |= {f"{key}.{field}": item for field, item in value.items()}
        elif key not in _RUN_METADATA:
            values[key] = value
    refuse(f"{name}: unknown setting {key}{suggest_setting(key, known)}" for key in values if key not in known)
    config = override(Config(), values)
    return _for_resuming(config, os.path.dirname(path)) if "fingerprints" in given else config


def _for_resuming(config: Config, folder: str) -> Config:
    """Adjusts the config that the run in `folder` saved, so that it continues that run."""
    values: dict[str, Any] = {"allow_changes": False, "train.stop_at": None}  # these applied to one start only
    if config.resume in RESUME_MODES or any(map(str.isdecimal, names_in(f"{folder}/checkpoints"))):
        values["resume"] = "auto"  # a saved path would rewind the run as soon as any setting changed
    if exists(f"{folder}/events.jsonl"):  # it is a run folder, which may have moved
        values["out_dir"] = folder
    return override(config, values)
