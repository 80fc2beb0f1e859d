"""The charts of a report, as Plotly figures in plain data."""

import html
import math
from typing import Any

import numpy as np

from gpusim.evaluation import final_metrics
from gpusim.report import wording
from gpusim.report.wording import TIME_UNITS, Summary, lead, limits, title_of

Figure = dict[str, Any]
COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#65a30d", "#dc2626", "#475569")
DASHED = {"color": "#64748b", "dash": "dash"}
LINE_POINTS = 20_000  # A line with more points is pooled.
TIMELINE_POINTS = 100_000  # The timelines of all policies share these, which keeps the page under 8 MB.
_TICKS = [0, *(digit * 10**power for power in range(9) for digit in (1, 3))]
WAIT_AXIS = {"tickvals": np.log1p(_TICKS).tolist(), "ticktext": [f"{tick:,}" for tick in _TICKS]}  # log(1 + wait) ticks


def _unit(latency: str) -> tuple[str, float]:
    """Return the unit that a latency is drawn in, and how many of it make a second. The axis shows little below 1."""
    return ("s", 1) if latency == "wait" else ("ms", 1000)


def frontier(summary: Summary) -> Figure:
    """Draw cost against latency, with a marker for each policy and a line for the best trade-offs of each search.

    The searches ran in the fluid model, so beside their lines the markers come from it too.
    """
    per_episode, (latency, _) = summary["scored"]["per"] == "episode", lead(summary)
    (unit, scale), label = _unit(latency), f"p95 {title_of(latency)}"
    limit_s, key = limits(summary).get((latency, 95)), f"{latency}_p95_s"
    limit = None if limit_s is None else limit_s * scale
    cost_key = "cost" if per_episode else "cost_per_30_days"
    families = list(dict.fromkeys(name.removesuffix("_tuned") for name in summary["policies"]))
    colour = {family: COLOURS[index % len(COLOURS)] for index, family in enumerate(families)}
    traces: list[dict[str, Any]] = []

    def add(points: list[tuple[float, float]], name: str, family: str, **style: Any) -> None:
        costs, waits = zip(*((cost, seconds * scale) for cost, seconds in points), strict=True)
        hover = f"cost %{{y:,.0f}}<br>{label} %{{customdata:,.3~f}} {unit}"
        place = {"x": np.log1p(waits).tolist(), "y": costs, "customdata": waits}
        traces.append(place | {"name": as_label(name), "legendgroup": as_label(family), "hovertemplate": hover} | style)

    for system, tuning in summary["tuning"].items():
        line = {"color": colour[system], "width": 1.5, "shape": "vh"}
        add(tuning["frontier"], f"{system}, fit days", system, mode="lines", showlegend=False, opacity=0.5, line=line)
    policies = summary["policies"] if traces else wording.in_one_model(summary, summary["policies"])
    for name, metrics in policies.items():
        family, is_chosen = name.removesuffix("_tuned"), name == summary.get("recommended", {}).get("policy")
        symbol = "star" if is_chosen else "circle-open" if f"{name}_tuned" in policies else "circle"
        outline = {"width": 2, "color": colour[family]}
        marker = {"color": colour[family], "size": 17 if is_chosen else 11, "symbol": symbol, "line": outline}
        add([(metrics[cost_key], metrics[key])], name, family, mode="markers", marker=marker)

    longest = max(1.0, limit or 0, *(metrics[key] * scale for metrics in policies.values()))
    right = math.log1p(longest * 6)
    shown = [cost for trace in traces for x, cost in zip(trace["x"], trace["y"], strict=True) if x <= right]
    margin = 0.08 * (max(shown) - min(shown)) + 0.01 * max(shown) or 1
    model = f", in {wording.model_of(policies[summary['reference']])}" * (not per_episode)
    layout = new_layout(f"{label} ({unit}){model}", f"GPU cost {wording.period(summary)}")
    layout["xaxis"] |= WAIT_AXIS | {"range": [-0.03 * right, right]}
    layout["yaxis"] |= {"range": [min(shown) - margin, max(shown) + margin]}
    if limit is not None:
        mark = {"text": "SLO", "textposition": "end", "textangle": 0, "xanchor": "left", "yanchor": "top"}
        layout["shapes"] = [_limit_line("x", "y", limit, mark)]
    return {"data": traces, "layout": layout}


