"""A spot trace says how many spot GPUs are available over time."""

from typing import NamedTuple

import numpy as np

from gpusim.common.errors import GpusimError

MAX_CHANGES = 20_000_000  # This limits the rows of a trace once it is repeated to cover the load.


class SpotTrace(NamedTuple):
    times_s: np.ndarray  # [rows] rising times, from 0
    gpus: np.ndarray  # int64 [rows] the available GPUs, from that time until the next
    warnings: list[str]

    @property
    def period_s(self) -> float:
        """Return the time after which the trace repeats. The last row lasts for the median time between rows."""
        return float(self.times_s[-1] + np.median(np.diff(self.times_s))) if len(self.times_s) > 1 else np.inf

    def by_step(self, step_s: float, steps: int, ahead: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the fewest available GPUs during each step, and the fewest during it and the next `ahead` steps."""
        from scipy.ndimage import minimum_filter1d  # It is slow to import, and most envs have no spot trace.

        length = steps + ahead
        repeats = int(length * step_s / self.period_s) + 1
        if repeats * len(self.gpus) > MAX_CHANGES:
            raise GpusimError(f"the spot trace repeats every {self.period_s:.3g} s; check env.spot_trace.time_unit")
        starts = np.arange(repeats)[:, None] * self.period_s if repeats > 1 else np.zeros((1, 1))
        at, gpus = ((starts + self.times_s).ravel() / step_s).round(9), np.tile(self.gpus, repeats)
        fewest = gpus[np.searchsorted(at, np.arange(length), side="right") - 1]
        np.minimum.at(fewest, at[at < length].astype(np.int64), gpus[at < length])
        return fewest[:steps], minimum_filter1d(fewest, ahead + 1, origin=-((ahead + 1) // 2))[:steps]
