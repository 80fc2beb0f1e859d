"""The random stream of clusters in training: their arrivals, and the starts of their episodes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.demand import Arrivals, Cursor, DrawnDemand, EpisodeStart
from gpusim.workloads.poisson_table import Stream

BLOCK_ELEMENTS = 2**20
BLOCK_STEPS = 256


class Restart(NamedTuple):
    """Each cluster would start its next episode with this."""

    cursor: Cursor
    start: EpisodeStart
    drawn: dict[str, Any]  # These fields of `Params` follow from ranges. Each leaf is float64 [clusters].


class Draws(NamedTuple):
    """The draws of torch's generator for one step."""

    cursor: Cursor  # It has moved past the step.
    arrivals: Arrivals | None  # None leaves them to the table sampler, inside the step.
    restart: Restart


class Source:
    """A source stays within the fit part. It draws outside the compiled step, which cannot take a generator."""

    def __init__(self, spec: EnvSpec, clusters: int, generator: torch.Generator) -> None:
        self.spec, self.clusters, self.generator, self.device = spec, clusters, generator, spec.device
        self._part = range(0) if spec.timeline is None else spec.timeline.part("fit")
        self._bounds = spec.demand.bounds if isinstance(spec.demand, DrawnDemand) else None
        self._rate = spec.listed.get("arrival_rate", spec.params.arrival_rate).expand(clusters)
        self._block = torch.empty((0, clusters), dtype=torch.int32, device=self.device)  # Arrivals are drawn ahead.
        self._used = 0  # This many rows of the block have been handed out.
        self._fixed = None if self._part or spec.ranges else Restart(*spec.start(clusters, None, generator), {})

    def next(self, cursor: Cursor, drawn: dict[str, Tensor]) -> tuple[Cursor, Arrivals]:
        """Return one step's arrivals. They are drawn in blocks, unless a reset can change their rate."""
        demand = self.spec.demand
        if self._part or cursor.chain_state is not None or "arrival_rate" in drawn:
            cursor, block = demand.draw(cursor, drawn.get("arrival_rate", self._rate), 1, self._part, self.generator)
            return cursor, block.at(0)
        if self._used == len(self._block):
            steps = min(BLOCK_STEPS, max(1, BLOCK_ELEMENTS // self.clusters))
            self._block, self._used = demand.draw(cursor, self._rate, steps, self._part, self.generator)[1].jobs, 0
        self._used += 1
        return cursor, Arrivals(self._block[self._used - 1])

    def replaced(self, cursor: Cursor, drawn: dict[str, Tensor], jobs: Tensor) -> tuple[Cursor, Arrivals]:
        """Return a step with the caller's `jobs`. Time moves on, and so does a regime."""
        if cursor.chain_state is None:
            return map_tensors(lambda position: position + 1, cursor), Arrivals(jobs)
        cursor, arrivals = self.next(cursor, drawn)
        return cursor, arrivals._replace(jobs=jobs)

    def restart(self) -> Restart:
        spec, origins = self.spec, None
        if self._fixed is not None:
            return self._fixed
        if (bounds := self._bounds) is not None:  # Each service is as likely as any other, whatever its length.
            number = torch.randint(2**62, (self.clusters,), generator=self.generator, device=self.device)
            trace, place = number % (len(bounds) - 1), number // (len(bounds) - 1)
            origins = bounds[trace] + place % (bounds.diff() - spec.longest_episode + 1)[trace]
        elif self._part:
            starts = max(1, len(self._part) - spec.longest_episode + 1)
            origins = torch.randint(starts, (self.clusters,), generator=self.generator, device=self.device)
        cursor, start = spec.start(self.clusters, origins, self.generator)
        return Restart(cursor, start, spec.draw_ranges(self.clusters, self.generator))

    def new_stream(self) -> Stream | None:
        """Return a random key at step 0 for the table sampler, if that is used."""
        if self.spec.table is None:
            return None
        key = torch.randint(2**62, (1,), generator=self.generator, device=self.device)[0]
        return Stream(key, torch.zeros_like(key))

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator.get_state(), "block": self._block[self._used :].clone()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.generator.set_state(saved["generator"])
        self._block, self._used = saved["block"].to(self.device), 0
