"""Long jobs on GPUs that can be lost. The newest give way, and start again from nothing, ahead of the queue."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Params, Value
from gpusim.sim.service import Served
from gpusim.sim.services.batch.model import Jobs, JobsState, slowed
from gpusim.sim.supply import Fleet
from gpusim.sim.tensors import full_like, zero_counts
from gpusim.sim.waits import Setbacks
from gpusim.workloads.demand import Arrivals, EpisodeStart


class RestartingState(NamedTuple):
    """The units of the jobs that have started and not ended lie in order of arrival. The first `running` run."""

    queue: JobsState  # Its `steps_left` has one more row, for units that end.
    unit: Tensor  # int32 [max_gpus + 1, *B] each row's index in the job list
    started: Tensor  # int32 [*B] rows in use
    running: Tensor  # int32 [*B] rows that run
    stopped_jobs: Tensor  # int32 [*B] jobs that wait to start again


class Stopped(NamedTuple):
    """The jobs that a step leaves stopped. A job's wait lasts until its last start."""

    unit: Tensor  # int32 [max_gpus + 1, *B] each row's index in the job list
    delay: Tensor  # int32 [max_gpus + 1, *B] the steps added to a job's wait, in its last row only
    next_job: Tensor  # int64 [*B] the head of the queue after the step


class RestartingJobs(Jobs):
    def init(self, params: Params, load: Value, gpus: Tensor, start: EpisodeStart) -> RestartingState:  # type: ignore[override]
        assert start.first_request is not None
        rows, head = gpus.new_zeros((self.max_gpus + 1, *gpus.shape)), full_like(gpus, start.first_request, torch.int64)
        queue = JobsState(zero_counts(gpus), zero_counts(gpus), head, rows)
        return RestartingState(queue, rows.clone(), zero_counts(gpus), zero_counts(gpus), zero_counts(gpus))

    def held_gpus(self, state: RestartingState) -> Tensor:  # type: ignore[override]
        return state.running

    def serve(  # type: ignore[override]
        self, params: Params, state: RestartingState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[RestartingState, Served]:
        assert fleet.usable is not None
        jobs, queue = self.jobs, state.queue
        row = torch.ones_like(state.unit).cumsum(0, dtype=torch.int32) - 1
        # A job that has been stopped does not fit in the ready GPUs, and so holds up the queue.
        new, taken, first_unit = self.admitted(queue, arrivals, (fleet.ready - state.started).clamp_min(0))
        is_new, started = row >= state.started, state.started + taken
        unit = torch.where(is_new, jobs.wrapped(first_unit) + row - state.started, state.unit)
        whole, later = slowed(jobs.unit_steps[unit], params.slowdown), jobs.units_after[unit]

        room = torch.maximum(fleet.ready, torch.minimum(state.running, fleet.usable))
        runs = row + later < torch.minimum(room, started)
        is_stopped = ~runs & (row < started)
        lost, is_stopped_job = whole - queue.steps_left, is_stopped & (later == 0)
        wasted = torch.where(is_stopped, lost, 0).sum(0, dtype=torch.int32)
        stopped = Stopped(unit, torch.where(is_stopped_job, lost + 1, 0), queue.next_job + new)
        steps_left = torch.where(runs, torch.where(is_new, whole, queue.steps_left) - 1, whole * is_stopped)
        busy, stopped_jobs = (each.sum(0, dtype=torch.int32) for each in (runs, is_stopped_job))

        # Close the gaps that the ended jobs leave.
        goes_on = steps_left > 0
        place = goes_on.cumsum(0, dtype=torch.int32)
        to = torch.where(goes_on, place - 1, self.max_gpus).long()
        steps_left, unit = (torch.zeros_like(each).scatter(0, to, each * goes_on) for each in (steps_left, unit))
        backlog = queue.backlog + arrivals.jobs - new
        after = JobsState(backlog, busy, queue.next_job + new, steps_left)
        served = Served(new, (backlog + stopped_jobs).double(), new, backlog, new, work=busy - wasted, latency=stopped)
        return RestartingState(after, unit, place[-1], place[-1] - (started - busy), stopped_jobs), served

    def setbacks(self, stopped: Stopped, first_step: int, arrived: Tensor) -> Setbacks:
        """Return the waits that grew in a block of steps. `arrived` is as in `SpanScoring.setbacks`."""
        jobs, (units, delays) = self.jobs, (each.flatten(2) for each in stopped[:2])
        step, row, cluster = delays.nonzero(as_tuple=True)
        newest = stopped.next_job.flatten(1)[step, cluster] - 1
        job = newest - (newest - jobs.job_of(units[step, row, cluster].long())) % len(jobs.first_unit)
        # One search serves all draws, each of which is moved past the jobs of those before it.
        draw, (steps, draws), stride = cluster % arrived.shape[1], arrived.shape, arrived.max() + 1
        in_line = (arrived + stride * torch.arange(draws, device=job.device)).T.flatten()
        arrival = torch.searchsorted(in_line, job + stride * draw, right=True) - steps * draw
        wait = first_step + step + 1 - arrival
        return Setbacks(cluster, arrival, wait - delays[step, row, cluster], wait)

    def measure(self, params: Params, state: RestartingState, fleet: Fleet) -> dict[str, Tensor]:  # type: ignore[override]
        obs = super().measure(params, state.queue, fleet)
        waiting = obs["waiting_slots"] + state.started - state.running
        return obs | {"queue_size": obs["queue_size"] + state.stopped_jobs, "waiting_slots": waiting}
