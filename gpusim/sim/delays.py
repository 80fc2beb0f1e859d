"""How the time that a step's requests take is distributed, beyond their wait for the backlog. Times are in steps.

Each field has a value for each cluster and step. `tail` counts late requests, and `points` fills a histogram.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

EXPONENTIAL_STRATA = (1.0, 0.4, 0.1, 0.02, 0.0)  # These shares bound the strata, each a point of a histogram.
NORMAL_STRATA = (1.0, 0.75, 0.5, 0.3, 0.15, 0.06, 0.015, 0.0)
TINY = 1e-12


class Delay(NamedTuple):
    """With this `chance` a request has an exponential delay of this `mean`, and otherwise it has none."""

    chance: Tensor
    mean: Tensor

    def tail(self, time: Tensor) -> Tensor:
        """Return the share of requests that take longer than `time`, which is at least 0."""
        return self.chance * (-time / self.mean).float().clamp(-30, 0).exp()

    def points(self, place: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield times with their shares of the requests. `place`, from 0 to 1, says where each is in its stratum."""
        for high, low in itertools.pairwise(EXPONENTIAL_STRATA):
            yield -(low + (high - low) * place).float().log() * self.mean, self.chance * (high - low)
        yield torch.zeros_like(self.mean), 1 - self.chance


class Lognormal(NamedTuple):
    """This `share` of the requests takes a lognormal time, with this `mean` and `variance`."""

    share: Tensor
    mean: Tensor
    variance: Tensor

    def log_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of the time's logarithm."""
        mean = self.mean.float().clamp_min(TINY)
        variance = (self.variance.float() / mean / mean).log1p().clamp_min(TINY)
        return mean.log() - variance / 2, variance.sqrt()


class Mixture(NamedTuple):
    """A mixture of lognormals whose shares add up to 1. Its methods are those of `Delay`."""

    parts: tuple[Lognormal, ...]

    def tail(self, time: Tensor) -> Tensor:
        time, total = time.float().clamp_min(TINY), torch.zeros_like(time, dtype=torch.float32)
        for share, mean, variance in self.parts:  # A search spends much of its time here, so this works in place.
            inverse = mean.float().clamp_min(TINY).reciprocal_()
            spread = (variance.float() * inverse).mul_(inverse).add_(1 + 1e-6).log_()
            score = (time * inverse).log_().add_(spread, alpha=0.5).mul_(spread.mul_(2).rsqrt_())
            total.addcmul_(share.float(), score.clamp_(-6, 6).erfc_(), value=0.5)
        return total

    def points(self, place: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        strata = list(itertools.pairwise(NORMAL_STRATA))
        scores = [-torch.special.ndtri((low + (high - low) * place.clamp_max(0.999)).float()) for high, low in strata]
        for part in self.parts:
            centre, deviation = part.log_moments()
            for (high, low), score in zip(strata, scores, strict=True):
                yield (centre + deviation * score).exp(), part.share * (high - low)
