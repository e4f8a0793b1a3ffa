"""Reads a run folder for the report. The run may be writing to it, or may have been killed in the middle of a line."""

import codecs
import datetime
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.json

from jaxlm.errors import Diverged, InputError
from jaxlm.monitor.records import Row, is_number, parse_line
from jaxlm.storage import full_path, read_bytes

log = logging.getLogger(__name__)

T = TypeVar("T")

# Kinds of event.
_ENDS = ("finished", "paused", "interrupted", "diverged", "failed")
_ROUTINE = ("sample", "worker_started")
_MARKS = {"resumed": "restart", "recovered": "restart", "rolled_back": "rollback"}
_REWINDS = ("started", *_MARKS)

_STEP_SCHEMA = pa.schema({"step": pa.float64()})


class Incident(NamedTuple):
    """An event in words."""

    time: str
    title: str
    step: int | None
    cause: str
    details: str
    mark: str | None  # on the charts: "restart" or "rollback"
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


def read_history(name: str) -> History:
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
    return incident if incident.step is None or is_number(incident.step) else None


def _worth_listing(incidents: list[Incident]) -> list[Incident]:
    """Leaves out routine events. A recovery stands for the start or resume next to it."""
    listed = [each for each in incidents if each.event["event"] not in _ROUTINE]

    def is_part_of_a_recovery(index: int) -> bool:
        neighbours = listed[index - 1 : index + 2]
        return listed[index].event["event"] in ("started", "resumed") and any(
            other.event["event"] == "recovered" and other.step == listed[index].step for other in neighbours
        )

    return [each for index, each in enumerate(listed) if not (index and is_part_of_a_recovery(index))]


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _incident(event: Row) -> Incident:
    details = []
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
    title, cause = event["event"].replace("_", " ").capitalize(), str(event.get("cause") or "")
    return Incident(time, title, event.get("step"), cause, ", ".join(details), _MARKS.get(event["event"]), event)
