"""Phrases and choices of metrics that the verdict, the table and the page share."""

from typing import Any

from gpusim.evaluation import Metrics, final_metrics
from gpusim.settings.run import LATENCIES, limits_of

Summary = dict[str, Any]
TIME_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60}  # the seconds in each unit
TITLES = LATENCIES | {"kv_usage": "KV cache"}


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 or value == 0 else 2}f}"


def duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in TIME_UNITS.items() if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:.3g} {unit}"


def bill(metrics: Metrics) -> float:
    """Return the cost of the GPUs, plus the charge for work that was not served."""
    return float(final_metrics(metrics)["cost"] + (final_metrics(metrics).get("unserved_cost") or 0))


def latency(metrics: Metrics, name: str, key: str) -> str:
    """Format the metric `key`, which has {} in place of the latency's name. TPOT is shown in ms, and the rest in s."""
    seconds = metrics[key.format(name)]
    return f"{number(1000 * seconds)} ms" if name == "tpot" else f"{number(seconds)} s"


def title_of(name: str) -> str:
    """Return the name that reports give to a latency or a gauge. One that has no title is named by its key."""
    return TITLES.get(name, name.replace("_", " "))


def latencies(summary: Summary) -> list[str]:
    """Return the latencies to show: first those that the SLO limits, then the service's own, or else the wait."""
    own = [name for name in _names_before(summary, "_p95_s") if name != "wait"]
    return list(dict.fromkeys([*(name for name, _ in limits(summary)), *(own or ["wait"])]))


def gauges(summary: Summary) -> list[str]:
    """Return the keys of the service's gauges. A gauge is a share from 0 to 1, whose key ends in `_usage`."""
    return [f"{name}_usage" for name in _names_before(summary, "_usage")]


def _names_before(summary: Summary, suffix: str) -> list[str]:
    metrics = next(iter(summary["policies"].values()))
    return [key.removesuffix(suffix) for key in metrics if key.endswith(suffix)]


def limits(summary: Summary) -> dict[tuple[str, int], float]:
    """Return the SLO's limits in seconds, by latency and percentile. The result is empty if there is no SLO."""
    return limits_of(summary.get("objective") or {})


def lead(summary: Summary) -> tuple[str, int]:
    """Return the latency and the percentile that describe an hour. They are the SLO's first, if there is one."""
    return next(iter(limits(summary)), (latencies(summary)[0], 95))


def lead_text(summary: Summary) -> str:
    """Return the percentile that describes an hour, with the name of its latency if several are shown."""
    name, rank = lead(summary)
    return f"p{rank} {title_of(name)}" if len(latencies(summary)) > 1 else f"p{rank}"


def slo_text(slo: dict[str, Any]) -> str:
    targets = limits_of(slo).items()
    text = " and ".join(f"a p{rank} {title_of(name)} within {limit:g} s" for (name, rank), limit in targets)
    if (every_s := slo["every_s"]) is None:
        return text
    window = {60: "minute", 3600: "hour", 86_400: "day"}.get(every_s, f"{every_s:g} s window")
    share = 100 * (1 - slo["miss_share"])
    return f"{text} in every {window}" if share == 100 else f"{text} in {share:g}% of {window}s"


def missed(metrics: Metrics, unit: str) -> str:
    """Say how many `unit`, hours or windows, missed the SLO. The count is a mean over draws, so may be fractional."""
    return f"{round(metrics[f'{unit}_missed'], 2):,g} of {metrics[unit]:,.0f}"
