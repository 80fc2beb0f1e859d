"""A SimPy simulation of requests on nodes that are reserved, on demand or spot. It shares no code with gpusim."""

import math
from collections import deque
from dataclasses import dataclass, field

import simpy


@dataclass(eq=False)
class Node:
    kind: str
    ready_at: float
    replicas: list = field(default_factory=list)
    idle_since: float = math.inf


@dataclass(eq=False)
class Replica:
    node: Node
    ready_at: float
    requests: dict = field(default_factory=dict)  # their durations, by process
    is_released: bool = False


class Cloud:
    """`keys` are those of gpusim's env, in seconds. A replica has one GPU. `spot` is (time, GPUs) rows."""

    def __init__(self, keys, spot, size):
        self.env, self.keys, self.spot = simpy.Environment(), keys, spot
        self.nodes, self.queue, self.fallback = [], deque(), 0
        self.hours, self.billed_until, self.preempted = {"spot": 0.0, "on_demand": 0.0}, 0.0, 0
        self.resize(size, at_once=True)

    def spot_nodes(self, begin, end):
        """The fewest that are available between these times."""
        first = [gpus for time, gpus in self.spot if time <= begin][-1]
        return min([first, *(gpus for time, gpus in self.spot if begin < time < end)]) // self.keys["gpus_per_node"]

    def replicas(self, kind):
        return [each for node in self.nodes if node.kind == kind for each in node.replicas if not each.is_released]

    def resize(self, size, at_once=False):
        keys, now, each = self.keys, self.env.now, self.keys["gpus_per_node"]
        self.bill()
        above = [max(0, index // each + 1 - math.ceil(keys["reserved_gpus"] / each)) for index in range(size)]
        asked = sum(int(n * keys["spot_share"]) > int(max(0, n - 1) * keys["spot_share"]) for n in above)
        there, safe = (self.spot_nodes(now, now + keys["step_s"] + ahead) for ahead in (0, keys["spot_notice_s"]))
        self.fill("spot", min(asked, max(len(self.replicas("spot")), safe * each)), at_once)
        for node in [node for node in self.nodes if node.kind == "spot"][there:]:
            self.nodes.remove(node)
            for replica in node.replicas:
                self.preempted += not replica.is_released
                for process, duration in replica.requests.items():
                    process.interrupt()
                    self.queue.appendleft(duration)
        serving = min(safe * each, sum(replica.ready_at <= now for replica in self.replicas("spot")))
        self.fallback = max(asked - safe * each, min(self.fallback, asked - serving), 0) * keys["spot_fallback"]
        self.fill("firm", size - asked + self.fallback, at_once)
        for node in list(self.nodes):
            node.idle_since = math.inf if any(not r.is_released for r in node.replicas) else min(node.idle_since, now)
            if now - node.idle_since >= keys["node_idle_s"] and not any(r.requests for r in node.replicas):
                self.nodes.remove(node)
        self.dispatch()

    def fill(self, kind, count, at_once):
        keys, now = self.keys, self.env.now
        for replica in self.replicas(kind)[count:]:
            replica.is_released = True
        while len(self.replicas(kind)) < count:
            has_room = (n for n in self.nodes if sum(not r.is_released for r in n.replicas) < keys["gpus_per_node"])
            if (node := next((n for n in has_room if n.kind == kind), None)) is None:
                self.nodes.append(node := Node(kind, now + keys["node_start_s"] * (not at_once)))
            node.replicas = [each for each in node.replicas if each.requests or not each.is_released]
            node.replicas.append(Replica(node, max(now, node.ready_at) + keys["cold_start_s"] * (not at_once)))

    def bill(self):
        hours, each = (self.env.now - self.billed_until) / 3600, self.keys["gpus_per_node"]
        spot = sum(node.kind == "spot" for node in self.nodes)
        self.hours["spot"] += spot * each * hours
        self.hours["on_demand"] += max(0, (len(self.nodes) - spot) * each - self.keys["reserved_gpus"]) * hours
        self.billed_until = self.env.now

    def dispatch(self):
        ready = [each for kind in ("firm", "spot") for each in self.replicas(kind) if each.ready_at <= self.env.now]
        while self.queue and ready:
            replica = min(ready, key=lambda each: len(each.requests))
            if len(replica.requests) == self.keys["slots_per_gpu"]:
                return
            duration = self.queue.popleft()
            replica.requests[self.env.process(self.serve(replica, duration))] = duration

    def serve(self, replica, duration):
        try:
            yield self.env.timeout(duration)
        except simpy.Interrupt:
            return
        del replica.requests[self.env.active_process]
        self.dispatch()

    def run(self, times, durations, rule, steps):
        """`rule` gives the size from the requests that arrived in the last step -> the bill."""
        arrived, keys = [0], self.keys

        def arrive():
            for time, duration in zip(times, durations, strict=True):
                yield self.env.timeout(time - self.env.now)
                arrived[0] += 1
                self.queue.append(duration)
                self.dispatch()

        self.env.process(arrive())
        for step in range(1, steps + 1):
            self.env.run(until=step * keys["step_s"])
            size, arrived[0] = rule(arrived[0]), 0
            self.resize(size)
        reserved = keys["reserved_gpus"] * self.env.now / 3600 * keys["reserved_hour_price"]
        return (
            reserved + self.hours["spot"] * keys["spot_hour_price"] + self.hours["on_demand"] * keys["gpu_hour_price"]
        )
