"""Time the sampling of a replay buffer, and learning from it, beside other libraries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from rsl_rl import storage
from tensordict import TensorDict

from benchmarks.timing import Clock, Rates
from gpusim import ReplayBuffer
from gpusim.commands.config import compose
from gpusim.evaluation.problem import Problem
from gpusim.rl.training import Training

ENVS, STEPS, FEATURES, BATCH = 1024, 1024, 7, 4096
UPDATES = 4  # One call makes this many updates, as a training step does.


def sampling(clock: Clock, skipped: dict[str, str]) -> Rates:
    device, contenders = clock.device, {}
    features, column = torch.randn(STEPS, ENVS, FEATURES).to(device), torch.randn(STEPS, ENVS, 1).to(device)
    for name, build in {"gpusim": _ours, "rsl_rl": _rsl_rl, "TorchRL": _torchrl, "Stable-Baselines3": _sb3}.items():
        try:
            contenders[name] = (build(features, column), BATCH)
        except ImportError as reason:
            skipped[f"{name}'s buffer"] = str(reason)
    return clock.rates(contenders)


def updating(clock: Clock, agent: str, skipped: dict[str, str]) -> Rates:
    """Time sampling and the update, with two layers of 64 and batches of 512."""
    contenders: dict[str, tuple[Callable[[], Any], float]] = {}
    for name, mode in (("gpusim", "true"), ("gpusim, eager", "false")):
        training = Training(Problem.of(compose([f"agent={agent}", f"device={clock.device}", f"compile={mode}"])))
        learner: Any = training.learner
        for _ in range(100):
            learner.advance(0.0)  # This collects, and does not learn yet.
        contenders[name] = (partial(learner.agent.learn_from, learner.buffer, 0.95, UPDATES, 1), UPDATES)
    try:
        contenders["Stable-Baselines3"] = (_sb3_update(agent, learner.task.codec.levels, clock.device), UPDATES)
    except ImportError as reason:
        skipped[f"Stable-Baselines3's {agent}"] = str(reason)
    return clock.rates(contenders)


def _ours(features: torch.Tensor, column: torch.Tensor) -> Callable[[], Any]:
    ring = ReplayBuffer(ENVS, STEPS, {"policy": features[0]}, (1,), features.device)
    ring.add_bulk({"policy": features}, column, {"policy": features}, column, column > 2)
    return partial(ring.sample, BATCH)


def _rsl_rl(features: torch.Tensor, column: torch.Tensor) -> Callable[[], Any]:
    ring, step = (
        storage.ReplayBuffer(ENVS, ENVS * STEPS, device=str(features.device)),
        storage.ReplayBuffer.Transition(),
    )
    for rows, values in zip(features, column, strict=True):
        step.observations = step.next_observations = TensorDict({"policy": rows}, [ENVS])
        step.actions, step.rewards = values, values[:, 0]
        step.dones = step.terminated = values[:, 0] > 2
        ring.add_transition(step)
    return partial(ring.sample, BATCH)


def _torchrl(features: torch.Tensor, column: torch.Tensor) -> Callable[[], Any]:
    from torchrl import data

    fields = {"obs": features, "next_obs": features, "action": column, "reward": column, "done": column > 2}
    ring = data.ReplayBuffer(storage=data.LazyTensorStorage(ENVS * STEPS, device=features.device), batch_size=BATCH)
    ring.extend(TensorDict(fields, [STEPS, ENVS]).flatten())
    return ring.sample


def _sb3(features: torch.Tensor, column: torch.Tensor) -> Callable[[], Any]:
    from gymnasium.spaces import Box
    from stable_baselines3.common import buffers

    ring = buffers.ReplayBuffer(ENVS * STEPS, Box(-9, 9, (FEATURES,)), Box(-9, 9, (1,)), features.device, n_envs=ENVS)
    _fill(ring, features.cpu().numpy(), column.cpu().numpy())
    return partial(ring.sample, BATCH)


def _sb3_update(agent: str, levels: int, device: torch.device) -> Callable[[], Any]:
    import gymnasium
    import stable_baselines3
    from stable_baselines3.common.logger import Logger

    spaces: Any = type("Spaces", (gymnasium.Env,), {"observation_space": gymnasium.spaces.Box(-9, 9, (FEATURES,))})()
    spaces.action_space = gymnasium.spaces.Discrete(levels) if agent == "dqn" else gymnasium.spaces.Box(-1, 1, (1,))
    build = getattr(stable_baselines3, agent.upper())
    model = build("MlpPolicy", spaces, buffer_size=51_200, device=device, policy_kwargs={"net_arch": [64, 64]})
    model.set_logger(Logger(None, []))
    rng = np.random.default_rng(0)
    _fill(model.replay_buffer, rng.normal(size=(51_200, 1, FEATURES)), rng.random((51_200, 1, 1)))
    return partial(model.train, UPDATES, 512)


def _fill(ring: Any, features: np.ndarray, column: np.ndarray) -> None:
    for rows, values in zip(features, column, strict=True):
        ring.add(rows, rows, values, values[:, 0], values[:, 0] > 2, [{}] * len(rows))
