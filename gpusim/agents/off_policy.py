"""The collect-and-replay loop that DQN, TD3 and SAC share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from rsl_rl.storage import RolloutStorage
from torch import Tensor, nn

from gpusim.agents.demonstrations import Demonstrations
from gpusim.agents.forecasting import Forecaster
from gpusim.agents.learner import Task, learning_rate_share
from gpusim.buffer import ReplayBuffer
from gpusim.networks import Adam
from gpusim.policy.cnn import HistoryCNN
from gpusim.policy.learned import Actor, LearnedPolicy
from gpusim.runtime import Runtime
from gpusim.settings.agent import OffPolicySettings
from gpusim.sim.service import Observation

CPU_SAVING_S, CUDA_SAVING_S = 2e-3, 1.5e-2  # in one iteration, by compiling. On a GPU, eager time is all overhead


class Batch(NamedTuple):
    features: Tensor  # [B, F]
    actions: Tensor  # [B, 1] in [-1, 1]
    returns: Tensor  # [B, 1]
    next_features: Tensor  # [B, F]
    discounts: Tensor  # [B, 1]


class OffPolicyAgent(nn.Module, ABC):
    """Networks and their update. `state_dict` holds all of it: optimisers, counters and the random stream too."""

    actor: Actor
    optimiser: Adam  # the actor's

    def __init__(self, settings: OffPolicySettings, runtime: Runtime, seed: int) -> None:
        super().__init__()
        self.common, self.runtime = settings, runtime
        self.generator = runtime.generator(seed, "agent")
        self.updates = 0
        self.forecaster: Forecaster | None = None
        self.act = self.compiled(self._act)

    @property
    def deployed(self) -> Actor:
        """The actor that is scored and saved."""
        return self.actor

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """An agent's functions are compiled together or not at all, since they share most of the cost."""
        return self.runtime.compile_fn(
            function, eager_s=CUDA_SAVING_S if self.runtime.device.type == "cuda" else CPU_SAVING_S
        )

    def _act(self, features: Tensor, *noise: Tensor) -> Tensor:
        """The pure part of `explore`. Its random numbers and schedules stay outside the compiled unit."""
        return self.actor(features)

    @abstractmethod
    def explore(self, features: Tensor, progress: float) -> Tensor:
        """features [N, F] -> actions [N, 1] to collect with."""

    @abstractmethod
    def update(self, batch: Batch) -> Tensor:
        """One gradient step. Returns the value loss."""

    def follow_schedules(self, progress: float) -> None:
        for optimiser in self.optimisers():
            optimiser.scale_rate(learning_rate_share(self.common, progress))

    def optimisers(self) -> list[Adam]:
        return [module for module in self.modules() if isinstance(module, Adam)]

    def learn_from(self, buffer: ReplayBuffer, discount: float, updates: int, n_steps: int) -> Tensor:
        """Returns the last loss. All the batches are sampled at once, which spreads the sampler's fixed cost."""
        obs, actions, returns, next_obs, discounts = buffer.sample_td(
            self.common.batch_size * updates, discount, n_steps
        )
        fields = (obs["policy"], actions, returns, next_obs["policy"], discounts)
        for batch in zip(*(field.chunk(updates) for field in fields), strict=True):
            loss = self.update(Batch(*batch))
            self.updates += 1
        return loss

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.runtime.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.runtime.device)

    def get_extra_state(self) -> dict[str, Any]:
        return {"generator": self.generator.get_state(), "updates": self.updates}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"])
        self.updates = state["updates"]


