"""Kubernetes' Horizontal Pod Autoscaler, with both of its algorithms. Arithmetic is float64 in upstream's order."""

import math

import torch
from torch import Tensor

from gpusim.autoscalers.controller import (
    MAX_SUB_STEPS,
    Columns,
    Controller,
    Memory,
    keep_where,
    push,
    read,
    register,
    rows_for,
)
from gpusim.settings.rules import Behavior, HpaSettings, Metric, ScalingPolicy, ScalingRules
from gpusim.sim.observation import Observation
from gpusim.sim.params import Params

DEFAULT_WINDOW_S = {"up": 0, "down": 300}
DEFAULT_POLICIES = {
    "up": (
        ScalingPolicy(type="Pods", value=4, period_seconds=15),
        ScalingPolicy(type="Percent", value=100, period_seconds=15),
    ),
    "down": (ScalingPolicy(type="Percent", value=100, period_seconds=15),),
}
MOST = 2**30
_DEFAULT_BEHAVIOR = Behavior()


class Hpa(Controller):
    loop_s = 15.0
    sub_steps_allowed = MAX_SUB_STEPS

    def __init__(self, column: Columns[HpaSettings], params: Params) -> None:
        super().__init__(params)
        self.least = column(lambda each: each.min_replicas, torch.int32)
        self.most = column(lambda each: each.max_replicas, torch.int32)
        self.algorithm = column.choice(lambda each: "plain" if each.behavior is None else "behavior")
        self.metrics = [_Metric(metric) for metric in column.each_of(lambda each: each.metrics)]
        behavior = column.part(lambda each: each.behavior or _DEFAULT_BEHAVIOR)
        self.up = _Direction("up", behavior.part(lambda each: each.scale_up), self.tick_s)
        self.down = _Direction("down", behavior.part(lambda each: each.scale_down), self.tick_s)
        # Without a behavior, a recommendation exactly one window old still counts.
        plain_oldest = math.floor(DEFAULT_WINDOW_S["down"] / self.tick_s)
        self.down.oldest = self.down.oldest.masked_fill(
            column(lambda each: each.behavior is None, torch.bool), plain_oldest
        )
        self._rows = {
            "highest": rows_for(self.down.oldest),
            "lowest": rows_for(self.up.oldest),
            "changes": max(self.up.change_rows, self.down.change_rows),
        }

    def start(self, requested: Tensor, ready: Tensor) -> Memory:
        zero = torch.zeros_like(requested)
        return {name: register(rows, zero + MOST if name == "lowest" else zero) for name, rows in self._rows.items()}

    def decide(
        self, memory: Memory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, Memory]:
        result, synced = self.sync(memory, now == 0, requested, self.recommend(requested, ready, obs))
        if self.sub_step_s >= self.loop_s:
            return result, synced
        due = self.is_due(now, self.loop_s)
        return torch.where(due, result, requested), keep_where(due, synced, memory)

    def recommend(self, requested: Tensor, ready: Tensor, obs: Observation) -> Tensor:
        """The largest count that any metric asks for, or -1 where none is usable."""
        current, serving = requested.double(), ready.double()
        band = (1 - self.down.tolerance, 1 + self.up.tolerance)
        each = [metric.recommend(metric.value(self, obs, serving), current, serving, band) for metric in self.metrics]
        if len(each) == 1:
            return each[0].clamp_max(MOST).int()
        smallest, largest = torch.stack(each).aminmax(dim=0)
        return (
            torch.where((smallest < 0) & (largest < current), -1, largest).clamp_max(MOST).int()
        )  # then only scale up

    def sync(self, memory: Memory, is_first: Tensor, current: Tensor, wanted: Tensor) -> tuple[Tensor, Memory]:
        bounded = torch.minimum(torch.maximum(current, self.least), self.most)
        acts = (bounded == current) & (wanted >= 0)
        high = torch.maximum(wanted * acts, current * is_first)  # the history starts with the current count
        low = torch.minimum(torch.where(acts, wanted, MOST), torch.where(is_first, current, MOST))
        highs, lows = push(memory["highest"], high, torch.maximum), push(memory["lowest"], low, torch.minimum)
        highest = self.down.stabilised(highs, wanted)

        def scaled(algorithm: str) -> Tensor:
            if algorithm == "plain":
                return torch.minimum(highest, (2 * current).clamp_min(4))
            goal = torch.minimum(torch.maximum(current, self.up.stabilised(lows, wanted)), highest)
            ceiling = torch.maximum(current, self.up.limit(memory["changes"], current))
            return goal.clamp(torch.minimum(current, self.down.limit(memory["changes"], current)), ceiling)

        result = torch.where(acts, self.algorithm(scaled).clamp(self.least, self.most), bounded * (current > 0))
        # Row k is the net change over the last k syncs.
        changes = torch.cat([memory["changes"][:1], memory["changes"][:-1] + (result - current)])
        return result, {"highest": highs, "lowest": lows, "changes": changes}


