"""Tally waits from the queue's history a block at a time, in memory that does not grow with the length of a run.

Service is first come first served, so the jobs of one step, a *cohort*, start once the work ahead of them is done.
Cohorts that outlast a block are carried to the next. Beyond `CARRIED` steps of waiting, neighbours are merged, which
moves a wait by about one part in `CARRIED`. All times are in steps.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, threshold

from gpusim.runtime.trees import map_tensors
from gpusim.sim.delays import Delay, Mixture

CARRIED = 128
BINS_PER_E = 64  # The bins of a histogram are 1.6% wide.
WINDOW_BINS_PER_E = 16
WORK_EPSILON = 1e-6  # A smaller backlog is rounding error.
GOLDEN_RATIO = 0.6180339887


class QueueHistory(NamedTuple):
    """The queue over time, as in `Served`. Each tensor is float64 [steps, clusters], and 0 after an episode's end."""

    jobs: Tensor  # jobs that arrived and were admitted
    done: Tensor
    backlog: Tensor
    capacity: Tensor
    delay: Delay | Mixture | None = None


class Setbacks(NamedTuple):
    """Jobs that had started, and whose waits have grown because they lost their work. Each is int64 [jobs]."""

    cluster: Tensor
    arrival: Tensor  # the step in which the job arrived
    before: Tensor  # the wait that has been tallied
    after: Tensor  # the wait that replaces it


class _Cohorts(NamedTuple):
    """The jobs that arrived in each step. Each tensor is float64 [clusters, cohorts]."""

    level: Tensor  # work to be done, from the block's start, before the cohort's last job starts
    time: Tensor  # the end of the step in which the cohort arrived
    jobs: Tensor
    delay: Delay | Mixture | None


class Histogram:
    """A histogram of waits for each row, in bins of equal relative width. A bin stands for the mean of its waits."""

    def __init__(self, rows: int, shortest: float, longest: float, bins_per_e: int, device: torch.device) -> None:
        self._shortest, self._bins_per_e = shortest, bins_per_e
        bins = int(math.log(max(longest, 1) / shortest) * bins_per_e) + 3
        self._count = torch.zeros(rows, bins, dtype=torch.float64, device=device)
        self._sum = torch.zeros_like(self._count)

    def add(self, row: Tensor, wait: Tensor, jobs: Tensor) -> None:
        bins = (wait.float() / self._shortest).clamp_min(0.5).log() * self._bins_per_e + 1
        index = (row * self._count.shape[1] + bins.long().clamp(0, self._count.shape[1] - 1)).flatten()
        self._count.view(-1).scatter_add_(0, index, jobs.flatten())
        self._sum.view(-1).scatter_add_(0, index, (wait * jobs).flatten())

    def mean(self) -> Tensor:
        return self._sum.sum(1) / self._count.sum(1).clamp_min(1e-300)

    def quantile(self, share: float) -> Tensor:
        below = self._count.cumsum(1)
        index = torch.searchsorted(below, below[:, -1:] * share)
        return (self._sum.gather(1, index) / self._count.gather(1, index).clamp_min(1e-300))[:, 0]


