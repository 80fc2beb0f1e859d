"""The engine of short requests. Each holds one slot, and waits in order in the fleet's queue or in a replica's own.

A slot is only the time at which it is next free, so a request's start is known as soon as it has a queue. Scaling down
releases the newest replica, which is billed until its last request or its grace ends. The requests of a failed replica
are dropped. Those of a lost spot replica start again, ahead of the queue. A wait lasts until the last start.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusim.runtime.memory import require_memory
from gpusim.sim.engines import DROPPED, FAILED, LOST, Link
from gpusim.sim.engines.common import (
    change,
    close,
    compiled,
    compiled_entry,
    hand_over,
    new_level,
    pop,
    push,
    sift_down,
)
from gpusim.sim.engines.routing import CODES, LEAST_BUSY, SHARED, TWO_CHOICES, picks
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.services.inference.ledger import NONE, Ledger, forget_ended, give_up, kill, next_try, refuse, serve
from gpusim.sim.services.inference.model import Fluid
from gpusim.workloads.requests import RequestBatch

READY, ARRIVED, TURN, OUTSTANDING, QUEUED = range(5)  # These index `_Fleet.counts`.
LAST_TIME = 1e300  # The last step lasts this long.


class _Fleet(NamedTuple):
    routing: int
    slots: int
    queue_limit: float
    grace: float
    samples_gauges: bool
    counts: np.ndarray  # int64 ready replicas, and the requests arrived, routed, held by replicas, and queued
    draining: np.ndarray  # a level (see `new_level`) of the released replicas that still run requests
    free_at: np.ndarray  # [queues, slots + 1] a heap of the slots behind each queue, with the ready replicas first
    # The rest is kept up only where a router or the queue's limit looks at it.
    counts_requests: bool
    held: np.ndarray  # [replicas] requests that run or are queued on each
    ends: np.ndarray  # a heap of the times at which those requests end
    owners: np.ndarray  # the replica of each request in that heap


class RequestEngine:
    latencies: tuple[str, ...] = ("wait",)

    def __init__(self, model: Model, params: Params[float], routing: str, steps: int, rng: np.random.Generator) -> None:
        service = model.service
        assert isinstance(service, Fluid)
        usable, code = service.slots * params.capacity, CODES[routing]
        slots, most = math.ceil(usable - 1e-9), model.supply.max_gpus
        fix = "lower env.max_gpus or env.slots_per_gpu"
        require_memory(8 * slots * most, torch.device("cpu"), "simulating every slot", fix)
        # Slots are whole, so the rest of a loss of capacity slows the requests.
        self._slowdown, self._rng = params.slowdown * params.service.shape.stretch * slots / usable, rng
        self._ledger = Ledger.empty(params.timeout, service.retries or 0, steps)
        self._fleet = _Fleet(
            routing=code,
            slots=slots,
            queue_limit=math.inf if service.queue_limit is None else float(service.queue_limit),
            grace=params.grace,
            samples_gauges=service.samples_gauges,
            counts=np.zeros(5, np.int64),
            draining=new_level(steps),
            free_at=np.empty((1, most * slots + 1) if code == SHARED else (most, slots + 1)),
            counts_requests=code in (LEAST_BUSY, TWO_CHOICES) or service.queue_limit is not None,
            held=np.zeros(most, np.int64),
            ends=np.empty(0),
            owners=np.empty(0, np.int64),
        )

    def run(self, requests: RequestBatch, latencies: np.ndarray, steps: range, link: Link, control: Any) -> int:
        fleet, ledger = self._fleet, self._ledger.for_batch(requests, self._slowdown, latencies[0])
        room = (0, (len(requests.times) + 1) * fleet.counts_requests)
        ends, owners = (np.pad(heap[: fleet.counts[OUTSTANDING]], room) for heap in (fleet.ends, fleet.owners))
        self._fleet = fleet._replace(ends=ends, owners=owners)
        _run(self._fleet, ledger, steps.start, steps.stop, link, control, self._rng)
        self._ledger, done = ledger.settled(float(steps.stop))
        fleet.counts[ARRIVED] -= done
        return done


@compiled_entry
def _run(
    fleet: _Fleet, ledger: Ledger, first: int, stop: int, link: Link, control: Any, rng: np.random.Generator
) -> None:
    counts, tally = fleet.counts, ledger.tally[0]
    for step in range(first, stop):
        now, end, before = float(step), step + 1.0 if step + 1 < len(link.busy) else LAST_TIME, counts[ARRIVED]
        ready, lost, failed = int(link.reply[0]), int(link.reply[LOST]), int(link.reply[FAILED])
        is_resized = step == 0 or lost or failed or ready != counts[READY]
        if fleet.routing == SHARED:
            if is_resized:
                _resize_shared(fleet, ledger, ready, lost, failed, now, rng)
            _step_shared(fleet, ledger, now, end)
        else:
            if is_resized:
                _resize_routed(fleet, ledger, ready, lost, failed, now, rng)
            _step_routed(fleet, ledger, now, end, rng)

        (started, mean_started), (finished, mean_finished) = close(ledger.started, step), close(ledger.finished, step)
        queue, busy = tally.admitted - started, mean_started - mean_finished
        busy = busy if busy > 1e-6 else 0.0
        running, work = started - finished if fleet.samples_gauges else busy, busy - tally.lost_work
        report, tally.lost_work = (
            (float(counts[ARRIVED] - before), queue, queue, running, close(fleet.draining, step)[1]),
            0.0,
        )
        if hand_over(link, control, step, report, work):
            break


@compiled
def _step_shared(fleet: _Fleet, ledger: Ledger, begin: float, end: float) -> None:
    counts, tally, free_at, times = fleet.counts, ledger.tally[0], fleet.free_at[0], ledger.times
    size, arrived, queued = counts[READY] * fleet.slots, counts[ARRIVED], counts[QUEUED]
    while True:
        arrives = arrived < len(times) and times[arrived] < end
        now = times[arrived] if arrives else np.nextafter(end, 0.0)
        while True:
            row, sent = next_try(ledger, arrived)
            start, deadline = max(sent, free_at[0], begin), max(sent + ledger.timeout, begin)
            if min(start, deadline) > now:
                break
            queued -= row == tally.head
            if start <= deadline:
                serve(ledger, row, start, free_at, size, 0)
            else:
                give_up(ledger, row, deadline)
        if not arrives:
            break
        if queued >= fleet.queue_limit and free_at[0] > now:
            ledger.waits[arrived] = DROPPED
        else:
            queued, tally.admitted = queued + 1, tally.admitted + 1
        arrived += 1
    counts[ARRIVED], counts[QUEUED] = arrived, queued


@compiled
def _resize_shared(
    fleet: _Fleet, ledger: Ledger, ready: int, lost: int, failed: int, now: float, rng: np.random.Generator
) -> None:
    """Resize a fleet with one queue. Running requests are spread evenly, so a replica holds a random few."""
    running, free_at, kept = 0, fleet.free_at[0], fleet.counts[READY]
    for index in range(kept * fleet.slots):
        if free_at[index] > now:
            free_at[running], running = free_at[index], running + 1
    for gone, restarts in ((lost, True), (failed, False)):
        for _ in range(round(running * (1 - max(0, kept - gone) / max(1, kept)))):
            index, running = int(rng.random() * running), running - 1
            _kill_by_end(ledger, free_at[index], now, now, restarts)
            free_at[index] = free_at[running]
        kept = max(0, kept - gone)
    for replicas in range(kept, ready, -1):
        last_end = now
        for _ in range(running // replicas):
            index, running = int(rng.random() * running), running - 1
            if free_at[index] > now + fleet.grace:
                _kill_by_end(ledger, free_at[index], now, now + fleet.grace, False)
            last_end, free_at[index] = max(last_end, free_at[index]), free_at[running]
        _drain(fleet, now, last_end)
    size, fleet.counts[READY] = ready * fleet.slots, ready
    free_at[running:size], free_at[size] = now, np.inf
    for index in range(size // 2 - 1, -1, -1):
        sift_down(free_at, size, index, free_at[index])


@compiled
def _kill_by_end(ledger: Ledger, end: float, now: float, time: float, restarts: bool) -> None:
    for row in range(forget_ended(ledger, now), ledger.tally[0].head):
        if ledger.entries[row].end == end and ledger.entries[row].replica != NONE:
            kill(ledger, row, time, restarts)
            return


@compiled
def _drain(fleet: _Fleet, now: float, last_end: float) -> None:
    change(fleet.draining, now, 1.0)
    change(fleet.draining, min(last_end, now + fleet.grace), -1.0)


@compiled
def _step_routed(fleet: _Fleet, ledger: Ledger, begin: float, end: float, rng: np.random.Generator) -> None:
    """Run a step with a queue on each replica. A request waits at the router only while no replica is ready."""
    counts, tally, held, slots = fleet.counts, ledger.tally[0], fleet.held, fleet.slots
    ready, arrived, turn = counts[READY], counts[ARRIVED], counts[TURN]
    while arrived < len(ledger.times) and ledger.times[arrived] < end:
        if ready == 0 and tally.admitted - ledger.started[int(begin), 0] >= fleet.queue_limit:
            ledger.waits[arrived] = DROPPED
        else:
            tally.admitted += 1
        arrived += 1
    while True:
        row, sent = next_try(ledger, arrived)
        now = max(sent if ready else sent + ledger.timeout, begin)
        if now >= end:
            break
        if not ready:
            give_up(ledger, row, now)
            continue
        _retire(fleet, now)
        if fleet.routing == LEAST_BUSY:
            chosen = _least_busy(held, ready)
        else:
            chosen, other = picks(fleet.routing, ready, turn, rng)
            chosen, turn = other if held[other] < held[chosen] else chosen, turn + 1
        if held[chosen] >= slots and counts[QUEUED] >= fleet.queue_limit and row == tally.head:
            refuse(ledger, row)
            continue
        leaves = serve(ledger, row, now, fleet.free_at[chosen], slots, chosen)
        if fleet.counts_requests:
            push(fleet.ends, fleet.owners, counts[OUTSTANDING], leaves, chosen)
            counts[OUTSTANDING], counts[QUEUED] = counts[OUTSTANDING] + 1, counts[QUEUED] + (held[chosen] >= slots)
            held[chosen] += 1
    counts[ARRIVED], counts[TURN] = arrived, turn


@compiled
def _least_busy(held: np.ndarray, ready: int) -> int:
    least = held[0] << 32  # The index lies in the bits below the count, so that the loop has no branch.
    for index in range(ready):
        least = min(least, held[index] << 32 | index)
    return int(least & 0xFFFFFFFF)


@compiled
def _retire(fleet: _Fleet, now: float) -> None:
    counts, held = fleet.counts, fleet.held
    while counts[OUTSTANDING] and fleet.ends[0] <= now:
        owner = pop(fleet.ends, fleet.owners, counts[OUTSTANDING])
        counts[OUTSTANDING] -= 1
        held[owner] -= 1
        counts[QUEUED] -= held[owner] >= fleet.slots


@compiled
def _resize_routed(
    fleet: _Fleet, ledger: Ledger, ready: int, lost: int, failed: int, now: float, rng: np.random.Generator
) -> None:
    counts, slots = fleet.counts, fleet.slots
    _retire(fleet, now)
    _remove(fleet, ledger, max(0, counts[READY] - lost), now, now, True)
    for _ in range(min(failed, counts[READY])):
        _swap(fleet, ledger, int(rng.random() * counts[READY]), counts[READY] - 1, now)
        _remove(fleet, ledger, counts[READY] - 1, now, now, False)
    for index in range(ready, counts[READY]):
        last_end = now
        for slot in range(slots):
            last_end = max(last_end, fleet.free_at[index, slot])
        _drain(fleet, now, last_end)
    _remove(fleet, ledger, ready, now, now + fleet.grace, False)
    for index in range(counts[READY], ready):
        fleet.free_at[index, :slots], fleet.free_at[index, slots], fleet.held[index] = now, np.inf, 0
    counts[READY] = ready


@compiled
def _remove(fleet: _Fleet, ledger: Ledger, kept: int, now: float, time: float, restarts: bool) -> None:
    """Take away the replicas after the first `kept`, and at `time` kill the requests that they have not finished."""
    counts = fleet.counts
    if kept >= counts[READY]:
        return
    for row in range(forget_ended(ledger, now), ledger.tally[0].head):
        entry = ledger.entries[row]
        if entry.replica >= kept:
            entry.replica = NONE
            if entry.end > time:
                kill(ledger, row, time, restarts)
    left = 0  # The heap has room for each request once, and those that restart will enter it again.
    for index in range(counts[OUTSTANDING]):
        if fleet.owners[index] < kept:
            push(fleet.ends, fleet.owners, left, fleet.ends[index], fleet.owners[index])
            left += 1
    counts[OUTSTANDING] = left
    for index in range(kept, counts[READY]):
        counts[QUEUED] -= max(0, fleet.held[index] - fleet.slots)
    counts[READY] = kept


@compiled
def _swap(fleet: _Fleet, ledger: Ledger, one: int, other: int, now: float) -> None:
    """Let two replicas change places."""
    free_at, held, owners = fleet.free_at, fleet.held, fleet.owners
    for slot in range(fleet.slots):
        free_at[one, slot], free_at[other, slot] = free_at[other, slot], free_at[one, slot]
    held[one], held[other] = held[other], held[one]
    for index in range(fleet.counts[OUTSTANDING]):
        if owners[index] == one or owners[index] == other:
            owners[index] = one + other - owners[index]
    for row in range(forget_ended(ledger, now), ledger.tally[0].head):
        entry = ledger.entries[row]
        if entry.replica == one or entry.replica == other:
            entry.replica = one + other - entry.replica
