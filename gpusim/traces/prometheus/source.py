"""A source runs the named queries for one fleet, and refuses series that must not be added up."""

import datetime
import math
import re
import time

import numpy as np

from gpusim.common.errors import GpusimError, as_argument
from gpusim.settings.pull import PullSettings
from gpusim.settings.serve import ServeSettings
from gpusim.traces.prometheus import processes, queries
from gpusim.traces.prometheus.client import Client, QueryError, Series
from gpusim.traces.trace import unix_time

FEWEST_STEPS, MOST_STEPS = 20, 1_000_000
SHORTEST_WINDOW_S = 120  # A rate needs two scrapes, and Prometheus scrapes once a minute by default.
# Series that differ in one of these labels belong to different fleets.
FLEET_LABELS = ("model_name", "model", "served_model_name", "namespace", "cluster", "llm_d_ai_role")
# Series of one process that differ in one of these labels hold the same requests.
SCRAPER_LABELS = ("job", "service", "endpoint", "prometheus", "prometheus_replica", "replica")


class Source:
    """`url_key` is the setting that holds the address. Errors name the other settings of its group."""

    def __init__(self, settings: PullSettings | ServeSettings, url: str | None, url_key: str, step_s: int) -> None:
        if url is None:
            raise GpusimError(f"there is no Prometheus to read; add {url_key}=http://HOST:PORT")
        self.group, self.step_s, self._is_one_fleet = url_key.partition(".")[0], step_s, settings.one_fleet
        self.client = Client(url, settings.timeout_s, url_key)
        self.matchers = queries.matchers_of(settings.selector, f"{self.group}.selector")
        self.own = {name: query for name, query in vars(settings.queries).items() if query}
        # With no selector, vLLM's series may be those of another service than the user's own query counts.
        self.queries = (queries.VLLM if self.matchers or "requests" not in self.own else {}) | self.own

    def ask(self, name: str, query: str, times: np.ndarray, window_s: int, matchers: list[str]) -> list[Series]:
        """Run a query. An error names the setting that the query came from."""
        try:
            return self.client.range(queries.filled(query, matchers, window_s), times)
        except QueryError as error:
            raise type(error)(f"{f'{self.group}.queries.{name}: ' * (name in self.own)}{error}") from None

    def samples(
        self, name: str, metric: str, times: np.ndarray, stamps: list[Series] | None = None
    ) -> tuple[list[Series], list[Series]]:
        """Return a bare metric's samples for each process, and the times of its scrapes, which others can share."""
        metric, step_s = metric.strip(), self.step_s
        query = f"sum without (finished_reason) (last_over_time({metric}[$window]))"
        values = self.ask(name, query, times, step_s, self.matchers)
        if stamps is None:
            query = f"max without (finished_reason) (timestamp({metric}))"
            stamps = self.ask(name, query, times, step_s, self.matchers) if values else []
        return processes.at_scrape_times(values, stamps, step_s), stamps

    def require_one_fleet(self, found: list[Series]) -> None:
        for label in FLEET_LABELS * (not self._is_one_fleet):
            if len(values := sorted({each.labels[label] for each in found if label in each.labels})) > 1:
                raise GpusimError(
                    f"the series differ in {label} ({_listed(values)}), and each may have a fleet of its own; "
                    f"use {self._narrowed(label, values[0])}, or add {self.group}.one_fleet=true to add them up"
                )

    def require_one_scraper(self, found: list[Series]) -> None:
        by_process: dict[object, list[Series]] = {}
        for each in found:
            if (replica := processes.replica_of(each.labels))[-1]:
                rest = {key: text for key, text in each.labels.items() if key not in (*SCRAPER_LABELS, "instance")}
                by_process.setdefault((replica, *sorted(rest.items())), []).append(each)
        for first, other in ((first, other) for first, *others in by_process.values() for other in others):
            differing = [label for label in SCRAPER_LABELS if first.labels.get(label) != other.labels.get(label)]
            if differing and processes.is_scraped(first, other.times, self.step_s).sum() > 5:
                values = [each.labels.get(differing[0], "") for each in (first, other)]
                raise GpusimError(
                    f"a pod is scraped twice, with {differing[0]} {_listed(values)}, so its requests would count "
                    f"twice; add {differing[0]}= with one of them to {self.group}.selector"
                )

    def _narrowed(self, label: str, value: str) -> str:
        matchers = [*self.matchers, queries.equals(label, "".join(filter(str.isprintable, value[:200])))]
        return as_argument(f"{self.group}.selector", "{" + ",".join(matchers) + "}")


