"""The best mesh, micro-batch and remat policy for a target: narrowed by arithmetic, and confirmed by compiling."""

import contextlib
import typing
from collections.abc import Iterator

from jaxlm.config import Config, MeshConfig
from jaxlm.config.fields import override
from jaxlm.config.sections import Remat
from jaxlm.errors import InputError
from jaxlm.kernels.selection import candidates
from jaxlm.parallel.mesh import row_shards
from jaxlm.training.planner.footprint import footprint
from jaxlm.training.planner.plan import Plan, make_plan
from jaxlm.training.planner.sketch import Sketch, sketch
from jaxlm.training.planner.targets import Target
from jaxlm.training.planner.timing import timing

_HEADROOM = 0.85  # for arithmetic's error, and for validation and saving
_AS_FAST = 1.02  # the estimate cannot tell such settings apart, so the smallest wins


def search(config: Config, target: Target) -> Plan:
    """The plan of the fastest settings that fit. If none does, that of the smallest."""
    options = list(every_setting(config, target))
    room = _HEADROOM * target.limit
    while True:
        choice = fastest_within(options, room)
        plan = make_plan(choice or min(options, key=lambda option: footprint(option).peak))
        if plan.fits or not choice:
            return plan
        # Arithmetic fell short here, and will for settings like these.
        room = _HEADROOM * footprint(choice).peak * min(1, target.limit / plan.memory.peak)


def fastest_within(options: list[Sketch], room: float) -> Sketch | None:
    timed = [(timing(option).step, option) for option in options if footprint(option).peak <= room]
    least = min((seconds for seconds, _ in timed), default=0)
    fast = [option for seconds, option in timed if seconds <= _AS_FAST * least]
    return min(fast, key=lambda option: footprint(option).peak, default=None)


def every_setting(config: Config, target: Target) -> Iterator[Sketch]:
    """None of them changes what the run computes, beyond rounding."""
    candidates(config.train.attention, target.chip.platform)
    meshes = []
    for tensor in _divisors(target.count):
        for fsdp in _divisors(target.count // tensor):
            with contextlib.suppress(InputError):
                meshes.append(sketch(override(config, {"mesh": MeshConfig(fsdp=fsdp, tensor=tensor)}), target))
    if not meshes:
        raise InputError(
            f"no mesh of {target.count} devices divides this model and its batch of {config.train.batch_size} rows; "
            f"make train.batch_size a multiple of {target.count}"
        )
    for each in meshes:
        for rows in _divisors(config.train.batch_size // row_shards(each.mesh)):
            yield from (each.with_step(rows, remat) for remat in typing.get_args(Remat))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
