"""The predictive baseline sizes the fleet for the load expected one cold start ahead, and for the backlog."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.batched import BatchedSettings
from gpusim.autoscalers.descriptor import Autoscaler
from gpusim.autoscalers.spaces import Point
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.settings.rules import PredictiveSettings
from gpusim.sim.service import Observation, Service, mean_work, waiting_slots
from gpusim.sim.spec import EnvSpec

IDLE_GPUS = 0.01  # A size below this counts as zero, since a smoothed load never quite reaches zero.


class PredictiveBatch(NamedTuple):
    job_work: Tensor  # the slot-steps that the rule takes a job to need
    min_gpus: Tensor
    level_rate: Tensor  # Each of the three rates is the share of the way to its target that one step covers.
    trend_rate: Tensor
    release_rate: Tensor
    lead: Tensor  # the steps of the trend that the forecast adds
    factor: Tensor  # 1 + headroom
    spare_gpus: Tensor
    gpus_per_waiting: Tensor


class PredictiveMemory(NamedTuple):
    level: Tensor  # float64 [*B] the smoothed load, in GPUs
    trend: Tensor  # float64 [*B] the change of the level in one step
    size: Tensor  # float64 [*B] the fleet's size in GPUs, before rounding


@dataclass(frozen=True)
class Predictive(Rule):
    service: Service
    max_gpus: int

    def init(self, settings: PredictiveBatch, obs: Observation) -> PredictiveMemory:
        load = self._load(settings, obs)
        return PredictiveMemory(load, torch.zeros_like(load), obs["active_gpus"].double())

    def act(
        self, settings: PredictiveBatch, memory: PredictiveMemory, obs: Observation
    ) -> tuple[Tensor, PredictiveMemory]:
        waiting = waiting_slots(obs).double()
        level = torch.lerp(memory.level, self._load(settings, obs), settings.level_rate)
        trend = torch.lerp(memory.trend, level - memory.level, settings.trend_rate)
        forecast = level + settings.lead * trend
        for_queue = waiting * settings.gpus_per_waiting * (mean_work(settings.job_work, obs) / settings.job_work)
        wanted = forecast * settings.factor + settings.spare_gpus + for_queue
        # The fleet grows at once, and shrinks slowly.
        size = torch.maximum(wanted, torch.lerp(memory.size, wanted, settings.release_rate))
        gpus = torch.maximum((size - IDLE_GPUS).ceil(), torch.maximum(settings.min_gpus, (waiting > 0).double()))
        return gpus.clamp_max(self.max_gpus).int() - obs["active_gpus"], PredictiveMemory(level, trend, size)

    def _load(self, settings: PredictiveBatch, obs: Observation) -> Tensor:
        return self.service.load(settings.job_work, obs).double()


def build(batch: BatchedSettings[PredictiveSettings], spec: EnvSpec) -> RulePolicy:
    step_s = spec.model.step_s
    settings = PredictiveBatch(
        job_work=batch.tensor(lambda each: spec.nominal.job_work),
        min_gpus=batch.tensor(lambda each: each.min_gpus),
        level_rate=batch.tensor(lambda each: -math.expm1(-step_s / each.smoothing_s)),
        trend_rate=batch.tensor(lambda each: -math.expm1(-step_s / each.trend_s)),
        release_rate=batch.tensor(lambda each: -math.expm1(-step_s / each.release_s)),
        lead=batch.tensor(lambda each: each.trend_share * (spec.cold_start + 1)),
        factor=batch.tensor(lambda each: 1 + each.headroom),
        spare_gpus=batch.tensor(lambda each: each.spare_gpus),
        gpus_per_waiting=batch.tensor(
            lambda each: spec.model.service.waiting_work(spec.nominal.job_work) * step_s / each.backlog_s
        ),
    )
    return RulePolicy(Predictive(spec.model.service, spec.model.supply.max_gpus), settings)


def _with_defaults(rule: PredictiveSettings, spec: EnvSpec) -> PredictiveSettings:
    return replace(rule, min_gpus=spec.model.supply.min_gpus) if rule.min_gpus is None else rule


def _space(base: PredictiveSettings, point: Point) -> PredictiveSettings:
    return replace(
        base,
        min_gpus=point.lower_limit(),
        smoothing_s=point.log_uniform(5, 600),
        trend_s=point.log_uniform(120, 7200),
        trend_share=point.uniform(0, 1),
        headroom=round(point.log_uniform(0.1, 2.0, 3) - 0.15, 3),
        spare_gpus=round(point.log_uniform(0.5, 2 + point.peak_gpus / 4) - 0.5, 2),
        backlog_s=point.log_uniform(30, 20_000),
        release_s=point.log_uniform(15, 3600),
    )


PREDICTIVE = Autoscaler(PredictiveSettings, build, with_defaults=_with_defaults, space=_space)
