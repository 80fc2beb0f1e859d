"""Results across seeds, as a table and as charts."""

import json
from typing import Any

from gpusim.report.charts import COLOURS, Figure, as_label, new_layout
from gpusim.report.table import aligned
from gpusim.report.wording import number

CAPTION = "Interquartile means over seeds, with 95% bootstrap intervals."


def seed_rows(results: dict[str, Any]) -> list[list[str]]:
    """A header, then a row for each group's agent, or for all of its policies where nothing was trained."""
    rows = [["settings", "policy", "seeds", "return", "of optimum"]]
    for group in results["groups"]:
        for name in [group["agent"]] if group["agent"] else group["policies"]:
            figures = group["policies"][name]
            cells = [_estimate(figures["return"], number), _estimate(figures["share_of_optimum"], "{:.1%}".format)]
            rows.append([_name(group), name, str(len(group["seeds"])), *cells])
    for row in results["across_tasks"]:
        title = f"all {row['tasks']} tasks {_name(row) if row['settings'] else ''}".strip()
        rows.append([title, row["agent"], "", "", _estimate(row["share_of_optimum"], "{:.1%}".format)])
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def seeds_text(results: dict[str, Any]) -> str:
    return f"{aligned(seed_rows(results))}\n{CAPTION}"


def seed_charts(results: dict[str, Any]) -> dict[str, Figure]:
    groups = results["groups"]
    shown = [(group, name) for group in groups for name in ([group["agent"]] if group["agent"] else group["policies"])]
    has_optimum = [group["policies"][name]["share_of_optimum"] is not None for group, name in shown]
    score, title = ("share_of_optimum", "share of the optimum") if all(has_optimum) else ("return", "return")
    figures = [group["policies"][name][score] for group, name in shown]
    lows, highs = zip(*(each["ci95"] or [each["iqm"]] * 2 for each in figures), strict=True)
    means = [each["iqm"] for each in figures]
    points = {
        "x": means,
        "y": [as_label(f"{name}: {_name(group)}") for group, name in shown],
        "mode": "markers",
        "marker": {"color": COLOURS[0], "size": 9},
        "error_x": {
            "array": [high - mean for high, mean in zip(highs, means, strict=True)],
            "arrayminus": [mean - low for low, mean in zip(lows, means, strict=True)],
        },
    }
    charts: dict[str, Figure] = {
        "intervals": {"data": [points], "layout": new_layout(title, "") | {"height": 120 + 28 * len(shown)}}
    }
    charts["intervals"]["layout"]["yaxis"]["autorange"] = "reversed"
    if traces := [trace for index, group in enumerate(groups) for trace in _band(group, index)]:
        unit = title if all(has_optimum) or not any(has_optimum) else "share of the optimum, or else return"
        charts["curves"] = {
            "data": traces,
            "layout": new_layout("transitions", unit) | {"showlegend": True, "height": 480},
        }
    return charts


def _band(group: dict[str, Any], index: int) -> list[dict[str, Any]]:
    if not (curve := group["curve"]):
        return []
    steps, colour = [point["steps"] for point in curve], COLOURS[index % len(COLOURS)]
    lows, highs = zip(*(point["ci95"] or [point["iqm"]] * 2 for point in curve), strict=True)
    shared = {"legendgroup": str(index), "mode": "lines"}
    band = {"x": steps + steps[::-1], "y": highs + lows[::-1], "fill": "toself", "fillcolor": colour, "opacity": 0.15}
    line = {"color": colour, "dash": ("solid", "dash", "dot")[index // len(COLOURS) % 3]}
    return [
        shared | band | {"line": {"width": 0}, "showlegend": False, "hoverinfo": "skip"},
        shared | {"x": steps, "y": [point["iqm"] for point in curve], "name": as_label(_name(group)), "line": line},
    ]


def _name(group: dict[str, Any]) -> str:
    keys = {"env.preset": "env", "agent.name": "agent"}
    shown = {key: value if isinstance(value, str) else json.dumps(value) for key, value in group["settings"].items()}
    return " ".join(f"{keys.get(key, key)}={value}" for key, value in shown.items()) or "all runs"


def _estimate(figures: dict[str, Any] | None, show: Any) -> str:
    if figures is None:
        return ""
    return show(figures["iqm"]) + (" ({} to {})".format(*map(show, figures["ci95"])) if figures["ci95"] else "")
