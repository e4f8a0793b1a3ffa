"""JAX's coordination service, run outside the workers so that the death of rank 0 does not abort the rest."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

from jaxlm.errors import InputError
from jaxlm.parallel.roll_call import ADDRESS_VARIABLE, calling_roll


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"  # by which the workers reach this machine
    bind: str = "127.0.0.1"  # the interface to listen on
    port: int = 0  # 0 is any free one


@contextlib.contextmanager
def coordinating(address: Address, processes: int) -> Iterator[dict[str, str]]:
    """Serves one attempt's workers, and gives the variables that lead them here."""
    # The service would log every barrier. The level is read on import, and the workers must not inherit it.
    with mock.patch.dict(os.environ, TF_CPP_MIN_LOG_LEVEL="3"):
        from jaxlib._jax import get_distributed_runtime_service  # private: JAX starts it only inside process 0

    try:
        with socket.create_server((address.bind, address.port)) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise InputError(f"cannot listen on {address.bind}:{address.port}: {error.strerror}") from None
    service = get_distributed_runtime_service(f"{address.bind}:{port}", processes, recoverable=True)
    try:
        with calling_roll(address.bind, 0, processes) as roll_call_port:
            yield {
                "JAX_COORDINATOR_ADDRESS": f"{address.host}:{port}",
                "JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:0",  # for process 0's own service, which nobody uses
                "JAX_NUM_PROCESSES": str(processes),
                ADDRESS_VARIABLE: f"{address.host}:{roll_call_port}",
            }
    finally:
        service.shutdown()
