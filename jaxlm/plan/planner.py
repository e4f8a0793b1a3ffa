"""Makes a plan: chooses settings for a target, compiles the step for it, and reports memory, collectives and time."""

import collections
import contextlib
import logging
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlm.config import Config, MeshConfig
from jaxlm.config.fields import override
from jaxlm.data.prepare import TRAINED_VOCAB_SIZE
from jaxlm.data.tokenizer import open_tokenizer
from jaxlm.errors import InputError, gibibytes, refuse
from jaxlm.kernels.attention_accelerators import check_hopper_support
from jaxlm.kernels.selection import candidates
from jaxlm.monitor.console import duration
from jaxlm.parallel.compiling import Options
from jaxlm.parallel.devices import is_out_of_memory, peak_flops
from jaxlm.parallel.sharding import abstract_mesh, build_mesh, division_problems
from jaxlm.plan.targets import OfflineTarget
from jaxlm.training.autofit import (
    Trial,
    as_flags,
    compile_step,
    divisors,
    fastest_that_fits,
    peak_bytes,
    step_candidates,
)
from jaxlm.training.estimates import (
    CHIPS,
    LINK_EFFICIENCY,
    MATMUL_EFFICIENCY,
    Candidate,
    Target,
    estimate_memory,
    estimate_time,
)
from jaxlm.training.starting_point import starting_point
from jaxlm.training.state import Program
from jaxlm.training.step_checks import check_step

log = logging.getLogger(__name__)

COST_OPTIONS: Options = {"xla_gpu_collect_cost_model_stats": True}
"""With these, the GPU compiler writes its cost model's estimate for each fusion into the text."""

_METHOD = (
    f"matmuls at {MATMUL_EFFICIENCY:.0%} of the chip's peak, recomputation included; weights and activations at its "
    f"memory bandwidth; collectives at {LINK_EFFICIENCY:.0%} of its link bandwidth, with only FSDP's overlapping the "
    "matmuls"
)


class Collectives(NamedTuple):
    """The collectives of one kind."""

    places: int  # in the program. One inside a loop counts once
    largest_bytes: int  # of one result, on one device


@dataclass(frozen=True)
class Plan(Trial):
    collectives: dict[str, Collectives] | None = None
    not_compiled: str | None = None  # why the memory is only an estimate
    outside_matmuls: dict[str, float] | None = None  # see `seconds_outside_matmuls`


def make_plan(config: Config, target: Target, search: bool = False) -> Plan:
    """Plans with the settings that a run would choose. A `search` also chooses the mesh, micro-batch size and remat."""
    config = resolve_config(config)
    if search:
        config = override(config, {"train.micro_batch_size": None, "train.remat": "auto"})
    # Tracing a custom objective needs a mesh of real devices, and any will do.
    check_step(Candidate(config, build_mesh(MeshConfig(), jax.local_devices()[:1]), target=target))
    options = _all_candidates(config, target) if search else step_candidates(make_candidate(config, target))
    return fastest_that_fits(options, _compiled_plan)


def resolve_config(config: Config) -> Config:
    """Fills in the model's shape. This reads the config and tokenizer of `init_from`, but no weights and no data."""
    config = starting_point(config).config
    if config.model.vocab_size:
        return config
    data = config.data
    vocab_size = open_tokenizer(data.tokenizer, data.version).vocab_size if data.tokenizer else TRAINED_VOCAB_SIZE
    return override(config, {"model.vocab_size": vocab_size})


def make_candidate(config: Config, target: Target) -> Candidate:
    """Lays a resolved config over the target. Refuses a mesh or an attention kernel that a run there would refuse."""
    mesh = abstract_mesh(config.mesh, target.count, target.slices)
    refuse(division_problems(config, mesh))
    if "pallas-hopper" in candidates(config.train.attention, target.chip.platform):
        check_hopper_support(config.model.head_dim, jnp.bfloat16, target.device)
    return Candidate(override(config, {"mesh": MeshConfig(**mesh.shape)}), mesh, target=target)


def estimated_plan(candidate: Candidate, why_not_compiled: str) -> Plan:
    memory = estimate_memory(candidate)
    return Plan(candidate, memory, memory.peak <= candidate.target.limit, not_compiled=why_not_compiled)


