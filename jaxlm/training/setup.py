"""From a config to a run that is ready for its first step: the cluster, the data, the mesh and the compiled step."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from jaxlm.checkpoint.manager import CheckpointManager, step_of
from jaxlm.checkpoint.retention import Retention
from jaxlm.checkpoint.snapshot import SnapshotBuffer
from jaxlm.config import Config
from jaxlm.config.fields import override
from jaxlm.config.loading import config_to_json
from jaxlm.data.cache import Shard
from jaxlm.data.dataset import Dataset, open_dataset
from jaxlm.data.prepare import ProcessGroup, find_sources
from jaxlm.errors import OutOfMemoryError, refuse
from jaxlm.formats.saved_model import BASE_FINGERPRINT, CheckpointModel, SavedModel
from jaxlm.model.lora import is_adapter
from jaxlm.model.weights import Params
from jaxlm.monitor.console import messages_shown
from jaxlm.monitor.logger import MetricsLogger, Throughput
from jaxlm.monitor.timers import Timers
from jaxlm.parallel.compiling import use_compile_cache
from jaxlm.parallel.cpu import synchronous_cpu_dispatch
from jaxlm.parallel.devices import is_out_of_memory, lift_pinned_memory_limit, memory_limit
from jaxlm.parallel.distributed import all_gather_object, barrier, is_leader, join_cluster
from jaxlm.parallel.sharding import build_mesh, division_problems
from jaxlm.recovery.channel import report, supervisor_info
from jaxlm.recovery.preflight import check_data, check_links, hold_run_folder
from jaxlm.recovery.watchdog import Watchdog
from jaxlm.storage import accessing, full_path
from jaxlm.training import reference as references
from jaxlm.training.autofit import autofit, peak_bytes
from jaxlm.training.estimates import host_bytes, shard_bytes
from jaxlm.training.rollouts import Rollouts, check_rewards
from jaxlm.training.run_changes import refuse_idle_changes, validation_identity
from jaxlm.training.run_folder import earlier_runs, move_run_aside, refuse_moving, refuse_other_run, with_reader_version
from jaxlm.training.starting_point import open_reference, starting_point
from jaxlm.training.state import REFERENCE, Program, abstract_frozen, abstract_state, precision_on
from jaxlm.training.step_checks import check_objective_sums, check_step
from jaxlm.training.summary import print_summary
from jaxlm.training.validation import Validation, check_validation


@dataclass(frozen=True)
class Run:
    program: Program
    dataset: Dataset
    folder: str
    checkpoints: CheckpointManager
    base: SavedModel | None  # see `starting_point`
    reference: SavedModel | None  # see `open_reference`
    rollouts: Rollouts | None  # for GRPO
    validation: Validation
    train_step: jax.stages.Compiled
    steps: int  # the whole budget
    metadata: dict[str, Any]  # what every checkpoint says of its run; the keys are part of the format

    def load_base(self, only_frozen: bool = False) -> tuple[Params, Params]:
        """The weights that stay frozen, and the first values that a base model gives the rest."""
        frozen = {name: like for name, like in abstract_frozen(self.program).items() if not name.startswith(REFERENCE)}
        wanted = {name: like for name, like in abstract_state(self.program).params.items() if not is_adapter(name)}
        weights = self.base.load(wanted | frozen) if self.base and (frozen or not only_frozen) else {}
        base = {name: weights.pop(name) for name in frozen}
        return base | references.load_reference(self.program, self.reference, weights), weights

    def metrics_logger(self, timers: Timers) -> MetricsLogger:
        program, newest = self.program, self.checkpoints.newest
        throughput, first_step = Throughput(program.flops, program.mesh, timers), step_of(newest) if newest else 0
        return MetricsLogger(program.config, timers, throughput, self.steps, self.dataset.epoch, first_step)


@contextlib.contextmanager
def training_process(config: Config) -> Iterator[tuple[Timers, Watchdog]]:
    """Joins the cluster and locks the run folder, under a watchdog."""
    supervisor = supervisor_info()
    if config.train.offload:
        lift_pinned_memory_limit()
    with (
        contextlib.ExitStack() as lock,  # outlives the watchdog, whose last act may be to write snapshots
        Timers(supervisor.launched_at if supervisor else None) as timers,
        Watchdog(timers, config.recovery.stall_seconds) as watchdog,
    ):
        with synchronous_cpu_dispatch():
            join_cluster()
        watchdog.after_backend_start()
        with messages_shown(is_leader()), use_compile_cache():
            lock.enter_context(hold_run_folder(config))
            try:
                yield timers, watchdog
            except jax.errors.JaxRuntimeError as error:
                if is_out_of_memory(error):
                    raise OutOfMemoryError(f"lower train.micro_batch_size or raise train.remat: {error}") from None
                raise


def prepare_run(config: Config, on_data_ready: Callable[[], None] = lambda: None) -> Run:
    """Validates the config and data before anything is written to the run folder, cheapest checks first."""
    device = jax.local_devices()[0]
    # A checkpoint to resume from, or a base model, fills in what the config leaves open.
    with accessing(folder := full_path(config.out_dir)):
        checkpoints = CheckpointManager(config)
        earlier = earlier_runs(config, checkpoints)
    newest, saved = checkpoints.newest, checkpoints.newest.metadata if checkpoints.newest else {}
    resumed = CheckpointModel(checkpoints.newest_checkpoint) if checkpoints.newest_checkpoint else None
    config, base, tokenizer = starting_point(with_reader_version(config, saved), resumed)
    earlier_precision = saved["config"]["train"]["precision"] if saved else None
    config = override(config, {"train.precision": precision_on(config, device, earlier_precision)})
    mesh = build_mesh(config.mesh, jax.devices())
    refuse(division_problems(config, mesh))
    reference = open_reference(config, resumed)
    if config.resume == "start_over":
        refuse_moving(folder, base, reference)
    other = references.other_model(config, reference)
    check_step(Program(config, mesh, other=other))

    # Each fingerprint is compared with the earlier run's as soon as it is known.
    sources = find_sources(config)
    fingerprints: dict[str, Any] = {"bytes of data": sources.size}
    refuse_other_run(earlier, config, fingerprints)
    if base:
        base.check_weights()
    if base and config.lora.rank:
        fingerprints[BASE_FINGERPRINT] = base.identity()
    fingerprints |= references.fingerprint(config, reference)
    refuse_other_run(earlier, config, fingerprints)
    processes = ProcessGroup(Shard(jax.process_index(), jax.process_count()), all_gather_object)
    dataset = open_dataset(config, sources, tokenizer, processes)
    config = override(config, {"model.vocab_size": config.model.vocab_size or dataset.tokenizer.vocab_size})
    fingerprints |= {"data fingerprint": dataset.fingerprint, "tokenizer fingerprint": dataset.tokenizer.fingerprint}
    refuse_other_run(earlier, config, fingerprints)
    check_data(fingerprints)
    dataset.resume(saved)
    refuse_idle_changes(newest, config, fingerprints, steps := dataset.budget(config))
    checkpoints.retention = Retention(config, dataset.budget, validation_identity(dataset, fingerprints))
    program = Program(config, mesh, has_conversations=sources.has_conversations, other=other)
    references.check_vocabulary(config, reference, dataset.tokenizer)
    check_validation(config, dataset)
    check_rewards(config, dataset)
    check_step(program)  # again, now that the vocabulary is known
    check_objective_sums(program)

    # `autofit` chooses the micro-batch size and remat, and compiles `step.train_step` with them.
    on_data_ready()
    check_links(mesh)
    program, train_step = autofit(program.with_checked_kernels(saved), memory_limit(mesh.local_devices), saved)

    state_bytes, every = shard_bytes(abstract_state(program)), config.recovery.snapshot_every
    checkpoints.snapshots = SnapshotBuffer(every, mesh, state_bytes, peak_bytes(train_step), host_bytes(program))
    metadata: dict[str, Any] = {"config": config_to_json(program.config), "data": fingerprints}
    metadata |= {"attention": program.kernel, "devices": program.device_summary}
    metadata |= {"base": base.location} if base and config.lora.rank else {}
    metadata |= {"grouped_matmul": program.backend} if program.backend else {}
    metadata |= {"prompts_at_once": program.prompts_at_once} if program.prompts_at_once else {}
    metadata |= references.metadata(program, reference)
    rollouts = Rollouts(program, dataset, steps) if config.objective.name == "grpo" else None
    validation = Validation(program, dataset, steps, rollouts)
    run = Run(program, dataset, folder, checkpoints, base, reference, rollouts, validation, train_step, steps, metadata)
    print_summary(run)
    if config.resume == "start_over":
        if is_leader():
            move_run_aside(folder)
        barrier("started over")
    report(mesh=dict(mesh.shape), group_size=program.group_size)
    return run
