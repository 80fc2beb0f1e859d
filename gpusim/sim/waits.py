"""Waits, from the queue's history a block at a time, in memory that does not grow with the length of a run.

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

CARRIED = 128
BINS_PER_E = 64  # histogram bins are 1.6% wide
SHORTEST = 1e-3  # anything shorter is no wait
WORK_EPSILON = 1e-6  # a smaller backlog is rounding error


class QueueHistory(NamedTuple):
    """Each float64 [steps, clusters], and 0 after an episode's end. The last three are those of `Served`."""

    jobs: Tensor  # that arrived and were admitted
    done: Tensor
    backlog: Tensor
    capacity: Tensor


class _Cohorts(NamedTuple):
    """Each float64 [clusters, cohorts]."""

    level: Tensor  # work to be done, from the block's start, before the cohort's last job starts
    time: Tensor  # the end of the step in which it arrived
    jobs: Tensor


class Waits(ABC):
    """A histogram of waits for each group of `draws` consecutive clusters."""

    arrival_step: ClassVar[int]  # how much of the step in which a job arrives counts as waiting

    def __init__(self, groups: int, draws: int, longest: float, device: torch.device) -> None:
        self.groups = groups
        bins = int(math.log(max(longest, 1) / SHORTEST) * BINS_PER_E) + 3
        self._count = torch.zeros(groups, bins, dtype=torch.float64, device=device)
        self._sum = torch.zeros_like(self._count)
        self._waiting = _Cohorts(*self._count.new_zeros(3, groups * draws, 0))
        self._now = 0

    @staticmethod
    @abstractmethod
    def lookahead(limit: float) -> int:
        """The steps after its arrival that show whether a job waited longer than `limit`."""

    @staticmethod
    @abstractmethod
    def count_late(history: QueueHistory, limit: float) -> Tensor:
        """-> [steps - lookahead, clusters] the jobs of each cohort that waited longer. It is exact, with no bins."""

    @abstractmethod
    def _start(self, cohorts: _Cohorts, done: Tensor, history: QueueHistory) -> tuple[Tensor, Tensor]:
        """Record the waits that end in this block -> each cohort's level, and its jobs that still wait.

        `history` is [clusters, steps] here, and `done` is its running total.
        """

    def add(self, history: QueueHistory) -> None:
        steps, history = len(history.jobs), QueueHistory(*(each.T.contiguous() for each in history))
        done = history.done.cumsum(1)
        time = torch.arange(self._now + 1, self._now + steps + 1, device=done.device).double().expand_as(done)
        new = _Cohorts(done + history.backlog, time, history.jobs)
        cohorts = _Cohorts(*(torch.cat(pair, 1) for pair in zip(self._waiting, new, strict=True)))
        level, still_waiting = self._start(cohorts, done, history)
        self._now += steps
        self._waiting = self._merged(_Cohorts(level - done[:, -1:], cohorts.time, still_waiting))

    def add_dropped(self, jobs: Tensor, wait: float) -> None:
        self._record(torch.full_like(jobs, wait), jobs)

    def finish(self, end: Tensor) -> None:
        """Jobs still waiting at `end` [clusters] count with the wait they have had, this last step included."""
        self._record(end[:, None] - self._waiting.time + self.arrival_step, self._waiting.jobs)

    def mean(self) -> Tensor:
        return self._sum.sum(1) / self._count.sum(1).clamp_min(1e-300)

    def quantile(self, share: float) -> Tensor:
        below = self._count.cumsum(1)
        index = torch.searchsorted(below, below[:, -1:] * share)
        return (self._sum.gather(1, index) / self._count.gather(1, index).clamp_min(1e-300))[:, 0]

    def _merged(self, cohorts: _Cohorts) -> _Cohorts:
        waiting, width = cohorts.jobs > 0, min(CARRIED, cohorts.jobs.shape[1])
        oldest = torch.where(waiting, cohorts.time, self._now).amin(1, keepdim=True)
        stride = ((self._now - oldest + 1) / width).clamp_min(1)
        slot = ((cohorts.time - oldest) / stride).long().clamp(0, width - 1)
        empty = cohorts.jobs.new_zeros(len(slot), width)
        jobs = empty.scatter_add(1, slot, cohorts.jobs)
        time = empty.scatter_add(1, slot, cohorts.time * cohorts.jobs) / jobs.clamp_min(1e-300)
        level = empty.scatter_reduce(1, slot, cohorts.level * waiting, "amax").cummax(1).values
        return _Cohorts(level, time, jobs)

    def _record(self, wait: Tensor, jobs: Tensor) -> None:
        wait, jobs = threshold(wait, SHORTEST, 0.0).reshape(self.groups, -1), jobs.reshape(self.groups, -1)
        bins = (wait.float() / SHORTEST).clamp_min(0.5).log() * BINS_PER_E + 1
        index = bins.long().clamp(0, self._count.shape[1] - 1)
        self._count.scatter_add_(1, index, jobs)
        self._sum.scatter_add_(1, index, wait * jobs)


