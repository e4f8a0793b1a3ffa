"""The options that commands share: `--config` with a flag for every field, or a MODEL with `--model.*` flags."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

import jaxlm
from jaxlm.config import Config, ModelConfig
from jaxlm.config.fields import flags_help, parse_flags
from jaxlm.config.loading import load_config, read_config_file, read_json_config, shipped_configs, with_changes
from jaxlm.config.sections import RESUME_MODES, Quantize
from jaxlm.config.user_code import import_not_allowed, import_paths
from jaxlm.errors import InputError, printable, refuse
from jaxlm.storage import exists, full_path, run_of

if TYPE_CHECKING:
    from jaxlm.inference.language_model import LanguageModel


def config_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """A parser for `--config`, to which a command adds its own options. Run it with `parse_with_config`."""
    parser = argparse.ArgumentParser(f"jaxlm {command}", description=description, add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true", help="show this help and every config field")
    parser.add_argument(
        "--config",
        help="a Python file that defines `config`, a JSON file such as a run's config.json, or a shipped config: "
        + ", ".join(shipped_configs()),
    )
    return parser


def parse_with_config(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[argparse.Namespace, Config]:
    """The command's own options, and the config with every other flag applied to it."""
    options, flags = parser.parse_known_args(arguments)
    if options.help:
        print(parser.format_help(), "Override any config field with a flag, as in --optim.lr 3e-4.", sep="\n")
        print(flags_help(read_config_file(options.config) if options.config else Config()))
        parser.exit()
    if options.config is not None:
        return options, load_config(options.config, flags)
    resume = str(parse_flags(flags, Config)[0].get("resume", "auto"))
    if resume in RESUME_MODES:
        parser.error("--config is required; try --config tiny, or --resume RUN_FOLDER")
    return options, _saved_config(resume, flags)


def _saved_config(resume: str, flags: Sequence[str]) -> Config:
    """The config for `--resume` without `--config`: the one that the run saved, with the flags applied."""
    run = full_path(resume)
    if exists(f"{run}/config.json"):
        resume = "must"
    else:  # it is a checkpoint inside its run
        run = run_of(run)
    try:
        saved = read_json_config(f"{run}/config.json")  # no module is imported from the run's folder
    except InputError as error:
        raise InputError(f"{error}\nThe run's saved config cannot be used, so give --config with --resume.") from None
    changes, problems = parse_flags(flags, Config)
    config = with_changes(saved, changes, problems)

    allowed = (*changes, "optim.name")  # jaxlm 0.1.0 resumed with the saved optimizer, so that needs no permission
    if paths := {name: path for name, path in import_paths(config).items() if name not in allowed}:
        raise import_not_allowed(f"the run {run}", paths, f"pass {f'{run}/config.json'!r} to jaxlm.fit")
    return config if "out_dir" in changes else dataclasses.replace(config, out_dir=run, resume=resume)


def model_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """A parser for a MODEL, to which a command adds its own options. Run it with `parse_with_changes`."""
    epilog = (
        "Model settings that do not affect the weights can be changed with flags such as --model.context_length and "
        "--model.rope_scaling. A checkpoint with a custom block needs --model.block PATH, which allows importing it."
    )
    parser = argparse.ArgumentParser(f"jaxlm {command}", description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run, RUN/best, a checkpoint, a Hugging Face or PEFT folder, or a Hub id[@revision]",
    )
    parser.add_argument("--base", metavar="MODEL", help="the base model of a LoRA adapter, if it has moved")
    parser.add_argument(
        "--quantize",
        choices=get_args(Quantize),
        help="the form of the frozen weights (default: as a QLoRA adapter was trained on them, or else as stored)",
    )
    return parser


def add_precision(parser: argparse.ArgumentParser) -> None:
    explanation = "the dtype to compute in (default: bfloat16 on devices with bfloat16 matmuls, else float32)"
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16"], default="auto", help=explanation)


def parse_with_changes(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[argparse.Namespace, ModelConfig]:
    """The command's own options, and the `--model.*` flags."""
    options, flags = parser.parse_known_args([_with_underscores(argument) for argument in arguments])
    unknown = [flag for at, flag in enumerate(flags) if (flag.startswith("--") or not at) and "--model." not in flag]
    if unknown:
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}")
    values, problems = parse_flags(flags, Config)
    refuse(problems)
    return options, ModelConfig(**{name.removeprefix("model."): value for name, value in values.items()})


def load_model(options: argparse.Namespace, changes: ModelConfig) -> "LanguageModel":
    chosen = {name: getattr(options, name) for name in ("precision", "base", "quantize")}
    return jaxlm.load(options.model, **chosen, **vars(changes))


def _with_underscores(argument: str) -> str:
    """Turns `--max-tokens` into `--max_tokens`, and leaves values alone."""
    return re.sub(r"^--[a-z][\w-]*(?==|$)", lambda flag: "--" + flag[0][2:].replace("-", "_"), argument)
