"""The learner around an off-policy agent. Each iteration collects a step, stores it, samples and updates."""

from functools import partial
from typing import Any

import torch
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.common.plugins import construct
from gpusim.rl.agents.captured import CapturedIteration, Iteration
from gpusim.rl.agents.compiled_agent import CompiledAgent
from gpusim.rl.agents.demonstrations import Demonstrations
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.forecasting import Forecaster
from gpusim.rl.agents.off_policy import OffPolicyAgent
from gpusim.rl.buffer import ReplayBuffer
from gpusim.rl.cnn import HistoryCNN
from gpusim.settings.agent import BufferSettings
from gpusim.sim.source import Draws


class ReplayLearner:
    def __init__(self, task: AgentEnv, agent: OffPolicyAgent, buffer: BufferSettings) -> None:
        self.task, self.agent, self.policy = task, agent, task.policy(agent.deployed)
        self._features = inputs = self._features_of(task.get_observations())
        self._td_errors = self._forecast_loss = torch.zeros((), device=task.device)
        self._forecaster = None
        if isinstance(agent, CompiledAgent):
            if isinstance(agent.actor.network, HistoryCNN):
                self._forecaster = agent.forecaster = Forecaster(task, agent.actor.network, agent.optimiser.base_rate)
                inputs = self._forecaster.follow(task.measurements, inputs)
            for optimiser in agent.optimisers:  # Equal first weights and equal gradients keep the ranks equal.
                optimiser.ranks = task.runtime.ranks
        self.buffer = build_buffer(task, buffer, {"policy": inputs})
        self._captured: Iteration | None = None
        if isinstance(agent, CompiledAgent) and self._forecaster is None and task.runtime.has_graphs:
            captured = partial(CapturedIteration, self._iteration, task, agent, self.buffer)
            self._captured = task.runtime.or_eager(captured, self._iteration, False, if_unsupported=self._iteration)

    def warm_start(self, demonstrations: Demonstrations) -> None:
        """Fill the buffer, fit the values to it, and pull the policy towards the demonstrated actions."""
        agent, settings = self.agent, self.agent.settings
        fill(self.buffer, self.task, demonstrations)
        for _ in range(settings.warm_start_updates):
            if demonstrations.has_outcomes:
                agent.learn_from(self.buffer, self.task.discount, 1, settings.n_steps)
            obs, actions, *_ = self.buffer.sample(settings.batch_size)
            agent.imitate(obs["policy"], actions)
        if isinstance(agent, CompiledAgent):
            agent.deployed.load_state_dict(agent.actor.state_dict())

    def advance(self, progress: float) -> int:
        task, agent, settings, forecaster = self.task, self.agent, self.agent.settings, self._forecaster
        if learns := progress >= settings.random_share:
            agent.follow_schedules(progress)
            self.buffer.follow_schedules(progress)
        if learns and self._captured is not None and self.buffer.takes_captured_steps:
            assert isinstance(agent, CompiledAgent)
            agent.schedule_exploration(progress)
            self._features, self._td_errors = self._captured(self._features, task.env.draw())
            self.buffer.count_steps(1)
            return task.num_envs

        inputs = self._features if forecaster is None else forecaster.follow(task.measurements, self._features)
        with torch.no_grad():
            actions = agent.explore(inputs, progress)
        self._features, transition = self._step(inputs, actions, task.env.draw())
        self.buffer.add_transition(transition)
        if learns:
            self._td_errors = self._learn()
            if forecaster is not None:
                self._forecast_loss = forecaster.fit()
        return task.num_envs

    def _iteration(self, features: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Do the device's part of `advance`, for a graph to capture. Return the next features and the TD errors."""
        assert isinstance(self.agent, CompiledAgent)
        with torch.no_grad():
            actions = self.agent.explore_at_level(features)
        features, transition = self._step(features, actions, draws)
        self.buffer.write_step(transition)
        return features, self._learn()

    def _step(self, inputs: Tensor, actions: Tensor, draws: Draws) -> tuple[Tensor, RolloutStorage.Transition]:
        obs, reward, done, extras = self.task.step_with(actions, draws)
        step, final = RolloutStorage.Transition(), self._features_of(extras["final_obs"])
        if self._forecaster is not None:
            final = self._forecaster.peek(extras["final_measurements"], final)
        step.observations, step.actions, step.rewards, step.dones = {"policy": inputs}, actions, reward, done
        step.next_observations, step.time_outs = {"policy": final}, extras["time_outs"]
        return self._features_of(obs), step

    def _features_of(self, obs: TensorDict) -> Tensor:
        """Return the policy's features, followed by any that only the agent's critics see."""
        count = self.agent.num_privileged if isinstance(self.agent, CompiledAgent) else 0
        return torch.cat([obs["policy"], obs["critic"][:, -count:]], 1) if count else obs["policy"]

    def _learn(self) -> Tensor:
        settings = self.agent.settings
        return self.agent.learn_from(self.buffer, self.task.discount, settings.updates_per_step, settings.n_steps)

    def metrics(self) -> dict[str, Tensor]:
        forecast = {} if self._forecaster is None else {"forecast_loss": self._forecast_loss}
        return {"loss": self._td_errors.detach().square().mean(), **forecast, **self.agent.metrics()}

    def state_dict(self) -> dict[str, Any]:
        obs = {"policy": self._features.clone()}  # Features are saved, since compiled ones can differ by rounding.
        return {"agent": self.agent.state_dict(), "buffer": self.buffer.state_dict(), "obs": obs}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.agent.load_state_dict(saved["agent"])
        self.buffer.load_state_dict(saved["buffer"])
        self._features = saved["obs"]["policy"].to(self.task.device)


def build_buffer(task: AgentEnv, settings: BufferSettings, example: dict[str, Tensor]) -> ReplayBuffer:
    """Build the buffer that the settings name. It is seeded afterwards, so that a subclass need not take a seed."""
    arguments = (len(example["policy"]), settings.capacity, example, (1,), task.device)
    buffer = ReplayBuffer(*arguments) if settings.plugin is None else construct(settings.plugin, *arguments)
    if not isinstance(buffer, ReplayBuffer):
        raise GpusimError(f"buffer._target_ gives a {type(buffer).__name__}; name a subclass of gpusim.ReplayBuffer")
    buffer.generator.manual_seed(task.runtime.seed_for(task.seed, "buffer"))
    return buffer


def fill(buffer: ReplayBuffer, task: AgentEnv, demonstrations: Demonstrations) -> None:
    """Add demonstrations to a learner's buffer, which holds the policy's features alone."""
    fields = demonstrations.for_agent(task)
    for name in ("obs", "next_obs"):
        fields[name] = fields[name] and {"policy": fields[name]["policy"]}
    buffer.add_bulk(**fields)
