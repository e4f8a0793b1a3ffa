"""Getting a run ready. All that can be refused is, cheapest first, before its folder changes."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax

from jaxlm.checkpoint.format import Checkpoint
from jaxlm.config import Config
from jaxlm.config.fields import override
from jaxlm.config.loading import config_to_json
from jaxlm.data.corpus import Corpus, Hosts, find_sources, open_corpus
from jaxlm.data.preparation import Shard
from jaxlm.errors import InputError, refuse
from jaxlm.inference.adapted import BASE_FINGERPRINT
from jaxlm.inference.saved import CheckpointModel, SavedModel
from jaxlm.kernels.selection import candidates, choose_kernel
from jaxlm.model.lora import is_adapter
from jaxlm.model.weights import Params
from jaxlm.parallel.compile_cache import use_compile_cache
from jaxlm.parallel.devices import memory_limit
from jaxlm.parallel.mesh import build_mesh, division_problems
from jaxlm.parallel.processes import barrier
from jaxlm.storage import accessing, full_path
from jaxlm.training.base import starting_point
from jaxlm.training.memory import compile_within
from jaxlm.training.program import Program, precision_on
from jaxlm.training.run_folder import RunFolder
from jaxlm.training.samples import Sampler
from jaxlm.training.state import State, abstract_frozen, abstract_state, initial_state
from jaxlm.training.validation import Validation


@dataclass
class Position:
    """How far a run has come. Python's integers, which do not wrap."""

    step: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Run:
    program: Program
    corpus: Corpus
    folder: RunFolder
    base: SavedModel | None  # see `starting_point`
    validation: Validation
    sampler: Sampler | None
    train_step: jax.stages.Compiled
    steps: int  # the whole budget
    fingerprints: dict[str, Any]

    def restore(self, checkpoint: Checkpoint | None) -> tuple[State, Params, Position]:
        """The one way into a run: the state and frozen weights at a checkpoint or at step 0, and the folder too."""
        abstract, frozen_shapes = abstract_state(self.program), abstract_frozen(self.program)
        given: Params = {}
        if self.base and (frozen_shapes or not checkpoint):
            wanted = abstract.params | frozen_shapes
            given = self.base.load({name: like for name, like in wanted.items() if not is_adapter(name)})
        frozen = {name: given.pop(name) for name in frozen_shapes}
        if checkpoint:
            state, position = State(**checkpoint.load(**abstract._asdict())), Position(**checkpoint.facts["position"])
        else:
            state, position = initial_state(self.program, given), Position()
        self.folder.describe(self.program.config, self.fingerprints)
        with accessing(self.folder.path):
            self.folder.checkpoints.rewind(position.step)
        self.folder.records.rewind(position.step)
        return state, frozen, position

    def save(self, state: State, position: Position) -> None:
        config = config_to_json(self.program.config)
        facts: dict[str, Any] = {"position": dataclasses.asdict(position), "config": config, "data": self.fingerprints}
        if self.base and self.program.config.lora.rank:
            facts["base"] = self.base.location
        self.folder.checkpoints.save(position.step, state._asdict(), facts, self.corpus.tokenizer.files)


def prepare_run(config: Config) -> Run:
    device = jax.local_devices()[0]
    with accessing(full_path(config.out_dir)):
        folder = RunFolder(config)
    resumed = CheckpointModel(folder.resume_from) if folder.resume_from else None
    config, base, tokenizer = starting_point(config, resumed)
    config = override(config, {"train.precision": precision_on(config, device)})
    mesh = build_mesh(config.mesh, jax.devices())
    refuse(division_problems(config, mesh))
    kernels = candidates(config.train.attention, device.platform)
    sources = find_sources(config.data)
    fingerprints: dict[str, Any] = {"bytes of data": sources.size}
    folder.refuse_other_run(config, fingerprints)

    if base:
        base.check_weights()
    if base and config.lora.rank:
        fingerprints[BASE_FINGERPRINT] = base.identity()
        folder.refuse_other_run(config, fingerprints)
    corpus = open_corpus(config, sources, tokenizer, Hosts(Shard(jax.process_index(), jax.process_count()), barrier))
    config = override(config, {"model.vocab_size": config.model.vocab_size or corpus.tokenizer.vocab_size})
    fingerprints |= {
        "data fingerprint": corpus.fingerprint,
        "tokenizer fingerprint": corpus.tokenizer.fingerprint,
    }
    folder.refuse_other_run(config, fingerprints)

    steps = budget_in_steps(config, corpus)
    if folder.resume_from and (reached := folder.resume_from.facts["position"]["step"]) > steps:
        raise InputError(f"{folder.resume_from.path} is at step {reached:,}, past the budget of {steps:,} steps")

    use_compile_cache()
    program = Program(config, mesh, has_conversations=sources.has_conversations)
    program = dataclasses.replace(program, kernel=choose_kernel(kernels, program.workload, device))
    validation = Validation(program, corpus)
    sampler = None if config.eval.prompt is None else Sampler(program, corpus.tokenizer, config.eval.prompt)
    train_step = compile_within(program, memory_limit(mesh.local_devices))
    return Run(program, corpus, folder, base, validation, sampler, train_step, steps, fingerprints)


def budget_in_steps(config: Config, corpus: Corpus) -> int:
    train = config.train
    if train.tokens:
        return -(-train.tokens // (train.batch_size * config.data.seq_len))
    if train.epochs:
        return math.ceil(round(train.epochs * corpus.rows_per_epoch / train.batch_size, 6)) or 1
    assert train.steps
    return train.steps
