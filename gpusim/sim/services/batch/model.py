"""The step of long jobs: a list of all of them, and the time that each GPU has left."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.runtime import Runtime
from gpusim.sim.params import Params, Value
from gpusim.sim.service import Observation, Served, Service
from gpusim.sim.supply import Fleet
from gpusim.sim.tensors import full_like, zero_counts
from gpusim.workloads.demand import Arrivals, EpisodeStart

MAX_UNITS = 200_000_000
TOO_MANY_UNITS = (
    f"the jobs' sizes add up to over {MAX_UNITS:,} GPUs; lower workload.scale or env.job_arrival_rate, or cut the load"
)


@dataclass(frozen=True, eq=False)
class JobList:
    """Long jobs in order of arrival, shared by all clusters and repeating without end.

    A job of g GPUs is g consecutive *units*, which makes starting any number of jobs a fixed-shape gather.
    """

    first_unit: Tensor  # int64 [jobs]
    unit_job: Tensor  # int64 [units]
    unit_steps: Tensor  # int32 [units + max_gpus + 1] the job's duration, repeating past the end
    units_after: Tensor  # int32 [units + max_gpus + 1] the units of the same job that follow

    @classmethod
    def of(cls, steps: np.ndarray, gpus: np.ndarray, max_gpus: int, device: torch.device) -> "JobList":
        unit_job = np.repeat(np.arange(len(gpus)), gpus)
        of_units = (steps[unit_job], gpus.cumsum()[unit_job] - 1 - np.arange(len(unit_job)))
        repeating = (np.resize(each.astype(np.int32), len(unit_job) + max_gpus + 1) for each in of_units)
        return cls(*(torch.as_tensor(table, device=device) for table in (gpus.cumsum() - gpus, unit_job, *repeating)))

    def units_before(self, job: Tensor) -> Tensor:
        jobs, units = len(self.first_unit), len(self.unit_job)
        return job // jobs * units + self.first_unit[job % jobs]

    def job_of(self, unit: Tensor) -> Tensor:
        jobs, units = len(self.first_unit), len(self.unit_job)
        return unit // units * jobs + self.unit_job[unit % units]

    def steps_of(self, unit: Tensor, further: Tensor | int = 0) -> Tensor:
        """Return the duration of the unit that lies up to max_gpus `further`. Adding that last spares divisions."""
        return self.unit_steps[self.wrapped(unit) + further]

    def wrapped(self, unit: Tensor) -> Tensor:
        return (unit % len(self.unit_job)).int()


def slowed(steps: Tensor, slowdown: Tensor) -> Tensor:
    """Return durations that are `slowdown` times as long, in whole steps."""
    return (steps * slowdown.float()).round().clamp(1, 2**30).int()


class JobsState(NamedTuple):
    backlog: Tensor  # int32 [*B] waiting jobs
    busy_slots: Tensor  # int32 [*B] GPUs that ran a job in the last step
    next_job: Tensor  # int64 [*B] the head of the queue, as an index in the job list
    steps_left: Tensor  # int32 [max_gpus, *B] steps until each GPU's job ends


@dataclass(frozen=True)
class Jobs(Service):
    jobs: JobList
    max_gpus: int

    holds_gpus = True

    @property
    def state_bytes(self) -> int:
        return 40 * self.max_gpus

    def init(self, params: Params, load: Value, gpus: Tensor, start: EpisodeStart) -> JobsState:
        assert start.first_request is not None
        # A cluster's GPUs lie next to each other in memory, since every step sums along them.
        steps_left = gpus.new_zeros((*gpus.shape, self.max_gpus)).movedim(-1, 0)
        head = full_like(gpus, start.first_request, torch.int64)
        return JobsState(zero_counts(gpus), zero_counts(gpus), head, steps_left)

    def held_gpus(self, state: JobsState) -> Tensor:
        return (state.steps_left > 0).sum(0, dtype=torch.int32)

    def serve(
        self, params: Params, state: JobsState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[JobsState, Served]:
        """Start waiting jobs in order, up to the last one whose GPUs are all free."""
        jobs, head, steps_left = self.jobs, state.next_job, state.steps_left
        idle = steps_left == 0  # [max_gpus, *B]
        rank = idle.movedim(0, -1).cumsum(-1, dtype=torch.int32).movedim(-1, 0)  # The first idle GPU has rank 1.
        running = self.max_gpus - rank[-1]
        free = (fleet.ready - running).clamp_min(0)

        started, taken, first_unit = self.admitted(state, arrivals, free)
        durations = slowed(jobs.steps_of(first_unit - 1, rank), params.slowdown)
        steps_left = torch.where(idle & (rank <= taken), durations, steps_left)

        busy, backlog = running + taken, state.backlog + arrivals.jobs - started
        after = JobsState(backlog, busy, head + started, (steps_left - 1).clamp_min(0))
        return after, Served(
            started, backlog.double(), started, backlog, started, (busy - fleet.requested).clamp_min(0)
        )

    def admitted(self, state: JobsState, arrivals: Arrivals, free: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the waiting jobs that fit in the `free` GPUs, the GPUs that they take, and their first unit."""
        jobs, head = self.jobs, state.next_job
        first_unit = jobs.units_before(head)
        started = torch.minimum(jobs.job_of(first_unit + free) - head, state.backlog + arrivals.jobs).int()
        return started, (jobs.units_before(head + started) - first_unit).int(), first_unit

    def measure(self, params: Params, state: JobsState, fleet: Fleet) -> dict[str, Tensor]:
        wanted = self.jobs.units_before(state.next_job + state.backlog) - self.jobs.units_before(state.next_job)
        counts = {"queue_size": state.backlog, "waiting_slots": wanted.int(), "busy_slots": state.busy_slots}
        return counts | {"ready_gpus": fleet.ready}

    def load(self, job_work: Value, obs: Observation) -> Tensor:
        return (obs["busy_slots"] + obs["waiting_slots"]).float()

    def waiting_work(self, job_work: Value) -> float:
        """Return 0, since `load` counts the jobs that wait."""
        return 0.0

    def offered_work(self, runtime: Runtime, params: Params, arrivals: Arrivals, start: EpisodeStart) -> Tensor:
        assert start.first_request is not None
        draws = zip(arrivals.jobs.T, start.first_request, params.slowdown.expand_as(start.first_request), strict=True)
        return torch.stack([self._gpus_in_use(*each) for each in draws], 1)

    def _gpus_in_use(self, counts: Tensor, first_job: Tensor, slowdown: Tensor) -> Tensor:
        """Return the GPUs in use [steps] if these `counts` [steps] of jobs all started as they arrived."""
        steps = len(counts)
        units = self.jobs.units_before(first_job + torch.cat([counts.new_zeros(1), counts]).cumsum(0))
        if units[-1] - units[0] > MAX_UNITS:
            raise GpusimError(TOO_MANY_UNITS)
        begin = torch.repeat_interleave(units.diff())
        end = begin + slowed(self.jobs.steps_of(units[0] + torch.arange(len(begin), device=counts.device)), slowdown)
        change = begin.bincount(minlength=steps) - end.clamp_max(steps).bincount(minlength=steps + 1)[:steps]
        return change.cumsum(0).double()
