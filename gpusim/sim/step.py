"""One step of the dynamics, as a pure function."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Params
from gpusim.sim.service import Served
from gpusim.sim.state import State, remember
from gpusim.sim.supply.prices import Bill
from gpusim.workloads.demand import Arrivals


class Outcome(NamedTuple):
    reward: Tensor  # float64 [*B]
    served: Served
    bill: Bill


def step(params: Params, state: State, delta: Tensor, arrivals: Arrivals) -> tuple[State, Outcome]:
    """Scale, serve, bill. `delta` is whole GPUs [*B], and `arrivals` broadcast against it."""
    supply, service = params.supply, params.service
    was_ready = supply.measure(state.supply).ready
    provisioned = supply.provision(params, state.supply, delta, service.held_gpus(state.service), state.budget)
    queue, served = service.serve(params, state.service, supply.measure(provisioned), was_ready, arrivals)
    bill = supply.bill(params, provisioned, served.draining)
    reward = served.jobs.double() * params.job_revenue - bill.cost - served.waiting * params.wait_penalty

    after = State(
        time_step=state.time_step + 1,
        incoming_jobs=arrivals.jobs.expand_as(delta),
        budget=state.budget - bill.cost,
        total_reward=state.total_reward + reward,
        supply=provisioned,
        service=queue,
        past=state.past,
        load_averages=state.load_averages,
    )
    return remember(params, after), Outcome(reward, served, bill)


def episode_ends(params: Params, time_step: Tensor, budget: Tensor) -> tuple[Tensor, Tensor]:
    """-> done, and whether that is only a time-out: a window of a longer load has ended."""
    steps_left = params.max_steps - time_step
    terminated = params.service.terminated(params, steps_left, budget)
    if terminated is None:
        return steps_left <= 0, steps_left <= 0
    return terminated, torch.zeros_like(terminated)


def is_finite(values: Tensor) -> Tensor:
    """One comparison, where `torch.isfinite` makes several."""
    return values.abs() < torch.inf


def whole_gpus(actions: Tensor, params: Params) -> Tensor:
    """Round deltas to int32. NaN and infinity count as 0."""
    if actions.is_floating_point():
        actions = torch.where(is_finite(actions), actions, 0.0).round()
    return actions.clamp(-params.supply.max_gpus, params.supply.max_gpus).int()
