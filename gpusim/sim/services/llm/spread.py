"""How unevenly requests fall on replicas and in time, which a fluid averages away. Times are in seconds.

A batch varies in two ways. The whole fleet's load varies, and each of n replicas feels 1/n of that. The rest is the
replica's own, and depends on the router.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.settings.env import Routing
from gpusim.sim.delays import Delay
from gpusim.sim.params import Value
from gpusim.sim.services.llm.batch import near_exp
from gpusim.sim.tensors import clamp
from gpusim.workloads.timeline import RequestLog

TINY = 1e-9
BRIEFLY = 0.2  # Over a short time, a clump of gamma arrivals has not all come. This fits their renewal function.
IN_TURN = 1.2  # This fits the wait in a queue with regular arrivals, over that with Poisson ones.
LIFETIMES = (0.13, 0.47, 0.98, 2.42)  # These are the means of the four quarters of an exponential time.
HORIZON = 0.6  # On one replica, chance builds a queue for this share of a step. It is fitted, as SPREADS are.


class Spread(NamedTuple):
    """What a router leaves of the variation that random routing gives a replica. Each is a number or a tensor."""

    batch: Any  # the share of the variance in the number of running requests
    finds_idle: Any  # It is 1 if the router finds an idle replica whenever there is one.
    prompts: Any  # the share of the wait behind other prompts, at a light load; below 0 there is none for a while
    count: Any  # the share of the variance that makes requests wait for a place, from their number
    sizes: Any  # the same share, from their sizes


SPREADS: dict[Routing, Spread] = {
    "random": Spread(1.0, 0.0, 1.0, 1.0, 1.0),
    "round_robin": Spread(0.5, 0.0, -0.2, 0.35, 1.0),
    "two_choices": Spread(0.5, 0.0, 0.55, 0.02, 0.45),
    "least_busy": Spread(0.3, 1.0, 0.3, 0.0, 0.35),
    "shared": Spread(0.3, 1.0, 0.0, 0.0, 0.0),
}


def spread_of(routing: Routing, followed: float) -> Spread:
    """Return a router's spread. A prefix router goes by load, but is blind to it for the `followed` share."""
    if routing != "prefix":
        return SPREADS[routing]
    return Spread(*(a + (b - a) * followed for a, b in zip(SPREADS["least_busy"], SPREADS["random"], strict=True)))


class Clumps(NamedTuple):
    """How many more requests came just before an arrival than the count of its step would suggest."""

    in_prompt: Any  # within the time of a prompt
    in_life: Any  # within the life of a request

    @classmethod
    def of_log(cls, log: RequestLog, prompt: float, life: float) -> "Clumps":
        """Measure the fit part, with times in steps. The copies of a scaled log spread out, and add no clumps."""
        copies = log.copies[: log.fit_rows]
        times = log.times[: log.fit_rows][copies > 0]
        steps = times.astype(np.int64)
        others = (np.bincount(steps)[steps] - 1).sum()

        def within(time: float) -> float:
            windows = np.multiply(LIFETIMES, min(time, 0.25))
            before = [(np.arange(len(times)) - np.searchsorted(times, times - each)).sum() for each in windows]
            return max(0.0, float(np.mean(before - others * windows)) / max(1, copies.sum())) / max(1, 4 * time)

        return cls(within(prompt), within(life))

    @classmethod
    def of_drawn(cls, dispersion: Tensor, rate: Tensor, prompt_s: Tensor, life_s: Tensor, unseen: Tensor) -> "Clumps":
        """Return the clumps of gamma arrivals at `rate` a second. The fluid misses the share `unseen` of a life's."""

        def within(time_s: Tensor) -> Tensor:
            root = (rate * time_s / (dispersion + TINY) + TINY).sqrt()
            return (dispersion - 1) / 2 * root / (root + BRIEFLY)

        return cls(within(prompt_s), within(life_s) * unseen)


