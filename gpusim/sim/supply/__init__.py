"""A `Supply` turns the GPUs that a policy asks for into those that serve, and into a bill."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gpusim.sim.params import Params, Value, is_broke
from gpusim.sim.supply.prices import Bill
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
    replica_start: int  # The state has room for a replica's start of this many steps.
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
    def provision(self, params: Params, state: Any, delta: Tensor, held: Tensor | None, budget: Tensor) -> Any:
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
        return self.replica_start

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

    def _requested(self, params: Params, wanted: Tensor, budget: Tensor) -> Tensor:
        active = clamp(wanted, self.min_gpus, self.max_gpus)
        return torch.where(is_broke(params, budget), 0, active) if self.stops_when_broke else active
