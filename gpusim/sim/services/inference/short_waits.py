"""The queueing inside a step, which a fluid averages away. Times are in steps, and work is in slot-steps.

Given a step's total work, its path within the step is taken as a Brownian bridge. The queue at the step's end is then
the bridge's highest point, which falls as the step's spare capacity grows. A request meets that queue only if all
slots are busy, with a chance that follows Erlang C in the Halfin-Whitt limit. Both are written without `exp`, so that
they compile to native code, and have gradients.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpusim.sim.delays import Delay
from gpusim.sim.tensors import clamp
from gpusim.workloads.timeline import RequestLog

# These are fitted to event simulations of Poisson arrivals on 4 to 64 slots. benchmarks/fidelity.py measures the error.
ERLANG_LINEAR, ERLANG_CUBIC, BRIDGE, LAG, SMOOTHING = 0.35, 0.36, 7.0, 1.15, 1.5
PARTS = 4  # A log's arrivals are counted in this many parts of a step, to see how bursty they are.


class ShortWaits(NamedTuple):
    """The statistics of the load within a step, as numbers or as tensors."""

    variance: Any  # the variance of the work within a step, for each busy slot
    width: Any  # the deviation of the occupancy within a step, over the square root of its mean
    lag: Any  # Work falls due this long after it arrives, so a growing backlog understates the wait.

    @classmethod
    def of(cls, durations: np.ndarray, dispersion: float = 1.0, drawn_variance: float | None = None) -> "ShortWaits":
        """Return the statistics of requests with these durations.

        `dispersion` is the variance of the arrivals over their mean, which is 1 for Poisson. `drawn_variance` is the
        same ratio for a step's work, where work is drawn and not taken from a log.
        """
        mean, square = durations.mean(), (durations**2).mean()
        # The share of the occupancy's variance that shows in the means of whole steps, and so in the fluid itself.
        seen = np.where(durations < 1, durations**2 - durations**3 / 3, durations - 1 / 3).mean() / mean
        lag = LAG * square / (2 * mean) * seen**1.5
        if drawn_variance is not None:  # A draw's geometric tail smooths the load more than real requests do.
            seen = min(0.999, seen * (drawn_variance / seen) ** SMOOTHING)
        burstiness = max(1e-6, 1 + (dispersion - 1) * mean**2 / square)
        variance, width = square / mean * (1 - seen) * burstiness, (1 - seen) * burstiness**0.5
        return cls(float(variance), float(width), float(lag))

    def delay(self, offered: Tensor, busy: Tensor, capacity: Tensor, slowdown: Tensor) -> Delay:
        spare, slots = capacity - busy, clamp(capacity, low=1)
        beta = spare / ((slots + busy) * (self.width * self.width / 2)).sqrt()
        root = 1 + beta * (ERLANG_LINEAR + ERLANG_CUBIC * beta * beta)
        variance = self.variance * slowdown
        bridge = variance / (spare + (spare * spare + slots * (BRIDGE * variance)).sqrt())
        overload = clamp(offered - capacity, low=0) / clamp(offered, low=1)
        return Delay(1 / (root * root), bridge + overload * (self.lag * slowdown))


def dispersion_within_steps(log: RequestLog) -> float:
    """Return how unevenly the fit part's requests fall within their steps, against Poisson arrivals."""
    times, copies = log.times[: log.fit_rows], log.copies[: log.fit_rows]

    def sum_of_squares(parts: int) -> float:
        bins = (times * parts).astype(np.int64)
        return float((np.add.reduceat(copies, np.flatnonzero(np.diff(bins, prepend=-1))).astype(float) ** 2).sum())

    return (sum_of_squares(PARTS) - sum_of_squares(1) / PARTS) / (copies.sum() * (1 - 1 / PARTS))
