"""Long jobs (`batch`): each holds whole GPUs, and starts in strict order once all of them are free."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.errors import GpusimError
from gpusim.runtime import Runtime
from gpusim.settings.env import EnvSettings
from gpusim.sim.engines import Engine
from gpusim.sim.params import Params, Value, full_like
from gpusim.sim.scoring import SpanScoring, draw_by_draw, smallest_fleet
from gpusim.sim.service import Observation, Served, Service, zero_counts
from gpusim.sim.services.fleet import FleetView, check_fleet, fleet_parts
from gpusim.sim.spec import Parts
from gpusim.sim.supply import Fleet
from gpusim.sim.waits import JobWaits
from gpusim.workloads.demand import Arrivals, EpisodeStart, build_demand
from gpusim.workloads.requests import RequestSource
from gpusim.workloads.sizes import BuiltInSizes, request_sizes
from gpusim.workloads.timeline import build_timeline
from gpusim.workloads.workload import Workload

BUILT_IN = BuiltInSizes(duration_s=7200.0, durations="lognormal", gpus=(1, 1, 1, 1, 2, 2, 4, 8))
MAX_UNITS = 200_000_000  # GPUs, summed over a trace's jobs


def check(env: EnvSettings) -> None:
    check_fleet(env)
    if env.replica_gpus != 1:
        raise GpusimError("env.gpus_per_replica applies to env=inference only; remove it")
    if env.queue_limit is not None:
        raise GpusimError("env.queue_limit applies to env=inference only; remove it")
    if env.slots_per_gpu != 1 or env.max_gpus is None:
        raise GpusimError("batch jobs hold whole GPUs of a bounded fleet; set env.slots_per_gpu=1 and env.max_gpus")


def build(env: EnvSettings, workload: Workload, device: torch.device) -> Parts:
    assert env.max_gpus is not None
    timeline = build_timeline(workload, env)
    durations_s, gpus, fit_jobs, assumed = request_sizes(workload, timeline, BUILT_IN)
    durations, notes = durations_s / env.step_s, list(assumed)
    requests = RequestSource(durations, gpus.astype(np.int64), timeline.log)
    if (log := timeline.log) is not None:
        if float(gpus @ log.copies) > MAX_UNITS:
            raise GpusimError(
                f"the jobs' sizes add up to over {MAX_UNITS:,} GPUs; lower workload.scale or cut the trace"
            )
        durations, gpus, fit_jobs = durations.repeat(log.copies), gpus.repeat(log.copies), log.copies[:fit_jobs].sum()
        if (short := float((durations < 1).mean())) > 0.1:
            notes.append(
                f"{short:.0%} of the jobs are shorter than a step, and are rounded up to one; lower env.step_s"
            )
    if gpus.max() > env.max_gpus:
        raise GpusimError(f"a job needs {gpus.max()} GPUs and would block the queue for good; raise env.max_gpus")

    steps = np.rint(durations).clip(1, 2**31 - 1).astype(np.int64)
    job_work = float(steps[:fit_jobs] @ gpus[:fit_jobs] / fit_jobs)
    service = Jobs(JobList.of(steps, gpus, env.max_gpus, device), job_work, env.max_gpus)
    scoring = SpanScoring(
        description="Jobs hold whole GPUs and start in strict order, with no backfill. "
        "Durations are rounded to whole steps.",
        waits=JobWaits,
        validation_episodes=8,
        warm_up_s=7 * 86_400.0,
        parallel_windows=False,
        offered_work=service.offered_work,
        bounds=draw_by_draw(service.bound),
        requests=requests,
        engine=service.engine,
    )
    demand = build_demand(timeline, device, pool=len(gpus))
    return fleet_parts(env, JobsView(service, env.cold_start_steps), scoring, demand, timeline, notes)


@dataclass(frozen=True, eq=False)
class JobList:
    """Long jobs in order of arrival, shared by all clusters and repeating without end.

    A job of g GPUs is g consecutive *units*, which makes starting any number of jobs a fixed-shape gather.
    """

    first_unit: Tensor  # int64 [jobs]
    unit_job: Tensor  # int64 [units]
    unit_steps: Tensor  # int32 [units + max_gpus] the job's duration, repeating past the end

    @classmethod
    def of(cls, steps: np.ndarray, gpus: np.ndarray, max_gpus: int, device: torch.device) -> "JobList":
        unit_job = np.repeat(np.arange(len(gpus)), gpus)
        unit_steps = np.resize(steps.astype(np.int32)[unit_job], len(unit_job) + max_gpus)
        return cls(*(torch.as_tensor(table, device=device) for table in (gpus.cumsum() - gpus, unit_job, unit_steps)))

    def units_before(self, job: Tensor) -> Tensor:
        jobs, units = len(self.first_unit), len(self.unit_job)
        return job // jobs * units + self.first_unit[job % jobs]

    def job_of(self, unit: Tensor) -> Tensor:
        jobs, units = len(self.first_unit), len(self.unit_job)
        return unit // units * jobs + self.unit_job[unit % units]

    def steps_of(self, unit: Tensor, further: Tensor | int = 0) -> Tensor:
        """`further`, at most max_gpus, is added after the wrap, which spares a division for every GPU."""
        return self.unit_steps[(unit % len(self.unit_job)).int() + further]


class JobsState(NamedTuple):
    backlog: Tensor  # int32 [*B] waiting jobs
    busy_slots: Tensor  # int32 [*B] GPUs that ran a job in the last step
    next_job: Tensor  # int64 [*B] the head of the queue, as an index in the job list
    steps_left: Tensor  # int32 [max_gpus, *B] until each GPU's job ends


class Jobs(Service):
    def __init__(self, jobs: JobList, job_work: float, max_gpus: int) -> None:
        self.slots, self.job_work, self.waiting_work = 1, job_work, 0.0  # `load` counts the jobs that wait
        self.jobs, self.max_gpus, self.state_bytes = jobs, max_gpus, 40 * max_gpus

    def init(self, load: Value, gpus: Tensor, start: EpisodeStart) -> JobsState:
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
        rank = idle.movedim(0, -1).cumsum(-1, dtype=torch.int32).movedim(-1, 0)  # 1 for the first idle GPU
        running = self.max_gpus - rank[-1]
        free = (fleet.ready - running).clamp_min(0)

        first_unit, waiting = jobs.units_before(head), state.backlog + arrivals.jobs
        started = torch.minimum(jobs.job_of(first_unit + free) - head, waiting).int()
        taken = (jobs.units_before(head + started) - first_unit).int()
        durations = jobs.steps_of(first_unit - 1, rank)
        steps_left = torch.where(idle & (rank <= taken), durations, steps_left)

        busy, backlog = running + taken, waiting - started
        after = JobsState(backlog, busy, head + started, (steps_left - 1).clamp_min(0))
        return after, Served(
            started, backlog.double(), started, backlog, started, (busy - fleet.requested).clamp_min(0)
        )

    def measure(self, params: Params, state: JobsState, fleet: Fleet) -> dict[str, Tensor]:
        wanted = self.jobs.units_before(state.next_job + state.backlog) - self.jobs.units_before(state.next_job)
        counts = {"queue_size": state.backlog, "waiting_slots": wanted.int(), "busy_slots": state.busy_slots}
        return counts | {"ready_gpus": fleet.ready}

    def load(self, obs: Observation) -> Tensor:
        return (obs["busy_slots"] + obs["waiting_slots"]).float()

    def offered_work(self, runtime: Runtime, arrivals: Arrivals, start: EpisodeStart) -> Tensor:
        assert start.first_request is not None
        draws = zip(arrivals.jobs.T, start.first_request, strict=True)
        return torch.stack([self._gpus_in_use(counts, first) for counts, first in draws], 1)

    def bound(self, params: Params, offered: np.ndarray, arrivals: np.ndarray) -> float:
        """Relaxed to perfect packing and no cold start: every GPU-step of work is paid for, done or not."""
        gpu_steps = max(offered.sum(), smallest_fleet(params) * len(offered))
        return float(params.job_revenue * arrivals.sum() - params.gpu_price * gpu_steps)

    def engine(self, params: Params, routing: str, steps: int, rng: np.random.Generator) -> Engine:
        from gpusim.sim.engines.jobs import JobEngine  # numba is slow to import

        return JobEngine()

    def _gpus_in_use(self, counts: Tensor, first_job: Tensor) -> Tensor:
        """counts [steps] -> [steps], if every job started as it arrived."""
        steps = len(counts)
        units = self.jobs.units_before(first_job + torch.cat([counts.new_zeros(1), counts]).cumsum(0))
        begin = torch.repeat_interleave(units.diff())
        end = begin + self.jobs.steps_of(units[0] + torch.arange(len(begin), device=counts.device))
        change = begin.bincount(minlength=steps) - end.clamp_max(steps).bincount(minlength=steps + 1)[:steps]
        return change.cumsum(0).double()


class JobsView(FleetView):
    load_input = "busy_slots"

    def billed_gpus(self, obs: Observation) -> Tensor:
        return torch.maximum(obs["active_gpus"], obs["busy_slots"])

    def complete(self, params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
        """The GPUs that jobs hold and want do not follow from the number of jobs."""
        return self.with_logged_averages(logged) if {"busy_slots", "waiting_slots"} <= set(logged) else logged
