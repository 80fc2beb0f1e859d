"""Waits, from the queue's history a block at a time, in memory that does not grow with the length of a run.

Service is first come first served, so the jobs of one step, a *cohort*, start once the work ahead of them is done.
Cohorts that outlast a block are carried to the next. Beyond `CARRIED` steps of waiting, neighbours are merged, which
moves a wait by about one part in `CARRIED`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, threshold

CARRIED = 128
BINS_PER_E = 64  # histogram bins are 1.6% wide
SHORTEST = 1e-3  # steps; anything shorter is no wait


class QueueHistory(NamedTuple):
    """Each [clusters, steps], float64. `done`, `backlog` and `capacity` are in one unit: jobs, or slot-steps."""

    jobs: Tensor  # arrived and admitted
    done: Tensor
    backlog: Tensor
    capacity: Tensor


class _Cohorts(NamedTuple):
    level: Tensor  # [clusters, n] work to be done, from the block's start, before the cohort's last job starts
    time: Tensor
    jobs: Tensor


class Waits:
    """Pools the waits of each group of `draws` consecutive clusters. Times are in steps."""

    def __init__(
        self, groups: int, draws: int, longest: float, objective: float | None, whole_jobs: bool, device: torch.device
    ) -> None:
        self.groups, self.objective, self.whole_jobs = groups, objective, whole_jobs
        bins = int(math.log(max(longest, 1) / SHORTEST) * BINS_PER_E) + 3
        self._count = torch.zeros(groups, bins, dtype=torch.float64, device=device)
        self._sum = torch.zeros_like(self._count)
        self._late = self._count.new_zeros(groups)
        self._waiting = _Cohorts(*self._count.new_zeros(3, groups * draws, 0))
        self._now = 0

    def add(self, history: QueueHistory) -> None:
        steps = history.jobs.shape[1]
        done = history.done.cumsum(1)
        time = torch.arange(self._now + 1, self._now + steps + 1, device=done.device).double().expand_as(done)
        new = _Cohorts(done + history.backlog, time, history.jobs)
        cohorts = _Cohorts(*(torch.cat(pair, 1) for pair in zip(self._waiting, new, strict=True)))
        if self.whole_jobs:
            still_waiting = self._start_jobs(cohorts, done)
        else:
            still_waiting = self._start_fluid(cohorts, done, history)
        self._now += steps
        self._waiting = self._merged(_Cohorts(cohorts.level - done[:, -1:], cohorts.time, still_waiting))

    def add_dropped(self, jobs: Tensor, wait: float) -> None:
        self._record(torch.full_like(jobs, wait), jobs, always_late=True)

    def finish(self, end: Tensor) -> None:
        """Jobs still waiting at `end` [clusters] count with the wait they have had, this last step included."""
        self._record(end[:, None] - self._waiting.time + self.whole_jobs, self._waiting.jobs)

    def mean(self) -> Tensor:
        return self._sum.sum(1) / self._jobs()

    def late_share(self) -> Tensor:
        return self._late / self._jobs()

    def quantile(self, share: float) -> Tensor:
        below = self._count.cumsum(1)
        index = torch.searchsorted(below, below[:, -1:] * share)
        return (self._sum.gather(1, index) / self._count.gather(1, index).clamp_min(1e-300))[:, 0]

    def _start_fluid(self, cohorts: _Cohorts, done: Tensor, history: QueueHistory) -> Tensor:
        """A cohort waits as long as the backlog at the end of its step takes to clear."""
        step = torch.searchsorted(done, cohorts.level - 1e-6)
        started = step < done.shape[1]
        step = step.clamp_max(done.shape[1] - 1)
        within = (cohorts.level - (done - history.done).gather(1, step)) / history.capacity.gather(1, step).clamp_min(
            1e-9
        )
        self._record(self._now + step + within.clamp(0, 1) - cohorts.time, cohorts.jobs * started)
        return cohorts.jobs * ~started

    def _start_jobs(self, cohorts: _Cohorts, done: Tensor) -> Tensor:
        """Cut the line of jobs wherever a cohort or a step's service ends. All jobs of one piece wait equally long."""
        cuts = torch.cat([cohorts.level, done], 1).sort(1).values
        cohort = torch.searchsorted(cohorts.level, cuts).clamp_max(cohorts.level.shape[1] - 1)
        step = torch.searchsorted(done, cuts)
        previous_cut = pad(cuts[:, :-1], (1, 0))
        jobs = (cuts - torch.maximum(previous_cut, (cohorts.level - cohorts.jobs).gather(1, cohort))).clamp_min(0)
        self._record(self._now + step + 1 - cohorts.time.gather(1, cohort), jobs * (step < done.shape[1]))
        return torch.minimum(cohorts.jobs, cohorts.level - done[:, -1:]).clamp_min(0)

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

    def _record(self, wait: Tensor, jobs: Tensor, always_late: bool = False) -> None:
        wait, jobs = threshold(wait, SHORTEST, 0.0).reshape(self.groups, -1), jobs.reshape(self.groups, -1)
        index = (
            ((wait.float() / SHORTEST).clamp_min(0.5).log() * BINS_PER_E + 1).long().clamp(0, self._count.shape[1] - 1)
        )
        self._count.scatter_add_(1, index, jobs)
        self._sum.scatter_add_(1, index, wait * jobs)
        if self.objective is not None:
            self._late += (jobs if always_late else jobs * (wait > self.objective + 1e-9)).sum(1)

    def _jobs(self) -> Tensor:
        return self._count.sum(1).clamp_min(1e-300)
