"""From a source's name to its files: one file, the matches of a glob, or one split of a folder or Hub dataset.

Splits follow the rules of Hugging Face's `datasets`. A folder may declare them, in a README or in the files of
`save_to_disk`. Otherwise the file names decide.
"""

import json
import logging
import os
import posixpath
import re
import sysconfig
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.config.columns import ROW_SWITCHES
from jaxlm.config.sections import Format
from jaxlm.data.files import File, file_at, files_in, glob_matches, natural_order, split_glob
from jaxlm.data.readers import TFDS_MARKER, TFDS_PREFIX, has_reader, tfds_files
from jaxlm.errors import InputError, StorageError, did_you_mean, in_a_line
from jaxlm.storage import full_path

log = logging.getLogger(__name__)

BUILTIN = "builtin"
HUB = "hf://"
TOKEN_FILE = re.compile(r"\.(bin|idx)$", re.IGNORECASE)
TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"
HELD_OUT = "held out"  # any split but the training one
UNNAMED = ""  # the split of a file whose name has no keyword

Files = Mapping[str, File]  # by their paths within the dataset's folder
Splits = Mapping[str, list[str]]  # each split's paths within the dataset's folder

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
_NAMES = {
    TRAIN: ["train", "training"],
    VALIDATION: ["validation", "validate", "valid", "val", "dev"],
    TEST: ["test", "testing", "eval", "evaluation", "holdout", "heldout"],
}
_KEYWORDS = {name + end: split for split, names in _NAMES.items() for name in names for end in ("", "set", "data")}
_WORD = re.compile(r"[^\W\d_]+")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_ROWS_OR_TOKENS = re.compile(r"\.(jsonl?|ndjson|jl|[ct]sv|parquet|arrow|bin|idx)\b", re.IGNORECASE)
_METADATA_LIMIT = 2**24  # bytes


class _Found(NamedTuple):
    files: Files
    pattern: str = ""  # if a glob found them
    matched: Collection[File] = ()  # by the glob itself, rather than in a folder that it matched


def list_files(name: str, format: Format, version: int, held_out: bool) -> tuple[list[File], str]:
    """Returns the files of a source, and the split to keep of rows that have a `split` field. Logs what it skips.

    Unless `name` asks for a split, it is the training split, or with `held_out` the validation split.
    """
    if name == BUILTIN:
        return _standard_library(), ALL
    try:
        # The Hub's client retries its downloads, but not its look-up of the repository.
        for wait in _HUB_WAITS if name.startswith(HUB) else ():
            try:
                return _list_files(name, format, version, held_out)
            except StorageError:
                time.sleep(wait)
        return _list_files(name, format, version, held_out)
    except FileNotFoundError as error:
        raise InputError(f"no data at {error.filename or name}") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename or name}: {error.strerror}") from None


def _list_files(name: str, format: Format, version: int, held_out: bool) -> tuple[list[File], str]:
    location, asked, found = _resolve(name)
    if name.startswith(TFDS_PREFIX) or (isinstance(found, _Found) and not found.pattern and TFDS_MARKER in found.files):
        return tfds_files(location, asked or TRAIN), ALL
    if not found:
        raise InputError(f"no data file at {name}{_hub_hint(location)}")
    if isinstance(found, File):
        training_split = ALL if _ends_in_held_out(found.name) else TRAIN  # naming test.jsonl asks for its test rows
        files, row_split = [found], asked or (HELD_OUT if held_out else training_split)
    else:
        files, row_split = _split_of(location, found, asked, format, version, held_out)
    if not files:
        raise InputError(f"no data file at {name}")
    if version == 1:
        return files, ALL
    for file in files:
        file.require_readable()
    return files, row_split


