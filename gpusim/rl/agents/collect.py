"""Step an env under a policy, and keep the transitions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from gpusim.runtime.scan import scan
from gpusim.sim.env import ClusterEnv
from gpusim.sim.service import Observation


class Transitions(NamedTuple):
    """Consecutive transitions of a batch of envs. Each tensor is [steps, envs, ...]."""

    obs: dict[str, Tensor]
    actions: Tensor
    next_obs: dict[str, Tensor]  # the observations after each step, before any reset
    rewards: Tensor
    dones: Tensor
    time_outs: Tensor


@torch.no_grad()
def collect(env: ClusterEnv, act: Callable[[Observation], tuple[Tensor, Tensor]], steps: int) -> Transitions:
    """Step the env `steps` times. `act` returns the actions to keep, and the GPU deltas that they stand for."""

    def one_step(obs: TensorDict, *_: object) -> tuple[TensorDict, Transitions]:
        actions, deltas = act(obs)
        after, reward, done, extras = env.step(deltas)
        return after, Transitions(dict(obs), actions, dict(extras["final_obs"]), reward, done, extras["time_outs"])

    return scan(one_step, env.get_observations(), None, range(steps))[1]
