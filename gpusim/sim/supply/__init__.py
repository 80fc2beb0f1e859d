"""A `Supply` turns the GPUs that a policy asks for into those that serve, and into a bill."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gpusim.sim.params import Params, Value, is_broke
from gpusim.sim.shocks import failure_luck, start_luck
from gpusim.sim.supply.prices import Bill
from gpusim.sim.supply.starts import advance_starts, advance_varied_starts, start_range
from gpusim.sim.tensors import clamp, full_like
from gpusim.workloads.demand import EpisodeStart

INITIAL_UTILISATION = 0.8


class Fleet(NamedTuple):
    """The GPUs of each cluster in one step. Each count is int32 [*B]."""

    requested: Tensor  # GPUs that are starting or ready, or that wait for spot capacity
    ready: Tensor  # GPUs that take new work
    next_ready: Tensor  # GPUs that will take work in the next step, unless they are released
    # The next two are None where no GPU can be lost.
    lost: Tensor | None = None  # ready GPUs that were taken away at the start of this step, with the work on them
    usable: Tensor | None = None  # ready GPUs, and released ones on which work may go on
    # These ready GPUs failed at the start of this step, and start again. It is None where none can fail.
    failed: Tensor | None = None


class Node(NamedTuple):
    """A node is billed whole. Where a replica spans several machines, they count as one node."""

    gpus: int = 1
    replicas: int = 1
    start_s: float = 0.0


@dataclass(frozen=True, eq=False)
class Market:
    """The spot capacity in each step of the timeline."""

    available: Tensor  # int32 nodes
    unwarned: Tensor  # int32 nodes that will still be there when the notice has run out
    most_gpus: np.ndarray | None  # the available nodes' real GPUs on the host, or None if there is no limit


@dataclass(frozen=True, kw_only=True)
class Supply(ABC):
    """A supply's state is a tree of tensors, with the cluster axes `B` last. A "GPU" of the state is a replica."""

    min_gpus: int
    max_gpus: int
    initial_gpus: int | None  # None stands for enough GPUs for the initial load.
    replica_start: int  # The state has room for starts whose mean is this many steps.
    start_sigma: float = 0.0  # The logarithm of a start's length has this standard deviation.
    can_fail: bool = False
    replica_gpus: int = 1  # The real GPUs of a replica multiply the bill only.
    node: Node = Node()  # noqa: RUF009
    stops_when_broke: bool = False  # A spent budget releases every GPU.
    has_reservation: bool = False
    chooses_reservation: bool = False  # Each policy has a reservation of its own.
    market: Market | None = None  # None means that no spot is bought.

    @abstractmethod
    def init(self, params: Params, load: Value, clusters: Tensor, start: EpisodeStart) -> Any:
        """Return a ready fleet for the initial `load`, in GPUs. `clusters` gives the batch shape and the device."""

    @abstractmethod
    def provision(
        self,
        params: Params,
        state: Any,
        delta: Tensor,
        held: Tensor | None,
        budget: Tensor,
        shock: Tensor | None = None,
    ) -> Any:
        """Change the requested GPUs by `delta`, and move starting ones a step closer. `held` GPUs still run work."""

    @abstractmethod
    def measure(self, state: Any) -> Fleet: ...

    @abstractmethod
    def bill(self, params: Params, state: Any, draining: Tensor | None) -> Bill:
        """Return the bill of one step. `draining` GPUs were released, but ran work during it."""

    def observe(self, params: Params, state: Any) -> dict[str, Tensor]:
        """Return what a controller could see of how its GPUs are bought. It cannot see the market."""
        if not self.has_reservation:
            return {}
        return {"reserved_gpus": full_like(state.active_gpus, params.reserved_gpus / self.replica_gpus)}

    @property
    def observed(self) -> tuple[str, ...]:
        """Return the keys that `observe` gives."""
        return ("reserved_gpus",) * self.has_reservation

    @property
    def rows(self) -> int:
        """Return roughly how many numbers the state has for each cluster."""
        return self.longest_start

    @property
    def longest_start(self) -> int:
        """Return the most steps that a replica can take to start on a ready node."""
        return start_range(self.replica_start, self.start_sigma)[1]

    @property
    def itemises(self) -> bool:
        """Return whether a bill lists its `Purchases`. Otherwise every GPU is on demand."""
        return self.has_reservation

    @property
    def can_lose_gpus(self) -> bool:
        return self.market is not None

    def to(self, device: torch.device) -> Self:
        if (market := self.market) is None or market.available.device == device:
            return self
        return replace(self, market=Market(market.available.to(device), market.unwarned.to(device), market.most_gpus))

    def _initial(self, load: Value, clusters: Tensor) -> Tensor:
        if self.initial_gpus is not None:
            return full_like(clusters, min(max(self.initial_gpus, self.min_gpus), self.max_gpus), torch.int32)
        wanted = (full_like(clusters, load) / INITIAL_UTILISATION).ceil().clamp_min(1)
        return wanted.clamp(self.min_gpus, self.max_gpus).int()

    def _failed(self, params: Params, ready: Tensor, shock: Tensor | None) -> Tensor:
        assert shock is not None
        return (ready.detach() * params.failure_chance + failure_luck(shock)).floor().to(ready.dtype)

    def _advanced(
        self, params: Params, ready_within: Tensor, wanted: Tensor, failed: Tensor | None, shock: Tensor | None
    ) -> Tensor:
        """Return the line of starting replicas a step later. Those that have `failed` start again."""
        if failed is not None:
            ready_within = ready_within - failed.to(ready_within.dtype)
        if shock is None or not (self.start_sigma and self.replica_start):
            return advance_starts(ready_within, wanted, params.cold_start)
        mean = (
            torch.full_like(params.failure_chance, self.replica_start)
            if params.cold_start is None
            else params.cold_start
        )
        return advance_varied_starts(ready_within, wanted, mean, self.start_sigma, start_luck(shock))

    def _requested(self, params: Params, wanted: Tensor, budget: Tensor) -> Tensor:
        active = clamp(wanted, self.min_gpus, self.max_gpus)
        return torch.where(is_broke(params, budget), 0, active) if self.stops_when_broke else active
