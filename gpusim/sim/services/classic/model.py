"""The step of the classic model."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Params, Value
from gpusim.sim.service import Served, Service
from gpusim.sim.supply import Fleet
from gpusim.sim.tensors import zero_counts
from gpusim.workloads.demand import Arrivals, EpisodeStart
from gpusim.workloads.regimes import RegimeDemand


class ClassicState(NamedTuple):
    backlog: Tensor  # int32 [*B] waiting jobs
    busy_slots: Tensor  # int32 [*B] slots that served in the last step
    regime: Tensor | None = None  # int32 [*B] the regime of the coming step, where one is visible


@dataclass(frozen=True)
class Classic(Service):
    has_cold_start: bool

    is_episodic = True

    def initial_load(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        load = params.arrival_rate / self.slots
        return load if start.level is None else load * start.level, 0

    def init(self, params: Params, load: Value, gpus: Tensor, start: EpisodeStart) -> ClassicState:
        return ClassicState(zero_counts(gpus), zero_counts(gpus))

    def serve(
        self, params: Params, state: ClassicState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[ClassicState, Served]:
        capacity = fleet.ready if self.slots == 1 else fleet.ready * self.slots
        backlog = state.backlog + arrivals.jobs
        busy = torch.minimum(backlog, capacity)
        backlog = backlog - busy
        regime = None if arrivals.next_regime is None else arrivals.next_regime.expand_as(backlog)
        return ClassicState(backlog, busy, regime), Served(busy, backlog.double(), busy, backlog, capacity)

    def measure(self, params: Params, state: ClassicState, fleet: Fleet) -> dict[str, Tensor]:
        rate = params.arrival_rate.float().expand_as(fleet.ready)
        obs = {"queue_size": state.backlog, "busy_slots": state.busy_slots, "expected_jobs": rate}
        return obs | {"ready_gpus": fleet.ready} if self.has_cold_start else obs


@dataclass(frozen=True)
class Regimes(Classic):
    """The arrival rate follows a Markov chain. Where that is hidden, `expected_jobs` is an episode's mean rate."""

    visible: RegimeDemand | None

    def init(self, params: Params, load: Value, gpus: Tensor, start: EpisodeStart) -> ClassicState:
        return ClassicState(zero_counts(gpus), zero_counts(gpus), None if self.visible is None else zero_counts(gpus))

    def measure(self, params: Params, state: ClassicState, fleet: Fleet) -> dict[str, Tensor]:
        obs = super().measure(params, state, fleet)
        if self.has_cold_start:
            obs["next_ready_gpus"] = fleet.next_ready
        if self.visible is not None and state.regime is not None:
            obs |= {"regime": state.regime, "expected_jobs": self.visible.rates[state.regime].float()}
        return obs
