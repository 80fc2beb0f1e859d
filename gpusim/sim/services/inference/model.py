"""Short requests (`inference`): they share the slots of a GPU, and their work queues as a fluid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.common.progress import Advance
from gpusim.runtime import Runtime
from gpusim.runtime.scan import Scan
from gpusim.settings.env import EnvSettings
from gpusim.sim.delays import Delay
from gpusim.sim.engines import Engine
from gpusim.sim.params import Params, Value, clamp, full_like
from gpusim.sim.scoring import SpanScoring
from gpusim.sim.service import Observation, Served, Service
from gpusim.sim.services.fleet import FleetView, fleet_parts
from gpusim.sim.services.inference.short_waits import ShortWaits, dispersion_within_steps
from gpusim.sim.spec import Parts
from gpusim.sim.supply import Fleet
from gpusim.sim.waits import FluidWaits
from gpusim.workloads.demand import Arrivals, EpisodeStart, build_demand
from gpusim.workloads.requests import RequestSource
from gpusim.workloads.sizes import BuiltInSizes, request_sizes
from gpusim.workloads.timeline import MAX_STEPS, RequestLog, build_timeline
from gpusim.workloads.workload import Workload

BUILT_IN = BuiltInSizes(duration_s=2.0)
NEGLIGIBLE = 1e-3  # of a request or a GPU: geometric tails end here, so that an idle fleet is exactly idle
COARSE_STEP_RATIO = 1.15


def build(env: EnvSettings, workload: Workload, device: torch.device) -> Parts:
    timeline = build_timeline(workload, env)
    sizes = request_sizes(workload, timeline, BUILT_IN)
    durations, notes, offered, dispersion = sizes.durations_s / env.step_s, list(sizes.notes), None, 1.0
    if durations[: sizes.fit_rows].max() <= 0:
        raise GpusimError("every request in the fit part lasts 0 s; check workload.duration_column, or set duration_s")
    shape = RequestShape.of(durations[: sizes.fit_rows], env.slots_per_gpu)
    if timeline.log is not None:
        offered, dispersion = _work_by_step(timeline.log, durations), dispersion_within_steps(timeline.log)
        notes += _coarse_step_notes(timeline.log, durations.mean(), env.step_s)

    short_waits = ShortWaits.of(
        durations[: sizes.fit_rows], dispersion, shape.drawn_variance if offered is None else None
    )
    service = Fluid(env.slots_per_gpu, shape, short_waits, env.queue_limit, env.drop_wait_s / env.step_s)
    scoring = SpanScoring(
        description="Requests share slots and queue in order, as a fluid with an estimate of the waits in a step.",
        waits=FluidWaits,
        validation_episodes=64,
        drop_wait=0.0 if env.queue_limit is None else service.drop_wait,
        warm_up_s=3600.0,
        parallel_windows=True,
        offered_work=service.offered_work,
        bounds=service.bounds,
        requests=RequestSource(durations, np.ones(len(durations), np.int64), timeline.log),
        engine=service.engine,
        routings=("shared", "least_busy", "random"),
    )
    demand = build_demand(timeline, device, draw_work=shape.draw_work if shape.variation else None, offered=offered)
    return fleet_parts(env, FleetView(service, env.start_steps), scoring, demand, timeline, notes, device)


@dataclass(frozen=True)
class RequestShape:
    """What the fluid model needs to know of request durations. Times are in steps."""

    mean: float
    variation: float  # squared coefficient of variation
    first_share: float  # of a request's work, the part that falls in the step it arrives in
    later_share: float  # of the work left after that, the part that falls in each later step
    residual: float  # mean time left of a request that is running at a random moment
    drain: float  # mean time until the last request on a full GPU ends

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
        return cls(*map(float, (mean, variation, first_share, later_share, residual, drain)))

    @property
    def drawn_variance(self) -> float:
        """Of the work that `spread` makes due in a step, over its mean, under Poisson arrivals."""
        first, later = self.first_share, self.later_share
        return 2 * self.residual * (first**2 + (1 - first) ** 2 * later / (2 - later))

    def draw_work(self, jobs: Tensor, generator: torch.Generator) -> Tensor:
        """The summed durations of `jobs` requests, as a lognormal with the sum's exact mean and variance."""
        count = jobs.double()
        log_variance = torch.log1p(self.variation / count.clamp_min(1))
        noise = torch.randn(jobs.shape, generator=generator, device=jobs.device, dtype=torch.float64)
        return count * self.mean * torch.exp(noise * log_variance.sqrt() - log_variance / 2)

    def spread(self, in_flight: Tensor, arrivals: Arrivals) -> tuple[Tensor, Tensor]:
        """Spread each request's work over its duration -> the work due later, and the work due in this step."""
        if arrivals.offered is not None:
            return in_flight, arrivals.offered
        work = arrivals.jobs.double() * self.mean if arrivals.work is None else arrivals.work
        later = work * (1 - self.first_share) + in_flight * (1 - self.later_share)
        later = torch.where(later > NEGLIGIBLE * self.mean, later, 0.0)
        return later, work + in_flight - later


