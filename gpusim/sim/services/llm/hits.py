"""The prefix cache in the fluid model. Its state is how far the mean replica's cache has filled since it started.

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
from gpusim.sim.tensors import clamp
from gpusim.workloads.demand import Arrivals
from gpusim.workloads.tokens import TokenSums, TokenWork, WarmPrompts

# Queues turn a prefix router away from hits: by up to this share, and by half of that with this many requests waiting
# on each replica. Both are fitted to event simulations.
MOST_DIVERTED, DIVERTING_QUEUE = 0.75, 1.0


class Prompts(NamedTuple):
    """What the computed tokens do not say about a prompt. Each field is a mean over requests."""

    whole_tokens: Any
    whole_squared: Any
    hit_tokens: Any
    least_prefill_s: Any  # the prefill if all of its reusable tokens had hit, which is the work that counts as done

    def whole(self, computed: TokenSums) -> TokenSums:
        return computed._replace(prompt=self.whole_tokens, prompt_squared=self.whole_squared)


class CacheParams(NamedTuple):
    found: tuple[tuple[Any, ...], ...]  # These three are the tables of a `ReuseTable`, as trees of numbers.
    warmth: tuple[tuple[Any, ...], ...]
    fitting: tuple[tuple[Any, ...], ...]
    by_load: tuple[tuple[Any, ...], ...] | None  # `found` if a prefix router went by load alone; None for other routers
    cache_tokens: Any  # the size of a replica's memory
    most_tokens: Any  # No fleet fits more tokens of running requests into it.
    usual: Prompts


class CacheState(NamedTuple):
    """Each tensor is float64 [*B]."""

    filled: Tensor  # the tokens that the mean replica has taken in since its start, as a share of its memory, up to 1
    prompts: Prompts  # those of the queue


class Lookup(NamedTuple):
    """The caches in one step."""

    arrivals: Arrivals  # with only the tokens that must be computed
    found: Tensor  # the share of the reusable tokens that hit
    fitting: list[Tensor]  # the fleet's row of `ReuseTable.fitting`
    cache_tokens: Tensor
    filled: Tensor  # as at the start of the step
    prompts: Prompts  # those of the queue and the arrivals

    def usage(self, tokens: Tensor) -> Tensor:
        """Return the share of a replica's memory that running requests hold, if they have these tokens."""
        return _interpolated(
            tokens / self.cache_tokens, self.fitting, [torch.full_like(tokens, each) for each in FILLS]
        )

    def after(self, admitted: Tensor, decoded: Tensor) -> CacheState:
        """Return the state after each replica has `admitted` requests, which decode so many tokens each."""
        missed = admitted * (self.prompts.whole_tokens - self.prompts.hit_tokens + decoded)
        return CacheState(clamp(self.filled + missed / self.cache_tokens, high=1), self.prompts)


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
    params: CacheParams,
    replica: Replica,
    state: CacheState,
    stayed: Tensor,
    ready: Tensor,
    queued: Tensor,
    arrivals: Arrivals,
) -> Lookup:
    """Look up a step's arrivals on the `ready` replicas. Those that have not `stayed` from the last step are cold."""
    replicas, work = clamp(ready, low=1), arrivals.work
    filled, prompts = state.filled.float() * stayed / replicas, map_tensors(Tensor.float, state.prompts)
    weights = _weights(replicas, SIZES[: len(params.found)])
    found, warmth, fitting = (_row(table, weights) for table in params[:3])
    if params.by_load is not None:
        diverted = MOST_DIVERTED * (queued / (queued + DIVERTING_QUEUE * replicas)).float()
        found = [
            torch.lerp(own, other, diverted) for own, other in zip(found, _row(params.by_load, weights), strict=True)
        ]
    if work is None:  # The caller's own arrivals are average requests.
        return Lookup(arrivals, torch.zeros_like(filled), fitting, params.cache_tokens, filled, prompts)
    sums, warm, by_class = work.sums, warm_sums(work), [each.float() for each in work.warm.reusable]
    reusable = sum(by_class)
    by_midstep = ((sums.prompt + sums.decoded).float() - reusable) / (2 * replicas * params.cache_tokens)
    hits = sum(map(torch.mul, by_class, found)) * _interpolated(filled + by_midstep, FILLS, warmth)
    share = hits / (reusable + NEGLIGIBLE)
    arrived = Prompts(sums.prompt, sums.prompt_squared, hits, replica.prefill_s(warm))
    jobs, requests = arrivals.jobs.float(), (queued + arrivals.jobs).float() + NEGLIGIBLE
    prompts = map_tensors(lambda mean, total: mean + (total.float() - jobs * mean) / requests, prompts, arrived)
    prompt, squared = (torch.lerp(cold, own, share.double()) for cold, own in zip(sums[:2], warm[:2], strict=True))
    computed = work._replace(sums=sums._replace(prompt=prompt, prompt_squared=squared))
    return Lookup(arrivals._replace(work=computed), share, fitting, params.cache_tokens, filled, prompts)


def _weights(at: Tensor, knots: Sequence[Any]) -> list[Tensor]:
    """Return how far `at` has come through each interval between the knots."""
    return [clamp((at - low) / (high - low), 0, 1) for low, high in itertools.pairwise(knots)]


def _row(table: Sequence[Sequence[Tensor]], weights: list[Tensor]) -> list[Tensor]:
    return [_mixed(column, weights) for column in zip(*table, strict=True)]


def _mixed(values: Sequence[Tensor], weights: list[Tensor]) -> Tensor:
    mixed = values[0]
    for value, weight in zip(values[1:], weights, strict=True):
        mixed = torch.lerp(mixed, value, weight)
    return mixed


def _interpolated(at: Tensor, knots: Sequence[Any], values: Sequence[Tensor]) -> Tensor:
    return _mixed(values, _weights(at, knots))
