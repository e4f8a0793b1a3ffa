"""Train in several processes, under a supervisor that restarts them. The flags of `jaxlm train` follow `--`."""

import argparse
from collections.abc import Sequence

from jaxlm.cli.options import config_parser, parse_with_config


def main(arguments: Sequence[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser("jaxlm launch", description=__doc__)
    targets = parser.add_subparsers(dest="target", required=True)
    local = targets.add_parser("local", help="on this machine")
    local.add_argument("--processes", type=int, default=1, help="one takes every device; several take one each")
    local.add_argument("--restarts", type=int, default=5, help="the most in a row that reach no new step")
    local.add_argument("--shrink_after", type=int, default=3, help="failures in a row before a worker is dropped")
    options, training = parser.parse_args(arguments[:split]), arguments[split + 1 :]
    _, config = parse_with_config(config_parser("launch local --", __doc__), training)

    from jaxlm.cluster.local import local_slots
    from jaxlm.cluster.supervisor import Policy, Supervisor
    from jaxlm.monitor.console import messages_shown

    with messages_shown():
        Supervisor(
            config, training, local_slots(options.processes), Policy(options.restarts, options.shrink_after)
        ).run()
