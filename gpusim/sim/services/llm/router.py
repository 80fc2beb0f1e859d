"""The router of a fleet of LLM engines. It holds the requests that no replica can take, and hands them out in order.

Its queue is that of one more replica, which never runs. So a request is cancelled there as it is anywhere else.
"""

from typing import NamedTuple

import numpy as np

from gpusim.sim.engines.common import compiled
from gpusim.sim.engines.routing import CODES, LEAST_BUSY, SHARED, picks
from gpusim.sim.services.llm.scheduler import NONE, Costs, Replicas, Requests, advance, dequeue, enqueue, has_queue

READY, ROUTED = range(2)  # These index `Router.counts`.


class Router(NamedTuple):
    routing: int
    queue: int  # the index of the replica that stands for the router's queue
    order: np.ndarray  # int64 [replicas] the replicas' indices, with the ready ones first, from the oldest
    counts: np.ndarray  # int64 the ready replicas, and the requests that were handed out

    @classmethod
    def of(cls, routing: str, replicas: int) -> "Router":
        return cls(CODES[routing], replicas, np.arange(replicas), np.zeros(2, np.int64))


@compiled
def hand_out(
    costs: Costs, replicas: Replicas, router: Router, requests: Requests, now: float, rng: np.random.Generator
) -> None:
    """Send the router's requests to the replicas, for as long as one takes them."""
    while router.counts[READY] and replicas.state[router.queue].held:
        index = _choose(costs, replicas, router, requests, now, rng)
        if index == NONE:
            break
        enqueue(replicas, index, requests, dequeue(replicas, router.queue, requests), now)
        router.counts[ROUTED] += 1


@compiled
def hand_out_until(
    costs: Costs, replicas: Replicas, router: Router, requests: Requests, until: float, rng: np.random.Generator
) -> None:
    """While the router holds requests, run the fleet's iterations in order of time, since each may make room."""
    while router.counts[READY] and replicas.state[router.queue].held:
        now, earliest = until, NONE
        for index in router.order[: router.counts[READY]]:
            if replicas.state[index].busy_until < now:
                now, earliest = replicas.state[index].busy_until, index
        if earliest == NONE:
            break
        advance(costs, replicas, earliest, requests, np.nextafter(now, np.inf))
        if not has_queue(costs, replicas, earliest, requests):
            hand_out(costs, replicas, router, requests, now, rng)


@compiled
def remove(router: Router, place: int) -> int:
    """Stop routing to the ready replica in this place, and return its index."""
    index, ready = router.order[place], router.counts[READY] - 1
    for later in range(place, ready):
        router.order[later] = router.order[later + 1]
    router.order[ready], router.counts[READY] = index, ready
    return int(index)


@compiled
def _choose(
    costs: Costs, replicas: Replicas, router: Router, requests: Requests, now: float, rng: np.random.Generator
) -> int:
    """Return the index of the replica for the next request, advanced to `now`, or NONE if the request must wait."""
    ready = router.counts[READY]
    place, looks, stride = router.counts[ROUTED] % ready, ready, 1  # Ties take turns, so none is favoured.
    if router.routing != LEAST_BUSY and router.routing != SHARED:
        place, second = picks(router.routing, ready, router.counts[ROUTED], rng)
        looks, stride = 1 + (second != place), (second - place) % ready
    least, chosen = 1 << 62, NONE
    for _ in range(looks):
        index = router.order[place]
        if replicas.state[index].busy_until < now:
            advance(costs, replicas, index, requests, now)
        held = replicas.state[index].held
        if held < least and not (router.routing == SHARED and has_queue(costs, replicas, index, requests)):
            least, chosen = held, index
        place += stride if place + stride < ready else stride - ready
    return chosen
