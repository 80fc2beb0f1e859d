"""Knative's Pod Autoscaler."""

import math

import torch
from torch import Tensor

from gpusim.autoscalers.controller import (
    EPSILON_S,
    Columns,
    Controller,
    Memory,
    keep_where,
    mean_over,
    push,
    read,
    register,
    rows_for,
)
from gpusim.settings.rules import KpaSettings
from gpusim.sim.observation import Observation
from gpusim.sim.params import Params

PROGRESS_DEADLINE_S = 600.0 + 30.0
MOST = 2**30


def per_pod_target(settings: KpaSettings) -> float:
    assert settings.target is not None
    cap = settings.container_concurrency if settings.metric == "concurrency" else 0
    return max(0.01, min(settings.target, cap or math.inf) * settings.target_utilization_percentage / 100)


class Kpa(Controller):
    loop_s = 2.0

    def __init__(self, column: Columns[KpaSettings], params: Params) -> None:
        super().__init__(params)
        self.least = column(lambda each: each.min_scale, torch.int32)
        self.most = column(lambda each: each.max_scale or MOST, torch.int32)
        self.metric = column.choice(lambda each: "arrival_rate" if each.metric == "rps" else "concurrency")
        self.target, self.window = column(per_pod_target), column(lambda each: each.window)
        self.panic_window = column(
            lambda each: max(1, math.floor(each.window * each.panic_window_percentage / 100 + 0.5))
        )
        self.threshold = column(lambda each: each.panic_threshold_percentage / 100)
        self.up_rate = column(lambda each: each.max_scale_up_rate)
        self.down_rate = column(lambda each: each.max_scale_down_rate)
        self.activation = column(lambda each: each.activation_scale if each.activation_scale > 1 else 0)
        self.delay = column(lambda each: max(0, math.ceil(each.scale_down_delay / self.tick_s) - 1), torch.int64)
        self.may_sleep = column(lambda each: each.enable_scale_to_zero, torch.bool)
        self.linger = column(lambda each: max(each.scale_to_zero_grace_period, each.scale_to_zero_pod_retention_period))
        self._metric_rows, self._delay_rows = rows_for(self.window / params.step_s, 2), rows_for(self.delay)

    def start(self, requested: Tensor, ready: Tensor) -> Memory:
        zero = torch.zeros_like(requested, dtype=torch.float64)
        return {
            "sums": register(self._metric_rows, zero),
            "recent": register(self._delay_rows, torch.zeros_like(requested)),
            # With pods already running it cannot know why, so it starts in panic and holds them.
            "panic_at": torch.where(ready > 1, zero, -math.inf),
            "peak": zero + ready * (ready > 1),
            "active_since": zero,
            "inactive_since": zero + math.inf,
        }

    def decide(
        self, memory: Memory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, Memory]:
        value, step_s = self.metric(lambda name: self.signal(obs, name)), self.params.step_s
        memory = memory | {"sums": push(memory["sums"], value, torch.add)}
        stable, panic = (
            mean_over(memory["sums"], torch.minimum(window, now + step_s) / step_s).round(decimals=6)
            for window in (self.window, self.panic_window)
        )
        wanted, ticked = self.recommend(memory, now, ready, stable, panic)
        result, ticked = self._scale_to_zero(ticked, now, requested, ready, wanted)
        if step_s >= self.loop_s:
            return result, ticked
        due = self.is_due(now, self.loop_s) | ((requested == 0) & (value > 0))
        return torch.where(due, result, requested), keep_where(due, ticked, memory)

    def recommend(
        self, memory: Memory, now: Tensor, ready: Tensor, stable: Tensor, panic: Tensor
    ) -> tuple[Tensor, Memory]:
        """From the means over the two windows to a pod count within min and max scale."""
        pods = ready.clamp_min(1).double()
        floor, ceiling = (pods / self.down_rate).floor(), (pods * self.up_rate).ceil()
        for_stable, for_panic = (stable / self.target).ceil(), (panic / self.target).ceil()
        calm, alarmed = (
            torch.maximum(raw.clamp(floor, ceiling), self.activation * (raw > 0)) for raw in (for_stable, for_panic)
        )

        panic_at = torch.where(for_panic / pods >= self.threshold, now, memory["panic_at"])
        in_panic = now - panic_at <= self.window + EPSILON_S
        peak = torch.maximum(memory["peak"], torch.maximum(calm, alarmed)) * in_panic
        recent = push(memory["recent"], torch.where(in_panic, peak, calm).clamp_max(MOST).int(), torch.maximum)
        wanted = read(recent, self.delay).clamp(self.least, self.most)
        return wanted, memory | {"panic_at": panic_at, "peak": peak, "recent": recent}

    def _scale_to_zero(
        self, memory: Memory, now: Tensor, requested: Tensor, ready: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Memory]:
        is_wanted, was_inactive = wanted > 0, memory["inactive_since"] < math.inf
        active_since = torch.where(is_wanted & (was_inactive | (requested == 0)), now, memory["active_since"])
        active_for = now - active_since + EPSILON_S
        first_pod_starts = (requested > 0) & (ready == 0) & (active_for < PROGRESS_DEADLINE_S)
        is_inactive = ~is_wanted & self.may_sleep & ~first_pod_starts & (active_for >= self.window)
        inactive_since = torch.where(is_inactive, torch.minimum(memory["inactive_since"], now), math.inf)
        sleeps = self.may_sleep & ((requested == 0) | (now - inactive_since + EPSILON_S >= self.linger))
        result = torch.where(is_wanted, wanted, torch.where(first_pod_starts, requested, (~sleeps).int()))
        return result, memory | {"active_since": active_since, "inactive_since": inactive_since}
