"""A latency objective, and the exact counts of late requests that it is judged by."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gpusim.settings.run import ObjectiveSettings
from gpusim.sim.waits import QueueHistory, Waits


class Target(NamedTuple):
    """In every window, this `quantile` of the `metric` is at most `limit_s`."""

    metric: Literal["wait"]
    quantile: float
    limit_s: float
    window_s: float | None = None  # None: the whole span is one window


Objective = tuple[Target, ...]  # all of them must hold; with none, policies are judged by their return


def objective_of(slo: ObjectiveSettings) -> Objective:
    return () if slo.p95_wait_s is None else (Target("wait", 0.95, slo.p95_wait_s),)


class LateCounts:
    """Arrivals, and those that missed a target's limit, by the window in which they arrived.

    Both are float64 [windows, clusters]. A dropped job is late. One that still waits at the end is late only if it
    has already waited too long.
    """

    def __init__(self, target: Target, waits: type[Waits], step_s: float, steps: int, zeros: Tensor) -> None:
        """`zeros` is float64 [clusters]."""
        self.target, self._waits, self._limit = target, waits, target.limit_s / step_s
        self._window = steps if target.window_s is None else max(1, round(target.window_s / step_s))
        self.arrivals = zeros.repeat(-(-steps // self._window), 1)
        self.late = self.arrivals.clone()
        self._steps, self._now = steps, 0
        self._undecided = QueueHistory(*zeros.new_zeros(4, 0, len(zeros)))  # the last steps, whose jobs may yet be late

    def add(self, history: QueueHistory, dropped: Tensor | None) -> None:
        """history, dropped [steps, clusters]"""
        self._tally(self.arrivals, history.jobs, self._now)
        if dropped is not None:
            self._tally(self.arrivals, dropped, self._now)
            self._tally(self.late, dropped, self._now)
        first, lookahead = self._now - len(self._undecided.jobs), self._waits.lookahead(self._limit)
        self._now += len(history.jobs)
        if lookahead >= self._steps:  # the run ends before any wait can grow that long
            return
        history = QueueHistory(*map(torch.cat, zip(self._undecided, history, strict=True)))
        decided = max(0, len(history.jobs) - lookahead)
        if decided:
            self._tally(self.late, self._waits.count_late(history, self._limit), first)
        self._undecided = QueueHistory(*(each[decided:] for each in history))

    def _tally(self, totals: Tensor, counts: Tensor, first_step: int) -> None:
        for window, rows in self._windows_of(first_step, len(counts)):
            totals[window] += counts[rows].sum(0)

    def _windows_of(self, first: int, steps: int) -> Iterator[tuple[int, slice]]:
        for window in range(first // self._window, (first + steps - 1) // self._window + 1):
            yield window, slice(max(0, window * self._window - first), (window + 1) * self._window - first)
