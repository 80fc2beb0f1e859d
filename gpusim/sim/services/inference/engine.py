"""The engine of short requests. Each holds one slot, and waits in order in the fleet's queue or in a replica's own.

A slot is only the time at which it is next free, so a request's start is known as soon as it has a queue. Scaling down
releases the least busy replica, which is billed until its last request ends. The requests of a lost replica start
again, ahead of the queue, and their waits last until the last start.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusim.runtime.memory import require_memory
from gpusim.sim.engines import DROPPED, LOST, Link
from gpusim.sim.engines.common import change, close, compiled, hand_over, new_level, pop, push, sift_down, with_room
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.services.inference.model import Fluid
from gpusim.sim.services.inference.restarts import (
    CARRIED,
    CUT_OFF,
    Restarts,
    cut_off,
    forget_ended,
    new_restarts,
    remember,
    start_again,
)
from gpusim.workloads.requests import RequestBatch

READY, ADMITTED, OUTSTANDING, QUEUED = range(4)  # These index `_Fleet.counts`.


class _Fleet(NamedTuple):
    slots: int
    queue_limit: float
    counts: np.ndarray  # int64 ready replicas, and the requests admitted, held by those replicas, and queued on them
    started: np.ndarray  # a level (see `new_level`) of the requests that have started
    finished: np.ndarray  # a level of the requests that have ended
    draining: np.ndarray  # a level of the released replicas that still run requests
    restarts: Restarts


class RequestEngine:
    latencies: tuple[str, ...] = ("wait",)

    def __init__(self, model: Model, params: Params[float], routing: str, steps: int, rng: np.random.Generator) -> None:
        assert isinstance(model.service, Fluid)
        queue_limit, usable = model.service.queue_limit, model.service.slots * params.capacity
        slots, most = math.ceil(usable - 1e-9), model.supply.max_gpus
        fix = "lower env.max_gpus or env.slots_per_gpu"
        require_memory(8 * slots * most, torch.device("cpu"), "simulating every slot", fix)
        self._slowdown = slots / usable  # Slots are whole, so the rest of a loss of capacity slows the requests.
        limit = math.inf if queue_limit is None else float(queue_limit)
        levels = new_level(steps), new_level(steps), new_level(steps)
        self._fleet = _Fleet(slots, limit, np.zeros(4, np.int64), *levels, new_restarts(model.supply.can_lose_gpus))
        self._routing, self._rng = routing, rng
        self._free_at = np.empty(most * slots + 1) if routing == "shared" else np.empty((most, slots + 1))
        self._held = np.zeros(most, np.int64)  # requests on each replica, running or queued
        self._ends, self._owners = np.empty(0), np.empty(0, np.int64)  # a heap of the held requests

    def run(self, requests: RequestBatch, latencies: np.ndarray, steps: range, link: Link, control: Any) -> int:
        restarts = self._fleet.restarts.for_batch(requests.times, latencies[0])
        self._fleet, carried = self._fleet._replace(restarts=restarts), int(restarts.counts[CARRIED])
        durations = requests.durations if self._slowdown == 1 else requests.durations * self._slowdown
        times, durations, waits = (each[carried:] for each in (requests.times, durations, latencies[0]))
        work = (times, durations, waits, steps.start, steps.stop, link, control, self._rng)
        if self._routing == "shared":
            started = _run_shared(self._fleet, self._free_at, *work)
        else:
            size, more = int(self._fleet.counts[OUTSTANDING]), len(waits) + int(restarts.counts[CUT_OFF])
            self._ends, self._owners = (with_room(heap, size, more) for heap in (self._ends, self._owners))
            replicas = _Replicas(self._free_at, self._held, self._ends, self._owners, self._routing == "random")
            started = _run_routed(self._fleet, replicas, *work)
        return restarts.settled(carried + started, float(steps.stop))


@compiled
def _report(fleet: _Fleet, link: Link, control: Any, step: int, arrived: int) -> bool:
    (started, mean_started), mean_finished = close(fleet.started, step), close(fleet.finished, step)[1]
    queue, busy = fleet.counts[ADMITTED] - started, mean_started - mean_finished
    busy = busy if busy > 1e-6 else 0.0
    work, fleet.restarts.lost_work[0] = busy - fleet.restarts.lost_work[0], 0.0
    return hand_over(link, control, step, (float(arrived), queue, queue, busy, close(fleet.draining, step)[1]), work)


@compiled
def _carried_over(times: np.ndarray, waits: np.ndarray, first: int) -> tuple[int, int]:
    """Return how many requests arrived before step `first`, and how many of those were not dropped."""
    arrived, admitted = 0, 0
    while arrived < len(times) and times[arrived] < first:
        arrived, admitted = arrived + 1, admitted + int(waits[arrived] != DROPPED)
    return arrived, admitted


@compiled
def _run_shared(
    fleet: _Fleet,
    free_at: np.ndarray,
    times: np.ndarray,
    durations: np.ndarray,
    waits: np.ndarray,
    first: int,
    stop: int,
    link: Link,
    control: Any,
    rng: np.random.Generator,
) -> int:
    head, started, finished, restarts = 0, fleet.started, fleet.finished, fleet.restarts
    tail, queued = _carried_over(times, waits, first)
    for step in range(first, stop):
        if step == 0 or link.reply[LOST] or link.reply[0] != fleet.counts[READY]:
            _resize_shared(fleet, free_at, int(link.reply[0]), int(link.reply[LOST]), float(step), rng)
        size, before, dropped = fleet.counts[READY] * fleet.slots, tail, 0
        end = step + 1.0 if step + 1 < len(link.busy) else 1e300
        while True:
            arrives = tail < len(times) and times[tail] < end
            now = times[tail] if arrives else end
            while restarts.counts[CUT_OFF] and free_at[0] <= now and free_at[0] < end:
                _start_again(fleet, free_at, size, float(step))
            while head < tail and free_at[0] <= now and free_at[0] < end:
                if waits[head] != DROPPED:
                    start = max(times[head], free_at[0])
                    sift_down(free_at, size, 0, start + durations[head])
                    change(started, start, 1.0)
                    change(finished, start + durations[head], 1.0)
                    waits[head], queued = start - times[head], queued - 1
                    if restarts.is_needed:
                        remember(restarts, start, durations[head], head)
                head += 1
            if not arrives:
                break
            if queued >= fleet.queue_limit and free_at[0] > now:
                waits[tail], dropped = DROPPED, dropped + 1
            else:
                queued += 1
            tail += 1
        fleet.counts[ADMITTED] += tail - before - dropped
        if _report(fleet, link, control, step, tail - before):
            break
    return head


@compiled
def _start_again(fleet: _Fleet, free_at: np.ndarray, slots: int, now: float) -> float:
    """Give the next request that was cut off the first of these slots to come free. Return when it ends."""
    start = max(now, free_at[0])
    end = start_again(fleet.restarts, start)
    sift_down(free_at, slots, 0, end)
    change(fleet.started, start, 1.0)
    change(fleet.finished, end, 1.0)
    return float(end)


@compiled
def _resize_shared(
    fleet: _Fleet, free_at: np.ndarray, ready: int, lost: int, now: float, rng: np.random.Generator
) -> None:
    """Resize a fleet with one queue. Running requests are spread evenly, so a released replica holds a random few."""
    running = 0
    for index in range(fleet.counts[READY] * fleet.slots):
        if free_at[index] > now:
            free_at[running], running = free_at[index], running + 1
    kept = max(0, fleet.counts[READY] - lost)
    if lost:
        forget_ended(fleet.restarts, now)
        for _ in range(round(running * (1 - kept / max(1, fleet.counts[READY])))):
            index, running = int(rng.random() * running), running - 1
            fleet.counts[ADMITTED] += cut_off(fleet.restarts, free_at[index], now, fleet.started, fleet.finished)
            free_at[index] = free_at[running]
    for replicas in range(kept, ready, -1):
        last_end = now
        for _ in range(running // replicas):
            index, running = int(rng.random() * running), running - 1
            last_end, free_at[index] = max(last_end, free_at[index]), free_at[running]
        change(fleet.draining, now, 1.0)
        change(fleet.draining, last_end, -1.0)
    size, fleet.counts[READY] = ready * fleet.slots, ready
    free_at[running:size], free_at[size] = now, np.inf
    for index in range(size // 2 - 1, -1, -1):
        sift_down(free_at, size, index, free_at[index])


class _Replicas(NamedTuple):
    free_at: np.ndarray  # [replicas, slots + 1] a heap of each replica's slots, with the ready replicas first
    held: np.ndarray  # [replicas] requests that run or are queued on each
    ends: np.ndarray  # a heap of the times at which those requests end
    owners: np.ndarray  # the replica of each request in that heap, or -1 if it has been released
    is_random: bool


@compiled
def _run_routed(
    fleet: _Fleet,
    replicas: _Replicas,
    times: np.ndarray,
    durations: np.ndarray,
    waits: np.ndarray,
    first: int,
    stop: int,
    link: Link,
    control: Any,
    rng: np.random.Generator,
) -> int:
    """Run steps with a queue on each replica. A request waits at the router only while no replica is ready."""
    (free_at, held, ends, owners, is_random), counts, slots = replicas, fleet.counts, fleet.slots
    head, started, finished, restarts = 0, fleet.started, fleet.finished, fleet.restarts
    tail, unrouted = _carried_over(times, waits, first)
    for step in range(first, stop):
        _retire(counts, slots, held, ends, owners, float(step))
        if link.reply[LOST]:
            _lose_routed(fleet, replicas, int(link.reply[LOST]), float(step))
        if link.reply[0] != counts[READY]:
            _resize_routed(fleet, replicas, int(link.reply[0]), float(step))
        ready, before = counts[READY], tail
        while ready and restarts.counts[CUT_OFF]:
            chosen = int(rng.random() * ready) if is_random else _least_busy(held, ready)
            _hold(fleet, replicas, chosen, _start_again(fleet, free_at[chosen], slots, float(step)))
        while tail < len(times) and times[tail] < step + 1:
            if ready == 0 and unrouted >= fleet.queue_limit:
                waits[tail] = DROPPED
            else:
                unrouted, counts[ADMITTED] = unrouted + 1, counts[ADMITTED] + 1
            tail += 1
        while ready and head < tail:
            if waits[head] != DROPPED:
                now, unrouted = max(times[head], float(step)), unrouted - 1
                _retire(counts, slots, held, ends, owners, now)
                chosen = int(rng.random() * ready) if is_random else _least_busy(held, ready)
                if held[chosen] >= slots and counts[QUEUED] >= fleet.queue_limit:
                    waits[head], counts[ADMITTED] = DROPPED, counts[ADMITTED] - 1
                else:
                    start = max(now, free_at[chosen, 0])
                    sift_down(free_at[chosen], slots, 0, start + durations[head])
                    change(started, start, 1.0)
                    change(finished, start + durations[head], 1.0)
                    _hold(fleet, replicas, chosen, start + durations[head])
                    if restarts.is_needed:
                        remember(restarts, start, durations[head], head)
                    waits[head] = start - times[head]
            head += 1
        if _report(fleet, link, control, step, tail - before):
            break
    return head


@compiled
def _hold(fleet: _Fleet, replicas: _Replicas, chosen: int, end: float) -> None:
    push(replicas.ends, replicas.owners, fleet.counts[OUTSTANDING], end, chosen)
    fleet.counts[OUTSTANDING] += 1
    fleet.counts[QUEUED] += replicas.held[chosen] >= fleet.slots
    replicas.held[chosen] += 1


@compiled
def _lose_routed(fleet: _Fleet, replicas: _Replicas, lost: int, now: float) -> None:
    """Take away the last `lost` ready replicas, and build the heap again from the requests of the others."""
    counts, ends, owners, size = fleet.counts, replicas.ends, replicas.owners, 0
    kept = max(0, counts[READY] - lost)
    forget_ended(fleet.restarts, now)
    for index in range(counts[OUTSTANDING]):
        if owners[index] >= kept:
            counts[ADMITTED] += cut_off(fleet.restarts, ends[index], now, fleet.started, fleet.finished)
        else:
            push(ends, owners, size, ends[index], owners[index])
            size += 1
    for index in range(kept, counts[READY]):
        counts[QUEUED] -= max(0, replicas.held[index] - fleet.slots)
    counts[READY], counts[OUTSTANDING] = kept, size


@compiled
def _least_busy(held: np.ndarray, ready: int) -> int:
    least = held[0] << 32  # The index lies in the bits below the count, so that the loop has no branch.
    for index in range(ready):
        least = min(least, held[index] << 32 | index)
    return int(least & 0xFFFFFFFF)


@compiled
def _retire(counts: np.ndarray, slots: int, held: np.ndarray, ends: np.ndarray, owners: np.ndarray, now: float) -> None:
    while counts[OUTSTANDING] and ends[0] <= now:
        owner = pop(ends, owners, counts[OUTSTANDING])
        counts[OUTSTANDING] -= 1
        if owner >= 0:
            held[owner] -= 1
            counts[QUEUED] -= held[owner] >= slots


@compiled
def _resize_routed(fleet: _Fleet, replicas: _Replicas, ready: int, now: float) -> None:
    """Add or release replicas. A released one works through its queue, and the last ready one takes its place."""
    (free_at, held, _, owners, _), counts, slots = replicas, fleet.counts, fleet.slots
    for index in range(counts[READY], ready):
        free_at[index, :slots], free_at[index, slots], held[index] = now, np.inf, 0
    for last in range(counts[READY] - 1, ready - 1, -1):
        released, last_end = _least_busy(held, last + 1), now
        counts[QUEUED] -= max(0, held[released] - slots)
        for slot in range(slots):
            last_end, free_at[released, slot] = max(last_end, free_at[released, slot]), free_at[last, slot]
        change(fleet.draining, now, 1.0)
        change(fleet.draining, last_end, -1.0)
        held[released] = held[last]
        for index in range(counts[OUTSTANDING]):
            owners[index] = -1 if owners[index] == released else released if owners[index] == last else owners[index]
    counts[READY] = ready
