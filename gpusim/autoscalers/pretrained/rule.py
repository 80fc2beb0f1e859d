"""The pretrained policy. A network gives the fewest and the most replicas worth having, and the size stays between."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gpusim.autoscalers.pretrained.features import FLOOR, Facts, Memory, features, first_memory, remember
from gpusim.policy.rule import Rule
from gpusim.sim.service import Observation

Network = Callable[[Tensor], Tensor]  # It maps features [*B, F] to outputs [*B, 2].
LARGEST_OUTPUT = 8.0


class PretrainedBatch(NamedTuple):
    facts: Facts
    factor: Tensor  # 1 + headroom
    min_replicas: Tensor
    max_replicas: Tensor


class PretrainedMemory(NamedTuple):
    measured: Memory
    size: Tensor  # float32 [*B] the replicas that the policy last offered


@dataclass(frozen=True)
class Pretrained(Rule):
    network: Network

    def init(self, settings: PretrainedBatch, obs: Observation) -> PretrainedMemory:
        return PretrainedMemory(first_memory(settings.facts, obs), obs["active_gpus"].float())

    def act(
        self, settings: PretrainedBatch, memory: PretrainedMemory, obs: Observation
    ) -> tuple[Tensor, PretrainedMemory]:
        measured = remember(settings.facts, memory.measured, obs)
        outputs = self.network(features(settings.facts, measured, obs).movedim(0, -1))
        low, high = ((each * settings.factor).round() for each in band(measured.level, outputs))
        has_work = (obs["waiting_slots"] + obs["incoming_jobs"] > 0).float()
        size = memory.size.clamp(low, high).clamp(settings.min_replicas.maximum(has_work), settings.max_replicas)
        return size - obs["active_gpus"], PretrainedMemory(measured, size)


def band(level: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the size below which the fleet should grow, and that above which it should shrink."""
    lower, wider = outputs.clamp(-LARGEST_OUTPUT, LARGEST_OUTPUT).unbind(-1)
    low = (level + FLOOR) * (0.5 * lower + 0.4).exp()
    return low, low * (1 + functional.softplus(wider - 1))
