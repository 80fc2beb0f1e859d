"""The tables of a summary, which have a row for each policy."""

from collections.abc import Callable

from gpusim.evaluation import Metrics, final_metrics
from gpusim.report import wording
from gpusim.report.wording import Summary, bill, duration, latencies, latency, missed, number, title_of

Column = tuple[str, bool, Callable[[Metrics], str]]  # the title, whether to show it, and the function that fills a cell
Policies = dict[str, Metrics]


def table_rows(summary: Summary, wide: bool = False) -> list[list[str]]:
    """Return a header and a row for each policy. Columns that say nothing about this run are left out."""
    if summary.get("objective") is None:  # Release 0.1.0 did not store this key.
        return _rows("policy", _by_return(summary, wide), summary["policies"])
    policies = _final(summary)
    return _rows("policy", _by_slo(summary, policies, wide), policies)


def purchase_rows(summary: Summary) -> list[list[str]]:
    """Return a header and each policy's bill by kind of purchase, or nothing if every GPU is on demand."""
    policies = _final(summary)
    reserves, has_spot = _any_has(policies, "reserved_gpus"), _any_has(policies, "spot_gpu_hours")
    columns: list[Column] = [
        ("reserved GPUs", reserves, lambda p: f"{p['reserved_gpus']:,.0f}"),
        ("used", reserves, lambda p: f"{p['reserved_use']:.0%}" if p["reserved_gpus"] else ""),
        ("reserved", reserves, lambda p: number(p["reserved_cost"])),
        ("spot", has_spot, lambda p: number(p["spot_cost"])),
        ("on demand", True, lambda p: number(p["on_demand_cost"])),
        ("in all", True, lambda p: number(p["cost"])),
        ("preemptions", has_spot, lambda p: number(p["preemptions"])),
        _source_column(policies),
    ]
    return _rows(f"bill for {duration(summary['scored']['span_s'])}", columns, policies) if reserves or has_spot else []


def _rows(corner: str, columns: list[Column], policies: Policies) -> list[list[str]]:
    shown = [(title, cell) for title, wanted, cell in columns if wanted]
    rows = [[name, *(cell(metrics) for _, cell in shown)] for name, metrics in policies.items()]
    return [[corner, *(title for title, _ in shown)], *rows]


def _by_slo(summary: Summary, policies: Policies, wide: bool) -> list[Column]:
    """Return the columns under an SLO. The penalty for waiting plays no part then, so a fleet's return is left out."""
    reference, is_span = summary["reference"], summary["scored"]["per"] == "span"
    base, names, limited = policies[reference], latencies(summary), wording.limits(summary)
    hourly, hourly_title = wording.lead(summary)[0], wording.lead_text(summary)
    has_windows = summary["objective"]["every_s"] not in (None, 3600 * is_span)
    may_go_broke = not is_span or _any_has(policies, "out_of_budget_share")

    def change_in_bill(metrics: Metrics) -> str:
        return "" if metrics is base else f"{bill(metrics) / bill(base) - 1:+.1%}"

    return [
        ("per 30 days", is_span, lambda p: number(p["cost_per_30_days"])),
        ("GPU cost", wide or not is_span, lambda p: number(p["cost"])),
        (f"vs {reference}", len(policies) > 1 and bill(base) > 0, change_in_bill),
        ("SLO", True, lambda p: "meets" if p["meets_objective"] else "misses"),
        *(
            _latency_column(name, f"p{rank}", wide or rank == 95 or name == "wait" or (name, rank) in limited)
            for name in names
            for rank in (95, 99)
        ),
        (f"worst hour's {hourly_title}", is_span, lambda p: latency(p, hourly, "worst_hour_{}_s")),
        ("hours missed", is_span, lambda p: missed(p, "hours")),
        ("windows missed", has_windows, lambda p: missed(p, "windows")),
        ("late", wide or not is_span, lambda p: f"{p['late_share']:.1%}"),
        *(_latency_column(name, "mean", wide) for name in names),
        *(_gauge_column(key, wide) for key in wording.gauges(summary)),
        ("GPU-hours", wide and is_span, lambda p: number(p["gpu_hours"])),
        ("in use", is_span, lambda p: f"{p['utilisation']:.0%}"),
        ("return", not is_span, lambda p: _with_interval(p["return_mean"], p["return_ci95"])),
        ("dropped", _any_has(policies, "dropped"), lambda p: number(p["dropped"])),
        ("out of budget", may_go_broke, lambda p: f"{p['out_of_budget_share']:.0%}"),
        ("unserved", wide or not is_span, lambda p: number(p["unfinished"])),
        ("scalings", wide, lambda p: number(p["scaling_actions"])),
        _source_column(policies),
    ]


