"""From a config's sources to the batch of any step.

    sources = find_sources(config)            # lists the files
    dataset = open_dataset(config, sources)   # tokenizes them once, and divides the tokens into rows
    batch = dataset.batch(step)               # looks up that step's rows

There is no iterator state. A batch depends only on the config, the step and the stages that the run has been through,
so it is the same on any mesh, on any number of hosts and after any restart.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxlm.config import Config
from jaxlm.config.loading import config_from_json
from jaxlm.config.sections import listed
from jaxlm.data.cache import Tokenized
from jaxlm.data.files import fetch_all
from jaxlm.data.mixture import Part, RowOrder, Stage, continued, declared_stages
from jaxlm.data.post_training import ExampleSource, PromptRows, StoredPrompt
from jaxlm.data.prepare import ProcessGroup, Sources, tokenize_sources
from jaxlm.data.rows import Batch, ChatRows, TextRows, stack_rows
from jaxlm.data.sources import ChatSource, Source
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError

Rows = TextRows | ChatRows | PromptRows


@dataclass
class Dataset:
    """Training and validation rows. The three dictionaries are keyed by the source's name."""

    config: Config
    tokenizer: Tokenizer
    tokenized: dict[str, Tokenized]
    train: dict[str, Rows]
    valid: dict[str, Rows]
    order: RowOrder = field(init=False)

    def __post_init__(self) -> None:
        self._declared = declared_stages(self.config, list(self.parts.values()))
        self.order = RowOrder(self._declared, self.config.seed)

    def resume(self, metadata: Mapping[str, Any]) -> None:
        """Has each source go on from where it was in the state that has this `metadata`."""
        step = metadata["position"]["step"] if metadata else 0
        if (stages := continued(self.past_stages(metadata), step, self._declared)) != self.order.stages:
            self.order = RowOrder(stages, self.config.seed)

    def batch(self, step: int, rows: Iterable[int] | None = None) -> Batch:
        """The global batch of `step`, counted from 1. With `rows`, only those rows of it."""
        places = [self.locate(step, int(row)) for row in (range(self.batch_size(step)) if rows is None else rows)]
        is_remote = any(table.store.is_remote for table in self.train.values())
        return stack_rows(fetch_all(lambda place: place[0][place[1]], places, is_remote))

    def batches(self, steps: range, rows: Iterable[int]) -> Iterator[Batch]:
        """`batch` for each of `steps`, prefetched in a background thread."""
        import grain

        local_rows = list(rows)
        batches = grain.MapDataset.range(steps.start, steps.stop).map(lambda step: self.batch(step, local_rows))
        return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))

    def prompts(self, step: int) -> list[StoredPrompt]:
        """The prompts of a GRPO step, each once."""
        rows = range(0, self.batch_size(step), self.order.stage_at(step).samples)
        places: list[Any] = [self.locate(step, row) for row in rows]
        return [table.prompt(row) for table, row in places]

    def locate(self, step: int, row: int) -> tuple[Rows, int]:
        """The table that a row of a batch comes from, and which of its rows it is."""
        source, row = self.order.locate(step, row)
        if source not in self.names:
            raise InputError(f"step {step:,} read data that data.train no longer has, or read it with other settings")
        return self.train[self.names[source]], row

    def batch_size(self, step: int) -> int:
        return self.order.stage_at(step).batch_size

    def budget(self, config: Config) -> int:
        """The training length that `config` gives, in steps."""
        train, steps_for = config.train, self.order.steps_for
        if train.tokens:
            return steps_for(lambda stage: stage.tokens_per_step, train.tokens)
        rows = round((train.epochs or 0) * self.rows_per_epoch, 6)
        return train.steps or steps_for(lambda stage: stage.batch_size, rows) or 1

    def epoch(self, step: int) -> float:
        return self.order.total(lambda stage: stage.batch_size, step) / self.rows_per_epoch

    def epochs(self, steps: int) -> dict[str, float]:
        """How many passes `steps` steps make over each source."""
        read = self.order.rows_read(steps)
        return {name: read.get(source, 0) / len(self.train[name]) for source, name in self.names.items()}

    def shares(self, steps: int) -> dict[str, float]:
        """Each source's share of the tokens that `steps` steps read from the present sources."""
        tokens = {name: epochs * self.train[name].tokens for name, epochs in self.epochs(steps).items()}
        return {name: count / (sum(tokens.values()) or 1) for name, count in tokens.items()}

    @property
    def samples(self) -> int:
        return self.order.stages[-1].samples

    @property
    def rows_per_epoch(self) -> int:
        return self.samples * sum(map(len, self.train.values()))

    @property
    def tokens(self) -> int:
        return sum(table.tokens for table in self.train.values())

    @property
    def chat_tokens(self) -> dict[int, str]:
        """The special tokens that the training conversations use, by id."""
        used = {index for name in self.train for index in self.tokenized[name].stats.special_ids}
        return {index: self.tokenizer.as_json.added_tokens[index] for index in sorted(used)}

    @property
    def fingerprint(self) -> str:
        """A hash of the training tokens and their loss mask. It does not depend on how they are stored."""
        return self.fingerprint_of(self.train)

    def fingerprint_of(self, tables: Mapping[str, Rows]) -> str:
        contents = [(self.tokenized[name].hash, table.tokens) for name, table in tables.items()]
        return hashlib.sha256(str(contents).encode()).hexdigest()[:32]

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        """The training sources by name. Two with the same rows are told apart by their order."""
        parts, copies = {}, Counter[str]()
        for name, table in self.train.items():
            copies[content := f"{self.fingerprint_of({name: table})}-{len(table)}"] += 1
            parts[name] = Part(f"{content}-{copies[content]}", len(table), table.tokens)
        return parts

    @functools.cached_property
    def names(self) -> dict[str, str]:
        return {part.source: name for name, part in self.parts.items()}

    def past_stages(self, metadata: Mapping[str, Any]) -> list[Stage]:
        """Earlier releases saved none. Theirs is known if the run's sources are still here, in the same rows."""
        if not metadata or "stages" in metadata:
            return [Stage.from_json(saved) for saved in metadata.get("stages", ())]
        earlier = config_from_json(metadata["config"])
        for names in (self.train, listed(earlier.data.train)):
            tables = {name: self.train[name] for name in names if name in self.train}
            is_same = self.fingerprint_of(tables) == metadata["data"]["data fingerprint"]
            if is_same and earlier.data.seq_len == self.config.data.seq_len:
                return declared_stages(earlier, [self.parts[name] for name in tables])
        return []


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
    return Dataset(config, tokenizer, tokenized, train, valid)
