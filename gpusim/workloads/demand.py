"""A `Demand` draws the arrivals of each step. It never depends on actions, so many policies can share one draw."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.workloads.bursts import draw_counts
from gpusim.workloads.poisson import SeededPoisson
from gpusim.workloads.timeline import Timeline

DrawWork = Callable[[Tensor, torch.Generator], Any]  # It draws the work that a number of arrivals bring.


class Arrivals(NamedTuple):
    """Arrivals are [clusters] for one step, or [steps, clusters] for a block of steps."""

    jobs: Tensor  # int32 the number of jobs that arrive
    work: Any = None  # float64 sums over these jobs, such as of slot-steps or tokens; None if each brings the mean
    offered: Tensor | None = None  # float64 slot-steps that fall in this very step, where a log gives them exactly
    next_regime: Tensor | None = None  # int32 the regime of the next step, where regimes are visible
    dispersion: Tensor | None = None  # float64 the squared CV of the gaps, where bursty arrivals are drawn
    noise: Tensor | None = None  # float64 a standard normal number, which `step` adds where gauges are samples

    def at(self, index: Any) -> "Arrivals":
        return map_tensors(lambda field: field[index], self)


class EpisodeStart(NamedTuple):
    """This tuple tells a service about the moment at which an episode starts."""

    level: Tensor | None = None  # float64 [clusters] the arrival rate over the mean rate; None for the mean rate
    first_request: Tensor | None = None  # int64 [clusters] the next request to arrive, as an index in the list of all
    position: Tensor | None = None  # int64 [clusters] the episode's first step on the timeline
    seed: Tensor | None = None  # int32 [clusters] the seed of the fleet's shocks; None if it has none


class Cursor(NamedTuple):
    """A cursor is the state of a demand."""

    position: Tensor | None = None  # int64 [clusters] the next step on the timeline; None where there is none
    chain_state: Tensor | None = None  # int32 [clusters] the regime of the next step; None where there is none


class Demand(Protocol):
    @property
    def is_random(self) -> bool:
        """Return whether two draws from one position can differ."""

    @property
    def is_plain_poisson(self) -> bool:
        """Return whether a step draws nothing but a Poisson count."""

    def init(self, clusters: int, origins: Tensor | None, generator: torch.Generator) -> tuple[Cursor, EpisodeStart]:
        """Start an episode in each cluster. On a timeline, `origins` is int64 [clusters] steps into it."""

    def draw(
        self, cursor: Cursor, rate: Tensor, steps: int, part: range, generator: torch.Generator
    ) -> tuple[Cursor, Arrivals]:
        """Draw the next block at a mean of `rate` [clusters] arrivals a step, wrapping around at the end of `part`."""


class SteadyDemand:
    """This demand has Poisson arrivals at a constant rate, and no timeline."""

    is_random = is_plain_poisson = True

    def init(self, clusters: int, origins: Tensor | None, generator: torch.Generator) -> tuple[Cursor, EpisodeStart]:
        return Cursor(), EpisodeStart()

    def draw(
        self, cursor: Cursor, rate: Tensor, steps: int, part: range, generator: torch.Generator
    ) -> tuple[Cursor, Arrivals]:
        return cursor, Arrivals(SeededPoisson(rate, generator).sample((steps,)).int())


@dataclass(frozen=True, eq=False)
class DrawnDemand:
    """This demand draws Poisson or bursty arrivals, at a rate that follows a timeline."""

    profile: Tensor  # float64 [steps] the arrival rate over the mean rate
    dispersion: Tensor | None  # float64 [steps] as in `Timeline`
    draw_work: DrawWork | None
    pool: int | None  # the size of the pool of requests, in which each episode starts at a random place
    burstiness: Tensor | float = 1.0  # a factor on the CV, perhaps for each cluster
    bounds: Tensor | None = None  # as in `Timeline`
    is_random = True

    @property
    def is_plain_poisson(self) -> bool:
        return self.draw_work is None and self.dispersion is None and self.bounds is None

    def init(self, clusters: int, origins: Tensor | None, generator: torch.Generator) -> tuple[Cursor, EpisodeStart]:
        assert origins is not None
        first = None
        if self.pool is not None:
            first = torch.randint(self.pool, origins.shape, generator=generator, device=origins.device)
        return Cursor(origins), EpisodeStart(self.profile[origins], first, origins)

    def draw(
        self, cursor: Cursor, rate: Tensor, steps: int, part: range, generator: torch.Generator
    ) -> tuple[Cursor, Arrivals]:
        bounds = self.bounds
        cursor, positions = next_positions(cursor, steps, part) if bounds is None else _within(cursor, steps, bounds)
        mean, dispersion = rate * self.profile[positions], None
        if self.dispersion is None:
            jobs = SeededPoisson(mean, generator).sample().int()
        else:
            jobs = draw_counts(mean, dispersion := self.dispersion[positions] * self.burstiness**2, generator)
        work = None if self.draw_work is None else self.draw_work(jobs, generator)
        return cursor, Arrivals(jobs, work, dispersion=dispersion)


@dataclass(frozen=True, eq=False)
class LoggedDemand:
    """This demand repeats the arrivals of a request log exactly."""

    profile: Tensor  # float64 [steps] the recent arrival rate over the mean rate
    arrivals: Arrivals  # [steps] the arrivals of the whole log
    arrived_before: Tensor  # int64 [steps] the requests that arrive before each step
    is_random = is_plain_poisson = False

    def init(self, clusters: int, origins: Tensor | None, generator: torch.Generator) -> tuple[Cursor, EpisodeStart]:
        return Cursor(origins), EpisodeStart(self.profile[origins], self.arrived_before[origins], origins)

    def draw(
        self, cursor: Cursor, rate: Tensor, steps: int, part: range, generator: torch.Generator
    ) -> tuple[Cursor, Arrivals]:
        cursor, positions = next_positions(cursor, steps, part)
        return cursor, self.arrivals.at(positions)


def build_demand(
    timeline: Timeline | None,
    device: torch.device,
    *,
    draw_work: DrawWork | None = None,
    pool: int | None = None,
    work: Any = None,
    offered: np.ndarray | None = None,
) -> Demand:
    """Build a timeline's demand. `draw_work` and `pool` apply to drawn arrivals, and `work` and `offered` to a log."""
    if timeline is None:
        return SteadyDemand()
    profile = torch.as_tensor(timeline.profile, device=device)
    if timeline.log is None:
        dispersion = None if timeline.dispersion is None else torch.as_tensor(timeline.dispersion, device=device)
        bounds = None if timeline.bounds is None else torch.as_tensor(timeline.bounds, device=device)
        return DrawnDemand(profile, dispersion, draw_work, pool, bounds=bounds)
    counts = torch.as_tensor(timeline.log.counts, device=device).long()
    arrivals = Arrivals(counts.int(), work, None if offered is None else torch.as_tensor(offered, device=device))
    return LoggedDemand(profile, arrivals, counts.cumsum(0) - counts)


def next_positions(cursor: Cursor, steps: int, part: range) -> tuple[Cursor, Tensor]:
    """Return the cursor after `steps`, and the positions [steps, clusters] that it passes."""
    assert cursor.position is not None
    positions = cursor.position[None]
    if steps > 1:
        positions = positions + torch.arange(steps, device=positions.device)[:, None]
    positions = (positions - part.start) % len(part) + part.start if part.start else positions % len(part)
    return Cursor(cursor.position + steps), positions


def _within(cursor: Cursor, steps: int, bounds: Tensor) -> tuple[Cursor, Tensor]:
    """Do as `next_positions` does in a pool, where each cluster wraps around at the end of its own trace."""
    assert cursor.position is not None
    trace = torch.bucketize(cursor.position, bounds[1:-1], right=True)
    first, stop = bounds[trace], bounds[trace + 1]
    ahead = torch.arange(steps + 1, device=bounds.device)[:, None]
    positions = first + (cursor.position - first + ahead) % (stop - first)
    return Cursor(positions[-1]), positions[:-1]
