"""A plan as plain data, and in words."""

import textwrap
from typing import Any

from jaxlm.errors import gibibytes
from jaxlm.monitor.console import duration
from jaxlm.parallel.devices import peak_flops
from jaxlm.training.planner.footprint import footprint
from jaxlm.training.planner.plan import Plan
from jaxlm.training.planner.sketch import Sketch
from jaxlm.training.planner.targets import CHIPS
from jaxlm.training.planner.timing import METHOD, timing


def as_data(plan: Plan) -> dict[str, Any]:
    sketch, target = plan.sketch, plan.sketch.target
    return {
        "target": target.name,
        "devices": target.count,
        "device_kind": target.chip.device_kind,
        "settings": sketch.settings,
        "flags": sketch.flags,
        "fits": plan.fits,
        "compiled": not plan.not_compiled,
        "not_compiled_because": plan.not_compiled,
        "limit_bytes": target.limit,
        "peak_bytes": plan.memory.peak,
        **{f"{part}_bytes": size for part, size in plan.memory._asdict().items()},
        "arithmetic_peak_bytes": footprint(sketch).peak,
        "collectives": plan.collectives and {kind: found._asdict() for kind, found in plan.collectives.items()},
        "estimate": _estimate(sketch),
        "estimate_outside_matmuls": _outside_matmuls(plan),
    }


def as_text(plan: Plan) -> str:
    sketch, target, memory, estimate = plan.sketch, plan.sketch.target, plan.memory, _estimate(plan.sketch)
    source = f"by arithmetic alone: {plan.not_compiled}" if plan.not_compiled else "from the compiler"
    lines = {
        "target": [f"{target.name}: {target.count} x {target.chip.device_kind}"],
        "settings": [sketch.flags],
        "fits": [f"{'yes' if plan.fits else 'no'}: {gibibytes(memory.peak)} of {gibibytes(target.limit)} a device"],
        "memory": [source, *(f"{part:<12}{gibibytes(size):>12}" for part, size in memory._asdict().items())],
        "collectives": [
            f"{kind:<20}{places:>4} in the program, of up to {size / 2**20:,.2f} MiB"
            for kind, (places, size) in (plan.collectives or {}).items()
        ]
        or ["not compiled" if plan.not_compiled else "none"],
        "estimate": ["none: this device's rates are not known"],
    }
    if estimate:
        budget = f", {duration(estimate['total_seconds'])} in all" if estimate["total_seconds"] else ""
        lines["estimate"] = [
            f"{estimate['step_seconds']:.3g} s a step, {estimate['tokens_per_s']:,.0f} tokens/s, "
            f"MFU {estimate['mfu']:.0%}{budget}",
            ", ".join(f"{part} {seconds:.3g} s" for part, seconds in estimate["seconds_of"].items() if seconds),
            *textwrap.wrap(f"Not measured. It takes {METHOD}.", 100),
        ]
    if outside := _outside_matmuls(plan):
        kinds = list(outside["microseconds_of"].items())[:3]
        lines["overhead"] = [
            f"{outside['microseconds_per_token']:.2f} µs a token outside matmuls and attention, on each device",
            ", ".join(f"{kind} {microseconds:.2f}" for kind, microseconds in kinds),
            "Not measured. It is an estimate by XLA's cost model, without what is fused into a matmul.",
        ]
    return "\n".join(
        f"{'' if number else label:<13}{line}" for label, some in lines.items() for number, line in enumerate(some)
    )


def _outside_matmuls(plan: Plan) -> dict[str, Any] | None:
    if not plan.outside_matmuls:
        return None
    tokens = plan.sketch.tokens_at_once * plan.sketch.micro_batches
    by_kind = {kind: 1e6 * seconds / tokens for kind, seconds in plan.outside_matmuls.items()}
    return {"microseconds_per_token": sum(by_kind.values()), "microseconds_of": by_kind}


def _estimate(sketch: Sketch) -> dict[str, Any] | None:
    train, target, seconds = sketch.config.train, sketch.target, timing(sketch)
    peak = peak_flops(target.chip)
    if not peak or target.chip not in CHIPS.values():
        return None
    rate = sketch.tokens_per_step / seconds.step
    tokens = train.tokens or (train.steps and train.steps * sketch.tokens_per_step)  # epochs depend on the data
    return {
        "step_seconds": seconds.step,
        "tokens_per_s": rate,
        "mfu": rate * sketch.sizes.flops.masked / (peak * target.count),
        "total_seconds": tokens and tokens / rate,
        "seconds_of": seconds._asdict(),
        "method": METHOD,
    }
