"""Imports the user's own code, which a config names by import path: a block, an objective or an optimizer.

Such a module may be beside the config file or in the working folder. Those folders go last on `sys.path`, so that a
user's file cannot hide a library, and only once an import path is used.
"""

import contextlib
import os
import pkgutil
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlm.errors import InputError, in_a_line

user_folders: list[str] = []  # those of every config that this process has read


def is_import_path(text: str) -> bool:
    return bool(re.fullmatch(r"\w+([.:]\w+)+", text))


def import_object(setting: str, path: str) -> Any:
    """The object that `path` names. `setting` is the config field that holds the path, for the error message."""
    extend_import_path()
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # it is someone else's code, which can fail in any way
        is_missing = isinstance(error, ModuleNotFoundError)
        hint = "; install it, or put it beside the config or in the working folder" if is_missing else ""
        raise InputError(f"{setting}: cannot import {path}: {in_a_line(error)}{hint}") from None


def import_not_allowed(source: str, paths: Mapping[str, str], in_python: str) -> InputError:
    """The error for import paths, by setting, that were read from `source` and that the user has not named again."""
    flags = shlex.join(word for setting, path in paths.items() for word in (f"--{setting}", path))
    return InputError(
        f"{source} names custom code, {' and '.join(paths.values())}. Importing it runs it, so jaxlm needs your "
        f"permission. If you trust the code, add:\n  {flags}\nIn Python, {in_python}."
    )


def search_for_modules_in(*folders: str | Path) -> None:
    """Remembers folders for `import_object` to search. It leaves `sys.path` alone."""
    for folder in map(os.path.abspath, folders):
        if folder not in user_folders:
            user_folders.append(folder)


def extend_import_path() -> None:
    """Puts the user's folders on `sys.path`. They stay there, since a module may import its neighbours later."""
    _append_to_path([*user_folders, os.getcwd()])


@contextlib.contextmanager
def importing_from(*folders: str | Path) -> Iterator[None]:
    """Lets a config file import from `folders` while it runs, and remembers them for `import_object`."""
    search_for_modules_in(*folders)
    added = _append_to_path(map(os.path.abspath, folders))
    try:
        yield
    finally:
        for folder in added:  # the last occurrence, since the config may have inserted the folder itself
            if places := [index for index, entry in enumerate(sys.path) if entry == folder]:
                del sys.path[places[-1]]


def _append_to_path(folders: Iterable[str]) -> list[str]:
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path += added
    return added
