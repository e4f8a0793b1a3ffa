"""Reads a compiled step's HLO text: its instructions, its collectives and the GPU compiler's time estimates."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxlm.parallel.compiling import Options

COST_OPTIONS: Options = {"xla_gpu_collect_cost_model_stats": True}
"""With these, the GPU compiler writes its cost model's estimate for each fusion into the text."""
HAS_COST_MODEL = ("9.0", "10.0")
"""The compute capabilities for which it can. On others, those options make it fail."""

_KINDS = "all-gather|reduce-scatter|all-reduce|all-to-all|collective-permute"
# An asynchronous collective is counted where it ends, since only that line has its result's shape alone.
_COLLECTIVE = re.compile(rf"^\s*(?:ROOT )?%\S+ = (.*?) ({_KINDS})(?:-done)?\(", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w-]+)\S* = (.*?) ([\w-]+)\(.*", re.MULTILINE)
_ESTIMATE = re.compile(r'"exec_time_us":([\d.e+-]+)[^}]*"name":"([\w-]*)"')


class Collectives(NamedTuple):
    """The collectives of one kind."""

    places: int  # in the program. One inside a loop counts once
    largest_bytes: int  # of one result, on one device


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
