"""The static half of the dynamics: all that decides which operations a step makes."""

from dataclasses import dataclass

from gpusim.sim.params import HOUR_S
from gpusim.sim.service import Service
from gpusim.sim.supply import Supply
from gpusim.sim.view import AgentView


@dataclass(frozen=True)
class Model:
    """Equal models share compiled code. Prices, rates and durations are in `Params`."""

    service: Service
    supply: Supply
    view: AgentView
    step_s: float
    has_budget: bool
    metric_delay: int  # The measurements that a policy sees are at most this many steps old.

    @property
    def has_shocks(self) -> bool:
        return self.supply.start_sigma > 0 or self.supply.can_fail or self.service.samples_gauges

    @property
    def gpu_hours(self) -> float:
        """Return the GPU-hours that one replica uses in one step."""
        return self.supply.replica_gpus * self.step_s / HOUR_S

    @property
    def working_bytes(self) -> int:
        """Return roughly the memory that one cluster needs during a step."""
        return 256 + 16 * self.supply.rows + 64 * self.metric_delay + self.service.state_bytes