def hours(hourly: dict[str, np.ndarray], summary: Summary, policy: str, latency: str) -> Figure:
    """Draw a marker for each hour's latency, except for hours that a sampled event simulation left out."""
    rank, slo = next((rank for name, rank in limits(summary) if name == latency), 95), summary["objective"]
    (unit, scale), title = _unit(latency), f"p{rank} {title_of(latency)}"
    waits = hourly[f"{latency}_s"] * scale
    misses = hourly["excess_late"] > 0 if slo else np.zeros(len(waits), bool)
    groups = {"within the SLO" if slo else "hour": (~misses, COLOURS[0]), "over a limit": (misses, COLOURS[7])}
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
    model = wording.model_of(final_metrics(summary["policies"][policy]))
    layout = new_layout(f"hours, in {model}", f"{title} ({unit})")
    layout |= {"height": 280, "showlegend": True}
    limit = limits(summary).get((latency, rank), 0) * scale
    top = 1.2 * math.log1p(max(1.0, limit, np.nanmax(waits)))  # This leaves room for the limit's label.
    layout["xaxis"]["range"] = [0, len(waits)]
    layout["yaxis"] |= WAIT_AXIS | {"range": [-0.05 * top, top]}
    if (latency, rank) in limits(summary):
        mark = {"text": f"{limit:,g} {unit}", "textposition": "end", "yanchor": "bottom"}
        layout["shapes"] = [_limit_line("y", "x", limit, mark)]
    return {"data": traces, "layout": layout}


def worlds(summary: Summary) -> Figure:
    """Draw a marker for each world: how late its requests are, against the input that matters most."""
    found, key = summary["recommended"]["worlds"], summary["recommended"]["sensitivity"]["matters_most"] or "capacity"
    holds, lateness, values = (np.array(each) for each in (found["holds"], found["lateness"], found["inputs"][key]))
    notes = [
        "<br>".join(
            f"{wording.input_name(key)}: {wording.input_value(key, each[at])}" for key, each in found["inputs"].items()
        )
        + f"<br>cost: {wording.money(summary, cost)}"
        for at, cost in enumerate(found["cost"])
    ]
    groups = {"holds": (holds, COLOURS[0], "circle"), "misses": (~holds, COLOURS[7], "x")}
    traces = [
        {
            "x": values[mask].tolist(),
            "y": np.log1p(lateness[mask]).round(4).tolist(),
            "hovertext": np.array(notes)[mask].tolist(),
            "hoverinfo": "text",
            "name": f"{name} in {mask.sum()}",
            "mode": "markers",
            "marker": {"color": colour, "size": 8, "symbol": symbol, "opacity": 0.75},
        }
        for name, (mask, colour, symbol) in groups.items()
        if mask.any()
    ]
    layout = new_layout(wording.input_name(key), "late requests / allowed")
    layout |= {"height": 300, "showlegend": True}
    top = math.log1p(1.5 * max(1.0, lateness.max()))
    layout["xaxis"] |= {"tickformat": ".0%"} if key == "capacity" else {"ticksuffix": wording.input_value(key, 0)[1:]}
    layout["yaxis"] |= WAIT_AXIS | {"range": [-0.05 * top, top]}
    layout["shapes"] = [_limit_line("y", "x", 1, {"text": "SLO", "textposition": "end", "yanchor": "bottom"})]
    return {"data": traces, "layout": layout}


def _limit_line(axis: str, across: str, limit: float, label: dict[str, Any]) -> dict[str, Any]:
    """Return a dashed line that crosses the whole chart at `limit` on `axis`, which is a `WAIT_AXIS`."""
    at = math.log1p(limit)
    ends = {f"{axis}0": at, f"{axis}1": at, f"{across}ref": "paper", f"{across}0": 0, f"{across}1": 1}
    return {"type": "line", **ends, "line": DASHED | {"width": 1}, "label": label}


