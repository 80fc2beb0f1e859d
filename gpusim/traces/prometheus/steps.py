"""This module reads what a fleet did in each step: its arrivals, tokens, replicas, queue and latency."""

from typing import NamedTuple

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.common.progress import Advance
from gpusim.traces.prometheus import processes, queries
from gpusim.traces.prometheus.client import Series
from gpusim.traces.prometheus.pods import Pods
from gpusim.traces.prometheus.source import FEWEST_STEPS, SHORTEST_WINDOW_S, Days, iso

MOST_GAPS = 0.15  # If a larger share of the time has no data, the fleet may have been scaled to zero.


class Steps(NamedTuple):
    times: np.ndarray  # [steps] the Unix time at which each step begins
    columns: dict[str, np.ndarray]  # [steps] each quantity that was found, by its query's name, with NaN in a gap
    servers: list[Series]  # vLLM's request counters


def read_steps(source: Days, advance: Advance) -> Steps:
    """Read the steps from the first to the last one whose load is known."""
    edges, is_vllm = source.edges, "requests" not in source.own
    source.require_one_fleet_at_end()
    servers, stamps = (
        source.all_samples("requests" if is_vllm else "running") if "running" in source.queries else ([], [])
    )
    advance(0.3)
    if is_vllm:
        counts, is_seen = processes.increases(servers, edges)
        requests = _arrivals(source, counts, stamps) if servers else counts
        is_known = requests > 0 if source.settings.gaps == "zero" else False
        requests[~(is_known | _known(source, servers, is_seen))] = np.nan
    else:
        requests = _counts(source, "requests", None)
    known = np.flatnonzero(~np.isnan(requests))
    if len(known) < FEWEST_STEPS or not np.nansum(requests):
        raise GpusimError(_why_nothing(source, len(known)))
    columns = {"requests": requests}
    for name in (name for name in ("tokens_in", "tokens_out") if name in source.queries):
        advance(0.2)
        columns[name] = _counts(source, name, None if name in source.own else stamps)
    if "replicas" in source.own:
        columns["replicas"] = source.values("replicas", edges[:-1], adds_up=True)
    elif servers:
        columns["replicas"] = processes.replicas(servers, edges[:-1], source.step_s)
    columns["queue"] = source.values("queue", edges[:-1], adds_up=True)
    columns["latency_s"] = source.values("latency_s", edges[1:])
    span = slice(known[0], known[-1] + 1)
    is_gap = np.isnan(requests[span])
    if source.settings.gaps is None and is_gap.mean() > MOST_GAPS:
        raise GpusimError(
            f"{is_gap.mean():.0%} of the time has no data, first at {iso(edges[span][is_gap.argmax()])}; add "
            "pull.gaps=zero if the fleet was scaled to zero, or pull.gaps=interpolate if the monitoring was down"
        )
    columns = {name: values[span] for name, values in columns.items() if not np.isnan(values[span]).all()}
    for values in columns.values():
        values[is_gap] = np.nan_to_num(values[is_gap]) if source.settings.gaps == "zero" else np.nan
    return Steps(edges[span], {name: each for name, each in columns.items() if not np.isnan(each).all()}, servers)


def _arrivals(source: Days, finished: np.ndarray, stamps: list[Series]) -> np.ndarray:
    """vLLM counts a request when it ends, which hides a peak that queued. Adding those in progress gives arrivals."""
    gauges = [each for name in ("running", "waiting") for each in source.all_samples(name, stamps)[0]]
    return np.diff(np.maximum.accumulate(np.append(0, finished.cumsum()) + processes.levels(gauges, source.edges)))


def _known(source: Days, servers: list[Series], is_seen: np.ndarray) -> np.ndarray:
    """Return the steps whose load is known. With no pod scraped, it is known only if no pod was there to scrape."""
    is_unknown = _widened(~is_seen, 1)  # Beside a gap, only some of the pods have been scraped.
    if is_unknown.any():
        lag = SHORTEST_WINDOW_S // source.step_s  # A pod stays in the query's window for this many steps.
        is_unknown &= ~_widened(Pods(source, servers).are_absent(source.edges[1:]), 2 + lag)
    return ~is_unknown


def _widened(mask: np.ndarray, steps: int) -> np.ndarray:
    return np.convolve(mask, np.ones(2 * steps + 1))[steps:-steps] > 0


def _counts(source: Days, name: str, stamps: list[Series] | None) -> np.ndarray:
    """Return the count in each step, from a bare counter or from a query of rates."""
    if queries.is_counter(source.queries[name]):
        counters, _ = source.all_samples(name, stamps)
        counts, is_seen = processes.increases(counters, source.edges)
        is_known = ~_widened(~is_seen, 1) if name in source.own else np.full(len(counts), bool(counters))
        is_known |= (counts > 0) & (source.settings.gaps == "zero")
        return np.where(is_known, counts, np.nan)
    rates = source.values(name, source.edges[1:], adds_up=True)
    changes = np.diff(rates[~np.isnan(rates)])
    if "rate" not in source.queries[name] and (changes > 0).sum() > max(10, 20 * (changes < 0).sum()):
        raise GpusimError(f"pull.queries.{name} only rises, like a counter; give the counter's bare name, or its rate")
    return rates * source.step_s


def _why_nothing(source: Days, known: int) -> str:
    span = f"from {iso(source.edges[0])} to {iso(source.edges[-1])}"
    if known >= FEWEST_STEPS:
        return f"the fleet had no request {span}; check pull.selector, pull.days and pull.end"
    if known:
        return f"only {known} steps {span} have data; wait for more, or lower pull.step_s"
    if "requests" in source.own:
        return f"pull.queries.requests gives nothing {span}; try it in Prometheus"
    metric = queries.filled(source.queries["requests"], source.matchers, 0)
    return f"there is no {metric!r} {span}; check pull.selector, or add pull.queries.requests for another server"