def _by_return(summary: Summary, wide: bool) -> list[Column]:
    """Return the columns where there is no SLO, and policies are compared by their return in the fluid model."""
    policies, reference = summary["policies"], summary["reference"]
    is_span, names = summary["scored"]["per"] == "span", latencies(summary)
    may_go_broke = not is_span or _any_has(policies, "out_of_budget_share")

    def change_in_return(metrics: Metrics) -> str:
        if metrics is policies[reference]:
            return ""
        change = _with_interval(metrics["difference"], metrics["difference_ci95"], "+")
        return f"tie: {change}" if reference in metrics["ties"] else change

    def simulated_p95(metrics: Metrics) -> str:
        return latency(metrics["replay"], names[0], "{}_p95_s") if metrics.get("replay") else ""

    return [
        ("return", True, lambda p: _with_interval(p["return_mean"], p["return_ci95"])),
        (f"vs {reference}", len(policies) > 1, change_in_return),
        ("of optimum", _any_has(policies, "share_of_optimum"), lambda p: f"{p['share_of_optimum']:.1%}"),
        ("from bound", _any_has(policies, "gap_to_bound"), lambda p: f"{p['gap_to_bound']:.1%}"),
        ("GPU cost", is_span, lambda p: number(p["cost"])),
        ("per 30 days", wide and is_span, lambda p: number(p["cost_per_30_days"])),
        ("GPU-hours", wide and is_span, lambda p: number(p["gpu_hours"])),
        ("in use", is_span, lambda p: f"{p['utilisation']:.0%}"),
        *(
            _latency_column(name, statistic, wide or (statistic == "p95" and is_span))
            for name in names
            for statistic in ("mean", "p50", "p95", "p99")
        ),
        *(_gauge_column(key, wide) for key in wording.gauges(summary)),
        ("p95 in events", _any_has(policies, "replay"), simulated_p95),
        ("dropped", _any_has(policies, "dropped"), lambda p: number(p["dropped"])),
        ("out of budget", may_go_broke, lambda p: f"{p['out_of_budget_share']:.0%}"),
        ("unserved", True, lambda p: number(p["unfinished"])),
        ("scalings", wide, lambda p: number(p["scaling_actions"])),
    ]


def _latency_column(name: str, statistic: str, wanted: bool) -> Column:
    return f"{statistic} {title_of(name)}", wanted, lambda p: latency(p, name, f"{{}}_{statistic}_s")


def _gauge_column(key: str, wanted: bool) -> Column:
    return title_of(key), wanted, lambda p: f"{p[key]:.0%}"


def _source_column(policies: Policies) -> Column:
    """Return the column that says whether a row comes from the event simulation or from the fluid model."""
    wanted = any("replayed_share" in metrics for metrics in policies.values())
    return "from", wanted, lambda p: "events" if "replayed_share" in p else "fluid"


def _final(summary: Summary) -> Policies:
    return {name: final_metrics(metrics) for name, metrics in summary["policies"].items()}


def _any_has(policies: Policies, key: str) -> bool:
    return any(metrics.get(key) for metrics in policies.values())


def caption(summary: Summary) -> str:
    scored = summary["scored"]
    if summary.get("objective") is not None and scored["per"] == "span":
        text = f"Over {duration(scored['span_s'])}, against {wording.slo_text(summary['objective'])}."
        text += f" The fluid model averages {scored['draws']} shared draw(s) of the arrivals."
        if any("replay" in metrics for metrics in summary["policies"].values()):
            text += " The event simulation follows each request of the first."
        return text
    if scored["per"] == "episode":
        text = f"Means over {scored['draws']:,} episodes that all policies shared"
    else:
        text = f"Totals over {duration(scored['span_s'])}, on {scored['draws']} shared draw(s) of the arrivals"
    text += "; ± is a 95% interval."
    if summary["optimum"] is not None:
        text += f" Exact optimum: {summary['optimum']:,.3f}."
    if summary["bound"] is not None:
        kind = "Upper" if scored["per"] == "episode" else "Hindsight"
        text += f" {kind} bound: {number(summary['bound'])}."
    return text


def as_text(summary: Summary) -> str:
    bill_by_kind = f"\n\n{aligned(rows)}" if (rows := purchase_rows(summary)) else ""
    return f"{aligned(table_rows(summary))}\n{caption(summary)}{bill_by_kind}"


def aligned(rows: list[list[str]]) -> str:
    """Lay rows out as text, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _with_interval(mean: float, half_width: float | None, sign: str = "") -> str:
    return number(mean, sign) + (f" ± {number(half_width)}" if half_width else "")
