"""Cut a synthetic shape or a trace into steps, and put it on the device."""

import math

import numpy as np
import torch

from gpusim.errors import GpusimError
from gpusim.plugins import instantiate
from gpusim.settings.env import EnvSettings
from gpusim.settings.workload import WorkloadSettings
from gpusim.workloads.shapes import DAY_S, Shape, own_rate, relative_rate
from gpusim.workloads.sizes import POOL, JobList, RequestShape, sample_durations_s, sample_gpus
from gpusim.workloads.trace import Bins, Events, Trace
from gpusim.workloads.workload import Timeline, Workload

MAX_STEPS = 50_000_000
MAX_JOB_GPUS = 200_000_000  # summed over a batch trace's jobs
TEST_SHARE = 0.3
OPENING_S = 60.0  # a replay opens with a fleet sized for the load of this long, and three cold starts, before it
COARSE_STEP_RATIO = 1.15


def build_workload(
    settings: WorkloadSettings, env: EnvSettings, device: torch.device, shape: Shape | None = None
) -> Workload:
    """`shape` is the caller's own, in place of the one in the settings."""
    if shape is None and settings.plugin is not None:
        shape = instantiate(settings.plugin)
    if settings.kind == "trace":
        if shape is not None:
            raise GpusimError("a load comes from a file or from workload=, not both; remove workload.path")
        from gpusim.workloads.readers import read_trace  # polars is slow to import, and only traces need it

        reading = read_trace(settings)
        return workload_of(reading.trace, settings, env, device, reading.warnings)
    if settings.kind == "poisson" and env.kind == "classic" and shape is None:
        return Workload()
    steps = _steps_in(settings.days * DAY_S, env.step_s)
    seconds = (np.arange(steps) + 0.5) * env.step_s
    profile = relative_rate(settings, seconds) if shape is None else own_rate(shape, seconds)
    line = Timeline(torch.as_tensor(profile / profile.mean(), device=device), _fit_steps(steps, settings, env.step_s))
    return Workload(line, *_sizes(*_sampled_sizes(settings, env, POOL), env, device))


def workload_of(
    trace: Trace, settings: WorkloadSettings, env: EnvSettings, device: torch.device, notes: tuple[str, ...] = ()
) -> Workload:
    if env.kind != "classic" and settings.duration_s is None and (isinstance(trace, Bins) or trace.durations is None):
        assumed = sample_durations_s(settings, env.kind, POOL).mean()
        notes += (f"the trace gives no durations, so a mean of {assumed:,.0f} s is assumed; set workload.duration_s",)
    if isinstance(trace, Events):
        return _replay(trace, settings, env, device, notes)
    steps = _steps_in(trace.span_s, env.step_s)
    rates = trace.counts_between(np.arange(steps + 1) * env.step_s) * settings.scale
    fit_steps = _fit_steps(steps, settings, env.step_s)
    mean = _mean_rate(rates, fit_steps)
    line = Timeline(torch.as_tensor(rates / mean, device=device), fit_steps, mean)
    return Workload(line, *_sizes(*_sampled_sizes(settings, env, POOL), env, device), notes)


def _replay(
    events: Events, settings: WorkloadSettings, env: EnvSettings, device: torch.device, notes: tuple[str, ...]
) -> Workload:
    times = events.times / env.step_s + 1e-9  # so that 0.3 / 0.1 falls in step 3
    steps = _steps_in((math.floor(times[-1]) + 1) * env.step_s, env.step_s)
    # Scaling repeats or skips events evenly, which keeps the trace's bursts.
    copies = np.diff(np.floor(np.arange(len(times) + 1) * settings.scale + 1e-9)).astype(np.int64)
    counts = np.bincount(times.astype(np.int64), copies, steps)
    fit_steps = _fit_steps(steps, settings, env.step_s)
    mean = _mean_rate(counts, fit_steps)

    durations, gpus = _sampled_sizes(settings, env, len(times))
    if events.durations is not None and settings.duration_s is None:
        durations = events.durations / env.step_s
    if events.gpus is not None and settings.job_gpus is None:
        gpus = events.gpus
    offered = first_job = None
    if env.kind == "inference":
        offered = torch.as_tensor(_work_by_step(times, durations, copies, steps), device=device)
        notes += _coarse_step_note(times, copies, durations.mean(), env.step_s)
    if env.kind == "batch":
        if float(gpus @ copies) > MAX_JOB_GPUS:
            raise GpusimError(
                f"the jobs' sizes add up to over {MAX_JOB_GPUS:,} GPUs; lower workload.scale or cut the trace"
            )
        durations, gpus = durations.repeat(copies), gpus.repeat(copies)
        first_job = torch.as_tensor(counts.cumsum() - counts, device=device).long()
    profile = torch.as_tensor(
        _recent_mean(counts, math.ceil((OPENING_S + 3 * env.cold_start_s) / env.step_s)) / mean, device=device
    )
    line = Timeline(profile, fit_steps, mean, torch.as_tensor(counts, device=device).int(), offered, first_job)
    if env.kind == "batch" and (short := float((durations < 1).mean())) > 0.1:
        notes += (f"{short:.0%} of the jobs are shorter than a step, and are rounded up to one; lower env.step_s",)
    return Workload(line, *_sizes(durations, gpus, env, device), notes)


