"""What a kind of service gives to learning agents: features, an action anchor, a shaped reward and ONNX inputs."""

from collections.abc import Callable
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from gpusim.sim.params import Params
from gpusim.sim.service import Observation

Shaping = Callable[[Observation, Tensor, Observation], Tensor]  # obs, reward, next obs -> the reward to learn from


class Anchor(Protocol):
    """The fleet size that a plain rule would choose. It is a dataclass of numbers, and is saved with a policy."""

    required_key: ClassVar[str]  # an observation without it comes from another kind of env

    def locate(self, obs: Observation, reach: float) -> tuple[Tensor, Tensor]:
        """-> that size, and how many GPUs a full action moves away from it. Each is [*B]."""

    def load_and_queue(self, obs: Observation) -> Tensor:
        """-> [*B, 2] in GPUs, for a policy that keeps a history."""


class AgentView(Protocol):
    feature_params: ClassVar[tuple[str, ...]]  # the parameters that features depend on

    @property
    def anchor(self) -> Anchor: ...

    def init_averages(self, obs: Observation) -> Tensor | None:
        """-> float32 [K, *B], observed as `load_averages`; or None if the features need no memory."""

    def update_averages(self, averages: Tensor, obs: Observation) -> Tensor: ...

    def features(self, params: Params, obs: Observation) -> list[Tensor]:
        """Each float32 [*B], of order 1 at any fleet size."""

    def action_range(self, params: Params, reach: float) -> tuple[float, int]:
        """From `agent.reach` to the anchor's own `reach`, and the number of levels for a discrete agent."""

    def shaping(self, params: Params) -> Shaping: ...

    def billed_gpus(self, obs: Observation) -> Tensor:
        """As far as an observation shows them."""

    def complete(self, params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add to logged measurements [steps, clusters] those that follow from them and from the settings."""

    def onnx_inputs(self, params: Params) -> list[str]: ...

    def from_onnx(self, inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """-> the observation, with its memory brought up to date, and whether this is each cluster's first call."""


def symlog(value: Tensor) -> Tensor:
    """Linear near 0 and logarithmic far from it, so that an outage stays in range."""
    return value.sign() * torch.log1p(value.abs())


def headroom_unit(load: Tensor) -> Tensor:
    """In GPUs: a fifth of a large fleet, and about one GPU of a small one."""
    return 0.2 * load + 1
