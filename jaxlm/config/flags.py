"""Parses dotted flags such as `--optim.lr 3e-4`, and writes their help."""

import ast
import contextlib
import itertools
import textwrap
import typing
import warnings
from collections.abc import Sequence
from typing import Any

from jaxlm.config.fields import Setting, conform, describe, settings, suggest_setting
from jaxlm.config.loading import read_config_file, with_changes
from jaxlm.config.sections import Config
from jaxlm.errors import InputError

_WORDS = {"true": True, "false": False, "none": None}


def load_config(name: str, flags: Sequence[str] = ()) -> Config:
    """The validated config of a file or a shipped name, with the flags applied."""
    values, problems = parse_flags(flags)
    try:
        config = read_config_file(name)
    except InputError as error:
        raise InputError(*error.args, *problems) from None
    return with_changes(config, values, problems)


def parse_flags(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values by dotted name, and the problems. A value of the wrong type is left for `checked` to report."""
    groups: list[list[str]] = []
    for argument in arguments:
        if argument.startswith("--") or not groups:
            groups.append(argument.split("=", 1))
        else:
            groups[-1].append(argument)

    kinds = {setting.name: setting.field.type for setting in settings(Config())}
    values, problems = {}, []
    for flag, *words in groups:
        name = flag.removeprefix("--").replace("-", "_")
        if not flag.startswith("--") or name not in kinds:
            problems.append(f"unknown flag {flag:.200}{suggest_setting(name, kinds, dashes='--')}")
        elif words or kinds[name] in (bool, bool | None):
            values[name] = _parse_value(words or ["true"], kinds[name])
        else:
            problems.append(f"{flag} needs a value: {describe(kinds[name])}")
    return values, problems


def flags_help(config: Config) -> str:
    """Every field's flag, type, help and value in `config`, by section."""
    lines = []
    for owner, group in itertools.groupby(settings(config), lambda setting: setting.owner):
        lines += ["", str(owner.__doc__), *map(_flag_help, group)]
    return "\n".join(lines)


def _parse_value(words: list[str], kind: Any) -> Any:
    """Reads the words as Python literals if the field takes those, and as strings otherwise."""
    if typing.get_origin(kind) is dict and all("=" in word and not word.startswith("{") for word in words):
        return {name: _literal(value) for name, value in (word.split("=", 1) for word in words)}
    literals = [_literal(word) for word in words]
    as_values, as_text = (literals[0], words[0]) if len(words) == 1 else (literals, words)
    for reading in (as_values, as_text):
        with contextlib.suppress(ValueError):
            return conform(reading, kind)
    return as_values


def _literal(word: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # about text that is almost Python, such as `1or2`
            value = _WORDS[word.lower()] if word.lower() in _WORDS else ast.literal_eval(word)
        repr(value)  # raises for an integer with too many digits to print in a message
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return word  # deep nesting raises the last two
    return value


def _flag_help(setting: Setting) -> str:
    value = setting.field.metadata.get("fallback") if setting.value is None else setting.value
    heading = f"  --{setting.name}: {describe(setting.field.type)}"
    text = textwrap.fill(setting.help, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return f"{heading}{'' if value in (None, (), {}) else f' (default: {value})'}\n{text}"