class Waits(ABC):
    """A histogram of waits for each group of `draws` consecutive clusters."""

    arrival_step: ClassVar[int]  # This much of the step in which a job arrives counts as waiting.
    shortest: ClassVar[float] = 1e-3  # A shorter wait counts as none.

    def __init__(
        self, groups: int, draws: int, longest: float, device: torch.device, windows: tuple[int, int] | None = None
    ) -> None:
        """Start empty. `windows` is a number of windows and their length, each with a histogram of its arrivals."""
        self.groups, self._windows = groups, windows
        self._whole = Histogram(groups, self.shortest, longest, BINS_PER_E, device)
        rows = groups * (windows[0] if windows else 0)
        self._by_window = Histogram(rows, self.shortest, longest, WINDOW_BINS_PER_E, device)
        self._group = torch.arange(groups * draws, device=device)[:, None] // draws
        self._waiting: _Cohorts | None = None
        self._now = 0

    @staticmethod
    @abstractmethod
    def lookahead(limit: float) -> int:
        """Return how many steps after a job's arrival show whether it waited longer than `limit`."""

    @classmethod
    @abstractmethod
    def count_late(cls, history: QueueHistory, limit: float) -> Tensor:
        """Return each cohort's jobs that waited over `limit`, [steps - lookahead, clusters], with no histogram."""

    @abstractmethod
    def _start(self, cohorts: _Cohorts, done: Tensor, history: QueueHistory) -> tuple[Tensor, Tensor]:
        """Record the waits that end in this block. Return each cohort's level, and its jobs that still wait.

        `history` is [clusters, steps] here, and `done` is its running total.
        """

    def add(self, history: QueueHistory) -> None:
        steps, history = len(history.jobs), map_tensors(lambda each: each.T.contiguous(), history)
        done = history.done.cumsum(1)
        cohorts = _Cohorts(done + history.backlog, self._times(done), history.jobs, history.delay)
        if self._waiting is not None:
            cohorts = map_tensors(lambda *pair: torch.cat(pair, 1), self._waiting, cohorts)
        level, still_waiting = self._start(cohorts, done, history)
        self._now += steps
        self._waiting = self._merged(_Cohorts(level - done[:, -1:], cohorts.time, still_waiting, cohorts.delay))

    def add_dropped(self, jobs: Tensor, wait: float) -> None:
        """Record the `jobs` [steps, clusters] that were dropped in the block that is added next."""
        self._record(torch.full_like(jobs.T, wait), jobs.T, self._times(jobs.T))

    def add_setbacks(self, setbacks: Setbacks) -> None:
        group, time = self._group[setbacks.cluster, 0], setbacks.arrival + 1.0
        for wait, jobs in ((setbacks.before, -1.0), (setbacks.after, 1.0)):
            self._record(wait.double(), torch.full_like(wait, jobs, dtype=torch.float64), time, group)

    def finish(self, end: Tensor) -> None:
        """Record the jobs that still wait at `end` [clusters] with their wait so far, the last step included."""
        if (left := self._waiting) is not None:
            self._record(end[:, None] - left.time + self.arrival_step, left.jobs, left.time)

    def mean(self) -> Tensor:
        return self._whole.mean()

    def quantile(self, share: float) -> Tensor:
        return self._whole.quantile(share)

    def quantile_by_window(self, share: float) -> Tensor | None:
        """Return the quantiles [groups, windows], or None if no windows are tallied."""
        return None if self._windows is None else self._by_window.quantile(share).view(self.groups, -1)

    def _times(self, block: Tensor) -> Tensor:
        return torch.arange(1, block.shape[1] + 1, device=block.device).double().add(self._now).expand_as(block)

    def _merged(self, cohorts: _Cohorts) -> _Cohorts:
        """Merge neighbours among the cohorts that still wait, so that at most CARRIED remain."""
        waiting, width = cohorts.jobs > 0, min(CARRIED, cohorts.jobs.shape[1])
        oldest = torch.where(waiting, cohorts.time, self._now).amin(1, keepdim=True)
        stride = ((self._now - oldest + 1) / width).clamp_min(1)
        slot = ((cohorts.time - oldest) / stride).long().clamp(0, width - 1)
        empty = cohorts.jobs.new_zeros(len(slot), width)
        jobs = empty.scatter_add(1, slot, cohorts.jobs)
        time, delay = map_tensors(
            lambda each: empty.scatter_add(1, slot, each * cohorts.jobs) / jobs.clamp_min(1e-300),
            (cohorts.time, cohorts.delay),
        )
        level = empty.scatter_reduce(1, slot, cohorts.level * waiting, "amax").cummax(1).values
        return _Cohorts(level, time, jobs, delay)

    def _record(self, wait: Tensor, jobs: Tensor, time: Tensor, group: Tensor | None = None) -> None:
        """Add waits to the histograms. Each tensor is [clusters, cohorts], or else has the shape of `group`."""
        wait, group = threshold(wait, self.shortest, 0.0), self._group if group is None else group
        self._whole.add(group, wait, jobs)
        if self._windows is not None:
            count, length = self._windows
            self._by_window.add(group * count + ((time - 1) / length).long().clamp(0, count - 1), wait, jobs)


