"""The policies that an agent must beat to have learned anything: one action throughout, and random ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpusim.policy.codec import Codec
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.sim.service import Observation
from gpusim.workloads.threefry import threefry


@dataclass(frozen=True)
class _Constant(Rule):
    codec: Codec
    reads_features: bool

    def act(self, settings: Tensor, memory: None, obs: Observation) -> tuple[Tensor, None]:
        return self.codec.decode(obs, settings[..., None]), None


class ConstantPolicy(RulePolicy):
    """A policy that always takes the same `actions`, which are [1] or [candidates, 1]."""

    def __init__(self, codec: Codec, actions: Tensor) -> None:
        super().__init__(_Constant(codec, codec.reads_features), actions)


@dataclass(frozen=True)
class _Random(Rule):
    """A rule whose settings are the two words of a random key, and whose memory is each cluster's number."""

    codec: Codec
    reads_features: bool

    def init(self, settings: tuple[Tensor, Tensor], obs: Observation) -> Tensor:
        return torch.ones_like(obs["time_step"]).cumsum(-1, dtype=torch.int32)

    def act(self, settings: tuple[Tensor, Tensor], memory: Tensor, obs: Observation) -> tuple[Tensor, Tensor]:
        bits = threefry(settings, (memory, obs["time_step"]))[0]
        return self.codec.decode(obs, (bits.float() * 2**-31)[..., None]), memory


class RandomPolicy(RulePolicy):
    """A policy that draws uniformly from the actions that an agent has."""

    def __init__(self, codec: Codec, seed: int, device: torch.device) -> None:
        key = torch.tensor([[seed % 2**31], [0]], dtype=torch.int32, device=device).unbind()
        super().__init__(_Random(codec, codec.reads_features), key)

    def __call__(self, obs: Observation) -> Tensor:
        self.settings = (self.settings[0], self.settings[1] + 1)  # Otherwise a cluster's episodes would be alike.
        return super().__call__(obs)
