"""One step of a fleet that serves short requests, whose work queues as a fluid. Times are in steps."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.runtime import Runtime
from gpusim.runtime.scan import Scan
from gpusim.sim.delays import Delay
from gpusim.sim.params import Params, Value
from gpusim.sim.service import Served, Service
from gpusim.sim.services.inference.short_waits import ShortWaits
from gpusim.sim.supply import Fleet
from gpusim.sim.tensors import clamp, full_like
from gpusim.workloads.demand import Arrivals, EpisodeStart

NEGLIGIBLE = 1e-3  # Geometric tails end at this share of a request or a GPU, so that an idle fleet is exactly idle.


class RequestShape(NamedTuple):
    """The statistics of request durations that the fluid model needs, as numbers or as tensors."""

    mean: Any
    variation: Any  # the squared coefficient of variation
    first_share: Any  # the share of a request's work that falls in the step it arrives in
    later_share: Any  # the share of the remaining work that falls in each later step
    residual: Any  # the mean time left of a request that is running at a random moment
    drain: Any  # the mean time until the last request on a full GPU ends
    still_draining: Any  # the share of draining GPUs that still run requests a step later

    @classmethod
    def of(cls, durations: np.ndarray, slots: int) -> "RequestShape":
        mean = durations.mean()
        residual = (durations**2).mean() / (2 * mean)
        first_share = np.where(durations < 1, durations - durations**2 / 2, 0.5).mean() / mean
        # Work is delayed by `residual` steps on average; the geometric tail keeps that mean.
        later_share = min(1.0, (1 - first_share) / residual)
        grid = np.linspace(0, durations.max(), 4097)
        survival = 1 - np.searchsorted(np.sort(durations), grid[:-1], side="right") / len(durations)
        residual_cdf = (survival.cumsum() - survival / 2) / survival.sum()
        drain = max(residual, (1 - residual_cdf**slots).sum() * grid[1])
        variation = 0.0 if durations.min() == durations.max() else durations.var() / mean**2
        return cls(*map(float, (mean, variation, first_share, later_share, residual, drain, math.exp(-1 / drain))))

    @property
    def drawn_variance(self) -> float:
        """Return the variance over the mean of the work that `spread` makes due in a step, under Poisson arrivals."""
        first, later = self.first_share, self.later_share
        return 2 * self.residual * (first**2 + (1 - first) ** 2 * later / (2 - later))

    def draw_work(self, jobs: Tensor, generator: torch.Generator) -> Tensor:
        """Draw the summed durations of `jobs` requests, as a lognormal with the sum's exact mean and variance."""
        count = jobs.double()
        log_variance = torch.log1p(self.variation / count.clamp_min(1))
        noise = torch.randn(jobs.shape, generator=generator, device=jobs.device, dtype=torch.float64)
        return count * self.mean * torch.exp(noise * log_variance.sqrt() - log_variance / 2)

    def spread(self, in_flight: Tensor, arrivals: Arrivals) -> tuple[Tensor, Tensor]:
        """Spread each request's work over its duration. Return the work due later, and that due in this step."""
        if arrivals.offered is not None:
            return in_flight, arrivals.offered
        work = arrivals.jobs.double() * self.mean if arrivals.work is None else arrivals.work
        later = work * (1 - self.first_share) + in_flight * (1 - self.later_share)
        later = torch.where(later > NEGLIGIBLE * self.mean, later, 0.0)
        return later, work + in_flight - later


class FluidParams(NamedTuple):
    shape: RequestShape
    short_waits: ShortWaits


class FluidState(NamedTuple):
    backlog: Tensor  # float64 [*B] slot-steps of work that is due and waits
    busy_slots: Tensor  # float64 [*B] busy slots, averaged over the last step
    in_flight: Tensor  # float64 [*B] slot-steps that arrived requests need in later steps
    draining: Tensor  # float64 [*B] released GPUs that still run requests
    short_queue: Tensor  # float64 [*B] requests that wait besides the backlog, on average


