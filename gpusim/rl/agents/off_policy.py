"""The base of every agent that learns from a replay buffer."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gpusim.rl.buffer import ReplayBuffer
from gpusim.runtime import Runtime
from gpusim.settings.agent import OffPolicySettings


class Spaces(Protocol):
    """What an agent needs to know of its env. An `AgentEnv` has all of it."""

    @property
    def num_features(self) -> int: ...

    @property
    def levels(self) -> int:
        """How many evenly spaced actions a discrete agent should choose among."""

    @property
    def runtime(self) -> Runtime: ...

    @property
    def seed(self) -> int: ...


class Batch(NamedTuple):
    """The target of an update is `returns + discounts * value(next_features)`."""

    features: Tensor  # [B, F]
    actions: Tensor  # [B, 1] in [-1, 1]
    returns: Tensor  # [B, 1]
    next_features: Tensor  # [B, F]
    discounts: Tensor  # [B, 1]
    weights: Tensor | None = None  # [B, 1] importance weights; None under uniform sampling

    def mean(self, losses: Tensor) -> Tensor:
        """Of losses [..., B, 1], with the importance weights."""
        return (losses if self.weights is None else losses * self.weights).mean()


class OffPolicyAgent(nn.Module, ABC):
    """Networks and their update. A subclass sets `actor`, and writes `explore` and `update`.

    `state_dict` holds all of it: modules, the optimisers that are attributes, the counter and the random stream.
    """

    actor: nn.Module  # features [B, F] -> greedy actions [B, 1] in [-1, 1]

    def __init__(self, env: Spaces, settings: OffPolicySettings) -> None:
        super().__init__()
        self.settings, self.runtime = settings, env.runtime
        self.generator = env.runtime.generator(env.seed, "agent")
        self.updates = 0

    @property
    def deployed(self) -> nn.Module:
        """The actor that is scored and saved."""
        return self.actor

    @abstractmethod
    def explore(self, features: Tensor, progress: float) -> Tensor:
        """features [N, F] -> actions [N, 1] to collect with, at `progress` from 0 to 1."""

    @abstractmethod
    def update(self, batch: Batch) -> Tensor:
        """One gradient step. Returns the TD errors [B, 1], which are logged and set the priorities."""

    def follow_schedules(self, progress: float) -> None:
        """Called before each round of updates."""

    def imitate(self, features: Tensor, actions: Tensor) -> None:
        """One step towards demonstrated actions, during a warm start."""

    def metrics(self) -> dict[str, Tensor]:
        """Scalars to log besides the loss."""
        return {}

    def learn_from(self, buffer: ReplayBuffer, discount: float, updates: int, n_steps: int) -> Tensor:
        """Returns the last TD errors. All the batches are sampled at once, which spreads the sampler's fixed cost."""
        obs, actions, returns, next_obs, discounts = buffer.sample_td(
            self.settings.batch_size * updates, discount, n_steps
        )
        weights, td_errors = buffer.importance_weights, []
        fields = [
            obs["policy"],
            actions,
            returns,
            next_obs["policy"],
            discounts,
            *([] if weights is None else [weights]),
        ]
        for batch in zip(*(field.chunk(updates) for field in fields), strict=True):
            td_errors.append(self.update(Batch(*batch)))
            self.updates += 1
        if weights is not None:
            buffer.update_priorities(torch.cat(td_errors))
        return td_errors[-1]

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.runtime.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.runtime.device)

    def get_extra_state(self) -> dict[str, Any]:
        optimisers = {name: each.state_dict() for name, each in self._torch_optimisers().items()}
        return {"generator": self.generator.get_state(), "updates": self.updates, "optimisers": optimisers}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"])
        self.updates = state["updates"]
        for name, each in self._torch_optimisers().items():
            each.load_state_dict(state["optimisers"][name])

    def _torch_optimisers(self) -> dict[str, torch.optim.Optimizer]:
        return {name: each for name, each in vars(self).items() if isinstance(each, torch.optim.Optimizer)}
