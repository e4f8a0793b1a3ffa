"""A plan: what the compiler says of a sketch, or what arithmetic says where the compiler cannot."""

import dataclasses
import logging
from dataclasses import dataclass

import jax

from jaxlm.config.fields import override
from jaxlm.errors import InputError, gibibytes
from jaxlm.parallel.devices import is_out_of_memory
from jaxlm.training.memory import compile_step, peak_bytes
from jaxlm.training.planner.collectives import Collectives, collectives
from jaxlm.training.planner.cost import COST_OPTIONS, seconds_outside_matmuls
from jaxlm.training.planner.footprint import Footprint, footprint
from jaxlm.training.planner.sketch import Sketch
from jaxlm.training.program import Program

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    sketch: Sketch
    memory: Footprint
    fits: bool
    collectives: dict[str, Collectives] | None = None
    not_compiled: str | None = None  # why the memory is arithmetic's figure
    outside_matmuls: dict[str, float] | None = None  # see `seconds_outside_matmuls`


def by_arithmetic(sketch: Sketch, why: str) -> Plan:
    memory = footprint(sketch)
    return Plan(sketch, memory, memory.peak <= sketch.target.limit, not_compiled=why)


def make_plan(sketch: Sketch) -> Plan:
    target, counted = sketch.target, footprint(sketch)
    state = counted.weights + counted.optimizer
    if extra := target.missing_extra:
        return by_arithmetic(sketch, f"the compiler is not installed; install the extra [{extra}], on Linux")
    if state > target.limit:
        return by_arithmetic(sketch, "the state alone does not fit")

    log.info(f"Compiling for {target.name}, where arithmetic expects {gibibytes(counted.peak)}: {sketch.flags}")
    program = sketch.on_devices()
    if program.config.train.deterministic and target.chip.platform == "gpu" and not target.present:
        log.warning("train.deterministic needs cuBLAS, which needs a GPU; compiling without it")
        program = dataclasses.replace(program, config=override(program.config, {"train.deterministic": False}))
    try:
        step = _compile(program)
    except jax.errors.JaxRuntimeError as error:
        cause = " ".join(str(error).partition("\n")[0].split())[:300]
        if is_out_of_memory(error):
            return Plan(sketch, counted, fits=False, not_compiled=f"the compiler refused it: {cause}")
        if target.present:
            raise
        return by_arithmetic(sketch, f"jax {jax.__version__} failed to compile it without the devices: {cause}")
    memory, text = counted.with_peak(peak_bytes(step)), step.as_text() or ""
    outside = seconds_outside_matmuls(text, target.chip.memory_rate) if target.chip.platform == "gpu" else None
    return Plan(sketch, memory, memory.peak <= target.limit, collectives(text), outside_matmuls=outside)


def _compile(program: Program) -> jax.stages.Compiled:
    """As a run does, `auto` falls back on XLA's attention where the device's own kernel refuses a dtype or a shape."""
    options = COST_OPTIONS if program.device.platform == "gpu" else None
    try:
        return compile_step(program, options)
    except NotImplementedError as error:
        if program.config.train.attention != "auto":
            raise InputError(f"train.attention={program.config.train.attention} cannot run this: {error}") from None
        log.warning(f"compiling with XLA's attention: {error}")
        return compile_step(dataclasses.replace(program, kernel="xla"), options)
