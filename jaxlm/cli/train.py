"""Train a model. Running the same command again resumes it."""

from collections.abc import Sequence

import jaxlm
from jaxlm.cli.options import config_parser, parse_with_config


def main(arguments: Sequence[str]) -> None:
    _, config = parse_with_config(config_parser("train", __doc__), arguments)
    jaxlm.fit(config)