class FluidWaits(Waits):
    """A cohort waits as long as the backlog at the end of its step takes to clear, and then for its delay."""

    arrival_step = 0

    @staticmethod
    def lookahead(limit: float) -> int:
        return math.floor(limit + 1e-9) + 1

    @classmethod
    def count_late(cls, history: QueueHistory, limit: float) -> Tensor:
        whole, limit = FluidWaits.lookahead(limit) - 1, max(limit, cls.shortest) + 1e-9
        rows = len(history.jobs) - whole - 1
        in_time = history.capacity[whole + 1 :] * (limit - whole)  # the work that can be done within the limit
        if whole:
            total = history.capacity.cumsum(0)
            in_time = in_time + (total[whole:-1] - total[:rows])
        # A search spends much of its time here, so this works in place.
        time_left = (
            torch.div(history.backlog[:rows], in_time.clamp_min_(WORK_EPSILON), out=in_time).sub_(1).mul_(-limit)
        )
        if history.delay is None:
            return history.jobs[:rows] * (time_left < 0)
        delayed_past = map_tensors(lambda each: each[:rows], history.delay).tail(time_left := time_left.float())
        late = torch.maximum(delayed_past, time_left.sign_().neg_(), out=delayed_past)  # With no time left it is 1.
        return torch.mul(late, history.jobs[:rows], out=in_time)

    def _start(self, cohorts: _Cohorts, done: Tensor, history: QueueHistory) -> tuple[Tensor, Tensor]:
        step = torch.searchsorted(done, cohorts.level - WORK_EPSILON)
        started = step < done.shape[1]
        step = step.clamp_max(done.shape[1] - 1)
        ahead = cohorts.level - (done - history.done).gather(1, step)
        within = ahead / history.capacity.gather(1, step).clamp_min(1e-9)
        wait, jobs = (self._now + step + within.clamp(0, 1) - cohorts.time).clamp_min(0), cohorts.jobs * started
        self._record_with_delay(wait, jobs, cohorts)
        return cohorts.level, cohorts.jobs * ~started

    def _record_with_delay(self, wait: Tensor, jobs: Tensor, cohorts: _Cohorts) -> None:
        # Each step takes another point of each stratum, so that over time they cover it evenly.
        place = (cohorts.time * GOLDEN_RATIO + 0.5).frac().clamp_min(1e-3)
        for extra, share in [(0.0, 1.0)] if cohorts.delay is None else cohorts.delay.points(place):
            self._record(wait + extra, jobs * share, cohorts.time)


class FirstTokens(FluidWaits):
    """The time to first token, whose delay includes the request's own prompt."""

    shortest = 1e-6


class LaterTokens(FirstTokens):
    """The time per output token. A cohort is the requests that end in a step, and `backlog` is the least time."""

    @staticmethod
    def lookahead(limit: float) -> int:
        return 0

    @classmethod
    def count_late(cls, history: QueueHistory, limit: float) -> Tensor:
        assert history.delay is not None
        return history.jobs * history.delay.tail(limit - history.backlog)

    def add(self, history: QueueHistory) -> None:
        jobs, least, delay = map_tensors(lambda each: each.T, (history.jobs, history.backlog, history.delay))
        self._record_with_delay(least, jobs, _Cohorts(jobs, self._times(jobs), jobs, delay))
        self._now += len(history.jobs)


class JobWaits(Waits):
    """The waits of whole jobs, which arrive and start at the beginning of a step."""

    arrival_step = 1

    @staticmethod
    def lookahead(limit: float) -> int:
        return math.floor(limit + 1e-9)

    @classmethod
    def count_late(cls, history: QueueHistory, limit: float) -> Tensor:
        whole = JobWaits.lookahead(limit)
        ahead = _backlog_left_after(history, whole).clamp_min(0)
        still_queued = history.backlog[whole:]  # It is 0 once the episode has ended, when no wait grows.
        return torch.minimum(history.jobs[: len(ahead)], torch.minimum(ahead, still_queued))

    def _start(self, cohorts: _Cohorts, done: Tensor, history: QueueHistory) -> tuple[Tensor, Tensor]:
        """Cut the line of jobs wherever a cohort or a step's service ends. All jobs of one piece wait equally long."""
        level = cohorts.level.cummax(1).values  # The backlog reads 0 after an episode's end.
        cuts = torch.cat([level, done], 1).sort(1).values
        cohort = torch.searchsorted(level, cuts).clamp_max(level.shape[1] - 1)
        step = torch.searchsorted(done, cuts)
        previous_cut = pad(cuts[:, :-1], (1, 0))
        jobs = (cuts - torch.maximum(previous_cut, (level - cohorts.jobs).gather(1, cohort))).clamp_min(0)
        time = cohorts.time.gather(1, cohort)
        self._record(self._now + step + 1 - time, jobs * (step < done.shape[1]), time)
        return level, torch.minimum(cohorts.jobs, level - done[:, -1:]).clamp_min(0)


def _backlog_left_after(history: QueueHistory, steps: int) -> Tensor:
    """Return each step's backlog less the work of the next `steps` steps, as [len(history) - steps, clusters]."""
    if steps == 0:
        return history.backlog
    done = history.done.cumsum(0)
    return history.backlog[:-steps] - (done[steps:] - done[:-steps])
