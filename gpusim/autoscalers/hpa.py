"""Kubernetes' Horizontal Pod Autoscaler, with both of its algorithms. Arithmetic is float64 in upstream's order."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.batched import BatchedSettings, Choice, choose
from gpusim.autoscalers.controller import MOST, Controller
from gpusim.autoscalers.windows import init_window, push, read
from gpusim.policy.rule import RulePolicy
from gpusim.runtime.trees import tree_where
from gpusim.settings.rules import Behavior, HpaSettings, Metric, ScalingPolicy, ScalingRules
from gpusim.sim.params import Params
from gpusim.sim.service import Observation

DEFAULT_WINDOW_S = {"up": 0, "down": 300}
DEFAULT_POLICIES = {
    "up": (
        ScalingPolicy(type="Pods", value=4, period_seconds=15),
        ScalingPolicy(type="Percent", value=100, period_seconds=15),
    ),
    "down": (ScalingPolicy(type="Percent", value=100, period_seconds=15),),
}
DEFAULT_BEHAVIOR = Behavior()


class MetricBatch(NamedTuple):
    signal: Choice
    type: Choice
    aggregate: Choice
    target: Tensor  # in thousandths, as Kubernetes counts
    activation_threshold: Tensor
    step_s: Tensor


class PolicyBatch(NamedTuple):
    type: Choice
    pods: Tensor
    share: Tensor  # the percent over 100
    period: Tensor  # int64 earlier syncs that count against the limit


class DirectionBatch(NamedTuple):
    """`behavior.scaleUp` or `behavior.scaleDown`."""

    tolerance: Tensor
    oldest: Tensor  # int64 earlier syncs in the stabilisation window; -1: there is no window
    select: Choice
    policies: tuple[PolicyBatch, ...]


class HpaBatch(NamedTuple):
    min_replicas: Tensor  # int32
    max_replicas: Tensor  # int32
    algorithm: Choice  # "plain", or the one that any `behavior` selects
    metrics: tuple[MetricBatch, ...]
    up: DirectionBatch
    down: DirectionBatch


class HpaMemory(NamedTuple):
    """Windows of int32 [rows, *B]."""

    highest: Tensor  # recommendation
    lowest: Tensor  # recommendation
    changes: Tensor  # row k: the net change in replicas over the last k syncs


@dataclass(frozen=True)
class Hpa(Controller):
    rows: tuple[int, int, int]  # of the three windows

    loop_s = 15.0
    max_sub_steps = 4

    def init(self, settings: HpaBatch, obs: Observation) -> HpaMemory:
        zero = torch.zeros_like(obs["active_gpus"])
        return HpaMemory(*map(init_window, self.rows, (zero, zero + MOST, zero)))

    def decide(
        self, settings: HpaBatch, memory: HpaMemory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, HpaMemory]:
        result, synced = _sync(settings, memory, now == 0, requested, self.recommend(settings, requested, ready, obs))
        if self.sub_step_s >= self.loop_s:
            return result, synced
        return tree_where(self.is_due(now, self.loop_s), (result, synced), (requested, memory))

    def recommend(self, settings: HpaBatch, requested: Tensor, ready: Tensor, obs: Observation) -> Tensor:
        """The largest count that any metric asks for, or -1 where none is usable."""
        current, serving = requested.double(), ready.double()
        band = (1 - settings.down.tolerance, 1 + settings.up.tolerance)
        smallest, *others = (
            _recommendation(metric, self.value(metric, obs, serving), current, serving, band)
            for metric in settings.metrics
        )
        largest = smallest
        for other in others:
            smallest, largest = torch.minimum(smallest, other), torch.maximum(largest, other)
        if others:  # with an unusable metric, the rest may only scale up
            largest = torch.where((smallest < 0) & (largest < current), -1, largest)
        return largest.clamp_max(MOST).int()

    def value(self, metric: MetricBatch, obs: Observation, ready: Tensor) -> Tensor:
        total = choose(metric.signal, lambda name: self.signal(obs, name, metric.step_s))
        return choose(metric.aggregate, lambda how: total if how == "sum" else total / ready.clamp_min(1))


def _recommendation(
    metric: MetricBatch, value: Tensor, current: Tensor, ready: Tensor, band: tuple[Tensor, Tensor]
) -> Tensor:
    value, target = (value * 1000).round(), metric.target

    def in_band(ratio: Tensor) -> Tensor:
        return (band[0] <= ratio) & (ratio <= band[1])

    def by_type(kind: str) -> Tensor:
        if kind == "AverageValue":
            return torch.where(in_band(value / (target * current)), current, (value / target).ceil())
        if kind == "Value":
            return torch.where(in_band(value / target), current, (value / target * ready).ceil())
        # Starting pods report nothing. They count as idle on the way up, and as at the target on the way down.
        ratio = value / ready / target
        filled = (value + (current - ready) * target * (ratio < 1)) / current / target
        wanted = (filled * current).ceil()
        holds = in_band(filled) | ((filled - 1) * (ratio - 1) <= 0) | ((wanted - current) * (filled - 1) < 0)
        return torch.where(ready > 0, torch.where(holds, current, wanted), -1)

    return choose(metric.type, by_type)


def _sync(
    settings: HpaBatch, memory: HpaMemory, is_first: Tensor, current: Tensor, wanted: Tensor
) -> tuple[Tensor, HpaMemory]:
    least, most = settings.min_replicas, settings.max_replicas
    bounded = torch.minimum(torch.maximum(current, least), most)
    acts = (bounded == current) & (wanted >= 0)
    high = torch.maximum(wanted * acts, current * is_first)  # the history starts with the current count
    low = torch.minimum(torch.where(acts, wanted, MOST), torch.where(is_first, current, MOST))
    highs, lows = push(memory.highest, high, torch.maximum), push(memory.lowest, low, torch.minimum)
    highest = _stabilised(settings.down, highs, wanted)

    def scaled(algorithm: str) -> Tensor:
        if algorithm == "plain":
            return torch.minimum(highest, (2 * current).clamp_min(4))
        goal = torch.minimum(torch.maximum(current, _stabilised(settings.up, lows, wanted)), highest)
        floor = torch.minimum(current, _rate_limit(settings.down, memory.changes, current, is_up=False))
        return goal.clamp(floor, torch.maximum(current, _rate_limit(settings.up, memory.changes, current, is_up=True)))

    result = torch.where(acts, choose(settings.algorithm, scaled).clamp(least, most), bounded * (current > 0))
    changes = torch.cat([memory.changes[:1], memory.changes[:-1] + (result - current)])
    return result, HpaMemory(highs, lows, changes)


def _stabilised(direction: DirectionBatch, window: Tensor, wanted: Tensor) -> Tensor:
    return torch.where(direction.oldest < 0, wanted, read(window, direction.oldest.clamp_min(0)))


def _rate_limit(direction: DirectionBatch, changes: Tensor, current: Tensor, is_up: bool) -> Tensor:
    """The furthest count that the scaling policies allow."""

    def allowed(policy: PolicyBatch) -> Tensor:
        base = (current - read(changes, policy.period)).double()

        def by_type(kind: str) -> Tensor:
            if kind == "Pods":
                return base + policy.pods if is_up else base - policy.pods
            return (base * (1 + policy.share)).ceil() if is_up else (base * (1 - policy.share)).trunc()

        return choose(policy.type, by_type)

    first, *others = map(allowed, direction.policies)

    def selected(how: str) -> Tensor:
        if how == "Disabled":
            return current
        limit = first
        for other in others:
            limit = torch.maximum(limit, other) if (how == "Max") == is_up else torch.minimum(limit, other)
        return limit.clamp(-MOST, MOST).int()

    return choose(direction.select, selected)


def build(batch: BatchedSettings[HpaSettings], params: Params) -> RulePolicy:
    tick_s = Hpa.tick_s(params.step_s)
    (up, lowest_rows, up_rows), (down, highest_rows, down_rows) = (
        _direction(name, batch, tick_s) for name in ("up", "down")
    )
    settings = HpaBatch(
        min_replicas=batch.tensor(lambda each: each.min_replicas, torch.int32),
        max_replicas=batch.tensor(lambda each: each.max_replicas, torch.int32),
        algorithm=batch.choice(lambda each: "plain" if each.behavior is None else "behavior"),
        metrics=tuple(_metric(metric, params.step_s) for metric in batch.each_of(lambda each: each.metrics)),
        up=up,
        down=down,
    )
    rows = (highest_rows, lowest_rows, max(up_rows, down_rows))
    return RulePolicy(Hpa(params.step_s, params.service.slots, rows), settings)


def _metric(batch: BatchedSettings[Metric], step_s: float) -> MetricBatch:
    return MetricBatch(
        signal=batch.choice(lambda each: each.signal),
        type=batch.choice(lambda each: each.type),
        aggregate=batch.choice(lambda each: "sum" if each.type == "Pods" else each.aggregate),
        target=(batch.tensor(lambda each: each.target) * 1000).round(),
        activation_threshold=batch.tensor(lambda each: each.activation_threshold),
        step_s=batch.divisor(step_s),
    )


def _direction(name: str, batch: BatchedSettings[HpaSettings], tick_s: float) -> tuple[DirectionBatch, int, int]:
    """-> the settings, and the rows that they need for stabilisation and for recent changes."""

    def rules_of(each: HpaSettings) -> ScalingRules:
        return getattr(each.behavior or DEFAULT_BEHAVIOR, f"scale_{name}")

    def syncs_within(seconds: float) -> int:
        """A sync that is exactly this old is left out."""
        return math.ceil(seconds / tick_s) - 1

    def oldest(each: HpaSettings) -> int:
        if each.behavior is None and name == "down":  # the plain algorithm still counts such a sync
            return math.floor(DEFAULT_WINDOW_S[name] / tick_s)
        seconds = rules_of(each).stabilization_window_seconds
        return syncs_within(DEFAULT_WINDOW_S[name] if seconds is None else seconds)

    def period(each: ScalingPolicy) -> int:
        return syncs_within(each.period_seconds)

    rules = batch.part(rules_of)
    policies = rules.each_of(lambda each: each.policies or DEFAULT_POLICIES[name])
    settings = DirectionBatch(
        tolerance=rules.tensor(lambda each: each.tolerance),
        oldest=batch.tensor(oldest, torch.int64),
        select=rules.choice(lambda each: each.select_policy),
        policies=tuple(
            PolicyBatch(
                type=policy.choice(lambda each: each.type),
                pods=policy.tensor(lambda each: each.value),
                share=policy.tensor(lambda each: each.value / 100),
                period=policy.tensor(period, torch.int64),
            )
            for policy in policies
        ),
    )
    return settings, batch.largest(oldest) + 1, max(policy.largest(period) for policy in policies) + 1
