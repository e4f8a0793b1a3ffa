"""A config's data, tokenized and ready: the batch of any step, and the validation rows."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.config import Config, DataConfig
from jaxlm.config.fields import override
from jaxlm.config.sections import IGNORE, default_cache_dir, listed, renaming
from jaxlm.data.batch import Batch, stack_rows
from jaxlm.data.cache import Cache, Tokenized
from jaxlm.data.chat.rows import ChatRows
from jaxlm.data.chat.templates import for_chat
from jaxlm.data.files import fetch_all
from jaxlm.data.listing import HUB
from jaxlm.data.mixture import Mixture
from jaxlm.data.preparation import Shard
from jaxlm.data.rows import TextRows
from jaxlm.data.sources import ChatSource, RecordSource, Source, TokenSource, find_source, unused_renames
from jaxlm.data.splits import TRAIN, is_held_out, split_in
from jaxlm.data.tally import report_losses
from jaxlm.data.tokenizer import Tokenizer, open_tokenizer
from jaxlm.errors import DamageError, InputError, StorageError, refuse
from jaxlm.storage import full_path, is_remote, write_bytes

log = logging.getLogger(__name__)

TRAINED_VOCAB_SIZE = 8192
_HELD_OUT = " (held out)"

Rows = TextRows | ChatRows


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    valid: list[Source]
    offline: bool = False  # whether the Hub was down, and the cache told which files it had

    @property
    def size(self) -> int:
        """Bytes of training data: known at once, so that other data is refused before it is tokenized."""
        return sum(file.size for source in self.train for file in source.files)

    @property
    def has_conversations(self) -> bool:
        return any(isinstance(source, ChatSource) for source in self.train + self.valid)


class Hosts(NamedTuple):
    """The processes that open a corpus together, and this one's place among them."""

    shard: Shard
    all_gather_object: Callable[[Any], list[Any]]  # every process's value, once all have given theirs

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Waits for all after a piece of work. If it fails on one host, all raise that error."""
        failure = None
        try:
            yield
        except (InputError, StorageError, OSError) as error:
            failure = type(error).__name__, str(error)
        for kind, message in filter(None, self.all_gather_object(failure)):
            raise {"InputError": InputError, "DamageError": DamageError}.get(kind, StorageError)(message)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    tokenized: dict[str, Tokenized]  # these three are by the source's name
    train: dict[str, Rows]
    valid: dict[str, Rows]
    mixture: Mixture
    batch_size: int

    @property
    def rows_per_epoch(self) -> int:
        return sum(map(len, self.train.values()))

    @property
    def tokens(self) -> int:
        return sum(table.tokens for table in self.train.values())

    @property
    def chat_tokens(self) -> dict[int, str]:
        """The special tokens in the conversations that are trained on, by id."""
        used = {index for name in self.train for index in self.tokenized[name].tally.special_ids}
        return {index: self.tokenizer.as_json.added_tokens[index] for index in sorted(used)}

    @property
    def fingerprint(self) -> str:
        """Of the training tokens and their mask, however they are stored."""
        contents = [(self.tokenized[name].hash, table.tokens) for name, table in self.train.items()]
        return hashlib.sha256(str(contents).encode()).hexdigest()[:32]

    @property
    def shares(self) -> dict[str, float]:
        """Each source's share of the tokens that are trained on."""
        rates = {name: epochs * self.train[name].tokens for name, epochs in self.epochs(1).items()}
        total = sum(rates.values())
        return {name: rate / total for name, rate in rates.items()}

    def epochs(self, steps: int) -> dict[str, float]:
        """The passes that `steps` make over each source."""
        tables = zip(self.train.items(), self.mixture.row_shares, strict=True)
        return {name: steps * self.batch_size * share / len(table) for (name, table), share in tables}

    def batch(self, step: int, rows: Iterable[int] | None = None) -> Batch:
        """The global batch of `step`, counted from 1, or only some of its `rows`."""
        first = (step - 1) * self.batch_size
        places = [first + int(row) for row in (range(self.batch_size) if rows is None else rows)]
        from_afar = any(table.store.is_remote for table in self.train.values())
        return stack_rows(fetch_all(self.mixture.__getitem__, places, from_afar))

    def table_of(self, step: int, row: int) -> Rows:
        """Where a row of a batch comes from."""
        return list(self.train.values())[self.mixture.locate((step - 1) * self.batch_size + row)[0]]

    def batches(self, steps: range, rows: Iterable[int]) -> Iterator[Batch]:
        """`batch` for each of `steps`, read ahead in the background."""
        import grain

        mine = list(rows)
        dataset = grain.MapDataset.range(steps.start, steps.stop).map(lambda step: self.batch(step, mine))
        return iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))


