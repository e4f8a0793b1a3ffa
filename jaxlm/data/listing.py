"""The files that the name of a source stands for: a file, what a glob matches, or one split of a folder."""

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
from jaxlm.data.dataset_folder import Declared, Files, beside_shards, declared_in, matching
from jaxlm.data.files import File, file_at, files_in, matches, natural_order, special_file, split_glob
from jaxlm.data.readers import has_reader, tfds
from jaxlm.data.splits import ALL, HELD_OUT, TRAIN, UNNAMED, Splits, some_of
from jaxlm.errors import InputError, StorageError
from jaxlm.storage import full_path

log = logging.getLogger(__name__)

BUILTIN = "builtin"
HUB = "hf://"
TOKEN_FILE = re.compile(r"\.(bin|idx)$", re.IGNORECASE)

# Not in every install, or not the kind of code that anyone should learn from.
_NOT_BUILTIN = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}
# What lies about in a folder of data without being data. A glob can ask for the first two kinds.
_HIDDEN = re.compile(r"(^|/)\.")
_NOTICE = re.compile(r"(^|/)(README|LICEN[CS]E)(\.md|\.txt|\.rst)?$", re.IGNORECASE)
_CLUTTER = re.compile(r"(^|/)(__MACOSX/|(_SUCCESS|Thumbs\.db|desktop\.ini|dataset_infos?\.json)$)", re.IGNORECASE)
_MARKED_PARTITION = re.compile(rf"(^|/)({'|'.join(ROW_SWITCHES)})=(false|0|0\.0)/", re.IGNORECASE)
_SETTINGS = ("config.json", "dataset_dict.json")
_REPOSITORY = rf"{HUB}datasets/[^/]*/[^/#]*"
_HUB_WAITS = (1, 2, 4)  # seconds


class Listing(NamedTuple):
    files: list[File]
    row_split: str  # wanted of rows that name their own


class _Found(NamedTuple):
    files: Files
    pattern: str = ""  # if a glob found them
    matched: Collection[File] = ()  # by the glob itself, rather than in a folder that it matched


@dataclass(frozen=True)
class Lister:
    format: Format
    version: int  # `data.reader_version`
    held_out: bool  # whether the split to read is, unless a name asks for another, the one for validation

    def __call__(self, name: str) -> Listing:
        """Logs the files that it leaves out."""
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
        place, asked, found = _resolve(name)
        is_prepared = isinstance(found, _Found) and not found.pattern and tfds.MARKER in found.files
        if name.startswith(tfds.PREFIX) or is_prepared:
            return Listing(tfds.tfds_files(place, asked or TRAIN), ALL)
        if not found:
            raise InputError(f"no data file at {name}{_hub_hint(place)}")
        if isinstance(found, File):
            is_asked_for = not (asked or self.held_out) and splits.ends_in_held_out(found.name)  # as test.jsonl is
            listing = Listing([found], ALL if is_asked_for else self._row_split(asked))
        else:
            listing = self._split(place, found, asked)
        if not listing.files:
            raise InputError(f"no data file at {name}")
        if self.version == 1:
            return listing._replace(row_split=ALL)
        if unreadable := [file for file in listing.files if file.problem]:
            raise InputError(f"{unreadable[0].path} {unreadable[0].problem}")
        return listing

    def _row_split(self, asked: str) -> str:
        return asked or (HELD_OUT if self.held_out else TRAIN)

    def _split(self, place: str, found: _Found, asked: str) -> Listing:
        declared = Declared()
        if self.version > 1 and not found.pattern:
            declared, asked = declared_in(found.files, asked, place)
        source, prefix = (f"{place}#{declared.config}", "/") if declared.config else (place, "#")
        every = self._data_in(place, found)
        data = _within(declared.folder, every.items())
        groups: Splits = {split: matching(data, globs) for split, globs in declared.globs.items()}
        groups = groups or splits.splits_by_name(data)
        in_groups = {declared.folder + path for paths in groups.values() for path in paths}
        if outside := [path for path in every if path not in in_groups]:
            log.info(f"{source}: passed over {_counted(outside)} that none of its splits lists")
        if set(groups) <= {UNNAMED} or (not (asked or declared.globs) and splits.are_titles(groups)):
            self._warn_of_held_out(place, [] if asked else list(filter(splits.ends_in_held_out, data)))
            return Listing(list(data.values()), self._row_split(asked))

        taken = splits.asked_splits(groups, asked, source) if asked else splits.usual_splits(groups, self.held_out)
        if not asked and (self.version == 1 or (found.pattern and not taken)):
            taken = list(groups)
        if not taken:
            raise InputError(
                f"{source} has no train split; name one, as in {some_of(source + prefix + s for s in groups)}"
            )
        if empty := [split for split in taken if not groups[split]]:
            raise InputError(
                f"{source} has no data file for its split {empty[0]}: {some_of(declared.globs[empty[0]])}; "
                f"to read the files that it has, name them with a glob such as '{place.rstrip('/')}/*'"
            )
        read = {path for split in taken for path in groups[split]}
        if not asked:
            read |= {path for path, file in data.items() if file in found.matched}
            held_out = (path for split in filter(splits.is_held_out, groups) for path in groups[split])
            self._warn_of_held_out(place, [path for path in held_out if path in read])
        self._tell_of_splits(source + prefix, groups, read, is_asked=bool(asked))
        trains = splits.standard_name(self._row_split(asked)) == TRAIN
        return Listing([file for path, file in data.items() if path in read], TRAIN if trains else ALL)

    def _data_in(self, place: str, found: _Found) -> Files:
        """Without the files that are not data, and those of no known format."""
        is_new = self.version > 1
        wants_hidden = is_new and _HIDDEN.search(found.pattern)
        wants_notices = is_new and re.search(r"\w", posixpath.basename(found.pattern))  # *.md does, but not *
        leftovers = beside_shards(found.files) if is_new else set()
        data, strays, unknown = {}, [], []
        for path, file in found.files.items():
            is_matched = file in found.matched
            if (
                (_HIDDEN.search(path) and not (is_matched and wants_hidden))
                or (_NOTICE.search(path) and not (is_matched and wants_notices))
                or _CLUTTER.search(path)
                or (is_new and (path in leftovers or file.name in _SETTINGS))
            ):
                strays.append(path)
            elif is_matched or TOKEN_FILE.search(path) or has_reader(file, self.format, self.version):
                data[path] = file
            else:
                unknown.append(path)
        if strays:
            log.info(f"{place}: passed over {_counted(sorted(strays, key=lambda path: bool(_HIDDEN.search(path))))}")
        if unknown:
            log.warning(f"{place}: left out {_counted(unknown)} of no known format; set data.format to read them")
        if marked := list(filter(_MARKED_PARTITION.search, data)):
            log.warning(
                f"{place}: a folder's name is not read as a field, so the rows of {_counted(marked)} are not "
                "excluded; to leave them out, name the other folders"
            )
        return data

    def _warn_of_held_out(self, place: str, suspects: Sequence[str]) -> None:
        if suspects and not self.held_out:
            log.warning(f"{place}: training on {_counted(suspects)} named like a test or validation split")

    @staticmethod
    def _tell_of_splits(prefix: str, groups: Splits, read: Collection[str], is_asked: bool) -> None:
        left = {
            split: rest for split, paths in groups.items() if (rest := [path for path in paths if path not in read])
        }
        if lines := "".join(f"\n  {split or 'no split'}: {_counted(paths)}" for split, paths in left.items()):
            taken = some_of(split or "files of no split" for split in groups if split not in left)
            (log.info if is_asked else log.warning)(
                f"{prefix[:-1]} has splits. Reading {taken}, and leaving out{lines}\n"
                f"Name a split as {prefix}SPLIT, in data.valid too, or all as {prefix}{ALL}"
            )


