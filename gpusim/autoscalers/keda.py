"""KEDA's ScaledObject: its own loop moves between zero and one, and an HPA does the rest."""

import math

import torch
from torch import Tensor

from gpusim.autoscalers.controller import EPSILON_S, MAX_SUB_STEPS, Columns, Controller, Memory
from gpusim.autoscalers.hpa import Hpa
from gpusim.settings.rules import KedaSettings
from gpusim.sim.observation import Observation
from gpusim.sim.params import Params


class Keda(Controller):
    loop_s = Hpa.loop_s
    sub_steps_allowed = MAX_SUB_STEPS

    def __init__(self, column: Columns[KedaSettings], params: Params) -> None:
        super().__init__(params)
        self.hpa = Hpa(column.part(lambda each: each.hpa), params)
        self.least = column(lambda each: each.min_replica_count, torch.int32)
        self.has_idle_mode = column(lambda each: each.idle_replica_count is not None, torch.bool)
        self.polling_interval = column(lambda each: each.polling_interval)
        self.cooldown = column(lambda each: each.cooldown_period)
        self.initial_cooldown = column(lambda each: each.initial_cooldown_period)

    def start(self, requested: Tensor, ready: Tensor) -> Memory:
        return self.hpa.start(requested, ready) | {
            "last_active": torch.full_like(requested, -math.inf, dtype=torch.float64)
        }

    def decide(
        self, memory: Memory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, Memory]:
        current, synced = self.hpa.decide(memory, now, requested, ready, obs)
        active = torch.zeros_like(current, dtype=torch.bool)
        for metric in self.hpa.metrics:
            active = active | (metric.value(self, obs, ready) > metric.activation_threshold)
        due = self.is_due(now, self.polling_interval)
        last_active = torch.where(due & active, now, memory["last_active"])

        wakes = (current == 0) | (self.has_idle_mode & (current < self.least))
        cooled = torch.where(
            last_active < 0, now > self.initial_cooldown, now - last_active > self.cooldown + EPSILON_S
        )
        may_sleep = (self.least == 0) | self.has_idle_mode
        if_inactive = torch.where(may_sleep, current * ~cooled, torch.maximum(current, self.least))
        polled = torch.where(active, torch.where(wakes, self.least.clamp_min(1), current), if_inactive)
        return torch.where(due, polled, current), synced | {"last_active": last_active}
