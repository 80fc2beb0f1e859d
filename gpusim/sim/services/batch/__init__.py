"""Long jobs (`batch`): each holds whole GPUs, and starts in strict order once all of them are free."""

import numpy as np
import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings, Routing
from gpusim.sim.engines import Engine
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.scoring import SpanScoring, work_bounds
from gpusim.sim.service import Observation
from gpusim.sim.services.batch.model import MAX_UNITS, TOO_MANY_UNITS, JobList, Jobs
from gpusim.sim.services.batch.restarting import RestartingJobs
from gpusim.sim.services.fleet import FleetView, LoadAnchor, fleet_parts, resolve_fleet
from gpusim.sim.spec import Kind, Parts
from gpusim.sim.waits import JobWaits
from gpusim.workloads.bursts import with_bursts
from gpusim.workloads.demand import build_demand
from gpusim.workloads.requests import RequestSource
from gpusim.workloads.sizes import BuiltInSizes, request_sizes
from gpusim.workloads.timeline import build_timeline
from gpusim.workloads.workload import Workload

BUILT_IN = BuiltInSizes(duration_s=7200.0, durations="lognormal", gpus=(1, 1, 1, 1, 2, 2, 4, 8))


def check(env: EnvSettings) -> EnvSettings:
    env = resolve_fleet(env)
    if env.replica_gpus != 1:
        raise GpusimError(
            "env.gpus_per_replica applies to env=inference and env=llm; for whole machines, set env.gpus_per_node"
        )
    if env.slots_per_gpu != 1 or env.max_gpus is None:
        raise GpusimError("batch jobs hold whole GPUs of a bounded fleet; set env.slots_per_gpu=1 and env.max_gpus")
    return env


def build(env: EnvSettings, workload: Workload, routing: Routing, device: torch.device) -> Parts:
    assert env.max_gpus is not None
    timeline, notes = with_bursts(build_timeline(workload, env), workload, env.step_s)
    durations_s, gpus, fit_jobs, assumed = request_sizes(workload, timeline, BUILT_IN)
    durations, notes = durations_s / env.step_s, [*notes, *assumed]
    requests = RequestSource(durations, gpus.astype(np.int64), timeline)
    if (log := timeline.log) is not None:
        if float(gpus @ log.copies) > MAX_UNITS:
            raise GpusimError(TOO_MANY_UNITS)
        durations, gpus, fit_jobs = durations.repeat(log.copies), gpus.repeat(log.copies), log.copies[:fit_jobs].sum()
        if (short := float((durations < 1).mean())) > 0.1:
            notes.append(
                f"{short:.0%} of the jobs are shorter than a step, and are rounded up to one; lower env.step_s"
            )
    if gpus.max() > env.max_gpus:
        raise GpusimError(f"a job needs {gpus.max()} GPUs and would block the queue for good; raise env.max_gpus")

    steps = np.rint(durations).clip(1, 2**31 - 1).astype(np.int64)
    job_work = float(steps[:fit_jobs] @ gpus[:fit_jobs] / fit_jobs)
    service = (RestartingJobs if env.spot_share else Jobs)(
        1, JobList.of(steps, gpus, env.max_gpus, device), env.max_gpus
    )
    scoring = SpanScoring(
        description="Jobs hold whole GPUs and start in strict order. Durations are rounded to whole steps.",
        left_out="Backfill, priorities, failures, and where on the nodes a job is placed.",
        baselines=("static", "hpa", "slurm", "predictive_tuned"),
        latencies={"wait": JobWaits},
        validation_episodes=8,
        warm_up_s=7 * 86_400.0,
        parallel_windows=False,
        offered_work=service.offered_work,
        bounds=work_bounds,
        requests=requests,
        engine=_engine,
        setbacks=service.setbacks if isinstance(service, RestartingJobs) else None,
    )
    demand = build_demand(timeline, device, pool=len(gpus))
    return fleet_parts(
        env, service, timeline, device, view=JobsView, notes=notes, scoring=scoring, demand=demand, job_work=job_work
    )


def _engine(model: Model, params: Params[float], routing: str, steps: int, rng: np.random.Generator) -> Engine:
    from gpusim.sim.services.batch.engine import JobEngine  # Numba is slow to import.

    return JobEngine(model.supply.max_gpus)


class JobsView(FleetView):
    load_input = "busy_slots"

    def billed_gpus(self, obs: Observation) -> Tensor:
        return torch.maximum(obs["active_gpus"], obs["busy_slots"])

    def penalised_jobs(self, obs: Observation) -> Tensor:
        return obs["queue_size"]

    def complete(self, params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
        """Complete only a log that has the GPUs which jobs hold and want, since the number of jobs does not say."""
        return super().complete(params, logged) if {"busy_slots", "waiting_slots"} <= set(logged) else logged


KIND = Kind(Jobs, build, LoadAnchor, check)
