"""Curves as Plotly figures. Plain dictionaries, which take no time to build."""

import html
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxlm.monitor.report.history import History
from jaxlm.monitor.report.incidents import incidents

Json = dict[str, Any]

_STRETCHES = 1000  # about one to a pixel
_COLORS = ("#2563eb", "#0d9488", "#9333ea", "#ca8a04", "#db2777", "#475569", "#65a30d", "#0891b2")
_GRID, _FAINT = "#eef0f4", "#6b7280"
_MARKS = {"restart": ("#f59e0b", "triangle-down"), "rollback": ("#dc2626", "triangle-left")}


class Chart(NamedTuple):
    title: str
    metric: str
    format: str  # of d3
    axis: Literal["fitted", "from zero", "log"] = "fitted"


CHARTS = (
    Chart("Loss", "loss", ".4~g"),
    Chart("Learning rate", "lr", ".2~e"),
    Chart("Gradient norm", "grad_norm", ".3~g", "log"),
    Chart("Tokens per second", "tokens_per_s", ".3~s", "from zero"),
    Chart("MFU", "mfu", ".1~%", "from zero"),
    Chart("Validation bits per byte", "val_bits_per_byte", ".4~g"),
    Chart("Parameter norm", "param_norm", ".4~g"),
    Chart("Update norm", "update_norm", ".3~g", "log"),
    Chart("Gradient noise scale, in tokens", "noise_scale", ".3~s", "log"),
    Chart("Loss scale", "loss_scale", ".3~s", "log"),
    Chart("Device memory in use, in bytes", "memory_bytes", ".3~s", "from zero"),
)


def color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def figure(chart: Chart, runs: Sequence[History], names: Sequence[str]) -> Json | None:
    """None if no run has the metric."""
    curves, marks = [], []
    for index, (run, name) in enumerate(zip(runs, names, strict=True)):
        label = html.escape(name, quote=False) if len(runs) > 1 else ""  # Plotly reads tags in any text
        traces = list(_curve(run, chart.metric, label, color(index)))
        if chart.metric == "loss":
            traces += _curve(run, "val_loss", f"{label} validation", color(index), dotted=True)
            traces += _not_finite(run, label)
        curves += [trace | {"meta": index} for trace in traces]
        marks += [trace | {"meta": index} for trace in _marks(run, label, chart.metric == "loss")]
    if not curves:
        return None
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    last_step = max(run.latest("step") or 0 for run in runs)
    return {
        "data": marks + curves,
        "layout": {
            "xaxis": axis | {"tickformat": "~s" if last_step >= 10_000 else ",", "hoverformat": ",d"},
            "yaxis": axis | {"tickformat": chart.format, "nticks": 6, "ticksuffix": " "} | _scale(chart, curves),
            "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
            "margin": {"l": 52, "r": 12, "t": 8, "b": 28},
            "font": {"family": "Inter, system-ui, sans-serif", "size": 11, "color": _FAINT},
            "showlegend": False,
        },
    }


def _scale(chart: Chart, curves: list[Json]) -> Json:
    positive = [value for curve in curves for value in curve["y"] if value > 0]
    span = max(positive, default=1) / min(positive, default=1)
    if chart.axis == "log" and span > 10:
        return {"type": "log", "dtick": "D2" if span < 300 else np.ceil(np.log10(span) / 6)}
    return {"rangemode": "tozero" if chart.axis == "from zero" else "normal"}


def _curve(run: History, metric: str, label: str, color: str, dotted: bool = False) -> Iterator[Json]:
    """A long one is the mean of each stretch of rows, over a paler line through every stretch's two extremes."""
    known = np.isfinite(run.metrics[metric])
    steps, values = run.metrics["step"][known], run.metrics[metric][known]
    line = {"color": color, "width": 1.6, "dash": "dot" if dotted else "solid"}
    if len(values) > 2 * _STRETCHES:
        stretches = np.array_split(np.arange(len(values)), _STRETCHES)
        extremes = [rows[pick(values[rows])] for rows in stretches for pick in (np.argmin, np.argmax)]
        shown = np.unique([0, *extremes, len(values) - 1])
        yield _trace(steps[shown], values[shown], label, line=line | {"width": 1}, opacity=0.35)
        steps, values = (np.array([column[rows].mean() for rows in stretches]) for column in (steps, values))
        label += " mean"
    if len(values):
        mode = "lines+markers" if len(values) < (100 if dotted else 20) else "lines"
        marker = {"size": 7, "color": "white", "line": {"color": color, "width": 1.6}} if dotted else {"size": 4}
        yield _trace(steps, values, label, line=line, mode=mode, marker=marker)


def _trace(steps: np.ndarray, values: np.ndarray, label: str, **style: Any) -> Json:
    points = {"x": steps.round().astype(int).tolist(), "y": [float(f"{value:.6g}") for value in values]}
    hover = {"hovertemplate": "step %{x}: %{y}<extra>%{fullData.name}</extra>", "hoverlabel": {"namelength": -1}}
    return points | hover | {"name": label.strip() or " ", "mode": "lines"} | style


def _not_finite(run: History, label: str) -> Iterator[Json]:
    """Such a loss is null, and would otherwise be the one spike that does not show. Only a training row has a rate."""
    steps = run.metrics["step"][
        np.isfinite(run.metrics["lr"]) & (run.metrics["skipped"] != 1) & ~np.isfinite(run.metrics["loss"])
    ]
    if steps.size:
        _, firsts = np.unique(steps * _STRETCHES // max(steps.max(), 1), return_index=True)
        marker = {"symbol": "x", "color": _MARKS["rollback"][0], "size": 8}
        hover = "step %{x}: the loss is not finite<extra>%{fullData.name}</extra>"
        top = np.full(len(firsts), 0.92)
        yield _trace(steps[firsts], top, label, mode="markers", marker=marker, yaxis="y2", hovertemplate=hover)


def _marks(run: History, label: str, labelled: bool) -> Iterator[Json]:
    """An upright line at each step to which the run went back."""
    happened = incidents(run)
    for kind, (color, symbol) in _MARKS.items():
        if not (marked := [found for found in happened if found.mark == kind and found.step is not None]):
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
