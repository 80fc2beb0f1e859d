"""How the real fleet and its load may differ from the settings, unknown to any policy."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.sim.params import Params
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.demand import Arrivals


class Conditions(NamedTuple):
    """Factors on what the settings say. Each is a number, or has an entry for each draw or world."""

    load: Any = 1.0
    burstiness: Any = 1.0  # It multiplies the CV of drawn bursts.
    duration: Any = 1.0
    capacity: Any = 1.0
    cold_start: Any = 1.0
    metric_delay: Any = 1.0

    def arrival_factor(self, spec: EnvSpec) -> Tensor:
        return self._factors(spec)[0]

    def applied_to(self, params: Params, spec: EnvSpec) -> Params:
        """Return the fleet's numbers under these conditions. A delay varies only if `spec` has made room for that."""
        (arrivals, length), service = self._factors(spec), spec.model.service
        changed = {"arrival_rate": params.arrival_rate * arrivals, "slowdown": params.slowdown * length}
        for name in ("cold_start", "metric_delay"):
            if (steps := getattr(params, name)) is not None:
                changed[name] = (steps.ceil() * getattr(self, name)).round()
        params = params._replace(**changed)
        return service.with_capacity(params, self.capacity) if service.scales_capacity else params

    def _factors(self, spec: EnvSpec) -> tuple[Tensor, Tensor]:
        """Return the factors on the number of jobs and on their length."""
        if spec.model.service.scales_capacity:
            return self.load, self.duration
        work = self.load * self.duration / self.capacity
        # Long jobs come from a list, so more arrivals would run ahead in it, and into the test part.
        return (torch.ones_like(work), work) if spec.model.service.holds_gpus else (work, torch.ones_like(work))


def scaled(arrivals: Arrivals, factor: Tensor) -> Arrivals:
    """Return arrivals [steps, draws] times `factor` [draws], in whole jobs. This serves a load that has no rate."""
    so_far = (arrivals.jobs.cumsum(0) * factor + 0.5).floor()
    jobs = torch.diff(so_far, dim=0, prepend=torch.zeros_like(so_far[:1]))
    work = map_tensors(lambda each: each * (jobs / arrivals.jobs.clamp_min(1)), arrivals.work)
    return arrivals._replace(jobs=jobs.int(), work=work, offered=map_tensors(factor.mul, arrivals.offered))
