"""The parts that the policy-gradient learners share: a Gaussian policy, whole episodes and their advantages."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpusim.rl.agents.baseline import calculate_gae_advantages, in_whole_episode
from gpusim.rl.agents.collect import Transitions, collect
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import seeded_weights
from gpusim.rl.networks import Adam
from gpusim.rl.policy import Actor, Architecture
from gpusim.settings.agent import MBMPOSettings, PGSettings
from gpusim.sim.service import Observation


class GaussianPolicy(nn.Module):
    def __init__(self, task: AgentEnv, settings: PGSettings | MBMPOSettings) -> None:
        super().__init__()
        with seeded_weights(task.seed):
            self.actor = Actor(Architecture(task.num_features, 1, settings.hidden, "linear"))
        self.log_stddev = nn.Parameter(torch.full((), math.log(settings.initial_stddev)))
        self.to(task.env.device)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean action [*B, 1] and the logarithm of its standard deviation."""
        return self.actor.network(features), self.log_stddev


class GaussianLearner:
    """The base of PG and MB-MPO, which holds the Gaussian policy, its optimiser and the random stream."""

    def __init__(self, task: AgentEnv, settings: PGSettings | MBMPOSettings) -> None:
        self.task, self.gaussian = task, GaussianPolicy(task, settings)
        self.optimiser = Adam(self.gaussian.parameters(), settings.learning_rate)
        self.policy = task.policy(self.gaussian.actor)
        self._trained = nn.ModuleList([self.gaussian, self.optimiser])
        self._generator = task.runtime.generator(task.seed, "agent")
        self._loss = torch.zeros((), device=task.device)

    def metrics(self) -> dict[str, Tensor]:
        return {"loss": self._loss, "stddev": self.gaussian.log_stddev.detach().exp()}

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self._trained.state_dict(), "generator": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._trained.load_state_dict(saved["trained"])
        self._generator.set_state(saved["generator"])


def log_probability(actions: Tensor, mean: Tensor, log_stddev: Tensor) -> Tensor:
    """Return the Gaussian log-density [*B] of the actions [*B, 1]."""
    return (-0.5 * ((actions - mean) / log_stddev.exp()).square() - log_stddev - 0.5 * math.log(2 * math.pi))[..., 0]


def standard_advantages(features: Tensor, rewards: Tensor, dones: Tensor, discount: float, gae_lambda: float) -> Tensor:
    """Return advantages [..., steps, envs] with mean 0 and variance 1 over each task's whole episodes, and else 0."""
    advantages, _ = calculate_gae_advantages(features, rewards, dones, discount, gae_lambda)
    counted = in_whole_episode(dones)
    count = counted.sum((-2, -1), keepdim=True)
    centred = (advantages - advantages.sum((-2, -1), keepdim=True) / count) * counted
    return (centred / ((centred.square().sum((-2, -1), keepdim=True) / count).sqrt() + 1e-8)).float()


def collect_episodes(task: AgentEnv, act: Callable[[Tensor], Tensor]) -> Transitions:
    """Collect episodes with shaped rewards. Every env starts an episode at step 0, and ends at least one."""

    def act_on_features(obs: Observation) -> tuple[Tensor, Tensor]:
        actions = act(obs["policy"])
        return actions, task.codec.decode(obs, actions)

    steps = collect(task.env, act_on_features, task.env.max_episode_length)
    task.env.reset()  # The next batch must start with new episodes too.
    return steps._replace(rewards=task.shape_reward(steps.obs, steps.rewards, steps.next_obs))
