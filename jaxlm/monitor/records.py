"""`metrics.jsonl` and `events.jsonl`: one JSON object to a line, appended as the run goes."""

import json
import math
import time
from typing import Any

from etils import epath

from jaxlm.parallel.processes import is_leader

Row = dict[str, Any]


class Records:
    """Every process may call it; only the leader writes."""

    def __init__(self, run_folder: epath.Path) -> None:
        self._metrics, self._events = run_folder / "metrics.jsonl", run_folder / "events.jsonl"

    def metrics(self) -> list[Row]:
        text = self._metrics.read_text() if self._metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]  # a kill can leave the last line unfinished

    def add_metrics(self, row: Row) -> None:
        _append(self._metrics, row)

    def add_event(self, event: str, **details: Any) -> None:
        _append(self._events, {"time": time.time(), "event": event, **details})

    def rewind(self, step: int) -> None:
        """Forgets the metrics after `step`, which will be trained again. Step 0 is a fresh start."""
        if is_leader():
            draft = self._metrics.with_suffix(".draft")
            draft.write_text("".join(_line(row) for row in self.metrics() if step and row["step"] <= step))
            draft.replace(self._metrics)


def _append(path: epath.Path, row: Row) -> None:
    if is_leader():
        with path.open("a") as file:
            file.write(_line(row))


def _line(row: Row) -> str:
    """Strict JSON, which has no NaN or infinity."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
    return json.dumps(finite) + "\n"
