"""Preparing a config's data: find and check its sources, choose a tokenizer, and tokenize on one process or many."""

import collections
import contextlib
import functools
import hashlib
import logging
import os
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxlm import storage
from jaxlm.config import Config, DataConfig
from jaxlm.config.columns import IGNORE, renaming
from jaxlm.config.fields import override
from jaxlm.config.sections import default_cache_dir, listed
from jaxlm.data.cache import Cache, Shard, Tokenized
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.masking import Masker
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.encoding import length_problem, no_assistant_row, split_document
from jaxlm.data.listing import HUB, TRAIN, is_held_out, split_in
from jaxlm.data.new_tokens import with_tokens
from jaxlm.data.post_training import ExampleSource, as_examples
from jaxlm.data.pretokenized import TokenSource
from jaxlm.data.records import BadRow, LongText
from jaxlm.data.sources import ChatSource, ReadStats, RecordSource, Source, TextSource, find_source, unused_renames
from jaxlm.data.tokenizer import ByteTokenizer, Tokenizer, open_tokenizer
from jaxlm.errors import DamageError, InputError, StorageError, refuse
from jaxlm.storage import full_path, is_remote

log = logging.getLogger(__name__)

TRAINED_VOCAB_SIZE = 8192
_HELD_OUT_SUFFIX = " (held out)"


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    valid: list[Source]
    offline: bool = False  # the Hub was down, so the lists of files came from the cache

    @property
    def size(self) -> int:
        """Bytes of training data. A resumed run compares this before it spends time on tokenizing."""
        return sum(file.size for source in self.train for file in source.files)

    @property
    def has_conversations(self) -> bool:
        return any(isinstance(source, ChatSource) for source in self.train + self.valid)


class ProcessGroup(NamedTuple):
    """The processes that open a dataset together."""

    shard: Shard  # this process's rank, and the number of processes
    all_gather_object: Callable[[Any], list[Any]]

    @contextlib.contextmanager
    def barrier(self) -> Iterator[None]:
        """Waits for all processes at the end of the block. If the block fails on one, all raise that error."""
        failure = None
        try:
            yield
        except (InputError, StorageError, OSError) as error:
            failure = "InputError" if isinstance(error, InputError) else type(error).__name__, str(error)
        for kind, message in filter(None, self.all_gather_object(failure)):
            raise {"InputError": InputError, "DamageError": DamageError}.get(kind, StorageError)(message)


def find_sources(config: Config) -> Sources:
    """Lists the files of `data.train` and `data.valid`, and checks their first rows. Writes nothing."""
    data, read_as = config.data, functools.partial(as_examples, config)
    problems: list[str] = []
    offline: list[str] = []

    def find(field: str, names: str | tuple[str, ...], held_out: bool) -> Iterator[Source]:
        settings = data.text_field, data.bad_rows == "skip", data.rename, data.format, data.version
        for name in listed(names):
            try:
                yield find_source(name, *settings, held_out, read_as=read_as)
            except InputError as error:
                problems.append(f"{field}: {error}")
            except StorageError as error:
                if not (name.startswith(HUB) and (saved := Cache(data).saved_listing(name, held_out))):
                    raise
                log.warning(f"{error}\nUsing the cached tokens of {name}, which may be out of date")
                offline.append(name)
                yield read_as(saved)

    train, valid = list(find("data.train", data.train, False)), list(find("data.valid", data.valid, True))
    sources = Sources(train, _with_distinct_names(valid, train), bool(offline))
    refuse(problems or (() if offline else unused_renames("data.rename", train + valid)))
    if set(renaming(data.rename).values()) - {IGNORE} and not sources.has_conversations:
        log.warning("data.rename applies to conversations, but every source was read as plain text")
    _warn_of_leaks(sources)
    return sources


def choose_tokenizer(config: Config, sources: Sources, fallback: Tokenizer | None = None) -> Tokenizer:
    """Returns `data.tokenizer` if it is set, or else `fallback`, or else a tokenizer trained on the data."""
    data, vocab_size = config.data, config.model.vocab_size
    tokenizer = open_tokenizer(data.tokenizer, data.version) if data.tokenizer else fallback
    tokenizer = tokenizer or Cache(data).trained_tokenizer(sources.train, vocab_size or TRAINED_VOCAB_SIZE)
    tokenizer = with_tokens(tokenizer, data.add_tokens)
    if (vocab_size or tokenizer.vocab_size) < tokenizer.vocab_size:
        fix = "use the tokenizer of init_from" if config.init_from else f"add --model.vocab_size {tokenizer.vocab_size}"
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, more than the {vocab_size:,} rows "
            f"of the embedding table; {fix}"
        )
    # Pairs and prompts may be plain text, so only a row that needs a template complains if there is none.
    takes_text = isinstance(sources.train[0], ExampleSource) and not tokenizer.chat_template
    is_chat = data.chat_template or (sources.has_conversations and not takes_text)
    return for_chat(tokenizer, data.chat_template, data.version) if is_chat else tokenizer


