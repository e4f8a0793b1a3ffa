"""Whether a step fits on its devices, asked of the compiler before anything is allocated."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxlm.config.fields import override
from jaxlm.errors import OutOfMemoryError, gibibytes
from jaxlm.parallel.compiling import (
    Options,
    compile_with,
    deterministic_options,
    matmul_options,
    offline_options,
    overlap_options,
    unless_mentioned,
)
from jaxlm.parallel.cpu import cpu_options
from jaxlm.parallel.devices import is_out_of_memory
from jaxlm.parallel.distributed import all_gather_object, all_reduce_max
from jaxlm.training.program import Program
from jaxlm.training.state import abstract_frozen, abstract_state
from jaxlm.training.step import lower_step

log = logging.getLogger(__name__)


def compile_within(program: Program, limit: int) -> jax.stages.Compiled:
    """The compiled step, if it needs at most `limit` bytes a device. Otherwise says what would."""
    step, peak = compile_if_fits(program, limit)
    if step is None:
        raise out_of_memory(program, peak, limit)
    return step


def out_of_memory(program: Program, peak: int | None, limit: int) -> OutOfMemoryError:
    """For a step that does not fit. Compiles smaller ones, to name settings that do."""

    def need(program: Program, peak: int | None) -> str:
        return gibibytes(peak) if peak else f"over {gibibytes(max(limit, state_bytes(program)))}"

    shortage, smaller = f"this run needs {need(program, peak)} on each device, and {gibibytes(limit)} is free", program
    log.info("The step does not fit in memory; looking for settings that do")
    for changes in _savings(program):
        smaller = dataclasses.replace(program, config=override(program.config, changes))
        step, peak = compile_if_fits(smaller, limit)
        if step is not None:
            flags = " ".join(f"--{name} {value}" for name, value in changes.items())
            return OutOfMemoryError(f"{shortage}. It would fit, in {need(smaller, peak)}, with: {flags}")
    return OutOfMemoryError(
        f"{shortage}. With one row at a time, full remat and bf16-true it still needs {need(smaller, peak)}: "
        "shard it over more devices (mesh.fsdp), or shorten data.seq_len, or shrink the model"
    )


def compile_if_fits(program: Program, limit: int) -> tuple[jax.stages.Compiled | None, int | None]:
    """The step if it fits on every host; and the bytes that it needs, if it compiled on every host."""
    if all_reduce_max(state_bytes(program) > limit):
        return None, None
    try:
        step: jax.stages.Compiled | None = compile_step(program)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        step = None  # perhaps on this host alone, so it must still meet the others
    peaks = all_gather_object(step and peak_bytes(step))
    peak = max(peaks) if all(peaks) else None
    return None if all_reduce_max(not peak or peak > limit) else step, peak


def compile_step(program: Program, extra: Options | None = None) -> jax.stages.Compiled:
    """As a run compiles it. The TPU compiler raises an error if it does not fit."""
    train, mesh = program.config.train, program.mesh
    required = offline_options(mesh) | (deterministic_options(mesh) if train.deterministic else {})
    optional = matmul_options(mesh) | overlap_options(mesh, program.pipelines_layers)
    if program.device.platform == "cpu":
        optional = unless_mentioned(cpu_options(program.execution.dtype, train.deterministic))
    return compile_with(lower_step(program), mesh, required, optional | (extra or {}))


def peak_bytes(step: jax.stages.Compiled) -> int:
    """What one device holds while the step runs."""
    sizes: Any = step.memory_analysis()
    return int(
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    )


def state_bytes(program: Program) -> int:
    """One device's share of the weights and moments."""
    return shard_bytes((abstract_state(program), abstract_frozen(program)))


def shard_bytes(tree: Any) -> int:
    """One device's share of some arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def _savings(program: Program) -> Iterator[dict[str, Any]]:
    """Ever more changes that save memory, those that cost least first."""
    rows, remat = program.micro_batch_size, program.execution.remat
    options: list[tuple[str, Any, bool]] = [
        ("train.micro_batch_size", rows // 4, rows >= 8),
        ("train.micro_batch_size", 1, rows > 1),
        ("train.remat", "matmuls", remat == "none"),
        ("train.remat", "qkv", remat in ("none", "matmuls")),
        ("train.remat", "attention", remat in ("none", "matmuls", "qkv")),
        ("train.remat", "full", remat != "full"),
        ("train.precision", "bf16-true", program.precision != "bf16-true"),
        (
            "train.batch_size",
            program.rows_at_once // rows,
            program.config.train.batch_size > program.rows_at_once // rows,
        ),
    ]
    changes: dict[str, Any] = {}
    for name, value, saves in options:
        if saves:
            changes = changes | {name: value}
            yield changes
