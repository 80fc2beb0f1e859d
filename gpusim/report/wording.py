"""Phrases and choices of metrics that the verdict, the table and the page share."""

from collections.abc import Iterable
from typing import Any

from gpusim.evaluation import Metrics, final_metrics
from gpusim.settings.run import LATENCIES, limits_of

Summary = dict[str, Any]
TIME_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60}  # the seconds in each unit
TITLES = LATENCIES | {"kv_usage": "KV cache"}
MONTH_S = 30 * TIME_UNITS["days"]
INPUTS = {  # Each input that differs between worlds has a name, and a format for its values.
    "capacity": ("a replica's capacity", "{:.0%}"),
    "workload.scale": ("the load", "{:g}x"),
    "workload.duration_scale": ("the duration", "{:g}x"),
    "workload.arrival_cv": ("the arrivals' CV", "{:g}"),
    "env.cold_start_s": ("the cold start", "{:g} s"),
    "env.metric_delay_s": ("the metric delay", "{:g} s"),
}


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 or value == 0 else 2}f}"


def duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in TIME_UNITS.items() if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:.3g} {unit}"


def percent(share: float) -> str:
    return f"{share:,.{0 if abs(share) >= 1 else 1}%}"


def in_one_model(summary: Summary, names: Iterable[str]) -> dict[str, Metrics]:
    """Return comparable metrics: the event simulation's if it ran for all under an SLO, or else the fluid model's."""
    policies = {name: summary["policies"][name] for name in names}
    if summary.get("objective") and all(metrics.get("replay") for metrics in policies.values()):
        return {name: metrics["replay"] for name, metrics in policies.items()}
    return policies


def model_of(metrics: Metrics) -> str:
    return "the event simulation" if "replayed_share" in metrics else "the fluid model"


def meets(metrics: Metrics) -> bool | None:
    """Return whether the policy meets the SLO, or None if there is no SLO. The event simulation has the last word."""
    return final_metrics(metrics)["meets_objective"]


def bill(metrics: Metrics) -> float:
    """Return what is paid for the GPUs in 30 days, or in an episode. The charge for unserved work is not paid."""
    return float(metrics["cost"] if metrics["cost_per_30_days"] is None else metrics["cost_per_30_days"])


def money(summary: Summary, amount: float) -> str:
    return f"{number(amount)} {period(summary)}"


def period(summary: Summary) -> str:
    return "an episode" if summary["scored"]["per"] == "episode" else "per 30 days"


def unserved_charge(summary: Summary, metrics: Metrics) -> float:
    """Return the charge for unserved work over the time of `bill`."""
    scored = summary["scored"]
    return (metrics.get("unserved_cost") or 0.0) * (MONTH_S / scored["span_s"] if scored["per"] == "span" else 1)


def scored_days(summary: Summary) -> str:
    if summary["scored"]["per"] == "episode":
        return "the test episodes"
    return "the test days" if summary["scored"]["split"] == "test" else "the fit and test days"


def input_name(key: str) -> str:
    return INPUTS.get(key, (key,))[0]


def input_value(key: str, value: float) -> str:
    return INPUTS.get(key, (key, "{:g}"))[1].format(value)


def input_range(key: str, ends: dict[str, float]) -> str:
    return f"{input_value(key, ends['low'])} to {input_value(key, ends['high'])}"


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
