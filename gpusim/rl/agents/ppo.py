"""PPO, trained by rsl_rl's own runner."""

import contextlib
import io
import os
from typing import Any

import torch
from rsl_rl import algorithms
from tensordict import TensorDict
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import as_global_stream, learning_rate_share, seeded_weights
from gpusim.rl.networks import mlp
from gpusim.rl.policy import Actor, Architecture
from gpusim.settings.agent import PPOSettings


class PPO(algorithms.PPO):
    """rsl_rl's PPO, corrected to bootstrap a time-out from the episode's final observation, not the one before it."""

    def process_env_step(
        self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]
    ) -> dict[str, Tensor]:
        final_values = self.critic(extras["final_obs"]).detach()[:, 0]
        return super().process_env_step(obs, rewards + self.gamma * final_values * extras["time_outs"], dones, {})


class PPOLearner:
    def __init__(self, task: AgentEnv, settings: PPOSettings) -> None:
        os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # Otherwise rsl_rl.runners cannot be imported without git.
        from rsl_rl.runners import OnPolicyRunner

        self.task, self.settings = task, settings
        if settings.minibatches > settings.rollout_steps * task.env.num_envs:
            raise GpusimError("a rollout has fewer transitions than agent.minibatches; raise env.num_envs")
        with seeded_weights(task.seed), contextlib.redirect_stdout(io.StringIO()):
            self.runner = OnPolicyRunner(task, _runner_config(task, settings), None, str(task.env.device))
            actor = Actor(Architecture(task.num_features, 1, settings.hidden, "linear"))
        actor.network = self.runner.alg.get_policy().mlp
        self.policy = task.policy(actor)
        self._generator = task.runtime.generator(task.seed, "agent")
        self._losses: dict[str, float] = {}
        self.runner.iteration_callbacks.append(lambda runner, iteration, losses, stats: self._losses.update(losses))

    def advance(self, progress: float) -> int:
        for group in self.runner.alg.optimizer.param_groups:
            group["lr"] = self.settings.learning_rate * learning_rate_share(self.settings, progress)
        with as_global_stream(self._generator):
            self.runner.learn(1)
        return self.settings.rollout_steps * self.task.env.num_envs

    def metrics(self) -> dict[str, Tensor]:
        return {f"{name}_loss": torch.tensor(value) for name, value in self._losses.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"algorithm": self.runner.alg.save(), "generator": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.runner.alg.load(saved["algorithm"], None, strict=True)
        self._generator.set_state(saved["generator"])


def _runner_config(task: AgentEnv, settings: PPOSettings) -> dict[str, Any]:
    network = {"class_name": "MLPModel", "network_cfg": {"class_name": mlp, "hidden": settings.hidden}}
    distribution = {"class_name": "GaussianDistribution", "init_std": settings.initial_stddev, "std_type": "log"}
    return {
        "num_steps_per_env": settings.rollout_steps,
        "save_interval": 1,
        "check_for_nan": False,  # The training loop checks.
        "obs_groups": {"actor": ["policy"], "critic": ["policy", *["critic"] * settings.privileged_critic]},
        "actor": network | {"distribution_cfg": distribution},
        "critic": dict(network),
        "algorithm": {
            "class_name": PPO,
            "num_learning_epochs": settings.epochs,
            "num_mini_batches": settings.minibatches,
            "clip_param": settings.clip,
            "gamma": task.discount,
            "lam": settings.gae_lambda,
            "entropy_coef": settings.entropy_bonus,
            "learning_rate": settings.learning_rate,
            "schedule": "fixed",
            "use_clipped_value_loss": False,
        },
    }
