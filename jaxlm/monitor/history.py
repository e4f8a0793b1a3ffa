"""Reads a run folder for the report. The run may be writing to it, or may have been killed in the middle of a line."""

import codecs
import contextlib
import datetime
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.json

from jaxlm.errors import Diverged, InputError, StorageError, printable
from jaxlm.monitor.records import Row, is_number, parse_line
from jaxlm.storage import full_path, read_bytes

log = logging.getLogger(__name__)

T = TypeVar("T")

# Kinds of event.
_ENDS = ("finished", "paused", "interrupted", "diverged", "failed")
_ROUTINE = ("sample", "worker_started")
_REWINDS = ("started", "resumed", "recovered", "rolled_back")
_MARKS = {"resumed": "restart", "recovered": "restart", "rolled_back": "rollback"}
_MARKS |= dict.fromkeys(("changed", "branched", "stage"), "change")

_STEP_SCHEMA = pa.schema({"step": pa.float64()})


class Incident(NamedTuple):
    """An event in words."""

    time: str
    title: str
    step: int | None
    cause: str
    details: str
    mark: str | None  # on the charts: "restart", "rollback" or "change"
    event: Row


@dataclass(frozen=True)
class History:
    folder: str
    settings: dict[str, Any]  # by dotted name
    metrics: dict[str, np.ndarray]  # every numeric column, with NaN in the rows that lack it
    events: list[Row]
    incidents: list[Incident]  # the events worth listing

    def column(self, metric: str) -> np.ndarray:
        """All NaN for a metric that was never logged."""
        return self.metrics[metric] if metric in self.metrics else np.full(len(self.metrics["step"]), np.nan)

    def known(self, metric: str) -> np.ndarray:
        values = self.column(metric)
        return values[np.isfinite(values)]

    def latest(self, metric: str) -> float | None:
        known = self.known(metric)
        return float(known[-1]) if known.size else None

    def status(self) -> str:
        """A killed run is "in progress", since its folder looks like a live run's."""
        kinds = (event["event"] for event in reversed(self.events) if event.get("code") != Diverged.exit_code)
        last = next((kind for kind in kinds if kind in (*_ENDS, *_REWINDS, "worker_started")), None)
        return last if last in _ENDS else "in progress"

    def samples(self) -> list[Row]:
        """The generated samples, without those of steps that were undone."""
        kept: list[Row] = []
        for event in self.events:
            if event["event"] == "sample":
                kept.append(event)
            elif event["event"] in _REWINDS and event.get("step") is not None:
                kept = [sample for sample in kept if sample["step"] <= event["step"]]
        return kept


def read_history(name: str, children: tuple[str, ...] = ()) -> History:
    """A branch begins with its parent's metrics and changes. `children` are the runs that branched from this one."""
    run = _read_own(name)
    branch = next((each.event for each in reversed(run.incidents) if each.event["event"] == "branched"), None)
    if not branch or not (parent := _parent(run.folder, branch, (*children, run.folder))):
        return run
    before, after = parent.column("step") <= branch["step"], run.column("step") > branch["step"]
    names = parent.metrics | run.metrics
    metrics = {name: np.concatenate([parent.column(name)[before], run.column(name)[after]]) for name in names}
    inherited = [each for each in parent.incidents if each.mark == "change" and (each.step or 0) < branch["step"]]
    return replace(run, metrics=metrics, incidents=inherited + run.incidents)


def _parent(folder: str, branch: Row, children: tuple[str, ...]) -> History | None:
    """It looks beside the branch first, since runs are often copied together."""
    beside = f"{os.path.dirname(folder)}/{os.path.basename(branch['parent'])}"
    for place in dict.fromkeys([beside, branch["parent"]]):
        with contextlib.suppress(InputError, StorageError, OSError):
            if full_path(place) not in children:
                parent = read_history(place, children)
                losses = parent.column("loss")[parent.column("step") <= branch["step"]]
                if losses.size and branch.get("parent_loss") in (None, losses[-1]):
                    return parent
    log.warning(printable(f"{folder} is drawn without its parent, since {branch['parent']} no longer holds that run"))
    return None


def _read_own(name: str) -> History:
    folder = full_path(name)
    config, rows, events = (_read(f"{folder}/{file}") for file in ("config.json", "metrics.jsonl", "events.jsonl"))
    if not (config or rows):
        raise InputError(f"{name} is not a run folder: it has no config.json and no metrics.jsonl")
    try:
        settings = dict(_flattened(json.loads(config or b"{}")))
    except (ValueError, AttributeError, RecursionError) as error:
        if not rows:
            raise InputError(f"{folder}/config.json is not a run's config: {error}") from None
        log.warning(f"{folder}/config.json is damaged, and is ignored: {error}")
        settings = {}
    happened = _objects(events, f"{folder}/events.jsonl", _valid_incident)
    metrics = _columns(rows, f"{folder}/metrics.jsonl")
    return History(folder, settings, metrics, [each.event for each in happened], _worth_listing(happened))


