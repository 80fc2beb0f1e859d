"""This module reads what a policy sees of a live fleet at each tick of a clock.

A tick's measurements depend only on the samples that were scraped shortly before it. Reading days of ticks after a
restart therefore gives what reading each at its own time gave.
"""

import functools
import re
from typing import Generic, NamedTuple, TypeVar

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
N = TypeVar("N")


class Ticks(NamedTuple, Generic[N]):
    """Each field is one tick's number or an array [ticks], with NaN where it is unknown."""

    # The arrivals in the measured step lie between these two. They differ while replicas are too new to be measured.
    fewest_arrivals: N
    most_arrivals: N
    finished: N  # the requests that ended in that step, which only vLLM's series show
    queue: N  # the requests that waited at the end of the measured step
    running: N  # the requests that ran then, or 0 if they would need a query and the policy does not read them
    replicas: N  # the replicas that are ready or starting at the tick itself
    ready_replicas: N


class _Scraped(NamedTuple):
    """What the samples of some processes show at each tick. Each field is [ticks]."""

    arrivals: np.ndarray  # the arrivals that were counted in the measured step
    unplaced: np.ndarray  # the arrivals before a process's first sample, which may have fallen in that step
    finished: np.ndarray
    queue: np.ndarray
    running: np.ndarray
    fresh: np.ndarray  # the replicas whose last sample is not stale
    measured: np.ndarray  # those of them with no unplaced arrivals
    failing: np.ndarray  # the replicas that were scraped lately, and whose scrapes now fail


class LiveFleet:
    """The measured step of a tick ends `delay_s` before it, as in the simulation."""

    def __init__(self, settings: ServeSettings, step_s: int, delay_s: int, reads_running: bool = True) -> None:
        self.source = source = Source(settings, settings.prometheus, "serve.prometheus", step_s)
        self.delay_s, self.deployment = delay_s, settings.deployment
        self.namespace = settings.namespace or queries.namespace_of(source.matchers)
        self.is_vllm, self.stale_s = "requests" not in source.own, delay_s + source.step_s
        self.has_counted_pods = False  # No series gave the last tick's replicas, so the exporting pods were counted.
        for name in ("replicas", "ready_replicas"):
            if not (self.is_vllm or self.deployment or name in source.own):
                raise GpusimError(f"only vLLM's series name their pods; add serve.deployment, or serve.queries.{name}")
        self._gauges = ("queue", "running")[: 1 + reads_running]
        if missing := [f"serve.queries.{name}" for name in self._gauges if name not in source.queries]:
            raise GpusimError(f"without serve.selector, vLLM's series are not read; add {' and '.join(missing)}")

    def read(self, ticks: np.ndarray, is_checked: bool = False) -> Ticks[np.ndarray]:
        """Read consecutive multiples of the step. With `is_checked`, refuse series that are not those of one fleet."""
        step_s, delay, own = self.source.step_s, self.delay_s // self.source.step_s, self.source.own
        times = np.arange(ticks[0] - LOOK_BACK * self.stale_s, ticks[-1] + 1, step_s)
        # These are the ticks, and the ends and the starts of their measured steps.
        now, then, before = (slice(-len(ticks) - lag, len(times) - lag) for lag in (0, delay, delay + 1))
        counters, stamps = self._counters(times, is_checked)
        replicas, ready = (self._size(name, counters, times, is_checked) for name in queries.WORKLOAD)
        is_counted = np.isnan(ready[now]) | (not self.is_vllm)  # Only the exporters show how many there should be.
        failed = self._failed(counters, ticks) if is_counted.any() else {}
        scraped = self._scraped(counters, stamps, failed, times, ticks)
        exporters = scraped.fresh + scraped.failing
        found = _of_whole_fleet(scraped, *(np.where(is_counted, exporters, ready[at]) for at in (before, then, now)))

        if not queries.is_counter(self.source.queries["requests"]):  # This window's middle is the measured step's.
            rates = self._values("requests", times, self.delay_s + self.stale_s, is_checked)
            found["fewest_arrivals"] = found["most_arrivals"] = rates[now] * step_s
        if not self.is_vllm:
            found |= {"finished": np.full(len(ticks), np.nan), "running": np.zeros(len(ticks))}
        for name in (name for name in self._gauges if name in own or not self.is_vllm):
            level = self._values(name, times, self.stale_s, is_checked)[then]
            found[name] = np.where(np.isnan(level) & (ready[then] * ready[now] == 0), 0, level)  # No replica has it.
        found |= {"ready_replicas": ready[now], "replicas": replicas[now]}
        if self.is_vllm and not self.deployment:
            self.has_counted_pods = "replicas" not in own and bool(np.isnan(replicas[-1]))
            for name in {"ready_replicas", "replicas"} - own.keys():
                found[name] = np.where(np.isnan(found[name]), exporters, found[name])
        return Ticks(**{name: values.round(6) for name, values in found.items()})

    def _counters(self, times: np.ndarray, is_checked: bool) -> tuple[list[Series], list[Series]]:
        if not queries.is_counter(self.source.queries["requests"]):
            return [], []
        counters, stamps = self.source.samples("requests", self.source.queries["requests"], times)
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
        gauges = []
        for name in ("waiting", "running") * bool(self.is_vllm and counters):
            found, _ = self.source.samples("vllm", queries.VLLM[name], times, stamps)
            gauges.append({processes.key_of(each.labels): each for each in found})
        by_replica: dict[tuple[str, ...], list[_Scraped]] = {}
        for counter in counters:
            own = [counter, *(gauge.get(processes.key_of(counter.labels)) for gauge in gauges)]
            scrapes, values = _common_samples(own)
            if len(scrapes):
                process = self._process(scrapes, values, np.isin(ticks, failed.get(_target(counter), ())), ticks)
                by_replica.setdefault(processes.replica_of(counter.labels), []).append(process)
        total = np.zeros((len(_Scraped._fields), len(ticks)))
        for own_processes in by_replica.values():
            one = _Scraped(*np.sum(own_processes, 0))
            is_fresh, is_failing = one.fresh > 0, (one.fresh == 0) & (one.failing > 0)
            total += one._replace(fresh=is_fresh, measured=is_fresh & (one.measured == one.fresh), failing=is_failing)
        return _Scraped(*total)

    def _process(self, times: np.ndarray, values: np.ndarray, is_failing: np.ndarray, ticks: np.ndarray) -> _Scraped:
        """Measure one process, whose `values` are its counter, and for vLLM its waiting and running requests."""
        oldest_s, arrived = ticks - LOOK_BACK * self.stale_s, values.sum(0)
        first = np.searchsorted(times, oldest_s, side="right").clip(max=len(times) - 1)
        last_s = np.append(-np.inf, times)[np.searchsorted(times, ticks, side="right")]
        end_s = np.minimum(ticks - self.delay_s, last_s)  # A step that the samples do not reach yet is moved back.
        edges = np.maximum([end_s - self.source.step_s, end_s], times[first])

        def within_step(rises: np.ndarray) -> np.ndarray:
            return np.diff(np.interp(edges, times, np.append(0, rises.clip(0, 2**32).cumsum())), axis=0)[0]

        is_reset, is_new = np.diff(values[0]) < 0, times[first] > end_s - self.source.step_s
        counted, finished = within_step(np.diff(arrived) * ~is_reset), within_step(np.diff(values[0]))
        unplaced = within_step(arrived[1:] * is_reset) + arrived[first] * is_new
        levels = [np.interp(end_s, times, each) * (times[first] <= end_s) for each in values[1:]] or [0, 0]
        is_fresh = last_s > ticks - self.stale_s
        kept = (np.where(is_fresh, each, 0) for each in (counted, unplaced, finished, *levels, 1, unplaced == 0))
        return _Scraped._make([*kept, is_failing & (last_s > oldest_s)])


