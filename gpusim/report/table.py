"""The tables of a summary. All figures in a table come from one model, which its caption names."""

from collections.abc import Callable
from typing import NamedTuple

from gpusim.evaluation import Metrics
from gpusim.report import wording
from gpusim.report.sentences import LEAST_CHARGE
from gpusim.report.wording import Summary, bill, duration, in_one_model, latencies, latency, missed, number, title_of

Column = tuple[str, bool, Callable[[Metrics], str]]  # the title, whether to show it, and the function that fills a cell
Policies = dict[str, Metrics]


class Table(NamedTuple):
    caption: str
    rows: list[list[str]]  # The header comes first. Columns that say nothing about this run are left out.


def policy_tables(summary: Summary, wide: bool = False) -> list[Table]:
    """Return a table for each model that is needed to show every policy. The one that decides comes first."""
    fluid, slo = summary["policies"], summary.get("objective")  # Release 0.1.0 did not store that key.
    events = {name: metrics["replay"] for name, metrics in fluid.items() if metrics.get("replay")}
    tables = []
    if events:
        text = f"The event simulation of the first draw of the arrivals, over {duration(summary['scored']['span_s'])}"
        text += f", against {wording.slo_text(slo)}." if slo else "."
        tables.append(Table(text, _rows("policy", _by_bill(summary, events, wide), events)))
    if slo is None:
        return [Table(_caption(summary), _rows("policy", _by_return(summary, wide), fluid)), *tables]
    if len(events) < len(fluid):
        tables.append(Table(_caption(summary), _rows("policy", _by_bill(summary, fluid, wide), fluid)))
    return tables


def purchase_tables(summary: Summary) -> list[Table]:
    """Return each policy's bill by kind of purchase, or nothing if every GPU is on demand."""
    policies = in_one_model(summary, summary["policies"])
    reserves, has_spot = _any_has(policies, "reserved_gpus"), _any_has(policies, "spot_gpu_hours")
    columns: list[Column] = [
        ("reserved GPUs", reserves, lambda p: f"{p['reserved_gpus']:,.0f}"),
        ("used", reserves, lambda p: f"{p['reserved_use']:.0%}" if p["reserved_gpus"] else ""),
        ("reserved", reserves, lambda p: number(p["reserved_cost"])),
        ("spot", has_spot, lambda p: number(p["spot_cost"])),
        ("on demand", True, lambda p: number(p["on_demand_cost"])),
        ("in all", True, lambda p: number(p["cost"])),
        ("preemptions", has_spot, lambda p: number(p["preemptions"])),
    ]
    span, model = duration(summary["scored"]["span_s"]), wording.model_of(policies[summary["reference"]])
    text = f"The bill for {span} by kind of purchase, in {model}."
    return [Table(text, _rows("policy", columns, policies))] if reserves or has_spot else []


def stress_table(summary: Summary) -> Table:
    """Return the recommendation's metrics as they were scored, and in each stress case."""
    choice = summary["recommended"]
    cases = {"nothing changed": summary["policies"][choice["policy"]]} | choice["stress"]
    text = f"The same settings on {wording.scored_days(summary)}, in the fluid model."
    return Table(text, _rows("with", _by_bill(summary, cases, wide=False), cases))


def input_table(summary: Summary) -> Table:
    """Return each input's range in the worlds, and the value at which it alone breaks the SLO."""
    choice, rows = summary["recommended"], [["input", "as run", "in the worlds", "breaks at"]]
    for key, ends in choice["worlds"]["ranges"].items():
        at = choice["sensitivity"]["breaks_at"][key]
        cells = [wording.input_value(key, ends["value"]), wording.input_range(key, ends)]
        name = wording.input_name(key) + ", assumed" * (key in choice["assumed"])
        rows.append([name, *cells, "not reached" if at is None else wording.input_value(key, at)])
    return Table("Each input is moved alone on the fit days, in the fluid model, until it is three times worse.", rows)


def _rows(corner: str, columns: list[Column], policies: Policies) -> list[list[str]]:
    shown = [(title, cell) for title, wanted, cell in columns if wanted]
    rows = [[name, *(cell(metrics) for _, cell in shown)] for name, metrics in policies.items()]
    return [[corner, *(title for title, _ in shown)], *rows]


