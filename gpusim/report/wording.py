"""Phrases that the verdict, the table and the page share."""

from typing import Any

Figures = dict[str, Any]
Summary = dict[str, Any]


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 or value == 0 else 2}f}"


def duration(seconds: float) -> str:
    size, unit = next(
        (pair for pair in ((86_400, "days"), (3600, "hours"), (60, "minutes")) if seconds >= 2 * pair[0]), (1, "s")
    )
    return f"{seconds / size:.3g} {unit}"


def judged(figures: Figures) -> Figures:
    """The replay has the last word, where there is one."""
    return figures.get("replay") or figures


def bill(figures: Figures) -> float:
    return float(judged(figures)["cost"] + (judged(figures).get("unserved_cost") or 0))


def limits(objective: dict[str, Any]) -> dict[str, float]:
    """By percentile, as in {'p95': 5}."""
    return {rank: limit for rank in ("p95", "p99") if (limit := objective[f"{rank}_wait_s"]) is not None}


def lead_rank(summary: Summary) -> str:
    """The percentile that hours are described by."""
    return "p95" if summary["objective"] is None else next(iter(limits(summary["objective"])))


def objective_text(objective: dict[str, Any]) -> str:
    text = " and ".join(f"a {rank} wait within {limit:g} s" for rank, limit in limits(objective).items())
    if (every_s := objective["every_s"]) is None:
        return text
    window = {60: "minute", 3600: "hour", 86_400: "day"}.get(every_s, f"{every_s:g} s window")
    share = 100 * (1 - objective["miss_share"])
    return f"{text} in every {window}" if share == 100 else f"{text} in {share:g}% of {window}s"


def missed(figures: Figures, unit: str) -> str:
    """`unit` is hours or windows. The count is a mean over draws, and so need not be whole."""
    return f"{round(figures[f'{unit}_missed'], 2):,g} of {figures[unit]:,.0f}"
