"""Hold the simulation of the current policy against the real fleet's history, and fit what the settings got wrong."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gpusim.autoscalers.catalogue import autoscaler_of, build
from gpusim.commands.inputs import inputs_of, read_inputs
from gpusim.commands.platform import fill_settings, routings_of
from gpusim.commands.policies import finish, resolve_policies
from gpusim.commands.questions import problem_of
from gpusim.commands.result import Result, in_run_folder
from gpusim.commands.scoring import score_policies
from gpusim.common.errors import GpusimError
from gpusim.common.progress import part_of, progress
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.fitting.fleet import CLEARLY_WORSE, FREE, WIDEST_RATIO, Fit, Observed, fit, rough_loss
from gpusim.fitting.simulation import Fleets, Simulation
from gpusim.report.check import check_verdict
from gpusim.settings.platform import SERVING
from gpusim.settings.rules import RuleSettings
from gpusim.settings.run import RunSettings
from gpusim.sim.params import HOUR_S
from gpusim.storage.folder_lock import RunFolderLock
from gpusim.workloads.workload import OwnWorkload

if TYPE_CHECKING:
    from gpusim.traces.readers.history import History

FEWEST_STEPS, MOST_FITTED_STEPS = 20, 40_000
OTHER_CVS = (1.0, 1.3, 3.0)
FINEST_STEP_S, ENOUGH_STEPS = 5.0, 200
WIDEST_STEPS, WIDEST_DELAY_S = 8, 60.0  # A plausible range that is wider does not identify a value.


def check(settings: RunSettings, workload: OwnWorkload = None, always_save: bool = False) -> Result:
    return in_run_folder(settings, "check", always_save, lambda lock: _check(settings, workload, lock))


def _check(settings: RunSettings, workload: OwnWorkload, lock: RunFolderLock) -> Result:
    from gpusim.traces.readers.history import read_history  # Polars is slow to import.

    if settings.observed is None:
        raise GpusimError("there is no history to check against; add observed=FILE, with a time and replicas")
    if settings.current is None:
        raise GpusimError("there is no policy to simulate; add current=FILE, the YAML of the autoscaler that ran")
    filled = fill_settings(settings, workload)
    whole = filled._replace(settings=dataclasses.replace(filled.settings, split="all"))
    problem = problem_of(whole, workload, advises=True)
    if not isinstance(problem, SpanProblem) or problem.spec.varying:
        raise GpusimError(
            "check takes one real fleet; choose env=inference, llm or batch, with no list or range in env."
        )
    history = read_history(settings.observed, settings.workload, problem.spec.workload.trace)
    assert filled.current is not None
    if (step_s := _fitting_step_s(problem, filled.current.rule, history)) == settings.env.step_s:
        inputs = inputs_of(problem, filled.current, filled.note)
    else:
        finer = dataclasses.replace(settings, split="all", env=dataclasses.replace(settings.env, step_s=step_s))
        inputs = read_inputs(finer, problem.spec.workload)
        inputs.warn(f"a step of {settings.env.step_s:g} s would distort the fit, so check takes steps of {step_s:g} s")
    assert inputs.current is not None
    problem, rule = inputs.problem, inputs.current.rule
    observed = _on_steps(history, problem, None)
    inputs.warn(*history.warnings)
    if problem.spec.workload.trace is None and problem.spec.workload.shape is None:
        inputs.warn("the traffic is built in, and not that of your fleet; add workload.path=FILE")
    pending = resolve_policies(inputs, ["current"])
    lock.open(python_workload=problem.has_python_workload, filled=filled.settings)

    is_open = settings.eval.routing == "auto" and settings.env.kind in SERVING
    routings = routings_of(inputs.current.platform, problem.spec.env) if is_open else (problem.spec.routing,)
    recent, fits = _on_steps(history, problem, MOST_FITTED_STEPS), {}
    with progress("fitting") as shown:
        choices = list(itertools.product(routings, dict.fromkeys([None, _closer_cv(problem, rule, recent)])))
        for routing, cv in choices:  # Under a wrong one, the fit would make up for it with another duration or slots.
            own = _with_cv(problem, cv).variant(eval={"routing": routing})
            fits[routing, cv] = fit(own, build([rule], own.spec), recent, part_of(shown.advance, 1 / len(choices)))
    routing, cv = min(choices, key=lambda each: fits[each].loss + CLEARLY_WORSE * (each != choices[0]))
    fitted, ranges, unidentified = _conclusions(problem, found := fits[routing, cv])
    fitted |= {"eval.routing": routing} if routing != routings[0] else {}
    real = _held(history, observed.steps, step_s)
    fleets = problem, _with_keys(_with_cv(problem, cv), fitted)
    given, after = (_trajectory(each, rule, observed, found) for each in fleets)

    summary, contents = score_policies(inputs, finish(pending))
    summary["check"] = {
        "span_s": len(observed.steps) * step_s,
        "series": list(history.series),
        "replicas_are": "ready" if found.counts_ready else "requested",
        "observed_gpu_hours": float(real["replicas"].sum()) * problem.spec.model.gpu_hours,
        **_errors(given, real),
        "fitted": fitted,
        "fitted_with_arrival_cv": cv,
        "ranges": ranges,
        "unidentified": unidentified,
        "after_fit": _errors(after, real),
    }
    trajectories = {"observed": real, "simulated, as given": given, "simulated, fitted": after}
    return Result(
        summary | {"verdict": check_verdict(summary)}, dataclasses.replace(contents, trajectories=trajectories)
    )


def _fitting_step_s(problem: Problem, rule: RuleSettings, history: "History") -> float:
    """Return the step, or a whole part of it that is fine enough for the autoscaler and for the history.

    A decision that comes a step late holds work back, and the fit would make up for that with another duration.
    """
    step_s, controller = problem.spec.model.step_s, autoscaler_of(rule).controller
    if controller is None or not problem.spec.model.service.scales_capacity:
        return step_s
    span_s = min(float(np.ptp(history.times_s)), problem.spec.calendar.steps * step_s)
    wanted_s = min(controller.loop_s, span_s / ENOUGH_STEPS)
    parts = min(math.ceil(step_s / max(wanted_s, FINEST_STEP_S)), MOST_FITTED_STEPS * step_s // max(span_s, step_s))
    return step_s / max(1, parts)


def _closer_cv(problem: Problem, rule: RuleSettings, observed: Observed) -> float | None:
    """Return a CV of the arrivals that seems to fit better than the assumed one. It is too rough to pass to `tune`."""
    if problem.spec.timeline is None or not problem.spec.timeline.is_cv_assumed:
        return None
    fleets = {cv: _with_cv(problem, cv) for cv in (None, *OTHER_CVS)}
    losses = {cv: rough_loss(own, build([rule], own.spec), observed) for cv, own in fleets.items()}
    return min(losses, key=lambda cv: losses[cv] + CLEARLY_WORSE * (cv is not None))


def _with_cv(problem: Problem, cv: float | None) -> Problem:
    return problem if cv is None else problem.variant(workload={"arrival_cv": cv})


def _on_steps(history: "History", problem: Problem, most: int | None) -> Observed:
    """Return the time that both files cover, or its last `most` steps. The last row holds for a usual interval."""
    assert problem.spec.timeline is not None
    step_s, length = problem.spec.model.step_s, len(problem.spec.timeline.profile)
    at = np.floor(history.times_s / step_s + 1e-3).astype(np.int64)
    end_s = history.times_s[-1] + np.median(np.diff(history.times_s))
    steps = range(max(0, at[0]), min(length, math.ceil(end_s / step_s - 1e-3)))
    steps = steps if most is None else steps[-most:]
    inside = (steps.start <= at) & (at < steps.stop)
    if len(steps) < FEWEST_STEPS or inside.sum() < 2:
        first, last = history.times_s[[0, -1]] / HOUR_S
        raise GpusimError(
            f"the history runs from hour {first:,.1f} to {last:,.1f} of traffic that lasts "
            f"{length * step_s / HOUR_S:,.1f} hours, so they share under {FEWEST_STEPS} steps or two rows; "
            "export both for the same time, in one time zone"
        )
    if not history.series["replicas"][inside].any():
        raise GpusimError("the history has no replica while there is traffic; check its column of replicas")
    series = {name: values[inside] for name, values in history.series.items() if np.isfinite(values[inside]).any()}
    return Observed(steps, at[inside] - steps.start, series, history.counts_ready)


def _held(history: "History", steps: range, step_s: float) -> dict[str, np.ndarray]:
    """Return for each step the values of the last row before its middle."""
    rows = (np.searchsorted(history.times_s, (np.array(steps) + 0.5) * step_s) - 1).clip(0)
    return {name: values[rows] for name, values in history.series.items() if name != "latency"}


def _trajectory(problem: Problem, rule: RuleSettings, observed: Observed, found: Fit) -> dict[str, np.ndarray]:
    policy, one = build([rule], problem.spec), np.ones(1)
    simulation = Simulation(problem, policy, observed.steps, observed.rows, observed.series["replicas"])
    fleet = Fleets(one, one, one * problem.spec.env.cold_start_steps, one * problem.spec.env.metric_delay_steps)
    trajectory = simulation.run(fleet, np.arange(len(observed.steps)))
    replicas = trajectory.ready if found.counts_ready else trajectory.requested
    return {"replicas": replicas[:, 0, FREE].astype(float), "queue": trajectory.queue[:, 0, FREE].astype(float) ** 2}


def _errors(simulated: dict[str, np.ndarray], real: dict[str, np.ndarray]) -> dict[str, float]:
    total = max(real["replicas"].sum(), 1e-9)
    return {
        "gpu_hours_error": float(simulated["replicas"].sum() / total - 1),
        "replicas_error": float(np.abs(simulated["replicas"] - real["replicas"]).sum() / total),
    }


def _conclusions(problem: Problem, found: Fit) -> tuple[dict[str, Any], dict[str, list[float]], list[str]]:
    """Return the fitted values and their plausible ranges by key, and the keys that the history does not identify."""
    env, workload, best = problem.spec.env, problem.settings.workload, found.best
    line, service = problem.spec.timeline, problem.spec.model.service
    has_own = workload.duration_s is None and line and line.log and line.log.requests.durations is not None
    has_own = has_own or service.duration_key != "workload.duration_s"  # The factor then scales that key's times.
    duration_key = "workload.duration_scale" if has_own else "workload.duration_s"
    unit = workload.duration_scale if has_own else problem.spec.nominal.job_work * env.step_s / workload.duration_scale
    keys = {
        "duration": (duration_key, unit),
        "slots": ("env.slots_per_gpu", 1),
        "cold_start": ("env.cold_start_s", env.step_s),
        "metric_delay": ("env.metric_delay_s", env.step_s),
    }
    fields = [*["duration"] * service.scales_capacity, *["slots"] * service.has_adjustable_slots, "cold_start"]
    given = {"slots": env.slots_per_gpu, "metric_delay": env.metric_delay_steps}  # These stay unless ruled out.
    is_guess = {"metric_delay": "env.metric_delay_s" in problem.assumed}  # Once it is identified, it is none.
    same_slots = [best, *(point for point in found.plausible if point.slots == best.slots)]
    fitted, ranges, unidentified = {}, {}, []
    for field in (*fields, *["metric_delay"] * (env.kind in SERVING)):
        key, unit = keys[field]
        values = [getattr(point, field) for point in ([best, *found.plausible] if field == "slots" else same_slots)]
        low, high, value = min(values), max(values), getattr(best, field)
        widest = {"cold_start": max(WIDEST_STEPS, value), "metric_delay": WIDEST_DELAY_S / env.step_s}
        is_narrow = high - low <= widest.get(field, (WIDEST_RATIO - 1) * low)
        ranges[key] = [_rounded(low * unit), _rounded(high * unit)]
        # A cold start of 0 also fits any fleet that happened never to run short.
        if not is_narrow or high == found.searched[field][1] or (field, value) == ("cold_start", 0):
            unidentified.append(key)
        # Where a given value is ruled out, the best is offered even if many would fit.
        is_news = field not in given or is_guess.get(field)
        if value != given.get(field, value) or (is_news and key not in unidentified):
            fitted[key] = _rounded(value * unit)
    return fitted, ranges, unidentified


def _with_keys(problem: Problem, values: dict[str, Any]) -> Problem:
    groups: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        group, name = key.split(".")
        groups.setdefault(group, {})[name] = value
    return problem.variant(**groups)


def _rounded(value: float) -> float:
    rounded = float(f"{value:.3g}") if value < 100 else round(value)
    return int(rounded) if rounded % 1 == 0 else rounded
