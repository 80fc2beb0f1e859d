"""The queueing that a fluid averages away: within a step, and between replicas.

Given a step's total work, its path within the step is taken as a Brownian bridge. The queue at the step's end is then
the bridge's highest point, which falls as the step's spare capacity grows. A request meets that queue only if all
slots are busy, with a chance that follows Erlang C in the Halfin-Whitt limit. Both are written without `exp`, so that
they compile to fast code, and have gradients. Times are in steps, and work is in slot-steps.

Where each replica has a queue, chance also overloads some while others idle. That imbalance builds up and fades over
many steps, towards the queue of Kingman's formula.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.settings.env import Routing
from gpusim.sim.delays import Delay
from gpusim.sim.tensors import clamp
from gpusim.workloads.timeline import RequestLog

# The constants are fitted to event simulations. benchmarks/fidelity.py measures the error on other cases.
ERLANG_LINEAR, ERLANG_CUBIC, BRIDGE, LAG, SMOOTHING = 0.35, 0.36, 7.0, 1.15, 1.5
PARTS = 4  # A log's arrivals are counted in this many parts of a step, to see how bursty they are.
MOST_DEVIATIONS = 50.0  # Beyond this many spare deviations, single precision would overflow in a gradient.
CENTRING = 1.3  # The imbalance spreads a backlog both ways, so this many times its mean is taken off the backlog.


class Noise(NamedTuple):
    """How the load varies within a step, for each busy slot."""

    variance: Any  # the variance of the work
    occupancy: Any  # the variance of the busy slots
    burstiness: Any  # Bursts have raised those two by this factor.


class ShortWaits(NamedTuple):
    """The statistics of the load within a step, as numbers or as tensors."""

    noise: Noise
    evenness: Any  # the square of the mean duration over its mean square, by which bursts raise the noise
    lag: Any  # Work falls due this long after it arrives, so a growing backlog understates the wait.

    @classmethod
    def of(cls, durations: np.ndarray, dispersion: float = 1.0, drawn_variance: float | None = None) -> "ShortWaits":
        """Return the statistics of requests with these durations.

        `dispersion` is the variance of the arrivals over their mean, which is 1 for Poisson. `drawn_variance` is the
        same ratio for a step's work, where work is drawn and not taken from a log.
        """
        mean, square = durations.mean(), (durations**2).mean()
        seen = seen_in_steps(durations)
        lag = LAG * square / (2 * mean) * seen**1.5
        if drawn_variance is not None:  # A draw's geometric tail smooths the load more than real requests do.
            seen = min(0.999, seen * (drawn_variance / seen) ** SMOOTHING)
        burstiness = max(1e-6, 1 + (dispersion - 1) * mean**2 / square)
        noise = Noise(
            float(square / mean * (1 - seen) * burstiness), float((1 - seen) ** 2 * burstiness), float(burstiness)
        )
        return cls(noise, float(mean**2 / square), float(lag))

    def noise_of(self, dispersion: Tensor | None) -> Noise:
        """Return the noise in a step, where drawn arrivals have this `dispersion`."""
        if dispersion is None:
            return self.noise
        burstiness = (1 + (dispersion - 1) * self.evenness).clamp_min(1e-6)
        return Noise(*(each * burstiness for each in self.noise))

    def delay(self, noise: Noise, offered: Tensor, busy: Tensor, capacity: Tensor, slowdown: Tensor) -> Delay:
        """Return the delay behind one queue."""
        spare, slots, variance = capacity - busy, clamp(capacity, low=1), noise.variance * slowdown
        bridge = variance / (spare + (spare * spare + slots * (BRIDGE * variance)).sqrt())
        overload = clamp(offered - capacity, low=0) / clamp(offered, low=1)
        chance = erlang_c(spare / ((slots + busy) * (noise.occupancy / 2)).sqrt())
        return Delay(chance, bridge + overload * (self.lag * slowdown))


class Imbalance(NamedTuple):
    """What a router adds to the noise on one replica among many, as numbers or as tensors."""

    drift: Any  # the variance of the work for each busy slot, where the router does not correct it
    occupancy: Any  # the variance of the busy slots, for each of them
    spread: Any  # the variance of the busy slots that does not grow with their number
    commitment: Any  # A request that waits does so this much longer, for one replica's slots and not the fleet's.

    @classmethod
    def of(cls, routing: Routing, durations: np.ndarray, slots: int) -> "Imbalance":
        mean, variation = float(durations.mean()), float(durations.var() / durations.mean() ** 2)
        uneven, turnover = variation / (1 + variation), mean / slots
        return {
            "shared": cls(0.0, 0.0, 0.0, 0.0),
            "least_busy": cls(0.0, 0.0, 0.0, 0.27 * turnover),
            "two_choices": cls(0.0, 0.0, 0.4, (0.6 + 0.5 * uneven) * turnover),
            "round_robin": cls(0.73 * variation * mean, 0.65 * uneven, 0.0, 0.0),
            "random": cls((0.8 + 0.7 * variation) * mean, 0.8, 0.0, 0.22 * turnover),
        }[routing]

    def delay(
        self, pooled: Delay, noise: Noise, queue: Tensor, spare: Tensor, slots: Tensor, ready: Tensor, slowdown: Tensor
    ) -> tuple[Delay, Tensor]:
        """Add the imbalance to the delay that one queue would have. Return that, and the new `queue`.

        `queue`, `spare` and `slots` describe the mean replica. In a steady state, the queue times the idle slots is
        Kingman's constant. A step solves that for its end, so that the queue never overshoots.
        """
        each = 1 / torch.where(ready > 1, ready, 1.0)  # At one replica, the root below would have an endless slope.
        others, per_slot = 1 - each, noise.occupancy * each
        per_deviation = ((slots - spare * 0.5) * (per_slot + self.occupancy * others) + self.spread * others).rsqrt()
        constant = (
            (self.drift * slowdown * slots / 2) * others / _rarity((spare * per_deviation).clamp(0, MOST_DEVIATIONS))
        )
        left = spare - queue
        larger = ((left * left + 4 * constant + 1e-12).sqrt() + left.abs()) * 0.5  # This form loses no digits.
        queue = torch.where(left > 0, constant / larger, larger)
        rarity = _rarity(((left + queue) * per_deviation).clamp(0, MOST_DEVIATIONS))
        longer = queue * rarity * (1 / slots) + self.commitment * slowdown * others
        return Delay(1 / rarity, pooled.mean + longer), queue


def seen_in_steps(durations: np.ndarray) -> float:
    """Return the share of the occupancy's variance that shows in the means of whole steps, and so in the fluid."""
    return float(np.where(durations < 1, durations**2 - durations**3 / 3, durations - 1 / 3).mean() / durations.mean())


def erlang_c(beta: Tensor) -> Tensor:
    """Return the chance that all slots are busy, when the spare ones are `beta` deviations of the occupancy."""
    return 1 / _rarity(beta)


def _rarity(beta: Tensor) -> Tensor:
    root = 1 + beta * (ERLANG_LINEAR + ERLANG_CUBIC * beta * beta)
    return root * root


def dispersion_within_steps(log: RequestLog) -> float:
    """Return how unevenly the fit part's requests fall within their steps, against Poisson arrivals."""
    times, copies = log.times[: log.fit_rows], log.copies[: log.fit_rows]

    def sum_of_squares(parts: int) -> float:
        bins = (times * parts).astype(np.int64)
        return float((np.add.reduceat(copies, np.flatnonzero(np.diff(bins, prepend=-1))).astype(float) ** 2).sum())

    return (sum_of_squares(PARTS) - sum_of_squares(1) / PARTS) / (copies.sum() * (1 - 1 / PARTS))
