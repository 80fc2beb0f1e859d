"""Single replicas that are always to be had."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gpusim.sim.params import Params, Value, clamp, full_like, money_left
from gpusim.sim.supply import Fleet, Node
from gpusim.sim.supply.prices import Bill, Prices, priced
from gpusim.workloads.demand import EpisodeStart

OPENING_UTILISATION = 0.8


@dataclass(frozen=True, eq=False)
class Limits:
    """What every supply shares: how many replicas may be asked for."""

    min_gpus: int = 0
    max_gpus: int = 2**24
    initial_gpus: int | None = None  # None: enough for the opening load
    stops_when_broke: bool = False  # a spent budget releases every GPU
    prices: Prices | None = None
    node: Node = Node()  # noqa: RUF009

    @property
    def observed(self) -> tuple[str, ...]:
        return ("reserved_gpus",) * (self.prices is not None and self.prices.reserved is not None)

    def opening_with(self, gpus: int) -> Self:
        return replace(self, initial_gpus=gpus)

    def _opening(self, load: Value, clusters: Tensor) -> Tensor:
        if self.initial_gpus is not None:
            return full_like(clusters, min(max(self.initial_gpus, self.min_gpus), self.max_gpus), torch.int32)
        wanted = (full_like(clusters, load) / OPENING_UTILISATION).ceil().clamp_min(1)
        return wanted.clamp(self.min_gpus, self.max_gpus).int()

    def _requested(self, params: Params, wanted: Tensor, budget: Tensor) -> Tensor:
        active = clamp(wanted, self.min_gpus, self.max_gpus)
        return torch.where(money_left(params, budget) <= 0, 0, active) if self.stops_when_broke else active

    def _reservation(self, params: Params, like: Tensor) -> dict[str, Tensor]:
        is_bought = "reserved_gpus" in self.observed
        return {"reserved_gpus": full_like(like, params.reserved_gpus / params.replica_gpus)} if is_bought else {}


class OnDemandState(NamedTuple):
    active_gpus: Tensor  # int32 [*B] starting + ready
    ready_within: Tensor | None  # int32 [cold_start + 1, *B] GPUs ready within 0, 1, ... steps; None: no cold start


@dataclass(frozen=True, eq=False)
class OnDemand(Limits):
    """Each is billed from the moment that it is requested. A reservation only changes the price."""

    cold_start: int = 0

    @property
    def rows(self) -> int:
        return self.cold_start

    def init(self, params: Params, load: Value, clusters: Tensor, start: EpisodeStart) -> OnDemandState:
        gpus = self._opening(load, clusters)
        return OnDemandState(gpus, all_ready(gpus, self.cold_start) if self.cold_start else None)

    def on(self, device: torch.device) -> Self:
        return self

    def provision(
        self, params: Params, state: OnDemandState, delta: Tensor, held: Tensor | None, budget: Tensor
    ) -> OnDemandState:
        active = self._requested(params, state.active_gpus + delta, budget)
        if state.ready_within is None:
            return OnDemandState(active, None)
        ready_within = a_step_closer(state.ready_within, active, params.cold_start)
        if held is not None:  # a released GPU that still runs work is taken back with no cold start
            ready_within = torch.maximum(ready_within, torch.minimum(held, active))
        return OnDemandState(active, ready_within)

    def measure(self, state: OnDemandState) -> Fleet:
        if state.ready_within is None:
            return Fleet(state.active_gpus, state.active_gpus, state.active_gpus)
        return Fleet(state.active_gpus, state.ready_within[0], state.ready_within[1])

    def observe(self, params: Params, state: OnDemandState) -> dict[str, Tensor]:
        return self._reservation(params, state.active_gpus)

    def bill(self, params: Params, state: OnDemandState, draining: Tensor | None) -> Bill:
        gpus = state.active_gpus if draining is None else state.active_gpus + draining
        if self.prices is None:
            return Bill(gpus, gpus.double() * params.gpu_price)
        return priced(params, self.prices, gpus.double() * params.replica_gpus)


def all_ready(count: Tensor, steps: int) -> Tensor:
    return count.expand(steps + 1, *count.shape).clone()


def a_step_closer(ready_within: Tensor, wanted: Tensor, own_steps: Value = 0.0) -> Tensor:
    """Row k is how many are ready within k steps. `own_steps` matters only where it differs by cluster."""
    # Capping every row cancels the newest starting ones first, and ready ones only after all of those.
    ready_within = torch.cat([torch.minimum(ready_within[1:], wanted), wanted[None]])
    if isinstance(own_steps, Tensor):  # a cluster with a shorter start skips the last rows
        steps_ahead = torch.ones_like(ready_within).cumsum(0) - 1
        ready_within = torch.where(steps_ahead >= own_steps, wanted, ready_within)
    return ready_within
