"""The router of a fleet of LLM engines. It holds the requests that no replica can take, and hands them out in order.

Its queue is that of one more replica, which never runs. So a request is cancelled there as it is anywhere else.
"""

from typing import NamedTuple

import numpy as np

from gpusim.sim.engines.common import compiled
from gpusim.sim.engines.routing import CODES, LEAST_BUSY, PREFIX, SHARED, picks
from gpusim.sim.services.llm.scheduler import (
    NONE,
    Costs,
    Replicas,
    Requests,
    advance,
    dequeue,
    enqueue,
    free_tokens,
    has_queue,
    has_tree,
    matched_tokens,
)

READY, ROUTED = range(2)  # These index `Router.counts`.
PREFIX_WEIGHT, QUEUE_WEIGHT, MEMORY_WEIGHT = 3.0, 2.0, 2.0  # These are the weights of llm-d's precise scorer.
# As in vllm-router, load alone decides once the busiest replica has this many more requests, and this many times more.
IMBALANCE, IMBALANCE_RATIO = 64, 1.5
# As in Ray's prefix router, a smaller share of a prompt is no match. A common first block would otherwise draw all
# requests of a quiet fleet to one replica.
LEAST_MATCH = 0.1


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
    if router.routing != LEAST_BUSY and router.routing != SHARED and router.routing != PREFIX:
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
    if router.routing == PREFIX and has_tree(replicas):
        return int(_best_scored(costs, replicas, router, requests, chosen))
    return chosen


@compiled
def _best_scored(costs: Costs, replicas: Replicas, router: Router, requests: Requests, idlest: int) -> int:
    """Return the replica with the best sum of three scores from 0 to 1, or the `idlest` if the load is too uneven.

    The scores are the share of the prompt that it has, the shortness of its queue, and its share of free memory.
    """
    ready, row = router.counts[READY], replicas.state[router.queue].first - requests.offset
    most, shortest, longest, least = 0, 1 << 62, 0, replicas.state[idlest].held
    for index in router.order[:ready]:
        queue = _queue(replicas, index)
        most, shortest, longest = max(most, replicas.state[index].held), min(shortest, queue), max(longest, queue)
    if most > least + IMBALANCE and most > least * IMBALANCE_RATIO:
        return idlest
    best, chosen = -np.inf, idlest
    for turn in range(router.counts[ROUTED], router.counts[ROUTED] + ready):
        index = router.order[turn % ready]
        match = matched_tokens(costs, replicas, index, requests, row) / requests.tokens[row, 0]
        score = PREFIX_WEIGHT * match * (match >= LEAST_MATCH)
        score += QUEUE_WEIGHT * ((longest - _queue(replicas, index)) / max(longest - shortest, 1))
        score += MEMORY_WEIGHT * (free_tokens(costs, replicas.state[index], requests) / costs.cache_tokens)
        if score > best:
            best, chosen = score, index
    return chosen


@compiled
def _queue(replicas: Replicas, index: int) -> int:
    own = replicas.state[index]
    return int(own.held - own.decoding - (own.partial != NONE))
