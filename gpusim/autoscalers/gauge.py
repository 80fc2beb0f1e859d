"""A policy that runs outside Kubernetes offers its replicas as a gauge, and a stock KEDA or HPA applies that."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.policy.rule import Rule, RulePolicy
from gpusim.runtime import Runtime
from gpusim.settings.rules import Behavior, KedaSettings, Metric, ScalingPolicy, ScalingRules
from gpusim.sim.service import Observation
from gpusim.sim.tensors import delay_line, push

SCRAPE_S = SYNC_S = 15  # Prometheus scrapes the gauge this often, and KEDA and its HPA read it this often.
DELAY_S = (SCRAPE_S + SYNC_S) / 2  # On average the gauge waits half of each.
TOLERANCE = 0.1  # An HPA ignores a gauge that is within this share of the current replicas.


class GaugeMemory(NamedTuple):
    own: Any  # the memory of the rule behind the gauge
    offered: Tensor  # [delay + 1, *B] the gauge's values that are on their way to the HPA


@dataclass(frozen=True)
class ThroughGauge(Rule):
    """This rule applies what `rule` wants after `delay` steps, unless that is within the HPA's tolerance."""

    rule: Rule
    delay: int
    wakes_one: bool  # KEDA starts one replica from zero, and a step ends before the HPA can add the others.
    reads_features: bool
    is_pure: bool

    def init(self, settings: Any, obs: Observation) -> GaugeMemory:
        return GaugeMemory(self.rule.init(settings, obs), delay_line(obs["active_gpus"].float(), self.delay))

    def starting_at(self, settings: Any, first_step: Tensor, runtime: Runtime) -> Any:
        return self.rule.starting_at(settings, first_step, runtime)

    def act(self, settings: Any, memory: GaugeMemory, obs: Observation) -> tuple[Tensor, GaugeMemory]:
        delta, own = self.rule.act(settings, memory.own, obs)
        current = obs["active_gpus"].float()
        offered = push(memory.offered[1:], current + delta)
        change = offered[0] - current
        if self.wakes_one:
            change = torch.where(current == 0, change.clamp_max(1), change)
        return torch.where(change.abs() <= TOLERANCE * current, 0.0, change), GaugeMemory(own, offered)


def delay_steps(step_s: float) -> int:
    return math.ceil(DELAY_S / step_s - 0.5)


def through_gauge(policy: RulePolicy, step_s: float) -> RulePolicy:
    own = policy.rule
    rule = ThroughGauge(own, delay_steps(step_s), step_s <= SYNC_S, own.reads_features, own.is_pure)
    return RulePolicy(rule, policy.settings, policy.capacity)


def behind_gauge(policy: RulePolicy) -> RulePolicy:
    """Undo `through_gauge`, and return the policy whose sizes the gauge offers."""
    assert isinstance(policy.rule, ThroughGauge)
    return RulePolicy(policy.rule.rule, policy.settings, policy.capacity)


def keda_settings(least: int, most: int) -> KedaSettings:
    """Return the ScaledObject that `ThroughGauge` describes. It has no window, no cooldown and no limit on the rate."""
    whole_fleet = ScalingPolicy(type="Pods", value=most, period_seconds=SYNC_S)
    at_once = ScalingRules(stabilization_window_seconds=0, tolerance=TOLERANCE, policies=(whole_fleet,))
    return KedaSettings(
        min_replica_count=least,
        max_replica_count=most,
        polling_interval=SYNC_S,
        cooldown_period=0,
        metric=Metric(target=1),
        behavior=Behavior(scale_up=at_once, scale_down=at_once),
    )
