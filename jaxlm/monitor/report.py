"""`jaxlm report`: one HTML page about one or several runs. It needs no JAX to write, and no network to open."""

import html
import itertools
import json
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, Literal, NamedTuple

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from jaxlm.errors import gibibytes
from jaxlm.monitor.console import duration
from jaxlm.monitor.history import History, read_history

Json = dict[str, Any]


class _Chart(NamedTuple):
    title: str
    metrics: tuple[str, ...]
    format: str = ".4~g"  # a d3-format specifier
    axis: Literal["fitted", "from zero", "log"] = "fitted"


# A metric needs no entry here. Any other column gets a chart under its own name: see `_charts`.
_LOSS = _Chart("Loss", ("loss", "val_loss"))
_CHARTS = (
    _LOSS,
    _Chart("Reward", ("reward", "val_reward")),
    _Chart("Reward accuracy", ("reward_accuracy", "val_reward_accuracy"), ".1~%"),
    _Chart("Reward margin", ("reward_margin", "val_reward_margin")),
    _Chart("KL divergence", ("kl", "val_kl")),
    _Chart("Learning rate", ("lr",), ".2~e"),
    _Chart("Gradient norm", ("grad_norm",), ".3~g", "log"),
    _Chart("Tokens per second", ("tokens_per_s",), ".3~s", "from zero"),
    _Chart("MFU", ("mfu",), ".1~%", "from zero"),
    _Chart("Validation bits per byte", ("val_bits_per_byte",)),
    _Chart("Parameter norm", ("param_norm",)),
    _Chart("Update norm", ("update_norm",), ".3~g", "log"),
    _Chart("Gradient noise scale, in tokens", ("noise_scale",), ".3~s", "log"),
    _Chart("Loss scale", ("loss_scale",), ".3~s", "log"),
    _Chart("Device memory in use, in bytes", ("memory_bytes",), ".3~s", "from zero"),
)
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
_COUNTERS = ("step", "tokens", "epoch", "skipped", "skipped_steps")
_SHOWN_IN_ANOTHER_FORM = ("peak_memory_bytes", "mfu_palm", "val_perplexity", *_TIMES)

_MOST_SAMPLES = 100
_BINS = 1000  # of a long curve: about one to a pixel
_COLORS = ("#2563eb", "#0d9488", "#9333ea", "#ca8a04", "#db2777", "#475569", "#65a30d", "#0891b2")
_GRID, _FAINT = "#eef0f4", "#6b7280"
_MARKS = {"restart": ("#f59e0b", "triangle-down"), "rollback": ("#dc2626", "triangle-left")}
_MARKS |= {"change": ("#7c3aed", "diamond")}


def render_report(folders: Sequence[str]) -> str:
    """Jinja escapes all text that comes from a run."""
    runs = [read_history(folder) for folder in folders]
    names = _short_names([run.folder for run in runs])
    summaries = [_summary(run) for run in runs]
    settings = _settings(runs)
    source = resources.files(__package__).joinpath("report_template.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        runs=[
            {
                "name": name,
                "folder": run.folder,
                "color": _color(index),
                "status": run.status(),
                "summary": summaries[index],
                "time": _time_spent(run),
                "incidents": run.incidents,
                "samples": _thinned(run.samples()),
            }
            for index, (run, name) in enumerate(zip(runs, names, strict=True))
        ],
        headings=[heading for heading in summaries[0] if any(summary[heading] for summary in summaries)],
        figures={chart: figure for chart in _charts(runs) if (figure := _figure(chart, runs, names))},
        settings=settings,
        differences={name: values for name, values in settings.items() if len(set(values)) > 1},
        plotly=get_plotlyjs(),
    )


