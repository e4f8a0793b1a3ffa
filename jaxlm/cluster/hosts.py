"""Workers on a list of hosts, one to a GPU, over ssh."""

import glob
import ipaddress
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxlm.cluster.coordinator import Address
from jaxlm.cluster.hostfile import Hosts, filtered
from jaxlm.cluster.local import LocalSlot, local_slots
from jaxlm.cluster.remote import AGENT, RemoteSlot, over_ssh
from jaxlm.errors import InputError, refuse
from jaxlm.parallel.devices import ASKED_VARIABLE

_PROBE = "import os, jaxlm.cluster.agent; print(os.environ['SSH_CONNECTION'])"


def own_slots(include: str | None, exclude: str | None) -> list[LocalSlot]:
    """With no hostfile: one worker on all of this machine's devices, or one on each picked GPU of `localhost`."""
    if include is None and exclude is None:
        return local_slots(1)
    gpus = filtered({"localhost": list(range(len(glob.glob("/dev/nvidia[0-9]*"))))}, include, exclude)["localhost"]
    return [LocalSlot(f"localhost:{gpu}", _on_gpu(gpu)) for gpu in gpus]


def ssh_slots(
    hosts: Hosts, ssh: Sequence[str], python: str, variables: Mapping[str, str]
) -> tuple[list[RemoteSlot], Address]:
    """Tries every host first. The address is this machine's, as the hosts see it."""
    if not (ssh and shutil.which(ssh[0])):
        raise InputError(f"cannot find the program {' '.join(ssh[:1])!r}; install an ssh client, or correct --ssh")
    search_path = ["env", f"PYTHONPATH={os.environ['PYTHONPATH']}"] if "PYTHONPATH" in os.environ else []

    def python_on(host: str, *arguments: str) -> list[str]:
        return over_ssh(ssh, host, os.getcwd(), [*search_path, python, *arguments])

    def probe(host: str) -> subprocess.CompletedProcess[str]:
        command = python_on(host, "-c", _PROBE)
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")

    with ThreadPoolExecutor(64) as pool:
        answers = dict(zip(hosts, pool.map(probe, hosts), strict=True))
    refuse(
        f"cannot run jaxlm on {host}: {_last_line(answer.stderr)}"
        for host, answer in answers.items()
        if answer.returncode
    )
    seen_as = (_last_line(answer.stdout).split()[0] for answer in answers.values())
    here = min(seen_as, key=lambda address: ipaddress.ip_address(address).is_loopback)
    slots = [
        RemoteSlot(f"{host}:{gpu}", python_on(host, *AGENT), {**variables, **_on_gpu(gpu)})
        for host, gpus in hosts.items()
        for gpu in gpus
    ]
    return slots, Address(here, here)


def _on_gpu(gpu: int) -> dict[str, str]:
    return {"LOCAL_RANK": str(gpu), ASKED_VARIABLE: "GPU"}


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
