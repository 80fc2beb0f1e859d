"""On-demand supply: replicas are bought one at a time, and are always available."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Params, Value
from gpusim.sim.supply import Fleet, Supply
from gpusim.sim.supply.prices import Bill, itemised_bill
from gpusim.sim.tensors import delay_line
from gpusim.workloads.demand import EpisodeStart


class OnDemandState(NamedTuple):
    active_gpus: Tensor  # int32 [*B] GPUs that are starting or ready
    ready_within: Tensor | None  # int32 [rows, *B] GPUs ready within 0, 1, ... steps, or None for 0
    failed: Tensor | None = None  # int32 [*B] as in `Fleet`


class OnDemand(Supply):
    """Each replica is billed from the moment that it is requested. A reservation changes only the price."""

    def init(self, params: Params, load: Value, clusters: Tensor, start: EpisodeStart) -> OnDemandState:
        gpus = self._initial(load, clusters)
        line = delay_line(gpus, self.longest_start) if self.replica_start else None
        return OnDemandState(gpus, line, torch.zeros_like(gpus) if self.can_fail else None)

    def provision(
        self,
        params: Params,
        state: OnDemandState,
        delta: Tensor,
        held: Tensor | None,
        budget: Tensor,
        shock: Tensor | None = None,
    ) -> OnDemandState:
        active = self._requested(params, state.active_gpus + delta, budget)
        failed = (
            self._failed(params, torch.minimum(self.measure(state).ready, active), shock) if self.can_fail else None
        )
        if state.ready_within is None:
            return OnDemandState(active, None, failed)
        ready_within = self._advanced(params, state.ready_within, active, failed, shock)
        if held is not None:  # A released GPU that still runs work is taken back with no cold start.
            ready_within = torch.maximum(ready_within, torch.minimum(held, active))
        return OnDemandState(active, ready_within, failed)

    def measure(self, state: OnDemandState) -> Fleet:
        if state.ready_within is None:
            return Fleet(state.active_gpus, state.active_gpus, state.active_gpus, failed=state.failed)
        return Fleet(state.active_gpus, state.ready_within[0], state.ready_within[1], failed=state.failed)

    def bill(self, params: Params, state: OnDemandState, draining: Tensor | None) -> Bill:
        gpus = state.active_gpus if draining is None else state.active_gpus + draining
        if not self.itemises:
            return Bill(gpus, gpus.double() * params.gpu_price)
        return itemised_bill(params, self.replica_gpus, gpus.double() * self.replica_gpus)
