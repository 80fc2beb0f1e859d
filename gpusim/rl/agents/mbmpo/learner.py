"""The MB-MPO learner, which collects real episodes, fits the models, and meta-trains the policy in them."""

import torch
from torch import Tensor

from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.gaussian import GaussianLearner, collect_episodes, log_probability, standard_advantages
from gpusim.rl.agents.learner import RUN, learning_rate_share
from gpusim.rl.agents.mbmpo.meta import Samples, Weights, adapt, distribution, outer_loss
from gpusim.rl.agents.mbmpo.world import World
from gpusim.rl.exploration import WarmUpSampling, normal_around
from gpusim.settings.agent import MBMPOSettings


class MBMPOLearner(GaussianLearner):
    def __init__(self, task: AgentEnv, settings: MBMPOSettings) -> None:
        super().__init__(task, settings)
        self.settings, self.world = settings, World(task, settings, self._generator)
        self._trained.append(self.world)
        self._sample = WarmUpSampling(random_timesteps=round(settings.random_share * RUN), generator=self._generator)
        self._model_error = torch.zeros((), device=task.device)

    def advance(self, progress: float) -> int:
        """Do one iteration, and return the number of real transitions. Imagined ones do not count."""
        settings = self.settings

        def act(features: Tensor) -> Tensor:
            mean, log_stddev = self.gaussian(features)
            return self._sample(mean, log_stddev.exp(), timestep=round(progress * RUN))

        episodes = collect_episodes(self.task, act)
        self._model_error = self.world.learn(episodes)
        self.optimiser.scale_rate(learning_rate_share(settings, progress))
        for _ in range(settings.repeats):
            first, second = self.imagine_both()
            for _ in range(settings.outer_steps):
                loss = outer_loss(self.gaussian, first, second, settings.inner_learning_rate, settings.clip)
                self.optimiser.minimise(loss)
            self._loss = loss.detach()
        return episodes.dones.numel()

    @torch.no_grad()
    def imagine_both(self) -> tuple[Samples, Samples]:
        """Imagine one batch under the policy, and a second under each task's adaptation to the first."""
        same = {name: each.expand(self.settings.tasks, *each.shape) for name, each in self.gaussian.named_parameters()}
        first = self._imagine(same)
        return first, self._imagine(adapt(self.gaussian, first, self.settings.inner_learning_rate))

    def _imagine(self, weights: Weights) -> Samples:
        def act(features: Tensor) -> Tensor:
            mean, log_stddev = distribution(self.gaussian, weights, features)
            return normal_around(mean, log_stddev.exp(), self._generator)

        settings = self.settings
        features, actions, rewards, dones = self.world.imagine(act, settings.tasks, settings.episodes_per_task)
        advantages = standard_advantages(features, rewards, dones, self.task.discount, settings.gae_lambda)
        features, actions = features.flatten(1, 2), actions.flatten(1, 2)
        log_probs = log_probability(actions, *distribution(self.gaussian, weights, features))
        return Samples(features, actions, log_probs, advantages.flatten(1, 2))

    def metrics(self) -> dict[str, Tensor]:
        return super().metrics() | {"model_error": self._model_error}