def tokenize_sources(
    config: Config, sources: Sources, fallback: Tokenizer | None, processes: ProcessGroup | None
) -> tuple[Tokenizer, dict[str, Tokenized]]:
    """Returns the tokenizer and each source's tokens, by name. Tokenizes only what the cache lacks."""
    every, local_cache = sources.train + sources.valid, Cache(config.data)
    is_first = not processes or processes.shard.number == 0
    if processes and processes.shard.total > 1:
        config = _with_shared_cache(config, sources, processes)
        with processes.barrier():  # the first process trains the tokenizer, if need be
            chosen = choose_tokenizer(config, sources, fallback) if is_first else None
        with processes.barrier():
            cache, tokenizer = Cache(config.data), chosen or choose_tokenizer(config, sources, fallback)
            cache.prepare(every, tokenizer, processes.shard)
        with processes.barrier():
            if is_first:
                cache.finish(every, tokenizer)
    else:
        cache, tokenizer = local_cache, choose_tokenizer(config, sources, fallback)
    tokenized = {source.name: cache.tokenized(source, tokenizer) for source in every}
    if is_first or not is_remote(local_cache.folder):  # one writer to a bucket
        _save_hub_listings(sources, local_cache)
    for name, (store, _, stats) in tokenized.items():
        if not len(store):
            causes = (f"\n  {stats.summary(kind)}, such as {stats.examples[kind][0]}" for kind in stats.rows)
            raise InputError(f"{name} has no tokens to train on or to score:{''.join(causes)}")
        stats.warn(name)
    return tokenizer, tokenized


def data_problems(config: Config, tokenizer: Tokenizer | None, vocab_size: int) -> Iterator[str]:
    """Yields every problem in the data, for `jaxlm prepare --check`. Token files may hold ids below `vocab_size`.

    If the tokenizer is still to be trained, the byte tokenizer stands in for it, and lengths are not checked.
    """
    data, read_as = config.data, functools.partial(as_examples, config)
    sources: list[Source] = []
    named = [(name, False) for name in listed(data.train)] + [(name, True) for name in listed(data.valid)]
    for name, held_out in named:
        try:
            settings = data.text_field, True, data.rename, data.format, data.version
            source = find_source(name, *settings, held_out, needs_good_row=False, read_as=read_as)
            is_repeated = any((name, source.files) == (earlier.name, earlier.files) for earlier in sources)
            if is_repeated and (isinstance(source, TokenSource) or not source.names_splits(source.files[0])):
                continue
            sources.append(source)
            if isinstance(source, TokenSource):
                source.check_indexes()
                count = sum(1 for _ in source.open(vocab_size, tokenizer or ByteTokenizer()).spans())
            elif isinstance(source, ExampleSource):
                count = yield from _example_problems(source, tokenizer, data)
            else:
                count = yield from _row_problems(source, tokenizer, data)
            if not count:
                yield f"{name} has no documents"
        except InputError as error:
            yield str(error)
    yield from unused_renames("data.rename", sources)


def _row_problems(
    source: TextSource | ChatSource, tokenizer: Tokenizer | None, data: DataConfig
) -> Generator[str, None, int]:
    """Yields each bad row, and warns of the others that do not train in full. Returns the number that train."""
    knows_lengths, tokenizer = tokenizer is not None, with_tokens(tokenizer or ByteTokenizer(), data.add_tokens)
    mask, documents, stats = None, 0, ReadStats()
    if isinstance(source, ChatSource):
        try:
            mask = Masker(for_chat(tokenizer, data.chat_template, data.version), data.keep_reasoning)
        except InputError as error:  # roles, order and tool calls can be checked without a template
            yield f"{source.name}: {error}"
    for file in source.files:
        try:
            for row in source.rows([file]):
                if isinstance(row, Conversation) and not row.trained:
                    row = no_assistant_row(row.location)
                if isinstance(row, Conversation) and mask:
                    if isinstance(masked := mask(row), BadRow):
                        yield str(masked)
                    else:
                        if masked.omitted:
                            stats.add(BadRow(row.location, masked.omitted, "incomplete"))
                        if knows_lengths and (problem := length_problem(row.location, masked.has_loss, data)):
                            stats.add(problem)
                            if problem.kind != "truncated":
                                continue
                elif isinstance(row, LongText):
                    collections.deque(split_document(row, tokenizer), maxlen=0)
                elif isinstance(row, BadRow) and row.kind == "bad":
                    yield str(row)
                elif isinstance(row, BadRow):
                    stats.add(row)
                documents += not isinstance(row, BadRow)
        except InputError as error:  # the rest of this file cannot be read, but the next file can
            yield str(error)
    stats.warn(source.name)
    return documents


