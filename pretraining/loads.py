"""The loads that the policy learns from: variations on real services, and on the built-in shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import signal

from gpusim.autoscalers.pretrained.ranges import STEP_S
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.trace import Bins
from gpusim.workloads.shapes import DAY_S, relative_rate

DAYS = 10.0  # Each load lasts this long.
SECONDS = (np.arange(DAYS * DAY_S / STEP_S) + 0.5) * STEP_S
SHAPE_SHARE = 0.2


class Load(NamedTuple):
    profile: np.ndarray  # [steps] the arrival rate over its mean
    cv: np.ndarray  # [steps] the coefficient of variation of the gaps between arrivals


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def draw_load(services: Sequence[Bins], rng: np.random.Generator) -> Load:
    rate, cv = _shape(rng) if rng.random() < SHAPE_SHARE else _service(services[int(rng.integers(len(services)))], rng)
    if rng.random() < 0.25:  # Real traffic also wanders within a bin.
        keep = np.exp(-STEP_S / log_uniform(rng, 30, 900))
        wander = signal.lfilter([np.sqrt(1 - keep**2)], [1, -keep], rng.standard_normal(len(rate)))
        rate = rate * np.exp(log_uniform(rng, 0.02, 0.3) * wander)
    return Load(rate / rate.mean(), cv)


def _service(bins: Bins, rng: np.random.Generator) -> Load:
    """Replay a service's days from a random one on. The bins' edges move at random, so that no rhythm is learned."""
    assert bins.cvs is not None
    width, count = bins.edges[1], len(bins.counts)
    if rng.random() < 0.8:  # Each hour's bins stay in that hour, which keeps the daily pattern.
        per_hour = round(3600 / width)
        lengths = 3600 * rng.dirichlet(np.ones(per_hour), int(24 * DAYS)).flatten()
    else:
        lengths = rng.exponential(width * log_uniform(rng, 0.8, 1.6), int(2 * DAYS * DAY_S / width))
    ends, chosen = lengths.cumsum(), (np.arange(len(lengths)) + rng.integers(count)) % count
    rates, current = bins.counts[chosen] ** rng.uniform(0.7, 1.1), np.searchsorted(ends, SECONDS)
    rate = rates[current] if rng.random() < 0.8 else np.interp(SECONDS, ends, rates)
    cvs = np.nan_to_num(bins.cvs, nan=float(np.nanmedian(bins.cvs)))[chosen][current]
    return Load(rate, cvs if rng.random() < 0.6 else _steady_cv(rng))


def _shape(rng: np.random.Generator) -> Load:
    def rate(kind: str) -> np.ndarray:
        settings = WorkloadSettings(
            kind=kind,  # type: ignore[arg-type]
            days=DAYS + 7,
            shape_seed=int(rng.integers(2**31)),
            daily_swing=rng.uniform(0, 0.95),
            peak=log_uniform(rng, 1.3, 5 if rng.random() < 0.9 else 30),
            every_s=log_uniform(rng, 1800, 3 * DAY_S),
            lasts_s=log_uniform(rng, 120, 2400),
        )
        return relative_rate(settings, SECONDS + rng.uniform(0, 7 * DAY_S))

    base = rng.choice(["daily", "poisson"])
    events = rng.choice(["poisson", "bursts", "steps", "spikes"], p=[0.4, 0.2, 0.2, 0.2])
    return Load(rate(str(base)) * rate(str(events)), _steady_cv(rng))


def _steady_cv(rng: np.random.Generator) -> np.ndarray:
    cv = rng.choice([1.0, log_uniform(rng, 0.7, 4), log_uniform(rng, 0.03, 0.7)], p=[0.35, 0.5, 0.15])
    return np.full(len(SECONDS), cv)
