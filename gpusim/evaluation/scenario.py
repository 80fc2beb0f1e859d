"""A fixed set of arrivals that any number of policies can be run on."""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.conditions import Conditions, scaled
from gpusim.evaluation.purchases import flat_tariffs
from gpusim.evaluation.slo import Slo
from gpusim.runtime import Runtime
from gpusim.runtime.trees import map_tensors
from gpusim.settings.env import MAX_COLD_START_STEPS, MAX_DELAY_STEPS
from gpusim.sim.model import Model
from gpusim.sim.params import Params, Value
from gpusim.sim.scoring import UNSERVED_PRICE_FACTOR, SpanScoring
from gpusim.sim.spec import EnvSpec
from gpusim.sim.waits import Setbacks
from gpusim.workloads.demand import Arrivals, Cursor, DrawnDemand, EpisodeStart, SteadyDemand, next_positions

MONTH_S = 30 * 86_400
BLOCK_ELEMENTS = 2**20
BLOCK_STEPS = 512
FEWEST_PIECE_ELEMENTS = 2**14
UNROLLED_STEPS = 10  # It divides the length of every preset. With 25 the compiled code is slower.


class Purchase(NamedTuple):
    """A purchase replaces these fields of `Params`. A tensor is [candidates, 1]."""

    reserved_gpus: Value
    spot_share: Value