def find_sources(data: DataConfig) -> Sources:
    """Finds the files, and reads no more than shows that they hold something. Writes nothing."""
    problems: list[str] = []
    offline: list[str] = []

    def find(field: str, names: str | tuple[str, ...], held_out: bool) -> Iterator[Source]:
        settings = data.text_field, data.bad_rows == "skip", data.rename, data.format, data.version
        for name in listed(names):
            try:
                yield find_source(name, *settings, held_out)
            except InputError as error:
                problems.append(f"{field}: {error}")
            except StorageError as error:
                if not (name.startswith(HUB) and (saved := Cache(data).saved_listing(name, held_out))):
                    raise
                log.warning(f"{error}\nGoing on with the cache of {name}, which may be out of date")
                offline.append(name)
                yield saved

    train, valid = list(find("data.train", data.train, False)), list(find("data.valid", data.valid, True))
    sources = Sources(train, _named_apart(valid, train), bool(offline))
    refuse(problems or (() if offline else unused_renames("data.rename", train + valid)))
    if set(renaming(data.rename).values()) - {IGNORE} and not sources.has_conversations:
        log.warning("data.rename is for conversations, but every source was taken for text")
    _warn_of_leaks(sources)
    return sources


def _named_apart(valid: list[Source], train: list[Source]) -> list[Source]:
    """Sources are known by their names, and one name in both lists can stand for two splits."""
    same = {source.name: source for source in train}
    return [each if same.get(each.name, each) == each else replace(each, name=each.name + _HELD_OUT) for each in valid]


def _warn_of_leaks(sources: Sources) -> None:
    trained_on = {file for source in sources.train for file in source.files}
    shared = ((source, file) for source in sources.valid for file in source.files if file in trained_on)
    source, file = next(shared, (None, None))
    # A file may be in both if its rows name their splits.
    if file and not (isinstance(source, RecordSource) and (sources.offline or source.names_splits(file))):
        log.warning(f"{file.path} is in both data.train and data.valid, so the validation loss will flatter the model")
    # As when a shell expands a glob.
    names = [source.files[0].name for source in sources.train if source.name.endswith(source.files[0].name)]
    if TRAIN in map(split_in, names) and (held_out := list(filter(is_held_out, names))):
        log.warning(f"data.train has {held_out[0]}, which is named like a test or validation split")


def choose_tokenizer(config: Config, sources: Sources, fallback: Tokenizer | None = None) -> Tokenizer:
    """The one that the config names, or else `fallback`, or else one that is trained on the data."""
    data, vocab_size = config.data, config.model.vocab_size
    tokenizer = open_tokenizer(data.tokenizer, data.version) if data.tokenizer else fallback
    tokenizer = tokenizer or Cache(data).trained_tokenizer(sources.train, vocab_size or TRAINED_VOCAB_SIZE)
    if (vocab_size or tokenizer.vocab_size) < tokenizer.vocab_size:
        fix = "use the tokenizer of init_from" if config.init_from else f"add --model.vocab_size {tokenizer.vocab_size}"
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, more than the {vocab_size:,} rows "
            f"of the embedding table; {fix}"
        )
    return for_chat(tokenizer, data.chat_template) if data.chat_template or sources.has_conversations else tokenizer


