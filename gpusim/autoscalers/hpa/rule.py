"""This rule runs both algorithms of Kubernetes' HPA. Its arithmetic is float64, in upstream's order."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.batched import BatchedSettings, Choice, choose
from gpusim.autoscalers.controller import UNLIMITED, Controller
from gpusim.autoscalers.hpa.scale_events import Events, record
from gpusim.autoscalers.queries.expressions import Expression
from gpusim.autoscalers.queries.metrics import expression_of
from gpusim.autoscalers.queries.rule import query_key, with_queries
from gpusim.autoscalers.windows import init_window, push, read
from gpusim.policy.rule import RulePolicy
from gpusim.runtime.trees import tree_where
from gpusim.settings.rules import Behavior, HpaSettings, Metric, ScalingPolicy, ScalingRules
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec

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
    target: Tensor  # the target in thousandths, as Kubernetes counts
    activation_threshold: Tensor
    activation_signal: Choice  # The option is empty if there is no such signal.
    step_s: Tensor


class PolicyBatch(NamedTuple):
    type: Choice
    pods: Tensor
    share: Tensor  # the percent over 100
    period: Tensor  # int64 earlier syncs that count against the limit


class DirectionBatch(NamedTuple):
    """These are the settings of `behavior.scaleUp` or of `behavior.scaleDown`."""

    tolerance: Tensor
    oldest: Tensor  # int64 earlier syncs in the stabilisation window, or -1 if there is no window
    select: Choice
    policies: tuple[PolicyBatch, ...]
    kept: Tensor  # int32 earlier syncs whose events a new one cannot replace


class HpaBatch(NamedTuple):
    min_replicas: Tensor  # int32
    max_replicas: Tensor  # int32
    algorithm: Choice  # The algorithm is "plain", unless there is a `behavior`.
    starting_pods: Choice
    metrics: tuple[MetricBatch, ...]
    up: DirectionBatch
    down: DirectionBatch


class HpaMemory(NamedTuple):
    """The first three fields are windows of int32 [rows, *B]."""

    highest: Tensor  # the highest recent recommendation
    lowest: Tensor  # the lowest recent recommendation
    changes: Tensor  # Row k is the net change in replicas over the last k syncs.
    events: tuple[Events | None, Events | None]  # the events up and down, or None where forgetting cannot matter


@dataclass(frozen=True)
class Hpa(Controller):
    rows: tuple[int, int, int]  # the rows of the three windows in the memory
    places: tuple[int, int]  # the places for events up and down, or 0 if none are kept

    loop_s = 15.0
    max_sub_steps = 4

    def init(self, settings: HpaBatch, obs: Observation) -> HpaMemory:
        zero = torch.zeros_like(obs["active_gpus"])
        highest, lowest, changes = map(init_window, self.rows, (zero, zero + UNLIMITED, zero))
        up, down = (Events(init_window(n, zero), init_window(n, zero)) if n else None for n in self.places)
        return HpaMemory(highest, lowest, changes, (up, down))

    def decide(
        self, settings: HpaBatch, memory: HpaMemory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, HpaMemory]:
        result, synced = _sync(settings, memory, now == 0, requested, self.recommend(settings, requested, ready, obs))
        if self.sub_step_s >= self.loop_s:
            return result, synced
        return tree_where(self.is_due(now, self.loop_s), (result, synced), (requested, memory))

    def recommend(self, settings: HpaBatch, requested: Tensor, ready: Tensor, obs: Observation) -> Tensor:
        """Return the largest count that any metric asks for, or -1 where no metric is usable."""
        current, serving = requested.double(), ready.double()
        band = (1 - settings.down.tolerance, 1 + settings.up.tolerance)
        counts = [
            _recommendation(metric, self.value(metric, obs, serving), current, serving, band, settings.starting_pods)
            for metric in settings.metrics
        ]
        largest = reduce(torch.maximum, counts)
        if len(counts) > 1:  # While one metric is unusable, the others may only scale up.
            largest = torch.where((reduce(torch.minimum, counts) < 0) & (largest < current), -1, largest)
        return largest.clamp_max(UNLIMITED).int()

    def value(self, metric: MetricBatch, obs: Observation, ready: Tensor) -> Tensor:
        total = choose(metric.signal, lambda name: self.signal(obs, name, metric.step_s))
        return choose(metric.aggregate, lambda how: total if how == "sum" else total / ready.clamp_min(1))


def _recommendation(
    metric: MetricBatch,
    value: Tensor,
    current: Tensor,
    ready: Tensor,
    band: tuple[Tensor, Tensor],
    starting_pods: Choice,
) -> Tensor:
    value, target = (value * 1000).round(), metric.target

    def in_band(ratio: Tensor) -> Tensor:
        return (band[0] <= ratio) & (ratio <= band[1])

    def by_type(kind: str) -> Tensor:
        if kind == "AverageValue":
            return torch.where(in_band(value / (target * current)), current, (value / target).ceil())
        if kind == "Value":
            scaled = torch.where(in_band(value / target), current, (value / target * ready).ceil())
            return torch.where(current == 0, (value / target).ceil(), scaled)
        return choose(starting_pods, by_pods)

    def by_pods(phase: str) -> Tensor:
        """Count starting pods as idle on the way up. On the way down, count Running ones as at the target."""
        mean = (value / ready.clamp_min(1)).floor()  # Kubernetes cuts every mean to whole thousandths.
        ratio = mean / target
        filled = ((mean * ready + (current - ready) * target * (ratio < 1)) / current).floor() / target
        wanted = (filled * current).ceil()
        holds = in_band(filled) | ((filled - 1) * (ratio - 1) <= 0) | ((wanted - current) * (filled - 1) < 0)
        wanted = torch.where(holds, current, wanted)
        if phase == "Pending":
            wanted = torch.where(ratio > 1, wanted, torch.where(in_band(ratio), current, (ratio * ready).ceil()))
        return torch.where(ready > 0, wanted, -1)

    return choose(metric.type, by_type)


def _sync(
    settings: HpaBatch, memory: HpaMemory, is_first: Tensor, current: Tensor, wanted: Tensor
) -> tuple[Tensor, HpaMemory]:
    least, most = settings.min_replicas, settings.max_replicas
    bounded = torch.minimum(torch.maximum(current, least), most)
    acts = (bounded == current) & (wanted >= 0)
    high = torch.maximum(wanted * acts, current * is_first)  # The history starts with the current count.
    low = torch.minimum(torch.where(acts, wanted, UNLIMITED), torch.where(is_first, current, UNLIMITED))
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
    up, down = memory.events
    if up is not None:
        up, changes = record(up, (result - current).clamp_min(0), settings.up.kept, changes)
    if down is not None:
        down, changes = record(down, (result - current).clamp_max(0), settings.down.kept, changes)
    return result, HpaMemory(highs, lows, changes, (up, down))


def _stabilised(direction: DirectionBatch, window: Tensor, wanted: Tensor) -> Tensor:
    return torch.where(direction.oldest < 0, wanted, read(window, direction.oldest.clamp_min(0)))


def _rate_limit(direction: DirectionBatch, changes: Tensor, current: Tensor, is_up: bool) -> Tensor:
    """Return the furthest count that the scaling policies allow."""

    def allowed(policy: PolicyBatch) -> Tensor:
        base = (current - read(changes, policy.period)).double()

        def by_type(kind: str) -> Tensor:
            if kind == "Pods":
                return base + policy.pods if is_up else base - policy.pods
            return (base * (1 + policy.share)).ceil() if is_up else (base * (1 - policy.share)).trunc()

        return choose(policy.type, by_type)

    limits = [allowed(policy) for policy in direction.policies]

    def selected(how: str) -> Tensor:
        if how == "Disabled":
            return current
        limit = reduce(torch.maximum if (how == "Max") == is_up else torch.minimum, limits)
        return limit.clamp(-UNLIMITED, UNLIMITED).int()

    return choose(direction.select, selected)


def build(batch: BatchedSettings[HpaSettings], spec: EnvSpec) -> RulePolicy:
    return with_queries(*build_controller(batch, spec), spec, batch.device)


def build_controller(
    batch: BatchedSettings[HpaSettings], spec: EnvSpec
) -> tuple[Hpa, HpaBatch, tuple[Expression, ...]]:
    """Return the controller, its settings, and the queries that it expects in its observation."""
    tick_s = Hpa.tick_s(spec.model.step_s)
    (up, lowest_rows, up_rows, up_places), (down, highest_rows, down_rows, down_places) = (
        _direction(name, batch, tick_s) for name in ("up", "down")
    )
    metrics = (metric for each in (*batch.space, *batch.candidates) for metric in each.metrics)
    queries = tuple(dict.fromkeys(expression_of(each) for each in metrics if not each.is_plain))
    settings = HpaBatch(
        min_replicas=batch.tensor(lambda each: each.min_replicas, torch.int32),
        max_replicas=batch.tensor(lambda each: each.max_replicas, torch.int32),
        algorithm=batch.choice(lambda each: "plain" if each.behavior is None else "behavior"),
        starting_pods=batch.choice(lambda each: each.starting_pods),
        metrics=tuple(
            _metric(metric, queries, spec.model.step_s) for metric in batch.each_of(lambda each: each.metrics)
        ),
        up=up,
        down=down,
    )
    rows = (highest_rows, lowest_rows, max(up_rows, down_rows))
    return Hpa(spec.model.step_s, spec.model.service.slots, rows, (up_places, down_places)), settings, queries


def _metric(batch: BatchedSettings[Metric], queries: tuple[Expression, ...], step_s: float) -> MetricBatch:
    return MetricBatch(
        signal=batch.choice(
            lambda each: each.signal if each.is_plain else query_key(queries.index(expression_of(each)))
        ),
        type=batch.choice(lambda each: each.type),
        aggregate=batch.choice(lambda each: each.aggregate if each.is_plain and each.type != "Pods" else "sum"),
        target=(batch.tensor(lambda each: each.target) * 1000).round(),
        activation_threshold=batch.tensor(lambda each: each.activation_threshold),
        activation_signal=batch.choice(lambda each: each.activation_signal or ""),
        step_s=batch.divisor(step_s),
    )


def _direction(name: str, batch: BatchedSettings[HpaSettings], tick_s: float) -> tuple[DirectionBatch, int, int, int]:
    """Return a direction's settings, and the rows that they need for stabilisation, recent changes and events."""

    def rules_of(each: HpaSettings, direction: str = name) -> ScalingRules:
        return getattr(each.behavior or DEFAULT_BEHAVIOR, f"scale_{direction}")

    def syncs_within(seconds: float) -> int:
        """Count the earlier syncs in a period. A real sync comes slightly late, so one just this old is left out."""
        return math.ceil(seconds / tick_s) - 1

    def oldest(each: HpaSettings) -> int:
        seconds = rules_of(each).stabilization_window_seconds
        return syncs_within(DEFAULT_WINDOW_S[name] if seconds is None else seconds)

    def period(each: ScalingPolicy) -> int:
        return syncs_within(each.period_seconds)

    def forgets_after(each: HpaSettings) -> int | None:
        """Return the syncs for which an event is safe, or None unless the other direction looks back further."""
        longest = {
            way: max(map(period, rules_of(each, way).policies or DEFAULT_POLICIES[way])) for way in ("up", "down")
        }
        return longest[name] if longest[name] < max(longest.values()) else None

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
        kept=batch.tensor(lambda each: UNLIMITED if (syncs := forgets_after(each)) is None else syncs, torch.int32),
    )
    places = batch.largest(lambda each: 0 if (syncs := forgets_after(each)) is None else syncs + 1)
    return settings, batch.largest(oldest) + 1, max(policy.largest(period) for policy in policies) + 1, places
