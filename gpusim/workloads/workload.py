"""A workload on the device, and the demand drawn from it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.errors import GpusimError
from gpusim.workloads.poisson import SeededPoisson
from gpusim.workloads.sizes import JobList, RequestShape


class Demand(NamedTuple):
    """Arrivals for one step, or for a block of steps along a leading axis."""

    jobs: Tensor  # int32
    work: Tensor | None = None  # slot-steps that these requests bring; None: the mean for each
    offered: Tensor | None = None  # slot-steps falling in this very step, where a trace gives them exactly

    def at(self, index: int | slice) -> "Demand":
        return Demand(*(None if field is None else field[index] for field in self))  # type: ignore[arg-type]


class Opening(NamedTuple):
    """Where each episode starts on a timeline."""

    position: Tensor
    level: Tensor  # the arrival rate there, over the mean rate
    first_job: Tensor  # index in the job list


@dataclass(frozen=True)
class Timeline:
    """Load over `T` steps, split by time into a fit part and a test part."""

    profile: Tensor  # [T] arrival rate over the mean rate
    fit_steps: int
    mean_rate: float | None = None  # a trace's arrivals a step in its fit part; None: env.job_arrival_rate
    counts: Tensor | None = None  # [T] arrivals to replay exactly, in place of a draw
    offered: Tensor | None = None  # [T] slot-steps, with counts
    first_job: Tensor | None = None  # [T] jobs that came before each step, with counts

    def part(self, name: str) -> range:
        steps = len(self.profile)
        return {"fit": range(self.fit_steps), "test": range(self.fit_steps, steps), "all": range(steps)}[name]


@dataclass(frozen=True)
class Workload:
    """With no fields set, this is the classic workload: steady Poisson arrivals of one-step jobs."""

    timeline: Timeline | None = None
    requests: RequestShape | None = None
    jobs: JobList | None = None
    notes: tuple[str, ...] = ()  # what a reader of the results should know about the input

    @property
    def is_random(self) -> bool:
        return self.timeline is None or self.timeline.counts is None

    @property
    def signature(self) -> str:
        line = self.timeline
        return "" if line is None else f"{len(line.profile)} steps at {line.mean_rate or 0:.9g}"

    def require_unchanged(self, signature: str) -> None:
        if signature != self.signature:
            raise GpusimError("the trace has changed since the run began; restore it, or start a new run")

    def draw(self, rate: Tensor, position: Tensor | None, generator: torch.Generator) -> Demand:
        """Draw demand at the mean `rate`, at each `position` of the timeline if there is one."""
        line = self.timeline
        if line is not None:
            if line.counts is not None:
                return Demand(line.counts[position], offered=None if line.offered is None else line.offered[position])
            rate = rate * line.profile[position]
        jobs = SeededPoisson(rate, generator).sample().int()
        return Demand(jobs, None if self.requests is None else self.requests.draw_work(jobs, generator))

    def open_at(self, position: Tensor, generator: torch.Generator) -> Opening:
        line = self.timeline
        assert line is not None
        if line.first_job is not None:
            first_job = line.first_job[position]
        elif self.jobs is not None:
            first_job = torch.randint(self.jobs.count, position.shape, generator=generator, device=position.device)
        else:
            first_job = torch.zeros_like(position)
        return Opening(position, line.profile[position], first_job)
