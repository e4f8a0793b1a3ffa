"""The user's own code, which a config names by import path."""

import os
import pkgutil
import re
import sys
from typing import Any

from jaxlm.errors import InputError, in_a_line


def is_import_path(text: str) -> bool:
    return bool(re.fullmatch(r"\w+([.:]\w+)+", text))


def import_object(setting: str, path: str) -> Any:
    """What `path` names. `setting` is the config field that holds it, for the error message."""
    if os.getcwd() not in sys.path:  # last, so that a user's file cannot hide a library
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # it is someone else's code, which can fail in any way
        is_missing = isinstance(error, ModuleNotFoundError)
        hint = "; install it, or put it beside the config or in the working folder" if is_missing else ""
        raise InputError(f"{setting}: cannot import {path}: {in_a_line(error)}{hint}") from None
