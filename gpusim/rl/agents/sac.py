"""Soft actor-critic, with a temperature that tracks a falling entropy target."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpusim.rl.agents.compiled_agent import CompiledAgent
from gpusim.rl.agents.critics import TwinCritics
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import between, seeded_weights
from gpusim.rl.agents.off_policy import Batch
from gpusim.rl.networks import Adam
from gpusim.rl.policy import Actor, Architecture
from gpusim.settings.agent import SACSettings


class SACAgent(CompiledAgent):
    settings: SACSettings
    target_entropy: Tensor

    def __init__(self, env: AgentEnv, settings: SACSettings) -> None:
        super().__init__(env, settings)
        device = env.runtime.device
        self.num_privileged = env.num_privileged if settings.privileged_critic else 0
        with seeded_weights(env.seed):
            self.actor = Actor(Architecture(env.num_features, 2, settings.hidden, "tanh", settings.encoder)).to(device)
            self.critics = TwinCritics(env.num_features + self.num_privileged, settings, device)
        self.log_temperature = nn.Parameter(torch.full((), math.log(settings.initial_temperature), device=device))
        self.register_buffer("target_entropy", torch.full((), settings.initial_entropy, device=device))
        self.optimiser = Adam(self.actor.parameters(), settings.learning_rate / 2)
        self.temperature_optimiser = Adam([self.log_temperature], settings.learning_rate)
        self._update = self.compiled(self._gradient_step)

    def explore_at_level(self, features: Tensor) -> Tensor:
        return self.act(features, self.noise(len(features), 1))

    def _act(self, features: Tensor, *noise: Tensor) -> Tensor:
        return self.sample(features, *noise)[0]

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions [B, 1] from the squashed Gaussian, and their log-probabilities [B, 1]."""
        mean, spread = self.actor.network(self.visible(features)).chunk(2, 1)
        log_stddev = 3 * spread.tanh() - 2
        unsquashed = mean + log_stddev.exp() * noise
        log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))  # This is log(1 - tanh^2).
        return unsquashed.tanh(), -0.5 * (noise.square() + math.log(2 * math.pi)) - log_stddev - log_slope

    def follow_schedules(self, progress: float) -> None:
        super().follow_schedules(progress)
        self.target_entropy.fill_(between(self.settings.initial_entropy, self.settings.final_entropy, progress))

    def update(self, batch: Batch) -> Tensor:
        return self._update(batch, self.noise(2, *batch.actions.shape))

    def _gradient_step(self, batch: Batch, noise: Tensor) -> Tensor:
        with torch.no_grad():
            temperature = self.log_temperature.exp()
            next_actions, next_log_probs = self.sample(batch.next_features, noise[0])
        td_errors = self.critics.fit(batch, next_actions, -temperature * next_log_probs)
        actions, log_probs = self.sample(batch.features, noise[1])
        self.optimiser.minimise((temperature * log_probs - self.critics(batch.features, actions).amin(0)).mean())
        self.temperature_optimiser.minimise(-self.log_temperature * (log_probs.detach().mean() + self.target_entropy))
        return td_errors
