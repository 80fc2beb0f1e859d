"""A policy that runs outside Kubernetes offers its replicas as a gauge, and a stock KEDA or HPA applies that."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.policy.rule import Rule, RulePolicy
from gpusim.sim.service import Observation
from gpusim.sim.tensors import delay_line, push

DELAY_S = 15.0  # On average the gauge waits half a scrape interval, and then half a sync period of the HPA.
TOLERANCE = 0.1  # An HPA ignores a gauge that is within this share of the current replicas.


class GaugeMemory(NamedTuple):
    own: Any  # the memory of the rule behind the gauge
    offered: Tensor  # [delay + 1, *B] the gauge's values that are on their way to the HPA


@dataclass(frozen=True)
class ThroughGauge(Rule):
    """This rule applies what `rule` wants after `delay` steps, unless that is within the HPA's tolerance."""

    rule: Rule
    delay: int
    reads_features: bool
    is_pure: bool

    def init(self, settings: Any, obs: Observation) -> GaugeMemory:
        return GaugeMemory(self.rule.init(settings, obs), delay_line(obs["active_gpus"].float(), self.delay))

    def starting_at(self, settings: Any, first_step: Tensor) -> Any:
        return self.rule.starting_at(settings, first_step)

    def act(self, settings: Any, memory: GaugeMemory, obs: Observation) -> tuple[Tensor, GaugeMemory]:
        delta, own = self.rule.act(settings, memory.own, obs)
        current = obs["active_gpus"].float()
        offered = push(memory.offered[1:], current + delta)
        change = offered[0] - current
        return torch.where(change.abs() <= TOLERANCE * current, 0.0, change), GaugeMemory(own, offered)


def delay_steps(step_s: float) -> int:
    return math.ceil(DELAY_S / step_s - 0.5)


def through_gauge(policy: RulePolicy, step_s: float) -> RulePolicy:
    rule = ThroughGauge(policy.rule, delay_steps(step_s), policy.rule.reads_features, policy.rule.is_pure)
    return RulePolicy(rule, policy.settings, policy.capacity)
