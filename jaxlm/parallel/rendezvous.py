"""The rendezvous: every process of a run checks in with one server before JAX connects them.

When a process is missing, JAX aborts the others and does not say which one it was. The rendezvous names the missing
ranks, and catches duplicate ranks and a wrong process count. The supervisor hosts it, so it does not import JAX.
"""

import contextlib
import errno
import json
import logging
import os
import resource
import socket
import threading
import time
from collections.abc import Iterable, Iterator

import psutil

from jaxlm.errors import InputError

log = logging.getLogger(__name__)

ADDRESS_VARIABLE = "JAXLM_RENDEZVOUS"  # set by a supervisor that hosts the rendezvous itself
_TIMEOUT_VARIABLE = "JAXLM_JOIN_SECONDS"
_POLL_SECONDS = 0.05
_NOTICE_SECONDS = 30
_SPARE_FILES = 256  # for all that a process opens besides its connections


@contextlib.contextmanager
def host_rendezvous(host: str, port: int, count: int) -> Iterator[int]:
    """Serves in the background and yields the port. The port is free again before any process is told to go on."""
    allow_open_files(count, each=1)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        server = socket.create_server((host, port), family=family, backlog=count + 128, dualstack_ipv6=host == "::")
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from None
    port, stop = server.getsockname()[1], threading.Event()
    thread = threading.Thread(target=_serve, args=(server, count, stop), daemon=True)
    thread.start()
    try:
        yield port
    finally:
        stop.set()
        thread.join()


def join_rendezvous(address: str, rank: int, count: int) -> None:
    """Returns once all `count` processes have joined. Otherwise every process that joined raises the same error."""
    deadline = time.monotonic() + _timeout()
    while True:
        try:
            with socket.create_connection(split_address(address), timeout=_timeout()) as connection:
                connection.sendall(json.dumps([rank, count, socket.gethostname()]).encode() + b"\n")
                connection.settimeout(2 * _timeout())
                problem = json.loads(connection.makefile("rb").readline())
            break
        except (OSError, ValueError) as error:
            if time.monotonic() > deadline:
                raise InputError(
                    f"process {rank} of {count} found no coordinator at {address} in {_timeout():.0f} s ({error}); "
                    "start the same command on every host, and check that every host can reach that port"
                ) from None
            time.sleep(5 * _POLL_SECONDS)
    if problem:
        raise InputError(problem)


def allow_open_files(processes: int, each: int) -> None:
    """Raises this process's limit on open files, often 1,024, to allow `each` for every one of `processes`."""
    needed = psutil.Process().num_fds() + processes * each + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise InputError(
            f"coordinating {processes:,} processes takes {needed:,} open files, and the hard limit on "
            f"{socket.gethostname()} is {hard:,}; ask an administrator to raise `ulimit -Hn`"
        )
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"the coordinator's address must be HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)


def name_processes(ranks: Iterable[int]) -> str:
    """Such as "process 2" or "processes 0, 4-7"."""
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][-1] == rank - 1:
            spans[-1][1:] = [rank]
        else:
            spans.append([rank])
    names = ", ".join("-".join(map(str, span)) for span in spans)
    return f"process {names}" if names.isdecimal() else f"processes {names}"


def _serve(server: socket.socket, count: int, stop: threading.Event) -> None:
    hosts: dict[int, str] = {}
    problem, waited, warned, answered = "", 0.0, False, []

    def joined() -> str:
        missing = name_processes(set(range(count)) - set(hosts))
        return f"{len(hosts)} of {count} processes have joined, but not {missing}"

    with contextlib.ExitStack() as connections:
        with server:
            server.settimeout(_POLL_SECONDS)
            while len(hosts) < count and not problem and not stop.is_set():
                try:
                    connection = connections.enter_context(server.accept()[0])
                    connection.settimeout(5)
                    rank, their_count, host = json.loads(connection.makefile("rb").readline(1024))
                    answered.append(connection)
                    if their_count != count:
                        problem = f"process {rank} on {host} expects {their_count} processes, and the others {count}"
                    elif rank in hosts:
                        problem = f"two processes have the id {rank}, on {hosts[rank]} and on {host}"
                    hosts[rank] = host
                except (OSError, ValueError, TypeError) as error:  # a timeout, or a stray connection
                    waited += _POLL_SECONDS if hosts else 0
                    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                        problem = f"the coordinator ran out of open files: {joined()}; raise `ulimit -n`"
                        log.error(problem)  # the processes that were not accepted get no reply
                    elif waited > _timeout():
                        problem = f"after {_timeout():.0f} s, {joined()}; start all of them at the same time"
                    elif waited > _NOTICE_SECONDS and not warned:
                        warned = True
                        log.warning(f"waiting for the other processes: {joined()}")
        for connection in answered if problem or len(hosts) == count else ():
            with contextlib.suppress(OSError):
                connection.sendall(json.dumps(problem).encode() + b"\n")


def _timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE) or "300"
    if not (text.isdecimal() and int(text)):
        raise InputError(f"{_TIMEOUT_VARIABLE} must be a positive whole number, not {text!r}")
    return int(text)
