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
    retrying: Tensor  # float64 [retries + 1, *B] requests that wait to be sent again, by their tries so far
    outage: Tensor  # float64 [*B] steps for which no replica has been ready


class Tries(NamedTuple):
    """The tries that are sent in one step."""

    counts: Tensor  # [retries + 1, *B] by the tries before them
    work: Tensor  # the work that they get before they end or are cancelled
    time_left: Tensor  # the time that a try has after its wait for the backlog
    expired: Tensor  # waiting work that is cancelled while no replica is ready


def strata_of(durations: np.ndarray, timeout: float) -> tuple[Stratum, ...]:
    """Return strata in rising order. The last holds the requests that time out even on an idle fleet."""
    ordered = np.sort(durations)
    fitting = np.searchsorted(ordered, timeout, side="right")
    parts = np.split(ordered, (np.array([*EDGES, 1]) * fitting).astype(int))
    return tuple(Stratum(len(part) / len(ordered), float(part.mean()) if len(part) else 0.0) for part in parts)


def send(
    params: Params, strata: tuple[Stratum, ...], clients: Clients, offered: Tensor, backlog: Tensor, capacity: Tensor
) -> Tries:
    """Add the retries to the `offered` work, and solve for the wait at the end of the step.

    The work that a try gets is the least of some lines in its time left, so the wait is the least of their solutions.
    """
    mean, timeout = params.job_work * params.slowdown, params.timeout
    returning = clients.retrying[1:] / timeout.clamp_min(1)
    counts = torch.cat([(offered / mean).expand_as(backlog)[None], returning])
    total, waits, whole, cut = counts.sum(0), [], 0.0, 1.0
    for share, duration in (*strata, (0.0, 0.0)):
        waits.append((backlog - capacity + total * (whole + cut * timeout)) / (capacity + total * cut + TINY))
        whole, cut = whole + share * duration * params.slowdown, cut - share
    is_up = capacity > 0
    time_left = torch.where(is_up, clamp(timeout - clamp(reduce(torch.minimum, waits), low=0), low=0), timeout)
    work = total * sum(share * torch.minimum(duration * params.slowdown, time_left) for share, duration in strata)
    expired = backlog * (~is_up & (clients.outage >= timeout)) / timeout.clamp_min(1)
    return Tries(counts, work, time_left, expired)


def settle(
    params: Params, strata: tuple[Stratum, ...], clients: Clients, tries: Tries, delay: Delay, capacity: Tensor
) -> tuple[Clients, Tensor, Tensor, Delay]:
    """Return the clients' new state, the share of tries that time out, the dropped requests, and the new delay.

    A request that succeeds on a later try has waited for the timeouts before it, which the delay now includes.
    """
    slack = [tries.time_left - duration * params.slowdown for _, duration in strata]
    misses = (torch.where(each < 0, 1.0, delay.tail(each) * (capacity > 0)) for each in slack)
    missed = sum((share * miss for (share, _), miss in zip(strata, misses, strict=True)), torch.zeros_like(capacity))
    first, *later = (tries.counts * missed).unbind()
    failed = torch.stack([first + tries.expired / (params.job_work * params.slowdown), *later])
    waiting = clients.retrying[1:] - tries.counts[1:] + failed[:-1]
    retrying = torch.cat([torch.zeros_like(first)[None], torch.where(waiting > TINY, waiting, 0.0)])

    total = tries.counts.sum(0) + TINY
    retried = 1 - (tries.counts[0] + TINY) / total
    earlier = sum(number * count for number, count in enumerate(tries.counts.unbind())) / total
    chance = delay.chance + retried * (1 - delay.chance)
    own = delay.chance * torch.minimum(delay.mean, params.timeout / 2)
    delay = Delay(chance, (own + earlier * params.timeout) / chance)
    return Clients(retrying, (clients.outage + 1) * (capacity <= 0)), missed, failed[-1], delay
