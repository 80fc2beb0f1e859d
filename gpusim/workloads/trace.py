"""A trace as it was read, in seconds from its start, before it is cut into steps."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Events:
    """A row per request or job."""

    times: np.ndarray  # [n] sorted, from 0
    durations: np.ndarray | None = None
    gpus: np.ndarray | None = None

    @property
    def span_s(self) -> float:
        return float(self.times[-1])

    @property
    def total(self) -> float:
        return len(self.times)

    def counts_between(self, edges: np.ndarray) -> np.ndarray:
        return np.histogram(self.times, edges)[0]


@dataclass(frozen=True)
class Bins:
    """A row per interval. Arrivals are spread evenly within each."""

    edges: np.ndarray  # [n + 1] from 0
    counts: np.ndarray  # [n]

    @property
    def span_s(self) -> float:
        return float(self.edges[-1])

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def counts_between(self, edges: np.ndarray) -> np.ndarray:
        return np.diff(np.interp(edges, self.edges, np.append(0, self.counts.cumsum()))).clip(0)


Trace = Events | Bins
