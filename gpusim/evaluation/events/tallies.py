"""Tally the simulated segments into the totals, latencies and late counts that the fluid model gives too."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpusim.evaluation.events.plan import Plan
from gpusim.evaluation.events.segment import Segment, Waited
from gpusim.evaluation.metrics import Rollout
from gpusim.evaluation.scenario import Span
from gpusim.evaluation.scores import Score
from gpusim.evaluation.slo import Counts, LateCounts, SloTarget, window_steps
from gpusim.runtime.threads import in_parallel
from gpusim.runtime.trees import map_tensors
from gpusim.sim.engines import DROPPED
from gpusim.sim.params import HOUR_S, is_broke, reward
from gpusim.sim.supply.prices import Purchases, bill_for


def tally(span: Span, plan: Plan, segments: list[Segment], fluid: Score | None) -> Rollout:
    """Tally the segments. A sample's totals are scaled by how the `fluid` score's sample compares with its span."""
    model, weights, arrivals = span.model, plan.weights, span.first_draw_counts[span.warm_up :]
    series = {name: np.full(span.warm_up + span.steps, np.nan) for name in segments[0].by_step}
    for steps, segment in zip(plan.segments, segments, strict=True):
        for name, values in segment.by_step.items():
            series[name][steps.start : steps.stop] = values
    series["scaling_actions"] = np.nan_to_num(np.diff(series["requested"], prepend=np.nan)) != 0
    series = {name: values[span.warm_up :] for name, values in series.items()}

    def waits_of(name: str) -> ExactWaits:
        return ExactWaits(span, weights, Waited.joined(each.waited[name] for each in segments))

    def total(name: str, follows: np.ndarray) -> float:
        return np.nan_to_num(series[name]) @ weights * follows.sum() / (follows @ weights)

    timed = dict(zip(segments[0].waited, in_parallel(waits_of, segments[0].waited), strict=True))
    steady = np.ones(span.steps)
    sizes = steady if fluid is None else fluid.timeline["requested"] + 1e-9
    sums = {name: total(name, sizes) for name in ("billed_gpus", "cost", *Purchases._fields, *model.service.gauges)}
    sums |= {name: total(name, steady) for name in ("reserved", "scaling_actions")}
    sums |= {name: total(name, arrivals + 1e-9) for name in ("work", *model.service.counters)}
    sums |= {"ready_gpus": total("ready", sizes), "steps": span.steps}
    sums |= {"arrivals": arrivals.sum(), "dropped": timed["wait"].dropped, "waiting": list(timed.values())[-1].total}
    sums |= {"unfinished": np.nan_to_num(series["queue"][-1]), "owed": sum(each.owed for each in segments)}
    totals = {name: _one(value) for name, value in sums.items()}
    params = map_tensors(Tensor.cpu, span.params_of_draw(0))
    if model.supply.itemises:  # A reservation does not scale with the fleet.
        purchases = Purchases(*(totals[name] for name in Purchases._fields))
        totals["billed_gpus"], totals["cost"], _ = bill_for(params, model.supply.replica_gpus, purchases)
    totals["unserved_cost"] = span.charge_for(params, totals.pop("owed"))
    totals["out_of_budget"] = is_broke(params, _one(series["budget"][-1])).double()
    served = totals["arrivals"] - totals["dropped"] - totals["unfinished"]
    totals["return"] = reward(params, served, totals["cost"] + totals["unserved_cost"], totals["waiting"])
    late = [timed[target.latency].late_counts(target) for target in span.slo]
    timeline = {name: torch.from_numpy(series[name])[:, None] for name in ("requested", "ready", "queue")}
    return Rollout(params, totals, late, {name: timed[name] for name in span.scoring.latencies}, timeline)


class ExactWaits:
    """One latency of each scored request, in steps. A request counts with the weight of its step."""

    def __init__(self, span: Span, weights: np.ndarray, waited: Waited) -> None:
        self.span, self.weights, self.arrivals = span, weights, span.first_draw_counts[span.warm_up :]
        # Requests are in order of arrival, so each step's are one run.
        counts = np.diff(np.searchsorted(waited.step, span.warm_up + np.arange(span.steps + 1, dtype=np.int32)))
        wait = waited.wait[len(waited.wait) - counts.sum() :][np.repeat(weights > 0, counts)]
        self.counts = counts * (weights > 0)
        self.starts = np.append(0, self.counts.cumsum())
        self.is_dropped = wait == DROPPED
        self.wait = np.where(self.is_dropped, np.float32(span.scoring.drop_wait), wait)
        self.dropped, self.total = (float(self._by_step(each) @ weights) for each in (self.is_dropped, self.wait))
        self.hour = window_steps(HOUR_S, span.model.step_s, span.steps)
        self._by_hour: dict[float, list[float]] = {}

    def mean(self) -> Tensor:
        return _one(self.total / max(1, self.arrivals.sum()))

    def quantile(self, share: float) -> Tensor:
        if (self.weights[self.counts > 0] == 1).all():
            return _one(_quantile(self.wait, int(self.arrivals.sum()), share))
        weights, buckets, through = self._buckets
        if (below := through[-1] - (1 - share) * self.arrivals.sum()) <= 0:  # Only the requests that waited are here.
            return _one(0.0)
        bucket = np.searchsorted(through, below)
        rows = np.flatnonzero(buckets == bucket)
        rows = rows[np.argsort(self.wait[rows])]
        rank = np.searchsorted(weights[rows].cumsum(), below - (through[bucket - 1] if bucket else 0))
        return _one(self.wait[rows[min(rank, len(rows) - 1)]])

    def quantile_by_window(self, share: float) -> Tensor:
        if share not in self._by_hour:
            cuts = self.starts[self.hour : self.span.steps : self.hour]
            hours = zip(np.split(self.wait, cuts), _sums(self.arrivals, self.hour), strict=True)
            self._by_hour[share] = [_quantile(*hour, share) for hour in hours]
        return torch.from_numpy(np.where(self.weights[:: self.hour] > 0, self._by_hour[share], np.nan))[None]

    def late_counts(self, target: SloTarget) -> LateCounts:
        step_s, weights = self.span.model.step_s, self.weights
        late = self._by_step(self.is_dropped | (self.wait > np.float32(target.limit_s / step_s + 1e-7))) * weights

        def in_windows(length: int) -> Counts:
            """Estimate each window from its simulated steps. A sampled hour stands for other hours' windows too."""
            arrivals, simulated = _sums(self.arrivals, length), _sums(self.arrivals * weights, length)
            stands_for = np.maximum.reduceat(weights, np.arange(0, len(weights), length))
            estimate = _sums(late, length) * (arrivals / np.where(simulated > 0, simulated, 1))
            columns = arrivals.astype(float), estimate, stands_for if length <= self.hour else np.sign(stands_for)
            return Counts(*(torch.from_numpy(each)[:, None] for each in columns))

        return LateCounts(in_windows(window_steps(target.window_s, step_s, self.span.steps)), in_windows(self.hour))

    @cached_property
    def _buckets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Order the waits roughly by their top bits, so that only the bucket that holds a quantile needs sorting."""
        weights, buckets = np.repeat(self.weights, self.counts), (self.wait.view(np.int32) >> 16).clip(0)
        return weights, buckets, np.bincount(buckets, weights).cumsum()

    def _by_step(self, values: np.ndarray) -> np.ndarray:
        sums, has_any = np.zeros(self.span.steps), self.counts > 0
        sums[has_any] = np.add.reduceat(values, self.starts[:-1][has_any], dtype=float)
        return sums


def _one(value: float) -> Tensor:
    return torch.tensor([float(value)], dtype=torch.float64)


def _sums(values: np.ndarray, length: int) -> np.ndarray:
    return np.add.reduceat(values, np.arange(0, len(values), length))


def _quantile(waits: np.ndarray, requests: int, share: float) -> float:
    """Return a quantile of `requests`, of which only those in `waits` waited at all."""
    rank = len(waits) - 1 - int((1 - share) * requests)
    return float(np.partition(waits, rank)[rank]) if rank >= 0 else 0.0