def _by_bill(summary: Summary, policies: Policies, wide: bool) -> list[Column]:
    """Return the columns of bills and latencies. Under an SLO waiting has no price, so a fleet's return is left out."""
    reference, is_span, slo = summary["reference"], summary["scored"]["per"] == "span", summary["objective"]
    base, names, limited = policies.get(reference, {}), latencies(summary), wording.limits(summary)
    hourly, hourly_title = wording.lead(summary)[0], wording.lead_text(summary)
    has_hours = all(f"worst_hour_{hourly}_s" in metrics for metrics in policies.values())
    has_windows = slo is not None and slo["every_s"] not in (None, 3600 * has_hours)
    may_go_broke = not is_span or _any_has(policies, "out_of_budget_share")

    def change_in_bill(metrics: Metrics) -> str:
        return "" if metrics is base else f"{bill(metrics) / bill(base) - 1:+,.1%}"

    return [
        ("per 30 days", is_span, lambda p: number(p["cost_per_30_days"])),
        ("GPU cost", not is_span, lambda p: number(p["cost"])),
        (f"vs {reference}", len(policies) > 1 and bool(base and bill(base)), change_in_bill),
        ("SLO", slo is not None, lambda p: "meets" if p["meets_objective"] else "misses"),
        *(
            _latency_column(name, f"p{rank}", wide or rank == 95 or name == "wait" or (name, rank) in limited)
            for rank in (95, 99)
            for name in names
        ),
        (f"worst hour's {hourly_title}", has_hours, lambda p: latency(p, hourly, "worst_hour_{}_s")),
        ("hours missed", has_hours and slo is not None, lambda p: missed(p, "hours")),
        ("windows missed", has_windows, lambda p: missed(p, "windows")),
        ("late", slo is not None and (wide or not is_span), lambda p: f"{p['late_share']:.1%}"),
        *(_latency_column(name, "mean", wide) for name in names),
        *(_gauge_column(key, wide) for key in wording.gauges(summary)),
        ("GPU-hours", wide and is_span, lambda p: number(p["gpu_hours"])),
        ("in use", is_span, lambda p: f"{p['utilisation']:.0%}"),
        ("return", not is_span, lambda p: _with_interval(p["return_mean"], p["return_ci95"])),
        ("dropped", _any_has(policies, "dropped"), lambda p: number(p["dropped"])),
        ("out of budget", may_go_broke, lambda p: f"{p['out_of_budget_share']:.0%}"),
        ("unserved", wide or not is_span, lambda p: number(p["unfinished"])),
        _charge_column(summary, policies, wide),
        ("scalings", wide, lambda p: f"{p['scaling_actions']:,.0f}"),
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
            for statistic in ("mean", "p50", "p95", "p99")
            for name in names
        ),
        *(_gauge_column(key, wide) for key in wording.gauges(summary)),
        ("dropped", _any_has(policies, "dropped"), lambda p: number(p["dropped"])),
        ("out of budget", may_go_broke, lambda p: f"{p['out_of_budget_share']:.0%}"),
        ("unserved", True, lambda p: number(p["unfinished"])),
        _charge_column(summary, policies, wide),
        ("scalings", wide, lambda p: f"{p['scaling_actions']:,.0f}"),
    ]


def _latency_column(name: str, statistic: str, wanted: bool) -> Column:
    return f"{statistic} {title_of(name)}", wanted, lambda p: latency(p, name, f"{{}}_{statistic}_s")


def _gauge_column(key: str, wanted: bool) -> Column:
    return title_of(key), wanted, lambda p: f"{p[key]:.0%}"


def _charge_column(summary: Summary, policies: Policies, wide: bool) -> Column:
    least = LEAST_CHARGE / (100 if wide else 1)
    wanted = any(wording.unserved_charge(summary, p) > least * bill(p) for p in policies.values())
    title = f"unserved charge {wording.period(summary)}" if wide else "unserved charge"
    return title, wanted, lambda p: number(wording.unserved_charge(summary, p))


def _any_has(policies: Policies, key: str) -> bool:
    return any(metrics.get(key) for metrics in policies.values())


def _caption(summary: Summary) -> str:
    scored = summary["scored"]
    if scored["per"] == "episode":
        text = f"Means over {scored['draws']:,} episodes that all policies shared"
    else:
        text = f"The fluid model over {duration(scored['span_s'])}, on {scored['draws']} shared draw(s) of the arrivals"
        if summary.get("objective") is not None:
            return f"{text}, against {wording.slo_text(summary['objective'])}."
    text += "; ± is a 95% interval."
    if summary["optimum"] is not None:
        text += f" Exact optimum: {summary['optimum']:,.3f}."
    if summary["bound"] is not None:
        kind = "Upper" if scored["per"] == "episode" else "Hindsight"
        text += f" {kind} bound: {number(summary['bound'])}."
    if "visible_optimum" in summary:
        text += f" Optimum with the regime visible: {summary['visible_optimum']:,.3f}."
    return text


def as_text(summary: Summary) -> str:
    tables = [*policy_tables(summary), *purchase_tables(summary)]
    return "\n\n".join(f"{aligned(table.rows)}\n{table.caption}" for table in tables)


def aligned(rows: list[list[str]]) -> str:
    """Lay rows out as text, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _with_interval(mean: float, half_width: float | None, sign: str = "") -> str:
    return number(mean, sign) + (f" ± {number(half_width)}" if half_width else "")
