"""The fleets that `tune` chose among: why each lost, and their cost against their latency on the fit days."""

import math
from pathlib import PurePath
from typing import Any

import numpy as np

from gpusim.report import charts
from gpusim.report.table import Table
from gpusim.report.wording import Summary, bill, latencies, latency, lead, limits, money, number, percent, title_of

Row = dict[str, Any]
OUTCOMES = {
    "holds": "holds",
    "holds_on_fit_days": "holds in too few worlds",
    "misses": "misses",
    "impossible": "impossible",
}


def name_of(summary: Summary, row: Row) -> str:
    """Name a fleet by what tells it from the others."""
    profiles, routings = ({each[key] for each in summary["fleets"]} for key in ("profile", "routing"))
    router = f"{row['routing']} routing"
    if len(profiles) == 1 and (len(routings) > 1 or row["profile"] is None):
        return router
    are_distinct = len({PurePath(each).name for each in profiles}) == len(profiles)
    return (PurePath(row["profile"]).name if are_distinct else str(row["profile"])) + f" behind {router}" * (
        len(routings) > 1
    )


def move(summary: Summary) -> str | None:
    """Return the sentence that names the chosen fleet, unless that is today's."""
    chosen = next((row for row in summary.get("fleets", ()) if row["is_chosen"] and not row["is_today"]), None)
    verb = "Move to" if any(row["is_today"] for row in summary.get("fleets", ())) else "Use"
    return chosen and f"{verb} {name_of(summary, chosen)}."


def reasons(summary: Summary) -> list[str]:
    """Return a sentence for the chosen fleet, and one that says why each other lost."""
    if not (rows := summary.get("fleets")):
        return []
    chosen = next(row for row in rows if row["is_chosen"])

    def named(row: Row) -> str:
        return name_of(summary, row) + " (today's)" * row["is_today"]

    least = bill(chosen["fit"])
    found = [f"Tuned on the fit days, {named(chosen)} costs {money(summary, least)} in the fluid model."]
    for row in (row for row in rows if row is not chosen):
        if row["refusal"]:
            found.append(f"For {named(row)}, {row['refusal'].partition('; ')[0]}.")
            continue
        change = bill(row["fit"]) / (least or 1) - 1
        cost = f"{percent(abs(change))} {'more' if change > 0 else 'less'}" if abs(change) >= 5e-4 else "the same"
        why = {
            "holds": f"the bill is {cost}" + ", which gains too little to move for" * (row is rows[0]),
            "holds_on_fit_days": f"the bill is {cost}, and the SLO holds in too few worlds",
            "misses": "no setting met the SLO",
        }
        found.append(f"With {named(row)}, {why[row['status']]}.")
    return found + ["The tuned file changes only the autoscaler, so set up that fleet first."] * (
        not chosen["is_today"]
    )


def fleet_table(summary: Summary) -> Table:
    names, fits = latencies(summary), [row["fit"] for row in summary["fleets"] if row["fit"]]
    has_hits, has_events = any(fit.get("prefix_hit_rate") for fit in fits), all(fit.get("replay") for fit in fits)
    header = ["fleet", "policy", "cost per 30 days", *(f"p95 {title_of(name)}" for name in names)]
    header += [*["prefix hits"] * has_hits, *["SLO"] * bool(summary["objective"])]
    rows = [header]
    for row in summary["fleets"]:
        cells = [""] * len(header)
        if row["fit"]:
            metrics = row["fit"]["replay"] if has_events else row["fit"]
            cells = [row["policy"], number(bill(metrics)), *(latency(metrics, name, "{}_p95_s") for name in names)]
            cells += [f"{metrics.get('prefix_hit_rate', 0):.0%}"] * has_hits
        outcome = [OUTCOMES[row["status"]]] * bool(summary["objective"])
        rows.append([name_of(summary, row), *cells[: len(header) - 1 - len(outcome)], *outcome])
    return Table(f"The fit days, in the {'event simulation' if has_events else 'fluid model'}.", rows)


def fleet_chart(summary: Summary) -> charts.Figure:
    """Draw each fleet's best trade-offs as a line, and its tuned policy as a marker, both in the fluid model."""
    name, traces = lead(summary)[0], list[dict[str, Any]]()
    (unit, scale), label = charts.unit_of(name), f"p95 {title_of(name)}"
    rows = [row for row in summary["fleets"] if row["fit"]]
    for row, colour in zip(rows, np.resize(charts.COLOURS, len(rows)).tolist(), strict=True):
        title, own = charts.as_label(name_of(summary, row)), [(bill(row["fit"]), row["fit"][f"{name}_p95_s"])]
        marker = {"color": colour, "size": 17 if row["is_chosen"] else 11}
        styles: list[dict[str, Any]] = [
            {"mode": "lines", "showlegend": False, "line": {"color": colour, "width": 1.5, "shape": "vh"}},
            {"mode": "markers", "marker": marker | {"symbol": "star" if row["is_chosen"] else "circle"}},
        ]
        for points, style in zip((row["frontier"], own), styles, strict=True):
            costs, waits = zip(*((cost, seconds * scale) for cost, seconds in points), strict=True)
            hover = f"cost %{{y:,.0f}}<br>{label} %{{customdata:,.3~f}} {unit}"
            place = {"x": np.log1p(waits).tolist(), "y": costs, "customdata": waits, "hovertemplate": hover}
            traces.append(place | {"name": title, "legendgroup": title} | style)
    limit = limits(summary).get((name, 95), 0) * scale
    right = math.log1p(6 * max(1.0, limit, *(trace["customdata"][0] for trace in traces[1::2])))
    layout = charts.new_layout(f"{label} ({unit}) on the fit days, in the fluid model", "GPU cost per 30 days")
    layout["xaxis"] |= charts.WAIT_AXIS | {"range": [0.9 * min(min(trace["x"]) for trace in traces), right]}
    layout["yaxis"] |= {"range": [0, 1.5 * max(trace["y"][0] for trace in traces[1::2]) or 1]}
    if limit:
        layout["shapes"] = [charts.slo_line(limit)]
    return {"data": traces, "layout": layout | {"showlegend": True}}
