"""The constants of the dynamics, in steps."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from gpusim.sim.service import Service
    from gpusim.sim.supply import Supply
    from gpusim.sim.view import AgentView

HOUR_S = 3600.0
NO_BUDGET = 1e18  # what an observation shows: rsl_rl refuses infinity, and float32 can square this
BUDGET_EPSILON = 1e-9  # of a GPU-step
Value = float | Tensor  # the same for all clusters, or float64 [clusters]


class Calendar(NamedTuple):
    """For rules that follow the clock."""

    start_s: float | None = None  # the Unix time at which the load begins, if it has dates
    steps: int = 1


class Params(NamedTuple):
    max_steps: Value  # in an episode
    initial_budget: Value  # infinite where there is none
    arrival_rate: Value  # mean jobs a step
    job_revenue: Value  # a job served
    gpu_price: Value  # a replica-step
    wait_penalty: Value  # a waiting job-step
    cold_start: Value  # steps of a replica's own start, to be rounded up

    step_s: float
    service: "Service"
    supply: "Supply"
    view: "AgentView"

    calendar: Calendar = Calendar()
    replica_gpus: int = 1  # multiplies the bill only: each "GPU" of the state is one replica
    metric_delay: int = 0  # steps: the age of the measurements that a policy sees
    reserved_gpus: Value = 0.0  # real GPUs, and not replicas
    spot_share: Value = 0.0  # of the fleet above those
    # How the fleet departs from its settings, unknown to any policy. Margins and `check` vary these.
    capacity: Value = 1.0  # the share of a GPU's slots that serve
    slowdown: Value = 1.0  # on the duration of every request

    @property
    def has_budget(self) -> bool:
        return isinstance(self.initial_budget, Tensor) or self.initial_budget != math.inf

    @property
    def gpu_hours(self) -> float:
        """Of one replica in one step."""
        return self.replica_gpus * self.step_s / HOUR_S

    @property
    def working_bytes(self) -> int:
        """Roughly what one cluster needs during a step."""
        return 256 + 16 * self.supply.rows + 64 * self.metric_delay + self.service.state_bytes

    def per_cluster(self) -> dict[str, Tensor]:
        """The parameters that differ by cluster."""
        return {name: value for name, value in zip(self._fields, self, strict=True) if isinstance(value, Tensor)}

    def with_values(self, values: dict[str, Tensor]) -> "Params":
        return self._replace(**values) if values else self  # type: ignore[arg-type]


def money_left(params: Params, budget: Tensor) -> Tensor:
    """Rounding can leave a trace of a spent budget, as in 1 - 10 x 0.1, which must not buy another step."""
    return budget - BUDGET_EPSILON * params.gpu_price


def typical(value: Value) -> float:
    """One number to stand for a parameter. It reads from the device, so it is for set-up only."""
    return float(value.mean()) if isinstance(value, Tensor) else value


def as_float32(value: Value) -> Value:
    return value.float() if isinstance(value, Tensor) else value


def clamp(values: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    """`Tensor.clamp` with a slope of 1 on a bound, where whole GPUs often are. Torch's own differs between releases."""
    clamped = values.clamp(low, high)
    return torch.where(clamped == values, values, clamped) if values.requires_grad else clamped


def cost_unit(params: Params) -> float:
    """A typical amount of money in one step, to scale rewards by."""
    return typical(params.gpu_price) or typical(params.wait_penalty) or typical(params.job_revenue) or 1.0


def full_like(clusters: Tensor, value: Value, dtype: torch.dtype = torch.float64) -> Tensor:
    """`value` for each cluster."""
    if isinstance(value, Tensor):
        return (torch.zeros_like(clusters, dtype=value.dtype) + value).to(dtype)
    return torch.full_like(clusters, value, dtype=dtype)
