"""Compiles the training step with the fastest micro-batch size, remat policy and layer unrolling that fit in memory.

Estimates rank the settings that the config leaves open. The compiler has the last word, before any weight is allocated.
"""

import collections
import logging
import socket
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax

from jaxlm.config import Config
from jaxlm.config.fields import override
from jaxlm.config.loading import config_from_json
from jaxlm.config.sections import Remat
from jaxlm.errors import OutOfMemoryError, gibibytes
from jaxlm.parallel.compiling import Options, compile_with, step_options
from jaxlm.parallel.devices import is_out_of_memory
from jaxlm.parallel.distributed import all_gather_object
from jaxlm.parallel.sharding import parts
from jaxlm.training.estimates import (
    Candidate,
    StepMemory,
    estimate_memory,
    estimate_time,
    local_target,
    sampling_memory,
)
from jaxlm.training.state import Program
from jaxlm.training.step import lower_step

log = logging.getLogger(__name__)

_COMPILED_SHARE = 0.95  # of the memory. The rest is for the next batch, validation, saving and fragmentation
_ESTIMATED_SHARE = 0.85  # which also leaves room for the estimate's error
_TIME_TOLERANCE = 1.01  # the estimate cannot tell settings apart that are this close
_SHORTEST_SHARE = 1024  # tokens of a row on one device. Splitting it further would save next to nothing


def autofit(program: Program, limit: int, saved: Mapping[str, Any]) -> tuple[Program, jax.stages.Compiled]:
    """Returns the program with its settings chosen, and its step, which needs at most `limit` bytes a device.

    `saved` is the metadata of the checkpoint that the run resumes, if any. Other settings would round differently, so
    on the same devices the run keeps the checkpoint's settings for as long as they fit.
    """
    given = Candidate.of(program, replace(local_target(), limit=_common_limit(program, limit)))
    if program.config.objective.name == "grpo":
        sampler = fit_sampling(given, saved)
        if (peak := sampling_peak(sampler)) > given.target.limit:
            raise OutOfMemoryError(
                f"sampling from one prompt needs {gibibytes(peak)} on each device, and {gibibytes(given.target.limit)} "
                "is free: shard the model (mesh.tensor or mesh.fsdp), or lower objective.samples or data.seq_len"
            )
        program = replace(program, prompts_at_once=sampler.prompts_at_once)
    tried: dict[Config, _Compilation] = {}

    def attempt(candidate: Candidate) -> _Compilation:
        if (config := candidate.config) not in tried:
            tried[config] = _compile_if_fits(replace(program, config=config, mesh=candidate.mesh), candidate)
        return tried[config]

    options, previous = step_candidates(given), _previous_choice(given, saved)
    if previous and previous in options and attempt(previous).fits:
        chosen, reason = attempt(previous), "as before"
    else:
        chosen, reason = fastest_that_fits(options, attempt), "estimated to be the fastest that fit"
    if chosen.step is None:
        raise _out_of_memory(chosen.candidate, attempt, is_resumed=bool(saved))
    if len(options) > 1:
        log.info(f"Using {as_flags(chosen.candidate.step_settings)}: {reason}")
    return replace(program, config=chosen.candidate.config), chosen.step


def fit_sampling(given: Candidate, saved: Mapping[str, Any]) -> Candidate:
    """With the most of a GRPO step's prompts at once that fit, or the checkpoint's number for as long as that fits."""
    options = [replace(given, prompts_at_once=count) for count in reversed(divisors(given.sampled_at_once))]
    before = [each for each in options if each.prompts_at_once == saved.get("prompts_at_once")]
    if before and saved["devices"] == given.device_summary and sampling_peak(before[0]) <= given.target.limit:
        return before[0]
    return next((each for each in options if sampling_peak(each) <= _ESTIMATED_SHARE * given.target.limit), options[-1])


def sampling_peak(candidate: Candidate) -> int:
    return candidate.sizes.weight_bytes + candidate.sizes.optimizer_bytes + sum(sampling_memory(candidate))


def compile_step(program: Program, extra: Options | None = None) -> jax.stages.Compiled:
    """Compiles the step with a run's compiler options. The TPU compiler raises an error if it does not fit."""
    mesh, deterministic = program.mesh, program.config.train.deterministic
    required, optional = step_options(mesh, program.execution.dtype, deterministic, program.prefetches_weights)
    return compile_with(lower_step(program), mesh, required, optional | (extra or {}))


def peak_bytes(step: jax.stages.Compiled) -> int:
    """The memory that one device needs while the step runs."""
    sizes: Any = step.memory_analysis()
    return int(
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    )


