"""The production autoscalers share this control loop on a clock, and the signals that it reads."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from gpusim.autoscalers.token_signals import TOKEN_SIGNALS
from gpusim.policy.rule import Rule
from gpusim.sim.service import Observation, ready_gpus, waiting_slots

EPSILON_S = 1e-6
UNLIMITED = 2**30  # This number of replicas stands for no limit.


@dataclass(frozen=True)
class Controller(Rule):
    """This rule runs its loop every `loop_s` seconds, on the measurements of the last step."""

    step_s: float
    slots: int

    loop_s: ClassVar[float]
    max_sub_steps: ClassVar[int] = 1  # the most runs of the loop within one step

    def decide(
        self, settings: Any, memory: Any, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, Any]:
        """Run one sub-step at `now` seconds. Return the replica count, as int32, and the new memory."""
        raise NotImplementedError

    def act(self, settings: Any, memory: Any, obs: Observation) -> tuple[Tensor, Any]:
        requested, ready = obs["active_gpus"], ready_gpus(obs)
        now = obs["time_step"].double() * self.step_s
        for sub_step in range(self.sub_steps(self.step_s)):
            if sub_step:
                now, ready = now + self.sub_step_s, torch.minimum(ready, requested)
            requested, memory = self.decide(settings, memory, now, requested, ready, obs)
        return requested - obs["active_gpus"], memory

    @classmethod
    def sub_steps(cls, step_s: float) -> int:
        return max(1, min(math.ceil(step_s / cls.loop_s - EPSILON_S), cls.max_sub_steps))

    @classmethod
    def tick_s(cls, step_s: float) -> float:
        """Return the seconds between two runs of the simulated loop."""
        return max(cls.loop_s, step_s / cls.sub_steps(step_s))

    @classmethod
    def longest_exact_step_s(cls, settings: Any) -> float:
        """Return the longest step at which the simulation misses no run of the loop, under these settings."""
        return cls.loop_s * cls.max_sub_steps

    @property
    def sub_step_s(self) -> float:
        return self.step_s / self.sub_steps(self.step_s)

    def is_due(self, now: Tensor, period: Tensor | float) -> Tensor:
        """Return whether a multiple of `period` fell in the sub-step that ends at `now`."""
        return (now + EPSILON_S) % period < self.sub_step_s

    def signal(self, obs: Observation, name: str, step_s: Tensor) -> Tensor:
        """Return a signal summed over the fleet, in float64. Long jobs count by the GPUs that they hold or want."""
        if name in TOKEN_SIGNALS:
            return TOKEN_SIGNALS[name](obs)
        if name in obs:  # `WithQueries` has put the value of a query there.
            return obs[name]
        if name == "arrival_rate":
            return obs["incoming_jobs"].double() / step_s
        if name == "concurrency":
            return concurrency(obs)
        if name == "waiting":
            return waiting_slots(obs).double()
        running = obs["busy_slots"].double()
        return running * (100 / self.slots) if name == "utilisation" else running


def concurrency(obs: Observation) -> Tensor:
    return waiting_slots(obs).double() + obs["busy_slots"].double()
