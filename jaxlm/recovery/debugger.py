"""Looking inside one process of a run while the others wait."""

import contextlib
import pdb
from types import FrameType

import jax

from jaxlm.errors import InputError
from jaxlm.parallel.distributed import barrier, own_rank
from jaxlm.recovery.watchdog import Watchdog


def open_debugger(rank: int, frame: FrameType) -> None:
    if not 0 <= rank < jax.process_count():
        raise InputError(f"there is no rank {rank}: this run has {jax.process_count()} processes, counted from 0")
    with Watchdog.current.held_off() if Watchdog.current else contextlib.nullcontext():
        if own_rank() == rank:
            debugger = pdb.Pdb(nosigint=True)
            debugger.reset()
            debugger.interaction(frame, None)  # unlike `set_trace`, it returns only when the user has finished
        barrier("debugger")
