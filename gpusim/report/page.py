"""Self-contained HTML pages, which open offline."""

from functools import cache
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from gpusim.common import __version__
from gpusim.report import charts, table
from gpusim.report.calibration import fit_chart
from gpusim.report.check import trajectories_chart
from gpusim.report.decision import decide, hunks
from gpusim.report.fleets import fleet_chart, fleet_table
from gpusim.report.seeds import CAPTION, seed_charts, seed_rows
from gpusim.report.services import ratio_chart, service_tables
from gpusim.report.wording import duration, latencies, number
from gpusim.traces.trace import Bins


def results_page(
    summary: dict[str, Any],
    timelines: dict[str, dict[str, np.ndarray]],
    hourly: dict[str, dict[str, np.ndarray]],
    curves: dict[str, Any],
    assumptions: dict[str, str],
    step_s: float,
) -> str:
    recommended, values = summary.get("recommended", {}), dict[str, Any]()
    names = sorted(timelines, key=lambda name: name != recommended.get("policy"))
    figures = {"frontier": charts.frontier(summary)}
    if curves:
        figures["curves"] = charts.learning_curves(curves, summary["optimum"])
    if recommended:
        values = {"decision": decide(summary), "stress": table.stress_table(summary), "inputs": None}
        values["hunks"] = hunks(recommended["diff"])
    if recommended.get("worlds"):
        figures["worlds"], values["inputs"] = charts.worlds(summary), table.input_table(summary)
    if "fleets" in summary:
        figures["fleets"], values["fleets"] = fleet_chart(summary), fleet_table(summary)
    shown = latencies(summary) if hourly else []
    return _render(
        "tuning.html" if recommended else "results.html",
        figures,
        summary["warnings"],
        summary=summary,
        recommended=recommended,
        tables=[*table.policy_tables(summary, wide=True), *table.purchase_tables(summary)],
        timeline_names=names,
        timelines=[charts.timeline(timelines[name], step_s, len(names)) for name in names],
        hours=[[charts.hours(hourly[name], summary, name, each) for each in shown] for name in names],
        assumptions=assumptions,
        **values,
    )


def services_page(summary: dict[str, Any], curves: dict[str, Any], assumptions: dict[str, str]) -> str:
    figures = ratio_chart(summary) | ({"curves": charts.learning_curves(curves, None)} if curves else {})
    values = {"verdict": summary["verdict"], "tables": service_tables(summary, wide=True), "assumptions": assumptions}
    return _render("services.html", figures, summary["warnings"], **values)


def check_page(
    summary: dict[str, Any], trajectories: dict[str, dict[str, np.ndarray]], assumptions: dict[str, str], step_s: float
) -> str:
    figures = {"trajectories": trajectories_chart(trajectories, step_s)}
    return _render("check.html", figures, summary["warnings"], verdict=summary["verdict"], assumptions=assumptions)


def aggregate_page(results: dict[str, Any]) -> str:
    rows, figures = seed_rows(results), seed_charts(results)
    return _render("aggregate.html", figures, results["warnings"], rows=rows, caption=CAPTION)


def calibration_page(
    verdict: list[str], profile: str, held_out: dict[str, tuple[np.ndarray, np.ndarray]], warnings: list[str]
) -> str:
    figures = {name: fit_chart(name, *points) for name, points in held_out.items() if len(points[0])}
    return _render("calibration.html", figures, warnings, verdict=verdict, profile=profile)


def load_page(description: dict[str, Any], bins: Bins) -> str:
    headline = f"{number(description['total_arrivals'])} arrivals over {duration(description['span_s'])}"
    figures = {"load": charts.load(bins.edges, bins.counts)}
    return _render("load.html", figures, description["warnings"], headline=headline, description=description)


@cache
def _pages() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("gpusim.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return pages


def _render(template: str, figures: dict[str, charts.Figure], warnings: list[str], **values: Any) -> str:
    shared = {"plotly": Markup(get_plotlyjs()), "version": __version__, "figures": figures, "warnings": warnings}
    return _pages().get_template(template).render(shared | values)