class FluidWaits(Waits):
    """A cohort waits as long as the backlog at the end of its step takes to clear."""

    arrival_step = 0

    @staticmethod
    def lookahead(limit: float) -> int:
        return math.floor(limit + 1e-9) + 1

    @staticmethod
    def count_late(history: QueueHistory, limit: float) -> Tensor:
        whole = FluidWaits.lookahead(limit) - 1
        fraction = max(limit, SHORTEST) + 1e-9 - whole
        ahead = _backlog_left_after(history, whole)[:-1]
        cleared_in_time = (history.capacity[whole + 1 :] * fraction).clamp_min(WORK_EPSILON)
        return history.jobs[: len(ahead)] * (ahead > cleared_in_time)

    def _start(self, cohorts: _Cohorts, done: Tensor, history: QueueHistory) -> tuple[Tensor, Tensor]:
        step = torch.searchsorted(done, cohorts.level - WORK_EPSILON)
        started = step < done.shape[1]
        step = step.clamp_max(done.shape[1] - 1)
        ahead = cohorts.level - (done - history.done).gather(1, step)
        within = ahead / history.capacity.gather(1, step).clamp_min(1e-9)
        self._record(self._now + step + within.clamp(0, 1) - cohorts.time, cohorts.jobs * started)
        return cohorts.level, cohorts.jobs * ~started


class JobWaits(Waits):
    """Whole jobs, which arrive and start at the beginning of a step."""

    arrival_step = 1

    @staticmethod
    def lookahead(limit: float) -> int:
        return math.floor(limit + 1e-9)

    @staticmethod
    def count_late(history: QueueHistory, limit: float) -> Tensor:
        whole = JobWaits.lookahead(limit)
        ahead = _backlog_left_after(history, whole).clamp_min(0)
        still_queued = history.backlog[whole:]  # 0 once the episode has ended, when no wait grows any longer
        return torch.minimum(history.jobs[: len(ahead)], torch.minimum(ahead, still_queued))

    def _start(self, cohorts: _Cohorts, done: Tensor, history: QueueHistory) -> tuple[Tensor, Tensor]:
        """Cut the line of jobs wherever a cohort or a step's service ends. All jobs of one piece wait equally long."""
        level = cohorts.level.cummax(1).values  # the backlog reads 0 after an episode's end
        cuts = torch.cat([level, done], 1).sort(1).values
        cohort = torch.searchsorted(level, cuts).clamp_max(level.shape[1] - 1)
        step = torch.searchsorted(done, cuts)
        previous_cut = pad(cuts[:, :-1], (1, 0))
        jobs = (cuts - torch.maximum(previous_cut, (level - cohorts.jobs).gather(1, cohort))).clamp_min(0)
        self._record(self._now + step + 1 - cohorts.time.gather(1, cohort), jobs * (step < done.shape[1]))
        return level, torch.minimum(cohorts.jobs, level - done[:, -1:]).clamp_min(0)


def _backlog_left_after(history: QueueHistory, steps: int) -> Tensor:
    """-> [len(history) - steps, clusters] each step's backlog, less what the next `steps` steps did."""
    if steps == 0:
        return history.backlog
    done = history.done.cumsum(0)
    return history.backlog[:-steps] - (done[steps:] - done[:-steps])
