"""How ready GPUs work through the queue: as a fluid, or as whole jobs that hold whole GPUs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Params
from gpusim.sim.state import State
from gpusim.workloads.sizes import RequestShape
from gpusim.workloads.workload import Demand

NEGLIGIBLE = 1e-3  # of a request or a GPU: geometric tails end here, so that an idle fleet is exactly idle


class Service(NamedTuple):
    served: Tensor  # jobs that left the queue
    capacity: Tensor  # slots that could have worked
    billed_gpus: Tensor  # starting + ready + draining
    dropped: Tensor | None = None


def serve_fluid(params: Params, state: State, demand: Demand, was_ready: Tensor) -> tuple[State, Service]:
    """Backlog grows by the work offered and shrinks by the slots ready. Classic jobs are one slot-step each."""
    requests, offered = params.requests, demand.jobs
    capacity = state.ready_gpus if params.slots == 1 else state.ready_gpus * params.slots
    billed, dropped = state.active_gpus, None
    if requests is not None:
        assert state.in_flight is not None
        offered, in_flight = offer_work(requests, state.in_flight, demand)
        lingering, draining = _drain(requests, state, was_ready)
        capacity = capacity + lingering * (params.slots * requests.residual / requests.drain)
        billed = billed + lingering
        state = state._replace(in_flight=in_flight, draining=draining)

    backlog = state.backlog + offered
    busy = torch.minimum(backlog, capacity)
    backlog = backlog - busy
    if params.queue_limit is not None:
        admitted = backlog.clamp_max(params.queue_limit * params.job_work)
        backlog, dropped = admitted, (backlog - admitted) / params.job_work
    served = busy if requests is None else busy / requests.mean
    return state._replace(backlog=backlog, busy_slots=busy), Service(served, capacity, billed, dropped)


def offer_work(requests: RequestShape, in_flight: Tensor, demand: Demand) -> tuple[Tensor, Tensor]:
    """Spread each request's work over its duration. Returns the work due in this step, and the work due later."""
    if demand.offered is not None:
        return demand.offered, in_flight
    work = demand.jobs.double() * requests.mean if demand.work is None else demand.work
    later = work * (1 - requests.first_share) + in_flight * (1 - requests.later_share)
    later = torch.where(later > NEGLIGIBLE * requests.mean, later, 0.0)
    return work + in_flight - later, later


def _drain(requests: RequestShape, state: State, was_ready: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean number of GPUs draining during this step, and the number at its end."""
    assert state.draining is not None
    share_in_use = (state.busy_slots / was_ready.clamp_min(1)).clamp_max(1)
    draining = state.draining + (was_ready - state.ready_gpus).clamp_min(0) * share_in_use
    kept = math.exp(-1 / requests.drain)
    return draining * (requests.drain * (1 - kept)), torch.where(draining * kept > NEGLIGIBLE, draining * kept, 0.0)


def serve_jobs(params: Params, state: State, demand: Demand) -> tuple[State, Service]:
    """Start waiting jobs in strict order, up to the last one whose GPUs are all free."""
    jobs, steps_left, head = params.jobs, state.steps_left, state.next_job
    assert jobs is not None and steps_left is not None and head is not None
    idle = steps_left == 0  # [*B, max_gpus]
    rank = idle.cumsum(-1, dtype=torch.int32)  # 1 for the first idle GPU
    running = params.max_gpus - rank[..., -1]
    free = (state.ready_gpus - running).clamp_min(0)

    first_unit, waiting = jobs.units_before(head), state.backlog + demand.jobs
    started = torch.minimum(jobs.job_of(first_unit + free) - head, waiting).int()
    taken = (jobs.units_before(head + started) - first_unit).int()
    durations = jobs.steps_of(first_unit[..., None], (rank - 1).clamp_min(0))
    steps_left = torch.where(idle & (rank <= taken[..., None]), durations, steps_left)

    busy = running + taken
    state = state._replace(
        backlog=waiting - started, busy_slots=busy, steps_left=(steps_left - 1).clamp_min(0), next_job=head + started
    )
    return state, Service(started, torch.maximum(state.ready_gpus, busy), torch.maximum(state.active_gpus, busy))


def waiting_jobs(params: Params, state: State) -> Tensor:
    return state.backlog if params.requests is None else state.backlog / params.requests.mean


def waiting_slots(params: Params, state: State) -> Tensor:
    """The slots that would let everything waiting start now."""
    if params.jobs is None:
        return waiting_jobs(params, state)
    assert state.next_job is not None
    return (params.jobs.units_before(state.next_job + state.backlog) - params.jobs.units_before(state.next_job)).int()
