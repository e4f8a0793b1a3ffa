"""From a source's name to its files: one file, the matches of a glob, or one split of a folder or Hub dataset."""

import itertools
import logging
import os
import posixpath
import re
import sysconfig
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxlm.config.sections import ROW_SWITCHES, Format
from jaxlm.data import splits
from jaxlm.data.files import File, file_at, files_in, glob_matches, natural_order, special_file, split_glob
from jaxlm.data.readers import TFDS_MARKER, TFDS_PREFIX, has_reader, tfds_files
from jaxlm.data.splits import ALL, HELD_OUT, TRAIN, UNNAMED, DeclaredSplits, Files, Splits, some_of
from jaxlm.errors import InputError, StorageError
from jaxlm.storage import full_path

log = logging.getLogger(__name__)

BUILTIN = "builtin"
HUB = "hf://"
TOKEN_FILE = re.compile(r"\.(bin|idx)$", re.IGNORECASE)

# Parts of the standard library that some installs lack, or that are poor training data.
_NOT_BUILTIN = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}
# Files in a data folder that are not data. A glob can still ask for hidden files and notices.
_HIDDEN = re.compile(r"(^|/)\.")
_NOTICE = re.compile(r"(^|/)(README|LICEN[CS]E)(\.md|\.txt|\.rst)?$", re.IGNORECASE)
_CLUTTER = re.compile(r"(^|/)(__MACOSX/|(_SUCCESS|Thumbs\.db|desktop\.ini|dataset_infos?\.json)$)", re.IGNORECASE)
_MARKED_PARTITION = re.compile(rf"(^|/)({'|'.join(ROW_SWITCHES)})=(false|0|0\.0)/", re.IGNORECASE)
_SETTINGS = ("config.json", "dataset_dict.json")
_REPOSITORY = rf"{HUB}datasets/[^/]*/[^/#]*"
_HUB_WAITS = (1, 2, 4)  # seconds


class Listing(NamedTuple):
    files: list[File]
    row_split: str  # the split to keep, of rows that have a `split` field


class _Found(NamedTuple):
    files: Files
    pattern: str = ""  # if a glob found them
    matched: Collection[File] = ()  # by the glob itself, rather than in a folder that it matched


@dataclass(frozen=True)
class Lister:
    format: Format
    version: int  # `data.reader_version`
    held_out: bool  # whether the default split is the validation one

    def __call__(self, name: str) -> Listing:
        """Lists the files of the source `name`, and logs those that it skips."""
        try:
            # The Hub's client retries its downloads, but not its look-up of the repository.
            for wait in _HUB_WAITS if name.startswith(HUB) else ():
                try:
                    return self._listing(name)
                except StorageError:
                    time.sleep(wait)
            return self._listing(name)
        except FileNotFoundError as error:
            raise InputError(f"no data at {error.filename or name}") from None
        except OSError as error:
            raise InputError(f"cannot read {error.filename or name}: {error.strerror}") from None

    def _listing(self, name: str) -> Listing:
        if name == BUILTIN:
            return Listing(_standard_library(), ALL)
        location, asked, found = _resolve(name)
        is_prepared = isinstance(found, _Found) and not found.pattern and TFDS_MARKER in found.files
        if name.startswith(TFDS_PREFIX) or is_prepared:
            return Listing(tfds_files(location, asked or TRAIN), ALL)
        if not found:
            raise InputError(f"no data file at {name}{_hub_hint(location)}")
        if isinstance(found, File):
            is_asked_for = not (asked or self.held_out) and splits.ends_in_held_out(found.name)  # as test.jsonl is
            listing = Listing([found], ALL if is_asked_for else self._row_split(asked))
        else:
            listing = self._split(location, found, asked)
        if not listing.files:
            raise InputError(f"no data file at {name}")
        if self.version == 1:
            return listing._replace(row_split=ALL)
        if unreadable := [file for file in listing.files if file.problem]:
            raise InputError(f"{unreadable[0].path} {unreadable[0].problem}")
        return listing

    def _row_split(self, asked: str) -> str:
        return asked or (HELD_OUT if self.held_out else TRAIN)

    def _split(self, location: str, found: _Found, asked: str) -> Listing:
        declared = DeclaredSplits()
        if self.version > 1 and not found.pattern:
            declared, asked = splits.declared_in(found.files, asked, location)
        source, prefix = (f"{location}#{declared.config}", "/") if declared.config else (location, "#")
        every = self._data_in(location, found)
        data = _within(declared.folder, every.items())
        groups: Splits = {split: splits.matching(data, globs) for split, globs in declared.globs.items()}
        groups = groups or splits.splits_by_name(data)
        in_groups = {declared.folder + path for paths in groups.values() for path in paths}
        if outside := [path for path in every if path not in in_groups]:
            log.info(f"{source}: skipped {_counted(outside)} listed in none of its splits")
        if set(groups) <= {UNNAMED} or (not (asked or declared.globs) and splits.are_accidental(groups)):
            self._warn_of_held_out(location, [] if asked else list(filter(splits.ends_in_held_out, data)))
            return Listing(list(data.values()), self._row_split(asked))

        taken = splits.asked_splits(groups, asked, source) if asked else splits.default_splits(groups, self.held_out)
        if not asked and (self.version == 1 or (found.pattern and not taken)):
            taken = list(groups)
        if not taken:
            raise InputError(
                f"{source} has no train split; choose a split, as in {some_of(source + prefix + s for s in groups)}"
            )
        if empty := [split for split in taken if not groups[split]]:
            raise InputError(
                f"{source} has no data file for its split {empty[0]}: {some_of(declared.globs[empty[0]])}; "
                f"to read the files that it has, name them with a glob such as '{location.rstrip('/')}/*'"
            )
        read = {path for split in taken for path in groups[split]}
        if not asked:
            read |= {path for path, file in data.items() if file in found.matched}
            held_out = (path for split in filter(splits.is_held_out, groups) for path in groups[split])
            self._warn_of_held_out(location, [path for path in held_out if path in read])
        self._log_skipped_splits(source + prefix, groups, read, is_asked=bool(asked))
        trains = splits.standard_name(self._row_split(asked)) == TRAIN
        return Listing([file for path, file in data.items() if path in read], TRAIN if trains else ALL)

    def _data_in(self, location: str, found: _Found) -> Files:
        """Drops the files that are not data, and those of unknown format."""
        is_new = self.version > 1
        wants_hidden = is_new and _HIDDEN.search(found.pattern)
        wants_notices = is_new and re.search(r"\w", posixpath.basename(found.pattern))  # *.md does, but not *
        leftovers = splits.beside_shards(found.files) if is_new else set()
        data, not_data, unknown = {}, [], []
        for path, file in found.files.items():
            is_matched = file in found.matched
            if (
                (_HIDDEN.search(path) and not (is_matched and wants_hidden))
                or (_NOTICE.search(path) and not (is_matched and wants_notices))
                or _CLUTTER.search(path)
                or (is_new and (path in leftovers or file.name in _SETTINGS))
            ):
                not_data.append(path)
            elif is_matched or TOKEN_FILE.search(path) or has_reader(file, self.format, self.version):
                data[path] = file
            else:
                unknown.append(path)
        if not_data:
            log.info(f"{location}: skipped {_counted(sorted(not_data, key=lambda path: bool(_HIDDEN.search(path))))}")
        if unknown:
            log.warning(f"{location}: skipped {_counted(unknown)} of unknown format; set data.format to read them")
        if marked := list(filter(_MARKED_PARTITION.search, data)):
            log.warning(
                f"{location}: partition folder names are not read as fields, so the rows of {_counted(marked)} are "
                "not excluded; to exclude them, give only the other folders as sources"
            )
        return data

    def _warn_of_held_out(self, location: str, suspects: Sequence[str]) -> None:
        if suspects and not self.held_out:
            log.warning(f"{location}: training on {_counted(suspects)} named like a test or validation split")

    @staticmethod
    def _log_skipped_splits(prefix: str, groups: Splits, read: Collection[str], is_asked: bool) -> None:
        left = {
            split: rest for split, paths in groups.items() if (rest := [path for path in paths if path not in read])
        }
        if lines := "".join(f"\n  {split or 'no split'}: {_counted(paths)}" for split, paths in left.items()):
            taken = some_of(split or "files of no split" for split in groups if split not in left)
            (log.info if is_asked else log.warning)(
                f"{prefix[:-1]} has splits. Reading {taken}, and skipping{lines}\n"
                f"Choose a split with {prefix}SPLIT, which works in data.valid too, or read all with {prefix}{ALL}"
            )


