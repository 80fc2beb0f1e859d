"""The state of a batch of clusters, and what a policy sees of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.service import Observation
from gpusim.sim.tensors import delay_line, full_like, push
from gpusim.workloads.demand import EpisodeStart

NO_BUDGET = 1e18  # An observation shows this in place of infinity, which rsl_rl refuses. Float32 can square it.


class State(NamedTuple):
    """A tree of tensors. In every leaf the cluster axes `B` come last."""

    time_step: Tensor  # int32 [*B] steps since the episode began
    incoming_jobs: Tensor  # int32 [*B] arrivals in the last step
    budget: Tensor  # float64 [*B] money left
    total_reward: Tensor  # float64 [*B] reward of this episode so far
    supply: Any  # the supply's own state
    service: Any  # the service's own state
    seed: Tensor | None  # int32 [*B] the seed of the episode's shocks, or None if the fleet has none
    past: dict[str, Tensor] | None  # a delay line for each measurement, or None where they are not delayed
    load_averages: Tensor | None  # float32 [K, *B] the memory behind the features, or None where none is kept


def initial_state(model: Model, params: Params, batch: tuple[int, ...], start: EpisodeStart) -> State:
    time_step = params.max_steps.new_zeros(batch, dtype=torch.int32)
    load, incoming = model.service.initial_load(params, start)
    supply = model.supply.init(params, load, time_step, start)
    service = model.service.init(params, load, model.supply.measure(supply).ready, start)
    budget, total_reward = full_like(time_step, params.initial_budget), full_like(time_step, 0.0)
    incoming = full_like(time_step, incoming, torch.int32)
    seed = None if start.seed is None else time_step + start.seed
    state = State(time_step, incoming, budget, total_reward, supply, service, seed, None, None)
    obs, past = measure(model, params, state), None
    if model.metric_delay:
        past = {f"past_{name}": delay_line(obs[name], model.metric_delay) for name in model.service.measurements}
    return State(*state[:-2], past, model.view.init_averages(params, obs))


def remember(model: Model, params: Params, state: State) -> State:
    """Add the newest measurements to the delay lines and to the moving averages, where those are kept."""
    if state.past is not None:
        obs = measure(model, params, state)
        lines = state.past.items()
        past = {key: push(line[1:], obs[key.removeprefix("past_")], params.metric_delay) for key, line in lines}
        state = State(*state[:-2], past, state.load_averages)
    if state.load_averages is None:
        return state
    return State(*state[:-1], model.view.update_averages(params, state.load_averages, reported(model, params, state)))


def measure(model: Model, params: Params, state: State) -> dict[str, Tensor]:
    """Return what could be read from a real fleet at this moment. Each value is [*B]."""
    fleet = model.supply.measure(state.supply)
    return {
        "time_step": state.time_step,
        "active_gpus": fleet.requested,
        "current_budget": state.budget if model.has_budget else state.budget.clamp_max(NO_BUDGET),
        "incoming_jobs": state.incoming_jobs,
        **model.service.measure(params, state.service, fleet),
        **model.supply.observe(params, state.supply),
        **({"duration_steps": full_like(state.time_step, params.job_work)} if model.view.shows_duration else {}),
    }


def reported(model: Model, params: Params, state: State) -> dict[str, Tensor]:
    """Return the measurements as they reach a controller, after the metric delay."""
    delayed = {key.removeprefix("past_"): line[0] for key, line in (state.past or {}).items()}
    return measure(model, params, state) | delayed


def observe(model: Model, params: Params, state: State) -> dict[str, Tensor]:
    """Return the reported measurements, and the features that are computed from them alone."""
    obs = reported(model, params, state)
    if state.load_averages is not None:
        obs["load_averages"] = state.load_averages.movedim(0, -1)
    obs["policy"] = features(model, params, obs)
    return obs


def features(model: Model, params: Params, obs: Observation) -> Tensor:
    """Return the features [*B, F]. They are stored feature by feature, so that vector instructions can write them."""
    return torch.stack(model.view.features(params, obs)).movedim(0, -1)
