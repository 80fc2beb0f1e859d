"""These classes hold a traffic file as it was read, in seconds from its first row, before it is cut into steps."""

import dataclasses
import datetime
import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpusim.settings.workload import WorkloadSettings


def unix_time(text: str | None) -> float | None:
    """Return the Unix time of an ISO date. A date with no zone is taken as UTC."""
    if text is None:
        return None
    date = datetime.datetime.fromisoformat(text)
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()


@dataclasses.dataclass(frozen=True)
class Requests:
    """A log has a row per request or job, in order of arrival. Each array is [requests], or None if it is absent."""

    times: np.ndarray  # arrival times in seconds, from 0
    durations: np.ndarray | None = None  # run times in seconds
    gpus: np.ndarray | None = None
    tokens_in: np.ndarray | None = None
    tokens_out: np.ndarray | None = None
    imputed: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the rows that took each field's median

    @property
    def span_s(self) -> float:
        return float(self.times[-1])

    @property
    def total(self) -> float:
        return len(self.times)

    def counts_between(self, edges: np.ndarray) -> np.ndarray:
        return np.histogram(self.times, edges)[0]

    def imputed_from_first(self, count: int) -> "Requests":
        """Take the medians over the first `count` rows alone, so that those rows owe nothing to later ones."""
        columns: dict[str, Any] = {}
        for name, rows in self.imputed.items():
            values = columns[name] = getattr(self, name).copy()
            known = np.delete(values[:count], rows[rows < count])
            if len(known):
                values[rows] = np.ceil(np.median(known)) if name == "gpus" else np.median(known)
        return dataclasses.replace(self, **columns)

    def timed_by_tokens(self, settings: WorkloadSettings) -> "Requests":
        """Return these requests with durations from their token counts, if the settings give token rates."""
        if settings.tokens_in_per_s is None or settings.tokens_out_per_s is None:
            return self
        assert self.tokens_in is not None and self.tokens_out is not None
        durations = self.tokens_in / settings.tokens_in_per_s
        durations += self.tokens_out / settings.tokens_out_per_s
        return dataclasses.replace(self, durations=durations)


@dataclasses.dataclass(frozen=True)
class Bins:
    """Bins count the arrivals in each interval. Arrivals are spread evenly within an interval."""

    edges: np.ndarray  # [bins + 1] the intervals' bounds in seconds, from 0
    counts: np.ndarray  # [bins] arrivals
    # This function bins only the rows before a time. It is set where later rows affect a bin, as in interpolation.
    known_before: "Callable[[float], Bins | None] | None" = dataclasses.field(default=None, repr=False)
    cvs: np.ndarray | None = None  # [bins] the CV of the gaps between arrivals, or NaN where it is not given

    @property
    def span_s(self) -> float:
        return float(self.edges[-1])

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def counts_between(self, edges: np.ndarray) -> np.ndarray:
        return np.diff(np.interp(edges, self.edges, np.append(0, self.counts.cumsum()))).clip(0)

    def cvs_at(self, times_s: np.ndarray) -> np.ndarray:
        """Return the CV of the gaps between arrivals at each time, or NaN where it is not given."""
        if self.cvs is None:
            return np.full(len(times_s), np.nan)
        return self.cvs[np.searchsorted(self.edges[1:-1], times_s)]

    def held_until(self, time_s: float) -> "Bins":
        """Return these bins with the last interval's rate continued up to `time_s`."""
        if time_s <= self.span_s + 1e-6:
            return self
        rate = self.counts[-1] / (self.edges[-1] - self.edges[-2])
        counts = np.append(self.counts, rate * (time_s - self.span_s))
        cvs = None if self.cvs is None else np.append(self.cvs, np.nan)
        return Bins(np.append(self.edges, time_s), counts, cvs=cvs)


class Question(NamedTuple):
    """The reader had to guess at something that the file cannot show."""

    text: str  # It names the key that answers it.
    keys: tuple[str, ...]  # Any of these keys of `workload` answers it.
    is_for_all: bool = False  # Every simulation needs the answer, and not only `tune` and `check`.


@dataclasses.dataclass(frozen=True)
class Trace:
    """A trace is a traffic file that has been read. `gpusim.read_trace` returns one."""

    bins: Bins
    requests: Requests | None  # the requests, if the file has a row for each
    summary: dict[str, Any]  # the description that `gpusim trace` prints
    settings: WorkloadSettings  # the settings that the file was read with
    origin_s: float = 0.0  # the first row's own time, if the file has no dates
    tokens: dict[str, Bins] = dataclasses.field(default_factory=dict)  # tokens_in and tokens_out beside the intervals
    questions: tuple[Question, ...] = ()  # the questions that the settings leave open

    @property
    def arrival_cvs(self) -> np.ndarray | None:
        """Return each bin's CV of the gaps between arrivals, or NaN where it is not given, if the file has any."""
        return self.bins.cvs

    def mean_tokens(self, role: str, until_s: float) -> float | None:
        """Return a request's mean tokens over the intervals that end by `until_s`, if the file counts them."""
        edges = self.bins.edges[[0, max(1, int(np.searchsorted(self.bins.edges, until_s + 1e-6)) - 1)]]
        requests = float(self.bins.counts_between(edges)[0])
        tokens = float(self.tokens[role].counts_between(edges)[0]) if role in self.tokens else 0.0
        return tokens / requests if 0 < requests <= tokens <= 1e8 * requests else None

    @property
    def total_arrivals(self) -> float:
        return self.summary["total_arrivals"]

    @property
    def span_s(self) -> float:
        return self.summary["span_s"]

    @property
    def warnings(self) -> list[str]:
        return self.summary["warnings"]

    @property
    def start_s(self) -> float | None:
        """Return the first row's Unix time, if the file has dates."""
        return unix_time(self.summary["detected"]["start"])

    @cached_property
    def digest(self) -> str:
        """Return a hash of the traffic, whatever the file's name or layout. Single precision hides rounding errors."""
        log, digest = self.requests, hashlib.sha256()
        arrays = (log.times, log.durations, log.gpus, log.tokens_in, log.tokens_out) if log else (self.bins.counts,)
        for values in arrays:
            digest.update(b"" if values is None else values.astype("<f4").tobytes())
        return digest.hexdigest()

    def __repr__(self) -> str:
        return f"Trace({self.summary['path']!r}: {self.total_arrivals:,.0f} arrivals over {self.span_s:,.0f} s)"