def _resolve(name: str) -> tuple[str, str, File | _Found | None]:
    """Returns the name before its `#`, the part after it, and the files. An existing path keeps a `#` of its own."""
    if name.startswith(TFDS_PREFIX):
        return *name.partition("#")[::2], None
    found = None if re.match(f"{_REPOSITORY}#", name) else _find(name)
    if found or "#" not in name:
        return name, "", found
    location, _, asked = name.rpartition("#")
    return location, asked, _find(location) if location else None


def _find(location: str) -> File | _Found | None:
    """An existing path is never read as a pattern."""
    path = full_path(location)
    if file := file_at(path) or special_file(path):
        return file
    if files := files_in(path):
        return _Found(_within(f"{path.rstrip('/')}/", ((file.path, file) for file in files)))
    if not re.fullmatch(_REPOSITORY, path) and (file := file_at(f"{path}.idx")):
        return file  # Megatron names a `.bin` and its `.idx` by their common prefix
    folder, pattern = split_glob(path)
    found = glob_matches(folder, pattern) if pattern else []
    matched = {match for match in found if isinstance(match, File)}
    inside = itertools.chain.from_iterable(files_in(match) for match in found if isinstance(match, str))
    files = natural_order([*matched, *inside])
    return _Found(_within(f"{folder}/", ((file.path, file) for file in files)), pattern, matched) if files else None


def _within(folder: str, files: Iterable[tuple[str, File]]) -> Files:
    return {path.removeprefix(folder): file for path, file in files if path.startswith(folder)}


def _hub_hint(location: str) -> str:
    if location.startswith(f"{HUB}datasets/"):
        return "; for a private dataset, run `hf auth login`"
    if re.fullmatch(rf"({HUB})?\w[\w.-]*/[\w.-]+", location) and not os.path.exists(location.partition("/")[0]):
        return f"; a dataset on the Hub is {HUB}datasets/{location.removeprefix(HUB)}"
    return ""


def _counted(paths: Sequence[str]) -> str:
    return f"{len(paths):,} {'file' if len(paths) == 1 else 'files'} ({some_of(paths)})"


def _standard_library() -> list[File]:
    paths = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _NOT_BUILTIN
        paths += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return natural_order(filter(None, map(file_at, paths)))