def open_corpus(
    config: Config, sources: Sources, tokenizer: Tokenizer | None = None, hosts: Hosts | None = None
) -> Corpus:
    """Tokenizes what is not yet in the cache. `tokenizer` is used where the config names none."""
    every, own_cache = sources.train + sources.valid, Cache(config.data)
    if hosts and hosts.shard.total > 1:
        config = _with_shared_cache(config, every, hosts)
        with hosts.meeting():
            if hosts.shard.number == 0:
                choose_tokenizer(config, sources, tokenizer)
        with hosts.meeting():
            cache, chosen = Cache(config.data), choose_tokenizer(config, sources, tokenizer)
            cache.prepare(every, chosen, hosts.shard)
        with hosts.meeting():
            if hosts.shard.number == 0:
                cache.finish(every, chosen)
    data, cache, tokenizer = config.data, Cache(config.data), choose_tokenizer(config, sources, tokenizer)
    tokenized = {source.name: cache.tokenized(source, tokenizer) for source in every}
    if not (hosts and hosts.shard.number and is_remote(own_cache.folder)):
        _save_listings(sources, own_cache)
    for name, each in tokenized.items():
        report_losses(name, each.tally, is_total=not len(each.store))

    def whole(source: Source) -> Rows:
        store = tokenized[source.name].store
        if isinstance(source, ChatSource):
            return ChatRows(store, store.document_bounds(), data.seq_len)
        return TextRows(store, 0, len(store), data.seq_len, data.documents)

    train, valid = ({source.name: whole(source) for source in some} for some in (sources.train, sources.valid))
    for name, table in train.items():
        train[name], held_out = table.split(0 if sources.valid else data.holdout)
        if held_out is not None:
            valid[name] = held_out
        if not len(train[name]):
            raise InputError(f"data.train: {name} has too few tokens to train on")
    mixture = Mixture(list(train.values()), data.weights, config.seed)
    return Corpus(tokenizer, tokenized, train, valid, mixture, config.train.batch_size)


def _save_listings(sources: Sources, cache: Cache) -> None:
    """Of the sources on the Hub, so that a run can start while it is down."""
    for held_out, some in ((False, sources.train), (True, sources.valid)):
        for source in some:
            if source.name.startswith(HUB) and not isinstance(source, TokenSource):
                with contextlib.suppress(OSError, StorageError):  # a finished cache may be read-only
                    cache.save_listing(replace(source, name=source.name.removesuffix(_HELD_OUT)), held_out)


def _with_shared_cache(config: Config, sources: list[Source], hosts: Hosts) -> Config:
    """Where each host has a default cache of its own, as on a TPU pod, the run folder holds one for all.

    Only for data in a bucket or on the Hub. Copies on the hosts' disks differ in their times, and so share no entry.
    """
    out_dir = full_path(config.out_dir)
    run = hashlib.sha256(out_dir.encode()).hexdigest()[:16]
    is_shared = _see_one_folder(hosts, default_cache_dir() / f"hosts-{run}")  # every process takes part
    if is_shared or config.data.cache_dir or not any(is_remote(file.path) for each in sources for file in each.files):
        return config
    log.info(f"The hosts share no cache, so the tokens go to {out_dir}/cache; data.cache_dir can name another place")
    return override(config, {"data.cache_dir": f"{out_dir}/cache"})


def _see_one_folder(hosts: Hosts, stem: Path) -> bool:
    """The first and the last process each leave a file. Unless they share the folder, no process sees both."""
    marks = {number: Path(f"{stem}-{number}") for number in (0, hosts.shard.total - 1)}
    own = marks.get(hosts.shard.number)
    with hosts.meeting(), contextlib.suppress(OSError):  # a cache that cannot be written is not shared
        if own:
            write_bytes(str(own), b"")
    is_shared = all(map(os.path.exists, marks.values()))
    hosts.all_gather_object(None)
    if own and os.path.exists(own):
        own.unlink()
    return is_shared