def _work_by_step(starts: np.ndarray, durations: np.ndarray, copies: np.ndarray, steps: int) -> np.ndarray:
    """The slot-steps in each step if every request ran from the moment it arrived."""

    def running_since(times: np.ndarray) -> np.ndarray:
        step = times.clip(max=steps).astype(np.int64)
        whole = np.bincount(step, copies, steps + 1).cumsum()
        return (whole - np.bincount(step, copies * (times - step), steps + 1))[:steps]

    work = running_since(starts) - running_since(starts + durations)
    return np.where(work > 1e-9, work, 0.0)


def _coarse_step_note(times: np.ndarray, copies: np.ndarray, duration: float, step_s: float) -> tuple[str, ...]:
    """A fluid averages over a step, so it misses bursts that are shorter than a step but outlast a request."""
    parts = min(8, int(1 / max(duration, 1e-9)))
    if parts < 2 or times[-1] * parts > MAX_STEPS:
        return ()
    coarse, fine = (np.bincount((times * each).astype(np.int64), copies) * each for each in (1, parts))
    coarse_peak, fine_peak = (
        np.quantile(rates, 0.95, weights=rates, method="inverted_cdf") for rates in (coarse, fine)
    )
    if fine_peak <= COARSE_STEP_RATIO * coarse_peak:
        return ()
    return (
        f"load peaks {fine_peak / coarse_peak:.1f}x higher within a step than a {step_s:g} s step shows, so waits "
        f"are rough; try env.step_s={step_s / parts:.2g}",
    )


def _sampled_sizes(settings: WorkloadSettings, env: EnvSettings, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Durations in steps, and GPUs."""
    if env.kind == "classic":
        return np.ones(1), np.ones(1)
    return sample_durations_s(settings, env.kind, count) / env.step_s, sample_gpus(settings, count)


def _sizes(
    durations: np.ndarray, gpus: np.ndarray, env: EnvSettings, device: torch.device
) -> tuple[RequestShape | None, JobList | None]:
    if env.kind == "classic":
        return None, None
    if env.kind == "inference":
        if durations.max() <= 0:
            raise GpusimError("every request in the trace lasts 0 s; check workload.duration_column, or set duration_s")
        return RequestShape.of(durations, env.slots_per_gpu), None
    if gpus.max() > env.gpu_limit:
        raise GpusimError(f"a job needs {gpus.max()} GPUs and would block the queue for good; raise env.max_gpus")
    return None, JobList.of(durations, gpus, env.gpu_limit, device)


def _steps_in(span_s: float, step_s: float) -> int:
    if span_s / step_s > MAX_STEPS:
        raise GpusimError(
            f"{span_s / DAY_S:,.0f} days at {step_s:g} s a step is over the limit of {MAX_STEPS:,} steps; "
            "raise env.step_s or shorten the load"
        )
    return max(1, math.ceil(span_s / step_s - 1e-9))


def _fit_steps(steps: int, settings: WorkloadSettings, step_s: float) -> int:
    test_steps = round(steps * TEST_SHARE if settings.test_days is None else settings.test_days * DAY_S / step_s)
    if test_steps >= steps:
        raise GpusimError(
            f"the load spans {steps * step_s / DAY_S:.3g} days, leaving none to fit on; lower workload.test_days"
        )
    return steps - test_steps


def _mean_rate(counts: np.ndarray, fit_steps: int) -> float:
    if counts.max() > 2**30:
        raise GpusimError("a step holds over a billion arrivals; lower env.step_s or workload.scale")
    if not counts[:fit_steps].any():
        raise GpusimError(
            "the fit part of the trace has no arrivals; lower workload.test_days, or check workload.scale"
        )
    return float(counts[:fit_steps].mean())


def _recent_mean(counts: np.ndarray, window: int) -> np.ndarray:
    """Over the `window` steps before each step. The first steps have no past, and take the first window's mean."""
    window = min(window, len(counts))
    total = np.append(0, counts.cumsum())
    end = np.arange(len(counts)).clip(window)
    return (total[end] - total[end - window]) / window
