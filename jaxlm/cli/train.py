"""Train a model. Running the same command again resumes it."""

import dataclasses
from collections.abc import Sequence

import jaxlm
from jaxlm.cli.options import config_parser, parse_with_config
from jaxlm.recovery.channel import supervisor_info


def main(arguments: Sequence[str]) -> None:
    _, config = parse_with_config(config_parser("train", __doc__), arguments)
    if (told := supervisor_info()) and told.out_dir:
        config = dataclasses.replace(config, out_dir=told.out_dir)
    jaxlm.fit(config)
