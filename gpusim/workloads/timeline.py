"""A timeline is a workload that is cut into steps, and split by time into a fit part and a test part.

Nothing in a trace's fit part depends on the rows of its test part. A shape is scaled to its mean over the whole span.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.trace import Bins, Requests
from gpusim.workloads.shapes import DAY_S, custom_rate, relative_rate
from gpusim.workloads.workload import TEST_SHARE, Workload

MAX_STEPS = 50_000_000
INITIAL_WINDOW_S = 60.0  # A log's first fleet is sized for the mean load of this time plus three cold starts.


@dataclass(frozen=True)
class RequestLog:
    """A request log holds the requests behind a timeline, so that they can be simulated exactly."""

    requests: Requests
    times: np.ndarray  # [requests] arrival times, in steps
    copies: np.ndarray  # [requests] how often each arrives: `workload.scale` repeats or skips them evenly
    counts: np.ndarray  # [steps] arrivals
    fit_rows: int  # the number of requests that arrive in the fit part


@dataclass(frozen=True)
class Timeline:
    profile: np.ndarray  # [steps] the arrival rate over the mean rate
    fit_steps: int
    mean_rate: float | None = None  # a trace's mean arrivals a step in its fit part; None for env.job_arrival_rate
    log: RequestLog | None = None
    read_rate: float | None = None  # `mean_rate` as read from the whole file, whose later rows may affect it
    # [steps] the squared CV of the gaps between drawn arrivals, or None if they are Poisson or come from a log
    dispersion: np.ndarray | None = None
    is_cv_assumed: bool = False  # Neither the settings nor the trace gave the dispersion.
    bounds: np.ndarray | None = None  # int64 [traces + 1] the steps at which the traces of a pool begin and end

    @property
    def shortest_fit(self) -> int:
        """Return the steps of the fit part, or of the shortest one in a pool."""
        return self.fit_steps if self.bounds is None else int(np.diff(self.bounds).min())

    def part(self, name: str) -> range:
        steps = len(self.profile)
        return {"fit": range(self.fit_steps), "test": range(self.fit_steps, steps), "all": range(steps)}[name]

    @property
    def signature(self) -> str:
        """Return a summary that checkpoints store, in order to notice a trace that has changed."""
        return f"{len(self.profile)} steps at {self.read_rate or self.mean_rate or 0:.9g}"


def build_timeline(workload: Workload, env: EnvSettings) -> Timeline:
    settings, trace = workload.settings, workload.trace
    if workload.members:
        raise GpusimError("workload.paths is for services; choose env=inference or env=llm, or use workload.path")
    if trace is not None and trace.requests is not None:
        return _from_requests(trace.requests, settings, env)
    if trace is not None:
        return _from_bins(trace.bins, settings, env.step_s)
    steps = _steps_in(settings.days * DAY_S, env.step_s)
    seconds = (np.arange(steps) + 0.5) * env.step_s
    profile = relative_rate(settings, seconds) if workload.shape is None else custom_rate(workload.shape, seconds)
    return Timeline(profile / profile.mean(), count_fit_steps(steps, settings.test_days, env.step_s))


def count_fit_steps(steps: int, test_days: float | None, step_s: float) -> int:
    test_steps = round(steps * TEST_SHARE if test_days is None else test_days * DAY_S / step_s)
    if test_steps >= steps:
        raise GpusimError(
            f"the load spans {steps * step_s / DAY_S:.3g} days, leaving none to fit on; lower workload.test_days"
        )
    return steps - test_steps


def _from_bins(bins: Bins, settings: WorkloadSettings, step_s: float) -> Timeline:
    steps = _steps_in(bins.span_s, step_s)
    fit_steps = count_fit_steps(steps, settings.test_days, step_s)
    edges = np.arange(steps + 1) * step_s
    rates = bins.counts_between(edges) * settings.mean_scale
    read_rate = _mean_rate(rates, fit_steps)
    if fit_steps < steps and bins.known_before and (known := bins.known_before(fit_steps * step_s)):
        rates[:fit_steps] = known.counts_between(edges[: fit_steps + 1]) * settings.mean_scale
    mean = _mean_rate(rates, fit_steps)
    return Timeline(rates / mean, fit_steps, mean, read_rate=read_rate)


def _from_requests(requests: Requests, settings: WorkloadSettings, env: EnvSettings) -> Timeline:
    times = requests.times / env.step_s + 1e-9  # The margin makes 0.3 / 0.1 fall in step 3.
    steps = _steps_in((math.floor(times[-1]) + 1) * env.step_s, env.step_s)
    copies = np.diff(np.floor(np.arange(len(times) + 1) * settings.mean_scale + 1e-9)).astype(np.int64)
    counts = np.bincount(times.astype(np.int64), copies, steps)
    fit_steps = count_fit_steps(steps, settings.test_days, env.step_s)
    mean, fit_rows = _mean_rate(counts, fit_steps), int(np.searchsorted(times, fit_steps))
    log = RequestLog(requests.imputed_from_first(fit_rows).timed_by_tokens(settings), times, copies, counts, fit_rows)
    window = min(fit_steps, math.ceil((INITIAL_WINDOW_S + 3 * env.longest_cold_start_s) / env.step_s))
    return Timeline(_recent_mean(counts, window) / mean, fit_steps, mean, log)


def _steps_in(span_s: float, step_s: float) -> int:
    if span_s / step_s > MAX_STEPS:
        raise GpusimError(
            f"{span_s / DAY_S:,.0f} days at {step_s:g} s a step is over the limit of {MAX_STEPS:,} steps; "
            "raise env.step_s or shorten the load"
        )
    return max(1, math.ceil(span_s / step_s - 1e-9))


def _mean_rate(counts: np.ndarray, fit_steps: int) -> float:
    if counts.max() > 2**30:
        raise GpusimError("a step holds over a billion arrivals; lower env.step_s or workload.scale")
    if not counts[:fit_steps].any():
        raise GpusimError(
            "the fit part of the trace has no arrivals; lower workload.test_days, or check workload.scale"
        )
    return float(counts[:fit_steps].mean())


def _recent_mean(counts: np.ndarray, window: int) -> np.ndarray:
    """Return the mean of the `window` steps before each step. The first steps take the first window's mean."""
    total = np.append(0, counts.cumsum())
    end = np.arange(len(counts)).clip(window)
    return (total[end] - total[end - window]) / window
