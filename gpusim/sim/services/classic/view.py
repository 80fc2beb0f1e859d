"""What learning agents see of the classic model."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from gpusim.sim.params import Params, cost_unit
from gpusim.sim.service import Observation
from gpusim.sim.view import AgentView, Shaping, symlog

REACH = 4.0  # A full action moves this many standard deviations of a step's arrivals.
MAX_LEVELS = 45


@dataclass(frozen=True)
class QueueAnchor:
    """The anchor is enough GPUs for the queue and for one step's expected arrivals."""

    slots: int
    required_key: ClassVar[str] = "expected_jobs"

    def locate(self, obs: Observation, reach: float) -> tuple[Tensor, Tensor]:
        rate = obs["expected_jobs"]
        span = (reach * rate.clamp_min(1).sqrt()).ceil()
        return (obs["queue_size"] + rate.round()) / self.slots, span / self.slots

    def load_and_queue(self, obs: Observation) -> Tensor:
        return torch.stack([obs["incoming_jobs"], obs["queue_size"]], -1).float() / self.slots

    def level(self, obs: Observation) -> Tensor:
        return obs["expected_jobs"] / self.slots


@dataclass(frozen=True)
class ClassicView(AgentView):
    slots: int
    has_cold_start: bool

    feature_params: ClassVar[tuple[str, ...]] = ("max_steps", "gpu_price")

    @property
    def onnx_inputs(self) -> list[str]:
        names = ["time_step", "queue_size", "incoming_jobs", "expected_jobs", "current_budget"]
        return names + ["active_gpus", "ready_gpus"] * self.has_cold_start

    def anchor(self, params: Params[float]) -> QueueAnchor:
        return QueueAnchor(self.slots)

    def features(self, params: Params, obs: Observation) -> list[Tensor]:
        slots, rate, max_steps = self.slots, obs["expected_jobs"], params.max_steps.float()
        per_deviation = rate.clamp_min(1).rsqrt()
        queue = obs["queue_size"].float()
        steps_left = max_steps - obs["time_step"].float()
        # The affordable slot-steps are capped, so that they stay finite with no budget or with free GPUs.
        affordable = (obs["current_budget"].float() * (slots / (params.gpu_price + 1e-30)).float()).clamp(0.0, 1e30)
        spare = affordable - queue - rate  # This is left over if the step serves everything in sight.
        columns = [
            (queue * per_deviation * 0.5).clamp_max(8),
            ((obs["incoming_jobs"] - rate) * per_deviation * 0.5).clamp(-8, 8),
            steps_left * (1 / max_steps),
            steps_left.clamp_max(4) * 0.25,
            (spare / (rate.clamp_min(1) * max_steps) * 4).clamp(-1, 4),
            # The best play changes sharply in the last few steps before the money runs out.
            (spare * per_deviation * 0.5).clamp(-4, 4),
            (affordable * per_deviation * 0.5).clamp_max(4),
        ]
        if self.has_cold_start:
            gpus = (obs["active_gpus"], obs["ready_gpus"])
            columns += [((count * slots - rate) * per_deviation * 0.25).clamp(-8, 8) for count in gpus]
        return columns

    def action_range(self, params: Params[float], reach: float) -> tuple[float, int]:
        gpus = math.ceil(REACH * reach * math.sqrt(max(params.arrival_rate, 1)))
        return REACH * reach, min(2 * gpus + 1, MAX_LEVELS)

    def shaping(self, params: Params[float]) -> Shaping:
        """Add a difference of potentials, which leaves the best policy as it is (Ng, Harada and Russell, 1999).

        The potential is the profit on the jobs that time and money still allow. It charges an idle GPU at once for
        the profit that its share of the budget would have made later, which a discount would hide.
        """
        price, max_steps, unit = params.gpu_price, params.max_steps, cost_unit(params)
        profit = max(0.0, params.job_revenue - price / self.slots)  # One job earns this.

        def jobs_allowed(obs: Observation) -> tuple[Tensor, Tensor]:
            steps_left = max_steps - obs["time_step"]
            by_time = torch.where(steps_left > 0, obs["queue_size"] + obs["expected_jobs"].double() * steps_left, 0.0)
            return by_time, obs["current_budget"].clamp_min(0) * (self.slots / (price or 1e-30))

        def shaped(obs: Observation, reward: Tensor, next_obs: Observation) -> Tensor:
            by_time, by_money = jobs_allowed(obs)
            gain = torch.minimum(*jobs_allowed(next_obs)) - torch.minimum(by_time, by_money)
            arrival_noise = (next_obs["incoming_jobs"] - obs["expected_jobs"]) * (by_time < by_money)  # Its mean is 0.
            reward = reward + profit * (gain.float() - arrival_noise)
            return reward * obs["expected_jobs"].clamp_min(1).rsqrt() / (4 * unit)

        return shaped

    def complete(self, params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
        zeros = torch.zeros_like(logged["queue_size"])
        return {"busy_slots": zeros, "expected_jobs": zeros + params.arrival_rate.float()} | logged


@dataclass(frozen=True)
class RegimeView(ClassicView):
    has_budget: bool
    regimes: int  # It is 0 where they are hidden.
    mean_rate: float
    feature_params: ClassVar[tuple[str, ...]] = ("max_steps", "initial_budget")

    def features(self, params: Params, obs: Observation) -> list[Tensor]:
        per_job, slots = 1 / max(self.mean_rate, 1), self.slots
        steps_left = params.max_steps.float() - obs["time_step"].float()
        columns = [
            symlog(obs["queue_size"].float() * per_job),
            (obs["incoming_jobs"].float() * per_job - 1).clamp_max(8),
            steps_left.clamp_max(16) * 0.0625,
            steps_left.clamp_max(4) * 0.25,
        ]
        if self.has_cold_start:
            gpus = (obs["active_gpus"], obs["next_ready_gpus"])
            columns += [(count.float() * (slots * per_job) - 1).clamp_max(8) for count in gpus]
        columns += [(obs["regime"] == regime).float() for regime in range(self.regimes)]
        if self.has_budget:
            share_left = (obs["current_budget"] / params.initial_budget).float().clamp(0, 1)
            columns += [share_left, steps_left / params.max_steps.float()]
        return columns

    def shaping(self, params: Params[float]) -> Shaping:
        """Use the classic potential at the mean rate. At the regime's own rate, every change would add noise."""
        classic_shaping = super().shaping(params)

        def at_mean_rate(obs: Observation) -> Observation:
            return {**obs, "expected_jobs": torch.full_like(obs["expected_jobs"], self.mean_rate)}

        return lambda obs, reward, next_obs: classic_shaping(at_mean_rate(obs), reward, at_mean_rate(next_obs))

    @property
    def onnx_inputs(self) -> list[str]:
        names = ["time_step", "queue_size", "incoming_jobs", "expected_jobs", *["current_budget"] * self.has_budget]
        names += ["active_gpus", "next_ready_gpus"] * self.has_cold_start
        return names + ["regime"] * (self.regimes > 0)
