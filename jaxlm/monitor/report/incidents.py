"""A run's events in words: what went wrong, what it cost, and how the run stands."""

import datetime
from typing import NamedTuple

from jaxlm.errors import Diverged
from jaxlm.monitor.records import Row
from jaxlm.monitor.report.history import History

_ENDS = ("finished", "paused", "interrupted", "diverged", "failed")
_ROUTINE = ("sample", "worker_started")
_MARKS = {"resumed": "restart", "recovered": "restart", "rolled_back": "rollback"}


class Incident(NamedTuple):
    time: str
    title: str
    step: int | None
    cause: str
    details: str
    mark: str | None  # on the curves


def incidents(run: History) -> list[Incident]:
    events = [event for event in run.events if event["event"] not in _ROUTINE]

    def is_part_of_a_recovery(index: int) -> bool:
        neighbours = events[max(index - 1, 0) : index + 2]
        return events[index]["event"] in ("started", "resumed") and any(
            other["event"] == "recovered" and other.get("step") == events[index].get("step") for other in neighbours
        )

    return [_incident(event) for index, event in enumerate(events) if not (index and is_part_of_a_recovery(index))]


def status(run: History) -> str:
    """A folder cannot tell a live run from one that was killed."""
    kinds = (event["event"] for event in reversed(run.events) if event.get("code") != Diverged.exit_code)
    last = next((kind for kind in kinds if kind in (*_ENDS, *_MARKS, "started", "worker_started")), None)
    return last if last in _ENDS else "in progress"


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
    time = (
        f"{datetime.datetime.fromtimestamp(event['time'], datetime.UTC):%Y-%m-%d %H:%M:%S}" if "time" in event else ""
    )
    title, cause = event["event"].replace("_", " ").capitalize(), str(event.get("cause") or "")
    return Incident(time, title, event.get("step"), cause, ", ".join(details), _MARKS.get(event["event"]))
