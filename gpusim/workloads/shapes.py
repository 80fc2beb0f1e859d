"""The synthetic loads are functions of time in seconds, so that the length of a step does not change them."""

from collections.abc import Callable

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings

DAY_S = 86_400.0
Shape = Callable[[np.ndarray], np.ndarray]  # It maps seconds to the arrival rate, in any unit.


def custom_rate(shape: Shape, seconds: np.ndarray) -> np.ndarray:
    rate = np.asarray(shape(seconds), dtype=float)
    if rate.shape != seconds.shape or not np.isfinite(rate).all() or rate.min() < 0 or not rate.any():
        raise GpusimError("a workload must give a finite rate of 0 or more for each time, and not only zeros; check it")
    return rate


def relative_rate(settings: WorkloadSettings, seconds: np.ndarray) -> np.ndarray:
    """Return the arrival rate of a built-in shape at each time, in any unit."""
    phase = seconds % settings.every_s
    match settings.kind:
        case "daily":
            return _daily(settings, seconds)
        case "bursts":
            return _bursts(settings, seconds)
        case "steps":
            return np.where(phase < settings.every_s / 2, 1.0, settings.peak)
        case "spikes":
            since = (phase - settings.every_s / 2) % settings.every_s
            return 1 + (settings.peak - 1) * np.exp(-since / settings.lasts_s)
        case _:
            return np.ones_like(seconds)


def _daily(settings: WorkloadSettings, seconds: np.ndarray) -> np.ndarray:
    """Return a daily cycle that peaks at 14:00. Day 0 is a Monday, and the weekend fades in and out over six hours."""
    day = seconds / DAY_S
    cycle = 1 + settings.daily_swing * np.cos(2 * np.pi * (day - 14 / 24))
    weekend = np.interp(day % 7, [4.875, 5.125, 6.75, 7], [0, 1, 1, 0])
    return cycle * (1 - settings.weekend_dip * weekend)


def _bursts(settings: WorkloadSettings, seconds: np.ndarray) -> np.ndarray:
    """Return a rate in which calm spells and bursts take turns, each of exponential length."""
    spells = int(2 * settings.days * DAY_S / (settings.every_s + settings.lasts_s)) + 32
    rng = np.random.default_rng([abs(settings.shape_seed), 0])
    switches = rng.exponential([settings.every_s, settings.lasts_s], (spells, 2)).cumsum()
    return np.where(np.searchsorted(switches, seconds) % 2, settings.peak, 1.0)
