"""Convert between the GPU deltas that the env takes, and the actions in [-1, 1] in which agents learn."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gpusim.settings.env import MAX_GPUS
from gpusim.sim.service import Observation
from gpusim.sim.services import kind_named
from gpusim.sim.spec import EnvSpec
from gpusim.sim.tensors import clamp
from gpusim.sim.view import Anchor

MAX_LEVELS = 65


@dataclass(frozen=True)
class Codec:
    """An action is an offset from an anchor: the fleet size that a plain rule would choose.

    Action 0 is therefore already a fair policy, and the same action means much the same at any load.
    """

    kind: str  # the kind of service
    anchor: Anchor
    reach: float  # A full action moves this far, in the anchor's own unit.
    levels: int  # A discrete agent chooses among this many evenly spaced actions.
    min_gpus: int
    max_gpus: int
    sizes: tuple[int, int] | None = None  # Without the anchor, -1 and 1 stand for these fleet sizes.

    @classmethod
    def of(cls, spec: EnvSpec, reach: float = 1.0, is_anchored: bool = True) -> "Codec":
        view, least, most = spec.model.view, spec.model.supply.min_gpus, spec.model.supply.max_gpus
        anchor = view.anchor(spec.nominal)
        if is_anchored:
            return cls(spec.kind, anchor, *view.action_range(spec.nominal, reach), least, most)
        largest = max(least + 1, min(most, math.ceil(2 * spec.peak_load) + 4))
        return cls(spec.kind, anchor, reach, min(largest - least + 1, MAX_LEVELS), least, most, (least, largest))

    @property
    def reads_features(self) -> bool:
        return self.sizes is None and self.anchor.required_key == "load_averages"

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Codec":
        fields: dict[str, Any] = saved | {"anchor": kind_named(saved["kind"]).anchor(**saved["anchor"])}
        return cls(**fields)

    def fitted_to(self, spec: EnvSpec) -> "Codec":
        """Return the codec for another env. A network is scale-free, so only its own action range stays."""
        return replace(Codec.of(spec), reach=self.reach, levels=self.levels, sizes=self.sizes)

    def without_limits(self) -> "Codec":
        """Return a codec that leaves the fleet's limits to whichever env it acts in."""
        return replace(self, min_gpus=0, max_gpus=MAX_GPUS)

    def wanted_gpus(self, obs: Observation, actions: Tensor) -> Tensor:
        """Return the fleet size [*B] that `actions` [*B, 1] ask for, not yet rounded."""
        anchor, span = self._locate(obs)
        return clamp(anchor + clamp(actions[..., 0], -1, 1) * span, self.min_gpus, self.max_gpus)

    def decode(self, obs: Observation, actions: Tensor) -> Tensor:
        """Return the deltas [*B] of `actions` [*B, 1]. They stay floats, so that a NaN reaches the env's flag."""
        return self.wanted_gpus(obs, actions).round() - obs["active_gpus"]

    def encode(self, obs: Observation, deltas: Tensor) -> Tensor:
        """Return the actions [*B, 1] of `deltas` [*B], which lie outside [-1, 1] where a delta is beyond reach."""
        anchor, span = self._locate(obs)
        wanted = (obs["active_gpus"] + deltas.round()).clamp(self.min_gpus, self.max_gpus)
        return ((wanted - anchor) / span).float()[..., None]

    def _locate(self, obs: Observation) -> tuple[Tensor, Tensor] | tuple[float, float]:
        if self.sizes is None:
            return self.anchor.locate(obs, self.reach)
        return sum(self.sizes) / 2, (self.sizes[1] - self.sizes[0]) / 2
