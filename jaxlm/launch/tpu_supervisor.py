"""Supervises a TPU pod's workers. `tpu_controller.sh` runs it on the first host, in the bundle's `shared` folder."""

import json
import os
import sys
from pathlib import Path

from jaxlm.config.loading import load_config
from jaxlm.config.user_code import UserCode
from jaxlm.errors import JaxlmError
from jaxlm.launch.slots import AGENT_MODULE, Slot, over_ssh
from jaxlm.launch.supervisor import Job, RestartPolicy, Supervisor
from jaxlm.launch.workers import Address
from jaxlm.monitor.console import messages_shown, say
from jaxlm.parallel.devices import ASKED_VARIABLE

_OUTAGE_SECONDS = 3600  # a pod that gives up deletes itself, and the next one may take days to be granted


def supervise(
    slices: list[list[str]], ssh: list[str], variables: dict[str, str], restarts: int, resumed: bool, user_code: str
) -> None:
    """`slices` holds each slice's hosts. Each host runs one worker, and none can be dropped."""
    here, folder = slices[0][0], os.path.relpath(os.getcwd(), Path.home().resolve())
    # The path goes through the pod's folder, because the idle watch looks for that name in command lines.
    agent = [f"../../../{Path.cwd().parents[1].name}/venv/bin/python", "-m", AGENT_MODULE]
    slots = []
    for number, hosts in enumerate(slices):
        environment = variables | {ASKED_VARIABLE: "TPU"}
        if len(slices) > 1:
            multislice = {"COORDINATOR_ADDRESS": here, "PORT": 8081, "NUM_SLICES": len(slices), "SLICE_ID": number}
            environment |= {f"MEGASCALE_{name}": str(value) for name, value in multislice.items()}
        slots += [Slot(host, environment, over_ssh(ssh, host, folder, agent)) for host in hosts]

    config, arguments, begun = load_config("config.py"), ["--config", "config.py"], Path("../begun")
    if config.resume == "never" and (resumed or begun.exists()):
        arguments.append("--resume=auto")
    begun.touch()
    job = Job(config, arguments, UserCode.from_json(user_code))
    policy = RestartPolicy(restarts, shrink_after=0, outage_seconds=_OUTAGE_SECONDS)
    Supervisor(job, slots, policy, Address(here, here), Path("../logs").resolve()).run()


if __name__ == "__main__":
    try:
        with messages_shown():
            supervise(**json.loads(Path("../pod.json").read_bytes()))
    except JaxlmError as error:
        say(f"error: {error}")
        sys.exit(error.exit_code)