def _all_candidates(config: Config, target: Target) -> list[Candidate]:
    """Every mesh with all its step settings. None of them changes what the run computes, beyond rounding."""
    candidates(config.train.attention, target.chip.platform)  # raises here, where the error is not suppressed
    meshes = []
    for tensor in divisors(target.count):
        for fsdp in divisors(target.count // tensor):
            with contextlib.suppress(InputError):
                meshes.append(make_candidate(override(config, {"mesh": MeshConfig(fsdp=fsdp, tensor=tensor)}), target))
    if not meshes:
        raise InputError(
            f"no mesh of {target.count} devices divides this model and its batch of {config.train.batch_size} rows; "
            f"make train.batch_size a multiple of {target.count}"
        )
    return [option for mesh in meshes for option in step_candidates(mesh)]


def _compiled_plan(candidate: Candidate) -> Plan:
    """Falls back on the estimate where the step cannot be compiled."""
    target, estimate = candidate.target, estimate_memory(candidate)
    if isinstance(target, OfflineTarget) and (extra := target.missing_extra):
        return estimated_plan(candidate, f"the compiler is not installed; install the extra [{extra}], on Linux")
    if estimate.state > target.limit:
        return estimated_plan(candidate, "the weights and optimizer state alone do not fit")

    log.info(f"Compiling for {target.name}, estimated at {gibibytes(estimate.peak)}: {as_flags(candidate.settings)}")
    program = candidate.on_devices()
    if program.config.train.deterministic and target.chip.platform == "gpu" and not target.present:
        log.warning("train.deterministic needs cuBLAS, which needs a GPU; compiling without it")
        program = replace(program, config=override(program.config, {"train.deterministic": False}))
    try:
        step = _compile(program)
    except jax.errors.JaxRuntimeError as error:
        cause = " ".join(str(error).partition("\n")[0].split())[:300]
        if is_out_of_memory(error):
            return Plan(candidate, estimate, fits=False, not_compiled=f"the compiler refused it: {cause}")
        if target.present:
            raise
        return estimated_plan(candidate, f"jax {jax.__version__} failed to compile it without the devices: {cause}")
    memory, text = estimate.with_peak(peak_bytes(step)), step.as_text() or ""
    outside = seconds_outside_matmuls(text, target.chip.memory_rate) if target.chip.platform == "gpu" else None
    return Plan(candidate, memory, memory.peak <= target.limit, collectives(text), outside_matmuls=outside)


def _compile(program: Program) -> jax.stages.Compiled:
    """As in a run, `train.attention=auto` falls back on XLA's attention if a kernel refuses a dtype or a shape."""
    options = COST_OPTIONS if program.device.platform == "gpu" else None
    try:
        return compile_step(program, options)
    except NotImplementedError as error:
        if program.config.train.attention != "auto":
            raise InputError(f"train.attention={program.config.train.attention} cannot run this: {error}") from None
        log.warning(f"compiling with XLA's attention: {error}")
        return compile_step(replace(program, kernel="xla"), options)


# --- Reading the compiled step's HLO text ---

_KINDS = "all-gather|reduce-scatter|all-reduce|all-to-all|collective-permute"
# An asynchronous collective is counted where it ends, since only that line has its result's shape alone.
_COLLECTIVE = re.compile(rf"^\s*(?:ROOT )?%\S+ = (.*?) ({_KINDS})(?:-done)?\(", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w-]+)\S* = (.*?) ([\w-]+)\(.*", re.MULTILINE)
_ESTIMATE = re.compile(r'"exec_time_us":([\d.e+-]+)[^}]*"name":"([\w-]*)"')


def collectives(text: str) -> dict[str, Collectives]:
    found: dict[str, list[int]] = {}
    for result, kind in _COLLECTIVE.findall(text):
        found.setdefault(kind, []).append(sum(array_bytes(result)))
    return {kind: Collectives(len(sizes), max(sizes)) for kind, sizes in sorted(found.items())}


def array_bytes(shapes: str) -> Iterator[int]:
    """The size of each array in a text such as `(f32[8,128], bf16[4])`."""
    for bits, sizes in _ARRAY.findall(shapes):
        yield math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8


class Instruction(NamedTuple):
    name: str  # without its number
    shape: str
    opcode: str
    line: str
    body: str  # of the computation that it calls, if any
    runs: int  # in a step


def instructions(text: str) -> Iterator[Instruction]:
    """In the program's order, with those of loops and calls in their place. A loop of unknown length counts once."""
    bodies = {entry or name: body for entry, name, body in _COMPUTATION.findall(text)}

    def visit(computation: str, runs: int) -> Iterator[Instruction]:
        for found in _INSTRUCTION.finditer(computation):
            line, (name, shape, opcode) = found[0], found.groups()
            called = re.search(r"(?:body|calls|to_apply)=%([\w.-]+)", line)
            body = bodies[called[1]] if called else ""
            if opcode in ("while", "call"):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)', line)
                yield from visit(body, runs * int(trips[1] if trips else 1))
            else:
                yield Instruction(name, shape, opcode, line, body, runs)

    return visit(bodies["ENTRY "], 1)


