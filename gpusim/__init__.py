"""A GPU-native simulator of GPU-cluster autoscaling.

The names in `__all__` are the public interface. They load on first use, so that `gpusim --help` need not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpusim.agents.baseline import LinearFeatureBaseline, calculate_gae_advantages
    from gpusim.agents.dqn import DQN
    from gpusim.api import compare, make_env, make_evaluator, make_policy, read_trace, train, tune
    from gpusim.buffer import ReplayBuffer
    from gpusim.errors import GpusimError
    from gpusim.evaluation.evaluator import Evaluator
    from gpusim.exploration import GaussianNoise, WarmUpSampling
    from gpusim.policy.learned import load_policy
    from gpusim.sim.env import ClusterEnv

__version__ = "0.1.0"
__all__ = [
    "DQN",
    "ClusterEnv",
    "Evaluator",
    "GaussianNoise",
    "GpusimError",
    "LinearFeatureBaseline",
    "ReplayBuffer",
    "WarmUpSampling",
    "calculate_gae_advantages",
    "compare",
    "load_policy",
    "make_env",
    "make_evaluator",
    "make_policy",
    "read_trace",
    "train",
    "tune",
]

_HOMES = {
    "ClusterEnv": "sim.env",
    "DQN": "agents.dqn",
    "Evaluator": "evaluation.evaluator",
    "GaussianNoise": "exploration",
    "GpusimError": "errors",
    "LinearFeatureBaseline": "agents.baseline",
    "ReplayBuffer": "buffer",
    "WarmUpSampling": "exploration",
    "calculate_gae_advantages": "agents.baseline",
    "load_policy": "policy.learned",
    **dict.fromkeys(("compare", "make_env", "make_evaluator", "make_policy", "read_trace", "train", "tune"), "api"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpusim' has no attribute '{name}'")
    return getattr(importlib.import_module(f"gpusim.{_HOMES[name]}"), name)
