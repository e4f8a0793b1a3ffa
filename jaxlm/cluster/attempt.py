"""One start of all the workers, watched until every one of them is gone."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from jaxlm.cluster.coordinator import Address, coordinating
from jaxlm.cluster.worker import Slot, Worker
from jaxlm.recovery.channel import RESCUE

_POLL_SECONDS = 0.02
_SILENCE_AT_START = 900  # a library can hold Python's lock for minutes, as it trains a tokenizer
_SILENCE_MARGIN = 5  # for the workers' own watchdogs to come first, and show where they were stuck
_SILENCE_AT_RESCUE = 5
_LONGEST_RESCUE = 900


@contextlib.contextmanager
def started(
    slots: Sequence[Slot], arguments: Sequence[str], environment: Mapping[str, str], address: Address, logs: Path
) -> Iterator[list[Worker]]:
    """A worker in each slot. None outlives the block."""
    workers: list[Worker] = []
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(coordinating(address, len(slots))) if len(slots) > 1 else {}
        try:
            for rank, slot in enumerate(slots):
                place = cluster and {**cluster, "JAX_PROCESS_ID": str(rank)}
                process = slot.start(arguments, {**environment, **place})
                workers.append(Worker(rank, slot, process, logs / f"rank-{rank}.log"))
            yield workers
        finally:
            for worker in workers:
                worker.signal(signal.SIGKILL)
            deadline = time.monotonic() + 30  # a host that is gone never confirms
            for worker in workers:
                worker.join(max(deadline - time.monotonic(), 0))


def watch(workers: Sequence[Worker], stall_seconds: float, stop_requests: Callable[[], int]) -> None:
    """Returns when all have ended. After the first failure, the others get time to write out their snapshots.

    Time is counted in polls, so that a supervisor that was itself suspended accuses nobody.
    """
    rescuing = 0.0
    while (alive := [worker for worker in workers if not worker.ending]) and stop_requests() < 2:
        time.sleep(_POLL_SECONDS)
        if any(worker.ending and worker.ending.code for worker in workers):
            rescuing += _POLL_SECONDS
        for worker in alive:
            worker.silence += _POLL_SECONDS
            is_starting = worker.reported.get("phase", "data") in ("data", "setup")
            patience = stall_seconds + (_SILENCE_AT_START if is_starting else _SILENCE_MARGIN)
            if rescuing:
                worker.signal(RESCUE)
                patience = _SILENCE_AT_RESCUE
            elif stop_requests():
                worker.signal(signal.SIGTERM)
            if worker.silence > patience or rescuing > _LONGEST_RESCUE:
                worker.give_up_on()
