"""Ray Serve's default autoscaling policy, as of 2.61."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpusim.autoscalers.controller import (
    EPSILON_S,
    Columns,
    Controller,
    Memory,
    mean_over,
    push,
    read,
    register,
    rows_for,
)
from gpusim.settings.rules import RayServeSettings
from gpusim.sim.observation import Observation
from gpusim.sim.params import Params

_COMBINE: dict[str, Callable[..., Tensor]] = {"mean": torch.add, "max": torch.maximum, "min": torch.minimum}


class RayServe(Controller):
    loop_s = 10.0  # metrics are pushed this often. Decisions are made every step: upstream's loop takes 0.1 s

    def __init__(self, column: Columns[RayServeSettings], params: Params) -> None:
        super().__init__(params)
        self.least = column(lambda each: each.min_replicas)
        self.most = column(lambda each: each.max_replicas)
        self.target = column(lambda each: each.target_ongoing_requests)
        self.up_delay = column(lambda each: each.upscale_delay_s)
        self.down_delay = column(lambda each: each.downscale_delay_s)
        self.zero_delay = column(
            lambda each: (
                each.downscale_delay_s if each.downscale_to_zero_delay_s is None else each.downscale_to_zero_delay_s
            )
        )
        self.up_factor = column(lambda each: each.upscaling_factor)
        self.down_factor = column(lambda each: each.downscaling_factor)
        self.look_back = column(lambda each: each.look_back_period_s) / params.step_s
        self.aggregation = column.choice(lambda each: each.aggregation_function)
        self._rows = rows_for(self.look_back, 3)

    def start(self, requested: Tensor, ready: Tensor) -> Memory:
        zero = torch.zeros_like(requested, dtype=torch.float64)
        histories = {name: register(self._rows, zero) for name in self.aggregation.masks}
        return histories | {"pushed": zero, "direction": zero, "since": zero}

    def decide(
        self, memory: Memory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, Memory]:
        value = self.signal(obs, "concurrency")
        histories = {name: push(memory[name], value, _COMBINE[name]) for name in self.aggregation.masks}
        steps = torch.minimum(self.look_back, obs["time_step"] + 1)

        def aggregated(name: str) -> Tensor:
            if name == "mean":
                return mean_over(histories[name], steps)
            return read(histories[name], (steps - EPSILON_S).ceil().long().clamp_min(1) - 1)

        due = self.is_due(now, self.loop_s) | ((ready == 0) & (value > 0))
        pushed = torch.where(due, self.aggregation(aggregated), memory["pushed"])
        return self.tick(memory | histories | {"pushed": pushed}, now, requested, ready, pushed)

    def tick(
        self, memory: Memory, now: Tensor, requested: Tensor, ready: Tensor, ongoing: Tensor
    ) -> tuple[Tensor, Memory]:
        current, running = requested.double(), ready.double()
        raw = running * (ongoing / (self.target * running.clamp_min(1)))  # upstream's order, with its rounding
        wanted = (running + torch.where(raw > running, self.up_factor, self.down_factor) * (raw - running)).ceil()
        wanted = torch.where((raw.ceil() < running) & (wanted == running), running - 1, wanted).clamp_min(0)

        is_cold = running == 0  # then there is no delay, and the timer is left alone
        direction = (wanted - current).sign()
        since = torch.where(direction == memory["direction"], memory["since"], now)
        delay = torch.where(direction > 0, self.up_delay, torch.where(current > 1, self.down_delay, self.zero_delay))
        adopts = now - since + EPSILON_S >= delay
        result = torch.where(adopts, torch.maximum(wanted, (current > 1).double()), current)
        result = torch.where(is_cold, torch.maximum(self.up_factor.ceil() * (ongoing > 0), current), result)
        timer = {
            "direction": torch.where(is_cold, memory["direction"], direction * ~adopts),
            "since": torch.where(is_cold, memory["since"], since),
        }
        return result.clamp(self.least, self.most).int(), memory | timer