class Days(Source):
    """The source of `pull`, which reads the steps between `edges`."""

    def __init__(self, settings: PullSettings) -> None:
        super().__init__(settings, settings.url, "pull.url", settings.step_s)
        self.settings, self.edges = settings, _edges(settings)
        self.failures: dict[str, str] = {}  # the server's answer to each optional query that it refused

    def ask(self, name: str, query: str, times: np.ndarray, window_s: int, matchers: list[str]) -> list[Series]:
        """Run a query. Only the load and the user's own queries must succeed."""
        try:
            return super().ask(name, query, times, window_s, matchers)
        except QueryError as error:
            if name in self.own or name == "requests":
                raise
            self.failures[name] = str(error)
            return []

    def series(self, name: str, times: np.ndarray) -> list[Series]:
        """Return a named query's series. Its rates span the time between two points."""
        if name not in self.queries:
            return []
        return self.ask(name, self.queries[name], times, window_of(times), self.matchers)

    def values(self, name: str, times: np.ndarray, adds_up: bool = False) -> np.ndarray:
        """Return a named query's value at each time, or NaN where it has none."""
        found = self.series(name, times)
        self.require_one_fleet(found)
        values, counts = summed(found, times)
        if counts.max() > 1 and not adds_up:
            raise GpusimError(f"pull.queries.{name} gives {counts.max()} series at once; aggregate them into one")
        if (values < 0).any():
            raise GpusimError(f"the query for {name} gives negative values; check pull.queries.{name}")
        return values

    def all_samples(self, name: str, stamps: list[Series] | None = None) -> tuple[list[Series], list[Series]]:
        """Return `samples` for all the days, if they can be added up."""
        times = np.arange(self.edges[0] - 2 * self.step_s, self.edges[-1] + 2 * self.step_s, self.step_s)
        found, stamps = self.samples(name, self.queries[name], times, stamps)
        self.require_one_fleet(found)
        self.require_one_scraper(found)
        return found, stamps

    def require_one_fleet_at_end(self) -> None:
        """Ask about several fleets before days of them are read."""
        if queries.is_counter(query := self.queries["requests"]):
            query = f"count by ({', '.join(FLEET_LABELS)}) ({query})"
            self.require_one_fleet(self.ask("requests", query, self.edges[-1:], self.step_s, self.matchers))


def window_of(times: np.ndarray) -> int:
    return max(SHORTEST_WINDOW_S, int(times[1] - times[0]))


def summed(found: list[Series], times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of the series at evenly spaced times, with NaN where none has a point, and how many have one."""
    total, counts = np.zeros(len(times)), np.zeros(len(times), int)
    for each in found:
        at = np.rint((each.times - times[0]) / (times[1] - times[0])).astype(np.int64)
        inside = (at >= 0) & (at < len(times))
        total[at[inside]] += each.values[inside]
        counts[at[inside]] += 1
    return np.where(counts > 0, total, np.nan), counts


def iso(unix_s: float) -> str:
    return datetime.datetime.fromtimestamp(unix_s, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _listed(values: list[str]) -> str:
    return ", ".join(repr(each[:80]) for each in values[:6]) + f" and {len(values) - 6} more" * (len(values) > 6)


def _edges(settings: PullSettings) -> np.ndarray:
    """Return the bounds of the steps. They are multiples of the step, so a caching frontend need not move them."""
    step_s, end_s = settings.step_s, time.time() - 2 * settings.step_s  # The last scrapes may not be stored yet.
    if (end := settings.end) is not None:
        try:
            end_s = min(end_s, float(end) if re.fullmatch(r"\d{9,10}(\.\d*)?", end) else unix_time(end) or 0.0)
        except ValueError:
            raise GpusimError("pull.end is no time; write it like 2026-01-31T12:00:00Z, or in Unix seconds") from None
    if not FEWEST_STEPS <= (steps := math.ceil(settings.days * 86_400 / step_s - 1e-6)) <= MOST_STEPS:
        raise GpusimError(f"keep pull.days from {FEWEST_STEPS} to {MOST_STEPS:,} times pull.step_s; it is {steps:,}")
    return (int(end_s // step_s) + np.arange(-steps, 1)) * step_s
