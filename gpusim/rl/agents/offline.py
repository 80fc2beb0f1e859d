"""The learner that trains an off-policy agent on a demonstration file alone, and never steps the env."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.rl.agents.compiled_agent import CompiledAgent
from gpusim.rl.agents.demonstrations import Demonstrations
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.off_policy import OffPolicyAgent
from gpusim.rl.agents.replay_learner import build_buffer, fill
from gpusim.settings.agent import BufferSettings


class OfflineLearner:
    """No step corrects the values of actions that the file lacks, so steps of cloning keep the policy near the data."""

    def __init__(
        self, task: AgentEnv, agent: OffPolicyAgent, buffer: BufferSettings, demonstrations: Demonstrations
    ) -> None:
        if not demonstrations.has_outcomes:
            raise GpusimError(
                "agent.offline learns values, and the file has no rewards or next observations; "
                "add them, or choose agent=bc"
            )
        self.task, self.agent, self.policy = task, agent, task.policy(agent.deployed)
        steps, clusters = demonstrations.actions.shape
        example = {"policy": torch.zeros(clusters, task.num_features)}
        self.buffer = build_buffer(task, dataclasses.replace(buffer, capacity=steps), example)
        fill(self.buffer, task, demonstrations)
        self._td_errors = torch.zeros((), device=task.device)
        for optimiser in agent.optimisers if isinstance(agent, CompiledAgent) else ():
            optimiser.ranks = task.runtime.ranks

    def advance(self, progress: float) -> int:
        agent, settings = self.agent, self.agent.settings
        agent.follow_schedules(progress)
        self.buffer.follow_schedules(progress)
        self._td_errors = agent.learn_from(self.buffer, self.task.discount, settings.updates_per_step, settings.n_steps)
        for _ in range(settings.updates_per_step if settings.cloning_weight else 0):
            obs, actions, *_ = self.buffer.sample(settings.batch_size)
            agent.imitate(obs["policy"], actions)
        return settings.batch_size * settings.updates_per_step

    def metrics(self) -> dict[str, Tensor]:
        return {"loss": self._td_errors.detach().square().mean(), **self.agent.metrics()}

    def state_dict(self) -> dict[str, Any]:
        return {"agent": self.agent.state_dict(), "buffer": self.buffer.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.agent.load_state_dict(saved["agent"])
        self.buffer.load_state_dict(saved["buffer"])
