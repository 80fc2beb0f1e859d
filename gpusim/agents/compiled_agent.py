"""What DQN, TD3 and SAC add to the off-policy base: compiled functions, a falling learning rate, and cloning."""

from collections.abc import Callable

from torch import Tensor

from gpusim.agents.forecasting import Forecaster
from gpusim.agents.learner import learning_rate_share
from gpusim.agents.off_policy import OffPolicyAgent, Spaces
from gpusim.networks import Adam
from gpusim.policy.learned import Actor
from gpusim.settings.agent import OffPolicySettings

CPU_SAVING_S, CUDA_SAVING_S = 2e-3, 1.5e-2  # in one iteration, by compiling. On a GPU, eager time is all overhead


class CompiledAgent(OffPolicyAgent):
    actor: Actor
    optimiser: Adam  # the actor's

    def __init__(self, env: Spaces, settings: OffPolicySettings) -> None:
        super().__init__(env, settings)
        self.forecaster: Forecaster | None = None
        self.act = self.compiled(self._act)

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """An agent's functions are compiled together or not at all, since they share most of the cost."""
        saving_s = CUDA_SAVING_S if self.runtime.device.type == "cuda" else CPU_SAVING_S
        return self.runtime.compile_fn(function, eager_s=saving_s)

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
