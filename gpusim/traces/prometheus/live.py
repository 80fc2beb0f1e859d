"""This module reads what a policy sees of a live fleet at each tick of a clock.

A tick's measurements depend only on the samples that were scraped shortly before it. Reading days of ticks after a
restart therefore gives what reading each at its own time gave.
"""

import functools
import re
from typing import NamedTuple

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.settings.serve import ServeSettings
from gpusim.traces.prometheus import processes, queries
from gpusim.traces.prometheus.client import Series
from gpusim.traces.prometheus.source import SHORTEST_WINDOW_S, Source, summed

LEAST_COVERAGE = 0.5  # The load is unknown unless this share of the replicas has been measured.
LOOK_BACK = 8  # A tick uses the samples of this many times the age at which a sample is stale.
# A pod's name starts with that of its owner.
_OWNER = {"deployment": re.compile(r"(.+)-[^-]+-[^-]{5}"), "statefulset": re.compile(r"(.+)-\d+")}


class Ticks(NamedTuple):
    """Each field is [ticks], with NaN where it is unknown."""

    # The arrivals in the measured step lie between these two. They differ while replicas are too new to be measured.
    fewest_arrivals: np.ndarray
    most_arrivals: np.ndarray
    queue: np.ndarray  # the requests that waited at the end of the measured step
    replicas: np.ndarray  # the replicas that are ready or starting at the tick itself
    ready_replicas: np.ndarray


class _Scraped(NamedTuple):
    """What the samples of some processes show at each tick. Each field is [ticks]."""

    arrivals: np.ndarray  # the arrivals that were counted in the measured step
    unplaced: np.ndarray  # the arrivals before a process's first sample, which may have fallen in that step
    queue: np.ndarray
    fresh: np.ndarray  # the replicas whose last sample is not stale
    measured: np.ndarray  # those of them with no unplaced arrivals
    failing: np.ndarray  # the replicas that were scraped lately, and whose scrapes now fail