def _resolve(name: str) -> tuple[str, str, File | _Found | None]:
    """The name up to its #, what follows that, and the files. A path may have a # of its own, and keeps it."""
    if name.startswith(tfds.PREFIX):
        return *name.partition("#")[::2], None
    found = None if re.match(f"{_REPOSITORY}#", name) else _find(name)
    if found or "#" not in name:
        return name, "", found
    place, _, asked = name.rpartition("#")
    return place, asked, _find(place) if place else None


def _find(place: str) -> File | _Found | None:
    """A path that exists is never taken for a pattern."""
    path = full_path(place)
    if file := file_at(path) or special_file(path):
        return file
    if files := files_in(path):
        return _Found(_within(f"{path.rstrip('/')}/", ((file.path, file) for file in files)))
    if not re.fullmatch(_REPOSITORY, path) and (file := file_at(f"{path}.idx")):
        return file  # Megatron names a pair by what its two names share
    folder, pattern = split_glob(path)
    found = matches(folder, pattern) if pattern else []
    matched = {match for match in found if isinstance(match, File)}
    inside = itertools.chain.from_iterable(files_in(match) for match in found if isinstance(match, str))
    files = natural_order([*matched, *inside])
    return _Found(_within(f"{folder}/", ((file.path, file) for file in files)), pattern, matched) if files else None


def _within(folder: str, files: Iterable[tuple[str, File]]) -> Files:
    return {path.removeprefix(folder): file for path, file in files if path.startswith(folder)}


def _hub_hint(place: str) -> str:
    if place.startswith(f"{HUB}datasets/"):
        return "; for a private data set, run `hf auth login`"
    if re.fullmatch(rf"({HUB})?\w[\w.-]*/[\w.-]+", place) and not os.path.exists(place.partition("/")[0]):
        return f"; a data set on the Hub is {HUB}datasets/{place.removeprefix(HUB)}"
    return ""


def _counted(paths: Sequence[str]) -> str:
    return f"{len(paths):,} {'file' if len(paths) == 1 else 'files'} ({some_of(paths)})"


def _standard_library() -> list[File]:
    paths = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _NOT_BUILTIN
        paths += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return natural_order(filter(None, map(file_at, paths)))
