"""The strong baseline: size the fleet for the load expected one cold start ahead, and for the backlog."""

import math

import torch
from torch import Tensor

from gpusim.autoscalers.controller import Columns, Controller, Memory
from gpusim.settings.rules import PredictiveSettings
from gpusim.sim.load import load_gpus
from gpusim.sim.observation import Observation
from gpusim.sim.params import Params

IDLE_GPUS = 0.01  # a smoothed load never quite reaches zero


class Predictive(Controller):
    loop_s = math.inf

    def __init__(self, column: Columns[PredictiveSettings], params: Params) -> None:
        super().__init__(params)
        step_s = params.step_s
        self.least = column(lambda each: each.min_gpus)
        self.level_rate = column(lambda each: -math.expm1(-step_s / each.smoothing_s))
        self.trend_rate = column(lambda each: -math.expm1(-step_s / each.trend_s))
        self.release_rate = column(lambda each: -math.expm1(-step_s / each.release_s))
        self.lead = column(lambda each: each.trend_share * (params.cold_start + 1))
        self.factor, self.spare = column(lambda each: 1 + each.headroom), column(lambda each: each.spare_gpus)
        # Long jobs that wait are already part of the load.
        per_request = 0.0 if params.jobs is not None else params.job_work * step_s / params.slots
        self.per_waiting = column(lambda each: per_request / each.backlog_s)

    def start(self, requested: Tensor, ready: Tensor) -> Memory:
        zero = torch.zeros_like(requested, dtype=torch.float64)
        return {"level": zero, "slope": zero, "held": zero + requested}

    def decide(
        self, memory: Memory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, Memory]:
        waiting = self.signal(obs, "waiting")
        load = load_gpus(self.params, obs["incoming_jobs"].double(), obs["busy_slots"], waiting).double()
        before = torch.where(now == 0, load, memory["level"])
        level = torch.lerp(before, load, self.level_rate)
        slope = torch.lerp(memory["slope"], level - before, self.trend_rate)
        wanted = (level + self.lead * slope) * self.factor + self.spare + waiting * self.per_waiting
        held = torch.maximum(wanted, torch.lerp(memory["held"], wanted, self.release_rate))  # up at once, down slowly
        size = torch.maximum((held - IDLE_GPUS).ceil(), torch.maximum(self.least, (waiting > 0).double()))
        return size.clamp_max(self.params.max_gpus).int(), {"level": level, "slope": slope, "held": held}
