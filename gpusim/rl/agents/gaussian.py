"""The stochastic policy that the policy-gradient learners train, and whole episodes of it in the real env."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpusim.rl.agents.baseline import calculate_gae_advantages, in_whole_episode
from gpusim.rl.agents.collect import Transitions, collect
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import seeded_weights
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
        """-> the mean action [*B, 1], and the logarithm of its standard deviation."""
        return self.actor.network(features), self.log_stddev


def log_probability(actions: Tensor, mean: Tensor, log_stddev: Tensor) -> Tensor:
    """-> [*B]"""
    return (-0.5 * ((actions - mean) / log_stddev.exp()).square() - log_stddev - 0.5 * math.log(2 * math.pi))[..., 0]


def standard_advantages(features: Tensor, rewards: Tensor, dones: Tensor, discount: float, gae_lambda: float) -> Tensor:
    """[..., steps, envs], with mean 0 and variance 1 over each task's whole episodes, and 0 outside them."""
    advantages, _ = calculate_gae_advantages(features, rewards, dones, discount, gae_lambda)
    counted = in_whole_episode(dones)
    count = counted.sum((-2, -1), keepdim=True)
    centred = (advantages - advantages.sum((-2, -1), keepdim=True) / count) * counted
    return (centred / ((centred.square().sum((-2, -1), keepdim=True) / count).sqrt() + 1e-8)).float()


def collect_episodes(task: AgentEnv, act: Callable[[Tensor], Tensor]) -> Transitions:
    """With shaped rewards. Every env starts an episode at step 0, and ends at least one."""

    def act_on_features(obs: Observation) -> tuple[Tensor, Tensor]:
        actions = act(obs["policy"])
        return actions, task.codec.decode(obs, actions)

    steps = collect(task.env, act_on_features, task.env.max_episode_length)
    task.env.reset()  # the next batch starts at the start of an episode too
    return steps._replace(rewards=task.shape_reward(steps.obs, steps.rewards, steps.next_obs))
