"""A plain policy gradient, which takes one step on each batch of whole episodes, with a linear baseline."""

from torch import Tensor

from gpusim.rl.agents.baseline import in_whole_episode
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.gaussian import GaussianLearner, collect_episodes, log_probability, standard_advantages
from gpusim.rl.agents.learner import learning_rate_share
from gpusim.rl.exploration import normal_around
from gpusim.settings.agent import PGSettings


class PGLearner(GaussianLearner):
    def __init__(self, task: AgentEnv, settings: PGSettings) -> None:
        super().__init__(task, settings)
        self.settings = settings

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
