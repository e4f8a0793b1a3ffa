"""The page itself. Jinja escapes all that comes from a run."""

import itertools
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from jaxlm.errors import gibibytes
from jaxlm.monitor.console import duration
from jaxlm.monitor.report.charts import CHARTS, color, figure
from jaxlm.monitor.report.history import History, read_history
from jaxlm.monitor.report.incidents import incidents, status

_TIMES = {
    "time/step": ("steps", "#2563eb"),
    "time/data": ("waiting for data", "#f59e0b"),
    "time/eval": ("validation", "#14b8a6"),
    "time/checkpoint": ("checkpoints", "#a855f7"),
    "time/compile": ("compiling", "#64748b"),
    "time/protection": ("protection", "#84cc16"),
    "time/other": ("other", "#cbd5e1"),
    "time/lost": ("lost to faults", "#dc2626"),
}
_METRICS = (*(chart.metric for chart in CHARTS), "val_loss", "skipped", "tokens", "epoch", "peak_memory_bytes", *_TIMES)


class _Part(NamedTuple):
    name: str
    color: str
    share: float
    time: str


def render_report(folders: Sequence[str]) -> str:
    runs = [read_history(folder, _METRICS) for folder in folders]
    names = _names([run.folder for run in runs])
    facts = [_facts(run) for run in runs]
    settings = _settings(runs)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        runs=[
            {
                "name": name,
                "folder": run.folder,
                "color": color(index),
                "status": status(run),
                "facts": facts[index],
                "time": _time_spent(run),
                "incidents": incidents(run),
                "samples": run.samples(),
            }
            for index, (run, name) in enumerate(zip(runs, names, strict=True))
        ],
        headings=[heading for heading in facts[0] if any(known[heading] for known in facts)],
        figures={chart.title: drawn for chart in CHARTS if (drawn := figure(chart, runs, names))},
        settings=settings,
        differences={name: values for name, values in settings.items() if len(set(values)) > 1},
        plotly=get_plotlyjs(),
    )


def _names(folders: list[str]) -> list[str]:
    """What is left of each path after the folders that all share."""
    paths = [folder.split("/") for folder in folders]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return ["/".join(path[shared:]) for path in paths]


def _facts(run: History) -> dict[str, str | None]:
    def shown(value: float | None, style: str) -> str | None:
        return None if value is None else format(value, style)

    def median(metric: str) -> float | None:
        return float(np.median(known)) if (known := run.known(metric)).size else None

    seconds, memory = sum(run.latest(name) or 0 for name in _TIMES), run.known("peak_memory_bytes")
    return {
        "Step": shown(run.latest("step"), ",.0f"),
        "Tokens": shown(run.latest("tokens"), ",.0f"),
        "Epochs": shown(run.latest("epoch"), ",.2f"),
        "Loss": shown(run.latest("loss"), ".4f"),
        "Validation": shown(run.latest("val_loss"), ".4f"),
        "Median tokens/s": shown(median("tokens_per_s"), ",.0f"),
        "Median MFU": shown(median("mfu"), ".1%"),
        "Peak memory": gibibytes(memory.max()) if memory.size else None,
        "Time": duration(seconds) if seconds else None,
    }


def _time_spent(run: History) -> list[_Part]:
    seconds = {name: spent for name in _TIMES if (spent := run.latest(name) or 0) > 0}
    total = sum(seconds.values())
    return [
        _Part(*_TIMES[name], spent / total, f"{spent:.1f} s" if spent < 60 else duration(spent))
        for name, spent in seconds.items()
    ]


def _settings(runs: Sequence[History]) -> dict[str, list[str]]:
    """Each setting that any run has, with its value in every run."""

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    names = dict.fromkeys(name for run in runs for name in run.settings)
    return {name: [text(run.settings.get(name, "(absent)")) for run in runs] for name in names}
