"""One step of the dynamics, as a pure function."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.load import load_gpus, update_averages
from gpusim.sim.params import Params
from gpusim.sim.service import Service, serve_fluid, serve_jobs, waiting_jobs, waiting_slots
from gpusim.sim.state import State
from gpusim.sim.supply import money_left, scale
from gpusim.workloads.workload import Demand


class Outcome(NamedTuple):
    reward: Tensor  # float64
    done: Tensor
    time_out: Tensor  # done only because a window of a longer load ended
    service: Service


def step(params: Params, state: State, delta: Tensor, demand: Demand) -> tuple[State, Outcome]:
    """Scale, serve, bill. `delta` is whole GPUs in the state's batch shape; `demand` broadcasts against it."""
    was_ready = state.ready_gpus
    state = scale(params, state, delta)
    if params.jobs is None:
        state, service = serve_fluid(params, state, demand, was_ready)
    else:
        state, service = serve_jobs(params, state, demand)

    waiting = waiting_jobs(params, state).double()
    if service.dropped is not None:
        waiting = waiting + service.dropped * params.drop_wait
    cost = service.billed_gpus.double() * params.gpu_price
    reward = service.served.double() * params.job_revenue - cost - waiting * params.wait_penalty

    state = state._replace(
        time_step=state.time_step + 1,
        incoming_jobs=demand.jobs.expand_as(delta),
        budget=state.budget - cost,
        total_reward=state.total_reward + reward,
    )
    if state.load_averages is not None:
        load = load_gpus(params, state.incoming_jobs, state.busy_slots, waiting_slots(params, state))
        state = state._replace(load_averages=update_averages(state.load_averages, load, params.cold_start))

    # `done` is a single float32 comparison: any other mask is widened lane by lane where it selects among float64s.
    steps_left = (params.max_steps - state.time_step).float()
    if params.is_classic:  # the clock is part of the task, so its last step is terminal
        done = torch.minimum(steps_left, money_left(params, state).float()) <= 0
        return state, Outcome(reward, done, torch.zeros_like(done), service)
    return state, Outcome(reward, steps_left <= 0, steps_left <= 0, service)
