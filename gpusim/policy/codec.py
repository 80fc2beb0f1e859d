"""Between GPU deltas, which the env speaks, and actions in [-1, 1], in which agents learn."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gpusim.sim.service import Observation
from gpusim.sim.services import kind_named
from gpusim.sim.spec import EnvSpec
from gpusim.sim.view import Anchor


@dataclass(frozen=True)
class Codec:
    """An action is an offset from an anchor: the fleet size that a plain rule would choose.

    Action 0 is therefore already a fair policy, and the same action means much the same at any load.
    """

    kind: str  # of service
    anchor: Anchor
    reach: float  # of a full action, in the anchor's own unit
    levels: int  # how many evenly spaced actions a discrete agent chooses among
    min_gpus: int
    max_gpus: int

    @classmethod
    def of(cls, spec: EnvSpec, reach: float = 1.0) -> "Codec":
        view, supply = spec.params.view, spec.params.supply
        return cls(spec.kind, view.anchor, *view.action_range(spec.params, reach), supply.min_gpus, supply.max_gpus)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Codec":
        fields: dict[str, Any] = saved | {"anchor": kind_named(saved["kind"]).anchor(**saved["anchor"])}
        return cls(**fields)

    def wanted_gpus(self, obs: Observation, actions: Tensor) -> Tensor:
        """actions [*B, 1] -> the fleet size [*B], not yet rounded."""
        anchor, span = self.anchor.locate(obs, self.reach)
        return (anchor + actions[..., 0].clamp(-1, 1) * span).clamp(self.min_gpus, self.max_gpus)

    def decode(self, obs: Observation, actions: Tensor) -> Tensor:
        """actions [*B, 1] -> deltas [*B]. They stay floats, so that a NaN reaches the env's flag."""
        return self.wanted_gpus(obs, actions).round() - obs["active_gpus"]

    def encode(self, obs: Observation, deltas: Tensor) -> Tensor:
        """deltas [*B] -> actions [*B, 1], which lie outside [-1, 1] where a delta is beyond reach."""
        anchor, span = self.anchor.locate(obs, self.reach)
        wanted = (obs["active_gpus"] + deltas.round()).clamp(self.min_gpus, self.max_gpus)
        return ((wanted - anchor) / span).float()[..., None]
