"""The prefix cache in the fluid model. Its state is how far the caches have filled, and what left with replicas.

The `ReuseTable` gives the share of the reusable tokens that hit, for that and for the fleet's size. That share of a
step's arrivals comes warm and the rest cold, and the batch then sees only the tokens that it must compute.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.sim.services.llm.batch import NEGLIGIBLE
from gpusim.sim.services.llm.costs import Replica, Timings
from gpusim.sim.services.llm.reuse import FILLS, SIZES
from gpusim.sim.tensors import clamp, lerp
from gpusim.workloads.demand import Arrivals
from gpusim.workloads.tokens import TokenSums, TokenWork, WarmPrompts

# Queues turn a prefix router away from hits: by up to this share, and by half of that with this many requests waiting
# on each replica. Both are fitted to event simulations.
MOST_DIVERTED, DIVERTING_QUEUE = 0.75, 1.0
STAYING = 0.75  # What a prefix router loses with a replica follows its fill by this share. It is fitted too.


class Prompts(NamedTuple):
    """What the computed tokens do not say about a prompt. Each field is a mean over requests."""

    whole_tokens: Any
    whole_squared: Any
    hit_tokens: Any
    least_prefill_s: Any  # the prefill if all of its reusable tokens had hit, which is the work that counts as done

    def whole(self, computed: TokenSums) -> TokenSums:
        return computed._replace(prompt=self.whole_tokens, prompt_squared=self.whole_squared)


Table = tuple[tuple[Any, ...], ...]


class CacheParams(NamedTuple):
    """The first five fields are those of a `ReuseTable`, as trees of numbers."""

    found: Table
    warmth: Table
    usage: Table
    room: Table
    distances: tuple[Any, ...]
    by_load: Table | None  # `found` if a prefix router went by load alone, or None for another router
    cache_tokens: Any  # the size of a replica's memory
    most_tokens: Any  # the largest `room`
    usual: Prompts


class CacheState(NamedTuple):
    """Each tensor is float64 [*B]. A replica's fill is the tokens that it has taken in, over its memory, up to 1."""

    mean_fill: Any
    oldest_fill: Any
    # For each class of distance, this is the share of the tokens whose last use was on a replica that has left.
    gone: dict[str, Any]
    prompts: Prompts  # those of the queue

    @classmethod
    def initial(cls, params: CacheParams, first_request: Tensor | None) -> "CacheState":
        """Start cold. A log's first requests repeat nothing earlier, so there empty caches act as full ones."""
        fill = 0.0 if first_request is None else (first_request == 0).double()
        return cls(fill, fill, {f"gone_{index}": 0.0 for index in range(len(params.distances))}, params.usual)

    def resized(self, params: CacheParams, had: Tensor, broken: Tensor, ready: Tensor) -> "CacheState":
        """Return the state when `broken` replicas are lost or fail, the newest are released, and cold ones join."""
        working = clamp(had - broken, low=0)
        stayed = torch.minimum(working, ready)
        oldest, kept = self.oldest_fill * clamp(stayed, high=1), (stayed + NEGLIGIBLE) / (had + NEGLIGIBLE)
        fills = torch.minimum(self.mean_fill * working, oldest * stayed)
        if params.by_load is not None:  # A prefix router keeps a conversation on an old replica while a new one fills.
            kept = kept + STAYING * ((fills + NEGLIGIBLE) / (self.mean_fill * had + NEGLIGIBLE) - kept)
        gone = map_tensors(lambda share: 1 - (1 - share) * kept, self.gone)
        return CacheState(fills / clamp(ready, low=1), oldest, gone, self.prompts)


class Lookup(NamedTuple):
    """The caches in one step."""

    arrivals: Arrivals  # with only the tokens that must be computed
    found: Tensor  # the share of the reusable tokens that hit
    usages: list[Tensor]  # These two are the fleet's rows of the `ReuseTable`.
    room: Tensor
    cache_tokens: Tensor
    state: CacheState  # Its prompts are those of the queue and the arrivals, and its fills are yet to grow.

    def usage(self, tokens: Tensor) -> Tensor:
        """Return the share of a replica's memory that running requests hold, if they have these tokens."""
        return _interpolated(tokens / self.room, FILLS, self.usages)

    def after(self, admitted: Tensor, decoded: Tensor) -> CacheState:
        """Return the state after each replica has `admitted` requests, which decode so many tokens each."""
        prompts = self.state.prompts
        added = admitted * (prompts.whole_tokens - prompts.hit_tokens + decoded) / self.cache_tokens
        mean, oldest = (clamp(fill + added, high=1) for fill in self.state[:2])
        return CacheState(mean, oldest, self.state.gone, prompts)


