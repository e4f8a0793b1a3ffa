"""JAX's coordination service, run outside the workers so that the death of rank 0 does not abort the rest."""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from jaxlm._compat import start_coordination_service
from jaxlm.errors import InputError
from jaxlm.parallel.rendezvous import ADDRESS_VARIABLE, host_rendezvous


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"  # by which the workers reach this machine
    bind: str = "127.0.0.1"  # the interface to listen on
    port: int = 0  # 0 is any free one


@contextlib.contextmanager
def coordinating(address: Address, processes: int) -> Iterator[dict[str, str]]:
    """Serves one attempt's workers, and gives the variables that lead them here."""
    try:
        with socket.create_server((address.bind, address.port)) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise InputError(f"cannot listen on {address.bind}:{address.port}: {error.strerror}") from None
    service = start_coordination_service(f"{address.bind}:{port}", processes)
    try:
        with host_rendezvous(address.bind, 0, processes) as roll_call_port:
            yield {
                "JAX_COORDINATOR_ADDRESS": f"{address.host}:{port}",
                "JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:0",  # for process 0's own service, which nobody uses
                "JAX_NUM_PROCESSES": str(processes),
                ADDRESS_VARIABLE: f"{address.host}:{roll_call_port}",
            }
    finally:
        service.shutdown()