def step_candidates(given: Candidate) -> list[Candidate]:
    """Every combination of micro-batch size, remat policy and unrolling that the config allows."""
    train, most = given.config.train, given.micro_batch_size
    sizes = [most] if train.micro_batch_size else [rows for rows in divisors(most) if rows % given.group_size == 0]
    if given.config.log.noise_scale and len(sizes) > 1:  # the gradient noise scale needs two micro-batches
        sizes.remove(most)
    policies = typing.get_args(Remat) if train.remat == "auto" else [train.remat]
    if train.offloads("activations"):
        policies = [remat for remat in policies if remat != "none"]
    steps = [(remat, train.scan_layers) for remat in policies]
    if train.scan_layers is None and "train.scan_layers" in given.step_settings:
        steps = [(remat, True) for remat in policies]
        # With unrolled layers, XLA delays the weights' gradients until the end, and so keeps all that remat recomputes.
        if "none" in policies and not given.execution.scan_layers:
            steps.append(("none", False))
    return [given.with_step(rows, remat, scan_layers) for rows in sizes for remat, scan_layers in steps]


@dataclass(frozen=True)
class Trial:
    """The result of trying a candidate. Its memory is the compiler's figure if it compiled, or else the estimate."""

    candidate: Candidate
    memory: StepMemory
    fits: bool


TrialT = TypeVar("TrialT", bound=Trial)


def fastest_that_fits(options: Sequence[Candidate], attempt: Callable[[Candidate], TrialT]) -> TrialT:
    """Tries candidates until one fits, fastest first. If none does, returns the trial of the smallest."""
    limit, smallest = options[0].target.limit, min(options, key=lambda option: estimate_memory(option).peak)
    budget = _ESTIMATED_SHARE * limit
    while True:
        choice = _fastest_within(options, budget) or smallest
        trial = attempt(choice)
        if (trial.fits and trial.memory.peak <= _COMPILED_SHARE * limit) or choice is smallest:
            return trial
        # The estimate was too low, and will be for similar settings too.
        budget = _ESTIMATED_SHARE * estimate_memory(choice).peak * min(1, limit / trial.memory.peak)


def as_flags(settings: Mapping[str, Any]) -> str:
    words = {name: " ".join(value) if isinstance(value, tuple) else str(value) for name, value in settings.items()}
    return " ".join(f"--{name} {value.lower()}" for name, value in words.items())


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def context_sizes(config: Config, devices: int) -> list[int]:
    """The values of `mesh.context` that are worth trying with that many devices, from 1 up. cuDNN needs even chunks."""
    length, most = config.data.seq_len, 1 if config.objective.name == "grpo" else config.data.seq_len // _SHORTEST_SHARE
    return [size for size in divisors(devices) if size == 1 or (size <= most and length % (4 * size) == 0)]


def _fastest_within(options: Sequence[Candidate], budget: float) -> Candidate | None:
    """Among near ties it prefers no gradient accumulation, and then the least memory."""
    timed = [(estimate_time(option).step, option) for option in options if estimate_memory(option).peak <= budget]
    least = min((seconds for seconds, _ in timed), default=0)
    fast = [option for seconds, option in timed if seconds <= _TIME_TOLERANCE * least]
    return min(fast, key=lambda option: (option.micro_batches > 1, estimate_memory(option).peak), default=None)


