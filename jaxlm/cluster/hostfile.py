"""DeepSpeed's hostfiles and filters: which GPUs of which hosts a run uses."""

import re
from pathlib import Path

from jaxlm.errors import InputError, did_you_mean, refuse

Hosts = dict[str, list[int]]

_LINE = re.compile(r"(\w[\w.@-]*)\s+slots\s*=\s*([1-9][0-9]{0,3})", re.ASCII)


def read_hostfile(path: Path) -> Hosts:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"cannot read the hostfile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    hosts, problems = Hosts(), []
    for number, line in enumerate(lines, 1):
        if not (entry := " ".join(line.partition("#")[0].split())):
            continue
        if not (match := _LINE.fullmatch(entry)):
            problems.append(f"{path}:{number}: expected a line such as `node1 slots=8`, not {entry!r}")
        elif match[1] in hosts:
            problems.append(f"{path}:{number}: {match[1]} is listed twice")
        else:
            hosts[match[1]] = list(range(int(match[2])))
    refuse(problems or ([] if hosts else [f"{path} lists no host"]))
    return hosts


def filtered(hosts: Hosts, include: str | None, exclude: str | None) -> Hosts:
    """In the hostfile's order."""
    wanted = hosts if include is None else _picked(hosts, "--include", include)
    unwanted = {} if exclude is None else _picked(hosts, "--exclude", exclude)
    left = {host: sorted(set(wanted.get(host, ())) - set(unwanted.get(host, ()))) for host in hosts}
    if not any(left.values()):
        raise InputError("--include and --exclude leave no slot")
    return {host: slots for host, slots in left.items() if slots}


def _picked(hosts: Hosts, flag: str, text: str) -> Hosts:
    """`node1:0,2@node2` is two of node1's slots, and all of node2's."""
    by_name, picked = {host.rpartition("@")[2]: host for host in hosts}, Hosts()  # `user@` cannot be written here
    for part in text.split("@"):
        name, colon, numbers = map(str.strip, part.partition(":"))
        if name not in by_name:
            raise InputError(f"{flag} names the unknown host {name!r}{did_you_mean(name, by_name)}")
        slots = {str(slot): slot for slot in hosts[by_name[name]]}
        chosen = [number.strip() for number in numbers.split(",")] if colon else list(slots)
        refuse(f"{flag}: {name} has no slot {slot!r}, of its {len(slots)}" for slot in chosen if slot not in slots)
        picked.setdefault(by_name[name], []).extend(slots[slot] for slot in chosen)
    return picked
