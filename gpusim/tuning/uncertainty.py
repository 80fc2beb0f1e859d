"""What is not known of a fleet: a range for each input, which is narrow if it was given and wide if it was assumed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from gpusim.evaluation.conditions import Conditions
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.workloads.shapes import DAY_S

# Each range lists factors at evenly spaced quantiles, from the kindest to the harshest.
LOAD, BURSTINESS = (0.9, 1.0, 1.1), (0.9, 1.0, 1.15)
DURATION, MEASURED_DURATION = (0.95, 1.0, 1.1), (0.97, 1.0, 1.05)
COLD_START, ASSUMED_COLD_START, ASSUMED_DELAY = (0.85, 1.0, 1.3), (0.4, 1.0, 2.0), (0.5, 1.0, 2.0)
# These are the CVs of the 65 public services in ServeGen, between their published quartiles and 90th percentile.
ASSUMED_CVS = tuple(np.interp(np.linspace(0, 1, 21), (0, 0.25, 0.5, 0.75, 0.9, 1), (0.9, 1.04, 1.15, 1.86, 3.65, 4.5)))
MOST_GROWTH = 2.0
# A search favours settings for which the fluid model counts too few late requests. The event simulation counts more, by
# a factor in this range.
MODEL_ERROR = (1.0, 1.4)
# A search ranks settings in one harsh world. An assumed input is far out there, since it alone can break a setting.
HARSH_QUANTILE, HARSH_ASSUMED_QUANTILE = 0.75, 0.85


class Uncertain(NamedTuple):
    key: str  # the setting that states the input
    value: float  # the value that is simulated where nothing is perturbed
    factors: tuple[float, ...]
    is_assumed: bool = False

    def at(self, quantile: Any) -> Any:
        return np.interp(quantile, np.linspace(0, 1, len(self.factors)), self.factors)

    def described(self) -> dict[str, Any]:
        ends = (float(f"{self.value * each:.3g}") for each in (1, min(self.factors), max(self.factors)))
        return dict(zip(("value", "low", "high"), ends, strict=True))


Inputs = dict[str, Uncertain]  # The keys are fields of `Conditions`.


def uncertain_inputs(problem: Problem) -> Inputs:
    """Return the inputs that differ between worlds. The classic model is known exactly, and has only the margin."""
    spec, margin = problem.spec, problem.settings.tune.margin
    inputs = {"capacity": Uncertain("capacity", 1.0, (1.0, 1 - margin))}
    if not isinstance(problem, SpanProblem) or spec.timeline is None:
        return inputs
    line, workload, step_s = spec.timeline, spec.workload.settings, spec.model.step_s
    inputs["load"] = Uncertain("workload.scale", workload.mean_scale, (*LOAD[:-1], LOAD[-1] * _growth(problem)))
    is_measured = line.log is not None and line.log.requests.durations is not None and workload.duration_s is None
    factors = MEASURED_DURATION if is_measured and not spec.model.service.slows_under_load else DURATION
    inputs["duration"] = Uncertain("workload.duration_scale", workload.duration_scale, factors)
    if line.dispersion is not None:
        fit = slice(line.fit_steps)
        cv = float(np.average(line.dispersion[fit], weights=line.profile[fit]) ** 0.5)
        factors = tuple(each / cv for each in ASSUMED_CVS) if line.is_cv_assumed else BURSTINESS
        inputs["burstiness"] = Uncertain("workload.arrival_cv", cv, factors, line.is_cv_assumed)
    if steps := spec.env.cold_start_steps:
        is_assumed = "env.cold_start_s" in problem.assumed
        factors = ASSUMED_COLD_START if is_assumed else COLD_START
        inputs["cold_start"] = Uncertain("env.cold_start_s", steps * step_s, factors, is_assumed)
    if (steps := spec.env.metric_delay_steps) and "env.metric_delay_s" in problem.assumed:
        inputs["metric_delay"] = Uncertain("env.metric_delay_s", steps * step_s, ASSUMED_DELAY, True)
    return inputs


def conditions_at(inputs: Inputs, quantiles: Iterable[Any]) -> Conditions:
    """Return the conditions with each input at its own quantile, which may be an array of them."""
    return Conditions(**{name: each.at(own) for (name, each), own in zip(inputs.items(), quantiles, strict=True)})


def harsh(inputs: Inputs) -> Conditions:
    quantiles = {name: HARSH_ASSUMED_QUANTILE if each.is_assumed else HARSH_QUANTILE for name, each in inputs.items()}
    return Conditions(**{name: float(each.at(quantiles[name])) for name, each in inputs.items()})


def harshest(inputs: Inputs) -> Conditions:
    return Conditions(**{name: each.factors[-1] for name, each in inputs.items()})


def _growth(problem: SpanProblem) -> float:
    """Return how far a clear upward trend takes the load, from the middle of the fit days to the end of the test."""
    line, day = problem.spec.timeline, max(1, round(DAY_S / problem.spec.model.step_s))
    assert line is not None
    if problem.spec.workload.trace is None or (days := line.fit_steps // day) < 4:
        return 1.0
    totals = line.profile[line.fit_steps - days * day : line.fit_steps].reshape(days, day).mean(1)
    slope = stats.theilslopes(totals, alpha=0.8).low_slope / max(np.median(totals), 1e-9)
    return float(np.clip(1 + slope * (len(line.profile) / day - days / 2), 1, MOST_GROWTH))
