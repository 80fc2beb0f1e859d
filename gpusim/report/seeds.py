"""The table and the charts of results across seeds."""

import json
from collections.abc import Iterator
from typing import Any

from gpusim.report.charts import COLOURS, Figure, as_label, new_layout
from gpusim.report.services import RATIOS
from gpusim.report.table import aligned
from gpusim.report.wording import number

CAPTION = "Interquartile means over seeds, with 95% bootstrap intervals."
YARDSTICKS = ("base_stock", "bayes")
OVER_SERVICES = [(key, each) for key in RATIOS for each in ("median", "worst")]


def seed_rows(results: dict[str, Any]) -> list[list[str]]:
    """Return a header, a row for each policy that is shown, and a row for each agent that ran on every task."""
    rows = [["settings", "policy", "seeds", "return", "of optimum", *YARDSTICKS]]
    rows[0] += [f"{each} {RATIOS[key]}" for key, each in OVER_SERVICES]
    for group, name, metrics in _shown(results):
        cells = [_estimate(metrics["return"], number), _estimate(metrics["share_of_optimum"], "{:.1%}".format)]
        ratios = (_estimate(metrics.get(key, {}).get(each), "{:.2f}".format) for key, each in OVER_SERVICES)
        rows.append([_name(group), name, str(len(group["seeds"])), *cells, *_yardsticks(group), *ratios])
    for row in results["across_tasks"]:
        title = f"all {row['tasks']} tasks {_name(row) if row['settings'] else ''}".strip()
        share = _estimate(row["share_of_optimum"], "{:.1%}".format)
        rows.append([title, row["agent"], "", "", share, *[""] * (len(YARDSTICKS) + len(OVER_SERVICES))])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def seeds_text(results: dict[str, Any]) -> str:
    return f"{aligned(seed_rows(results))}\n{CAPTION}"


def seed_charts(results: dict[str, Any]) -> dict[str, Figure]:
    shown = list(_shown(results))
    has_optimum = [metrics["share_of_optimum"] is not None for *_, metrics in shown]
    score, title = ("share_of_optimum", "share of the optimum") if all(has_optimum) else ("return", "return")
    lows, means, highs = _bounds([metrics[score] for *_, metrics in shown])
    points = {
        "x": means,
        "y": [as_label(f"{name}: {_name(group)}") for group, name, _ in shown],
        "mode": "markers",
        "marker": {"color": COLOURS[0], "size": 9},
        "error_x": {
            "array": [high - mean for high, mean in zip(highs, means, strict=True)],
            "arrayminus": [mean - low for low, mean in zip(lows, means, strict=True)],
        },
    }
    layout: dict[str, Any] = new_layout(title, "") | {"height": 120 + 28 * len(shown)}
    layout["yaxis"]["autorange"] = "reversed"
    charts: dict[str, Figure] = {"intervals": {"data": [points], "layout": layout}}
    if traces := [trace for index, group in enumerate(results["groups"]) for trace in _band(group, index)]:
        unit = title if all(has_optimum) or not any(has_optimum) else "share of the optimum, or else return"
        layout = new_layout("transitions", unit) | {"showlegend": True, "height": 480}
        charts["curves"] = {"data": traces, "layout": layout}
    return charts


def _shown(results: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, dict[str, Any]]]:
    """Yield (group, policy, metrics) for each group's agent, or for all of its policies if nothing was trained."""
    for group in results["groups"]:
        for name in [group["agent"]] if group["agent"] else group["policies"]:
            yield group, name, group["policies"][name]


def _yardsticks(group: dict[str, Any]) -> Iterator[str]:
    """Yield the cells that stand beside an agent: shares of the optimum, or returns where there is none."""
    for name in YARDSTICKS:
        if not group["agent"] or (metrics := group["policies"].get(name)) is None:
            yield ""
        else:
            share = metrics["share_of_optimum"]
            yield f"{share['iqm']:.1%}" if share else number(metrics["return"]["iqm"])


def _bounds(estimates: list[dict[str, Any]]) -> tuple[list[float], list[float], list[float]]:
    """Return the lower ends, the means and the upper ends. An estimate from one seed has an interval of no width."""
    lows, highs = zip(*(each["ci95"] or [each["iqm"]] * 2 for each in estimates), strict=True)
    return list(lows), [each["iqm"] for each in estimates], list(highs)


def _band(group: dict[str, Any], index: int) -> list[dict[str, Any]]:
    if not (curve := group["curve"]):
        return []
    steps, colour = [point["steps"] for point in curve], COLOURS[index % len(COLOURS)]
    lows, means, highs = _bounds(curve)
    shared = {"legendgroup": str(index), "mode": "lines"}
    band = {"x": steps + steps[::-1], "y": highs + lows[::-1], "fill": "toself", "fillcolor": colour, "opacity": 0.15}
    line = {"color": colour, "dash": ("solid", "dash", "dot")[index // len(COLOURS) % 3]}
    return [
        shared | band | {"line": {"width": 0}, "showlegend": False, "hoverinfo": "skip"},
        shared | {"x": steps, "y": means, "name": as_label(_name(group)), "line": line},
    ]


def _name(group: dict[str, Any]) -> str:
    keys = {"env.preset": "env", "agent.name": "agent"}
    shown = {key: value if isinstance(value, str) else json.dumps(value) for key, value in group["settings"].items()}
    if "env.preset" in shown and group["settings"]["env.preset"] and not group.get("task", True):
        shown["env.preset"] += " (changed)"
    return " ".join(f"{keys.get(key, key)}={value}" for key, value in shown.items()) or "all runs"


def _estimate(estimate: dict[str, Any] | None, show: Any) -> str:
    if estimate is None:
        return ""
    return show(estimate["iqm"]) + (" ({} to {})".format(*map(show, estimate["ci95"])) if estimate["ci95"] else "")
