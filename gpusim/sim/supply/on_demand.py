"""On-demand supply: replicas are bought one at a time, and are always available."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Params, Value
from gpusim.sim.supply import Fleet, Supply
from gpusim.sim.supply.prices import Bill, itemised_bill
from gpusim.sim.tensors import delay_line, push
from gpusim.workloads.demand import EpisodeStart


class OnDemandState(NamedTuple):
    active_gpus: Tensor  # int32 [*B] GPUs that are starting or ready
    ready_within: Tensor | None  # int32 [replica_start + 1, *B] GPUs ready within 0, 1, ... steps, or None for 0


class OnDemand(Supply):
    """Each replica is billed from the moment that it is requested. A reservation changes only the price."""

    def init(self, params: Params, load: Value, clusters: Tensor, start: EpisodeStart) -> OnDemandState:
        gpus = self._initial(load, clusters)
        return OnDemandState(gpus, delay_line(gpus, self.replica_start) if self.replica_start else None)

    def provision(
        self, params: Params, state: OnDemandState, delta: Tensor, held: Tensor | None, budget: Tensor
    ) -> OnDemandState:
        active = self._requested(params, state.active_gpus + delta, budget)
        if state.ready_within is None:
            return OnDemandState(active, None)
        ready_within = advance_starts(state.ready_within, active, params.cold_start)
        if held is not None:  # A released GPU that still runs work is taken back with no cold start.
            ready_within = torch.maximum(ready_within, torch.minimum(held, active))
        return OnDemandState(active, ready_within)

    def measure(self, state: OnDemandState) -> Fleet:
        if state.ready_within is None:
            return Fleet(state.active_gpus, state.active_gpus, state.active_gpus)
        return Fleet(state.active_gpus, state.ready_within[0], state.ready_within[1])

    def bill(self, params: Params, state: OnDemandState, draining: Tensor | None) -> Bill:
        gpus = state.active_gpus if draining is None else state.active_gpus + draining
        if not self.itemises:
            return Bill(gpus, gpus.double() * params.gpu_price)
        return itemised_bill(params, self.replica_gpus, gpus.double() * self.replica_gpus)


def advance_starts(ready_within: Tensor, wanted: Tensor, cold_start: Tensor | None = None) -> Tensor:
    """Move starting GPUs a step closer, and order or cancel some. Row k counts those ready within k steps."""
    # Capping every row cancels the newest starting GPUs first, and ready ones only after all of those.
    return push(torch.minimum(ready_within[1:], wanted), wanted, cold_start)
