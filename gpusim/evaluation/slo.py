"""A latency objective, and the counts of late requests that it is judged by."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.settings.run import ObjectiveSettings, limits_of
from gpusim.sim.params import HOUR_S
from gpusim.sim.waits import QueueHistory, Setbacks, Waits


class Target(NamedTuple):
    """This `quantile` of the `metric` is at most `limit_s`, in all but `miss_share` of the windows."""

    metric: str  # a key of LATENCIES
    quantile: float
    limit_s: float
    window_s: float | None = None  # None: the whole span is one window
    miss_share: float = 0.0


# All targets must hold, and they share their windows. With none, policies are judged by their return.
Objective = tuple[Target, ...]


class Counts(NamedTuple):
    """Requests by the window in which they arrived. Both are float64 [windows, clusters]."""

    arrivals: Tensor
    late: Tensor


def objective_of(slo: ObjectiveSettings) -> Objective:
    limits = limits_of(vars(slo)).items()
    return tuple(Target(metric, rank / 100, limit, slo.every_s, slo.miss_share) for (metric, rank), limit in limits)


def lead_quantile(objective: Objective, metric: str) -> float:
    """The one that hours are described by."""
    return next((target.quantile for target in objective if target.metric == metric), 0.95)


def window_steps(window_s: float | None, step_s: float, steps: int) -> int:
    """Windows are counted from the start of a span of `steps`."""
    return steps if window_s is None else max(1, round(window_s / step_s))


def excess_late(objective: Objective, counts: Sequence[Counts]) -> Tensor:
    """For each window, the late share less the share allowed, under the worst target. A window misses above 0."""
    each = zip(objective, counts, strict=True)
    return torch.stack([own.late / own.arrivals.clamp_min(1e-300) - (1 - t.quantile) for t, own in each]).amax(0)


class LateCounts:
    """A scan's arrivals, and those that missed a target's limit: in the target's `own` windows, and `hourly`.

    A dropped job is late. One that still waits at the end is late only if it has already waited too long.
    """

    def __init__(self, target: Target, waits: type[Waits], step_s: float, steps: int, zeros: Tensor) -> None:
        """`zeros` is float64 [clusters]."""
        self.metric, self._waits, self._limit = target.metric, waits, target.limit_s / step_s
        lengths = [window_steps(window_s, step_s, steps) for window_s in (target.window_s, HOUR_S)]
        self._counts = {length: Counts(*zeros.repeat(2, -(-steps // length), 1)) for length in lengths}
        self.own, self.hourly = (self._counts[length] for length in lengths)
        self._steps, self._now = steps, 0
        self._undecided: QueueHistory | None = None  # the last steps, whose jobs may yet be late

    def add(self, history: QueueHistory, dropped: Tensor | None) -> None:
        """history, dropped [steps, clusters]"""
        self._tally("arrivals", history.jobs, self._now)
        if dropped is not None:
            self._tally("arrivals", dropped, self._now)
            self._tally("late", dropped, self._now)
        self._now, lookahead = self._now + len(history.jobs), self._waits.lookahead(self._limit)
        if lookahead >= self._steps:  # the run ends before any wait can grow that long
            return
        if self._undecided is not None:
            history = map_tensors(lambda *pair: torch.cat(pair), self._undecided, history)
        decided = max(0, len(history.jobs) - lookahead)
        if decided:
            self._tally("late", self._waits.count_late(history, self._limit), self._now - len(history.jobs))
        self._undecided = map_tensors(lambda each: each[decided:], history)

    def add_setbacks(self, setbacks: Setbacks) -> None:
        limit = self._limit + 1e-9
        turns_late = ((setbacks.before <= limit) & (setbacks.after > limit)).double()
        for length, totals in self._counts.items():
            totals.late.index_put_((setbacks.arrival // length, setbacks.cluster), turns_late, accumulate=True)

    def _tally(self, field: str, counts: Tensor, first_step: int) -> None:
        for length, totals in self._counts.items():
            for window, rows in _windows_of(first_step, len(counts), length):
                getattr(totals, field)[window] += counts[rows].sum(0)


def _windows_of(first: int, steps: int, length: int) -> Iterator[tuple[int, slice]]:
    for window in range(first // length, (first + steps - 1) // length + 1):
        yield window, slice(max(0, window * length - first), (window + 1) * length - first)
