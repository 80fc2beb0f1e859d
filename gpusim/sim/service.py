"""`Service`: how ready GPUs work through the queue. Each kind is one module of `gpusim.sim.services`."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.sim.delays import Delay
from gpusim.sim.params import Params, Value
from gpusim.sim.supply import Fleet
from gpusim.workloads.demand import Arrivals, EpisodeStart

Observation = Mapping[str, Tensor]
# What reaches a controller through its monitoring, and so comes late. It knows its own replicas at once.
METRICS = ("incoming_jobs", "queue_size", "waiting_slots", "busy_slots")


class Served(NamedTuple):
    """What one step did. Each is [*B]."""

    jobs: Tensor  # that left the queue to be served
    waiting: Tensor  # float64 job-steps of waiting that the penalty is charged on
    # The next three give the waits. They share a unit of the service's choice, such as jobs or slot-steps.
    done: Tensor
    backlog: Tensor  # left at the end of the step
    capacity: Tensor  # that could have been done
    draining: Tensor | None = None  # released GPUs that still ran work
    dropped: Tensor | None = None  # jobs refused by a full queue
    delay: Delay | None = None  # the wait within the step, beyond that of the backlog
    work: Tensor | None = None  # slot-steps of offered work that were done; None: as many as the busy slots
    latency: Any = None  # tensors for `TokenScoring.histories` or `SpanScoring.setbacks`


class Service(Protocol):
    """Pure functions over a state of its own: a tree of tensors, with the cluster axes `B` last.

    Subclass it to inherit the defaults, which are those of a fleet that opens idle and runs without end.
    """

    slots: int  # jobs that one GPU runs at once
    job_work: float  # slot-steps that the mean job needs
    waiting_work: float  # GPU-steps that each waiting slot needs beyond what `load` counts
    state_bytes: int = 0  # for each cluster, beyond a few numbers
    scales_capacity: bool = False  # whether `serve` heeds `params.capacity` and `params.slowdown`
    differentiable: bool = False  # whether the reward has a useful gradient in the fleet's size
    metrics: tuple[str, ...] = METRICS  # those, and then any more that it measures
    lightest_target: float = 0.15  # the least share of a replica's slots that is worth scaling to

    def init(self, load: Value, gpus: Tensor, start: EpisodeStart) -> Any:
        """The state at the start of an episode, with `gpus` [*B] ready for the opening `load`."""

    def serve(
        self, params: Params, state: Any, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[Any, Served]:
        """One step. `arrivals` broadcast against [*B]."""

    def measure(self, params: Params, state: Any, fleet: Fleet) -> dict[str, Tensor]:
        """The service's keys of the observation: at least `queue_size` and `busy_slots`."""

    def load(self, obs: Observation) -> Tensor:
        """The GPUs that the measured load asks for."""

    def opening(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        """The load in GPUs that an episode opens with, and the arrivals that its first observation shows."""
        return 0.0, 0

    def weakened(self, params: Params, share: float) -> Params:
        """Of a fleet that has lost this share of its capacity. Only for a service that `scales_capacity`."""
        return params._replace(capacity=1 - share)

    def share_of_slots(self, utilisation: float) -> float:
        """That is in use while a replica serves this share of the most that it can."""
        return utilisation

    def steady_gauges(self, requests: float) -> dict[str, Tensor]:
        """Its own metrics, of one replica that has held this many requests for long."""
        return {}

    def held_gpus(self, state: Any) -> Tensor | None:
        """GPUs that stay up whatever is requested, because they run work that cannot stop."""
        return None

    def terminated(self, params: Params, steps_left: Tensor, budget: Tensor) -> Tensor | None:
        """Where the episode has ended for good. None if it never does, so that the horizon is a time-out."""
        return None


def require_observation(obs: object) -> None:
    if isinstance(obs, Tensor) or not hasattr(obs, "keys"):
        raise GpusimError("a policy takes the whole observation; pass the TensorDict that the env returned")


def ready_gpus(obs: Observation) -> Tensor:
    """An observation may leave this key out when all requested GPUs are always ready."""
    return obs.get("ready_gpus", obs["active_gpus"])


def waiting_slots(obs: Observation) -> Tensor:
    """An observation may leave this key out when every job takes one slot."""
    return obs.get("waiting_slots", obs["queue_size"])


def zero_counts(gpus: Tensor) -> Tensor:
    return torch.zeros_like(gpus, dtype=torch.int32)
