"""What the name of a source stands for: files of text, or files of tokens."""

import itertools
import logging
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxlm.config.data import TEXT_FIELDS, listed
from jaxlm.data import tfds
from jaxlm.data.documents import EMPTY, Document, blocks_of, to_document
from jaxlm.data.files import File, OnRead, fetch_all, file_at, files_in, matches, natural_order
from jaxlm.data.readers import BadRow, has_reader, read_records
from jaxlm.data.store import TokenStore
from jaxlm.data.token_file import open_token_file
from jaxlm.errors import InputError
from jaxlm.storage import full_path, is_remote

log = logging.getLogger(__name__)

BUILTIN = "builtin"
# Not in every install, or not the kind of code that anyone should learn from.
_NOT_BUILTIN = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}
# What lies about in a folder of data without being data.
_STRAY = re.compile(
    r"/(\.|__MACOSX/)|/((README|LICEN[CS]E)(\.md|\.txt|\.rst)?|_SUCCESS|Thumbs\.db|desktop\.ini|dataset_infos?\.json)$",
    re.IGNORECASE,
)
_TOKEN_FILE = re.compile(r"\.(bin|idx)$", re.IGNORECASE)
_ROWS_PROBED = 1000


@dataclass(frozen=True)
class TextSource:
    name: str
    files: Sequence[File]
    fields: Sequence[str]
    skips_bad_rows: bool

    def rows(self, files: Iterable[File], on_read: OnRead | None = None) -> Iterator[Document | BadRow]:
        """The documents of some of the files, and the rows that are left out. Stops at one that may not be."""
        for file in files:
            for record in read_records(file, self.fields, on_read):
                row = record if isinstance(record, BadRow) else to_document(record, self.fields)
                if isinstance(row, BadRow) and row.cause != EMPTY and not self.skips_bad_rows:
                    raise InputError(f"{row}\n`jaxlm prepare --check` lists all bad rows; data.bad_rows can skip them")
                yield row

    def documents(self) -> Iterator[str]:
        """Each document, whole."""
        return ("".join(blocks_of(row)) for row in self.rows(self.files) if not isinstance(row, BadRow))


@dataclass(frozen=True)
class TokenSource:
    """Megatron's `.bin` and `.idx` files, which are read where they are."""

    name: str
    files: Sequence[File]  # in pairs

    def open(self, vocab_size: int) -> TokenStore:
        pairs = zip(self.files[::2], self.files[1::2], strict=True)
        return TokenStore(fetch_all(lambda pair: open_token_file(*pair), pairs, is_remote(self.name)), vocab_size)


Source = TextSource | TokenSource


def find_source(name: str, text_field: str | Sequence[str] = TEXT_FIELDS, skips_bad_rows: bool = False) -> Source:
    """Finds the files, and reads no more than shows that they hold something."""
    source = locate_source(name, text_field, skips_bad_rows)
    if isinstance(source, TextSource):
        left_out = []
        for row in source.rows(source.files):
            if not isinstance(row, BadRow):
                return source
            left_out += [row] if row.cause != EMPTY else []
            if len(left_out) == _ROWS_PROBED:
                break
        raise InputError(f"{left_out[0]}\n{name} starts with nothing but bad rows" if left_out else f"{name} is empty")
    return source


def locate_source(name: str, text_field: str | Sequence[str], skips_bad_rows: bool) -> Source:
    """`find_source`, without a look inside the files."""
    try:
        files = _files_named(name)
    except FileNotFoundError as error:
        raise InputError(f"no data at {error.filename or name}") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename or name}: {error.strerror}") from None
    if not files:
        raise InputError(f"no data file at {name}")
    text = [file for file in files if not _TOKEN_FILE.search(file.name)]
    if len(text) == len(files):
        return TextSource(name, files, listed(text_field), skips_bad_rows)
    if text:
        raise InputError(f"{name} holds both token files and text, such as {text[0].name}; choose with a glob")
    return TokenSource(name, _in_pairs(files))


def _files_named(name: str) -> list[File]:
    if name == BUILTIN:
        return _standard_library()
    dataset, _, split = name.partition("#")
    if name.startswith(tfds.PREFIX) or file_at(f"{full_path(dataset)}/{tfds.MARKER}"):
        return tfds.tfds_files(dataset, split or "train")
    path = full_path(name)
    if file := file_at(path):
        return [file]
    if files := files_in(path):
        return _data_in(path, files)
    if file := file_at(f"{path}.idx"):  # Megatron names a pair by what its two names share
        return [file]
    fixed = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    found = (_data_in(match, files_in(match)) if isinstance(match, str) else [match] for match in matches(path))
    return natural_order(_without_strays(fixed, itertools.chain.from_iterable(found)))


def _data_in(folder: str, files: Iterable[File]) -> list[File]:
    files = _without_strays(folder, files)
    data = [file for file in files if has_reader(file) or _TOKEN_FILE.search(file.name)]
    if unread := natural_order(set(files) - set(data)):
        log.warning(
            f"{len(unread):,} files of no known format in {folder} are not read, such as {unread[0].name}; "
            "a glob that matches them reads them as plain text"
        )
    return data


def _without_strays(folder: str, files: Iterable[File]) -> list[File]:
    return [file for file in files if not _STRAY.search(file.path.removeprefix(folder))]


def _in_pairs(files: Sequence[File]) -> list[File]:
    """A `.bin` and then its `.idx`, for each of either."""
    known, pairs = {(file.path[:-4], file.path[-4:].lower()): file for file in files}, []
    for stem, extension in itertools.product(dict.fromkeys(stem for stem, _ in known), [".bin", ".idx"]):
        file = known.get((stem, extension)) or file_at(stem + extension) or file_at(stem + extension.upper())
        if file is None:
            raise InputError(f"{stem}{extension} is missing: token files come as a .bin with its .idx")
        pairs.append(file)
    return pairs


def _standard_library() -> list[File]:
    paths = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - _NOT_BUILTIN
        paths += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return natural_order(filter(None, map(file_at, paths)))
