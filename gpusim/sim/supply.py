"""`Supply`: from the GPUs that a policy asks for to those that serve, and to the bill."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gpusim.sim.params import Params, Value, clamp, full_like, money_left

OPENING_UTILISATION = 0.8


class Fleet(NamedTuple):
    requested: Tensor  # int32 [*B] GPUs that are starting or ready
    ready: Tensor  # int32 [*B] GPUs that take new work
    next_ready: Tensor  # int32 [*B] GPUs that will in the next step, unless they are released


class Bill(NamedTuple):
    gpus: Tensor  # [*B] starting + ready + draining
    cost: Tensor  # float64 [*B] for this step


class Supply(Protocol):
    """Its state is a tree of tensors of its own, with the cluster axes `B` last."""

    @property
    def cold_start(self) -> int:
        """Steps from asking for a GPU until it serves, at most."""

    @property
    def min_gpus(self) -> int: ...

    @property
    def max_gpus(self) -> int: ...

    def init(self, load: Value, clusters: Tensor) -> Any:
        """A ready fleet for the opening `load`, in GPUs. `clusters` gives the batch shape and the device."""

    def opening_with(self, gpus: int) -> "Supply":
        """The same supply, with this many GPUs ready at the start whatever the load."""

    def provision(self, params: Params, state: Any, delta: Tensor, held: Tensor | None, budget: Tensor) -> Any:
        """Change the requested GPUs by `delta`, and move starting ones a step closer. `held` GPUs still run work."""

    def measure(self, state: Any) -> Fleet: ...

    def bill(self, params: Params, state: Any, draining: Tensor | None) -> Bill:
        """`draining` GPUs were released, but ran work during this step."""


class OnDemandState(NamedTuple):
    active_gpus: Tensor  # int32 [*B] starting + ready
    ready_within: Tensor | None  # int32 [cold_start + 1, *B] GPUs ready within 0, 1, ... steps; None: no cold start


@dataclass(frozen=True)
class OnDemand:
    """Any number of GPUs within the limits, at one price, each billed from the moment that it is requested."""

    cold_start: int = 0
    min_gpus: int = 0
    max_gpus: int = 2**24
    initial_gpus: int | None = None  # None: enough for the opening load
    stops_when_broke: bool = False  # a spent budget releases every GPU

    def init(self, load: Value, clusters: Tensor) -> OnDemandState:
        if self.initial_gpus is None:
            wanted = (full_like(clusters, load) / OPENING_UTILISATION).ceil().clamp_min(1)
            gpus = wanted.clamp(self.min_gpus, self.max_gpus).int()
        else:
            gpus = full_like(clusters, min(max(self.initial_gpus, self.min_gpus), self.max_gpus), torch.int32)
        return OnDemandState(gpus, gpus.expand(self.cold_start + 1, *gpus.shape).clone() if self.cold_start else None)

    def opening_with(self, gpus: int) -> "OnDemand":
        return replace(self, initial_gpus=gpus)

    def provision(
        self, params: Params, state: OnDemandState, delta: Tensor, held: Tensor | None, budget: Tensor
    ) -> OnDemandState:
        active = clamp(state.active_gpus + delta, self.min_gpus, self.max_gpus)
        if self.stops_when_broke:
            active = torch.where(money_left(params, budget) <= 0, 0, active)
        if state.ready_within is None:
            return OnDemandState(active, None)
        # Capping every row cancels the newest starting GPUs first, and ready ones only after all of those.
        ready_within = torch.cat([torch.minimum(state.ready_within[1:], active), active[None]])
        if isinstance(params.cold_start, Tensor):  # a cluster with a shorter one skips the last rows
            steps_ahead = torch.ones_like(ready_within).cumsum(0) - 1
            ready_within = torch.where(steps_ahead >= params.cold_start, active, ready_within)
        if held is not None:  # a released GPU that still runs work is taken back with no cold start
            ready_within = torch.maximum(ready_within, torch.minimum(held, active))
        return OnDemandState(active, ready_within)

    def measure(self, state: OnDemandState) -> Fleet:
        if state.ready_within is None:
            return Fleet(state.active_gpus, state.active_gpus, state.active_gpus)
        return Fleet(state.active_gpus, state.ready_within[0], state.ready_within[1])

    def bill(self, params: Params, state: OnDemandState, draining: Tensor | None) -> Bill:
        gpus = state.active_gpus if draining is None else state.active_gpus + draining
        return Bill(gpus, gpus.double() * params.gpu_price)
