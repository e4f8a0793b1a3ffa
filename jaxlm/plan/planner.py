"""Makes a plan: chooses settings for a target, compiles the step for it, and reports memory, collectives and time."""

import contextlib
import itertools
import logging
import textwrap
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm._compat import cudnn_limits_of
from jaxlm.config import Config, MeshConfig
from jaxlm.config.fields import override
from jaxlm.data.new_tokens import with_tokens
from jaxlm.data.prepare import TRAINED_VOCAB_SIZE
from jaxlm.data.tokenizer import open_tokenizer
from jaxlm.errors import InputError, gibibytes, refuse
from jaxlm.kernels.attention_pallas import check_hopper_support
from jaxlm.kernels.selection import candidates
from jaxlm.monitor.console import duration
from jaxlm.parallel.compiling import Options
from jaxlm.parallel.devices import is_out_of_memory, peak_flops
from jaxlm.parallel.sharding import abstract_mesh, build_mesh, division_problems
from jaxlm.plan.hlo import COST_OPTIONS, HAS_COST_MODEL, Collectives, collectives, seconds_outside_matmuls
from jaxlm.plan.targets import OfflineTarget
from jaxlm.training.autofit import (
    Trial,
    as_flags,
    compile_step,
    context_sizes,
    divisors,
    fastest_that_fits,
    fit_sampling,
    memory_savings,
    peak_bytes,
    sampling_peak,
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
    host_bytes,
    sampling_seconds,
)
from jaxlm.training.reference import other_model
from jaxlm.training.starting_point import open_reference, starting_point
from jaxlm.training.state import OtherModel, Program
from jaxlm.training.step_checks import check_step, group_problems, reference_problems

log = logging.getLogger(__name__)

_METHOD = (
    f"matmuls at {MATMUL_EFFICIENCY:.0%} of the chip's peak, recomputation included; weights and activations at its "
    f"memory bandwidth; collectives at {LINK_EFFICIENCY:.0%} of its link bandwidth, with only FSDP's overlapping the "
    "matmuls"
)


@dataclass(frozen=True)
class Plan(Trial):
    collectives: dict[str, Collectives] | None = None
    not_compiled: str | None = None  # why the memory is only an estimate
    outside_matmuls: dict[str, float] | None = None  # see `seconds_outside_matmuls`
    dropped_axes: tuple[str, ...] = ()  # those of the config's mesh that a search has set to 1

    @property
    def settings(self) -> dict[str, Any]:
        return {f"mesh.{axis}": 1 for axis in self.dropped_axes} | self.candidate.settings

    @property
    def would_fit_with(self) -> str | None:
        """If it does not fit: the flags of the first of `memory_savings` that is estimated to."""
        limit, excess = self.candidate.target.limit, max(self.memory.peak - estimate_memory(self.candidate).peak, 0)
        savings = () if self.fits or self.memory.peak <= limit else memory_savings(self.candidate)
        return next((as_flags(flags) for flags, each in savings if estimate_memory(each).peak + excess <= limit), None)


def make_plan(config: Config, target: Target, search: bool = False) -> Plan:
    """Plans with the settings that a run would choose. A `search` also chooses the mesh, micro-batch size and remat."""
    config = resolve_config(config)
    if search:
        config = override(config, {"train.micro_batch_size": None, "train.remat": "auto"})
    # Tracing a custom objective needs a mesh of real devices, and any will do.
    alone = Candidate(config, build_mesh(MeshConfig(), jax.local_devices()[:1]), target=target)
    check_step(alone)
    other = other_model(config, open_reference(config))
    if search:
        options = _all_candidates(config, target, alone.group_size, other)
    else:
        options = step_candidates(make_candidate(config, target, other))
    plan = fastest_that_fits(options, _compiled_plan)
    given = (axis for axis, size in vars(config.mesh).items() if size not in (None, 1))
    plan = replace(plan, dropped_axes=tuple(axis for axis in given if axis not in plan.candidate.mesh.shape))
    if config.objective.name != "grpo":
        return plan
    sampler = fit_sampling(plan.candidate, {})
    return replace(plan, candidate=sampler, fits=plan.fits and sampling_peak(sampler) <= target.limit)


