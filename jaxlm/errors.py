"""The errors that a command reports with a short message and an exit code, and no traceback."""

import difflib
import re
from collections.abc import Iterable

# Control characters other than tab and newline, right-to-left overrides, and the bytes of a name that is not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


class JaxlmError(Exception):
    """Base class of errors whose message is meant for the user. `exit_code` is the command's exit code."""

    exit_code = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(JaxlmError):
    """A bad config, file or folder. Takes one argument per problem."""

    exit_code = 2

    def __str__(self) -> str:
        if len(self.args) == 1:
            return super().__str__()
        return printable("\n  - ".join([f"{len(self.args)} problems:", *self.args]))


class Diverged(JaxlmError):
    """Training diverged. Rolling back and skipping batches did not help, and a restart would not either."""

    exit_code = 3


class OutOfMemoryError(JaxlmError):
    """A device or the host ran out of memory."""

    exit_code = 4


class StorageError(JaxlmError):
    """A disk or a bucket failed. The failure may be temporary, so a supervisor waits and restarts the run."""

    exit_code = 5


class DamageError(StorageError):
    """Stored data is corrupt, so a restart would not help."""


class Interrupted(JaxlmError):
    """The run was told to stop, for example by preemption. A restart resumes it."""

    exit_code = 75


def printable(text: str) -> str:
    """`text` with the characters that a terminal would act on escaped, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def refuse(problems: Iterable[str]) -> None:
    """Raises one `InputError` with all the problems, if there are any."""
    if found := list(dict.fromkeys(problems)):
        raise InputError(*found)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing when no name is close."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def in_a_line(error: BaseException) -> str:
    """Another library's exception as one short line, to quote in a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
