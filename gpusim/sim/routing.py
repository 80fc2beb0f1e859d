"""Where a backlog sits in a fluid model whose replicas each have a queue.

A backlog stays where it is when the fleet grows. So the replicas are of two kinds: the *holders* share the backlog
evenly, and the newer ones have none. Work may be in any unit, such as requests or slot-steps.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.settings.env import Routing
from gpusim.sim.tensors import at_most, clamp, full_like

TINY = 1e-9


class Picks(NamedTuple):
    """The shares of the requests that go to one blind pick of a replica, and to the better of two.

    The rest go to the best replica of all. The fields are numbers or tensors.
    """

    one: Any
    two: Any

    @classmethod
    def of(cls, routing: Routing) -> "Picks":
        return cls(float(routing in ("random", "round_robin")), float(routing == "two_choices"))


class Queues(NamedTuple):
    """How a backlog is spread over the ready replicas. Each field is float64 [*B]."""

    holders: Tensor  # It is 0 while no replica is ready, and the backlog waits at the router.
    credit: Tensor  # This rounding error is carried from step to step, as `route` describes.

    @classmethod
    def even(cls, ready: Tensor) -> "Queues":
        return cls(ready.double(), full_like(ready, 0.5))


class Routed(NamedTuple):
    backlog: Tensor  # the work that waits at the end of the step
    queues: Queues
    ahead: Tensor  # the work on one replica that the step's arrivals wait behind


def released_share(queues: Queues, ready: Tensor) -> Tensor:
    """Return the share of the backlog that leaves with released replicas. The newest go first, and they hold none."""
    beyond = (queues.holders - ready).float()  # An empty fleet gets no slope below.
    return torch.where(beyond > 0, beyond, 0.0) / torch.where(beyond > 0, queues.holders.float(), 1.0)


def route(picks: Picks, queues: Queues, backlog: Tensor, arriving: Tensor, ready: Tensor, capacity: Tensor) -> Routed:
    """Route a step's `arriving` work, and let each of the `ready` replicas do up to `capacity`.

    Only some arrivals meet the backlog, but a step's waits are tallied as one cohort. So whole steps take turns to meet
    it, as often as that share says.
    """
    holders = torch.where(queues.holders > 0, at_most(queues.holders, ready), ready)
    others, part = ready - holders, holders.float() / (ready.float() + TINY)
    share = part * (picks.one.float() + picks.two.float() * part)
    held = clamp(backlog + share * arriving - holders * capacity, low=0)
    fresh = clamp(arriving - share * arriving - others * capacity, low=0)
    # A router never makes the new queues the longer ones. Otherwise the two kinds merge, and keep two moments.
    is_even = (fresh * holders >= held * others) | (others < 1e-3)
    left = torch.where(is_even, clamp(backlog + arriving - ready * capacity, low=0), held + fresh)

    held, fresh, total = held.float(), fresh.float(), left.float()  # Single precision divides several times faster.
    held_depth, fresh_depth = held / (holders.float() + TINY), fresh / (others.float() + TINY)
    per_depth = (held + fresh + TINY) / (held * held_depth + fresh * fresh_depth + TINY)
    holders = torch.where(is_even, ready, at_most((total * per_depth).double(), ready))
    credit = queues.credit + torch.where(is_even, 1.0, torch.lerp(fresh_depth, held_depth, share) * per_depth).detach()
    meets = (credit >= 1).double()
    return Routed(left, Queues(holders, credit - meets), meets * (total / clamp(holders.float(), low=1)))
