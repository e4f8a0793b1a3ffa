"""A config's data, tokenized and ready: the batch of any step, and the validation rows."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from jaxlm.config import Config, DataConfig
from jaxlm.data.batch import Batch, stack_rows
from jaxlm.data.cache import Cache
from jaxlm.data.rows import TextRows
from jaxlm.data.shuffle import shuffled
from jaxlm.data.sources import Source, find_source
from jaxlm.data.tokenizer import Tokenizer, open_tokenizer
from jaxlm.errors import InputError, refuse

_TRAINED_VOCAB_SIZE = 8192


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    valid: list[Source]

    @property
    def size(self) -> int:
        """Bytes of training data: known at once, so that other data is refused before it is tokenized."""
        return sum(source.size for source in self.train)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: list[TextRows]
    valid: dict[str, TextRows]
    fingerprint: str  # of the training tokens, wherever they are stored
    batch_size: int
    seed: int

    @property
    def rows_per_epoch(self) -> int:
        return sum(map(len, self.train))

    @property
    def tokens(self) -> int:
        return sum(rows.tokens for rows in self.train)

    def batch(self, step: int, rows: Iterable[int] | None = None) -> Batch:
        """The global batch of `step`, counted from 1, or only some of its `rows`."""
        first = (step - 1) * self.batch_size
        return stack_rows([self._row(first + int(row)) for row in (range(self.batch_size) if rows is None else rows)])

    def batches(self, steps: range, rows: Iterable[int]) -> Iterator[Batch]:
        """`batch` for each of `steps`, read ahead in the background."""
        import grain

        dataset = grain.MapDataset.range(steps.start, steps.stop).map(lambda step: self.batch(step, rows))
        return iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))

    def _row(self, index: int) -> Batch:
        epoch, place = divmod(index, self.rows_per_epoch)
        place = shuffled(place, self.rows_per_epoch, self.seed, epoch)
        for rows in self.train:
            if place < len(rows):
                break
            place -= len(rows)
        return rows[place]


def find_sources(data: DataConfig) -> Sources:
    """Finds the files, and reads no more than shows that they hold something. Writes nothing."""
    problems: list[str] = []

    def find(field: str, names: str | tuple[str, ...]) -> Iterator[Source]:
        for name in [names] if isinstance(names, str) else names:
            try:
                yield find_source(name)
            except InputError as error:
                problems.append(f"{field}: {error}")

    sources = Sources(list(find("data.train", data.train)), list(find("data.valid", data.valid)))
    refuse(problems)
    return sources


def open_corpus(config: Config, sources: Sources, tokenizer: Tokenizer | None = None) -> Corpus:
    """Tokenizes what is not yet in the cache. `tokenizer` is used where the config names none."""
    data, cache = config.data, Cache(config.data.cache_dir)
    if data.tokenizer:
        tokenizer = open_tokenizer(data.tokenizer)
    tokenizer = tokenizer or cache.trained_tokenizer(sources.train, config.model.vocab_size or _TRAINED_VOCAB_SIZE)
    if (config.model.vocab_size or tokenizer.vocab_size) < tokenizer.vocab_size:
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, more than the {config.model.vocab_size:,} rows "
            "of the embedding table (model.vocab_size)"
        )

    def open_rows(source: Source) -> tuple[TextRows, str]:
        store, fingerprint = cache.tokens(source, tokenizer)
        return TextRows(store, 0, len(store), data.seq_len, data.documents), fingerprint

    train, valid, digest = (
        [],
        {source.name: open_rows(source)[0] for source in sources.valid},
        hashlib.sha256(),
    )
    for source in sources.train:
        rows, fingerprint = open_rows(source)
        if not sources.valid and (held_out := round(rows.tokens * data.holdout)) > 1:
            valid[source.name] = replace(rows, start=rows.stop - held_out)
            rows = replace(rows, stop=rows.stop - held_out)
        if not len(rows):
            raise InputError(f"data.train: {source.name} has too few tokens to train on")
        train.append(rows)
        digest.update(f"{fingerprint} {rows.tokens}".encode())
    return Corpus(tokenizer, train, valid, digest.hexdigest()[:32], config.train.batch_size, config.seed)