def _example_problems(
    source: ExampleSource, tokenizer: Tokenizer | None, data: DataConfig
) -> Generator[str, None, int]:
    """`_row_problems` for pairs and prompts."""
    source = source if tokenizer else replace(source, room=sys.maxsize)
    tokenizer = with_tokens(tokenizer or ByteTokenizer(), data.add_tokens)
    if data.chat_template:
        tokenizer = for_chat(tokenizer, data.chat_template, data.version)
    encode, count, stats = source.encoder(tokenizer, data), 0, ReadStats()
    for file in source.files:
        try:
            for row in source.rows([file]):
                encoded = row if isinstance(row, BadRow) else encode(row)
                count += not isinstance(encoded, BadRow)
                for problem in [encoded] if isinstance(encoded, BadRow) else encoded.problems:
                    if problem.kind == "bad":
                        yield str(problem)
                    else:
                        stats.add(problem)
        except InputError as error:
            yield str(error)
    stats.warn(source.name)
    return count


def _with_distinct_names(valid: list[Source], train: list[Source]) -> list[Source]:
    """One name in both lists can stand for two different splits. The validation source then gets a suffix."""
    by_name = {source.name: source for source in train}
    return [
        source if by_name.get(source.name, source) == source else replace(source, name=source.name + _HELD_OUT_SUFFIX)
        for source in valid
    ]


def _warn_of_leaks(sources: Sources) -> None:
    trained_on = {file for source in sources.train for file in source.files}
    shared = ((source, file) for source in sources.valid for file in source.files if file in trained_on)
    source, file = next(shared, (None, None))
    # A file may be in both if its rows name their splits.
    if file and not (isinstance(source, RecordSource) and (sources.offline or source.names_splits(file))):
        log.warning(f"{file.path} is in both data.train and data.valid, so the validation loss will be too low")
    # A shell that expands a glob makes each file a source, test files included.
    names = [source.files[0].name for source in sources.train if source.name.endswith(source.files[0].name)]
    if TRAIN in map(split_in, names) and (held_out := list(filter(is_held_out, names))):
        log.warning(f"data.train has {held_out[0]}, which is named like a test or validation split")


def _save_hub_listings(sources: Sources, cache: Cache) -> None:
    """Saves the list of files of each Hub source, so that a run can start while the Hub is down."""
    for held_out, group in ((False, sources.train), (True, sources.valid)):
        for source in group:
            if source.name.startswith(HUB) and not isinstance(source, TokenSource):
                with contextlib.suppress(OSError, StorageError):  # a finished cache may be read-only
                    cache.save_listing(replace(source, name=source.name.removesuffix(_HELD_OUT_SUFFIX)), held_out)


def _with_shared_cache(config: Config, sources: Sources, processes: ProcessGroup) -> Config:
    """Moves the cache into the run folder if each host has its own default cache, as on a TPU pod.

    This is only for remote data. Local copies differ in their modification times, so they share no cache entry.
    """
    out_dir = full_path(config.out_dir)
    # The first and the last process each write a file. The cache is shared if every process sees both.
    prefix = f"{default_cache_dir()}/hosts-{hashlib.sha256(out_dir.encode()).hexdigest()[:16]}"
    markers = {rank: f"{prefix}-{rank}" for rank in (0, processes.shard.total - 1)}
    own = markers.get(processes.shard.number)
    with processes.barrier(), contextlib.suppress(OSError):  # a cache that cannot be written is not shared
        if own:
            storage.write_bytes(own, b"")
    is_shared = all(processes.all_gather_object(all(map(os.path.exists, markers.values()))))
    if own and os.path.exists(own):
        os.remove(own)
    has_remote_data = any(is_remote(file.path) for source in sources.train + sources.valid for file in source.files)
    if is_shared or config.data.cache_dir or not has_remote_data:
        return config
    log.info(f"The hosts share no cache, so tokens are cached in {out_dir}/cache; set data.cache_dir to change that")
    return override(config, {"data.cache_dir": f"{out_dir}/cache"})
