"""Double, duelling DQN."""

import copy
from typing import Any

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.rl.agents.compiled_agent import CompiledAgent
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import between, seeded_weights
from gpusim.rl.agents.off_policy import Batch, Spaces
from gpusim.rl.buffer import ReplayBuffer
from gpusim.rl.networks import Adam, polyak_update
from gpusim.rl.policy import Actor, Architecture
from gpusim.runtime import Runtime, derive_seed
from gpusim.settings.agent import DQNSettings


class DQNAgent(CompiledAgent):
    settings: DQNSettings

    def __init__(self, env: AgentEnv | Spaces, settings: DQNSettings) -> None:
        super().__init__(env, settings)
        self.levels = env.levels
        with seeded_weights(env.seed):
            architecture = Architecture(env.num_features, 1 + env.levels, settings.hidden, "levels", settings.encoder)
            self.actor = Actor(architecture).to(env.runtime.device)
        self.target = copy.deepcopy(self.actor).requires_grad_(False)
        self.optimiser = Adam(self.actor.parameters(), settings.learning_rate)
        self._update = self.compiled(self._gradient_step)

    @property
    def deployed(self) -> Actor:
        """Return the target network. It averages recent weights, so its greedy action does not flip at each update."""
        return self.target

    def explore(self, features: Tensor, progress: float) -> Tensor:
        """Act epsilon-greedily. During the warm-up epsilon is 1, so that random actions are whole levels too."""
        self.schedule_exploration(progress)
        return self.explore_at_level(features)

    def schedule_exploration(self, progress: float) -> None:
        settings = self.settings
        epsilon = between(settings.initial_epsilon, settings.final_epsilon, progress)
        self.exploration_level.fill_(1.0 if progress < settings.random_share else epsilon)

    def explore_at_level(self, features: Tensor) -> Tensor:
        return self.act(features, self.uniform(2, len(features), 1))

    def _act(self, features: Tensor, *noise: Tensor) -> Tensor:
        coin, choice = noise[0]
        random_actions = self.actor.action_of((choice * self.levels).floor())
        return torch.where(coin < self.exploration_level, random_actions, self.actor(features))

    def update(self, batch: Batch) -> Tensor:
        return self._update(batch)

    def _gradient_step(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            best = self.actor.network(batch.next_features)[:, 1:].argmax(1, keepdim=True)
            target = batch.returns + batch.discounts * _value_of(self.target.network(batch.next_features), best)
        value = _value_of(self.actor.network(batch.features), self.actor.level_of(batch.actions))
        self.optimiser.minimise(batch.mean((value - target).square()))
        polyak_update(self.target, self.actor, self.settings.target_rate)
        return (value - target).detach()


def _value_of(outputs: Tensor, level: Tensor) -> Tensor:
    """Return the Q-values [B, 1] of the actions `level` [B, 1], from the duelling outputs [B, 1 + levels]."""
    advantages = outputs[:, 1:]
    return outputs[:, :1] + advantages.gather(1, level) - advantages.mean(1, keepdim=True)


class DQN:
    """DQN for a loop of your own, on the same buffer and update as `agent=dqn`.

    A state is `[state_size]` or a batch `[N, state_size]`, as a NumPy array or a tensor. An action is an index below
    `action_size`. Further keywords are the `agent.` settings of `agent=dqn`.
    """

    def __init__(
        self,
        state_size: int,
        action_size: int,
        *,
        capacity: int = 100_000,
        epsilon: float = 0.1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        **settings: Any,
    ) -> None:
        if action_size < 2:
            raise GpusimError(f"action_size must be at least 2, not {action_size}")
        if "encoder" in settings:
            raise GpusimError("DQN takes plain states, and has no history to encode; remove encoder=")
        self.epsilon, runtime = epsilon, Runtime(device)
        self.agent = DQNAgent(Spaces(state_size, action_size, runtime, seed), DQNSettings(**settings))
        example = {"policy": torch.zeros(1, state_size)}
        self.buffer = ReplayBuffer(1, capacity, example, (1,), runtime.device, derive_seed(seed, "buffer"))

    @torch.no_grad()
    def act(self, state: Any, explore: bool = True) -> Any:
        """Return an `int` action for one state, or a tensor `[N]` for a batch."""
        states = self._tensor(state)
        self.agent.exploration_level.fill_(self.epsilon if explore else 0.0)
        actions = self.agent.explore_at_level(torch.atleast_2d(states))
        levels = self.agent.actor.level_of(actions)[:, 0]
        return int(levels) if states.dim() == 1 else levels

    def remember(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any) -> None:
        states, next_states = torch.atleast_2d(self._tensor(state), self._tensor(next_state))
        levels, rewards, dones = (self._tensor(value).reshape(-1, 1) for value in (action, reward, done))
        if levels.is_cpu and ((levels < 0) | (levels >= self.agent.levels)).any():
            raise GpusimError(f"an action must be an index from 0 to {self.agent.levels - 1}")
        self.buffer.add_bulk(
            {"policy": states}, self.agent.actor.action_of(levels), {"policy": next_states}, rewards, dones
        )

    def replay(self) -> float:
        """Make one update and return its loss, which waits on the device."""
        discount = self.agent.settings.discount
        td_errors = self.agent.learn_from(self.buffer, 0.99 if discount is None else discount, 1, n_steps=1)
        return float(td_errors.square().mean())

    def _tensor(self, value: Any) -> Tensor:
        return torch.as_tensor(value, dtype=torch.float32, device=self.agent.runtime.device)
