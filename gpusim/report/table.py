"""The short table of a summary."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpusim.evaluation import Metrics, final_metrics
from gpusim.report.purchases import purchase_rows
from gpusim.report.wording import bill, duration, latencies, latency, lead, missed, number, objective_text
from gpusim.settings.run import LATENCIES, limits_of

Column = tuple[str, bool, Callable[[Metrics], str]]  # its title, whether it says anything here, and its cell


def table_rows(summary: dict[str, Any], wide: bool = False) -> list[list[str]]:
    """A header, then a row for each policy. Columns that say nothing here are left out."""
    policies = summary["policies"]
    columns = (_by_return if summary["objective"] is None else _by_objective)(summary, wide)
    shown = [(title, cell) for title, wanted, cell in columns if wanted]
    rows = [[name, *(cell(figures) for _, cell in shown)] for name, figures in policies.items()]
    return [["policy", *(title for title, _ in shown)], *rows]


def _by_objective(summary: dict[str, Any], wide: bool) -> list[Column]:
    """Cost and the objective come first. The penalty for waiting plays no part, so a fleet's return is left out."""
    policies, reference, objective = summary["policies"], summary["reference"], summary["objective"]
    is_span, base = summary["scored"]["per"] == "span", bill(policies[reference])
    names, limited, (first, lead_rank) = latencies(summary), limits_of(objective), lead(summary)

    def any_has(key: str) -> bool:
        return any(final_metrics(figures)[key] for figures in policies.values())

    columns: list[Column] = [
        ("per 30 days", is_span, lambda p: number(p["cost_per_30_days"])),
        ("GPU cost", wide or not is_span, lambda p: number(p["cost"])),
        (
            f"vs {reference}",
            len(policies) > 1 and base > 0,
            lambda p: "" if p is final_metrics(policies[reference]) else f"{bill(p) / base - 1:+.1%}",
        ),
        ("objective", True, lambda p: "meets" if p["meets_objective"] else "misses"),
        *(
            _latency_column(name, f"p{rank}", wide or rank == 95 or name == "wait" or (name, rank) in limited)
            for name in names
            for rank in (95, 99)
        ),
        (
            f"worst hour's p{lead_rank}" + f" {LATENCIES[first]}" * (len(names) > 1),
            is_span,
            lambda p: latency(p, first, "worst_hour_{}_s"),
        ),
        ("hours missed", is_span, lambda p: missed(p, "hours")),
        ("windows missed", objective["every_s"] not in (None, 3600 * is_span), lambda p: missed(p, "windows")),
        ("late", wide or not is_span, lambda p: f"{p['late_share']:.1%}"),
        *(_latency_column(name, "mean", wide) for name in names),
        ("KV cache", wide and "ttft" in names, lambda p: f"{p['kv_usage']:.0%}"),
        ("GPU-hours", wide and is_span, lambda p: number(p["gpu_hours"])),
        ("in use", is_span, lambda p: f"{p['utilisation']:.0%}"),
        ("return", not is_span, lambda p: _with_interval(p["return_mean"], p["return_ci95"])),
        ("dropped", any_has("dropped"), lambda p: number(p["dropped"])),
        ("out of budget", not is_span or any_has("out_of_budget_share"), lambda p: f"{p['out_of_budget_share']:.0%}"),
        ("unserved", wide or not is_span, lambda p: number(p["unfinished"])),
        ("scalings", wide, lambda p: number(p["scaling_actions"])),
        (
            "from",
            any(p.get("replay") for p in policies.values()),
            lambda p: "replay" if "replayed_share" in p else "scan",
        ),
    ]
    return [(title, wanted, partial(_of_final_metrics, cell)) for title, wanted, cell in columns]


def _latency_column(name: str, statistic: str, wanted: bool) -> Column:
    return f"{statistic} {LATENCIES[name]}", wanted, lambda p: latency(p, name, f"{{}}_{statistic}_s")


def _of_final_metrics(cell: Callable[[Metrics], str], figures: Metrics) -> str:
    return cell(final_metrics(figures))


def _by_return(summary: dict[str, Any], wide: bool) -> list[Column]:
    policies, reference = summary["policies"], summary["reference"]
    per_episode, names = summary["scored"]["per"] == "episode", latencies(summary)

    def any_has(key: str) -> bool:
        return any(figures[key] for figures in policies.values())

    return [
        ("return", True, lambda p: _with_interval(p["return_mean"], p["return_ci95"])),
        (
            f"vs {reference}",
            len(policies) > 1,
            lambda p: "" if p is policies[reference] else _difference(p, reference),
        ),
        ("of optimum", any_has("share_of_optimum"), lambda p: f"{p['share_of_optimum']:.1%}"),
        ("from bound", any_has("gap_to_bound"), lambda p: f"{p['gap_to_bound']:.1%}"),
        ("GPU cost", not per_episode, lambda p: number(p["cost"])),
        ("per 30 days", wide and not per_episode, lambda p: number(p["cost_per_30_days"])),
        ("GPU-hours", wide and not per_episode, lambda p: number(p["gpu_hours"])),
        ("in use", not per_episode, lambda p: f"{p['utilisation']:.0%}"),
        *(
            _latency_column(name, statistic, wide or (statistic == "p95" and not per_episode))
            for name in names
            for statistic in ("mean", "p50", "p95", "p99")
        ),
        ("KV cache", wide and "ttft" in names, lambda p: f"{p['kv_usage']:.0%}"),
        (
            "replay's p95",
            any(p.get("replay") for p in policies.values()),
            lambda p: latency(p["replay"], names[0], "{}_p95_s") if p.get("replay") else "",
        ),
        ("dropped", any_has("dropped"), lambda p: number(p["dropped"])),
        ("out of budget", per_episode or any_has("out_of_budget_share"), lambda p: f"{p['out_of_budget_share']:.0%}"),
        ("unserved", True, lambda p: number(p["unfinished"])),
        ("scalings", wide, lambda p: number(p["scaling_actions"])),
    ]


def caption(summary: dict[str, Any]) -> str:
    scored = summary["scored"]
    if summary["objective"] is not None and scored["per"] == "span":
        text = f"Over {duration(scored['span_s'])}, against {objective_text(summary['objective'])}."
        text += f" The scan averages {scored['draws']} shared draw(s) of the arrivals."
        return text + " The replay simulates each request of the first." * any(
            "replay" in p for p in summary["policies"].values()
        )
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


def as_text(summary: dict[str, Any]) -> str:
    bill_by_kind = f"\n\n{aligned(rows)}" if (rows := purchase_rows(summary)) else ""
    return f"{aligned(table_rows(summary))}\n{caption(summary)}{bill_by_kind}"


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))]
        )
        for row in rows
    ]
    return "\n".join(lines)


def _difference(figures: Metrics, reference: str) -> str:
    return "tie: " * (reference in figures["ties"]) + _with_interval(
        figures["difference"], figures["difference_ci95"], "+"
    )


def _with_interval(mean: float, half_width: float | None, sign: str = "") -> str:
    return number(mean, sign) + (f" ± {number(half_width)}" if half_width else "")
