"""A fixed set of arrivals that any number of policies can be run on."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpusim.evaluation.stepper import FUSED_STEPS, Stepper
from gpusim.policy import Policy
from gpusim.runtime import Runtime
from gpusim.sim.params import Model, Params
from gpusim.sim.service import offer_work
from gpusim.workloads.workload import Demand, Opening

BLOCK_ELEMENTS = 2**20
BLOCK_STEPS = 512


@dataclasses.dataclass(frozen=True)
class Scenario:
    """`draws` independent runs of `warm_up` unscored steps and then `steps` scored ones."""

    model: Model
    runtime: Runtime
    seed: int
    draws: int
    steps: int
    warm_up: int = 0
    origins: Tensor | None = None  # [draws] where each run begins on the timeline
    part: range | None = None  # of the timeline; a run that reaches its end wraps around
    side_by_side: bool = False  # the draws are windows of one span, so their totals add up

    @cached_property
    def params(self) -> Params:
        """With one value per draw for each parameter that differs by cluster."""
        params, device = self.model.params, self.runtime.device
        index = torch.arange(self.draws, device=device)
        listed = {
            name: value[index % len(value)] for name, value in params._asdict().items() if isinstance(value, Tensor)
        }
        drawn = self.model.draw_ranges(self.draws, self.runtime.generator(self.seed, "ranges"), device)
        return params._replace(**listed, **drawn)  # type: ignore[arg-type]

    @cached_property
    def opening(self) -> Opening | None:
        if self.origins is None:
            return None
        return self.model.workload.open_at(self.origins, self.runtime.generator(self.seed, "opening"))

    def stepper(self, policy: Policy, shape: tuple[int, ...], details: bool, timeline: bool) -> Stepper:
        """The last one is kept, so that scoring one policy again and again compiles it once."""
        key = (id(policy), shape, details, timeline)
        if key not in self._last_stepper:
            self._last_stepper.clear()
            self._last_stepper[key] = Stepper(self.params, policy, details, timeline)
        return self._last_stepper[key]

    @cached_property
    def _last_stepper(self) -> dict[object, Stepper]:
        return {}

    def first(self, draws: int) -> "Scenario":
        origins = None if self.origins is None else self.origins[:draws]
        return dataclasses.replace(self, draws=min(draws, self.draws), origins=origins)

    def blocks(self) -> Iterator[tuple[int, Demand]]:
        """(first step, demand [steps, draws]), the same on every pass. Warm-up steps are negative."""
        device, generator = self.runtime.device, self.runtime.generator(self.seed, "arrivals")
        rate = torch.zeros(self.draws, dtype=torch.float64, device=device) + self.params.arrival_rate
        length = min(BLOCK_STEPS, max(1, BLOCK_ELEMENTS // self.draws))
        if self.params.is_classic and length > FUSED_STEPS:
            length -= length % FUSED_STEPS
        for begin, end in ((-self.warm_up, 0), (0, self.steps)):
            for first in range(begin, end, length):
                elapsed = torch.arange(first, min(first + length, end), device=device) + self.warm_up
                position = None
                if self.origins is not None and self.part is not None:
                    position = (self.origins - self.part.start + elapsed[:, None]) % len(self.part) + self.part.start
                yield first, self.model.workload.draw(rate.expand(len(elapsed), -1), position, generator)

    @cached_property
    def arrivals(self) -> np.ndarray:
        """[warm_up + steps, draws]"""
        return torch.cat([demand.jobs for _, demand in self.blocks()]).cpu().numpy()

    @cached_property
    def offered_work(self) -> np.ndarray:
        """[warm_up + steps, draws] slots that a fleet would keep busy if nothing ever waited."""
        if self.params.jobs is not None:
            return np.stack([self._offered_by_jobs(draw) for draw in range(self.draws)], 1)
        assert self.params.requests is not None
        in_flight, rows = torch.zeros(self.draws, dtype=torch.float64, device=self.runtime.device), []
        for _, demand in self.blocks():
            block = []
            for index in range(len(demand.jobs)):
                offered, in_flight = offer_work(self.params.requests, in_flight, demand.at(index))
                block.append(offered)
            rows.append(torch.stack(block))
        return torch.cat(rows).cpu().numpy()

    def _offered_by_jobs(self, draw: int) -> np.ndarray:
        jobs, device = self.params.jobs, self.runtime.device
        assert jobs is not None and self.opening is not None
        arrived = torch.as_tensor(np.append(0, self.arrivals[:, draw].cumsum()), device=device)
        units = jobs.units_before(self.opening.first_job[draw] + arrived)
        begin = torch.repeat_interleave(units.diff())
        end = begin + jobs.steps_of(units[0] + torch.arange(len(begin), device=device))
        steps = len(self.arrivals)
        change = begin.bincount(minlength=steps) - end.clamp_max(steps).bincount(minlength=steps + 1)[:steps]
        return change.cumsum(0).double().cpu().numpy()
