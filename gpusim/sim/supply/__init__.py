"""`Supply`: from the GPUs that a policy asks for to those that serve, and to the bill."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gpusim.sim.params import Params, Value
from gpusim.sim.supply.prices import Bill, Prices
from gpusim.workloads.demand import EpisodeStart


class Fleet(NamedTuple):
    """Each int32 [*B]."""

    requested: Tensor  # GPUs that are starting or ready, or that wait for spot capacity
    ready: Tensor  # GPUs that take new work
    next_ready: Tensor  # GPUs that will in the next step, unless they are released
    # None where no GPU can be lost.
    lost: Tensor | None = None  # ready GPUs that were taken away at the start of this step, with the work on them
    usable: Tensor | None = None  # ready GPUs, and released ones on which work may go on


class Supply(Protocol):
    """Its state is a tree of tensors of its own, with the cluster axes `B` last."""

    @property
    def cold_start(self) -> int:
        """Steps from asking for a GPU until it serves, at most."""

    @property
    def min_gpus(self) -> int: ...

    @property
    def max_gpus(self) -> int: ...

    @property
    def prices(self) -> Prices | None:
        """None: every GPU is on demand."""

    @property
    def node(self) -> "Node": ...

    @property
    def observed(self) -> tuple[str, ...]:
        """The keys that `observe` gives."""

    @property
    def rows(self) -> int:
        """Roughly how many numbers its state has for each cluster."""

    def init(self, params: Params, load: Value, clusters: Tensor, start: EpisodeStart) -> Any:
        """A ready fleet for the opening `load`, in GPUs. `clusters` gives the batch shape and the device."""

    def opening_with(self, gpus: int) -> "Supply":
        """The same supply, with this many GPUs ready at the start whatever the load."""

    def on(self, device: torch.device) -> "Supply": ...

    def provision(self, params: Params, state: Any, delta: Tensor, held: Tensor | None, budget: Tensor) -> Any:
        """Change the requested GPUs by `delta`, and move starting ones a step closer. `held` GPUs still run work."""

    def measure(self, state: Any) -> Fleet: ...

    def observe(self, params: Params, state: Any) -> dict[str, Tensor]:
        """What a controller could see of how its GPUs are bought. It cannot see the market."""

    def bill(self, params: Params, state: Any, draining: Tensor | None) -> Bill:
        """`draining` GPUs were released, but ran work during this step."""


class Node(NamedTuple):
    """What is billed whole. Where a replica spans several machines, they count as one node."""

    gpus: int = 1
    replicas: int = 1
    start_s: float = 0.0
