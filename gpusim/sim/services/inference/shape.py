"""The statistics of request durations that the fluid model needs. Times are in steps."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.workloads.demand import Arrivals

NEGLIGIBLE = 1e-3  # Geometric tails end at this share of a request or a GPU, so that an idle fleet is exactly idle.


class RequestShape(NamedTuple):
    """The statistics of request durations that the fluid model needs, as numbers or as tensors."""

    mean: Any
    variation: Any  # the squared coefficient of variation
    first_share: Any  # the share of a request's work that falls in the step it arrives in
    later_share: Any  # the share of the remaining work that falls in each later step
    residual: Any  # the mean time left of a request that is running at a random moment
    drain: Any  # the mean time until the last request on a full GPU ends
    still_draining: Any  # the share of draining GPUs that still run requests a step later
    # The last three describe what the grace period cuts off.
    billed_drain: Any  # the share of the draining time that falls within the grace
    killed: Any  # the share of running requests that outlast the grace
    killed_work: Any  # the work of those requests, done or not, for each running request
    stretch: Any = 1.0  # These requests are this many times as long as those that the demand draws.

    @classmethod
    def of(cls, durations: np.ndarray, slots: int, grace: float) -> "RequestShape":
        mean = durations.mean()
        residual = (durations**2).mean() / (2 * mean)
        first_share = np.where(durations < 1, durations - durations**2 / 2, 0.5).mean() / mean
        # Work is delayed by `residual` steps on average; the geometric tail keeps that mean.
        later_share = min(1.0, (1 - first_share) / residual)
        grid = np.linspace(0, durations.max(), 4097)
        survival = 1 - np.searchsorted(np.sort(durations), grid[:-1], side="right") / len(durations)
        residual_cdf = (survival.cumsum() - survival / 2) / survival.sum()
        still_running = (1 - residual_cdf**slots) * grid[1]
        drain, beyond = max(residual, still_running.sum()), (durations - grace).clip(0) / mean
        billed = still_running @ (grace / grid[1] - np.arange(len(survival))).clip(0, 1) / still_running.sum()
        variation = 0.0 if durations.min() == durations.max() else durations.var() / mean**2
        of_grace = billed, beyond.mean(), (beyond * durations).mean()
        return cls(
            *map(float, (mean, variation, first_share, later_share, residual, drain, math.exp(-1 / drain), *of_grace))
        )

    @property
    def drawn_variance(self) -> float:
        """Return the variance over the mean of the work that `spread` makes due in a step, under Poisson arrivals."""
        first, later = self.first_share, self.later_share
        return 2 * self.residual * (first**2 + (1 - first) ** 2 * later / (2 - later))

    def draw_work(self, jobs: Tensor, generator: torch.Generator) -> Tensor:
        """Draw the summed durations of `jobs` requests, as a lognormal with the sum's exact mean and variance."""
        count = jobs.double()
        log_variance = torch.log1p(self.variation / count.clamp_min(1))
        noise = torch.randn(jobs.shape, generator=generator, device=jobs.device, dtype=torch.float64)
        return count * self.mean * torch.exp(noise * log_variance.sqrt() - log_variance / 2)

    def spread(self, in_flight: Tensor, arrivals: Arrivals) -> tuple[Tensor, Tensor]:
        """Spread each request's work over its duration. Return the work due later, and that due in this step."""
        if arrivals.offered is not None:
            return in_flight, arrivals.offered
        work = arrivals.jobs.double() * self.mean if arrivals.work is None else arrivals.work * self.stretch
        later = work * (1 - self.first_share) + in_flight * (1 - self.later_share)
        later = torch.where(later > NEGLIGIBLE * self.mean, later, 0.0)
        return later, work + in_flight - later
