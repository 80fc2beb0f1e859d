"""One step of the dynamics, as a pure function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.sim.model import Model
from gpusim.sim.params import Params, is_broke, reward
from gpusim.sim.service import Served
from gpusim.sim.shocks import gauge_noise, mixed
from gpusim.sim.state import State, remember
from gpusim.sim.supply.prices import Bill
from gpusim.sim.tensors import is_finite
from gpusim.workloads.demand import Arrivals


class Outcome(NamedTuple):
    reward: Tensor  # float64 [*B]
    served: Served
    bill: Bill


def step(model: Model, params: Params, state: State, delta: Tensor, arrivals: Arrivals) -> tuple[State, Outcome]:
    """Scale, serve and bill. `delta` is whole GPUs [*B], and `arrivals` broadcast against it."""
    supply, service = model.supply, model.service
    was_ready = supply.measure(state.supply).ready
    provisioned, shock = provision(model, params, state, delta)
    if shock is not None and service.samples_gauges:
        arrivals = arrivals._replace(noise=gauge_noise(shock))
    queue, served = service.serve(params, state.service, supply.measure(provisioned), was_ready, arrivals)
    bill = supply.bill(params, provisioned, served.draining)
    earned = reward(params, served.jobs, bill.cost, served.waiting)
    after = State(
        time_step=state.time_step + 1,
        incoming_jobs=arrivals.jobs.expand_as(delta),
        budget=state.budget - bill.cost,
        total_reward=state.total_reward + earned,
        supply=provisioned,
        service=queue,
        seed=state.seed,
        past=state.past,
        load_averages=state.load_averages,
    )
    return remember(model, params, after), Outcome(earned, served, bill)


def provision(model: Model, params: Params, state: State, delta: Tensor) -> tuple[Any, Tensor | None]:
    """Return the supply's state in the next step, and that step's shock."""
    shock = None if state.seed is None else mixed(state.seed + state.time_step)
    held = model.service.held_gpus(state.service)
    return model.supply.provision(params, state.supply, delta, held, state.budget, shock), shock


def episode_ends(model: Model, params: Params, time_step: Tensor, budget: Tensor) -> tuple[Tensor, Tensor]:
    """Return where an episode is done, and where that is only a time-out: a window of a longer load has ended."""
    is_last = time_step >= params.max_steps.int()
    if model.service.is_episodic:
        return is_last | is_broke(params, budget), torch.zeros_like(is_last)
    return is_last, is_last.clone()


def whole_gpus(model: Model, actions: Tensor) -> Tensor:
    """Round deltas to int32. NaN and infinity count as 0."""
    if actions.is_floating_point():
        actions = torch.where(is_finite(actions), actions, 0.0).round()
    return actions.clamp(-model.supply.max_gpus, model.supply.max_gpus).int()
