"""From requested GPUs to ready ones."""

import torch
from torch import Tensor

from gpusim.sim.params import DUST, Params
from gpusim.sim.state import State


def is_finite(values: Tensor) -> Tensor:
    """One comparison, which compiles to a vector instruction. `isfinite` and `nan_to_num` compile to scalar loops."""
    return values.abs() < torch.inf


def whole_gpus(actions: Tensor, params: Params) -> Tensor:
    """Round deltas to int32. NaN and infinity count as 0."""
    if actions.is_floating_point():
        actions = torch.where(is_finite(actions), actions, 0.0).round()
    return actions.clamp(-params.max_gpus, params.max_gpus).int()


def money_left(params: Params, state: State) -> Tensor:
    """Rounding can leave dust in a budget, such as 1 - 10 x 0.1, and dust must not buy another step."""
    return state.budget - DUST * params.gpu_price


def is_broke(params: Params, state: State) -> Tensor:
    return money_left(params, state) <= 0


def scale(params: Params, state: State, delta: Tensor) -> State:
    """Apply a change to the requested GPUs, and move starting ones a step closer to ready."""
    active = (state.active_gpus + delta).clamp(params.min_gpus, params.max_gpus)
    if params.has_budget and not params.is_classic:
        active = torch.where(is_broke(params, state), 0, active)  # the fleet stops, and its queue goes on growing
    if state.ready_within is None:
        return state._replace(active_gpus=active)
    # Capping every row cancels the newest starting GPUs first, and ready ones only after all of those.
    ready_within = torch.cat([torch.minimum(state.ready_within[1:], active), active[None]])
    if state.steps_left is not None:
        # A draining GPU that still runs a long job is taken back with no cold start.
        running = (state.steps_left > 0).sum(-1, dtype=torch.int32)
        ready_within = torch.maximum(ready_within, torch.minimum(running, active))
    return state._replace(active_gpus=active, ready_within=ready_within)
