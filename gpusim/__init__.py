"""A GPU-native simulator of GPU-cluster autoscaling.

The names in `__all__` are the public interface. They load on first use, so that `gpusim --help` need not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gpusim.common import __version__ as __version__

if TYPE_CHECKING:
    from gpusim.commands.api import (
        aggregate,
        check,
        compare,
        make_env,
        make_evaluator,
        make_policy,
        pull,
        read_trace,
        score,
        train,
        tune,
    )
    from gpusim.commands.evaluator import Evaluator
    from gpusim.common.errors import GpusimError
    from gpusim.rl.agents.baseline import LinearFeatureBaseline, calculate_gae_advantages
    from gpusim.rl.agents.demonstrations import load_demonstrations
    from gpusim.rl.agents.dqn import DQN
    from gpusim.rl.agents.env import AgentEnv
    from gpusim.rl.agents.learner import Learner
    from gpusim.rl.agents.off_policy import OffPolicyAgent
    from gpusim.rl.buffer import ReplayBuffer
    from gpusim.rl.exploration import GaussianNoise, WarmUpSampling
    from gpusim.rl.policy import load_policy
    from gpusim.rl.prioritized import PrioritizedReplayBuffer
    from gpusim.runtime.memory import keep_freed_memory
    from gpusim.sim.env import ClusterEnv

__all__ = [
    "DQN",
    "AgentEnv",
    "ClusterEnv",
    "Evaluator",
    "GaussianNoise",
    "GpusimError",
    "Learner",
    "LinearFeatureBaseline",
    "OffPolicyAgent",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "WarmUpSampling",
    "aggregate",
    "calculate_gae_advantages",
    "check",
    "compare",
    "keep_freed_memory",
    "load_demonstrations",
    "load_policy",
    "make_env",
    "make_evaluator",
    "make_policy",
    "pull",
    "read_trace",
    "score",
    "train",
    "tune",
]

_HOMES = {
    "commands.api": "aggregate check compare make_env make_evaluator make_policy pull read_trace score train tune",
    "commands.evaluator": "Evaluator",
    "common.errors": "GpusimError",
    "rl.agents.baseline": "LinearFeatureBaseline calculate_gae_advantages",
    "rl.agents.demonstrations": "load_demonstrations",
    "rl.agents.dqn": "DQN",
    "rl.agents.env": "AgentEnv",
    "rl.agents.learner": "Learner",
    "rl.agents.off_policy": "OffPolicyAgent",
    "rl.buffer": "ReplayBuffer",
    "rl.exploration": "GaussianNoise WarmUpSampling",
    "rl.policy": "load_policy",
    "rl.prioritized": "PrioritizedReplayBuffer",
    "runtime.memory": "keep_freed_memory",
    "sim.env": "ClusterEnv",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"gpusim.{module}"), name)
    raise AttributeError(f"module 'gpusim' has no attribute '{name}'")
