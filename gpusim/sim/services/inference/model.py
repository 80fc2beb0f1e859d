"""One step of a fleet that serves short requests, whose work queues as a fluid. Times are in steps."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.runtime import Runtime
from gpusim.runtime.scan import Scan
from gpusim.runtime.trees import map_tensors
from gpusim.sim.delays import Delay
from gpusim.sim.params import Params, Value
from gpusim.sim.routing import Picks, Queues, released_share, route
from gpusim.sim.service import Served, Service
from gpusim.sim.services.inference import timeouts
from gpusim.sim.services.inference.sampling import Sample, Sampling
from gpusim.sim.services.inference.shape import NEGLIGIBLE, RequestShape
from gpusim.sim.services.inference.short_waits import CENTRING, Imbalance, Noise, ShortWaits
from gpusim.sim.supply import Fleet
from gpusim.sim.tensors import at_most, clamp, full_like
from gpusim.workloads.demand import Arrivals, EpisodeStart


class FluidParams(NamedTuple):
    shape: RequestShape
    short_waits: ShortWaits
    sampling: Sampling
    picks: Picks
    imbalance: Imbalance
    strata: tuple[timeouts.Stratum, ...]  # It is empty where clients never give up.


class FluidState(NamedTuple):
    backlog: Tensor  # float64 [*B] slot-steps of work that is due and waits
    busy_slots: Tensor  # float64 [*B] busy slots, averaged over the last step
    in_flight: Tensor  # float64 [*B] slot-steps that arrived requests need in later steps
    draining: Tensor  # float64 [*B] released GPUs that would still run requests if they were never killed
    short_queue: Tensor  # float64 [*B] requests that wait besides the backlog, on average
    # The rest is None where its feature is off.
    queues: Queues | None
    uneven: Tensor | None  # float32 [*B] slot-steps that wait on the mean replica because the load is uneven
    first_ready: Tensor | None  # float64 [*B] the replicas that shared the router's backlog when it last had one
    clients: timeouts.Clients | None
    sample: Sample | None


class Departed(NamedTuple):
    """What the replicas that left in a step did with their requests. Each is float64 [*B]."""

    dropped: Tensor
    work: Tensor  # the work that they did of their own queues, less the work that is lost
    draining: Tensor  # the GPU-steps that their own queues took
    waiting: Tensor  # the request-steps that those queues waited meanwhile


@dataclass(frozen=True)
class Fluid(Service):
    queue_limit: int | None
    drop_wait: float  # A dropped request counts as having waited this long.
    is_routed: bool  # Each replica has a queue of its own.
    can_drop: bool
    retries: int | None  # It is None where clients never give up.

    is_differentiable = scales_capacity = True

    def initial_load(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        """Start in the middle of the traffic, so that the first measurements show it."""
        assert start.level is not None
        arrivals = params.arrival_rate * start.level
        return arrivals * (params.job_work / self.slots), arrivals.round()

    def init(self, params: Params, load: Value, gpus: Tensor, start: EpisodeStart) -> FluidState:
        busy, zeros = gpus.double().clamp_max(load) * self.slots, full_like(gpus, 0.0)
        return FluidState(
            *(zeros, busy, zeros.clone(), zeros.clone(), zeros.clone()),
            queues=Queues.even(gpus) if self.is_routed else None,
            uneven=zeros.float() if self.is_routed else None,
            first_ready=zeros + 1 if self.is_routed else None,
            clients=None if self.retries is None else timeouts.Clients.none_waiting(self.retries, zeros),
            sample=Sample(busy.clone(), zeros.clone(), zeros.float()) if self.samples_gauges else None,
        )

    def serve(
        self, params: Params, state: FluidState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[FluidState, Served]:
        """Grow the backlog by the offered work, and shrink it by the slots of ready and draining GPUs."""
        shape, short_waits, sampling, picks, imbalance, strata = params.service
        mean, slots, ready = params.job_work * params.slowdown, self.slots * params.capacity, fleet.ready.double()
        per_job = 1 / mean  # A kernel computes this once, and a division in every step.
        in_flight, offered = shape.spread(state.in_flight, arrivals)
        offered = offered * params.slowdown
        state, departed = _after_departures(params, state, fleet, was_ready.double(), slots)

        # The work of running requests stays in `offered` when their replica is released or killed. So released
        # replicas do it all, and the grace period only limits the bill and decides which requests are dropped.
        mean_draining = state.draining * (shape.drain * (1 - shape.still_draining))
        draining = state.draining * shape.still_draining
        of_draining = mean_draining * (slots * shape.residual / shape.drain)
        capacity, backlog, dropped = ready * slots + of_draining, state.backlog, departed.dropped
        if state.clients is not None:
            tries = timeouts.send(params, strata, state.clients, offered, backlog, capacity, ready > 0)
            offered, backlog = tries.work, backlog - tries.expired

        queues, uneven, ahead = state.queues, state.uneven, None
        if queues is None:
            busy = at_most(backlog + offered, capacity)
            backlog = backlog + offered - busy
        else:
            left, queues, ahead = route(picks, queues, backlog, clamp(offered - of_draining, low=0), ready, slots)
            busy, backlog = at_most(clamp(backlog + offered - left, low=0), capacity), left
        if uneven is None or ahead is None:
            noise = short_waits.noise_of(arrivals.dispersion)
            delay = short_waits.delay(noise, offered, busy, capacity, params.slowdown)
        else:
            given = short_waits, imbalance, arrivals.dispersion, offered, busy, capacity, slots, ready, params.slowdown
            noise, delay, uneven = _routed_delay(uneven, *map_tensors(Tensor.float, given))
            ahead = clamp(ahead - CENTRING * uneven, low=0)
        work, short_queue = busy, busy * per_job * (delay.chance * delay.mean)  # This is Little's law.

        if self.queue_limit is not None:
            refused = clamp(backlog / mean - self.queue_limit, low=0)
            kept = 1 - refused * mean / (backlog + 1e-300)
            backlog, dropped, ahead = backlog * kept, dropped + refused, None if ahead is None else ahead * kept
            fits = clamp((self.queue_limit - backlog / mean) / (short_queue + NEGLIGIBLE), 0, 1)
            if self.is_routed:  # A full replica refuses requests while others idle, roughly as Erlang B has it.
                blocked = work * delay.chance * (1 - fits) * ((capacity - busy) / clamp(capacity, low=NEGLIGIBLE))
                work, dropped = work - blocked, dropped + blocked * per_job
            delay, short_queue = Delay(delay.chance * fits, delay.mean), short_queue * fits
        queued = backlog * per_job + short_queue
        waiting, clients, sample = queued, state.clients, state.sample
        if sample is not None and arrivals.noise is not None:
            count = clamp(ready.float(), low=1) if self.is_routed else torch.ones_like(ready)
            sample = sampling.draw(sample, arrivals.noise, busy, noise.burstiness, short_queue, delay.chance, count)
        if clients is not None:
            clients, useful, given_up, retrying, delay = timeouts.settle(
                params, strata, clients, tries, delay, ready > 0
            )
            work, dropped, waiting = work * useful, dropped + given_up, waiting + retrying

        history, first_ready = (busy, backlog, capacity), state.first_ready
        if first_ready is not None and ahead is not None:
            # A request's own replica decides its wait, so the history is that of a fixed number of replicas.
            first_ready = torch.where(was_ready > 0, first_ready, clamp(ready, low=1)).detach()
            speed = torch.where(ready > 0, first_ready * slots, 0.0)
            history = speed, torch.where(ready > 0, first_ready * ahead, ahead), speed
        draining, work = torch.where(draining > NEGLIGIBLE, draining, 0.0), work + departed.work
        state = FluidState(
            backlog, busy, in_flight, draining, short_queue, queues, uneven, first_ready, clients, sample
        )
        return state, Served(
            work * per_job,
            waiting + departed.waiting + dropped * self.drop_wait,
            *history,
            draining=mean_draining * shape.billed_drain + departed.draining,
            dropped=dropped if self.can_drop else None,
            delay=delay,
            work=work,
            queued=queued,
        )

    def measure(self, params: Params, state: FluidState, fleet: Fleet) -> dict[str, Tensor]:
        queue = state.backlog * (1 / (params.job_work * params.slowdown))
        busy, short_queue, *_ = state.sample or (state.busy_slots, state.short_queue)
        return {
            "queue_size": queue,
            "waiting_slots": queue + short_queue,
            "busy_slots": busy,
            "ready_gpus": fleet.ready,
        }


def _routed_delay(
    uneven: Tensor, short_waits: ShortWaits, imbalance: Imbalance, dispersion: Tensor | None, *load: Tensor
) -> tuple[Noise, Delay, Tensor]:
    """Return the noise, the delay and the new `uneven`. All is in single precision, which has far quicker roots."""
    (offered, busy, capacity, slots, ready, slowdown), noise = load, short_waits.noise_of(dispersion)
    pooled = short_waits.delay(noise, offered, busy, capacity, slowdown)
    spare = slots * ((capacity - busy) / clamp(capacity, low=NEGLIGIBLE))
    return noise, *imbalance.delay(pooled, noise, uneven, spare, slots, ready, slowdown)


def _after_departures(
    params: Params, state: FluidState, fleet: Fleet, was_ready: Tensor, slots: Tensor
) -> tuple[FluidState, Departed]:
    """Take out the replicas that are lost, fail or are released at the start of a step."""
    shape, backlog, queues, mean = params.service.shape, state.backlog, state.queues, params.job_work * params.slowdown
    on_each, so_far = state.busy_slots / clamp(was_ready, low=1), shape.residual * params.slowdown
    serving = was_ready + state.draining * (shape.residual / shape.drain)
    dropped = work = for_queues = waiting = torch.zeros_like(backlog)
    if fleet.lost is not None:  # On average, a running request has run for as long as it has left.
        lost = torch.minimum(fleet.lost, was_ready)
        redone, was_ready = lost * on_each * so_far, was_ready - lost
        backlog, work = backlog + redone, work - redone
        queues = queues and queues._replace(holders=torch.minimum(queues.holders, was_ready))
    if fleet.failed is not None:
        failed = torch.minimum(fleet.failed, was_ready)
        share, was_ready = failed / clamp(was_ready, low=1), was_ready - failed
        dropped, work = failed * on_each, work - failed * on_each * (2 * so_far)
        if queues is not None:
            dropped = dropped + (backlog / mean + state.short_queue) * share
            backlog, queues = backlog * (1 - share), queues._replace(holders=queues.holders * (1 - share))
    released = clamp(was_ready - fleet.ready, low=0)
    # Some of the busy slots are on replicas that were released earlier.
    running = released * at_most(state.busy_slots / clamp(serving, low=1), slots)
    dropped, work = dropped + running * shape.killed, work - running * (shape.killed_work * params.slowdown)
    if queues is not None:
        share = released_share(queues, fleet.ready)
        leaving, holders = backlog * share, share * queues.holders
        in_time = at_most(leaving, holders * (clamp(params.grace - mean, low=0) * slots))
        backlog, dropped, work = backlog - leaving, dropped + (leaving - in_time) * (1 / mean), work + in_time
        for_queues = in_time * (1 / slots)
        waiting = in_time * (0.5 / mean) * for_queues / (holders + NEGLIGIBLE)
    draining = state.draining + released * clamp(on_each, high=1)
    departed = Departed(dropped, work, for_queues, waiting)
    return state._replace(backlog=backlog, draining=draining, queues=queues), departed


def offered_work(runtime: Runtime, params: Params, arrivals: Arrivals, start: EpisodeStart) -> Tensor:
    if arrivals.offered is not None:
        return arrivals.offered
    spread, nothing = Scan.shared(runtime, _spread, is_pure=True), full_like(arrivals.jobs[0], 0.0)
    spread.budget.expect(len(arrivals.jobs) * 2e-4)
    return spread(nothing, params.service.shape, arrivals, nothing.shape)[1]


def _spread(in_flight: Tensor, shape: RequestShape, arrivals: Arrivals) -> tuple[Tensor, Tensor]:
    return shape.spread(in_flight, arrivals)
