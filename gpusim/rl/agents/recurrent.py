"""Give an agent a GRU. The GRU learns to forecast the load, and the agent learns to act on those forecasts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict
from torch import Tensor, nn

from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import Learner, learning_rate_share, seeded_weights
from gpusim.rl.buffer import ReplayBuffer
from gpusim.rl.gru import LEADS, LoadGRU
from gpusim.rl.networks import Adam
from gpusim.rl.policy import LearnedPolicy
from gpusim.runtime import derive_seed
from gpusim.settings.agent import EncoderSettings
from gpusim.sim.env import ClusterEnv
from gpusim.sim.source import Draws
from gpusim.sim.view import headroom_unit, symlog

CAPACITY = 128  # The GRU learns from this many of the last time steps.
SEQUENCES, LENGTH = 256, 16  # These are the sizes of one update's batch.


class RecurrentEnv(AgentEnv):
    """An `AgentEnv` whose features end in a GRU's forecasts. It keeps its last steps, from which the GRU learns."""

    memory: tuple[Tensor, Tensor]  # the GRU's states [num_envs, width] before and after the current observation

    @torch.no_grad()
    def __init__(self, env: ClusterEnv, settings: EncoderSettings) -> None:
        switches = {"anchor": settings.anchor, "shaping": settings.shaping}
        super().__init__(env, **switches, reach=settings.reach, discount=settings.discount)
        with seeded_weights(derive_seed(self.seed, "gru")):
            self.gru = LoadGRU(self.num_features, settings.gru_width).to(self.device)
        self.num_features += len(LEADS)
        empty = torch.zeros(self.num_envs, settings.gru_width, device=self.device)
        self.memory = empty, self.gru(self.measurements["policy"], empty)
        seed = self.runtime.seed_for(self.seed, "sequences")
        self.recent = ReplayBuffer(self.num_envs, CAPACITY, self._to_learn_from(), (1,), self.device, seed)

    @torch.no_grad()
    def get_observations(self) -> TensorDict:
        obs = super().get_observations()
        return obs.set("policy", self.gru.with_forecasts(obs["policy"], self.memory[1]))

    @torch.no_grad()
    def step_with(self, actions: Tensor, draws: Draws | None) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        """Step the env and the GRU. A CUDA graph can capture this, so the caller counts the steps of `recent`."""
        step = RolloutStorage.Transition()
        step.observations, step.actions = self._to_learn_from(), actions
        obs, reward, done, extras = super().step_with(actions, draws)
        step.dones = done
        self.recent.write_step(step)
        # An episode's final observation continues its memory, and the next episode's first starts without one.
        final, state = extras["final_obs"], self.memory[1]
        kept = state.masked_fill(done.bool()[:, None], 0.0)
        features = torch.stack([final["policy"], obs["policy"]])
        states = self.gru(features, torch.stack([state, kept]))
        final["policy"], obs["policy"] = self.gru.with_forecasts(features, states)
        self.memory = kept, states[1]
        return obs, reward, done, extras

    def policy(self, actor: nn.Module) -> LearnedPolicy:
        return LearnedPolicy(actor, self.codec, self.num_features - len(LEADS), self.gru)

    def _to_learn_from(self) -> dict[str, Tensor]:
        obs, anchor = self.measurements, self.codec.anchor
        load = anchor.load_and_queue(obs)[:, 0]
        return {"policy": obs["policy"], "state": self.memory[0], "load": load, "level": anchor.level(obs)}


class RecurrentLearner:
    """A learner that trains the GRU of a `RecurrentEnv`, between the iterations of the learner that acts in it."""

    def __init__(self, env: ClusterEnv, settings: EncoderSettings, build: Callable[[AgentEnv], Learner]) -> None:
        self.task, self.settings = RecurrentEnv(env, settings), settings
        self.learner = build(self.task)
        self.policy = self.learner.policy
        self.optimiser = Adam(self.task.gru.parameters(), settings.gru_learning_rate)
        self.optimiser.ranks = env.runtime.ranks
        self._trained = nn.ModuleList([self.task.gru, self.optimiser])
        self.updates, self._loss = 0, torch.zeros((), device=env.device)

    def advance(self, progress: float) -> int:
        transitions, task = self.learner.advance(progress), self.task
        steps = transitions // task.num_envs
        task.recent.count_steps(steps)
        share = math.sqrt(progress)  # Most updates come early, since the agent can only be as good as its forecasts.
        for _ in range(min(steps, int(share * self.settings.gru_updates) - self.updates)):
            loss = forecast_loss(task.gru, task.recent.sample_sequences(SEQUENCES, LENGTH))
            self.optimiser.scale_rate(learning_rate_share(self.settings, share))
            self.optimiser.minimise(loss)
            self.updates, self._loss = self.updates + 1, loss.detach()
        return transitions

    def metrics(self) -> dict[str, Tensor]:
        return self.learner.metrics() | {"forecast_loss": self._loss}

    def state_dict(self) -> dict[str, Any]:
        return {
            "learner": self.learner.state_dict(),
            "trained": self._trained.state_dict(),
            "updates": self.updates,
            "memory": [state.clone() for state in self.task.memory],
            "recent": self.task.recent.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.learner.load_state_dict(saved["learner"])
        self._trained.load_state_dict(saved["trained"])
        self.task.recent.load_state_dict(saved["recent"])
        before, after = (state.to(self.task.device) for state in saved["memory"])
        self.updates, self.task.memory = saved["updates"], (before, after)


def forecast_loss(gru: LoadGRU, sequences: TensorDict) -> Tensor:
    """Return the mean squared error of the forecasts. Each sequence starts from the state that was stored with it."""
    obs, mask = sequences["obs"], sequences["mask"]
    states = [obs["state"][:, 0]]
    for features in obs["policy"][:, :-1].unbind(1):
        states.append(gru.cell(features, states[-1]))
    forecasts, losses = gru.forecast(torch.stack(states[1:], 1)), []
    for column, lead in enumerate(LEADS):
        level, is_known = obs["level"][:, :-lead], mask[:, lead:]
        change = symlog((obs["load"][:, lead:] - level) / headroom_unit(level))
        errors = (forecasts[:, : change.shape[1], column] - change).square()
        losses.append((errors * is_known).sum() / is_known.sum().clamp_min(1))
    return torch.stack(losses).mean()
