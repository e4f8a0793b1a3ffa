"""The slots of `jaxlm launch local`, and of `jaxlm launch hosts`: one for each GPU in a DeepSpeed hostfile."""

import glob
import ipaddress
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxlm.errors import InputError, did_you_mean, last_line, refuse
from jaxlm.launch.slots import AGENT_MODULE, PORTABLE_VARIABLES, Slot, over_ssh
from jaxlm.launch.workers import Address
from jaxlm.parallel.devices import ASKED_VARIABLE, tpu_chips, wanted_accelerator

Hosts = dict[str, list[int]]  # the GPUs to use, by host

# These hosts are set up like this machine, so they also get the variables that name folders or tune hardware.
HOST_VARIABLES = (
    *PORTABLE_VARIABLES,
    *("HF_*", "WANDB_*", "MLFLOW_*", "JAX_*", "XLA_*", "NCCL_*", "TFDS_DATA_DIR", "GOOGLE_APPLICATION_CREDENTIALS"),
    *("LD_LIBRARY_PATH", "XDG_CACHE_HOME"),
)
_PROBE = f"import os, {AGENT_MODULE}; print(os.environ['SSH_CONNECTION'])"
_HOSTFILE_LINE = re.compile(r"(\w[\w.@-]*)\s+slots\s*=\s*([1-9][0-9]{0,3})", re.ASCII)
_MAX_CHARACTERS, _MAX_SLOTS, _MAX_PROBLEMS_SHOWN = 2**22, 2**20, 20
# How a host's chips are wired, by their generation and number.
_TPU_GRIDS = {
    **{(generation, 4): "2,2,1" for generation in ("v3", "v4", "v5e", "v5p", "v6e", "tpu7x")},
    ("v5e", 8): "4,2,1",
    ("v6e", 8): "2,4,1",
}
_FIRST_TPU_PORT = 8476


def local_slots(count: int) -> list[Slot]:
    """A single worker takes all of the machine's devices. Several take one each."""
    if count == 1:
        return [Slot("local:0")]
    wanted, chips = wanted_accelerator(os.environ.get("JAX_PLATFORMS")), tpu_chips()
    shares = _one_chip_each(count, chips) if chips and wanted and wanted.kind == "TPU" else [{}] * count
    return [Slot(f"local:{n}", {"LOCAL_RANK": str(n), **share}) for n, share in enumerate(shares)]


def ssh_slots(
    hosts: Hosts, ssh: Sequence[str], python: str, variables: Mapping[str, str], need_folder: bool
) -> tuple[list[Slot], Address]:
    """Checks that every host can run jaxlm. Returns the slots, and this machine's address as the hosts see it.

    With `need_folder`, a host must have the working folder.
    """
    if not (ssh and shutil.which(ssh[0])):
        raise InputError(f"cannot find the program {' '.join(ssh[:1])!r}; install an ssh client, or correct --ssh")
    search_path = ["env", f"PYTHONPATH={os.environ['PYTHONPATH']}"] if "PYTHONPATH" in os.environ else []

    def python_on(host: str, *arguments: str) -> list[str]:
        return over_ssh(ssh, host, os.getcwd(), [*search_path, python, *arguments], need_folder)

    def probe(host: str) -> subprocess.CompletedProcess[str]:
        command = python_on(host, "-c", _PROBE)
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")

    with ThreadPoolExecutor(64) as pool:
        answers = dict(zip(hosts, pool.map(probe, hosts), strict=True))
    refuse(
        f"cannot run jaxlm on {host}: {last_line(answer.stderr)}"
        for host, answer in answers.items()
        if answer.returncode
    )
    client_addresses = (last_line(answer.stdout).split()[0] for answer in answers.values())
    here = min(client_addresses, key=lambda address: ipaddress.ip_address(address).is_loopback)
    slots = [
        Slot(f"{host}:{gpu}", {**variables, **_on_gpu(gpu)}, python_on(host, "-m", AGENT_MODULE))
        for host, gpus in hosts.items()
        for gpu in gpus
    ]
    return slots, Address(here, here)


