"""The base of DQN, TD3 and SAC, which adds compiled functions, a falling learning rate and behaviour cloning."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.forecasting import Forecaster
from gpusim.rl.agents.learner import learning_rate_share
from gpusim.rl.agents.off_policy import OffPolicyAgent, Spaces
from gpusim.rl.networks import Adam
from gpusim.rl.policy import Actor
from gpusim.settings.agent import OffPolicySettings

# Compiling saves this much in one iteration. On CUDA that is little, since a graph speeds up eager launches too.
CPU_SAVING_S, CUDA_SAVING_S = 2e-3, 5e-4


class CompiledAgent(OffPolicyAgent):
    actor: Actor
    optimiser: Adam  # the actor's optimiser
    exploration_level: Tensor  # epsilon or the noise's deviation, as a tensor so that a CUDA graph can follow it
    update_cycle = 1  # The kinds of update repeat after this many updates.
    num_privileged = 0  # The features end in this many columns that only the critics may see.

    def __init__(self, env: AgentEnv | Spaces, settings: OffPolicySettings) -> None:
        super().__init__(env, settings)
        self.forecaster: Forecaster | None = None
        self.register_buffer("exploration_level", torch.zeros((), device=env.runtime.device), persistent=False)
        self.act = self.compiled(self._act)

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Compile `function`. An agent's functions are compiled all or none, since they share most of the cost."""
        saving_s = CUDA_SAVING_S if self.runtime.device.type == "cuda" else CPU_SAVING_S
        return self.runtime.compile_fn(function, eager_s=saving_s, is_network=True)

    def visible(self, features: Tensor) -> Tensor:
        """Return the columns of the features that the actor may see."""
        return features[:, : -self.num_privileged] if self.num_privileged else features

    def explore(self, features: Tensor, progress: float) -> Tensor:
        if progress < self.settings.random_share:
            return self.uniform(len(features), 1) * 2 - 1
        self.schedule_exploration(progress)
        return self.explore_at_level(features)

    def schedule_exploration(self, progress: float) -> None:
        """Set `exploration_level` for this share of the run."""

    @abstractmethod
    def explore_at_level(self, features: Tensor) -> Tensor:
        """Return exploring actions at the current `exploration_level`. A CUDA graph can capture this."""

    def _act(self, features: Tensor, *noise: Tensor) -> Tensor:
        """Do the pure part of `explore`. Random numbers and schedules stay outside the compiled function."""
        return self.actor(self.visible(features))

    def follow_schedules(self, progress: float) -> None:
        for optimiser in self.optimisers:
            optimiser.scale_rate(learning_rate_share(self.settings, progress))

    def imitate(self, features: Tensor, actions: Tensor) -> None:
        weight = self.settings.cloning_weight if self.settings.offline else 1.0
        self.optimiser.minimise(weight * self.actor.cloning_loss(features, actions))

    def metrics(self) -> dict[str, Tensor]:
        return {"learning_rate": self.optimiser.learning_rate}

    @cached_property
    def optimisers(self) -> list[Adam]:
        return [module for module in self.modules() if isinstance(module, Adam)]
