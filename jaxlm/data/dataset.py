"""From a config's sources to the batch of any step.

    sources = find_sources(config)            # lists the files
    dataset = open_dataset(config, sources)   # tokenizes them once, and divides the tokens into rows
    batch = dataset.batch(step)               # looks up that step's rows

There is no iterator state. A batch depends only on the config and the step, so it is the same on any mesh, on any
number of hosts and after any restart.
"""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from jaxlm.config import Config
from jaxlm.data.cache import Tokenized
from jaxlm.data.files import fetch_all
from jaxlm.data.post_training import ExampleSource, PromptRows, StoredPrompt
from jaxlm.data.prepare import ProcessGroup, Sources, tokenize_sources
from jaxlm.data.rows import Batch, ChatRows, TextRows, stack_rows
from jaxlm.data.sources import ChatSource, Source
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError

Rows = TextRows | ChatRows | PromptRows

_FEISTEL_ROUNDS = 6
_UINT64 = 2**64 - 1


@dataclass(frozen=True)
class Dataset:
    """Training and validation rows. The three dictionaries are keyed by the source's name."""

    tokenizer: Tokenizer
    tokenized: dict[str, Tokenized]
    train: dict[str, Rows]
    valid: dict[str, Rows]
    mixture: "Mixture"  # the training rows of all sources, shuffled and mixed into one endless sequence
    batch_size: int
    samples: int = 1  # how many consecutive rows of a batch are the same: GRPO's completions of one prompt

    def batch(self, step: int, rows: Iterable[int] | None = None) -> Batch:
        """The global batch of `step`, counted from 1. With `rows`, only those rows of it."""
        indices = [self._index(step, int(row)) for row in (range(self.batch_size) if rows is None else rows)]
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
        return list(self.train.values())[self.mixture.locate(self._index(step, row))[0]]

    def prompts(self, step: int) -> list[StoredPrompt]:
        """The prompts of a GRPO step, each once."""
        tables: list[Any] = list(self.train.values())
        places = (self.mixture.locate(self._index(step, row)) for row in range(0, self.batch_size, self.samples))
        return [tables[table].prompt(row) for table, row in places]

    def _index(self, step: int, row: int) -> int:
        return ((step - 1) * self.batch_size + row) // self.samples

    @property
    def rows_per_epoch(self) -> int:
        return self.samples * sum(map(len, self.train.values()))

    @property
    def tokens(self) -> int:
        return sum(table.tokens for table in self.train.values())

    def epochs(self, steps: int) -> dict[str, float]:
        """How many passes `steps` steps make over each source."""
        tables = zip(self.train.items(), self.mixture.row_shares, strict=True)
        return {name: steps * self.batch_size // self.samples * share / len(table) for (name, table), share in tables}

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
        if isinstance(source, ExampleSource):
            return source.table(store, data.seq_len)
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
    samples = config.objective.resolved(data.seq_len).samples or 1
    return Dataset(tokenizer, tokenized, train, valid, mixture, config.train.batch_size, samples)


class Mixture:
    """The order of the training rows. It is computed from the index, so any step costs the same to find.

    `weights` are the tables' shares of the tokens. Without weights, an epoch is one shuffle of all their rows.
    A library could change its order, and with it the batches of a resumed run, so the order is defined here.
    """

    def __init__(self, tables: Sequence[Rows], weights: Sequence[float], seed: int) -> None:
        self._tables, self._is_weighted, self._seed = tables, bool(weights), seed
        sizes = [len(table) for table in tables]
        if weights:
            # A table with more padding needs more rows. Sizes are integers, so every host rounds alike at any step.
            rates = [
                Fraction(weight) * len(table) / table.tokens for weight, table in zip(weights, tables, strict=True)
            ]
            scale = 2**64 / sum(rates)
            sizes = [max(round(rate * scale), 1) for rate in rates]
        self._bounds = [0, *itertools.accumulate(sizes)]
        self.row_shares = [size / self._bounds[-1] for size in sizes]

    def __getitem__(self, index: int) -> Batch:
        table, row = self.locate(index)
        return self._tables[table][row]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns the number of the table, and of the row in it."""
        if not self._is_weighted:
            epoch, index = divmod(index, self._bounds[-1])
            index = shuffled(index, self._bounds[-1], self._seed, epoch)
            table = bisect.bisect_right(self._bounds, index) - 1
            return table, index - self._bounds[table]
        table, index = self._interleave(index)
        epoch, index = divmod(index, len(self._tables[table]))
        return table, shuffled(index, len(self._tables[table]), self._seed, epoch, table)

    def _interleave(self, index: int) -> tuple[int, int]:
        """Returns the table that supplies `index`, and how many rows it has supplied before.

        It bisects the list of tables. Of the first n indices, the first half gets its share of n, rounded. So a table
        is off its exact share by at most half a row for each bisection.
        """
        low, high = 0, len(self._tables)
        while high - low > 1:
            middle = (low + high) // 2
            part, whole = self._bounds[middle] - self._bounds[low], self._bounds[high] - self._bounds[low]
            before, after = ((n * part + whole // 2) // whole for n in (index, index + 1))
            low, high, index = (low, middle, before) if after > before else (middle, high, index - before)
        return low, index


def shuffled(index: int, size: int, *seed: int) -> int:
    """Element `index` of a permutation of `range(size)`. Each `seed` gives an unrelated one."""
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    mask, keys = (1 << half) - 1, _round_keys(seed)
    # A Feistel network permutes a power of four; repeating it until the value is in range permutes `size`.
    while True:
        left, right = index >> half, index & mask
        for key in keys:
            x = right + key  # through SplitMix64's finalizer
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
            x = (x ^ x >> 27) * 0x94D049BB133111EB & _UINT64
            left, right = right, left ^ (x ^ x >> 31) & mask
        index = left << half | right
        if index < size:
            return index


@functools.lru_cache(maxsize=1024)
def _round_keys(seed: tuple[int, ...]) -> list[int]:
    stream = hashlib.shake_128(" ".join(map(str, seed)).encode()).digest(8 * _FEISTEL_ROUNDS)
    return [int.from_bytes(stream[start : start + 8]) for start in range(0, len(stream), 8)]
