"""What a policy sees: measurements, and the scaled features computed from them alone."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gpusim.sim.load import load_gpus, opening_averages, update_averages
from gpusim.sim.params import Params, Value, typical
from gpusim.sim.service import waiting_jobs, waiting_slots
from gpusim.sim.state import State

Observation = Mapping[str, Tensor]


def observe(params: Params, state: State, with_features: bool = True) -> dict[str, Tensor]:
    obs = {
        "time_step": state.time_step,
        "active_gpus": state.active_gpus,
        "queue_size": waiting_jobs(params, state),
        "current_budget": state.budget,
        "incoming_jobs": state.incoming_jobs,
        "busy_slots": state.busy_slots,
    }
    if params.cold_start or not params.is_classic:
        obs["ready_gpus"] = state.ready_gpus
    if params.is_classic:
        rate = state.time_step.new_zeros((), dtype=torch.float32) + _float(params.arrival_rate)
        obs["expected_jobs"] = rate.expand_as(state.time_step)  # a shared rate is written once
    else:
        obs["waiting_slots"] = waiting_slots(params, state)
    if state.load_averages is not None:
        obs["load_averages"] = state.load_averages.movedim(0, -1)
    if with_features:
        obs["policy"] = features(params, obs)
    return obs


def complete(params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add to logged measurements [steps, clusters] what follows from them and from the env's settings."""
    obs = dict(logged)
    if not {"queue_size", "incoming_jobs"} <= set(obs):
        return obs
    zeros = torch.zeros_like(obs["queue_size"])
    if not params.has_budget:
        obs.setdefault("current_budget", zeros + torch.inf)
    if params.jobs is None:
        obs.setdefault("busy_slots", zeros)
        obs.setdefault("waiting_slots", obs["queue_size"])
    if params.is_classic:
        obs.setdefault("expected_jobs", zeros + typical(params.arrival_rate))
    elif "load_averages" not in obs and {"busy_slots", "waiting_slots"} <= set(obs):
        loads = load_gpus(params, obs["incoming_jobs"], obs["busy_slots"], obs["waiting_slots"])
        averages = [opening_averages(loads[0])]
        for load in loads[1:]:
            averages.append(update_averages(averages[-1], load, params.cold_start))
        obs["load_averages"] = torch.stack(averages).movedim(1, -1)
        obs.setdefault("time_step", zeros)
    return obs


def features(params: Params, obs: Observation) -> Tensor:
    """-> [*B, F], each of order 1 at any fleet size."""
    columns = _classic_features(params, obs) if params.is_classic else _fleet_features(params, obs)
    # Feature-major storage lets every column be written with vector instructions.
    return torch.stack(columns).movedim(0, -1)


def _classic_features(params: Params, obs: Observation) -> list[Tensor]:
    rate = obs["expected_jobs"]
    per_deviation = rate.clamp_min(1).rsqrt()
    queue = obs["queue_size"].float()
    steps_left = _float(params.max_steps) - obs["time_step"].float()
    # In slot-steps, and capped so that no budget, or a free GPU, stays finite.
    affordable = (obs["current_budget"].float() * (params.slots / _float(params.gpu_price + 1e-30))).clamp(0.0, 1e30)
    spare = affordable - queue - rate  # left over if this step served everything in sight
    columns = [
        (queue * per_deviation * 0.5).clamp_max(8),
        ((obs["incoming_jobs"] - rate) * per_deviation * 0.5).clamp(-8, 8),
        steps_left * (1 / _float(params.max_steps)),
        steps_left.clamp_max(4) * 0.25,
        (spare / (rate.clamp_min(1) * _float(params.max_steps)) * 4).clamp(-1, 4),
        # The best play changes sharply in the last few steps before the money runs out.
        (spare * per_deviation * 0.5).clamp(-4, 4),
        (affordable * per_deviation * 0.5).clamp_max(4),
    ]
    if params.cold_start:
        gpus = (obs["active_gpus"], obs["ready_gpus"])
        columns += [((count * params.slots - rate) * per_deviation * 0.25).clamp(-8, 8) for count in gpus]
    return columns


def _fleet_features(params: Params, obs: Observation) -> list[Tensor]:
    """No clock is among them: on a binned trace it would reveal the phase of the bins."""
    *averages, surprise = obs["load_averages"].unbind(-1)
    load = averages[0]
    per_margin = 1 / margin_gpus(load)
    columns = [
        *((average - load) * per_margin for average in averages[1:]),
        (obs["active_gpus"] - load) * per_margin,
        (obs["ready_gpus"] - load) * per_margin,
        obs["waiting_slots"].float() * (per_margin * (queue_gpus(params) if params.jobs is None else 1.0)),
        surprise * 10,
        (load + 1).rsqrt(),
    ]
    columns = [soften(column) for column in columns]
    if params.has_budget:
        columns.append((obs["current_budget"] / params.initial_budget).float().clamp(0, 1))
    return columns


def soften(value: Tensor) -> Tensor:
    """Linear near 0 and logarithmic far from it, so that an outage stays in range."""
    return value.sign() * torch.log1p(value.abs())


def margin_gpus(load: Tensor) -> Tensor:
    """The natural unit of headroom: a share of a large fleet, a GPU or so of a small one."""
    return 0.2 * load + 1


def queue_gpus(params: Params) -> float:
    """The GPUs that clear one waiting request within four cold starts. Long jobs that wait are part of the load."""
    return params.job_work / params.slots / (4 * max(params.cold_start, 1)) if params.jobs is None else 0.0


def _float(value: Value) -> Value:
    return value.float() if isinstance(value, Tensor) else value
