"""Jobs that hold whole GPUs, and start in strict order once all of them are free.

When GPUs are lost, the newest jobs give way. They start again from their beginning, ahead of the queue.
"""

from typing import Any, NamedTuple

import numpy as np

from gpusim.sim.engines import READY, REQUESTED, USABLE, Link
from gpusim.sim.engines.common import compiled, hand_over, pop, push
from gpusim.workloads.requests import RequestBatch

RUNNING, STOPPED, FREE_PLACES, STARTED = range(4)  # in `_Jobs.counts`


class _Jobs(NamedTuple):
    """Each job that has started and not ended has a place in the last three arrays. There are no more than GPUs."""

    counts: np.ndarray
    ends: np.ndarray  # a heap, with the places of those that run
    running: np.ndarray
    stopped: np.ndarray  # a stack of places, with the oldest job on top
    free: np.ndarray  # a stack of places
    numbers: np.ndarray  # in order of first start
    gpus: np.ndarray
    durations: np.ndarray


class JobEngine:
    latencies: tuple[str, ...] = ("wait",)

    def __init__(self, max_gpus: int) -> None:
        size, counts = max_gpus + 1, np.array([0, 0, max_gpus + 1, 0])
        running, stopped, free, numbers, gpus = (np.arange(size) for _ in range(5))
        self._jobs = _Jobs(counts, np.empty(size), running, stopped, free, numbers, gpus, np.empty(size))

    def run(self, requests: RequestBatch, latencies: np.ndarray, steps: range, link: Link, control: Any) -> int:
        return int(_run(self._jobs, *requests[:3], latencies[0], steps.start, steps.stop, link, control))


@compiled
def _run(
    jobs: _Jobs,
    times: np.ndarray,
    durations: np.ndarray,
    gpus: np.ndarray,
    waits: np.ndarray,
    first: int,
    stop: int,
    link: Link,
    control: Any,
) -> int:
    counts, ends, head, tail = jobs.counts, jobs.ends, 0, 0
    busy, wanted = _gpus_of(jobs, jobs.running, counts[RUNNING]), 0
    while tail < len(times) and times[tail] < first:
        tail, wanted = tail + 1, wanted + gpus[tail]
    for step in range(first, stop):
        ready, requested, before = link.reply[READY], link.reply[REQUESTED], tail
        now, end = float(step), step + 1.0 if step + 1 < len(link.busy) else 1e300
        while busy > link.reply[USABLE]:
            busy -= _stop_newest(jobs)
        while tail < len(times) and times[tail] < end:
            tail, wanted = tail + 1, wanted + gpus[tail]
        mean_busy = draining = 0.0
        while now < end:
            while counts[STOPPED] and busy + jobs.gpus[jobs.stopped[counts[STOPPED] - 1]] <= ready:
                counts[STOPPED] -= 1
                busy += _start(jobs, jobs.stopped[counts[STOPPED]], now)
            while not counts[STOPPED] and head < tail and times[head] <= now and busy + gpus[head] <= ready:
                counts[FREE_PLACES], counts[STARTED] = counts[FREE_PLACES] - 1, counts[STARTED] + 1
                place = jobs.free[counts[FREE_PLACES]]
                jobs.numbers[place], jobs.gpus[place], jobs.durations[place] = (
                    counts[STARTED],
                    gpus[head],
                    durations[head],
                )
                busy, wanted = busy + _start(jobs, place, now), wanted - gpus[head]
                waits[head], head = now - times[head], head + 1
            until = min(end, ends[0]) if counts[RUNNING] else end
            until = min(until, times[head]) if head < tail and times[head] > now else until
            mean_busy, draining = mean_busy + busy * (until - now), draining + max(0, busy - requested) * (until - now)
            now = until
            while counts[RUNNING] and ends[0] <= now:
                jobs.free[counts[FREE_PLACES]] = place = pop(ends, jobs.running, counts[RUNNING])
                counts[RUNNING], counts[FREE_PLACES] = counts[RUNNING] - 1, counts[FREE_PLACES] + 1
                busy -= jobs.gpus[place]
        queue, waiting = tail - head + counts[STOPPED], wanted + _gpus_of(jobs, jobs.stopped, counts[STOPPED])
        report = (float(tail - before), float(queue), float(waiting), float(busy), draining)
        if hand_over(link, control, step, report, mean_busy):
            break
    return head


@compiled
def _start(jobs: _Jobs, place: int, now: float) -> int:
    push(jobs.ends, jobs.running, jobs.counts[RUNNING], now + jobs.durations[place], place)
    jobs.counts[RUNNING] += 1
    return int(jobs.gpus[place])


@compiled
def _stop_newest(jobs: _Jobs) -> int:
    counts, at = jobs.counts, 0
    for index in range(counts[RUNNING]):
        at = index if jobs.numbers[jobs.running[index]] > jobs.numbers[jobs.running[at]] else at
    push(jobs.ends, jobs.running, at, -np.inf, jobs.running[at])  # to the top of the heap
    jobs.stopped[counts[STOPPED]] = place = pop(jobs.ends, jobs.running, counts[RUNNING])
    counts[RUNNING], counts[STOPPED] = counts[RUNNING] - 1, counts[STOPPED] + 1
    return int(jobs.gpus[place])


@compiled
def _gpus_of(jobs: _Jobs, places: np.ndarray, count: int) -> int:
    total = 0
    for place in places[:count]:
        total += jobs.gpus[place]
    return total