def _split_of(
    location: str, found: _Found, asked: str, format: Format, version: int, held_out: bool
) -> tuple[list[File], str]:
    """Like `list_files`, for a folder or a glob."""
    may_declare = version > 1 and not found.pattern
    asked, config, folder, globs = _declared_in(found.files, asked, location) if may_declare else _Declared(asked)
    source, prefix = (f"{location}#{config}", f"{location}#{config}/") if config else (location, f"{location}#")
    every = _data_in(location, found, format, version)
    data = {path.removeprefix(folder): file for path, file in every.items() if path.startswith(folder)}
    splits = {split: _matching(data, patterns) for split, patterns in globs.items()} or _splits_by_name(data)
    in_splits = {folder + path for paths in splits.values() for path in paths}
    if outside := [path for path in every if path not in in_splits]:
        log.info(f"{source}: skipped {_counted(outside)} listed in none of its splits")

    row_split = asked or (HELD_OUT if held_out else TRAIN)
    if set(splits) <= {UNNAMED} or (not (asked or globs) and _are_accidental(splits)):
        read, suspects = set(data), list(filter(_ends_in_held_out, data))
    else:
        taken = _asked_splits(splits, asked, source) if asked else _default_splits(splits, held_out)
        if not asked and (version == 1 or (found.pattern and not taken)):
            taken = list(splits)
        if not taken:
            choices = some_of(prefix + split for split in splits)
            raise InputError(f"{source} has no train split; choose a split, as in {choices}")
        if empty := [split for split in taken if not splits[split]]:
            raise InputError(
                f"{source} has no data file for its split {empty[0]}: {some_of(globs[empty[0]])}; "
                f"to read the files that it has, name them with a glob such as '{location.rstrip('/')}/*'"
            )
        read = {path for split in taken for path in splits[split]}
        read |= {path for path, file in data.items() if file in found.matched and not asked}
        suspects = [path for split in filter(is_held_out, splits) for path in splits[split] if path in read]
        row_split = TRAIN if _standard_name(row_split) == TRAIN else ALL
    if suspects and not (asked or held_out):
        log.warning(f"{location}: training on {_counted(suspects)} named like a test or validation split")
    _log_skipped_splits(prefix, splits, read, logging.INFO if asked else logging.WARNING)
    return [file for path, file in data.items() if path in read], row_split


def _log_skipped_splits(prefix: str, splits: Splits, read: Collection[str], level: int) -> None:
    skipped = {split: rest for split, paths in splits.items() if (rest := [path for path in paths if path not in read])}
    if lines := "".join(f"\n  {split or 'no split'}: {_counted(paths)}" for split, paths in skipped.items()):
        taken = some_of(split or "files of no split" for split in splits if split not in skipped)
        fix = f"Choose a split with {prefix}SPLIT, which works in data.valid too, or read all with {prefix}{ALL}"
        log.log(level, f"{prefix[:-1]} has splits. Reading {taken}, and skipping{lines}\n{fix}")


def _data_in(location: str, found: _Found, format: Format, version: int) -> Files:
    """Drops the files that are not data, and those of unknown format."""
    is_new = version > 1
    wants_hidden = is_new and _HIDDEN.search(found.pattern)
    wants_notices = is_new and re.search(r"\w", posixpath.basename(found.pattern))  # *.md does, but not *
    leftovers = _beside_shards(found.files) if is_new else set()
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
        elif is_matched or TOKEN_FILE.search(path) or has_reader(file, format, version):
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
    path = full_path(location, is_data=True)
    if file := file_at(path):
        return file
    if files := files_in(path):
        return _Found(_by_relative_path(files, path.rstrip("/")))
    if not re.fullmatch(_REPOSITORY, path) and (file := file_at(f"{path}.idx")):
        return file  # Megatron names a `.bin` and its `.idx` by their common prefix
    folder, pattern = split_glob(path)
    found = glob_matches(folder, pattern) if pattern else []
    matched = {match for match in found if isinstance(match, File)}
    files = natural_order([*matched, *(file for match in found if isinstance(match, str) for file in files_in(match))])
    return _Found(_by_relative_path(files, folder), pattern, matched) if files else None


def _by_relative_path(files: Iterable[File], folder: str) -> Files:
    return {file.path.removeprefix(f"{folder}/"): file for file in files if file.path.startswith(f"{folder}/")}


def _hub_hint(location: str) -> str:
    if location.startswith(f"{HUB}datasets/"):
        return "; for a private dataset, run `hf auth login`"
    if re.fullmatch(rf"({HUB})?\w[\w.-]*/[\w.-]+", location) and not os.path.exists(location.partition("/")[0]):
        return f"; a dataset on the Hub is {HUB}datasets/{location.removeprefix(HUB)}"
    return ""


def some_of(names: Iterable[str], shown: int = 5) -> str:
    """The first few names, for a message."""
    every = list(names)
    return ", ".join(every[:shown]) + (f" and {len(every) - shown:,} more" if len(every) > shown else "")


def _counted(paths: Sequence[str]) -> str:
    return f"{len(paths):,} {'file' if len(paths) == 1 else 'files'} ({some_of(paths)})"


def _standard_library() -> list[File]:
    paths = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _NOT_BUILTIN
        paths += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return natural_order(file for path in paths if os.path.isfile(path) and (file := file_at(path)))


# Choosing the splits to read