class Crowd(NamedTuple):
    """A router and the clumps of a step's arrivals, on a number of replicas."""

    spread: Spread
    clumps: Clumps
    shared: Tensor  # 1 over the replicas
    unseen: Tensor  # the share of the fleet's variation that lies within steps, where the fluid does not see it

    def own(self, share: Value, of_fleet: Value = 1.0) -> Tensor:
        """Add this share of a replica's own variation to its part in that of the fleet."""
        return share + (of_fleet - share) * self.shared

    def unevenness(self) -> Tensor:
        """Return the variance of a batch over its mean, if requests did not slow each other."""
        return self.own(self.spread.batch) + self.companions(self.clumps.in_life)

    def companions(self, clump: Value) -> Tensor:
        """Return how many of a clump share a replica. A router that takes turns first gives each replica one."""
        each, blind = clump * self.shared, self.own(clamp(2 * self.spread.batch - 1, low=0))
        return each * (blind + (1 - blind) * each.abs() / (each.abs() + 0.5))

    def others(self, batch: Tensor) -> Tensor:
        """Return the other requests that a request finds on its replica, if the mean replica runs `batch`."""
        fewer = 1 - self.spread.batch
        gradual = batch - fewer * batch / (batch * batch + fewer * fewer + TINY).sqrt()
        own = gradual + (clamp(batch - fewer, low=0) - gradual) * self.spread.finds_idle
        return clamp(self.own(own, batch) + self.companions(self.clumps.in_life), low=0)

    def meets_prompts(self, overlap: Tensor, meets: Tensor) -> Tensor:
        """Return the wait behind others' prompts over that under random routing.

        `overlap` is the arrivals on a replica during a prompt, and `meets` the share of its batch that a request finds.
        """
        in_turn = clamp(overlap + IN_TURN * self.spread.prompts, low=0) / (overlap + IN_TURN)
        return self.own(in_turn * (1 + (clamp(meets, high=1) - 1) * self.spread.finds_idle))

    def horizon(self) -> Tensor:
        """Return the steps over which chance builds a queue. On few replicas, the fluid soon sees a backlog."""
        return HORIZON / self.shared.sqrt()

    def for_place(
        self, batch: Tensor, places: Tensor, gain: Tensor, sizes: Tensor, served: Tensor, queued: Tensor
    ) -> Delay:
        """Return the wait, in steps, when chance fills a replica. It is Erlang C in the Halfin-Whitt limit.

        Requests that slow each other multiply the variance by `gain`, and `sizes` is the squared CV of the room that
        each takes. A full replica finishes `served` in a step, and has a backlog of `queued`.
        """
        of_fleet = self.unseen * (1 + sizes) + self.clumps.in_life
        variance = clamp(self.own(self.spread.count + self.spread.sizes * sizes, of_fleet), low=TINY) * gain
        spare = clamp(places - batch, low=0)
        beta = clamp(spare / (variance * (batch + places) / 2).sqrt(), high=8)
        odds = math.sqrt(math.pi / 2) * beta * near_exp(beta * beta / 2) * (2 - 1 / (1 + beta + beta * beta))
        # A queue takes time to grow, so at full load it is as long as a random walk gets.
        slope = spare / (variance * places)
        length = 1 / (slope * slope + gain * self.shared.sqrt() / (HORIZON * variance * served)).sqrt()
        fades = length * length / (length * length + queued * queued)  # A long backlog already holds that wait.
        return Delay(fades / (1 + odds), length / served)


def sampled(mean: Tensor, variance: Tensor, noise: Tensor) -> Tensor:
    """Return a sample of a gamma distribution from a standard normal one, by Wilson and Hilferty's cube."""
    third = clamp(variance / (9 * mean * mean + TINY), TINY, 1)
    root = clamp(1 - third + noise * third.sqrt(), low=0)
    return torch.where(mean > 0, mean * root * root * root, 0.0)
