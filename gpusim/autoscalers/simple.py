"""Rules with no memory. A setting is a number, or a tensor [candidates, 1] to try many at once."""

from dataclasses import dataclass

from torch import Tensor

from gpusim.sim.observation import Observation


@dataclass(frozen=True)
class Static:
    gpus: int | Tensor
    reads_features = False

    def __call__(self, obs: Observation) -> Tensor:
        return self.gpus - obs["active_gpus"]


@dataclass(frozen=True)
class QueueRule:
    """Enough GPUs for what is waiting, and a fixed number more."""

    extra_gpus: int | Tensor
    slots: int = 1
    reads_features = False

    def __call__(self, obs: Observation) -> Tensor:
        waiting = obs.get("waiting_slots", obs["queue_size"])
        if self.slots > 1 or waiting.is_floating_point():
            waiting = (waiting / self.slots).ceil()
        return waiting + self.extra_gpus - obs["active_gpus"]
