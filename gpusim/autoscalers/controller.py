"""What the autoscalers with memory share: batched settings, signals, a clock, and sliding windows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gpusim.sim.observation import Observation
from gpusim.sim.params import Params

S = TypeVar("S")
P = TypeVar("P")
Memory = dict[str, Tensor]
EPSILON_S = 1e-6
MAX_SUB_STEPS = 4


class Columns(Generic[S]):
    """Turns a list of settings into tensors of `shape`, which broadcasts against the clusters."""

    def __init__(self, settings: Sequence[S], shape: tuple[int, ...] | None, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.shape = shape or ((1,) if len(settings) == 1 else (len(settings), 1))

    def __call__(self, value: Callable[[S], Any], dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.tensor([value(each) for each in self.settings], dtype=dtype, device=self.device).reshape(
            self.shape
        )

    def part(self, get: Callable[[S], P]) -> "Columns[P]":
        return Columns([get(each) for each in self.settings], self.shape, self.device)

    def each_of(self, get: Callable[[S], Sequence[P]]) -> "list[Columns[P]]":
        """For a list in the settings. Shorter lists repeat their entries, which changes no minimum or maximum."""
        lists = [get(each) for each in self.settings]
        padded = ([each[index % len(each)] for each in lists] for index in range(max(map(len, lists))))
        return [Columns(entries, self.shape, self.device) for entries in padded]

    def choice(self, name: Callable[[S], str]) -> "Choice":
        names = dict.fromkeys(map(name, self.settings))
        return Choice({option: self(lambda each: name(each) == option, torch.bool) for option in names})  # noqa: B023


class Choice:
    """A setting that picks among formulas. Only those that some cluster uses are computed."""

    def __init__(self, masks: dict[str, Tensor]) -> None:
        self.masks = masks

    def __call__(self, formula: Callable[[str], Tensor]) -> Tensor:
        first, *others = self.masks
        result = formula(first)
        for option in others:
            result = torch.where(self.masks[option], formula(option), result)
        return result


class Controller(ABC):
    """A policy that runs a control loop of period `loop_s` on the measurements of the last step."""

    reads_features = False
    loop_s: float
    sub_steps_allowed = 1

    def __init__(self, params: Params) -> None:
        self.params = params
        self.sub_steps = max(1, min(math.ceil(params.step_s / self.loop_s - EPSILON_S), self.sub_steps_allowed))
        self.sub_step_s = params.step_s / self.sub_steps
        self.tick_s = max(self.loop_s, self.sub_step_s)  # how often the loop gets to run
        self._memory: Memory = {}
        self._batch = torch.Size()

    @abstractmethod
    def start(self, requested: Tensor, ready: Tensor) -> Memory:
        """The memory of a controller that has just been created."""

    @abstractmethod
    def decide(
        self, memory: Memory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, Memory]:
        """One sub-step at `now` seconds. Returns the replica count, as int32, and the new memory."""

    def __call__(self, obs: Observation) -> Tensor:
        requested, ready = obs["active_gpus"], obs.get("ready_gpus", obs["active_gpus"])
        memory = self.start(requested, ready)
        if self._batch == requested.shape:
            memory = keep_where(obs["time_step"] > 0, self._memory, memory)
        now = obs["time_step"].double() * self.params.step_s
        for sub_step in range(self.sub_steps):
            if sub_step:
                now, ready = now + self.sub_step_s, torch.minimum(ready, requested)
            requested, memory = self.decide(memory, now, requested, ready, obs)
        self._memory, self._batch = memory, requested.shape
        return requested - obs["active_gpus"]

    def is_due(self, now: Tensor, period: Tensor | float) -> Tensor:
        """Whether a multiple of `period` fell in the sub-step that ends at `now`."""
        return (now + EPSILON_S) % period < self.sub_step_s

    def signal(self, obs: Observation, name: str) -> Tensor:
        """Summed over the fleet, in float64. Long jobs count by the GPUs they hold or want."""
        if name == "arrival_rate":
            return obs["incoming_jobs"].double() / self.params.step_s
        running, waiting = obs["busy_slots"].double(), obs.get("waiting_slots", obs["queue_size"]).double()
        if name == "utilisation":
            return running * (100 / self.params.slots)
        return waiting + running if name == "concurrency" else {"waiting": waiting, "running": running}[name]


def keep_where(mask: Tensor, chosen: Memory, other: Memory) -> Memory:
    return {name: torch.where(mask, chosen[name], other[name]) for name in chosen}


# A register [rows, *B] answers "over the last k ticks" for every k at once: row k holds the running result.


def register(rows: int, value: Tensor) -> Tensor:
    return value.expand(rows, *value.shape)


def push(rows: Tensor, value: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Row k then combines `value` with the k values before it."""
    return torch.cat([value[None], combine(rows[:-1], value)])


def read(rows: Tensor, row: Tensor) -> Tensor:
    return rows.gather(0, row.expand(rows.shape[1:])[None])[0]


def mean_over(sums: Tensor, steps: Tensor) -> Tensor:
    """The mean of the last `steps` values, which may be a fraction, from a register of sums."""
    steps = steps.clamp_min(1)
    whole = steps.floor()
    shorter, longer = read(sums, whole.long() - 1), read(sums, whole.long())
    return (shorter + (longer - shorter) * (steps - whole)) / steps


def rows_for(index: Tensor, spare: int = 1) -> int:
    return max(int(index.max()), 0) + spare