def _thinned(samples: list[Json]) -> list[Json]:
    """Evenly spaced, and ending with the latest. GRPO has one for every row of metrics."""
    return samples[:: -(len(samples) // _MOST_SAMPLES + 1)][::-1]


def _short_names(folders: list[str]) -> list[str]:
    """What is left of each path after the folders that all share."""
    paths = [folder.split("/") for folder in folders]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return ["/".join(path[shared:]) for path in paths]


def _summary(run: History) -> dict[str, str | None]:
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
        "Reward": shown(run.latest("reward"), ".4f"),
        "Validation reward": shown(run.latest("val_reward"), ".4f"),
        "Validation accuracy": shown(run.latest("val_reward_accuracy"), ".1%"),
        "Median tokens/s": shown(median("tokens_per_s"), ",.0f"),
        "Median MFU": shown(median("mfu"), ".1%"),
        "Peak memory": gibibytes(memory.max()) if memory.size else None,
        "Time": duration(seconds) if seconds else None,
    }


def _time_spent(run: History) -> list[Json]:
    seconds = {name: spent for name in _TIMES if (spent := run.latest(name) or 0) > 0}
    total = sum(seconds.values())
    phases = []
    for metric, spent in seconds.items():
        name, color = _TIMES[metric]
        time = f"{spent:.1f} s" if spent < 60 else duration(spent)
        phases.append({"name": name, "color": color, "share": spent / total, "time": time})
    return phases


def _settings(runs: Sequence[History]) -> dict[str, list[str]]:
    """Each setting that any run has, with its value in every run."""

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    names = dict.fromkeys(name for run in runs for name in run.settings)
    return {name: [text(run.settings.get(name, "(absent)")) for run in runs] for name in names}


def _charts(runs: Sequence[History]) -> list[_Chart]:
    """The standard charts, then one for each other column. Columns such as `reward/a` and `reward/b` share one."""
    shown = {*_COUNTERS, *_SHOWN_IN_ANOTHER_FORM, *(metric for chart in _CHARTS for metric in chart.metrics)}
    groups: dict[str, list[str]] = {}
    for metric in dict.fromkeys(metric for run in runs for metric in run.metrics if metric not in shown):
        prefix, slash, _ = metric.partition("/")
        groups.setdefault(f"{prefix}/*" if slash else metric, []).append(metric)
    return [*_CHARTS, *(_Chart(title, tuple(metrics)) for title, metrics in groups.items())]


def _figure(chart: _Chart, runs: Sequence[History], names: Sequence[str]) -> Json | None:
    """A Plotly figure as a plain dictionary, which is quick to build. None if no run has the chart's metrics."""
    curves, marks = [], []
    for index, (run, name) in enumerate(zip(runs, names, strict=True)):
        label = html.escape(name, quote=False) if len(runs) > 1 else ""  # Plotly interprets tags in any text
        if chart is _LOSS:
            traces = [
                *_curve(run, "loss", label, _color(index)),
                *_curve(run, "val_loss", f"{label} validation", _color(index), dotted=True),
                *_non_finite_losses(run, label),
            ]
        else:
            traces = []
            for number, metric in enumerate(chart.metrics):
                dotted = metric == f"val_{chart.metrics[0]}"
                member = "validation" if dotted else html.escape(metric.partition("/")[2], quote=False)
                color = _color(index if len(runs) > 1 or dotted else number)
                traces += _curve(run, metric, f"{label} {member}".strip(), color, dotted)
        curves += [trace | {"meta": index} for trace in traces]
        marks += [trace | {"meta": index} for trace in _marks(run, label, labelled=chart is _LOSS)]
    if not curves:
        return None
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    last_step = max(run.latest("step") or 0 for run in runs)
    return {
        "data": marks + curves,
        "layout": {
            "xaxis": axis | {"tickformat": "~s" if last_step >= 10_000 else ",", "hoverformat": ",d"},
            "yaxis": axis | {"tickformat": chart.format, "nticks": 6, "ticksuffix": " "} | _y_scale(chart, curves),
            "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
            "margin": {"l": 52, "r": 12, "t": 8, "b": 28},
            "font": {"family": "Inter, system-ui, sans-serif", "size": 11, "color": _FAINT},
            "showlegend": False,
        },
    }


def _y_scale(chart: _Chart, curves: list[Json]) -> Json:
    positive = [value for curve in curves for value in curve["y"] if value > 0]
    span = max(positive, default=1) / min(positive, default=1)
    if chart.axis == "log" and span > 10:
        return {"type": "log", "dtick": "D2" if span < 300 else np.ceil(np.log10(span) / 6)}
    return {"rangemode": "tozero" if chart.axis == "from zero" else "normal"}


def _curve(run: History, metric: str, label: str, color: str, dotted: bool = False) -> Iterator[Json]:
    """A long curve is downsampled: the mean of each bin, over a paler line through each bin's minimum and maximum."""
    known = np.isfinite(run.column(metric))
    steps, values = run.column("step")[known], run.column(metric)[known]
    line = {"color": color, "width": 1.6, "dash": "dot" if dotted else "solid"}
    if len(values) > 2 * _BINS:
        bins = np.array_split(np.arange(len(values)), _BINS)
        extremes = [rows[pick(values[rows])] for rows in bins for pick in (np.argmin, np.argmax)]
        shown = np.unique([0, *extremes, len(values) - 1])
        yield _trace(steps[shown], values[shown], label, line=line | {"width": 1}, opacity=0.35)
        steps, values = (np.array([column[rows].mean() for rows in bins]) for column in (steps, values))
        label += " mean"
    if len(values):
        mode = "lines+markers" if len(values) < (100 if dotted else 20) else "lines"
        marker = {"size": 7, "color": "white", "line": {"color": color, "width": 1.6}} if dotted else {"size": 4}
        yield _trace(steps, values, label, line=line, mode=mode, marker=marker)


def _trace(steps: np.ndarray, values: np.ndarray, label: str, **style: Any) -> Json:
    points = {"x": steps.round().astype(int).tolist(), "y": [float(f"{value:.6g}") for value in values]}
    hover = {"hovertemplate": "step %{x}: %{y}<extra>%{fullData.name}</extra>", "hoverlabel": {"namelength": -1}}
    return points | hover | {"name": label.strip() or " ", "mode": "lines"} | style


def _non_finite_losses(run: History, label: str) -> Iterator[Json]:
    """Marks each NaN or infinite loss. It is stored as null, so the curve alone would hide it."""
    was_trained = np.isfinite(run.column("lr")) & (run.column("skipped") != 1)  # a validation row has no learning rate
    steps = run.column("step")[was_trained & ~np.isfinite(run.column("loss"))]
    if steps.size:
        _, firsts = np.unique(steps * _BINS // max(steps.max(), 1), return_index=True)
        marker = {"symbol": "x", "color": _MARKS["rollback"][0], "size": 8}
        hover = "step %{x}: the loss is not finite<extra>%{fullData.name}</extra>"
        top = np.full(len(firsts), 0.92)
        yield _trace(steps[firsts], top, label, mode="markers", marker=marker, yaxis="y2", hovertemplate=hover)


def _marks(run: History, label: str, labelled: bool) -> Iterator[Json]:
    """A vertical line at each step at which the run changed, or that it restarted from or rolled back to."""
    for kind, (color, symbol) in _MARKS.items():
        if not (marked := [found for found in run.incidents if found.mark == kind and found.step is not None]):
            continue
        lines = {"x": [x for found in marked for x in (found.step, found.step, None)], "y": [0, 1, None] * len(marked)}
        style = {"mode": "lines", "line": {"color": color, "width": 1, "dash": "dot"}, "opacity": 0.6}
        yield lines | style | {"yaxis": "y2", "hoverinfo": "skip"}
        if labelled:
            texts = (f"{found.title} at step {found.step:,}. {found.cause[:80]}" for found in marked)
            yield {
                "x": [found.step for found in marked],
                "y": [0.98] * len(marked),
                "text": [f"{label} {html.escape(text, quote=False)}" for text in texts],
                "marker": {"symbol": symbol, "color": color, "size": 10},
                "mode": "markers",
                "yaxis": "y2",
                "hoverinfo": "text",
            }


def _color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]
