"""The base of every agent that learns from a replay buffer."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.buffer import ReplayBuffer
from gpusim.runtime import Runtime
from gpusim.settings.agent import OffPolicySettings


class Spaces(NamedTuple):
    """The members of an `AgentEnv` that an agent reads. This stands in for the env where there is none."""

    num_features: int
    levels: int  # the number of evenly spaced actions that a discrete agent chooses among
    runtime: Runtime
    seed: int


class Batch(NamedTuple):
    """The transitions of one update, whose target is `returns + discounts * value(next_features)`."""

    features: Tensor  # [B, F] features before the action
    actions: Tensor  # [B, 1] actions in [-1, 1]
    returns: Tensor  # [B, 1] discounted rewards of up to n steps
    next_features: Tensor  # [B, F] features after those steps
    discounts: Tensor  # [B, 1] discount of the next value, which is 0 after a terminal step
    weights: Tensor | None = None  # [B, 1] importance weights; None under uniform sampling

    def mean(self, losses: Tensor) -> Tensor:
        """Return the mean of `losses` [..., B, 1], weighted by the importance weights."""
        return (losses if self.weights is None else losses * self.weights).mean()


class OffPolicyAgent(nn.Module, ABC):
    """An agent's networks and their update. A subclass sets `actor`, and implements `explore` and `update`.

    `state_dict` holds the modules, the optimisers that are attributes, the count of updates and the random stream.
    """

    actor: nn.Module  # a module from features [B, F] to greedy actions [B, 1] in [-1, 1]

    def __init__(self, env: AgentEnv | Spaces, settings: OffPolicySettings) -> None:
        super().__init__()
        self.settings, self.runtime = settings, env.runtime
        self.generator = env.runtime.generator(env.seed, "agent")
        self.updates = 0

    @property
    def deployed(self) -> nn.Module:
        """Return the actor that is scored and saved."""
        return self.actor

    @abstractmethod
    def explore(self, features: Tensor, progress: float) -> Tensor:
        """Return the actions [N, 1] to collect with, for features [N, F], at `progress` from 0 to 1."""

    @abstractmethod
    def update(self, batch: Batch) -> Tensor:
        """Take one gradient step, and return the TD errors [B, 1], which are logged and set the priorities."""

    def follow_schedules(self, progress: float) -> None:
        """Follow the share of the run that is done. The learner calls this before each round of updates."""

    def imitate(self, features: Tensor, actions: Tensor) -> None:
        """Take one step towards demonstrated actions, during a warm start or offline learning."""

    def metrics(self) -> dict[str, Tensor]:
        """Return the scalars to log besides the loss."""
        return {}

    def learn_from(self, buffer: ReplayBuffer, discount: float, updates: int, n_steps: int) -> Tensor:
        """Make `updates` updates, and return the last TD errors. All batches are sampled at once, which is faster."""
        drawn = buffer.sample_td(self.settings.batch_size * updates, discount, n_steps)
        obs, actions, returns, next_obs, discounts = drawn
        fields, td_errors = [obs["policy"], actions, returns, next_obs["policy"], discounts], []
        if (weights := buffer.importance_weights) is not None:
            fields.append(weights)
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
