"""Failures that get a short message and an exit code in place of a traceback."""

import difflib
from collections.abc import Iterable


class JaxlmError(Exception):
    """A failure whose message says all that the user needs. `exit_code` tells its kind."""

    exit_code = 1


class InputError(JaxlmError):
    """A bad config, file or folder. Takes one argument per problem."""

    exit_code = 2

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return "\n  - ".join([f"{len(self.args)} problems:", *self.args])


class Diverged(JaxlmError):
    """Going back and skipping batches did not help, and starting again would not."""

    exit_code = 3


class OutOfMemoryError(JaxlmError):
    exit_code = 4


class StorageError(JaxlmError):
    exit_code = 5


class Interrupted(JaxlmError):
    """The run was told to stop, and is worth restarting."""

    exit_code = 75


def refuse(problems: Iterable[str]) -> None:
    """Raises all the problems together, if there are any."""
    if found := list(dict.fromkeys(problems)):
        raise InputError(*found)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing when no name is close."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
