"""KEDA's own loop moves a fleet between zero and one replica, and an HPA does the rest."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.batched import BatchedSettings
from gpusim.autoscalers.controller import EPSILON_S, Controller
from gpusim.autoscalers.hpa import rule as hpa
from gpusim.autoscalers.queries.rule import with_queries
from gpusim.policy.rule import RulePolicy
from gpusim.settings.rules import KedaSettings
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec


class KedaBatch(NamedTuple):
    hpa: hpa.HpaBatch
    min_replicas: Tensor  # int32
    has_idle_mode: Tensor  # bool
    polling_interval_s: Tensor
    cooldown_s: Tensor
    initial_cooldown_s: Tensor


class KedaMemory(NamedTuple):
    hpa: hpa.HpaMemory
    last_active: Tensor  # float64 [*B] the time in seconds of the last poll at which a trigger was active


@dataclass(frozen=True)
class Keda(Controller):
    autoscaler: hpa.Hpa

    loop_s = hpa.Hpa.loop_s
    max_sub_steps = hpa.Hpa.max_sub_steps

    @classmethod
    def longest_exact_step_s(cls, settings: KedaSettings) -> float:
        polls_faster = settings.polling_interval < cls.loop_s
        return settings.polling_interval if polls_faster else super().longest_exact_step_s(settings)

    def init(self, settings: KedaBatch, obs: Observation) -> KedaMemory:
        never = torch.full_like(obs["active_gpus"], -math.inf, dtype=torch.float64)
        return KedaMemory(self.autoscaler.init(settings.hpa, obs), never)

    def decide(
        self, settings: KedaBatch, memory: KedaMemory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, KedaMemory]:
        current, synced = self.autoscaler.decide(settings.hpa, memory.hpa, now, requested, ready, obs)
        active = torch.zeros_like(current, dtype=torch.bool)
        for metric in settings.hpa.metrics:
            active = active | (self.autoscaler.value(metric, obs, ready) > metric.activation_threshold)
            for name, is_chosen in metric.activation_signal.items():
                if name:
                    active = active | (
                        is_chosen & (self.signal(obs, name, metric.step_s) > metric.activation_threshold)
                    )
        due = self.is_due(now, settings.polling_interval_s)
        last_active = torch.where(due & active, now, memory.last_active)

        least = settings.min_replicas
        wakes = (current == 0) | (settings.has_idle_mode & (current < least))
        cooled = torch.where(
            last_active < 0, now > settings.initial_cooldown_s, now - last_active > settings.cooldown_s + EPSILON_S
        )
        may_sleep = (least == 0) | settings.has_idle_mode
        if_inactive = torch.where(may_sleep, current * ~cooled, torch.maximum(current, least))
        polled = torch.where(active, torch.where(wakes, least.clamp_min(1), current), if_inactive)
        return torch.where(due, polled, current), KedaMemory(synced, last_active)


def build(batch: BatchedSettings[KedaSettings], spec: EnvSpec) -> RulePolicy:
    autoscaler, hpa_settings, queries = hpa.build_controller(batch.part(lambda each: each.hpa), spec)
    settings = KedaBatch(
        hpa=hpa_settings,
        min_replicas=batch.tensor(lambda each: each.min_replica_count, torch.int32),
        has_idle_mode=batch.tensor(lambda each: each.idle_replica_count is not None, torch.bool),
        polling_interval_s=batch.tensor(lambda each: each.polling_interval),
        cooldown_s=batch.tensor(lambda each: each.cooldown_period),
        initial_cooldown_s=batch.tensor(lambda each: each.initial_cooldown_period),
    )
    rule = Keda(spec.model.step_s, spec.model.service.slots, autoscaler)
    return with_queries(rule, settings, queries, spec, batch.device)
