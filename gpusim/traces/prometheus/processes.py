"""This module adds up the counters of a fleet's processes, through resets, churn and missed scrapes.

PromQL's `sum(rate(...))` reads a pod that was not scraped as a pod without load. Each process's own samples show the
difference, since its counter goes on where it was.
"""

from typing import NamedTuple

import numpy as np

from gpusim.traces.prometheus.client import Labels, Series

LONG = 2.5  # An interval between samples is a gap if it is this many times as long as usual.


class Totals(NamedTuple):
    counts: np.ndarray  # [steps] the counters' increase
    is_seen: np.ndarray  # [steps] whether any process was being scraped


def at_scrape_times(values: list[Series], stamps: list[Series], step_s: int) -> list[Series]:
    """Move each step's last sample to the time of its scrape. A step in which a process ended has no such time."""
    known, moved = {key_of(each.labels): each for each in stamps}, []
    for each in values:
        times = each.times - step_s / 2
        if (own := known.get(key_of(each.labels))) is not None:
            scraped = own.values[np.searchsorted(own.times, each.times).clip(max=len(own.times) - 1)]
            times = np.where((each.times - step_s <= scraped) & (scraped <= each.times), scraped, times)
        is_new = np.append(True, np.diff(times) > 0)
        moved.append(Series(each.labels, times[is_new], each.values[is_new]))
    return moved


def increases(counters: list[Series], edges: np.ndarray) -> Totals:
    """Return the sum of the counters' increases between the edges."""
    step_s, counts, is_seen = float(edges[1] - edges[0]), np.zeros(len(edges) - 1), np.zeros(len(edges), bool)
    for counter in counters:
        times, total = _without_resets(counter, step_s)
        span = slice(max(0, np.searchsorted(edges, times[0]) - 1), np.searchsorted(edges, times[-1]) + 1)
        counts[span.start : span.stop - 1] += np.diff(np.interp(edges[span], times, total))
        is_seen |= is_scraped(counter, edges, step_s)
    return Totals(counts, is_seen[1:] & is_seen[:-1])


def is_scraped(process: Series, times: np.ndarray, step_s: float) -> np.ndarray:
    """Return whether each time lies between two of the process's samples, with no gap between them."""
    return _within(process.times, ~_is_long(process.times, step_s), times)


def replicas(counters: list[Series], times: np.ndarray, step_s: int) -> np.ndarray:
    """Count the replicas that serve at each time. One that was not scraped served on, unless its counter fell."""
    serving: dict[tuple[str, ...], list[Series]] = {}
    for counter in counters:
        serving.setdefault(replica_of(counter.labels), []).append(counter)
    total = np.zeros(len(times))
    for own in serving.values():
        stays = [~_is_long(each.times, step_s) | (np.diff(each.values) >= 0) for each in own]
        total += np.any([_within(each.times, mask, times) for each, mask in zip(own, stays, strict=True)], 0)
    return total


def levels(gauges: list[Series], times: np.ndarray) -> np.ndarray:
    """Return the sum of the gauges. A process keeps its last value, since the requests that it lost did arrive."""
    return sum((np.interp(times, each.times, each.values, left=0) for each in gauges), np.zeros(len(times)))


def replica_of(labels: Labels) -> tuple[str, ...]:
    """Return what tells one replica from another. A replica may run several engines."""
    return labels.get("cluster", ""), labels.get("namespace", ""), labels.get("pod") or labels.get("instance", "")


def key_of(labels: Labels) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(labels.items()))


def _without_resets(counter: Series, step_s: float) -> tuple[np.ndarray, np.ndarray]:
    """Return times, and the total that has been counted by then.

    A process starts from 0 in the step before its first sample. A first value that is far above the next increases is
    that of an older process whose labels changed, so that step takes the next increases' rate.
    """
    times, values = counter.times, counter.values
    rises, firsts = np.diff(values, prepend=0), np.flatnonzero(np.diff(values, prepend=np.inf) < 0)
    starts = np.maximum(times[firsts] - step_s, np.append(-np.inf, times)[firsts])
    for first, start, end in zip(firsts, starts, np.append(firsts[1:], len(times)), strict=True):
        last = min(first + 5, end - 1)
        usual = (values[last] - values[first]) / max(times[last] - times[first], step_s) * (times[first] - start)
        rises[first] = values[first] if values[first] <= 3 * usual + 20 else usual
    return np.insert(times, firsts, starts), np.insert(rises, firsts, 0).cumsum()


def _is_long(times: np.ndarray, step_s: float) -> np.ndarray:
    intervals = np.diff(times)
    usual = np.median(intervals) if len(intervals) >= 5 else step_s
    return intervals > LONG * max(step_s, min(usual, 300))  # Prometheus itself forgets a series after five minutes.


def _within(samples: np.ndarray, is_chosen: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return whether each time lies in one of the chosen intervals between the samples."""
    return np.r_[False, is_chosen, False][np.searchsorted(samples, times, side="right")]
