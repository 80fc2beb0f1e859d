"""Other libraries' agents on gpusim's batched env, with its features, actions, shaped reward and network size."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from rsl_rl.runners import OffPolicyRunner
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from gpusim.policy import Policy
from gpusim.rl.agents.env import AgentEnv

Tick = Callable[[Policy], bool]  # It is called after every vector step or iteration, and False stops the run.
TOTAL_STEPS = 1_500_000  # gpusim's own schedules have this length.

# Each agent's first settings mirror gpusim's defaults. `race --tune` times them all.
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "sb3 dqn": [
        {"learning_rate": 2e-3, "batch_size": 512, "gradient_steps": 4},
        {"learning_rate": 5e-3, "batch_size": 256, "gradient_steps": 2},
        {"learning_rate": 1e-3, "batch_size": 1024, "gradient_steps": 1},
    ],
    "sb3 ppo": [
        {"learning_rate": 2e-3, "n_steps": 16, "batch_size": 2048, "n_epochs": 4},
        {"learning_rate": 5e-3, "n_steps": 8, "batch_size": 1024, "n_epochs": 4},
        {"learning_rate": 3e-4, "n_steps": 16, "batch_size": 512, "n_epochs": 10},
    ],
    "rsl_rl sac": [
        {"critic_learning_rate": 2e-3, "actor_learning_rate": 1e-3, "batch_size": 512, "num_updates": 4},
        {"critic_learning_rate": 3e-4, "actor_learning_rate": 3e-4, "batch_size": 2048, "num_updates": 2},
        {
            "critic_learning_rate": 2e-3,
            "actor_learning_rate": 1e-3,
            "batch_size": 512,
            "num_updates": 4,
            "critic_loss_type": "mse",
        },
    ],
}


class LevelsEnv(VecEnv):
    """The discrete actions of `agent=dqn`, for Stable-Baselines3."""

    def __init__(self, task: AgentEnv) -> None:
        self.task = task
        features = gymnasium.spaces.Box(-np.inf, np.inf, (task.num_features,))
        super().__init__(task.env.num_envs, features, gymnasium.spaces.Discrete(task.codec.levels))
        self.infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]  # No classic episode times out.

    def action_of(self, levels: Tensor) -> Tensor:
        return levels[..., None] * (2 / (self.task.codec.levels - 1)) - 1

    def reset(self) -> np.ndarray:
        return self.task.get_observations()["policy"].numpy()

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = self.action_of(torch.as_tensor(actions))

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        obs, reward, done, _ = self.task.step(self.actions)
        return obs["policy"].numpy(), reward.numpy(), done.numpy(), self.infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs

    def _unused(self, *args: Any, **kwargs: Any) -> Any:
        return []

    close = set_attr = env_method = env_is_wrapped = _unused


def run_peer(name: str, task: AgentEnv, settings: dict[str, Any], tick: Tick) -> None:
    if name == "rsl_rl sac":
        _run_rsl_rl_sac(task, settings, tick)
        return
    env = LevelsEnv(task)
    common: dict[str, Any] = {
        "gamma": task.discount,
        "seed": task.seed,
        "device": "cpu",
        "policy_kwargs": {"net_arch": [64, 64]},
    }
    model: Any
    if name == "sb3 dqn":
        exploration: dict[str, Any] = {
            "exploration_initial_eps": 0.3,
            "exploration_final_eps": 0.05,
            "exploration_fraction": 1.0,
        }
        replay: dict[str, Any] = {
            "buffer_size": 512 * 512,
            "learning_starts": 3000,
            "train_freq": 1,
            "target_update_interval": 512,
            "tau": 0.2,
        }
        model = stable_baselines3.DQN("MlpPolicy", env, **common, **exploration, **replay, **settings)
    else:
        model = stable_baselines3.PPO("MlpPolicy", env, **common, gae_lambda=0.8, ent_coef=0.005, **settings)

    def policy(obs: Any) -> Tensor:
        return task.codec.decode(obs, env.action_of(model.policy._predict(obs["policy"], deterministic=True)))

    model.learn(100 * TOTAL_STEPS if name == "sb3 ppo" else 4 * TOTAL_STEPS, lambda *_: tick(policy))


def _run_rsl_rl_sac(task: AgentEnv, settings: dict[str, Any], tick: Tick) -> None:
    network = {"hidden_dims": [64, 64], "activation": "relu"}
    config = {
        "num_steps_per_env": 1,
        "save_interval": 1,
        "check_for_nan": False,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": {
            "class_name": "MLPModel",
            "distribution_cfg": {"class_name": "SquashedGaussianDistribution"},
            **network,
        },
        "critic": {"class_name": "QMLPModel", **network},
        "algorithm": {
            "class_name": "SAC",
            "gamma": task.discount,
            "tau": 0.05,
            "num_warmup_transitions": 3000,
            "replay_buffer_capacity": 512 * 512,
            **settings,
        },
    }
    torch.manual_seed(task.seed)
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OffPolicyRunner(task, config, None, "cpu")
    actor = runner.alg.get_policy()
    while tick(lambda obs: task.codec.decode(obs, actor(obs))):
        runner.learn(1)