class _Metric:
    def __init__(self, column: Columns[Metric]) -> None:
        self.signal, self.type = column.choice(lambda each: each.signal), column.choice(lambda each: each.type)
        self.aggregate = column.choice(lambda each: "sum" if each.type == "Pods" else each.aggregate)
        self.target = (column(lambda each: each.target) * 1000).round()  # Kubernetes counts in thousandths
        self.activation_threshold = column(lambda each: each.activation_threshold)

    def value(self, controller: Controller, obs: Observation, ready: Tensor) -> Tensor:
        total = self.signal(lambda name: controller.signal(obs, name))
        return self.aggregate(lambda how: total if how == "sum" else total / ready.clamp_min(1))

    def recommend(self, value: Tensor, current: Tensor, ready: Tensor, band: tuple[Tensor, Tensor]) -> Tensor:
        value = (value * 1000).round()

        def in_band(ratio: Tensor) -> Tensor:
            return (band[0] <= ratio) & (ratio <= band[1])

        def by_type(kind: str) -> Tensor:
            if kind == "AverageValue":
                return torch.where(in_band(value / (self.target * current)), current, (value / self.target).ceil())
            if kind == "Value":
                return torch.where(in_band(value / self.target), current, (value / self.target * ready).ceil())
            # Starting pods report nothing. They count as idle on the way up, and as at the target on the way down.
            ratio = value / ready / self.target
            filled = (value + (current - ready) * self.target * (ratio < 1)) / current / self.target
            wanted = (filled * current).ceil()
            holds = in_band(filled) | ((filled - 1) * (ratio - 1) <= 0) | ((wanted - current) * (filled - 1) < 0)
            return torch.where(ready > 0, torch.where(holds, current, wanted), -1)

        return self.type(by_type)


class _Direction:
    """`behavior.scaleUp` or `behavior.scaleDown`. Its windows leave out what is exactly one window old."""

    def __init__(self, name: str, column: Columns[ScalingRules], tick_s: float) -> None:
        def ticks_back(seconds: int | None) -> int:
            return math.ceil((DEFAULT_WINDOW_S[name] if seconds is None else seconds) / tick_s) - 1

        self.is_up, self.tolerance = name == "up", column(lambda each: each.tolerance)
        self.oldest = column(lambda each: ticks_back(each.stabilization_window_seconds), torch.int64)
        self.select = column.choice(lambda each: each.select_policy)
        self.policies = []
        for policy in column.each_of(lambda each: each.policies or DEFAULT_POLICIES[name]):
            period = policy(lambda each: ticks_back(each.period_seconds), torch.int64)
            self.policies.append((policy.choice(lambda each: each.type), policy(lambda each: each.value), period))
        self.change_rows = max(rows_for(period) for _, _, period in self.policies)

    def stabilised(self, history: Tensor, wanted: Tensor) -> Tensor:
        return torch.where(self.oldest < 0, wanted, read(history, self.oldest.clamp_min(0)))

    def limit(self, changes: Tensor, current: Tensor) -> Tensor:
        def allowed(kind: str, value: Tensor, base: Tensor) -> Tensor:
            if kind == "Pods":
                return base + value if self.is_up else base - value
            return (base * (1 + value / 100)).ceil() if self.is_up else (base * (1 - value / 100)).trunc()

        limits = []
        for kind, value, period in self.policies:
            base = (current - read(changes, period)).double()
            limits.append(kind(lambda name: allowed(name, value, base)))  # noqa: B023

        def selected(how: str) -> Tensor:
            if how == "Disabled":
                return current
            limit = limits[0]
            for other in limits[1:]:
                limit = torch.maximum(limit, other) if (how == "Max") == self.is_up else torch.minimum(limit, other)
            return limit.clamp(-MOST, MOST).int()

        return self.select(selected)
