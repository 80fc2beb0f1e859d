"""What DQN, TD3 and SAC add to the off-policy base: compiled functions, a falling learning rate, and cloning."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from gpusim.rl.agents.forecasting import Forecaster
from gpusim.rl.agents.learner import learning_rate_share
from gpusim.rl.agents.off_policy import OffPolicyAgent, Spaces
from gpusim.rl.networks import Adam
from gpusim.rl.policy import Actor
from gpusim.settings.agent import OffPolicySettings

# What compiling saves in one iteration. On CUDA that is little, since a graph replays eager launches too.
CPU_SAVING_S, CUDA_SAVING_S = 2e-3, 5e-4


class CompiledAgent(OffPolicyAgent):
    actor: Actor
    optimiser: Adam  # the actor's
    exploration_level: Tensor  # A chance or a deviation. It is a tensor so that a CUDA graph can follow its schedule.
    update_cycle = 1  # The kinds of update repeat after this many.

    def __init__(self, env: Spaces, settings: OffPolicySettings) -> None:
        super().__init__(env, settings)
        self.forecaster: Forecaster | None = None
        self.register_buffer("exploration_level", torch.zeros((), device=env.runtime.device), persistent=False)
        self.act = self.compiled(self._act)

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """An agent's functions are compiled together or not at all, since they share most of the cost."""
        saving_s = CUDA_SAVING_S if self.runtime.device.type == "cuda" else CPU_SAVING_S
        return self.runtime.compile_fn(function, eager_s=saving_s, is_network=True)

    def explore(self, features: Tensor, progress: float) -> Tensor:
        self.schedule_exploration(progress)
        return self.explore_at_level(features)

    def schedule_exploration(self, progress: float) -> None:
        """Set `exploration_level`."""

    @abstractmethod
    def explore_at_level(self, features: Tensor) -> Tensor:
        """Explore as the agent does once learning has begun."""

    def _act(self, features: Tensor, *noise: Tensor) -> Tensor:
        """The pure part of `explore`. Its random numbers and schedules stay outside the compiled unit."""
        return self.actor(features)

    def follow_schedules(self, progress: float) -> None:
        for optimiser in self.optimisers():
            optimiser.scale_rate(learning_rate_share(self.settings, progress))

    def imitate(self, features: Tensor, actions: Tensor) -> None:
        self.optimiser.minimise(self.actor.cloning_loss(features, actions))

    def metrics(self) -> dict[str, Tensor]:
        return {"learning_rate": self.optimiser.learning_rate}

    def optimisers(self) -> list[Adam]:
        return [module for module in self.modules() if isinstance(module, Adam)]