def _default_splits(splits: Splits, held_out: bool) -> list[str]:
    """The splits to read when the source names none. The result is empty if there is nothing to train on."""
    train = _find_split(splits, TRAIN)
    others = [split for split in splits if split not in (train, UNNAMED)]
    if not others:
        return list(splits)
    if held_out:
        return [first] if (first := _find_split(splits, VALIDATION) or _find_split(splits, TEST)) else others
    # Beside a training split, a file with no split is likely metadata or a copy of all splits, unless 90% have none.
    if train and len(splits.get(UNNAMED, ())) < 0.9 * sum(map(len, splits.values())):
        return [train]
    if len(splits) == 1 and not is_held_out(others[0]):
        return others
    return [split for split in splits if split not in others]


def _asked_splits(splits: Splits, asked: str, source: str) -> list[str]:
    """`asked` is a split, several joined by `+`, or `all`."""
    if asked == ALL:
        return list(splits)
    taken = [_find_split(splits, word) or (UNNAMED if word == TRAIN else word) for word in asked.split("+")]
    if missing := [split or TRAIN for split in taken if split not in splits]:
        raise InputError(f"{source} has no split {missing[0]!r}, only {some_of(filter(None, splits), 20)}")
    return taken


def is_row_in(row_split: str, wanted: str) -> bool:
    """Whether to read a row whose `split` field is `row_split`, which is empty if it has none."""
    if wanted == TRAIN:
        return not (row_split and is_held_out(row_split))
    if wanted == HELD_OUT:
        return not row_split or split_in(row_split) != TRAIN
    return wanted == ALL or _standard_name(row_split or TRAIN) in map(_standard_name, wanted.split("+"))


def _find_split(splits: Splits, word: str) -> str | None:
    """The split with this name or a synonym of it."""
    alike = (split for split in splits if _standard_name(split) == _standard_name(word))
    return word if word in splits else next(alike, None)


# Splits from file names


def _splits_by_name(paths: Collection[str]) -> Splits:
    names = list(map(posixpath.basename, paths))
    of_file = list(map(split_in, names))
    shards = [_standard_name(match[1]) if (match := _SHARD.match(name)) else UNNAMED for name in names]
    if TRAIN in shards:  # beside train-00000-of-00001, any word in that place names a split
        of_file = [shard or split for shard, split in zip(shards, of_file, strict=True)]
    of_folder = [next(filter(None, map(split_in, path.split("/")[:-1])), UNNAMED) for path in paths]
    # Folders decide, but not one such as training_data/ that holds train.csv and test.csv.
    files_decide = _is_divided(of_file) and len(set(of_folder) - {UNNAMED}) < 2
    splits: dict[str, list[str]] = {}
    for path, file, folder in zip(paths, of_file, of_folder, strict=True):
        splits.setdefault((file or folder) if files_decide else (folder or file), []).append(path)
    return splits


def _standard_name(split: str) -> str:
    """`validation` for `dev`, and so on."""
    return _KEYWORDS.get(split.lower(), split)


def split_in(name: str) -> str:
    """The split of the last keyword in a name such as `fineweb_val_000.bin`."""
    return next((_KEYWORDS[word] for word in reversed(_words(name)) if word in _KEYWORDS), UNNAMED)


def is_held_out(name: str) -> bool:
    return split_in(name) in (VALIDATION, TEST)


def _ends_in_held_out(path: str) -> bool:
    """True for `test/a.txt` and `wiki.valid.txt`, but not for `test-driven-design.md`."""
    return any(map(is_held_out, _final_splits(path)))


def _are_accidental(splits: Splits) -> bool:
    """Whether the keywords are accidental, as in `test-driven-design.md`. For plain text, most names must have one."""
    named = [path for split, paths in splits.items() if split for path in paths]
    if any(map(_ROWS_OR_TOKENS.search, named)):
        return False
    if not (_is_divided(splits) and len(named) > len(splits.get(UNNAMED, ()))):
        return True
    # Nor is training-notes.md a split, unless it has a counterpart, as train_en.txt has in test_en.txt.
    rests = [{frozenset(_words(path)).difference(_KEYWORDS) for path in splits[split]} for split in splits if split]
    has_counterpart = len(set().union(*rests)) < sum(map(len, rests))
    return not (has_counterpart or any(TRAIN in _final_splits(path) for path in splits[TRAIN]))


def _is_divided(splits: Iterable[str]) -> bool:
    """Whether there is a training split and another."""
    return set(splits) - {UNNAMED} > {TRAIN}


def _words(name: str) -> list[str]:
    return _WORD.findall(re.sub(r"(?<=h[eo]ld)[-_ ](?=out)", "", name.lower()))


