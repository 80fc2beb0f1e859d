"""A fixed set of arrivals that any number of policies can be run on."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.slo import Objective
from gpusim.runtime import Runtime
from gpusim.runtime.scan import Scan
from gpusim.runtime.stepper import Stepper
from gpusim.runtime.trees import map_tensors
from gpusim.sim.params import Params, Value
from gpusim.sim.scoring import UNSERVED_PRICE_FACTOR, SpanScoring
from gpusim.sim.spec import EnvSpec
from gpusim.sim.supply.prices import flat_tariffs
from gpusim.sim.waits import Setbacks
from gpusim.workloads.demand import Arrivals, Cursor, EpisodeStart, next_positions

MONTH_S = 30 * 86_400
BLOCK_ELEMENTS = 2**20
BLOCK_STEPS = 512
FEWEST_PIECE_ELEMENTS = 2**14
UNROLLED_STEPS = 10  # divides the length of every preset; 25 compiles to slower code


class Purchase(NamedTuple):
    """In place of these fields of `Params`. A tensor is [candidates, 1]."""

    reserved_gpus: Value
    spot_share: Value


@dataclasses.dataclass(frozen=True, eq=False)
class Scenario:
    """`draws` independent episodes of up to `steps` steps. Figures are means over them."""

    spec: EnvSpec
    runtime: Runtime
    objective: Objective
    seed: int
    draws: int
    steps: int
    origins: Tensor | None = None  # int64 [draws] where each run begins on the timeline
    part: range = range(0)  # of the timeline; a run that reaches its end wraps around
    warm_up: int = 0  # unscored steps before the scored ones
    parallel_windows: bool = False  # the draws are consecutive windows of one span, so their totals add up
    purchase: Purchase | None = None
    scans: dict[object, Scan] = dataclasses.field(default_factory=dict)  # compiled code, kept for the next policy
    steppers: dict[object, Stepper] = dataclasses.field(default_factory=dict)  # the same for the replay

    per: ClassVar[Literal["episode", "span"]] = "episode"  # what a report says that figures are per
    unroll: ClassVar[int] = UNROLLED_STEPS
    charges_unserved: ClassVar[bool] = False

    @cached_property
    def params(self) -> Params:
        """With one value per draw for each parameter that differs by cluster."""
        params, device = self.spec.params, self.runtime.device
        index = torch.arange(self.draws, device=device)
        listed = {name: value[index % len(value)] for name, value in params.per_cluster().items()}
        drawn = self.spec.draw_ranges(self.draws, self.runtime.generator(self.seed, "ranges"), device)
        zeros = torch.zeros(self.draws, dtype=torch.float64, device=device)  # tensors share one kernel
        bought = {name: zeros + value for name, value in self.purchase._asdict().items()} if self.purchase else {}
        return params.with_values(listed | drawn | bought)

    @cached_property
    def start(self) -> EpisodeStart:
        return self._opening()[1]

    @property
    def lead_latency(self) -> str:
        """The one that describes a policy where there is room for only one."""
        return self.objective[0].metric if self.objective else next(iter(self.spec.scoring.latencies))

    def first(self, draws: int) -> "Scenario":
        origins = None if self.origins is None else self.origins[:draws]
        return dataclasses.replace(self, draws=min(draws, self.draws), origins=origins, scans={})

    def blocks(self) -> Iterator[tuple[int, Arrivals]]:
        """(first step, arrivals [steps, draws]), the same on every pass. Warm-up steps are negative."""
        generator, cursor = self.runtime.generator(self.seed, "arrivals"), self._opening()[0]
        rate = torch.zeros(self.draws, dtype=torch.float64, device=self.runtime.device) + self.params.arrival_rate
        for first, steps in self._block_bounds():
            cursor, arrivals = self.spec.demand.draw(cursor, rate, steps, self.part, generator)
            yield first, arrivals

    def piece_steps(self, clusters: int) -> int:
        """How many steps to scan at a time. After each piece, a rollout checks whether every episode has ended."""
        return 2 * self.unroll

    def has_ended(self, running: Tensor) -> bool:
        return not running.any()

    @property
    def is_exact(self) -> bool:
        """Whether one draw has no sampling error."""
        return False

    def per_30_days(self, total: Tensor) -> Tensor | None:
        return None

    def stayed_up(self, out_of_budget_share: Tensor) -> Tensor:
        """A spent budget merely ends an episode."""
        return torch.ones_like(out_of_budget_share, dtype=torch.bool)

    def times_s(self, steps: int) -> np.ndarray:
        """When each of the first draw's scored steps starts, counted from the start of the timeline."""
        if self.origins is None:
            return np.arange(steps) * self.params.step_s
        positions = next_positions(Cursor(self.origins[:1] + self.warm_up), steps, self.part)[1]
        return positions[:, 0].cpu().numpy() * self.params.step_s

    def peak_slots(self) -> float:
        return max(float(arrivals.jobs.max()) for _, arrivals in self.blocks())

    def unserved_cost(self, work_done: Tensor) -> Tensor | None:
        """An episode's return is the model's own, with no charge for what is left at its end."""
        return None

    def bound(self, advance: Advance = ignore) -> float | None:
        return None

    def _opening(self) -> tuple[Cursor, EpisodeStart]:
        return self.spec.demand.init(self.draws, self.origins, self.runtime.generator(self.seed, "opening"))

    def _block_bounds(self) -> Iterator[tuple[int, int]]:
        length = min(BLOCK_STEPS, max(1, BLOCK_ELEMENTS // self.draws))
        length -= length % self.unroll if length > self.unroll else 0
        for begin, end in ((-self.warm_up, 0), (0, self.steps)):
            yield from ((first, min(length, end - first)) for first in range(begin, end, length))


class Span(Scenario):
    """`draws` runs over a stretch of a fleet's load. Figures are totals over it."""

    per = "span"
    unroll = 1
    charges_unserved = True

    @property
    def scoring(self) -> SpanScoring:
        assert isinstance(self.spec.scoring, SpanScoring)
        return self.spec.scoring

    @cached_property
    def arrivals(self) -> Arrivals:
        """[warm_up + steps, draws]"""
        return map_tensors(lambda *blocks: torch.cat(blocks), *(arrivals for _, arrivals in super().blocks()))

    @cached_property
    def offered_work(self) -> Tensor:
        """float64 [warm_up + steps, draws] slots that a fleet would keep busy if nothing ever waited."""
        return self.scoring.offered_work(self.runtime, self.arrivals, self.start)

    def blocks(self) -> Iterator[tuple[int, Arrivals]]:
        if self.warm_up:
            yield -self.warm_up, self.arrivals.at(slice(self.warm_up))
        yield 0, self.arrivals.at(slice(self.warm_up, None))

    def piece_steps(self, clusters: int) -> int:
        """Each piece costs hundreds of launches to tally, so a few clusters get long ones."""
        steps = max(min(BLOCK_STEPS, max(32, 2 * BLOCK_ELEMENTS // clusters)), FEWEST_PIECE_ELEMENTS // clusters)
        if self.scoring.setbacks is None:
            return steps
        rows = clusters * self.params.supply.max_gpus  # To find setbacks, each step records a row for each GPU.
        return max(1, min(steps, 16 * BLOCK_ELEMENTS // rows))

    def setbacks(self, latency: Any, first_step: int) -> Setbacks | None:
        """Return the scored jobs whose waits grew in a block that starts at this scored step, if any can."""
        if self.scoring.setbacks is None or self.start.first_request is None:
            return None
        arrived = self.start.first_request + self.arrivals.jobs.cumsum(0)
        found = self.scoring.setbacks(latency, self.warm_up + first_step, arrived)
        found = found._replace(arrival=found.arrival - self.warm_up)
        return Setbacks(*torch.stack(found)[:, found.arrival >= 0])

    def has_ended(self, running: Tensor) -> bool:
        return False

    @property
    def is_exact(self) -> bool:
        return not self.spec.demand.is_random

    def per_30_days(self, total: Tensor) -> Tensor:
        windows = self.draws if self.parallel_windows else 1
        return total * (MONTH_S / (self.steps * windows * self.params.step_s))

    def stayed_up(self, out_of_budget_share: Tensor) -> Tensor:
        """A fleet that runs out of money has stopped serving, whatever its waits so far."""
        return out_of_budget_share <= 0

    def peak_slots(self) -> float:
        return float(self.offered_work.max())

    def unserved_cost(self, work_done: Tensor) -> Tensor:
        """Work that was due but dropped or put off is charged, so that not doing it is no saving."""
        due = self.offered_work.sum(0)
        owed = torch.where(due - work_done > 1e-9 * due, due - work_done, 0.0)
        return owed / self.params.service.slots * (UNSERVED_PRICE_FACTOR * self.params.gpu_price)

    def bound(self, advance: Advance = ignore) -> float:
        return float(np.mean(self.bounds(advance)))

    def bounds(self, advance: Advance = ignore) -> list[float]:
        """For each draw, a return that no policy can beat."""
        offered, jobs = (each[self.warm_up :].T.cpu().numpy() for each in (self.offered_work, self.arrivals.jobs))
        assert self.origins is not None
        first = int(self.origins.min()) + self.warm_up
        steps = range(first, int(self.origins.max()) + self.warm_up + self.steps)
        by_draw = [flat_tariffs(self.params_of_draw(draw), steps, self.steps) for draw in range(self.draws)]
        tariffs, bounds = list(zip(*by_draw, strict=False)), []
        for tariff in tariffs:
            params, fixed = zip(*tariff, strict=True)
            bounds.append(self.scoring.bounds(params, offered, jobs, part_of(advance, 1 / len(tariffs))) - fixed)
        return np.min(bounds, axis=0).tolist()

    def params_of_draw(self, draw: int) -> Params:
        own: dict[str, Any] = {name: float(values[draw]) for name, values in self.params.per_cluster().items()}
        return self.params.with_values(own)

    @cached_property
    def first_draw_counts(self) -> np.ndarray:
        """int64 [warm_up + steps] arrivals."""
        return self.arrivals.jobs[:, 0].cpu().numpy().astype(np.int64)

    def every(self, stride: int) -> "Span":
        """Every `stride`th draw, with the same arrivals, and sharing this one's compiled code."""
        assert self.origins is not None
        subset = dataclasses.replace(self, draws=len(self.origins[::stride]), origins=self.origins[::stride])
        for name in ("params", "start", "arrivals", "offered_work"):  # fills the caches, which would draw anew
            vars(subset)[name] = map_tensors(lambda values: values[..., ::stride], getattr(self, name))
        return subset