def _read(path: str) -> bytes:
    try:
        return read_bytes(path).removeprefix(codecs.BOM_UTF8)
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _columns(content: bytes, path: str) -> dict[str, np.ndarray]:
    end = content.rfind(b"\n") + 1
    table = _parse_with_arrow(content, end)
    if table is None:
        table, end = _STEP_SCHEMA.empty_table(), 0
    rows = _objects(content[end:], path, dict)  # only an unfinished last line, unless the file is damaged
    columns = {}
    for name in dict.fromkeys([*table.column_names, *(name for row in rows for name in row)]):
        first = table[name].to_numpy() if name in table.column_names else np.full(len(table), np.nan)
        last = [float(row[name]) if is_number(row.get(name)) else np.nan for row in rows]
        columns[name] = np.concatenate([first, last])
    has_step = np.isfinite(columns["step"])
    if not has_step.all():
        log.warning(f"{path}: ignoring {np.sum(~has_step):,} of its rows, whose step is missing or not a number")
    return {name: column[has_step] for name, column in columns.items()}


def _parse_with_arrow(content: bytes, end: int) -> pa.Table | None:
    """The numeric columns, as floats. This is much faster than line by line, but gives None for any sign of damage."""
    options = pa.json.ParseOptions(explicit_schema=_STEP_SCHEMA)
    try:
        table = pa.json.read_json(pa.BufferReader(memoryview(content)[:end]), parse_options=options)
        numeric = [field.name for field in table.schema if field.type in (pa.float64(), pa.int64(), pa.bool_())]
    except ValueError:
        return None
    if not content.isascii() or len(table) != content.count(b"\n") or table["step"].null_count:  # Arrow accepts these
        return None
    return pa.table({name: table[name].cast(pa.float64(), safe=False) for name in numeric})


def _objects(content: bytes, path: str, convert: Callable[[Row], T | None]) -> list[T]:
    """Skips a damaged line, or one that `convert` rejects, with a warning; and an unfinished last line without one."""
    found, damaged, lines = [], [], content.splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        if (row := parse_line(line)) is not None and (converted := convert(row)) is not None:
            found.append(converted)
        elif line.strip() and line.endswith((b"\n", b"\r")):
            damaged.append(number)
    if damaged:
        more = f", with {len(damaged) - 1:,} more like it" if damaged[1:] else ""
        log.warning(f"{path}:{damaged[0]} is not a valid JSON object in UTF-8, and is ignored{more}")
    return found


def _valid_incident(event: Row) -> Incident | None:
    """None if the report cannot show the event."""
    try:
        incident = _incident(event)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, OSError):  # a field of the wrong type
        return None
    if event["event"] == "sample":
        return incident if is_number(incident.step) and "text" in event else None
    if incident.mark == "change":
        has_parent = event["event"] != "branched" or isinstance(event.get("parent"), str)
        return incident if is_number(incident.step) and has_parent else None
    return incident if incident.step is None or is_number(incident.step) else None


def _worth_listing(incidents: list[Incident]) -> list[Incident]:
    """Leaves out routine events. A recovery stands for the start or resume next to it."""
    listed: list[Incident] = []
    for each in incidents:
        if each.event["event"] in _REWINDS and each.step is not None:  # the changes that it undoes are logged again
            listed = [kept for kept in listed if not _is_undone(kept, each.step)]
        if each.event["event"] not in _ROUTINE:
            listed.append(each)

    def is_part_of_a_recovery(index: int) -> bool:
        neighbours = listed[index - 1 : index + 2]
        return listed[index].event["event"] in ("started", "resumed") and any(
            other.event["event"] == "recovered" and other.step == listed[index].step for other in neighbours
        )

    return [each for index, each in enumerate(listed) if not (index and is_part_of_a_recovery(index))]


def _is_undone(incident: Incident, step: int) -> bool:
    """Whether it is a change that only steps after `step` have followed."""
    return incident.mark == "change" and (incident.step or 0) >= step


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _incident(event: Row) -> Incident:
    details = []
    if event.get("parent"):
        details.append(f"from {event['parent']}")
    if event.get("lr_jump"):
        details.append("the learning rate jumps from {:.3g} to {:.3g}".format(*event["lr_jump"]))
    if event.get("source"):
        details.append(f"from the {event['source']}")
    if event.get("from_step") is not None:
        details.append(f"from step {event['from_step']:,}")
    if (lost := event.get("steps_lost")) is not None:
        details.append(f"{lost:,} step{'' if lost == 1 else 's'} lost")
    if span := event.get("skipped") or ("first" in event and (event["first"], event["last"])):
        details.append("skipped the batches of steps {:,} to {:,}".format(*span))
    if event.get("without"):
        details.append(f"without {event['without']}")
    if event.get("processes"):
        details.append(f"processes left: {event['processes']}")
    if event.get("path"):
        details.append(event["path"])
    if event.get("goodput") is not None:
        details.append(f"goodput {event['goodput']:.1%}")
    if isinstance(phases := event.get("seconds"), dict):
        details += [f"{phase} {seconds:,.1f} s" for phase, seconds in phases.items()]
    time = datetime.datetime.fromtimestamp(event["time"], datetime.UTC).strftime("%F %T") if "time" in event else ""
    changes = "; ".join(f"{name}: {old} → {new}" for name, (old, new) in event.get("changes", {}).items())
    title, cause = event["event"].replace("_", " ").capitalize(), str(event.get("cause") or changes)
    return Incident(time, title, event.get("step"), cause, ", ".join(details), _MARKS.get(event["event"]), event)
