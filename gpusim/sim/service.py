"""A `Service` says how ready GPUs work through the queue. Each kind is one folder of `gpusim.sim.services`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.sim.delays import Delay
from gpusim.sim.params import Params, Value
from gpusim.sim.supply import Fleet
from gpusim.workloads.demand import Arrivals, EpisodeStart

Observation = Mapping[str, Tensor]


class Served(NamedTuple):
    """What one step did. Each tensor is [*B]."""

    jobs: Tensor  # jobs that left the queue to be served
    waiting: Tensor  # float64 job-steps that the penalty is charged on
    # The waits follow from the next three. They share a unit of the service's choice, such as jobs or slot-steps.
    done: Tensor
    backlog: Tensor  # work that is left at the end of the step
    capacity: Tensor  # work that could have been done
    draining: Tensor | None = None  # released GPUs that still ran work
    dropped: Tensor | None = None  # jobs that were refused, killed with their replica, or cancelled for good
    delay: Delay | None = None  # the wait within the step, beyond that of the backlog
    work: Tensor | None = None  # slot-steps of offered work that were done, or None if they equal the busy slots
    latency: Any = None  # tensors for `Scoring.histories` or `SpanScoring.setbacks`
    queued: Tensor | None = None  # jobs in the queue, or None if they equal `waiting`
    counted: dict[str, Tensor] | None = None  # the step's part of each of `Service.counters`


@dataclass(frozen=True)
class Service(ABC):
    """Pure functions over a state of the service's own: a tree of tensors, with the cluster axes `B` last.

    Its fields shape the computation, and its numbers are in `Params.service`. The defaults describe a fleet that
    starts idle and runs without end.
    """

    slots: int  # One GPU runs this many jobs at once.
    # A gauge shows one moment, and not the mean over a step. `serve` then gets `Arrivals.noise`.
    samples_gauges: bool = field(default=False, kw_only=True)

    # These reach a controller through its monitoring, and so come late. It knows its own replicas at once.
    measurements: ClassVar[tuple[str, ...]] = ("incoming_jobs", "queue_size", "waiting_slots", "busy_slots")
    gauges: ClassVar[tuple[str, ...]] = ()  # These measurements are reported as means over the ready replicas.
    shares: ClassVar[dict[str, tuple[str, str]]] = {}  # Each of these metrics is the quotient of two counters.
    is_episodic: ClassVar[bool] = False  # The clock or the budget ends an episode for good.
    is_differentiable: ClassVar[bool] = False  # The reward has a useful gradient in the fleet's size.
    holds_gpus: ClassVar[bool] = False  # Running work cannot stop, so `held_gpus` stay up whatever is requested.
    scales_capacity: ClassVar[bool] = False  # `serve` heeds `Params.capacity` and `Params.slowdown`.
    slots_key: ClassVar[str | None] = "env.slots_per_gpu"  # This setting gives the slots, unless they are derived.
    duration_key: ClassVar[str] = "workload.duration_s"  # This setting says how long a request takes.
    slows_under_load: ClassVar[bool] = False  # Latency rises long before the slots are full.

    @abstractmethod
    def init(self, params: Params, load: Value, gpus: Tensor, start: EpisodeStart) -> Any:
        """Return the state at the start of an episode, with `gpus` [*B] ready for the initial `load`."""

    @abstractmethod
    def serve(
        self, params: Params, state: Any, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[Any, Served]:
        """Serve for one step. `arrivals` broadcast against [*B]."""

    @abstractmethod
    def measure(self, params: Params, state: Any, fleet: Fleet) -> dict[str, Tensor]:
        """Return the service's keys of the observation, which include `queue_size` and `busy_slots`."""

    @property
    def state_bytes(self) -> int:
        """Return the memory that one cluster needs, beyond a few numbers."""
        return 0

    @property
    def counters(self) -> tuple[str, ...]:
        """Return the counters of `shares` that this fleet keeps. The others are 0."""
        return ()

    @property
    def has_adjustable_slots(self) -> bool:
        """Return whether the slots are a setting that may be wrong, so that fits and stress cases vary them."""
        return self.scales_capacity and self.slots_key is not None

    def load(self, job_work: Value, obs: Observation) -> Tensor:
        """Return the GPUs that the measured load asks for, if the mean job needs `job_work` slot-steps."""
        return obs["incoming_jobs"] * (mean_work(job_work, obs) * (1 / self.slots))

    def waiting_work(self, job_work: Any) -> Any:
        """Return the GPU-steps that each waiting slot needs, beyond what `load` counts."""
        return job_work / self.slots

    def initial_load(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        """Return the load in GPUs at the start of an episode, and the arrivals that its first observation shows."""
        return 0.0, 0

    def held_gpus(self, state: Any) -> Tensor | None:
        return None

    def with_capacity(self, params: Params, share: Tensor) -> Params:
        """Return the numbers of a fleet that has only this share of its capacity. It needs `scales_capacity`."""
        return params._replace(capacity=params.capacity * share)

    def share_of_slots(self, params: Params[float], utilisation: float) -> float:
        """Return the share of slots in use when a replica runs at this share of its peak throughput."""
        return utilisation

    def lightest_target(self, params: Params[float]) -> float:
        """Return the least share of a replica's slots that is worth scaling to."""
        return 0.15

    def steady_gauges(self, params: Params[float], requests: float) -> dict[str, Tensor]:
        """Return the service's own measurements of one replica that has held this many requests for long."""
        return {}


def require_observation(obs: object) -> None:
    if isinstance(obs, Tensor) or not hasattr(obs, "keys"):
        raise GpusimError("a policy takes the whole observation; pass the TensorDict that the env returned")


def mean_work(job_work: Value, obs: Observation) -> Value:
    """Return the slot-steps of the mean job. An observation shows them where they differ by cluster."""
    return obs.get("duration_steps", job_work)


def ready_gpus(obs: Observation) -> Tensor:
    """Return the ready GPUs. An observation leaves them out when all requested GPUs are always ready."""
    return obs.get("ready_gpus", obs["active_gpus"])


def waiting_slots(obs: Observation) -> Tensor:
    """Return the slots that waiting jobs want. An observation leaves them out when every job takes one slot."""
    return obs.get("waiting_slots", obs["queue_size"])
