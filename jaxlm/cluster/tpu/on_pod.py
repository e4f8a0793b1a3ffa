"""The supervisor on a pod's first host. keeper.sh runs it in the launch's `shared` folder."""

import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxlm.cluster.coordinator import Address
from jaxlm.cluster.remote import AGENT, RemoteProcess, RemoteSlot, over_ssh
from jaxlm.cluster.supervisor import Policy, Supervisor
from jaxlm.config.flags import load_config
from jaxlm.errors import JaxlmError
from jaxlm.monitor.console import messages_shown, say
from jaxlm.parallel.devices import ASKED_VARIABLE

log = logging.getLogger("jaxlm.cluster.tpu")

_OUTAGE_SECONDS = 3600  # a pod that gives up deletes itself, and another may take days to come


@dataclass(frozen=True)
class _CountedSlot:
    """The last to start says how many did."""

    name: str
    slot: RemoteSlot
    count: int
    processes: list[RemoteProcess]  # of this attempt, and shared by all

    def start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> RemoteProcess:
        self.processes.append(process := self.slot.start(arguments, environment))
        if len(self.processes) == self.count:
            log.info(f"{sum(each.has_started() for each in self.processes)} of {self.count} workers started")
            self.processes.clear()
        return process


def supervise(slices: list[list[str]], ssh: list[str], variables: dict[str, str], restarts: int, resumed: bool) -> None:
    """`slices` holds each slice's hosts. A host runs one worker, and the pod cannot do without any."""
    here, folder = slices[0][0], os.path.relpath(os.getcwd(), Path.home().resolve())
    # By way of the pod's folder, whose name the idle watch looks for in command lines.
    python = f"../../../{Path.cwd().parents[1].name}/venv/bin/python"
    variables = variables | {ASKED_VARIABLE: "TPU"}
    slots, processes = list[_CountedSlot](), list[RemoteProcess]()
    for number, hosts in enumerate(slices):
        multislice = {"COORDINATOR_ADDRESS": here, "PORT": 8081, "NUM_SLICES": len(slices), "SLICE_ID": number}
        own = {f"MEGASCALE_{name}": str(value) for name, value in multislice.items() if len(slices) > 1}
        for host in hosts:
            slot = RemoteSlot(host, over_ssh(ssh, host, folder, [python, *AGENT]), variables | own)
            slots.append(_CountedSlot(host, slot, sum(map(len, slices)), processes))
    config, arguments, begun = load_config("config.py"), ["--config", "config.py"], Path("../begun")
    if config.resume == "never" and (resumed or begun.exists()):
        arguments.append("--resume=auto")
    begun.touch()
    policy = Policy(restarts, shrink_after=0, outage_seconds=_OUTAGE_SECONDS)
    Supervisor(config, arguments, slots, policy, Address(here, here), Path("../logs").resolve()).run()


if __name__ == "__main__":
    try:
        with messages_shown():
            supervise(**json.loads(Path("../pod.json").read_bytes()))
    except JaxlmError as error:
        say(f"error: {error}")
        sys.exit(error.exit_code)