def seconds_outside_matmuls(text: str, memory_rate: float) -> dict[str, float]:
    """A GPU step's seconds by kind of kernel, slowest first. The text must be compiled with `COST_OPTIONS`.

    Matmuls, attention and collectives are left out: with no GPU they are not autotuned, so their figures mean nothing.
    XLA gives no estimate for a copy, so a copy counts at `memory_rate`.
    """
    seconds: dict[str, float] = collections.defaultdict(float)
    for each in instructions(text):
        if re.search(r" (dot|custom-call|all-\w+|reduce-scatter|collective-permute)(-start)?\(", each.line + each.body):
            continue
        if estimates := {model: float(time) for time, model in _ESTIMATE.findall(each.line)}:
            # The first model is for Triton's fusions, and the unnamed one for all others.
            seconds[each.name] += each.runs * (estimates.get("indexing-cost-model") or estimates.get("", 0)) / 1e6
        elif each.opcode in ("copy", "fusion-start"):  # the second slices a loop's stack, on another stream
            moved = min(array_bytes(each.body or each.shape), key=lambda size: (size <= 8, size), default=0)
            seconds[each.name] += each.runs * 2 * moved / memory_rate
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


# --- Printing a plan ---


def as_json(plan: Plan) -> dict[str, Any]:
    candidate, target = plan.candidate, plan.candidate.target
    return {
        "target": target.name,
        "devices": target.count,
        "device_kind": target.chip.device_kind,
        "settings": candidate.settings,
        "flags": as_flags(candidate.settings),
        "fits": plan.fits,
        "compiled": not plan.not_compiled,
        "not_compiled_because": plan.not_compiled,
        "limit_bytes": target.limit,
        "peak_bytes": plan.memory.peak,
        **{f"{part}_bytes": size for part, size in plan.memory._asdict().items()},
        "arithmetic_peak_bytes": estimate_memory(candidate).peak,
        "collectives": plan.collectives and {kind: found._asdict() for kind, found in plan.collectives.items()},
        "estimate": _time_estimate(candidate),
        "estimate_outside_matmuls": _outside_matmuls(plan),
    }


def as_text(plan: Plan) -> str:
    candidate, target, memory = plan.candidate, plan.candidate.target, plan.memory
    source = f"estimated, not compiled: {plan.not_compiled}" if plan.not_compiled else "from the compiler"
    lines = {
        "target": [f"{target.name}: {target.count} x {target.chip.device_kind}"],
        "settings": [as_flags(candidate.settings)],
        "fits": [f"{'yes' if plan.fits else 'no'}: {gibibytes(memory.peak)} of {gibibytes(target.limit)} a device"],
        "memory": [source, *(f"{part:<12}{gibibytes(size):>12}" for part, size in memory._asdict().items())],
        "collectives": [
            f"{kind:<20}{places:>4} in the program, of up to {size / 2**20:,.2f} MiB"
            for kind, (places, size) in (plan.collectives or {}).items()
        ]
        or ["not compiled" if plan.not_compiled else "none"],
        "estimate": ["none: this device's speed is not known"],
    }
    if estimate := _time_estimate(candidate):
        budget = f", {duration(estimate['total_seconds'])} in all" if estimate["total_seconds"] else ""
        lines["estimate"] = [
            f"{estimate['step_seconds']:.3g} s a step, {estimate['tokens_per_s']:,.0f} tokens/s, "
            f"MFU {estimate['mfu']:.0%}{budget}",
            ", ".join(f"{part} {seconds:.3g} s" for part, seconds in estimate["seconds_of"].items() if seconds),
            *textwrap.wrap(f"Not measured. It assumes {_METHOD}.", 100),
        ]
    if outside := _outside_matmuls(plan):
        kinds = list(outside["microseconds_of"].items())[:3]
        lines["overhead"] = [
            f"{outside['microseconds_per_token']:.2f} µs a token outside matmuls and attention, on each device",
            ", ".join(f"{kind} {microseconds:.2f}" for kind, microseconds in kinds),
            "Not measured. XLA's cost model estimates it, and leaves out work that is fused into a matmul.",
        ]
    return "\n".join(
        f"{'' if number else label:<13}{line}" for label, some in lines.items() for number, line in enumerate(some)
    )


def _outside_matmuls(plan: Plan) -> dict[str, Any] | None:
    if not plan.outside_matmuls:
        return None
    tokens = plan.candidate.tokens_at_once * plan.candidate.micro_batches
    by_kind = {kind: 1e6 * seconds / tokens for kind, seconds in plan.outside_matmuls.items()}
    return {"microseconds_per_token": sum(by_kind.values()), "microseconds_of": by_kind}


def _time_estimate(candidate: Candidate) -> dict[str, Any] | None:
    train, target, seconds = candidate.config.train, candidate.target, estimate_time(candidate)
    peak = peak_flops(target.chip)
    if not peak or target.chip not in CHIPS.values():
        return None
    rate = candidate.tokens_per_step / seconds.step
    tokens = train.tokens or (train.steps and train.steps * candidate.tokens_per_step)  # epochs depend on the data
    return {
        "step_seconds": seconds.step,
        "tokens_per_s": rate,
        "mfu": rate * candidate.sizes.flops.masked / (peak * target.count),
        "total_seconds": tokens and tokens / rate,
        "seconds_of": seconds._asdict(),
        "method": _METHOD,
    }
