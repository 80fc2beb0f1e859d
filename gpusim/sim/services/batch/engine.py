"""The engine of long jobs, which hold whole GPUs and start in strict order once all of them are free.

When GPUs are lost, the newest jobs give way. They start again from their beginning, ahead of the queue. A job's
wait lasts until its last start.
"""

from typing import Any, NamedTuple

import numpy as np

from gpusim.sim.engines import NOT_STARTED, READY, REQUESTED, USABLE, Link
from gpusim.sim.engines.common import compiled, compiled_entry, hand_over, pop, push
from gpusim.workloads.requests import RequestBatch

RUNNING, STOPPED, FREE_PLACES, STARTED = range(4)  # These index `_Jobs.counts`.


class _Jobs(NamedTuple):
    """Each job that has started and not ended has a place in the last three arrays. There are no more than GPUs."""

    counts: np.ndarray
    ends: np.ndarray  # a heap of the times at which the running jobs end
    running: np.ndarray  # the place of each job in that heap
    stopped: np.ndarray  # a stack of the stopped jobs' places, with the oldest job on top
    free: np.ndarray  # a stack of unused places
    rows: np.ndarray  # each job's row in the batch of requests, which gives the order of first starts
    gpus: np.ndarray
    durations: np.ndarray


class JobEngine:
    latencies: tuple[str, ...] = ("wait",)

    def __init__(self, max_gpus: int) -> None:
        size, counts = max_gpus + 1, np.array([0, 0, max_gpus + 1, 0])
        running, stopped, free, rows, gpus = (np.arange(size) for _ in range(5))
        self._jobs = _Jobs(counts, np.empty(size), running, stopped, free, rows, gpus, np.empty(size))

    def run(self, requests: RequestBatch, latencies: np.ndarray, steps: range, link: Link, control: Any) -> int:
        jobs = self._jobs
        _run(jobs, *requests[:3], latencies[0], steps.start, steps.stop, link, control)
        # A job that has not ended may still be stopped, so it stays in the next batch.
        unfinished = np.append(jobs.running[: jobs.counts[RUNNING]], jobs.stopped[: jobs.counts[STOPPED]])
        done = int(jobs.rows[unfinished].min(initial=jobs.counts[STARTED]))
        jobs.rows[:] -= done
        jobs.counts[STARTED] -= done
        return done


@compiled_entry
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
) -> None:
    counts, ends, head, tail = jobs.counts, jobs.ends, jobs.counts[STARTED], jobs.counts[STARTED]
    busy, wanted = _gpus_of(jobs, jobs.running, counts[RUNNING]), 0
    while tail < len(times) and times[tail] < first:
        tail, wanted = tail + 1, wanted + gpus[tail]
    for step in range(first, stop):
        ready, requested, before = link.reply[READY], link.reply[REQUESTED], tail
        now, end = float(step), step + 1.0 if step + 1 < len(link.busy) else 1e300
        lost_work = 0.0
        while busy > link.reply[USABLE]:
            place = _stop_newest(jobs)
            row, busy = jobs.rows[place], busy - jobs.gpus[place]
            lost_work, waits[row] = lost_work + gpus[row] * (now - times[row] - waits[row]), NOT_STARTED
        while tail < len(times) and times[tail] < end:
            tail, wanted = tail + 1, wanted + gpus[tail]
        mean_busy = draining = 0.0
        while now < end:
            while counts[STOPPED] and busy + jobs.gpus[jobs.stopped[counts[STOPPED] - 1]] <= ready:
                counts[STOPPED] -= 1
                place = jobs.stopped[counts[STOPPED]]
                busy += _start(jobs, place, now)
                waits[jobs.rows[place]] = now - times[jobs.rows[place]]
            while not counts[STOPPED] and head < tail and times[head] <= now and busy + gpus[head] <= ready:
                counts[FREE_PLACES], counts[STARTED] = counts[FREE_PLACES] - 1, counts[STARTED] + 1
                place = jobs.free[counts[FREE_PLACES]]
                jobs.rows[place], jobs.gpus[place], jobs.durations[place] = head, gpus[head], durations[head]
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
        if hand_over(link, control, step, report, mean_busy - lost_work):
            break


@compiled
def _start(jobs: _Jobs, place: int, now: float) -> int:
    push(jobs.ends, jobs.running, jobs.counts[RUNNING], now + jobs.durations[place], place)
    jobs.counts[RUNNING] += 1
    return int(jobs.gpus[place])


@compiled
def _stop_newest(jobs: _Jobs) -> int:
    """Stop the newest running job, and return its place."""
    counts, at = jobs.counts, 0
    for index in range(counts[RUNNING]):
        at = index if jobs.rows[jobs.running[index]] > jobs.rows[jobs.running[at]] else at
    push(jobs.ends, jobs.running, at, -np.inf, jobs.running[at])  # This moves the job to the top of the heap.
    jobs.stopped[counts[STOPPED]] = place = pop(jobs.ends, jobs.running, counts[RUNNING])
    counts[RUNNING], counts[STOPPED] = counts[RUNNING] - 1, counts[STOPPED] + 1
    return int(place)


@compiled
def _gpus_of(jobs: _Jobs, places: np.ndarray, count: int) -> int:
    total = 0
    for place in places[:count]:
        total += jobs.gpus[place]
    return total
