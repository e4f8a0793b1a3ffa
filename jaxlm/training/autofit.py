"""Choosing the micro-batch size, remat policy and unrolling that a config leaves open: the fastest that fit."""

import collections
import dataclasses
import logging
import socket
from collections.abc import Mapping
from typing import Any

import jax

from jaxlm.config.loading import config_from_json
from jaxlm.parallel.distributed import all_gather_object
from jaxlm.training.memory import compile_if_fits, compile_within, out_of_memory
from jaxlm.training.planner.footprint import footprint
from jaxlm.training.planner.plan import Plan
from jaxlm.training.planner.search import best_plan, open_settings
from jaxlm.training.planner.sketch import Sketch, as_flags
from jaxlm.training.planner.targets import target_at_hand
from jaxlm.training.program import Program

log = logging.getLogger(__name__)


def autofit(program: Program, limit: int, saved: Mapping[str, Any]) -> tuple[Program, jax.stages.Compiled]:
    """The program with those settings spelt out, and its step, which needs at most `limit` bytes a device.

    `saved` are the facts of the state that the run resumes, if any. Other settings would round differently, so on
    the same devices it keeps that state's for as long as they fit.
    """
    limit = _common_limit(program, limit)
    sketch = Sketch.of(program, dataclasses.replace(target_at_hand(), limit=limit))
    options = open_settings(sketch)
    if len(options) == 1:
        program = dataclasses.replace(program, config=options[0].config)
        return program, compile_within(program, limit)

    compiled: dict[str, tuple[jax.stages.Compiled | None, int | None]] = {}

    def attempt(option: Sketch) -> Plan:
        step, peak = compiled[option.flags] = compile_if_fits(dataclasses.replace(program, config=option.config), limit)
        memory = footprint(option)
        return Plan(option, memory.with_peak(peak) if peak else memory, fits=step is not None)

    earlier = _earlier_choice(sketch, saved)
    if earlier and earlier in options and attempt(earlier).fits:
        choice, reason = earlier, "as before"
    else:
        choice, reason = best_plan(options, attempt).sketch, "estimated to be the fastest that fit"
    program = dataclasses.replace(program, config=choice.config)
    step, peak = compiled[choice.flags]
    if step is None:
        raise out_of_memory(program, peak, limit)
    log.info(f"Using {as_flags(choice.step_settings)}: {reason}")
    return program, step


def _common_limit(program: Program, limit: int) -> int:
    """The least of any process, since all must choose alike. Those on one host's CPUs share its memory."""
    hosts, limits = zip(*all_gather_object([socket.gethostname(), limit]), strict=True)
    sharers = collections.Counter(hosts if program.device.platform == "cpu" else ())
    return min(own // sharers.get(host, 1) for host, own in zip(hosts, limits, strict=True))


def _earlier_choice(sketch: Sketch, saved: Mapping[str, Any]) -> Sketch | None:
    """The saved run's settings, under any that the config gives."""
    if not saved or saved.get("devices", sketch.devices) != sketch.devices:
        return None
    now, before = sketch.config.train, config_from_json(saved["config"]).train
    scans = now.scan_layers
    if scans is None and "train.scan_layers" in sketch.step_settings:
        scans = before.scan_layers is not False  # the first release left it unset, and scanned
    rows = sketch.rows_within(now.micro_batch_size or before.micro_batch_size)
    return sketch.with_step(rows, before.remat if now.remat == "auto" else now.remat, scans)
