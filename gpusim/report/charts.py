"""Plotly figures, as plain data."""

import html
import math
from typing import Any

import numpy as np

from gpusim.evaluation import final_metrics
from gpusim.report.wording import lead
from gpusim.settings.run import LATENCIES, limits_of

Figure = dict[str, Any]
COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#65a30d", "#dc2626", "#475569")
TIMELINE_POINTS = 100_000  # over all policies, which keeps the page under 8 MB
_TICKS = [0, *(digit * 10**power for power in range(9) for digit in (1, 3))]
WAIT_AXIS = {"tickvals": np.log1p(_TICKS).tolist(), "ticktext": [f"{tick:,}" for tick in _TICKS]}  # for log(1 + wait)


def _unit(latency: str) -> tuple[str, float]:
    """-> its name, and how many there are in a second. The axis shows little below 1."""
    return ("s", 1) if latency == "wait" else ("ms", 1000)


def frontier(summary: dict[str, Any]) -> Figure:
    """Markers are scored policies. Lines are the best trade-offs that tuning saw on the fit part."""
    per_episode, (latency, _) = summary["scored"]["per"] == "episode", lead(summary)
    (unit, scale), label = _unit(latency), f"p95 {LATENCIES[latency]}"
    limit_s, key = limits_of(summary["objective"] or {}).get((latency, 95)), f"{latency}_p95_s"
    objective = None if limit_s is None else limit_s * scale
    cost_key = "cost" if per_episode else "cost_per_30_days"
    families = list(dict.fromkeys(name.removesuffix("_tuned") for name in summary["policies"]))
    colour = {family: COLOURS[index % len(COLOURS)] for index, family in enumerate(families)}
    traces: list[dict[str, Any]] = []

    def add(points: list[tuple[float, float]], name: str, family: str, **style: Any) -> None:
        costs, waits = zip(*((cost, seconds * scale) for cost, seconds in points), strict=True)
        hover = f"cost %{{y:,.0f}}<br>{label} %{{customdata:,.3~f}} {unit}"
        traces.append(
            {
                "x": np.log1p(waits).tolist(),
                "y": costs,
                "customdata": waits,
                "name": as_label(name),
                "legendgroup": as_label(family),
                "hovertemplate": hover,
                **style,
            }
        )

    for system, tuning in summary["tuning"].items():
        add(
            tuning["frontier"],
            f"{system}, fit days",
            system,
            mode="lines",
            showlegend=False,
            opacity=0.5,
            line={"color": colour[system], "width": 1.5, "shape": "vh"},
        )
    for name, figures in summary["policies"].items():
        family, is_chosen = name.removesuffix("_tuned"), name == summary.get("recommended", {}).get("policy")
        symbol = "star" if is_chosen else "circle-open" if f"{name}_tuned" in summary["policies"] else "circle"
        add(
            [(final_metrics(figures)[cost_key], final_metrics(figures)[key])],
            name,
            family,
            mode="markers",
            marker={
                "color": colour[family],
                "size": 17 if is_chosen else 11,
                "symbol": symbol,
                "line": {"width": 2, "color": colour[family]},
            },
        )

    longest = max(
        1.0, objective or 0, *(final_metrics(figures)[key] * scale for figures in summary["policies"].values())
    )
    right = math.log1p(longest * 6)
    shown = [cost for trace in traces for x, cost in zip(trace["x"], trace["y"], strict=True) if x <= right]
    margin = 0.08 * (max(shown) - min(shown)) + 0.01 * max(shown) or 1
    layout = new_layout(f"{label} ({unit})", "GPU cost an episode" if per_episode else "GPU cost per 30 days")
    layout["xaxis"] |= WAIT_AXIS | {"range": [-0.03 * right, right]}
    layout["yaxis"] |= {"range": [min(shown) - margin, max(shown) + margin]}
    if objective is not None:
        at = math.log1p(objective)
        line = {"color": "#64748b", "dash": "dash", "width": 1}
        mark = {"text": "objective", "textposition": "end", "textangle": 0, "xanchor": "left", "yanchor": "top"}
        layout["shapes"] = [
            {"type": "line", "x0": at, "x1": at, "yref": "paper", "y0": 0, "y1": 1, "line": line, "label": mark}
        ]
    return {"data": traces, "layout": layout}


