"""The thread that speaks and acts for a process whose main thread may be stuck in a collective or the compiler."""

import contextlib
import faulthandler
import os
import pdb
import select
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ClassVar, NoReturn, Self

import jax

from jaxlm.errors import DamageError, InputError, Interrupted, JaxlmError, StorageError
from jaxlm.monitor.console import say
from jaxlm.monitor.timers import Timers
from jaxlm.parallel.distributed import barrier, own_rank
from jaxlm.recovery.channel import RESCUE, handling, report, supervisor_info

_TICK_SECONDS = 0.25
_SLOW_PHASES = 30  # compiling, validating and saving may take this many times `stall_seconds`
_WARM_UP = 3  # steps, before which nobody knows how long one takes
_SURVIVOR_SECONDS = 10  # for every worker that is still alive to hear of a fault, and say so
_TERMINATIONS = {signal.SIGTERM, signal.SIGHUP}
_STOPS = {*_TERMINATIONS, signal.SIGINT}


class Watchdog:
    """Around all of a run. It reports to the supervisor, hears signals, notices stalls, and ends the process."""

    current: ClassVar["Watchdog | None"] = None

    def __init__(self, timers: Timers, stall_seconds: float) -> None:
        self.phase = "data"  # which may take any time; then "setup", "training" and "end"
        self.step, self.has_stepped = 0, False
        self.is_in_cluster = False
        self.rescue: Callable[[float | None], bool] = lambda patience: True  # see `SnapshotBuffer.write`
        self.supervisor = supervisor_info()
        self._timers, self._stall_seconds, self._is_supervised = timers, stall_seconds, self.supervisor is not None
        self._signals = [*_STOPS, RESCUE] if self._is_supervised else [*_STOPS]
        self._heard: set[int] = set()
        self._interrupts, self._waited = 0, 0.0
        self._leaving, self._told_of_a_fault = threading.Lock(), threading.Event()

    @property
    def is_told_to_stop(self) -> bool:
        return bool(self._heard & _STOPS)

    def after_backend_start(self) -> None:
        """libtpu replaces the SIGTERM handler without Python's knowledge, so this installs ours again."""
        self.is_in_cluster = jax.process_count() > 1
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                signal.signal(number, signal.getsignal(number))

    def start(self) -> None:
        """From now on, a long wait counts as a stall."""
        self.phase = "setup"

    def start_training(self, step: int, write_snapshots: Callable[[float | None], bool]) -> None:
        self.phase, self.step, self.rescue = "training", step, write_snapshots

    def step_done(self, step: int) -> None:
        self.step, self.has_stepped = step, True

    def stop(self) -> None:
        self.phase = "end"

    def raise_if_interrupted(self, is_agreed: bool, step: int) -> None:
        """Once the run has saved. A program that called us must also hear of a signal that came too late for a vote."""
        if is_agreed or (self.is_told_to_stop and not self._is_supervised):
            message = f"stopped, and saved at step {step:,}; run it again to resume"
            raise KeyboardInterrupt(message) if signal.SIGINT in self._heard else Interrupted(message)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        phase, self.phase = self.phase, "debugger"
        self._report()
        try:
            yield
        finally:
            self.phase = phase

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(handling(self._signals, self._on_signal))
            # Python runs handlers only on the main thread, but it writes each signal's number here at once.
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            thread = threading.Thread(target=self._watch, args=[reader], daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(os.close, writer)
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            self._undo, Watchdog.current = stack.pop_all(), self
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        with self._undo:
            Watchdog.current = None
            # Nothing orderly is left for a cluster to do when one of its processes fails alone.
            if error and (self._is_supervised or (self.is_in_cluster and self.phase == "training")):
                self._leave(error)
            if isinstance(error, Exception) and self.phase == "training":
                self._try_rescue(error)
            self.phase = "end"
            self._report()

    def _on_signal(self, number: int) -> None:
        self._heard.add(number)
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGINT and (self._interrupts > 1 or self._can_stop_at_once):
            raise KeyboardInterrupt
        if number == signal.SIGINT and not self._is_supervised:
            with contextlib.suppress(OSError):
                os.write(2, b"\nSaving; press Ctrl-C again to stop at once\n")

    @property
    def _can_stop_at_once(self) -> bool:
        """With nothing to save, and nobody left waiting."""
        return not self.has_stepped and self.phase != "end" and (self._is_supervised or not self.is_in_cluster)

    def _watch(self, signals: int) -> None:
        progress, stalled_at, is_leaving = -1, -1, False
        with open(signals, "rb", buffering=0) as pipe:
            while True:
                if select.select([pipe], [], [], _TICK_SECONDS)[0]:
                    if not (numbers := pipe.read(64)):
                        return
                    self._heard |= set(numbers)
                # Counted in ticks, so that a process that was suspended does not think itself stuck.
                is_waiting = self.phase in ("setup", "training") and progress == self._timers.progress
                progress, self._waited = self._timers.progress, self._waited + _TICK_SECONDS if is_waiting else 0.0
                has_stalled = self._waited > self._allowance()
                # In a phase with a long allowance, the supervisor is the first to notice a frozen worker.
                was_kept_waiting = RESCUE in self._heard and self._waited > self._stall_seconds / 2
                if (has_stalled or was_kept_waiting) and stalled_at != progress:
                    stalled_at = progress
                    self._show_stacks()
                if (cause := self._cause_to_leave(self._report(), has_stalled)) and not is_leaving:
                    is_leaving = True  # on another thread, so that the reports go on while snapshots are written
                    threading.Thread(target=self._leave, args=[Interrupted(cause)], daemon=True).start()

    def _allowance(self) -> float:
        phase = self._timers.phase
        durations = self._timers.durations[phase]
        is_brief = phase in ("step", "data") and len(durations) >= _WARM_UP
        return max([self._stall_seconds * (1 if is_brief else _SLOW_PHASES), *(10 * seconds for seconds in durations)])

    def _cause_to_leave(self, has_supervisor: bool, has_stalled: bool) -> str | None:
        if self._is_supervised and RESCUE in self._heard:
            self._told_of_a_fault.set()
            return "another worker failed"
        if not has_supervisor:
            return "the supervisor is gone"
        if has_stalled and (self._is_supervised or self.is_in_cluster):  # alone, nothing would start it again
            return f"stalled for {self._waited:.0f} s in phase `{self._timers.phase}`, after step {self.step:,}"
        if self._heard & _TERMINATIONS and self._can_stop_at_once:
            return "told to stop before it had trained a step"
        return None

    def _leave(self, error: BaseException) -> NoReturn:
        """Writes out the snapshots and ends the process, past any thread that waits for one that is gone."""
        self._leaving.acquire()  # for good: whoever else has a reason waits here for the end
        code = Interrupted.exit_code
        try:
            is_expected = isinstance(error, JaxlmError | OSError | KeyboardInterrupt)
            message = str(error) or "interrupted" if is_expected else f"{type(error).__name__}: {error}"
            if self._follows_from_another(error):
                message = f"another process may have failed: {message}"
            elif is_expected:
                code = getattr(error, "exit_code", StorageError.exit_code if isinstance(error, OSError) else code)
            else:
                code = 1
                say("".join(traceback.format_exception(error)), end="")
            self._report(error=message[:3000], is_damaged=isinstance(error, DamageError))
            if self.phase != "end":
                self._try_rescue(error)
            if not self._is_supervised:
                say(f"error: {message}")
        finally:
            os._exit(code)

    def _follows_from_another(self, error: BaseException) -> bool:
        """Errors of every kind follow from a peer's death. A supervisor says so within moments."""
        if not self.is_in_cluster or self.phase == "end" or isinstance(error, Interrupted | KeyboardInterrupt):
            return False
        return self._told_of_a_fault.wait(1) if self._is_supervised else isinstance(error, jax.errors.JaxRuntimeError)

    def _try_rescue(self, error: BaseException) -> None:
        """The restart waits for this, so once a worker is known to be gone, the rest write only what can be used.

        Until then, all may be alive. The others hear of the fault only when this one has left, so it cannot ask them.
        """
        # A stall or a failed collective may come before the supervisor's word that a worker is frozen or dead.
        expects_word = self._is_supervised and isinstance(error, Interrupted | jax.errors.JaxRuntimeError)
        try:
            if expects_word and not self._told_of_a_fault.is_set() and self.rescue(_SURVIVOR_SECONDS):
                return
            if not self.rescue(_SURVIVOR_SECONDS if self._told_of_a_fault.is_set() else None):
                say("warning: no snapshot is written, since the survivors hold only part of it")
        except (OSError, JaxlmError) as failure:
            say(f"warning: cannot write out the snapshots: {failure}")

    def _report(self, **more: Any) -> bool:
        return report(phase=self.phase, step=self.step, stepped=self.has_stepped, **more)

    def _show_stacks(self) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"warning: no progress for {self._waited:.0f} s; every thread's stack follows\n".encode())
            faulthandler.dump_traceback(2)


def open_debugger(rank: int, frame: FrameType) -> None:
    """In one process, while the others wait and no watchdog takes that for a stall."""
    if not 0 <= rank < jax.process_count():
        raise InputError(f"there is no rank {rank}: this run has {jax.process_count()} processes, counted from 0")
    with Watchdog.current.paused() if Watchdog.current else contextlib.nullcontext():
        if own_rank() == rank:
            debugger = pdb.Pdb(nosigint=True)
            debugger.reset()
            debugger.interaction(frame, None)  # unlike `set_trace`, it returns only when the user has finished
        barrier("debugger")
