"""What the solvers with a cold start share: the fleet's states, and the best fleet size in each.

A pipeline holds the GPUs that will be ready within 1, 2, ... steps, up to the cold start, and so never falls. All
sizes count the GPUs above the smallest fleet.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpusim.policy.rule import Rule
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.demand import EpisodeStart

Pipeline = tuple[Tensor, ...]


class Pipelines:
    """Every pipeline of an env, in lexicographic order. They move as in `OnDemand.provision`."""

    def __init__(self, spec: EnvSpec) -> None:
        supply, params = spec.model.supply, spec.nominal
        self.cold_start, self.min_gpus = spec.cold_start, supply.min_gpus
        self.sizes = supply.max_gpus - supply.min_gpus + 1
        self._prices = [params.gpu_price * (size + self.min_gpus) for size in range(self.sizes)]
        rows, digits = self._rising(self.cold_start), self.sizes ** torch.arange(self.cold_start).flip(0)
        self.count = len(rows)
        self.index_of = torch.zeros(self.sizes**self.cold_start, dtype=torch.int64)  # by the digits in base `sizes`
        self.index_of[rows @ digits] = torch.arange(self.count)
        self._level = self.index_of[torch.arange(self.sizes) * digits.sum()]  # [sizes] those with all GPUs ready
        start = supply.init(spec.params, params.arrival_rate, torch.zeros(1, dtype=torch.int32), EpisodeStart())
        self.first = int(self.index_of[((supply.measure(start).requested - self.min_gpus) * digits).sum()])
        if self.cold_start:  # The next pipeline depends on the action and on the tail, which is all but the first step.
            tails = self._rising(self.cold_start - 1)
            actions = torch.arange(self.sizes)[:, None, None].expand(-1, len(tails), 1)
            self._following = self.index_of[(torch.cat([torch.minimum(tails, actions), actions], 2) * digits).sum(2)]
            self._by_first_step = rows[:, 0].bincount().tolist()

    def shortfalls(self, longest_queue: int) -> Tensor:
        """Return every value of the queue less the ready GPUs, in rising order."""
        return torch.arange(1 - self.sizes, longest_queue + 1) - self.min_gpus

    def best(self, worth: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Return the value [pipelines, K, queues] of the best size, and write the smallest such size into `chosen`.

        `worth` [next pipelines, K, shortfalls] is what a step and all later ones earn, before that step's bill.
        """
        queues = worth.shape[2] - self.sizes + 1

        def with_ready(table: Tensor, ready: int) -> Tensor:
            return table.narrow(-1, self.sizes - 1 - ready, queues)

        # A fleet that shrinks to its ready GPUs or below is all ready afterwards, whatever its pipeline was.
        shrunk = [with_ready(worth[row], size) - self._prices[size] for size, row in enumerate(self._level)]
        shrunk_value, shrunk_size = torch.stack(shrunk), torch.zeros(self.sizes, *shrunk[0].shape, dtype=torch.int16)
        for size in range(1, self.sizes):
            shrunk_size[size] = shrunk_size[size - 1].masked_fill(shrunk[size] > shrunk_value[size - 1], size)
            torch.maximum(shrunk[size], shrunk_value[size - 1], out=shrunk_value[size])
        if not self.cold_start:
            if chosen is not None:
                chosen.copy_(shrunk_size[-1])
            return shrunk_value[-1:]

        # Any larger size leaves the same GPUs ready, so one running maximum serves all pipelines with the same tail.
        values, end = worth.new_empty(self.count, worth.shape[1], queues), self.count
        kept_value = torch.full_like(worth[self._following[0]], -math.inf)
        kept_size = torch.zeros_like(kept_value, dtype=torch.int16)
        for size in reversed(range(self.sizes)):
            tried = worth.index_select(0, self._following[size]).sub_(self._prices[size])
            if chosen is not None:
                kept_size.masked_fill_(tried >= kept_value, size)
            torch.maximum(kept_value, tried, out=kept_value)
            count = self._by_first_step[size]  # The pipelines that begin with this size have the last tails.
            kept, rows, end = with_ready(kept_value[-count:], size), slice(end - count, end), end - count
            torch.maximum(kept, shrunk_value[size], out=values[rows])
            if chosen is not None:
                keeps = kept > shrunk_value[size]
                chosen[rows] = torch.where(keeps, with_ready(kept_size[-count:], size), shrunk_size[size])
        return values

    def _rising(self, length: int) -> Tensor:
        rows = list(itertools.combinations_with_replacement(range(self.sizes), length))
        return torch.tensor(rows, dtype=torch.int64).view(len(rows), length)


@dataclass(frozen=True, eq=False)
class TableRule(Rule):
    """A table of the best sizes. An observation hides most of a long pipeline, so the rule's memory follows it."""

    gpus: Tensor  # int16 [time, pipeline, what is known of the regime, queue]
    index_of: Tensor  # int64 [codes] as in `Pipelines`
    cold_start: int
    min_gpus: int
    sizes: int
    is_pure = False

    @classmethod
    def of(cls, gpus: Tensor, pipelines: Pipelines, device: torch.device) -> "TableRule":
        shape = pipelines.cold_start, pipelines.min_gpus, pipelines.sizes
        return cls(gpus.to(device), pipelines.index_of.to(device), *shape)

    def init(self, settings: None, obs: Observation) -> Pipeline:
        return (obs["active_gpus"],) * self.cold_start

    def act(self, settings: None, memory: Pipeline, obs: Observation) -> tuple[Tensor, Pipeline]:
        regime = obs.get("regime", torch.zeros_like(obs["time_step"]))
        wanted, pipeline = self.look_up(memory, obs, obs["time_step"], regime)
        return wanted - obs["active_gpus"], pipeline

    def look_up(self, memory: Pipeline, obs: Observation, time: Tensor, known: Tensor) -> tuple[Tensor, Pipeline]:
        """Return the fleet sizes in the shape of `known`, which is [..., *B], and the current pipeline."""
        active, (steps, _, _, queues) = obs["active_gpus"], self.gpus.shape
        pipeline = (*(torch.minimum(gpus, active) for gpus in memory[1:]), active)[: self.cold_start]
        code = torch.zeros_like(active)
        for gpus in pipeline:
            code = code * self.sizes + (gpus - self.min_gpus)
        time, queue = time.clamp(0, steps - 1), obs["queue_size"].clamp_max(queues - 1)
        return self.gpus[time, self.index_of[code], known, queue].int() + self.min_gpus, pipeline