def _final_splits(path: str) -> set[str]:
    """The split of the last word of each component of a path."""
    names = re.sub(r"(-of-\d+)?\.\w+$", "", path).split("/")
    return {split_in(word) for name in names for word in _words(name)[-1:]}


# Splits that a folder declares


class _Declared(NamedTuple):
    asked: str  # the split in the source's name, without the config
    config: str = ""
    folder: str = ""  # holds the config's files, and ends in a slash
    globs: Mapping[str, list[str]] = {}  # for each split; if empty, the file names decide


def _declared_in(files: Files, asked: str, source: str) -> _Declared:
    """`asked` is CONFIG/SPLIT, either of them, or empty."""
    if index := files.get("dataset_dict.json"):
        return _Declared(asked, globs={split: [f"{split}/*"] for split in _names_in(index, "splits")})
    readme = files.get("README.md")
    if not (readme and (configs := _configs_in(readme))):
        return _Declared(asked)
    name, split = (asked, "") if asked in configs else asked.rpartition("/")[::2]
    defaults = (name for name, each in configs.items() if each.get("default") or name == "default" or len(configs) == 1)
    if (name := name or next(defaults, "")) not in configs:
        problem = f"no config {name!r}" if name else "several configs"
        choices = f"; add #CONFIG or #CONFIG/SPLIT, with one of {some_of(configs, 20)}"
        raise InputError(f"{source} has {problem}{did_you_mean(name or asked, configs) or choices}")
    folder = posixpath.normpath(f"/{configs[name].get('data_dir') or ''}").strip("/")
    return _Declared(split, name, folder and f"{folder}/", _globs_in(readme, configs[name].get("data_files") or []))


def _matching(paths: Collection[str], globs: Collection[str]) -> list[str]:
    from fsspec.utils import glob_translate

    # Older datasets have **.csv and train**, which fsspec now refuses.
    plain = (re.sub(r"\*\*(?=[^/])", "**/*", re.sub(r"(?<=[^/])\*\*+", "*", posixpath.normpath(g))) for g in globs)
    return list(filter(re.compile("|".join(map(glob_translate, plain)) or "$^").match, paths))


def _beside_shards(files: Files) -> set[str]:
    """The files of a `save_to_disk` folder that are not its shards, such as the `.arrow` files of `Dataset.map`."""
    folders, shards = set(), set()
    for path, file in files.items():
        if file.name == "state.json" and f"{(folder := path.removesuffix(file.name))}dataset_info.json" in files:
            folders.add(folder)
            for name in _names_in(file, "_data_files", "filename"):
                if folder + name not in files:
                    raise InputError(f"{file.path} lists {name}, which is missing; copy or save the dataset again")
                shards.add(folder + name)
    return {path for path, file in files.items() if path.removesuffix(file.name) in folders} - shards


def _configs_in(readme: File) -> dict[str, Mapping[str, Any]]:
    if not re.match(r"\s*---[ \t]*\n((?!---).*\n)*?configs\s*:", text := _text_in(readme)):
        return {}
    from huggingface_hub import DatasetCard

    try:
        configs = DatasetCard(text).data.get("configs") or ()
        # Older datasets list only names, which say nothing of the files.
        return {str(config["config_name"]): config for config in configs if not isinstance(config, str)}
    except Exception as error:  # YAML's own, or that of a value of another shape
        cause = "each needs a config_name" if isinstance(error, KeyError | TypeError) else in_a_line(error)
        raise InputError(f"{readme.path}: cannot read the `configs` at its top: {cause}") from None


def _globs_in(readme: File, data_files: Any) -> dict[str, list[str]]:
    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    globs: dict[str, list[str]] = {}
    for entry in as_list(data_files):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else (TRAIN, entry)
        if not all(isinstance(each, str) for each in [split, *as_list(paths)]):
            raise InputError(f"{readme.path}: data_files must list paths, or a `split` and a `path` for each split")
        globs.setdefault(str(split), []).extend(as_list(paths))
    return globs


def _names_in(file: File, key: str, inner: str = "") -> list[str]:
    try:
        return [str(item[inner] if inner else item) for item in json.loads(_text_in(file))[key]]
    except (ValueError, RecursionError, KeyError, TypeError):
        raise InputError(f"{file.path} is damaged; copy or save the dataset again") from None


def _text_in(file: File) -> str:
    with file.open() as stream:
        return stream.read(min(file.size, _METADATA_LIMIT)).decode("utf-8-sig", "replace").replace("\r\n", "\n")