def resolve_config(config: Config) -> Config:
    """Fills in the model's shape. This reads the config and tokenizer of `init_from`, but no weights and no data."""
    config, _, inherited = starting_point(config)
    if config.model.vocab_size:
        return config
    data = config.data
    tokenizer = open_tokenizer(data.tokenizer, data.version) if data.tokenizer else inherited
    size = with_tokens(tokenizer, data.add_tokens).vocab_size if tokenizer else TRAINED_VOCAB_SIZE
    return override(config, {"model.vocab_size": size})


def make_candidate(config: Config, target: Target, other: OtherModel | None = None) -> Candidate:
    """Lays a resolved config over the target. Refuses a mesh or an attention kernel that a run there would refuse."""
    mesh = abstract_mesh(config.mesh, target.count, target.slices)
    refuse(division_problems(config, mesh))
    if "pallas-hopper" in candidates(config.train.attention, target.chip.platform):
        check_hopper_support(config.model.head_dim, jnp.bfloat16, target.device)
    candidate = Candidate(override(config, {"mesh": MeshConfig(**mesh.shape)}), mesh, other=other, target=target)
    refuse([*group_problems(candidate, candidate.group_size), *reference_problems(candidate)])
    return candidate


def estimated_plan(candidate: Candidate, why_not_compiled: str) -> Plan:
    memory = estimate_memory(candidate)
    return Plan(candidate, memory, memory.peak <= candidate.target.limit, not_compiled=why_not_compiled)


