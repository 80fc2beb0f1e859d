"""Bursty arrivals: a renewal process whose gaps are gamma distributed, with a given coefficient of variation (CV).

Its *dispersion* is the squared CV. That is also the variance of a long interval's count over its mean.
"""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from gpusim.traces.trace import Bins
from gpusim.workloads.poisson import SeededPoisson
from gpusim.workloads.timeline import Timeline
from gpusim.workloads.workload import Workload

ASSUMED_CV = 1.9  # Three in four of the 65 public services in ServeGen are smoother than this.
MOST_CLUMPS = 1e9  # CUDA draws a Poisson count in 32 bits.


def with_bursts(timeline: Timeline, workload: Workload, step_s: float) -> tuple[Timeline, list[str]]:
    """Return the timeline with the dispersion of its arrivals, and what a reader of the results should know of it."""
    cv, trace, notes = workload.settings.arrival_cv, workload.trace, []
    if timeline.log is not None:
        return timeline, ["a request log is replayed as it is, without workload.arrival_cv"] * (cv not in (None, 1))
    squared = np.full(len(timeline.profile), 1.0 if cv is None else cv**2)
    if cv is None and trace is not None:
        squared = _given_cvs(trace.bins, timeline, step_s) ** 2
        known = squared[: timeline.fit_steps][~np.isnan(squared[: timeline.fit_steps])]
        squared = np.nan_to_num(squared, nan=np.median(known) if len(known) else ASSUMED_CV**2)
        if not len(known):
            notes.append(
                f"rates do not show how bursty arrivals are, so workload.arrival_cv={ASSUMED_CV:g} is assumed; "
                "`gpusim trace` measures it from a few minutes of a request log"
            )
    return timeline if (squared == 1).all() else dataclasses.replace(
        timeline, dispersion=squared, is_cv_assumed=bool(notes)
    ), notes


def _given_cvs(bins: Bins, timeline: Timeline, step_s: float) -> np.ndarray:
    """Return the file's CV at each step. A bin that crosses the split gives the fit part that of its earlier rows."""
    times_s, fit_steps = (np.arange(len(timeline.profile)) + 0.5) * step_s, timeline.fit_steps
    cvs = bins.cvs_at(times_s)
    if bins.cvs is not None and bins.known_before and (known := bins.known_before(fit_steps * step_s)):
        cvs[:fit_steps] = known.cvs_at(times_s[:fit_steps])
    return cvs


def draw_counts(mean: Tensor, dispersion: Tensor, generator: torch.Generator) -> Tensor:
    """Draw counts with this mean, and `dispersion` times as much variance.

    The count of a gamma renewal process has the tails of a scaled Poisson count, so clumps arrive as in Poisson.
    A negative binomial count would have twice the skew. Bursty clumps have Poisson sizes, and others are rounded.
    """
    is_bursty = dispersion > 1
    size = torch.maximum(torch.where(is_bursty, dispersion - 1, dispersion), mean / MOST_CLUMPS + 1e-12)
    in_clumps = size * SeededPoisson(mean / size, generator).sample()
    rounded = (in_clumps + torch.empty_like(in_clumps).uniform_(generator=generator)).floor()
    return torch.where(is_bursty, SeededPoisson(in_clumps, generator).sample(), rounded).int()


def draw_places(counts: np.ndarray, dispersion: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return where each request arrives within its step, from 0 to 1. `counts` and `dispersion` are [steps].

    A step's gaps are drawn, scaled to fill a circle, and cut at a random point. Long gaps are cut most often, as they
    are by the edges of a step.
    """
    shapes, counts = 1 / dispersion[counts > 0].clip(1e-6), counts[counts > 0]
    ends = (rng.standard_gamma(shapes.repeat(counts)) + 1e-9).cumsum()
    lengths = np.diff(ends[counts.cumsum() - 1], prepend=0).clip(1e-9)
    return (ends / lengths.repeat(counts) + rng.random(len(counts)).repeat(counts)) % 1
