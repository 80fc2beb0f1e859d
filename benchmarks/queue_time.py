"""Measure how near a query's p95 of the queue time is to that of the requests in an event simulation."""

import itertools
from typing import get_args

from gpusim.settings.env import Routing
from tests.autoscalers.queue_times import queue_times

FLEETS = ((5, 8, 3.0), (20, 2, 12.0))  # replicas, slots and the mean duration in seconds
LOADS = (0.8, 0.9)


def main() -> None:
    print("| Routing | The requests' p95, s | The query's p95, s |\n|---|---|---|")
    for routing in get_args(Routing):
        pairs = []
        for (replicas, slots, duration_s), load in itertools.product(FLEETS, LOADS):
            fleet = ("env=inference", f"eval.routing={routing}", f"env.slots_per_gpu={slots}", "workload.days=0.05")
            requests = (f"workload.duration_s={duration_s}", "workload.durations=lognormal")
            rate = f"env.job_arrival_rate={load * replicas * slots / duration_s}"
            pairs.append(queue_times(replicas, *fleet, *requests, rate))
        real, read = ("; ".join(f"{value:.1f}" for value in each) for each in zip(*pairs, strict=True))
        print(f"| `{routing}` | {real} | {read} |", flush=True)


if __name__ == "__main__":
    main()
