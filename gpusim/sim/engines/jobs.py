"""Jobs that hold whole GPUs, and start in strict order once all of them are free."""

from typing import Any

import numpy as np

from gpusim.sim.engines import Link
from gpusim.sim.engines.common import compiled, hand_over, pop, push, with_room
from gpusim.workloads.requests import RequestBatch


class JobEngine:
    latencies: tuple[str, ...] = ("wait",)

    def __init__(self) -> None:
        self._ends, self._sizes = np.empty(0), np.empty(0, np.int64)  # a heap of the running jobs
        self._running = 0

    def run(self, requests: RequestBatch, latencies: np.ndarray, steps: range, link: Link, control: Any) -> int:
        waits = latencies[0]
        self._ends, self._sizes = (with_room(heap, self._running, len(waits)) for heap in (self._ends, self._sizes))
        heap = (self._ends, self._sizes, self._running)
        head, self._running = _run(*heap, *requests[:3], waits, steps.start, steps.stop, link, control)
        return int(head)


@compiled
def _run(
    ends: np.ndarray,
    sizes: np.ndarray,
    running: int,
    times: np.ndarray,
    durations: np.ndarray,
    gpus: np.ndarray,
    waits: np.ndarray,
    first: int,
    stop: int,
    link: Link,
    control: Any,
) -> tuple[int, int]:
    head, tail, wanted, busy = 0, 0, 0, 0
    for index in range(running):
        busy += sizes[index]
    while tail < len(times) and times[tail] < first:
        tail, wanted = tail + 1, wanted + gpus[tail]
    for step in range(first, stop):
        ready, requested, before = link.reply[0], link.reply[1], tail
        now, end = float(step), step + 1.0 if step + 1 < len(link.busy) else 1e300
        while tail < len(times) and times[tail] < end:
            tail, wanted = tail + 1, wanted + gpus[tail]
        mean_busy = draining = 0.0
        while now < end:
            while head < tail and times[head] <= now and busy + gpus[head] <= ready:
                push(ends, sizes, running, now + durations[head], gpus[head])
                running, busy, wanted = running + 1, busy + gpus[head], wanted - gpus[head]
                waits[head], head = now - times[head], head + 1
            until = min(end, ends[0]) if running else end
            until = min(until, times[head]) if head < tail and times[head] > now else until
            mean_busy, draining = mean_busy + busy * (until - now), draining + max(0, busy - requested) * (until - now)
            now = until
            while running and ends[0] <= now:
                busy, running = busy - pop(ends, sizes, running), running - 1
        report = (float(tail - before), float(tail - head), float(wanted), float(busy), draining)
        if hand_over(link, control, step, report, mean_busy):
            break
    return head, running