@dataclasses.dataclass(frozen=True, eq=False)
class Scenario:
    """A scenario has `draws` independent episodes of up to `steps` steps. Metrics are means over them."""

    spec: EnvSpec
    runtime: Runtime
    slo: Slo
    seed: int
    draws: int
    steps: int
    origins: Tensor | None = None  # int64 [draws] the place on the timeline at which each run begins
    part: range = range(0)  # A run that reaches the end of this part of the timeline wraps around.
    warm_up: int = 0  # These steps come before the scored ones.
    parallel_windows: bool = False  # The draws are consecutive windows of one span, so their totals add up.
    purchase: Purchase | None = None
    conditions: Conditions | None = None  # Each is float64 [draws]. Only the fluid model heeds them.

    per: ClassVar[Literal["episode", "span"]] = "episode"  # A report says that the metrics are per this.
    unroll: ClassVar[int] = UNROLLED_STEPS
    charges_unserved: ClassVar[bool] = False

    @property
    def model(self) -> Model:
        return self.spec.model

    @cached_property
    def params(self) -> Params:
        """Return the fleet's numbers, with a value for each draw where they differ by cluster."""
        spec, index = self.spec, torch.arange(self.draws, device=self.runtime.device)
        own = {name: value[index % len(value)] for name, value in spec.listed.items()}
        own |= spec.draw_ranges(self.draws, self.runtime.generator(self.seed, "ranges"))
        if self.purchase:
            zeros = torch.zeros_like(index, dtype=torch.float64)
            own |= {name: zeros + value for name, value in self.purchase._asdict().items()}
        params = spec.params._replace(**own)
        return params if self.conditions is None else self.conditions.applied_to(params, spec)

    @cached_property
    def start(self) -> EpisodeStart:
        return self._first_step()[1]

    @property
    def lead_latency(self) -> str:
        """Return the latency that describes a policy where there is room for only one."""
        return self.slo[0].latency if self.slo else next(iter(self.spec.scoring.latencies))

    def first(self, draws: int) -> "Scenario":
        origins = None if self.origins is None else self.origins[:draws]
        return dataclasses.replace(self, draws=min(draws, self.draws), origins=origins)

    def under(self, conditions: Conditions, longest: Conditions | None = None) -> Self:
        """Return the scenario under these conditions. Scenarios with the same `longest` delays share compiled code."""
        longest, spec, room = longest or conditions, self.spec, {}
        for name, limit in (("cold_start", MAX_COLD_START_STEPS), ("metric_delay", MAX_DELAY_STEPS)):
            if steps := math.ceil(spec.highest(name)):
                room[name] = min(limit, max(steps, round(steps * float(np.max(getattr(longest, name))))))
        each = (torch.as_tensor(np.full(self.draws, 1.0) * factor, device=spec.device) for factor in conditions)
        return dataclasses.replace(self, spec=spec.with_room_for(**room), conditions=Conditions(*each))

    def blocks(self) -> Iterator[tuple[int, Arrivals]]:
        """Yield blocks' first steps and arrivals [steps, draws], alike on every pass. Warm-up steps are negative."""
        generator, cursor = self.runtime.generator(self.seed, "arrivals"), self._first_step()[0]
        rate, demand, factor = self.params.arrival_rate.expand(self.draws), self.spec.demand, None
        if self.conditions is not None and isinstance(demand, DrawnDemand):
            demand = dataclasses.replace(demand, burstiness=self.conditions.burstiness)
        elif self.conditions is not None and not isinstance(demand, SteadyDemand):
            factor = self.conditions.arrival_factor(self.spec)
        for first, steps in self._block_bounds():
            cursor, arrivals = demand.draw(cursor, rate, steps, self.part, generator)
            yield first, arrivals if factor is None else scaled(arrivals, factor)

    def piece_steps(self, clusters: int, is_tallied: bool) -> int:
        """Return the steps to scan at a time. After each piece, a rollout checks whether every episode has ended."""
        return 2 * self.unroll

    def has_ended(self, running: Tensor) -> bool:
        return not running.any()

    @property
    def is_exact(self) -> bool:
        """Return whether one draw has no sampling error."""
        return False

    def per_30_days(self, total: Tensor) -> Tensor | None:
        return None

    def stayed_up(self, out_of_budget_share: Tensor) -> Tensor:
        """Return whether the fleet went on serving. A spent budget merely ends an episode."""
        return torch.ones_like(out_of_budget_share, dtype=torch.bool)

    def times_s(self, steps: int) -> np.ndarray:
        """Return when each of the first draw's scored steps starts, counted from the start of the timeline."""
        if self.origins is None:
            return np.arange(steps) * self.model.step_s
        positions = next_positions(Cursor(self.origins[:1] + self.warm_up), steps, self.part)[1]
        return positions[:, 0].cpu().numpy() * self.model.step_s

    def peak_slots(self) -> float:
        return max(float(arrivals.jobs.max()) for _, arrivals in self.blocks())

    def unserved_cost(self, work_done: Tensor) -> Tensor | None:
        """Return the charge for undone work. An episode has none, since its return is the model's own."""
        return None

    def bound(self, advance: Advance = ignore) -> float | None:
        return None

    def _first_step(self) -> tuple[Cursor, EpisodeStart]:
        return self.spec.start(self.draws, self.origins, self.runtime.generator(self.seed, "opening"))

    def _block_bounds(self) -> Iterator[tuple[int, int]]:
        length = min(BLOCK_STEPS, max(1, BLOCK_ELEMENTS // self.draws))
        length -= length % self.unroll if length > self.unroll else 0
        for begin, end in ((-self.warm_up, 0), (0, self.steps)):
            yield from ((first, min(length, end - first)) for first in range(begin, end, length))


class Span(Scenario):
    """A span has `draws` runs over one period of a fleet's load. Metrics are totals over it."""

    per = "span"
    unroll = 1
    charges_unserved = True

    @property
    def scoring(self) -> SpanScoring:
        assert isinstance(self.spec.scoring, SpanScoring)
        return self.spec.scoring

    @cached_property
    def arrivals(self) -> Arrivals:
        """Return all arrivals, [warm_up + steps, draws]."""
        return map_tensors(lambda *blocks: torch.cat(blocks), *(arrivals for _, arrivals in super().blocks()))

    @cached_property
    def offered_work(self) -> Tensor:
        """Return the slots, float64 [warm_up + steps, draws], that would be busy if nothing ever waited."""
        return self.scoring.offered_work(self.runtime, self.params, self.arrivals, self.start)

    def blocks(self) -> Iterator[tuple[int, Arrivals]]:
        if self.warm_up:
            yield -self.warm_up, self.arrivals.at(slice(self.warm_up))
        yield 0, self.arrivals.at(slice(self.warm_up, None))

    def piece_steps(self, clusters: int, is_tallied: bool) -> int:
        """Return long pieces for a few clusters, since each piece costs hundreds of launches to tally."""
        if not is_tallied:  # Only the progress bar needs pieces then.
            return max(BLOCK_STEPS, 8 * BLOCK_ELEMENTS // max(clusters, BLOCK_STEPS))
        steps = max(min(BLOCK_STEPS, max(32, 2 * BLOCK_ELEMENTS // clusters)), FEWEST_PIECE_ELEMENTS // clusters)
        if self.scoring.setbacks is None:
            return steps
        rows = clusters * self.model.supply.max_gpus  # To find setbacks, each step records a row for each GPU.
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
        return not self.spec.is_random

    def per_30_days(self, total: Tensor) -> Tensor:
        windows = self.draws if self.parallel_windows else 1
        return total * (MONTH_S / (self.steps * windows * self.model.step_s))

    def stayed_up(self, out_of_budget_share: Tensor) -> Tensor:
        """Return whether the budget lasted. A fleet with no money has stopped serving, whatever its waits so far."""
        return out_of_budget_share <= 0

    def peak_slots(self) -> float:
        return float(self.offered_work.max())

    def unserved_cost(self, work_done: Tensor) -> Tensor:
        """Return the charge for work that was due but dropped or put off, so that not doing it is no saving."""
        due = self.offered_work.sum(0)
        owed = torch.where(due - work_done > 1e-9 * due, due - work_done, 0.0)
        return self.charge_for(self.params, owed)

    def charge_for(self, params: Params, undone_work: Tensor) -> Tensor:
        return undone_work / self.model.service.slots * (UNSERVED_PRICE_FACTOR * params.gpu_price)

    def bound(self, advance: Advance = ignore) -> float:
        return float(np.mean(self.bounds(advance)))

    def bounds(self, advance: Advance = ignore) -> list[float]:
        """Return for each draw a return that no policy can beat."""
        offered, jobs = (each[self.warm_up :].T.cpu().numpy() for each in (self.offered_work, self.arrivals.jobs))
        assert self.origins is not None
        first = int(self.origins.min()) + self.warm_up
        steps = range(first, int(self.origins.max()) + self.warm_up + self.steps)
        # Shocks do not move the bound, so the draws of one log share theirs.
        draws = self.draws if self.spec.demand.is_random or self.spec.varying or self.parallel_windows else 1
        by_draw = [flat_tariffs(self.model.supply, self.numbers_of_draw(n), steps, self.steps) for n in range(draws)]
        tariffs, bounds = list(zip(*by_draw, strict=False)), []
        for tariff in tariffs:
            params, fixed = zip(*tariff, strict=True)
            share = part_of(advance, 1 / len(tariffs))
            bounds.append(self.scoring.bounds(self.model, params, offered[:draws], jobs[:draws], share) - fixed)
        return np.min(bounds, axis=0).tolist() * (self.draws // draws)

    def params_of_draw(self, draw: int) -> Params:
        return map_tensors(lambda values: values[draw] if values.dim() else values, self.params)

    def numbers_of_draw(self, draw: int) -> Params[float]:
        delays = {name: getattr(self.spec.nominal, name) for name in self.spec.fixed_delays}
        return tree_map_only(Tensor, float, self.params_of_draw(draw))._replace(**delays)

    @cached_property
    def first_draw_counts(self) -> np.ndarray:
        """Return the arrivals of the first draw, int64 [warm_up + steps]."""
        return self.arrivals.jobs[:, 0].cpu().numpy().astype(np.int64)

    def every(self, stride: int) -> "Span":
        """Return every `stride`th draw, with the same arrivals."""
        cached = {name: getattr(self, name) for name in ("origins", "params", "start", "arrivals", "offered_work")}
        cached = map_tensors(lambda each: each[..., ::stride] if each.dim() else each, cached)
        span = dataclasses.replace(self, draws=len(cached["origins"]))
        vars(span).update(cached)  # This fills the caches, which would otherwise draw anew.
        return span