def _all_candidates(config: Config, target: Target, group_size: int, other: OtherModel | None) -> list[Candidate]:
    """Every mesh with all its step settings. None of them changes what the run computes, beyond rounding."""
    candidates(config.train.attention, target.chip.platform)  # raises here, where the error is not suppressed
    meshes = []
    sizes = divisors(target.count)
    experts, contexts = sizes if config.model.experts else [1], context_sizes(config, target.count)
    for tensor, context, expert, fsdp in itertools.product(sizes, contexts, experts, sizes):
        with contextlib.suppress(InputError):
            mesh = MeshConfig(fsdp=fsdp, expert=expert, context=context, tensor=tensor)
            meshes.append(make_candidate(override(config, {"mesh": mesh}), target, other))
    if not meshes:
        raise InputError(
            f"no mesh of {target.count} devices divides this model and its batch of {config.train.batch_size} rows; "
            f"make train.batch_size a multiple of {target.count * group_size}"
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
    program, has_costs = candidate.on_devices(), getattr(target.device, "compute_capability", None) in HAS_COST_MODEL
    if program.config.train.deterministic and target.chip.platform == "gpu" and not target.present:
        log.warning("train.deterministic needs cuBLAS, which needs a GPU; compiling without it")
        program = replace(program, config=override(program.config, {"train.deterministic": False}))
    try:
        with contextlib.nullcontext() if target.present else cudnn_limits_of(target.chip):
            step = _compile(program, COST_OPTIONS if has_costs else {})
    except jax.errors.JaxRuntimeError as error:
        cause = " ".join(str(error).partition("\n")[0].split())[:300]
        if is_out_of_memory(error):
            return Plan(candidate, estimate, fits=False, not_compiled=f"the compiler refused it: {cause}")
        if target.present:
            raise
        return estimated_plan(candidate, f"jax {jax.__version__} failed to compile it without the devices: {cause}")
    memory, text = estimate.with_peak(peak_bytes(step)), step.as_text() or ""
    outside = seconds_outside_matmuls(text, target.chip.memory_rate) if has_costs else None
    return Plan(candidate, memory, memory.peak <= target.limit, collectives(text), outside_matmuls=outside)


def _compile(program: Program, options: Options) -> jax.stages.Compiled:
    """As in a run, `train.attention=auto` falls back on XLA's attention if a kernel refuses a dtype or a shape."""
    try:
        return compile_step(program, options)
    except NotImplementedError as error:
        if program.config.train.attention != "auto":
            raise InputError(f"train.attention={program.config.train.attention} cannot run this: {error}") from None
        log.warning(f"compiling with XLA's attention: {error}")
        return compile_step(replace(program, kernel="xla"), options)


# --- Printing a plan ---


def as_json(plan: Plan) -> dict[str, Any]:
    candidate, target = plan.candidate, plan.candidate.target
    return {
        "target": target.name,
        "devices": target.count,
        "device_kind": target.chip.device_kind,
        "settings": plan.settings,
        "flags": as_flags(plan.settings),
        "fits": plan.fits,
        "would_fit_with": plan.would_fit_with,
        "compiled": not plan.not_compiled,
        "not_compiled_because": plan.not_compiled,
        "limit_bytes": target.limit,
        "peak_bytes": plan.memory.peak,
        **{f"{part}_bytes": size for part, size in plan.memory._asdict().items()},
        "host_bytes": host_bytes(candidate),
        "arithmetic_peak_bytes": estimate_memory(candidate).peak,
        "collectives": plan.collectives and {kind: found._asdict() for kind, found in plan.collectives.items()},
        "estimate": _time_estimate(candidate),
        "estimate_outside_matmuls": _outside_matmuls(plan),
        "estimate_of_sampling": _sampling(candidate),
    }


def as_text(plan: Plan) -> str:
    candidate, target, memory = plan.candidate, plan.candidate.target, plan.memory
    source = f"estimated, not compiled: {plan.not_compiled}" if plan.not_compiled else "from the compiler"
    lines = {
        "target": [f"{target.name}: {target.count} x {target.chip.device_kind}"],
        "settings": [as_flags(plan.settings)],
        "fits": [f"{'yes' if plan.fits else 'no'}: {gibibytes(memory.peak)} of {gibibytes(target.limit)} a device"],
        "memory": [source, *(f"{part:<12}{gibibytes(size):>12}" for part, size in memory._asdict().items())],
        "collectives": [
            f"{kind:<20}{places:>4} in the program, of up to {size / 2**20:,.2f} MiB"
            for kind, (places, size) in (plan.collectives or {}).items()
        ]
        or ["not compiled" if plan.not_compiled else "none"],
        "estimate": ["none: this device's speed is not known"],
    }
    if flags := plan.would_fit_with:
        lines["fits"].append(f"estimated to fit with: {flags}")
    if size := host_bytes(candidate):
        lines["memory"].append(f"{'on the host':<12}{gibibytes(size):>12}, for each device")
    if estimate := _time_estimate(candidate):
        budget = f", {duration(estimate['total_seconds'])} in all" if estimate["total_seconds"] else ""
        lines["estimate"] = [
            f"{estimate['step_seconds']:.3g} s a step, {estimate['tokens_per_s']:,.0f} tokens/s, "
            f"MFU {estimate['mfu']:.0%}{budget}",
            ", ".join(f"{part} {seconds:.3g} s" for part, seconds in estimate["seconds_of"].items() if seconds),
            *textwrap.wrap(f"Not measured. It assumes {_METHOD}.", 100),
        ]
    if sampling := _sampling(candidate):
        peak, prompts = gibibytes(sampling["peak_bytes"]), sampling["prompts_at_once"]
        lines["sampling"] = [f"estimated, not compiled: {peak} a device, with {prompts} prompts at once"]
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


def _sampling(candidate: Candidate) -> dict[str, int] | None:
    if not candidate.prompts_at_once:
        return None
    return {"prompts_at_once": candidate.prompts_at_once, "peak_bytes": sampling_peak(candidate)}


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
    sampling = {"sampling": sampling_seconds(candidate)} if candidate.prompts_at_once else {}
    step_seconds = seconds.step + sum(sampling.values())
    rate = candidate.tokens_per_step / step_seconds
    tokens = train.tokens or (train.steps and train.steps * candidate.tokens_per_step)  # epochs depend on the data
    return {
        "step_seconds": step_seconds,
        "tokens_per_s": rate,
        "mfu": rate * candidate.sizes.flops.masked / (peak * target.count),
        "total_seconds": tokens and tokens / rate,
        "seconds_of": seconds._asdict() | sampling,
        "method": _METHOD,
    }
