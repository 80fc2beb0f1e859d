"""Phrases that the verdict, the table and the page share."""

from typing import Any

from gpusim.evaluation import Metrics, final_metrics
from gpusim.settings.run import LATENCIES, limits_of

Summary = dict[str, Any]


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 or value == 0 else 2}f}"


def duration(seconds: float) -> str:
    size, unit = next(
        (pair for pair in ((86_400, "days"), (3600, "hours"), (60, "minutes")) if seconds >= 2 * pair[0]), (1, "s")
    )
    return f"{seconds / size:.3g} {unit}"


def bill(figures: Metrics) -> float:
    return float(final_metrics(figures)["cost"] + (final_metrics(figures).get("unserved_cost") or 0))


def latency(figures: Metrics, name: str, key: str) -> str:
    """`key` is that of a figure, with {} in place of the latency's name. TPOT is the only one that is read in ms."""
    seconds = figures[key.format(name)]
    return f"{number(1000 * seconds)} ms" if name == "tpot" else f"{number(seconds)} s"


def latencies(summary: Summary) -> list[str]:
    """Those worth showing: of an LLM its TTFT and TPOT, and the wait only if it is limited."""
    has_tokens = any("ttft_p95_s" in figures for figures in summary["policies"].values())
    limited = [name for name, _ in limits_of(summary["objective"] or {})]
    return list(dict.fromkeys([*limited, *(["ttft", "tpot"] if has_tokens else ["wait"])]))


def lead(summary: Summary) -> tuple[str, int]:
    """The latency and the percentile that hours are described by."""
    return next(iter(limits_of(summary["objective"] or {})), (latencies(summary)[0], 95))


def objective_text(objective: dict[str, Any]) -> str:
    limits = limits_of(objective).items()
    text = " and ".join(f"a p{rank} {LATENCIES[name]} within {limit:g} s" for (name, rank), limit in limits)
    if (every_s := objective["every_s"]) is None:
        return text
    window = {60: "minute", 3600: "hour", 86_400: "day"}.get(every_s, f"{every_s:g} s window")
    share = 100 * (1 - objective["miss_share"])
    return f"{text} in every {window}" if share == 100 else f"{text} in {share:g}% of {window}s"


def missed(figures: Metrics, unit: str) -> str:
    """`unit` is hours or windows. The count is a mean over draws, and so need not be whole."""
    return f"{round(figures[f'{unit}_missed'], 2):,g} of {figures[unit]:,.0f}"
