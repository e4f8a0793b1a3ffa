"""One process's part in a run, from joining the others to leaving."""

import contextlib
import socket
from collections.abc import Iterator

import jax

from jaxlm.config import Config
from jaxlm.config.sections import checked
from jaxlm.errors import InputError, OutOfMemoryError, refuse
from jaxlm.monitor.console import messages_shown
from jaxlm.monitor.records import Row
from jaxlm.monitor.timers import Timers
from jaxlm.parallel.compiling import use_compile_cache
from jaxlm.parallel.cpu import synchronous_cpu_dispatch
from jaxlm.parallel.devices import is_out_of_memory
from jaxlm.parallel.distributed import all_gather_object, is_leader, join_cluster
from jaxlm.recovery.channel import report, supervisor_info
from jaxlm.recovery.lock import is_locked_with, locked
from jaxlm.recovery.watchdog import Watchdog
from jaxlm.storage import full_path, guarding, require_held
from jaxlm.training.announcements import announce_start
from jaxlm.training.loop import Loop
from jaxlm.training.preflight import check_cluster
from jaxlm.training.run import prepare_run


def fit(config: Config) -> Row:
    config = checked(config)
    # The lock outlives the watchdog, whose last act may be to write snapshots.
    with (
        contextlib.ExitStack() as lock,
        Timers() as timers,
        Watchdog(timers, config.recovery.stall_seconds) as watchdog,
    ):
        with synchronous_cpu_dispatch():
            join_cluster()  # opens the devices, and libtpu then installs a SIGTERM handler that ends the process
        watchdog.take_signals_back()
        watchdog.is_in_cluster = jax.process_count() > 1
        with messages_shown(is_leader()), use_compile_cache():
            lock.enter_context(_holding(config))
            run = prepare_run(config, on_data_ready=lambda: setattr(watchdog, "phase", "setup"))
            announce_start(run)
            report(mesh=dict(run.program.mesh.shape))
            try:
                return Loop(run, timers, watchdog).train()
            except jax.errors.JaxRuntimeError as error:
                if is_out_of_memory(error):
                    raise OutOfMemoryError(f"lower train.micro_batch_size or raise train.remat: {error}") from None
                raise
            finally:
                if not watchdog.is_in_cluster:  # where a save would wait for a process that may be gone
                    run.folder.states.checkpoints.wait()


@contextlib.contextmanager
def _holding(config: Config) -> Iterator[None]:
    """Locks the folder, unless a supervisor has. Every process then checks before it writes that the lock stands."""
    folder, problems = full_path(config.out_dir), []
    token = _supervisors_token(folder) if is_leader() else ""
    with contextlib.ExitStack() as stack:
        if locks := token is None:
            try:
                token = stack.enter_context(locked(folder))
            except InputError as error:
                problems.append(str(error))
        problems, token = all_gather_object([problems, token])[0]
        refuse(problems)
        check_cluster(config)  # first, or a folder that the hosts do not share would seem lost
        if token and not locks:
            stack.enter_context(guarding(folder, token))
        require_held(folder)
        yield


def _supervisors_token(folder: str) -> str | None:
    """None without a supervisor, or with one on a machine that does not share the folder."""
    if not (told := supervisor_info()):
        return None
    return told.lock if told.host == socket.gethostname() or is_locked_with(folder, told.lock) else None
