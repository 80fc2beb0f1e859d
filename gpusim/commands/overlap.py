"""Find out whether a saved run trained on the days that it is about to be scored on."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from gpusim.evaluation.problem import Problem
from gpusim.settings.fields import Range, typical
from gpusim.storage import folders
from gpusim.traces.trace import Trace
from gpusim.workloads.timeline import count_fit_steps
from gpusim.workloads.workload import SHORT_DIGEST

SHAPE_KEYS = ("kind", "shape_seed", "daily_swing", "weekend_dip", "peak", "every_s", "lasts_s", "plugin")


def trained_seconds(run: str, checkpoint: dict[str, Any], problem: Problem) -> float:
    """Return the seconds of the scored part that the run trained on, judged by dates or by a load that starts alike."""
    spec, step_s = problem.spec, problem.settings.env.step_s
    if spec.timeline is None or not checkpoint["load"]:
        return 0.0
    if checkpoint["trained_dates"] is not None and spec.fit_dates is not None:
        begin, end = (date - spec.fit_dates[0] for date in checkpoint["trained_dates"])
    else:
        begin, end = 0.0, _shared_start_s(run, checkpoint, problem)
    scored = spec.timeline.part(problem.settings.split)
    seconds = min(end, scored.stop * step_s) - max(begin, scored.start * step_s)
    return seconds if seconds >= step_s else 0.0  # Another step length rounds the split a little differently.


def trained_on_service(checkpoint: dict[str, Any], trace: Trace | None) -> bool:
    return trace is not None and trace.digest[:SHORT_DIGEST] in (checkpoint.get("trace_digest") or "")


def _shared_start_s(run: str, checkpoint: dict[str, Any], problem: Problem) -> float:
    """Return the length of the run's fit part if the present load begins with that part, or else 0."""
    path = Path(run).expanduser()
    folder = path if path.is_dir() else path.parent
    if not (folder / folders.CONFIG).is_file():
        return 0.0
    config, workload = folders.read_config(folder), problem.spec.workload
    then, step_s = config["workload"], config["env"]["step_s"]
    if then.get("paths"):
        if workload.trace is None or not trained_on_service(checkpoint, workload.trace):
            return 0.0
        return count_fit_steps(math.ceil(workload.trace.span_s / step_s), then["test_days"], step_s) * step_s
    steps, *_, mean_rate = checkpoint["load"].split()
    fit_steps = count_fit_steps(int(steps), then["test_days"], step_s)
    if workload.trace is None:
        now = dataclasses.asdict(workload.settings)
        is_same = not workload.is_steady and all(then[key] == now[key] for key in SHAPE_KEYS)
    else:
        scale = typical(Range(**then["scale"])) if isinstance(then["scale"], dict) else then["scale"]
        arrivals = _arrivals_until(workload.trace, fit_steps * step_s) * scale
        is_same = math.isclose(arrivals, float(mean_rate) * fit_steps, rel_tol=1e-7, abs_tol=0.999)
    return fit_steps * step_s if is_same else 0.0


def _arrivals_until(trace: Trace, time_s: float) -> float:
    if trace.requests is not None:
        return float(np.searchsorted(trace.requests.times, time_s - 1e-9))
    return float(trace.bins.counts_between(np.array([0, time_s]))[0])
