"""Behaviour cloning, which learns the demonstrated actions offline."""

from typing import Any

import torch
from torch import Tensor, nn

from gpusim.rl.agents.demonstrations import Demonstrations
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import learning_rate_share, seeded_weights
from gpusim.rl.buffer import ReplayBuffer
from gpusim.rl.networks import Adam
from gpusim.rl.policy import Actor, Architecture
from gpusim.runtime import derive_seed
from gpusim.settings.agent import BCSettings


class BCLearner:
    def __init__(self, task: AgentEnv, settings: BCSettings, demonstrations: Demonstrations) -> None:
        self.settings, device = settings, task.env.device
        with seeded_weights(task.seed):
            actor = Actor(Architecture(task.num_features, 1 + task.codec.levels, settings.hidden, "levels")).to(device)
        self._actor, self.policy = actor, task.policy(actor)
        self.optimiser = Adam(actor.parameters(), settings.learning_rate)
        self._trained = nn.ModuleDict({"actor": actor, "optimiser": self.optimiser})
        steps, clusters = demonstrations.actions.shape
        example = {"policy": torch.zeros(clusters, task.num_features)}
        self.buffer = ReplayBuffer(clusters, steps, example, (1,), device, derive_seed(task.seed, "buffer"))
        self.buffer.add_bulk(**demonstrations.for_agent(task))
        self._update = task.runtime.compile_fn(self._gradient_step)
        self._loss = torch.zeros((), device=device)

    def advance(self, progress: float) -> int:
        self.optimiser.scale_rate(learning_rate_share(self.settings, progress))
        obs, actions, *_ = self.buffer.sample(self.settings.batch_size)
        self._loss = self._update(obs["policy"], actions)
        return self.settings.batch_size

    def _gradient_step(self, features: Tensor, actions: Tensor) -> Tensor:
        loss = self._actor.cloning_loss(features, actions)
        self.optimiser.minimise(loss)
        return loss.detach()

    def metrics(self) -> dict[str, Tensor]:
        return {"loss": self._loss}

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self._trained.state_dict(), "generator": self.buffer.generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._trained.load_state_dict(saved["trained"])
        self.buffer.generator.set_state(saved["generator"])
