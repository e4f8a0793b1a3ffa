"""Getting a run ready. All that can be refused is, cheapest first, before its folder changes."""

import dataclasses
import functools
import math
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxlm.config import Config
from jaxlm.config.fields import override
from jaxlm.config.loading import config_to_json
from jaxlm.data.dataset import Dataset, open_dataset
from jaxlm.data.preparation import Shard
from jaxlm.data.prepare import ProcessGroup, Sources, find_sources
from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError, refuse
from jaxlm.formats.saved_model import BASE_FINGERPRINT, CheckpointModel, SavedModel
from jaxlm.kernels.selection import candidates, choose_kernel
from jaxlm.parallel.devices import memory_limit
from jaxlm.parallel.distributed import all_gather_object
from jaxlm.parallel.sharding import build_mesh, division_problems
from jaxlm.storage import accessing, full_path
from jaxlm.training.autofit import autofit
from jaxlm.training.base import starting_point
from jaxlm.training.identity import with_reader_version
from jaxlm.training.preflight import check_data, check_links
from jaxlm.training.run_folder import RunFolder
from jaxlm.training.samples import Sampler
from jaxlm.training.saved_states import step_of
from jaxlm.training.state import Program, precision_on
from jaxlm.training.step_checks import check_step
from jaxlm.training.validation import Validation


@dataclass(frozen=True)
class Run:
    program: Program
    corpus: Dataset
    folder: RunFolder
    base: SavedModel | None  # see `starting_point`
    validation: Validation
    sampler: Sampler | None
    train_step: jax.stages.Compiled
    steps: int  # the whole budget
    fingerprints: dict[str, Any]
    hosts: list[str]  # by process

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """What every checkpoint and snapshot says of the run that it is from."""
        config = self.program.config
        base = {"base": self.base.location} if self.base and config.lora.rank else {}
        computed = {"attention": self.program.kernel, "devices": self.program.device_summary}
        return {"config": config_to_json(config), "data": self.fingerprints, **computed, **base}


def prepare_run(config: Config, on_data_ready: Callable[[], None] = lambda: None) -> Run:
    device = jax.local_devices()[0]
    with accessing(full_path(config.out_dir)):
        folder = RunFolder(config)
    resumed = CheckpointModel(folder.states.checkpoint) if folder.states.checkpoint else None
    saved = folder.states.newest.metadata if folder.states.newest else {}
    config, base, tokenizer = starting_point(with_reader_version(config, saved), resumed)
    before = saved["config"]["train"]["precision"] if saved else None
    config = override(config, {"train.precision": precision_on(config, device, before)})
    mesh = build_mesh(config.mesh, jax.devices())
    refuse(division_problems(config, mesh))
    check_step(Program(config, mesh))
    kernels = candidates(config.train.attention, device.platform)

    sources = find_sources(config.data)
    config, corpus, fingerprints = _open_data(config, sources, tokenizer, base, folder)
    check_data(fingerprints)
    steps = budget_in_steps(config, corpus)
    if folder.states.newest and (reached := step_of(folder.states.newest)) > steps:
        raise InputError(f"{folder.states.newest.path} is at step {reached:,}, past the budget of {steps:,} steps")

    on_data_ready()
    check_links(mesh)
    program = Program(config, mesh, has_conversations=sources.has_conversations)
    used = saved.get("attention")  # another rounds otherwise
    program = dataclasses.replace(program, kernel=choose_kernel(kernels, program.attention_workload, device, used))
    validation = Validation(program, corpus)
    sampler = None if config.eval.prompt is None else Sampler(program, corpus.tokenizer, config.eval.prompt)
    program, train_step = autofit(program, memory_limit(mesh.local_devices), saved)
    validation.fit_to(program)
    hosts = [host for _, host in sorted(all_gather_object([jax.process_index(), socket.gethostname()]))]
    return Run(program, corpus, folder, base, validation, sampler, train_step, steps, fingerprints, hosts)


def _open_data(
    config: Config, sources: Sources, tokenizer: Tokenizer | None, base: SavedModel | None, folder: RunFolder
) -> tuple[Config, Dataset, dict[str, Any]]:
    """The config with its vocabulary, the corpus, and the fingerprints. Each is compared as soon as it is known."""
    fingerprints: dict[str, Any] = {"bytes of data": sources.size}
    folder.refuse_other_run(config, fingerprints)
    if base:
        base.check_weights()
    if base and config.lora.rank:
        fingerprints[BASE_FINGERPRINT] = base.identity()
        folder.refuse_other_run(config, fingerprints)
    corpus = open_dataset(
        config, sources, tokenizer, ProcessGroup(Shard(jax.process_index(), jax.process_count()), all_gather_object)
    )
    config = override(config, {"model.vocab_size": config.model.vocab_size or corpus.tokenizer.vocab_size})
    fingerprints |= {"data fingerprint": corpus.fingerprint, "tokenizer fingerprint": corpus.tokenizer.fingerprint}
    folder.refuse_other_run(config, fingerprints)
    return config, corpus, fingerprints


def budget_in_steps(config: Config, corpus: Dataset) -> int:
    train = config.train
    if train.tokens:
        return -(-train.tokens // (train.batch_size * config.data.seq_len))
    if train.epochs:
        return math.ceil(round(train.epochs * corpus.rows_per_epoch / train.batch_size, 6)) or 1
    assert train.steps
    return train.steps
