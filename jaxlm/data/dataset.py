"""From a config's sources to the batch of any step.

    sources = find_sources(config.data)       # lists the files
    dataset = open_dataset(config, sources)   # tokenizes them once, and divides the tokens into rows
    batch = dataset.batch(step)               # looks up that step's rows

There is no iterator state. A batch depends only on the config and the step, so it is the same on any mesh, on any
number of hosts and after any restart.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jaxlm.config import Config
from jaxlm.data.batch import Batch, stack_rows
from jaxlm.data.cache import Tokenized
from jaxlm.data.files import fetch_all
from jaxlm.data.mixture import Mixture
from jaxlm.data.prepare import ProcessGroup, Sources, tokenize_sources
from jaxlm.data.rows import ChatRows, Rows, TextRows
from jaxlm.data.sources import ChatSource, Source
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError


@dataclass(frozen=True)
class Dataset:
    """Training and validation rows. The three dictionaries are keyed by the source's name."""

    tokenizer: Tokenizer
    tokenized: dict[str, Tokenized]
    train: dict[str, Rows]
    valid: dict[str, Rows]
    mixture: Mixture  # the training rows of all sources, shuffled and mixed into one endless sequence
    batch_size: int

    def batch(self, step: int, rows: Iterable[int] | None = None) -> Batch:
        """The global batch of `step`, counted from 1. With `rows`, only those rows of it."""
        first = (step - 1) * self.batch_size
        indices = [first + int(row) for row in (range(self.batch_size) if rows is None else rows)]
        is_remote = any(table.store.is_remote for table in self.train.values())
        return stack_rows(fetch_all(self.mixture.__getitem__, indices, is_remote))

    def batches(self, steps: range, rows: Iterable[int]) -> Iterator[Batch]:
        """`batch` for each of `steps`, prefetched in a background thread."""
        import grain

        local_rows = list(rows)
        batches = grain.MapDataset.range(steps.start, steps.stop).map(lambda step: self.batch(step, local_rows))
        return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))

    def table_of(self, step: int, row: int) -> Rows:
        """The source's table that a row of a batch comes from."""
        table, _ = self.mixture.locate((step - 1) * self.batch_size + row)
        return list(self.train.values())[table]

    @property
    def rows_per_epoch(self) -> int:
        return sum(map(len, self.train.values()))

    @property
    def tokens(self) -> int:
        return sum(table.tokens for table in self.train.values())

    def epochs(self, steps: int) -> dict[str, float]:
        """How many passes `steps` steps make over each source."""
        tables = zip(self.train.items(), self.mixture.row_shares, strict=True)
        return {name: steps * self.batch_size * share / len(table) for (name, table), share in tables}

    @property
    def shares(self) -> dict[str, float]:
        """Each source's share of the training tokens."""
        tokens_per_step = {name: epochs * self.train[name].tokens for name, epochs in self.epochs(1).items()}
        total = sum(tokens_per_step.values())
        return {name: tokens / total for name, tokens in tokens_per_step.items()}

    @property
    def chat_tokens(self) -> dict[int, str]:
        """The special tokens that the training conversations use, by id."""
        used = {index for name in self.train for index in self.tokenized[name].stats.special_ids}
        return {index: self.tokenizer.as_json.added_tokens[index] for index in sorted(used)}

    @property
    def fingerprint(self) -> str:
        """A hash of the training tokens and their loss mask. It does not depend on how they are stored."""
        contents = [(self.tokenized[name].hash, table.tokens) for name, table in self.train.items()]
        return hashlib.sha256(str(contents).encode()).hexdigest()[:32]


def open_dataset(
    config: Config, sources: Sources, tokenizer: Tokenizer | None = None, processes: ProcessGroup | None = None
) -> Dataset:
    """Tokenizes whatever the cache lacks. `tokenizer` is the default, for a config that names none."""
    data = config.data
    tokenizer, tokenized = tokenize_sources(config, sources, tokenizer, processes)

    def rows_of(source: Source) -> Rows:
        store = tokenized[source.name].store
        if isinstance(source, ChatSource):
            return ChatRows(store, store.document_bounds(), data.seq_len)
        return TextRows(store, 0, len(store), data.seq_len, data.documents)

    train: dict[str, Rows] = {}
    valid = {source.name: rows_of(source) for source in sources.valid}
    for source in sources.train:
        train[source.name], held_out = rows_of(source).split(0 if sources.valid else data.holdout)
        if held_out is not None:
            valid[source.name] = held_out
        if not len(train[source.name]):
            raise InputError(f"data.train: {source.name} has too few tokens to train on")
    mixture = Mixture(list(train.values()), data.weights, config.seed)
    return Dataset(tokenizer, tokenized, train, valid, mixture, config.train.batch_size)
