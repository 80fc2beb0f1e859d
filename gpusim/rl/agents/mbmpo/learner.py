"""Collect real episodes, fit the models, and meta-train in them."""

from typing import Any

import torch
from torch import Tensor, nn

from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.gaussian import GaussianPolicy, collect_episodes, log_probability, standard_advantages
from gpusim.rl.agents.learner import RUN, learning_rate_share
from gpusim.rl.agents.mbmpo.meta import Samples, Weights, adapt, distribution, outer_loss
from gpusim.rl.agents.mbmpo.world import World
from gpusim.rl.exploration import WarmUpSampling, normal_around
from gpusim.rl.networks import Adam
from gpusim.settings.agent import MBMPOSettings


class MBMPOLearner:
    def __init__(self, task: AgentEnv, settings: MBMPOSettings) -> None:
        self.task, self.settings, self.gaussian = task, settings, GaussianPolicy(task, settings)
        self.optimiser = Adam(self.gaussian.parameters(), settings.learning_rate)
        self.policy = task.policy(self.gaussian.actor)
        self._generator = task.runtime.generator(task.seed, "agent")
        self.world = World(task, settings, self._generator)
        self._sample = WarmUpSampling(random_timesteps=round(settings.random_share * RUN), generator=self._generator)
        self._trained = nn.ModuleList([self.gaussian, self.optimiser, self.world])
        self._loss = self._model_error = torch.zeros((), device=task.env.device)

    def advance(self, progress: float) -> int:
        """Returns the real transitions alone."""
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
        """A batch from the policy, and a batch from each task's adaptation to that one."""
        tasks = self.settings.tasks
        first = self._imagine(
            {name: each.expand(tasks, *each.shape) for name, each in self.gaussian.named_parameters()}
        )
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
        return {"loss": self._loss, "model_error": self._model_error, "stddev": self.gaussian.log_stddev.detach().exp()}

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self._trained.state_dict(), "generator": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._trained.load_state_dict(saved["trained"])
        self._generator.set_state(saved["generator"])