class OffPolicyLearner:
    def __init__(self, task: Task, agent: OffPolicyAgent, capacity: int) -> None:
        self.task, self.agent = task, agent
        self.policy = LearnedPolicy(agent.deployed, task.codec)
        env = task.env
        self._obs = env.get_observations()
        self._decode = task.runtime.compile_fn(self._deltas, eager_s=2e-4, is_pure=True)
        self._shape = task.runtime.compile_fn(self._shaped, eager_s=5e-4, is_pure=True)
        self._losses = {"loss": torch.zeros((), device=env.device)}
        inputs = self._obs["policy"]
        if isinstance(agent.actor.network, HistoryCNN):
            agent.forecaster = Forecaster(task, agent.actor.network, agent.optimiser.base_rate)
            inputs = agent.forecaster.follow(self._obs)
        for optimiser in agent.optimisers():  # equal first weights and equal gradients keep the ranks equal
            optimiser.ranks = task.runtime.ranks
        self.buffer = ReplayBuffer(
            env.num_envs, capacity, {"policy": inputs}, (1,), env.device, task.runtime.seed_for(task.seed, "buffer")
        )

    def warm_start(self, demonstrations: Demonstrations) -> None:
        """Fill the buffer, fit the values to it, and pull the policy towards the demonstrated actions."""
        agent = self.agent
        demonstrations.add_to(self.buffer, self.task)
        for _ in range(agent.common.warm_start_updates):
            if demonstrations.has_outcomes:
                agent.learn_from(self.buffer, self.task.discount, 1, agent.common.n_steps)
            obs, actions, *_ = self.buffer.sample(agent.common.batch_size)
            agent.optimiser.minimise(agent.actor.cloning_loss(obs["policy"], actions))
        agent.deployed.load_state_dict(agent.actor.state_dict())

    def advance(self, progress: float) -> int:
        task, agent, obs, settings = self.task, self.agent, self._obs, self.agent.common
        forecaster = agent.forecaster
        inputs = obs["policy"] if forecaster is None else forecaster.follow(obs)
        with torch.no_grad():
            actions = agent.explore(inputs, progress)
        measured = _clusters_last(obs)
        self._obs, reward, done, extras = task.env.step(self._decode(measured, actions[:, 0])[0])
        final = extras["final_obs"]
        next_inputs = final["policy"] if forecaster is None else forecaster.peek(final)
        (reward,) = self._shape(measured, reward, _clusters_last(final))
        self.buffer.add_transition(transition(inputs, actions, reward, next_inputs, done, extras["time_outs"]))
        if progress >= settings.random_share:
            agent.follow_schedules(progress)
            loss = agent.learn_from(self.buffer, task.discount, settings.updates_per_step, settings.n_steps)
            self._losses = {"loss": loss} | ({} if forecaster is None else {"forecast_loss": forecaster.fit()})
        return task.env.num_envs

    def _deltas(self, measured: dict[str, Tensor], actions: Tensor) -> tuple[Tensor]:
        return (self.task.codec.decode(_clusters_first(measured), actions[:, None]),)

    def _shaped(self, measured: dict[str, Tensor], reward: Tensor, final: dict[str, Tensor]) -> tuple[Tensor]:
        return (self.task.shape_reward(_clusters_first(measured), reward, _clusters_first(final)),)

    def metrics(self) -> dict[str, Tensor]:
        return self._losses | {"learning_rate": self.agent.optimiser.learning_rate}

    def state_dict(self) -> dict[str, Any]:
        return {"agent": self.agent.state_dict(), "buffer": self.buffer.state_dict(), "obs": dict(self._obs)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.agent.load_state_dict(saved["agent"])
        self.buffer.load_state_dict(saved["buffer"])
        self._obs = self._obs.update(saved["obs"])  # saved, since eager and compiled features can differ by a bit


def _clusters_last(obs: Observation) -> dict[str, Tensor]:
    """The measurements, as a compiled function of clusters takes them."""
    return {name: value.T if value.dim() == 2 else value for name, value in obs.items() if name != "policy"}


def _clusters_first(measured: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.T if value.dim() == 2 else value for name, value in measured.items()}


def transition(
    features: Tensor,
    actions: Tensor,
    rewards: Tensor,
    next_features: Tensor,
    dones: Tensor,
    time_outs: Tensor | None = None,
) -> RolloutStorage.Transition:
    step = RolloutStorage.Transition()
    step.observations, step.next_observations = {"policy": features}, {"policy": next_features}
    step.actions, step.rewards, step.dones, step.time_outs = actions, rewards, dones, time_outs
    return step