def _of_whole_fleet(scraped: _Scraped, before: np.ndarray, then: np.ndarray, now: np.ndarray) -> dict[str, np.ndarray]:
    """Give unmeasured replicas their share of the load. The counts of ready ones lag, and so give only bounds."""
    fewest = np.fmax(scraped.fresh, np.minimum(then, now))
    most = np.fmax.reduce([scraped.fresh, before, then, now])
    known = np.where((scraped.measured > 0) & (scraped.measured >= LEAST_COVERAGE * fewest), 1, np.nan)
    factor = known * fewest / scraped.fresh.clip(1)
    return {
        "fewest_arrivals": scraped.arrivals * factor,
        "most_arrivals": (scraped.arrivals + scraped.unplaced) * known * most / scraped.measured.clip(1),
        "finished": scraped.finished * factor,
        "queue": scraped.queue * known,  # A replica that is too new to be scraped has no queue yet.
        "running": scraped.running * factor,
    }


def _common_samples(found: list[Series | None]) -> tuple[np.ndarray, np.ndarray]:
    """Return the times at which every series has a sample that can be true, and their values [series, times]."""
    if len(known := [each for each in found if each is not None]) < len(found):
        return np.empty(0), np.empty(0)
    times = functools.reduce(np.intersect1d, (each.times[each.values >= 0] for each in known))
    return times, np.array([each.values[np.searchsorted(each.times, times)] for each in known])


def _target(series: Series) -> tuple[str, str]:
    return series.labels.get("job", ""), series.labels.get("instance", "")
