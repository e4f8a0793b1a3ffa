"""Finding a dataset's train, validation and test splits, by the rules of Hugging Face's `datasets`.

A folder may declare its splits, in a README or in the files of `save_to_disk`. Otherwise the file names decide.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from jaxlm.data.files import File
from jaxlm.data.records import first_line
from jaxlm.errors import InputError, did_you_mean

TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"
HELD_OUT = "held out"  # any split but the training one
UNNAMED = ""  # the split of a file whose name has no keyword

Files = Mapping[str, File]  # by their paths within the dataset's folder
Splits = Mapping[str, list[str]]  # each split's paths within the dataset's folder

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


# Choosing the splits to read


def default_splits(splits: Splits, held_out: bool) -> list[str]:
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


def asked_splits(splits: Splits, asked: str, source: str) -> list[str]:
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
    return wanted == ALL or standard_name(row_split or TRAIN) in map(standard_name, wanted.split("+"))


def some_of(names: Iterable[str], shown: int = 5) -> str:
    """The first few names, for a message."""
    every = list(names)
    return ", ".join(every[:shown]) + (f" and {len(every) - shown:,} more" if len(every) > shown else "")


def _find_split(splits: Splits, word: str) -> str | None:
    """The split with this name or a synonym of it."""
    alike = (split for split in splits if standard_name(split) == standard_name(word))
    return word if word in splits else next(alike, None)


# Splits from file names


def splits_by_name(paths: Collection[str]) -> Splits:
    names = list(map(posixpath.basename, paths))
    of_file = list(map(split_in, names))
    shards = [standard_name(match[1]) if (match := _SHARD.match(name)) else UNNAMED for name in names]
    if TRAIN in shards:  # beside train-00000-of-00001, any word in that place names a split
        of_file = [shard or split for shard, split in zip(shards, of_file, strict=True)]
    of_folder = [next(filter(None, map(split_in, path.split("/")[:-1])), UNNAMED) for path in paths]
    # Folders decide, but not one such as training_data/ that holds train.csv and test.csv.
    files_decide = _is_divided(of_file) and len(set(of_folder) - {UNNAMED}) < 2
    splits: dict[str, list[str]] = {}
    for path, file, folder in zip(paths, of_file, of_folder, strict=True):
        splits.setdefault((file or folder) if files_decide else (folder or file), []).append(path)
    return splits


def standard_name(split: str) -> str:
    """`validation` for `dev`, and so on."""
    return _KEYWORDS.get(split.lower(), split)


def split_in(name: str) -> str:
    """The split of the last keyword in a name such as `fineweb_val_000.bin`."""
    return next((_KEYWORDS[word] for word in reversed(_words(name)) if word in _KEYWORDS), UNNAMED)


def is_held_out(name: str) -> bool:
    return split_in(name) in (VALIDATION, TEST)


def ends_in_held_out(path: str) -> bool:
    """True for `test/a.txt` and `wiki.valid.txt`, but not for `test-driven-design.md`."""
    return any(map(is_held_out, _final_splits(path)))


def are_accidental(splits: Splits) -> bool:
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


class DeclaredSplits(NamedTuple):
    config: str = ""
    folder: str = ""  # holds the config's files, and ends in a slash
    globs: Mapping[str, list[str]] = {}  # for each split; if empty, the file names decide


def declared_in(files: Files, asked: str, source: str) -> tuple[DeclaredSplits, str]:
    """Returns the declared splits and the split part of `asked`, which is CONFIG/SPLIT, either of them or empty."""
    if index := files.get("dataset_dict.json"):
        return DeclaredSplits(globs={split: [f"{split}/*"] for split in _names_in(index, "splits")}), asked
    readme = files.get("README.md")
    if not (readme and (configs := _configs_in(readme))):
        return DeclaredSplits(), asked
    name, split = (asked, "") if asked in configs else asked.rpartition("/")[::2]
    defaults = (name for name, each in configs.items() if each.get("default") or name == "default" or len(configs) == 1)
    if (name := name or next(defaults, "")) not in configs:
        problem = f"no config {name!r}" if name else "several configs"
        choices = f"; add #CONFIG or #CONFIG/SPLIT, with one of {some_of(configs, 20)}"
        raise InputError(f"{source} has {problem}{did_you_mean(name or asked, configs) or choices}")
    folder = posixpath.normpath(f"/{configs[name].get('data_dir') or ''}").strip("/")
    return DeclaredSplits(
        name, folder and f"{folder}/", _globs_in(readme, configs[name].get("data_files") or [])
    ), split


def matching(paths: Collection[str], globs: Collection[str]) -> list[str]:
    from fsspec.utils import glob_translate

    # Older datasets have **.csv and train**, which fsspec now refuses.
    plain = (re.sub(r"\*\*(?=[^/])", "**/*", re.sub(r"(?<=[^/])\*\*+", "*", posixpath.normpath(g))) for g in globs)
    return list(filter(re.compile("|".join(map(glob_translate, plain)) or "$^").match, paths))


def beside_shards(files: Files) -> set[str]:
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
        cause = "each needs a config_name" if isinstance(error, KeyError | TypeError) else first_line(error)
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
