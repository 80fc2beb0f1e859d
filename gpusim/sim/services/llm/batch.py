"""What happens to the batch of one LLM replica during a step: admission, decoding and draining. Times are in seconds.

Running requests end at a constant rate for each token that they generate. Long outputs are kept apart, with rates of
their own, and to the short ones they are a fixed part of each iteration.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Value
from gpusim.sim.services.llm.costs import Replica
from gpusim.sim.tensors import clamp
from gpusim.workloads.tokens import Outputs, TokenSums

NEGLIGIBLE = 1e-6  # requests. Means are taken with this many average requests added, so that none divides by 0
TINY = 1e-12
EULER = math.exp(0.5772)  # the nth harmonic number is near log(1 + EULER n)
Running = dict[str, Outputs]  # requests that decode: the `short` ones, and those of each long class


class Batch(NamedTuple):
    """One replica's, as its short requests find it."""

    requests: Tensor  # short ones
    tokens_left: Tensor  # of each
    context: Tensor  # of each token
    long_requests: Tensor
    long_cached: Tensor  # tokens


class Admission(NamedTuple):
    """Of one replica."""

    places: Tensor  # for short requests
    capacity: Tensor  # requests that it can admit in this step
    prefill_s: Tensor  # for each, with what evictions will make it compute again
    throughput: Tensor  # requests a second, if it stayed full


class Decoding(NamedTuple):
    """Of one replica."""

    left: Running  # at the end of the step
    finished: Outputs
    iteration_s: Tensor  # with no prompt, for a request that is in it
    speed: Tensor  # tokens a second for that request


def times(running: Running, factor: Tensor) -> Running:
    return {name: own.times(factor) for name, own in running.items()}


def total(running: Running) -> Outputs:
    return Outputs.plus(*running.values())


def cached(own: Outputs) -> Tensor:
    return own.requests * own.reads_left / (own.tokens_left + TINY)


def batch_of(running: Running, each: Running, short: Tensor, long: Value) -> Batch:
    """With the short ones among `short` more requests, and the long ones among `long`. `each` is one request."""
    own = running["short"].plus(each["short"].times(short + NEGLIGIBLE))
    others = [running[name].plus(each[name].times(long)) for name in running if name != "short"]
    long_requests, long_cached = (
        sum(rest, first) for first, *rest in zip(*((o.requests, cached(o)) for o in others), strict=True)
    )
    return Batch(
        own.requests, own.tokens_left / own.requests, own.reads_left / own.tokens_left, long_requests, long_cached
    )


def admit(replica: Replica, running: Running, batch: Batch, mean: TokenSums, step_s: Value, share: Value) -> Admission:
    """Into the places that are free or come free in the step, as fast as prompts can be computed.

    How fast they come free depends on what is admitted, so `batch` holds the requests that are likely to be.
    """
    limits, before = replica.limits, running["short"].requests
    gap = mean.prompt_squared / (2 * mean.prompt)  # what the next prompt leaves of the cache, on average
    fit = clamp((limits.kv_cache_tokens - batch.long_cached - gap) / batch.context, low=1)
    places = torch.minimum(fit, clamp(limits.most_sequences * share - batch.long_requests, low=1))
    fixed_s, per_request_s = _fixed_s(replica, batch), replica.per_decoding_s(batch.context)
    evicting = clamp(10 * (before / fit - 0.9), 0, 1) * (-places / batch.tokens_left).exp()
    prefill_s = replica.prefill_s(mean) + replica.timings.prompt_token_s * batch.tokens_left * evicting
    decoding_s = batch.tokens_left * (fixed_s + per_request_s * places)  # of one request, in a full batch
    per_lifetime = 1 / (decoding_s + places * prefill_s)
    by_places = ((places - before) * decoding_s + places * step_s) * per_lifetime
    chunks = mean.prompt / clamp(limits.batched_tokens - before - batch.long_requests, low=1)
    by_prompts = step_s / (prefill_s + chunks * (fixed_s + per_request_s * before))
    return Admission(places, clamp(torch.minimum(by_places, by_prompts), low=0), prefill_s, places * per_lifetime)


def decode(
    replica: Replica, joined: Running, batch: Batch, time_s: Tensor, in_prefill: Tensor, unevenness: Tensor
) -> Decoding:
    """The short requests left at the end set the speed throughout (implicit Euler), which gives a quadratic."""
    per_request_s, without_s = replica.per_decoding_s(batch.context), _fixed_s(replica, batch)
    fixed_s = without_s + per_request_s * unevenness
    linear = fixed_s + time_s / batch.tokens_left - per_request_s * batch.requests
    root = (linear * linear + 4 * fixed_s * per_request_s * batch.requests).sqrt()
    short = 2 * fixed_s * batch.requests / (linear + root)
    iterations = time_s / (fixed_s + per_request_s * short)
    ended = {
        name: iterations * own.requests / (iterations * own.requests + own.tokens_left + TINY)
        for name, own in joined.items()
    }
    finished = total({name: own.times(ended[name]) for name, own in joined.items()})
    # No replica outruns a full one. The hindsight bound relies on that.
    possible = clamp(time_s / (replica.decoding_work_s(*finished[1:]) + TINY), high=1)
    left = {name: own.times(1 - ended[name] * possible) for name, own in joined.items()}
    left = {name: own.times(own.requests > NEGLIGIBLE) for name, own in left.items()}

    others = torch.maximum(short - 1 + unevenness, short * unevenness)  # in a request's batch
    iteration_s = without_s + per_request_s * (others + 1)
    # Its own prompt does not hold up its tokens.
    stalled = in_prefill * (others + batch.long_requests) / (short + batch.long_requests + NEGLIGIBLE)
    return Decoding(left, finished.times(possible), iteration_s, (1 - stalled) / iteration_s)


def _fixed_s(replica: Replica, batch: Batch) -> Tensor:
    """An iteration with no short request."""
    timings = replica.timings
    of_long_s = timings.decode_request_s * batch.long_requests + timings.context_token_s * batch.long_cached
    return timings.iteration_s + of_long_s


def drain_s(replica: Replica, batch: Running) -> Tensor:
    """Until its last request ends. It shrinks a request at a time, each time when the first of those left ends."""
    timings, (_, tokens, reads) = replica.timings, total(batch)
    each = (own.tokens_left * (EULER * own.requests).float().log1p() / (own.requests + TINY) for own in batch.values())
    seconds = functools.reduce(torch.maximum, each) * timings.iteration_s
    seconds = seconds + tokens * timings.decode_request_s + reads * timings.context_token_s
    return torch.maximum(seconds, replica.decoding_work_s(tokens, reads))
