"""Between GPU deltas, which the env speaks, and actions in [-1, 1], in which agents learn."""

import math
from dataclasses import dataclass

from torch import Tensor

from gpusim.sim.observation import Observation, margin_gpus, queue_gpus
from gpusim.sim.params import Params, typical

MAX_LEVELS = 45


@dataclass(frozen=True)
class Codec:
    """An action is an offset from an anchor: the fleet size that a plain rule would choose.

    Action 0 is therefore already a fair policy, and the same action means much the same at any load.
    """

    classic: bool
    reach: float  # classic: in standard deviations of a step's arrivals; fleets: in margins
    levels: int  # how many evenly spaced actions a discrete agent chooses among
    slots: int
    min_gpus: int
    max_gpus: int
    queue_gpus: float

    @classmethod
    def of(cls, params: Params, reach: float = 1.0) -> "Codec":
        reach *= 4.0 if params.is_classic else 1.5
        levels = 25
        if params.is_classic:
            levels = min(2 * math.ceil(reach * math.sqrt(max(typical(params.arrival_rate), 1))) + 1, MAX_LEVELS)
        return cls(params.is_classic, reach, levels, params.slots, params.min_gpus, params.max_gpus, queue_gpus(params))

    def wanted_gpus(self, obs: Observation, actions: Tensor) -> Tensor:
        """actions [*B, 1] -> the fleet size [*B], not yet rounded."""
        anchor, span = self._anchor_and_span(obs)
        return (anchor + actions[..., 0].clamp(-1, 1) * span).clamp(self.min_gpus, self.max_gpus)

    def decode(self, obs: Observation, actions: Tensor) -> Tensor:
        """actions [*B, 1] -> deltas [*B]. They stay floats, so that a NaN reaches the env's flag."""
        return self.wanted_gpus(obs, actions).round() - obs["active_gpus"]

    def encode(self, obs: Observation, deltas: Tensor) -> Tensor:
        """deltas [*B] -> actions [*B, 1], which lie outside [-1, 1] where a delta is beyond reach."""
        anchor, span = self._anchor_and_span(obs)
        wanted = (obs["active_gpus"] + deltas.round()).clamp(self.min_gpus, self.max_gpus)
        return ((wanted - anchor) / span).float()[..., None]

    def _anchor_and_span(self, obs: Observation) -> tuple[Tensor, Tensor]:
        if self.classic:
            rate = obs["expected_jobs"]
            span = (self.reach * rate.clamp_min(1).sqrt()).ceil()
            return (obs["queue_size"] + rate.round()) / self.slots, span / self.slots
        load = obs["load_averages"][..., 0]
        margin = margin_gpus(load)
        return load + 0.5 * margin + obs["waiting_slots"].float() * self.queue_gpus, self.reach * margin
