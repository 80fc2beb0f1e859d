"""This module turns a block of arrivals into single requests for the event simulation. Times are in steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpusim.workloads.bursts import draw_places
from gpusim.workloads.timeline import Timeline


class RequestBatch(NamedTuple):
    """A batch lists requests in order of arrival. Each field is [requests]."""

    times: np.ndarray
    durations: np.ndarray
    gpus: np.ndarray  # int64 the GPUs that each request holds
    tokens: np.ndarray  # int64 [requests, 2] prompt and output tokens; [requests, 0] if there are none
    prefixes: np.ndarray  # int64 [requests, 4] `Prefixes.requests`, and the number of the copy; or [requests, 0]

    @classmethod
    def joined(cls, first: "RequestBatch | None", second: "RequestBatch") -> "RequestBatch":
        return second if first is None else cls(*map(np.concatenate, zip(first, second, strict=True)))

    def at(self, rows: np.ndarray | slice) -> "RequestBatch":
        return RequestBatch(*(each[rows] for each in self))


@dataclass(frozen=True, eq=False)
class RequestSource:
    """A source holds the sizes of the log's rows or, with no log, of a pool that stands for all requests."""

    durations: np.ndarray
    gpus: np.ndarray
    timeline: Timeline
    tokens: np.ndarray | None = None
    prefixes: np.ndarray | None = None  # `Prefixes.requests`

    def behind(self, counts: np.ndarray, origin: int, first: int | None, rng: np.random.Generator) -> RequestBatch:
        """Return the requests for `counts` [steps], which start at step `origin`. Times are counted from that step.

        `first` is the first request's index among all requests. If it is None, sizes are drawn from the pool.
        """
        total, log, dispersion = int(counts.sum()), self.timeline.log, self.timeline.dispersion
        if log is not None:
            assert first is not None
            rows = np.searchsorted(self._arrived, np.arange(first, first + total), side="right")
            times, copies = log.times[rows] - origin, None
            if self.prefixes is not None:  # Each copy of a log has users of its own, and so shares no prefix.
                copies = self._arrived[rows] - np.arange(first + 1, first + total + 1)
            if self.tokens is not None and (is_copy := np.diff(rows, prepend=-1) == 0).any():
                # Copies that came together would be computed as one huge prompt, so they spread over their step.
                times = np.where(is_copy, np.floor(times) + rng.random(total) * (1 - 1e-8), times)
                order = np.argsort(times, kind="stable")
                times, rows, copies = times[order], rows[order], None if copies is None else copies[order]
            return self._batch(times, rows, copies)
        times = (
            rng.random(total) if dispersion is None else draw_places(counts, dispersion[origin:][: len(counts)], rng)
        )
        times *= 1 - 1e-8  # This keeps a sum from rounding up into the next step.
        times += np.repeat(np.arange(len(counts), dtype=float), counts)
        times.sort()
        if self._are_alike:
            sizes = np.full(total, self.durations[0]), np.full(total, self.gpus[0])
            return RequestBatch(times, *sizes, *np.empty((2, total, 0), np.int64))
        pool = len(self.gpus)
        rows = rng.integers(pool, size=total) if first is None else np.arange(first, first + total) % pool
        return self._batch(times, rows)

    def _batch(self, times: np.ndarray, rows: np.ndarray, copies: np.ndarray | None = None) -> RequestBatch:
        tokens = prefixes = np.empty((len(rows), 0), np.int64)
        if self.tokens is not None:
            tokens = self.tokens.take(rows, axis=0)
        if self.prefixes is not None:
            prefixes = np.column_stack([self.prefixes[rows], np.zeros_like(rows) if copies is None else copies])
        return RequestBatch(times, self.durations[rows], self.gpus[rows], tokens, prefixes)

    @cached_property
    def _are_alike(self) -> bool:
        return self.tokens is None and not (np.ptp(self.durations) or np.ptp(self.gpus))

    @cached_property
    def _arrived(self) -> np.ndarray:
        assert self.timeline.log is not None
        return self.timeline.log.copies.cumsum()
