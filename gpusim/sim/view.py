"""What a kind of service gives to learning agents: features, an action anchor, a shaped reward and ONNX inputs."""

from collections.abc import Callable
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from gpusim.sim.params import Params
from gpusim.sim.service import Observation

# It takes an observation, its reward and the next observation, and gives the reward to learn from.
Shaping = Callable[[Observation, Tensor, Observation], Tensor]


class Anchor(Protocol):
    """The fleet size that a plain rule would choose. It is a dataclass of numbers, and is saved with a policy."""

    required_key: ClassVar[str]  # An observation without this key comes from another kind of env.

    def locate(self, obs: Observation, reach: float) -> tuple[Tensor, Tensor]:
        """Return that size [*B], and how many GPUs [*B] a full action moves away from it."""

    def load_and_queue(self, obs: Observation) -> Tensor:
        """Return the load and the queue in GPUs [*B, 2], for a policy that keeps a history."""

    def level(self, obs: Observation) -> Tensor:
        """Return the load in GPUs [*B] that the anchor expects, from which a policy's forecasts are measured."""


class AgentView(Protocol):
    """A view is a frozen dataclass. Subclass this to inherit the defaults, those of features with no memory."""

    feature_params: ClassVar[tuple[str, ...]]  # The features depend on these fields of `Params`.
    shows_duration: bool = False  # Durations differ by cluster, and so are observed as `duration_steps`.

    @property
    def onnx_inputs(self) -> list[str]: ...

    def features(self, params: Params, obs: Observation) -> list[Tensor]:
        """Return float32 columns [*B], each of order 1 at any fleet size."""

    def anchor(self, params: Params[float]) -> Anchor: ...

    def action_range(self, params: Params[float], reach: float) -> tuple[float, int]:
        """Return the anchor's own reach for this `agent.reach`, and the number of levels for a discrete agent."""

    def shaping(self, params: Params[float]) -> Shaping: ...

    def complete(self, params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add to logged measurements [steps, clusters] those that follow from them and from the settings."""

    def init_averages(self, params: Params, obs: Observation) -> Tensor | None:
        """Return the features' first memory, float32 [K, *B], which is observed as `load_averages`."""
        return None

    def update_averages(self, params: Params, averages: Tensor, obs: Observation) -> Tensor:
        return averages

    def from_onnx(self, params: Params, inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """Return the observation with its memory brought up to date, and whether each cluster's call is its first."""
        return inputs, inputs["time_step"] == 0

    def billed_gpus(self, obs: Observation) -> Tensor:
        """Return the replicas that the last step paid for, as far as an observation shows them."""
        return obs["active_gpus"]

    def penalised_jobs(self, obs: Observation) -> Tensor:
        """Return the jobs that the last step's penalty was charged on, as far as an observation shows them."""
        return obs["queue_size"]


def symlog(value: Tensor) -> Tensor:
    """Squash a value, linearly near 0 and logarithmically far from it, so that an outage stays in range."""
    return value.sign() * torch.log1p(value.abs())


def headroom_unit(load: Tensor) -> Tensor:
    """Return a margin in GPUs: a fifth of a large fleet, and about one GPU of a small one."""
    return 0.2 * load + 1