@dataclass(frozen=True)
class Fluid(Service):
    queue_limit: int | None
    drop_wait: float  # A dropped request counts as having waited this long.

    is_differentiable = scales_capacity = True

    def initial_load(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        """Start in the middle of the traffic, so that the first measurements show it."""
        assert start.level is not None
        arrivals = params.arrival_rate * start.level
        return arrivals * (params.job_work / self.slots), arrivals.round()

    def init(self, params: Params, load: Value, gpus: Tensor, start: EpisodeStart) -> FluidState:
        busy, zeros = gpus.double().clamp_max(load) * self.slots, full_like(gpus, 0.0)
        return FluidState(zeros, busy, zeros.clone(), zeros.clone(), zeros.clone())

    def serve(
        self, params: Params, state: FluidState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[FluidState, Served]:
        """Grow the backlog by the offered work, and shrink it by the slots of ready and draining GPUs."""
        shape, short_waits = params.service
        mean, slots = params.job_work * params.slowdown, self.slots * params.capacity
        in_flight, offered = shape.spread(state.in_flight, arrivals)
        offered = offered * params.slowdown
        redone = None
        if fleet.lost is not None:  # On average, a running request has run for as long as it has left.
            lost = torch.minimum(fleet.lost, was_ready)
            cut_off = state.busy_slots * lost / clamp(was_ready, low=1)
            redone, was_ready = cut_off * (shape.residual * params.slowdown), was_ready - lost
            state = FluidState(state.backlog + redone, state.busy_slots - cut_off, *state[2:])
        mean_draining, draining = _drain(shape, state, fleet.ready, was_ready)
        capacity = fleet.ready.double() * slots + mean_draining * (slots * shape.residual / shape.drain)
        backlog = state.backlog + offered
        busy = torch.minimum(backlog, capacity)
        backlog, dropped, jobs = backlog - busy, None, busy / mean
        delay = short_waits.delay(offered, busy, capacity, params.slowdown)
        short_queue = jobs * delay.chance * delay.mean  # This is Little's law.
        if self.queue_limit is not None:
            dropped = clamp(backlog / mean - self.queue_limit, low=0)
            backlog = clamp(backlog - dropped * mean, low=0)
            fits = clamp((self.queue_limit - backlog / mean) / (short_queue + NEGLIGIBLE), 0, 1)
            delay, short_queue = Delay(delay.chance * fits, delay.mean), short_queue * fits
        queued = backlog / mean + short_queue
        waiting = queued if dropped is None else queued + dropped * self.drop_wait
        work = None if redone is None else busy - redone
        jobs = jobs if work is None else work / mean
        served = Served(jobs, waiting, busy, backlog, capacity, mean_draining, dropped, delay, work, queued=queued)
        return FluidState(backlog, busy, in_flight, draining, short_queue), served

    def measure(self, params: Params, state: FluidState, fleet: Fleet) -> dict[str, Tensor]:
        queue = state.backlog / (params.job_work * params.slowdown)
        waiting = queue + state.short_queue
        return {
            "queue_size": queue,
            "waiting_slots": waiting,
            "busy_slots": state.busy_slots,
            "ready_gpus": fleet.ready,
        }


def _drain(shape: RequestShape, state: FluidState, ready: Tensor, was_ready: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean number of GPUs that drain during this step, and their number at its end."""
    share_in_use = clamp(state.busy_slots / clamp(was_ready, low=1), high=1)
    draining = state.draining + clamp(was_ready - ready, low=0) * share_in_use
    left = draining * shape.still_draining
    return draining * (shape.drain * (1 - shape.still_draining)), torch.where(left > NEGLIGIBLE, left, 0.0)


def offered_work(runtime: Runtime, params: Params, arrivals: Arrivals, start: EpisodeStart) -> Tensor:
    if arrivals.offered is not None:
        return arrivals.offered
    spread, nothing = Scan.shared(runtime, _spread, is_pure=True), full_like(arrivals.jobs[0], 0.0)
    spread.budget.expect(len(arrivals.jobs) * 2e-4)
    return spread(nothing, params.service.shape, arrivals, nothing.shape)[1]


def _spread(in_flight: Tensor, shape: RequestShape, arrivals: Arrivals) -> tuple[Tensor, Tensor]:
    return shape.spread(in_flight, arrivals)
