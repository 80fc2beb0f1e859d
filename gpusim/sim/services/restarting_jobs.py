"""Long jobs on GPUs that can be lost. The newest give way, and start again from nothing, ahead of the queue."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Params, Value, full_like
from gpusim.sim.service import Served, zero_counts
from gpusim.sim.services.job_queue import Jobs, JobsState
from gpusim.sim.supply import Fleet
from gpusim.workloads.demand import Arrivals, EpisodeStart


class RestartingState(NamedTuple):
    """The units of the jobs that have started and not ended lie in order of arrival. The first `running` run."""

    queue: JobsState  # its `steps_left` has one more row, for units that end
    unit: Tensor  # int32 [max_gpus + 1, *B] each row's index in the job list
    started: Tensor  # int32 [*B] rows in use
    running: Tensor  # int32 [*B]
    stopped_jobs: Tensor  # int32 [*B]


class RestartingJobs(Jobs):
    def init(self, load: Value, gpus: Tensor, start: EpisodeStart) -> RestartingState:  # type: ignore[override]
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
        whole, later = jobs.unit_steps[unit], jobs.units_after[unit]

        room = torch.maximum(fleet.ready, torch.minimum(state.running, fleet.usable))
        runs = row + later < torch.minimum(room, started)
        is_stopped = ~runs & (row < started)
        wasted = torch.where(is_stopped, whole - queue.steps_left, 0).sum(0, dtype=torch.int32)
        steps_left = torch.where(runs, torch.where(is_new, whole, queue.steps_left) - 1, whole * is_stopped)
        busy, stopped_jobs = (each.sum(0, dtype=torch.int32) for each in (runs, is_stopped & (later == 0)))

        # Close the gaps that the ended jobs leave.
        goes_on = steps_left > 0
        place = goes_on.cumsum(0, dtype=torch.int32)
        to = torch.where(goes_on, place - 1, self.max_gpus).long()
        steps_left, unit = (torch.zeros_like(each).scatter(0, to, each * goes_on) for each in (steps_left, unit))
        backlog = queue.backlog + arrivals.jobs - new
        after = JobsState(backlog, busy, queue.next_job + new, steps_left)
        served = Served(new, (backlog + stopped_jobs).double(), new, backlog, new, work=busy - wasted)
        return RestartingState(after, unit, place[-1], place[-1] - (started - busy), stopped_jobs), served

    def measure(self, params: Params, state: RestartingState, fleet: Fleet) -> dict[str, Tensor]:  # type: ignore[override]
        obs = super().measure(params, state.queue, fleet)
        waiting = obs["waiting_slots"] + state.started - state.running
        return obs | {"queue_size": obs["queue_size"] + state.stopped_jobs, "waiting_slots": waiting}
