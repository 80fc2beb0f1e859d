"""The sentences and the chart that report what `gpusim check` found."""

import math
from typing import Any

import numpy as np

from gpusim.report.charts import COLOURS, LINE_POINTS, Figure, fleet_layout, series, time_unit
from gpusim.report.wording import Summary, duration

POOR_FIT = 0.15  # A fit is poor if its replicas are off by more than this share, step by step.
NAMES = {
    "workload.duration_s": ("the duration", " s"),
    "workload.duration_scale": ("the factor on the durations", ""),
    "env.slots_per_gpu": ("the number of slots", ""),
    "env.cold_start_s": ("the cold start", " s"),
    "env.metric_delay_s": ("the metric delay", " s"),
}


def check_verdict(summary: Summary) -> list[str]:
    """Return the findings as sentences. The last gives the keys to pass to `tune`."""
    check = summary["check"]
    sentences = [f"With the settings as given, over {duration(check['span_s'])}, {_match(check)}."]
    if check["replicas_are"] == "ready":
        sentences.append("The history's replicas are taken as the ready ones, without those that are starting.")
    if cv := check["fitted_with_arrival_cv"]:
        sentences.append(f"The fit takes the arrivals' CV as {cv:g}, which is closer, but is no measurement of it.")
    for key, (low, high) in check["ranges"].items():
        (name, unit), span = NAMES[key], f"{low:g} to {high:g}{NAMES[key][1]}"
        sure = f" ({span} would fit too)" * (low < high)
        if key in check["unidentified"]:
            used = f", and {check['fitted'][key]:g} is offered" if key in check["fitted"] else ", so it is not changed"
            sentences.append(f"The history cannot identify {name}: {span} would fit{used}. {_remedy(key, check)}")
        elif key in check["fitted"]:
            sentences.append(f"It puts {name} at {check['fitted'][key]:g}{unit}{sure}.")
        else:
            sentences.append(f"It agrees with {name} as given{sure}.")
    if routing := check["fitted"].get("eval.routing"):
        sentences.append(f"It is followed more closely with {routing} routing.")
    if check["fitted"]:
        sentences.append(f"With the fitted values, {_match(check['after_fit'])}.")
    if check["after_fit"]["replicas_error"] > POOR_FIT:
        advice = (
            "That is a poor fit. Check that the manifest is the one that ran, what its metric measures "
            "(current_signal=), and that both files are in one time zone."
        )
        return [*sentences, advice, "Pass nothing from this fit to tune."]
    keys = " ".join(f"{key}={value}" for key, value in check["fitted"].items())
    return [*sentences, f"Pass to tune: {keys}" if keys else "There is no key to change for tune."]


def _match(errors: dict[str, Any]) -> str:
    error = errors["gpu_hours_error"]
    return (
        f"the simulation has {abs(error):.1%} {'more' if error > 0 else 'fewer'} GPU-hours than the real fleet, "
        f"and its replicas are off by {errors['replicas_error']:.1%} on average"
    )


def _remedy(key: str, check: dict[str, Any]) -> str:
    if key == "env.metric_delay_s":
        return "Use a history with a row for every step, in which the load jumps."
    if key.startswith("workload") or len(check["series"]) > 1:
        return "Measure it directly, or use a history in which a queue builds up."
    return "Add the queue or the latency to the history."


def trajectories_chart(trajectories: dict[str, dict[str, np.ndarray]], step_s: float) -> Figure:
    """Draw the real fleet's replicas and queue, together with those of its simulations."""
    steps = len(trajectories["observed"]["replicas"])
    stride, (unit, unit_s) = math.ceil(steps / LINE_POINTS), time_unit(steps * step_s)
    colours = dict(zip(trajectories, ("#0f172a", COLOURS[1], COLOURS[0]), strict=True))
    traces = []
    for name, trajectory in trajectories.items():
        opacity, width = (1, 2) if name == "observed" else (0.75, 1)
        style = {"opacity": opacity, "line": {"color": colours[name], "width": width, "shape": "hv"}}
        for key, values in trajectory.items():
            panel = {"legendgroup": name, "showlegend": key == "replicas", "yaxis": "y" if key == "replicas" else "y2"}
            traces.append(series(name, np.nan_to_num(values), stride, step_s / unit_s) | style | panel)
    return {"data": traces, "layout": fleet_layout(f"{unit} into the history", 0.3, 0.36) | {"height": 520}}