def timeline(lines: dict[str, np.ndarray], step_s: float, policies: int) -> Figure:
    """Draw one policy's load and fleet above its queue. `policies` is the number of timelines on the page."""
    stride = math.ceil(len(lines["load"]) / min(LINE_POINTS, TIMELINE_POINTS // policies))
    unit, unit_s = time_unit(len(lines["load"]) * step_s)
    styles: dict[str, dict[str, Any]] = {
        "load": {"line": {"color": "#94a3b8", "width": 1}, "fill": "tozeroy", "fillcolor": "rgba(148,163,184,.25)"},
        "requested": {"line": {"color": COLOURS[1], "width": 1, "shape": "hv"}},
        "ready": {"line": {"color": COLOURS[0], "width": 1.5, "shape": "hv"}},
        "queue": {"line": {"color": COLOURS[7], "width": 1}, "yaxis": "y2"},
    }
    traces = [series(name, lines[name], stride, step_s / unit_s) | style for name, style in styles.items()]
    pooled = f"; each point is the peak of {stride * step_s:g} s" if stride > 1 else ""
    return {"data": traces, "layout": fleet_layout(f"{unit} into the scored span{pooled}", 0.24, 0.3)}


def learning_curves(curves: dict[str, list[dict[str, float]]], optimum: float | None) -> Figure:
    traces: list[dict[str, Any]] = []
    for name, curve in curves.items():
        steps, returns = [point["steps"] for point in curve], [point["return_mean"] for point in curve]
        traces.append({"x": steps, "y": returns, "name": as_label(name), "mode": "lines+markers"})
    if optimum is not None:
        span = [0, max((step for trace in traces for step in trace["x"]), default=1)]
        traces.append({"x": span, "y": [optimum] * 2, "name": "optimum", "mode": "lines", "line": DASHED})
    layout = new_layout("transitions", "return on validation episodes") | {"colorway": COLOURS, "showlegend": True}
    return {"data": traces, "layout": layout}


def load(edges: np.ndarray, counts: np.ndarray) -> Figure:
    stride, (unit, unit_s) = math.ceil(len(counts) / LINE_POINTS), time_unit(edges[-1])
    rates = _peaks(counts / np.diff(edges), stride)
    trace = {
        "x": (np.append(edges[:-1:stride], edges[-1]) / unit_s).round(5).tolist(),
        "y": [*rates, rates[-1]],
        "mode": "lines",
        "fill": "tozeroy",
        "line": {"color": COLOURS[0], "width": 1, "shape": "hv"},
    }
    return {"data": [trace], "layout": new_layout(f"{unit} from the start", "arrivals a second")}


def series(name: str, values: np.ndarray, stride: int, step_width: float) -> dict[str, Any]:
    """Return a line through the peak of every `stride` steps. One step is `step_width` wide on the axis of time."""
    return {"y": _peaks(values, stride), "x0": 0, "dx": stride * step_width, "name": name, "mode": "lines"}


def _peaks(values: np.ndarray, stride: int) -> list[float]:
    return [float(f"{value:.4g}") for value in np.maximum.reduceat(values, np.arange(0, len(values), stride))]


def time_unit(span_s: float) -> tuple[str, float]:
    return next(((name, size) for name, size in TIME_UNITS.items() if span_s >= 3 * size), ("seconds", 1.0))


def new_layout(x_title: str, y_title: str) -> dict[str, Any]:
    axis = {"gridcolor": "#e2e8f0", "zeroline": False, "automargin": True}
    return {
        "xaxis": axis | {"title": {"text": x_title}},
        "yaxis": axis | {"title": {"text": y_title}},
        "margin": {"t": 24, "r": 16, "b": 48, "l": 64},
        "font": {"family": "system-ui, sans-serif", "color": "#1e293b"},
        "height": 380,
    }


def fleet_layout(x_title: str, queue_top: float, fleet_bottom: float) -> dict[str, Any]:
    """Return a layout with the replicas above the queue. The panels end and begin at these shares of the height."""
    layout = new_layout(x_title, "replicas")
    layout["hovermode"] = "x unified"
    layout["xaxis"]["anchor"] = "y2"
    queue = {"title": {"text": "waiting"}, "domain": [0, queue_top], "rangemode": "nonnegative"}
    layout["yaxis2"] = layout["yaxis"] | queue
    layout["yaxis"] |= {"domain": [fleet_bottom, 1], "rangemode": "tozero"}
    return layout


def as_label(text: str) -> str:
    """Escape text for use in a label, where Plotly would read tags."""
    return html.escape(text, quote=False)
