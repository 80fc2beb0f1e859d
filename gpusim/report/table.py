"""The short table of a summary."""

from collections.abc import Callable
from typing import Any

Figures = dict[str, Any]


def table_rows(summary: dict[str, Any], wide: bool = False) -> list[list[str]]:
    """A header, then a row for each policy. Columns that say nothing here are left out."""
    policies, reference = summary["policies"], summary["reference"]
    per_episode = summary["scored"]["per"] == "episode"

    def any_has(key: str) -> bool:
        return any(figures[key] for figures in policies.values())

    columns: list[tuple[str, bool, Callable[[Figures], str]]] = [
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
        ("mean wait", wide, lambda p: f"{number(p['wait_mean_s'])} s"),
        ("p50 wait", wide, lambda p: f"{number(p['wait_p50_s'])} s"),
        ("p95 wait", wide or not per_episode, lambda p: f"{number(p['wait_p95_s'])} s"),
        ("p99 wait", wide, lambda p: f"{number(p['wait_p99_s'])} s"),
        ("late", any_has("late_share"), lambda p: f"{p['late_share']:.1%}"),
        ("dropped", any_has("dropped"), lambda p: number(p["dropped"])),
        ("out of budget", per_episode or any_has("out_of_budget_share"), lambda p: f"{p['out_of_budget_share']:.0%}"),
        ("unserved", True, lambda p: number(p["unfinished"])),
        ("scalings", wide, lambda p: number(p["scaling_actions"])),
    ]
    shown = [(title, cell) for title, wanted, cell in columns if wanted]
    rows = [[name, *(cell(figures) for _, cell in shown)] for name, figures in policies.items()]
    return [["policy", *(title for title, _ in shown)], *rows]


def caption(summary: dict[str, Any]) -> str:
    scored = summary["scored"]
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
    return f"{aligned(table_rows(summary))}\n{caption(summary)}"


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))]
        )
        for row in rows
    ]
    return "\n".join(lines)


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 or value == 0 else 2}f}"


def duration(seconds: float) -> str:
    size, unit = next(
        (pair for pair in ((86_400, "days"), (3600, "hours"), (60, "minutes")) if seconds >= 2 * pair[0]), (1, "s")
    )
    return f"{seconds / size:.3g} {unit}"


def _difference(figures: Figures, reference: str) -> str:
    return "tie: " * (reference in figures["ties"]) + _with_interval(
        figures["difference"], figures["difference_ci95"], "+"
    )


def _with_interval(mean: float, half_width: float | None, sign: str = "") -> str:
    return number(mean, sign) + (f" ± {number(half_width)}" if half_width else "")
