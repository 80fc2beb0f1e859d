"""Statistics over training seeds, after Agarwal et al., 2021."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000


class Estimate(NamedTuple):
    iqm: float
    ci95: tuple[float, float] | None  # It is None if a task has only one seed.


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the mean of the last axis without its lowest and highest quarter, each rounded down to whole scores."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)


def estimate(tasks: Sequence[Sequence[float]]) -> Estimate:
    """Return the IQM of the scores of all tasks together. The percentile bootstrap draws seeds within each task."""
    iqm = float(interquartile_mean(np.concatenate(tasks)))
    if min(map(len, tasks)) < 2:
        return Estimate(iqm, None)
    rng = np.random.default_rng(0)
    resampled = np.concatenate([rng.choice(np.sort(scores), (RESAMPLES, len(scores))) for scores in tasks], 1)
    low, high = np.quantile(interquartile_mean(resampled), [0.025, 0.975])
    return Estimate(iqm, (float(low), float(high)))
