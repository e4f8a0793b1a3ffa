"""Rows for the trackers' tests, and readers of what the trackers then hold."""

import json
import time

from jaxlm import Config, LogConfig
from jaxlm.monitor.trackers import Trackers

DAMAGE = {
    "cut": b'{"step": 3, "lo',
    "zeros": b"\0" * 4096,
    "Latin-1": b'{"step": 3, "event": "caf\xe9"}',
    "list": b"[3]",
    "null": b"null",
    "deep": b"[" * 100_000,
}


def rows(first, last, loss=0.0):
    """The loss is the step plus `loss`, which tells one attempt at a step from another."""
    return [{"step": step, "loss": step + loss, "mfu": None} for step in range(first, last + 1)]


def jsonl(rows):
    return b"".join(json.dumps(row).encode() + b"\n" for row in rows)


class _Patient(Trackers):
    def __exit__(self, kind, *exception):
        self.close(300, succeeded=kind is None)  # however busy the machine is


def trackers(folder, rank=0, seed=0, **options):
    return _Patient(Config(out_dir=str(folder), seed=seed, log=LogConfig(**options)), str(folder), rank)


def start(folder, kept, new, sample=None, **options):
    """One process's life: it starts where `kept` ends."""
    with trackers(folder, **options) as tracking:
        tracking.rewind(kept[-1]["step"] if kept else 0, kept)
        for row in new:
            tracking.add(row)
        if sample:
            tracking.add_text("sample", new[-1]["step"], sample)


def log_a_new_column(folder, **options):
    """`z_loss`, which no tracker knows by name, first appears after a restart. Returns its steps and values."""
    start(folder, [], rows(1, 2), **options)
    start(folder, rows(1, 2), [*rows(3, 3), *(row | {"z_loss": row["step"] / 4} for row in rows(4, 5))], **options)
    return [(4, 1.0), (5, 1.25)]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "tensorboard"), {"scalars": 0, "tensors": 0}).Reload()


def scalars(board, name="loss"):
    return [(event.step, event.value) for event in board.Scalars(name)]


def losses(rows):
    return [(row["step"], row["loss"]) for row in rows]
