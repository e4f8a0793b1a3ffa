"""Lists jaxlm's public interface as JSON: config fields, shipped configs, commands with their flags, and names.

`fixtures/interface-0.1.0.json` is what this printed for that release. Never record it again: a new release gets a file
of its own, from `python tests/config/interface.py`.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import sys
import typing
from unittest import mock

import jaxlm
from jaxlm.cli import COMMANDS
from jaxlm.config.fields import conform, flatten, override, settings
from jaxlm.config.loading import read_config_file, shipped_configs

PROBES = [True, 0, 1, 0.5, "text", ["text"], [1, 2], {"a": 1}]


def fields():
    """Each field's default, and which of its own choices and of the probes it takes."""
    found = {}
    for name, value, field, _ in settings(jaxlm.Config()):
        takes = [probe for probe in [*_choices(field.type), *PROBES] if _takes(field.type, probe)]
        found[name] = {"default": field.metadata.get("fallback", value), "takes": takes}
    return found


def shipped():
    """The values in which each shipped config differs from the defaults."""
    defaults = flatten(jaxlm.Config())
    configs = {name: flatten(read_config_file(name)) for name in shipped_configs()}
    return {
        name: {field: value for field, value in values.items() if value != defaults[field]}
        for name, values in configs.items()
    }


def flags():
    """Every spelling of every option, as "COMMAND [TARGET] --flag", and positional arguments by their place."""
    return dict(entry for command in COMMANDS for entry in _options(command, _parser_of(command)))


def signatures():
    """The parameters of public functions and of a loaded model's methods. Classes and properties have none here."""
    model = importlib.import_module("jaxlm.inference.language_model").LanguageModel
    named = {f"jaxlm.{name}": getattr(jaxlm, name) for name in jaxlm.__all__}
    named |= {f"load().{name}": member for name, member in vars(model).items() if not name.startswith("_")}
    named |= {"override": override, "read_config_file": read_config_file}
    return {name: _parameters(member) if inspect.isfunction(member) else [] for name, member in named.items()}


def interface():
    parts = {part.__name__: part() for part in (fields, shipped, flags, signatures)}
    return json.loads(json.dumps(parts))


def _choices(kind):
    parts = typing.get_args(kind)
    return parts if typing.get_origin(kind) is typing.Literal else [one for part in parts for one in _choices(part)]


def _takes(kind, value):
    with contextlib.suppress(ValueError):
        conform(value, kind)
        return True
    return False


class _Parsing(Exception):
    pass


def _parser_of(command):
    def stop(parser, *_):
        raise _Parsing(parser)

    main = importlib.import_module(f"jaxlm.cli.{command}").main
    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            main([])
    except _Parsing as stopped:
        return stopped.args[0]


def _options(command, parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for target, inner in action.choices.items():
                yield from _options(f"{command} {target}", inner)
        elif action.dest != "help":
            default = "sys.executable" if action.default == sys.executable else action.default
            option = {"default": default, "nargs": action.nargs, "required": action.required}
            for spelling in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
                yield f"{command} {spelling}", option | {"takes": list(action.choices or ())}


def _parameters(function):
    """Each as Python writes it, with `*` before one that is keyword-only."""
    return [
        ("*, " if parameter.kind is parameter.KEYWORD_ONLY else "") + str(parameter.replace(annotation=parameter.empty))
        for parameter in inspect.signature(function).parameters.values()
    ]


if __name__ == "__main__":
    parts = (
        f'"{part}": {{\n' + ",\n".join(f"  {json.dumps(name)}: {json.dumps(it)}" for name, it in found.items()) + "\n}"
        for part, found in interface().items()
    )
    print("{" + ",\n".join(parts) + "}")
