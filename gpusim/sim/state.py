"""The state of a batch of clusters, and what a policy sees of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import NO_BUDGET, Params, full_like
from gpusim.sim.service import Observation
from gpusim.workloads.demand import EpisodeStart


class State(NamedTuple):
    """A tree of tensors. In every leaf the cluster axes `B` come last."""

    time_step: Tensor  # int32 [*B] steps since the episode began
    incoming_jobs: Tensor  # int32 [*B] arrivals in the last step
    budget: Tensor  # float64 [*B] money left
    total_reward: Tensor  # float64 [*B] in this episode so far
    supply: Any  # the supply's own state
    service: Any  # the service's own state
    past: dict[str, Tensor] | None  # [metric_delay + 1, *B] for each metric, oldest first; None: no delay
    load_averages: Tensor | None  # float32 [K, *B] the memory behind the features; None where none is kept


def initial_state(params: Params, shape: tuple[int, ...], device: torch.device, start: EpisodeStart) -> State:
    time_step = torch.zeros(shape, dtype=torch.int32, device=device)
    load, incoming = params.service.opening(params, start)
    supply = params.supply.init(params, load, time_step, start)
    service = params.service.init(load, params.supply.measure(supply).ready, start)
    budget, total_reward = full_like(time_step, params.initial_budget), full_like(time_step, 0.0)
    incoming = full_like(time_step, incoming, torch.int32)
    state = State(time_step, incoming, budget, total_reward, supply, service, None, None)
    obs = measure(params, state)
    rows, metrics = (params.metric_delay + 1, *shape), params.service.metrics
    past = {f"past_{name}": obs[name].expand(rows).clone() for name in metrics} if params.metric_delay else None
    return State(*state[:-2], past, params.view.init_averages(obs))


def remember(params: Params, state: State) -> State:
    """Add the newest measurements to the delay line and to the moving averages, where those are kept."""
    if state.past is not None:
        obs, metrics = measure(params, state), params.service.metrics
        past = {f"past_{name}": torch.cat([state.past[f"past_{name}"][1:], obs[name][None]]) for name in metrics}
        state = State(*state[:-2], past, state.load_averages)
    if state.load_averages is not None:
        state = with_averages(state, params.view.update_averages(state.load_averages, reported(params, state)))
    return state


def with_averages(state: State, load_averages: Tensor | None) -> State:
    return State(*state[:-1], load_averages)


def measure(params: Params, state: State) -> dict[str, Tensor]:
    """What could be read from a real fleet at this moment. Each is [*B]."""
    fleet = params.supply.measure(state.supply)
    return {
        "time_step": state.time_step,
        "active_gpus": fleet.requested,
        "current_budget": state.budget if params.has_budget else state.budget.clamp_max(NO_BUDGET),
        "incoming_jobs": state.incoming_jobs,
        **params.service.measure(params, state.service, fleet),
        **params.supply.observe(params, state.supply),
    }


def reported(params: Params, state: State) -> dict[str, Tensor]:
    """The measurements as they reach a controller."""
    obs, metrics = measure(params, state), params.service.metrics
    return obs if state.past is None else obs | {name: state.past[f"past_{name}"][0] for name in metrics}


def observe(params: Params, state: State) -> dict[str, Tensor]:
    """The reported measurements, and the features computed from them alone."""
    obs = reported(params, state)
    if state.load_averages is not None:
        obs["load_averages"] = state.load_averages.movedim(0, -1)
    obs["policy"] = features(params, obs)
    return obs


def features(params: Params, obs: Observation) -> Tensor:
    """-> [*B, F]. Feature-major storage lets every column be written with vector instructions."""
    return torch.stack(params.view.features(params, obs)).movedim(0, -1)