class LiveFleet:
    """The measured step of a tick ends `delay_s` before it, as in the simulation."""

    def __init__(self, settings: ServeSettings, step_s: int, delay_s: int) -> None:
        self.source = source = Source(settings, settings.prometheus, "serve.prometheus", step_s)
        self.delay_s, self.deployment = delay_s, settings.deployment
        self.namespace = settings.namespace or queries.namespace_of(source.matchers)
        self.is_vllm, self.stale_s = "requests" not in source.own, delay_s + source.step_s
        self.has_counted_pods = False  # No series gave the last tick's replicas, so the exporting pods were counted.
        for name in ("replicas", "ready_replicas"):
            if not (self.is_vllm or self.deployment or name in source.own):
                raise GpusimError(f"only vLLM's series name their pods; add serve.deployment, or serve.queries.{name}")
        if "queue" not in source.queries:
            raise GpusimError("the policy needs the requests that wait; add serve.queries.queue")

    def read(self, ticks: np.ndarray, is_checked: bool = False) -> Ticks:
        """Read consecutive multiples of the step. With `is_checked`, refuse series that are not those of one fleet."""
        step_s, delay = self.source.step_s, self.delay_s // self.source.step_s
        times = np.arange(ticks[0] - LOOK_BACK * self.stale_s, ticks[-1] + 1, step_s)
        now, then = slice(-len(ticks), None), slice(-len(ticks) - delay, len(times) - delay)
        counters, stamps = self._counters(times, is_checked)
        replicas, ready = (self._size(name, counters, times, is_checked) for name in queries.WORKLOAD)
        has_counter = queries.is_counter(self.source.queries["requests"])
        failed = self._failed(counters, ticks) if not self.is_vllm or np.isnan(ready[now]).any() else {}
        scraped = self._scraped(counters, stamps, failed, times, ticks)

        # Unscraped replicas take their share of the load too. A replica that is ready now may not have been then.
        fewest = most = exporters = scraped.fresh + scraped.failing
        if self.is_vllm:
            fewest = np.fmax(np.minimum(ready[then], ready[now]), np.where(np.isnan(ready[now]), exporters, 0))
            fewest, most = np.maximum(fewest, scraped.fresh), np.fmax(np.maximum(fewest, scraped.fresh), ready[now])
        is_covered = (scraped.measured > 0) & (scraped.measured >= LEAST_COVERAGE * fewest)
        per_replica = np.where(is_covered, 1 / scraped.fresh.clip(1), np.nan)
        arrivals = scraped.arrivals * per_replica * fewest, (scraped.arrivals + scraped.unplaced) * per_replica * most
        if not has_counter:  # The middle of this window is that of the measured step.
            arrivals = (self._values("requests", times, self.delay_s + self.stale_s, is_checked)[now] * step_s,) * 2

        queue = np.where(is_covered, scraped.queue, np.nan)
        if not self.is_vllm or "queue" in self.source.own:
            queue = self._values("queue", times, self.stale_s, is_checked)[then]
            queue[np.isnan(queue) & (ready[then] * ready[now] == 0)] = 0  # With no replica, none exports its queue.
        replicas, ready = replicas[now], ready[now]
        if self.is_vllm and not self.deployment:
            self.has_counted_pods = "replicas" not in self.source.own and bool(np.isnan(replicas[-1]))
            ready = ready if "ready_replicas" in self.source.own else np.where(np.isnan(ready), exporters, ready)
            replicas = replicas if "replicas" in self.source.own else np.where(np.isnan(replicas), ready, replicas)
        return Ticks(*(each.round(6) for each in (*arrivals, queue, replicas, ready)))

    def _counters(self, times: np.ndarray, is_checked: bool) -> tuple[list[Series], list[Series]]:
        if not queries.is_counter(self.source.queries["requests"]):
            return [], []
        counters, stamps = self.source.samples("requests", times)
        if is_checked:
            self.source.require_one_fleet(counters)
            self.source.require_one_scraper(counters)
            intervals_s = [np.diff(each.times).min() for each in counters if len(each.times) > 3]
            if (interval_s := min(intervals_s, default=0)) > 1.1 * self.stale_s:
                raise GpusimError(
                    f"the fleet is scraped every {interval_s:.0f} s, and the policy expects measurements that are "
                    f"{self.delay_s} s old; scrape it more often, or add env.metric_delay_s={interval_s:.0f}"
                )
        return counters, stamps

    def _values(self, name: str, times: np.ndarray, window_s: int, is_checked: bool) -> np.ndarray:
        found = self.source.ask(name, self.source.queries[name], times, window_s, self.source.matchers)
        self.source.require_one_fleet(found * is_checked)
        return summed(found, times)[0]

    def _size(self, name: str, counters: list[Series], times: np.ndarray, is_checked: bool) -> np.ndarray:
        """Return a count of replicas, from the user's own query or from kube-state-metrics."""
        if name in self.source.own:
            return self._values(name, times, SHORTEST_WINDOW_S, is_checked)
        # kube-state-metrics has none of a server's own labels, such as `model_name`.
        matchers = [each for each in self.source.matchers if re.match(r"(cluster|namespace)\W", each)]
        pods, found = [each.labels for each in counters] * self.is_vllm, []
        if (
            namespaces := [self.namespace]
            if self.namespace
            else [each["namespace"] for each in pods if "namespace" in each]
        ):
            matchers.append(queries.matches("namespace", map(re.escape, namespaces)))
        for kind, query in queries.WORKLOAD[name].items():
            owners = [owner[1] for each in pods if (owner := _OWNER[kind].fullmatch(each.get("pod", "")))]
            if names := [self.deployment] if self.deployment else owners:
                named = [*matchers, queries.matches(kind, map(re.escape, names))]
                found += self.source.ask(name, query, times, SHORTEST_WINDOW_S, named)
        self.source.require_one_fleet(found * is_checked)
        return summed(found, times)[0]

    def _failed(self, counters: list[Series], ticks: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
        """Return the ticks at which Prometheus failed to scrape each target. A pod that has ended is no target."""
        if not (jobs := {re.escape(each.labels["job"]) for each in counters if "job" in each.labels}):
            return {}
        found = self.source.ask("up", queries.FAILED_SCRAPES, ticks, 0, [queries.matches("job", jobs)])
        return {_target(each): each.times for each in found}

    def _scraped(
        self,
        counters: list[Series],
        stamps: list[Series],
        failed: dict[tuple[str, str], np.ndarray],
        times: np.ndarray,
        ticks: np.ndarray,
    ) -> _Scraped:
        """Add up the processes. vLLM counts a request when it ends, so adding those in progress gives arrivals."""
        gauges = [
            {processes.key_of(each.labels): each for each in self.source.samples(name, times, stamps)[0]}
            for name in ("waiting", "running") * bool(self.is_vllm and counters)
        ]
        by_replica: dict[tuple[str, ...], list[_Scraped]] = {}
        for counter in counters:
            own = [counter, *(gauge.get(processes.key_of(counter.labels)) for gauge in gauges)]
            scrapes, values = _common_samples(own)
            if len(scrapes):
                process = self._process(scrapes, values, np.isin(ticks, failed.get(_target(counter), ())), ticks)
                by_replica.setdefault(processes.replica_of(counter.labels), []).append(process)
        total = np.zeros((len(_Scraped._fields), len(ticks)))
        for rows in map(np.array, by_replica.values()):
            one = _Scraped(*rows.sum(0))
            is_fresh, is_failing = one.fresh > 0, (one.fresh == 0) & (one.failing > 0)
            total += one._replace(fresh=is_fresh, measured=is_fresh & (one.measured == one.fresh), failing=is_failing)
        return _Scraped(*total)

    def _process(self, times: np.ndarray, values: np.ndarray, is_failing: np.ndarray, ticks: np.ndarray) -> _Scraped:
        """Measure one process, whose `values` are its counter and then any gauges, starting with the queue."""
        oldest_s, arrived = ticks - LOOK_BACK * self.stale_s, values.sum(0)
        first = np.searchsorted(times, oldest_s, side="right").clip(max=len(times) - 1)
        last_s = np.append(-np.inf, times)[np.searchsorted(times, ticks, side="right")]
        end_s = np.minimum(ticks - self.delay_s, last_s)  # A step that the samples do not reach yet is moved back.
        edges = np.maximum([end_s - self.source.step_s, end_s], times[first])

        def within_step(rises: np.ndarray) -> np.ndarray:
            return np.diff(np.interp(edges, times, np.append(0, rises.clip(0, 2**32).cumsum())), axis=0)[0]

        is_reset, is_new = np.diff(values[0]) < 0, times[first] > end_s - self.source.step_s
        counted = within_step(np.diff(arrived) * ~is_reset)
        unplaced = within_step(arrived[1:] * is_reset) + arrived[first] * is_new
        queue = np.interp(end_s, times, values[1]) * (times[first] <= end_s) if len(values) > 1 else 0
        is_fresh = last_s > ticks - self.stale_s
        kept = (np.where(is_fresh, each, 0) for each in (counted, unplaced, queue, 1, unplaced == 0))
        return _Scraped._make([*kept, is_failing & (last_s > oldest_s)])


def _common_samples(found: list[Series | None]) -> tuple[np.ndarray, np.ndarray]:
    """Return the times at which every series has a sample that can be true, and their values [series, times]."""
    if len(known := [each for each in found if each is not None]) < len(found):
        return np.empty(0), np.empty(0)
    times = functools.reduce(np.intersect1d, (each.times[each.values >= 0] for each in known))
    return times, np.array([each.values[np.searchsorted(each.times, times)] for each in known])


def _target(series: Series) -> tuple[str, str]:
    return series.labels.get("job", ""), series.labels.get("instance", "")