def _common_limit(program: Program, limit: int) -> int:
    """The smallest limit of any process, since all must choose alike. CPU processes on one host share its memory."""
    hosts, limits = zip(*all_gather_object([socket.gethostname(), limit]), strict=True)
    processes_on = collections.Counter(hosts if program.device.platform == "cpu" else ())
    return min(own // processes_on.get(host, 1) for host, own in zip(hosts, limits, strict=True))


def _previous_choice(given: Candidate, saved: Mapping[str, Any]) -> Candidate | None:
    """The checkpoint's settings, except for those that the config sets."""
    if not saved or saved.get("devices", given.device_summary) != given.device_summary:
        return None
    now, before = given.config.train, config_from_json(saved["config"]).train
    scan_layers = now.scan_layers
    if scan_layers is None and "train.scan_layers" in given.step_settings:
        scan_layers = before.scan_layers is not False  # the first release left it unset, and scanned
    rows = given.largest_micro_batch(now.micro_batch_size or before.micro_batch_size)
    return given.with_step(rows, before.remat if now.remat == "auto" else now.remat, scan_layers)


@dataclass(frozen=True)
class _Compilation(Trial):
    step: jax.stages.Compiled | None = None  # if it fits on every host
    peak: int | None = None  # bytes, if it compiled on every host


def _compile_if_fits(program: Program, candidate: Candidate) -> _Compilation:
    """Every process reaches the same answer, since they have the same limit."""
    estimate, limit = estimate_memory(candidate), candidate.target.limit
    if estimate.state > limit:
        return _Compilation(candidate, estimate, fits=False)
    try:
        step: jax.stages.Compiled | None = compile_step(program)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        step = None  # perhaps on this host alone, so it must still join the collective below
    peaks = all_gather_object(step and peak_bytes(step))
    if not all(peaks):
        return _Compilation(candidate, estimate, fits=False)
    peak = max(peaks)
    return _Compilation(candidate, estimate.with_peak(peak), peak <= limit, step if peak <= limit else None, peak)


def _out_of_memory(
    given: Candidate, attempt: Callable[[Candidate], _Compilation], is_resumed: bool
) -> OutOfMemoryError:
    """The error for a step that does not fit. It compiles smaller steps, to name settings that do."""
    limit, trial = given.target.limit, attempt(given)

    def need(trial: _Compilation) -> str:
        return gibibytes(trial.peak) if trial.peak else f"over {gibibytes(max(limit, trial.memory.state))}"

    shortage = f"this run needs {need(trial)} on each device, and {gibibytes(limit)} is free"
    log.info("The step does not fit in memory; looking for settings that do")
    changes: dict[str, Any] = {}
    for changes, smaller in memory_savings(given, may_quantize=not is_resumed):
        if (trial := attempt(smaller)).fits:
            return OutOfMemoryError(f"{shortage}. It would fit, in {need(trial)}, with: {as_flags(changes)}")
    even_so = f" With {as_flags(changes)} it still needs {need(trial)}." if changes else ""
    is_full_fine_tuning = given.config.init_from and not given.config.lora.rank
    qlora = "fine-tune it with QLoRA (lora.rank, lora.quantize), " if is_full_fine_tuning else ""
    return OutOfMemoryError(
        f"{shortage}.{even_so} Shard it over more devices (mesh.fsdp, or mesh.context for long sequences), "
        f"{qlora}shorten data.seq_len, or use a smaller model"
    )


def memory_savings(given: Candidate, may_quantize: bool = True) -> Iterator[tuple[dict[str, Any], Candidate]]:
    """Growing sets of config changes that save memory, the least costly first, each with its result.

    Those that change what the run computes come last. A run applies none of them by itself.
    """
    config, rows, remat, group = given.config, given.micro_batch_size, given.execution.remat, given.group_size
    offloaded, has_host = config.train.offload or (), given.device.platform != "cpu"
    mesh = _mesh_for_long_rows(given)
    savings: list[tuple[dict[str, Any], Any]] = [
        ({"train.micro_batch_size": rows // 4}, rows >= 8 * group),
        ({"train.micro_batch_size": group}, rows > group),
        ({"train.remat": "matmuls"}, remat == "none"),
        ({"train.remat": "qkv"}, remat in ("none", "matmuls")),
        ({"train.remat": "attention"}, remat in ("none", "matmuls", "qkv")),
        ({"train.remat": "full"}, remat != "full"),
        (mesh, mesh),
        ({"train.offload": tuple(sorted({*offloaded, "optimizer"}))}, has_host),
        ({"train.offload": ("activations", "optimizer")}, has_host),
        ({"lora.quantize": "nf4"}, config.lora.rank and may_quantize),
        ({"train.precision": "bf16-true"}, given.precision != "bf16-true"),
    ]
    changes: dict[str, Any] = {}
    best = given
    for change in [*(change for change, applies in savings if applies), None]:
        # Last, one row for each device, which needs no buffer to accumulate gradients in.
        wanted = changes | (change or {"train.batch_size": group * parts("batch", best.mesh)})
        smaller = given.with_config(override(config, wanted))
        if estimate_memory(smaller).peak < estimate_memory(best).peak:  # splitting rows may need that buffer
            changes, best = wanted, smaller
            yield changes, best


def _mesh_for_long_rows(given: Candidate) -> dict[str, int]:
    """Turns FSDP's devices into context parallelism, which shards the weights alike, and each row as well."""
    data, fsdp, context = given.mesh.shape["data"], given.mesh.shape["fsdp"], parts("seq", given.mesh)
    if (most := context_sizes(given.config, fsdp * context)[-1]) <= context:
        return {}
    return {"mesh.data": data, "mesh.fsdp": fsdp * context // most, "mesh.context": most}
