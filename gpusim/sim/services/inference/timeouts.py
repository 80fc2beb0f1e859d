"""Clients that cancel a request after a timeout, and may send it again. Times are in steps, and work is in slot-steps.

A request that waits has less time left to run. Under overload the wait grows until most requests are cancelled while
they run, so that the fleet is busy and finishes little.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.sim.delays import Delay
from gpusim.sim.params import Params
from gpusim.sim.tensors import clamp

EDGES = (0.25, 0.5, 0.75, 0.9, 0.97)  # These quantiles part the durations that fit in the timeout.
TINY = 1e-9


class Stratum(NamedTuple):
    """This `share` of the requests runs for this `duration`. Each is a number or a tensor."""

    share: Any
    duration: Any


class Clients(NamedTuple):
    # Each stratum has float64 [retries + 1, *B] requests that wait to be sent again, by their tries so far.
    retrying: dict[str, Tensor]
    outage: Tensor  # float64 [*B] steps for which no replica has been ready

    @classmethod
    def none_waiting(cls, retries: int, zeros: Tensor) -> "Clients":
        names = (f"retrying_{stratum}" for stratum in range(len(EDGES) + 2))
        return cls({name: torch.stack([zeros] * (1 + retries)) for name in names}, zeros.clone())


class Tries(NamedTuple):
    """The tries that are sent in one step."""

    counts: list[Tensor]  # [retries + 1, *B] for each stratum, by the tries before them
    work: Tensor  # the work that they get before they end or are cancelled
    time_left: Tensor  # the time that a try has after its wait for the backlog
    expired: Tensor  # waiting work that is given up while no replica is ready


class Settled(NamedTuple):
    clients: Clients
    useful: Tensor  # the share of the work that went to tries that succeed
    dropped: Tensor
    waiting: Tensor  # requests that wait to be sent again
    delay: Delay  # It includes the timeouts of the requests that succeed on a later try.


def strata_of(durations: np.ndarray, timeout: float) -> tuple[Stratum, ...]:
    """Return strata in rising order. The last holds the requests that time out even on an idle fleet."""
    ordered = np.sort(durations)
    fitting = np.searchsorted(ordered, timeout, side="right")
    parts = np.split(ordered, (np.array([*EDGES, 1]) * fitting).astype(int))
    return tuple(Stratum(len(part) / len(ordered), float(part.mean()) if len(part) else 0.0) for part in parts)


def send(
    params: Params,
    strata: tuple[Stratum, ...],
    clients: Clients,
    offered: Tensor,
    backlog: Tensor,
    capacity: Tensor,
    is_up: Tensor,
) -> Tries:
    """Add the retries to the `offered` work, and solve for the wait at the end of the step.

    The work that a try gets is the least of some lines in its time left, so the wait is the least of their solutions.
    While no replica is up, a request stays in the backlog for the time of all its tries.
    """
    jobs, timeout = offered / (params.job_work * params.slowdown), params.timeout
    counts = [
        torch.cat([(jobs * share).expand_as(backlog)[None], retrying[1:] / timeout.clamp_min(1)])
        for (share, _), retrying in zip(strata, clients.retrying.values(), strict=True)
    ]
    sent = [(each.sum(0), duration * params.slowdown) for each, (_, duration) in zip(counts, strata, strict=True)]
    whole, cut = backlog - capacity, reduce(torch.add, (count for count, _ in sent))
    waits = [(whole + cut * timeout) / (capacity + cut + TINY)]
    for count, duration in sent:
        whole, cut = whole + count * duration, cut - count
        waits.append((whole + cut * timeout) / (capacity + cut + TINY))
    time_left = torch.where(is_up, clamp(timeout - clamp(reduce(torch.minimum, waits), low=0), low=0), timeout)
    work = reduce(torch.add, (count * torch.minimum(duration, time_left) for count, duration in sent))
    patience = timeout * len(counts[0])
    expired = backlog * (~is_up * (clients.outage + 1 - patience).clamp(0, 1)) / patience.clamp_min(1)
    return Tries(counts, work, time_left, expired)


def settle(
    params: Params, strata: tuple[Stratum, ...], clients: Clients, tries: Tries, delay: Delay, is_up: Tensor
) -> Settled:
    """Decide which tries time out. A request keeps its duration, so a long one is likely to time out again."""
    retrying, dropped = {}, tries.expired / (params.job_work * params.slowdown)
    useful = waiting = torch.zeros_like(dropped)
    succeeded = torch.zeros_like(tries.counts[0])
    for (_, duration), counts, (name, before) in zip(strata, tries.counts, clients.retrying.items(), strict=True):
        slack = tries.time_left - duration * params.slowdown
        failed = counts * torch.where(slack < 0, 1.0, delay.tail(slack) * is_up)
        succeeded, useful = succeeded + counts - failed, useful + (counts - failed).sum(0) * duration
        left = before[1:] - counts[1:] + failed[:-1]
        retrying[name] = torch.cat([before[:1], torch.where(left > TINY, left, 0.0)])
        dropped, waiting = dropped + failed[-1], waiting + retrying[name].sum(0)

    total = succeeded.sum(0) + TINY
    chance = 1 - (1 - delay.chance) * (succeeded[0] + TINY) / total + TINY
    earlier = sum(number * count for number, count in enumerate(succeeded.unbind())) / total
    mean = (delay.chance * torch.minimum(delay.mean, params.timeout / 2) + earlier * params.timeout) / chance
    clients, useful = Clients(retrying, (clients.outage + 1) * ~is_up), useful * params.slowdown
    return Settled(clients, (useful + TINY) / (tries.work + TINY), dropped, waiting, Delay(chance, mean + TINY))
