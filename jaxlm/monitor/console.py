"""Messages and progress, on standard error: a bar on a terminal, and plain lines anywhere else."""

import atexit
import contextlib
import datetime
import errno
import logging
import os
import sys
from collections.abc import Iterator
from typing import IO, Any, Self, cast

from jaxlm.errors import printable
from jaxlm.monitor.records import Row

log = logging.getLogger(__name__)

_SHOWN = {"loss": ".4f", "perplexity": ",.2f", "reward": ".4f", "reward_margin": ".4f", "reward_accuracy": ".3f"}
_SHOWN |= {"kl": ".4f"}  # in distillation, `val_loss` is a cross-entropy, and only this compares with training


def say(text: str, end: str = "\n") -> None:
    """Prints to standard error, with terminal escapes spelled out. A closed or full console only loses the message."""
    if sys.stderr:  # looked up each time: the bar replaces it to keep messages above itself
        with contextlib.suppress(OSError):
            print(printable(text), end=end, file=sys.stderr, flush=True)


@atexit.register
def _discard_unwritten_output() -> None:
    """Python exits with code 120 if its last flush fails. Only results that were lost to a full disk deserve that."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            if not stream.closed:
                stream.flush()
        except OSError as error:
            if stream is sys.__stderr__ or error.errno in (errno.EPIPE, errno.EIO):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Terminal:
    """A stream for the progress bar that ignores write errors, since the terminal may hang up during a run."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextlib.contextmanager
def messages_shown(shown: bool = True) -> Iterator[None]:
    """Sends jaxlm's log to standard error, or nowhere. On exit it restores the logger as it was."""
    logger = logging.getLogger("jaxlm")
    before = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_StandardError() if shown else logging.NullHandler()], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)


class Progress:
    """Shows the step, loss, speed and time left."""

    def __init__(self, step: int, steps: int, tokens_per_step: int, shown: bool) -> None:
        from rich import console, progress

        self._steps, self._tokens_per_step = steps, tokens_per_step
        self._bar = progress.Progress(
            progress.BarColumn(20),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(file=cast(IO[str], _Terminal(sys.stderr)), highlight=False),
            disable=not (shown and sys.stderr and sys.stderr.isatty()),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(f"step {step}/{steps}", total=steps, completed=step)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, row: Row) -> None:
        step = f"step {row['step']}/{self._steps}"
        if "loss" in row:
            left = (self._steps - row["step"]) * self._tokens_per_step / row["tokens_per_s"]
            mfu = "" if row["mfu"] is None else f"  MFU {row['mfu']:.1%}"
            line = f"{step}  {_scores(row, '')}  {row['tokens_per_s']:,.0f} tokens/s{mfu}  {duration(left)} left"
            self._bar.update(self._task, completed=row["step"], description=line)
            if self._bar.disable:
                log.info(line)
        if scores := _scores(row, "val_"):
            log.info(f"{step}  validation {scores}")


def _scores(row: Row, prefix: str) -> str:
    known = ((name, style) for name, style in _SHOWN.items() if prefix + name in row)
    return "  ".join(f"{name} {row[prefix + name]:{style}}" for name, style in known)


def duration(seconds: float) -> str:
    """Such as `2 days, 3:04:05`."""
    return str(datetime.timedelta(seconds=round(min(seconds, datetime.timedelta.max.days * 86_400))))
