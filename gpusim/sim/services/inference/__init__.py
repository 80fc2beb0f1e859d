"""Short requests (`inference`): they share the slots of a GPU, and their work queues as a fluid."""

from collections.abc import Sequence

import numpy as np
import torch

from gpusim.common.errors import GpusimError
from gpusim.common.progress import Advance
from gpusim.settings.env import FOREVER_S, EnvSettings, Routing
from gpusim.settings.fields import Range, typical
from gpusim.sim.engines import Engine
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.routing import Picks
from gpusim.sim.scoring import SpanScoring
from gpusim.sim.services.fleet import ROUTINGS, SERVING_KEYS, LoadAnchor, fleet_parts, resolve_serving
from gpusim.sim.services.inference.model import Fluid, FluidParams, offered_work
from gpusim.sim.services.inference.sampling import Sampling
from gpusim.sim.services.inference.shape import RequestShape
from gpusim.sim.services.inference.short_waits import Imbalance, ShortWaits, dispersion_within_steps
from gpusim.sim.services.inference.timeouts import strata_of
from gpusim.sim.spec import Kind, Parts
from gpusim.sim.waits import FluidWaits
from gpusim.workloads.demand import build_demand
from gpusim.workloads.pool import serving_timeline
from gpusim.workloads.requests import RequestSource
from gpusim.workloads.sizes import BuiltInSizes, request_sizes
from gpusim.workloads.timeline import MAX_STEPS, RequestLog
from gpusim.workloads.workload import Workload

BUILT_IN = BuiltInSizes(duration_s=2.0)
COARSE_STEP_RATIO = 1.15
DURATIONS = 65  # A range of durations is drawn from this many evenly spaced values.


def build(env: EnvSettings, workload: Workload, routing: Routing, device: torch.device) -> Parts:
    timeline, notes = serving_timeline(workload, env)
    sizes = request_sizes(workload, timeline, BUILT_IN)
    durations, notes, offered, dispersion = sizes.durations_s / env.step_s, [*notes, *sizes.notes], None, None
    if (fit := durations[: sizes.fit_rows]).max() <= 0:
        raise GpusimError("every request in the fit part lasts 0 s; check workload.duration_column, or set duration_s")
    if timeline.log is not None:
        offered, dispersion = _work_by_step(timeline.log, durations), dispersion_within_steps(timeline.log)
        notes += _coarse_step_notes(timeline.log, durations.mean(), env.step_s)

    numbers, by_duration = _numbers(env, routing, fit, dispersion), []
    if isinstance(given := workload.settings.duration_s, Range) and timeline.log is None:
        for factor in np.unique(np.linspace(given.low, given.high, DURATIONS)) / typical(given):
            own = _numbers(env, routing, fit * factor, None)
            by_duration.append((own.shape.mean, own._replace(shape=own.shape._replace(stretch=float(factor)))))

    assert env.grace_s is not None
    shape = numbers.shape
    service = Fluid(
        slots=env.slots_per_gpu,
        queue_limit=env.queue_limit,
        drop_wait=env.drop_wait_s / env.step_s,
        is_routed=routing != "shared",
        can_drop=env.queue_limit is not None or env.grace_s < FOREVER_S or bool(env.timeout_s or env.replica_mtbf_s),
        retries=None if env.timeout_s is None else env.retries,
        samples_gauges=env.gauges == "sample",
    )
    scoring = SpanScoring(
        description="Requests share slots and queue in order, as a fluid with an estimate of the waits in a step.",
        latencies={"wait": FluidWaits},
        validation_episodes=64,
        drop_wait=service.drop_wait * service.can_drop,
        warm_up_s=3600.0,
        parallel_windows=True,
        offered_work=offered_work,
        bounds=_bounds,
        requests=RequestSource(durations, np.ones(len(durations), np.int64), timeline),
        engine=_engine,
    )
    demand = build_demand(timeline, device, draw_work=shape.draw_work if shape.variation else None, offered=offered)
    return fleet_parts(
        env,
        service,
        timeline,
        device,
        notes=notes,
        scoring=scoring,
        demand=demand,
        job_work=shape.mean,
        service_params=numbers,
        by_duration=tuple(by_duration),
    )


def _numbers(env: EnvSettings, routing: Routing, durations: np.ndarray, dispersion: float | None) -> FluidParams:
    """Return all that follows from the durations. Only a request log has a `dispersion` within its steps."""
    assert env.grace_s is not None
    shape = RequestShape.of(durations, env.slots_per_gpu, env.grace_s / env.step_s)
    drawn = shape if dispersion is None else None
    return FluidParams(
        shape=shape,
        short_waits=ShortWaits.of(
            durations, 1.0 if dispersion is None else dispersion, drawn.drawn_variance if drawn else None
        ),
        sampling=Sampling.of(durations, drawn),
        picks=Picks.of(routing),
        imbalance=Imbalance.of(routing, durations, env.slots_per_gpu),
        strata=() if env.timeout_s is None else strata_of(durations, env.timeout_s / env.step_s),
    )


def _bounds(
    model: Model, params: Sequence[Params[float]], offered: np.ndarray, arrivals: np.ndarray, advance: Advance
) -> np.ndarray:
    from gpusim.sim.services.inference.bound import least_costs  # An env has no need of the solver.

    revenues = np.array([each.job_revenue / each.job_work for each in params]) * offered.sum(1)
    return revenues - least_costs(model, params, offered, advance)


def _engine(model: Model, params: Params[float], routing: str, steps: int, rng: np.random.Generator) -> Engine:
    from gpusim.sim.services.inference.engine import RequestEngine  # Numba is slow to import.

    return RequestEngine(model, params, routing, steps, rng)


def _work_by_step(log: RequestLog, durations: np.ndarray) -> np.ndarray:
    """Return the slot-steps in each step if every request ran from the moment it arrived."""
    steps = len(log.counts)

    def running_since(times: np.ndarray) -> np.ndarray:
        step = times.clip(max=steps).astype(np.int64)
        whole = np.bincount(step, log.copies, steps + 1).cumsum()
        return (whole - np.bincount(step, log.copies * (times - step), steps + 1))[:steps]

    work = running_since(log.times) - running_since(log.times + durations)
    return np.where(work > 1e-9, work, 0.0)


def _coarse_step_notes(log: RequestLog, duration: float, step_s: float) -> list[str]:
    """Warn of bursts that are shorter than a step but outlast a request, since a fluid averages them away."""
    parts = min(8, int(1 / max(duration, 1e-9)))
    if parts < 2 or log.times[-1] * parts > MAX_STEPS:
        return []
    coarse, fine = (np.bincount((log.times * each).astype(np.int64), log.copies) * each for each in (1, parts))
    coarse_peak, fine_peak = (
        np.quantile(rates, 0.95, weights=rates, method="inverted_cdf") for rates in (coarse, fine)
    )
    if fine_peak <= COARSE_STEP_RATIO * coarse_peak:
        return []
    return [
        f"load peaks {fine_peak / coarse_peak:.1f}x higher within a step than a {step_s:g} s step shows, so waits "
        f"are rough; try env.step_s={step_s / parts:.2g}"
    ]


KIND = Kind(
    Fluid,
    build,
    LoadAnchor,
    resolve_serving,
    ("queue_limit", *SERVING_KEYS),
    ("gpus_per_replica", "gpus_per_node"),
    ROUTINGS,
)