def warm_prompts(timings: Timings, prompts: np.ndarray, reusable: np.ndarray) -> WarmPrompts:
    """Return the prompts after their hits. A token after a hit still attends to it, and so counts for more than one."""
    linear, quadratic = timings.prompt_token_s, timings.prompt_quadratic_s
    hits = reusable.sum(0)
    prefill_s = linear * (prompts - hits) + quadratic * (prompts**2 - hits**2)
    return WarmPrompts(reusable, 2 * prefill_s / (linear + np.sqrt(linear**2 + 4 * quadratic * prefill_s)))


def warm_sums(work: TokenWork) -> TokenSums:
    """Return the sums of tokens if all that is reusable hits."""
    warm = work.warm
    return work.sums if warm is None else work.sums._replace(prompt=warm.prompt, prompt_squared=warm.prompt_squared)


def look_up(
    params: CacheParams, replica: Replica, state: CacheState, ready: Tensor, queued: Tensor, arrivals: Arrivals
) -> Lookup:
    """Look up a step's arrivals on the `ready` replicas, which have a backlog of `queued`."""
    replicas, work, jobs = clamp(ready, low=1), arrivals.work, arrivals.jobs.float()
    weights = _weights(replicas, SIZES[: len(params.found)])
    found, warmth, usages, (room,) = (_row(table, weights) for table in params[:4])
    if work is None:  # The caller's own arrivals are average requests.
        return Lookup(arrivals, torch.zeros_like(room), usages, room, params.cache_tokens, state)
    if params.by_load is not None:
        diverted = MOST_DIVERTED * queued / (queued + DIVERTING_QUEUE * replicas)
        found = [lerp(*pair, diverted) for pair in zip(found, _row(params.by_load, weights), strict=True)]
    # A class forgets a replica that left once its tokens have been used again.
    lasting = (distance / (distance + jobs + NEGLIGIBLE) for distance in params.distances)
    gone = {name: own * share for (name, own), share in zip(state.gone.items(), lasting, strict=True)}

    sums, warm, by_class = work.sums, warm_sums(work), [each.float() for each in work.warm.reusable]
    reusable = sum(by_class)
    by_midstep = ((sums.prompt + sums.decoded).float() - reusable) / (2 * replicas * params.cache_tokens)
    hits = sum(tokens * share * (1 - lost) for tokens, share, lost in zip(by_class, found, gone.values(), strict=True))
    hits = hits * _interpolated(state.mean_fill + by_midstep, FILLS, warmth)
    share, requests = hits / (reusable + NEGLIGIBLE), queued + jobs + NEGLIGIBLE
    arrived = Prompts(sums.prompt, sums.prompt_squared, hits, replica.prefill_s(warm))
    prompts = map_tensors(lambda mean, total: mean + (total.float() - jobs * mean) / requests, state.prompts, arrived)
    prompt, squared = (lerp(cold, own, share.double()) for cold, own in zip(sums[:2], warm[:2], strict=True))
    arrivals = arrivals._replace(work=work._replace(sums=sums._replace(prompt=prompt, prompt_squared=squared)))
    return Lookup(arrivals, share, usages, room, params.cache_tokens, state._replace(gone=gone, prompts=prompts))


def _weights(at: Tensor, knots: Sequence[Any]) -> list[Tensor]:
    """Return how far `at` has come through each interval between the knots."""
    return [clamp((at - low) / (high - low), 0, 1) for low, high in itertools.pairwise(knots)]


def _row(table: Sequence[Sequence[Tensor]], weights: list[Tensor]) -> list[Tensor]:
    return [_mixed(column, weights) for column in zip(*table, strict=True)]


def _mixed(values: Sequence[Tensor], weights: list[Tensor]) -> Tensor:
    mixed = values[0]
    for value, weight in zip(values[1:], weights, strict=True):
        mixed = lerp(mixed, value, weight)
    return mixed


def _interpolated(at: Tensor, knots: Sequence[Any], values: Sequence[Tensor]) -> Tensor:
    return _mixed(values, _weights(at, knots))
