"""Rules with no memory, whose one setting is a number of GPUs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpusim.autoscalers.batched import BatchedSettings
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.settings.rules import QueueSettings, StaticSettings
from gpusim.sim.params import Params
from gpusim.sim.service import Observation, waiting_slots


@dataclass(frozen=True)
class Static(Rule):
    def act(self, settings: Tensor, memory: None, obs: Observation) -> tuple[Tensor, None]:
        return settings - obs["active_gpus"], None


@dataclass(frozen=True)
class QueueRule(Rule):
    """Enough GPUs for what is waiting, and a fixed number more."""

    def act(self, settings: tuple[Tensor, Tensor | None], memory: None, obs: Observation) -> tuple[Tensor, None]:
        (extra_gpus, slots), waiting = settings, waiting_slots(obs)  # no slots: one a GPU
        gpus = waiting if slots is None else waiting / slots
        return (gpus.ceil() if gpus.is_floating_point() else gpus) + extra_gpus - obs["active_gpus"], None


def build_static(batch: BatchedSettings[StaticSettings], params: Params) -> RulePolicy:
    return RulePolicy(Static(), batch.tensor(lambda each: each.gpus, torch.int32))


def build_queue(batch: BatchedSettings[QueueSettings], params: Params) -> RulePolicy:
    slots = batch.divisor(params.service.slots) if params.service.slots > 1 else None
    return RulePolicy(QueueRule(), (batch.tensor(lambda each: each.extra_gpus, torch.int32), slots))
