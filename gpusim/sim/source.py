"""An env's own random stream: its arrivals, and the starts of its episodes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Model, Value
from gpusim.sim.state import State
from gpusim.workloads.workload import Demand, Opening

BLOCK_ELEMENTS = 2**20
BLOCK_STEPS = 256


class Restart(NamedTuple):
    """What each cluster would start its next episode with."""

    drawn: dict[str, Tensor]
    opening: Opening | None


class Source:
    """Draws happen here, outside the compiled step, which cannot take a generator."""

    def __init__(self, model: Model, clusters: int, generator: torch.Generator, device: torch.device) -> None:
        self.model, self.clusters, self.generator, self.device = model, clusters, generator, device
        self._block = torch.empty((0, clusters), dtype=torch.int32, device=device)
        self._cursor = 0

    def demand(self, state: State, drawn: dict[str, Tensor]) -> Demand:
        workload = self.model.workload
        rate = drawn.get("arrival_rate", self.model.params.arrival_rate)
        if workload.timeline is not None:
            assert state.origin is not None
            position = (state.origin + state.time_step) % workload.timeline.fit_steps
            return workload.draw(self._for_each(rate), position, self.generator)
        if "arrival_rate" in drawn:  # it changes at resets, whose times depend on actions
            return workload.draw(self._for_each(rate), None, self.generator)
        if self._cursor == len(self._block):
            steps = min(BLOCK_STEPS, max(1, BLOCK_ELEMENTS // self.clusters))
            self._block = workload.draw(self._for_each(rate).expand(steps, -1), None, self.generator).jobs
            self._cursor = 0
        self._cursor += 1
        return Demand(self._block[self._cursor - 1])

    def restart(self) -> Restart:
        """Random windows lie in the fit part, so that training never sees the test part."""
        model, opening = self.model, None
        if model.workload.timeline is not None:
            starts = max(1, model.workload.timeline.fit_steps - model.longest_episode + 1)
            position = torch.randint(starts, (self.clusters,), generator=self.generator, device=self.device)
            opening = model.workload.open_at(position, self.generator)
        return Restart(model.draw_ranges(self.clusters, self.generator, self.device), opening)

    def new_stream(self) -> Tensor | None:
        """A random key, and step 0, for the table sampler."""
        if self.model.table is None:
            return None
        key = torch.randint(2**62, (1,), generator=self.generator, device=self.device)
        return torch.cat([key, torch.zeros_like(key)])

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator.get_state(), "block": self._block[self._cursor :].clone()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.generator.set_state(saved["generator"])
        self._block, self._cursor = saved["block"].to(self.device), 0

    def _for_each(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return torch.full((1,), value, dtype=torch.float64, device=self.device).expand(self.clusters)
