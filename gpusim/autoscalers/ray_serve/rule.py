"""This rule runs Ray Serve's default autoscaling policy, as of Ray 2.61."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.batched import BatchedSettings, Choice, choose
from gpusim.autoscalers.controller import EPSILON_S, Controller, concurrency
from gpusim.autoscalers.windows import init_window, mean_over, push, read
from gpusim.policy.rule import RulePolicy
from gpusim.runtime.trees import tree_where
from gpusim.settings.rules import RayServeSettings
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec

_COMBINE: dict[str, Callable[..., Tensor]] = {"mean": torch.add, "max": torch.maximum, "min": torch.minimum}


class RayServeBatch(NamedTuple):
    min_replicas: Tensor
    max_replicas: Tensor
    target: Tensor  # the ongoing requests for each replica
    up_delay_s: Tensor
    down_delay_s: Tensor
    zero_delay_s: Tensor
    up_factor: Tensor
    down_factor: Tensor
    look_back: Tensor  # the look-back period in steps
    aggregation: Choice


class Timer(NamedTuple):
    """A change is adopted once it has been wanted for a whole delay."""

    direction: Tensor  # float64 [*B] 1 for up, -1 for down, 0 for none
    since: Tensor  # float64 [*B] seconds


class RayServeMemory(NamedTuple):
    windows: dict[str, Tensor]  # float64 [rows, *B] of ongoing requests, for each aggregation in use
    reported: Tensor  # float64 [*B] the aggregate that replicas last pushed
    timer: Timer


@dataclass(frozen=True)
class RayServe(Controller):
    rows: int

    loop_s = 10.0  # Replicas push metrics this often. Ray decides every 0.1 s, so the rule does so in every step.

    def init(self, settings: RayServeBatch, obs: Observation) -> RayServeMemory:
        zero = torch.zeros_like(obs["active_gpus"], dtype=torch.float64)
        return RayServeMemory(
            {how: init_window(self.rows, zero) for how in settings.aggregation}, zero, Timer(zero, zero)
        )

    def decide(
        self,
        settings: RayServeBatch,
        memory: RayServeMemory,
        now: Tensor,
        requested: Tensor,
        ready: Tensor,
        obs: Observation,
    ) -> tuple[Tensor, RayServeMemory]:
        value = concurrency(obs)
        windows = {how: push(window, value, _COMBINE[how]) for how, window in memory.windows.items()}
        steps = torch.minimum(settings.look_back, obs["time_step"] + 1)

        def aggregated(how: str) -> Tensor:
            if how == "mean":
                return mean_over(windows[how], steps)
            return read(windows[how], (steps - EPSILON_S).ceil().long().clamp_min(1) - 1)

        due = self.is_due(now, self.loop_s) | ((ready == 0) & (value > 0))
        reported = torch.where(due, choose(settings.aggregation, aggregated), memory.reported)
        result, timer = tick(settings, memory.timer, now, requested, ready, reported)
        return result, RayServeMemory(windows, reported, timer)


def tick(
    settings: RayServeBatch, timer: Timer, now: Tensor, requested: Tensor, ready: Tensor, ongoing: Tensor
) -> tuple[Tensor, Timer]:
    current, running = requested.double(), ready.double()
    raw = running * (ongoing / (settings.target * running.clamp_min(1)))  # This order rounds as Ray does.
    wanted = (running + torch.where(raw > running, settings.up_factor, settings.down_factor) * (raw - running)).ceil()
    wanted = torch.where((raw.ceil() < running) & (wanted == running), running - 1, wanted).clamp_min(0)

    direction = (wanted - current).sign()
    since = torch.where(direction == timer.direction, timer.since, now)
    down_delay_s = torch.where(current > 1, settings.down_delay_s, settings.zero_delay_s)
    adopts = now - since + EPSILON_S >= torch.where(direction > 0, settings.up_delay_s, down_delay_s)
    result = torch.where(adopts, torch.maximum(wanted, (current > 1).double()), current)

    # With no replica running there is no delay, and the timer is left alone.
    from_zero = torch.maximum(settings.up_factor.ceil() * (ongoing > 0), current)
    result, timer = tree_where(running == 0, (from_zero, timer), (result, Timer(direction * ~adopts, since)))
    return result.clamp(settings.min_replicas, settings.max_replicas).int(), timer


def build(batch: BatchedSettings[RayServeSettings], spec: EnvSpec) -> RulePolicy:
    def zero_delay_s(each: RayServeSettings) -> float:
        return each.downscale_delay_s if each.downscale_to_zero_delay_s is None else each.downscale_to_zero_delay_s

    def look_back(each: RayServeSettings) -> float:
        return each.look_back_period_s / spec.model.step_s

    settings = RayServeBatch(
        min_replicas=batch.tensor(lambda each: each.min_replicas),
        max_replicas=batch.tensor(lambda each: each.max_replicas),
        target=batch.tensor(lambda each: each.target_ongoing_requests),
        up_delay_s=batch.tensor(lambda each: each.upscale_delay_s),
        down_delay_s=batch.tensor(lambda each: each.downscale_delay_s),
        zero_delay_s=batch.tensor(zero_delay_s),
        up_factor=batch.tensor(lambda each: each.upscaling_factor),
        down_factor=batch.tensor(lambda each: each.downscaling_factor),
        look_back=batch.tensor(look_back),
        aggregation=batch.choice(lambda each: each.aggregation_function),
    )
    return RulePolicy(
        RayServe(spec.model.step_s, spec.model.service.slots, max(1, batch.largest(look_back)) + 1), settings
    )
