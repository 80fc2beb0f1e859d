"""PPO through rsl_rl's own runner."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from gpusim.agents.learner import Task, learning_rate_share, seeded_weights
from gpusim.errors import GpusimError
from gpusim.networks import mlp
from gpusim.policy.learned import Actor, Architecture, LearnedPolicy
from gpusim.settings.agent import PPOSettings


class CodecEnv(VecEnv):
    """A `ClusterEnv` that takes the codec's actions and gives features and shaped rewards."""

    num_actions = 1

    def __init__(self, task: Task) -> None:
        env = task.env
        self.task, self.num_envs, self.device, self.cfg = task, env.num_envs, env.device, env.cfg
        self.max_episode_length = env.max_episode_length
        self._obs = env.get_observations()

    @property
    def episode_length_buf(self) -> Tensor:
        return self.task.env.episode_length_buf

    def get_observations(self) -> TensorDict:
        self._obs = self.task.env.get_observations()
        return self._obs.select("policy")

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        obs = self._obs
        self._obs, reward, done, extras = self.task.env.step(self.task.codec.decode(obs, actions))
        reward = self.task.shape_reward(obs, reward, extras["final_obs"])
        return self._obs.select("policy"), reward, done, {key: extras[key] for key in ("time_outs", "final_obs")}


class PPOLearner:
    def __init__(self, task: Task, settings: PPOSettings) -> None:
        os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # or rsl_rl.runners fails to import without git
        from rsl_rl.runners import OnPolicyRunner

        self.task, self.settings = task, settings
        if settings.minibatches > settings.rollout_steps * task.env.num_envs:
            raise GpusimError("a rollout has fewer transitions than agent.minibatches; raise env.num_envs")
        with seeded_weights(task.seed), contextlib.redirect_stdout(io.StringIO()):
            self.runner = OnPolicyRunner(CodecEnv(task), _runner_config(task, settings), None, str(task.env.device))
            actor = Actor(Architecture(task.num_features, 1, settings.hidden, "linear"))
        actor.network = self.runner.alg.get_policy().mlp
        self.policy = LearnedPolicy(actor, task.codec)
        self._generator = task.runtime.generator(task.seed, "agent")
        self._losses: dict[str, float] = {}
        self.runner.iteration_callbacks.append(lambda runner, iteration, losses, stats: self._losses.update(losses))

    def advance(self, progress: float) -> int:
        for group in self.runner.alg.optimizer.param_groups:
            group["lr"] = self.settings.learning_rate * learning_rate_share(self.settings, progress)
        with self._as_global_stream():
            self.runner.learn(1)
        return self.settings.rollout_steps * self.task.env.num_envs

    def metrics(self) -> dict[str, Tensor]:
        return {f"{name}_loss": torch.tensor(value) for name, value in self._losses.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"algorithm": self.runner.alg.save(), "generator": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.runner.alg.load(saved["algorithm"], None, strict=True)
        self._generator.set_state(saved["generator"])

    @contextlib.contextmanager
    def _as_global_stream(self) -> Iterator[None]:
        """rsl_rl draws from the global stream. Lend it this run's, which can be saved and restored."""
        device = self.task.env.device
        shared = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        callers = shared.get_state()
        shared.set_state(self._generator.get_state())
        try:
            yield
        finally:
            self._generator.set_state(shared.get_state())
            shared.set_state(callers)


def _runner_config(task: Task, settings: PPOSettings) -> dict[str, Any]:
    network = {"class_name": "MLPModel", "network_cfg": {"class_name": mlp, "hidden": settings.hidden}}
    distribution = {"class_name": "GaussianDistribution", "init_std": settings.initial_stddev, "std_type": "log"}
    return {
        "num_steps_per_env": settings.rollout_steps,
        "save_interval": 1,
        "check_for_nan": False,  # the training loop does
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": distribution},
        "critic": dict(network),
        "algorithm": {
            "class_name": "PPO",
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
