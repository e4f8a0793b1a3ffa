"""Failures that get a short message and an exit code in place of a traceback."""

import difflib
import re
from collections.abc import Iterable

# Control characters other than tab and newline, right-to-left overrides, and the bytes of a name that is not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


class JaxlmError(Exception):
    """A failure whose message says all that the user needs. `exit_code` tells its kind."""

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
    """Going back and skipping batches did not help, and starting again would not."""

    exit_code = 3


class OutOfMemoryError(JaxlmError):
    exit_code = 4


class StorageError(JaxlmError):
    """A disk or a bucket failed. That may pass, so a supervisor waits and starts the run again."""

    exit_code = 5


class DamageError(StorageError):
    """What is stored is damaged, and starting again would not help."""


class Interrupted(JaxlmError):
    """The run was told to stop, and is worth restarting."""

    exit_code = 75


def printable(text: str) -> str:
    """With whatever a terminal would act on spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def refuse(problems: Iterable[str]) -> None:
    """Raises all the problems together, if there are any."""
    if found := list(dict.fromkeys(problems)):
        raise InputError(*found)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing when no name is close."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def in_a_line(error: BaseException) -> str:
    """Someone else's exception, short enough to quote in a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