class FluidState(NamedTuple):
    backlog: Tensor  # float64 [*B] slot-steps of work that is due and waits
    busy_slots: Tensor  # float64 [*B] the mean over the last step
    in_flight: Tensor  # float64 [*B] slot-steps that arrived requests need in later steps
    draining: Tensor  # float64 [*B] released GPUs that still run requests
    short_queue: Tensor  # float64 [*B] requests that wait besides the backlog, on average


class Fluid(Service):
    differentiable = scales_capacity = True

    def __init__(
        self, slots: int, shape: RequestShape, short_waits: ShortWaits, queue_limit: int | None, drop_wait: float
    ) -> None:
        self.slots, self.job_work, self.waiting_work = slots, shape.mean, shape.mean / slots
        self.shape, self.short_waits, self.queue_limit, self.drop_wait = shape, short_waits, queue_limit, drop_wait

    def opening(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        """A fleet opens in the middle of its traffic, and its first measurements say so."""
        assert start.level is not None
        load = params.arrival_rate * self.job_work / self.slots * start.level
        return load, (load * (self.slots / self.job_work)).round()

    def init(self, load: Value, gpus: Tensor, start: EpisodeStart) -> FluidState:
        busy, zeros = gpus.double().clamp_max(load) * self.slots, full_like(gpus, 0.0)
        return FluidState(zeros, busy, zeros.clone(), zeros.clone(), zeros.clone())

    def serve(
        self, params: Params, state: FluidState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[FluidState, Served]:
        """The backlog grows by the work offered, and shrinks by the slots of ready and draining GPUs."""
        shape, mean, slots = self.shape, self.shape.mean * params.slowdown, self.slots * params.capacity
        in_flight, offered = shape.spread(state.in_flight, arrivals)
        offered = offered * params.slowdown
        redone = None
        if fleet.lost is not None:  # a running request has had as long as it has left, on average
            lost = torch.minimum(fleet.lost, was_ready)
            cut_off = state.busy_slots * lost / clamp(was_ready, low=1)
            redone, was_ready = cut_off * (shape.residual * params.slowdown), was_ready - lost
            state = FluidState(state.backlog + redone, state.busy_slots - cut_off, *state[2:])
        mean_draining, draining = self._drain(state, fleet.ready, was_ready)
        capacity = fleet.ready.double() * slots + mean_draining * (slots * shape.residual / shape.drain)
        backlog = state.backlog + offered
        busy = torch.minimum(backlog, capacity)
        backlog, dropped, jobs = backlog - busy, None, busy / mean
        delay = self.short_waits.delay(offered, busy, capacity, params.slowdown)
        short_queue = jobs * delay.chance * delay.mean  # by Little's law
        if self.queue_limit is not None:
            dropped = clamp(backlog / mean - self.queue_limit, low=0)
            backlog = clamp(backlog - dropped * mean, low=0)
            fits = clamp((self.queue_limit - backlog / mean) / (short_queue + NEGLIGIBLE), 0, 1)
            delay, short_queue = Delay(delay.chance * fits, delay.mean), short_queue * fits
        waiting = backlog / mean + short_queue
        waiting = waiting if dropped is None else waiting + dropped * self.drop_wait
        work = None if redone is None else busy - redone
        served = Served(
            jobs if work is None else work / mean, waiting, busy, backlog, capacity, mean_draining, dropped, delay, work
        )
        return FluidState(backlog, busy, in_flight, draining, short_queue), served

    def measure(self, params: Params, state: FluidState, fleet: Fleet) -> dict[str, Tensor]:
        queue = state.backlog / (self.shape.mean * params.slowdown)
        waiting = queue + state.short_queue
        return {
            "queue_size": queue,
            "waiting_slots": waiting,
            "busy_slots": state.busy_slots,
            "ready_gpus": fleet.ready,
        }

    def load(self, obs: Observation) -> Tensor:
        return obs["incoming_jobs"] * (self.job_work / self.slots)

    def offered_work(self, runtime: Runtime, arrivals: Arrivals, start: EpisodeStart) -> Tensor:
        if arrivals.offered is not None:
            return arrivals.offered
        spread = Scan(runtime, lambda in_flight, _, step: self.shape.spread(in_flight, step), is_pure=True)
        nothing = full_like(arrivals.jobs[0], 0.0)
        spread.expect(len(arrivals.jobs), eager_s=2e-4)
        return spread(nothing, None, arrivals, nothing.shape)[1]

    def bounds(
        self, params: Sequence[Params], offered: np.ndarray, arrivals: np.ndarray, advance: Advance
    ) -> np.ndarray:
        from gpusim.sim.services.inference.bound import least_costs  # an env has no need of the solver

        costs = least_costs(
            params, offered, self.shape.residual, None if self.queue_limit is None else self.drop_wait, advance
        )
        return np.array([each.job_revenue for each in params]) * offered.sum(1) / self.job_work - costs

    def engine(self, params: Params, routing: str, steps: int, rng: np.random.Generator) -> Engine:
        from gpusim.sim.services.inference.engine import RequestEngine  # numba is slow to import

        return RequestEngine(self.queue_limit, params, routing, steps, rng)

    def _drain(self, state: FluidState, ready: Tensor, was_ready: Tensor) -> tuple[Tensor, Tensor]:
        """-> the mean number of GPUs that drain during this step, and the number at its end."""
        share_in_use = clamp(state.busy_slots / clamp(was_ready, low=1), high=1)
        draining = state.draining + clamp(was_ready - ready, low=0) * share_in_use
        kept = math.exp(-1 / self.shape.drain)
        left = draining * kept
        return draining * (self.shape.drain * (1 - kept)), torch.where(left > NEGLIGIBLE, left, 0.0)


def _work_by_step(log: RequestLog, durations: np.ndarray) -> np.ndarray:
    """The slot-steps in each step if every request ran from the moment it arrived."""
    steps = len(log.counts)

    def running_since(times: np.ndarray) -> np.ndarray:
        step = times.clip(max=steps).astype(np.int64)
        whole = np.bincount(step, log.copies, steps + 1).cumsum()
        return (whole - np.bincount(step, log.copies * (times - step), steps + 1))[:steps]

    work = running_since(log.times) - running_since(log.times + durations)
    return np.where(work > 1e-9, work, 0.0)


def _coarse_step_notes(log: RequestLog, duration: float, step_s: float) -> list[str]:
    """A fluid averages over a step, so it misses bursts that are shorter than a step but outlast a request."""
    parts = min(8, int(1 / max(duration, 1e-9)))
    if parts < 2 or log.times[-1] * parts > MAX_STEPS:
        return []
    coarse, fine = (np.bincount((log.times * each).astype(np.int64), log.copies) * each for each in (1, parts))
    coarse_peak, fine_peak = (
        np.quantile(rates, 0.95, weights=rates, method="inverted_cdf") for rates in (coarse, fine)
    )
    if fine_peak <= COARSE_STEP_RATIO * coarse_peak:
        return []
    return [
        f"load peaks {fine_peak / coarse_peak:.1f}x higher within a step than a {step_s:g} s step shows, so waits "
        f"are rough; try env.step_s={step_s / parts:.2g}"
    ]
