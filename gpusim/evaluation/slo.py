"""A latency SLO, and the counts of late requests that it is judged by."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.settings.run import SloSettings, limits_of
from gpusim.sim.params import HOUR_S
from gpusim.sim.waits import QueueHistory, Setbacks, Waits


class SloTarget(NamedTuple):
    """This `quantile` of the `latency` is at most `limit_s`, in all but `miss_share` of the windows."""

    latency: str  # a key of LATENCIES
    quantile: float
    limit_s: float
    window_s: float | None = None  # None makes the whole span one window.
    miss_share: float = 0.0


# All targets must hold, and they share their windows. With no target, policies are judged by their return.
Slo = tuple[SloTarget, ...]


class Counts(NamedTuple):
    """Requests by the window in which they arrived. The tensors are float64 [windows, clusters]."""

    arrivals: Tensor
    late: Tensor
    weight: Tensor | float = 1.0  # Where hours are sampled, a window stands for this many, or for none.


class LateCounts(NamedTuple):
    own: Counts  # the counts in the target's own windows
    hourly: Counts


def slo_of(settings: SloSettings) -> Slo:
    limits, windows = limits_of(vars(settings)).items(), (settings.every_s, settings.miss_share)
    return tuple(SloTarget(latency, rank / 100, limit, *windows) for (latency, rank), limit in limits)


def lead_quantile(slo: Slo, latency: str) -> float:
    """Return the quantile of this latency that describes an hour."""
    return next((target.quantile for target in slo if target.latency == latency), 0.95)


def window_steps(window_s: float | None, step_s: float, steps: int) -> int:
    """Return the length of a window. Windows are counted from the start of a span of `steps`."""
    return steps if window_s is None else max(1, min(steps, round(window_s / step_s)))


def excess_late(slo: Slo, counts: Sequence[Counts]) -> Tensor:
    """Return each window's late share less the share allowed, under the worst target. A window misses above 0."""
    each = zip(slo, counts, strict=True)
    return torch.stack([own.late / own.arrivals.clamp_min(1e-300) - (1 - t.quantile) for t, own in each]).amax(0)


def lateness(slo: Slo, counts: Sequence[Counts]) -> Tensor:
    """Return each window's late share over the share allowed, under the worst target. A window misses above 1."""
    each = zip(slo, counts, strict=True)
    return torch.stack([own.late / own.arrivals.clamp_min(1e-300) / (1 - t.quantile) for t, own in each]).amax(0)


class LateCounter:
    """A counter of the fluid model's arrivals, and those that missed a target's limit.

    A dropped job is late. One that still waits at the end is late only if it has already waited too long.
    """

    def __init__(self, target: SloTarget, waits: type[Waits], step_s: float, steps: int, zeros: Tensor) -> None:
        """Start the counts of a run of `steps` from `zeros`, which is float64 [clusters]."""
        self.latency, self._waits, self._limit = target.latency, waits, target.limit_s / step_s
        lengths = [window_steps(window_s, step_s, steps) for window_s in (target.window_s, HOUR_S)]
        self._counts = {length: Counts(*zeros.repeat(2, -(-steps // length), 1)) for length in lengths}
        self.counts = LateCounts(*(self._counts[length] for length in lengths))
        self._steps, self._now = steps, 0
        self._undecided: QueueHistory | None = None  # The jobs of these last steps may yet be late.

    def add(self, history: QueueHistory, dropped: Tensor | None) -> None:
        """Count a block, in which `history` and `dropped` are [steps, clusters]."""
        self._tally("arrivals", history.jobs, self._now)
        if dropped is not None:
            self._tally("arrivals", dropped, self._now)
            self._tally("late", dropped, self._now)
        self._now, lookahead = self._now + len(history.jobs), self._waits.lookahead(self._limit)
        if lookahead >= self._steps:  # The run ends before any wait can grow that long.
            return
        first, earlier = self._now - len(history.jobs), self._undecided
        if earlier is not None:  # Only the seam is joined, since a copy of the whole block would take long.
            seam = map_tensors(lambda old, new: torch.cat([old, new[:lookahead]]), earlier, history)
            self._decide(seam, first - len(earlier.jobs), lookahead)
        if earlier is None or len(history.jobs) > lookahead:
            self._decide(history, first, lookahead)

    def add_setbacks(self, setbacks: Setbacks) -> None:
        limit = self._limit + 1e-9
        turns_late = ((setbacks.before <= limit) & (setbacks.after > limit)).double()
        for length, totals in self._counts.items():
            totals.late.index_put_((setbacks.arrival // length, setbacks.cluster), turns_late, accumulate=True)

    def _decide(self, history: QueueHistory, first_step: int, lookahead: int) -> None:
        if decided := max(0, len(history.jobs) - lookahead):
            self._tally("late", self._waits.count_late(history, self._limit), first_step)
        self._undecided = map_tensors(lambda each: each[decided:].clone(), history)

    def _tally(self, field: str, counts: Tensor, first_step: int) -> None:
        for length, totals in self._counts.items():
            for window, rows in _windows_of(first_step, len(counts), length):
                getattr(totals, field)[window] += counts[rows].sum(0)


def _windows_of(first: int, steps: int, length: int) -> Iterator[tuple[int, slice]]:
    for window in range(first // length, (first + steps - 1) // length + 1):
        yield window, slice(max(0, window * length - first), (window + 1) * length - first)
