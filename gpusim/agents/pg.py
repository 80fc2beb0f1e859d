"""A plain policy gradient: whole episodes, a linear baseline, and one step on each batch."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from gpusim.agents.baseline import calculate_gae_advantages, in_whole_episode
from gpusim.agents.learner import Task, learning_rate_share, seeded_weights
from gpusim.networks import Adam
from gpusim.policy.learned import Actor, Architecture, LearnedPolicy
from gpusim.settings.agent import PGSettings


class PGLearner:
    def __init__(self, task: Task, settings: PGSettings) -> None:
        self.task, self.settings, device = task, settings, task.env.device
        with seeded_weights(task.seed):
            self.actor = Actor(Architecture(task.num_features, 1, settings.hidden, "linear")).to(device)
        self.log_stddev = nn.Parameter(torch.full((), math.log(settings.initial_stddev), device=device))
        self.optimiser = Adam([*self.actor.parameters(), self.log_stddev], settings.learning_rate)
        self.policy = LearnedPolicy(self.actor, task.codec)
        self._trained = nn.ModuleList([self.actor, nn.ParameterList([self.log_stddev]), self.optimiser])
        self._generator = task.runtime.generator(task.seed, "agent")
        self._loss = torch.zeros((), device=device)

    def advance(self, progress: float) -> int:
        features, actions, rewards, dones = self._collect()
        advantages, _ = calculate_gae_advantages(features, rewards, dones, self.task.discount, self.settings.gae_lambda)
        counted = in_whole_episode(dones).sum()  # the advantages of the other steps are 0
        advantages = (advantages / ((advantages.square().sum() / counted).sqrt() + 1e-8)).float()

        deviations = (actions - self.actor.network(features))[..., 0] / self.log_stddev.exp()
        loss = ((0.5 * deviations.square() + self.log_stddev) * advantages).sum() / counted
        self.optimiser.learning_rate.fill_(self.settings.learning_rate * learning_rate_share(self.settings, progress))
        self.optimiser.minimise(loss)
        self._loss = loss.detach()
        return dones.numel()

    @torch.no_grad()
    def _collect(self) -> tuple[Tensor, ...]:
        """-> features, actions, rewards and dones, [steps, envs, ...], with at least one whole episode an env."""
        task, env, steps = self.task, self.task.env, []
        obs = env.get_observations()
        for _ in range(env.max_episode_length):
            mean = self.actor.network(obs["policy"])
            actions = mean + self.log_stddev.exp() * torch.empty_like(mean).normal_(generator=self._generator)
            next_obs, reward, done, extras = env.step(task.codec.decode(obs, actions))
            steps.append((obs["policy"], actions, task.shape_reward(obs, reward, extras["final_obs"]), done))
            obs = next_obs
        env.reset()  # the next batch starts at the start of an episode too
        return tuple(torch.stack(column) for column in zip(*steps, strict=True))

    def metrics(self) -> dict[str, Tensor]:
        return {"loss": self._loss, "stddev": self.log_stddev.detach().exp()}

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self._trained.state_dict(), "generator": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._trained.load_state_dict(saved["trained"])
        self._generator.set_state(saved["generator"])
