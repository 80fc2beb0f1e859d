"""A plain policy gradient: whole episodes, a linear baseline, and one step on each batch."""

from typing import Any

import torch
from torch import Tensor, nn

from gpusim.rl.agents.baseline import in_whole_episode
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.gaussian import GaussianPolicy, collect_episodes, log_probability, standard_advantages
from gpusim.rl.agents.learner import learning_rate_share
from gpusim.rl.exploration import normal_around
from gpusim.rl.networks import Adam
from gpusim.settings.agent import PGSettings


class PGLearner:
    def __init__(self, task: AgentEnv, settings: PGSettings) -> None:
        self.task, self.settings, self.gaussian = task, settings, GaussianPolicy(task, settings)
        self.optimiser = Adam(self.gaussian.parameters(), settings.learning_rate)
        self.policy = task.policy(self.gaussian.actor)
        self._trained = nn.ModuleList([self.gaussian, self.optimiser])
        self._generator = task.runtime.generator(task.seed, "agent")
        self._loss = torch.zeros((), device=task.env.device)

    def advance(self, progress: float) -> int:
        obs, actions, _, rewards, dones, _ = collect_episodes(self.task, self._sample)
        features = obs["policy"]
        advantages = standard_advantages(features, rewards, dones, self.task.discount, self.settings.gae_lambda)
        loss = -(log_probability(actions, *self.gaussian(features)) * advantages).sum() / in_whole_episode(dones).sum()
        self.optimiser.scale_rate(learning_rate_share(self.settings, progress))
        self.optimiser.minimise(loss)
        self._loss = loss.detach()
        return dones.numel()

    def _sample(self, features: Tensor) -> Tensor:
        mean, log_stddev = self.gaussian(features)
        return normal_around(mean, log_stddev.exp(), self._generator)

    def metrics(self) -> dict[str, Tensor]:
        return {"loss": self._loss, "stddev": self.gaussian.log_stddev.detach().exp()}

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self._trained.state_dict(), "generator": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._trained.load_state_dict(saved["trained"])
        self._generator.set_state(saved["generator"])
