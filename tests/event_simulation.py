"""SimPy simulations in continuous time, request by request. They share no code with gpusim."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass

import numba
import numpy as np
import simpy


@dataclass(eq=False)
class Gpu:
    billed_from: float
    billed_until: float = math.inf
    status: str = "starting"
    running: int = 0


class RequestFleet:
    """Each request goes to the least busy ready GPU. A released GPU is billed until its last request ends."""

    def __init__(self, env, size, cold_start, slots):
        self.env, self.cold_start, self.slots = env, cold_start, slots
        self.active = [Gpu(0.0, status="ready") for _ in range(size)]
        self.ever, self.queue, self.waits = list(self.active), deque(), []

    def resize(self, size):
        while len(self.active) < size:
            self.active.append(Gpu(self.env.now))
            self.ever.append(self.active[-1])
            self.env.process(self.boot(self.active[-1]))
        while len(self.active) > size:
            gpu = min(self.active, key=lambda gpu: (gpu.status == "ready", gpu.running, -gpu.billed_from))
            self.active.remove(gpu)
            gpu.status = "draining"
            self.release_if_idle(gpu)

    def boot(self, gpu):
        yield self.env.timeout(self.cold_start)
        if gpu.status == "starting":
            gpu.status = "ready"
            self.dispatch()

    def release_if_idle(self, gpu):
        if gpu.status == "draining" and gpu.running == 0:
            gpu.billed_until = self.env.now

    def dispatch(self):
        while self.queue and (
            free := [gpu for gpu in self.active if gpu.status == "ready" and gpu.running < self.slots]
        ):
            arrived, duration, _ = self.queue.popleft()
            gpu = min(free, key=lambda gpu: gpu.running)
            gpu.running += 1
            self.waits.append(self.env.now - arrived)
            self.env.process(self.serve(gpu, duration))

    def serve(self, gpu, duration):
        yield self.env.timeout(duration)
        gpu.running -= 1
        self.release_if_idle(gpu)
        self.dispatch()

    def gpu_seconds(self):
        return sum(min(gpu.billed_until, self.env.now) - gpu.billed_from for gpu in self.ever)


class JobFleet:
    """Strict order, whole GPUs. A GPU that frees up while the fleet is over its size is released."""

    def __init__(self, env, size, cold_start, slots):
        self.env, self.cold_start = env, cold_start
        self.ready, self.busy, self.starting = size, 0, []
        self.queue, self.waits, self.bill = deque(), [], [(0.0, size)]

    def resize(self, size):
        while len(self.starting) + self.ready > size and self.starting:
            self.starting.pop()
        self.ready = min(size, max(self.ready, self.busy))
        self.starting = self.starting[: size - self.ready]
        while len(self.starting) + self.ready < size:
            self.starting.append(object())
            self.env.process(self.boot(self.starting[-1]))
        self.dispatch()

    def boot(self, ticket):
        yield self.env.timeout(self.cold_start)
        if ticket in self.starting:
            self.starting.remove(ticket)
            self.ready += 1
            self.dispatch()

    def dispatch(self):
        while self.queue and self.queue[0][2] <= self.ready - self.busy:
            arrived, duration, gpus = self.queue.popleft()
            self.busy += gpus
            self.waits.append(self.env.now - arrived)
            self.env.process(self.run(duration, gpus))
        self.bill.append((self.env.now, max(self.ready, self.busy) + len(self.starting)))

    def run(self, duration, gpus):
        yield self.env.timeout(duration)
        self.busy -= gpus
        self.dispatch()

    def gpu_seconds(self):
        times, sizes = np.array(self.bill).T
        return np.diff(times, append=self.env.now) @ sizes


def simulate(kind, jobs, sizes, step_s, cold_start_s, slots=1, autoscaler=None):
    """jobs: (arrival, duration, GPUs) in order; sizes: the fleet size asked for in each step -> (GPU-hours, waits).

    A scalar `autoscaler` of requests replaces every size but the first.
    """
    env = simpy.Environment()
    fleet = (RequestFleet if kind == "inference" else JobFleet)(env, int(sizes[0]), cold_start_s, slots)

    def arrivals():
        for job in jobs:
            yield env.timeout(max(0.0, job[0] - env.now))
            fleet.queue.append(job)
            fleet.dispatch()

    def scaler():
        for size in sizes:
            if autoscaler and env.now:
                ready = [gpu for gpu in fleet.active if gpu.status == "ready"]
                load = {
                    "concurrency": len(fleet.queue) + sum(gpu.running for gpu in ready),
                    "waiting": len(fleet.queue),
                }
                size = autoscaler(env.now, len(fleet.active), len(ready), load)
            fleet.resize(int(size))
            yield env.timeout(step_s)

    env.process(scaler())
    env.process(arrivals())
    env.run(len(sizes) * step_s)
    return fleet.gpu_seconds() / 3600, np.array(fleet.waits + [env.now - job[0] for job in fleet.queue])


@dataclass(eq=False)
class Replica:
    slots: simpy.Resource
    tries: dict  # the tries that it holds, in order

    def kill(self):
        for each in list(self.tries):
            each.interrupt("killed")


def routed_fleet(jobs, sizes, step_s, slots, routing, grace_s=math.inf, timeout_s=math.inf, retries=0, seed=0):
    """`sizes` are the ready replicas in each step, each with its own queue -> (waits, NaN if dropped; GPU-seconds)."""
    env, rng, waits = simpy.Environment(), random.Random(seed), np.full(len(jobs), np.nan)
    ready, turns, drained = [], itertools.count(), []

    def choose():
        if routing == "round_robin":
            return ready[next(turns) % len(ready)]
        picked = rng.sample(ready, min(len(ready), {"random": 1, "two_choices": 2, "least_busy": len(ready)}[routing]))
        return min(picked, key=lambda replica: len(replica.tries))

    def attempt(replica, row, arrived, duration):
        try:
            with replica.slots.request() as slot:
                yield slot
                wait = env.now - arrived
                yield env.timeout(duration)
                waits[row] = wait
        except simpy.Interrupt:
            pass
        del replica.tries[env.active_process]

    def client(row, arrived, duration):
        yield env.timeout(arrived)
        for _ in range(1 + retries):
            own = env.process(attempt(replica := choose(), row, arrived, duration))
            replica.tries[own] = None
            yield own | env.timeout(min(timeout_s, 1e12))
            if not own.is_alive:
                return
            own.interrupt("timed out")
            yield own

    def drain(replica):
        released = env.now
        yield env.all_of(list(replica.tries)) | env.timeout(min(grace_s, 1e12))
        drained.append(env.now - released)
        replica.kill()

    def scale():
        for size in sizes:
            ready.extend(Replica(simpy.Resource(env, slots), {}) for _ in range(size - len(ready)))
            while len(ready) > size:
                env.process(drain(ready.pop()))
            yield env.timeout(step_s)

    env.process(scale())
    for row, job in enumerate(jobs):
        env.process(client(row, *job))
    env.run()
    return waits, sum(sizes) * step_s + sum(drained)


def routed_waits(times, durations, replicas, slots, routing, seed=0):
    """The waits on a fixed fleet. It is quicker than SimPy, and the benchmarks' long runs are compiled."""
    rng, count = np.random.default_rng(seed), len(times)
    if routing == "shared":
        replicas, slots = 1, replicas * slots
    first = np.arange(count) % replicas if routing == "round_robin" else rng.integers(replicas, size=count)
    second = (first + rng.integers(1, replicas, count)) % replicas if routing == "two_choices" else first
    columns, fleet = (times, durations, first, second), (replicas, slots, routing == "least_busy")
    if count > 1_000_000:
        return _compiled_waits(*columns, *fleet)
    return _waits(*(each.tolist() for each in columns), *fleet)


def _waits(times, durations, first, second, replicas, slots, looks_at_all):
    free_at, held, waits = [[0.0] * slots for _ in range(replicas)], [0] * replicas, np.empty(len(times))
    ends, compares = [(math.inf, 0)], looks_at_all or first[0] != second[0]
    for row, now in enumerate(times):
        while ends[0][0] <= now:
            held[heapq.heappop(ends)[1]] -= 1
        chosen = first[row] if held[first[row]] <= held[second[row]] else second[row]
        if looks_at_all and held[chosen] > min(held):
            chosen = held.index(min(held))
        start = max(now, free_at[chosen][0])
        heapq.heapreplace(free_at[chosen], start + durations[row])
        if compares:
            heapq.heappush(ends, (start + durations[row], chosen))
            held[chosen] += 1
        waits[row] = start - now
    return waits


_compiled_waits = numba.njit(_waits)
