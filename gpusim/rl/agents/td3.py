"""TD3, with twin critics, a smoothed target and delayed updates of the actor."""

import copy

import torch
from torch import Tensor

from gpusim.rl.agents.compiled_agent import CompiledAgent
from gpusim.rl.agents.critics import TwinCritics
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import RUN, SATURATION_PENALTY, seeded_weights
from gpusim.rl.agents.off_policy import Batch
from gpusim.rl.exploration import GaussianNoise, normal_around
from gpusim.rl.networks import Adam, polyak_update
from gpusim.rl.policy import Actor, Architecture
from gpusim.settings.agent import TD3Settings


class TD3Agent(CompiledAgent):
    settings: TD3Settings

    def __init__(self, env: AgentEnv, settings: TD3Settings) -> None:
        super().__init__(env, settings)
        device = env.runtime.device
        self.num_privileged = env.num_privileged if settings.privileged_critic else 0
        with seeded_weights(env.seed):
            self.actor = Actor(Architecture(env.num_features, 1, settings.hidden, "tanh", settings.encoder)).to(device)
            self.critics = TwinCritics(env.num_features + self.num_privileged, settings, device)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.optimiser = Adam(self.actor.parameters(), settings.learning_rate / 2)
        self.update_cycle = settings.policy_delay
        random_timesteps = round(settings.random_share * RUN)
        self._schedule = GaussianNoise(
            random_timesteps=random_timesteps,
            final_scale=settings.final_scale,
            scale_timesteps=RUN - random_timesteps,
            scale_schedule=[(share * RUN, scale) for share, scale in settings.scale_schedule or ()],
        )
        self._update_critics = self.compiled(self._critic_step)
        self._update_both = self.compiled(self._full_step)

    def schedule_exploration(self, progress: float) -> None:
        self.exploration_level.fill_(self._schedule.scale(round(progress * RUN)) * self.settings.stddev)

    def explore_at_level(self, features: Tensor) -> Tensor:
        return normal_around(self.act(features), self.exploration_level, self.generator).clamp(-1, 1)

    def update(self, batch: Batch) -> Tensor:
        actors_turn = (self.updates + 1) % self.settings.policy_delay == 0
        return (self._update_both if actors_turn else self._update_critics)(batch, self.noise(*batch.actions.shape))

    def _critic_step(self, batch: Batch, noise: Tensor) -> Tensor:
        with torch.no_grad():
            greedy = self.target_actor(self.visible(batch.next_features))
            smoothed = greedy + noise.clamp(-2.5, 2.5) * self.settings.target_noise
        return self.critics.fit(batch, smoothed.clamp(-1, 1))

    def _full_step(self, batch: Batch, noise: Tensor) -> Tensor:
        td_errors = self._critic_step(batch, noise)
        unsquashed = self.actor.network(self.visible(batch.features))
        value = self.critics(batch.features, unsquashed.tanh()).mean()
        self.optimiser.minimise(SATURATION_PENALTY * unsquashed.square().mean() - value)
        polyak_update(self.target_actor, self.actor, self.settings.target_rate)
        return td_errors
