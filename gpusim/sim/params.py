"""The numbers of the dynamics. They are data, so one compiled step serves any of their values."""

from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from typing_extensions import TypeVar

HOUR_S = 3600.0
BUDGET_EPSILON = 1e-9  # This share of a replica-step's price counts as no money.
Value = float | Tensor
N = TypeVar("N", default=Tensor)


class Params(NamedTuple, Generic[N]):
    """A tree of float64 tensors, each either one shared number or a number for each cluster. Times are in steps.

    `Params[float]` holds the plain numbers of one fleet, for set-up and for code that runs on the host.
    """

    max_steps: N  # An episode lasts this long.
    initial_budget: N  # It is infinite where there is no budget.
    arrival_rate: N  # This many jobs arrive in a step, on average.
    job_work: N  # The mean job needs this many slot-steps.
    job_revenue: N  # Each served job earns this.
    wait_penalty: N  # Each job costs this for every step that it waits.
    gpu_price: N  # One replica on demand costs this for a step.
    reserved_price: N  # These two prices are for a step of one real GPU, and not of a replica.
    spot_price: N
    reserved_gpus: N  # The reservation is counted in real GPUs too.
    spot_share: N  # This share of the fleet above the reservation is bought as spot.
    # The next two are rounded up, and the `Model` has room for the longest. None stands for that longest value.
    cold_start: N | None
    metric_delay: N | None
    # The next two say how the fleet departs from its settings, unknown to any policy. Margins and `check` vary them.
    capacity: N  # This share of a GPU's slots serves.
    slowdown: N  # Every request takes this many times as long.
    grace: N  # A released replica is killed after this long.
    timeout: N  # A client cancels a request this long after sending it. It may be infinite.
    failure_chance: N  # A ready replica fails in a step with this chance.
    service: Any  # Each kind of service has its own tree of numbers, or None.


def as_tensors(params: Params[float], device: torch.device) -> Params:
    return tree_map_only((int, float), lambda value: torch.tensor(value, dtype=torch.float64, device=device), params)


def reward(params: Params[Any], jobs: Tensor, cost: Tensor, waiting: Tensor) -> Tensor:
    """Return the revenue of the served `jobs`, less their `cost` and the penalty for `waiting` job-steps."""
    return jobs.double() * params.job_revenue - cost - waiting * params.wait_penalty


def is_broke(params: Params[Any], budget: Tensor) -> Tensor:
    """Return where the budget is spent. Rounding can leave a trace of it, as in 1 - 10 x 0.1, which buys nothing."""
    return budget - BUDGET_EPSILON * params.gpu_price <= 0


def cost_unit(params: Params[float]) -> float:
    """Return a typical amount of money in one step, to scale rewards by."""
    return params.gpu_price or params.wait_penalty or params.job_revenue or 1.0
