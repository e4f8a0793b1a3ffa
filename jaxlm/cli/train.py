"""Pretrain or fine-tune a model. Run the same command again to resume from the newest checkpoint."""

import dataclasses
from collections.abc import Sequence

import jaxlm
from jaxlm.cli.options import config_parser, parse_with_config
from jaxlm.recovery.channel import supervisor_info


def main(arguments: Sequence[str]) -> None:
    _, config = parse_with_config(config_parser("train", __doc__), arguments)
    if (supervisor := supervisor_info()) and supervisor.out_dir:
        config = dataclasses.replace(config, out_dir=supervisor.out_dir)
    jaxlm.fit(config)