def hours(hourly: dict[str, np.ndarray], summary: dict[str, Any]) -> Figure:
    """A marker for each hour's wait. An hour that a sampled replay left out has none."""
    (latency, rank), objective = lead(summary), summary["objective"]
    (unit, scale), title = _unit(latency), f"p{rank} {LATENCIES[latency]}"
    waits = hourly[f"{latency}_s"] * scale
    misses = hourly["excess_late"] > 0 if objective else np.zeros(len(waits), bool)
    groups = {"within the limit" if objective else "hour": (~misses, COLOURS[0]), "over it": (misses, COLOURS[7])}
    traces = [
        {
            "x": (rows + 0.5).tolist(),
            "y": np.log1p(waits[rows]).round(4).tolist(),
            "customdata": waits[rows].round(3).tolist(),
            "name": name,
            "mode": "markers",
            "marker": {"color": colour, "size": 7},
            "hovertemplate": f"hour %{{x}}<br>{title} %{{customdata}} {unit}",
        }
        for name, (mask, colour) in groups.items()
        if len(rows := np.flatnonzero(mask & np.isfinite(waits)))
    ]
    layout = new_layout("hours into the scored span", f"{title} ({unit})")
    layout |= {"height": 280, "showlegend": True}
    limit = limits_of(objective)[latency, rank] * scale if objective else 0
    top = math.log1p(1.5 * max(1.0, limit, np.nanmax(waits)))
    layout["xaxis"]["range"] = [0, len(waits)]
    layout["yaxis"] |= WAIT_AXIS | {"range": [-0.05 * top, top]}
    if objective:
        at, line = math.log1p(limit), {"color": "#64748b", "dash": "dash", "width": 1}
        label = {"text": f"{limit:g} {unit}", "textposition": "end", "yanchor": "bottom"}
        layout["shapes"] = [
            {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": at, "y1": at, "line": line, "label": label}
        ]
    return {"data": traces, "layout": layout}


def timeline(lines: dict[str, np.ndarray], step_s: float, policies: int) -> Figure:
    points = min(20_000, TIMELINE_POINTS // policies)
    stride = math.ceil(len(lines["load"]) / points)
    unit, unit_s = time_unit(len(lines["load"]) * step_s)
    styles: dict[str, tuple[str, dict[str, Any]]] = {
        "load": (
            "load",
            {"line": {"color": "#94a3b8", "width": 1}, "fill": "tozeroy", "fillcolor": "rgba(148,163,184,.25)"},
        ),
        "requested": ("requested", {"line": {"color": COLOURS[1], "width": 1, "shape": "hv"}}),
        "ready": ("ready", {"line": {"color": COLOURS[0], "width": 1.5, "shape": "hv"}}),
        "queue": ("queue", {"line": {"color": COLOURS[7], "width": 1}, "yaxis": "y2"}),
    }
    traces = [
        {
            "y": peaks(lines[key], stride),
            "x0": 0,
            "dx": stride * step_s / unit_s,
            "name": name,
            "mode": "lines",
            **style,
        }
        for key, (name, style) in styles.items()
    ]
    pooled = f"; each point is the peak of {stride * step_s:g} s" if stride > 1 else ""
    layout = new_layout(f"{unit} into the scored span{pooled}", "replicas")
    layout["hovermode"] = "x unified"
    layout["xaxis"]["anchor"] = "y2"
    layout["yaxis2"] = layout["yaxis"] | {"title": {"text": "waiting"}, "domain": [0, 0.24], "rangemode": "nonnegative"}
    layout["yaxis"] |= {"domain": [0.3, 1], "rangemode": "tozero"}
    return {"data": traces, "layout": layout}


def learning_curves(curves: dict[str, list[dict[str, float]]], optimum: float | None) -> Figure:
    traces: list[dict[str, Any]] = [
        {
            "x": [point["steps"] for point in curve],
            "y": [point["return_mean"] for point in curve],
            "name": as_label(name),
            "mode": "lines+markers",
        }
        for name, curve in curves.items()
    ]
    layout = new_layout("transitions", "return on validation episodes") | {"colorway": COLOURS, "showlegend": True}
    if optimum is not None:
        span = [0, max((point["steps"] for curve in curves.values() for point in curve), default=1)]
        traces.append(
            {
                "x": span,
                "y": [optimum] * 2,
                "name": "optimum",
                "mode": "lines",
                "line": {"color": "#64748b", "dash": "dash"},
            }
        )
    return {"data": traces, "layout": layout}


def load(edges: np.ndarray, counts: np.ndarray) -> Figure:
    stride, (unit, unit_s) = math.ceil(len(counts) / 20_000), time_unit(edges[-1])
    rates = peaks(counts / np.diff(edges), stride)
    trace = {
        "x": (np.append(edges[:-1:stride], edges[-1]) / unit_s).round(5).tolist(),
        "y": [*rates, rates[-1]],
        "mode": "lines",
        "fill": "tozeroy",
        "line": {"color": COLOURS[0], "width": 1, "shape": "hv"},
    }
    return {"data": [trace], "layout": new_layout(f"{unit} from the start", "arrivals a second")}


def peaks(values: np.ndarray, stride: int) -> list[float]:
    return [float(f"{value:.4g}") for value in np.maximum.reduceat(values, np.arange(0, len(values), stride))]


def time_unit(span_s: float) -> tuple[str, float]:
    units = (("days", 86_400.0), ("hours", 3600.0), ("minutes", 60.0))
    return next(((name, size) for name, size in units if span_s >= 3 * size), ("seconds", 1.0))


def new_layout(x_title: str, y_title: str) -> dict[str, Any]:
    axis = {"gridcolor": "#e2e8f0", "zeroline": False, "automargin": True}
    return {
        "xaxis": axis | {"title": {"text": x_title}},
        "yaxis": axis | {"title": {"text": y_title}},
        "margin": {"t": 24, "r": 16, "b": 48, "l": 64},
        "font": {"family": "system-ui, sans-serif", "color": "#1e293b"},
        "height": 380,
    }


def as_label(text: str) -> str:
    """Plotly reads tags in labels."""
    return html.escape(text, quote=False)
