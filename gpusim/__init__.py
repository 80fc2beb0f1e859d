"""A GPU-native simulator of GPU-cluster autoscaling.

The names in `__all__` are the public interface. They load on first use, so that `gpusim --help` need not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpusim.agents.baseline import LinearFeatureBaseline, calculate_gae_advantages
    from gpusim.agents.demonstrations import load_demonstrations
    from gpusim.agents.dqn import DQN
    from gpusim.agents.env import AgentEnv
    from gpusim.agents.learner import Learner
    from gpusim.agents.off_policy import OffPolicyAgent
    from gpusim.api import aggregate, check, compare, make_env, make_evaluator, make_policy, read_trace, train, tune
    from gpusim.buffer import ReplayBuffer
    from gpusim.errors import GpusimError
    from gpusim.evaluation.evaluator import Evaluator
    from gpusim.exploration import GaussianNoise, WarmUpSampling
    from gpusim.policy.learned import load_policy
    from gpusim.prioritized import PrioritizedReplayBuffer
    from gpusim.sim.env import ClusterEnv

__version__ = "0.1.0"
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
    "load_demonstrations",
    "load_policy",
    "make_env",
    "make_evaluator",
    "make_policy",
    "read_trace",
    "train",
    "tune",
]

_HOMES = {
    "AgentEnv": "agents.env",
    "ClusterEnv": "sim.env",
    "DQN": "agents.dqn",
    "Evaluator": "evaluation.evaluator",
    "GaussianNoise": "exploration",
    "GpusimError": "errors",
    "Learner": "agents.learner",
    "LinearFeatureBaseline": "agents.baseline",
    "OffPolicyAgent": "agents.off_policy",
    "PrioritizedReplayBuffer": "prioritized",
    "ReplayBuffer": "buffer",
    "WarmUpSampling": "exploration",
    "calculate_gae_advantages": "agents.baseline",
    "load_demonstrations": "agents.demonstrations",
    "load_policy": "policy.learned",
    **dict.fromkeys(("make_env", "make_evaluator", "make_policy", "read_trace"), "api"),
    **dict.fromkeys(("aggregate", "check", "compare", "train", "tune"), "api"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpusim' has no attribute '{name}'")
    return getattr(importlib.import_module(f"gpusim.{_HOMES[name]}"), name)
