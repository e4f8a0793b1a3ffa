"""The supervisor on a TPU pod's first host. tpu_controller.sh runs it in the launch's `shared` folder."""

import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxlm.config.flags import load_config
from jaxlm.config.user_code import UserCode
from jaxlm.errors import JaxlmError
from jaxlm.launch.remote import AGENT_MODULE, RemoteProcess, RemoteSlot, over_ssh
from jaxlm.launch.supervisor import Job, RestartPolicy, Supervisor
from jaxlm.launch.workers import Address
from jaxlm.monitor.console import messages_shown, say
from jaxlm.parallel.devices import ASKED_VARIABLE

log = logging.getLogger("jaxlm.launch.tpu_supervisor")  # `__name__` is `__main__`

_OUTAGE_SECONDS = 3600  # a pod that gives up deletes itself, and the next one may take days to be granted


def supervise(
    slices: list[list[str]], ssh: list[str], variables: dict[str, str], restarts: int, resumed: bool, user_code: str
) -> None:
    """`slices` holds each slice's hosts. Each host runs one worker, and none can be dropped."""
    here, folder = slices[0][0], os.path.relpath(os.getcwd(), Path.home().resolve())
    # The path goes through the pod's folder, because the idle watch looks for that name in command lines.
    agent = [f"../../../{Path.cwd().parents[1].name}/venv/bin/python", "-m", AGENT_MODULE]
    slots, processes = list[_CountedSlot](), list[RemoteProcess]()
    for number, hosts in enumerate(slices):
        environment = variables | {ASKED_VARIABLE: "TPU"}
        if len(slices) > 1:
            multislice = {"COORDINATOR_ADDRESS": here, "PORT": 8081, "NUM_SLICES": len(slices), "SLICE_ID": number}
            environment |= {f"MEGASCALE_{name}": str(value) for name, value in multislice.items()}
        for host in hosts:
            slot = RemoteSlot(host, over_ssh(ssh, host, folder, agent), environment)
            slots.append(_CountedSlot(host, slot, sum(map(len, slices)), processes))

    config, arguments, begun = load_config("config.py"), ["--config", "config.py"], Path("../begun")
    if config.resume == "never" and (resumed or begun.exists()):
        arguments.append("--resume=auto")
    begun.touch()
    job = Job(config, arguments, UserCode.from_json(user_code))
    policy = RestartPolicy(restarts, shrink_after=0, outage_seconds=_OUTAGE_SECONDS)
    Supervisor(job, slots, policy, Address(here, here), Path("../logs").resolve()).run()


@dataclass(frozen=True)
class _CountedSlot:
    """A slot that, if it is the last to start, logs how many workers have started."""

    name: str
    slot: RemoteSlot
    count: int
    processes: list[RemoteProcess]  # of this attempt, and shared by all slots

    def start(self, arguments: Sequence[str], environment: Mapping[str, str], user_code: str = "") -> RemoteProcess:
        self.processes.append(process := self.slot.start(arguments, environment, user_code))
        if len(self.processes) == self.count:
            log.info(f"{sum(each.has_started() for each in self.processes)} of {self.count} workers started")
            self.processes.clear()
        return process


if __name__ == "__main__":
    try:
        with messages_shown():
            supervise(**json.loads(Path("../pod.json").read_bytes()))
    except JaxlmError as error:
        say(f"error: {error}")
        sys.exit(error.exit_code)
