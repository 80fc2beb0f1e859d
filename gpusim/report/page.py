"""Self-contained HTML pages, which open offline."""

from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from gpusim import __version__
from gpusim.report import charts
from gpusim.report.calibration import fit_chart
from gpusim.report.check import courses_chart
from gpusim.report.purchases import purchase_rows
from gpusim.report.seeds import CAPTION, seed_charts, seed_rows
from gpusim.report.table import caption, table_rows
from gpusim.report.wording import duration, number
from gpusim.traces.trace import Bins


def results_page(
    summary: dict[str, Any],
    timelines: dict[str, dict[str, np.ndarray]],
    hourly: dict[str, dict[str, np.ndarray]],
    curves: dict[str, Any],
    assumptions: dict[str, str],
    step_s: float,
) -> str:
    recommended = summary.get("recommended", {})
    names = sorted(timelines, key=lambda name: name != recommended.get("policy"))
    figures = {"frontier": charts.frontier(summary)}
    if curves:
        figures["curves"] = charts.learning_curves(curves, summary["optimum"])
    return _render(
        "results.html",
        summary=summary,
        recommended=recommended,
        rows=table_rows(summary, wide=True),
        purchases=purchase_rows(summary),
        caption=caption(summary),
        figures=figures,
        timeline_names=names,
        timelines=[charts.timeline(timelines[name], step_s, len(names)) for name in names],
        hours=[charts.hours(hourly[name], summary) for name in names] if hourly else [],
        assumptions=assumptions,
        warnings=summary["warnings"],
    )


def check_page(
    summary: dict[str, Any], courses: dict[str, dict[str, np.ndarray]], assumptions: dict[str, str], step_s: float
) -> str:
    figures, verdict = {"courses": courses_chart(courses, step_s)}, summary["verdict"]
    return _render(
        "check.html", verdict=verdict, figures=figures, assumptions=assumptions, warnings=summary["warnings"]
    )


def aggregate_page(results: dict[str, Any]) -> str:
    rows, figures = seed_rows(results), seed_charts(results)
    return _render("aggregate.html", rows=rows, caption=CAPTION, figures=figures, warnings=results["warnings"])


def calibration_page(
    verdict: list[str], profile: str, held_out: dict[str, tuple[np.ndarray, np.ndarray]], warnings: list[str]
) -> str:
    figures = {name: fit_chart(name, *points) for name, points in held_out.items() if len(points[0])}
    return _render("calibration.html", verdict=verdict, profile=profile, figures=figures, warnings=warnings)


def load_page(description: dict[str, Any], bins: Bins) -> str:
    headline = f"{number(description['total_arrivals'])} arrivals over {duration(description['span_s'])}"
    figures = {"load": charts.load(bins.edges, bins.counts)}
    return _render(
        "load.html", headline=headline, description=description, figures=figures, warnings=description["warnings"]
    )


def _render(template: str, **values: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("gpusim.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return pages.get_template(template).render(plotly=Markup(get_plotlyjs()), version=__version__, **values)
