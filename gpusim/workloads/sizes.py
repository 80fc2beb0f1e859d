"""This module gives each request a duration and a number of GPUs, from the trace or else by sampling."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from gpusim.workloads.timeline import Timeline
from gpusim.workloads.workload import Workload

POOL = 2**16  # Where there is no log, this many sampled sizes stand for all requests.


class BuiltInSizes(NamedTuple):
    """A service assumes these sizes when neither the settings nor the trace give any."""

    duration_s: float
    durations: str = "fixed"
    gpus: tuple[int, ...] = (1,)


class Sizes(NamedTuple):
    """Sizes have a row for each request of the timeline's log, or of the pool if there is no log."""

    durations_s: np.ndarray
    gpus: np.ndarray
    fit_rows: int  # the rows of the fit part, which are the only ones that statistics may use
    notes: tuple[str, ...]


def request_sizes(workload: Workload, timeline: Timeline, built_in: BuiltInSizes) -> Sizes:
    settings, log = workload.settings, timeline.log
    rows, fit_rows = (POOL, POOL) if log is None else (len(log.times), log.fit_rows)
    durations = None if log is None or settings.duration_s else log.requests.durations
    gpus = None if log is None or settings.job_gpus else log.requests.gpus
    notes = []
    if durations is None:
        family = settings.durations or (built_in.durations if settings.duration_s is None else "fixed")
        parts = {(abs(settings.shape_seed), 1): fit_rows, (abs(settings.shape_seed), 3): rows - fit_rows}
        mean_s = settings.mean_duration_s or built_in.duration_s
        durations = sample_sizes(family, mean_s, settings.duration_sigma, parts)
        if workload.has_files and settings.duration_s is None:
            assumed = f"a mean of {built_in.duration_s:,.0f} s is assumed"
            notes.append(f"the trace gives no durations, so {assumed}; set workload.duration_s")
    if gpus is None:
        is_built_in = settings.duration_s is None and workload.trace is None
        options = settings.job_gpus or (built_in.gpus if is_built_in else (1,))
        gpus = np.random.default_rng([abs(settings.shape_seed), 2]).choice(options, rows)
    return Sizes(durations * settings.duration_scale, gpus, fit_rows, tuple(notes))


def sample_sizes(family: str, mean: float, sigma: float, parts: dict[Any, int]) -> np.ndarray:
    """Return fixed sizes, or shuffled quantiles of an exponential or a lognormal that have exactly this mean.

    `parts` maps a seed to a count. Each part is sampled on its own, so the number of test rows cannot move the others.
    """
    if family == "fixed":
        return np.full(sum(parts.values()), mean)
    sizes = []
    for seed, count in parts.items():
        if count:
            quantiles = (np.random.default_rng(seed).permutation(count) + 0.5) / count
            shape = -np.log(quantiles) if family == "exponential" else np.exp(sigma * special.ndtri(quantiles))
            sizes.append(shape * (mean / shape.mean()))
    return np.concatenate(sizes)
