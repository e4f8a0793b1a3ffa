"""Arguments that several commands share."""

import argparse
import dataclasses
import re
from collections.abc import Sequence

from jaxlm.config import Config, ModelConfig
from jaxlm.config.flags import flags_help, load_config, parse_flags
from jaxlm.config.loading import read_config_file, shipped_configs
from jaxlm.errors import InputError, printable, refuse
from jaxlm.storage import exists, full_path


def config_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """A parser for `--config`, to which a command adds its own options. Read it with `parse_with_config`."""
    parser = argparse.ArgumentParser(f"jaxlm {command}", description=description, add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true", help="show this, and every field of the config")
    parser.add_argument(
        "--config",
        help=f"a Python file that defines `config`, a run's config.json, or one of: {', '.join(shipped_configs())}",
    )
    return parser


def parse_with_config(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[argparse.Namespace, Config]:
    """The command's own options, and the config with every other flag applied to it."""
    options, flags = parser.parse_known_args(arguments)
    if options.help:
        print(parser.format_help(), "A flag overrides any field, as in --optim.lr 3e-4.", sep="\n")
        print(flags_help(read_config_file(options.config) if options.config else Config()))
        parser.exit()
    if options.config is not None:
        return options, load_config(options.config, flags)
    given = parse_flags(flags)[0]
    if (resume := str(given.get("resume", "auto"))) in ("auto", "never", "must"):
        parser.error("--config is required; try --config tiny, or --resume RUN_FOLDER")
    if exists(f"{(run := full_path(resume))}/config.json"):
        resume = "must"
    else:  # a checkpoint, in its run
        run = re.sub(r"/checkpoints(/set-aside)?(/[\d-]+)?$", "", run)
    try:
        read_config_file(f"{run}/config.json")
    except InputError as error:
        raise InputError(f"{error}\nWithout the run's own config, give --config beside --resume.") from None
    config = load_config(f"{run}/config.json", flags)
    return options, config if "out_dir" in given else dataclasses.replace(config, out_dir=run, resume=resume)


def model_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """A parser to which a command adds its own options. Read it with `parse_with_changes`."""
    epilog = "Flags such as --model.context_length and --model.rope_scaling change what leaves the weights alone."
    parser = argparse.ArgumentParser(f"jaxlm {command}", description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument(
        "model", metavar="MODEL", help="a run, a checkpoint, a Hugging Face or PEFT folder, or a Hub id[@revision]"
    )
    parser.add_argument("--base", metavar="MODEL", help="for a LoRA adapter: its base model, if that has moved")
    return parser


def add_precision(parser: argparse.ArgumentParser) -> None:
    explanation = "by default, bfloat16 on devices that multiply in it"
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16"], default="auto", help=explanation)


def parse_with_changes(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[argparse.Namespace, ModelConfig]:
    """The command's own options, and the `--model.*` flags."""
    spelt = [
        re.sub(r"^--[a-z][\w-]*(?==|$)", lambda flag: "--" + flag[0][2:].replace("-", "_"), word) for word in arguments
    ]
    options, flags = parser.parse_known_args(spelt)
    strays = [flag for at, flag in enumerate(flags) if (flag.startswith("--") or not at) and "--model." not in flag]
    if strays:
        parser.error(f"unrecognized arguments: {printable(' '.join(strays))}")
    values, problems = parse_flags(flags)
    refuse(problems)
    return options, ModelConfig(**{name.removeprefix("model."): value for name, value in values.items()})
