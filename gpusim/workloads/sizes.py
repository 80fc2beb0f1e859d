"""How much work an arrival brings: a shape for short requests, a list for long jobs."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from gpusim.settings.workload import WorkloadSettings

POOL = 2**16
BUILT_IN_DURATION_S = {"inference": 2.0, "batch": 7200.0}
BUILT_IN_JOB_GPUS = (1, 1, 1, 1, 2, 2, 4, 8)


@dataclass(frozen=True)
class RequestShape:
    """What the fluid model needs to know of request durations. Times are in steps."""

    mean: float
    variation: float  # squared coefficient of variation
    first_share: float  # of a request's work, the part that falls in the step it arrives in
    later_share: float  # of the work left after that, the part that falls in each later step
    residual: float  # mean time left of a request that is running at a random moment
    drain: float  # mean time until the last request on a full GPU ends

    @classmethod
    def of(cls, durations: np.ndarray, slots: int) -> "RequestShape":
        mean = durations.mean()
        residual = (durations**2).mean() / (2 * mean)
        first_share = np.where(durations < 1, durations - durations**2 / 2, 0.5).mean() / mean
        # Work is delayed by `residual` steps on average; the geometric tail keeps that mean.
        later_share = min(1.0, (1 - first_share) / residual)
        grid = np.linspace(0, durations.max(), 4097)
        survival = 1 - np.searchsorted(np.sort(durations), grid[:-1], side="right") / len(durations)
        residual_cdf = (survival.cumsum() - survival / 2) / survival.sum()
        drain = max(residual, (1 - residual_cdf**slots).sum() * grid[1])
        variation = 0.0 if durations.min() == durations.max() else durations.var() / mean**2
        return cls(*map(float, (mean, variation, first_share, later_share, residual, drain)))

    def draw_work(self, jobs: Tensor, generator: torch.Generator) -> Tensor | None:
        """The summed durations of `jobs` requests, as a lognormal with the sum's exact mean and variance."""
        if self.variation == 0:
            return None
        count = jobs.double()
        log_variance = torch.log1p(self.variation / count.clamp_min(1))
        noise = torch.randn(jobs.shape, generator=generator, device=jobs.device, dtype=torch.float64)
        return count * self.mean * torch.exp(noise * log_variance.sqrt() - log_variance / 2)


@dataclass(frozen=True)
class JobList:
    """Long jobs in order of arrival, shared by all clusters and repeating without end.

    A job of g GPUs is g consecutive *units*, which makes starting any number of jobs a fixed-shape gather.
    """

    first_unit: Tensor  # [J]
    unit_job: Tensor  # [U]
    unit_steps: Tensor  # [U + max_gpus] int32, repeating past its end
    mean_work: float  # GPU-steps

    @classmethod
    def of(cls, durations: np.ndarray, gpus: np.ndarray, max_gpus: int, device: torch.device) -> "JobList":
        unit_job = np.repeat(np.arange(len(gpus)), gpus)
        unit_steps = np.rint(durations).clip(1, 2**31 - 1).astype(np.int32)[unit_job]
        tables = (gpus.cumsum() - gpus, unit_job, np.resize(unit_steps, len(unit_steps) + max_gpus))
        first_unit, jobs, steps = (torch.as_tensor(table, device=device) for table in tables)
        return cls(first_unit, jobs, steps, float(unit_steps.sum(dtype=np.int64) / len(gpus)))

    @property
    def count(self) -> int:
        return len(self.first_unit)

    def units_before(self, job: Tensor) -> Tensor:
        return job // self.count * len(self.unit_job) + self.first_unit[job % self.count]

    def job_of(self, unit: Tensor) -> Tensor:
        return unit // len(self.unit_job) * self.count + self.unit_job[unit % len(self.unit_job)]

    def steps_of(self, unit: Tensor, further: Tensor | int = 0) -> Tensor:
        """`further`, below max_gpus, is added after the wrap, which spares a division for every GPU."""
        return self.unit_steps[(unit % len(self.unit_job)).int() + further]


def sample_durations_s(settings: WorkloadSettings, kind: str, count: int) -> np.ndarray:
    """Evenly spaced quantiles in random order, scaled to have exactly the mean asked for."""
    built_in_batch = kind == "batch" and settings.duration_s is None
    family = settings.durations or ("lognormal" if built_in_batch else "fixed")
    mean = settings.duration_s or BUILT_IN_DURATION_S[kind]
    if family == "fixed":
        return np.full(count, mean)
    quantiles = (np.random.default_rng([abs(settings.shape_seed), 1]).permutation(count) + 0.5) / count
    if family == "exponential":
        shape = -np.log(quantiles)
    else:
        shape = np.exp(settings.duration_sigma * special.ndtri(quantiles))
    return shape * (mean / shape.mean())


def sample_gpus(settings: WorkloadSettings, count: int) -> np.ndarray:
    built_in = settings.duration_s is None and settings.kind != "trace"
    sizes = settings.job_gpus or (BUILT_IN_JOB_GPUS if built_in else (1,))
    return np.random.default_rng([abs(settings.shape_seed), 2]).choice(sizes, count)
