"""Reading documents from the sources that a config names."""

import json
import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxlm.errors import InputError

BUILTIN = "builtin"
# Not in every install, or not the kind of code that anyone should learn from.
_NOT_BUILTIN = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def documents(self) -> Iterator[str]:
        """A text file is one document, and a JSONL file has one on each line. Empty ones are left out."""
        for file in self.files:
            try:
                texts = _jsonl(file) if file.suffix.lower() == ".jsonl" else [file.read_text("utf-8-sig")]
                yield from filter(str.strip, texts)
            except UnicodeDecodeError as error:
                raise InputError(f"{file} is not UTF-8 text ({error.reason}); save it as UTF-8") from None


def find_source(name: str) -> Source:
    if name == BUILTIN:
        return Source(name, tuple(sorted(_standard_library())))
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"no data file at {name}")
    source = Source(name, (path,))
    if next(source.documents(), None) is None:
        raise InputError(f"{name} is empty")
    return source


def _standard_library() -> Iterator[Path]:
    for folder, subfolders, files in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _NOT_BUILTIN
        yield from (Path(folder, file) for file in files if file.endswith(".py"))


def _jsonl(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"{file}:{number}: not JSON ({error.msg})") from None
            if not isinstance(row, dict) or not isinstance(row.get("text"), str):
                raise InputError(f'{file}:{number}: expected an object with a string in "text"')
            yield row["text"]