def localhost_slots(include: str | None, exclude: str | None) -> list[Slot]:
    """Without a hostfile: one worker on all of this machine's devices, or one on each selected GPU of `localhost`."""
    if include is None and exclude is None:
        return local_slots(1)
    hosts = filter_hosts({"localhost": list(range(len(glob.glob("/dev/nvidia[0-9]*"))))}, include, exclude)
    return [Slot(f"localhost:{gpu}", _on_gpu(gpu)) for gpu in hosts["localhost"]]


def read_hostfile(path: Path) -> Hosts:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read the hostfile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path} is too long for a hostfile: it has over {_MAX_CHARACTERS:,} characters")
    slots, problems = dict[str, int](), []
    for number, line in enumerate(text.splitlines(), 1):
        if not (entry := " ".join(line.partition("#")[0].split())):
            continue
        if not (match := _HOSTFILE_LINE.fullmatch(entry)):
            problems.append(f"{path}:{number}: expected a line such as `node1 slots=8`, not {entry[:80]!r}")
        elif match[1] in slots:
            problems.append(f"{path}:{number}: {match[1]} is listed twice")
        else:
            slots[match[1]] = int(match[2])
        if len(problems) == _MAX_PROBLEMS_SHOWN:
            break
    refuse(problems)
    if not slots:
        raise InputError(f"{path} lists no host")
    if (total := sum(slots.values())) > _MAX_SLOTS:
        raise InputError(f"{path} lists {total:,} slots, and the limit is {_MAX_SLOTS:,}")
    return {host: list(range(count)) for host, count in slots.items()}


def filter_hosts(hosts: Hosts, include: str | None, exclude: str | None) -> Hosts:
    """Applies `--include` and `--exclude`, and keeps the hostfile's order."""
    wanted = hosts if include is None else _parse_filter(hosts, "--include", include)
    unwanted = {} if exclude is None else _parse_filter(hosts, "--exclude", exclude)
    left = {host: sorted(set(wanted.get(host, ())) - set(unwanted.get(host, ()))) for host in hosts}
    if not any(left.values()):
        raise InputError("--include and --exclude leave no slot to train on")
    return {host: slots for host, slots in left.items() if slots}


def _parse_filter(hosts: Hosts, flag: str, text: str) -> Hosts:
    """`node1:0,2@node2` is two of node1's slots, and all of node2's."""
    by_name, selected = {host.rpartition("@")[2]: host for host in hosts}, Hosts()  # a filter cannot hold `user@`
    for part in dict.fromkeys(text.split("@")):
        name, colon, numbers = map(str.strip, part.partition(":"))
        if name not in by_name:
            raise InputError(f"{flag} names the unknown host {name!r}{did_you_mean(name, by_name)}")
        slots = {str(slot): slot for slot in hosts[by_name[name]]}
        chosen = [number.strip() for number in numbers.split(",")] if colon else list(slots)
        unknown = (slot for slot in chosen if slot not in slots)
        refuse(f"{flag}: {name} has no slot {slot!r}; it has {len(slots)}, counted from 0" for slot in unknown)
        selected.setdefault(by_name[name], []).extend(slots[slot] for slot in chosen)
    return selected


def _on_gpu(gpu: int) -> dict[str, str]:
    return {"LOCAL_RANK": str(gpu), ASKED_VARIABLE: "GPU"}


def _one_chip_each(count: int, chips: Sequence[str]) -> list[dict[str, str]]:
    """The variables by which libtpu gives each worker one chip, and still forms one slice of them."""
    grid = _TPU_GRIDS.get((chips[0], len(chips)))
    if not grid or count != len(chips):
        counts = f"1 or {len(chips)}" if grid else "1"
        raise InputError(f"--processes must be {counts} on this TPU host, not {count}")
    ports = range(_FIRST_TPU_PORT, _FIRST_TPU_PORT + count)
    shared = {
        "TPU_PROCESS_BOUNDS": grid,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{port}" for port in ports),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    return [
        shared | {"TPU_VISIBLE_CHIPS": str(n), "CLOUD_TPU_TASK_ID": str(n), "TPU_PROCESS_PORT": str(port)}
        for n, port in enumerate(ports)
    ]
